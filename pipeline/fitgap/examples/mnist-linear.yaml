# Softmax regression on all of MNIST, solved exactly.
data:
  source: mnist

split:
  validation: 0.1

studies:
  linear:
    model: linear
    optimizer: exact
    sweep:
      weight_decay: [3e-4, 1e-3, 3e-3, 0.03]
