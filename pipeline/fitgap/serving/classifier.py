"""A study's delivered model, with all that training did to an image before the network saw it."""

from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

from fitgap.config.user_code import StoredCode
from fitgap.data import images
from fitgap.errors import UserError
from fitgap.models.features import IMAGES_A_CALL, extractor
from fitgap.models.fine_tuning import Trunk
from fitgap.models.networks import build_network
from fitgap.models.objective import output_count
from fitgap.models.outputs import class_scores, probabilities
from fitgap.models.pretrained import encoder_checksum
from fitgap.models.standardiser import Standardiser
from fitgap.results import StudyResults

IMAGES_A_PASS = 256


def _check_encoder(study: StudyResults) -> None:
    name, trained_with = study.model().recipe.encoder, study.model().trial.encoder
    if name and trained_with and encoder_checksum(name) != trained_with:
        raise UserError(
            f"The weights of {name} here are not those that this model was trained with, so its "
            "answers would be wrong. Copy the Hugging Face cache from the machine that trained "
            "it, or train it again."
        )


class Classifier:
    def __init__(self, study: StudyResults) -> None:
        self.study, self.classes, self.recipe = study, study.classes, study.model().recipe
        self.takes_images = len(study.input_shape) == 3
        self.code = StoredCode(study.code)
        self._shape = self.recipe.input_shape(study.input_shape)
        _check_encoder(study)
        weights = {name: torch.tensor(array) for name, array in study.model().weights().items()}
        plain, shape = self.recipe.features == "pixels", self._shape
        # With `network`, it leads from pixels or features to scores.
        self.front: nn.Module
        if self.recipe.fine_tunes:
            self.front = Trunk(self.recipe, shape)
        else:
            mean, deviation = (weights.pop(f"standardiser.{at}") for at in ("mean", "deviation"))
            self.front = Standardiser(mean, deviation)
            shape = (len(mean), *(shape[:-1] if plain else ()))
        outputs = output_count(self.recipe.loss, len(self.classes))
        self.of_format_1 = study.model().trial.encoder is None
        with self.code.imported():
            self._extract = np.array if plain else extractor(self.recipe, "cpu", self.of_format_1)
            self.network = build_network(self.recipe, shape, outputs, seed=0).eval()
        self.network.load_state_dict(
            {name.removeprefix("network."): tensor for name, tensor in weights.items()}
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(StudyResults.load(folder, delivered_only=True))

    def prepare(self, original: np.ndarray) -> np.ndarray:
        """One image's decoded pixels, or one point, as the data set would hold it."""
        if self.takes_images:
            return images.prepare(original, self.study.input_shape, self.study.preparation)
        return original.astype(np.float32)

    @torch.no_grad()
    def predict(self, prepared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each answer's number, and each class's probability or, if the loss has none, score."""
        parts = []
        with self.code.imported():
            for start in range(0, len(prepared), IMAGES_A_PASS):
                batch = prepared[start : start + IMAGES_A_PASS, ..., : self.recipe.dimensions]
                inputs = torch.from_numpy(self._extract(images.shrunk(batch, self._shape)))
                parts += [self.network(self.front(one)) for one in inputs.split(IMAGES_A_CALL)]
        scores = torch.cat(parts)
        answers = class_scores(scores).argmax(1)
        if self.recipe.gives_probabilities:
            scores = probabilities(self.recipe.loss, scores / self.study.temperature)
        elif scores.shape[1] == 1:
            scores = torch.cat([-scores, scores], 1)
        return answers.numpy(), scores.double().numpy()
