"""Conversion of an Arrow array to a column, without a Python object for each cell."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow
from pyarrow import types

from fedge.data.columns import Column, PythonCells, split_encoded_dates
from fedge.data.examples import NumpyArray
from fedge.data.value_parser import format_cell

# Arrow omits the seconds of earlier offsets from UTC, and applies no daylight saving after this range.
_EXACT_OFFSET_RANGE = np.array(["1973", "2038"], "M8[Y]")


def combine_chunks(column: pyarrow.ChunkedArray) -> pyarrow.Array:
    """Return `column` as one array without dictionary encoding."""
    if types.is_dictionary(column.type):  # The union of the chunks' dictionaries may overflow the index type.
        column = column.cast(column.type.value_type)
    return column.combine_chunks()


def convert_to_list(array: pyarrow.Array) -> list[Any]:
    """Return the cells of `array` as Python values, or as text if `datetime` cannot represent them."""
    with suppress(OverflowError, ValueError):
        return list(array.to_pylist())
    if types.is_timestamp(array.type) and array.type.unit == "ns":  # Only pandas represents nanoseconds.
        return convert_to_list(array.cast(pyarrow.timestamp("us", array.type.tz), safe=False))
    return list(array.cast(pyarrow.string()).to_pylist())


class ArrowCells:
    """`TypedCells` that are an Arrow array without dictionary encoding."""

    def __init__(self, array: pyarrow.Array) -> None:
        self._array = array

    def convert_to_numbers(self) -> NumpyArray | None:
        array = self._array
        if not any(check(array.type) for check in (types.is_floating, types.is_integer, types.is_boolean)):
            return PythonCells(convert_to_list(array)).convert_to_numbers()
        return np.asarray(array.to_numpy(zero_copy_only=False), np.float64)

    def convert_to_texts(self) -> Column:
        with suppress(pyarrow.ArrowNotImplementedError):  # Lists and structs have no dictionary encoding.
            encoded = self._array.dictionary_encode(null_encoding="encode")
            codes = encoded.indices.to_numpy().astype(np.intp)
            return Column(list(map(format_cell, convert_to_list(encoded.dictionary))), codes)
        return PythonCells(convert_to_list(self._array)).convert_to_texts()

    def convert_to_dates(self) -> Column:
        array = self._array
        if types.is_date(array.type) or (types.is_timestamp(array.type) and _has_exact_offsets(array)):
            with suppress(pyarrow.ArrowInvalid):  # Arrow finds no database of time zones on some systems.
                texts = array.cast(pyarrow.string()).fill_null("")
                return split_encoded_dates(texts.cast(pyarrow.binary()).to_pylist())
        return PythonCells(convert_to_list(array)).convert_to_dates()


def _has_exact_offsets(timestamps: pyarrow.Array) -> bool:
    """Return whether Arrow formats each of `timestamps` with its true offset from UTC."""
    if timestamps.type.tz in (None, "UTC"):
        return True
    start, end = _EXACT_OFFSET_RANGE
    instants = timestamps.drop_null().to_numpy()
    return bool(((instants >= start) & (instants < end)).all())
