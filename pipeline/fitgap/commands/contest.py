"""Scores models on images that they were not trained on: afresh, or by their outer folds."""

from collections.abc import Sequence

import numpy as np

from fitgap.analysis.mistakes import Mistakes
from fitgap.analysis.promotion import Duel
from fitgap.config import paths
from fitgap.config.params import DataConfig
from fitgap.data import images, sources
from fitgap.data.identity import identity
from fitgap.data.partition import Partition
from fitgap.data.sources.packing import parallel_map
from fitgap.data.splitting import NO_ROWS
from fitgap.errors import UserError
from fitgap.results import Result, StudyResults
from fitgap.serving.classifier import Classifier
from fitgap.utils.files import read_json

# After a refit, a few validation images can be left by chance; they could decide nothing.
FEWEST_TO_VALIDATE = 20
IMAGES_AT_ONCE = 4096
# The first two bytes of such a file.
JPEG = 0xFFD8


class Contest:
    """The candidate against the champion or, where there is none, the majority class."""

    def __init__(
        self, data: DataConfig, candidate: StudyResults, champion: StudyResults | None
    ) -> None:
        self.data, self.candidate, self.champion = data, candidate, champion
        if not (paths.FINGERPRINTS / "download.json").is_file():
            raise UserError(
                "The gate needs a project that dvc repro has run. Make one with fitgap fit or "
                "fitgap init, or run dvc repro in this one."
            )
        partition = Partition.load()
        self.dataset, self.copies, splits = partition.dataset, partition.copies, partition.splits
        decoded_from = read_json(paths.FINGERPRINTS / "download.json")["source"]
        if (
            candidate.data_digest != self.dataset.digest
            or sources.fingerprint(data) != decoded_from
        ):
            raise UserError("The data have changed since the model was trained. Run dvc repro.")
        self.models = [candidate, champion] if champion else [candidate]
        self.keys = list(map(self._identities, self.models))
        pairs = list(zip(self.models, self.keys, strict=True))
        self.remembered = [self._out_of_fold(*pair) for pair in pairs]
        unseen = [self._unseen(study.model(), keys) for study, keys in pairs]
        able = (np.array(unseen) | (np.array(self.remembered) >= 0)).all(0)
        known = self.models[-1].model().predictions("train")["identity"]
        self.vanished = int(np.isin(known, self.keys[-1], invert=True).sum())
        self.cross_validated = bool(candidate.outer_folds)
        held = (
            (NO_ROWS, splits.non_test) if self.cross_validated else (splits.validation, splits.test)
        )
        validation, self.test = (rows[able[rows]] for rows in held)
        self.left_out = sum(map(len, held)) - len(validation) - len(self.test)
        enough = min(FEWEST_TO_VALIDATE, max(1, len(splits.validation)), len(self.test))
        self.test_serves_for_both = len(validation) < enough
        self.validation = self.test if self.test_serves_for_both else validation

    def _identities(self, study: StudyResults) -> np.ndarray:
        """As the study knew today's images: before JPEGs were reduced, by all of their pixels."""
        dataset, keys = self.dataset, np.array(self.dataset.identities)
        if dataset.preparation.reduced_jpegs and not study.preparation.reduced_jpegs:
            assert dataset.originals is not None
            rows = np.flatnonzero(dataset.originals[:, :2].prod(1) >= images.LARGE_JPEG)
            rows = rows[dataset.originals[rows, 3] == JPEG]
            with sources.originals(self.data) as pixels_of:
                names = [dataset.names[row] for row in rows]
                whole = parallel_map(lambda name: identity(pixels_of(name)), names, "Recognising")
                keys[rows] = np.fromiter(whole, np.uint64)
        return keys

    def _numbers(self, study: StudyResults) -> np.ndarray:
        """Of its classes, as the data set numbers them; -1 for one that the data set lacks."""
        numbers = {name: number for number, name in enumerate(self.dataset.classes)}
        return np.array([numbers.get(name, -1) for name in study.classes])

    def _unseen(self, trial: Result, keys: np.ndarray) -> np.ndarray:
        """A mask. The siblings and the group of an image that was trained on count as seen."""
        dataset = self.dataset
        seen = np.isin(keys, trial.predictions("train")["identity"])
        near = self.copies.leaks(*map(np.flatnonzero, (~seen, seen)))
        if dataset.groups is not None:
            seen = np.isin(dataset.groups, dataset.groups[seen])
        seen[near[:, 0]] = True
        return ~seen

    def _out_of_fold(self, study: StudyResults, identities: np.ndarray) -> np.ndarray:
        """For a model with no test set: what its outer folds said of each image, or else -1."""
        own, keys = self._numbers(study), identities.tolist()
        answers = np.full(len(self.dataset), -1)
        for trial in study.outer_folds:
            test = trial.predictions("test")
            said = dict(zip(test["identity"].tolist(), test["predicted"], strict=True))
            # By today's groups and siblings, which its folds may have parted.
            for row in np.flatnonzero(self._unseen(trial, identities)):
                answers[row] = own[said[keys[row]]] if keys[row] in said else answers[row]
        return answers

    def _answers(self, rows: np.ndarray) -> list[np.ndarray]:
        """Each model's, scored afresh."""
        dataset, classifiers = self.dataset, [Classifier(study) for study in self.models]
        answers: list[list[np.ndarray]] = [[] for _ in classifiers]
        with sources.originals(self.data) as pixels_of:

            def prepared(row: int) -> list[np.ndarray]:
                try:
                    sizes = {one.jpeg_side for one in self.models}
                    decoded = {side: pixels_of(dataset.names[row], side) for side in sizes}
                    return [one.prepare(decoded[one.study.jpeg_side]) for one in classifiers]
                except images.UnreadableImageError as reason:
                    raise UserError(
                        f"{dataset.names[row]} {reason}, so it cannot be scored."
                    ) from None

            for part in np.array_split(rows, 1 + len(rows) // IMAGES_AT_ONCE):
                by_model = zip(*parallel_map(prepared, part.tolist(), "Scoring"), strict=True)
                for own, classifier, inputs in zip(answers, classifiers, by_model, strict=True):
                    own.append(classifier.predict(np.stack(inputs))[0])
        pairs = zip(self.models, answers, strict=True)
        return [self._numbers(study)[np.concatenate(own)] for study, own in pairs]

    def duels(self) -> Sequence[Duel | None]:
        """On the validation images, and on the test images. None for a side that has none."""
        dataset, rows = self.dataset, np.union1d(self.validation, self.test)
        if not len(rows):
            return None, None
        answers = [own[rows] for own in self.remembered]
        if (afresh := np.min(answers, 0) < 0).any():
            for own, said in zip(answers, self._answers(rows[afresh]), strict=True):
                own[afresh] = np.where(own[afresh] < 0, said, own[afresh])
        if not self.champion:
            trained = dataset.labels[self.candidate.model().predictions("train")["row"]]
            answers.append(np.full(len(rows), np.bincount(trained).argmax()))

        def mistakes(side: np.ndarray, said: np.ndarray) -> Mistakes:
            return Mistakes.of(
                dataset.labels[side],
                said[np.searchsorted(rows, side)],
                balanced=self.candidate.protocol.metric == "balanced_error",
                groups=None if dataset.groups is None else dataset.groups[side],
            )

        return [
            Duel.between(*(mistakes(side, said) for said in answers)) if len(side) else None
            for side in (self.validation, self.test)
        ]
