"""Cut the bundled sample from Debian's Fashion-MNIST.

apt-get install dataset-fashion-mnist
python scripts/cut_sample.py
"""

import gzip
import struct
from pathlib import Path

FULL = Path("/usr/share/datasets/fashion-mnist")
SAMPLE = Path(__file__).parents[1] / "pipeline/fitgap/data/sample"
IMAGES = 5000


def first_items(idx: bytes, count: int) -> bytes:
    """An IDX file is four magic bytes, a 32-bit size for each axis, then the items."""
    header = 4 + 4 * idx[3]
    (total,) = struct.unpack(">I", idx[4:8])
    item = (len(idx) - header) // total
    return idx[:4] + struct.pack(">I", count) + idx[8 : header + count * item]


if __name__ == "__main__":
    for path in sorted(FULL.glob("*-ubyte.gz")):
        cut = first_items(gzip.decompress(path.read_bytes()), IMAGES)
        (SAMPLE / path.name).write_bytes(gzip.compress(cut, mtime=0))
