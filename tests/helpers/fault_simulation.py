"""Runs the real state machines on a virtual clock, with disks, processes and a broker that fail at random."""

import errno
import heapq
import itertools
import json
import math
import random
from collections import Counter, defaultdict
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import msgspec
import numpy as np

from broker_server.common.database import Database
from broker_server.deployment.store import DeploymentStore
from broker_server.fleet.registry import BrokerEndpoint, FleetRegistry
from broker_server.run.initialization import InitialModel
from broker_server.run.run import Run
from broker_server.state_machine import ServerStateMachine
from edge_client.protocol.actions import DeviceEvent
from edge_client.protocol.state_machine import DeviceStateMachine
from edge_client.protocol.state_store import OutboxEntry
from edge_client.protocol.work_items import ExportResult, PreparationResult, WorkItem
from fedge import _core, codecs
from fedge.job import Job
from fedge.model.input_spec import TensorSpec
from fedge.model.layout import TensorInfo
from fedge.model.plan import Plan
from fedge.protocol import envelope
from fedge.protocol.envelope import Publish, Topics
from fedge.protocol.fields import shorten_digest
from fedge.protocol.messages import DownlinkMessage, Receipt, TaskResult, UplinkMessage, Verdict
from fedge.seeds import derive_seed
from fedge.storage import MemoryDisk


def set_chunk_bytes(monkeypatch, chunk_bytes):
    """Limit chunks and inline blobs to `chunk_bytes`."""
    monkeypatch.setattr("fedge.protocol.chunking.CHUNK_BYTES", chunk_bytes)


class Crash(BaseException):
    """An injected crash of the process that is writing."""


class FaultyDisk(MemoryDisk):
    """Calls `inject_fault` before and after each write, and tracks what a power cut can undo."""

    def __init__(self, inject_fault, rng):
        super().__init__()
        self.inject_fault = inject_fault
        self.rng = rng
        self.durable = {}
        self.written = Counter()

    def write(self, name, data, private=False):
        self.inject_fault()
        super().write(name, data)
        self.durable[name] = b"".join(self.files[name])
        self.written[name] += len(self.durable[name])
        self.inject_fault()

    def append(self, name, *parts):
        data = b"".join(parts)
        split_index = self.rng.randint(0, len(data))
        super().append(name, data[:split_index])
        self.inject_fault()
        super().append(name, data[split_index:])
        self.written[name] += len(data)

    def sync(self, name):
        self.inject_fault()
        self.durable[name] = bytes(self.read(name))
        self.inject_fault()

    def remove(self, name):
        self.inject_fault()
        super().remove(name)

    def cut_power(self):
        for name in sorted(self.files.keys() | self.durable.keys()):
            now = bytes(self.read(name))
            durable = self.durable.get(name, b"")
            if now != durable and now.startswith(durable):
                kept = now[: self.rng.randint(len(durable), len(now))]
                self.files[name] = [kept, bytes(self.rng.randint(0, len(now) - len(kept)))]
            elif now != durable and self.rng.random() < 0.5:
                self.files[name] = [durable]
        self.durable = {name: bytes(self.read(name)) for name in self.files}


class FaultyDatabase(Database):
    """An in-memory database that calls `inject_fault` just before and after each commit."""

    def __init__(self):
        super().__init__(None)
        self.inject_fault = lambda: None

    @contextmanager
    def transaction(self):
        with super().transaction():
            yield
            self.inject_fault()
        self.inject_fault()


class FaultSimulation:
    """A server and its devices. Updates derive from a device's name and stage, so the result is known.

    `loss` is the probability that a message is lost, duplicated or delayed, `crashes` is that of a fault
    at each write, and `delay` is the latency in seconds.
    """

    device_class = None  # A subclass of SimulatedDevice may be set here.
    max_check_in_rate = math.inf  # A broker's quota lowers it.
    max_finalization_seconds = 0  # Above 0, each finalization ends after a random delay, as on a thread.

    def __init__(self, job, names, number=0, size=600, loss=0.0, crashes=0.0, delay=0.01):
        self.rng = random.Random(number)
        self.job = Job.load(job)
        self.loss_probability = loss
        self.crash_probability = crashes
        self.delay = delay
        self.crash_at_write = None  # If set, the process crashes at the write with this number.
        self.now = 0.0
        self.write_count = 0
        self.events = []
        self.sequence_numbers = itertools.count()
        self.plan = Plan(
            (TensorInfo("w", (size,)),),
            {"w": "w"},
            {},
            TensorSpec((1,), "float32"),
            None,
            "mse",
            0,
            (),
            True,
            1,
        )
        self.databases = FaultyDatabase(), FaultyDatabase(), FaultyDatabase()
        self.fleet = FleetRegistry(self.databases[0])
        self.topics = Topics(self.fleet.id)
        self.disk = FaultyDisk(self.maybe_inject_fault, self.rng)
        self.model_disk = FaultyDisk(self.maybe_inject_fault, self.rng)
        self.server = None
        self.is_broker_up = True
        self.broker_generation = 0
        self.published_messages = []  # This holds every message that was published.
        self.is_blocked = lambda topic, message: False
        self.accepted_stages = defaultdict(dict)  # The stage of each receipt sent, by device and digest.
        self.stages = {}  # The stage of each update, by digest.
        self.rounding_errors = {}  # The rounding error of each round's download.
        self.devices = {}
        for name in names:
            self.add_device(name)
        for database in self.databases:
            database.inject_fault = self.maybe_inject_fault
        self.schedule(0, self.start_server)

    def add_device(self, name, invite=None):
        invite = (
            invite or self.fleet.create_invites([name], BrokerEndpoint("embedded", "mqtt://127.0.0.1:1"))[0]
        )
        device = self.devices[name] = (self.device_class or SimulatedDevice)(self, name, invite)
        self.schedule(self.rng.random(), device.start)
        return device

    def schedule(self, seconds, action, *arguments):
        heapq.heappush(self.events, (self.now + seconds, next(self.sequence_numbers), action, arguments))

    def maybe_inject_fault(self):
        self.write_count += 1
        if self.write_count == self.crash_at_write or self.rng.random() < self.crash_probability:
            raise self.rng.choice([Crash(), Crash(), OSError(errno.ENOSPC, "No space left on device")])

    def run_until(self, condition, seconds=20_000):
        limit = self.now + seconds
        for _ in range(2_000_000):
            if condition():
                return
            assert self.events[0][0] < limit, "the condition was not met within the timeout"
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
        raise AssertionError("too many events occurred before the condition was met")

    def run_for(self, seconds):
        elapsed = []
        self.schedule(seconds, elapsed.append, True)
        self.run_until(lambda: elapsed, seconds + 1)

    def run_to_completion(self):
        devices = self.devices.values()
        self.run_until(
            lambda: (
                self.server
                and self.coordinator.is_done
                and all(device.is_done or device.has_left for device in devices)
            )
        )

    # The broker.

    def publish(self, topic, data):
        self.published_messages.append((topic, data))
        if not self.is_broker_up or self.is_blocked(topic, data):
            return
        for _ in range(
            (self.rng.random() >= self.loss_probability) + (self.rng.random() < self.loss_probability)
        ):
            # Some messages are delayed so long that later ones, or whole rounds, overtake them.
            extra_delay = (
                self.rng.expovariate(self.rng.choice([10, 0.1]))
                if self.rng.random() < self.loss_probability
                else 0
            )
            self.schedule(self.delay + extra_delay, self.deliver_message, topic, data, self.broker_generation)

    def deliver_message(self, topic, data, generation=None):
        if not self.is_broker_up or generation not in (None, self.broker_generation):
            return
        if "/up/" in topic:
            self.apply_server_event(lambda server: server.handle_message(topic, data, self.now))
        for device in self.devices.values():
            if device.machine and topic in device.machine.channel.subscriptions:
                device.apply_event(lambda machine: machine.handle_message(topic, data, self.now))

    def restart_broker(self):
        def start_broker():
            self.is_broker_up = True
            self.schedule(
                self.rng.random(), self.apply_server_event, lambda server: server.handle_connected()
            )
            for device in self.devices.values():
                self.schedule(
                    self.rng.random(), device.apply_event, lambda machine: machine.handle_connected(self.now)
                )

        self.is_broker_up = False
        self.broker_generation += 1
        self.schedule(self.rng.expovariate(0.5), start_broker)

    def decode_message(self, topic, data):
        """Return the request or response in a sealed message, or None if it cannot be opened."""
        device = self.devices.get(topic.rpartition("/")[2])
        for instance in reversed(device.instances if device else ()):
            with suppress(ValueError):
                if "/up/" in topic:
                    return envelope.unseal_message(device.key, data, UplinkMessage).request
                return envelope.unseal_message(device.key, data, DownlinkMessage, instance).response
        return None

    # The server.

    def start_server(self):
        try:
            options = {"run_finalization": self.finalize_later} if self.max_finalization_seconds else {}
            server = ServerStateMachine(
                self.fleet,
                self.topics,
                self.now,
                max_check_in_rate=self.max_check_in_rate,
                deployments=DeploymentStore(self.databases[2], self.model_disk),
                **options,
            )
            self.open_runs(server)
            self.server = server
        except (Crash, OSError):
            self.schedule(1, self.start_server)
            return
        self.timer_deadline = math.inf
        self.apply_server_event(lambda server: server.handle_connected())

    def open_runs(self, server):
        initial_model = InitialModel(self.plan, np.zeros(self.plan.layout.size, np.float32))
        self.run = Run(self.job, self.databases[1], self.disk, lambda: initial_model)
        self.record_rounding_errors(self.run.model_updater)
        self.coordinator = server.add_run(self.run, self.now)

    def handle_ended_runs(self, server):
        for failed_run in server.take_failed_runs():
            raise failed_run.error

    def cut_server_power(self):
        self.disk.cut_power()

    def finalize_later(self, finalize):
        """Return a future that gets the result of `finalize` after a delay, unless the server has died."""
        future = Future()
        server = self.server

        def complete_future():
            if server is self.server:
                self.apply_server_event(lambda _: future.set_result(finalize()))

        self.schedule(self.rng.uniform(0, self.max_finalization_seconds), complete_future)
        return future

    def record_rounding_errors(self, model_updater):
        publish_model = model_updater.publisher.publish_model

        def publish_and_record(weights, history, updates, progress):
            unrounded = weights.model.copy()
            rounded, history = publish_model(weights, history, updates, progress)
            self.rounding_errors[progress.round] = rounded.model.astype(float) - unrounded
            return rounded, history

        model_updater.publisher.publish_model = publish_and_record

    def get_unrounded_model(self):
        """Return the server's model without the rounding errors of its downloads."""
        return self.run.read_weights() - sum(self.rounding_errors.values())

    def kill_server(self, seconds=None):
        if self.server:
            self.server = None
            if self.rng.random() < 0.5:
                self.cut_server_power()
            self.schedule(seconds or self.rng.expovariate(0.3), self.start_server)

    def apply_server_event(self, event):
        if not (server := self.server):
            return
        try:
            event(server)
            if server.sessions.has_enrollment_requests:
                server.refresh_fleet(self.now)
            outgoing = server.step(self.now)
            self.handle_ended_runs(server)
        except (Crash, OSError):
            self.kill_server()
            return
        for topic, data in outgoing:
            self.record_receipt(topic, data)
            self.publish(topic, data)
        if server.next_deadline < self.timer_deadline:
            self.timer_deadline = server.next_deadline
            self.schedule(
                max(server.next_deadline - self.now, 0), self.handle_timer, server, server.next_deadline
            )

    def record_receipt(self, topic, data):
        receipt = len(data) < 150 and self.decode_message(topic, data)
        if isinstance(receipt, Receipt) and receipt.verdict == Verdict.ACCEPTED:
            self.accepted_stages[topic.rpartition("/")[2]][receipt.update_id] = self.stages[receipt.update_id]

    def handle_timer(self, server, deadline):
        if server is self.server and deadline == self.timer_deadline:
            self.timer_deadline = math.inf
            self.apply_server_event(lambda _: None)

    def record_update(self, update, stage):
        self.stages[shorten_digest(_core.compute_digest(update))] = stage

    def read_records(self, name="metrics.jsonl", disk=None):
        return [json.loads(line) for line in bytes((disk or self.disk).read(name)).splitlines()]

    def make_update(self, name, stage):
        rng = np.random.default_rng(derive_seed(name, stage))
        return rng.normal(0, 0.01, self.plan.layout.size).astype(np.float32)

    def make_payload(self, name, stage):
        return codecs.encode([self.make_update(name, stage)], self.job.codec, 0)

    def assert_updates_counted_once(self):
        """Assert that the model holds every accepted update exactly once, and nothing else."""
        records = self.read_records("rounds.jsonl")
        assert [line["round"] for line in self.read_records()] == list(range(1, self.job.rounds + 1))
        queues = {name: sorted(stages.values()) for name, stages in self.accepted_stages.items()}
        model = np.zeros(self.plan.layout.size)
        late_updates = {}
        for record in records:
            assert len(record["devices"]) >= self.job.get_round_size(len(self.devices))[1]
            stages = {name: queues[name].pop(0) for name in record["devices"]}
            stages |= {name: late_updates[name] for name in record.get("reused", ())}
            late_updates |= {name: stages[name] for name in record.get("late", ())}
            model += self.compute_round_change(stages, record["round"])
        assert not any(queues.values()), "an accepted update was lost"
        np.testing.assert_allclose(self.get_unrounded_model(), model, atol=1e-6)
        for name, device in self.devices.items():
            if not device.has_left:
                assert device.final_model == self.run.read_weights().tobytes()
                assert int(device.machine.store.read_algorithm_state(self.run.id) or 0) == len(
                    self.accepted_stages[name]
                )

    def compute_round_change(self, stages, round_number):
        """Return the expected change of the model in a round, given the stage of each device's update."""
        updates = [codecs.decode(self.make_payload(*item))[0].astype(float) for item in stages.items()]
        staleness = round_number - np.array(list(stages.values()))
        factors = 1 / np.sqrt(1 + staleness)
        if self.job.round.mode == "synchronous":  # A late update is cut to the median norm of the others.
            norms = np.linalg.norm(updates, axis=1)
            median_norm = np.median(norms if staleness.all() else norms[staleness == 0])
            factors = np.where(staleness > 0, np.minimum(median_norm / norms, 1), 1)
        weights = [self.devices[name].example_count for name in stages]
        return np.average(factors[:, None] * updates, axis=0, weights=weights)


class SimulatedDevice:
    """A device state machine with a faulty disk, whose tasks return synthetic updates."""

    def __init__(self, world, name, invite):
        self.world = world
        self.name = name
        self.invite = invite
        self.disk = FaultyDisk(world.maybe_inject_fault, world.rng)
        self.example_count = world.rng.randint(1, 100)
        self.training_seconds = world.rng.choice([0.01, 0.3, 3])
        self.machine = None
        self.key = None
        self.instances = []  # The instance number of each start.
        self.has_left = False
        self.posted_stages = set()
        self.events = []
        self.tamper = lambda update: update

    @property
    def final_model(self):
        """The weights in the device's model.onnx, which a simulated export fills with nothing else."""
        return bytes(self.disk.read("model.onnx")[: 4 * self.world.plan.layout.size])

    @property
    def is_done(self):
        return self.final_model and self.machine and not self.machine.is_busy

    def start(self):
        if self.machine or self.has_left:
            return
        try:
            self.machine = DeviceStateMachine(self.invite, self.disk, self.world.rng)
        except (Crash, OSError):
            self.world.schedule(1, self.start)
            return
        self.key = self.machine.store.identity.key
        self.instances.append(self.machine.channel._instance)
        self.timer_deadline = math.inf
        self.connect()

    def connect(self):
        self.apply_event(lambda machine: machine.handle_connected(self.world.now))

    def kill(self, seconds=None):
        if self.machine:
            self.machine = None
            if self.world.rng.random() < 0.5:
                self.disk.cut_power()
            self.world.schedule(seconds or self.world.rng.expovariate(0.2), self.start)

    def leave_permanently(self):
        self.has_left = True
        self.machine = None

    def apply_event(self, event, expected_machine=None):
        world = self.world
        machine = self.machine
        if not machine or expected_machine not in (None, machine):
            return
        try:
            event(machine)
        except (Crash, OSError):
            self.kill()
            return
        if machine.store.outbox:
            self.posted_stages.add(machine.store.outbox.stage)
        for action in machine.take_actions():
            match action:
                case Publish():
                    world.publish(*action)
                case WorkItem():
                    outcome = self.execute_work(action)
                    seconds = self.training_seconds if action.task.kind == "train" else 0.05
                    world.schedule(
                        seconds,
                        self.apply_event,
                        lambda m, o=outcome: m.handle_outcome(o, world.now),
                        machine,
                    )
                case DeviceEvent():
                    self.events.append(action)
                    if action.kind == "refused":
                        self.leave_permanently()
        if machine.next_deadline < self.timer_deadline:
            self.timer_deadline = machine.next_deadline
            world.schedule(
                max(machine.next_deadline - world.now, 0),
                self.apply_event,
                lambda m, d=machine.next_deadline: self.handle_timer(m, d),
                machine,
            )

    def handle_timer(self, machine, deadline):
        if deadline == self.timer_deadline:
            self.timer_deadline = math.inf
            machine.handle_timer(max(self.world.now, deadline))

    def execute_work(self, work):
        task = work.task
        world = self.world
        if task.kind == "prepare":
            return PreparationResult((world.plan.layout.size,), self.example_count)
        if task.kind == "deliver":
            return ExportResult(work.model.weights().tobytes())
        update = TaskResult(
            task.run_id, task.stage, self.example_count, memoryview(world.make_payload(self.name, task.stage))
        )
        tampered = self.tamper(update)
        assert tampered is not update or task.stage not in self.posted_stages, (
            "a finished update is trained again"
        )
        encoded = tampered if isinstance(tampered, bytes) else msgspec.msgpack.encode(tampered)
        world.record_update(encoded, task.stage)
        return OutboxEntry(task.run_id, task.stage, encoded, b"%d" % (int(work.algorithm_state or 0) + 1))


def create_simulation(names, rounds=3, codec="none", size=600, **round):
    simulation = FaultSimulation(
        {"rounds": rounds, "round": round, "compression": {"codec": codec}}, names, size=size
    )
    for device in simulation.devices.values():
        device.training_seconds = 0.1
    return simulation


def list_round_devices(simulation):
    return ["".join(record["devices"]) for record in simulation.read_records("rounds.jsonl")]
