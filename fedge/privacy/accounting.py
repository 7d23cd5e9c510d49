"""Privacy accounting: the ε of a composition of Gaussian releases, and the noise that meets a target ε.

Neighboring data sets differ by one added or removed unit. This module runs on devices, so it uses only
numpy and the standard library: the accountants on PyPI need scipy, which would exceed a device's size limit.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import msgspec

from fedge.privacy.loss_distribution import Mechanism, compute_composed_epsilon, compute_normal_tail

MAX_RELEASE_COUNT = 2**40
_MIN_NOISE_MULTIPLIER = 1e-4  # Less noise gives an infinite ε.
_MAX_NOISE_MULTIPLIER = 1e9  # More noise is accounted as this much.
# Other accountants also round upward. With this margin, one that verifies the result finds no higher ε.
_EPSILON_MARGIN = 1.005


class Release(msgspec.Struct, frozen=True, array_like=True):
    """Repeated applications of the Gaussian mechanism, each to a sum over a Poisson sample.

    The constructor raises `ValueError` if a field is out of range.

    Attributes:
        noise: The noise multiplier: the noise's standard deviation divided by the sum's L2 sensitivity.
        rate: The probability that a sample includes a given unit, from 0 to 1. With 1 there is no sampling.
        count: The number of applications, from 0 to 2^40.
    """

    noise: float
    rate: float = 1.0
    count: int = 1

    def __post_init__(self) -> None:
        if not (self.noise >= 0 and 0 <= self.rate <= 1 and 0 <= self.count <= MAX_RELEASE_COUNT):
            raise ValueError(
                f"A release needs noise of 0 or more, a rate from 0 to 1 and a count from 0 to 2^40: {self}."
            )


def merge_releases(releases: Iterable[Release]) -> tuple[Release, ...]:
    """Return one release for each distinct noise and rate in `releases`, with the counts summed."""
    counts: Counter[tuple[float, float]] = Counter()
    for release in releases:
        counts[release.noise, release.rate] += release.count
    return tuple(Release(noise, rate, count) for (noise, rate), count in counts.items())


def epsilon(releases: Sequence[Release], delta: float) -> float:
    """Return an ε for which the composition of `releases` is (ε, `delta`)-differentially private.

    The result is an upper bound, about 1% above the exact value. It is 0 if nothing is released, and
    `math.inf` if a noise multiplier is below 1e-4. The running time grows with the number of distinct pairs
    of noise and rate. Raise `ValueError` unless 1e-30 <= `delta` < 1.
    """
    if not 1e-30 <= delta < 1:
        raise ValueError(f"delta must be at least 1e-30 and below 1, not {delta}.")
    distinct_releases = merge_releases(
        Release(min(release.noise, _MAX_NOISE_MULTIPLIER), release.rate, release.count)
        for release in releases
        if release.count and release.rate
    )
    if any(release.noise < _MIN_NOISE_MULTIPLIER for release in distinct_releases):
        return math.inf
    mechanisms = sorted(
        Mechanism(release.noise, release.rate, release.count) for release in distinct_releases
    )
    return _compute_epsilon(tuple(mechanisms), delta)


def calibrate(target: float, delta: float, rate: float, count: int, beside: Sequence[Release] = ()) -> float:
    """Return the minimum noise multiplier, to within 0.3%, that keeps ε at or below `target`.

    The noise is for `count` releases with the sampling probability `rate`, composed with the other releases
    in `beside`, so that `epsilon([*beside, Release(noise, rate, count)], delta) <= target`.
    Raise `ValueError` if an argument is out of range, or if no noise meets `target`.
    """
    return _calibrate_noise(target, delta, rate, count, tuple(beside))


@lru_cache(maxsize=4096)
def _calibrate_noise(
    target_epsilon: float, delta: float, rate: float, count: int, other_releases: tuple[Release, ...]
) -> float:
    """Implement `calibrate` with hashable arguments, so that results are cached."""
    if not 0 < target_epsilon < math.inf:
        raise ValueError(f"epsilon must be above 0 and finite, not {target_epsilon}.")
    spent_epsilon = epsilon(other_releases, delta)
    if spent_epsilon >= target_epsilon:
        raise ValueError(
            f"No noise keeps ε within {target_epsilon:g}: the other releases spend {spent_epsilon:g}."
        )

    def meets_target(noise: float) -> bool:
        return epsilon([*other_releases, Release(noise, rate, count)], delta) <= target_epsilon

    noise = _find_minimum(meets_target, _MIN_NOISE_MULTIPLIER, _MAX_NOISE_MULTIPLIER, tolerance_ratio=1.003)
    if noise == math.inf:
        raise ValueError(f"No noise keeps ε within {target_epsilon:g}. Raise epsilon.")
    return noise


@lru_cache(maxsize=4096)
def _compute_epsilon(mechanisms: tuple[Mechanism, ...], delta: float) -> float:
    """Return the ε of the composition of `mechanisms`, in closed form if none of them samples."""
    # Unsampled Gaussians compose to one Gaussian with parameter μ (Dong, Roth and Su, 2022, corollary 3.3).
    mu = math.sqrt(sum(count / noise**2 for noise, rate, count in mechanisms if rate == 1))
    sampled = [
        Mechanism(noise, rate, _round_count_up(count)) for noise, rate, count in mechanisms if rate < 1
    ]
    if sampled:
        unsampled = [Mechanism(1 / mu, 1.0, 1)] if mu else []
        bound = compute_composed_epsilon(sampled + unsampled, delta)
    elif not mu or _compute_gaussian_delta(mu, 0.0) <= delta:
        bound = 0.0
    else:
        bound = _find_minimum(
            lambda value: _compute_gaussian_delta(mu, value) <= delta, 1e-12, 1e30, tolerance_ratio=1 + 1e-9
        )
    # Round to four significant digits, so that machines whose last bits differ get the same result.
    return float(f"{bound * _EPSILON_MARGIN:.4g}")


def _round_count_up(count: int) -> int:
    """Round `count` up to nine significant bits.

    An increment of that size outweighs any numerical error, so ε never decreases as `count` grows.
    """
    increment = 1 << max(0, count.bit_length() - 9)
    return -(-count // increment) * increment


def _compute_gaussian_delta(mu: float, epsilon_value: float) -> float:
    """Return δ at `epsilon_value`, for unit noise on sums `mu` apart (Balle and Wang, 2018, theorem 8)."""
    lower_z = epsilon_value / mu - mu / 2
    upper_z = epsilon_value / mu + mu / 2
    if upper_z < 30:
        return compute_normal_tail(lower_z) - math.exp(epsilon_value) * compute_normal_tail(upper_z)
    # The product would overflow. Gordon's lower bound on Mills' ratio has a relative error of 3e-6 here.
    density = math.exp(-(lower_z**2) / 2) / math.sqrt(2 * math.pi)
    return compute_normal_tail(lower_z) - density / (upper_z + 1 / upper_z)


def _find_minimum(
    predicate: Callable[[float], bool], lower_limit: float, upper_limit: float, tolerance_ratio: float
) -> float:
    """Return a value that satisfies the monotonic `predicate`, within `tolerance_ratio` of the smallest one.

    The search stops below `lower_limit`. Return `math.inf` if no value up to `upper_limit` satisfies it.
    """
    low = high = 1.0
    while not predicate(high):
        if high > upper_limit:
            return math.inf
        low = high
        high *= 2
    if low == high:
        low = high / 2
        while predicate(low):
            if low < lower_limit:
                return low
            high = low
            low /= 2
    while high > low * tolerance_ratio:
        middle = math.sqrt(low * high)
        if predicate(middle):
            high = middle
        else:
            low = middle
    return high
