"""Turns a task's local training into a payload: the residual, the health check and the choice of codec."""

import logging
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from edge_client.failures import CodedError
from edge_client.protocol.work_items import WorkItem
from edge_client.residual import ResidualBlocks, add_residual, pop_residual_blocks, store_residual
from edge_client.tasks.adaptive_encoding import encode_adaptively
from edge_client.tasks.job_context import JobContext
from edge_client.tasks.pending_change import PendingChange, SeparateChange
from edge_client.tasks.task_examples import TaskExamples
from edge_client.tasks.update_checks import (
    LossProbe,
    RoundingHistory,
    StartWeights,
    check_health,
    encode_within_tolerance,
)
from edge_client.warm_start import WarmStart, add_warm_start, store_warm_start, take_warm_start
from fedge import codecs
from fedge.algorithms.fedavg import FedAvg, Local, StateArrays
from fedge.model.layout import Vector
from fedge.protocol.reasons import ReasonCode
from fedge.protocol.update_report import (
    ERROR_KEY,
    FRACTION_KEY,
    HEALTH_KEY,
    HEALTHY_STATES,
    PARTIAL_STEP,
    PROGRESS_KEY,
    STEP_KEY,
    UNMEASURED_STEP,
    Health,
    get_health,
)
from fedge.tolerances import ERROR_PER_STEP

log = logging.getLogger(__name__)


class UpdateEncoder:
    """Prepares, checks and encodes the update of `work`. `derive_seed` returns the seed for a purpose."""

    def __init__(
        self,
        job_context: JobContext,
        work: WorkItem,
        examples: TaskExamples,
        derive_seed: Callable[[str], int],
    ) -> None:
        self.report_scalars: dict[str, float] = {}  # The scalars of fedge.protocol.update_report.
        self._job_context = job_context
        self._layout = job_context.plan.layout
        self._work = work
        self._examples = examples
        self._derive_seed = derive_seed
        self._residual: ResidualBlocks = []  # What training started from, beyond the published model.
        self._may_keep_residual = False
        self._warm_start: WarmStart | None = None
        self._algorithm_state: StateArrays = {}
        self._measured_context: Local | None = None  # Set once the update may be measured on the examples.

    def start_from_residual(self, context: Local) -> None:
        """Add any residual and warm start to `context.model`. `encode_update` adds them to the update."""
        self._algorithm_state = context.state
        self._residual = pop_residual_blocks(context.state)
        add_residual(self._residual, 1, context.model)
        self._warm_start = take_warm_start(context.state, self._work.task.round)
        if self._warm_start:
            context.model[: context.layout.parameters] += self._warm_start.change
        # The job names a fixed-width codec if its rule needs unbiased updates.
        job_context = self._job_context
        self._may_keep_residual = (
            job_context.job_config.codec == "entropy" and job_context.algorithm.supports_residual
        )

    def train_update(self, context: Local) -> Vector:
        """Run the algorithm's local training, and return its update."""
        return self._job_context.algorithm.train(context)

    def check_health(self, context: Local, update: Vector, training_loss: float) -> Health:
        """Measure `update` on the device's examples, and add the result to `report_scalars`.

        Differential privacy does not cover these measurements, so private tasks must not call this.
        """
        _require_finite(update)
        self._measured_context = context
        start = self._describe_start(context)
        with np.errstate(all="ignore"):
            health = check_health(self._loss_probe, self._layout, start, update, training_loss)
        if health == Health.DIVERGED:
            log.warning("Training diverged. Check the scale of the data, or lower training.learning_rate.")
        if health:
            self.report_scalars[HEALTH_KEY] = float(health)
        return health

    def encode_update(self, update: Vector) -> bytes:
        """Return the payload of `update`. After `check_health`, its effect on the loss sets the precision."""
        _require_finite(update)
        job_context = self._job_context
        codec = job_context.job_config.codec
        update = update.astype(np.float32, copy=False)
        max_step = job_context.algorithm.get_max_quantization_steps(job_context.plan.input_dtype)[0]
        # Under differential privacy nothing is measured, and the task cannot change the codec.
        build_change = self._measured_context and self._prepare_change(self._measured_context, update)
        health = get_health(self.report_scalars)
        completed_fraction = self._work.time_limit.completed_fraction
        if completed_fraction < 1 or self._warm_start:
            update = self._continue_partial_training(update, completed_fraction)
        # A diverged device keeps its earlier state, and with it the residual.
        if self._residual and health != Health.DIVERGED:
            update = self._add_residual(update)
        self._residual = []
        if not build_change:
            return self._encode_values(update, codec, min(max_step, UNMEASURED_STEP))
        change = build_change(update)
        has_gradient = self._loss_probe.has_gradient
        if tolerance := self._work.task.tolerance_percent / 100:
            # The residual of a faulty update would corrupt the next ones.
            if self._may_keep_residual and health in HEALTHY_STATES and has_gradient:
                return self._encode_with_residual(change, tolerance)
            codec, max_step = "entropy", min(max_step, tolerance / ERROR_PER_STEP)

        def encode_with_step(step: float) -> bytes:
            return self._encode_values(change.get_values(), codec, step)

        if completed_fraction < 1:
            return encode_with_step(min(max_step, PARTIAL_STEP))
        if codec != "entropy" or not has_gradient:
            return encode_with_step(min(max_step, UNMEASURED_STEP))
        state = self._algorithm_state if self._loss_probe.is_expensive else {}
        with np.errstate(all="ignore"):
            history = RoundingHistory(state, self._work.task.round, update[: self._layout.parameters])
            payload, self.report_scalars[STEP_KEY] = encode_within_tolerance(
                encode_with_step, change.measure_payload, max_step, history
            )
        return payload

    def _describe_start(self, context: Local) -> StartWeights:
        """Return the weights from which training started."""
        return StartWeights.from_vector(self._layout, self._job_context.algorithm.personal(context))

    def _prepare_change(self, context: Local, update: Vector) -> Callable[[Vector], PendingChange]:
        """Return a constructor of a change that is measured at the weights after `update`.

        Reuse or free `context.model` if possible.
        """
        build_change = partial(SeparateChange, probe=self._loss_probe)
        algorithm = self._job_context.algorithm
        start_weights = algorithm.personal(context)
        # A custom algorithm may have kept a reference to `context.model`, for example in its state.
        is_reusable = algorithm.is_builtin and type(algorithm).remember is FedAvg.remember
        if start_weights is not context.model or not is_reusable:
            return partial(build_change, write_trained=partial(np.add, start_weights, update))
        published = self._work.model
        assert published
        if self._residual or self._warm_start or algorithm.broadcasts:
            start_weights += update
            return partial(build_change, write_trained=lambda output: np.copyto(output, start_weights))
        context.model = context.broadcast = np.zeros(0, np.float32)

        def write_weights(output: Vector) -> None:
            published.write_weights(output)
            output += update

        return partial(build_change, write_trained=write_weights)

    def _add_residual(self, update: Vector) -> Vector:
        """Return `update` plus the residual."""
        change = update.copy()
        add_residual(self._residual, 1, change)
        return change

    def _store_residual(self, residual: Vector) -> None:
        store_residual(self._algorithm_state, residual, self._derive_seed("rounding"))

    def _continue_partial_training(self, update: Vector, step_fraction: float) -> Vector:
        """Return `update` with any warm start added. If it is partial, keep it as the next warm start."""
        parameters = update[: self._layout.parameters]
        total = WarmStart(parameters, step_fraction)
        if self._warm_start:
            total = add_warm_start(parameters, step_fraction, self._warm_start)
        if step_fraction < 1:
            log.info("The deadline ended training after %.1f%% of its steps.", 100 * step_fraction)
            self.report_scalars |= {FRACTION_KEY: step_fraction, PROGRESS_KEY: total.progress}
            # The server scales a partial update, and would scale a residual with it.
            self._residual = []
            self._may_keep_residual = False
            seed = self._derive_seed("warm start")
            store_warm_start(self._algorithm_state, total, step_fraction, self._work.task.round, seed)
        return self._replace_parameters(update, total.change)

    def _replace_parameters(self, update: Vector, parameters: Vector) -> Vector:
        """Return `parameters`, followed by the buffers of `update`."""
        return np.concatenate([parameters, update[parameters.size :]])

    def _encode_values(self, values: Vector, codec: str, step: float) -> bytes:
        layout = self._layout
        seed = self._derive_seed("rounding")
        return codecs.encode(layout.split(values), codec, seed, exact=layout.buffer_indices, step=step)

    def _encode_with_residual(self, change: PendingChange, tolerance: float) -> bytes:
        """Return the payload of `change` in the auto codec, and store what it leaves out."""
        with np.errstate(all="ignore"):
            encoded = encode_adaptively(change, self._layout, tolerance, self._algorithm_state)
        self.report_scalars[ERROR_KEY] = encoded.max_error_norm
        self._store_residual(encoded.residual)
        return encoded.payload

    @cached_property
    def _loss_probe(self) -> LossProbe:
        job_context = self._job_context
        batch_size = job_context.job_config.training.batch_size
        return LossProbe(job_context.trainer, self._examples.training, batch_size, self._derive_seed("probe"))


def _require_finite(update: Vector) -> None:
    if not (np.isfinite(update.min()) and np.isfinite(update.max())):  # This allocates no mask.
        raise CodedError.from_code(ReasonCode.DIVERGED)
