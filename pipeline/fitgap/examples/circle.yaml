# Inside a circle or outside it. No line parts the two; a hidden layer does.
data:
  source: circle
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
