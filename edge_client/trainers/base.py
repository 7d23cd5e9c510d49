"""The interface between the training loop and a trainer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedge.model.batch import Arrays
from fedge.model.layout import Vector
from fedge.model.plan import Plan


class TrainingResult(NamedTuple):
    """The outcome of one round of local training."""

    weights: Vector
    steps: int  # The number of optimizer steps.
    loss: float  # The mean over the training batches.
    example_count: int


class StepTrainer(ABC):
    """A trainer that computes one batch's gradient at a time. The loop updates `weights` in place."""

    exposes_gradients = True
    needs_data = True

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.weights = allocate_aligned_zeros(plan.layout.size)
        self.gradient = allocate_aligned_zeros(plan.layout.parameters)
        self.gradient_spans = [slice(0, plan.layout.parameters)]  # Those of `iterate_gradient`.
        # The indices of the tensors that received a gradient since the last step. None if all always do.
        self.used_indices: set[int] | None = None

    @abstractmethod
    def backward(self, x: Arrays, y: Arrays | None, scale: float, rng: np.random.Generator) -> float:
        """Run the forward and backward pass on the batch (`x`, `y`), and return its loss.

        Write `scale` times the gradient to `self.gradient`, and update the buffers in `self.weights`.
        `rng` drives random layers such as dropout. Raise FedgeError if the model fails.
        """

    def backward_in_blocks(
        self, x: Arrays, y: Arrays | None, scale: float, rng: np.random.Generator
    ) -> float:
        """Like `backward`, but only one call of `iterate_gradient` may read the gradient."""
        return self.backward(x, y, scale, rng)

    def set_gradient(self, values: Vector, factor: float) -> None:
        """Replace the result of the last backward pass with `factor` times `values`."""
        np.multiply(values, factor, out=self.gradient)

    def iterate_gradient(self) -> Iterator[Vector]:
        """Yield the gradient's values in each of `gradient_spans`. A block is valid until the next one."""
        yield self.gradient


def allocate_aligned_zeros(size: int) -> Vector:
    """Return `size` float32 zeros aligned to a 64-byte cache line, so that no SIMD access crosses one."""
    padded = np.zeros(size + 16, np.float32)
    start = -padded.ctypes.data % 64 // 4
    return padded[start : start + size]
