"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from Debian's `dataset-fashion-mnist`.

FASHION_MNIST names another directory with the same four files.
"""

import gzip
import os
from pathlib import Path

import numpy as np

DATA_DIRECTORY = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load_dataset():
    """Return (x, y), (test_x, test_y): float32 images of shape (1, 28, 28) in [0, 1], and int64 labels."""
    if not DATA_DIRECTORY.is_dir():
        raise SystemExit(
            f"There is no {DATA_DIRECTORY}. Install dataset-fashion-mnist, or set FASHION_MNIST."
        )
    return _load_split("train"), _load_split("t10k")


def _load_split(name):
    """Return the images and labels from the files with the prefix `name`."""
    images = _read_idx_file(f"{name}-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, 1, 28, 28)
    return images / np.float32(255), _read_idx_file(f"{name}-labels-idx1-ubyte.gz", header_bytes=8).astype(
        np.int64
    )


def _read_idx_file(name, header_bytes):
    """Return the uint8 values after the first `header_bytes` of the gzipped IDX file `name`."""
    return np.frombuffer(gzip.decompress((DATA_DIRECTORY / name).read_bytes()), np.uint8, offset=header_bytes)
