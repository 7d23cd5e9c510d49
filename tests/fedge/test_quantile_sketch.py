"""Tests of the quantile sketch against numpy's quantiles of the pooled values."""

import numpy as np
import pytest

from fedge.quantile_sketch import QuantileSketch

PROBABILITIES = [0, 0.01, 0.25, 0.5, 0.9, 0.999, 1]


@pytest.mark.parametrize("relative_error", [0.01, 0.05])
def test_summed_counts_give_numpy_quantiles_at_any_sign_and_scale(relative_error):
    rng = np.random.default_rng(0)
    magnitudes = rng.lognormal(0, 3, (5000, 1)) * [1e-25, 1, -1, 1e25]
    values = np.column_stack([magnitudes, rng.standard_cauchy(5000), rng.integers(0, 2, 5000)])
    values[rng.random(values.shape) < 0.1] = np.nan
    sketch = QuantileSketch(relative_error)

    counts = sum(sketch.count_values(shard) for shard in np.split(values, [0, 1, 700]))

    assert np.array_equal(counts, sketch.count_values(values))
    expected = np.nanquantile(values, PROBABILITIES, axis=0).T
    np.testing.assert_allclose(sketch.estimate_quantiles(counts, PROBABILITIES), expected, relative_error)


def test_error_is_absolute_below_the_resolution():
    sketch = QuantileSketch(0.01, resolution=0.1, max_magnitude=1e4)
    for value in np.linspace(-0.5, 0.5, 101):
        estimate = sketch.estimate_quantiles(sketch.count_values([value]), 0.5)
        assert abs(estimate - value) <= 0.01 * np.hypot(value, 0.1)


def test_values_outside_the_range_count_in_the_nearest_bin():
    sketch = QuantileSketch(0.01, resolution=1e-9, max_magnitude=100, is_signed=False)
    counts = sketch.count_values([[-np.inf, np.nan], [5, np.nan], [1e308, np.nan]])

    quantiles = sketch.estimate_quantiles(counts, [0, 0.5, 1])

    np.testing.assert_allclose(quantiles, [[0, 5, 100], [np.nan] * 3], 0.03)
