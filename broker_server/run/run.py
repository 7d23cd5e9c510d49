"""A run: the model and the progress of one job, which advance as its stages are committed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from broker_server.aggregation.secure_aggregation import SecureAggregationSession
from broker_server.run.noisy_measurements import list_evaluated_rounds
from broker_server.run.output_files import (
    BEST_MODEL_FILE,
    MODEL_FILE,
)
from broker_server.run.state_store import RunProgress, ServerState
from broker_server.run.stored_run import StoredRun
from broker_server.stage.journal import JournalEntry
from broker_server.stage.model_history import ModelHistory
from broker_server.stage.stage import Stage
from fedge.algorithms.fedavg import Float64Array
from fedge.metrics.names import get_threshold_key, select_numbers
from fedge.privacy.measurement.mechanism import NoisySums


@dataclass(frozen=True)
class StageResult:
    """The outcome of a stage whose task is complete."""

    progress: RunProgress  # The stage's progress, with its metrics added.
    entries: Sequence[JournalEntry]
    trained: tuple[ServerState, ModelHistory] | None = None  # Set by a training stage.
    scored_device_count: int = 0  # Set by an evaluation.
    counts: Float64Array | None = None  # Set by a "count" stage.
    noisy_sums: NoisySums | None = None  # This replaces `counts` under differential privacy.


@dataclass(frozen=True)
class PhaseResult:
    """The outcome of a secure-aggregation phase that has not produced a sum."""

    progress: RunProgress  # Its `kind` is that of the next stage.
    entries: Sequence[JournalEntry]
    secure_session: SecureAggregationSession | None  # None if the task is repeated from its start.
    error: Exception | None = None  # This is raised after the commit, so that a restart repeats the task.


class Run(StoredRun):
    """Builds each stage of a stored run, and commits its result."""

    def build_stage(self) -> Stage:
        """Return the open stage. That of a finished run only waits until devices have their models."""
        stage = self._build_exact_stage()
        return (
            self.noisy_measurements.attach_query(stage, self.progress) if self.noisy_measurements else stage
        )

    def _build_exact_stage(self) -> Stage:
        progress = self.progress
        if self.is_finished:
            return self._stage_builder.build_stage("deliver", progress, None, None)
        if progress.scoring_baseline and self.baseline:
            history = self.baseline[0] if progress.kind == "evaluate" else None
            return self._stage_builder.build_stage(
                progress.kind, progress, history, self.secure_session, preprocessing=self.baseline[1]
            )
        model_history = self.model_history if progress.kind in ("train", "evaluate") else None
        tolerance_percent = 0
        if progress.kind == "train":
            tolerance_percent = self.model_updater.publisher.choose_upload_tolerance(progress)
        return self._stage_builder.build_stage(
            progress.kind, progress, model_history, self.secure_session, tolerance_percent
        )

    def commit_baseline(self, start_index: int, model_id: bytes | None) -> None:
        """Store the length of the deployment log, and make the first stage score any model `model_id`.

        The caller must then set `baseline` to that model and its preprocessing.
        """
        progress = self.progress
        if model_id is not None:
            progress = replace(progress, kind="evaluate", scoring_baseline=True, baseline_id=model_id.hex())
        with self.state_store.transaction():
            self.state_store.set_metadata(deployment_start=start_index)
            self.state_store.write_progress(progress)
        self.progress = progress

    def record_selections(self, selection_counts: Iterable[tuple[str, int]]) -> None:
        """Durably mark each device in `selection_counts` as selected, with its new count."""
        with self.state_store.transaction():
            self.state_store.record_selections(selection_counts)

    def commit_stage(self, result: StageResult) -> dict[str, Any]:
        """Commit `result` and move to the next stage. Return the round's metrics if it has ended, else {}."""
        store = self.state_store
        progress = result.progress
        model = result.trained[0].model if result.trained else self.read_weights()
        model_history = result.trained[1] if result.trained else self.model_history
        self._unload_model(model_history)
        next_progress, metrics = self._compute_next_progress(progress)
        is_best = next_progress.best_metrics and next_progress.best_metrics is not progress.best_metrics
        metrics_line = msgspec.json.encode(metrics)
        record_line = msgspec.json.encode({"round": progress.round, **progress.round_record})
        # In buffered rounds, a device that is still training stays selected for the next round.
        keeps_selections = (
            self.job.round.mode == "buffered" and progress.kind == next_progress.kind == "train"
        )

        with store.transaction():
            store.record_committed_updates(result.entries)
            if not keeps_selections:
                store.clear_selections()
            if result.trained:
                store.write_server_state(*result.trained)
            if metrics:
                store.add_round(progress.round, metrics_line, record_line)
            if is_best:
                store.write_best_model(model)
            store.write_secure_session(None)
            store.write_progress(next_progress)
        self.progress = next_progress
        self.model_history = model_history
        self.secure_session = None

        if progress.kind == "statistics":
            self._apply_preprocessing()
        self._reject_model_if_worse()
        model_files = []
        has_threshold = next_progress.anomaly_threshold is not None
        # A noisy evaluation raises the epsilon in the model's metadata.
        is_changed = result.trained or progress.kind == "statistics" or has_threshold or progress.epsilon
        if is_changed and not self.starting_model.rejection_reason:
            model_files.append(MODEL_FILE)
        if is_best:
            model_files.append(BEST_MODEL_FILE)
        self._artifacts.update_model(model, next_progress, *model_files)
        if self.is_finished:
            self.flush_models()
        if metrics:
            self._artifacts.append_round(metrics_line, record_line)
        return metrics

    def commit_phase(self, result: PhaseResult) -> None:
        """Commit `result` and move to the next stage. Then raise the result's error, if it has one."""
        next_progress = replace(result.progress, stage=result.progress.stage + 1)
        with self.state_store.transaction():
            self.state_store.record_committed_updates(result.entries)
            self.state_store.clear_selections()
            self.state_store.write_secure_session(result.secure_session)
            self.state_store.write_progress(next_progress)
        self.progress = next_progress
        self.secure_session = result.secure_session
        if self.is_finished:
            self.flush_models()
        self._reject_model_if_worse()
        if result.error:
            raise result.error

    def commit_progress(self, progress: RunProgress) -> None:
        """Store `progress`, which ends the run or its delivery, without committing the open stage.

        The stage keeps its journal, so a run that is given more time still counts those updates.
        """
        with self.state_store.transaction():
            self.state_store.clear_selections()
            self.state_store.write_progress(progress)
        self.progress = progress
        self.flush_models()
        self._reject_model_if_worse()

    def write_due_models(self) -> None:
        """Write any model files that lag. Call it regularly, since a stalled run commits no stage."""
        self._artifacts.write_due_models()

    def flush_models(self) -> None:
        """Bring the model files up to date. Call it before closing an unfinished run."""
        self._artifacts.flush_models()

    def _compute_next_progress(self, progress: RunProgress) -> tuple[RunProgress, dict[str, Any]]:
        """Return the progress of the stage after `progress`, and the round's metrics if it has ended."""
        next_progress = replace(progress, kind="train", stage=progress.stage + 1, delivered=False)
        if progress.kind == "statistics":
            return next_progress, {}
        if progress.scoring_start or progress.scoring_baseline:
            return self.starting_model.record_holdout_scores(next_progress), {}
        if progress.kind == "train" and self._needs_holdout_evaluation(progress):
            return replace(next_progress, kind="evaluate", anomaly_threshold=None), {}

        metrics = {"round": progress.round, **progress.metrics}
        if "epsilon" in metrics and self._lineage:
            metrics["run_epsilon"] = metrics.pop("epsilon")
            if self.inherited_privacy.epsilon is not None:
                metrics["epsilon"] = metrics["run_epsilon"] + self.inherited_privacy.epsilon
        best_metrics = progress.best_metrics
        if self.early_stopping.replaces_best(metrics, best_metrics):
            best_metrics = select_numbers(metrics)
        next_progress = replace(
            next_progress,
            round=progress.round + 1,
            metrics={},
            round_record={},
            best_metrics=best_metrics,
            anomaly_threshold=metrics.get(get_threshold_key(self.job.evaluation)),
            stop_reason=self.early_stopping.get_stop_reason(best_metrics, progress.round),
        )
        return next_progress, metrics

    def _needs_holdout_evaluation(self, progress: RunProgress) -> bool:
        job = self.job
        if not job.evaluation.holdout or self._is_time_limit_reached(progress):
            return False
        if job.privacy.unit:
            return progress.round in list_evaluated_rounds(job)
        # Waiting for devices' scores would stall buffered rounds, so those evaluate only the last round.
        is_scheduled = job.round.mode != "buffered" and progress.round % job.evaluation.every == 0
        return is_scheduled or progress.round >= job.rounds
