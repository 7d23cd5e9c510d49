"""Backpressure, fair queueing and failure detection in large fleets."""

import os
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest

from broker_server import transport
from broker_server.brokers.quotas import ConnectionOptions
from broker_server.collector import model_deliveries
from broker_server.collector.interface import ServerLoad
from broker_server.common.database import Database
from broker_server.fleet.registry import BrokerEndpoint, FleetRegistry
from broker_server.transport import Inbox, ServerTransport
from fedge.mqtt.reconnection import Backoff
from fedge.mqtt_client import MAX_PAYLOAD_BYTES, Address, Connected, MessageReceived
from fedge.protocol.envelope import Topics
from fedge.protocol.messages import TASK_KINDS, EnrollmentRequest, TaskMessage
from tests.helpers.brokers import BlockingMqttClient, Mosquitto
from tests.helpers.fault_simulation import FaultSimulation, create_simulation
from tests.helpers.live_fleet import wait_until


def test_inbox_serves_senders_round_robin_and_caps_each_queue():
    inbox = Inbox()
    for number in range(10_000):
        inbox.put(MessageReceived(f"up/{number}/noisy", b"%d" % number))
    for payload in (b"chunk", b"offer"):
        inbox.put(MessageReceived("quiet", payload))
    messages = list(iter(inbox.get, None))
    assert [message.payload for message in messages[:4]] == [b"0", b"chunk", b"1", b"offer"]
    assert len(messages) == transport.MAX_QUEUED_PER_SENDER + 2
    assert inbox._queued_bytes == 0


def test_full_inbox_pauses_reading_without_dropping_messages(tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "MAX_INBOX_BYTES", 1 << 20)
    with (
        Mosquitto(tmp_path) as broker,
        ServerTransport(Address.parse(broker.url), Topics("f"), ConnectionOptions()) as server,
        BlockingMqttClient(broker.url, "devices") as devices,
    ):
        assert wait_until(server.inbox.get) == Connected()
        devices.wait_until_connected()
        for number in range(400):
            devices.publish(f"fedge/f/up/0/{number}", bytes(MAX_PAYLOAD_BYTES))
        wait_until(lambda: not server.inbox.has_capacity() and not devices.unsent_bytes)
        time.sleep(0.1)
        assert server.inbox._queued_bytes < 4 << 20
        assert server.inbox.load.task_capacity < transport.MAX_TASKS_PER_STEP
        assert server.inbox.load.lag_seconds >= 0.1
        topics = set()
        wait_until(
            lambda: topics.update(message.topic for message in server.receive_batch(1)) or len(topics) == 400
        )


def count_tasks(simulation, outgoing, kind):
    """Return how many of the messages in `outgoing` are tasks of `kind`."""
    responses = [simulation.decode_message(*message) for message in outgoing]
    return sum(
        isinstance(response, TaskMessage) and TASK_KINDS[response.kind_index] == kind
        for response in responses
    )


def test_overloaded_server_limits_tasks_and_marks_no_device_offline():
    simulation = FaultSimulation({"round": {"min_devices": 9}}, "abcdefgh")
    simulation.run_for(20)
    server = simulation.server
    simulation.coordinator._collector.assign_task("abcdefgh")
    for expected_count in (3, 3, 2, 0):
        assert (
            count_tasks(simulation, server.step(simulation.now, ServerLoad(0, 3)), "train") == expected_count
        )
    for second in range(1, 60):
        assert not server.step(simulation.now + second, ServerLoad(second, 3))
    assert all(status.state != "silent" for status in simulation.coordinator.participants.statuses.values())
    for second in range(60, 70):
        server.step(simulation.now + second)
    assert all(status.state == "silent" for status in simulation.coordinator.participants.statuses.values())


def test_device_with_queued_task_push_is_not_marked_offline():
    simulation = FaultSimulation({"round": {"min_devices": 2}}, "a")
    simulation.run_for(20)
    simulation.coordinator._collector.assign_task("a")
    simulation.server.step(simulation.now + 100, ServerLoad(0, 0))
    assert simulation.coordinator.participants.statuses["a"].state == "ready"
    assert count_tasks(simulation, simulation.server.step(simulation.now + 100), "train") == 1


def test_final_model_delivery_limits_concurrency_and_reaches_all_devices(monkeypatch):
    monkeypatch.setattr(model_deliveries, "MAX_CONCURRENT_DELIVERIES", 2)
    simulation = FaultSimulation({"rounds": 1, "round": {"min_devices": 7}}, "abcdefg")
    simulation.run_until(lambda: simulation.server and simulation.coordinator.stage.kind == "deliver")
    started_at = simulation.now
    start_index = len(simulation.published_messages)
    simulation.run_for(simulation.delay / 2)
    assert count_tasks(simulation, simulation.published_messages[start_index:], "deliver") == 2
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    assert simulation.now < started_at + 5, "some devices got the task only at their next check-in"


def test_large_fleet_spreads_reconnections_over_window():
    simulation = FaultSimulation({"round": {"min_devices": 2}}, "a")
    simulation.fleet.create_invites([f"d{index}" for index in range(9999)], BrokerEndpoint("outside", ""))
    simulation.run_for(60)
    window_seconds = simulation.devices["a"].machine.channel.link.reconnect_window_seconds
    assert window_seconds == 10
    random.seed(0)
    delays = np.array([Backoff().get_next_delay(60, window_seconds) for _ in range(10_000)], int)
    assert np.bincount(delays).max() < 1100
    assert Backoff().get_next_delay(60, 0) <= 0.05


def test_device_that_polls_at_assigned_interval_stays_ready():
    simulation = FaultSimulation({"round": {"devices": 1, "deadline": 2000}}, "")
    simulation.fleet.create_invites([f"d{index}" for index in range(9999)], BrokerEndpoint("outside", ""))
    simulation.add_device("a").training_seconds = 1000
    simulation.run_for(5)
    simulation.add_device("b")
    simulation.run_for(5)
    for _ in range(20):
        assert simulation.coordinator.participants.statuses["b"].state == "ready"
        simulation.run_for(10)


@pytest.mark.parametrize("uses", [None, 300])
def test_enrollments_share_one_commit_and_keep_cached_summary(uses):
    database = Database(None)
    fleet = FleetRegistry(database)
    names = [f"pi-{index}" for index in range(200)]
    statements = []
    invites = fleet.create_invites(
        ["pi"] if uses else names, BrokerEndpoint("outside", ""), uses=uses, expires=50
    )
    assert fleet.get_summary(0)[:2] == ((0, True) if uses else (200, False))
    database._connection.set_trace_callback(statements.append)
    requests = [
        (EnrollmentRequest(name, invites[index % len(invites)].secret, bytes(32)), os.urandom(32))
        for index, name in enumerate(names)
    ]
    assert fleet.enroll_devices(requests[:150] + requests[:1], 1) == ([""] * 151, [])
    assert fleet.get_summary(1).size == (150 if uses else 200)
    assert statements.count("COMMIT") == 1
    assert not any("count(" in statement for statement in statements)
    assert fleet.get_summary(50)[:2] == (150, False)
    fleet.revoke_devices(["pi-0"])
    assert fleet.get_summary(50)[:3] == (149, False, {"pi-0"})


def test_offline_device_is_detected_across_short_rounds():
    simulation = create_simulation("abc", rounds=200, devices=2, deadline=3)
    simulation.run_until(lambda: len(simulation.read_records()) == 3)
    simulation.devices["a"].leave_permanently()
    simulation.run_to_completion()
    assert (
        sum("missing" in record for record in simulation.read_records("rounds.jsonl")) <= 5
    )  # Each round takes 1.5 s.


def test_batch_interval_grows_only_while_a_busy_server_lacks_many_updates(monkeypatch):
    server = ServerTransport(Address.parse("mqtt://127.0.0.1:1"), Topics("f"), ConnectionOptions())
    clock = SimpleNamespace(now=100.0)

    def advance_clock(seconds):
        clock.now += seconds

    def measure_delay(missing_update_count, timeout=1, message_seconds=0):
        for index in range(2 * transport.BUSY_SENDER_COUNT):
            server.inbox.put(MessageReceived(f"up/{index}", b""))
        started_at = clock.now
        messages = server.receive_batch(timeout, missing_update_count)
        delay_seconds = clock.now - started_at
        for _ in messages:
            advance_clock(message_seconds)
        return round(delay_seconds, 6)

    monkeypatch.setattr(transport, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=advance_clock))
    assert measure_delay(5000) == 0
    advance_clock(2 * transport.BUSY_WINDOW_SECONDS)
    assert measure_delay(5000) == 0  # Only this call finds that the server is busy.
    assert [measure_delay(count) for count in (5000, 400, 3, 0)] == [0.04, 0.02, 0.005, 0.005]
    assert measure_delay(5000, timeout=0) == 0.005
    measure_delay(5000, message_seconds=0.001)
    assert measure_delay(5000) == 0  # The last batch has left a backlog.


def test_missing_update_count_excludes_spares_and_accepted_updates():
    simulation = FaultSimulation({"round": {"devices": 3, "min_devices": 3, "spare": 1}}, "")
    for name in "abcd":
        simulation.add_device(name).training_seconds = 1 if name == "a" else 25
    simulation.run_until(lambda: simulation.server and simulation.coordinator.accepted_count)
    assert len(simulation.coordinator.participants.pending_deadlines) == 3
    assert simulation.server.missing_update_count == 2
