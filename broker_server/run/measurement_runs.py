"""The runs of `fedge evaluate` and `fedge describe`, which train and deploy nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace as replace_fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from broker_server.common.database import Database
from broker_server.run import initialization
from broker_server.run.early_stopping import EarlyStopping
from broker_server.run.initialization import InitialModel
from broker_server.run.lineage import Ancestor
from broker_server.run.noisy_description import NoisyDescription
from broker_server.run.noisy_measurements import NoisyEvaluation, NoisyMeasurements
from broker_server.run.run import PhaseResult, Run, StageResult
from broker_server.run.starting_model import COST_METRICS
from broker_server.run.state_store import RunProgress
from broker_server.stage.stage import Stage
from fedge.algorithms import FedBN
from fedge.data.description import DescriptionSchema, build_reading_settings
from fedge.errors import FedgeError
from fedge.job import ClientJobConfig, Job
from fedge.model.plan import Plan
from fedge.settings import Aggregation, Data
from fedge.storage import DirectoryDisk, Disk

RESULT_FILE = "result.json"
_RESULT_RECORDS = ("scores", "left_out")


class MeasurementRun(Run, ABC):
    """Asks every device of the job's fleet, and writes `RESULT_FILE` once it is finished."""

    is_training = False

    def __init__(
        self, job: Job, database: Database, disk: Disk, load_initial_model: Callable[[], InitialModel]
    ) -> None:
        whole_fleet = replace(job.round, devices=None, fraction=None, spare=0, selection="fair")
        synchronous_round = replace(whole_fleet, mode="synchronous", concurrency=None)
        job = job.replace_tables(round=synchronous_round, time_limit=None)  # These leave the digest as it is.
        if job.privacy.unit:  # Nothing is trained, so the devices' measurements get the whole budget.
            share = 1.0 if self._asks_devices(job) else 0.0
            job = job.replace_tables(privacy=replace(job.privacy, measurement_share=share))
        super().__init__(job, database, disk, load_initial_model)

    @property
    def log_name(self) -> str:
        """The name of the run's queue entry, since the job itself may be running too."""
        return self.disk.path.name if isinstance(self.disk, DirectoryDisk) else self.job.name

    def commit_stage(self, result: StageResult) -> dict[str, Any]:
        """Commit `result`, which ends the run unless it holds the moments that precede the counts."""
        progress = result.progress
        is_first_pass = progress.kind == "statistics"
        next_progress = replace(progress, kind="count") if is_first_pass else self._write_result(result)
        self.commit_phase(PhaseResult(next_progress, result.entries, None))
        if is_first_pass:
            self._apply_preprocessing()
        return {}

    def _write_result(self, result: StageResult) -> RunProgress:
        """Write `RESULT_FILE`, and return the progress of the finished run."""
        values = self._build_result(result)
        if self.noisy_measurements:
            run = Ancestor.create(
                self.job.resolved_privacy, self.job.make_client_config(b"").data, result.progress.epsilon
            )
            values |= {"privacy": {"unit": run.unit_name, "epsilon": run.epsilon, "delta": run.delta}}
        self.disk.write(RESULT_FILE, msgspec.json.encode(values))
        return replace(result.progress, round=self.job.rounds + 1, delivered=True)

    def _reject_model_if_worse(self) -> None:
        pass

    def _set_measurement_share(self, share: float) -> None:
        pass

    @staticmethod
    def _asks_devices(job: Job) -> bool:
        """Return whether devices measure their data for the private `job`."""
        return bool(job.evaluation.holdout or not job.evaluation.data)

    @abstractmethod
    def _build_result(self, result: StageResult) -> dict[str, Any]:
        """Return the run's result as JSON values, given the `result` of its last stage."""


class EvaluationRun(MeasurementRun):
    """Scores the starting model on each device's holdout set, or without one on all of its examples."""

    def __init__(
        self, job: Job, database: Database, disk: Disk, load_initial_model: Callable[[], InitialModel]
    ) -> None:
        super().__init__(job, database, disk, load_initial_model)
        if not self.model_updater.plan.evaluation_graph:
            raise FedgeError("This model has no compiled graph to evaluate it with. Set evaluation.holdout.")
        if job.privacy.unit and not self.noisy_measurements:  # The server's own file costs no budget.
            self.commit_progress(self._write_result(StageResult(self.progress, ())))
        elif self.progress.kind == "train":
            self.commit_progress(replace(self.progress, kind="evaluate"))

    def _create_noisy_measurements(self, plan: Plan) -> NoisyMeasurements:
        return NoisyEvaluation(self.job, plan, has_starting_model=True)

    def _create_early_stopping(self, plan: Plan) -> EarlyStopping:
        """Return an instance that accepts the job's metrics even if the job names no examples for them."""
        evaluation = replace(self.job.evaluation, holdout=0.5, metric=None, target=None, patience=None)
        return EarlyStopping(self.job.replace_tables(evaluation=evaluation), plan)

    def _build_result(self, result: StageResult) -> dict[str, Any]:
        progress = result.progress
        scores = {name: value for name, value in progress.metrics.items() if name not in COST_METRICS}
        records = {key: value for key, value in progress.round_record.items() if key in _RESULT_RECORDS}
        server_scores = self.model_updater.evaluate_on_server(self.read_weights())
        return {"devices": result.scored_device_count, **server_scores, **scores, **records}


class _DescriptionJob(Job, frozen=True):
    """A job whose server only standardizes the numeric columns that devices read with `reading_settings`."""

    reading_settings: Data = msgspec.field(default_factory=Data)

    def make_client_config(self, run_id: bytes) -> ClientJobConfig:
        return replace(super().make_client_config(run_id), data=self.reading_settings)


class DescriptionRun(MeasurementRun):
    """Collects the moments of the devices' columns, and then their counts. Its plan is a placeholder."""

    def __init__(
        self, job: Job, database: Database, disk: Disk, load_initial_model: Callable[[], InitialModel]
    ) -> None:
        self._reading_settings = build_reading_settings(job.data, job.model)
        description_job = _DescriptionJob(
            name=job.name,
            rounds=1,
            data=Data(standardize=True),
            round=job.round,
            aggregation=Aggregation(filter_outliers=False),
            privacy=job.privacy,
            fleet=job.fleet,
            reading_settings=self._reading_settings,
        )
        super().__init__(description_job, database, disk, load_initial_model)

    @property
    def schema(self) -> DescriptionSchema:
        """The columns that devices report on."""
        return DescriptionSchema(self._reading_settings, self.model_updater.plan.input_shape[0])

    def build_stage(self) -> Stage:
        """Return the open stage, with the number of counts that it expects."""
        return replace_fields(super().build_stage(), count_size=self.schema.count_size)

    def _create_noisy_measurements(self, plan: Plan) -> NoisyMeasurements:
        return NoisyDescription(self.job, plan, self.schema)

    def _build_result(self, result: StageResult) -> dict[str, Any]:
        if isinstance(self.noisy_measurements, NoisyDescription):
            assert result.progress.statistics and result.noisy_sums
            report = self.noisy_measurements.build_report(result.progress.statistics, result.noisy_sums)
            return {"devices": result.scored_device_count, **report}
        assert result.counts is not None
        assert result.progress.preprocessing
        return self.schema.build_report(result.counts, result.progress.preprocessing)


def load_run_model(kind: str, job: Job, start_from: Path | None) -> InitialModel:
    """Return the model that a run of `kind` starts from. Raise FedgeError if `job` allows no such run."""
    if kind == "describe":
        schema = DescriptionSchema.create(job.data, job.model)
        return InitialModel(Plan.create_placeholder(schema.numeric_count), np.zeros(1, np.float32))
    if kind == "evaluate":
        _check_can_evaluate(job)
    return initialization.load_initial_model(job, start_from)


def _check_can_evaluate(job: Job) -> None:
    """Raise FedgeError if `fedge evaluate` cannot score the model of `job`."""
    if isinstance(job.make_algorithm(), FedBN):
        raise FedgeError(
            "Under FedBN each device keeps its normalization layers for the run alone, so a stored model "
            "cannot be scored. Use the scores in the run's metrics.jsonl."
        )


RUN_CLASSES: dict[str, type[Run]] = {"train": Run, "evaluate": EvaluationRun, "describe": DescriptionRun}
