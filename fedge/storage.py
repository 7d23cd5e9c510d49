"""Crash-safe storage: atomically replaced files, and append-only logs."""

import errno
import fcntl
import io
import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedge.errors import FedgeError

Bytes: TypeAlias = bytes | memoryview
Content: TypeAlias = Bytes | list[Bytes]  # A list holds consecutive parts, which saves joining them.

_RECORD_HEADER = struct.Struct("<II")  # The record's length and CRC-32.


def write_atomically(path: Path, data: Content, private: bool = False) -> None:
    """Replace `path` with `data`, so that a crash leaves either the old or the new content.

    If `private` is set, only the file's owner can read it.
    """
    temporary_path = path.with_name(f".{path.name}.new")
    try:
        temporary_path.unlink(missing_ok=True)  # A file left by a crash would keep its mode.
        with open(temporary_path, "wb", opener=_open_private if private else None) as file:
            file.writelines(data if isinstance(data, list) else [data])
            file.flush()
            sync_descriptor(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_path(path.parent)


def pack_arrays(arrays: Mapping[str, Any]) -> bytes:
    """Return `arrays` in .npz format, or no bytes if there are none."""
    buffer = io.BytesIO()
    if arrays:
        np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpack_arrays(data: Bytes) -> dict[str, NDArray[Any]]:
    """Return the arrays that `pack_arrays` stored in `data`."""
    return dict(np.load(io.BytesIO(data), allow_pickle=False)) if data else {}


def sync_descriptor(descriptor: int) -> None:
    """Flush a file to permanent storage. On macOS, fsync alone leaves it in the drive's cache."""
    if full_sync_command := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync_command)
            return
        except OSError as error:
            # Network file systems do not support the command.
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def sync_path(path: Path) -> None:
    """Flush the file or directory `path` to permanent storage."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def lock_directory(directory: Path, error_message: str) -> Iterator[None]:
    """Create `directory`, and lock it against other processes until the context or the process exits.

    Raise FedgeError with `error_message` if it is already locked.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FedgeError(error_message) from None
        yield


class Disk(Protocol):
    """The storage interface of the state machines: a flat directory of files."""

    def read(self, name: str) -> memoryview:
        """Return the content of the file `name`, which is empty if the file does not exist."""

    def write(self, name: str, data: Content, private: bool = False) -> None:
        """Replace the file `name` atomically and durably. Only its owner can read a `private` file."""

    def append(self, name: str, *parts: Bytes) -> None:
        """Append `parts` to the file `name`, which is created as private. They are durable after `sync`."""

    def sync(self, name: str) -> None:
        """Flush the file `name` to permanent storage."""

    def truncate(self, name: str, size: int) -> None:
        """Shorten the file `name` to `size` bytes."""

    def remove(self, name: str) -> None:
        """Delete the file `name`, if it exists."""

    def list_files(self) -> list[str]:
        """Return the names of all files."""


class DirectoryDisk:
    """A `Disk` on the file system. Reads are memory-mapped, so they allocate no memory."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        sync_path(path.resolve().parent)
        self.path = path
        self._synced_entries: set[str] = set()  # The files whose directory entry is durable.

    def read(self, name: str) -> memoryview:
        try:
            # Open the file first, because a network file system may cache an outdated size until then.
            with (self.path / name).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else b"")
        except FileNotFoundError:
            return memoryview(b"")

    def write(self, name: str, data: Content, private: bool = False) -> None:
        write_atomically(self.path / name, data, private)

    def append(self, name: str, *parts: Bytes) -> None:
        with open(self.path / name, "ab", opener=_open_private) as file:
            file.writelines(parts)

    def sync(self, name: str) -> None:
        sync_path(self.path / name)
        if name not in self._synced_entries:
            with suppress(PermissionError):  # Some file systems have no modes.
                (self.path / name).chmod(0o600)  # Version 1 created logs with the default mode.
            sync_path(self.path)
            self._synced_entries.add(name)

    def truncate(self, name: str, size: int) -> None:
        os.truncate(self.path / name, size)

    def remove(self, name: str) -> None:
        self._synced_entries.discard(name)
        (self.path / name).unlink(missing_ok=True)

    def list_files(self) -> list[str]:
        return [path.name for path in self.path.iterdir()]


class MemoryDisk:
    """An in-memory `Disk` for simulations."""

    __slots__ = ("files",)

    def __init__(self) -> None:
        self.files: dict[str, list[bytes]] = {}

    def read(self, name: str) -> memoryview:
        return memoryview(b"".join(self.files.get(name, ())))

    def write(self, name: str, data: Content, private: bool = False) -> None:
        self.files[name] = [b"".join(data) if isinstance(data, list) else bytes(data)]

    def append(self, name: str, *parts: Bytes) -> None:
        self.files.setdefault(name, []).extend(map(bytes, parts))

    def sync(self, name: str) -> None:
        pass

    def truncate(self, name: str, size: int) -> None:
        self.files[name] = [bytes(self.read(name)[:size])]

    def remove(self, name: str) -> None:
        self.files.pop(name, None)

    def list_files(self) -> list[str]:
        return list(self.files)


def release_mapped_pages(views: Iterable[Bytes]) -> bool:
    """Remove the files that `views` map from the resident set, and return whether there are any.

    They stay readable, through the page cache.
    """
    sources: list[object] = [view.obj for view in views if isinstance(view, memoryview)]
    mappings = {source for source in sources if isinstance(source, mmap.mmap)}
    for mapping in mappings:
        mapping.madvise(mmap.MADV_DONTNEED)
    return bool(mappings)


def format_path(disk: Disk, name: str) -> str:
    """Return the path of a file, for an error message."""
    return str(disk.path / name) if isinstance(disk, DirectoryDisk) else name


def scan_records(data: memoryview) -> Iterator[slice]:
    """Yield the span of each record of a log, up to the first that is incomplete or fails its checksum."""
    offset = 0
    while (start := offset + _RECORD_HEADER.size) <= len(data):
        length, checksum = _RECORD_HEADER.unpack_from(data, offset)
        offset = start + length
        if not length or offset > len(data) or zlib.crc32(data[start:offset]) != checksum:
            return
        yield slice(start, offset)


def measure_intact_size(data: memoryview) -> int:
    """Return the size of the longest prefix of the log `data` that consists of valid records."""
    return max((span.stop for span in scan_records(data)), default=0)


class RecordLog:
    """An append-only file of checksummed records. Opening it truncates a torn write at its end."""

    def __init__(self, disk: Disk, name: str, synced_size: int = 0) -> None:
        """Raise ValueError, and truncate nothing, unless the first `synced_size` bytes are intact."""
        self._disk = disk
        self._name = name
        self._deferred: list[Bytes] = []
        self.spans: list[slice] = []  # The byte range of each record in the file.
        self.size = 0
        data = disk.read(name)
        for span in scan_records(data):
            self._add_span(span.stop - span.start)
        if self.size < synced_size:
            raise ValueError(f"{synced_size} bytes were synced, and only the first {self.size} are intact")
        if self.size < len(data):
            disk.truncate(name, self.size)
        self._synced_size = self.size
        self._is_dirty = bool(self.size)  # A killed process may not have synced.

    @staticmethod
    def estimate_synced_size(data: memoryview) -> int:
        """Return the size of a log without its tail, if that looks torn: incomplete or zero-filled."""
        intact_size = measure_intact_size(data)
        start = intact_size + _RECORD_HEADER.size
        if start > len(data):
            return intact_size
        length, checksum = _RECORD_HEADER.unpack_from(data, intact_size)
        if length and start + length <= len(data):
            is_corrupt = any(data[-8:])
        else:  # The record is incomplete, unless one bit of its length has flipped.
            lengths = (length ^ 1 << bit for bit in range(32))
            is_corrupt = any(
                zlib.crc32(data[start : start + candidate]) == checksum != 0 for candidate in lengths
            )
        return len(data) if is_corrupt else intact_size

    def __len__(self) -> int:
        return len(self.spans)

    def read_records(self) -> list[memoryview]:
        """Return all records, oldest first. Raise OSError if the file has been removed or truncated."""
        self._write_deferred()
        data = self._disk.read(self._name)
        if len(data) < self.size:
            raise OSError(f"the file {self._name} has been removed or truncated")
        return [data[span] for span in self.spans]

    def append(self, *parts: Bytes, defer: bool = False) -> None:
        """Append one record, the concatenation of `parts`. `defer` batches the write until `sync`."""
        length = checksum = 0
        for part in parts:
            length += len(part)
            checksum = zlib.crc32(part, checksum)
        self._deferred += _RECORD_HEADER.pack(length, checksum), *parts
        if not defer:
            self._write_deferred()
        self._add_span(length)
        self._is_dirty = True

    def sync(self) -> None:
        """Make all records durable. If that fails, truncate the unsynced ones and raise OSError."""
        if not self._is_dirty:
            return
        self._write_deferred()
        try:
            self._disk.sync(self._name)
        except OSError:
            # After a failed fsync the kernel still serves pages that it will never write.
            self._disk.truncate(self._name, self._synced_size)
            raise
        self._synced_size = self.size
        self._is_dirty = False

    def clear(self) -> None:
        """Delete all records and the file."""
        if self.spans:
            self._disk.remove(self._name)
        self.spans = []
        self._deferred = []
        self.size = 0
        self._synced_size = 0
        self._is_dirty = False

    def _write_deferred(self) -> None:
        parts = self._deferred
        self._deferred = []
        if parts:
            self._disk.append(self._name, *parts)

    def _add_span(self, length: int) -> None:
        start = self.size + _RECORD_HEADER.size
        self.size = start + length
        self.spans.append(slice(start, self.size))
