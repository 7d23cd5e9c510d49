"""A simulated device: the real state machine, with a model of its network link and its processor."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from msgspec import structs

from broker_server.simulator.clock import VirtualClock
from broker_server.simulator.device_profiles import DeviceProfile, FleetConditions
from broker_server.simulator.network_link import DOWNLINK, UPLINK, DataUsage, NetworkLink
from broker_server.simulator.simulated_pings import SimulatedPings
from broker_server.simulator.virtual_time_limit import VirtualTimeLimit
from edge_client.protocol.actions import DeviceEvent
from edge_client.protocol.model_cache import ModelCache
from edge_client.protocol.state_machine import DeviceStateMachine
from edge_client.protocol.work_items import (
    ExportResult,
    LimitTraining,
    PreparationResult,
    WorkItem,
    WorkOutcome,
)
from fedge.errors import FedgeError
from fedge.mqtt.monitor import KEEPALIVE_SECONDS
from fedge.mqtt.reconnection import ReconnectionPolicy
from fedge.protocol.envelope import Publish, get_packet_size
from fedge.protocol.invite import Invite
from fedge.protocol.messages import FinishRequest, ModelDelta, TaskKind
from fedge.published import Published
from fedge.storage import Disk, MemoryDisk

# Arrival times are rounded up to a tick, so that the server receives messages in batches as a live one does.
TICKS_PER_SECOND = 100
WILL_DELAY_SECONDS = 1.5 * KEEPALIVE_SECONDS  # A broker ends a silent connection after this time.


@dataclass
class DeviceEnvironment:
    """The settings, callbacks and state that all simulated devices share."""

    clock: VirtualClock
    conditions: FleetConditions
    rng: random.Random
    round_deadline_seconds: float
    epochs_by_task: dict[TaskKind, float]  # The cost of a task, in training epochs over a device's examples.
    send_to_server: Callable[[str, bytes], None]
    start_task: Callable[[WorkItem], Callable[[], WorkOutcome]]
    # The model of each stage whose updates the server still accepts.
    models_by_stage: dict[int, Published] = field(default_factory=dict)
    interned_blobs: dict[bytes, bytes] = field(default_factory=dict)
    data_usage: defaultdict[str, DataUsage] = field(default_factory=lambda: defaultdict(DataUsage))
    delivered_at: dict[str, float] = field(default_factory=dict)  # When each device got the final model.
    running_task_count: int = 0
    idle_timer_count: int = 0  # The number of device timers that fired while no task was running.

    def intern_blob(self, blob: bytes) -> bytes:
        """Return the shared copy of `blob`, so that equal blobs are stored once."""
        return self.interned_blobs.setdefault(blob, blob)


class DigestOnlyModelCache(ModelCache):
    """A model cache that stores only the digest, which is all that the state machine reads."""

    def __init__(self, disk: Disk, tensor_sizes: Sequence[int]) -> None:
        self.model = None

    def apply_delta(self, delta: ModelDelta, data: bytes) -> None:
        """Record the digest that `delta` leads to, and ignore `data`."""
        self.model = cast(Published, ModelDelta(delta.digest))

    def clear(self) -> None:
        """Discard the digest."""
        self.model = None


class SimulatedDevice:
    """Drives one `DeviceStateMachine` on the virtual clock, with the delays and outages of its profile."""

    def __init__(
        self,
        invite: Invite,
        example_count: int,
        profile: DeviceProfile,
        environment: DeviceEnvironment,
        machine: DeviceStateMachine | None = None,
    ) -> None:
        self.machine = machine or DeviceStateMachine(
            invite, MemoryDisk(), environment.rng, DigestOnlyModelCache, environment.intern_blob
        )
        self._example_count = example_count
        self._profile = profile
        self._environment = environment
        self._link = NetworkLink(profile.link, environment.data_usage[invite.name], environment.rng)
        self._is_subscribed = False
        self._pings: SimulatedPings | None = None  # The default network has none, which is faster.
        self._disconnected_at: float | None = None  # None before the first disconnection.
        self._timer_deadline = math.inf
        self._is_task_canceled = False
        self._running_work: WorkItem | None = None
        self._time_limit = VirtualTimeLimit(0.0, 0.0)
        # Outages can overlap, and the device is online when none is active. It starts offline.
        self._outage_count = 1
        if profile.availability < 1:
            starts_online = environment.rng.random() < profile.availability
            delay_seconds = 0.0 if starts_online else self._sample_period_seconds(is_online=False)
            environment.clock.schedule_at(environment.clock.now + delay_seconds, self._start_period, True)
        else:
            environment.clock.schedule_at(environment.clock.now, self._end_outage)

    @property
    def _is_online(self) -> bool:
        return self._is_subscribed and not self._outage_count

    def schedule_delivery(self, message: Publish) -> None:
        """Queue the server's `message` on the downlink, or drop it if the device is offline."""
        if self._is_online:
            self._transmit_message(DOWNLINK, message, self._receive_message)

    def _transmit_message(
        self, direction: int, message: Publish, receive: Callable[[Publish, int], None]
    ) -> None:
        """Schedule the call of `receive` for the time at which `message` has crossed the link."""
        clock = self._environment.clock
        arrival_time = self._link.transmit_packet(direction, get_packet_size(*message), clock.now)
        clock.schedule_at(_round_up_to_tick(arrival_time), receive, message, self._link.connection_id)

    def _receive_message(self, message: Publish, connection_id: int) -> None:
        if connection_id == self._link.connection_id and not self._outage_count:
            if self._pings:
                self._pings.record_received()
            self.machine.handle_message(*message, self._environment.clock.now)
            self._perform_actions()

    def _forward_to_server(self, message: Publish, connection_id: int) -> None:
        if connection_id == self._link.connection_id:
            self._environment.send_to_server(*message)

    def _perform_actions(self) -> None:
        """Perform the state machine's pending actions, and reschedule its timer if that is due earlier."""
        machine = self.machine
        clock = self._environment.clock
        for action in machine.take_actions():
            match action:
                case Publish() if self._is_online:
                    self._transmit_message(UPLINK, action, self._forward_to_server)
                    if self._pings:
                        self._pings.record_sent(len(action.topic) + len(action.data))
                case DeviceEvent("delivered"):
                    self._environment.delivered_at.setdefault(machine.store.identity.name, clock.now)
                case WorkItem():
                    self._start_task(action)
                case LimitTraining(_, request):
                    self._limit_training(request)
                case DeviceEvent("cancel"):
                    self._is_task_canceled = True
        deadline = machine.next_deadline
        if deadline < self._timer_deadline and self._is_online:
            self._timer_deadline = deadline
            clock.schedule_at(deadline, self._handle_timer, deadline)
        if self._pings:
            self._pings.schedule_timer()

    def _handle_timer(self, deadline: float) -> None:
        """Fire the timer that was set for `deadline`, unless another has replaced it."""
        if deadline != self._timer_deadline:
            return
        self._timer_deadline = math.inf
        if self._is_online:
            self.machine.handle_timer(self._environment.clock.now)
            if not self._environment.running_task_count:
                self._environment.idle_timer_count += 1
            self._perform_actions()

    def _start_task(self, work: WorkItem) -> None:
        """Start `work`, schedule its completion, and decide whether the device drops out."""
        environment = self._environment
        clock = environment.clock
        task = work.task
        if task.model:
            # If the task's stage has expired, its update is rejected as late, so any model will do.
            models = environment.models_by_stage
            model = models.get(task.stage) or models[max(models)]
            work = replace(work, task=structs.replace(task, model=ModelDelta(model.digest)), model=model)
        self._is_task_canceled = False
        environment.running_task_count += 1
        epochs = environment.epochs_by_task.get(task.kind, 0)
        task_seconds = epochs * self._example_count / self._profile.examples_per_second
        # A simulation evaluates the server's copy of the final model, so devices need not export theirs.
        wait_for_outcome = (
            partial(ExportResult, b"") if task.kind == "deliver" else environment.start_task(work)
        )
        self._running_work = work
        self._time_limit = VirtualTimeLimit(clock.now, task_seconds)
        clock.schedule_at(clock.now + task_seconds, self._finish_if_running, work, wait_for_outcome)
        if task.kind == "train" and environment.rng.random() < environment.conditions.dropouts:
            self._start_outage()
            clock.schedule_at(clock.now + environment.round_deadline_seconds, self._end_outage)

    def _limit_training(self, request: FinishRequest) -> None:
        """Apply `request`. If it ends the running task early, compute that task again with the limit."""
        clock = self._environment.clock
        limit = self._time_limit
        was_exceeded = limit.is_exceeded
        limit.apply_request(request, clock.now)
        if self._running_work and limit.is_exceeded and not was_exceeded:
            work = self._running_work = replace(self._running_work, time_limit=limit)
            outcome = self._environment.start_task(work)()
            clock.schedule_at(limit.get_end_time(outcome), self._finish_if_running, work, lambda: outcome)

    def _finish_if_running(self, work: WorkItem, wait_for_outcome: Callable[[], WorkOutcome]) -> None:
        if work is self._running_work:
            self._running_work = None
            self._finish_task(work, wait_for_outcome)

    def _finish_task(self, work: WorkItem, wait_for_outcome: Callable[[], WorkOutcome]) -> None:
        """Pass the outcome to the state machine. Raise `FedgeError` if the device can't run the job."""
        outcome = wait_for_outcome()
        if isinstance(outcome, PreparationResult) and outcome.error:
            raise FedgeError(f"Device {work.device}: {outcome.error}")
        self._environment.running_task_count -= 1
        is_discarded = self._is_task_canceled and work.task.kind == "train"
        self.machine.handle_outcome(None if is_discarded else outcome, self._environment.clock.now)
        self._perform_actions()

    def _start_outage(self, will_delay_seconds: float = WILL_DELAY_SECONDS) -> None:
        """Start an outage, which ends the connection and loses the messages in flight."""
        clock = self._environment.clock
        if not self._outage_count:
            self._disconnected_at = clock.now
        if self._is_online:
            clock.schedule_at(clock.now + will_delay_seconds, self._publish_will, clock.now)
        self._outage_count += 1
        self._is_subscribed = False
        self._link.close_connection(clock.now)

    def _publish_will(self, disconnected_at: float) -> None:
        if disconnected_at == self._disconnected_at and not self._is_subscribed:
            self._environment.send_to_server(*self.machine.channel.disconnect_notice)

    def _sample_reconnect_delay(self) -> float:
        """Return the time from the end of an outage until the next connection attempt of the real client."""
        if self._disconnected_at is None:
            return 0.0
        now = self._environment.clock.now
        rng = self._environment.rng
        policy = ReconnectionPolicy(self.machine.channel.link, rng, self._disconnected_at)
        retry_seconds = min(policy.get_retry_interval(now), now - self._disconnected_at)
        return max(rng.uniform(0, retry_seconds), policy.record_failure(now, "closed"))

    def _end_outage(self) -> None:
        """End one outage. If it was the last, start a connection and schedule its reset."""
        self._outage_count -= 1
        if self._outage_count:
            return
        clock = self._environment.clock
        connection_id = self._link.connection_id
        subscribed_at = _round_up_to_tick(
            self._link.open_connection(clock.now + self._sample_reconnect_delay())
        )
        clock.schedule_at(subscribed_at, self._finish_handshake, connection_id)
        if self._profile.link.reset_seconds < math.inf:
            lifetime_seconds = self._environment.rng.expovariate(1 / self._profile.link.reset_seconds)
            clock.schedule_at(clock.now + lifetime_seconds, self._reset_connection, connection_id)

    def _finish_handshake(self, connection_id: int) -> None:
        if connection_id == self._link.connection_id and not self._outage_count:
            self._is_subscribed = True
            if not self._environment.conditions.has_default_network:
                state = self.machine.channel.link
                state.round_trip_seconds = 2 * self._profile.link.latency_seconds
                self._pings = SimulatedPings(self._environment.clock, self._link, state)
            self.machine.handle_connected(self._environment.clock.now)
            self._perform_actions()

    def _reset_connection(self, connection_id: int) -> None:
        if connection_id == self._link.connection_id and not self._outage_count:
            self._environment.idle_timer_count += 1  # The link may be too unreliable for any handshake.
            self._start_outage(will_delay_seconds=self._profile.link.latency_seconds)
            self._end_outage()

    def _start_period(self, is_online: bool) -> None:
        """Start an online or an offline period, and schedule the opposite one to follow it."""
        clock = self._environment.clock
        period_seconds = self._sample_period_seconds(is_online)
        clock.schedule_at(clock.now + period_seconds, self._start_period, not is_online)
        if is_online:
            self._end_outage()
        else:
            self._start_outage()

    def _sample_period_seconds(self, is_online: bool) -> float:
        conditions = self._environment.conditions
        return conditions.sample_period_seconds(self._profile.availability, is_online, self._environment.rng)


def _round_up_to_tick(time: float) -> float:
    return math.ceil(time * TICKS_PER_SECOND) / TICKS_PER_SECOND
