"""The interface of a group of metrics that share sums, and the batch from which it computes them."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedge.model.batch import count_rows

MetricSums: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True)
class ClassScores:
    """A classifier's logits and labels for one batch, with one row for each label that is not ignored."""

    logits: NDArray[Any]
    labels: NDArray[np.int64]
    predictions: NDArray[np.int64]
    positions: NDArray[np.int64]  # Each label's index in the batch's flattened labels.


@dataclass(frozen=True)
class ScoredBatch:
    """One batch, and what the model has computed from it."""

    ports: dict[str, NDArray[Any]]  # The inputs and targets, under their names in the graphs.
    class_scores: ClassScores | None
    outputs: list[NDArray[Any]]  # The module's outputs, if a group needs them.
    # The mean and the scale of each value of one example's flattened target, if it is standardized.
    target_scaling: tuple[NDArray[Any], NDArray[Any]] | None

    @property
    def example_count(self) -> int:
        """The number of examples."""
        return count_rows(self.ports)

    @property
    def target_port(self) -> str:
        """The name of a numeric target in `ports`. An autoencoder's is its input."""
        return "y" if "y" in self.ports else "x"

    def get_class_scores(self) -> ClassScores:
        """Return `class_scores`, which a classifier's batch has."""
        assert self.class_scores
        return self.class_scores


class MetricGroup(Protocol):
    """Metrics that are functions of `size` sums over the examples. Each sum is an integer."""

    size: int
    needs_outputs: bool

    def compute_sums(self, batch: ScoredBatch) -> MetricSums:
        """Return the sums of `batch`."""

    def compute_metrics(self, sums: MetricSums, example_count: float) -> dict[str, Any]:
        """Return the metrics of the examples in `sums`. A number that is undefined is NaN."""

    def are_sums_plausible(self, sums: MetricSums, example_count: float, label_count: float) -> bool:
        """Return whether examples with `label_count` counted labels could have given the integers `sums`."""
