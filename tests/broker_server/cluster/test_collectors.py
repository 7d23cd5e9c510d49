"""Shard collectors on a virtual clock. They crash, or are replaced and keep running."""

import logging
import math
import os
import pickle
import random
from collections import deque
from functools import partial

import pytest

from broker_server.cluster.distributed_collector import DistributedCollector
from broker_server.cluster.shard_collector import ShardCollector
from broker_server.state_machine import NO_LOAD, ServerBackend, ServerStateMachine
from fedge.protocol.envelope import get_shard_index
from fedge.protocol.messages import FinishRequest, Receipt, Verdict
from tests.helpers import fault_simulation
from tests.helpers.fault_simulation import Crash, FaultSimulation, set_chunk_bytes

SCHEDULE_COUNT = int(os.environ.get("FEDGE_SCHEDULES", 60))
ROUND_SETTINGS = [
    {"min_devices": 4, "deadline": 10},
    {"devices": 2, "min_devices": 2, "spare": 1, "deadline": 10},
    {"devices": 2, "mode": "buffered", "max_staleness": 2, "deadline": 10},
]


class SubdirectoryDisk:
    """A view of the files of `disk` that are in `subdirectory`."""

    def __init__(self, disk, subdirectory):
        self.disk = disk
        self.prefix = f"{subdirectory}/"

    def list_files(self):
        names = self.disk.list_files()
        return [name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix)]

    def __getattr__(self, method_name):
        return lambda name, *arguments: getattr(self.disk, method_name)(self.prefix + name, *arguments)


class SimulatedActor:
    """A shard collector and its `CollectorProxy`, with random latency in both directions."""

    def __init__(self, simulation, index, actor_count, boot):
        self.simulation = simulation
        self.index = index
        self.actor_count = actor_count
        self.subdirectory = f"collectors/{boot}-{index}"
        disk = SubdirectoryDisk(simulation.disk, self.subdirectory)
        self.collector = ShardCollector(disk, self.subdirectory, simulation.topics, boot)
        self.collector.report.is_connected = True
        self.command_batches = deque()
        self.reports = deque()
        self.delivered_report_count = 0
        self.timer_deadline = math.inf
        self.lease_deadline = math.inf
        self.is_started = False

    def send_commands(self, commands):
        self.command_batches.append(pickle.dumps(commands))
        self.simulation.schedule(self.sample_latency(), self.apply_event, self.handle_command_batch)

    def take_report(self):
        if not self.delivered_report_count:
            return None
        self.delivered_report_count -= 1
        return self.reports.popleft()

    def sample_latency(self):
        rng = self.simulation.rng
        return rng.expovariate(rng.choice([100, 100, 3]))

    def handle_command_batch(self):
        self.is_started = True
        for command in pickle.loads(self.command_batches.popleft()):
            self.collector.handle_command(command, self.simulation.now)

    def handle_message(self, topic, data):
        if self.is_started and get_shard_index(topic.rpartition("/")[2]) % self.actor_count == self.index:
            self.apply_event(lambda: self.collector.handle_message(topic, data, self.simulation.now))

    def apply_event(self, event):
        """Call `event` and step the collector, then schedule its messages, report and timer."""
        simulation = self.simulation
        collector = self.collector
        if simulation.now >= self.lease_deadline:
            return
        try:
            event()
            outgoing = collector.step(simulation.now, NO_LOAD)
        except (Crash, OSError):
            self.lease_deadline = 0
            if self in simulation.actors:
                simulation.schedule(self.sample_latency(), simulation.replace_actors)
            return
        for message in outgoing:
            simulation.publish(*message)
        if report := collector.take_report():
            self.reports.append(report)
            simulation.schedule(self.sample_latency(), self.deliver_report)
        if collector.next_deadline < self.timer_deadline:
            self.timer_deadline = collector.next_deadline
            simulation.schedule(
                max(self.timer_deadline - simulation.now, 0), self.apply_event, self.clear_timer
            )

    def clear_timer(self):
        self.timer_deadline = math.inf

    def deliver_report(self):
        self.delivered_report_count += 1
        self.simulation.apply_server_event(lambda _: None)


class ClusterSimulation(FaultSimulation):
    """A fault simulation that is also the server's `CollectorPool`."""

    actors = ()
    running_actors = ()  # This includes replaced actors whose lease has not expired.

    def start_server(self):
        self.abandon_actors()
        super().start_server()

    def abandon_actors(self):
        """Stop using the current actors, each of which may run for a few more seconds."""
        for actor in self.actors:
            actor.lease_deadline = min(actor.lease_deadline, self.now + self.rng.choice([0, 2, 8]))
        self.actors = ()

    def replace_actors(self):
        self.abandon_actors()
        self.apply_server_event(lambda _: None)

    def get_proxies(self):
        if not self.actors:
            actor_count = self.rng.randint(1, 3)
            boot = self.fleet.increment_boot_count()
            self.actors = [SimulatedActor(self, index, actor_count, boot) for index in range(actor_count)]
            self.running_actors = [actor for actor in self.running_actors if actor.lease_deadline > self.now]
            self.running_actors += self.actors
        return self.actors

    def handle_stage_opened(self, journal):
        used_directories = {actor.subdirectory for actor in self.actors}
        used_directories |= {location.file.rpartition("/")[0] for location in journal.locations.values()}
        for name in self.disk.list_files():
            if "/" in name and name.rpartition("/")[0] not in used_directories:
                self.disk.remove(name)

    def handle_all_connected(self):
        self.schedule(0, self.apply_server_event, lambda server: server.handle_connected())

    def publish(self, topic, data):
        receipt = "/down/" in topic and len(data) < 150 and self.decode_message(topic, data)
        if isinstance(receipt, Receipt) and receipt.verdict == Verdict.ACCEPTED:
            self.accepted_stages[topic.rpartition("/")[2]][receipt.update_id] = self.stages[receipt.update_id]
        super().publish(topic, data)

    def deliver_message(self, topic, data, generation=None):
        if "/up/" not in topic:
            super().deliver_message(topic, data, generation)
        elif self.is_broker_up and generation in (None, self.broker_generation):
            for actor in self.running_actors:
                actor.handle_message(topic, data)


@pytest.fixture
def make_simulation(monkeypatch, caplog):
    """Return a factory of `ClusterSimulation`s, with chunks so small that updates need several."""
    caplog.set_level(logging.ERROR)
    set_chunk_bytes(monkeypatch, 1000)

    def create_simulation(*arguments, **options):
        simulation = ClusterSimulation(*arguments, **options)
        backend = ServerBackend(partial(DistributedCollector, simulation))
        monkeypatch.setattr(
            fault_simulation, "ServerStateMachine", partial(ServerStateMachine, backend=backend)
        )
        return simulation

    return create_simulation


@pytest.mark.parametrize("max_finalization_seconds", [0, 3])
def test_accepted_updates_count_once_despite_collector_failures(make_simulation, max_finalization_seconds):
    for seed in range(SCHEDULE_COUNT):
        rng = random.Random(seed)
        codec = rng.choice(["entropy", "none"])
        job = {"rounds": 4, "round": rng.choice(ROUND_SETTINGS), "compression": {"codec": codec}}
        simulation = make_simulation(
            job, "abcd", seed, loss=rng.choice([0, 0.1]), crashes=rng.choice([0, 0.005])
        )
        simulation.max_finalization_seconds = max_finalization_seconds
        faults = [simulation.replace_actors] * 3 + [simulation.kill_server]
        for _ in range(6):
            simulation.schedule(rng.uniform(1, 20), rng.choice(faults))
        try:
            simulation.run_to_completion()
            simulation.assert_updates_counted_once()
        except BaseException as error:
            error.add_note(f"schedule {seed}")
            raise


def test_device_that_does_not_check_in_with_new_collector_is_marked_offline(make_simulation):
    simulation = make_simulation({"round": {"min_devices": 3}}, "ab")
    simulation.run_for(10)
    simulation.devices["b"].leave_permanently()
    simulation.replace_actors()
    simulation.run_for(30)
    statuses = simulation.coordinator.participants.statuses
    assert (statuses["a"].state, statuses["b"].state) == ("ready", "silent")


def test_new_workers_fetch_a_deployed_model_for_a_new_device(make_simulation):
    simulation = make_simulation({"rounds": 1}, "ab")
    simulation.run_to_completion()
    simulation.replace_actors()
    device = simulation.add_device("c")
    simulation.run_until(lambda: "c" in simulation.server.deployments.read_holdings() and device.is_done, 60)
    assert device.final_model == simulation.run.read_weights().tobytes()


def test_workers_serve_only_the_devices_that_the_job_selects(make_simulation):
    simulation = make_simulation({"rounds": 2, "fleet": {"names": ["[ab]"]}}, "abc")
    simulation.run_until(lambda: simulation.server and simulation.coordinator.is_done, 30)
    assert fault_simulation.list_round_devices(simulation) == ["ab"] * 2
    assert simulation.devices["c"].disk.list_files() == ["identity", "reported"]
    assert not simulation.server.can_add_run


def test_collector_forwards_refusals_and_revocations(make_simulation):
    simulation = make_simulation({"round": {"min_devices": 3}}, "ab")
    simulation.devices["a"].tamper = lambda update: b"nonsense"
    simulation.run_for(10)
    assert "not a well-formed update" in simulation.coordinator.participants.refused["a"]
    assert not simulation.devices["a"].machine.store.outbox
    simulation.fleet.revoke_devices(["b"])
    simulation.apply_server_event(lambda server: server.refresh_fleet(simulation.now))
    simulation.run_for(5)
    assert "revoked" in simulation.devices["b"].events[-1].reason


def test_slow_device_is_asked_to_finish_and_its_late_updates_count(make_simulation):
    simulation = make_simulation(
        {"rounds": 9, "round": {"deadline": 10}, "compression": {"codec": "none"}}, "abc"
    )
    simulation.devices["c"].training_seconds = 25
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    assert any("reused" in record for record in simulation.read_records("rounds.jsonl"))
    messages = [simulation.decode_message(*item) for item in simulation.published_messages]
    assert any(isinstance(message, FinishRequest) for message in messages)
