"""Tests that a device that applies the model deltas has exactly the server's published model."""

import numpy as np
import pytest

from fedge import aggregate
from fedge.published import Published, combine

TENSOR_SIZES = [20_000, 300, 200, 10, 0]
EXACT_FLAGS = [False, False, True, False, False]


def make_rng_and_model(seed=0):
    """Return a generator seeded with `seed`, and a random flat model drawn from it."""
    rng = np.random.default_rng(seed)
    return rng, rng.uniform(-0.1, 0.1, sum(TENSOR_SIZES)).astype(np.float32)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64)))


def test_version_zero_keeps_the_precision_of_pretrained_weights():
    _, model = make_rng_and_model()
    first = Published.first(model, TENSOR_SIZES, EXACT_FLAGS)
    assert len(first.snapshot()) < model.nbytes
    assert np.abs(first.weights() - model).max() <= 2.0**-24 * np.abs(model).max()
    np.testing.assert_array_equal(first.weights()[-210:], model[-210:])


def test_seeded_rounding_is_unbiased_and_preserves_unchanged_weights():
    _, model = make_rng_and_model()
    first = Published.first(model, TENSOR_SIZES, EXACT_FLAGS)
    change = np.zeros_like(model)
    change[:100] = 0.1
    change[100:10_000] = 1e-3  # This is an eighth of a step, so rounding to nearest would drop it.
    actual_change = first.toward(first.weights() + change, 1.0, seed=1)[0].weights() - first.weights()
    assert actual_change[100:10_000].mean() == pytest.approx(1e-3, rel=0.1)
    assert not actual_change[10_000:].any()


def test_exact_tensors_cost_float32_size_plus_a_small_header():
    _, model = make_rng_and_model()
    version, delta = Published.first(model, TENSOR_SIZES, [True] * 5).toward(model * 3)
    assert max(len(delta), len(version.snapshot())) < model.nbytes + 40
    np.testing.assert_array_equal(Published.load(version.snapshot(), TENSOR_SIZES).weights(), model * 3)


def test_deltas_are_small_and_errors_do_not_accumulate():
    rng, model = make_rng_and_model()
    version = Published.first(model, TENSOR_SIZES, EXACT_FLAGS)
    for _ in range(100):
        model = model + rng.laplace(0, 1e-3, model.size).astype(np.float32)
        version, delta = version.toward(model)
    assert compute_rms(version.weights() - model) < 2e-3
    assert len(delta) < 840 + model.nbytes / 20


@pytest.mark.parametrize("initial", [0, 1, 0.1])
def test_device_tracks_server_across_seventy_orders_of_magnitude(initial):
    rng = np.random.default_rng(0)
    sizes = [500, 3]
    direction = rng.standard_normal(503)
    server = device = Published.first(np.full(503, initial, np.float32), sizes, [False, False])
    np.testing.assert_array_equal(server.weights(), np.float32(initial))
    model = server.weights()
    versions = [server]
    deltas = []
    for round_index in range(2000):
        direction += 0.01 * rng.standard_normal(503)
        previous_model = model
        model = (direction * 10 ** (35 * np.sin(round_index / 300))).astype(np.float32)
        server, delta = Published.load(server.snapshot(), sizes).toward(model)
        assert device.toward(model)[1] == delta
        device = device.apply(delta)
        assert device.digest == server.digest
        assert round_index < 5 or compute_rms(device.weights() - model) < 0.05 * compute_rms(
            model
        ) + 3 * compute_rms(model - previous_model)
        versions.append(server)
        deltas.append(delta)
        lag = min(rng.integers(1, 65), len(deltas))
        caught_up = versions[-1 - lag].apply(combine(deltas[-lag:], sizes))
        np.testing.assert_array_equal(caught_up.weights(), server.weights())
    assert versions[0].apply(combine(deltas, sizes)).digest == server.digest


@pytest.mark.parametrize("step", [0.5, 2, 16])
@pytest.mark.parametrize("value", [0, 1e-44, 1e-20, 0.07, np.finfo(np.float32).max])
def test_published_model_converges_to_a_constant_target(value, step):
    version = Published.first(np.full(200, 0.1, np.float32), [200], [False])
    for _ in range(40):
        version, delta = version.toward(np.full(200, value, np.float32), step)
    np.testing.assert_allclose(version.weights(), np.float32(value), rtol=2e-6)
    assert len(delta) < 32


def test_digest_is_independent_of_simd_level():
    model = ((np.arange(sum(TENSOR_SIZES)) * 7919 % 10007 - 5003) / 4096).astype(np.float32)
    try:
        for simd_level in aggregate.simd_levels():
            aggregate.set_simd_level(simd_level)
            version, _ = Published.first(model, TENSOR_SIZES, EXACT_FLAGS).toward(
                model + model[::-1] / 32, seed=3
            )
            assert version.digest.hex()[:16] == "9785d2c7ce816c42"
    finally:
        aggregate.set_simd_level(aggregate.simd_levels()[0])


def test_invalid_input_is_rejected():
    _, model = make_rng_and_model()
    first = Published.first(model, TENSOR_SIZES, EXACT_FLAGS)
    second, first_delta = first.toward(model * 1.1)
    _, second_delta = second.toward(model * 1.2)
    for message, call in [
        ("another version", lambda: first.apply(second_delta)),
        ("another version", lambda: Published.load(first_delta, TENSOR_SIZES)),
        ("another version", lambda: combine([second_delta, first_delta], TENSOR_SIZES)),
        ("to combine", lambda: combine([], TENSOR_SIZES)),
        ("should have", lambda: Published.load(first.snapshot(), [2**60, *TENSOR_SIZES[1:]])),
        ("not finite", lambda: first.toward(model * np.nan)),
        ("values", lambda: first.toward(model[1:])),
        ("step", lambda: first.toward(model, 0)),
        ("entries", lambda: Published.first(model, TENSOR_SIZES, [True])),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="float32"):
        first.toward(model.astype(np.float64))
    for offset in range(0, len(first_delta), 7):
        for corrupted in (
            first_delta[:offset],
            first_delta[:offset] + bytes([first_delta[offset] ^ 4]) + first_delta[offset + 1 :],
        ):
            with pytest.raises(ValueError):
                first.apply(corrupted)


def test_snapshot_of_several_parts_loads_and_compares_with_its_weights():
    sizes = [2**20 + 5, 0, 2**20 + 16_384, 7]
    model = np.random.default_rng(0).standard_normal(sum(sizes), np.float32)
    first = Published.first(model, sizes, [False, False, True, False])
    loaded = Published.load(first.snapshot(), sizes)
    weights = first.weights()
    assert loaded.digest == first.digest
    assert all(loaded.starts_with(weights[:count]) for count in (0, 9, sizes[0] + 9, len(weights)))
    assert not loaded.starts_with(np.append(weights, np.float32(0)))
    for index in (0, sizes[0] - 1, sizes[0], -1):
        changed = weights.copy()
        changed[index] = np.nextafter(changed[index], np.float32(9))
        assert not loaded.starts_with(changed)


def test_advancing_a_snapshot_in_place_gives_the_same_version_and_delta():
    rng, model = make_rng_and_model()
    first = Published.first(model, TENSOR_SIZES, EXACT_FLAGS)
    trained = model + rng.normal(0, 1e-3, len(model)).astype(np.float32)
    expected, expected_delta = first.toward(trained, 1.0, 7)
    actual, delta = Published.load_toward(first.snapshot(), TENSOR_SIZES, trained, 1.0, 7)
    assert (actual.digest, delta) == (expected.digest, expected_delta)
