# Two Gaussian classes whose least possible error is known. Only the first 4 coordinates tell them
# apart, so more data brings the test error to that floor, and more dimensions take it away.
data:
  source: gaussians
  samples: 20000

studies:
  more-data:
    model: linear
    weight_decay: 1e-3
    sweep:
      train_size: [50, 200, 1000, 3000, 10000]
  more-dimensions:
    model: linear
    weight_decay: 1e-3
    train_size: 200
    sweep:
      dimensions: [1, 2, 4, 16, 64, 256]
