"""One block of a table's cells by column, so that each distinct text is converted once."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from fedge import _core
from fedge.data.examples import FLOAT32_MAX, NumpyArray
from fedge.data.table_header import TableHeader
from fedge.data.value_parser import DECODE_ERROR_HANDLER, format_cell, is_number
from fedge.settings import Data

_NUMBER_TYPES = frozenset((float, int, bool, type(None)))  # numpy converts None to NaN.


@dataclass(frozen=True)
class Column:
    """The cells of one column."""

    texts: Sequence[str]
    # Each cell's index in `texts`, or -1 for a number, without trailing -1s. If None, `texts` has every cell.
    codes: NumpyArray | None = None
    # The value of each cell that is a number. For dates, the values of each cell's runs of digits: `texts`
    # then holds templates, in which every digit is a 9.
    numbers: NumpyArray | None = None

    @classmethod
    def from_arrays(cls, texts: list[bytes], codes: NumpyArray, numbers: NumpyArray) -> Self:
        """Return the column that a function of `_core` has split."""
        return cls([text.decode("utf-8", DECODE_ERROR_HANDLER) for text in texts], codes, numbers)

    def expand_values(self, text_values: NumpyArray, number_values: NumpyArray | None = None) -> NumpyArray:
        """Return a value for each cell, given one for each of `texts` and for each of `numbers`."""
        if self.codes is None:
            return text_values
        if number_values is None or not len(number_values):
            return text_values[self.codes]
        if len(text_values):
            number_values = number_values.copy()
            rows = np.flatnonzero(self.codes >= 0)
            number_values[rows] = text_values[self.codes[rows]]
        return number_values

    def map_texts(self, convert: Callable[[str], str]) -> Self:
        """Return this column with `convert` applied to each text."""
        return replace(self, texts=list(map(convert, self.texts)))


class ColumnBlock(NamedTuple):
    """The columns that a job uses, by their index in the table."""

    row_count: int
    values: dict[int, Column]
    dates: dict[int, Column]


def transpose_records(records: Sequence[list[str]], header: TableHeader) -> ColumnBlock:
    """Return the columns of `records`, which all have the same length."""
    cells: Sequence[Sequence[str]] = list(zip(*records, strict=True)) or [()] * len(header.cells)
    dates = {index: _split_dates(cells[index]) for index in header.date_indices}
    return ColumnBlock(len(records), {index: Column(cells[index]) for index in header.value_indices}, dates)


def _split_dates(cells: Sequence[str]) -> Column:
    return split_encoded_dates([cell.encode("utf-8", "replace") for cell in cells])


def split_encoded_dates(cells: list[bytes]) -> Column:
    """Return the templates and the digits of the UTF-8 `cells`."""
    return Column.from_arrays(*_core.split_digit_groups(cells))


class TypedCells(Protocol):
    """The cells of one column of a table that is not text."""

    def convert_to_numbers(self) -> NumpyArray | None:
        """Return the cells as float64, with NaN for a missing one, or None unless all are numbers."""

    def convert_to_texts(self) -> Column:
        """Return the cells as `format_cell` writes them."""

    def convert_to_dates(self) -> Column:
        """Return the cells as a column of dates."""


class PythonCells:
    """`TypedCells` that are Python values."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values

    def convert_to_numbers(self) -> NumpyArray | None:
        if _NUMBER_TYPES.issuperset(map(type, self._values)):
            with suppress(OverflowError):
                return np.array(self._values, np.float64)
        return None

    def convert_to_texts(self) -> Column:
        values = self._values
        return Column(values if {str}.issuperset(map(type, values)) else list(map(format_cell, values)))

    def convert_to_dates(self) -> Column:
        return _split_dates(self.convert_to_texts().texts)


def build_typed_block(
    columns: Mapping[int, TypedCells], row_count: int, header: TableHeader, data_settings: Data
) -> ColumnBlock | None:
    """Return the block of `columns`, by their index in `header`, without formatting numbers as text.

    Return None unless a numeric column has only numbers, which rules out a blank row or a repeated header.
    """
    if any(isinstance(value, str) for value in data_settings.missing_values or ()):
        return None
    values = {}
    for index in header.list_numeric_columns(data_settings):
        numbers = columns[index].convert_to_numbers()
        if numbers is not None and not (np.abs(numbers) > FLOAT32_MAX).any():
            values[index] = Column([], np.empty(0, np.intp), numbers)
    if not values:
        return None
    for index in set(header.value_indices) - values.keys():
        values[index] = columns[index].convert_to_texts()
    dates = {index: columns[index].convert_to_dates() for index in header.date_indices}
    return ColumnBlock(row_count, values, dates)


def split_text(
    text: bytes, header: TableHeader, data_settings: Data, column_count: int, decimal_mark: str | None
) -> ColumnBlock | None:
    """Return the columns of the UTF-8 `text`, or None unless each record has `column_count` cells.

    The result is also None for a blank line, a repeated header, an open quote or a NUL.
    """
    if not header.delimiter or not text or b"\0" in text:
        return None
    if header.delimiter == " ":
        text = text.replace(b"\t", b" ")
    kinds = dict.fromkeys(header.value_indices, "text")
    missing_texts = [value for value in data_settings.missing_values or () if isinstance(value, str)]
    if not any(map(is_number, missing_texts)):
        kinds |= dict.fromkeys(header.list_numeric_columns(data_settings), decimal_mark or "")
    result = _core.split_table_block(
        text,
        ord(header.delimiter),
        column_count,
        [[cell.encode("utf-8", DECODE_ERROR_HANDLER) for cell in row] for row in header.records if row],
        [*kinds.items(), *((index, "digits") for index in header.date_indices)],
    )
    if result is None:
        return None
    row_count, arrays = result
    columns = (Column.from_arrays(*column_arrays) for column_arrays in arrays)
    values = {index: next(columns) for index in kinds}
    return ColumnBlock(row_count, values, {index: next(columns) for index in header.date_indices})


def find_irregular_lines(lines: Sequence[bytes], header: TableHeader) -> list[int]:
    """Return the indices of the `lines` that may be blank, torn or a repeated header."""
    delimiter = header.delimiter.encode()
    if delimiter == b" ":
        counts = np.array([len(line.split()) for line in lines])
    else:
        counts = np.array([line.count(delimiter) for line in lines])
    ignored = delimiter + b' "\r\n'
    prefixes = tuple(
        next(filter(None, row), "").encode("utf-8", DECODE_ERROR_HANDLER)
        for row in header.records
        if any(row)
    )
    is_irregular = np.array(
        [not (cells := line.lstrip(ignored)) or cells.startswith(prefixes) or 0 in line for line in lines]
    )
    regular_count = np.bincount(counts[~is_irregular], minlength=1).argmax()
    return np.flatnonzero(is_irregular | (counts != regular_count)).tolist()
