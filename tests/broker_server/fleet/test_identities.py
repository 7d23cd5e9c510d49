"""Invites, unknown devices, replays and cloned keys, in a simulation with a virtual clock."""

import copy

import pytest
from msgspec.structs import replace

from broker_server.collector.sessions import MAX_NOTICES_PER_SECOND, SessionTable
from broker_server.fleet.registry import BrokerEndpoint, FleetRegistry
from fedge.job import Job
from fedge.protocol.envelope import Topics
from tests.helpers.fault_simulation import (
    FaultSimulation,
    SimulatedDevice,
    create_simulation,
    list_round_devices,
)

ENDPOINT = BrokerEndpoint("embedded", "mqtt://127.0.0.1:1")


def test_replayed_messages_have_no_effect():
    simulation = create_simulation("abc", rounds=4)
    simulation.run_until(lambda: len(simulation.read_records()) == 2)
    for restart in (False, True):
        if restart:
            simulation.kill_server(0.1)
            simulation.run_for(0.11)
        for topic, data in list(simulation.published_messages):
            simulation.deliver_message(topic, data)
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    assert list_round_devices(simulation) == ["abc"] * 4


def test_foreign_messages_and_forged_invite_are_rejected(caplog):
    simulation = create_simulation("ab")
    other_fleet = create_simulation("b")
    other_fleet.run_until(lambda: other_fleet.read_records())
    for topic, data in other_fleet.published_messages:
        if "/up/" in topic:
            simulation.schedule(
                0.5, simulation.deliver_message, simulation.topics.get_uplink_topic("b"), data
            )
            simulation.schedule(
                2, simulation.deliver_message, simulation.topics.get_uplink_topic("nobody"), data
            )
    forged_device = simulation.add_device(
        "c", replace(simulation.devices["a"].invite, name="c", secret=bytes(32))
    )
    simulation.job = Job.load({"rounds": 3, "round": {"devices": 2}, "compression": {"codec": "none"}})
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    assert "invite is unknown" in forged_device.events[-1].reason
    assert "not from this fleet" in caplog.text


def test_messages_contain_no_plaintext_secrets():
    simulation = create_simulation("a")
    simulation.run_to_completion()
    secrets = [
        simulation.devices["a"].invite.secret,
        simulation.make_payload("a", 1)[100:132],
        simulation.run.id,
    ]
    assert not any(secret in data for secret in secrets for _, data in simulation.published_messages)


def test_cloned_device_is_refused_and_counted_once():
    simulation = create_simulation("ab", rounds=30)
    simulation.run_until(lambda: len(simulation.read_records()) == 2)
    original = simulation.devices["a"]
    clone = simulation.devices["clone"] = SimulatedDevice(simulation, "a", original.invite)
    clone.disk.files = copy.deepcopy(original.disk.files)
    clone.example_count = original.example_count
    clone.start()
    simulation.run_to_completion()
    assert "cloned" in original.events[-1].reason
    assert list_round_devices(simulation) == ["ab"] * 30


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("is_original_running", [False, True])
def test_outdated_state_takes_over_unless_the_original_is_running(seed, is_original_running, caplog):
    simulation = FaultSimulation({"rounds": 30, "compression": {"codec": "none"}}, "ab", number=seed)
    simulation.run_until(lambda: len(simulation.read_records()) == 2)
    original = simulation.devices["a"]
    backup = copy.deepcopy(original.disk.files)
    original.kill(1)
    simulation.run_until(lambda: len(simulation.read_records()) == 5)
    if not is_original_running:
        original.leave_permanently()
    restored = simulation.devices["restored"] = SimulatedDevice(simulation, "a", original.invite)
    restored.disk.files = backup
    restored.start()
    simulation.run_to_completion()
    assert list_round_devices(simulation) == ["ab"] * 30
    assert restored.has_left == is_original_running == (not original.has_left)
    assert ("Two processes" in caplog.text) == is_original_running


def test_both_sides_report_a_key_that_the_server_has_lost(caplog):
    simulation = create_simulation("ab", rounds=30, min_devices=1)
    simulation.run_until(lambda: simulation.read_records())
    simulation.kill_server(1)
    with simulation.databases[0].transaction():
        simulation.databases[0].execute("DELETE FROM devices WHERE name = 'b'")
    simulation.fleet = FleetRegistry(simulation.databases[0])
    device = simulation.devices["b"]
    simulation.run_until(lambda: device.events[-1].kind == "unable", 120)
    assert "a new invite" in device.events[-1].reason
    assert "'b': it has not enrolled. If this home was restored" in caplog.text
    device.kill(1)
    device.disk.files.clear()
    device.invite = simulation.fleet.create_invites(["b"], ENDPOINT)[0]
    simulation.run_until(lambda: device.events[-1].kind == "enrolled", 60)


def test_notices_to_unknown_senders_are_rate_limited():
    table = SessionTable(lambda name: None, Topics("x"), 1)
    for index in range(1000):
        table.open_request(f"fedge/x/up/0/device-{index}", b"\x21", index / 100)
    assert 10 * MAX_NOTICES_PER_SECOND <= len(table.take_outgoing()) <= 12 * MAX_NOTICES_PER_SECOND


def test_revoked_device_is_notified_and_can_enroll_again():
    simulation = create_simulation("ab", rounds=60, min_devices=1)
    simulation.run_until(lambda: simulation.read_records())
    simulation.fleet.revoke_devices(["b"])
    simulation.server.refresh_fleet(simulation.now)
    simulation.run_for(2)
    device = simulation.devices["b"]
    assert "revoked" in device.events[-1].reason
    assert list_round_devices(simulation)[-1] == "a"
    device.has_left = False
    device.posted_stages = set()
    device.invite = simulation.fleet.create_invites(["b"], ENDPOINT)[0]
    device.start()
    simulation.run_to_completion()
    assert list_round_devices(simulation)[-1] == "ab"


def test_single_device_invite_cannot_be_reused():
    simulation = create_simulation("a", rounds=30)
    simulation.run_until(lambda: simulation.read_records())
    second_device = simulation.devices["second"] = SimulatedDevice(
        simulation, "a", simulation.devices["a"].invite
    )
    second_device.start()
    simulation.run_to_completion()
    assert "used up" in second_device.events[-1].reason
    assert list_round_devices(simulation) == ["a"] * 30


def test_shared_invite_enforces_use_limit_and_expiry():
    simulation = create_simulation("", rounds=10**6, min_devices=10)
    capped_invite = simulation.fleet.create_invites(["image"], ENDPOINT, uses=3)[0]
    expiring_invite = simulation.fleet.create_invites(["expiring"], ENDPOINT, uses=3, expires=5)[0]
    devices = [simulation.add_device(f"copy-{number}", capped_invite) for number in range(4)]
    simulation.run_for(6)
    devices.append(simulation.add_device("late", expiring_invite))
    simulation.run_for(2)
    assert [name[:6] for name in simulation.fleet.list_device_names()] == ["image-"] * 3
    reasons = sorted(
        notice.reason for device in devices for notice in device.events if notice.kind == "refused"
    )
    assert "used up" in reasons[0]
    assert "expired" in reasons[1]
