"""Secure aggregation between the real state machines, on the virtual clock."""

import os
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from edge_client.privacy.secure_sum import join_secure_sum
from edge_client.protocol.work_items import WorkItem, build_result
from edge_client.tasks import secure_aggregation
from edge_client.tasks.job_context import DeviceConfig
from fedge import _core
from fedge.privacy.secure_aggregation.cohort import Cohort
from fedge.privacy.secure_aggregation.server import CohortTranscript
from fedge.protocol.chunking import describe_blob
from fedge.protocol.messages import SECURE_AGGREGATION_PHASES, ModelDelta, Task, TaskResult
from fedge.settings import Privacy
from tests.helpers.fault_simulation import FaultSimulation, SimulatedDevice, set_chunk_bytes

SCHEDULES = int(os.environ.get("FEDGE_SCHEDULES", 400)) // 10


class SecureDevice(SimulatedDevice):
    def execute_work(self, work):
        task = work.task
        simulation = self.world
        if task.kind in SECURE_AGGREGATION_PHASES:
            job_context = SimpleNamespace(device_config=DeviceConfig())
            outbox_entry = secure_aggregation.handle_phase(job_context, work)
        elif task.kind == "train":
            keys, files = join_secure_sum(
                work,
                simulation.job.privacy,
                np.zeros(0),
                self.example_count,
                simulation.make_update(self.name, task.round),
            )
            outbox_entry = build_result(task, keys, files=files)
        else:
            return super().execute_work(work)
        simulation.record_update(outbox_entry.update, task.stage)
        return outbox_entry


class SecureSimulation(FaultSimulation):
    device_class = SecureDevice

    def __init__(self, devices, rounds=2, round=(), **options):
        job = {"rounds": rounds, "round": dict(round), "privacy": {"secure_aggregation": True}}
        super().__init__(job, [f"d{number}" for number in range(devices)], **options)

    def run_until_stage(self, kind, round=2, is_estimating_scale=False):
        def is_at_stage():
            progress = self.run.progress
            session = self.run.secure_session
            return (progress.kind, progress.round, bool(session and session.is_estimating_scale)) == (
                kind,
                round,
                is_estimating_scale,
            )

        self.run_until(lambda: self.server and is_at_stage())

    def verify_round_devices(self):
        """Assert that the model is the weighted mean of each round's devices, and return those devices."""
        self.run_to_completion()
        rounds = [list(record["devices"]) for record in self.read_records("rounds.jsonl")]
        model = 0
        for number, names in enumerate(rounds, 1):
            weights = [self.devices[name].example_count for name in names]
            model += np.average([self.make_update(name, number) for name in names], 0, weights)
        assert len(rounds) == self.job.rounds
        assert np.linalg.norm(self.get_unrounded_model() - model) < 0.01 * np.linalg.norm(model)
        return rounds


def test_phase_payload_that_exceeds_a_chunk_is_downloaded_in_chunks(monkeypatch):
    set_chunk_bytes(monkeypatch, 256)
    simulation = SecureSimulation(6, rounds=1, round={"min_devices": 6})
    simulation.run_until_stage("mask", 1)
    simulation.schedule(0.025, simulation.kill_server, 1)
    assert [len(names) for names in simulation.verify_round_devices()] == [6]
    assert max(len(data) for _, data in simulation.published_messages) < 256 + 250  # A task names its blobs.


@pytest.mark.parametrize("is_estimating_scale", [True, False])
@pytest.mark.parametrize("phase", SECURE_AGGREGATION_PHASES[1:])
def test_cohort_survives_fewer_than_a_third_dropping_out(phase, is_estimating_scale):
    simulation = SecureSimulation(7, round={"devices": 7, "min_devices": 5, "deadline": 30})
    simulation.run_until_stage(phase, 2, is_estimating_scale)
    for name in ("d1", "d4"):
        simulation.devices[name].leave_permanently()
    in_sum = not is_estimating_scale and phase in ("confirm", "reveal")
    assert len(simulation.verify_round_devices()[1]) == (7 if in_sum else 5)
    assert not any("abandoned" in str(record) for record in simulation.read_records("rounds.jsonl"))
    assert simulation.run.progress.stage == 21  # No stage was repeated.


@pytest.mark.parametrize("victim", ["server", "device", "all"])
@pytest.mark.parametrize(
    ("phase", "is_estimating_scale"),
    [("mask", True), *((phase, False) for phase in SECURE_AGGREGATION_PHASES)],
)
def test_three_devices_survive_a_restart_in_any_phase(phase, is_estimating_scale, victim):
    # These fall before the task arrives, during it, while the response is in flight, and after it.
    for delay_seconds in (0, 0.03, 0.065, 0.075):
        simulation = SecureSimulation(3)
        simulation.run_until_stage(phase, 2, is_estimating_scale)
        simulation.run_for(delay_seconds)
        if victim != "device":
            simulation.kill_server(20)
        for device in {
            "server": [],
            "device": [simulation.devices["d1"]],
            "all": simulation.devices.values(),
        }[victim]:
            device.kill(20)
        assert simulation.verify_round_devices() == [["d0", "d1", "d2"]] * 2
        assert simulation.run.progress.stage == 21


@pytest.mark.parametrize("phase", SECURE_AGGREGATION_PHASES[1:])
def test_cohort_below_its_threshold_is_abandoned_and_the_job_continues(phase, caplog):
    simulation = SecureSimulation(6, rounds=3, round={"deadline": 30})
    simulation.run_until_stage(phase)
    before = simulation.run.read_weights().copy()
    for name in ("d1", "d4"):
        simulation.devices[name].leave_permanently()
    simulation.run_until_stage("train")
    assert "abandoned, with nothing revealed" in caplog.text
    assert (simulation.run.read_weights() == before).all()
    assert simulation.verify_round_devices()[1:] == [["d0", "d2", "d3", "d5"]] * 2


def test_the_journal_holds_no_unmasked_update_or_count():
    simulation = SecureSimulation(3, size=5000)
    masked_updates = {}
    simulation.run_until_stage("mask")
    journal = simulation.coordinator._collector.journal
    simulation.run_until(lambda: len(journal.entries) == 2)
    for name, (payload, *_) in journal.read_payloads().items():
        masked_updates[name] = masked_values = np.frombuffer(payload, np.int16)[-5000:].astype(np.float32)
        assert masked_values.std() == pytest.approx(2**16 / 12**0.5, rel=0.05)
        _core.rotate(masked_values, simulation.run.secure_session.transcripts[0].cohort.digest, True)
        assert abs(np.corrcoef(masked_values, simulation.make_update(name, 2))[0, 1]) < 0.07
        assert journal.entries[name].example_count == 1
    assert len(masked_updates) == 2


@pytest.mark.parametrize("noise", [None, "distributed"])
def test_update_enters_one_sum_and_at_most_one_scale_estimation(noise, caplog):
    privacy = Privacy(
        secure_aggregation=True, unit=noise and "device", epsilon=1, participations=1, noise=noise
    )
    job_context = SimpleNamespace(device_config=DeviceConfig())
    blobs = dict.fromkeys(("job", "plan"), describe_blob(b"."))
    secrets = [os.urandom(32) for _ in range(3)]
    first = Task("train", b"run", 0, 1, blobs, ModelDelta(b"model"))
    joined = [
        join_secure_sum(
            WorkItem(first, "", {}, signing_secret=secret), privacy, np.zeros(0), 1, np.ones(9, "f")
        )
        for secret in secrets
    ]
    keys, files = map(list, zip(*joined, strict=True))

    def request_phase(kind, stage, phase_payloads):
        for index, phase_payload in enumerate(phase_payloads):
            task = Task(kind, b"run", stage, 1, blobs, phase_payload=phase_payload)
            outbox_entry = secure_aggregation.handle_phase(
                job_context, WorkItem(task, "", {}, files=files[index], signing_secret=secrets[index])
            )
            files[index] |= outbox_entry.files
            update = msgspec.msgpack.decode(outbox_entry.update, type=TaskResult)
            if update.failure:
                raise ValueError(f"{update.failure}: {caplog.messages[-1]}")
            yield bytes(update.payload)

    def run_until_masked(stage, scale):
        transcript = CohortTranscript(Cohort(keys, scale), list("abc"), 20, 9, [0, 1, 2])
        shares = list(request_phase("share", stage + 1, transcript.get_phase_payloads("share").values()))
        transcript.handle_responses("share", dict(zip("abc", shares, strict=True)))
        assert all(request_phase("mask", stage + 2, transcript.get_phase_payloads("mask").values()))

    if noise:
        with pytest.raises(ValueError, match=r"cohort_rejected: .*without noise"):
            run_until_masked(0, 0)
    else:
        run_until_masked(0, 0)
    keys = list(request_phase("keys", 5, [b""] * 3))
    with pytest.raises(ValueError, match="scale estimation"):
        run_until_masked(5, 0)
    run_until_masked(5, 1)
    with pytest.raises(ValueError, match="update_already_summed"):
        list(request_phase("keys", 10, [b""]))


def test_the_time_limit_lets_a_sum_finish():
    simulation = SecureSimulation(4, round={"min_devices": 3})
    simulation.job = replace(simulation.job, time_limit=5.0)
    simulation.devices["d3"].leave_permanently()
    simulation.run_to_completion()
    assert [line["devices"] for line in simulation.read_records()] == [3]


def test_a_large_round_is_several_cohorts():
    simulation = SecureSimulation(130, rounds=1, size=64)
    simulation.run_until_stage("keys", 1)
    simulation.run_until_stage("share", 1)
    assert [len(transcript.device_names) for transcript in simulation.run.secure_session.transcripts] == [
        65,
        65,
    ]
    simulation.run_to_completion()
    assert simulation.read_records()[0]["examples"] == sum(
        device.example_count for device in simulation.devices.values()
    )


@pytest.mark.parametrize("number", range(SCHEDULES))
def test_under_any_faults_each_sum_is_of_the_devices_that_it_names(number, caplog):
    simulation = SecureSimulation(3 + number % 5, 3, {"deadline": 40}, number=number, loss=0.1, crashes=0.004)
    for _ in range(3):
        victim = simulation.rng.choice(
            [simulation.kill_server, simulation.restart_broker, simulation.devices["d0"].kill]
        )
        simulation.schedule(simulation.rng.uniform(0, 60), victim)
    assert all(len(names) >= 3 for names in simulation.verify_round_devices())
    assert "did not cancel" not in caplog.text and "do not fit" not in caplog.text
