"""Incremental reading of a JSON Lines file that another process appends to or replaces."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from fedge.errors import FedgeError

T = TypeVar("T")
_READ_CHUNK_BYTES = 2**20


class JsonlReader:
    """Random access to the complete lines of a file. Only their offsets are kept in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._line_offsets = [0]  # Line `i` spans from item `i` to item `i + 1`.

    def __len__(self) -> int:
        return len(self._line_offsets) - 1

    @property
    def is_replaced(self) -> bool:
        """Whether the indexed file has been replaced or deleted since it was opened."""
        if not self._file:
            return False
        try:
            return not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except FileNotFoundError:
            return True

    def index_new_lines(self) -> None:
        """Index the lines that were completed since the last call. A missing file has no lines."""
        with suppress(FileNotFoundError):
            if not self._file:
                self._file = self._path.open("rb", buffering=0)
            while chunk := self._file.read(_READ_CHUNK_BYTES):
                chunk_offset = self._file.tell() - len(chunk)
                newline_index = chunk.find(b"\n")
                while newline_index >= 0:
                    self._line_offsets.append(chunk_offset + newline_index + 1)
                    newline_index = chunk.find(b"\n", newline_index + 1)

    def read_line(self, index: int, record_type: type[T]) -> T:
        """Decode the line at the zero-based `index` as `record_type`. Raise `FedgeError` if that fails."""
        assert self._file
        start, end = self._line_offsets[index : index + 2]
        try:
            return msgspec.json.decode(os.pread(self._file.fileno(), end - start, start), type=record_type)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self.make_corruption_error(index, error) from None

    def make_corruption_error(self, index: int, reason: object) -> FedgeError:
        """Return the error that reports `reason` for the line at `index`."""
        return FedgeError(
            f"{self._path}, line {index + 1}, is damaged: {reason}. "
            "Serve or simulate the job again to regenerate the file."
        )

    def close(self) -> None:
        """Close the file if it is open."""
        if self._file:
            self._file.close()
