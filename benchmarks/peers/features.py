"""timm with a DataLoader, from the files to their features."""

import json
import sys
import time

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


def main(folder: str, encoder: str, size: int) -> None:
    start = time.perf_counter()
    network = timm.create_model(encoder, pretrained=True, num_classes=0, img_size=size).eval()
    config = timm.data.resolve_model_data_config(network)
    steps = [
        transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize(config["mean"], config["std"]),
    ]
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = DataLoader(images, batch_size=32, num_workers=2)
    with torch.inference_mode():
        features = torch.cat([network(batch) for batch, _ in loader])
    seconds = time.perf_counter() - start
    np.save("peer.npy", features.numpy())
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
