"""Numbers such as -9999 that a logger writes in place of a missing value."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

import numpy as np

from fedge.data.examples import FileRows, NumpyArray
from fedge.data.value_parser import CellError, normalize_text, parse_number, parse_numbers
from fedge.errors import FedgeError
from fedge.settings import Data

COMMON_SENTINELS = np.array([-200, -999, -999.9, -999.99, -9900, -9999, -9999.9, -99999, -32768], np.float32)


def replace_sentinels(values: NumpyArray, data_settings: Data) -> tuple[NumpyArray, NumpyArray]:
    """Return `values` with NaN for each number in data.missing_values, and the mask of those."""
    numbers = [value for value in data_settings.missing_values or () if not isinstance(value, str)]
    is_sentinel = np.isin(values, np.array(numbers, values.dtype if values.dtype.kind == "f" else None))
    return (np.where(is_sentinel, np.nan, values) if is_sentinel.any() else values), is_sentinel


def find_missing_cells(cells: Sequence[str], data_settings: Data, decimal_mark: str) -> set[str]:
    """Return those of `cells` that equal one of data.missing_values, as a number or as normalized text."""
    missing_values = {
        normalize_text(value) if isinstance(value, str) else value
        for value in data_settings.missing_values or ()
    }
    distinct_cells = list(set(cells))
    if not any(isinstance(value, str) for value in missing_values):
        with suppress(CellError):  # Only a column with text needs Python code for each cell.
            _, is_sentinel = replace_sentinels(parse_numbers(distinct_cells, decimal_mark), data_settings)
            return set(compress(distinct_cells, is_sentinel))
    return {
        cell
        for cell in distinct_cells
        if normalize_text(cell) in missing_values or parse_number(cell, decimal_mark) in missing_values
    }


def check_no_sentinels(rows: FileRows, file_name: str) -> None:
    """Raise FedgeError if a common sentinel occurs repeatedly, far below its columns' other values."""
    counts: Counter[float] = Counter()
    for values in (rows.x, rows.y):
        if values is None or values.dtype.kind != "f" or not values.size:
            continue
        if not np.fmin.reduce(values, axis=None) <= COMMON_SENTINELS.max():
            continue
        for column in values.reshape(len(values), -1).T:
            lowest = np.fmin.reduce(column)
            others = column[column > lowest] if np.float32(lowest) in COMMON_SENTINELS else column[:0]
            if len(others) and 0 < np.ptp(others) < 2 * (others.min() - lowest):
                counts[float(lowest)] += int(np.sum(column == lowest))
    for sentinel, count in counts.items():
        if count > 1:
            raise FedgeError(
                f"{file_name} holds {sentinel:g} in {count:,} cells, far below its other values. Set "
                f"data.missing_values = [{sentinel:g}] if that marks a missing value, or [] if it is real."
            )
