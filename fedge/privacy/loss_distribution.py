"""Privacy loss distributions of Poisson-sampled Gaussians, composed by FFT (Koskela et al., 2020).

Every approximation in this module can only increase ε.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

_RealArray: TypeAlias = NDArray[np.float64]

_ORDERS = 2.0 ** np.arange(-10, 24, 0.5)  # The values of λ at which log E[exp(λ × loss)] is stored.
_TRUNCATION_FRACTION = 1e-4  # The fraction of δ that is reserved for truncated tails.
_GRID_BITS = 8  # The significant bits of a grid point, so the grid is sparser far from zero.
_MAX_FFT_SIZE = 2**21  # Above this size, the Rényi bound is used instead.


class Mechanism(NamedTuple):
    """`count` applications of the Gaussian mechanism with multiplier `noise` and sampling rate `rate`."""

    noise: float
    rate: float
    count: int  # type: ignore[assignment]  # The field shadows tuple.count.


class _LossDistribution(NamedTuple):
    """The finite privacy losses of one release. Each is a multiple of `spacing`, which is a power of two."""

    spacing: float
    losses: _RealArray
    log_masses: _RealArray
    cumulants: _RealArray  # The cumulant generating function at each of `_ORDERS`.


# Distributions to compose, each with its number of repetitions.
_Composition: TypeAlias = list[tuple[_LossDistribution, int]]


def compute_normal_tail(z: float) -> float:
    """Return the probability that a standard normal variable exceeds `z`."""
    return math.erfc(z / math.sqrt(2)) / 2


def compute_composed_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """Return the ε of composed `mechanisms` at `delta`: the larger of those for removal and for addition."""
    # The grid coarsens with the spread of the summed loss, which bounds the FFT size. It never gets finer as
    # a count grows, and a coarser grid is a subset of a finer one, so ε never decreases with a count.
    removal, _ = _build_compositions(mechanisms, delta, min_spacing=0.0)
    mean_loss = sum(
        count * float(np.exp(distribution.log_masses) @ distribution.losses)
        for distribution, count in removal
    )
    spread = float(np.min((_sum_cumulants(removal) - math.log(delta)) / _ORDERS)) - mean_loss
    min_spacing = _floor_to_power_of_two(max(spread, 1e-9) / 2**16)
    epsilon = 0.0
    for composition in _build_compositions(mechanisms, delta, min_spacing):
        epsilon = _solve_for_epsilon(composition, delta * (1 - _TRUNCATION_FRACTION), min_epsilon=epsilon)
    return epsilon


def _build_compositions(
    mechanisms: Sequence[Mechanism], delta: float, min_spacing: float
) -> tuple[_Composition, _Composition]:
    """Discretize `mechanisms`, and return their compositions for removing a unit and for adding one."""
    # Over all releases, the truncated tails sum to at most half of the reserved fraction of δ.
    tail_budget = _TRUNCATION_FRACTION * delta / (2 * len(mechanisms))
    removal: _Composition = []
    addition: _Composition = []
    for noise, rate, count in mechanisms:
        spacing = max(min_spacing, _choose_spacing(noise, rate))
        tail_mass = tail_budget / 2 ** count.bit_length()
        removal_distribution, addition_distribution = _discretize_losses(noise, rate, spacing, tail_mass)
        removal.append((removal_distribution, count))
        addition.append((addition_distribution, count))
    return removal, addition


def _floor_to_power_of_two(value: float) -> float:
    return 2.0 ** math.floor(math.log2(value))


def _choose_spacing(noise: float, rate: float) -> float:
    """Return at most a sixth of the loss's standard deviation, which adds under 0.5% to its variance."""
    loss_stddev = rate * math.sqrt(math.expm1(min(noise**-2, 100)))
    return _floor_to_power_of_two(min(max(loss_stddev / 6, 2**-40), 2**-5))


@lru_cache(maxsize=32)
def _discretize_losses(
    noise: float, rate: float, spacing: float, tail_mass: float
) -> tuple[_LossDistribution, _LossDistribution]:
    """Return the loss distributions of P against Q and of Q against P, on a grid of multiples of `spacing`.

    P is (1 − rate) N(0, noise²) + rate N(1, noise²), and Q is N(0, noise²). Each result omits a mass of at
    most `tail_mass`, which is accounted as an infinite loss.
    """
    log_exclusion_probability = math.log1p(-rate) if rate < 1 else -math.inf
    cutoff_z = -NormalDist().inv_cdf(min(tail_mass / 2, 0.5))
    sampled_cutoff_z = -NormalDist().inv_cdf(min(tail_mass / 2 / rate, 0.5))
    outcome_range = np.array([-cutoff_z * noise, max(cutoff_z * noise, 1 + sampled_cutoff_z * noise)])
    min_loss, max_loss = np.logaddexp(
        log_exclusion_probability, math.log(rate) + (outcome_range - 0.5) / noise**2
    )
    losses = _build_grid(min_loss, max_loss, spacing)
    with np.errstate(divide="ignore", over="ignore"):
        # Invert the loss function, to get the outcome at which the loss takes each grid value.
        log_sampled_term = losses + np.log(np.maximum(-np.expm1(log_exclusion_probability - losses), 0))
        outcomes = 0.5 + noise**2 * (log_sampled_term - math.log(rate))
        q_masses = _compute_interval_masses(outcomes / noise)
        p_masses = (1 - rate) * q_masses + rate * _compute_interval_masses((outcomes - 1) / noise)
        # Split each interval's mass between its endpoints so that the masses of both P and Q are preserved
        # ("connect the dots": Doroshenko et al., 2022).
        excess_masses = p_masses - np.exp(losses[:-1] + np.log(q_masses))
        upper_masses = np.clip(excess_masses / -np.expm1(-np.diff(losses)), 0, p_masses)
        masses = np.append(p_masses - upper_masses, 0) + np.append(0, upper_masses)
    losses = losses[masses > 0]
    log_masses = np.log(masses[masses > 0])
    return (
        _build_distribution(spacing, losses, log_masses),
        _build_distribution(spacing, -losses, log_masses - losses),
    )


def _build_grid(low: float, high: float, spacing: float) -> _RealArray:
    """Return multiples of `spacing` with `_GRID_BITS` significant bits, from below `low` to above `high`."""
    max_exponent = math.ceil(max(-low, high) / spacing + 1).bit_length() - _GRID_BITS + 1
    mantissas = np.arange(2 ** (_GRID_BITS - 1), 2**_GRID_BITS)
    sparse_multiples = [mantissas * 2.0**exponent for exponent in range(1, max_exponent + 1)]
    multiples = np.concatenate([np.arange(1, 2**_GRID_BITS), *sparse_multiples])
    grid: _RealArray = spacing * np.concatenate([-multiples[::-1], [0], multiples])
    return grid[np.searchsorted(grid, low) - 1 : np.searchsorted(grid, high, "right") + 1]


def _compute_interval_masses(edges: _RealArray) -> _RealArray:
    """Return the standard normal mass between consecutive `edges`, at full precision in both tails."""
    tails = np.array([compute_normal_tail(z) for z in np.abs(edges).tolist()])
    contains_zero = (edges[:-1] < 0) & (edges[1:] >= 0)
    return np.where(contains_zero, 1 - tails[:-1] - tails[1:], np.abs(np.diff(tails)))


def _build_distribution(spacing: float, losses: _RealArray, log_masses: _RealArray) -> _LossDistribution:
    """Return the distribution of `losses`, with its cumulants computed by log-sum-exp."""
    log_terms = np.outer(_ORDERS, losses) + log_masses
    maxima = log_terms.max(axis=1)
    sums = np.exp(np.maximum(log_terms - maxima[:, None], -100)).sum(axis=1)
    return _LossDistribution(spacing, losses, log_masses, maxima + np.log(sums))


def _sum_cumulants(composition: _Composition) -> _RealArray:
    return np.asarray(sum(count * distribution.cumulants for distribution, count in composition))


def _solve_for_epsilon(composition: _Composition, delta: float, min_epsilon: float) -> float:
    """Return the ε of `composition` at `delta`, or `min_epsilon` if that is larger."""
    cumulants = _sum_cumulants(composition)
    log_inverse_delta = -math.log(delta)
    # The Rényi bound at each order (Canonne, Kamath and Steinke, 2020, proposition 12).
    renyi_bounds = (cumulants + log_inverse_delta - np.log1p(_ORDERS)) / _ORDERS - np.log1p(1 / _ORDERS)
    best_index = int(renyi_bounds[1:].argmin()) + 1
    renyi_bound = float(renyi_bounds[best_index])
    if renyi_bound <= min_epsilon:
        return min_epsilon

    # Above the best order, rare large losses dominate. Tilting by the order below keeps the window narrow.
    tilt_index = best_index - 1
    tilt_order = float(_ORDERS[tilt_index])
    spacing = min(distribution.spacing for distribution, _ in composition)
    start_index = math.floor(max(min_epsilon, renyi_bound - 25 / tilt_order) / spacing)
    # By Chernoff's bound, the mass above the FFT window is under half of the reserved fraction of δ, and so
    # is the mass that wraps around.
    log_inverse_tail = log_inverse_delta - math.log(_TRUNCATION_FRACTION / 2)
    higher_orders = _ORDERS[best_index:]
    exponents = cumulants[best_index:] - higher_orders * start_index * spacing + log_inverse_tail
    window_width = max(np.min(exponents / (higher_orders - tilt_order)), log_inverse_tail / tilt_order)
    fft_size = 1 << math.ceil(window_width / spacing + 1).bit_length()
    # At such a high order, the Rényi bound is within one grid point of the FFT's result.
    if tilt_order * spacing > 25 or fft_size > _MAX_FFT_SIZE:
        return renyi_bound

    offsets = spacing * np.arange(fft_size)
    tilted_masses = _convolve_tilted_losses(composition, tilt_index, spacing, fft_size)
    tilted_masses = np.roll(tilted_masses, -start_index % fft_size)
    masses = tilted_masses * np.exp(cumulants[tilt_index] - tilt_order * (start_index * spacing + offsets))
    delta_weights = -np.expm1(-offsets)

    def compute_delta(index: int) -> float:
        return float(np.einsum("i,i", masses[index:], delta_weights[: fft_size - index]))

    index = bisect_left(range(fft_size), True, key=lambda index: compute_delta(index) <= delta)
    epsilon = (start_index + index) * spacing
    if index:
        # Between grid points, δ is linear in exp(ε).
        delta_before = compute_delta(index - 1)
        delta_after = compute_delta(index)
        epsilon += math.log1p((delta - delta_after) / (delta_before - delta_after) * math.expm1(-spacing))
    return max(min_epsilon, min(renyi_bound, epsilon))


def _convolve_tilted_losses(
    composition: _Composition, order_index: int, spacing: float, fft_size: int
) -> _RealArray:
    """Return the distribution of the summed loss modulo the FFT window, under exponential tilting.

    Each mass is weighted by exp(λ × loss) with λ = `_ORDERS[order_index]`, and the total is normalized to 1.
    This moves most of the mass to the losses that determine δ. Otherwise rounding would exceed a small δ.
    """
    order = _ORDERS[order_index]
    spectrum = np.ones(fft_size // 2 + 1, np.complex128)
    for (_, losses, log_masses, cumulants), count in composition:
        masses = np.exp(log_masses + order * losses - cumulants[order_index])
        bin_indices = (losses / spacing % fft_size).astype(np.int64)
        factor = np.fft.rfft(np.bincount(bin_indices, masses, fft_size))
        is_significant = np.abs(factor) > 1e-30 ** (1 / count)
        spectrum[~is_significant] = 0
        spectrum[is_significant] *= factor[is_significant] ** count
    # Raising to a power multiplies the rounding error of the base by the exponent.
    total_count = sum(count for _, count in composition)
    rounding_error = 1e-15 * (total_count + 10) * float(np.abs(spectrum).mean())
    return np.maximum(np.fft.irfft(spectrum, fft_size), 0) + rounding_error
