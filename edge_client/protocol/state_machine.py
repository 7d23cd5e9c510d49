"""The device's state machine. It takes events and the time, and queues actions for `take_actions`."""

import logging
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from edge_client.protocol.actions import Action, DeviceEvent
from edge_client.protocol.deliveries import Deliveries
from edge_client.protocol.device_session import DeviceSession
from edge_client.protocol.downloads import Downloads
from edge_client.protocol.model_cache import ModelCache
from edge_client.protocol.model_files import ModelFiles
from edge_client.protocol.model_store import ModelStore
from edge_client.protocol.open_runs import OpenRun, OpenRuns
from edge_client.protocol.state_store import OutboxEntry
from edge_client.protocol.work_items import (
    ExportResult,
    LimitTraining,
    PreparationResult,
    WorkItem,
    WorkOutcome,
)
from fedge.protocol.fields import sanitize_text
from fedge.protocol.invite import Invite
from fedge.protocol.limits import POLL_INTERVAL_SECONDS
from fedge.protocol.manifest import DELIVERY_STAGE
from fedge.protocol.messages import (
    BlobUnavailable,
    CheckIn,
    Chunk,
    DownlinkMessage,
    FinishRequest,
    ManifestMessage,
    Receipt,
    SleepAdvice,
    Task,
    TaskMessage,
    Verdict,
    Wait,
)
from fedge.protocol.reasons import ReasonCode
from fedge.protocol.task_encoding import TaskDecoder
from fedge.storage import Disk

DOWNLOAD_HEARTBEAT_INTERVAL_SECONDS = 10.0  # A slow window must not make the device seem offline.

log = logging.getLogger(__name__)


class DeviceStateMachine(DeviceSession):
    """The device's side of the protocol. It uses no network, thread or clock."""

    def __init__(
        self,
        invite: Invite,
        disk: Disk,
        rng: random.Random,
        create_model_cache: Callable[[Disk, Sequence[int]], ModelCache] = ModelCache,
        intern_blob: Callable[[bytes], bytes] = bytes,
        budget_disk: Disk | None = None,
        wake_period_seconds: int | None = None,
        models: ModelStore | None = None,
    ) -> None:
        """Load the state for `invite` from `disk`, and the privacy budget from `budget_disk`.

        `intern_blob` lets simulated devices share one copy of each blob. `wake_period_seconds` is sent in
        each `CheckIn`. `models` is on `disk` by default.
        """
        self._wake_period_seconds = wake_period_seconds
        super().__init__(invite, disk, rng, budget_disk)
        self._runs = OpenRuns(
            self.store, partial(Downloads, self.store, create_model_cache, intern_blob, self._sizer)
        )
        self._downloads: Downloads | None = None  # Those of the last task's run. All others are suspended.
        self._task_decoder = TaskDecoder()
        self._running_work: WorkItem | None = None
        self._has_reported_busy = False  # In the last check-in.
        self._deliveries = Deliveries(models or ModelStore(disk, ModelFiles(disk)))
        self._preparation_error: str | None = None  # It becomes an event if no other run has a task.

    @property
    def next_deadline(self) -> float:
        """The time at which the driver must next call `handle_timer`."""
        return min(self._timer.deadline, self._get_retry_time())

    @property
    def is_working(self) -> bool:
        """Whether a work item awaits its outcome."""
        return bool(self._running_work)

    @property
    def is_busy(self) -> bool:
        """Whether a work item awaits its outcome, or an update awaits its receipt."""
        return bool(self._running_work or self._uploads.offer)

    @property
    def is_transferring(self) -> bool:
        """Whether an update awaits its receipt, or a download is incomplete."""
        return bool(self._uploads.offer or self._pending_task or self._awaits_chunks)

    @property
    def _awaits_chunks(self) -> bool:
        return bool(self._downloads and self._downloads.pending_chunks)

    def take_actions(self) -> list[Action]:
        """Remove and return the actions that the driver must perform, oldest first."""
        actions = self._actions + self._deliveries.take_actions()
        self._actions = []
        return actions

    def handle_connected(self, now: float) -> None:
        """Send the device's status over a new connection."""
        self._sizer.record_connected(self.is_transferring)
        self._send_status(now)

    def handle_timer(self, now: float) -> None:
        """Retry a failed preparation, and send the status, if their deadlines are at or before `now`."""
        self._retry_preparation(now)
        if now >= self._timer.deadline:
            self._repeat_status(now)
            self._timer.start_retry_timer(now, is_enrolled=not self.store.identity.enrollment_request)

    def handle_outcome(self, outcome: WorkOutcome, now: float) -> None:
        """Process the `outcome` of the running work item, which is None if that was cancelled."""
        work = self._running_work
        assert work
        self._running_work = None
        run = self._runs.by_id.get(work.task.run_id)  # It is None if the run has closed meanwhile.
        match outcome:
            case OutboxEntry():
                self.reporter.task_error = "".join(work.error_messages[-1:])
                self.channel.link.is_idle = False
                model_id = run.downloads.model_id if run else b""
                request, upload_seconds = self._uploads.start_upload(outcome, model_id)
                self._send_request(request, now, upload_seconds)
                return
            case PreparationResult() if run:
                if not self._record_preparation(run, work, outcome, now):
                    return
            case ExportResult():
                self._deliveries.store_export(work, outcome)
                if self._deliveries.are_jobs_done:  # The server needs no status of a finished run.
                    self._send_request(self._build_check_in(work.task.run_id), now)
                    return
        self._send_status(now)

    def _handle_response(self, message: DownlinkMessage, now: float) -> None:
        match message.response:
            case TaskMessage() as task_message:
                self._retain_runs(task_message.open_run_ids)
                if task := self._task_decoder.decode_task(task_message):
                    self._handle_task(task, now, is_push=not message.request_sequence)
                else:  # The response to a check-in contains the task's inputs.
                    self._check_in_again(now)
            case Wait(seconds, is_job_done, open_run_ids=open_run_ids):
                self._retain_runs(open_run_ids)
                self._pending_task = None
                if is_job_done:
                    self._actions.append(DeviceEvent("done"))
                elif self._runs.run_ids and not self.is_busy:
                    self._report_if_unable()
                self._advance_task(now, seconds)
            case ManifestMessage() as manifest_message:
                self._deliveries.handle_manifest(manifest_message)
                if self._pending_task and self._pending_task.kind == "deliver":
                    self._pending_task = None
                self._check_in_again(now)
            case FinishRequest() as finish if work := self._running_work:
                if (work.task.run_id, work.task.kind) == (finish.run_id, "train"):
                    self._actions.append(LimitTraining(work, finish))
            case SleepAdvice() as advice if not (self.is_working or self.is_transferring):
                self._actions.append(advice)
            case Chunk() as chunk if self._downloads and self._downloads.add_chunk(chunk):
                self._continue_download(len(chunk.data), now)
            case BlobUnavailable(digest) if self._downloads and self._downloads.cancel_download(digest):
                self._pending_task = None
                self._send_status(now)
            case Receipt() as receipt:
                self._handle_receipt(receipt, now)

    def _continue_download(self, byte_count: int, now: float) -> None:
        """Await the rest of the window after a chunk of `byte_count` bytes, or else advance the task."""
        chunk_seconds = self._sizer.record_chunk(byte_count, now)
        if not self._awaits_chunks:
            self._advance_task(now)
            return
        self._timer.start_response_timer(now, chunk_seconds)
        if now > self._last_request_at + DOWNLOAD_HEARTBEAT_INTERVAL_SECONDS:
            self._repeat_status(now)

    def _record_preparation(
        self, run: OpenRun, work: WorkItem, result: PreparationResult, now: float
    ) -> bool:
        """Keep the `result` of `work`, and return whether the server must be told."""
        is_retry = run.preparation_work and work.task is run.preparation_work.task
        is_same_failure = is_retry and result.reason_code and result == run.preparation_result
        run.record_preparation(work, result, now)
        if is_same_failure:
            return self._has_reported_busy
        if result.reason_code:
            self._preparation_error = result.error
            if work.task.stage != DELIVERY_STAGE:  # A delivery needs no data, so it goes on.
                log.warning("Not participating: %s", result.error or result.reason_code.description)
                self._report_if_unable()
        return True

    def _retry_preparation(self, now: float) -> None:
        if now >= self._get_retry_time():
            self._start_work(self._runs.take_next_retry(now))

    def _get_retry_time(self) -> float:
        """Return when to repeat a failed preparation. It waits for the end of the current task."""
        retry_at = self._runs.next_retry_at
        if retry_at == math.inf or self._running_work or self._pause_code or self.is_transferring:
            return math.inf
        return retry_at

    def _report_if_unable(self) -> None:
        if self._preparation_error is not None and self._runs.is_unable:
            self._actions.append(DeviceEvent("unable", self._preparation_error))
            self._preparation_error = None

    def _retain_runs(self, run_ids: Sequence[bytes] | None) -> None:
        """Close every run except `run_ids`, and cancel its task. Do nothing if `run_ids` is None."""
        if run_ids is None:
            return
        self._runs.retain_runs(run_ids)
        if self._running_work and self._running_work.task.run_id not in run_ids:
            self._actions.append(DeviceEvent("cancel"))
        if self._downloads and self._downloads.run_id not in run_ids:
            self._downloads = self._pending_task = None

    def _handle_task(self, task: Task, now: float, is_push: bool) -> None:
        """Accept `task` unless the device is busy or paused. `is_push` means that it was unsolicited."""
        running_task = self._running_work.task if self._running_work else task
        if task.run_id == running_task.run_id and task.kind != running_task.kind:
            self._actions.append(DeviceEvent("cancel"))
        if self.is_busy:
            # A check-in tells the server that this device is busy, and it sends the task again later.
            self.channel.is_checked_in = False
            self._timer.deadline = min(self._timer.deadline, now + 0.1)
            return
        if task.kind == "deliver" and task.phase_payload and not self._accept_delivery(task, now):
            return
        downloads = self._runs.open_run(task.run_id).downloads
        if downloads is not self._downloads:
            downloads.pending_chunks = set()
            self._downloads = downloads
        # In buffered rounds the model advances during a download, so restarting it might never finish.
        pending = self._pending_task
        keeps_pending_task = (
            pending
            and task.kind == pending.kind == "train"
            and task.run_id == pending.run_id
            and task.oldest_stage <= pending.stage < task.stage
        )
        if not keeps_pending_task:
            self._pending_task = None if self._pause_code else task
        if not (is_push and self._awaits_chunks):  # A push does not imply that they are lost.
            self._advance_task(now)

    def _advance_task(self, now: float, idle_seconds: float = POLL_INTERVAL_SECONDS) -> None:
        """Fetch the pending task's missing inputs, or start it, or else idle for `idle_seconds`."""
        if self._uploads.offer:
            return
        task = self._pending_task
        downloads = None if self._pause_code or self._running_work else self._downloads
        try:
            fetch_request = downloads.get_next_fetch(task) if downloads else None
        except ValueError as error:
            log.debug("A download is discarded: %s", error)
            self._pending_task = None
            self._send_status(now)
            return
        if fetch_request:
            self._send_request(fetch_request, now, self._sizer.start_download())
        elif task:
            self._pending_task = None
            self._task_decoder.release_inline_delta()
            work = self._runs.build_work_item(task)
            if task.kind != "deliver" or task.phase_payload or self._accept_delivery(work.task, now):
                self._start_work(work)
                self._timer.schedule_busy_check_in(now)
        elif self.channel.is_checked_in:
            self._timer.schedule_check_in(now, idle_seconds)
        else:
            self._send_status(now)

    def _accept_delivery(self, task: Task, now: float) -> bool:
        """Return whether the device needs the model that `task` delivers. If not, tell the server."""
        is_needed = self._deliveries.accept_task(task.phase_payload)
        if not is_needed:
            self._pending_task = None
            self._check_in_again(now)
        return is_needed

    def _start_work(self, work: WorkItem) -> None:
        self._running_work = replace(work, open_run_ids=self._runs.run_ids)
        self._actions.append(self._running_work)

    def _handle_receipt(self, receipt: Receipt, now: float) -> None:
        if not self._uploads.finish_upload(receipt):
            return
        if receipt.verdict != Verdict.ACCEPTED:
            verdict = receipt.verdict.name.lower()
            log.warning("The server calls the update %s: %s", verdict, sanitize_text(receipt.reason))
            self.channel.is_checked_in = False
        self._actions.append(DeviceEvent("settled"))
        self._advance_task(now)
        self._retry_preparation(now)  # The next task may follow at once.

    def _build_check_in(self, omitted_run_id: bytes | None = None) -> CheckIn:
        self.channel.is_checked_in = True
        active_work = self._running_work.task if self._running_work else self._uploads.offer
        self._has_reported_busy = bool(active_work)
        check_in = CheckIn(
            jobs=tuple(job for job in self._runs.build_statuses() if job.run_id != omitted_run_id),
            pause_code=ReasonCode.PROTOCOL_MISMATCH if self.version_error else self._pause_code,
            busy_run_id=active_work.run_id if active_work else b"",
            wake_period_seconds=self._wake_period_seconds,
            link=self._sizer.build_report(),
            models=self._deliveries.models.report,
        )
        error = self._logged_pause_message or self._runs.preparation_error
        return self.reporter.attach_report(check_in, self.channel.next_sequence, error)
