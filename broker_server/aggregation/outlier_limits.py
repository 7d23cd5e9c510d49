"""The limits of the outlier filter, and the statistics that it compares with them."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedge.algorithms.fedavg import Float64Array
from fedge.protocol.update_report import MAX_EXAMPLES

# Multiples of the median norm, above which an update is an outlier.
DIVERGED_NORM_RATIO = 5.0
UNVERIFIED_NORM_RATIO = 200.0
BUFFER_NORM_RATIO = 50.0
MAX_SIZE_ALLOWANCE = 20.0  # A device with more examples takes more steps, which raises its limit this far.

MIN_MODEL_NORM = 10.0
# Multiples of the model's norm that no training gives. Buffers hold variances, so their limit is squared.
IMPOSSIBLE_NORM_RATIO = 1e12
IMPOSSIBLE_BUFFER_RATIO = IMPOSSIBLE_NORM_RATIO**2

# Standardizing with a feature this much larger would make the other devices' values equal in float32.
FEATURE_RATIO = 1e8
LOSS_RATIO = 1e12


def compute_lower_median(values: Float64Array) -> float:
    """Return the median of `values`, or 0 if empty. Of two middle values, it is the smaller one."""
    return float(np.quantile(values, 0.5, method="lower")) if len(values) else 0.0


def cap_example_counts(counts: ArrayLike) -> Float64Array:
    """Replace each count above MAX_EXAMPLES with the median of the other counts."""
    claimed = np.asarray(counts, float)
    plausible = claimed <= MAX_EXAMPLES
    return np.where(plausible, claimed, compute_lower_median(claimed[plausible]) or 1.0)


def compute_typical_norm(norms: Float64Array, previous_typical_norm: float, min_count: int = 2) -> float:
    """Return the median of the non-zero `norms`, or `previous_typical_norm` if fewer than `min_count` are."""
    norms = norms[norms > 0]
    return (
        previous_typical_norm
        if previous_typical_norm and len(norms) < min_count
        else compute_lower_median(norms)
    )


def find_norm_outliers(
    norms: Float64Array, counts: Float64Array, typical_norm: float, model_norm: float, ratio: float
) -> NDArray[np.bool_]:
    """Return which `norms` exceed both `model_norm` and `ratio` times `typical_norm`."""
    allowance = np.clip(counts / compute_lower_median(counts), 1, MAX_SIZE_ALLOWANCE)
    return np.asarray(norms > np.maximum(ratio * typical_norm * allowance, model_norm))


def find_feature_outliers(magnitudes: Float64Array) -> NDArray[np.bool_]:
    """Return which devices (rows) have a feature (column) above FEATURE_RATIO times the median device's."""
    typical = [max(compute_lower_median(column[column > 0]), 1.0) for column in magnitudes.T]
    return np.asarray((magnitudes > FEATURE_RATIO * np.array(typical)).any(axis=1))


def cap_weight_fractions(weights: Float64Array, max_fraction: float) -> Float64Array:
    """Lower the largest `weights` until none exceeds `max_fraction` of their sum, or all are equal."""
    if max_fraction * len(weights) <= 1:
        return np.ones_like(weights)
    return np.minimum(weights, compute_weight_cap(weights, 1 / max_fraction))


def compute_weight_cap(weights: Float64Array, multiple: float, remaining_weight: float = 0.0) -> float:
    """Return the cap t at which Σ min(weight, t) equals `multiple` times t.

    `remaining_weight` is the sum of further weights that are all below t.
    """
    descending = np.sort(weights)[::-1]
    suffix_sums = np.cumsum(descending[::-1])[::-1] + remaining_weight
    for capped_count, (weight, suffix_sum) in enumerate(zip(descending, suffix_sums, strict=True)):
        if weight * (multiple - capped_count) <= suffix_sum:
            return float(suffix_sum / (multiple - capped_count))
    return float(descending[-1])
