"""The deadline policy: when slow devices must send a partial update, and how long a stage waits for them."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from broker_server.collector.interface import DeviceStatus
from broker_server.coordinator.participant_tracker import UNAVAILABLE_STATES, ParticipantTracker
from broker_server.stage.journal import JournalEntry
from broker_server.stage.stage import Stage
from fedge.job import Job
from fedge.protocol.messages import FinishRequest
from fedge.protocol.update_report import FRACTION_KEY

# Multiples of the median response time.
TRAINING_LIMIT_RATIO = 4  # Without `round.deadline`, a device may train this long, or for the base deadline.
OVERDUE_RATIO = 2  # In buffered rounds, a longer task may be cut short or waited for.
MAX_WAIT_RATIO = 200  # A stage gives up on a device that is online but has not responded by then.
# It waits for at least this many base deadlines. A robust rule also has this ratio, and ignores transfers.
MIN_WAIT_RATIO = 10

# A transfer extends the wait by its duration at this rate, for up to this many times the stage's size.
MIN_BYTES_PER_SECOND = 125
MAX_TRANSFER_RATIO = 4
# After a longer transfer, a device's silence may only mean that a message is in flight.
SLOW_TRANSFER_SECONDS = 5.0

# The fractions of an explicit deadline that are reserved for encoding and upload. Each miss doubles it.
MIN_RESERVE_FRACTION = 0.1
MAX_RESERVE_FRACTION = 0.5

REQUEST_INTERVAL_SECONDS = 5.0  # A request can be lost, or arrive before training has started.
MIN_SCAN_INTERVAL_SECONDS = 0.01
RESPONSE_SAMPLE_SIZE = 64  # Buffered rounds measure this many of the latest responses.
_MAX_REQUEST_SECONDS = 86_400
_STOP_NOW = FinishRequest(0, 0)


@dataclass(slots=True)
class TaskProgress:
    """What the server has observed of one device's task, or of its preparation for the job."""

    stage: int
    round: int
    started_at: float
    last_byte_count: int  # The latest `DeviceStatus.transferred_bytes`.
    transferred_bytes: int = 0
    first_transfer_at: float = math.inf
    last_transfer_at: float = -math.inf
    active_at: float = -math.inf  # When it last reported work or transferred a chunk.
    busy_since: float = math.inf
    requested_at: float = -math.inf  # When it was last sent a `FinishRequest`.
    was_queued: bool = False  # It started late, because the device was working for another run.


class DeadlinePolicy:
    """Measures the tasks of the open stage. It iterates over them only at a timer or at the stage's end."""

    def __init__(self, job: Job, participants: ParticipantTracker) -> None:
        self.tasks: dict[str, TaskProgress] = {}
        self.next_request_at = math.inf  # When `build_finish_requests` has work.
        self._job = job
        self._settings = job.round
        self._participants = participants
        self._preparations: dict[str, TaskProgress] = {}
        self._response_seconds: deque[float] = deque()
        self._latest_answered_start = -math.inf  # The latest `started_at` of an accepted task.
        self._slow_link_devices: set[str] = set()
        self._reserve_fractions: dict[str, float] = {}
        self._is_last_update_partial: dict[str, bool] = {}  # By device, in buffered rounds.
        self._allows_partial_updates = job.allows_partial_updates
        # An explicit deadline is enforced where that does not bias the model, or where the job accepts bias.
        self._enforces_deadline = bool(job.round.spare or job.allows_partial_updates)

    @property
    def is_buffered(self) -> bool:
        """Whether the open stage is a buffered round."""
        return self._stage.kind == "train" and self._settings.mode == "buffered"

    @property
    def waits_past_deadline(self) -> bool:
        """Whether the open stage stays open after its deadline while a selected device is working."""
        if self._settings.deadline is None:
            return True
        return not (self._enforces_deadline or self._stage.kind in ("statistics", "count", "evaluate"))

    @property
    def replacement_timeout_seconds(self) -> float:
        """The time after which a spare is selected for an online device that has not responded."""
        return self._settings.base_deadline * (MIN_WAIT_RATIO if self.waits_past_deadline else 1)

    def open_stage(self, stage: Stage, late_tasks: Mapping[str, TaskProgress], now: float) -> None:
        """Start measuring `stage`, which continues `late_tasks`, or the tasks of the last buffered round."""
        self._stage = stage
        selected = self._participants.selected
        running_tasks = self.tasks if self.is_buffered else late_tasks
        self.tasks = {device: task for device, task in running_tasks.items() if device in selected}
        self.add_tasks(sorted(selected - self.tasks.keys()), now)
        self._preparations = {
            device: task
            for device, task in self._preparations.items()
            if self._participants.get_state(device) == "preparing"
        }
        self._latest_answered_start = -math.inf
        if not (self.is_buffered and self._response_seconds.maxlen):
            self._response_seconds = deque(maxlen=RESPONSE_SAMPLE_SIZE if self.is_buffered else None)
            self.next_request_at = math.inf

    def start_clock(self, now: float) -> None:
        """Record that the open stage's deadline runs from `now`."""
        if self._stage.kind != "train":
            return
        if self.is_buffered:
            self.next_request_at = min(self.next_request_at, now + self._get_typical_seconds())
        elif self._allows_partial_updates:
            self.next_request_at = now + (1 - MAX_RESERVE_FRACTION) * self._settings.base_deadline

    def add_tasks(self, devices: Iterable[str], now: float) -> None:
        """Record that `devices` are selected at `now`."""
        for device in devices:
            self.tasks[device] = self._create_progress(device, now)
            self._preparations.pop(device, None)
            if device in self._slow_link_devices:
                self.tasks[device].active_at = now

    def restart_tasks(self, devices: Iterable[str], now: float) -> None:
        """Measure the tasks and preparations of `devices` from `now`, since they were queued until then."""
        for device in devices:
            self._preparations.pop(device, None)
            if self.tasks.pop(device, None):
                self.add_tasks([device], now)
                self.tasks[device].was_queued = True

    def record_miss(self, device: str) -> None:
        """Reserve more time for the upload of `device`, whose update has missed an explicit deadline."""
        fraction = self._reserve_fractions.get(device, MIN_RESERVE_FRACTION)
        self._reserve_fractions[device] = min(2 * fraction, MAX_RESERVE_FRACTION)

    def handle_events(
        self,
        statuses: Mapping[str, DeviceStatus],
        admission_results: Sequence[tuple[str, str]],
        entries: Mapping[str, JournalEntry],
        now: float,
    ) -> None:
        """Record the progress in `statuses`, and the response times of the journal's new `entries`."""
        for device, _ in admission_results:
            task = self.tasks.pop(device, None)
            if task and device in entries:
                self._record_response(device, task, FRACTION_KEY in entries[device].scalars, now)
        for device, status in statuses.items():
            task = self.tasks.get(device) or self._preparations.get(device)
            if not task and status.state == "preparing":
                task = self._preparations[device] = self._create_progress(device, now)
            if task and status.state not in UNAVAILABLE_STATES:
                _record_progress(task, status, now)
                if task.last_transfer_at > task.first_transfer_at + SLOW_TRANSFER_SECONDS:
                    self._slow_link_devices.add(device)

    def get_hold_deadline(self, now: float, has_target_count: bool, is_overdue: bool) -> float:
        """Return a time after `now` if a stage that could close must wait for a working device, else -inf."""
        if is_overdue and not self.waits_past_deadline:
            return -math.inf
        for device, task in self._iterate_awaited_tasks(now, has_target_count):
            deadline = self._get_task_deadline(device, task, now, has_target_count)
            if deadline > now:
                return deadline
        return -math.inf

    def build_finish_requests(
        self, now: float, stage_deadline: float, has_min_count: bool
    ) -> list[tuple[str, FinishRequest]]:
        """Return the requests that are due, each with its device. Call this at `next_request_at`."""
        typical_seconds = self._get_typical_seconds()
        interval_seconds = REQUEST_INTERVAL_SECONDS
        if self.is_buffered:
            interval_seconds = typical_seconds / 4 or interval_seconds
        elif self._settings.deadline:
            interval_seconds = max((stage_deadline - now) / 2, self._settings.deadline / 16)
        self.next_request_at = now + max(interval_seconds, MIN_SCAN_INTERVAL_SECONDS)
        if not self._allows_partial_updates:
            self.next_request_at = math.inf
            return []
        requests = []
        for device, task in self.tasks.items():
            if self.is_buffered:
                request = self._build_buffered_request(device, task, typical_seconds, now)
            elif self._settings.deadline and task.stage == self._stage.number:
                request = self._build_deadline_request(device, stage_deadline - now)
            else:  # The limit covers only training, since a partial update does not help a slow link.
                measured_limit = TRAINING_LIMIT_RATIO * typical_seconds if has_min_count else math.inf
                limit = self._settings.deadline or max(self._settings.base_deadline, measured_limit)
                request = _STOP_NOW if now >= task.busy_since + limit else None
            if request and not (
                self._participants.is_unavailable(device) or device in self._participants.queued
            ):
                task.requested_at = now
                requests.append((device, request))
        return requests

    def _build_deadline_request(self, device: str, remaining_seconds: float) -> FinishRequest:
        """Return the request for an explicit deadline. A device that has met every one may use all of it."""
        fraction = self._reserve_fractions.get(device, MIN_RESERVE_FRACTION)
        stop_seconds = remaining_seconds - fraction * self._settings.base_deadline
        is_straggler = device in self._reserve_fractions
        return _create_request(stop_seconds if is_straggler else remaining_seconds, stop_seconds)

    def _build_buffered_request(
        self, device: str, task: TaskProgress, typical_seconds: float, now: float
    ) -> FinishRequest | None:
        """Ask a slow device to stop, unless it can finish while its update still counts."""
        was_partial = self._is_last_update_partial.get(device)
        elapsed_seconds = now - task.started_at
        if not self._response_seconds or now < task.requested_at + REQUEST_INTERVAL_SECONDS:
            return None
        if elapsed_seconds < typical_seconds * (0.5 if was_partial else OVERDUE_RATIO):
            return None
        if was_partial:  # It then counts as often as a typical device.
            return _create_request(typical_seconds - elapsed_seconds, typical_seconds - elapsed_seconds)
        last_round = task.round + self._settings.max_staleness
        if was_partial is None:
            last_round = min(last_round, self._job.rounds)
        round_seconds = elapsed_seconds / max(self._stage.round - task.round, 1)
        return _create_request((last_round + 1 - self._stage.round) * round_seconds, 0)

    def _iterate_awaited_tasks(
        self, now: float, has_target_count: bool
    ) -> Iterator[tuple[str, TaskProgress]]:
        """Yield the tasks for which the stage waits while their devices work on them."""
        settings = self._settings
        if self.is_buffered and has_target_count:
            is_last_round = self._stage.round == self._job.rounds
            latest_start = now - OVERDUE_RATIO * self._get_typical_seconds()
            for device, task in self.tasks.items():
                if task.started_at > latest_start:
                    return  # Tasks are in the order of their start.
                is_expiring = self._stage.round - task.round == settings.max_staleness
                if is_expiring or (is_last_round and device not in self._is_last_update_partial):
                    yield device, task
        elif not has_target_count:
            yield from self.tasks.items()
            participants = self._participants
            for device, task in () if self._stage.phase_payloads else self._preparations.items():
                is_unprepared = participants.get_state(device) != "ready"
                if device not in participants.responded and (is_unprepared or device in participants.ready):
                    yield device, task
        elif not settings.spare:  # A spare has overtaken these devices, which seemed to be offline.
            for device, task in self.tasks.items():
                if task.started_at <= self._latest_answered_start and task.active_at > -math.inf:
                    yield device, task

    def _get_task_deadline(
        self, device: str, task: TaskProgress, now: float, has_target_count: bool
    ) -> float:
        """Return until when, at least, the stage waits for `task`."""
        base_deadline = self._settings.base_deadline
        state = self._participants.get_state(device)
        if state == "silent" and not has_target_count:  # Its connection may be unstable.
            return min(task.active_at + base_deadline, self._get_timeout_deadline(task, now))
        return -math.inf if state in UNAVAILABLE_STATES else self._get_timeout_deadline(task, now)

    def _get_timeout_deadline(self, task: TaskProgress, now: float) -> float:
        """Return when a device that stays online counts as hung, or an earlier time that is after `now`."""
        wait_seconds = MIN_WAIT_RATIO * self._settings.base_deadline
        if now < task.started_at + wait_seconds:
            return task.started_at + wait_seconds
        if self._job.uses_robust_aggregation:
            return task.started_at + MIN_WAIT_RATIO * self._get_typical_seconds()
        wait_seconds = max(wait_seconds, MAX_WAIT_RATIO * self._get_typical_seconds())
        stage = self._stage
        stage_bytes = stage.max_update_bytes + sum(blob.size for blob in stage.blob_descriptors.values())
        stage_bytes += len(stage.model_history.snapshot) if stage.model_history else 0
        transfer_seconds = (
            min(task.transferred_bytes, MAX_TRANSFER_RATIO * stage_bytes) / MIN_BYTES_PER_SECOND
        )
        return wait_seconds + max(
            task.started_at, min(task.last_transfer_at, task.started_at + transfer_seconds)
        )

    def _get_typical_seconds(self) -> float:
        """Return the median response time of the complete updates, or 0 if there is none."""
        return statistics.median(self._response_seconds) if self._response_seconds else 0.0

    def _create_progress(self, device: str, now: float) -> TaskProgress:
        status = self._participants.statuses.get(device)
        return TaskProgress(
            self._stage.number, self._stage.round, now, status.transferred_bytes if status else 0
        )

    def _record_response(self, device: str, task: TaskProgress, is_partial: bool, now: float) -> None:
        self._latest_answered_start = max(self._latest_answered_start, task.started_at)
        if self.is_buffered:
            self._is_last_update_partial[device] = is_partial
        if not (is_partial or self._participants.is_sleeping_device(device)):
            self._response_seconds.append(now - task.started_at)


def _record_progress(task: TaskProgress, status: DeviceStatus, now: float) -> None:
    if status.transferred_bytes > task.last_byte_count:
        task.transferred_bytes += status.transferred_bytes - task.last_byte_count
        task.first_transfer_at = min(task.first_transfer_at, now)
        task.last_transfer_at = task.active_at = now
    task.last_byte_count = status.transferred_bytes  # It starts again with each session.
    if status.state == "busy":
        task.busy_since = min(task.busy_since, now)
    if status.state != "ready":
        task.active_at = now


def _create_request(finish_seconds: float, stop_seconds: float) -> FinishRequest:
    finish_seconds, stop_seconds = (
        min(max(value, 0), _MAX_REQUEST_SECONDS) for value in (finish_seconds, stop_seconds)
    )
    return FinishRequest(finish_seconds, stop_seconds)
