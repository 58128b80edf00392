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

from benchmarks.peers.recipe import network, optimizer_and_schedule

SPLITS = ("train", "validation", "test")
EVALUATION_BATCH = 500


class Classifier(LightningModule):
    def __init__(self, study: dict[str, Any], decay: float) -> None:
        super().__init__()
        self.save_hyperparameters("decay")
        self.study, self.decay, self.network = study, decay, network(study)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: tuple[Tensor, Tensor], _: int, dataloader_idx: int) -> None:
        (images, labels), side = batch, SPLITS[dataloader_idx]
        scores = self.network(images)
        error = (scores.argmax(1) != labels).float().mean()
        measured = {f"{side}_loss": F.cross_entropy(scores, labels), f"{side}_error": error}
        self.log_dict(measured, add_dataloader_idx=False, batch_size=len(labels))

    def configure_optimizers(self) -> Any:
        steps = int(self.trainer.estimated_stepping_batches)
        optimizer, schedule = optimizer_and_schedule(self.network, self.study, self.decay, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main(decay: float, workers: int) -> None:
    torch.set_flush_denormal(True)
    study, data = json.loads(Path("study.json").read_text()), np.load("data.npz")
    known = data["images"][data["train"]] / 255
    transform = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize(known.mean(), known.std())]
    )
    images: ConcatDataset[Any] = ConcatDataset(
        [datasets.FashionMNIST(".", train, transform) for train in (True, False)]
    )

    def loader(side: str, size: int, shuffle: bool = False) -> DataLoader[Any]:
        subset = Subset(images, data[side].tolist())
        return DataLoader(
            subset, size, shuffle, num_workers=workers, persistent_workers=workers > 0
        )

    trainer = Trainer(
        accelerator="cpu",
        max_epochs=study["epochs"],
        logger=MLFlowLogger("usual", tracking_uri="sqlite:///usual.db"),
        enable_checkpointing=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    )
    evaluated = [loader(side, EVALUATION_BATCH) for side in SPLITS]
    trainer.fit(Classifier(study, decay), loader("train", study["batch_size"], True), evaluated)
    print(json.dumps({name: value.item() for name, value in trainer.callback_metrics.items()}))


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
