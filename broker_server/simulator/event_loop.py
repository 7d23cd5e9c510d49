"""The event loop that drives the server and the simulated devices on one virtual clock."""

import logging
import random
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial

from broker_server.common.database import Database
from broker_server.coordinator.coordinator import Coordinator
from broker_server.coordinator.refusals import TooManyRefusalsError
from broker_server.coordinator.traffic_log import record_extra_traffic
from broker_server.fleet.registry import BrokerEndpoint, FleetRegistry
from broker_server.run.run import Run
from broker_server.simulator.clock import VirtualClock
from broker_server.simulator.data_bill import DeviceBill
from broker_server.simulator.delivery_traffic import compute_delivery_traffic
from broker_server.simulator.device_profiles import FleetConditions
from broker_server.simulator.idle_traffic import compute_idle_month_bytes
from broker_server.simulator.local_executor import LocalExecutor
from broker_server.simulator.simulated_device import DeviceEnvironment, SimulatedDevice
from broker_server.simulator.wake_schedule import SleepingDevice, create_wake_schedules
from broker_server.state_machine import ServerStateMachine
from fedge.errors import FedgeError
from fedge.protocol.chunking import describe_blob
from fedge.protocol.envelope import Topics
from fedge.protocol.messages import TaskKind
from fedge.seeds import derive_seed
from fedge.settings import Fleet

FORWARD_PASS_COST = 1 / 3  # The time to evaluate an example, relative to the time to train on it.
MAX_IDLE_TIMER_COUNT = 50_000  # After this many without progress, plus some for each device, a run is stuck.

log = logging.getLogger(__name__)


class SimulationLoop:
    """Passes messages and timer events between the server state machine and the simulated devices."""

    def __init__(self, run: Run, executor: LocalExecutor, conditions: FleetConditions) -> None:
        """Create the server and one device per dataset. Raise `FedgeError` if too few have examples."""
        job = run.job
        example_counts = [len(examples) for examples in executor.datasets.values()]
        self._run = run
        self._clock = VirtualClock()
        self._eligible_count = sum(count > 0 for count in example_counts)
        target_updates, self._min_updates = job.get_round_size(len(example_counts))
        if self._eligible_count < self._min_updates:
            raise FedgeError(
                f"A round needs {self._min_updates} updates, but only {self._eligible_count} devices have "
                "examples. Add devices, or lower round.devices, round.min_devices or aggregation.f."
            )
        if len(example_counts) < target_updates:
            log.warning(
                "round.devices is more than the %d devices, so each round runs until its deadline.",
                self._eligible_count,
            )

        self._database = Database(None)
        fleet = FleetRegistry(self._database)
        invites = fleet.create_invites(list(executor.datasets), BrokerEndpoint("outside", ""))
        self._server = ServerStateMachine(fleet, Topics(fleet.id), 0.0)
        self._coordinator = self._server.add_run(run, 0.0, Fleet())  # Simulated devices have no tags.
        self._needs_step = False  # Whether a message has arrived since the server's last step.
        self._last_progress = (0, 0)  # The stage number and its count of accepted updates.

        epochs_by_task = _compute_epochs_by_task(run)
        self._environment = DeviceEnvironment(
            clock=self._clock,
            conditions=conditions,
            rng=random.Random(derive_seed(job.seed, "simulation")),
            round_deadline_seconds=job.round.base_deadline,
            epochs_by_task=epochs_by_task,
            send_to_server=self._deliver_to_server,
            start_task=executor.start_task,
        )
        # At this speed, the longest task takes a quarter of the deadline.
        min_default_speed = 4 * max(epochs_by_task.values()) * max(example_counts) / job.round.base_deadline
        profiles = conditions.sample_profiles(len(example_counts), min_default_speed, job.seed)
        self._profiles = dict(zip(executor.datasets, profiles, strict=True))
        self._simulates_delivery = not conditions.has_default_network
        schedules = create_wake_schedules(conditions, len(example_counts), job.seed)
        self._devices: dict[str, SimulatedDevice | SleepingDevice] = {}
        for invite, count, profile, schedule in zip(
            invites, example_counts, profiles, schedules, strict=True
        ):
            arguments = invite, count, profile, self._environment
            device = SleepingDevice(*arguments, schedule) if schedule else SimulatedDevice(*arguments)
            self._devices[invite.name] = device

    def run_to_completion(self, on_progress: Callable[[Coordinator], None]) -> None:
        """Run until the final model is delivered, calling `on_progress` after each advance of the clock.

        Over the default network the delivery is computed, which is faster in a large fleet. Raise
        `FedgeError` if a round can never finish.
        """
        with closing(self._database), closing(self._server.deployments):
            while not self._is_finished:
                self._clock.advance(self._server.next_deadline)
                if self._needs_step or self._server.next_deadline <= self._clock.now:
                    self._step_server()
                on_progress(self._coordinator)
            self._coordinator.record_traffic()
            if not self._simulates_delivery:
                server = self._server
                delivery = compute_delivery_traffic(server.deployments, server.sessions, self._environment)
                record_extra_traffic(self._run, delivery.bytes_up, delivery.bytes_down)

    def get_delivery_times(self) -> dict[str, float]:
        """Return the time at which each device got the final model. Any other device was offline."""
        return self._environment.delivered_at

    def get_total_seconds(self) -> float:
        """Return the time of the last delivery, or of the simulation's end if there was none."""
        return max(self._environment.delivered_at.values(), default=self._clock.now)

    def compute_data_bills(self) -> dict[str, DeviceBill]:
        """Return the data that each device has used, and would use in an idle month."""
        compute_idle_bytes = cache(
            partial(compute_idle_month_bytes, self._server, self._environment.conditions)
        )
        return {
            name: DeviceBill.from_usage(
                self._environment.data_usage[name],
                device.compute_idle_month_bytes()
                if isinstance(device := self._devices[name], SleepingDevice)
                else compute_idle_bytes(profile.link.loss, profile.link.reset_seconds, profile.availability),
            )
            for name, profile in self._profiles.items()
        }

    @property
    def _is_finished(self) -> bool:
        return self._coordinator.is_done if self._simulates_delivery else self._run.is_finished

    def read_algorithm_state(self, device: str) -> bytes:
        """Return the algorithm state that `device` will have once its last receipt has arrived."""
        store = self._devices[device].machine.store
        outbox = store.outbox
        if outbox and outbox.algorithm_state:
            committed_update = self._run.state_store.get_committed_update(device)
            if describe_blob(outbox.update).digest == committed_update.digest:
                return outbox.algorithm_state
        return bytes(store.read_algorithm_state(self._run.id))

    def _deliver_to_server(self, topic: str, data: bytes) -> None:
        coordinator = self._coordinator
        accepted_before = coordinator.accepted_count
        self._server.handle_message(topic, data, self._clock.now)
        # Step after each accepted update, so that simultaneous updates can't overfill a round.
        if coordinator.accepted_count != accepted_before:
            self._step_server()
        self._needs_step = True

    def _step_server(self) -> None:
        """Step the server, route its messages, and share the model of a new stage with the devices."""
        if self._is_finished:
            return
        self._needs_step = False
        if self._server.sessions.enrollment_requests:
            self._server.refresh_fleet(self._clock.now)
        for message in self._server.step(self._clock.now):
            self._devices[message.topic.rpartition("/")[2]].schedule_delivery(message)
        for failed_run in self._server.take_failed_runs():
            raise failed_run.error
        stage = self._coordinator.stage
        models = self._environment.models_by_stage
        if stage.model_history and stage.number not in models:
            models = {number: model for number, model in models.items() if number >= stage.oldest_stage}
            models[stage.number] = stage.model_history.model
            self._environment.models_by_stage = models
        if not self._run.is_finished:
            self._check_for_stall()

    def _check_for_stall(self) -> None:
        """Raise `FedgeError` if the current round can never get enough updates."""
        coordinator = self._coordinator
        progress = (coordinator.stage.number, coordinator.accepted_count)
        if progress != self._last_progress or coordinator.sleepers.is_holding:
            self._last_progress = progress
            self._environment.idle_timer_count = 0
        # A device that is selected again starts from the same model and seed, so it fails again.
        refusals = coordinator.participants.refused
        if refusals and self._eligible_count - len(refusals) < self._min_updates:
            raise TooManyRefusalsError(
                coordinator.stage.round, self._min_updates, refusals, self._eligible_count
            )
        if self._environment.idle_timer_count > MAX_IDLE_TIMER_COUNT + 500 * len(self._devices):
            awaited_devices = coordinator.participants.get_awaited_devices()
            device, reason = next(iter(awaited_devices.items()), ("more devices", "the fleet has none"))
            raise FedgeError(
                f"Round {coordinator.stage.round} has {coordinator.accepted_count} updates and is stuck, "
                f"waiting for {device} ({reason}). Lower round.devices, round.min_devices or round.deadline."
            )


def _compute_epochs_by_task(run: Run) -> dict[TaskKind, float]:
    """Return the cost of each kind of task, in training epochs over all of a device's examples."""
    training = run.job.make_client_config(run.id).training
    holdout_fraction = run.job.evaluation.holdout
    training_fraction = 1 - holdout_fraction
    return {
        "train": training_fraction * training.epochs,
        "evaluate": training_fraction * training.fine_tune_epochs + FORWARD_PASS_COST * holdout_fraction,
    }
