"""Jobs over slow, resetting and interrupted links, and idle devices, on a virtual clock."""

import random
from functools import cache

import numpy as np
import pytest

from broker_server.simulator.network_link import LinkProfile
from fedge.job import Job
from fedge.protocol.envelope import DISCONNECT_NOTICE
from tests.helpers.link_simulation import FAST_LINK, LinkSimulation

SLOW_LINK = LinkProfile(2500, 2500, 2.0)
RESETTING_LINK = LinkProfile(5000, 5000, 0.15)
MONTH_SECONDS = 30 * 86_400


def run_job(simulation, caplog):
    """Run `simulation` to its end, assert that it is correct and delivered, and return the bytes of "a"."""
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    assert "Not known to have the model" not in caplog.text
    return simulation.devices["a"].usage.total_bytes


@pytest.mark.parametrize("codec", ["none", "entropy"])
@pytest.mark.parametrize("link", ["slow", "resetting"])
def test_poor_link_moves_at_most_half_as_much_again(link, codec, caplog):
    clean_bytes = run_job(LinkSimulation("a", codec=codec), caplog)
    simulation = LinkSimulation("a", SLOW_LINK if link == "slow" else RESETTING_LINK, codec=codec)
    device = simulation.devices["a"]
    if link == "resetting":
        simulation.repeat_action(10, device.reset_connection)
    assert run_job(simulation, caplog) < 1.5 * clean_bytes
    assert not device.timeout_times


@pytest.mark.parametrize(
    "profile",
    [
        LinkProfile(300, 300, 0.5),
        LinkProfile(600, 1e6, 0.05),
        LinkProfile(1e6, 600, 0.05),
        LinkProfile(1e6, 1e6, 4),
    ],
)
def test_full_queue_causes_no_false_alarm_on_either_side(profile, caplog):
    simulation = LinkSimulation("a", profile, size=10_000)
    simulation.run_until(lambda: simulation.server and simulation.get_state("a") != "silent")
    simulation.run_until(lambda: simulation.get_state("a") in ("silent", "done"))
    assert simulation.get_state("a") == "done"
    run_job(simulation, caplog)
    assert simulation.devices["a"].usage.connection_count == 1


def test_job_continues_when_a_fast_link_becomes_slow(caplog):
    simulation = LinkSimulation("a", size=12_000, rounds=8)
    simulation.run_until(lambda: len(simulation.read_records()) == 3)
    device = simulation.devices["a"]
    device.set_profile(LinkProfile(1000, 1000, 0.5))
    run_job(simulation, caplog)
    assert len(device.timeout_times) <= 2


@pytest.mark.parametrize("size", [1500, 20_000])  # The first is small enough to be sent inline.
@pytest.mark.parametrize("restarts_process", [False, True])
def test_connections_that_carry_4_kb_make_progress(size, restarts_process, caplog):
    simulation = LinkSimulation("a", size=size)
    device = simulation.devices["a"]
    device.training_seconds = 0.01
    device.max_connection_bytes = 4000
    if restarts_process:
        device.disk.cut_power = lambda: None
        device.reset_connection = lambda: (device.link.close_connection(simulation.now), device.kill(0.5))
    run_job(simulation, caplog)
    assert simulation.now < 400


def test_fast_link_reaches_full_chunks_and_inline_transfers(caplog):
    simulation = LinkSimulation("a", size=14_000, rounds=6)
    run_job(simulation, caplog)
    seconds = [line["seconds"] for line in simulation.read_records()]
    assert max(seconds[2:]) < 1 + 0.06  # That is the training, and one round trip.
    simulation = LinkSimulation("a", size=1_000_000, rounds=1)
    run_job(simulation, caplog)
    # An upload and a download of 4 MB each take nine windows, and a few smaller ones at the start.
    assert simulation.now < 1 + 1 + 8e6 / 1e7 + 0.04 * 40


def start_outage(simulation, kind, seconds):
    if kind == "lost messages":
        simulation.lose_messages(seconds)
    elif kind == "refused":
        simulation.devices["a"].refuse_connections(seconds)
    else:
        simulation.devices["a"].drop_connections(seconds)


@cache
def time_job_with_outage(kind=None, seconds=0, starts_at=0, size=25_000):
    """Return when round 4 ends. Each round has a download, training, an upload, and a wait for "b"."""
    simulation = LinkSimulation("ab", size=size, rounds=5, seed=round(100 * starts_at))
    simulation.devices["a"].set_profile(LinkProfile(50_000, 50_000, 0.025))
    simulation.devices["a"].training_seconds = 3
    simulation.devices["b"].training_seconds = 3.3 + 8 * size / 50_000 * 1.15
    simulation.run_until(lambda: simulation.server and simulation.run.progress.round == 3)
    started_at = simulation.now
    if kind:
        simulation.schedule(starts_at, start_outage, simulation, kind, seconds)
    simulation.run_until(lambda: simulation.run.progress.round == 5)
    return simulation.now - started_at


@pytest.mark.parametrize("size", [500, 25_000])
@pytest.mark.parametrize("kind", ["refused", "black hole", "lost messages"])
def test_outage_delays_a_round_by_at_most_5_seconds_more(kind, size):
    clean_seconds = time_job_with_outage(size=size)
    rng = random.Random(0)
    for seconds in (2, 2, 2, 4, 4, 4, 7, 12, 20, 28, 45, 100, 280):
        starts_at = rng.uniform(0, clean_seconds / 2)
        delay_seconds = time_job_with_outage(kind, seconds, starts_at, size) - clean_seconds
        assert delay_seconds <= seconds + 5, (seconds, starts_at)


def test_repeated_half_open_connections_do_not_lengthen_the_timeout():
    simulation = LinkSimulation("a", size=500, rounds=1000)
    device = simulation.devices["a"]
    for count in range(1, 6):
        simulation.run_for(15)
        device.drop_connections(0)
        simulation.run_until(lambda count=count: len(device.timeout_times) == count, seconds=6)


def test_messages_that_are_lost_at_the_end_of_a_round_cost_little_more_than_the_outage():
    for seconds in (4, 8, 15):
        simulation = LinkSimulation("a", size=500, rounds=5)
        simulation.run_until(lambda simulation=simulation: len(simulation.read_records()) == 2)
        simulation.devices["a"].link.connection_id += 1  # This loses the receipt and the next task.
        simulation.lose_messages(seconds)
        simulation.run_to_completion()
        assert simulation.read_records()[2]["seconds"] < 1 + seconds + 4


@pytest.mark.parametrize("profile", [FAST_LINK, SLOW_LINK])
def test_half_open_connection_is_noticed_within_30_seconds_during_a_job(profile):
    simulation = LinkSimulation("ab", profile, size=5000, rounds=1000, deadline=1000)
    device = simulation.devices["a"]
    device.training_seconds = 100
    simulation.devices["b"].training_seconds = 400  # "a" waits for minutes in each round.
    for count in range(1, 25):
        simulation.run_for(simulation.rng.uniform(20, 80))
        simulation.run_until(lambda: device.monitor)
        device.drop_connections(0)
        simulation.run_until(lambda count=count: len(device.timeout_times) == count, seconds=30)


def create_idle_device(situation):
    """Return a simulation in which the device "a" has had nothing to do for ten minutes."""
    simulation = LinkSimulation("ab", size=500, rounds=1)
    if situation == "stalled job":
        simulation.devices["b"].leave_permanently()
    elif situation == "no server":
        simulation.run_to_completion()
        simulation.kill_server(10**9)
    elif situation == "killed server":
        simulation.run_until(
            lambda: simulation.devices["a"].machine and simulation.devices["a"].machine.is_busy
        )
        simulation.kill_server(10**9)
    simulation.run_for(600)
    return simulation


def start_second_job(simulation):
    """Start a server with a new run. Return the seconds until "a" works on it."""
    simulation.job = Job.load({"rounds": 1, "training": {"epochs": 7}, "compression": {"codec": "none"}})
    simulation.databases = simulation.databases[0], type(simulation.databases[1])(), simulation.databases[2]
    simulation.disk.files.clear()
    for device in simulation.devices.values():
        device.posted_stages = set()
    started_at = simulation.now
    simulation.start_server()
    simulation.run_until(lambda: simulation.devices["a"].machine.is_working)
    return simulation.now - started_at


@pytest.mark.parametrize("situation", ["finished job", "stalled job", "no server", "killed server"])
def test_idle_device_costs_under_5_mb_a_month_and_stays_online(situation):
    simulation = create_idle_device(situation)
    usage = simulation.devices["a"].usage
    first_bytes = usage.total_bytes
    for _ in range(144):
        simulation.run_for(300)
        assert not simulation.server or simulation.get_state("a") != "silent"
    assert (usage.total_bytes - first_bytes) * MONTH_SECONDS / (144 * 300) < 5e6
    assert usage.connection_count == 1


@pytest.mark.parametrize(("fault", "max_seconds"), [(None, 1), ("lost announcement", 7), ("NAT", 300)])
def test_idle_device_joins_a_new_job(fault, max_seconds):
    simulation = create_idle_device("no server")
    simulation.run_for(5000)
    if fault == "NAT":
        simulation.devices["a"].drop_connections(0)
    elif fault:
        simulation.lose_messages(3)
    assert start_second_job(simulation) < max_seconds


@pytest.mark.parametrize("pause_seconds", [20, 120, 800])
def test_device_joins_a_second_server_whose_broker_was_down(pause_seconds):
    simulation = create_idle_device("no server")
    simulation.devices["a"].refuse_connections(pause_seconds)
    simulation.run_for(pause_seconds)
    assert start_second_job(simulation) < 3


def test_will_marks_an_idle_device_offline_unless_it_responds():
    simulation = create_idle_device("finished job")
    simulation.forward_message(simulation.topics.get_uplink_topic("a"), DISCONNECT_NOTICE)
    simulation.devices["b"].refuse_connections(60)
    simulation.run_for(11)
    assert [simulation.get_state(name) for name in "ab"] == ["done", "silent"]
    simulation.run_for(53)
    assert simulation.get_state("b") == "done"


def test_idle_device_is_offline_after_16_minutes_if_its_will_is_lost():
    simulation = create_idle_device("finished job")
    simulation.devices["a"].leave_permanently()
    simulation.run_until(lambda: simulation.get_state("a") == "silent", seconds=16 * 60)


def test_delivery_survives_an_outage(caplog):
    simulation = LinkSimulation("a", SLOW_LINK, rounds=1)
    simulation.run_until(simulation.read_records)
    simulation.schedule(100, simulation.devices["a"].drop_connections, 60)
    simulation.run_until(lambda: simulation.coordinator.is_done)
    assert simulation.devices["a"].final_model
    run_job(simulation, caplog)


@pytest.mark.parametrize("codec", ["none", "entropy"])
def test_final_model_that_devices_already_hold_is_delivered(codec, caplog):
    simulation = LinkSimulation("ab", size=500, codec=codec, rounds=3)
    simulation.make_update = lambda name, stage: np.zeros(500, np.float32)
    simulation.run_to_completion()
    assert "Not known to have the model" not in caplog.text
    assert [device.final_model for device in simulation.devices.values()] == [bytes(2000)] * 2
    assert simulation.now < 10
