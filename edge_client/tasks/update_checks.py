"""Measures an update on the device's own examples: divergence, and the loss that quantization adds."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from edge_client.trainers import Trainer
from edge_client.trainers.base import StepTrainer
from edge_client.training.loop import compute_batch_gradient
from fedge.algorithms.fedavg import StateArrays
from fedge.data.model_inputs import Batch
from fedge.model.layout import Layout, Vector, compute_norm
from fedge.protocol.update_report import MIN_STEP, Health

PROBE_BATCH_SIZE = 32
HEALTH_SAMPLE_SIZE = 128
# A model with this many bytes of activations per example is probed on a fraction of the examples.
LARGE_EXAMPLE_BYTES = 2**23
LARGE_MODEL_SAMPLE_FRACTION = 1 / 16
MIN_SAMPLE_SIZE = 8

# Ratios of an update's norm to the model's.
VERIFIED_NORM_RATIO = 0.25  # A smaller update cannot corrupt the model, so its loss is not measured.
OVERSIZED_NORM_RATIO = 100.0
MIN_MODEL_NORM = 1.0

# Changes of the loss, as fractions of the loss before training.
DIVERGED_LOSS_INCREASE = 9.0
IMPROVED_LOSS_DECREASE = 0.01

MAX_VARIANCE_RATIO = 100.0

ROUNDING_LOSS_TOLERANCE = 0.001  # The fraction of its loss that rounding may add to a device's result.
# A stored sensitivity of the loss to rounding is assumed to grow by this factor in each round, and expires.
SENSITIVITY_GROWTH = 4.0
MAX_SENSITIVITY_AGE_ROUNDS = 4
SENSITIVITY_MARGIN = 8.0  # Measurements on two batches can differ by this factor.
# A gradient with less working memory than this takes less time than storing its result.
_MIN_EXPENSIVE_PROBE_BYTES = 2**22
_SENSITIVITY_KEY = "@rounding sensitivity"

# Overwrites its argument with a vector. That avoids keeping a copy, which is as large as the model.
VectorWriter: TypeAlias = Callable[[Vector], object]


class StartWeights(NamedTuple):
    """The weights from which an update was trained."""

    parameter_norm: float
    buffers: Vector
    write: VectorWriter

    @classmethod
    def from_vector(cls, layout: Layout, weights: Vector) -> Self:
        """Describe `weights`. Only `write` depends on their later values."""
        parameters, buffers = np.split(weights, [layout.parameters])
        return cls(compute_norm(parameters), buffers.copy(), lambda output: np.copyto(output, weights))


class LossProbe:
    """Computes the loss and the gradient on a fixed sample of examples, with fixed dropout masks."""

    def __init__(self, trainer: Trainer, examples: Batch | None, batch_size: int, seed: int) -> None:
        """Sample from `examples`, which is None if the trainer loads its own. `batch_size` 0 means all."""
        self._trainer = trainer
        self._examples = examples
        self._seed = seed
        self._batch_size = min(batch_size or PROBE_BATCH_SIZE, PROBE_BATCH_SIZE)
        example_count = len(examples.x) if examples else 0
        sample_size = min(example_count, HEALTH_SAMPLE_SIZE)
        self._quick_sample_size = sample_size
        if trainer.plan.example_bytes >= LARGE_EXAMPLE_BYTES:
            size = max(MIN_SAMPLE_SIZE, int(LARGE_MODEL_SAMPLE_FRACTION * example_count))
            if trainer.plan.is_separable:  # BatchNorm needs the statistics of a whole batch.
                self._batch_size = min(self._batch_size, size)
            self._quick_sample_size = min(sample_size, max(size, self._batch_size))
        self._sample_indices = np.random.default_rng(seed).choice(example_count, sample_size, replace=False)

    @property
    def has_gradient(self) -> bool:
        """Whether `compute_gradient` can be called."""
        return isinstance(self._trainer, StepTrainer) and len(self._sample_indices) > 0

    @property
    def weights_buffer(self) -> Vector | None:
        """The trainer's weights, if it exposes them. The other methods take them without a copy."""
        return self._trainer.weights if isinstance(self._trainer, StepTrainer) else None

    @property
    def is_expensive(self) -> bool:
        """Whether a result of `compute_gradient` is worth keeping for later rounds."""
        plan = self._trainer.plan
        return self._batch_size * plan.example_bytes + 4 * plan.layout.size >= _MIN_EXPENSIVE_PROBE_BYTES

    @property
    def sample_sizes(self) -> list[int]:
        """The sizes for `compute_loss`: a quick one for a large model, and then that of the whole sample."""
        return sorted({self._quick_sample_size, len(self._sample_indices)})

    def compute_loss(self, weights: Vector, sample_size: int) -> float | None:
        """Return the mean loss of `weights` on `sample_size` examples, or None if the trainer has none."""
        if not isinstance(self._trainer, StepTrainer):
            return self._trainer.evaluate_loss(weights)
        buffers = weights[self._trainer.gradient.size :].copy()  # Each batch changes the trainer's.
        batches = np.array_split(
            self._sample_indices[:sample_size], math.ceil(sample_size / self._batch_size)
        )
        self._trainer.weights[:] = weights
        loss_sum = 0.0
        for indices in batches:
            self._trainer.weights[self._trainer.gradient.size :] = buffers
            loss_sum += self._run_backward(indices, in_blocks=True)
        return loss_sum / len(batches)

    def compute_gradient(self) -> tuple[float, Vector]:
        """Return the loss of `weights_buffer` on one batch, and its gradient, which the next call reuses."""
        assert isinstance(self._trainer, StepTrainer)
        return self._run_backward(self._sample_indices[: self._batch_size]), self._trainer.gradient

    def compute_gradient_blocks(self) -> tuple[float, Iterator[tuple[slice, Vector]]]:
        """Like `compute_gradient`, but give the span and the values of one block at a time."""
        trainer = self._trainer
        assert isinstance(trainer, StepTrainer)
        loss = self._run_backward(self._sample_indices[: self._batch_size], in_blocks=True)
        return loss, zip(trainer.gradient_spans, trainer.iterate_gradient(), strict=True)

    def _run_backward(self, indices: np.ndarray, in_blocks: bool = False) -> float:
        """Compute the trainer's gradient on the examples at `indices`, and return the loss."""
        assert isinstance(self._trainer, StepTrainer) and self._examples
        x, y = self._examples
        rng = np.random.default_rng(self._seed)
        return compute_batch_gradient(self._trainer, x, y, indices, 1.0, rng, in_blocks)


def check_health(
    probe: LossProbe, layout: Layout, start: StartWeights, update: Vector, training_loss: float
) -> Health:
    """Classify `update`, which was trained from `start` with a mean loss of `training_loss`.

    A norm alone cannot tell a faulty device from one whose data has another scale, but the loss can.
    `update` may be `probe.weights_buffer`.
    """
    norm_ratio = compute_norm(update[: layout.parameters]) / max(start.parameter_norm, MIN_MODEL_NORM)
    health = Health.OVERSIZED if norm_ratio > OVERSIZED_NORM_RATIO else Health.UNVERIFIED
    if norm_ratio > VERIFIED_NORM_RATIO:
        saved_update = update.copy() if update is probe.weights_buffer else update
        verdict = _compare_losses(probe, start, saved_update, training_loss)
        if saved_update is not update:
            update[:] = saved_update
        if verdict == Health.DIVERGED:
            return verdict
        health = verdict or health
    if health != Health.OVERSIZED and _has_variance_outlier(layout, start.buffers, update):
        return Health.VARIANCE_OUTLIER
    return health


def _compare_losses(
    probe: LossProbe, start: StartWeights, update: Vector, training_loss: float
) -> Health | None:
    """Return DIVERGED or IMPROVED if the losses before and after `update` show either.

    `training_loss` exposes a network that diverged and then saturated, whose final loss looks normal.
    """

    def compute_loss(sample_size: int, is_trained: bool) -> float | None:
        weights = np.empty(update.size, np.float32) if probe.weights_buffer is None else probe.weights_buffer
        start.write(weights)
        if is_trained:
            weights += update
        return probe.compute_loss(weights, sample_size)

    # A few examples can have a loss far from the mean, so only the whole sample can show divergence.
    for sample_size in probe.sample_sizes:
        initial_loss = compute_loss(sample_size, is_trained=False)
        final_loss = compute_loss(sample_size, is_trained=True)
        if initial_loss is None or final_loss is None:
            return None
        loss_limit = initial_loss + DIVERGED_LOSS_INCREASE * abs(initial_loss)
        if final_loss <= loss_limit and (training_loss <= loss_limit or not probe.has_gradient):
            is_improved = final_loss < initial_loss - IMPROVED_LOSS_DECREASE * abs(initial_loss)
            return Health.IMPROVED if is_improved else None
    return Health.DIVERGED


def _has_variance_outlier(layout: Layout, start_buffers: Vector, update: Vector) -> bool:
    """Return whether `update` changes a BatchNorm running variance by far more than its norm."""
    offset = layout.parameters
    return any(
        compute_norm(update[span])
        > MAX_VARIANCE_RATIO * compute_norm(start_buffers[span.start - offset : span.stop - offset])
        for tensor, span in zip(layout.tensors, layout.spans, strict=True)
        if tensor.kind == "buffer" and tensor.name.endswith("running_var")
    )


def to_relative_increase(curvature: float, loss: float) -> float:
    """Return the fraction of `loss` that an error e adds, given e·He. It is infinite if that is NaN."""
    increase = abs(curvature) / 2 / max(abs(loss), 1e-30)
    return math.inf if math.isnan(increase) else increase


class RoundingMeter:
    """Measures the loss that an error in the weights adds, apart from the part that averages out.

    For an error e that is e·He/2, where H is the Hessian. He is the difference between two gradients.
    The trainer's two vectors hold all temporary values.
    """

    def __init__(self, probe: LossProbe, write_weights: VectorWriter) -> None:
        assert probe.weights_buffer is not None
        self._probe = probe
        self._write_weights = write_weights
        self._weights = probe.weights_buffer
        write_weights(self._weights)
        self._loss, self._gradient = probe.compute_gradient()
        self._base_gradient = self._gradient.copy()

    def measure_relative_increase(self, write_error: VectorWriter) -> float:
        """Return the fraction of the loss that an error adds, which is infinite if it cannot be computed."""
        weights, gradient = self._weights, self._gradient
        parameters, buffers = np.split(weights, [gradient.size])
        write_error(weights)
        gradient[:] = parameters
        buffer_errors = buffers.copy()
        self._write_weights(weights)
        parameters += gradient
        buffers += buffer_errors
        self._probe.compute_gradient()
        gradient -= self._base_gradient
        write_error(weights)
        return to_relative_increase(float(np.einsum("i,i->", gradient, parameters)), self._loss)


class RoundingHistory:
    """Predicts the loss that rounding `parameters`, an update, adds. `state` keeps the last measurement.

    The sensitivity is the relative increase of the loss over the squared product of the step and the norm.
    """

    def __init__(self, state: StateArrays, round_number: int, parameters: Vector) -> None:
        self._state = state
        self._round_number = round_number
        self._squared_norm = float(np.einsum("i,i->", parameters, parameters))

    def is_harmless(self, step: float) -> bool:
        """Return whether a recent measurement leaves so large a margin that `step` needs no other."""
        sensitivity, measured_round = map(float, self._state.get(_SENSITIVITY_KEY, (math.inf, 0)))
        age = self._round_number - measured_round
        if not 0 < age <= MAX_SENSITIVITY_AGE_ROUNDS:
            return False
        increase = SENSITIVITY_MARGIN * sensitivity * step**2 * self._squared_norm
        return bool(increase * SENSITIVITY_GROWTH**age <= ROUNDING_LOSS_TOLERANCE)

    def record_increase(self, step: float, increase: float) -> None:
        """Store that rounding with `step` added the fraction `increase` to the loss."""
        has_norm = 0 < self._squared_norm < math.inf
        sensitivity = increase / (step**2 * self._squared_norm) if has_norm else math.inf
        self._state[_SENSITIVITY_KEY] = np.array([sensitivity, self._round_number])


def encode_within_tolerance(
    encode: Callable[[float], bytes],
    measure_increase: Callable[[bytes], float],
    max_step: float,
    history: RoundingHistory,
) -> tuple[bytes, float]:
    """Return the payload and the step of the coarsest rounding, up to `max_step`, that keeps the loss."""
    if history.is_harmless(max_step):
        return encode(max_step), max_step
    step = max_step
    while step > MIN_STEP:
        payload = encode(step)
        increase = measure_increase(payload)
        history.record_increase(step, increase)
        if increase <= ROUNDING_LOSS_TOLERANCE:
            return payload, step
        del payload  # A large model has no memory for two.
        # The increase is proportional to the step's square. Aim below the tolerance, to finish in one pass.
        step *= 0.7 * math.sqrt(ROUNDING_LOSS_TOLERANCE / increase)
    return encode(MIN_STEP), MIN_STEP
