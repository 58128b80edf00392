"""A study's delivered model, with all that training did to an image before the network saw it."""

from pathlib import Path
from typing import Self

import numpy as np
import torch

from fitgap.data import images
from fitgap.learning.batches import Standardiser
from fitgap.learning.measures import class_scores, probabilities
from fitgap.learning.networks import build_network
from fitgap.learning.objective import output_count
from fitgap.results import StudyResults
from fitgap.settings.user_code import StoredCode
from fitgap.training.features import extractor

IMAGES_A_PASS = 256


class Classifier:
    def __init__(self, study: StudyResults) -> None:
        self.study, self.classes, self.recipe = study, study.classes, study.model().recipe
        self.takes_images = len(study.input_shape) == 3
        self._code = StoredCode(study.code)
        weights = {name: torch.tensor(array) for name, array in study.model().weights().items()}
        mean, deviation = (weights.pop(f"standardiser.{name}") for name in ("mean", "deviation"))
        self._standardiser = Standardiser(mean, deviation)
        plain = self.recipe.features == "pixels"
        shape = (len(mean), *(study.input_shape[:-1] if plain else ()))
        outputs = output_count(self.recipe.loss, len(self.classes))
        with self._code.imported():
            self._extract = np.array if plain else extractor(self.recipe, "cpu")
            self._network = build_network(self.recipe, shape, outputs, seed=0).eval()
        self._network.load_state_dict(
            {name.removeprefix("network."): tensor for name, tensor in weights.items()}
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(StudyResults.load(folder))

    def prepare(self, original: np.ndarray) -> np.ndarray:
        """One image's decoded pixels, or one point, as the data set would hold it."""
        if self.takes_images:
            return images.prepare(original, self.study.input_shape, self.study.preparation)
        return original.astype(np.float32)

    @torch.no_grad()
    def predict(self, prepared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each answer's number, and each class's probability or, if the loss has none, score."""
        parts = []
        with self._code.imported():
            for start in range(0, len(prepared), IMAGES_A_PASS):
                batch = prepared[start : start + IMAGES_A_PASS, ..., : self.recipe.dimensions]
                inputs = torch.from_numpy(self._extract(batch))
                parts.append(self._network(self._standardiser(inputs)))
        scores = torch.cat(parts)
        answers = class_scores(scores).argmax(1)
        if self.recipe.gives_probabilities:
            scores = probabilities(self.recipe.loss, scores)
        elif scores.shape[1] == 1:
            scores = torch.cat([-scores, scores], 1)
        return answers.numpy(), scores.double().numpy()
