# The middle of a line against its two ends. No threshold parts them; a hidden layer does.
data:
  source: bands
  samples: 2000

studies:
  linear:
    model: linear
    sweep:
      weight_decay: [1e-3, 0.1, 10]
  mlp:
    model: mlp
    hidden: [32, 32]
    epochs: 40
    sweep:
      weight_decay: [0, 1e-3, 0.01]
