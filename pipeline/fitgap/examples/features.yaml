# Four ways to see 1,000 images.
# The encoder's weights (47 MB) come from huggingface.co on the first run.
data:
  source: cifar10

split:
  validation: 0.02

studies:
  pixels:
    features: pixels
    train_size: 1000
    sweep:
      weight_decay: [0.1, 1, 10]
  hog:
    features: hog
    train_size: 1000
    sweep:
      weight_decay: [0.1, 1, 10]
  encoder:
    features: resnet18.a1_in1k
    encoder_size: 64    # its own 224 is more accurate, and twelve times the work
    train_size: 1000
    sweep:
      weight_decay: [0.01, 0.1, 1]
  convnet:
    model: convnet
    batch_norm: true
    train_size: 1000
    batch_size: 50
    epochs: 20
    evaluate_every: 5
    sweep:
      weight_decay: [3e-3, 0.03]
