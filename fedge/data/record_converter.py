"""Conversion of a table's records to rows of numbers, one block at a time."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, Self

import numpy as np

from fedge.data import value_parser
from fedge.data.column_converter import CategoryCounts, ColumnConverter
from fedge.data.columns import (
    ColumnBlock,
    PythonCells,
    TypedCells,
    build_typed_block,
    find_irregular_lines,
    split_text,
    transpose_records,
)
from fedge.data.csv_layout import parse_records
from fedge.data.examples import FileRows, NumpyArray
from fedge.data.table_header import GAP_MARKER, TableHeader
from fedge.data.timestamps import DateError, TimestampParser
from fedge.data.value_parser import DECODE_ERROR_HANDLER, CellError, normalize_text
from fedge.errors import FedgeError
from fedge.settings import Data

# A file may have this many torn rows, plus this fraction of its rows. More indicate a wrong layout.
MAX_TORN_ROWS = 2
MAX_TORN_FRACTION = 0.01
_DATE_PATTERN = re.compile(r'[ "]*\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\1\d{2,4}(?![\d.])')


def _get_max_torn_rows(row_count: int) -> float:
    return min(MAX_TORN_ROWS + MAX_TORN_FRACTION * row_count, row_count)


class RowBlocks:
    """The converted rows of one file, which holds at most about twice data.max_examples."""

    def __init__(self, data_settings: Data) -> None:
        self._data_settings = data_settings
        self._blocks: list[FileRows] = []
        self._unmerged_row_count = 0

    def append_rows(self, rows: FileRows) -> None:
        """Add the next `rows` of the file."""
        self._blocks.append(rows)
        self._unmerged_row_count += len(rows.x)
        if self._data_settings.max_examples and self._unmerged_row_count > len(self._blocks[0].x):
            self.merge_rows()

    def merge_rows(self, last_row: FileRows | None = None) -> FileRows:
        """Return all rows that data.max_examples includes, followed by `last_row`, which is not kept."""
        rows = FileRows.concatenate(self._blocks).discard_oldest(self._data_settings)
        row_count = len(rows.x)
        if last_row:
            rows = FileRows.concatenate([rows, last_row])
        self._blocks = [rows.take(slice(row_count))]
        self._unmerged_row_count = 0
        return rows


@dataclass(frozen=True)
class RecordConverter:
    """The conversion state at one position in a file. `convert_records` returns the next state."""

    file_name: str
    header: TableHeader
    data_settings: Data
    class_count: int | None
    record_count: int  # Includes the header and empty records, so it matches a spreadsheet's row number.
    decimal_mark: str | None  # None until it is configured or detected.
    run_length: int = 0  # The number of consecutive valid rows that end at this position.
    category_counts: dict[str, CategoryCounts] = field(default_factory=dict)  # Shared by a file's states.
    date_parsers: dict[tuple[int, ...], TimestampParser] = field(default_factory=dict)
    row_count: int = 0  # The rows that have the right number of cells.
    dropped_count: int = 0  # Those of them that have a missing value.
    torn_count: int = 0  # The rows that are cut short, joined to another, or overwritten with NULs.
    first_torn_row: str = ""  # Its number, and what is wrong with it.

    @classmethod
    def create(
        cls, file_name: str, header: TableHeader, data_settings: Data, class_count: int | None
    ) -> Self:
        """Return the state before the first row."""
        decimal_mark = data_settings.decimal if header.delimiter else "."
        return cls(file_name, header, data_settings, class_count, header.line_number, decimal_mark)

    def convert_text(self, text: bytes) -> tuple[FileRows, Self] | None:
        """Return `convert_records` of the UTF-8 lines in `text`, without creating a string for each cell.

        Return None if a cell is invalid or a quote is not closed. `convert_records` then handles the lines.
        """
        if block := self._split_text(text):
            return self._convert_valid_block(block, block.row_count)
        return self._convert_irregular_text(text) if self.header.delimiter and text else None

    def convert_typed_columns(
        self, columns: Mapping[int, TypedCells], row_count: int, first_row: Iterable[Any]
    ) -> tuple[FileRows, Self] | None:
        """Like `convert_text`, for the `columns` that the job uses. `first_row` has a value for every one."""
        if not self.row_count:
            self._check_time_order(list(map(value_parser.format_cell, first_row)))
        block = build_typed_block(columns, row_count, self.header, self.data_settings)
        return block and self._convert_valid_block(block, row_count)

    def convert_typed_rows(self, rows: Sequence[Sequence[Any]]) -> tuple[FileRows, Self] | None:
        """Like `convert_text`, for `rows` of Python values."""
        if set(map(len, rows)) != {self._count_columns()}:
            return None
        columns = {
            index: PythonCells(list(map(itemgetter(index), rows))) for index in self.header.used_indices
        }
        return self.convert_typed_columns(columns, len(rows), rows[0])

    def _split_text(self, text: bytes) -> ColumnBlock | None:
        if self.header.delimiter and not self.row_count:
            first_line = text[: text.find(b"\n")].decode(errors="replace")
            self._check_time_order(first_line.split(self.header.delimiter))
        return split_text(text, self.header, self.data_settings, self._count_columns(), self.decimal_mark)

    def _convert_irregular_text(self, text: bytes) -> tuple[FileRows, Self] | None:
        """Parse only the irregular lines of `text` in Python. Remove or repair each, and split the result."""
        lines = text.splitlines(keepends=True)
        line_indices = find_irregular_lines(lines, self.header)
        delimiter = self.header.delimiter
        irregular_lines = [lines[index].decode("utf-8", DECODE_ERROR_HANDLER) for index in line_indices]
        try:
            *records, open_record = parse_records([*irregular_lines, "\n"], delimiter)
        except csv.Error:  # A line may be the continuation of a quoted cell.
            return None
        if open_record or not records or len(records) != len(line_indices):
            return None
        usable_indices, record_problems = self._select_records(records)
        for index in line_indices:
            lines[index] = b""
        for index in usable_indices:
            line = delimiter.join('"' + cell.replace('"', '""') + '"' for cell in records[index]) + "\n"
            lines[line_indices[index]] = line.encode("utf-8", DECODE_ERROR_HANDLER)
        row_indices = np.flatnonzero(np.fromiter(map(bool, lines), bool))
        block = self._split_text(b"".join(lines))
        if not block or block.row_count != len(row_indices):  # A quoted cell spans several lines.
            return None
        problems = {line_indices[index]: problem for index, problem in record_problems.items()}
        return self._convert_valid_block(block, len(lines), problems, row_indices)

    def _convert_valid_block(
        self,
        block: ColumnBlock,
        record_count: int,
        problems: Mapping[int, str] = {},
        row_indices: Sequence[int] | NumpyArray = (),
    ) -> tuple[FileRows, Self] | None:
        """Convert `block`, which has those of `record_count` records that are at `row_indices`."""
        with suppress(CellError):
            rows, state = self._convert_block(block, np.searchsorted(row_indices, list(problems)).tolist())
            return rows, state._add_records(record_count, problems)
        return None

    def convert_records(self, records: list[list[str]]) -> tuple[FileRows, Self]:
        """Return the valid rows of `records`, and the state after them.

        Raise FedgeError, with the row and column, for an invalid cell.
        """
        header = self.header
        indices, problems = self._select_records(records)
        if indices and not self.row_count:
            self._check_time_order(records[indices[0]])

        def convert_rows() -> tuple[FileRows, Self]:
            block = transpose_records([records[index] for index in indices], header)
            return self._convert_block(block, np.searchsorted(indices, list(problems)).tolist())

        state: Self
        try:
            try:
                rows, state = convert_rows()
            except DateError as error:  # A line that is cut within its timestamp is joined to the next one.
                max_count = _get_max_torn_rows(self.row_count + len(indices) - len(error.rows))
                is_timestamp = error.column_index in header.timestamp_indices
                if not (is_timestamp and error.is_malformed) or self.torn_count + len(error.rows) > max_count:
                    raise
                torn_indices = {indices[row] for row in error.rows}
                problems |= dict.fromkeys(torn_indices, error.message)
                indices = [index for index in indices if index not in torn_indices]
                rows, state = convert_rows()
        except CellError as error:
            location = f"row {self.record_count + indices[error.row_index] + 1}"
            if error.column_index is not None:
                location += f", column {header.cells[error.column_index].strip()!r}"
            raise FedgeError(f"{self.file_name}, {location}: {error.message}") from None
        return rows, state._add_records(len(records), problems)

    def _select_records(self, records: list[list[str]]) -> tuple[list[int], dict[int, str]]:
        """Return the result of `_normalize_records` for the `records` that are neither blank nor headers."""
        header = self.header
        # Repeated headers are skipped, because a logger that restarts writes its header again.
        header_rows = header.records
        indices = [
            index
            for index, row in enumerate(records)
            if row not in header_rows and ("".join(row).strip() or (row and not header.delimiter))
        ]
        return self._normalize_records(records, indices)

    def _add_records(self, record_count: int, problems: Mapping[int, str]) -> Self:
        """Return the state after `record_count` more records, of which those in `problems` are torn."""
        first_torn_row = self.first_torn_row
        if problems and not first_torn_row:
            first_torn_row = f"row {self.record_count + min(problems) + 1}: {problems[min(problems)]}"
        return replace(
            self,
            record_count=self.record_count + record_count,
            torn_count=self.torn_count + len(problems),
            first_torn_row=first_torn_row,
        )

    def _check_time_order(self, first_record: list[str]) -> None:
        """Raise FedgeError if a forecast would ignore a column of dates, and trust the order of the rows."""
        if not self.data_settings.assumes_row_order:
            return
        for name, cell in zip(self.header.cells, first_record, strict=False):
            if _DATE_PATTERN.match(cell):
                raise FedgeError(
                    f"{self.file_name} has dates in the column {name.strip()!r}. Name it in data.timestamp, "
                    "or set data.timestamp = [] if the rows are oldest first and have no gaps."
                )

    def _convert_block(self, block: ColumnBlock, torn_positions: list[int]) -> tuple[FileRows, Self]:
        """Return the rows of `block` and the next state. A torn row precedes each of `torn_positions`."""
        settings = self.data_settings
        self._remove_row_terminators(block)
        decimal_mark = self.decimal_mark
        if not decimal_mark:
            cells = {index: block.values[index].texts for index in self.header.list_numeric_columns(settings)}
            decimal_mark = value_parser.detect_decimal_mark(cells, self.header.delimiter)
        date_parsers = dict(self.date_parsers)
        x, y, is_valid, timestamps, units = ColumnConverter(
            block,
            self.header,
            settings,
            self.class_count,
            self.file_name,
            decimal_mark or ".",
            self.category_counts,
            date_parsers,
        ).convert_block()
        dropped_count = block.row_count - np.count_nonzero(is_valid)
        run_length = self.run_length
        if timestamps:  # A torn row then leaves a gap in time.
            rows = FileRows.from_unordered(is_valid, x, y, timestamps.times, units)
            rows = rows.take(~timestamps.is_missing) if timestamps.is_missing.any() else rows
        elif units is not None:
            rows = FileRows.from_unordered(is_valid, x, y, None, units)
        else:
            if torn_positions:  # An invalid row in place of each ends the run, so that no window spans it.
                x = np.insert(x, torn_positions, 0, axis=0)
                y = None if y is None else np.insert(y, torn_positions, 0, axis=0)
                is_valid = np.insert(is_valid, torn_positions, False)
            rows = FileRows.from_mask(is_valid, x, y, run_length)
            if len(is_valid):
                run_length = int(rows.run_offsets[-1]) + 1 if is_valid[-1] else 0
        return rows, replace(
            self,
            decimal_mark=decimal_mark,
            run_length=run_length,
            date_parsers=date_parsers,
            row_count=self.row_count + block.row_count,
            dropped_count=self.dropped_count + int(dropped_count),
        )

    def check_torn_rows(self) -> None:
        """Raise FedgeError if too many rows are torn to blame power cuts."""
        if self.torn_count > _get_max_torn_rows(self.row_count):
            total_count = self.torn_count + self.row_count
            raise FedgeError(
                f"{self.file_name}, {self.first_torn_row} {self.torn_count:,} of {total_count:,} rows are "
                "malformed, which is too many to skip."
            )

    def is_incomplete_record(self, record: list[str]) -> bool:
        """Return whether `record`, which has no line terminator, needs more characters to be valid."""
        column_count = self._count_columns()
        if len(record) != column_count:
            return len(record) < column_count
        last_index = column_count - 1
        text = normalize_text(record[last_index])
        allow_missing = self.data_settings.missing != "error"
        if last_index in self.header.date_indices:
            try:
                self._convert_block(transpose_records([record], self.header), [])
            except CellError as error:
                return error.column_index in self.header.date_indices
            return False
        if last_index in self.header.label_indices and self.data_settings.classes:
            class_names = [normalize_text(str(name)) for name in self.data_settings.classes]
            return text not in class_names and any(name.startswith(text) for name in class_names)
        if last_index in self.header.list_numeric_columns(self.data_settings):
            return value_parser.is_incomplete_number(text, allow_missing)
        is_used = last_index in (*self.header.feature_indices.values(), *self.header.unit_id_indices)
        return is_used and not text and not allow_missing

    def _count_columns(self) -> int:
        """Return the number of columns, excluding the unnamed trailing ones that a spreadsheet adds."""
        if not self.header.delimiter or tuple(self.header.cells) == self.data_settings.columns:
            return len(self.header.cells)
        return max(index for index, name in enumerate(self.header.cells) if name.strip()) + 1

    def _normalize_records(
        self, records: list[list[str]], indices: list[int]
    ) -> tuple[list[int], dict[int, str]]:
        """Give the `records` at `indices` one cell for each column, in place.

        Return the indices of the usable ones, and the problem of each torn row by its index.
        """
        column_count = self._count_columns()
        if all(len(records[index]) == column_count and records[index][-1] != GAP_MARKER for index in indices):
            return indices, {}
        usable_indices = []
        problems = {}
        for index in indices:
            record = records[index]
            if record[-1] == GAP_MARKER:
                record = record[:-1]
                problems[index] = "it is damaged. Remove it."
                if record == self.header.cells or len(record) < column_count or not any(record):
                    continue
            message = f"it has {len(record)} cells, but the header has {column_count}."
            if "".join(record[column_count:]).strip(" ;"):
                problems[index] = (
                    f"{message} Put quotes around a cell that contains {self.header.delimiter!r}, "
                    "or name every column with data.columns."
                )
            elif len(record) < column_count and self.data_settings.missing == "error":
                problems[index] = f'{message} Complete the row, or set data.missing = "drop".'
            else:
                records[index] = record[:column_count] + [""] * (column_count - len(record))
                usable_indices.append(index)
        return usable_indices, problems

    def _remove_row_terminators(self, block: ColumnBlock) -> None:
        """Remove from `block`, in place, the semicolon that ends each row in some logs."""
        last_index = self._count_columns() - 1
        column = block.values.get(last_index)
        is_text = last_index in self.header.feature_indices.values() and self.data_settings.string_column
        if column and self.header.delimiter and not is_text and ";" in "".join(column.texts):
            block.values[last_index] = column.map_texts(lambda text: text.rstrip().removesuffix(";"))
