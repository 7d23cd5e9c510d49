"""Aggregation of the sums that devices compute: holdout scores and feature statistics."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from broker_server.aggregation import outlier_filter, outlier_limits
from broker_server.aggregation.round_updates import AggregationContext
from broker_server.stage.journal import JournalEntry, StoredPayload
from fedge import data, evaluation
from fedge.algorithms.fedavg import Float64Array
from fedge.data.model_inputs import build_fitted_preprocessing, get_example_statistics_size
from fedge.model.onnx_export import Preprocessing
from fedge.model.plan import Plan
from fedge.protocol.sum_encoding import unpack_sums
from fedge.protocol.update_report import MAX_EXAMPLES


class HoldoutScores(NamedTuple):
    """The model's metrics on the devices' holdout sets."""

    fleet_metrics: dict[str, Any]
    device_metrics: dict[str, dict[str, float]]
    excluded_devices: dict[str, str]  # The cause for each device that the outlier filter excluded.


def aggregate_scores(
    context: AggregationContext,
    plan: Plan,
    entries: Sequence[JournalEntry],
    payloads: Sequence[StoredPayload],
) -> HoldoutScores:
    """Compute the fleet's and each device's metrics from the metric sums in `payloads`."""
    fleet_sums = np.zeros(evaluation.get_sums_size(plan))
    example_counts = np.zeros(len(payloads))
    metrics_by_index = []
    for index, payload in enumerate(payloads):  # The whole fleet's sums might not fit in memory at once.
        sums = unpack_sums(payload.data, len(fleet_sums))
        example_counts[index] = sums[evaluation.EXAMPLE_COUNT]
        metrics_by_index.append(evaluation.compute_metrics(plan, sums))
    losses = np.abs([metrics.get("loss", 0) for metrics in metrics_by_index])
    typical_loss = max(outlier_limits.compute_lower_median(losses[example_counts > 0]), 1)
    outliers = losses > outlier_limits.LOSS_RATIO * typical_loss
    cause = f"its loss is more than {outlier_limits.LOSS_RATIO:.0e} times the median"
    is_kept, excluded_devices = _filter_sums(context, entries, example_counts, outliers, cause)

    device_metrics = {
        entry.device: metrics
        for entry, metrics in zip(entries, metrics_by_index, strict=True)
        if metrics and entry.device not in excluded_devices
    }
    for index in np.flatnonzero(is_kept).tolist():
        fleet_sums += unpack_sums(payloads[index].data, len(fleet_sums))
    fleet_metrics = evaluation.compute_all_metrics(plan, fleet_sums)
    main_metric = "accuracy" if plan.class_count else "loss"
    values = [metrics[main_metric] for metrics in device_metrics.values() if main_metric in metrics]
    if values:
        fleet_metrics[f"worst_{main_metric}"] = min(values) if plan.class_count else max(values)
        fleet_metrics[f"{main_metric}_spread"] = float(np.std(values))
    return HoldoutScores(fleet_metrics, device_metrics, excluded_devices)


def aggregate_statistics(
    context: AggregationContext,
    plan: Plan,
    entries: Sequence[JournalEntry],
    payloads: Sequence[StoredPayload],
) -> tuple[Preprocessing, dict[str, str]]:
    """Return the preprocessing that the feature sums in `payloads` give, and the excluded devices' causes."""
    value_count = get_example_statistics_size(plan, context.job.data)
    sums = np.array([unpack_sums(payload.data, value_count) for payload in payloads])
    summaries = [data.get_count_and_magnitudes(device_sums) for device_sums in sums]
    example_counts = np.array([count for count, _ in summaries]) / math.prod(plan.input_shape[1:])
    outliers = outlier_limits.find_feature_outliers(np.array([magnitudes for _, magnitudes in summaries]))
    cause = f"one of its features is more than {outlier_limits.FEATURE_RATIO:.0e} times the median device's"
    is_kept, excluded_devices = _filter_sums(context, entries, example_counts, outliers, cause)
    return build_fitted_preprocessing(sums[is_kept].sum(axis=0), plan, context.job.data), excluded_devices


def _filter_sums(
    context: AggregationContext,
    entries: Sequence[JournalEntry],
    example_counts: Float64Array,
    outliers: NDArray[np.bool_],
    outlier_cause: str,
) -> tuple[NDArray[np.bool_], dict[str, str]]:
    """Return which devices' sums count, and the cause for each excluded device."""
    count_outliers = example_counts > MAX_EXAMPLES
    is_kept = ~(outliers | count_outliers)
    if not (context.job.aggregation.filter_outliers and is_kept.any()):
        return np.ones_like(is_kept), {}
    count_cause = f"it counts more than {MAX_EXAMPLES:,} examples"
    excluded_devices = {
        entries[index].device: count_cause if count_outliers[index] else outlier_cause
        for index in np.flatnonzero(~is_kept).tolist()
    }
    outlier_filter.log_decisions({}, excluded_devices)
    return is_kept, excluded_devices
