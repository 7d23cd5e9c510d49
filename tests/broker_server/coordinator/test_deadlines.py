"""Deadlines, late updates and the end of a run, with devices that cannot stop their training early."""

import numpy as np
import pytest
from msgspec.structs import replace

from broker_server.monitoring.formatting import format_uncounted_devices
from broker_server.run.run import Run
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.protocol.messages import CheckIn
from fedge.protocol.reasons import ReasonCode
from fedge.protocol.update_report import FRACTION_KEY, PROGRESS_KEY
from tests.helpers.fault_simulation import create_simulation, list_round_devices


def list_round_seconds(simulation):
    return [round(metrics["seconds"]) for metrics in simulation.read_records()]


def set_training_seconds(simulation, *seconds):
    for device, value in zip(simulation.devices.values(), seconds, strict=True):
        device.training_seconds = value


def test_large_model_needs_no_deadline_and_wastes_no_task():
    simulation = create_simulation("abcdef", devices=3)
    set_training_seconds(simulation, 300, 400, 500, 300, 400, 500)
    simulation.run_to_completion()
    assert [len(names) for names in list_round_devices(simulation)] == [3, 3, 3]
    assert sum(len(device.posted_stages) for device in simulation.devices.values()) == 9


def test_default_deadline_waits_for_a_device_that_is_100_times_slower():
    simulation = create_simulation("abcd")
    set_training_seconds(simulation, 10, 10, 10, 1000)
    simulation.run_to_completion()
    assert list_round_devices(simulation) == ["abcd"] * 3


def test_hung_device_delays_one_round_by_ten_minutes_and_is_named():
    simulation = create_simulation("abc")
    simulation.devices["c"].training_seconds = 10**6
    simulation.run_until(lambda: len(simulation.read_records()) == 3)
    assert list_round_seconds(simulation)[0] in (600, 601)
    assert max(list_round_seconds(simulation)[1:]) <= 60
    assert format_uncounted_devices(simulation.coordinator.uncounted.reasons) == [
        "Never counted: c (its training or upload did not end before its round closed)."
    ]


@pytest.mark.parametrize("restart_at", [None, 31, 45])
def test_late_update_counts_once_and_stands_in_for_the_next(restart_at):
    simulation = create_simulation("abc", rounds=9, deadline=10)
    set_training_seconds(simulation, 1, 1, 25)
    if restart_at:
        simulation.schedule(restart_at, simulation.kill_server, 1)
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    records = simulation.read_records("rounds.jsonl")
    assert next(record["round"] for record in records if "late" in record) == 3
    assert any("reused" in record for record in records)
    assert max(list_round_seconds(simulation)) <= 11


@pytest.mark.parametrize(
    ("progress", "size", "expected_factor"), [(0.1, 0.25, 4), (0.5, 0.25, 2), (0.1, 3, 1)]
)
def test_partial_update_grows_to_the_complete_norm_within_its_missing_steps(progress, size, expected_factor):
    simulation = create_simulation("abc", rounds=1)
    unit_vectors = dict(zip("abc", np.eye(3, 600, dtype=np.float32), strict=True))
    simulation.make_update = lambda name, stage: unit_vectors[name] * np.float32(size if name == "c" else 1)
    scalars = {FRACTION_KEY: progress, PROGRESS_KEY: progress}
    simulation.devices["c"].tamper = lambda update: replace(update, scalars=scalars)
    for device in simulation.devices.values():
        device.example_count = 10
    simulation.run_to_completion()
    np.testing.assert_allclose(3 * simulation.run.read_weights()[:3], [1, 1, size * expected_factor], 1e-6)


def test_device_whose_work_is_always_discarded_is_spared_and_named():
    simulation = create_simulation("abc", rounds=60, deadline=5, max_staleness=0)
    set_training_seconds(simulation, 1, 1, 7)
    simulation.run_to_completion()
    assert len(simulation.devices["c"].posted_stages) <= 6
    assert "Raise or remove round.deadline" in simulation.coordinator.uncounted.reasons["c"]


def test_uncounted_devices_are_known_after_a_restart():
    simulation = create_simulation("abcd", rounds=6, min_devices=2)
    simulation.devices["c"].tamper = lambda update: replace(update, failure=ReasonCode.TRAINER_FAILED)
    simulation.devices["d"].leave_permanently()
    simulation.run_until(lambda: len(simulation.read_records()) == 3)
    assert list(simulation.coordinator.uncounted.reasons) == ["c"]
    simulation.devices["c"].leave_permanently()
    simulation.kill_server()
    simulation.run_to_completion()
    assert simulation.coordinator.uncounted.reasons == {
        "c": "its update was refused: its trainer failed; its log says why",
        "d": "it has not connected since the server started",
    }


@pytest.mark.parametrize(
    ("code", "max_seconds"), [(ReasonCode.DIVERGED, 5), (ReasonCode.TRAINER_FAILED, 200)]
)
def test_run_stops_with_the_cause_if_every_update_fails(code, max_seconds):
    simulation = create_simulation("abc")
    for device in simulation.devices.values():
        device.tamper = lambda update: replace(update, failure=code)
    with pytest.raises(FedgeError, match="Round 1 can't get the 2 updates") as error:
        simulation.run_to_completion()
    assert code.description in str(error.value)
    assert simulation.now < max_seconds


def test_run_ends_cleanly_if_it_resumes_with_fewer_rounds_than_it_has_done(caplog):
    simulation = create_simulation("ab", rounds=10)
    set_training_seconds(simulation, 3, 3)
    simulation.run_until(lambda: len(simulation.read_records()) == 4)
    simulation.run_for(1)
    simulation.kill_server(5)
    simulation.job = Job.load({"rounds": 2, "compression": {"codec": "none"}})
    simulation.run_to_completion()
    assert len(simulation.read_records()) == 4
    assert "refused" not in caplog.text.lower()
    assert {device.final_model for device in simulation.devices.values()} == {
        simulation.run.read_weights().tobytes()
    }


def test_commit_time_is_charged_to_neither_the_deadline_nor_the_delivery(monkeypatch, caplog):
    simulation = create_simulation("abc", deadline=8, min_devices=1)
    set_training_seconds(simulation, 1, 2, 3)
    commit_stage = Run.commit_stage

    def commit_slowly(run, result):
        simulation.events = [(time + 11, *rest) for time, *rest in simulation.events]
        simulation.now += 11
        return commit_stage(run, result)

    monkeypatch.setattr(Run, "commit_stage", commit_slowly)
    simulation.run_to_completion()
    assert list_round_devices(simulation) == ["abc"] * 3
    assert "Not known to have the model" not in caplog.text


def test_update_in_one_batch_with_a_busy_check_in_delays_no_task():
    simulation = create_simulation("a", rounds=4)
    simulation.devices["a"].training_seconds = 2.005
    deliver_message = simulation.deliver_message

    def deliver_in_batch(topic, data, generation):
        request = simulation.decode_message(topic, data)
        if isinstance(request, CheckIn) and request.busy_run_id:
            simulation.server.handle_message(topic, data, simulation.now)  # It does not step yet.
        else:
            deliver_message(topic, data, generation)

    simulation.deliver_message = deliver_in_batch
    simulation.run_to_completion()
    assert list_round_seconds(simulation) == [2] * 4
