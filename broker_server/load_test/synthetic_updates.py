"""Random updates that a codec encodes like real ones."""

import math
from typing import NamedTuple

import numpy as np

from fedge import _core, codecs
from fedge.algorithms import FedAvg
from fedge.model.layout import Layout, Vector, compute_norm
from fedge.protocol.messages import Task
from fedge.protocol.update_report import ERROR_KEY, STEP_KEY

VALUE_SCALE = 1e-3  # The root mean square of an update.
# A matrix's k-th singular value is about k to this power. That gives a model of 200,000 parameters updates
# of about 3 kB, like those of real training.
SPECTRUM_EXPONENT = -0.1
MAX_RANK = 64


class SyntheticUpdate(NamedTuple):
    """An encoded update, with the scalars that a device reports about it."""

    payload: bytes
    scalars: dict[str, float]


def create_update(layout: Layout, codec: str, task: Task, rng: np.random.Generator) -> SyntheticUpdate:
    """Return a random update of a model with `layout`, encoded as a device would for `task` and `codec`."""
    if not task.tolerance_percent:
        values = VALUE_SCALE * rng.standard_normal(layout.size, np.float32)
        payload = codecs.encode(layout.split(values), codec, task.round, step=FedAvg.step_up)
        return SyntheticUpdate(payload, {STEP_KEY: FedAvg.step_up})
    values = VALUE_SCALE * np.concatenate([_sample_tensor(shape, rng) for shape in layout.shapes])
    max_error_norm = 1e3 * compute_norm(values)  # Only the task's tolerance limits the error.
    tolerance = task.tolerance_percent / 100
    payload = _core.encode_and_subtract(values, layout.shapes, layout.buffer_indices, tolerance)
    return SyntheticUpdate(payload, {ERROR_KEY: max_error_norm})


def _sample_tensor(shape: tuple[int, ...], rng: np.random.Generator) -> Vector:
    """Return flat values with a root mean square of about 1. A matrix has decaying singular values."""
    if len(shape) < 2:
        return rng.standard_normal(math.prod(shape), np.float32)
    singular_values = np.arange(1, MAX_RANK + 1, dtype=np.float32) ** SPECTRUM_EXPONENT
    left = rng.standard_normal((shape[0], MAX_RANK), np.float32)
    right = rng.standard_normal((MAX_RANK, math.prod(shape[1:])), np.float32)
    matrix = (left * singular_values / compute_norm(singular_values)) @ right
    return matrix.astype(np.float32).reshape(-1)
