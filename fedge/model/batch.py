"""The inputs and targets of a batch, which are one array or several named ones, and data sets of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

# The x or the y of a batch. Each array has one row per example.
Arrays: TypeAlias = NDArray[Any] | dict[str, NDArray[Any]]

IGNORE_INDEX = -100  # The label that torch's losses skip by default.
MASK_NAME = "attention_mask"  # The input that is 0 at padded positions.
TOKENS_NAME = "input_ids"

T = TypeVar("T")


class RowSource(Protocol):
    """The x or the y of a data set, from which batches are taken. An ndarray is one."""

    def __len__(self) -> int: ...

    def take(self, rows: Any, /, axis: int) -> Any:
        """Return the examples at the indices `rows` as `Arrays`. `axis` is always 0."""


@dataclass(frozen=True, eq=False)
class NamedArrays:
    """A `RowSource` of named arrays in memory. Indexing selects rows, as it does for an ndarray."""

    arrays: dict[str, NDArray[Any]]

    def __len__(self) -> int:
        return count_rows(self.arrays)

    def __getitem__(self, selection: NDArray[Any] | slice) -> "NamedArrays":
        return NamedArrays({name: array[selection] for name, array in self.arrays.items()})

    def take(self, rows: Any, /, axis: int = 0) -> dict[str, NDArray[Any]]:
        """Return the examples at the indices `rows`."""
        return {name: array.take(rows, axis) for name, array in self.arrays.items()}


def count_rows(arrays: Arrays) -> int:
    """Return the number of examples in `arrays`. For a dict, `len` would count the names."""
    return len(next(iter(arrays.values())) if isinstance(arrays, dict) else arrays)


def map_arrays(function: Callable[[Any], Any], arrays: Any) -> Any:
    """Return `function(arrays)`, or for a dict, a dict of its result for each value. None stays None."""
    if isinstance(arrays, dict):
        return {name: function(array) for name, array in arrays.items()}
    return None if arrays is None else function(arrays)


def get_port_values(x: T | dict[str, T], y: T | dict[str, T] | None = None) -> dict[str, T]:
    """Return the values of `x` and `y` under their input names in the graphs: "x" or "x/NAME", and so on."""
    values: dict[str, T] = {}
    for prefix, group in (("x", x), ("y", y)):
        if isinstance(group, dict):
            values |= {f"{prefix}/{name}": value for name, value in group.items()}
        elif group is not None:
            values[prefix] = group
    return values


def create_ragged_array(rows: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Return a one-dimensional array of objects, which holds examples that differ in shape."""
    return np.fromiter(rows, object, len(rows))


def resize_axis(array: NDArray[Any], axis: int, size: int, padding: float) -> NDArray[Any]:
    """Return `array` with `axis` truncated to `size`, or extended to it with the value `padding`."""
    if array.shape[axis] >= size:
        return np.ascontiguousarray(array[(slice(None),) * axis + (slice(size),)])
    pad_widths = [(0, 0)] * array.ndim
    pad_widths[axis] = (0, size - array.shape[axis])
    return np.pad(array, pad_widths, constant_values=padding)
