"""The result of the split stage: which images belong together, their splits, and what leaks."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fitgap.config import paths
from fitgap.config.params import SplitConfig
from fitgap.data import split_record
from fitgap.data.dataset import Dataset
from fitgap.data.leaks import Copies, distinct_rows, images_to_search
from fitgap.data.splitting import Splits, holdout_split
from fitgap.utils.files import load_arrays, save_arrays


@dataclass(frozen=True, eq=False)
class Partition:
    """A data set, with each set of siblings as a group, and its splits."""

    copies: Copies
    splits: Splits

    @property
    def dataset(self) -> Dataset:
        return self.copies.dataset

    @classmethod
    def build(cls, dataset: Dataset, config: SplitConfig) -> Self:
        """Find the siblings or near-copies in a decoded data set, and split it."""
        mode = config.siblings or ("together" if dataset.is_user_data else "ignore")
        images = images_to_search(dataset)
        if mode == "together" and images is not None:
            copies = _group_siblings(dataset, images)
        else:
            copies = Copies.find(_join_groups_that_share_an_image(dataset))
        return cls(copies, holdout_split(copies.dataset, config, copies.draw_keys))

    def save(self) -> None:
        """Write data/split, and add the images' draw keys to the project's split record."""
        folder, dataset, copies = paths.in_project(paths.SPLIT), self.dataset, self.copies
        self.splits.save(folder)
        save_arrays(folder / "copies", {"near": copies.near})
        if dataset.without_siblings:
            save_arrays(folder / "sets", {"keys": dataset.split_keys})
        if copies.draw_keys is not None:
            keys = (dataset.without_siblings or dataset).split_keys
            chained = np.array([copies.chained])
            save_arrays(
                folder / "siblings", {"own": keys, "drawn_by": copies.draw_keys, "chained": chained}
            )
            split_record.update(keys, copies.draw_keys)

    @classmethod
    def load(cls) -> Self:
        """Load data/decoded and data/split."""
        dataset = Dataset.load(paths.in_project(paths.DECODED))
        folder = paths.in_project(paths.SPLIT)
        if (folder / "sets").is_dir():
            dataset = dataset.with_sibling_sets(load_arrays(folder / "sets")["keys"])
        near = load_arrays(folder / "copies")["near"]
        if (folder / "siblings").is_dir():
            stored = load_arrays(folder / "siblings")
            copies = Copies(dataset, near, stored["drawn_by"], int(stored["chained"][0]))
        else:
            copies = Copies(dataset, near)
        return cls(copies, Splits.load(folder))


def _group_siblings(dataset: Dataset, images: np.ndarray) -> Copies:
    # faiss and SciPy are slow to import, and later stages only load the result.
    from fitgap.data.siblings.search import find_links
    from fitgap.data.siblings.sets import build_sets

    sets = build_sets(dataset, find_links(images, distinct_rows(dataset)))
    return Copies(
        dataset=dataset.with_sibling_sets(sets.keys),
        near=dataset.identities[sets.links.pairs],
        draw_keys=split_record.choose_draw_keys(dataset.split_keys, sets.keys),
        chained=sets.chained,
    )


def _join_groups_that_share_an_image(dataset: Dataset) -> Dataset:
    if dataset.groups is None:
        return dataset
    from fitgap.data.siblings.sets import NO_LINKS, build_sets

    return dataset.with_sibling_sets(build_sets(dataset, NO_LINKS).keys)
