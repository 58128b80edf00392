"""Fine-tuning as a stack: the frozen blocks run once for all, and each starts from the probe."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fitgap.config.recipe import Recipe
from fitgap.models.fine_tuning import Tail, Trunk
from fitgap.training.batches import Examples, Streamed, room_for_data
from fitgap.training.stack import Listener
from fitgap.training.step import DescentStack

HEAD_DECAYS = (1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3)
IMAGES_A_PASS = 16
# With no validation images, as in a refit, every fifth training image chooses the head's decay.
HELD_OUT = 5


@torch.no_grad()
def _through(
    work: Callable[[Tensor], Tensor], examples: Examples, device: str, scratch: Path | None = None
) -> Examples:
    """The same examples with the outputs of `work`, which wait on disk if they are too large."""
    shape = (len(examples), *work(examples.read(slice(1)).to(device)).shape[1:])
    held = 4 * np.prod(shape) <= room_for_data(torch.device(device)) / 2
    with tempfile.TemporaryFile(dir=scratch) as file:
        for batch in examples.passes(IMAGES_A_PASS):
            file.write(work(batch.to(device)).cpu().numpy().tobytes())
        file.flush()
        outputs = np.memmap(file, np.float32, "r", shape=shape)
    inputs = torch.tensor(outputs) if held else Streamed(outputs, np.arange(len(examples)))
    return Examples(inputs, examples.labels, examples.clean_labels, examples.soft_labels)


class TuningStack(DescentStack):
    def __init__(
        self,
        recipes: Sequence[Recipe],
        splits: dict[str, Examples],
        classes: int,
        seed: int,
        listener: Listener | None = None,
        device: str = "cpu",
        scratch: Path | None = None,
    ) -> None:
        trunk = Trunk(recipes[0], tuple(splits["train"].inputs.shape[1:])).to(device)
        frozen = {
            name: _through(trunk, own, device, scratch) for name, own in splits.items() if own
        }
        super().__init__(recipes, frozen, classes, seed, listener, trunk)
        self.classes = classes
        # An augmented image is new each time, so it has to pass the trunk again.
        self.images = nn.ModuleList([splits["train"]] * bool(self.shared.augment))

    @property
    def batches_from(self) -> Any:
        return self.images[0] if self.images else self.splits["train"]

    def start_from_the_probe(self, fit: Callable[..., list[Any]], device: str) -> None:
        """Solves the head on the unchanged network's features, with the decay that does best."""
        shared, tails = self.shared, [cast(Tail, member.network) for member in self.members]
        first = tails[0]
        seen = {name: own for name, own in self.splits.items() if name != "test"}
        features = {name: _through(first.to(device).features, seen[name], device) for name in seen}
        keys = shared.model_dump(include={"label_smoothing", "class_weight", "soft_labels"})
        keys["loss"] = "squared_hinge" if shared.loss == "hinge" else shared.loss
        watched = shared.monitored_loss

        def best(decays: Sequence[float], splits: dict[str, Examples]) -> tuple[float, Any]:
            recipes = [Recipe(weight_decay=decay, **keys) for decay in decays]
            solved = zip(decays, fit(recipes, splits, self.classes, device=device), strict=True)
            return min(solved, key=lambda one: one[1].measures.get(watched, np.inf))

        decays: Sequence[float] = HEAD_DECAYS
        if "validation" not in features:
            train = features["train"]
            held = torch.arange(len(train)) % HELD_OUT == HELD_OUT - 1
            rows = {"train": (~held).nonzero()[:, 0], "validation": held.nonzero()[:, 0]}
            inner = {name: Examples(train.read(at), train.labels[at]) for name, at in rows.items()}
            decays = [best(decays, inner)[0]]
        probe = {name: torch.tensor(at) for name, at in best(decays, features)[1].weights.items()}
        for tail in tails:
            tail.start_from(probe)
