# A convnet of 0.3 M parameters on Fashion-MNIST. Ten minutes or more on one CPU core.
data:
  source: fashion-mnist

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
    augment: [flip]
    learning_rate: 0.05
    batch_size: 125
    epochs: 14
    evaluate_every: 7
    weight_decay: 2e-3
