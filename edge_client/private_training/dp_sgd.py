"""DP-SGD (Abadi et al., 2016), for every trainer that exposes its gradients."""

import math
import os
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from edge_client.private_training.gradient_clipping import ClippedSum
from edge_client.trainers import Trainer
from edge_client.trainers.base import StepTrainer, TrainingResult
from edge_client.training.loop import OptimizerStep
from fedge import _core, settings
from fedge.algorithms.fedavg import Correction
from fedge.data.lazy_array import enable_augmentation
from fedge.errors import FedgeError
from fedge.model.batch import RowSource
from fedge.model.layout import Vector
from fedge.privacy.noise import DpSgdSchedule


def train_privately(
    trainer: Trainer,
    weights: Vector,
    x: RowSource | None,
    y: RowSource | None,
    training: settings.Training,
    schedule: DpSgdSchedule,
    correction: Correction | None = None,
    before_batch: Callable[[], None] = lambda: None,
    unit_rows: Sequence[NDArray[np.intp]] | None = None,
) -> TrainingResult:
    """Train like `train_model`, but with the sampling, clipping and noise that `schedule` specifies.

    The privacy cost is one `Release` with the noise multiplier, sampling rate and count of `schedule`, which
    may depend on the examples only through a release that is accounted for. Only the parameters depend on
    the examples: the buffers are unchanged, and the result's `loss` and `example_count` are 0.
    `unit_rows` has the row indices of each unit, if units are sampled and clipped in place of examples.

    Raise FedgeError if `trainer` is a Flower client or is broken, and ValueError if `schedule` is invalid.
    """
    if not isinstance(trainer, StepTrainer):
        raise FedgeError(
            "Example-level privacy clips each example's gradient, but a Flower client runs its own "
            'training loop. Use another kind of trainer, or set privacy.unit = "device".'
        )
    clip, noise_multiplier, sampling_rate, sample_count, expected_batch_size, split_count = schedule
    are_positive = all(0 < value < math.inf for value in (clip, noise_multiplier, expected_batch_size))
    if not (are_positive and 0 <= sampling_rate <= 1 and sample_count >= 0):
        raise ValueError(f"The DP-SGD schedule has a value out of range: {schedule}.")
    x = enable_augmentation(x, np.random.default_rng())
    unit_count = 0 if x is None else len(x if unit_rows is None else unit_rows)
    optimizer = OptimizerStep(trainer, weights, training, correction)
    with np.errstate(all="ignore"):
        clipped_sum = ClippedSum(trainer, clip, expected_batch_size)
        for _ in range(sample_count):
            for indices in split_sample(draw_poisson_sample(unit_count, sampling_rate), split_count):
                before_batch()
                if unit_rows is None:
                    gradient_sum = clipped_sum.compute_sum(x, y, indices)
                else:
                    gradient_sum = clipped_sum.compute_unit_sum(x, y, [unit_rows[index] for index in indices])
                _core.add_noise(gradient_sum, noise_multiplier * clip)
                trainer.set_gradient(gradient_sum, optimizer.scale / expected_batch_size)
                optimizer.apply_gradient()
    return TrainingResult(trainer.weights.copy(), sample_count * split_count, loss=0.0, example_count=0)


def split_sample(rows: NDArray[np.int64], split_count: int) -> list[NDArray[np.int64]]:
    """Partition `rows` at random into `split_count` batches.

    Each row is assigned independently of the others, so all the batches together cost one release.
    """
    if split_count == 1:
        return [rows]
    batch_indices = np.frombuffer(os.urandom(8 * len(rows)), np.uint64) % np.uint64(split_count)
    return [rows[batch_indices == index] for index in range(split_count)]


def draw_poisson_sample(example_count: int, sampling_rate: float) -> NDArray[np.int64]:
    """Select each index below `example_count` with probability `sampling_rate`, using `os.urandom`.

    The gaps between the returned indices are drawn from a geometric distribution, so the time is
    proportional to the size of the sample and not to `example_count`.
    """
    if sampling_rate in (0, 1):
        return np.arange(int(example_count * sampling_rate))
    rows = np.array([-1.0])
    draw_count = int(1.1 * example_count * sampling_rate + 16)
    while rows[-1] < example_count:
        bits = np.frombuffer(os.urandom(8 * draw_count), np.uint64)
        uniform = ((bits >> np.uint64(11)) + 1) * 2.0**-53  # In (0, 1].
        gaps = np.floor(np.log(uniform) / math.log1p(-sampling_rate)) + 1
        rows = np.append(rows, rows[-1] + np.cumsum(gaps))
    return rows[1 : np.searchsorted(rows, example_count)].astype(np.int64)
