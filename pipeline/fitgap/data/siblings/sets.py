"""From links between images to sets that a split never parts, none of them too large to place."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fitgap.data.dataset import Dataset
from fitgap.data.siblings.links import Links

# A set is too large beyond this share of the images, or of an average class.
MOST_OF_ALL, MOST_OF_A_CLASS = 0.2, 0.5
# What is too large is cut into pieces of this share, small enough for a draw to come out even.
PIECE = 0.02
NEVER_TOO_LARGE = 8


class Sets(NamedTuple):
    # For each image, the least split key in its set.
    keys: np.ndarray
    # Those that still count.
    links: Links
    # How many images were in chains that had to be cut.
    chained: int


def _with_copies(dataset: Dataset, links: Links) -> Links:
    """Identical images in different groups tie those groups."""
    order = np.lexsort((dataset.split_keys, dataset.identities))
    pairs = np.column_stack([order[:-1], order[1:]])
    same, together = (np.equal(*at[pairs.T]) for at in (dataset.identities, dataset.split_keys))
    pairs = pairs[same & ~together]
    copies = Links(pairs, np.full(len(pairs), np.inf), np.ones(len(pairs), bool))
    return Links(*map(np.concatenate, zip(links, copies, strict=True)))


def _components(edges: np.ndarray, count: int) -> np.ndarray:
    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), (count, count))
    return connected_components(graph, directed=False)[1]


def _fitting(edges: np.ndarray, sizes: np.ndarray, most: float) -> np.ndarray:
    """Which edges, taken in their order, join no more than `most` images."""
    parent, held, taken = list(range(len(sizes))), sizes.tolist(), np.zeros(len(edges), bool)

    def root(unit: int) -> int:
        while parent[unit] != unit:
            unit = parent[unit]
        return unit

    for at, ends in enumerate(edges.tolist()):
        small, large = sorted(map(root, ends), key=held.__getitem__)
        if small != large and held[small] + held[large] <= most:
            parent[small], held[large], taken[at] = large, held[small] + held[large], True
    return taken


def sets_of(dataset: Dataset, links: Links) -> Sets:
    """No label has a say, so that test labels cannot move an image."""
    keys, unit_of, sizes = np.unique(dataset.split_keys, return_inverse=True, return_counts=True)
    share = min(MOST_OF_ALL, MOST_OF_A_CLASS / len(dataset.classes))
    links = _with_copies(dataset, links)

    def joining(links: Links) -> Links:
        """One leak across a source's own sides must not void a whole group of the user's."""
        return links.where(np.equal(*dataset.given[links.pairs.T]) | (dataset.groups is None))

    def in_a_giant(links: Links) -> np.ndarray:
        component = _components(unit_of[joining(links).pairs], len(keys))
        giant = np.bincount(component, sizes) > max(NEVER_TOO_LARGE, share * len(dataset))
        return (giant & (np.bincount(component) > 1))[component[unit_of]]

    # A backdrop that all images share links them all, and none of them distinctly.
    chained = in_a_giant(links)
    links = links.where(links.distinct | ~chained[links.pairs[:, 0]])
    links = links.where(np.argsort(-links.strength, kind="stable"))
    pairs = joining(links).pairs
    edges, to_cut = unit_of[pairs], in_a_giant(links)[pairs[:, 0]]
    kept = ~to_cut
    kept[to_cut] = _fitting(
        edges[to_cut], sizes, max(NEVER_TOO_LARGE, min(PIECE, share) * len(dataset))
    )
    component = _components(edges[kept], len(keys))
    least = keys[np.unique(component, return_index=True)[1]]
    return Sets(least[component[unit_of]], links, int(chained.sum()))
