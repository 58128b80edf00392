# Overfitting and its cure in a minute or two, with no download.
data:
  source: fashion-mnist-sample

studies:
  linear:
    model: linear
    train_size: 1000
    sweep:
      weight_decay: [1e-4, 1e-3, 0.01, 0.1, 1, 10]
  noisy-labels:
    model: mlp
    hidden: [64]
    label_noise: 0.3    # so there is something harmful to memorise
    train_size: 1000
    epochs: 40
    sweep:
      weight_decay: [0, 0.01, 0.03, 0.1, 0.3]
