"""The usual recipe for one decay: torchvision, DataLoader, Lightning and MLFlowLogger."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import MLFlowLogger
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import datasets, transforms

from benchmarks.peers.loop import build_network, build_optimizer

SPLITS = ("train", "validation", "test")
EVALUATION_BATCH_SIZE = 500


class Classifier(LightningModule):
    def __init__(self, study: dict[str, Any], decay: float) -> None:
        super().__init__()
        self.save_hyperparameters("decay")
        self.study = study
        self.decay = decay
        self.network = build_network(study)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: tuple[Tensor, Tensor], _: int, dataloader_idx: int) -> None:
        images, labels = batch
        split = SPLITS[dataloader_idx]
        logits = self.network(images)
        error = (logits.argmax(1) != labels).float().mean()
        measures = {f"{split}_loss": F.cross_entropy(logits, labels), f"{split}_error": error}
        self.log_dict(measures, add_dataloader_idx=False, batch_size=len(labels))

    def configure_optimizers(self) -> Any:
        steps = int(self.trainer.estimated_stepping_batches)
        optimizer, scheduler = build_optimizer(self.network, self.study, self.decay, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main(decay: float, workers: int) -> None:
    torch.set_flush_denormal(True)
    study = json.loads(Path("study.json").read_text())
    data = np.load("data.npz")
    train_pixels = data["images"][data["train"]] / 255
    transform = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize(train_pixels.mean(), train_pixels.std())]
    )
    images: ConcatDataset[Any] = ConcatDataset(
        [datasets.FashionMNIST(".", train, transform) for train in (True, False)]
    )

    def make_loader(split: str, batch_size: int, shuffle: bool = False) -> DataLoader[Any]:
        subset = Subset(images, data[split].tolist())
        return DataLoader(
            subset, batch_size, shuffle, num_workers=workers, persistent_workers=workers > 0
        )

    trainer = Trainer(
        accelerator="cpu",
        max_epochs=study["epochs"],
        logger=MLFlowLogger("usual", tracking_uri="sqlite:///usual.db"),
        enable_checkpointing=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    )
    evaluation_loaders = [make_loader(split, EVALUATION_BATCH_SIZE) for split in SPLITS]
    train_loader = make_loader("train", study["batch_size"], shuffle=True)
    trainer.fit(Classifier(study, decay), train_loader, evaluation_loaders)
    print(json.dumps({name: value.item() for name, value in trainer.callback_metrics.items()}))


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
