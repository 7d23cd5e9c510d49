"""IID and non-IID partitioning of one dataset over devices."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedge.errors import FedgeError

RowIndices: TypeAlias = NDArray[np.intp]

_DEFAULT_PARAMETERS = {"iid": 1, "dirichlet": 0.5, "shards": 2, "sizes": 1}
SPLIT_EXAMPLES = "iid, dirichlet:0.5, shards:2 or sizes:1"


def partition_dataset(
    row_count: int, labels: NDArray[Any] | None, device_count: int, split: str, seed: int
) -> list[RowIndices]:
    """Partition the indices of `row_count` rows into `device_count` disjoint, non-empty arrays.

    `split` is `METHOD` or `METHOD:PARAMETER`. Raise `FedgeError` if it is invalid, if it needs class
    labels and `labels` has none, or if there are too few rows.
    """
    method, parameter = _parse_split(split)
    if device_count > row_count:
        raise FedgeError(f"{row_count} examples can't be split over {device_count} devices. Lower --devices.")
    rng = np.random.default_rng(seed)
    rows = rng.permutation(row_count)
    if method == "iid":
        return np.array_split(rows, device_count)
    if method == "sizes":
        return _partition_log_normal(rows, device_count, parameter, rng)
    if (
        not isinstance(labels, np.ndarray)
        or labels.dtype == object
        or labels.size != row_count
        or (labels % 1).any()
    ):
        raise FedgeError(f"--split {method} needs one class for each example. Use iid or sizes.")
    labels = labels.ravel()
    sorted_rows = rows[np.argsort(labels[rows], kind="stable")]
    if method == "shards":
        return _partition_shards(sorted_rows, device_count, parameter, rng)
    class_starts = np.flatnonzero(np.diff(labels[sorted_rows])) + 1
    return _partition_dirichlet(np.split(sorted_rows, class_starts), device_count, parameter, rng)


def _parse_split(split: str) -> tuple[str, float]:
    """Return the method and the parameter of a string such as `dirichlet:0.5`."""
    method, _, parameter_text = split.lower().partition(":")
    try:
        parameter = float(parameter_text or _DEFAULT_PARAMETERS[method])
    except (KeyError, ValueError):
        parameter = math.nan
    if method not in _DEFAULT_PARAMETERS or not 0 < parameter < 1e6:
        raise FedgeError(f"--split {split} is not one of {SPLIT_EXAMPLES}, with a number above zero.")
    return method, parameter


def _partition_log_normal(
    rows: RowIndices, device_count: int, sigma: float, rng: np.random.Generator
) -> list[RowIndices]:
    """Give each device one row, and divide the remaining rows in log-normal proportions."""
    log_sizes = rng.normal(0, sigma, device_count)
    cumulative_sizes = np.cumsum(np.exp(log_sizes - log_sizes.max()))
    remaining_count = len(rows) - device_count
    boundaries = np.rint(remaining_count * cumulative_sizes[:-1] / cumulative_sizes[-1]).astype(int)
    return np.split(rows, boundaries + np.arange(1, device_count))


def _partition_shards(
    sorted_rows: RowIndices, device_count: int, shards_per_device: float, rng: np.random.Generator
) -> list[RowIndices]:
    """Cut the rows, sorted by class, into shards and assign these at random (McMahan et al., 2017)."""
    if not float(shards_per_device).is_integer() or device_count * shards_per_device > len(sorted_rows):
        raise FedgeError(
            f"--split shards:{shards_per_device:g} needs a whole number of shards, and an example for each."
        )
    shards = np.array_split(sorted_rows, device_count * int(shards_per_device))
    assignments = rng.permutation(len(shards)).reshape(device_count, -1)
    return [np.concatenate([shards[index] for index in shard_indices]) for shard_indices in assignments]


def _partition_dirichlet(
    rows_by_class: list[RowIndices], device_count: int, alpha: float, rng: np.random.Generator
) -> list[RowIndices]:
    """Divide each class in Dirichlet(`alpha`) proportions, as NIID-Bench does (Li et al., 2022)."""
    device_of_row = np.empty(sum(map(len, rows_by_class)), np.intp)
    for class_rows in rows_by_class:
        counts = rng.multinomial(len(class_rows), rng.dirichlet(np.full(device_count, alpha)))
        device_of_row[class_rows] = np.repeat(np.arange(device_count), counts)
    empty_devices = np.flatnonzero(np.bincount(device_of_row, minlength=device_count) == 0)
    if len(empty_devices):
        # Move one row to each empty device. No device's first row moves, so no other becomes empty.
        first_rows = np.unique(device_of_row, return_index=True)[1]
        movable_rows = np.delete(np.arange(len(device_of_row)), first_rows)
        device_of_row[rng.choice(movable_rows, len(empty_devices), replace=False)] = empty_devices
    return np.split(np.argsort(device_of_row, kind="stable"), np.cumsum(np.bincount(device_of_row))[:-1])
