"""Computes the result of a closed stage from its updates.

Finalization can take seconds, so the server runs it on a worker thread. It therefore writes nothing, and
reads only the run and a snapshot of the stage; the coordinator commits the result.
"""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from broker_server.aggregation import device_sums, outlier_filter, private_aggregator
from broker_server.aggregation.aggregator import LocalAggregator
from broker_server.aggregation.noisy_statistics import StatisticsEstimate
from broker_server.aggregation.private_aggregator import AggregatedUpdate, RoundContext, UpdateSum
from broker_server.aggregation.round_updates import AggregationContext, RoundUpdates, WeightFunction
from broker_server.aggregation.secure_aggregation import SecureAggregationSession, SecureSum, SketchPlan
from broker_server.aggregation.sketch_planner import SketchPlanner
from broker_server.aggregation.straggler_updates import reuse_late_updates
from broker_server.run.noisy_measurements import MEASUREMENT_KINDS
from broker_server.run.run import PhaseResult, Run, StageResult
from broker_server.run.state_store import RunProgress, ServerState
from broker_server.stage.journal import JournalEntry, StoredPayload
from broker_server.stage.stage import Stage
from fedge import evaluation
from fedge.algorithms.fedavg import Float64Array
from fedge.data.model_inputs import build_fitted_preprocessing
from fedge.privacy import noise
from fedge.protocol.sum_encoding import unpack_sums
from fedge.protocol.update_report import (
    FRACTION_KEY,
    NO_RESIDUAL_KEY,
    WHOLE_LIST_KEY,
    get_completed_fraction,
    get_health,
)

# For each key of rounds.jsonl, such as "refused", a value for each device that it concerns.
Annotations = Mapping[str, Mapping[str, Any]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClosedStage:
    """A snapshot of a stage at the time that it stopped accepting updates."""

    stage: Stage
    entries: Sequence[JournalEntry]  # These are sorted by device.
    payloads: Sequence[StoredPayload]  # There is one for each entry.
    compute_weights: WeightFunction
    fleet_size: int
    costs: Mapping[str, float]  # Bytes and seconds, which are added to the round's metrics.
    annotations: Annotations
    late_devices: Collection[str]  # Their tasks are still running, and carry over to the next round.
    departed_devices: Collection[str]  # These responded, and have become unavailable since.
    has_sleeping_devices: bool = False


class StageFinalizer:
    """Turns each closed stage of a run into a result for the run to commit."""

    def __init__(self, run: Run, aggregator: LocalAggregator) -> None:
        """`aggregator` does the arithmetic on payloads, locally or on a cluster."""
        self._run = run
        self._plan = run.model_updater.plan
        self._context = AggregationContext(
            run.job, self._plan.layout, aggregator, run.model_updater.custom_rule
        )
        self.privacy = private_aggregator.resolve_server_privacy(run.job.resolved_privacy)
        self._sketch_planner = SketchPlanner(run.job, self._plan.layout)

    def finalize_stage(self, closed: ClosedStage) -> StageResult | PhaseResult:
        """Aggregate the updates, scores or statistics in `closed`, and return the result."""
        progress = self._add_costs(closed)
        if self.privacy.uses_secure_aggregation:
            return self._finalize_secure_phase(closed, progress)
        if closed.stage.noisy_value_count:
            return self._finalize_noisy_sums(closed, progress, _add_payloads(closed), len(closed.entries))
        inputs = self._context, self._plan, closed.entries, closed.payloads
        if progress.kind == "evaluate":
            scores = device_sums.aggregate_scores(*inputs)
            annotations: Annotations = {"scores": scores.device_metrics, "left_out": scores.excluded_devices}
            return self._finalize_evaluation(
                closed,
                _annotate_round(progress, annotations),
                scores.fleet_metrics,
                len(scores.device_metrics),
            )
        if progress.kind == "count":
            return StageResult(progress, closed.entries, counts=_add_payloads(closed))
        if progress.kind == "statistics":
            preprocessing, excluded_devices = device_sums.aggregate_statistics(*inputs)
            progress = _annotate_round(progress, {"left_out": excluded_devices})
            return StageResult(replace(progress, preprocessing=preprocessing), closed.entries)
        if self.privacy.sums_plain_updates:
            update_sum = private_aggregator.sum_clipped_updates(
                self._context, closed.entries, closed.payloads, self._get_round_privacy().clip
            )
            return self._finalize_sum(closed, progress, update_sum)
        return self._finalize_plain_round(closed, progress)

    def _finalize_plain_round(self, closed: ClosedStage, progress: RunProgress) -> StageResult:
        """Finalize a training round whose updates are visible one by one, with any that stand in for it."""
        job = self._run.job
        state = self._run.read_server_state()
        context = self._context
        entries = list(closed.entries)
        payloads = list(closed.payloads)
        late_state = {}
        if job.accepts_late_updates:
            late_updates = {
                entry.device: "its task missed a deadline"
                for entry in entries
                if entry.stage < progress.stage
            }
            progress = _annotate_round(progress, {"late": late_updates})
            reused = reuse_late_updates(
                state.algorithm_state,
                list(zip(entries, payloads, strict=True)),
                closed.late_devices,
                progress.stage,
                range(progress.round - job.round.max_staleness, progress.round + 1),
                self._plan.layout.size,
            )
            entries += reused.entries
            payloads += reused.payloads
            late_state = reused.next_state
            if reused.entries:
                context = dataclasses.replace(context, aggregator=LocalAggregator())
        updates = RoundUpdates(
            context,
            state.model,
            state.algorithm_state,
            entries,
            payloads,
            progress.stage,
            closed.compute_weights,
        )
        updates.aggregator_state |= late_state
        if progress.privacy:
            updates.aggregator_state |= private_aggregator.apply_local_votes(
                closed.entries, self._build_round_context(closed, state)
            )
        fractions = {
            entry.device: round(get_completed_fraction(entry.scalars), 6)
            for entry in closed.entries
            if FRACTION_KEY in entry.scalars
        }
        return self._finalize_training(
            closed, _annotate_round(progress, {"partial": fractions}), state, updates
        )

    def _add_costs(self, closed: ClosedStage) -> RunProgress:
        """Return the run's progress with the stage's annotations, bytes, time and epsilon added."""
        progress = _annotate_round(self._run.progress, closed.annotations)
        costs = {name: round(progress.metrics.get(name, 0) + cost, 6) for name, cost in closed.costs.items()}
        epsilon = progress.epsilon
        if self.privacy.max_epsilon:  # Each device does its own accounting, and reports the result.
            for entry in closed.entries:
                epsilon = max(epsilon, min(entry.scalars.get("epsilon", 0), self.privacy.max_epsilon))
        elapsed_seconds = progress.elapsed_seconds + closed.costs["seconds"]
        return replace(
            progress, metrics=progress.metrics | costs, elapsed_seconds=elapsed_seconds, epsilon=epsilon
        )

    def _finalize_evaluation(
        self, closed: ClosedStage, progress: RunProgress, holdout_metrics: dict[str, float], device_count: int
    ) -> StageResult:
        metrics = progress.metrics | self._run.model_updater.prefix_holdout_metrics(holdout_metrics)
        if "epsilon" in metrics:
            metrics["epsilon"] = progress.epsilon
        return StageResult(
            replace(progress, metrics=metrics), closed.entries, scored_device_count=device_count
        )

    def _finalize_noisy_sums(
        self, closed: ClosedStage, progress: RunProgress, total: Float64Array, device_count: int
    ) -> StageResult | PhaseResult:
        """Finalize a measurement under differential privacy, whose responses add up to `total`."""
        measurements = self._run.noisy_measurements
        assert measurements
        sums = measurements.decode_sums(progress, total)
        if progress.kind == "evaluate":
            return self._finalize_evaluation(
                closed, progress, measurements.compute_metrics(sums), device_count
            )
        if progress.kind == "count":
            return StageResult(progress, closed.entries, scored_device_count=device_count, noisy_sums=sums)
        assert progress.statistics
        return self._finalize_noisy_pass(closed, progress, progress.statistics.apply_sums(sums))

    def _finalize_noisy_pass(
        self, closed: ClosedStage, progress: RunProgress, estimate: StatisticsEstimate
    ) -> StageResult | PhaseResult:
        measurements = self._run.noisy_measurements
        assert measurements
        progress = replace(progress, statistics=estimate)
        if (error := measurements.find_error(estimate)) or estimate.next_pass:
            return PhaseResult(progress, closed.entries, None, error)
        return StageResult(measurements.finish_statistics(progress), closed.entries)

    def _finalize_sum(self, closed: ClosedStage, progress: RunProgress, update_sum: UpdateSum) -> StageResult:
        """Finalize a training round of which only `update_sum` may be used."""
        state = self._run.read_server_state()
        updates = self.privacy.postprocess_sum(update_sum, self._build_round_context(closed, state))
        return self._finalize_training(closed, progress, state, updates)

    def _get_round_privacy(self) -> noise.RoundPrivacy:
        """Return the privacy settings of the task that is being finalized."""
        run = self._run
        kind = run.secure_session.task_kind if run.secure_session else run.progress.kind
        return noise.resolve_round_privacy(
            self.privacy.settings, run.progress.privacy if kind == "train" else None
        )

    def _build_round_context(self, closed: ClosedStage, state: ServerState) -> RoundContext:
        run = self._run
        round_size, _ = run.job.get_round_size(closed.fleet_size)
        is_last = run.progress.round >= run.job.rounds
        return RoundContext(self._get_round_privacy(), round_size, state.algorithm_state, is_last)

    def _finalize_training(
        self,
        closed: ClosedStage,
        progress: RunProgress,
        state: ServerState,
        updates: RoundUpdates | AggregatedUpdate,
    ) -> StageResult:
        """Apply `updates` to the model in `state`, which this overwrites. Then publish and evaluate it."""
        run = self._run
        updater = run.model_updater
        state = updater.apply_updates(state, run.model_history, updates, progress.round, closed.fleet_size)
        if isinstance(updates, AggregatedUpdate) and self.privacy.max_epsilon:
            # Devices count a skipped round in their distances, so the noise buffers must advance in it too.
            state = state._replace(algorithm_state=state.algorithm_state | updates.aggregator_state)
        # A partial update has no measurement of the precision that its device needs.
        measured = [item for item in updates.contributions if FRACTION_KEY not in item.scalars]
        state, history = updater.publisher.publish_model(
            state, run.model_history, measured or updates.contributions, progress
        )
        weights = {contribution.device: contribution.weight for contribution in updates.contributions}
        reused_weights = {device: weights.pop(device) for device in closed.late_devices if device in weights}
        metrics: dict[str, float] = {"devices": len(weights)}
        if self.privacy.reports_example_count:
            metrics["examples"] = updates.example_count
        if progress.round % run.job.evaluation.every == 0 or progress.round >= run.job.rounds:
            metrics |= updater.evaluate_on_server(state.model)
        if self.privacy.max_epsilon:
            metrics["epsilon"] = progress.epsilon
        if self.privacy.settings.unit == "device":
            privacy = self._get_round_privacy()
            metrics |= {"clip": privacy.clip, "noise_multiplier": noise.compute_noise_multiplier(privacy)}
        annotations: Annotations = {
            "devices": weights,
            "reused": reused_weights,
            "clipped": updates.clipped,
            "left_out": updates.left_out,
        }
        progress = replace(_annotate_round(progress, annotations), metrics=metrics | progress.metrics)
        progress = replace(progress, fleet_size=closed.fleet_size, update_count=len(closed.entries))
        return StageResult(progress, closed.entries, (state, history))

    def _finalize_secure_phase(self, closed: ClosedStage, progress: RunProgress) -> StageResult | PhaseResult:
        """Advance the secure sum by one phase, and finalize its task if that was the last."""
        session = self._run.secure_session or SecureAggregationSession.create(closed.stage)
        if closed.has_sleeping_devices and closed.stage.kind == "train" and progress.squared_norm:
            session.predict_scale(progress.squared_norm)
        responses = {
            entry.device: payload.data for entry, payload in zip(closed.entries, closed.payloads, strict=True)
        }
        secure_sum = SecureSum()
        if session.phase == "keys":
            public_keys = self._drop_departed_devices(closed, session, responses)
            scaled, excluded = self._filter_cohort_members(closed, session, public_keys)
            progress = _annotate_round(progress, {"clipped": scaled})
            min_cohort = self.privacy.settings.min_cohort
            if excluded and closed.fleet_size - len(excluded) < min_cohort:
                error = outlier_filter.CohortTooSmallError(excluded, min_cohort)
                return PhaseResult(progress, closed.entries, None, error)
            session.excluded_devices |= excluded
            public_keys = {device: keys for device, keys in public_keys.items() if device not in excluded}
            plan = SketchPlan()
            is_declined = any(NO_RESIDUAL_KEY in entry.scalars for entry in closed.entries)
            privacy = self._get_round_privacy()
            # Noise on one round's random projection would not cancel that on another's.
            if session.task_kind == "train" and not (is_declined or privacy.gap):
                rate = _compute_participation_rate(closed, public_keys)
                plan = self._sketch_planner.plan_round(
                    self._run.state_store.read_planner_state(), progress.round, rate
                )
            pinning_devices = {entry.device for entry in closed.entries if WHOLE_LIST_KEY in entry.scalars}
            session.form_cohorts(progress.stage, public_keys, privacy, plan, pinning_devices)
        else:
            secure_sum = session.handle_responses(responses, self._get_round_privacy())
        if session.has_next_phase:
            return PhaseResult(replace(progress, kind=session.phase), closed.entries, session)
        return self._finalize_secure_sum(closed, progress, session, secure_sum)

    def _drop_departed_devices(
        self, closed: ClosedStage, session: SecureAggregationSession, public_keys: dict[str, memoryview]
    ) -> dict[str, memoryview]:
        """Return `public_keys` without the devices that have left, unless too few would remain."""
        remaining = {name: keys for name, keys in public_keys.items() if name not in closed.departed_devices}
        if len(remaining) < self.privacy.settings.min_cohort:
            return public_keys
        for device in closed.departed_devices:
            session.excluded_devices[device] = "it left before its cohort formed"
        return remaining

    def _filter_cohort_members(
        self, closed: ClosedStage, session: SecureAggregationSession, devices: Collection[str]
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Return those of `devices` that the outlier filter scales and excludes, each with its cause."""
        if session.task_kind != "train" or not self._run.job.aggregation.filter_outliers:
            return {}, {}
        health = {
            entry.device: get_health(entry.scalars) for entry in closed.entries if entry.device in devices
        }
        return outlier_filter.filter_cohort_members(health, self.privacy.settings.min_cohort)

    def _finalize_secure_sum(
        self,
        closed: ClosedStage,
        progress: RunProgress,
        session: SecureAggregationSession,
        secure_sum: SecureSum,
    ) -> StageResult | PhaseResult:
        """Finalize the task of `session`, which has ended with `secure_sum`."""
        summed_devices = set(secure_sum.devices)
        excluded = _remove_devices(session.excluded_devices, summed_devices)
        progress = _annotate_round(replace(progress, kind=session.task_kind), {"left_out": excluded})
        if summed_devices and self._run.noisy_measurements and session.task_kind in MEASUREMENT_KINDS:
            return self._finalize_noisy_sums(closed, progress, secure_sum.exact_values, len(summed_devices))
        # An abandoned evaluation is repeated only if the model cannot be exported without its result.
        if session.task_kind == "evaluate" and (
            summed_devices or not self._run.job.evaluation.anomaly_quantile
        ):
            sums = secure_sum.exact_values
            metrics = evaluation.compute_all_metrics(self._plan, sums) if summed_devices else {}
            return self._finalize_evaluation(closed, progress, metrics, len(summed_devices))
        if not summed_devices:
            measurements = self._run.noisy_measurements
            # A device pays for a release when it masks its input.
            is_charged = closed.stage.kind in ("mask", "confirm", "reveal")
            if measurements and is_charged and session.task_kind in ("statistics", "count"):
                return self._finalize_noisy_pass(closed, progress, measurements.abandon_release(progress))
            return PhaseResult(progress, closed.entries, None)
        if session.task_kind == "count":
            return StageResult(progress, closed.entries, counts=secure_sum.exact_values)
        if session.task_kind == "statistics":
            preprocessing = build_fitted_preprocessing(
                secure_sum.exact_values, self._plan, self._run.job.data
            )
            return StageResult(replace(progress, preprocessing=preprocessing), closed.entries)
        squared_norm = secure_sum.max_squared_norm if session.is_scale_predicted else session.max_squared_norm
        progress = replace(_clear_failures(progress, summed_devices), squared_norm=squared_norm or 0.0)
        secure_sum.parameters, planner_state = self._sketch_planner.decode_sum(
            self._run.state_store.read_planner_state(),
            session.bases,
            secure_sum.parameters,
            progress.round,
            _compute_participation_rate(closed, summed_devices),
        )
        return self._finalize_sum(
            closed, progress, private_aggregator.convert_secure_sum(secure_sum, planner_state)
        )


def _add_payloads(closed: ClosedStage) -> Float64Array:
    total = np.zeros(closed.stage.value_count)
    for payload in closed.payloads:
        total += unpack_sums(payload.data, len(total))
    return total


def _compute_participation_rate(closed: ClosedStage, devices: Collection[str]) -> float:
    return len(devices) / max(closed.fleet_size, len(devices), 1)


def _annotate_round(progress: RunProgress, annotations: Annotations) -> RunProgress:
    """Return `progress` with the non-empty `annotations` merged into its round record."""
    record = dict(progress.round_record)
    for key, values in annotations.items():
        if values:
            record[key] = record.get(key, {}) | values
    return replace(progress, round_record=record)


def _clear_failures(progress: RunProgress, summed_devices: set[str]) -> RunProgress:
    """Return `progress` without the failures of an earlier attempt by devices that are now in the sum."""
    record = {}
    for key, values in progress.round_record.items():
        remaining = values if key == "clipped" else _remove_devices(values, summed_devices)
        if remaining:
            record[key] = remaining
    return replace(progress, round_record=record)


def _remove_devices(values: Mapping[str, Any], devices: set[str]) -> dict[str, Any]:
    return {device: value for device, value in values.items() if device not in devices}
