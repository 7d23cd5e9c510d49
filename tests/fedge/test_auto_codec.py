"""Tests of the auto codec's error, size and validation, in payloads and in the published model."""

import numpy as np
import pytest
import torch
from torch import nn

from fedge import _core, aggregate, codecs
from fedge.published import Published, combine


def make_matrix(shape, decay, seed=0):
    """Return a tensor of `shape` whose k-th singular value, as a matrix, is k to the power -`decay`."""
    rng = np.random.default_rng(seed)
    left, singular_values, right = np.linalg.svd(rng.normal(size=shape).reshape(shape[0], -1), False)
    singular_values = np.arange(1, len(singular_values) + 1) ** -float(decay)
    return (left * singular_values @ right).reshape(shape).astype(np.float32)


def compute_relative_error(approximation, values):
    return np.linalg.norm(approximation.astype(float) - values) / np.linalg.norm(values.astype(float))


def make_sparse_rows():
    values = np.zeros((3000, 32), np.float32)
    values[::300] = np.random.default_rng(0).normal(size=(10, 32))
    return values


TENSORS = {
    "wide": make_matrix((100, 400), 1),
    "tall": make_matrix((700, 30), 1),
    "convolution": make_matrix((32, 16, 3, 3), 0.5),
    "flat spectrum": make_matrix((150, 150), 0),
    "rank one": np.outer(np.arange(90), np.arange(-40, 40)).astype(np.float32),
    "three rows": make_matrix((3, 5000), 1),
    "constant": np.full((40, 200), 0.3, np.float32),
    "sparse rows": make_sparse_rows(),
    "heavy tails": np.random.default_rng(0).standard_cauchy(40_000).astype(np.float32),
    "short vector": np.random.default_rng(0).normal(size=7).astype(np.float32),
}


@pytest.mark.parametrize("name", TENSORS)
def test_error_is_within_the_tolerance(name):
    for tolerance in (0.9, 0.6, 0.2, 0.02, 1e-3, 0):
        for scale in (1, 1e-20, 1e18):
            values = TENSORS[name] * np.float32(scale)
            decoded = codecs.decode(codecs.encode(values, "auto", tolerance=tolerance))
            assert compute_relative_error(decoded, values) <= min(1.15 * tolerance, 0.99), (tolerance, scale)


def test_low_rank_payload_beats_scalars_and_an_optimal_truncation_in_int8():
    values = make_matrix((200, 784), 1)
    payload = codecs.encode(values, "auto", tolerance=0.3)
    error = compute_relative_error(codecs.decode(payload), values)
    energies = np.linalg.svd(values, compute_uv=False) ** 2
    optimal_rank = np.count_nonzero(1 - np.cumsum(energies) / energies.sum() > error**2) + 1
    assert len(payload) < optimal_rank * sum(values.shape) / 1.5
    assert len(payload) < len(codecs.encode(values.ravel(), "auto", tolerance=0.3)) / 8


def test_white_noise_is_near_the_rate_distortion_bound():
    values = np.random.default_rng(0).standard_normal((300, 300), np.float32)
    for tolerance in (0.7, 0.1):
        payload = codecs.encode(values, "auto", tolerance=tolerance)
        min_bits = -np.log2(compute_relative_error(codecs.decode(payload), values))
        assert min_bits < 8 * len(payload) / values.size < min_bits + 0.55


def test_norms_and_sums_of_payloads_match_their_decoded_values():
    shapes = [values.shape for values in TENSORS.values()]
    payloads = [codecs.encode(list(TENSORS.values()), "auto", tolerance=value) for value in (0.8, 0.3, 0.01)]
    decoded = [codecs.decode(payload) for payload in payloads]
    accumulator = aggregate.StreamingMean()
    for weight, payload, tensors in zip((1, 2, 5), payloads, decoded, strict=True):
        accumulator.add(payload, weight)
        expected_norms = [np.linalg.norm(values.astype(float)) for values in tensors]
        assert codecs.inspect(payload, shapes).norms == pytest.approx(expected_norms, rel=1e-6)
    results = zip(accumulator.result(), aggregate.median(payloads), zip(*decoded, strict=True), strict=True)
    for mean, median, rows in results:
        assert compute_relative_error(mean, np.average(rows, 0, (1, 2, 5))) < 1e-6
        np.testing.assert_array_equal(median, np.median(rows, 0))


def test_residual_is_the_update_minus_the_decoded_payload():
    shapes = [values.shape for values in TENSORS.values()]
    update = np.concatenate([values.ravel() for values in TENSORS.values()])
    residual = update.copy()
    decoded = codecs.decode(_core.encode_and_subtract(residual, shapes, [1], 0.7))
    np.testing.assert_array_equal(decoded[1], TENSORS["tall"])
    sent = np.concatenate([values.ravel() for values in decoded])
    np.testing.assert_allclose(residual, update - sent, atol=1e-3, rtol=1e-5)
    with pytest.raises(ValueError, match="does not match"):
        _core.encode_and_subtract(residual[1:], shapes, [], 0.7)


@pytest.mark.parametrize("tolerance", [-0.1, 1, np.nan])
def test_invalid_tolerance_is_rejected(tolerance):
    with pytest.raises(ValueError, match="tolerance must be at least 0 and below 1"):
        codecs.encode(TENSORS["wide"], "auto", tolerance=tolerance)


def publish_first_version(tensors, seeds=()):
    """Return the flat model of `tensors`, their sizes and row counts, and version 0 with its snapshot."""
    model = np.concatenate([np.ravel(values) for values in tensors], dtype=np.float32)
    sizes, row_counts = [values.size for values in tensors], [len(values) for values in tensors]
    first, snapshot = Published.approximate(model, sizes, row_counts, [False] * len(sizes), seeds, 1 / 64)
    assert Published.load(snapshot, sizes).digest == first.digest
    return model, sizes, row_counts, first, snapshot


def test_untrained_model_is_sent_as_its_seed():
    with torch.random.fork_rng():
        torch.manual_seed(41)
        layers = (
            nn.Embedding(500, 64, padding_idx=0),
            nn.Conv1d(64, 96, 3),
            nn.LayerNorm(96),
            nn.LSTM(96, 100),
        )
    tensors = [parameter.detach().numpy() for parameter in nn.ModuleList(layers).parameters()]
    model, _, _, first, snapshot = publish_first_version(tensors, [7, 41])
    assert len(snapshot) < model.nbytes / 500
    assert compute_relative_error(first.weights(), model) < 1e-4
    assert not first.weights()[:64].any()


def test_first_version_keeps_the_small_weights_of_large_features():
    weights = np.random.default_rng(0).normal(size=(60, 200))
    model, _, _, _, snapshot = publish_first_version([weights])
    assert len(snapshot) < model.nbytes / 3.5
    weights[:, 7] *= 1e-3
    first = publish_first_version([weights])[3]
    assert compute_relative_error(first.weights().reshape(weights.shape)[:, 7], weights[:, 7]) < 0.01


def test_catch_up_is_exact_and_no_larger_than_its_deltas():
    shapes = (60, 300), (60,), (20, 60), (2,)
    tensors = [make_matrix(shapes[0], 0), *(np.zeros(shape) for shape in shapes[1:])]
    _, sizes, row_counts, first, snapshot = publish_first_version(tensors)
    model = first.weights()
    versions, deltas = [first], []
    for seed in range(40):
        # The changes grow, so that the tensors that start at zero need several new units.
        changes = [make_matrix(shape, 1.5, seed).ravel() * 1.2**seed * 1e-3 for shape in shapes]
        model = model + np.concatenate(changes)
        version, delta = versions[-1].approach(model, row_counts, 0.5)
        assert np.linalg.norm(version.weights() - model) < np.linalg.norm(np.concatenate(changes))
        versions.append(version)
        deltas.append(delta)
    for start in (0, 1, 17, 38, 39):
        catch_up = combine(deltas[start:], sizes)
        assert versions[start].apply(catch_up).digest == versions[-1].digest
        assert len(catch_up) <= sum(map(len, deltas[start:]))
    assert Published.load(combine([snapshot, *deltas], sizes), sizes).digest == versions[-1].digest
    assert len(combine(deltas[20:], sizes)) < model.nbytes / 8


def test_published_model_reaches_a_constant_target_and_then_stays():
    model, _, row_counts, version, _ = publish_first_version([make_matrix((40, 50), 0), np.ones(9)])
    for scale in (1e-12, 1e20, 0.0):
        target = model * np.float32(scale)
        for _ in range(150):
            version, delta = version.approach(target, row_counts, 0.2)
        np.testing.assert_allclose(version.weights(), target, rtol=0, atol=1e-5 * scale)
        assert len(delta) < 60
