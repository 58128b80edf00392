# Structure as a prior: an MLP and a convnet of about 27,000 parameters each, on 2,000 images.
data:
  source: fashion-mnist-sample

studies:
  mlp:
    model: mlp
    hidden: [34]
    train_size: 2000
    epochs: 20
    batch_size: 50
    learning_rate: 0.03
    sweep:
      weight_decay: [1e-3, 0.01]
  convnet:
    model: convnet
    channels: [8, 16]
    hidden: [32]
    train_size: 2000
    epochs: 20
    batch_size: 50
    learning_rate: 0.03
    sweep:
      weight_decay: [1e-3, 0.01]
  batch-norm:
    model: convnet
    channels: [8, 16]
    hidden: [32]
    batch_norm: true
    train_size: 2000
    epochs: 20
    batch_size: 50
    learning_rate: 0.03
    sweep:
      weight_decay: [1e-3, 0.01]
