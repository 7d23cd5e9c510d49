"""MAE, RMSE and R² of a numeric target. Each value of one example's target is a column, and NaN is skipped.

As in scikit-learn, RMSE and R² are computed for each column, and then averaged.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedge.metrics import fixed_point
from fedge.metrics.fixed_point import WORD_COUNT, decode_reals, encode_reals
from fedge.metrics.group import MetricSums, ScoredBatch


class Prediction(NamedTuple):
    """The output of a model that predicts its numeric target."""

    output_index: int
    column_count: int
    is_logits: bool  # The prediction is the output's sigmoid.

    def compute_errors(self, batch: ScoredBatch) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the targets and the prediction errors of `batch` in the model's units, a row per example."""
        targets, predictions = (
            array.reshape(-1, self.column_count).astype(np.float64)
            for array in (batch.ports[batch.target_port], batch.outputs[self.output_index])
        )
        if self.is_logits:
            predictions = 1 / (1 + np.exp(-predictions))
        return targets, predictions - targets

    def compute_raw_errors(self, batch: ScoredBatch) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """Return which targets of `batch` are not NaN, and the errors in their own units, or else 0."""
        targets, errors = self.compute_errors(batch)
        if batch.target_scaling:
            errors *= batch.target_scaling[1]
        is_counted = ~np.isnan(targets)
        return is_counted, np.where(is_counted, errors, 0)


class MeanAbsoluteError:
    """The mean absolute error of all values that have a target."""

    needs_outputs = True
    size = 1 + WORD_COUNT  # The number of values, and the sum of their absolute errors.

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction

    def compute_sums(self, batch: ScoredBatch) -> MetricSums:
        is_counted, errors = self._prediction.compute_raw_errors(batch)
        return np.concatenate([[is_counted.sum()], encode_reals(np.abs(errors).sum())])

    def compute_metrics(self, sums: MetricSums, example_count: float) -> dict[str, Any]:
        return {"mae": decode_reals(sums[1:]) / sums[0]}

    def are_sums_plausible(self, sums: MetricSums, example_count: float, label_count: float) -> bool:
        return bool((sums >= 0).all() and sums[0] <= example_count * self._prediction.column_count)


class RootMeanSquaredError:
    """The mean of the columns' root mean squared errors."""

    needs_outputs = True

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction
        # For each column, the number of values and the sum of their squared errors.
        self.size = prediction.column_count * (1 + WORD_COUNT)

    def compute_sums(self, batch: ScoredBatch) -> MetricSums:
        is_counted, errors = self._prediction.compute_raw_errors(batch)
        return np.column_stack([is_counted.sum(axis=0), encode_reals((errors**2).sum(axis=0))]).ravel()

    def compute_metrics(self, sums: MetricSums, example_count: float) -> dict[str, Any]:
        table = sums.reshape(self._prediction.column_count, -1)
        table = table[table[:, 0] > 0]
        return {"rmse": np.sqrt(decode_reals(table[:, 1:]) / table[:, 0]).sum() / len(table)}

    def are_sums_plausible(self, sums: MetricSums, example_count: float, label_count: float) -> bool:
        return bool((sums >= 0).all() and (sums[:: 1 + WORD_COUNT] <= example_count).all())


class RSquared:
    """The mean of the columns' coefficients of determination, which do not depend on the target's units."""

    needs_outputs = True

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction
        # For each column, the number of values, and the sums of squared errors, targets and squared targets.
        self.size = prediction.column_count * (1 + 3 * WORD_COUNT)

    def compute_sums(self, batch: ScoredBatch) -> MetricSums:
        targets, errors = self._prediction.compute_errors(batch)
        is_counted = ~np.isnan(targets)
        counts = is_counted.sum(axis=0)[:, None]
        # Only deviations from one of the targets are summed in float64, or 1e6 ± 1 would lose its variance.
        # That target is a float32, so its square is exact.
        centers = np.nan_to_num(np.fmin.reduce(targets, axis=0))
        deviations = np.where(is_counted, targets - centers, 0)
        deviation_sums = deviations.sum(axis=0)
        columns = [
            counts,
            encode_reals((np.where(is_counted, errors, 0) ** 2).sum(axis=0)),
            counts * encode_reals(centers) + encode_reals(deviation_sums),
            counts * encode_reals(centers**2)
            + encode_reals(2 * centers * deviation_sums + (deviations**2).sum(axis=0)),
        ]
        return np.hstack(columns).ravel()

    def compute_metrics(self, sums: MetricSums, example_count: float) -> dict[str, Any]:
        table = sums.reshape(self._prediction.column_count, -1)
        table = table[table[:, 0] > 1]  # R² is undefined for one value.
        words = table[:, 1:].reshape(len(table), 3, WORD_COUNT)
        if not len(table) or words[..., -1].any():
            return {"r2": np.nan}
        unit = 1 << fixed_point.FRACTION_BITS
        scores = []
        rows = zip(map(int, table[:, 0]), fixed_point.decode_integers(words), strict=True)
        for count, (error_sum, target_sum, square_sum) in rows:
            scaled_variance = count * square_sum * unit - target_sum**2
            # scikit-learn scores a constant column 1 if it is predicted exactly, and otherwise 0.
            is_constant = scaled_variance <= 0
            scores.append(not error_sum if is_constant else 1 - count * error_sum * unit / scaled_variance)
        return {"r2": sum(scores) / len(scores)}

    def are_sums_plausible(self, sums: MetricSums, example_count: float, label_count: float) -> bool:
        table = sums.reshape(self._prediction.column_count, -1)
        return bool((table[:, : 1 + WORD_COUNT] >= 0).all() and (table[:, 0] <= example_count).all())
