# Networks of 2 to 512 hidden units, with no decay, on 1,000 images. A simpler model has a
# narrower gap, which need not mean a lower test error.
data:
  source: fashion-mnist-sample

studies:
  mlp:
    model: mlp
    hidden: [32]
    weight_decay: 0
    train_size: 1000
    learning_rate: 0.02
    batch_size: 50
    epochs: 30
    sweep:
      width: [0.0625, 0.125, 0.25, 1, 4, 16]    # multiplies every layer's size
