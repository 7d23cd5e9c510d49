"""`fedge describe` under differential privacy: the passes of the statistics, and then one of histograms."""

from typing import Any

import numpy as np

from broker_server.aggregation.noisy_statistics import SIGNIFICANT_STDDEVS, ColumnEstimate, StatisticsEstimate
from broker_server.run.noisy_measurements import ABANDONED_RELEASE_MESSAGE, NoisyMeasurements, Request
from broker_server.run.state_store import RunProgress
from fedge.algorithms.fedavg import Float64Array
from fedge.data.description import DescriptionSchema
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.model.plan import Plan
from fedge.privacy.measurement import columns
from fedge.privacy.measurement.mechanism import ColumnQuery, NoisySums, Query

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)  # The noise hides the extremes.
_HISTOGRAM_FRACTION = 0.4
_BOOTSTRAP_SAMPLE_COUNT = 100


class NoisyDescription(NoisyMeasurements):
    """Describes the columns of `schema`. A column that the noise hides is reported as such."""

    def __init__(self, job: Job, plan: Plan, schema: DescriptionSchema) -> None:
        super().__init__(job, plan, has_starting_model=False)
        self._schema = schema

    def find_error(self, estimate: StatisticsEstimate | None) -> FedgeError | None:
        """Return None, since the other columns are still described."""
        return None

    def abandon_release(self, progress: RunProgress) -> StatisticsEstimate:
        """Also raise FedgeError for the moments and the histograms, which nothing else can replace."""
        assert progress.statistics
        if progress.statistics.next_pass in ("moments", None):
            raise FedgeError(ABANDONED_RELEASE_MESSAGE)
        return super().abandon_release(progress)

    def finish_statistics(self, progress: RunProgress) -> RunProgress:
        """Return `progress`, whose estimates the last pass needs."""
        return progress

    def build_report(self, estimate: StatisticsEstimate, sums: NoisySums) -> dict[str, Any]:
        """Return the description in `estimate` and the last pass's `sums`, as JSON values."""
        blocks = iter(sums.blocks)
        unit_count = _round_count(next(blocks)[0])
        summaries: dict[str, Any] = {}
        for column in estimate.columns:
            name = self._schema.numeric_names[column.index]
            if _has_histogram(column):
                summaries[name] = _summarize_numbers(column, next(blocks), sums.stddev)
            elif column.state == "hidden":
                summaries[name] = {"hidden": True}
            elif name and self._schema.settings.features:
                summaries[name] = {"count": 0, "missing": unit_count}
        category_counts = list(blocks)
        for block, slots in zip(category_counts, self._schema.list_missing_slots(), strict=True):
            block[slots][1:] = 0  # Devices count every missing value in the first slot.
        counts = np.concatenate([[], *category_counts])
        if not (self._schema.settings.features or self._schema.settings.classes):
            # Any integer may be a class, and those that do not occur have only noise.
            counts[counts < SIGNIFICANT_STDDEVS * sums.stddev] = 0
        return {
            "examples": unit_count,
            "count_stderr": sums.stddev,
            "columns": self._schema.add_categories(summaries, list(map(_round_count, counts))),
        }

    @property
    def _statistics_fraction(self) -> float:
        return 1 - _HISTOGRAM_FRACTION

    def _name_columns(self) -> dict[int, str]:
        return dict(enumerate(self._schema.numeric_names))

    def _build_request(self, progress: RunProgress) -> Request:
        if progress.kind != "count":
            return super()._build_request(progress)
        estimate = progress.statistics
        assert estimate
        queries = [ColumnQuery("count")] + [
            ColumnQuery("quantiles", column.index, column.mean, column.standard_scale)
            for column in filter(_has_histogram, estimate.columns)
        ]
        category_sizes = [len(values) + 1 for values in self._schema.categories.values()]
        fraction = 1 - self._statistics_fraction * estimate.spent_fraction
        return Request(Query(fraction, tuple(queries)), columns.list_block_sizes(queries) + category_sizes)


def _has_histogram(column: ColumnEstimate) -> bool:
    return column.state in ("measured", "constant")


def _round_count(noisy_count: float) -> int:
    return max(round(noisy_count), 0)


def _summarize_numbers(column: ColumnEstimate, block: Float64Array, stddev: float) -> dict[str, Any]:
    """Summarize `column`, given its noisy histogram `block`, whose last bin counts the missing values."""
    histogram = block[:-1]
    rng = np.random.default_rng(0)
    samples = [_estimate_quantiles(rng.normal(histogram, stddev)) for _ in range(_BOOTSTRAP_SAMPLE_COUNT)]
    keys = [f"{fraction:g}" for fraction in QUANTILES]
    quantiles = column.mean + column.stddev * _estimate_quantiles(histogram)
    return {
        "count": _round_count(histogram.sum()),
        "count_stderr": stddev * len(histogram) ** 0.5,
        "missing": _round_count(block[-1]),
        "missing_stderr": stddev,
        "mean": column.mean,
        "mean_stderr": column.mean_error,
        "std": column.stddev,
        "std_stderr": column.stddev_error,
        "quantiles": dict(zip(keys, quantiles.tolist(), strict=True)),
        "quantiles_stderr": dict(zip(keys, (column.stddev * np.std(samples, axis=0)).tolist(), strict=True)),
    }


def _estimate_quantiles(histogram: Float64Array) -> Float64Array:
    """Return `QUANTILES` in standard deviations from the mean, from a `histogram` that may be negative."""
    cumulative = np.cumsum(histogram)[:-1] / max(histogram.sum(), 1)
    # Sorting gives the nondecreasing function that has the same values.
    return np.asarray(np.interp(QUANTILES, np.sort(cumulative), columns.QUANTILE_EDGES))
