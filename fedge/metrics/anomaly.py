"""An autoencoder's anomaly threshold: a quantile of its examples' mean squared reconstruction errors."""

from typing import Any

import numpy as np

from fedge.metrics.group import MetricSums, ScoredBatch
from fedge.metrics.names import ANOMALY_THRESHOLD
from fedge.metrics.regression import Prediction
from fedge.quantile_sketch import QuantileSketch

SCORE_SKETCH = QuantileSketch(relative_error=0.01, resolution=1e-12, max_magnitude=1e20, is_signed=False)


class AnomalyThreshold:
    """A quantile of the scores that `fedge.model.anomaly_score` adds to an exported model."""

    needs_outputs = True
    size = SCORE_SKETCH.size

    def __init__(self, prediction: Prediction, quantile: float) -> None:
        self._prediction = prediction
        self._quantile = quantile

    def compute_sums(self, batch: ScoredBatch) -> MetricSums:
        _, errors = self._prediction.compute_errors(batch)
        return SCORE_SKETCH.count_values(np.nan_to_num((errors**2).mean(axis=1), nan=np.inf))

    def compute_metrics(self, sums: MetricSums, example_count: float) -> dict[str, Any]:
        threshold = SCORE_SKETCH.estimate_quantiles(sums, self._quantile)
        # The last bin has no upper bound, so a quantile that depends on it is unknown.
        is_bounded = self._quantile * (example_count - 1) <= example_count - 1 - sums[-1]
        return {ANOMALY_THRESHOLD: threshold if is_bounded else np.nan}

    def are_sums_plausible(self, sums: MetricSums, example_count: float, label_count: float) -> bool:
        return bool((sums >= 0).all() and sums.sum() == example_count)
