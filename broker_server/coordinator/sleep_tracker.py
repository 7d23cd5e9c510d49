"""Keeps a stage open for the sleeping devices that are due back, and tells idle ones when to wake.

A sleeping device runs `fedge-client --once` from a timer. A fleet without one is never delayed.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from broker_server.collector.interface import DeviceStatus
from broker_server.coordinator.device_times import DeviceTimes
from broker_server.coordinator.participant_tracker import ParticipantTracker, format_device_list
from broker_server.coordinator.wake_fairness import Candidate, choose_deferred_devices
from broker_server.coordinator.wake_history import GRACE_FRACTION, WakeHistory, compute_grace_seconds
from broker_server.fleet.selected_fleet import SelectedFleet
from broker_server.stage.stage import Stage
from fedge.job import Job
from fedge.protocol.limits import DEFAULT_WAKE_PERIOD_SECONDS, MAX_WAKE_IDLE_SECONDS
from fedge.protocol.messages import FinishRequest

UNKNOWN_PERIOD_SECONDS = 86_400.0  # This is assumed until half of the sleeping devices' periods are known.
MAX_UNFINISHED_WAKES = 6  # After this many, stages do not wait for a device until it has responded again.
EXTRA_PERIODS = 2  # See `extended_deadline`.
MAX_IDLE_FRACTION = 1 / 180  # The fraction of its period for which a device waits for another to wake.
STORE_INTERVAL_SECONDS = 10.0

log = logging.getLogger(__name__)


class SleepTracker:
    """Tracks the devices that exit between wakes. Only `open_stage` iterates over them."""

    def __init__(
        self, participants: ParticipantTracker, fleet: SelectedFleet, timeout_seconds: float, now: float
    ) -> None:
        """Load the periods that `fleet` stores. No stage waits for longer than `timeout_seconds`."""
        self.hold_deadline = -math.inf  # The open stage waits for sleeping devices until this time.
        self.next_deadline = math.inf  # The time at which `update` or `advise_idle_devices` has work.
        # Those that the last `update` has for devices whose training does not fit in a wake.
        self.finish_requests: dict[str, FinishRequest] = {}
        self._participants = participants
        self._fleet = fleet
        self._timeout_seconds = timeout_seconds
        self._now = now
        self._stored_periods = fleet.read_wake_periods()
        self._has_unstored_periods = False
        self._next_store_at = now
        self._histories = {
            device: WakeHistory(now, [period] if period else [])
            for device, period in self._stored_periods.items()
        }
        self._restored_devices = set(self._histories)  # These have not connected since the server started.
        self._devices_with_period = {device for device, period in self._stored_periods.items() if period}
        self._longest_period_seconds = 0.0
        self._discovery_started_at = now if self._histories else math.inf  # When the first one was known.
        self._is_discovering = False  # Whether devices that have never connected may be asleep.
        self._is_first_discovery = not self._histories
        self._fleet_size = 0
        self._unknown_count = 0.0  # The number of devices that have never connected, and still may.
        self._pending_statuses: dict[str, DeviceStatus] = {}
        self._pending_responses: list[str] = []
        self._idle_since: dict[str, float] = {}  # The awake devices that had no task, in ascending order.

    @property
    def has_devices(self) -> bool:
        """Whether the fleet has a sleeping device."""
        return bool(self._histories)

    @property
    def is_holding(self) -> bool:
        """Whether the open stage waits for a sleeping device."""
        return self._now < self.hold_deadline

    @property
    def is_discovering(self) -> bool:
        """Whether the open stage waits for devices that have never connected, and may be asleep."""
        return self._is_discovering and self.is_holding

    @property
    def extended_deadline(self) -> float:
        """The later `hold_deadline` where a missed wake would lose a cohort's sum, or a device's model."""
        extra_seconds = EXTRA_PERIODS * self._longest_period_seconds
        return min(self.hold_deadline + extra_seconds, self._timeout_at)

    def is_asleep(self, device: str) -> bool:
        """Return whether `device` is between two wakes, and is not overdue."""
        history = self._histories.get(device)
        if not history or history.is_awake:
            return False
        return self._now < history.get_overdue_time(self._assumed_period_seconds or history.period_seconds)

    def is_due_back(self, device: str) -> bool:
        """Return whether `device` is asleep, and later stages will wait for it."""
        if not (self._timeout_seconds and self.is_asleep(device) and self._histories[device].can_work):
            return False
        return device in self._devices_with_period or bool(self._assumed_period_seconds)

    def get_sleeping_devices(self) -> dict[str, float]:
        """Return the most likely time of the next wake of each device that is asleep and has no fault."""
        histories = self._histories.items()
        return {
            name: history.due_at for name, history in histories if history.can_work and self.is_asleep(name)
        }

    def open_stage(self, stage: Stage, job: Job, now: float) -> None:
        """Start to wait for the sleeping devices that `stage` needs, after `participants` has opened it."""
        self._stage = stage
        self._opened_at = self._now = now
        self._has_logged_hold = False
        # A run that ends in mid-stage delivers its model with that stage's journal.
        self._responded = set(() if stage.kind == "deliver" else self._participants.responded)
        # Each awaited device is in the first or the second, by whether its period is known.
        self._overdue_times = DeviceTimes()
        self._active_times = DeviceTimes()
        self._due_times = DeviceTimes()  # These are awaited and asleep.
        live_devices = [name for name in self._histories if self._is_alive(name)]
        self._longest_period_seconds = max(
            (self._histories[name].max_period_seconds for name in live_devices), default=0.0
        )
        self._deferred_devices = self._choose_deferred_devices(live_devices, job)
        for device in self._stored_periods.keys() - live_devices:
            del self._stored_periods[device]
            self._has_unstored_periods = True
        for device, history in self._histories.items():
            if stage.kind == "deliver":
                history.unfinished_wake_count = 0
            self._update_awaited(device)

    def handle_events(
        self, statuses: Mapping[str, DeviceStatus], admission_results: Sequence[tuple[str, str]]
    ) -> None:
        """Queue the sleeping devices' `statuses` and `admission_results` for `update`."""
        histories = self._histories
        for device, status in statuses.items():
            if status.wake_period_seconds is not None or device in histories:
                self._pending_statuses[device] = status
        if histories:
            self._pending_responses += [device for device, _ in admission_results if device in histories]

    def update(self, fleet_size: int, has_open_shared_invite: bool, now: float) -> None:
        """Apply the queued events at `now`, and compute `hold_deadline` for a fleet of `fleet_size`."""
        self._now = now
        self.next_deadline = math.inf
        self.finish_requests = {}
        for device, status in self._pending_statuses.items():
            self._record_status(device, status)
        for device in self._pending_responses:
            self._record_response(device)
        self._pending_statuses = {}
        self._pending_responses = []
        if self._has_unstored_periods:
            self._store_periods()
        if not self._histories:
            self.hold_deadline = -math.inf
            return
        self._fleet_size = fleet_size
        self._unknown_count = math.inf if has_open_shared_invite else fleet_size - self._known_device_count
        self._is_discovering = False
        deadline = self._overdue_times.get_latest_time()
        assumed_seconds = self._assumed_period_seconds
        if assumed_seconds:
            max_sleep_seconds = assumed_seconds + compute_grace_seconds(assumed_seconds)
            discovery_deadline = self._discovery_started_at + max_sleep_seconds
            self._is_discovering = self._unknown_count > 0 and now < discovery_deadline
            if self._stage.phase_payloads:  # Only a member that connected before a restart can be unknown.
                self._is_discovering &= any(
                    device not in self._histories and device not in self._participants.statuses
                    for device in self._participants.selected
                )
            deadline = max(deadline, self._active_times.get_latest_time() + max_sleep_seconds)
            if self._is_discovering:
                deadline = max(deadline, discovery_deadline)
        self.hold_deadline = min(deadline, self._timeout_at)

    def remove_device(self, device: str) -> None:
        """Forget `device`, which is revoked or now stays online."""
        if self._histories.pop(device, None):
            self._update_awaited(device)
            self._idle_since.pop(device, None)
            self._restored_devices.discard(device)
            self._devices_with_period.discard(device)
            self._stored_periods.pop(device, None)
            self._has_unstored_periods = True

    def get_deferred_devices(self) -> Iterable[str]:
        """Return the awake devices that must leave the stage to sleeping ones that have trained less."""
        return self._idle_since.keys() & self._deferred_devices if self.is_holding else ()

    def advise_idle_devices(
        self, missing_count: float, stage_deadline: float, advise_sleep: Callable[[str, int], None]
    ) -> None:
        """Call `advise_sleep` for each awake device without a task, unless a task is imminent.

        The stage needs `missing_count` further devices, and otherwise closes at `stage_deadline`.
        """
        now = self._now
        idle_since = self._idle_since
        if not idle_since:
            return
        close_at = self._estimate_close_time(missing_count)
        is_delivery = self._stage.kind == "deliver"
        is_task_imminent = not is_delivery and abs(close_at - now) <= self._max_wait_seconds
        while idle_since:
            device, since = next(iter(idle_since.items()))
            if is_task_imminent and now < since + MAX_WAKE_IDLE_SECONDS:
                self.next_deadline = min(self.next_deadline, since + MAX_WAKE_IDLE_SECONDS)
                if now < self._discovery_wait_ends_at:
                    self.next_deadline = min(self.next_deadline, self._discovery_wait_ends_at)
                return
            del idle_since[device]
            state = self._participants.get_state(device)
            if (state != "done") if is_delivery else (device in self._participants.selected):
                continue
            history = self._histories[device]
            seconds = history.default_sleep_seconds
            if state == "ready" and close_at > now + self._max_wait_seconds:
                seconds = close_at - now
            elif state == "ready":  # The stage is late, so back off in proportion to its age.
                deadline = max(stage_deadline, self.hold_deadline)
                seconds = min(seconds, max(deadline - now, now - self._opened_at))
            history.advised_wake_at = now + seconds
            history.unfinished_wake_count = 0
            advise_sleep(device, math.ceil(seconds))
            self._log_hold()

    def log_undelivered_devices(self) -> None:
        """Log a warning that names the sleeping devices that have not confirmed the final model, if any."""
        if devices := dict.fromkeys(sorted(self._histories.keys() - self._responded), "asleep or offline"):
            log.warning("No wake has collected the model on %s.", format_device_list(devices))

    @property
    def _known_device_count(self) -> int:
        return len(self._participants.statuses) + len(self._restored_devices)

    @property
    def _assumed_period_seconds(self) -> float:
        """The period of a device that has neither declared one nor returned, or 0 if none is awaited."""
        if 2 * len(self._devices_with_period) >= len(self._histories):
            return self._longest_period_seconds
        # One use of --once does not show that a device will return, so it must not stop an online fleet.
        is_fleet_sleeping = 2 * len(self._histories) > self._known_device_count
        return UNKNOWN_PERIOD_SECONDS if is_fleet_sleeping else self._longest_period_seconds

    @property
    def _timeout_at(self) -> float:
        return max(self._opened_at, self._discovery_started_at) + self._timeout_seconds

    @property
    def _max_wait_seconds(self) -> float:
        """The longest time for which an idle device stays awake for another device's wake."""
        period_seconds = self._longest_period_seconds or DEFAULT_WAKE_PERIOD_SECONDS
        return min(MAX_WAKE_IDLE_SECONDS, MAX_IDLE_FRACTION * period_seconds)

    @property
    def _discovery_wait_ends_at(self) -> float:
        """The time until which the first devices stay awake, in case one timer wakes the whole fleet."""
        return self._discovery_started_at + self._max_wait_seconds

    def _is_alive(self, device: str) -> bool:
        history = self._histories[device]
        return history.is_awake or self._now < history.get_overdue_time(UNKNOWN_PERIOD_SECONDS)

    def _estimate_close_time(self, missing_count: float) -> float:
        """Return when the last wake that the stage needs is due, or the present if it needs none."""
        now = self._now
        if not self.is_holding or missing_count <= 0:
            return now
        due_at = self._due_times.get_latest_time()
        if self._is_discovering and now >= self._discovery_wait_ends_at:
            period_seconds = self._longest_period_seconds or DEFAULT_WAKE_PERIOD_SECONDS
            due_at = max(due_at, self._discovery_started_at + period_seconds)
        elif due_at > now:  # Assume that the wakes are evenly spaced.
            due_at = now + (due_at - now) * min(1, missing_count / len(self._due_times.by_device))
        return now if due_at == -math.inf else min(due_at, self.hold_deadline)

    def _choose_deferred_devices(self, live_devices: list[str], job: Job) -> set[str]:
        """Return the most often selected devices, which would otherwise fill the stage by waking first."""
        is_sampled = job.round.selection == "fair" and (job.round.devices or job.round.fraction)
        if not (is_sampled and self._stage.kind == "train" and live_devices):
            return set()
        selection_counts = self._participants.ready.selection_counts
        candidates = [
            Candidate(selection_counts.get(name, 0), -math.inf if history.is_awake else history.due_at, name)
            for name in live_devices
            if (history := self._histories[name]).can_work
        ]
        unknown_count = self._unknown_count if self._is_discovering and self._is_first_discovery else 0
        round_size, _ = job.get_round_size(max(self._fleet_size, len(live_devices)))
        return choose_deferred_devices(candidates, unknown_count, round_size, self._stage.round)

    def _record_status(self, device: str, status: DeviceStatus) -> None:
        self._restored_devices.discard(device)
        history = self._histories.get(device)
        period_seconds: float | None = status.wake_period_seconds
        if period_seconds is None and history and status.state == "preparing":
            period_seconds = history.declared_period_seconds  # A wake that resumes an upload has no check-in.
        if period_seconds is not None:
            if not history:
                history = self._histories[device] = WakeHistory(self._now)
                self._discovery_started_at = min(self._discovery_started_at, self._now)
            if status.boot != history.boot:
                history.record_wake(status.boot, period_seconds, self._now)
                history.is_wake_counted = device not in self._responded
                history.unfinished_wake_count += history.is_wake_counted
                self._record_period(device, history.max_period_seconds)
            if status.transferred_bytes and history.is_wake_counted:  # The next wake resumes the transfer.
                history.is_wake_counted = False
                history.unfinished_wake_count = max(history.unfinished_wake_count - 1, 0)
        elif status.state == "preparing":
            return  # A process that starts by offering its update has not checked in yet.
        elif status.state != "silent":
            self.remove_device(device)
            return
        if not history:
            return
        was_awake = history.is_awake
        history.is_awake = status.state not in ("silent", "paused")
        if was_awake and not history.is_awake:
            history.active_at = self._now
        if status.state != "silent":
            history.can_work = status.state not in ("paused", "unable")
        if status.state == "busy" and self._stage.kind == "train":
            seconds = history.record_training(self._now)
            if seconds < math.inf:
                self.finish_requests[device] = FinishRequest(seconds, seconds)
        if status.state == "done":
            self._responded.add(device)
        if status.state in ("ready", "unable", "done"):
            self._idle_since.setdefault(device, self._now)
        else:
            self._idle_since.pop(device, None)
        self._update_awaited(device)

    def _record_response(self, device: str) -> None:
        if history := self._histories.get(device):
            history.active_at = self._now
            history.unfinished_wake_count = 0
            history.training_seconds = 0
            self._responded.add(device)
            self._update_awaited(device)
            if self._idle_since.pop(device, None) is not None or history.is_awake:
                self._idle_since[device] = self._now

    def _record_period(self, device: str, period_seconds: float) -> None:
        if period_seconds:
            self._devices_with_period.add(device)
            self._longest_period_seconds = max(self._longest_period_seconds, period_seconds)
        stored_seconds = self._stored_periods.get(device, -1.0)
        if not math.isclose(stored_seconds, period_seconds, rel_tol=GRACE_FRACTION / 4):
            self._stored_periods[device] = period_seconds
            self._has_unstored_periods = True

    def _store_periods(self) -> None:
        if self._now < self._next_store_at:
            self.next_deadline = self._next_store_at
            return
        self._fleet.write_wake_periods(self._stored_periods)
        self._has_unstored_periods = False
        self._next_store_at = self._now + STORE_INTERVAL_SECONDS

    def _update_awaited(self, device: str) -> None:
        """Add `device` to the devices that the stage waits for, or remove it."""
        for times in (self._overdue_times, self._active_times, self._due_times):
            times.by_device.pop(device, None)
        history = self._histories.get(device)
        if not history or device in self._responded or device in self._deferred_devices:
            return
        stage = self._stage
        is_needed = not stage.phase_payloads or device in stage.phase_payloads
        can_respond = history.can_work or stage.kind == "deliver"
        if not (is_needed and can_respond) or history.unfinished_wake_count > MAX_UNFINISHED_WAKES:
            return
        if history.max_period_seconds:
            self._overdue_times.set_time(device, history.get_overdue_time(0))
        else:
            self._active_times.set_time(device, history.active_at)
        if not history.is_awake and self._is_alive(device):
            self._due_times.set_time(device, history.due_at)

    def _log_hold(self) -> None:
        if self.is_holding and not self._has_logged_hold:
            self._has_logged_hold = True
            log.info(
                "The %s stage of round %d waits up to %d min for sleeping devices (round.sleep_timeout).",
                self._stage.kind,
                self._stage.round,
                math.ceil((self.hold_deadline - self._now) / 60),
            )
