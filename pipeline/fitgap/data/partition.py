"""What the split stage decides: which images belong together, their sides, and what leaks."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fitgap.config import paths
from fitgap.config.params import SplitConfig
from fitgap.data import splitting
from fitgap.data.dataset import Dataset
from fitgap.data.leaks import Copies
from fitgap.data.siblings import memory
from fitgap.data.splitting import Splits
from fitgap.utils.files import load_arrays, save_arrays

# In smaller images a sibling cannot be told from a look-alike.
SMALLEST_SIDE = 16


@dataclass(frozen=True, eq=False)
class Partition:
    # Its data set has each set of siblings as a group.
    copies: Copies
    splits: Splits

    @property
    def dataset(self) -> Dataset:
        return self.copies.dataset

    @classmethod
    def of(cls, decoded: Dataset, split: SplitConfig) -> Self:
        wanted = split.siblings or ("together" if decoded.is_user_data else "ignore")
        images = decoded.inputs if decoded.thumbnails is None else decoded.thumbnails
        large = decoded.is_images and max(images.shape[1:3]) >= SMALLEST_SIDE
        searches = large and wanted != "ignore"
        if not searches and decoded.groups is None:
            return cls(Copies.found_in(decoded), splitting.holdout_split(decoded, split))
        # Nothing else pays for importing faiss.
        from fitgap.data.siblings.links import NO_LINKS, find_links
        from fitgap.data.siblings.sets import sets_of

        if not searches:
            # Even then, identical images tie their groups.
            dataset = decoded.with_sets(sets_of(decoded, NO_LINKS).keys)
            return cls(Copies.found_in(dataset), splitting.holdout_split(dataset, split))
        distinct = np.unique(decoded.identities, return_index=True)[1]
        sets = sets_of(decoded, find_links(images, distinct))
        dataset = decoded.with_sets(sets.keys)
        drawn_by = memory.keys_to_draw_by(decoded.split_keys, sets.keys)
        copies = Copies(dataset, decoded.identities[sets.links.pairs], drawn_by, sets.chained)
        return cls(copies, splitting.holdout_split(dataset, split, drawn_by))

    def save(self) -> None:
        folder, dataset, drawn_by = (
            paths.in_project(paths.SPLIT),
            self.dataset,
            self.copies.drawn_by,
        )
        self.splits.save(folder)
        self.copies.save(folder)
        if dataset.apart:
            save_arrays(folder / "sets", {"keys": dataset.split_keys})
        if drawn_by is not None:
            own, chained = (dataset.apart or dataset).split_keys, np.array([self.copies.chained])
            arrays = {"own": own, "drawn_by": drawn_by, "chained": chained}
            save_arrays(folder / memory.FOLDER, arrays)

    @classmethod
    def load(cls) -> Self:
        folder, dataset = (
            paths.in_project(paths.SPLIT),
            Dataset.load(paths.in_project(paths.DECODED)),
        )
        if (folder / "sets").is_dir():
            dataset = dataset.with_sets(load_arrays(folder / "sets")["keys"])
        copies = Copies.load(folder, dataset)
        if (folder / memory.FOLDER).is_dir():
            found = load_arrays(folder / memory.FOLDER)
            copies = Copies(dataset, copies.near, found["drawn_by"], int(found["chained"][0]))
        return cls(copies, Splits.load(folder))
