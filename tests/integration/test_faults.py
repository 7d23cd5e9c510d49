"""Runs jobs under seeded schedules of faults. FEDGE_SCHEDULES sets the number of schedules."""

import logging
import os
import random

import pytest

from tests.helpers.fault_simulation import FaultSimulation, set_chunk_bytes

SCHEDULE_COUNT = int(os.environ.get("FEDGE_SCHEDULES", 400))
SCHEDULES_PER_TEST = 50
ROUND_SETTINGS = {
    "all_devices": {"devices": 3, "min_devices": 3},
    "deadline": {"devices": 3, "min_devices": 1, "deadline": 4},
    "spares": {"devices": 2, "min_devices": 2, "spare": 1, "deadline": 10},
    "buffered": {"devices": 2, "mode": "buffered", "max_staleness": 2, "deadline": 10},
}


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch, caplog):
    """Reduce the chunk size, so that small models need several windows of chunks."""
    caplog.set_level(logging.ERROR)
    set_chunk_bytes(monkeypatch, 256)


def build_job(mode, codec, round_count):
    return {"rounds": round_count, "round": ROUND_SETTINGS[mode], "compression": {"codec": codec}}


def run_fault_schedule(seed):
    """Run a job under the faults that `seed` generates, and assert that each update counts once."""
    rng = random.Random(seed)
    settings = build_job(
        rng.choice(list(ROUND_SETTINGS)), rng.choice(["entropy", "entropy", "int8", "none"]), 4
    )
    simulation = FaultSimulation(
        settings, "abc", seed, loss=rng.choice([0, 0.05, 0.2]), crashes=rng.choice([0, 0.005, 0.02])
    )

    def replay_messages():
        for topic, data in rng.sample(
            simulation.published_messages, min(10, len(simulation.published_messages))
        ):
            simulation.deliver_message(topic, data)

    faults = [
        simulation.kill_server,
        simulation.restart_broker,
        replay_messages,
        *(device.kill for device in simulation.devices.values()),
    ]
    for _ in range(rng.randint(0, 12)):
        simulation.schedule(rng.expovariate(0.05), rng.choice(faults))
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()


@pytest.mark.parametrize("first_seed", range(0, SCHEDULE_COUNT, SCHEDULES_PER_TEST))
def test_job_finishes_and_counts_each_update_once(first_seed):
    for seed in range(first_seed, first_seed + SCHEDULES_PER_TEST):
        try:
            run_fault_schedule(seed)
        except Exception as error:
            error.add_note(f"schedule {seed}")
            raise


@pytest.mark.parametrize(("mode", "codec"), [("all_devices", "int8"), ("buffered", "entropy")])
def test_job_survives_a_crash_at_each_write(mode, codec):
    baseline = FaultSimulation(build_job(mode, codec, 2), "abc")
    baseline.run_to_completion()
    assert baseline.write_count > 100
    for write_number in range(1, baseline.write_count + 1):
        simulation = FaultSimulation(build_job(mode, codec, 2), "abc")
        simulation.crash_at_write = write_number
        simulation.run_to_completion()
        simulation.assert_updates_counted_once()
