"""A running device: the driver that connects its state machine to MQTT, storage and a training thread."""

import logging
import math
import os
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from edge_client.collection.collector import TopicCollectors
from edge_client.gates import Gate
from edge_client.privacy.policy import Policy
from edge_client.protocol.actions import DeviceEvent
from edge_client.protocol.connection_settings import ConnectionSettings
from edge_client.protocol.login_name import LoginNaming
from edge_client.protocol.model_files import DirectoryModelFiles, get_model_name
from edge_client.protocol.model_store import ModelStore, SlotChange
from edge_client.protocol.state_directory import get_fleet_directory, lock_fleet_directory
from edge_client.protocol.state_machine import DeviceStateMachine
from edge_client.protocol.wake import WakeStateMachine
from edge_client.protocol.work_items import LimitTraining, WorkItem, WorkOutcome
from edge_client.resources.available_memory import get_available_memory
from edge_client.resources.traffic_budget import MonthlyBudget
from edge_client.tasks.executor import TaskExecutor
from edge_client.tasks.job_context import DeviceConfig
from fedge import plugins
from fedge.algorithms import FedAvg, load_custom_algorithm
from fedge.checksums import compute_checksum
from fedge.data.source import DataLocation
from fedge.errors import FedgeError
from fedge.features.cache import DEFAULT_CACHE_BYTES
from fedge.model.label import ModelLabel
from fedge.mqtt_client import Connected, Disconnected, MessageReceived, MqttClient, MqttEvent, Tls
from fedge.protocol.envelope import Publish
from fedge.protocol.limits import MAX_WAKE_PERIOD_SECONDS
from fedge.storage import DirectoryDisk

GATE_CHECK_INTERVAL_SECONDS = 10.0
DELIVERY_ACK_TIMEOUT_SECONDS = 2.0  # The time for the server to record that the final model has arrived.
NEW_LOGIN_TIMEOUT_SECONDS = 5.0  # The fleet's own broker may take this long to load a new login.
PACKET_OVERHEAD_BYTES = 120  # The MQTT, TLS, TCP and IP headers of a message and its acknowledgement.

log = logging.getLogger(__name__)


class RefusedError(FedgeError):
    """The server or its broker has rejected this device. Retrying does not help."""


class StopRequest:
    """The event that `Device.stop` queues."""


DriverEvent: TypeAlias = MqttEvent | Future[WorkOutcome] | StopRequest
ModelCallback: TypeAlias = Callable[[Path, ModelLabel | None], object]


class DeviceDriver:
    """Performs the state machine's I/O, for the duration of one `Device.run`."""

    def __init__(
        self,
        resources: ExitStack,
        settings: ConnectionSettings,
        state_directory: Path,
        executor: TaskExecutor,
        events: queue.SimpleQueue[DriverEvent],
        *,
        gates: Sequence[Gate],
        monthly_budget_bytes: int | None,
        exit_when_done: bool,
        wake_period_seconds: int | None,
        policy_checksum: int,
        on_model_change: ModelCallback | None,
    ) -> None:
        """Lock and load the device's state, and start to connect. Closing `resources` undoes both.

        Unless `wake_period_seconds` is None, the driver runs one wake.
        """
        self._settings = settings
        self._state_directory = state_directory
        self._executor = executor
        self._events = events
        self._gates = list(gates)
        self._on_model_change = on_model_change
        self._exits_after_job = exit_when_done or wake_period_seconds is not None
        self._exit_deadline = math.inf
        self._disconnect_reason = ""
        self._disconnected_at = 0.0

        fleet_directory = self._fleet_directory = get_fleet_directory(state_directory, settings.invite)
        resources.enter_context(lock_fleet_directory(fleet_directory))
        budget_disk = DirectoryDisk(state_directory / "privacy")
        disk = DirectoryDisk(fleet_directory)
        models = ModelStore(disk, DirectoryModelFiles(state_directory, fleet_directory), policy_checksum)
        arguments = settings.invite, disk, random.SystemRandom()
        self.wake: WakeStateMachine | None = None
        if wake_period_seconds is not None:
            self.wake = WakeStateMachine(
                *arguments,
                budget_disk=budget_disk,
                wake_period_seconds=wake_period_seconds,
                now=time.monotonic(),
                models=models,
            )
        self._state_machine = self.wake or DeviceStateMachine(
            *arguments, budget_disk=budget_disk, models=models
        )
        self._state_machine.reporter.shares_errors = executor.device_config.policy.share_errors
        self._naming = LoginNaming(settings, self._state_machine.store)
        self._traffic_budget: MonthlyBudget | None = None
        if monthly_budget_bytes is not None:
            self._traffic_budget = MonthlyBudget(state_directory / "budget", monthly_budget_bytes)
            resources.callback(self._traffic_budget.close)
            self._gates.append(self._traffic_budget)
        self._thread_pool = resources.enter_context(
            ThreadPoolExecutor(1, "fedge-training", _lower_thread_priority)
        )
        self._client_scope = resources.enter_context(ExitStack())
        self._mqtt_client = self._open_mqtt_client()

    @property
    def is_working(self) -> bool:
        """Whether a task is running on the training thread."""
        return self._state_machine.is_working

    @property
    def is_idle(self) -> bool:
        """Whether the device expects no task."""
        return self._state_machine.channel.link.is_idle

    @property
    def version_error(self) -> str:
        """The explanation if the server uses another version of the protocol, or an empty string."""
        return self._state_machine.version_error

    def set_exit_deadline(self, deadline: float) -> None:
        """End `receive_events` when `time.monotonic()` reaches `deadline`."""
        self._exit_deadline = deadline

    def request_exit(self) -> None:
        """End `receive_events` after the current event, and start no further task."""
        self._exit_deadline = -math.inf

    def receive_events(self) -> Iterator[DriverEvent]:
        """Yield events for `handle_event` until the exit deadline. Run gates, timers and actions between."""
        state_machine = self._state_machine
        next_gate_check = 0.0 if self._gates else math.inf
        while (now := time.monotonic()) < self._get_exit_deadline():
            if now >= next_gate_check:
                next_gate_check = now + GATE_CHECK_INTERVAL_SECONDS
                pause_reason = self._check_gates()
                state_machine.set_paused(pause_reason, now)
                if pause_reason and self.wake and not state_machine.is_busy:
                    return
            if refusal_reason := self._naming.get_final_refusal(now):
                raise RefusedError(f"The server refused this device: {refusal_reason}")
            state_machine.handle_timer(now)
            self._perform_actions()
            deadline = min(state_machine.next_deadline, next_gate_check, self._get_exit_deadline())
            timeout = min(max(deadline - time.monotonic(), 0), 3600)
            with suppress(queue.Empty):
                yield self._events.get(timeout=timeout)
            self._perform_actions()

    def handle_event(self, event: DriverEvent) -> None:
        """Pass `event` to the state machine. Raise RefusedError if the broker has revoked the login."""
        now = time.monotonic()
        match event:
            case MessageReceived(topic, payload):
                self._record_traffic(topic, payload)
                self._state_machine.handle_message(topic, payload, now)
            case Future():
                self._state_machine.handle_outcome(event.result(), now)
            case Connected():
                log.info("Connected to %s.", self._settings.address)
                self._disconnect_reason = ""
                self._state_machine.handle_connected(now)
            case Disconnected():
                self._handle_disconnected(event, now)
            case StopRequest():
                self.request_exit()

    def shut_down(self) -> None:
        """Cancel the running task, and tell the server that this device is leaving."""
        self._executor.cancel_event.set()
        self._state_machine.take_actions()  # Discard the pending actions.
        self._state_machine.announce_departure()
        self._perform_actions()

    def _get_exit_deadline(self) -> float:
        return min(self._exit_deadline, self.wake.exit_deadline) if self.wake else self._exit_deadline

    def _check_gates(self) -> str:
        """Return the reason of the first closed gate, or an empty string if all are open."""
        with plugins.wrap_user_errors("A gate"):
            for gate in self._gates:
                if reason := gate():
                    return reason
        return ""

    def _handle_disconnected(self, event: Disconnected, now: float) -> None:
        if self._exits_after_job and self._exit_deadline < math.inf:
            return  # The server and its broker exit once the final model is delivered.
        if event.reason != self._disconnect_reason:
            log.warning("%s Still trying.", event.reason)
            self._disconnect_reason = event.reason
            self._disconnected_at = now
        elif (
            event.denied
            and self._settings.uses_fleet_broker
            and now > self._disconnected_at + NEW_LOGIN_TIMEOUT_SECONDS
        ):
            raise RefusedError(
                "The fleet's broker refuses this device: it or its invite was revoked, or the server's home "
                f"was restored from an older backup. Delete {self._fleet_directory}, and start the device "
                "with a new invite from `fedge invite`."
            )

    def _perform_actions(self) -> None:
        for action in self._state_machine.take_actions():
            match action:
                case Publish(topic, payload):
                    self._record_traffic(topic, payload)
                    self._mqtt_client.publish(topic, payload)
                case WorkItem() if self._exit_deadline > -math.inf:
                    self._executor.cancel_event.clear()
                    future = self._thread_pool.submit(self._executor.execute, action)
                    future.add_done_callback(self._events.put)
                case LimitTraining(work, request):
                    work.time_limit.apply_request(request, time.monotonic())
                case SlotChange():
                    self._announce_model(action)
                case DeviceEvent("delivered"):
                    log.info("The job is done.")
                    if self._exits_after_job:
                        self._await_acknowledgement()
                case DeviceEvent("enrolled") if self._settings.uses_fleet_broker:
                    self._mqtt_client = self._open_mqtt_client()
                case DeviceEvent("cancel"):
                    self._executor.cancel_event.set()
                case DeviceEvent("refused", reason) if self._naming.try_generated_name(
                    reason, time.monotonic()
                ):
                    self._mqtt_client = self._open_mqtt_client()
                case DeviceEvent("refused", reason):
                    raise RefusedError(f"The server refused this device: {reason}")
                case DeviceEvent("unable", error) if error and self._exits_after_job:
                    raise FedgeError(error)
                case DeviceEvent("done") if self._exits_after_job:
                    self.request_exit()

    def _announce_model(self, change: SlotChange) -> None:
        """Log `change`, and pass it to the application."""
        path = self._state_directory / get_model_name(change.slot)
        label = change.label
        origin = f"the model of run {label.run}, round {label.round}" if label else "its previous model"
        log.info("%s is now %s.", path, origin)
        if self._on_model_change:
            try:
                self._on_model_change(path, label)
            except Exception:
                log.exception("on_model_change has failed for %s.", path)

    def _await_acknowledgement(self) -> None:
        """Exit soon, even if the server's response to the last check-in is lost."""
        # A lost connection takes four round trips to replace, and the check-in takes one more.
        link_seconds = 5 * (self._state_machine.channel.link.round_trip_seconds or 0.0)
        ack_deadline = time.monotonic() + DELIVERY_ACK_TIMEOUT_SECONDS + link_seconds
        self._exit_deadline = min(self._exit_deadline, ack_deadline)

    def _open_mqtt_client(self) -> MqttClient:
        """Close the previous client, if any, and start one with the device's current login."""
        channel = self._state_machine.channel
        identity = self._state_machine.store.identity
        address, tls = self._settings.get_credentials(identity, channel.login)
        # Two clients with one id would evict each other before the server could report the clone.
        client_id = self._settings.client_id or f"{identity.name}-{os.urandom(4).hex()}"
        self._client_scope.close()
        client = MqttClient(
            address,
            client_id,
            channel.subscriptions,
            self._events.put,
            tls,
            link=channel.link,
            will=channel.disconnect_notice,
        )
        return self._client_scope.enter_context(client)

    def _record_traffic(self, topic: str, payload: bytes) -> None:
        """Charge one message to the monthly budget."""
        if self._traffic_budget:
            segmented_bytes = len(payload) * 21 // 20  # Add 5% for the headers of further packets.
            self._traffic_budget.record_traffic(len(topic) + segmented_bytes + PACKET_OVERHEAD_BYTES)


class Device:
    """The Python API of `fedge-client`. docs/fleet.md describes the arguments."""

    def __init__(
        self,
        invite: str | Path,
        data: DataLocation | None = None,
        state: str | Path = "fedge-state",
        *,
        job_data: Mapping[str, DataLocation] = {},
        trainer: object = None,
        algorithm: type[FedAvg] | str | None = None,
        policy: str | Path | Mapping[str, Any] | None = None,
        gates: Sequence[Gate] = (),
        monthly_budget: int | None = None,
        threads: int = 1,
        cache_size: int = DEFAULT_CACHE_BYTES,
        broker: str | None = None,
        topic_prefix: str | None = None,
        client_id: str | None = None,
        tls: Tls | None = None,
        on_model_change: ModelCallback | None = None,
    ) -> None:
        self.connection_settings = ConnectionSettings.load(
            Path(invite), broker, topic_prefix, tls or Tls(), client_id
        )
        self.state = Path(state)
        algorithm_class = load_custom_algorithm(algorithm, Path.cwd()) if algorithm else None
        loaded_policy = Policy() if policy is None else Policy.load(policy)
        cache_path = get_fleet_directory(self.state, self.connection_settings.invite) / "features"
        config = DeviceConfig(
            trainer, algorithm_class, threads, get_available_memory, loaded_policy, cache_path, cache_size
        )
        self._collectors = TopicCollectors(self.state)
        job_data = {name: self._collectors.register_source(source) for name, source in job_data.items()}
        data = None if data is None else self._collectors.register_source(data)
        self._executor = TaskExecutor(data, config, job_data)
        self._gates = list(gates)
        self._monthly_budget_bytes = monthly_budget
        self._policy_checksum = compute_checksum(loaded_policy)
        self._on_model_change = on_model_change
        self._events: queue.SimpleQueue[DriverEvent] = queue.SimpleQueue()

    def run(self, *, exit_when_done: bool = False, once: bool = False, wake_every: int = 0) -> int | None:
        """Run the fleet's tasks until `stop`, the end of a job (`exit_when_done`) or of a wake (`once`).

        With `once`, return the seconds until the next wake is worthwhile. `wake_every` is then the period
        of the caller's timer in seconds, if it has one. Raise RefusedError if the server rejects the device.
        With `exit_when_done` or `once`, raise FedgeError if the device cannot work on the job.
        """
        if wake_every and not (once and 0 < wake_every <= MAX_WAKE_PERIOD_SECONDS):
            raise FedgeError(
                f"--wake-every is {wake_every}, but needs --once and 1 to {MAX_WAKE_PERIOD_SECONDS} seconds."
            )
        period_seconds = math.ceil(wake_every) if once else None
        with self.start_driver(exit_when_done=exit_when_done, wake_period_seconds=period_seconds) as driver:
            for event in driver.receive_events():
                driver.handle_event(event)
        return driver.wake.sleep_seconds if driver.wake else None

    def stop(self) -> None:
        """Make `run` return. This is safe to call from another thread or a signal handler."""
        self._events.put(StopRequest())

    @contextmanager
    def start_driver(
        self, *, exit_when_done: bool = False, wake_period_seconds: int | None = None
    ) -> Iterator[DeviceDriver]:
        """Yield a driver for a caller that runs its own event loop, and shut it down afterwards."""
        with ExitStack() as resources:
            driver = DeviceDriver(
                resources,
                self.connection_settings,
                self.state,
                self._executor,
                self._events,
                gates=self._gates,
                monthly_budget_bytes=self._monthly_budget_bytes,
                exit_when_done=exit_when_done,
                wake_period_seconds=wake_period_seconds,
                policy_checksum=self._policy_checksum,
                on_model_change=self._on_model_change,
            )
            resources.callback(driver.shut_down)
            resources.enter_context(self._collectors.collect_readings(wake_period_seconds is not None))
            yield driver


def _lower_thread_priority() -> None:
    """Lower the calling thread's priority. On Linux the network thread keeps its own."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 10)
