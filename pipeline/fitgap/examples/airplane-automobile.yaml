# Logistic regression beside a support vector machine. As decay grows, the weight norm falls and
# the margin widens.
data:
  source: cifar10
  classes: [airplane, automobile]

studies:
  linear:
    model: linear
    optimizer: sgd      # the hinge has a kink, which the exact solver does not take
    learning_rate: 1e-3
    epochs: 20
    sweep:
      loss: [logistic, hinge]
      weight_decay: [1e-3, 0.01, 0.1, 1, 10]
