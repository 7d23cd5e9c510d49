"""Readers of tables that are not text: SQLite databases, Parquet files and spreadsheets."""

import csv
import io
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import compress, islice
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from fedge.data.array_reader import CorruptArchiveError
from fedge.data.csv_layout import MAX_LINES_BEFORE_HEADER, find_header
from fedge.data.examples import FileRows
from fedge.data.record_converter import RecordConverter, RowBlocks
from fedge.data.table_header import TableHeader, resolve_columns
from fedge.data.value_parser import format_cell, normalize_text
from fedge.errors import FedgeError
from fedge.optional_dependencies import require_extra
from fedge.settings import Data

ROWS_PER_BLOCK = 4096
ROWS_PER_BATCH = 16_384  # An Arrow batch has no Python object for each cell.

T = TypeVar("T")
Conversion: TypeAlias = tuple[FileRows, RecordConverter]
Table: TypeAlias = tuple[TableHeader, Iterable[Sequence[Any]]]


class TableReader(ABC):
    """Reads a whole file of typed cells at each change. It has the same interface as `CsvReader`."""

    def __init__(self, path: Path, data_settings: Data, class_count: int | None) -> None:
        self._path = path
        self._data_settings = data_settings
        self._class_count = class_count
        self.converter: RecordConverter | None = None
        self.columns: tuple[str, ...] = ()
        self.header_cells: Sequence[str] = ()

    @property
    def has_deferred_row(self) -> bool:
        """Whether the next read may return more rows of an unchanged file."""
        return False

    @abstractmethod
    def read_rows(self) -> FileRows | None:
        """Return the file's valid rows, or None if it has no table yet.

        Raise CorruptArchiveError if it cannot be decoded, and FedgeError if its content is invalid.
        """

    def _convert_table(self, header: TableHeader, rows: Iterable[Sequence[Any]]) -> FileRows:
        row_iterator = iter(rows)
        row_blocks = iter(lambda: list(islice(row_iterator, ROWS_PER_BLOCK)), [])
        return self._convert_blocks(header, row_blocks, _convert_rows)

    def _convert_blocks(
        self,
        header: TableHeader,
        raw_blocks: Iterable[T],
        convert: Callable[[RecordConverter, T], Conversion],
    ) -> FileRows:
        converter = RecordConverter.create(str(self._path), header, self._data_settings, self._class_count)
        converter = replace(converter, decimal_mark=".")
        blocks = RowBlocks(self._data_settings)
        for raw_block in raw_blocks:
            block, converter = convert(converter, raw_block)
            blocks.append_rows(block)
        if not converter.row_count:  # An empty table still has arrays of the right shapes.
            blocks.append_rows(converter.convert_records([])[0])
        self.converter = converter
        self.header_cells = header.cells
        self.columns = tuple(header.feature_indices)
        return blocks.merge_rows()

    def _select_table(self, names: list[str], open_table: Callable[[str], Table | None]) -> Table | None:
        """Open data.table, or else the only one of the tables `names` that has the job's columns."""
        if expected_name := self._data_settings.table:
            matches = [name for name in names if normalize_text(name) == normalize_text(expected_name)]
            if not matches:
                raise FedgeError(f"{self._path} has no table {expected_name!r}, only {', '.join(names)}.")
            names = matches
        tables: dict[str, Table] = {}
        errors = []
        for name in names:
            try:
                if table := open_table(name):
                    tables[name] = table
            except FedgeError as error:
                errors.append(error)
        if len(tables) > 1:
            raise FedgeError(
                f"{self._path} has the job's columns in {', '.join(tables)}. Choose one with data.table."
            )
        if errors and not tables:
            raise errors[0]
        return next(iter(tables.values()), None)

    def _make_corruption_error(self, error: Exception) -> CorruptArchiveError:
        return CorruptArchiveError(f"{self._path} cannot be decoded ({error}). Replace it, or remove it.")


class SqliteReader(TableReader):
    """Reads one table or view of a database that another process may be writing."""

    @property
    def has_deferred_row(self) -> bool:
        """Whether a write-ahead log exists. A commit to it leaves the database's own file unchanged."""
        return Path(f"{self._path.resolve()}-wal").exists()

    def read_rows(self) -> FileRows | None:
        query = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        try:
            with closing(sqlite3.connect(f"{self._path.resolve().as_uri()}?mode=ro", uri=True)) as connection:

                def open_table(name: str) -> Table:
                    quoted_name = name.replace('"', '""')
                    cursor = connection.execute(f'SELECT * FROM "{quoted_name}" NOT INDEXED')
                    cells = [column[0] for column in cursor.description]
                    return resolve_columns(cells, self._data_settings, f"{self._path}, table {name},"), cursor

                table = self._select_table([name for (name,) in connection.execute(query)], open_table)
                return table and self._convert_table(*table)
        except sqlite3.DatabaseError as error:
            raise self._make_corruption_error(error) from None


class ParquetReader(TableReader):
    """Reads the job's columns of a Parquet file, one batch at a time."""

    def read_rows(self) -> FileRows | None:
        with require_extra("tables", "Reading Parquet"):
            import pyarrow
            import pyarrow.parquet
        try:
            with pyarrow.parquet.ParquetFile(self._path) as file:
                names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
                used_indices = resolve_columns(names, self._data_settings, str(self._path)).used_indices
                if self._data_settings.assumes_row_order:  # The converter rejects an unused column of dates.
                    types = (file.schema_arrow.field(name).type for name in names)
                    used_indices += compress(range(len(names)), map(pyarrow.types.is_temporal, types))
                used_names = [names[index] for index in sorted(set(used_indices))]
                header = resolve_columns(used_names, self._data_settings, str(self._path))
                batches = file.iter_batches(ROWS_PER_BATCH, columns=used_names)
                tables = map(pyarrow.Table.from_batches, _group_batches(batches))
                file_rows = self._convert_blocks(header, tables, _convert_arrow_table)
                self.header_cells = names
                return file_rows
        except (pyarrow.ArrowException, UnicodeDecodeError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # Arrow gives no errno for a damaged page.
                raise
            raise self._make_corruption_error(error) from None


class SpreadsheetReader(TableReader):
    """Reads one sheet of an Excel or OpenDocument file. A formula gives its last computed value."""

    def read_rows(self) -> FileRows | None:
        with require_extra("tables", "Reading a spreadsheet"):
            from python_calamine import CalamineError, CalamineWorkbook
        try:
            with CalamineWorkbook.from_path(self._path) as workbook:

                def open_table(name: str) -> Table | None:
                    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                    rows = sheet.to_python(skip_empty_area=False)
                    lines = list(_format_lines(rows[: MAX_LINES_BEFORE_HEADER + 2]))
                    header = find_header(lines, self._data_settings, f"{self._path}, sheet {name},")
                    return (header, rows[header.line_number :]) if header else None

                table = self._select_table(workbook.sheet_names, open_table)
        except CalamineError as error:
            raise self._make_corruption_error(error) from None
        return table and self._convert_table(*table)


def _convert_rows(converter: RecordConverter, rows: Sequence[Sequence[Any]]) -> Conversion:
    return converter.convert_typed_rows(rows) or converter.convert_records(
        [list(map(format_cell, row)) for row in rows]
    )


def _group_batches(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """Yield groups of Arrow `batches` that have at least `ROWS_PER_BLOCK` rows, except for the last.

    A dictionary column ends a batch at each row group, which may be too short to determine a date's format.
    """
    group = []
    row_count = 0
    for batch in batches:
        group.append(batch)
        row_count += len(batch)
        if row_count >= ROWS_PER_BLOCK:
            yield group
            group, row_count = [], 0
    if row_count:
        yield group


def _convert_arrow_table(converter: RecordConverter, table: Any) -> Conversion:
    """Convert `table`, which has the columns of the converter's header."""
    from fedge.data.arrow_cells import ArrowCells, combine_chunks, convert_to_list

    arrays = [combine_chunks(table[name]) for name in converter.header.cells]
    columns = {index: ArrowCells(arrays[index]) for index in converter.header.used_indices}
    first_row = (convert_to_list(array[:1])[0] for array in arrays)
    result = converter.convert_typed_columns(columns, len(table), first_row)
    return result or _convert_rows(converter, list(zip(*map(convert_to_list, arrays), strict=True)))


def _format_lines(rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """Yield each of `rows` as a line of a CSV file."""
    for row in rows:
        line = io.StringIO()
        csv.writer(line).writerow(map(format_cell, row))
        yield line.getvalue()
