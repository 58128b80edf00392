# A convnet of 0.3 M parameters on MNIST. About a quarter of an hour on one CPU core.
data:
  source: mnist

split:
  validation: 0.04

studies:
  convnet:
    model: convnet
    channels: [32, 64, 128]
    convolutions: [1, 2, 2]
    hidden: []
    batch_norm: true
    label_smoothing: 0.1
    augment: [shift]
    learning_rate: 0.05
    batch_size: 125
    epochs: 5
    evaluate_every: 5
    sweep:
      weight_decay: [2e-3, 5e-3]
