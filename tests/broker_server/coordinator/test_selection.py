"""Device selection, and the weights that keep the mean unbiased."""

from collections import Counter

import numpy as np
import pytest

from broker_server.aggregation import outlier_limits
from broker_server.coordinator.selection import SELECTIONS, FairSelection

EXAMPLE_COUNTS = dict(zip("abcdefgh", [5, 10, 20, 50, 50, 100, 300, 900], strict=True))


@pytest.mark.parametrize("kind", ["uniform", "size"])
def test_the_weighted_mean_of_a_selection_is_unbiased(kind):
    selection = SELECTIONS[kind](0, {})
    mean_weights = Counter()
    rounds = 6000
    for stage in range(rounds):
        for name, size in EXAMPLE_COUNTS.items():
            selection.add(name, size)
        devices = selection.select_devices(3, stage, True)
        assert len(set(devices)) == 3
        counts = np.array([EXAMPLE_COUNTS[name] for name in devices], float)
        weights, sampling_factor = selection.create_weight_function(counts)(counts)
        mean_weights.update(
            dict(zip(devices, sampling_factor * weights / weights.sum() / rounds, strict=True))
        )
    for name, size in EXAMPLE_COUNTS.items():
        assert mean_weights[name] == pytest.approx(size / sum(EXAMPLE_COUNTS.values()), rel=0.06, abs=0.003)


@pytest.mark.parametrize("kind", SELECTIONS)
def test_when_all_take_part_weights_are_examples(kind):
    counts = np.array(list(EXAMPLE_COUNTS.values()), float)
    weights, sampling_factor = SELECTIONS[kind](0, {}).create_weight_function(counts)(counts)
    assert (list(weights), sampling_factor) == (list(counts), 1)


def test_new_device_makes_up_a_limited_number_of_selections():
    selection = FairSelection(0, {})
    selected = []
    for stage in range(200):
        for name in "abcdz"[: 4 + (stage >= 100)]:
            selection.add(name, 1)
        selected += selection.select_devices(1, stage, True)
    assert Counter(selected[:100]) == dict.fromkeys("abcd", 25)
    assert 22 <= selected.count("z") <= 24


def test_a_cap_lowers_only_the_weights_above_it():
    capped = outlier_limits.cap_weight_fractions(np.array([50.0, 50, 50, 50, 800]), 0.3)
    np.testing.assert_allclose(capped / capped.sum(), [0.175] * 4 + [0.3])
    assert len(set(outlier_limits.cap_weight_fractions(np.array([1.0, 9]), 0.3))) == 1


def test_only_an_impossible_count_is_capped():
    counts = outlier_limits.cap_example_counts([3, 40, 50, 10**9, 10**12])
    assert counts.tolist() == [3, 40, 50, 10**9, 40]


def test_an_update_that_is_alone_is_compared_with_the_last_round():
    assert outlier_limits.compute_typical_norm(np.array([1e9]), previous_typical_norm=0.5) == 0.5


def test_stuck_sensor_is_an_outlier_and_a_rare_feature_is_not():
    sizes = np.array([[20, 0], [22, 0], [2**32, 0], [19, 5e4]])
    assert list(outlier_limits.find_feature_outliers(sizes)) == [False, False, True, False]


@pytest.mark.parametrize("kind", ["uniform", "size"])
def test_incremental_totals_equal_a_full_recomputation(kind):
    rng = np.random.default_rng(0)
    selection = SELECTIONS[kind](0, {})
    ready = {}
    for stage in range(300):
        for number in rng.integers(100, size=12):
            ready[f"d{number}"] = int(rng.lognormal(4, 2)) + 1
            selection.add(f"d{number}", ready[f"d{number}"])
        selection.discard(removed_device := f"d{rng.integers(100)}")
        ready.pop(removed_device, None)
        counts = np.array([ready.pop(name) for name in selection.select_devices(5, stage, True)], float)
        fleet_counts = np.array([*counts, *ready.values()])
        weights, sampling_factor = selection.create_weight_function(counts)(counts)
        assert len(counts) == 5
        if kind == "size":
            np.testing.assert_allclose(
                weights, np.maximum(counts, outlier_limits.compute_weight_cap(fleet_counts, 5))
            )
        else:
            assert sampling_factor == pytest.approx(counts.mean() / fleet_counts.mean())


def test_impossible_example_count_affects_neither_selection_nor_weights():
    by_size = SELECTIONS["size"](0, {})
    uniform = SELECTIONS["uniform"](0, {})
    selection_count = 0
    for stage in range(200):
        for name in "abcdefghij":
            by_size.add(name, 10**18 if name == "a" else 50)
            uniform.add(name, 10**18 if name == "a" else 50)
        selection_count += by_size.select_devices(1, stage, True) == ["a"]
    assert 8 < selection_count < 35
    counts = np.array([50.0])
    assert uniform.create_weight_function(counts)(counts)[1] == 1
