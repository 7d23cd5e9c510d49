"""The server answers devices while it finalizes a stage, and loses no update that arrives meanwhile."""

import logging
import random

import pytest

from tests.helpers.fault_simulation import FaultSimulation
from tests.helpers.live_fleet import make_blobs, wait_until

ROUND_SETTINGS = [
    {"devices": 3, "min_devices": 1, "deadline": 4},
    {"devices": 2, "min_devices": 2, "spare": 1, "deadline": 10},
    {"devices": 2, "mode": "buffered", "max_staleness": 2, "deadline": 10},
]
BLOCKING_RULE = """
import pathlib, time

with open("rule-loads", "a") as file:
    file.write(".")

def aggregate(updates, f):
    pathlib.Path("rule-started").touch()
    while not pathlib.Path("rule-released").exists():
        time.sleep(0.01)
    return updates.mean(axis=0)
"""


class SlowFinalization(FaultSimulation):
    max_finalization_seconds = 5


@pytest.mark.parametrize("seed", range(60))
def test_each_accepted_update_counts_once_under_faults(seed, caplog):
    caplog.set_level(logging.ERROR)
    rng = random.Random(seed)
    job = {"rounds": 4, "round": ROUND_SETTINGS[seed % len(ROUND_SETTINGS)]}
    simulation = SlowFinalization(
        job, "abcd", seed, loss=rng.choice([0, 0.1]), crashes=rng.choice([0, 0.005])
    )
    simulation.schedule(rng.uniform(0, 15), simulation.kill_server)
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()


def test_buffered_update_that_arrives_during_finalization_counts_in_the_next_round():
    simulation = SlowFinalization({"rounds": 2, "round": {"devices": 1, "mode": "buffered"}}, "ab")
    simulation.max_finalization_seconds = 1000
    simulation.devices["a"].training_seconds = 2
    simulation.devices["b"].training_seconds = 4
    simulation.run_to_completion()
    assert [list(record["devices"]) for record in simulation.read_records("rounds.jsonl")] == [["a"], ["b"]]
    assert list(simulation.accepted_stages["b"].values()) == [1]


def test_live_server_enrolls_a_device_while_a_rule_is_running(fleet):
    (fleet.directory / "rule.py").write_text(BLOCKING_RULE)
    fleet.write_job(rounds=2, round={"devices": 1}, aggregation={"rule": "rule.py:aggregate", "f": 0})
    server = fleet.start_server()
    for seed, name in enumerate("ab"):
        fleet.write_data(name, *make_blobs(seed))
    fleet.invite_devices("a", "b")
    first_device = fleet.start_device("a")
    wait_until((fleet.directory / "rule-started").exists)

    second_device = fleet.start_device("b")
    second_device.wait_for_output("Job job")
    assert not fleet.read_metrics()

    (fleet.directory / "rule-released").touch()
    for process in (first_device, second_device, server):
        process.assert_exit_code()
    assert len(fleet.read_metrics()) == 2
    assert (fleet.directory / "rule-loads").read_text() == "."
