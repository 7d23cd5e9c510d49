"""Applies the outlier filter to the updates of one round, and records the cause of each decision."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from broker_server.aggregation import outlier_limits
from broker_server.stage.journal import JournalEntry
from fedge.algorithms.fedavg import Float64Array
from fedge.errors import FedgeError
from fedge.model.layout import Layout, Vector, compute_norm
from fedge.protocol.update_report import MAX_EXAMPLES, Health, get_health

HEALTH_DESCRIPTIONS = {
    Health.DIVERGED: "its training diverged: its own loss grew more than tenfold",
    Health.OVERSIZED: "its update is far larger than the model, and is not known to lower its loss",
    Health.VARIANCE_OUTLIER: "its BatchNorm variances are far above the model's",
    Health.COUNT_OUTLIER: f"it counts more than {MAX_EXAMPLES:,} examples, so it has the weight of one",
}

log = logging.getLogger(__name__)


class CohortTooSmallError(FedgeError):
    """Raised if the fleet cannot form a cohort without the devices that the filter has excluded."""

    def __init__(self, excluded: Mapping[str, str], min_cohort: int) -> None:
        device, cause = next(iter(excluded.items()))
        super().__init__(
            f"The outlier filter excludes {device}: {cause}. The other devices are fewer than "
            f"privacy.min_cohort = {min_cohort}. Correct that device's data, or invite another device."
        )


@dataclass
class FilterResult:
    """The filter's decisions. Each array has an element for each update."""

    example_counts: Float64Array
    scale_factors: Float64Array  # 1 for an update that counts in full, and 0 for one that is excluded.
    buffer_outliers: np.ndarray  # True where the update's buffers are left out of the mean.
    typical_norms: (
        Float64Array  # Of parameters and of buffers, for comparison in a later round of one device.
    )
    scaled: dict[str, str] = field(default_factory=dict)  # The cause, by device.
    excluded: dict[str, str] = field(default_factory=dict)


def accept_all_updates(entries: Sequence[JournalEntry]) -> FilterResult:
    """Return the result of no filter: every update counts in full, with the weight that it claims."""
    example_counts = np.array([entry.example_count for entry in entries], float)
    return FilterResult(example_counts, np.ones(len(entries)), np.zeros(len(entries), bool), np.zeros(2))


def filter_outliers(
    entries: Sequence[JournalEntry], layout: Layout, model: Vector, previous_typical_norms: Float64Array
) -> FilterResult:
    """Decide which of a round's `entries` are excluded or scaled, and log each decision."""
    result = accept_all_updates(entries)
    causes: dict[int, list[str]] = {}
    claimed_counts = result.example_counts
    counts = result.example_counts = outlier_limits.cap_example_counts(claimed_counts)
    for index in np.flatnonzero(counts != claimed_counts).tolist():
        causes[index] = [
            f"its claim of {entries[index].example_count} examples was cut to {counts[index]:.0f}"
        ]

    health = np.array([get_health(entry.scalars) for entry in entries])
    diverged = health == Health.DIVERGED
    norms = np.array([entry.norm for entry in entries])
    model_norm = max(compute_norm(model[: layout.parameters]), outlier_limits.MIN_MODEL_NORM)
    impossible = norms > outlier_limits.IMPOSSIBLE_NORM_RATIO * model_norm
    peer_norms = norms[~diverged & ~impossible]

    # If every device has diverged from the first round on, there is no healthy norm to compare with.
    healthy_norm = outlier_limits.compute_typical_norm(peer_norms, previous_typical_norms[0], min_count=1)
    is_large = norms > outlier_limits.DIVERGED_NORM_RATIO * healthy_norm if healthy_norm else impossible
    for index in np.flatnonzero(diverged & is_large).tolist():
        result.scale_factors[index] = 0
        result.excluded[entries[index].device] = HEALTH_DESCRIPTIONS[Health.DIVERGED]

    typical_norm = outlier_limits.compute_typical_norm(peer_norms, previous_typical_norms[0])
    outliers = outlier_limits.find_norm_outliers(
        norms, counts, typical_norm, model_norm, outlier_limits.UNVERIFIED_NORM_RATIO
    )
    outliers = ~diverged & (impossible | (outliers & (health != Health.IMPROVED)))
    for index in np.flatnonzero(outliers).tolist():
        result.scale_factors[index] = typical_norm / norms[index]
        causes.setdefault(index, []).append(
            f"its norm of {norms[index]:.3g} was cut to {typical_norm:.3g}, "
            "since the update is not known to lower its loss"
        )
    counted_norms = (norms * result.scale_factors)[~diverged]
    result.typical_norms[0] = outlier_limits.compute_lower_median(counted_norms) or typical_norm

    _filter_buffers(entries, layout, model, previous_typical_norms[1], result)
    for index in np.flatnonzero(result.buffer_outliers).tolist():
        causes.setdefault(index, []).append(
            f"its buffers were left out, since their change of {entries[index].buffer_norm:.3g} "
            f"is far above the typical {result.typical_norms[1]:.3g}"
        )

    for index, device_causes in causes.items():
        if entries[index].device not in result.excluded:
            result.scaled[entries[index].device] = ", and ".join(device_causes)
    log_decisions(result.scaled, result.excluded)
    _log_counted_divergence(int(diverged.sum()) - len(result.excluded))
    return result


def _filter_buffers(
    entries: Sequence[JournalEntry],
    layout: Layout,
    model: Vector,
    previous_typical_norm: float,
    result: FilterResult,
) -> None:
    """Set `result.buffer_outliers`. A mean with one far larger variance would fit no device's data."""
    norms = np.array([entry.buffer_norm for entry in entries]) * result.scale_factors
    model_norm = max(compute_norm(model[layout.parameters :]), outlier_limits.MIN_MODEL_NORM)
    impossible = norms > outlier_limits.IMPOSSIBLE_BUFFER_RATIO * model_norm
    typical_norm = outlier_limits.compute_typical_norm(norms[~impossible], previous_typical_norm)
    result.buffer_outliers = impossible | outlier_limits.find_norm_outliers(
        norms, result.example_counts, typical_norm, model_norm, outlier_limits.BUFFER_NORM_RATIO
    )
    result.typical_norms[1] = (
        outlier_limits.compute_lower_median(norms[~result.buffer_outliers]) or typical_norm
    )


def filter_cohort_members(
    health: Mapping[str, Health], min_cohort: int
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the scaled and the excluded devices of a secure sum, each with its cause.

    The server sees no update, so it goes by the `health` that each device reports. A condition that most
    devices report belongs to the job, and excludes none of them, unless they have diverged and the others
    can form a cohort of `min_cohort`.
    """
    scaled = {
        name: HEALTH_DESCRIPTIONS[value] for name, value in health.items() if value == Health.COUNT_OUTLIER
    }
    faulty = [name for name, value in health.items() if value in HEALTH_DESCRIPTIONS and name not in scaled]
    if 2 * len(faulty) > len(health):
        faulty = [name for name in faulty if health[name] == Health.DIVERGED]
        if len(health) - len(faulty) < min_cohort:
            faulty = []
    excluded = {name: HEALTH_DESCRIPTIONS[health[name]] for name in faulty}
    log_decisions(scaled, excluded)
    _log_counted_divergence(sum(health[name] == Health.DIVERGED for name in health.keys() - excluded.keys()))
    return scaled, excluded


def _log_counted_divergence(device_count: int) -> None:
    """Warn that `device_count` diverged updates count, because they are not outliers among the round's."""
    if device_count:
        log.warning(
            "Training diverged on %d of the counted devices. Lower training.learning_rate, or set "
            "data.standardize = true.",
            device_count,
        )


def log_decisions(scaled: dict[str, str], excluded: dict[str, str]) -> None:
    """Log the cause for each device whose result the filter has scaled or excluded."""
    for device, cause in scaled.items():
        log.warning("The outlier filter scales %s: %s.", device, cause)
    for device, cause in excluded.items():
        log.warning("The outlier filter excludes %s: %s.", device, cause)
