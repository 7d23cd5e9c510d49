"""The sum of a round's payloads, with and without the tensors that validation has decoded."""

import numpy as np
import pytest

from broker_server.aggregation import aggregator
from broker_server.aggregation.aggregator import LocalAggregator, sum_payloads
from broker_server.stage import journal
from broker_server.stage.journal import Journal, JournalEntry
from fedge import _core, codecs
from fedge.storage import DirectoryDisk, MemoryDisk

SHAPES = [(60, 90), (60,), (4, 300), (20_000,), (2,), (0,)]


def make_payloads(count):
    """Return payloads in every codec. Most are factors, and the finest of those exceed eight bits."""
    rng = np.random.default_rng(0)
    payloads = []
    for index in range(count):
        tensors = [rng.standard_normal(shape, np.float32) for shape in SHAPES]
        tensors[0] = rng.standard_normal((60, 5), np.float32) @ rng.standard_normal((5, 90), np.float32)
        tensors[2] = np.outer(tensors[1][:4], tensors[2][0])
        codec = codecs.CODECS[index] if index < len(codecs.CODECS) else "auto"
        payloads.append(codecs.encode(tensors, codec, index, tolerance=(0.006, 0.1, 0.6)[index % 3]))
    return payloads


@pytest.mark.parametrize("max_decoded_bytes", [0, 10_000, journal.MAX_DECODED_BYTES])
def test_sum_matches_numpy_and_survives_a_restart_bit_for_bit(monkeypatch, max_decoded_bytes):
    monkeypatch.setattr(journal, "MAX_DECODED_BYTES", max_decoded_bytes)
    payloads = make_payloads(40)
    weights = np.random.default_rng(1).uniform(1, 600, len(payloads))
    disk = MemoryDisk()
    live_journal = Journal(disk, 1)
    for index, payload in enumerate(payloads):
        _, _, decoded = _core.validate_payload(payload, SHAPES)
        live_journal.append(JournalEntry(str(index), b"", 1, 1, 0, 0, {}), payload, decoded)
    stored = list(live_journal.read_payloads().values())
    decoded_bytes = sum(payload.decoded.byte_count for payload in stored if payload.decoded)
    assert min(max_decoded_bytes, 1) <= decoded_bytes <= max_decoded_bytes

    actual = LocalAggregator().compute_weighted_sum(stored, weights)
    rows = [np.concatenate(list(map(np.ravel, codecs.decode(payload)))) for payload in payloads]
    np.testing.assert_allclose(actual, weights @ np.array(rows, float), rtol=0, atol=1e-6 * weights.sum())
    resumed = list(Journal(disk, 1).read_payloads().values())
    assert LocalAggregator().compute_weighted_sum(resumed, weights).tobytes() == actual.tobytes()


def test_mapped_payloads_are_summed_in_groups_and_stay_readable(tmp_path, monkeypatch):
    payloads = make_payloads(7)
    monkeypatch.setattr(aggregator, "_MAX_MAPPED_BYTES", 3 * max(map(len, payloads)))
    stored_journal = Journal(DirectoryDisk(tmp_path), 1)
    for index, payload in enumerate(payloads):
        stored_journal.append(JournalEntry(str(index), b"", 1, 1, 0, 0, {}), payload)
    views = [payload.data for payload in stored_journal.read_payloads().values()]
    weights = np.arange(1.0, 8)
    rows = [np.concatenate(list(map(np.ravel, codecs.decode(payload)))) for payload in payloads]
    np.testing.assert_allclose(
        sum_payloads(views, weights), weights @ rows, rtol=0, atol=1e-6 * weights.sum()
    )
    assert list(map(bytes, views)) == payloads


def test_payloads_of_other_shapes_or_with_damage_are_rejected():
    payload = codecs.encode([np.ones(500, np.float32)], "int8", 0)
    other_shape = codecs.encode([np.ones((5, 100), np.float32)], "int8", 0)
    damaged = payload[:-9] + bytes([payload[-9] ^ 1]) + payload[-8:]
    for invalid, message in (other_shape, "has shape"), (damaged, "checksum"):
        with pytest.raises(ValueError, match=message):
            sum_payloads([payload, invalid], np.ones(2))
    with pytest.raises(ValueError, match="500 values"):
        _core.decode_into(payload, np.empty(499, np.float32))


@pytest.mark.parametrize("shape", [(40, 50), (3000, 200)])  # The second is multiplied in blocks of rows.
@pytest.mark.parametrize(("scale", "weight"), [(1e20, 1e30), (1e-20, 1e-30), (1, 0)])
def test_factors_keep_their_precision_beside_a_far_larger_term(shape, scale, weight):
    rng = np.random.default_rng(0)
    matrices = [np.outer(*(rng.standard_normal(size, np.float32) for size in shape)) for _ in range(2)]
    matrices[0] *= scale
    matrices[0][1::2] = 0
    payloads = [codecs.encode([matrix], "auto", tolerance=0.3) for matrix in matrices]
    weights = np.array([weight, 1e10 if weight > 1 else 1e-10 * weight])
    expected = weights @ np.array([codecs.decode(payload)[0].ravel() for payload in payloads], float)
    np.testing.assert_allclose(sum_payloads(payloads, weights), expected, rtol=1e-6)
