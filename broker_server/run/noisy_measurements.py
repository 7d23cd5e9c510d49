"""Plans a private run's statistics and evaluations within its reserved budget, and interprets their sums."""

import logging
import math
import textwrap
from collections.abc import Sequence
from dataclasses import replace as replace_fields
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from broker_server.aggregation.noisy_statistics import MIN_SIGNAL_TO_NOISE, ColumnEstimate, StatisticsEstimate
from broker_server.run.state_store import RunProgress
from broker_server.stage.stage import Stage
from fedge.algorithms.fedavg import Float64Array
from fedge.data.label_scaling import count_scaled_labels
from fedge.data.standardization import assemble_preprocessing, name_scaled_features
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.job_spec import EVALUATION_SHARE, STATISTICS_SHARE
from fedge.model.plan import Plan
from fedge.privacy.measurement import columns, mechanism, scores
from fedge.privacy.measurement.mechanism import MAX_QUERY_COLUMNS, NoisySums, Query
from fedge.protocol.chunking import describe_blob

MEASUREMENT_KINDS = ("statistics", "count", "evaluate")
MAX_NOISY_EVALUATIONS = 5  # They share one budget, so each further one would add noise to all.
# In standard deviations. Rare values that the noise has hidden would otherwise dominate the model's input.
FEATURE_LIMIT = 10.0
MIN_BUDGET_FACTOR = 0.01  # Repeated passes with a smaller part of their budget would have tenfold noise.
ABANDONED_RELEASE_MESSAGE = (
    "Too many devices dropped out of a secure sum after the others had spent their privacy budget on it, and "
    "too little remains to repeat it. Start a new run when the devices are online, or raise round.deadline."
)

log = logging.getLogger(__name__)


class Request(NamedTuple):
    """A query, and the sizes of the blocks that it selects."""

    query: Query
    block_sizes: Sequence[int]


def list_evaluated_rounds(job: Job) -> list[int]:
    """Return the rounds of the private `job` after which devices score the model, which are evenly spaced."""
    every = job.rounds if job.round.mode == "buffered" else job.evaluation.every
    scheduled_count = math.ceil(job.rounds / every)
    count = min(scheduled_count, MAX_NOISY_EVALUATIONS)
    return [
        min(every * math.ceil(scheduled_count * (index + 1) / count), job.rounds) for index in range(count)
    ]


class NoisyMeasurements:
    """The statistics and evaluations of a run whose job has privacy.measurement_share."""

    def __init__(self, job: Job, plan: Plan, has_starting_model: bool) -> None:
        """Raise FedgeError if `plan` has a metric that devices cannot release."""
        self._job = job
        self._plan = plan
        self._has_starting_model = has_starting_model
        self._max_loss = scores.choose_max_loss(plan, bool(job.model.class_weights or plan.class_weights))
        self._score_blocks = []
        if self._is_scored:
            self._score_blocks = scores.build_score_blocks(plan, Query(1, max_loss=self._max_loss))

    def start_statistics(self) -> StatisticsEstimate:
        """Return the estimate before the first pass. Raise FedgeError if there are too many columns."""
        indices = list(self._name_columns())
        if len(indices) > MAX_QUERY_COLUMNS:
            raise FedgeError(
                f"Under differential privacy devices measure at most {MAX_QUERY_COLUMNS:,} features, and the "
                f"model has {len(indices):,}. Remove data.standardize, or set data.shared or evaluation.data."
            )
        return StatisticsEstimate(tuple(map(ColumnEstimate, indices)))

    def attach_query(self, stage: Stage, progress: RunProgress) -> Stage:
        """Return `stage`, which is at `progress`, with the query of its task if that is a measurement."""
        if stage.kind not in MEASUREMENT_KINDS:
            return stage
        request = self._build_request(progress)
        blob = msgspec.msgpack.encode(request.query)
        return replace_fields(
            stage,
            blobs=stage.blobs | {"query": (describe_blob(blob), blob)},
            noisy_value_count=mechanism.count_encoded_values(request.block_sizes),
        )

    def decode_sums(self, progress: RunProgress, total: Float64Array) -> NoisySums:
        """Return the blocks in `total`, the sum of the responses at `progress`, with any central noise."""
        query, block_sizes = self._build_request(progress)
        privacy = self._job.resolved_privacy
        central_stddev = 0.0
        if privacy.noise == "central":
            central_stddev = mechanism.compute_noise_stddev(privacy, self._job.data, query, len(block_sizes))
        return mechanism.decode_sums(total, block_sizes, central_stddev)

    def abandon_release(self, progress: RunProgress) -> StatisticsEstimate:
        """Return the estimate after the statistics at `progress` were masked, and never summed.

        Raise FedgeError if the remaining budget cannot give a result.
        """
        assert progress.statistics
        estimate = progress.statistics.abandon_pass()
        if estimate.next_pass and estimate.budget_factor < MIN_BUDGET_FACTOR:
            raise FedgeError(ABANDONED_RELEASE_MESSAGE)
        return estimate

    def compute_metrics(self, sums: NoisySums) -> dict[str, Any]:
        """Return the metrics in the `sums` of an evaluation, each with its standard error."""
        metrics = scores.compute_noisy_metrics(self._plan, self._score_blocks, sums)
        if "loss" not in metrics:
            log.warning(
                "The noise, of %.3g units, hides the holdout %s. Raise evaluation.holdout, "
                "evaluation.every or privacy.measurement_share.",
                sums.stddev,
                "loss, or it is not finite" if metrics else "scores",
            )
        return metrics

    def find_error(self, estimate: StatisticsEstimate | None) -> FedgeError | None:
        """Return the error that ends the run if the noise has hidden a column of `estimate`."""
        hidden_indices = (
            [column.index for column in estimate.columns if column.state == "hidden"] if estimate else []
        )
        if not (estimate and hidden_indices):
            return None
        names = self._name_columns()
        hidden_names = textwrap.shorten(", ".join(names[index] for index in hidden_indices), 200)
        advice = "Use more devices or fewer features"
        if self._job.resolved_privacy.noise == "local" and self._job.privacy.unit == "device":
            advice = "Replace local noise by distributed noise, with privacy.secure_aggregation = true"
        min_count = MIN_SIGNAL_TO_NOISE * estimate.noise_stddev
        return FedgeError(
            f"The noise hides the statistics of {hidden_names}, "
            f"which data.standardize and data.missing need. At this noise a column needs values in "
            f"{min_count:,.0f} to {3 * min_count:,.0f} units of privacy, and the fleet has "
            f"{max(estimate.unit_count, 0):,.0f} ± {estimate.noise_stddev:,.0f}. {advice}, raise "
            "privacy.epsilon or privacy.measurement_share, or name public examples in evaluation.data."
        )

    def finish_statistics(self, progress: RunProgress) -> RunProgress:
        """Return `progress`, whose passes are complete, with the preprocessing that they give."""
        assert progress.statistics
        data = self._job.data
        label_count = count_scaled_labels(data, self._plan)
        scaling = [(0.0, 1.0)] * (self._plan.input_shape[0] + label_count)
        for column in progress.statistics.columns:
            scaling[column.index] = column.mean, column.standard_scale
        preprocessing = assemble_preprocessing(data, scaling, label_count=label_count)
        if data.standardize:
            preprocessing = replace(preprocessing, limit=FEATURE_LIMIT)
        return replace(
            progress, preprocessing=preprocessing, statistics=replace(progress.statistics, columns=())
        )

    @property
    def _is_scored(self) -> bool:
        return bool(self._job.evaluation.holdout)

    @property
    def _statistics_fraction(self) -> float:
        """The fraction of the reserved budget that all passes over the features spend, if there are any."""
        return STATISTICS_SHARE / (STATISTICS_SHARE + EVALUATION_SHARE) if self._is_scored else 1.0

    def _count_evaluations(self, progress: RunProgress) -> int:
        """Return the number of evaluations, including those of a deployed model and of a starting model."""
        return (
            len(list_evaluated_rounds(self._job))
            + (progress.baseline_id is not None)
            + self._has_starting_model
        )

    def _name_columns(self) -> dict[int, str]:
        """Return the name of each column that needs statistics, by its index among features and labels."""
        data = self._job.data
        feature_count = self._plan.input_shape[0]
        label_count = count_scaled_labels(data, self._plan)
        label_names = data.label_names if len(data.label_names) == label_count else ["y"] * label_count
        return name_scaled_features(data, feature_count) | dict(enumerate(label_names, feature_count))

    def _build_request(self, progress: RunProgress) -> Request:
        estimate = progress.statistics
        if progress.kind == "evaluate":
            fraction = (1 - self._statistics_fraction if estimate else 1) / self._count_evaluations(progress)
            return Request(
                Query(fraction, max_loss=self._max_loss), [block.size for block in self._score_blocks]
            )
        assert estimate
        query = Query(self._statistics_fraction * estimate.next_fraction, estimate.build_queries())
        return Request(query, columns.list_block_sizes(query.columns))


class NoisyEvaluation(NoisyMeasurements):
    """The only stage of `fedge evaluate`, which spends the whole budget."""

    @property
    def _is_scored(self) -> bool:
        return True

    def _count_evaluations(self, progress: RunProgress) -> int:
        return 1
