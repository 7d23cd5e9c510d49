"""Incremental reading of a CSV file that another process appends to."""

import codecs
import csv
import gzip
import io
import zlib
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from fedge import _core
from fedge.data.array_reader import CorruptArchiveError
from fedge.data.csv_layout import (
    LINE_TERMINATORS,
    MAX_LINES_BEFORE_HEADER,
    clean_lines,
    find_header,
    parse_records,
)
from fedge.data.examples import FileRows
from fedge.data.record_converter import RecordConverter, RowBlocks
from fedge.data.table_header import TableHeader
from fedge.data.value_parser import DECODE_ERROR_HANDLER
from fedge.errors import FedgeError
from fedge.settings import Data

BLOCK_SIZE = 1 << 20  # Bytes per conversion. As Python strings, they take ten times as much memory.
FIRST_BLOCK_SIZE = 1 << 17
# Each column of a block has a fixed cost, so a block grows by `BLOCK_SIZE` for each this many columns.
COLUMNS_PER_BLOCK = 500
MAX_BLOCK_FACTOR = 8
MAX_LINE_LENGTH = 1 << 24  # In characters.


class CsvReader:
    """Converts only the lines appended since the last read, if a checksum shows the rest unchanged."""

    def __init__(self, path: Path, data_settings: Data, class_count: int | None) -> None:
        self._path = path
        self._data_settings = data_settings
        self._class_count = class_count
        self._last_file_size = 0
        self.columns: tuple[str, ...] = ()
        self.has_deferred_row = False  # If true, the next read may return one more row of an unchanged file.
        self._reset_position()

    @property
    def header_cells(self) -> Sequence[str]:
        """The names of all columns."""
        return self.converter.header.cells if self.converter else ()

    def _reset_position(self) -> None:
        self.converter: RecordConverter | None = None  # None until the header is complete.
        self._blocks = RowBlocks(self._data_settings)
        self._encoding: str | None = None  # None while the file is ASCII.
        self._converted_bytes = 0
        self._checksum = 0  # The CRC-32 of the converted bytes.

    def read_rows(self) -> FileRows | None:
        """Return the file's valid rows, or None if it has no complete header yet.

        Raise CorruptArchiveError if it cannot be decompressed, and FedgeError if its content is invalid.
        """
        try:
            return self._read_file()
        except UnicodeError as error:  # A UTF-16 file ends within a character.
            raise CorruptArchiveError(f"{self._path} is incomplete ({error}). Save it again.") from None
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise CorruptArchiveError(
                f"{self._path} is not a complete gzip file ({error}). Replace it, or remove it."
            ) from None

    def _read_file(self) -> FileRows | None:
        is_compressed = self._path.suffix.lower() == ".gz"
        with gzip.GzipFile(self._path) if is_compressed else self._path.open("rb") as file:
            # A valid gzip file has no partially written line, so it never counts as growing.
            file_size = 0 if is_compressed else file.seek(0, io.SEEK_END)
            if not self._is_prefix_unchanged(file):
                self._reset_position()
            is_growing = self.converter is not None and file_size > self._last_file_size
            if self.converter and not self.converter.row_count:  # The layout depends on the first rows.
                self._reset_position()
            self._last_file_size = file_size
            try:
                if self.converter is None:
                    self._read_header(file)
                if self.converter is None:
                    return None
                file.seek(self._converted_bytes)
                trailing_lines = self._convert_stream(file)
                unterminated_records = self._parse_last_line(trailing_lines, self.converter.header)
            except csv.Error as error:
                row_number = self.converter.record_count if self.converter else 0
                raise FedgeError(
                    f"{self._path}, after row {row_number}: {error}. Look for a quote that is never closed."
                ) from None
        # In a growing file, even an unterminated line that is valid may still lack digits.
        self.has_deferred_row = bool(unterminated_records) and is_growing
        if (
            not unterminated_records
            or is_growing
            or self.converter.is_incomplete_record(unterminated_records[0])
        ):
            return self._blocks.merge_rows()
        # The unterminated record is returned but not cached, so the next read converts it again.
        last_row, _ = self.converter.convert_records(unterminated_records)
        return self._blocks.merge_rows(last_row)

    def _is_prefix_unchanged(self, file: io.BufferedIOBase) -> bool:
        """Return whether `file` still starts with the bytes that have been converted."""
        file.seek(0)
        checksum = 0
        for start in range(0, self._converted_bytes, BLOCK_SIZE):
            checksum = _core.update_crc32(file.read(min(BLOCK_SIZE, self._converted_bytes - start)), checksum)
        return checksum == self._checksum

    def _mark_converted(self, content: bytes) -> None:
        self._converted_bytes += len(content)
        self._checksum = _core.update_crc32(content, self._checksum)

    def _encode_lines(self, lines: Sequence[str]) -> bytes:
        return "".join(lines).encode(self._encoding or "utf-8", DECODE_ERROR_HANDLER)

    def _convert_stream(self, file: io.BufferedIOBase) -> list[str]:
        """Convert the complete records of `file`, and return the lines of an unterminated one."""
        assert self.converter
        content = b""
        is_at_end = False
        width_factor = 1 + len(self.converter.header.feature_indices) // COLUMNS_PER_BLOCK
        max_block_size = BLOCK_SIZE * min(width_factor, MAX_BLOCK_FACTOR)
        # Reading stops at the first end of file, because a writer may be in the middle of a line.
        while not is_at_end:
            # The first block is slower, since its decimal mark is unknown.
            block_size = max_block_size if self.converter.row_count else min(BLOCK_SIZE, FIRST_BLOCK_SIZE)
            block = file.read(block_size)
            is_at_end = len(block) < block_size
            if not (self._encoding or block.isascii()):
                self._detect_encoding(file)
            content = self._convert_content(self.converter, content + block, is_at_end)
        text = content.decode(self._encoding or "utf-8", DECODE_ERROR_HANDLER)
        if text.endswith(LINE_TERMINATORS):
            raise FedgeError(f"{self._path}, row {self.converter.record_count + 1}: a quote is never closed.")
        return _split_lines(text)

    def _detect_encoding(self, file: io.BufferedIOBase) -> None:
        """Set the encoding from the unconverted part of `file`, and keep its position."""
        position = file.tell()
        file.seek(self._converted_bytes)
        self._encoding = _find_encoding(file)
        file.seek(position)

    def _read_first_lines(self, file: io.BufferedIOBase) -> list[str]:
        file.seek(0)
        text_file = io.TextIOWrapper(file, self._encoding or "utf-8", DECODE_ERROR_HANDLER, newline="")  # type: ignore[type-var]
        line_iterator = iter(lambda: text_file.readline(MAX_LINE_LENGTH), "")
        lines = _truncate_after_unterminated_line(list(islice(line_iterator, MAX_LINES_BEFORE_HEADER + 2)))
        text_file.detach()  # Otherwise it would close `file`.
        return lines

    def _read_header(self, file: io.BufferedIOBase) -> None:
        """Create the converter if the header is complete."""
        lines = self._read_first_lines(file)
        if not (self._encoding or all(map(str.isascii, lines))):
            self._detect_encoding(file)
            lines = self._read_first_lines(file)
        if lines and len(lines[-1]) == MAX_LINE_LENGTH:
            raise FedgeError(
                f"{self._path} has a line of over {MAX_LINE_LENGTH} characters. Is it a CSV file?"
            )
        lines_without_bom = [line.removeprefix("\ufeff") for line in lines]
        header = self._find_header(lines_without_bom)
        if header is None or not all(line.endswith(LINE_TERMINATORS) for line in lines[: header.line_number]):
            return
        self.converter = RecordConverter.create(
            str(self._path), header, self._data_settings, self._class_count
        )
        self.columns = tuple(header.feature_indices)
        has_only_bom = not header.line_number and lines[0] != lines_without_bom[0]
        self._mark_converted(self._encode_lines(["\ufeff"] if has_only_bom else lines[: header.line_number]))

    def _convert_content(self, converter: RecordConverter, content: bytes, is_at_end: bool) -> bytes:
        """Convert the complete records in `content`, and return the remainder."""
        is_utf8 = self._encoding in (None, "utf-8")
        utf8 = content
        if self._encoding and not is_utf8:
            decoder = codecs.getincrementaldecoder(self._encoding)(DECODE_ERROR_HANDLER)
            utf8 = decoder.decode(content).encode("utf-8", DECODE_ERROR_HANDLER)
        end = utf8.rfind(b"\n") + 1
        # A CR at the end of a block may be the first half of a CRLF.
        utf8 = utf8[: max(end, utf8.rfind(b"\r", end, None if is_at_end else -1) + 1)]
        if not (utf8 or is_at_end):
            return content
        result = self._convert_valid_text(converter, utf8)
        if result and is_utf8:
            converted_content = utf8
        else:
            lines = _split_lines(utf8.decode("utf-8", DECODE_ERROR_HANDLER))
            if result is None:
                records, line_count = self._split_records(lines, converter.header)
                result = converter.convert_records(records)
                del lines[line_count:]
            converted_content = self._encode_lines(lines)
        rows, self.converter = result
        self._mark_converted(converted_content)
        self._blocks.append_rows(rows)
        return content[len(converted_content) :]

    def _convert_valid_text(
        self, converter: RecordConverter, text: bytes
    ) -> tuple[FileRows, RecordConverter] | None:
        """Convert the UTF-8 lines in `text` quickly, or return None unless all are complete and valid."""
        return converter.convert_text(text)

    def _find_header(self, lines: Sequence[str]) -> TableHeader | None:
        return find_header(lines, self._data_settings, str(self._path))

    def _split_records(self, lines: Sequence[str], header: TableHeader) -> tuple[list[list[str]], int]:
        """Return the complete records in `lines`, and the number of lines that they occupy."""
        # An appended empty line parses as an empty record, unless it is inside an open quote.
        *records, open_record = parse_records([*lines, "\n"], header.delimiter)
        if not open_record:
            return records, len(lines)
        reader = csv.reader(
            clean_lines(lines, header.delimiter), delimiter=header.delimiter, skipinitialspace=True
        )
        return list(islice(reader, len(records))), reader.line_num

    def _parse_last_line(self, lines: Sequence[str], header: TableHeader) -> list[list[str]]:
        """Return the record, if any, of the `lines` that end the file without a line terminator."""
        return [] if lines and lines[-1].endswith("\0") else parse_records(lines, header.delimiter)


def _find_encoding(file: io.BufferedIOBase) -> str | None:
    """Return the encoding of the next complete lines of `file` that are not ASCII, or None if none are."""
    while block := file.read(FIRST_BLOCK_SIZE):
        # An even length that ends at a line break splits no character of UTF-8 or UTF-16.
        if not block.isascii():
            from bs4.dammit import UnicodeDammit

            block += file.readline()
            sample = block[: (block.rfind(b"\n") + 1) & ~1]
            sample = block if sample.isascii() else sample
            return UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"]).original_encoding
    return None


def _split_lines(text: str) -> list[str]:
    """Return the lines of `text` with their terminators. Unlike `str.splitlines`, split only at CR and LF."""
    return io.StringIO(text, newline="").readlines()


def _truncate_after_unterminated_line(lines: list[str]) -> list[str]:
    """Return `lines` up to and including the first one without a line terminator.

    If a read reaches the end of the file in mid-line and the writer then appends, that line is split in two.
    """
    is_terminated = [line[-1] in LINE_TERMINATORS for line in lines]
    return lines if all(is_terminated) else lines[: is_terminated.index(False) + 1]
