# Real images against copies that were made noisy and then denoised. The clue is in the texture,
# which a convnet sees wherever it lies.
data:
  source: cifar10
  classes: [cat, ship]
  task: denoised
  noise: 0.1

split:
  validation: 0.05

studies:
  linear:
    model: linear
    train_size: 3000
    sweep:
      weight_decay: [0.01, 0.1, 1]
  convnet:
    model: convnet
    channels: [8, 16]
    hidden: []
    batch_norm: true
    train_size: 3000
    batch_size: 50
    epochs: 8
    sweep:
      weight_decay: [1e-3, 0.01]
