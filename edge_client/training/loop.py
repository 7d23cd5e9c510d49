"""The local training loop, shared by all trainers and all algorithms."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_client.trainers import Trainer
from edge_client.trainers.base import StepTrainer, TrainingResult
from edge_client.training.optimizers import OPTIMIZERS
from fedge import settings
from fedge.algorithms.fedavg import Correction
from fedge.data.lazy_array import enable_augmentation
from fedge.errors import FedgeError
from fedge.model.batch import RowSource
from fedge.model.layout import Layout, Vector
from fedge.model.plan import Plan

__all__ = ["OptimizerStep", "TrainingResult", "compute_batch_gradient", "train_model"]

# One more run of a gradient graph takes as long as computing this many bytes of activations.
_RUN_OVERHEAD_BYTES = 2**22
_RUN_OVERHEAD_BYTES_PER_WEIGHT = 12


class OptimizerStep:
    """Applies the correction, weight decay and the optimizer to a trainer's gradient and weights.

    `trainer.gradient` must hold `scale` times the gradient at each call of `apply_gradient`.
    """

    def __init__(
        self,
        trainer: StepTrainer,
        weights: Vector,
        training: settings.Training,
        correction: Correction | None,
        used_indices: set[int] | None = None,
    ) -> None:
        """Copy `weights` into `trainer`, and create the optimizer that `training` specifies.

        Given the trainer's `used_indices`, a step skips the tensors that received no gradient, as torch does.
        """
        trainer.weights[:] = weights
        layout = trainer.plan.layout
        self._parameters = trainer.weights[: layout.parameters]
        self._trainer = trainer
        self._weight_decay = training.weight_decay
        self._correction = correction
        self._used_indices = used_indices
        if used_indices is None:
            self._spans = trainer.gradient_spans
        else:  # Each parameter tensor needs its own optimizer state.
            self._spans = layout.spans[: layout.buffer_flags.count(False)]
        optimizer_class = OPTIMIZERS[training.optimizer]
        self._optimizers = [optimizer_class(span.stop - span.start, training) for span in self._spans]
        self.scale = 1.0 if correction else self._optimizers[0].scale

    def apply_gradient(self) -> None:
        """Update the trainer's parameters in place by one step. This may overwrite its gradient."""
        gradient = self._trainer.gradient
        if self._correction:
            self._correction(gradient, self._parameters)
            gradient *= self._optimizers[0].scale
        if self._used_indices is None:
            for index, block in enumerate(self._trainer.iterate_gradient()):
                self._update_span(index, block)
        while self._used_indices:
            index = self._used_indices.pop()
            self._update_span(index, gradient[self._spans[index]])

    def _update_span(self, index: int, gradient: Vector) -> None:
        parameters = self._parameters[self._spans[index]]
        optimizer = self._optimizers[index]
        if self._weight_decay:
            gradient += optimizer.scale * self._weight_decay * parameters
        optimizer.step(parameters, gradient)


def train_model(
    trainer: Trainer,
    weights: Vector,
    x: RowSource | None,
    y: RowSource | None,
    training: settings.Training,
    rng: np.random.Generator,
    correction: Correction | None = None,
    before_batch: Callable[[], None] = lambda: None,
    *,
    round_number: int = 1,
    should_stop: Callable[[int, int], bool] | None = None,
) -> TrainingResult:
    """Train a copy of `weights` on `x` and `y`, as returned by `plan.convert_examples`.

    If `weights` is `trainer.weights`, it is trained in place instead.
    `rng` drives shuffling and dropout. `before_batch` is called before each batch, and may raise to cancel.
    `correction(gradient, parameters)` may modify the gradient in place before each step.
    Training ends early once `should_stop(step_index, step_count)` is true, except for a Flower client.
    If training diverges, the returned weights are not finite. Raise FedgeError if the trainer fails, or if
    a Flower client is given a `correction`.
    """
    if not isinstance(trainer, StepTrainer):
        if correction is not None:
            raise FedgeError(
                "This job's algorithm corrects every step, but a Flower client runs its own training loop."
            )
        return trainer.fit(weights, training, round_number)
    is_in_place = weights is trainer.weights
    if x is None or len(x) == 0:
        return TrainingResult(weights if is_in_place else weights.copy(), steps=0, loss=0.0, example_count=0)

    if trainer.used_indices:
        trainer.used_indices.clear()
    optimizer = OptimizerStep(trainer, weights, training, correction, trainer.used_indices)
    x = enable_augmentation(x, rng)
    example_count = len(x)
    batch_size = training.batch_size or example_count
    batch_bounds = _compute_batch_bounds(trainer.plan.layout, example_count, batch_size)
    planned_step_count = training.epochs * len(batch_bounds)
    step_count = 0
    row_count = 0
    loss_sum = 0.0
    with np.errstate(all="ignore"):  # The caller reports divergence.
        while step_count < planned_step_count:
            if should_stop and should_stop(step_count, planned_step_count):
                break
            before_batch()
            start, stop = batch_bounds[step_count % len(batch_bounds)]
            if not start:
                is_shuffled = batch_size < example_count
                order = rng.permutation(example_count) if is_shuffled else np.arange(example_count)
            rows = order[start:stop]
            loss = compute_batch_gradient(trainer, x, y, rows, optimizer.scale, rng, in_blocks=not correction)
            loss_sum += loss * len(rows)
            optimizer.apply_gradient()
            step_count += 1
            row_count += len(rows)
    trained_weights = weights if is_in_place else trainer.weights.copy()
    return TrainingResult(trained_weights, step_count, loss_sum / row_count, example_count)


def _compute_batch_bounds(layout: Layout, example_count: int, batch_size: int) -> list[tuple[int, int]]:
    """Return the (start, stop) indices of each batch of an epoch."""
    has_batch_norm = any(tensor.normalization and tensor.kind == "buffer" for tensor in layout.tensors)
    # BatchNorm has no statistics for one example, so a final batch of one joins the previous batch.
    start_limit = example_count - 1 if has_batch_norm and batch_size > 1 else example_count
    return list(pairwise([0, *range(batch_size, start_limit, batch_size), example_count]))


def compute_batch_gradient(
    trainer: StepTrainer,
    x: RowSource,
    y: RowSource | None,
    rows: NDArray[Any],
    scale: float,
    rng: np.random.Generator,
    in_blocks: bool = False,
) -> float:
    """Write `scale` times the gradient of the batch `rows` to `trainer.gradient`, and return its loss.

    If the plan is separable, a large batch is accumulated over micro-batches. With `in_blocks`, the gradient
    must be read with `trainer.iterate_gradient` instead.
    """
    plan = trainer.plan
    if len(rows) <= plan.micro_batch_size or not plan.is_separable:
        batch = plan.take_batch(x, y, rows)
        loss = (trainer.backward_in_blocks if in_blocks else trainer.backward)(*batch, scale, rng)
        # If every label is ignored, torch gives a loss of NaN and a gradient of zero.
        return 0.0 if math.isnan(loss) and not plan.compute_total_weight(*batch) else loss
    gradient_sum = np.zeros_like(trainer.gradient)
    loss_sum = 0.0
    total_weight = 0.0
    for micro_batch_rows in _split_batch(plan, x, rows):
        micro_batch = plan.take_batch(x, y, micro_batch_rows)
        weight = plan.compute_total_weight(*micro_batch)
        if not weight:
            continue
        loss_sum += weight * trainer.backward_in_blocks(*micro_batch, weight, rng)
        for span, block in zip(trainer.gradient_spans, trainer.iterate_gradient(), strict=True):
            gradient_sum[span] += block
        total_weight += weight
    divisor = total_weight or 1
    trainer.set_gradient(gradient_sum, scale / divisor)
    return loss_sum / divisor


def _split_batch(plan: Plan, x: RowSource, rows: NDArray[Any]) -> list[NDArray[Any]]:
    """Return `rows` in micro-batches, with the least total cost of padding and of running the graph."""
    max_size = plan.micro_batch_size
    if not plan.length_ports:
        return np.split(rows, range(max_size, len(rows), max_size))
    lengths = np.array([plan.get_length(plan.take_batch(x, None, row)[0]) for row in rows[:, None]])
    order = np.argsort(lengths, kind="stable")
    example_costs = lengths[order] * (plan.example_bytes / plan.max_length)
    run_cost = _RUN_OVERHEAD_BYTES + _RUN_OVERHEAD_BYTES_PER_WEIGHT * plan.layout.size
    # For the n shortest examples, the least cost, and the indices at which their micro-batches end.
    min_costs = np.zeros(len(rows) + 1)
    stop_indices: list[list[int]] = [[]]
    for stop, example_cost in enumerate(example_costs, 1):
        starts = np.arange(max(0, stop - max_size), stop)
        costs = min_costs[starts] + (stop - starts) * example_cost + run_cost
        min_costs[stop] = costs.min()
        stop_indices.append([*stop_indices[starts[costs.argmin()]], stop])
    return np.split(rows[order], stop_indices[-1][:-1])
