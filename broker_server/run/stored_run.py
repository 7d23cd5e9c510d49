"""Starts or resumes a run, and derives its output files from its stored state."""

import logging
import math
import os
import zlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import msgspec
from msgspec.structs import replace

from broker_server.aggregation.secure_aggregation import SecureAggregationSession
from broker_server.common.database import Database
from broker_server.run import consistency_checks, initialization, privacy_summary
from broker_server.run.artifact_writer import ArtifactWriter
from broker_server.run.early_stopping import EarlyStopping
from broker_server.run.initialization import InitialModel
from broker_server.run.lineage import Ancestor, compose_privacy, describe_lineage
from broker_server.run.model_updater import ModelUpdater
from broker_server.run.noisy_measurements import NoisyMeasurements
from broker_server.run.output_files import (
    BEST_MODEL_FILE,
    MODEL_FILE,
    PLAN_FILE,
    REJECTED_MODEL_FILE,
)
from broker_server.run.stage_builder import StageBuilder
from broker_server.run.starting_model import StartingModel
from broker_server.run.state_store import RunProgress, RunStateStore, ServerState
from broker_server.stage.journal import Journal
from broker_server.stage.model_history import ModelHistory
from fedge.job import Job
from fedge.job_spec import EVALUATION_SHARE
from fedge.metrics.names import get_threshold_key
from fedge.model.layout import Vector
from fedge.model.onnx_export import Preprocessing
from fedge.model.plan import Plan
from fedge.storage import DirectoryDisk, Disk

log = logging.getLogger(__name__)


class StoredRun:
    """The committed state of a run. The state store is authoritative, and the other files derive from it."""

    is_training = True  # Only such a run deploys a model.
    model_updater: ModelUpdater
    early_stopping: EarlyStopping
    starting_model: StartingModel
    noisy_measurements: NoisyMeasurements | None
    progress: RunProgress
    model_history: ModelHistory
    _lineage: tuple[Ancestor, ...]

    def __init__(
        self, job: Job, database: Database, disk: Disk, load_initial_model: Callable[[], InitialModel]
    ) -> None:
        """Resume the run in `database` and `disk`, or start one from `load_initial_model()`.

        Raise FedgeError if the stored run is corrupt, or has updates and belongs to a different job.
        """
        load_initial_model = cache(load_initial_model)
        self.disk = disk
        self.secure_session: SecureAggregationSession | None = None
        self.deployment_message = ""  # Whether the finished run has deployed its model, and why.
        self.baseline: tuple[ModelHistory, Preprocessing] | None = None  # See `commit_baseline`.
        self.state_store = RunStateStore(database, partial(consistency_checks.validate_version_1, disk=disk))
        consistency_checks.check_not_rolled_back(self.state_store, disk)
        self.resumed = bool(self.state_store.get_metadata("id"))
        if self.resumed:
            self._set_job(privacy_summary.keep_stored_mechanism(job, self.state_store))
            try:
                self._resume_run(load_initial_model)
            except initialization.ChangedJobError:
                if consistency_checks.has_updates(self.state_store, disk):
                    raise
                self.resumed = False
        if not self.resumed:
            self._set_job(job)
            self._start_run(load_initial_model())
        load_initial_model.cache_clear()

        if self.noisy_measurements and (
            error := self.noisy_measurements.find_error(self.progress.statistics)
        ):
            raise error  # The passes are not repeated, since their budget is spent.
        job = self.job
        self.id: bytes = self.state_store.get_metadata("id")
        self.inherited_privacy = compose_privacy(
            self._lineage, Ancestor.create(job.resolved_privacy, job.data)
        )
        plan = self.model_updater.plan
        plan_bytes = bytes(disk.read(PLAN_FILE))
        plan_checksum = self.state_store.get_metadata("plan_checksum")
        self._stage_builder = StageBuilder(job, self.id, plan, plan_bytes)
        self.plan_blobs = self._stage_builder.plan_blobs
        self._artifacts = ArtifactWriter(disk, plan, plan_checksum, job, self._lineage)
        self._write_all_artifacts()
        if not self.is_finished:
            lines = privacy_summary.describe_privacy(job, plan, plan_bytes, self.inherited_privacy.summary)
            log.info("%s", "\n".join(lines))

    @property
    def log_name(self) -> str:
        """The name that precedes the run's log messages on a standing server."""
        return self.job.name

    @property
    def total_epsilon(self) -> float | None:
        """The epsilon spent by this run and its ancestors, or None if an ancestor had no guarantee."""
        inherited_epsilon = self.inherited_privacy.epsilon
        return None if inherited_epsilon is None else inherited_epsilon + self.progress.epsilon

    @property
    def lineage(self) -> tuple[Ancestor, ...]:
        """The runs that have trained the model, ending with this one, which has no name."""
        return *self._lineage, Ancestor.create(
            self.job.resolved_privacy, self.job.data, self.progress.epsilon
        )

    @property
    def is_finished(self) -> bool:
        """Whether the run has no more rounds to train. Its final model may still be undelivered."""
        progress = self.progress
        if progress.round > self.job.rounds or progress.stop_reason:
            return True
        # The time limit ends neither a secure sum in progress nor a run that has no trained model.
        has_trained_model = progress.trained_round_count > 0 or progress.scoring_start
        return has_trained_model and not self.secure_session and self._is_time_limit_reached(progress)

    def describe_settings(self) -> dict[str, Any]:
        """Return `settings` with the plan's loss, since a stored plan or an imported model brings its own."""
        return self.settings | {"model": self.settings["model"] | {"loss": self.model_updater.plan.loss}}

    def read_server_state(self) -> ServerState:
        """Read the committed state from the store. It takes no memory between two calls."""
        return self.state_store.read_server_state(self.model_updater.plan.layout.size)

    def read_weights(self) -> Vector:
        """Read the `model` of `read_server_state`, without the algorithm's state."""
        return self.state_store.read_published_vector()[: self.model_updater.plan.layout.size]

    def read_final_weights(self) -> Vector:
        """Return the weights in model.safetensors: the trained ones, or the starting ones if better."""
        starting_model = self.starting_model
        return starting_model.read_weights() if starting_model.rejection_reason else self.read_weights()

    def _unload_model(self, history: ModelHistory) -> None:
        if isinstance(self.disk, DirectoryDisk):  # Simulated devices share the server's copy.
            history.unload_deltas(self.state_store.read_delta)
            history.unload_model()

    def _is_time_limit_reached(self, progress: RunProgress) -> bool:
        return progress.elapsed_seconds >= (self.job.time_limit or math.inf)

    def _reject_model_if_worse(self) -> None:
        """Keep the starting model if the run has finished with a worse model than `--from` gave it."""
        starting_model = self.starting_model
        if not (self.is_finished and starting_model.exists):
            return
        weights = self.read_weights()
        if starting_model.reject_if_worse(weights, self.progress):
            threshold = starting_model.compute_scores(self.progress).get(
                get_threshold_key(self.job.evaluation)
            )
            starting_progress = replace(self.progress, round=1, metrics={}, anomaly_threshold=threshold)
            self._artifacts.write_model(weights, self.progress, REJECTED_MODEL_FILE)
            self._artifacts.write_model(starting_model.read_weights(), starting_progress, MODEL_FILE)

    def _set_job(self, job: Job) -> None:
        self.job = job
        self.settings = job.get_effective_settings()

    def _set_plan(self, plan: Plan, lineage: tuple[Ancestor, ...]) -> None:
        self._lineage = lineage
        self.model_updater = ModelUpdater(self.job, plan)
        self.early_stopping = self._create_early_stopping(plan)
        has_share = self.job.resolved_privacy.measurement_share
        self.noisy_measurements = self._create_noisy_measurements(plan) if has_share else None
        self.starting_model = StartingModel(
            bool(lineage), self.state_store, self.model_updater, self.early_stopping
        )

    def _start_run(self, initial: InitialModel) -> None:
        """Replace whatever is stored with a new run that starts from `initial`."""
        if initial.preprocessing:  # The statistics are known, so only evaluations need a share of the budget.
            self._set_measurement_share(EVALUATION_SHARE if self.job.evaluation.holdout else 0)
        job = self.job
        store = self.state_store
        lineage = initial.lineage if isinstance(initial, initialization.StoredInitialModel) else ()
        self._set_plan(initial.plan, lineage)
        server_state, self.model_history = self.model_updater.publisher.publish_initial_model(
            initial.weights, initial.seeds, bool(self._lineage)
        )
        self._unload_model(self.model_history)
        preprocessing = initial.preprocessing or self.model_updater.compute_initial_preprocessing()
        self.model_updater.load_data(preprocessing)  # An invalid file fails here, before anything is stored.
        progress = RunProgress("train" if preprocessing else "statistics", preprocessing=preprocessing)
        if self.noisy_measurements and not preprocessing:
            estimate = self.noisy_measurements.start_statistics()
            progress = replace(progress, statistics=estimate)
            if not estimate.next_pass:  # Every feature is categorical.
                progress = replace(self.noisy_measurements.finish_statistics(progress), kind="train")
        if self._lineage:
            progress = replace(
                progress, best_metrics=self.starting_model.compute_scores(progress, initial.weights)
            )
            if job.evaluation.holdout:
                progress = replace(progress, kind="evaluate", scoring_start=True)
        self.progress = progress

        with store.transaction():
            store.clear()
        Journal(self.disk, 0)  # Opening a journal deletes all others.
        self.disk.remove(BEST_MODEL_FILE)
        plan_bytes = initial.plan.to_bytes()
        self.disk.write(PLAN_FILE, plan_bytes)
        with store.transaction():
            store.set_metadata(
                id=os.urandom(8),
                settings=msgspec.json.encode(self.settings),
                source=initialization.compute_source_digest(job),
                yardstick=self.early_stopping.criterion_key,
                plan_checksum=zlib.crc32(plan_bytes),
            )
            if self._lineage:
                store.set_metadata(lineage=msgspec.json.encode(self._lineage))
                store.write_starting_model(initial.weights)
            if progress.best_metrics:
                store.write_best_model(initial.weights)
            store.write_server_state(server_state, self.model_history)
            store.write_progress(progress)

    def _set_measurement_share(self, share: float) -> None:
        """Replace the job's default share of the privacy budget for statistics and scores."""
        privacy = self.job.privacy
        if privacy.unit and (privacy.measurement_share is msgspec.UNSET or not share):
            self._set_job(self.job.replace_tables(privacy=replace(privacy, measurement_share=share)))

    def _create_noisy_measurements(self, plan: Plan) -> NoisyMeasurements:
        return NoisyMeasurements(self.job, plan, bool(self._lineage))

    def _create_early_stopping(self, plan: Plan) -> EarlyStopping:
        return EarlyStopping(self.job, plan)

    def _resume_run(self, load_initial_model: Callable[[], InitialModel]) -> None:
        """Load the stored run. Raise ChangedJobError if the job's settings or model no longer match it."""
        store = self.state_store
        self.progress = store.read_progress()
        Journal(self.disk, self.progress.stage).verify_collector_files()  # This precedes every write.
        plan, plan_bytes = consistency_checks.read_plan(self.disk, store.get_metadata("plan_checksum"))
        stored_settings = msgspec.json.decode(store.get_metadata("settings"))
        self._set_measurement_share(stored_settings["privacy"].get("measurement_share", 0))
        initialization.check_job_unchanged(stored_settings, self.settings)
        is_source_changed = initialization.compute_source_digest(self.job) != store.get_metadata("source")
        if is_source_changed and load_initial_model().plan.to_bytes() != plan_bytes:
            raise initialization.ChangedJobError(self.job.name, "model.source now gives another model")
        lineage = msgspec.json.decode(store.get_metadata("lineage") or "[]", type=tuple[Ancestor, ...])
        self._set_plan(plan, lineage)
        self._reapply_early_stopping()
        self.secure_session = store.read_secure_session()
        self.model_history = store.read_model_history(self.model_updater.tensor_sizes)
        self._unload_model(self.model_history)

    def _reapply_early_stopping(self) -> None:
        """Update the best metrics and the stop reason, since the job's stopping criteria may have changed."""
        store = self.state_store
        stored_progress = self.progress
        is_same_criterion = store.get_metadata("yardstick") == self.early_stopping.criterion_key
        best_metrics = stored_progress.best_metrics if is_same_criterion else {}
        starting_model = store.read_starting_model() if self._lineage and not best_metrics else None
        if starting_model is not None:
            self.model_updater.load_data(stored_progress.preprocessing)
            best_metrics = self.starting_model.compute_scores(stored_progress, starting_model)
        stop_reason = stored_progress.stop_reason
        if not stored_progress.privacy_budget_exhausted:
            stop_reason = self.early_stopping.get_stop_reason(best_metrics, stored_progress.round - 1)
        self.progress = replace(stored_progress, best_metrics=best_metrics, stop_reason=stop_reason)
        if self.progress != stored_progress or starting_model is not None or not best_metrics:
            with store.transaction():
                store.set_metadata(yardstick=self.early_stopping.criterion_key)
                if best_metrics and starting_model is not None:
                    store.write_best_model(starting_model)
                store.write_progress(self.progress)

    def _write_all_artifacts(self) -> None:
        """Write every derived file from the state store, which repairs any that a crash has left behind."""
        settings = self.describe_settings()
        if self.inherited_privacy.summary:
            settings["lineage"] = describe_lineage(self._lineage, self.inherited_privacy)
        self._artifacts.write_settings(settings)
        self._artifacts.write_rounds(self.state_store.read_rounds())
        self._apply_preprocessing()
        self._reject_model_if_worse()
        if not self.starting_model.rejection_reason:
            self._artifacts.write_model(self.read_weights(), self.progress, MODEL_FILE)
            self.disk.remove(REJECTED_MODEL_FILE)
        if self.progress.best_metrics:
            self._artifacts.write_model(self.state_store.read_best_model(), self.progress, BEST_MODEL_FILE)

    def _apply_preprocessing(self) -> None:
        """Write the run's preprocessing, apply it to the server's data, and offer it to devices."""
        preprocessing = self.progress.preprocessing
        self._artifacts.write_preprocessing(preprocessing)
        if preprocessing:
            self.model_updater.load_data(preprocessing)
            self._stage_builder.set_data_blobs(preprocessing, self.model_updater.shared_data)
