"""Several jobs on one fleet, on a virtual clock. FEDGE_SCHEDULES sets the number of fault schedules."""

import logging
import math
import os
import random
from collections import Counter
from functools import cache

import msgspec
import numpy as np
import pytest

from broker_server.collector import task_scheduler
from broker_server.fleet.registry import BrokerEndpoint
from edge_client.data_options import parse_data_options
from edge_client.privacy.budget_accounting import BudgetRecord
from edge_client.privacy.policy import Policy
from edge_client.protocol.run_files import (
    MAX_CLOSED_RUNS,
    evict_closed_runs,
    get_run_file_name,
    list_stored_runs,
)
from edge_client.protocol.work_items import PreparationResult
from edge_client.tasks import job_cache
from edge_client.tasks.job_context import DeviceConfig
from fedge.errors import FedgeError
from fedge.log_prefix import prefix_log_messages
from fedge.privacy.accounting import epsilon
from fedge.protocol.limits import MAX_CONCURRENT_RUNS
from fedge.protocol.messages import Chunk, FinishRequest, SleepAdvice
from fedge.protocol.reasons import ReasonCode
from fedge.storage import MemoryDisk
from tests.helpers.concurrent_runs import ConcurrentSimulation, TrainingDevice
from tests.helpers.fault_simulation import set_chunk_bytes

SCHEDULE_COUNT = int(os.environ.get("FEDGE_SCHEDULES", 3))
ENDPOINT = BrokerEndpoint("embedded", "mqtt://127.0.0.1:1")
ALL_DEVICES = {"round": {"min_devices": 3}}
# Each keeps other state on a device: SCAFFOLD's control variate, a residual, and a preprocessing.
JOBS = {
    "first": ALL_DEVICES | {"algorithm": {"name": "scaffold"}, "evaluation": {"holdout": 0.2}},
    "second": ALL_DEVICES | {"rounds": 20},
    "third": {"fleet": {"names": ["[ab]"]}, "round": {"min_devices": 2}, "data": {"standardize": True}},
}
SECURE = {"rounds": 2, "privacy": {"secure_aggregation": True}}


def start_fleet(names="abc", number=0, **options):
    """Return a simulation whose devices are connected to a server without a run."""
    simulation = ConcurrentSimulation(names, number, **options)
    simulation.run_for(5)
    return simulation


@cache
def get_undisturbed_model(name):
    simulation = start_fleet()
    run = simulation.submit_job(name, **JOBS[name]).run
    simulation.run_to_completion()
    assert name == "third" or simulation.devices["a"].machine.store.read_algorithm_state(run.id)
    return simulation.get_model(name)


def list_messages(simulation, message_type, first_index=0):
    messages = (
        simulation.decode_message(*message) for message in simulation.published_messages[first_index:]
    )
    return [message for message in messages if isinstance(message, message_type)]


def raise_error(error):
    raise error


def list_trained_jobs(device):
    return [name for name, kind, _ in device.executed_tasks if kind == "train"]


def list_round_devices(simulation, name):
    return ["".join(record["devices"]) for record in simulation.read_job_records(name)]


@pytest.mark.parametrize("seed", range(SCHEDULE_COUNT))
def test_each_model_equals_its_undisturbed_run_despite_faults(seed, monkeypatch, caplog):
    caplog.set_level(logging.ERROR)
    set_chunk_bytes(monkeypatch, 2000)
    rng = random.Random(seed)
    simulation = ConcurrentSimulation(
        "abc", seed, loss=[0.05, 0.2][seed % 2], crashes=[0, 0.003, 0.01][seed % 3]
    )
    simulation.max_finalization_seconds = rng.choice([0, 2])
    faults = [simulation.kill_server, simulation.restart_broker]
    faults += [device.kill for device in simulation.devices.values()]
    for _ in range(12):
        simulation.schedule(rng.expovariate(0.03), rng.choice(faults))
    for name, settings in JOBS.items():
        simulation.submit_job(name, rng.choice([0.1, 1, 5]), **settings)
        simulation.run_for(rng.uniform(0, 3))
    simulation.run_to_completion()
    for name in JOBS:
        assert simulation.get_model(name) == get_undisturbed_model(name), name


def test_alternating_between_jobs_repeats_no_download_and_no_loading(monkeypatch):
    set_chunk_bytes(monkeypatch, 2000)
    contexts = []
    create_context = job_cache.JobContext
    monkeypatch.setattr(job_cache, "JobContext", lambda *blobs: contexts.append(1) or create_context(*blobs))
    simulation = start_fleet("a")
    for seed, name in enumerate(JOBS):
        simulation.submit_job(name, 3, rounds=4, seed=seed)
    simulation.run_to_completion()
    device = simulation.devices["a"]
    assert list_trained_jobs(device) == [*JOBS] * 4
    assert len(contexts) == 3
    assert device.read_counts.keys() == JOBS.keys()
    chunks = Counter((chunk.digest, chunk.offset) for chunk in list_messages(simulation, Chunk))
    assert set(chunks.values()) == {1}


def test_server_without_a_run_enrolls_devices_and_keeps_them_quiet():
    simulation = start_fleet()
    assert simulation.server.sessions.by_name.keys() == set("abc")
    simulation.submit_job("first", rounds=1)
    simulation.run_to_completion()
    simulation.run_for(900)
    first_index = len(simulation.published_messages)
    simulation.run_for(3600)
    assert len(simulation.published_messages) - first_index <= 3 * 2 * 5  # A check-in every 14 minutes.
    assert not any(
        session.is_offline or session.jobs for session in simulation.server.sessions.by_name.values()
    )

    submitted_at = simulation.now
    simulation.submit_job("second", rounds=1)
    simulation.run_to_completion()
    for device in simulation.devices.values():
        (started_at,) = (time for *task, time in device.executed_tasks if task == ["second", "train"])
        assert started_at < submitted_at + 0.5


@pytest.mark.parametrize(
    "settings", [{}, {"round": {"deadline": 10}}, {"privacy": {"secure_aggregation": True}}]
)
def test_device_that_works_for_another_job_is_no_straggler(settings, caplog):
    simulation = start_fleet("abcd")
    simulation.submit_job("first", 900, rounds=2, fleet={"names": ["a"]}, algorithm={"name": "scaffold"})
    simulation.run_for(1)
    simulation.submit_job("second", 1, rounds=2, **settings)
    simulation.run_for(300)
    status = simulation.jobs["second"].coordinator.participants.statuses["a"]
    assert (status.state, status.is_queued) == ("preparing", True)
    assert len(caplog.messages) == 1  # This is about the first job's training.
    with prefix_log_messages():
        simulation.run_to_completion()
    assert list_round_devices(simulation, "second") == ["abcd"] * 2
    assert not any(request.finish_seconds == 0 for request in list_messages(simulation, FinishRequest))
    assert {message.split()[0] for message in caplog.messages[1:]} == {"[first]"}


def test_deadline_passes_if_the_busy_device_cannot_do_the_job():
    simulation = start_fleet("abcd")
    device = simulation.devices["a"]
    second = simulation.submit_job("second", 1, rounds=2)
    simulation.run_until(lambda: second.run.progress.round == 2)
    simulation.devices["d"].leave_permanently()
    execute_work = device.execute_work
    failure = PreparationResult((1,), 0, ReasonCode.NO_EXAMPLES, retry_interval_seconds=math.inf)
    device.execute_work = lambda work: failure if work.task.run_id == second.run.id else execute_work(work)
    simulation.submit_job("first", 30, rounds=100, fleet={"names": ["a"]})
    simulation.run_until(lambda: second.run.is_finished, 100)
    assert list_round_devices(simulation, "second") == ["abcd", "bc"]


def test_task_that_hangs_delays_other_jobs_for_a_limited_time(monkeypatch):
    monkeypatch.setattr(task_scheduler, "MAX_QUEUE_SECONDS", 100)
    simulation = start_fleet()
    second = simulation.submit_job("second", 1)
    simulation.run_for(0.5)
    simulation.submit_job("first", 10**6, fleet={"names": ["a"]})
    simulation.run_until(lambda: second.run.is_finished, 1000)
    assert list_round_devices(simulation, "second")[-1] == "bc"


@pytest.mark.parametrize("seed", range(2))
def test_secure_sums_of_two_jobs_interleave(seed):
    simulation = start_fleet(number=seed, loss=0.1 * seed)
    for name in ("first", "second"):
        simulation.submit_job(name, **SECURE)
    simulation.run_to_completion(300)
    phases = [name for name, kind, _ in simulation.devices["a"].executed_tasks if kind == "mask"]
    assert phases != sorted(phases)
    for name in ("first", "second"):
        assert list_round_devices(simulation, name) == ["abc"] * 2
        reference = start_fleet()
        initial_model = reference.submit_job(name, rounds=2, compression={"codec": "none"}).run.read_weights()
        reference.run_to_completion()
        expected, actual = (
            np.frombuffer(item.get_model(name), np.float32) for item in (reference, simulation)
        )
        assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected - initial_model)


def test_job_sees_only_the_devices_that_it_selects():
    simulation = start_fleet("")
    for name, tags in {"pi-1": ["eu", "cam"], "pi-2": ["eu"], "pi-3": [], "hub": ["eu", "cam"]}.items():
        simulation.add_device(name, simulation.fleet.create_invites([name], ENDPOINT, tags=tags)[0])
    simulation.fleet.create_invites(["absent"], ENDPOINT)
    simulation.fleet.create_invites(["shared"], ENDPOINT, uses=5)
    simulation.run_for(5)
    simulation.submit_job("first", 1, fleet={"names": ["pi-*"], "tags": ["eu"]})
    simulation.submit_job("second", 1, fleet={"tags": ["eu", "cam"]})
    simulation.run_to_completion(20)
    assert list_round_devices(simulation, "first") == ["pi-1pi-2"] * 3
    assert list_round_devices(simulation, "second") == ["hubpi-1"] * 3
    assert not simulation.devices["pi-3"].executed_tasks

    third = simulation.submit_job("third", 5, rounds=4, fleet={"tags": ["cam"]})
    simulation.run_until(lambda: third.run.progress.round == 2)
    simulation.fleet.create_invites(["pi-3"], ENDPOINT, tags=["cam"])
    simulation.fleet.create_invites(["hub"], ENDPOINT, tags=[])
    simulation.apply_server_event(lambda server: server.refresh_fleet(simulation.now))
    simulation.run_to_completion(40)
    assert list_round_devices(simulation, "third")[-2:] == ["pi-1pi-3"] * 2


def test_failed_preparation_is_retried_while_another_job_keeps_the_device_busy():
    simulation = start_fleet("a")
    device = simulation.devices["a"]
    load_job = device.executor._jobs.load_job
    missing_data = FedgeError("The data is missing.")
    device.executor._jobs.load_job = lambda work: (
        raise_error(missing_data)
        if work.task.run_id == second.run.id and simulation.now < 20
        else load_job(work)
    )
    simulation.submit_job("first", 7, rounds=100)
    second = simulation.submit_job("second", rounds=1)
    simulation.run_until(lambda: not second.is_open, 70)
    assert list_round_devices(simulation, "second") == ["a"]


def test_corrupt_database_ends_only_its_run():
    simulation = start_fleet()
    simulation.submit_job("first", **JOBS["first"])
    second = simulation.submit_job("second", 1)
    error = FedgeError("state.sqlite is damaged.")
    second.coordinator._collector.uploads.get_early_receipt = lambda *_: raise_error(error)
    simulation.run_to_completion(60)
    assert second.error is error
    assert simulation.get_model("first") == get_undisturbed_model("first")


def test_failed_and_cancelled_runs_end_alone():
    simulation = start_fleet()
    simulation.submit_job("first", **JOBS["first"])
    failing = simulation.submit_job("second", training={"learning_rate": 1e30})
    simulation.submit_job("third", 4, rounds=100)
    simulation.run_for(1)
    simulation.cancel_job("third")
    simulation.run_for(0.1)
    assert all(device.events[-1].kind == "cancel" for device in simulation.devices.values())
    simulation.run_to_completion(60)
    assert "NaN or infinity" in str(failing.error)
    assert simulation.get_model("first") == get_undisturbed_model("first")


def test_device_that_cannot_do_one_job_does_the_other():
    simulation = start_fleet()
    device = simulation.devices["a"]
    execute_work = device.execute_work
    failure = PreparationResult(reason_code=ReasonCode.ALGORITHM_MISSING, error="It is missing.")
    device.execute_work = lambda work: failure if work.task.run_id == second.run.id else execute_work(work)
    simulation.submit_job("first", 8, **JOBS["first"])
    second = simulation.submit_job("second", **ALL_DEVICES)
    simulation.run_until(lambda: not simulation.jobs["first"].is_open, 60)
    assert simulation.get_model("first") == get_undisturbed_model("first")
    assert second.coordinator.participants.statuses["a"].code == ReasonCode.ALGORITHM_MISSING
    assert "unable" not in [event.kind for event in device.events]


@pytest.mark.parametrize("secure_aggregation", [False, True])
def test_concurrent_jobs_share_a_policys_privacy_budget(secure_aggregation, monkeypatch):
    policy = Policy.load({"epsilon": 5.0, "unit": "device"})
    monkeypatch.setattr(TrainingDevice, "config", DeviceConfig(policy=policy))
    simulation = start_fleet()
    privacy = {"unit": "device", "epsilon": 5.0, "noise": "local", "secure_aggregation": secure_aggregation}
    for name in ("first", "second"):
        simulation.submit_job(name, rounds=3, privacy=privacy, **ALL_DEVICES)
    simulation.run_to_completion()
    round_count = sum(len(simulation.read_job_records(name)) for name in ("first", "second"))
    assert 2 <= round_count <= 3
    for device in simulation.devices.values():
        files = device.machine.store.read_task_files(b"", "train")
        records = [msgspec.json.decode(data, type=BudgetRecord) for data in files.values() if data]
        assert sum(record.round_count for record in records) >= round_count
        assert epsilon([release for record in records for release in record.releases], policy.delta) <= 5


def test_sleeping_device_does_every_jobs_task_before_it_sleeps():
    simulation = start_fleet("b")
    device = simulation.add_device("a")
    simulation.run_until(lambda: device.machine)
    device.machine._wake_period_seconds = 600
    simulation.run_for(5)
    assert list_messages(simulation, SleepAdvice) == [SleepAdvice(600)]
    simulation.devices["b"].leave_permanently()
    first_index = len(simulation.published_messages)
    for name in ("first", "second"):
        simulation.submit_job(name, 1, round={"min_devices": 2})
    simulation.run_until(lambda: list_messages(simulation, SleepAdvice, first_index), 60)
    assert list_trained_jobs(device) == ["first", "second"]


def test_finished_runs_are_evicted():
    simulation = start_fleet("a")
    device = simulation.devices["a"]
    long_run = simulation.submit_job("first", algorithm={"name": "scaffold"}, round={"min_devices": 2}).run
    for index in range(6):
        submitted = simulation.submit_job(f"short-{index}", rounds=1)
        simulation.run_until(lambda submitted=submitted: not submitted.is_open)
    simulation.run_for(900)
    recent_run_ids = [simulation.jobs[f"short-{5 - index}"].run.id for index in range(MAX_CLOSED_RUNS)]
    assert list_stored_runs(device.disk) == [long_run.id, *recent_run_ids]
    assert device.machine.store.read_algorithm_state(long_run.id)
    assert list(device.machine._runs.by_id) == [long_run.id]


def test_runs_without_state_do_not_evict_an_interrupted_run():
    disk = MemoryDisk()
    for run_id, file_name in (
        (b"a", "memory"),
        (b"b", "plan"),
        (b"c", "plan"),
        (b"d", "plan"),
        (b"e", "plan"),
    ):
        disk.write(get_run_file_name(run_id, file_name), b"content")
        evict_closed_runs(disk, [run_id])
    assert list_stored_runs(disk) == [b"e", b"d", b"c", b"a"]


def test_state_of_version_2_continues_beside_a_new_job(monkeypatch):
    set_chunk_bytes(monkeypatch, 2000)
    simulation = start_fleet()
    run = simulation.submit_job("first", 1, **JOBS["first"]).run
    simulation.run_until(lambda: run.progress.round == 2)
    simulation.run_for(0.5)
    for device in simulation.devices.values():
        store = device.machine.store
        device.machine = None
        store.identity.version = 2
        store.increment_boot_count()
        prefix = get_run_file_name(run.id, "")
        device.disk.files = {name.removeprefix(prefix): parts for name, parts in device.disk.files.items()}
        assert {"job", "plan", "model", "memory"} <= device.disk.files.keys()
        simulation.schedule(1, device.start)
    fetched_digests = {chunk.digest for chunk in list_messages(simulation, Chunk)}
    first_index = len(simulation.published_messages)
    simulation.submit_job("third", **JOBS["third"])
    simulation.run_to_completion()
    for name in ("first", "third"):
        assert simulation.get_model(name) == get_undisturbed_model(name)
    assert fetched_digests.isdisjoint(chunk.digest for chunk in list_messages(simulation, Chunk, first_index))


def test_server_refuses_a_run_beyond_its_limit():
    simulation = start_fleet("")
    for index in range(MAX_CONCURRENT_RUNS):
        assert simulation.server.can_add_run
        simulation.submit_job(f"job-{index}")
    with pytest.raises(FedgeError, match="8 jobs at once"):
        simulation.submit_job("extra")


def test_data_options_name_jobs_unless_they_are_existing_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "year=2024").mkdir()
    values = ["year=2024", "forecast=logs/a=b.csv", "faults=loader.py:load"]
    assert parse_data_options(values) == (
        "year=2024",
        {"forecast": "logs/a=b.csv", "faults": "loader.py:load"},
    )
    assert parse_data_options(["./year=2025"]) == ("./year=2025", {})
    assert parse_data_options(["a", "job=b", "c", "job=d"]) == ("c", {"job": "d"})
    with pytest.raises(FedgeError, match="JOB=PATH"):
        parse_data_options(["job="])
