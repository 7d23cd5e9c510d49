"""Chunked transfer of blobs. The receiver stores chunks on disk, and requests a window of missing ones."""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter

from fedge import _core
from fedge.protocol.fields import ByteRange
from fedge.protocol.limits import CHUNK_BYTES, MIN_CHUNK_BYTES, WINDOW_CHUNKS
from fedge.protocol.messages import Blob, Chunk
from fedge.storage import RecordLog

# A stored chunk starts with its offset plus this flag. Release 0.1.0 stored its index, without the flag.
_CHUNK_POSITION = struct.Struct("<I")
_OFFSET_FLAG = 1 << 31


def describe_blob(data: bytes) -> Blob:
    """Return the digest and size of `data`."""
    return Blob(_core.compute_digest(data), len(data))


def clamp_chunk_bytes(byte_count: float) -> int:
    """Return the valid chunk size that is closest to `byte_count`."""
    return int(min(max(byte_count, MIN_CHUNK_BYTES), CHUNK_BYTES))


def split_ranges(ranges: Iterable[ByteRange], chunk_bytes: float, max_count: int) -> list[ByteRange]:
    """Split `ranges` into pieces of `chunk_bytes`, and return the first `max_count`, at most one window."""
    size = clamp_chunk_bytes(chunk_bytes)
    pieces = (
        (offset, min(offset + size, stop)) for start, stop in ranges for offset in range(start, stop, size)
    )
    return list(islice(pieces, min(max_count, WINDOW_CHUNKS)))


def get_chunks(digest: bytes, data: bytes, ranges: Iterable[ByteRange]) -> Iterator[Chunk]:
    """Yield the `ranges` of `data` as chunks, labeled with `digest`. Skip any that lie outside `data`."""
    for start, stop in ranges:
        if chunk_data := data[start:stop]:
            yield Chunk(digest, start, chunk_data)


class BlobAssembler:
    """Reassembles a blob from chunks of any size. It resumes from `log` if that starts with `header`.

    The log is never synced, because chunks that a power failure loses are requested again.
    """

    def __init__(self, blob: Blob, log: RecordLog, header: bytes) -> None:
        self.blob = blob
        self._log = log
        self._header = header
        self._missing_ranges: list[ByteRange] = [(0, blob.size)]  # In ascending order.
        records = log.read_records()
        if records and records[0] != header:
            log.clear()
            records = []
        for offset, data in map(_parse_record, records[1:]):
            self._remove_missing_range(offset, offset + len(data))
        self._final_chunk: Chunk | None = None  # The chunk that completes the blob is not written to disk.

    @property
    def is_complete(self) -> bool:
        """Whether all chunks have been received."""
        return not self._missing_ranges

    def get_missing_ranges(self) -> list[ByteRange]:
        """Return the first ranges that are missing, as many as one request can hold."""
        return self._missing_ranges[:WINDOW_CHUNKS]

    def add_chunk(self, chunk: Chunk) -> bool:
        """Store `chunk` and return True, unless it repeats any bytes or does not belong to this blob."""
        if chunk.digest != self.blob.digest:
            return False
        if not self._remove_missing_range(chunk.offset, chunk.offset + len(chunk.data)):
            return False
        if self.is_complete:
            self._final_chunk = chunk
        else:
            if not self._log:
                self._log.append(self._header)
            self._log.append(_CHUNK_POSITION.pack(_OFFSET_FLAG | chunk.offset), chunk.data)
        return True

    def assemble_blob(self) -> bytes:
        """Return the complete blob. Raise ValueError if it does not match its digest."""
        assert self._final_chunk
        chunks = list(map(_parse_record, self._log.read_records()[1:]))
        chunks.append((self._final_chunk.offset, memoryview(self._final_chunk.data)))
        data = b"".join(chunk_data for _, chunk_data in sorted(chunks, key=itemgetter(0)))
        if describe_blob(data) != self.blob:
            raise ValueError("it does not match its digest")
        return data

    def discard(self) -> None:
        """Delete the stored chunks."""
        self._log.clear()

    def _remove_missing_range(self, start: int, stop: int) -> bool:
        """Mark the bytes from `start` to `stop` as received, and return True, if they were all missing."""
        index = bisect_right(self._missing_ranges, start, key=itemgetter(0)) - 1
        if index < 0 or not start < stop <= self._missing_ranges[index][1]:
            return False
        missing_start, missing_stop = self._missing_ranges[index]
        remainders = [
            (low, high) for low, high in ((missing_start, start), (stop, missing_stop)) if low < high
        ]
        # Refusing needlessly small chunks bounds the number of ranges and of records.
        if remainders and stop < self.blob.size and stop - start < clamp_chunk_bytes(0):
            return False
        self._missing_ranges[index : index + 1] = remainders
        return True


def _parse_record(record: memoryview) -> tuple[int, memoryview]:
    """Return the offset and the data of a stored chunk."""
    (position,) = _CHUNK_POSITION.unpack_from(record)
    offset = position ^ _OFFSET_FLAG if position & _OFFSET_FLAG else position * CHUNK_BYTES
    return offset, record[_CHUNK_POSITION.size :]
