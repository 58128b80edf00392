"""What a recipe trains on: a table of pixels or features, and each split's rows and labels."""

import copy
import dataclasses
import functools
import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from fitgap.config.recipe import Recipe
from fitgap.data.images import resize_stack
from fitgap.data.splitting import Splits, noisy_labels
from fitgap.models.features import IMAGES_PER_CALL, build_extractor, check_widths
from fitgap.models.pretrained import pooled_width
from fitgap.training.batches import SplitRows
from fitgap.training.cache import TrialCache
from fitgap.training.ids import TrialIds
from fitgap.training.plan import Planner
from fitgap.utils.files import digest, read_checksummed, write_checksummed

# Along each axis of the grid on which a decision boundary is drawn, by the number of dimensions.
GRID_POINTS = {1: 400, 2: 121}
IMAGES_PER_CACHE_FILE = 256
KEY_BYTES = 16

# Is given a recipe, and how many more images' features were computed, and read from the cache.
FeatureProgress = Callable[[Recipe, int, int], None]


class StudyInputs:
    """Lives as long as a study, so that each table is made at most once."""

    def __init__(
        self,
        planner: Planner,
        device: str,
        cache: TrialCache,
        report_progress: FeatureProgress | None = None,
    ) -> None:
        self.planner, self.dataset = planner, planner.dataset
        self.device, self.cache, self.report_progress = device, cache, report_progress
        # The rows of the data set that get features, in order.
        self.used_rows = planner.used_rows
        self._tables: dict[tuple[object, ...], np.ndarray] = {}
        self._encoders_with_middle_layers = {
            recipe.features
            for recipe in planner.study.settings
            if recipe.uses_encoder and recipe.layers == "middle"
        }

    def without_rows(self, rows: np.ndarray) -> "StudyInputs":
        fewer = copy.copy(self)
        fewer.used_rows, fewer._tables = np.setdiff1d(self.used_rows, rows), {}
        return fewer

    def table(self, recipe: Recipe) -> np.ndarray:
        """Returns the pixels of the whole data set, or the features of `used_rows`."""
        shape = recipe.input_shape(self.dataset.inputs.shape[1:])
        key = (recipe.features, recipe.encoder_size, recipe.layers, recipe.dimensions, shape)
        if key not in self._tables:
            self._tables[key] = np.asarray(self._build_table(recipe, shape))
        return self._tables[key]

    def _build_table(self, recipe: Recipe, shape: tuple[int, ...]) -> np.ndarray:
        if recipe.layers == "last" and recipe.features in self._encoders_with_middle_layers:
            # One pass through the encoder serves both, since its last layer comes first.
            all_layers = self.table(recipe.model_copy(update={"layers": "middle"}))
            return all_layers[:, : pooled_width(recipe.features)]
        inputs = resize_stack(np.asarray(self.dataset.inputs[..., : recipe.dimensions]), shape)
        if recipe.features == "pixels":
            return inputs
        ids = self.planner.ids
        return feature_table(
            recipe, inputs, self.used_rows, self.device, self.cache, ids, self.report_progress
        )

    def split_rows(self, recipe: Recipe, splits: Splits) -> dict[str, SplitRows]:
        """Returns each split's rows in `table(recipe)`, with the labels to fit or measure by."""
        dataset, by_name = self.dataset, {}
        for name, rows in splits.by_name().items():
            uses_pixels = recipe.features == "pixels"
            table_rows = rows if uses_pixels else np.searchsorted(self.used_rows, rows)
            by_name[name] = SplitRows(table_rows, np.array(dataset.labels[rows]))

        train = by_name["train"]
        if recipe.label_noise:
            seed = self.planner.split_config.seed
            labels = noisy_labels(dataset, splits.train, recipe.label_noise, seed)
            train = dataclasses.replace(train, labels=labels, clean_labels=train.labels)
        # A manifest's probabilities are its labels. A generated source's are the true answer,
        # which a model is told only on request.
        if dataset.soft_labels is not None and (dataset.is_images or recipe.soft_labels):
            soft_labels = np.array(dataset.soft_labels[splits.train])
            train = dataclasses.replace(train, soft_labels=soft_labels)
        return by_name | {"train": train}

    def grid_points(self, recipe: Recipe) -> np.ndarray | None:
        """Returns points that cover one- or two-dimensional data, or None for other data."""
        if self.dataset.is_images:
            return None
        data = self.dataset.inputs[:, : recipe.dimensions]
        if data.shape[1] not in GRID_POINTS:
            return None
        axes = np.linspace(data.min(0), data.max(0), GRID_POINTS[data.shape[1]]).T
        return np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes)).astype(np.float32)

    def grid_inputs(self, recipe: Recipe) -> np.ndarray | None:
        """Returns `grid_points` as the network takes them."""
        points = self.grid_points(recipe)
        if points is None or recipe.features == "pixels":
            return points
        return build_extractor(recipe, self.device)(points)


def feature_table(
    recipe: Recipe,
    images: np.ndarray,
    rows: np.ndarray,
    device: str,
    cache: TrialCache,
    ids: TrialIds,
    report_progress: FeatureProgress | None = None,
) -> np.ndarray:
    """Returns the features of these rows of `images`, memory-mapped, (rows, features).

    Each image's features are computed once and cached by a digest of its pixels.
    """
    prefix = digest(ids.describe_features(recipe), images.shape[1:])
    # By an image's digest, the positions in `rows` that still lack their features.
    missing = defaultdict(list)
    for position, row in enumerate(rows):
        missing[hashlib.sha256(images[row].tobytes()).digest()[:KEY_BYTES]].append(position)
    # An encoder takes seconds to load, and may not be needed.
    get_extractor = functools.cache(lambda: build_extractor(recipe, device))

    def compute(keys: list[bytes]) -> bytes:
        batch = rows[[missing[key][0] for key in keys]]
        if recipe.uses_encoder:
            # A network's rounding depends on the size of its batch, so the last one is padded.
            batch = np.pad(batch, (0, -len(batch) % IMAGES_PER_CALL), "edge")
        parts = []
        for start in range(0, len(batch), IMAGES_PER_CALL):
            parts.append(get_extractor()(images[batch[start : start + IMAGES_PER_CALL]]))
            if report_progress:
                report_progress(recipe, min(IMAGES_PER_CALL, len(keys) - start), 0)
        check_widths(recipe.features, {part.shape[1] for part in parts})
        content = _pack(keys, np.concatenate(parts))
        write_checksummed(cache.features / f"{prefix}-{digest(b''.join(keys).hex())}", content)
        return content

    def cache_files() -> Iterator[bytes]:
        if not cache.write_only:
            for path in sorted(cache.features.glob(f"{prefix}-*")):
                if content := read_checksummed(path):
                    yield content
        keys = list(missing)
        if report_progress:
            report_progress(recipe, 0, len(rows) - len(keys))
        for start in range(0, len(keys), IMAGES_PER_CACHE_FILE):
            yield compute(keys[start : start + IMAGES_PER_CACHE_FILE])

    widths = set()
    with tempfile.TemporaryFile(dir=cache.scratch) as file:
        for content in cache_files():
            for key, features in _unpack(content):
                widths.add(len(features))
                for position in missing.pop(key, ()):
                    file.seek(position * len(features))
                    file.write(features)
            check_widths(recipe.features, widths)
        file.flush()
        return np.memmap(file, np.float32, "r").reshape(len(rows), -1)


def _pack(keys: list[bytes], features: np.ndarray) -> bytes:
    """Returns a cache file: a record's length in four bytes, then each key with its features."""
    records = [key + features[index].tobytes() for index, key in enumerate(keys)]
    return len(records[0]).to_bytes(4, "little") + b"".join(records)


def _unpack(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    length = int.from_bytes(content[:4], "little")
    for start in range(4, len(content), length):
        yield content[start : start + KEY_BYTES], content[start + KEY_BYTES : start + length]
