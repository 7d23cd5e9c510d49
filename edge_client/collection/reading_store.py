"""A bounded store of readings: a directory for each topic, with a sequence of JSON Lines segments.

Only a topic's last segment is appended to. A full one is synced, and gets its CRC-32 in its name.
"""

import hashlib
import logging
import os
import re
import zlib
from collections import deque
from contextlib import suppress
from pathlib import Path

from fedge.storage import DirectoryDisk

MAX_TOPIC_COUNT = 256
MAX_SEGMENT_BYTES = 10**6
_MIN_SEGMENT_COUNT = 16  # Evicting one segment then frees a small part of the store.
_SEGMENT_PATTERN = re.compile(r"(?P<index>\d{10})(?:-(?P<checksum>[0-9a-f]{8}))?\.jsonl")
_DAMAGED_FILE = ".damaged"

log = logging.getLogger(__name__)


class ReadingStore:
    """Appends lines by topic, and keeps at most `max_bytes`. The caller holds the lock on `directory`."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._segment_bytes = min(MAX_SEGMENT_BYTES, max_bytes // _MIN_SEGMENT_COUNT)
        self._logs: dict[str, _TopicLog] = {}
        for path in filter(Path.is_dir, directory.iterdir()):
            if any(path.iterdir()):
                self._logs[path.name] = _TopicLog(path)
            else:
                path.rmdir()
        self._evict_segments(0)

    def append_line(self, topic: str, line: bytes) -> bool:
        """Store `line`, or return False if `topic` would be one too many. Raise OSError if writing fails."""
        name = _get_directory_name(topic)
        if name not in self._logs:
            if len(self._logs) >= MAX_TOPIC_COUNT:
                return False
            self._logs[name] = _TopicLog(self._directory / name)
        self._evict_segments(len(line))
        self._logs[name].append_line(line, self._segment_bytes)
        return True

    def sync(self) -> None:
        """Make every stored line durable."""
        for topic_log in self._logs.values():
            topic_log.sync()

    def _evict_segments(self, required_bytes: int) -> None:
        """Delete the oldest segments of the largest topic, so that a frequent topic displaces only itself."""
        logs = self._logs.values()
        while sum(topic_log.size_bytes for topic_log in logs) + required_bytes > self._max_bytes:
            max(logs, key=lambda topic_log: topic_log.size_bytes).delete_oldest_segment()


class _TopicLog:
    """The segments of one topic. Opening it removes a torn last line, and sets damaged segments aside."""

    def __init__(self, directory: Path) -> None:
        self._disk = DirectoryDisk(directory)
        self._full_segments: deque[tuple[Path, int]] = deque()  # Each with its size, oldest first.
        self._open_index = 0
        self._open_bytes = 0
        self.size_bytes = 0
        for path in sorted(directory.iterdir()):
            if match := _SEGMENT_PATTERN.fullmatch(path.name):
                if self._open_bytes:  # A power loss has undone the renaming of the previous segment.
                    self._close_segment()
                self._open_index = int(match["index"])
                self._load_segment(path, match["checksum"])

    def append_line(self, line: bytes, segment_bytes: int) -> None:
        """Append `line`, to a new segment if the last has reached `segment_bytes`."""
        if self._open_bytes >= segment_bytes:
            self._close_segment()
        try:
            self._disk.append(self._open_path.name, line)
        except OSError:
            with suppress(OSError):  # A full disk may have taken part of the line.
                os.truncate(self._open_path, self._open_bytes)
            raise
        self._open_bytes += len(line)
        self.size_bytes += len(line)

    def delete_oldest_segment(self) -> None:
        """Delete the oldest segment, which may be the open one."""
        if not self._full_segments:
            self._close_segment()
        path, size_bytes = self._full_segments[0]
        path.unlink(missing_ok=True)
        self._full_segments.popleft()
        self.size_bytes -= size_bytes

    def sync(self) -> None:
        """Make the open segment durable."""
        if self._open_bytes:
            self._disk.sync(self._open_path.name)

    @property
    def _open_path(self) -> Path:
        return self._disk.path / f"{self._open_index:010}.jsonl"

    def _load_segment(self, path: Path, checksum: str | None) -> None:
        content = path.read_bytes()
        if not checksum:
            self._open_bytes = content.rfind(b"\n") + 1
            self.size_bytes += self._open_bytes
            if self._open_bytes < len(content):
                os.truncate(path, self._open_bytes)
            return
        self._open_index += 1
        if zlib.crc32(content) == int(checksum, 16):
            self._full_segments.append((path, len(content)))
            self.size_bytes += len(content)
        else:
            damaged_path = path.replace(path.parents[1] / _DAMAGED_FILE)
            log.warning("%s fails its checksum, so it is not used. It is now %s.", path, damaged_path)

    def _close_segment(self) -> None:
        path = self._open_path
        full_path = path
        with suppress(FileNotFoundError):  # The device's owner may have deleted it.
            self.sync()
            full_path = path.replace(path.with_stem(f"{path.stem}-{zlib.crc32(path.read_bytes()):08x}"))
        self._disk.remove(path.name)
        self._full_segments.append((full_path, self._open_bytes))
        self._open_index += 1
        self._open_bytes = 0


def _get_directory_name(topic: str) -> str:
    """Return a readable name that is distinct for each `topic`, and safe whatever that contains."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', topic)[:48]}-{hashlib.sha256(topic.encode()).hexdigest()[:12]}"
