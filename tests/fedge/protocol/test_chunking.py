"""Reassembly of blobs from chunks of varying size."""

import random

import pytest

from fedge.protocol.chunking import BlobAssembler, describe_blob, get_chunks, split_ranges
from fedge.protocol.limits import CHUNK_BYTES, WINDOW_CHUNKS
from fedge.protocol.messages import Chunk
from fedge.storage import MemoryDisk, RecordLog


@pytest.mark.parametrize("seed", range(20))
def test_blob_survives_lost_repeated_and_overlapping_chunks_and_restarts(seed):
    rng = random.Random(seed)
    data = rng.randbytes(rng.choice([1, 1025, 50_000, 300_001]))
    blob = describe_blob(data)
    disk = MemoryDisk()
    in_flight = []
    for _ in range(1000):
        assembler = BlobAssembler(blob, RecordLog(disk, "log"), b"header")
        ranges = split_ranges(assembler.get_missing_ranges(), 2 ** rng.uniform(8, 17), rng.randint(1, 8))
        in_flight = [*in_flight[:3], *get_chunks(blob.digest, data, ranges)]
        rng.shuffle(in_flight)
        for chunk in in_flight[rng.randint(0, 1) :]:
            assembler.add_chunk(chunk)
        if assembler.is_complete:
            break
    assert assembler.assemble_blob() == data


@pytest.mark.parametrize(
    ("offset", "size"), [(0, 0), (0, 1), (7, 1023), (4000, 1024), (5000, 1), (2**62, 1024)]
)
def test_tiny_or_misplaced_chunk_is_refused(offset, size):
    blob = describe_blob(bytes(5000))
    assembler = BlobAssembler(blob, RecordLog(MemoryDisk(), "log"), b"header")
    assert not assembler.add_chunk(Chunk(blob.digest, offset, bytes(size)))
    assert assembler.get_missing_ranges() == [(0, 5000)]


def test_requested_ranges_are_limited_to_one_window():
    ranges = split_ranges([(9, 3), (0, 2**63 - 1)], 2**40, 2**40)
    assert [stop - start for start, stop in ranges] == [CHUNK_BYTES] * WINDOW_CHUNKS
