"""Cuts the bundled sample from Debian's Fashion-MNIST.

apt-get install dataset-fashion-mnist
python scripts/cut_sample.py
"""

import gzip
import struct
from pathlib import Path

FULL_DATASET = Path("/usr/share/datasets/fashion-mnist")
SAMPLE = Path(__file__).parents[1] / "pipeline/fitgap/data/sample"
NUM_IMAGES = 5000


def truncate_idx(idx: bytes, count: int) -> bytes:
    """Returns an IDX file with only its first `count` items."""
    # Four magic bytes, of which the last is the number of axes, and a 32-bit size for each axis.
    header_bytes = 4 + 4 * idx[3]
    (num_items,) = struct.unpack(">I", idx[4:8])
    bytes_per_item = (len(idx) - header_bytes) // num_items
    return idx[:4] + struct.pack(">I", count) + idx[8 : header_bytes + count * bytes_per_item]


if __name__ == "__main__":
    for path in sorted(FULL_DATASET.glob("*-ubyte.gz")):
        sample = truncate_idx(gzip.decompress(path.read_bytes()), NUM_IMAGES)
        (SAMPLE / path.name).write_bytes(gzip.compress(sample, mtime=0))
