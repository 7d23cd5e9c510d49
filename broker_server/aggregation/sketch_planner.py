"""Chooses how each round's updates are compressed under secure aggregation.

Without differential privacy that is a low-rank sketch. Devices keep what it misses, and send it later, so
the sum lags behind their training. Each matrix gets the rank that keeps this lag a small part of the job.
"""

import math
from collections.abc import Mapping

import numpy as np

from broker_server.aggregation.secure_aggregation import SketchPlan
from fedge.algorithms.fedavg import Float64Array, StateArrays
from fedge.job import Job
from fedge.job_spec import MIN_EXPECTED_ROUNDS
from fedge.model.layout import Layout, Vector, compute_norm
from fedge.privacy.secure_aggregation import sketch
from fedge.privacy.secure_aggregation.sketch import LowRankSketch, MatrixSum
from fedge.seeds import derive_seed

# With fewer rounds for each device, too much would remain in the residuals.
MIN_PARTICIPATIONS = 5
# The lag, in rounds of training, may be this fraction of a device's rounds.
LAG_FRACTION = 0.06
# The lag may also be at most FINAL_LAG, plus DRAIN_RATE for each round that a device has left.
FINAL_LAG = 1.2
DRAIN_RATE = 0.25
# The lowest rank takes this fraction of a matrix's size, within these bounds.
BASE_FRACTION = 1 / 20
BASE_RANK_BOUNDS = (4, 32)
# A matrix that needs a larger sketch than this is not of low rank, and is sent in full from then on.
MAX_FRACTION = 1 / 4
RANK_DECAY = 0.9
# If the first bases that come from a sum leave a larger mean lag, no matrix is sketched again. Raising the
# ranks instead would take several rounds, in which the devices' models drift apart.
MAX_INITIAL_LAG = 0.5

# Keys in the algorithm's state on the server.
_BASES_KEY = "@sketch bases"
_RANKS_KEY = "@sketch ranks"  # Unrounded. A rank above the maximum stands for the full tensor.
_COUNT_KEY = "@sketch count"  # The number of sketches that have been summed.
STATE_KEYS = (_BASES_KEY, _RANKS_KEY, _COUNT_KEY)


class SketchPlanner:
    """Derives a round's sketch from the previous sum. Its state is part of the algorithm's state."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self._job = job
        self._layout = layout
        self._shapes = sketch.get_matrix_shapes(layout)
        sizes = np.array([math.prod(shape) for shape in self._shapes])
        values_per_rank = np.array([max(sum(shape), 1) for shape in self._shapes])
        self._base_ranks = np.clip(np.round(BASE_FRACTION * sizes / values_per_rank), *BASE_RANK_BOUNDS)
        self._max_ranks = (MAX_FRACTION * sizes - 2 * sketch.PROBE_SIZE) // values_per_rank
        is_compressed = job.privacy.secure_aggregation and job.codec == "auto"
        self._uses_projection = is_compressed and job.resolved_privacy.noise_covers_sum
        self._uses_low_rank = (
            is_compressed
            and not job.privacy.unit
            and job.training.optimizer != "adam"  # It scales each value by itself, which raises the rank.
            and job.make_algorithm().supports_residual
            and bool((self._base_ranks <= self._max_ranks).any())
        )

    def plan_round(self, state: StateArrays, round_number: int, participation_rate: float) -> SketchPlan:
        """Return the plan for a round in which `participation_rate` of the fleet takes part."""
        participation_count = participation_rate * self._job.estimate_round_count(round_number)
        may_end_soon = self._job.time_limit and round_number < MIN_EXPECTED_ROUNDS
        if not self._uses_low_rank or participation_count < MIN_PARTICIPATIONS or may_end_soon:
            return SketchPlan(uses_projection=self._uses_projection)
        state = state if _BASES_KEY in state else self._build_state(self._base_ranks, {}, round_number)
        bases = state[_BASES_KEY].tobytes()
        return SketchPlan(bases, LowRankSketch(self._layout, bases).size) if bases else SketchPlan()

    def decode_sum(
        self,
        state: StateArrays,
        bases: bytes,
        values: Float64Array,
        round_number: int,
        participation_rate: float,
    ) -> tuple[Float64Array, StateArrays]:
        """Return the parameters that the summed `values` stand for, and the planner's next state.

        `bases` are those of the round's plan.
        """
        if not bases:
            return values, {}
        parameters, matrix_sums = LowRankSketch(self._layout, bases).reconstruct(values.astype(np.float32))
        ranks = state.get(_RANKS_KEY, self._base_ranks).copy()
        sum_count = int(state.get(_COUNT_KEY, 0)) + 1
        lags = {index: _measure_lag(matrix_sum) for index, matrix_sum in matrix_sums.items()}
        sizes = [math.prod(self._shapes[index]) for index in lags]
        if sum_count == 2 and np.average(list(lags.values()), weights=sizes) > MAX_INITIAL_LAG:
            ranks = self._max_ranks + 1
        elif sum_count > 1:  # The first bases are random, so their lag says nothing about the rank.
            max_lag = self._compute_max_lag(round_number, participation_rate)
            for index, lag in lags.items():
                if lag > max_lag:
                    ranks[index] *= min(lag / max_lag, 1e3) ** 2
                elif lag < max_lag / 2:
                    ranks[index] = max(ranks[index] * RANK_DECAY, self._base_ranks[index])
        next_state = self._build_state(ranks, matrix_sums, round_number + 1)
        return parameters.astype(float), next_state | {_COUNT_KEY: np.array(sum_count)}

    def _compute_max_lag(self, round_number: int, participation_rate: float) -> float:
        participation_count = participation_rate * self._job.estimate_round_count(round_number)
        remaining_count = participation_rate * max(self._job.rounds - round_number, 0)
        return min(LAG_FRACTION * participation_count, FINAL_LAG + DRAIN_RATE * remaining_count)

    def _build_state(
        self, ranks: Float64Array, matrix_sums: Mapping[int, MatrixSum], round_number: int
    ) -> StateArrays:
        """Return the state with the bases of `round_number`: one step of subspace iteration on each side.

        The product with the left basis becomes the right basis, and conversely. The two then follow
        different singular vectors, and one basis is enough to capture each of them.
        """
        rng = np.random.default_rng(derive_seed(self._job.seed, round_number, "bases"))
        vectors: list[tuple[Vector, Vector] | None] = [None] * len(ranks)
        for index, shape in enumerate(self._shapes):
            rank = round(ranks[index])
            if rank > self._max_ranks[index]:
                continue
            left, right = (rng.standard_normal((rank, length), np.float32) for length in shape)
            if previous := matrix_sums.get(index):
                scale = np.float32(max(np.abs(previous.right).max(), np.abs(previous.left).max(), 1e-30))
                left[: len(previous.left)] = previous.left[:rank] / scale
                right[: len(previous.right)] = previous.right[:rank] / scale
            vectors[index] = left, right
        bases = sketch.encode_bases(rng.bytes(32), vectors) if any(vectors) else b""
        return {_BASES_KEY: np.frombuffer(bases, np.uint8), _RANKS_KEY: ranks}


def _measure_lag(matrix_sum: MatrixSum) -> float:
    """Return the size of the summed residuals, in units of one round's training.

    Their component along that training delays the job. The rest is mostly noise, and counts half. It reveals
    a residual that remains after local training has converged.
    """
    residual, progress = matrix_sum.residual_probe, matrix_sum.progress_probe
    progress_norm = max(compute_norm(progress), 1e-30)
    component = float(np.dot(residual.astype(float), progress)) / progress_norm
    return max(component, compute_norm(residual) / 2) / progress_norm
