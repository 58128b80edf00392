# What to train. Edit, then run `dvc repro`: only the studies that you changed are trained again.

data:
  # The sample ships with fitgap. Others: mnist, fashion-mnist, cifar10, or the path of your own
  # images: a folder with a subfolder a class, an archive of one, a CSV manifest or an .npz file.
  source: fashion-mnist-sample
  classes: null       # keep only these, e.g. [shirt, coat]
  image_size: null    # side in pixels; null chooses it from the images and the studies

split:
  seed: 0
  validation: 0.2     # share of the non-test images, on which settings are chosen
  test: 0.2           # share of all images, unless the source has a test set of its own

# A study is a recipe and a sweep. One model is trained for each value under `sweep`, and almost
# any key can move there as a list. Weight decay is the price that a model pays for large
# weights: with too little it memorises the training images, and with too much it cannot learn.
studies:
  linear:
    model: linear
    optimizer: exact    # solved to the optimum, so only the decay restrains it
    cures: true         # also measure what else would help; any study can have this
    sweep:
      weight_decay: [1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.1, 1, 10]

  convnet:
    model: convnet
    channels: [8, 16]   # a block each: 3x3 convolution, 2x2 pooling, ReLU
    hidden: [128]       # fully connected layers
    optimizer: sgd
    learning_rate: 0.05
    batch_size: 100
    epochs: 25
    sweep:
      weight_decay: [0, 3e-3, 0.01, 0.03, 0.1]

  noisy-labels:
    model: convnet
    label_noise: 0.2    # a fifth of the training labels are wrong, so memorising them does harm
    channels: [8, 16]
    hidden: [128]
    optimizer: sgd
    learning_rate: 0.05
    batch_size: 100
    epochs: 35
    sweep:
      weight_decay: [0, 5e-3, 0.02, 0.1]

# Where to run. A change here retrains nothing.
run:
  device: auto          # a CUDA GPU if there is one; or cpu, cuda
  workers: auto         # CPU threads
  experiment: fitgap    # in MLflow; on a server, the project's .fitgap-id replaces this default
