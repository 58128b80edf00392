# Four quadrants in two classes. No line parts them; a hidden layer does.
data:
  source: xor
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
