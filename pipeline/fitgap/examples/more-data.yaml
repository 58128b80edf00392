# The surest cure. Each size of training set gets its own best decay.
data:
  source: fashion-mnist-sample

studies:
  linear:
    model: linear
    sweep:
      train_size: [100, 300, 1000, null]    # null is all of them
      weight_decay: [1e-3, 0.01, 0.1, 1]
