"""A file of equally sized, checksummed records with a size limit.

The file is never synced, and no error is raised: a record that cannot be read or verified is a cache miss,
and one that cannot be written is dropped.
"""

import logging
import os
import struct
import tempfile
import threading
import weakref
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

DEFAULT_CACHE_BYTES = 10**9
KEY_BYTES = 16
MIN_FREE_DISK_BYTES = 2**28  # The cache leaves this much for the outbox, the model and other programs.
_FILE_HEADER = struct.Struct("<4sB32sQ")  # The magic, the version, the namespace and the size of a value.
_MAGIC = b"FFTR"
_FORMAT_VERSION = 1
_RECORD_HEADER = struct.Struct(f"<{KEY_BYTES}sI")  # The key, and the CRC-32 of the key and the value.

log = logging.getLogger(__name__)


class FeatureCache:
    """Maps keys of `KEY_BYTES` to values of `value_bytes`. Threads may share an instance."""

    def __init__(self, path: Path | None, namespace: bytes, value_bytes: int, max_bytes: int) -> None:
        """Open the file `path`, or a temporary one, and empty it if it belongs to another `namespace`."""
        self._record_bytes = _RECORD_HEADER.size + value_bytes
        self._max_slot_count = max(0, max_bytes - _FILE_HEADER.size) // self._record_bytes
        self._slot_count = 0
        self._slots_by_key: dict[bytes, int] = {}
        self._free_slots: list[int] = []
        self._lock = threading.Lock()
        self._has_warned = False
        self._descriptor = -1
        with self._tolerate_disk_errors():
            self._descriptor = _open_private_file(path)
            weakref.finalize(self, os.close, self._descriptor)
            self._load_index(_FILE_HEADER.pack(_MAGIC, _FORMAT_VERSION, namespace, value_bytes))

    def read_value(self, key: bytes) -> memoryview | None:
        """Return the value of `key`, or None if it is absent or damaged."""
        slot = self._slots_by_key.get(key)
        if slot is None:
            return None
        try:
            record = memoryview(os.pread(self._descriptor, self._record_bytes, self._get_offset(slot)))
        except OSError:
            return None
        value = record[_RECORD_HEADER.size :]
        is_intact = record[: _RECORD_HEADER.size] == _encode_record_header(key, value)
        return value if is_intact and len(record) == self._record_bytes else None

    def write_value(self, key: bytes, value: bytes) -> None:
        """Store `value` under `key`, unless the cache or the disk is full.

        Nothing is evicted: each epoch reads every example, so eviction would turn each read into a miss.
        """
        with self._lock, self._tolerate_disk_errors():
            slot = self._slots_by_key[key] if key in self._slots_by_key else self._allocate_slot()
            self._slots_by_key[key] = slot
            os.pwrite(self._descriptor, _encode_record_header(key, value) + value, self._get_offset(slot))

    def retain_keys(self, keys: Collection[bytes]) -> None:
        """Overwrite the record of every key that is not in `keys` with zeros, and free its slot."""
        with self._lock, self._tolerate_disk_errors():
            for key in self._slots_by_key.keys() - keys:
                slot = self._slots_by_key.pop(key)
                self._free_slots.append(slot)
                os.pwrite(self._descriptor, bytes(self._record_bytes), self._get_offset(slot))

    def _load_index(self, expected_header: bytes) -> None:
        descriptor = self._descriptor
        if os.pread(descriptor, _FILE_HEADER.size, 0) != expected_header:
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, expected_header, 0)
        file_bytes = os.fstat(descriptor).st_size
        stored_count = (file_bytes - _FILE_HEADER.size) // self._record_bytes
        self._slot_count = max(0, min(stored_count, self._max_slot_count))
        if file_bytes > self._get_offset(self._slot_count):
            os.ftruncate(descriptor, self._get_offset(self._slot_count))
        for slot in range(self._slot_count):
            key = os.pread(descriptor, KEY_BYTES, self._get_offset(slot))
            if not any(key) or self._slots_by_key.setdefault(key, slot) != slot:
                self._free_slots.append(slot)

    def _allocate_slot(self) -> int:
        """Return an unused slot. Raise OSError if the file may not grow."""
        if self._free_slots:
            return self._free_slots.pop()
        if self._slot_count >= self._max_slot_count:
            raise OSError(f"its size limit allows {self._max_slot_count} examples")
        file_system = os.fstatvfs(self._descriptor)
        if file_system.f_bavail * file_system.f_frsize < MIN_FREE_DISK_BYTES + self._record_bytes:
            raise OSError(f"less than {MIN_FREE_DISK_BYTES >> 20} MiB are free on its disk")
        self._slot_count += 1
        return self._slot_count - 1

    def _get_offset(self, slot: int) -> int:
        return _FILE_HEADER.size + slot * self._record_bytes

    @contextmanager
    def _tolerate_disk_errors(self) -> Iterator[None]:
        """Suppress OSError, and log the first one."""
        try:
            yield
        except OSError as error:
            if self._max_slot_count and not self._has_warned:
                log.warning("Some features are recomputed in each round, and not cached: %s.", error)
            self._has_warned = True


def _encode_record_header(key: bytes, value: bytes | memoryview) -> bytes:
    return _RECORD_HEADER.pack(key, zlib.crc32(value, zlib.crc32(key)))


def _open_private_file(path: Path | None) -> int:
    """Return a descriptor of `path`, which is created with mode 0600, or of a file that has no name."""
    if path:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
