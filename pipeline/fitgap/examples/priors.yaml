# Three priors on 1,000 images. L1 and the elastic net set most weights to exactly zero.
data:
  source: fashion-mnist-sample

studies:
  priors:
    model: linear
    optimizer: exact
    train_size: 1000
    sweep:
      penalty: [l2, l1, elastic_net]
      weight_decay: [1e-3, 3e-3, 0.01, 0.03, 0.1]
