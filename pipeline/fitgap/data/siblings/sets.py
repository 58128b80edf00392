"""Turns links between images into sets that a split keeps together, none of them too large.

The graph's nodes are split keys: an image with its exact copies, or one of the user's groups.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fitgap.data.dataset import Dataset

# A set is too large beyond this share of all images, or of an average class.
MAX_SHARE_OF_IMAGES, MAX_SHARE_OF_CLASS = 0.2, 0.5
# Such a set is cut into pieces of this share, small enough for a random split to come out even.
PIECE_SHARE = 0.02
# A set of this many images is never too large.
MIN_SIZE_LIMIT = 8


@dataclass(frozen=True)
class Links:
    """Pairs of siblings."""

    # Rows of the data set, (links, 2).
    pairs: np.ndarray
    strength: np.ndarray
    # Whether the two are copies, or far more alike than their look-alikes are.
    stands_out: np.ndarray

    def select(self, index: np.ndarray) -> "Links":
        return Links(self.pairs[index], self.strength[index], self.stands_out[index])


NO_LINKS = Links(np.empty((0, 2), np.int64), np.empty(0), np.empty(0, bool))


@dataclass(frozen=True)
class SiblingSets:
    # For each image, the least split key in its set.
    keys: np.ndarray
    # The links that were believed, including those across which a set had to be cut.
    links: Links
    # How many images were in chains that were too large.
    chained: int


def build_sets(dataset: Dataset, links: Links) -> SiblingSets:
    """Join linked images into sets. Labels play no part, so test labels cannot move an image."""
    keys, nodes, node_sizes = np.unique(dataset.split_keys, return_inverse=True, return_counts=True)
    max_share = min(MAX_SHARE_OF_IMAGES, MAX_SHARE_OF_CLASS / len(dataset.classes))
    max_set_size = max(MIN_SIZE_LIMIT, max_share * len(dataset))
    max_piece_size = max(MIN_SIZE_LIMIT, min(PIECE_SHARE, max_share) * len(dataset))

    def in_oversized_set(pairs: np.ndarray) -> np.ndarray:
        """Return for each image whether these pairs put it in a set that is too large."""
        components = label_components(nodes[pairs], len(keys))
        is_large = np.bincount(components, node_sizes) > max_set_size
        has_several_nodes = np.bincount(components) > 1
        return (is_large & has_several_nodes)[components[nodes]]

    # A backdrop that all images share links them all, but none of those links stands out.
    links = _add_exact_copies(dataset, links)
    chained = in_oversized_set(_joining_pairs(dataset, links))
    links = links.select(links.stands_out | ~chained[links.pairs[:, 0]])

    # What is still too large, such as one long film, is cut at its weakest links.
    links = links.select(np.argsort(-links.strength, kind="stable"))
    pairs = _joining_pairs(dataset, links)
    edges = nodes[pairs]
    needs_cutting = in_oversized_set(pairs)[pairs[:, 0]]
    keep = ~needs_cutting
    keep[needs_cutting] = _edges_within_limit(edges[needs_cutting], node_sizes, max_piece_size)

    components = label_components(edges[keep], len(keys))
    least_keys = keys[np.unique(components, return_index=True)[1]]
    return SiblingSets(least_keys[components[nodes]], links, int(chained.sum()))


def _add_exact_copies(dataset: Dataset, links: Links) -> Links:
    """Add links between identical images that are in different groups."""
    identities, keys = dataset.identities, dataset.split_keys
    order = np.lexsort((keys, identities))
    first, second = order[:-1], order[1:]
    crosses_groups = (identities[first] == identities[second]) & (keys[first] != keys[second])
    pairs = np.column_stack([first, second])[crosses_groups]
    return Links(
        np.concatenate([links.pairs, pairs]),
        np.concatenate([links.strength, np.full(len(pairs), np.inf)]),
        np.concatenate([links.stands_out, np.ones(len(pairs), bool)]),
    )


def _joining_pairs(dataset: Dataset, links: Links) -> np.ndarray:
    """Return the linked pairs that join sets.

    Groups are not joined across the source's own splits: one leaked image would then take its
    whole group out of the claim. Requested images join nothing, so that they move no other image.
    """
    pairs = links.pairs[~dataset.is_requested[links.pairs].any(1)]
    if dataset.groups is None:
        return pairs
    splits = dataset.source_splits[pairs]
    return pairs[splits[:, 0] == splits[:, 1]]


def label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return the number of each node's connected component."""
    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _edges_within_limit(edges: np.ndarray, node_sizes: np.ndarray, limit: float) -> np.ndarray:
    """Add the edges in order by union-find, skipping any that would join over `limit` images.

    Return for each edge whether it was added.
    """
    parents, sizes = list(range(len(node_sizes))), node_sizes.tolist()

    def find_root(node: int) -> int:
        while parents[node] != node:
            node = parents[node]
        return node

    added = np.zeros(len(edges), bool)
    for index, edge in enumerate(edges.tolist()):
        smaller, larger = sorted(map(find_root, edge), key=lambda root: sizes[root])
        if smaller != larger and sizes[smaller] + sizes[larger] <= limit:
            parents[smaller] = larger
            sizes[larger] += sizes[smaller]
            added[index] = True
    return added
