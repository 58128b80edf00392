# A convnet of 0.3 M parameters on CIFAR-10. About half an hour on one CPU core.
data:
  source: cifar10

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
    augment: [flip, shift]
    learning_rate: 0.05
    batch_size: 125
    epochs: 28
    evaluate_every: 7
    weight_decay: 2e-3
