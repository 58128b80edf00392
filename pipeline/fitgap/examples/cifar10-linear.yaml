# Softmax regression on CIFAR-10's pixels, solved exactly.
data:
  source: cifar10

split:
  validation: 0.1

studies:
  linear:
    model: linear
    optimizer: exact
    sweep:
      weight_decay: [0.01, 0.03, 0.1, 1]
