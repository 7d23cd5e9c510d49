"""Executes the state machine's work items, and converts errors into outcomes."""

import glob
import math
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from edge_client.failures import CodedError, classify_errors, get_reason_code
from edge_client.privacy.secure_sum import request_whole_list
from edge_client.protocol.state_store import OutboxEntry
from edge_client.protocol.work_items import ExportResult, PreparationResult, WorkItem, WorkOutcome
from edge_client.tasks import secure_aggregation
from edge_client.tasks.description import describe_data
from edge_client.tasks.job_cache import JobCache, LoadedJob
from edge_client.tasks.job_context import DeviceConfig, JobContext
from edge_client.tasks.task_runner import TaskCancelled, TaskRunner
from fedge.algorithms import FedBN
from fedge.data.source import DataLocation
from fedge.errors import FedgeError
from fedge.log_prefix import current_job_name
from fedge.protocol.fields import sanitize_text
from fedge.protocol.messages import SECURE_AGGREGATION_PHASES
from fedge.protocol.reasons import ReasonCode


class TaskExecutor:
    """Executes one work item at a time on the calling thread. `job_data` overrides `data_location` by job."""

    def __init__(
        self,
        data_location: DataLocation | None,
        device_config: DeviceConfig,
        job_data: Mapping[str, DataLocation] = {},
    ) -> None:
        self.cancel_event = threading.Event()
        self.device_config = device_config
        self._jobs = JobCache(data_location, job_data, device_config)

    def execute(self, work: WorkItem) -> WorkOutcome:
        """Run `work`, and return its outcome, or None if `cancel_event` interrupts it."""
        try:
            job = self._jobs.load_job(work)
        except FedgeError as error:
            code = get_reason_code(error, ReasonCode.JOB_UNREADABLE)
            return PreparationResult(reason_code=code, error=str(error))
        if len(work.open_run_ids) < 2:
            return self._execute_task(job, work)
        job_name = sanitize_text(job.context.job_config.name)
        name_token = current_job_name.set(job_name)
        try:
            outcome = self._execute_task(job, work)
        finally:
            current_job_name.reset(name_token)
        if isinstance(outcome, PreparationResult) and outcome.error:
            return replace(outcome, error=f"[{job_name}] {outcome.error}")
        return outcome

    def _execute_task(self, job: LoadedJob, work: WorkItem) -> WorkOutcome:
        if "frozen" in work.blobs:
            job.context.attach_frozen_weights(work.task.blobs["frozen"], work.blobs["frozen"])
        outcome = execute_task(TaskRunner(job.context, job.dataset, work, self.cancel_event))
        if isinstance(outcome, PreparationResult) and outcome.reason_code == ReasonCode.DATA_MISMATCH:
            return replace(outcome, reason_code=_classify_data_error(job.data_location))
        return outcome


def _classify_data_error(location: DataLocation | None) -> ReasonCode:
    """Return the code for a failure to read examples from `location`."""
    if location is None:
        return ReasonCode.DATA_NOT_FOUND
    if callable(location) or (isinstance(location, str) and ".py:" in location):
        return ReasonCode.DATA_LOADER_FAILED
    if not isinstance(location, str | Path):
        return ReasonCode.DATA_MISMATCH
    path = Path(location).expanduser()
    exists = path.exists() or glob.glob(str(path), recursive=True)  # noqa: PTH207 (absolute)
    return ReasonCode.DATA_MISMATCH if exists else ReasonCode.DATA_NOT_FOUND


def execute_task(runner: TaskRunner) -> WorkOutcome:
    """Run the task of `runner`, and return its outcome, or None if it is cancelled."""
    try:
        return _dispatch_task(runner)
    except TaskCancelled:
        return None


def _dispatch_task(runner: TaskRunner) -> WorkOutcome:
    job_context = runner.job_context
    task_kind = runner.work.task.kind
    if job_context.decline_reason:
        if task_kind == "deliver":
            return ExportResult(b"", "this device declined it")
        return job_context.build_declined_result(job_context.decline_reason, 0, math.inf)
    if task_kind == "deliver":
        has_own_layers = runner.work.algorithm_state or job_context.job_config.training.fine_tune_epochs
        if isinstance(job_context.algorithm, FedBN) and not has_own_layers:
            return ExportResult(b"", "FedBN needs normalization layers that this device has trained in it")
        try:
            return ExportResult(runner.export_model())
        except FedgeError as error:
            return ExportResult(b"", str(error).rstrip("."))
    if task_kind in SECURE_AGGREGATION_PHASES:
        return secure_aggregation.handle_phase(job_context, runner.work)
    if job_context.plan.is_placeholder:
        return _apply_pinned_peers(job_context, describe_data(job_context, runner.dataset, runner.work))
    preparation = _prepare_task(runner)
    if job_context.privacy_pipeline.hides_example_count:
        preparation = replace(preparation, example_count=min(preparation.example_count, 1))
    if task_kind == "prepare" or preparation.reason_code:
        return preparation
    outcome = runner.run_training() if task_kind == "train" else runner.run_measurement()
    return _apply_pinned_peers(job_context, outcome)


def _apply_pinned_peers(job_context: JobContext, outcome: WorkOutcome) -> WorkOutcome:
    """Return `outcome`, with a request for all members' keys if the policy pins the peers of its sum."""
    is_distributed = job_context.job_config.privacy.noise == "distributed"
    if job_context.device_config.policy.peers and is_distributed and isinstance(outcome, OutboxEntry):
        return request_whole_list(outcome)
    return outcome


def _prepare_task(runner: TaskRunner) -> PreparationResult:
    """Load the trainer and the data, and return the example count or the reason for a failure."""
    job_context = runner.job_context
    job_config = job_context.job_config
    try:
        with classify_errors(ReasonCode.TRAINER_LOAD_FAILED, "The trainer"):
            needs_data = job_context.check_trainer()
        if not (needs_data or job_config.holdout or job_config.data.standardize):
            return PreparationResult(job_context.tensor_sizes, 1)
        with classify_errors(ReasonCode.DATA_MISMATCH, "Reading the data"):
            example_count = runner.count_local_examples()
        if not job_context.plan.is_separable and runner.work.task.kind == "prepare":
            job_context.check_memory(example_count)
    except CodedError as error:
        return PreparationResult(job_context.tensor_sizes, 0, error.code, str(error))
    reason_code = ReasonCode.NONE if example_count else ReasonCode.NO_EXAMPLES
    return PreparationResult(job_context.tensor_sizes, example_count, reason_code)
