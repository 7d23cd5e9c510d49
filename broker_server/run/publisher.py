"""Compresses each version of the model for the download, and sets the tolerance of the uploads."""

from collections.abc import Sequence

import numpy as np

from broker_server.run.state_store import RESIDUAL_KEY, RunProgress, ServerState
from broker_server.stage.model_history import HistoryEntry, ModelHistory
from fedge import tolerances
from fedge.algorithms.fedavg import Contribution
from fedge.job import Job
from fedge.model.layout import Vector, compute_norm
from fedge.model.plan import Plan
from fedge.protocol.update_report import ERROR_KEY, get_step
from fedge.published import Published
from fedge.seeds import derive_seed

_FIRST_STEP = 1 / 64  # The relative step of pretrained weights in the first download.
# Below this tolerance, unbiased rounding is smaller than a payload that leaves a residual.
_MIN_BIASED_TOLERANCE = 0.25
_ASSUMED_SAMPLING_RATE = 0.1  # For a job that sets round.devices, until the fleet's size is known.
# The download's tolerance where devices do not measure the effect of an error on their loss.
_UNMEASURED_TOLERANCE = 0.03
# Differential privacy puts far more noise than this into every update.
_NOISY_TOLERANCE = 0.2
# The relative error of unbiased rounding under a robust rule. A rule that ranks each coordinate by itself
# needs a fine step, or most values would be zero, and so would their median.
_COORDINATE_RULE_ERROR_PERCENT = 3
_DISTANCE_RULE_ERROR_PERCENT = 20
_DISTANCE_RULES = ("krum", "multi_krum", "geometric_median", "decorrelated_mean")
# A robust rule holds one decoded segment of every update, which `int8` does not need.
_MAX_ROBUST_ROUND_SIZE = 1000


class Publisher:
    """Chooses how precisely the model and the updates of one job are sent."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self._job = job
        self._plan = plan
        self._algorithm = job.make_algorithm()
        self._tensor_sizes = self._algorithm.get_published_sizes(plan.layout)
        # The broadcast, if there is one, repeats the shapes of the parameters.
        shapes = (2 * plan.layout.shapes)[: len(self._tensor_sizes)]
        self._row_counts = [shape[0] if shape else 1 for shape in shapes]
        self._keeps_residuals = (
            job.codec == "auto" and self._algorithm.supports_residual and not job.uses_robust_aggregation
        )

    def publish_initial_model(
        self, model: Vector, seeds: Sequence[int], is_from_run: bool
    ) -> tuple[ServerState, ModelHistory]:
        """Return the state and the first version for `model`, which torch may have drawn from `seeds`.

        A model that `is_from_run` keeps its precision, so that it stays the one that devices have deployed.
        """
        sizes = self._tensor_sizes
        state = ServerState(model, np.zeros(sum(sizes) - len(model), np.float32), {})
        is_exact = [self._job.codec == "none"] * len(sizes)
        for index, is_buffer in enumerate(self._plan.layout.buffer_flags):
            is_exact[index] |= is_buffer
        weights = state.get_published_vector()
        if self._job.codec != "auto":
            return state, ModelHistory(Published.first(weights, sizes, is_exact), sizes)
        # A plan file does not record its seed, which is 0 unless its job had another.
        seeds = list(dict.fromkeys([*seeds, self._job.seed, 0]))
        seeds, step = ([], 0.0) if is_from_run else (seeds, _FIRST_STEP)
        published, snapshot = Published.approximate(weights, sizes, self._row_counts, is_exact, seeds, step)
        history = ModelHistory(published, sizes, [HistoryEntry(0, b"", snapshot)])
        return state if is_from_run else state._replace(model=published.weights()[: len(model)]), history

    def publish_model(
        self,
        state: ServerState,
        history: ModelHistory,
        contributions: Sequence[Contribution],
        progress: RunProgress,
    ) -> tuple[ServerState, ModelHistory]:
        """Compress the model in `state`. Return the state as published, and the extended `history`.

        The server adopts the published model, so the saved model is the one that devices hold. This
        overwrites `state.model`, and keeps no version longer than it must, since each may be very large.
        """
        algorithm_state = dict(state.algorithm_state)
        target = state.model
        if RESIDUAL_KEY in algorithm_state:  # Version 3 of the run's format stored it there.
            target += algorithm_state.pop(RESIDUAL_KEY)
        elif (residual := state.read_residual()) is not None:
            target += residual
            del residual
        # Devices that round without bias report a step, and the download follows them.
        is_biased = self._job.privacy.enabled or any(ERROR_KEY in item.scalars for item in contributions)
        if not (self._keeps_residuals and is_biased):
            seed = derive_seed(self._job.seed, progress.round, "download")
            step = self._choose_step(contributions)
            weights = state.get_published_vector()
            published, delta = history.round_toward(weights, step, seed)
            published.write_weights(weights)
            state = ServerState(weights[: len(target)], state.broadcast, algorithm_state)
            return state, history.advance_to(published, delta, progress.stage)

        max_tolerance = self._get_max_tolerance(progress.round, fan_out=1 / progress.participation_rate)
        if any(tensor.name.endswith("running_var") for tensor in self._plan.tensors):
            round_count = self._job.estimate_round_count(progress.round)
            limit = tolerances.compute_short_job_tolerance(
                round_count, tolerances.BATCH_NORM_UNIT_DELAY_ROUNDS
            )
            max_tolerance = min(max_tolerance, limit)
        published = history.model
        change = published.weights()
        change_norm = compute_norm(np.subtract(target, change, out=change)[: self._plan.layout.parameters])
        del change
        tolerance = self._limit_tolerance(max_tolerance, change_norm, contributions)
        published, delta = published.approach(target, self._row_counts, tolerance)
        history = history.advance_to(published, delta, progress.stage)
        model = published.weights()
        algorithm_state[RESIDUAL_KEY] = np.subtract(target, model, out=target)
        return ServerState(model, state.broadcast, algorithm_state), history

    def choose_upload_tolerance(self, progress: RunProgress) -> int:
        """Return the `tolerance_percent` of the training task at `progress`. 0 selects the scalar codec."""
        job = self._job
        if job.codec != "auto" or job.privacy.enabled:
            return 0
        if self._keeps_residuals:
            send_rate = progress.participation_rate
            if not progress.fleet_size:  # The first round may select few of many devices.
                send_rate = job.round.fraction or (_ASSUMED_SAMPLING_RATE if job.round.devices else 1.0)
            tolerance = self._get_max_tolerance(progress.round, send_rate=send_rate)
            return round(100 * tolerance) if tolerance >= _MIN_BIASED_TOLERANCE else 0
        aggregation = job.resolved_aggregation
        round_size, _ = job.get_round_size(progress.fleet_size)
        if not job.uses_robust_aggregation or ":" in aggregation.rule or round_size > _MAX_ROBUST_ROUND_SIZE:
            return 0
        if aggregation.mix or aggregation.rule in _DISTANCE_RULES:  # Mixing averages the errors first.
            return _DISTANCE_RULE_ERROR_PERCENT
        return _COORDINATE_RULE_ERROR_PERCENT

    def _choose_step(self, contributions: Sequence[Contribution]) -> float:
        """Return the step of an unbiased download, whose error is not carried into the next round."""
        _, step = self._algorithm.get_max_quantization_steps(self._plan.input_dtype)
        if contributions:
            step = min(
                step, _average_limits([get_step(item.scalars) for item in contributions], contributions)
            )
        return step

    def _limit_tolerance(
        self, tolerance: float, change_norm: float, contributions: Sequence[Contribution]
    ) -> float:
        """Return `tolerance`, or a lower one at which devices do not notice an error in `change_norm`.

        Where local training corrects the published model's error, the residual corrects it a second time.
        That is unstable at a large tolerance, which the limits that devices measure then rule out.
        """
        if contributions and change_norm:
            default = _NOISY_TOLERANCE if self._job.privacy.unit else _UNMEASURED_TOLERANCE
            limits = [
                item.scalars.get(ERROR_KEY, default * change_norm) / change_norm for item in contributions
            ]
            tolerance = min(tolerance, _average_limits(limits, contributions))
        return tolerances.limit_for_small_model(tolerance, self._plan.layout.parameters)

    def _get_max_tolerance(self, round_number: int, send_rate: float = 1.0, fan_out: float = 1.0) -> float:
        round_count = self._job.estimate_round_count(round_number)
        remaining_count = max(self._job.rounds - round_number, 0)
        return tolerances.compute_max_tolerance(
            round_number, round_count, remaining_count, send_rate, fan_out
        )


def _average_limits(limits: Sequence[float], contributions: Sequence[Contribution]) -> float:
    """Combine the devices' `limits`. The loss that an error adds is the square of its ratio to the limit."""
    inverse_squares = np.clip(limits, 1e-6, 1e3) ** -2.0
    return float(np.average(inverse_squares, weights=[item.weight for item in contributions]) ** -0.5)
