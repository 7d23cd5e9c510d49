"""Simulated devices that a timer wakes. Like `fedge-client --once`, each wake is a new process."""

import math
import random
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from broker_server.simulator.device_profiles import DeviceProfile, FleetConditions
from broker_server.simulator.idle_traffic import CHECK_IN_PACKET_BYTES, MONTH_SECONDS
from broker_server.simulator.network_link import DataUsage
from broker_server.simulator.simulated_device import DeviceEnvironment, DigestOnlyModelCache, SimulatedDevice
from edge_client.protocol.wake import WakeStateMachine
from edge_client.protocol.work_items import WorkItem, WorkOutcome
from fedge.errors import FedgeError
from fedge.protocol.envelope import Publish
from fedge.protocol.invite import Invite
from fedge.protocol.limits import MAX_WAKE_PERIOD_SECONDS
from fedge.protocol.messages import ModelDelta
from fedge.published import Published
from fedge.seeds import derive_seed
from fedge.storage import Disk, MemoryDisk

WAKE_PRESETS = {"quarter-hourly": 900, "hourly": 3600, "daily": 86_400}
JITTER_FRACTION = 0.005  # Each wake is late by up to this fraction of the period.
_IDLE_TIMERS_PER_WAKE = 100  # The weight of a wake in the event loop's detection of a stall.
_IDLE_WAKE_EXCHANGE_COUNT = 4  # Check-ins before and after preparing, one for the export, and the departure.
_MODEL_DIGEST_FILE = "model"


class WakeSchedule:
    """The times at which one device wakes."""

    def __init__(self, period_seconds: float, first_wake_at: float, rng: random.Random) -> None:
        self.declared_period_seconds = math.ceil(period_seconds)  # The value of --wake-every.
        self.period_seconds = period_seconds
        self.first_wake_at = first_wake_at
        self._rng = rng

    def get_next_wake_time(self, now: float, sleep_seconds: float) -> float:
        """Return the timer's first expiry after `now`. A fixed timer ignores the advised `sleep_seconds`."""
        period_count = (now - self.first_wake_at) // self.period_seconds + 1
        return (
            self.first_wake_at + (period_count + self._rng.uniform(0, JITTER_FRACTION)) * self.period_seconds
        )


def create_wake_schedules(
    conditions: FleetConditions, device_count: int, job_seed: int
) -> list[WakeSchedule | None]:
    """Return a schedule for each sleeping device, and None for the others. Wakes are spread over the period.

    Raise `FedgeError` if `conditions.wake_every` is invalid.
    """
    value = conditions.wake_every
    try:
        seconds = np.asarray(WAKE_PRESETS.get(value, value) if isinstance(value, str) else value, float)
        periods: list[float] = np.broadcast_to(seconds, device_count).tolist()
    except ValueError:
        periods = [math.nan]
    if not all(period == 0 or 1 <= period <= MAX_WAKE_PERIOD_SECONDS for period in periods):
        raise FedgeError(
            f"wake_every must be {', '.join(WAKE_PRESETS)}, or from 1 to {MAX_WAKE_PERIOD_SECONDS} seconds "
            f"for all or for each of the {device_count} devices, but is {value!r}."
        )
    rng = random.Random(derive_seed(job_seed, "wake schedules"))
    slots = rng.sample(range(device_count), device_count)
    return [
        WakeSchedule(period, period * slot / device_count, rng) if period else None
        for period, slot in zip(periods, slots, strict=True)
    ]


class _StoredDigestModelCache(DigestOnlyModelCache):
    """Keeps the digest on `disk`, so that the next wake downloads only a delta."""

    def __init__(self, disk: Disk, tensor_sizes: Sequence[int]) -> None:
        self._disk = disk
        digest = bytes(disk.read(_MODEL_DIGEST_FILE))
        self.model = cast(Published, ModelDelta(digest)) if digest else None

    def apply_delta(self, delta: ModelDelta, data: bytes) -> None:
        super().apply_delta(delta, data)
        self._disk.write(_MODEL_DIGEST_FILE, delta.digest)


class SleepingDevice:
    """Starts a `SimulatedDevice` on the same disk at each time in its schedule."""

    def __init__(
        self,
        invite: Invite,
        example_count: int,
        profile: DeviceProfile,
        environment: DeviceEnvironment,
        schedule: WakeSchedule,
    ) -> None:
        self.wakes: list[tuple[float, float]] = []  # The start and the end of each finished wake.
        self._invite = invite
        self._example_count = example_count
        self._profile = profile
        self._environment = environment
        self._schedule = schedule
        self._disk = MemoryDisk()
        self._process: _WakeProcess | None = None
        self.machine = self._create_machine()  # That of the current or the last wake.
        environment.clock.schedule_at(schedule.first_wake_at, self._start_wake)

    def schedule_delivery(self, message: Publish) -> None:
        """Queue the server's `message` on the downlink, or drop it if the device is asleep."""
        if self._process:
            self._process.schedule_delivery(message)

    def compute_idle_month_bytes(self) -> float:
        """Return the bytes of 30 days of wakes without a task, with TLS and TCP/IP."""
        usage = DataUsage()
        usage.add_connection()
        for packet_bytes in _IDLE_WAKE_EXCHANGE_COUNT * CHECK_IN_PACKET_BYTES:
            usage.add_packet(packet_bytes)
        wake_count = MONTH_SECONDS / self._schedule.period_seconds
        return wake_count * usage.total_bytes / (1 - self._profile.link.loss)

    def _create_machine(self) -> WakeStateMachine:
        return WakeStateMachine(
            self._invite,
            self._disk,
            self._environment.rng,
            create_model_cache=_StoredDigestModelCache,
            intern_blob=self._environment.intern_blob,
            wake_period_seconds=self._schedule.declared_period_seconds,
            now=self._environment.clock.now,
        )

    def _start_wake(self) -> None:
        self._environment.idle_timer_count += _IDLE_TIMERS_PER_WAKE
        self.machine = self._create_machine()
        self._process = _WakeProcess(
            self._invite, self._example_count, self._profile, self._environment, self.machine, self._end_wake
        )

    def _end_wake(self, started_at: float) -> None:
        clock = self._environment.clock
        self._process = None
        self.wakes.append((started_at, clock.now))
        wake_at = self._schedule.get_next_wake_time(clock.now, self.machine.sleep_seconds)
        clock.schedule_at(wake_at, self._start_wake)


class _WakeProcess(SimulatedDevice):
    """One wake. It ends when its state machine decides so, or by a power cut after `awake_seconds`."""

    machine: WakeStateMachine

    def __init__(
        self,
        invite: Invite,
        example_count: int,
        profile: DeviceProfile,
        environment: DeviceEnvironment,
        machine: WakeStateMachine,
        on_exit: Callable[[float], None],
    ) -> None:
        super().__init__(invite, example_count, profile, environment, machine)
        clock = environment.clock
        self._on_exit = on_exit
        self._started_at = clock.now
        self._has_exited = False
        self._exit_check_at = math.inf
        clock.schedule_at(clock.now + environment.conditions.awake_seconds, self._cut_power)
        self._schedule_exit_check()

    def _perform_actions(self) -> None:
        super()._perform_actions()
        self._schedule_exit_check()

    def _schedule_exit_check(self) -> None:
        deadline = self.machine.exit_deadline
        if deadline < self._exit_check_at:
            self._exit_check_at = deadline
            self._environment.clock.schedule_at(deadline, self._exit_if_due, deadline)

    def _exit_if_due(self, deadline: float) -> None:
        if self._has_exited or deadline != self._exit_check_at:
            return
        self._exit_check_at = math.inf
        if self.machine.exit_deadline > self._environment.clock.now:
            self._schedule_exit_check()
            return
        self.machine.announce_departure()
        super()._perform_actions()
        self._exit()

    def _cut_power(self) -> None:
        if not self._has_exited:
            self._start_outage()
            self._exit()

    def _exit(self) -> None:
        self._has_exited = True
        self._outage_count += 1  # This outage never ends.
        if self._pings:
            self._pings.stop()
        self._on_exit(self._started_at)

    def _finish_task(self, work: WorkItem, wait_for_outcome: Callable[[], WorkOutcome]) -> None:
        if self._has_exited:
            wait_for_outcome()
            self._environment.running_task_count -= 1
        else:
            super()._finish_task(work, wait_for_outcome)

    def _start_period(self, is_online: bool) -> None:
        if not self._has_exited:
            super()._start_period(is_online)
