"""Reading of named inputs and targets, whose examples may differ in length, from a dict of arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedge.data.examples import NumpyArray
from fedge.data.lazy_array import DIGEST_DTYPE, compute_content_digest
from fedge.errors import FedgeError
from fedge.model.batch import MASK_NAME, NamedArrays, create_ragged_array


def read_archive_group(archive: Mapping[str, NumpyArray], group_name: str) -> Any:
    """Return the array `group_name` of an .npz file, or a dict of its arrays `group_name`_NAME, or None."""
    array = archive.get(group_name, archive.get(group_name.upper()))
    if array is not None:
        return array
    prefix = f"{group_name}_"
    return {name.removeprefix(prefix): archive[name] for name in archive if name.startswith(prefix)} or None


def convert_named_arrays(values: Mapping[str, Any], group_name: str, source_name: str) -> NamedArrays:
    """Return the dict `values` as `NamedArrays`. Raise FedgeError unless all have one row per example."""
    arrays = {str(name): convert_sequences(rows, str(name), source_name) for name, rows in values.items()}
    row_counts = {name: len(array) for name, array in arrays.items()}
    if len(set(row_counts.values())) != 1:
        raise FedgeError(
            f"{source_name}: each array of {group_name} needs one row per example, but has {row_counts}."
        )
    return NamedArrays(arrays)


def convert_sequences(rows: Any, array_name: str, source_name: str) -> NumpyArray:
    """Return `rows` as an array of numbers, or as a ragged array if they differ in shape."""
    try:
        array = np.asarray(rows)
    except ValueError:
        array = None
    try:
        if array is None or (array.dtype == object and array.ndim):
            array = create_ragged_array([np.asarray(row) for row in rows])
    except ValueError:
        raise FedgeError(f"{source_name}: an example of {array_name} has rows of different sizes.") from None
    parts = array if array.dtype == object and array.ndim else [array]
    if not array.ndim or any(part.dtype.kind not in "biuf" for part in parts):
        raise FedgeError(f"{source_name}: {array_name} must hold numbers, with one row per example.")
    return array


def compute_row_digests(x: NamedArrays | NumpyArray) -> NumpyArray:
    """Return a digest of each example of `x`, which does not depend on how far the example is padded."""
    arrays = x.arrays if isinstance(x, NamedArrays) else {"x": x}
    digests = []
    for row in range(len(x)):
        mask = arrays[MASK_NAME][row] if MASK_NAME in arrays else None
        content = []
        for name in sorted(arrays):
            values = np.asarray(arrays[name][row], np.float64)
            if mask is not None and values.shape[: mask.ndim] == mask.shape:
                values = values[mask != 0]
            content.append(np.trim_zeros(values.ravel() + 0.0, "b").tobytes())
        digests.append(compute_content_digest(b"/".join(content)))
    return np.frombuffer(b"".join(digests), DIGEST_DTYPE)
