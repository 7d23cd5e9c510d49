"""Noise that later rounds partly cancel (DP-FTRL), as a buffered linear Toeplitz strategy (arXiv 2408.08868).

The server in effect releases Cx + z, where x lists the rounds' sums, z is independent Gaussian noise, and
C is lower-triangular Toeplitz with columns of norm at most 1. It applies x + C⁻¹z to the model. A device's
cost is ‖Ca‖², where a holds the inverse noise multiplier of each round that it takes part in, else 0.
"""

import math
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedge import _core
from fedge.algorithms.fedavg import Float64Array
from fedge.model.layout import Vector
from fedge.privacy.noise import VOTE_SHARE

BUFFER_COUNT = 3
# The buffers are stored with the algorithm's state in one SQLite value, which holds at most 1 GB.
MAX_CORRELATED_PARAMETERS = 25_000_000

NoiseBuffers: TypeAlias = NDArray[np.float32]  # One row for each buffer, in units of the noise's deviation.


class NoiseStrategy(NamedTuple):
    """The matrix C, whose k-th diagonal holds `scale` × Σ `weights` × `decays`^k."""

    decays: Float64Array
    weights: Float64Array  # They are positive, and sum to 1.
    scale: float

    def compute_correlations(self, row_count: float = math.inf) -> Float64Array:
        """Return the vector g for a column of `row_count` rows, which are the rounds from its own on.

        Its inner product with the column k rounds before it is Σ g × `decays`^k.
        """
        products = np.outer(self.decays, self.decays)
        geometric_sums = (1 - products**row_count) / (1 - products)
        return np.asarray(self.scale**2 * self.weights * (geometric_sums @ self.weights))

    def compute_single_cost(self, row_count: float, has_vote: bool) -> float:
        """Return the cost of a device's only participation, with `row_count` rounds from its own on.

        The noise multiplier is 1. A vote has independent noise, so its share is not lower in a late round.
        """
        squared_norm = float(self.compute_correlations(row_count).sum())
        return squared_norm + has_vote * VOTE_SHARE * (1 - squared_norm)

    def compute_cost(
        self, weight: float, weight_sums: Float64Array, row_count: float, has_vote: bool
    ) -> Float64Array:
        """Return what a participation with the inverse noise multiplier `weight` adds to a device's cost.

        The last axis of `weight_sums` has the sum of the device's earlier weights under each of `decays`.
        """
        overlap = weight_sums @ self.compute_correlations(row_count)
        return np.asarray(weight * (weight * self.compute_single_cost(row_count, has_vote) + 2 * overlap))

    def compute_repeat_factor(self, interval: int) -> float:
        """Return a bound on a participation's cost after others every `interval` rounds, if alone it is 1."""
        decays = self.decays**interval
        return 1 + 2 * float(self.compute_correlations() @ (decays / (1 - decays)))

    def estimate_total_variance(self, round_count: int) -> float:
        """Return about the variance of the sum of `round_count` rounds' noise, at a noise multiplier of 1."""
        row_sum = self.scale * float(self.weights @ (1 / (1 - self.decays)))
        return self.scale**-4 + (round_count - 1) / row_sum**2

    def add_noise(self, values: Vector, buffers: NoiseBuffers) -> NoiseBuffers:
        """Add a round's noise to `values` in place, and return the buffers that follow `buffers`.

        The values are in units of the noise multiplier times their sensitivity. Earlier noise is subtracted
        first, so that the last operation is the sampler's rounding to its grid.
        """
        noise = -values
        values -= (self.weights * self.decays).astype(np.float32) @ buffers
        _core.add_noise(values, 1 / self.scale)
        noise += values
        next_buffers = self.decays.astype(np.float32)[:, None] * buffers
        next_buffers += noise
        return next_buffers


@lru_cache(maxsize=16)
def build_strategy(gap: int) -> NoiseStrategy:
    """Return the strategy for devices that take part every `gap` rounds. Below 2, the noise is independent.

    The generating function of C approximates (1 - (1 - 1/gap) x)^(-1/2), with poles and zeros that alternate
    at geometrically spaced distances from 1. That needs no optimizer, so devices derive the same matrix.
    """
    if gap < 2:
        weights = np.full(BUFFER_COUNT, 1 / BUFFER_COUNT)
        return NoiseStrategy(np.zeros(BUFFER_COUNT), weights, 1.0)
    roots = 1 - np.geomspace(1 / gap, 1, 2 * BUFFER_COUNT)
    decays, zeros = roots[::2], roots[1::2]
    weights = np.array(
        [np.prod(1 - zeros / decay) / np.prod(1 - decays[decays != decay] / decay) for decay in decays]
    )
    squared_norm = NoiseStrategy(decays, weights, 1.0).compute_correlations().sum()
    return NoiseStrategy(decays, weights, 1 / math.sqrt(squared_norm))
