"""Tests of what the default codec sends and keeps in complete jobs."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from broker_server import simulate
from broker_server.stage.stage import Stage
from edge_client.protocol.model_cache import ModelCache
from edge_client.protocol.run_files import RunDisk, list_stored_runs
from edge_client.residual import take_residual
from edge_client.tasks.task_runner import TaskRunner
from fedge import codecs
from fedge.protocol.envelope import parse_message
from fedge.protocol.messages import TaskResult
from fedge.protocol.update_report import Health
from fedge.storage import DirectoryDisk, unpack_arrays
from tests.helpers.live_fleet import make_blobs
from tests.helpers.simulations import compute_max_difference, save_plan, simulate_digits


@pytest.fixture
def training_tasks(monkeypatch):
    """The work item and the outbox entry of each training task that a simulation runs."""
    tasks = []
    run_training = TaskRunner.run_training

    def run_and_record(runner):
        entry = run_training(runner)
        tasks.append((runner.work, entry))
        return entry

    monkeypatch.setattr(TaskRunner, "run_training", run_and_record)
    return tasks


def get_payload(entry):
    return parse_message(entry.update, TaskResult).payload


def test_only_an_accepted_update_commits_its_residual(training_tasks, monkeypatch):
    validate_update = Stage.validate_update

    def refuse_in_round_5(stage, device, *arguments):
        if (stage.round, device) == (5, training_tasks[0][0].device):
            raise ValueError("it is refused by the test")
        return validate_update(stage, device, *arguments)

    monkeypatch.setattr(Stage, "validate_update", refuse_in_round_5)
    result = simulate_digits({"rounds": 20})
    device = training_tasks[0][0].device
    assert device not in result.rounds[4]["devices"]
    tasks = {work.task.round: (work, entry) for work, entry in training_tasks if work.device == device}
    assert take_residual(unpack_arrays(tasks[4][1].algorithm_state)).any()
    assert tasks[5][1].algorithm_state != tasks[4][1].algorithm_state
    assert tasks[6][0].algorithm_state == tasks[4][1].algorithm_state
    assert tasks[7][0].algorithm_state == tasks[6][1].algorithm_state


@pytest.mark.parametrize(
    ("job", "expected_codec", "max_bits"),
    [
        ({"rounds": 30}, "auto", 2),
        ({"rounds": 3}, "entropy", 4),
        ({"rounds": 14, "algorithm": {"name": "fedadam"}}, "entropy", 6),
        ({"aggregation": {"rule": "robust", "f": 1}}, "entropy", 4),
        ({"aggregation": {"rule": "median"}}, "entropy", 6.5),
        ({"rounds": 14, "privacy": {"unit": "device", "epsilon": 3, "noise": "central"}}, "int8", 9),
    ],
)
def test_codec_suits_the_job(training_tasks, job, expected_codec, max_bits):
    model = simulate_digits(job).model
    shapes = [(128, 64), (128,), (10, 128), (10,)]
    payloads = [get_payload(entry) for _, entry in training_tasks]
    assert {codecs.inspect(payload, shapes).codec for payload in payloads} == {expected_codec}
    assert 8 * np.mean(list(map(len, payloads))) < max_bits * sum(values.size for values in model.values())
    assert all(bool(entry.algorithm_state) == (expected_codec == "auto") for _, entry in training_tasks)


def test_task_cannot_change_the_codec_under_differential_privacy(training_tasks, monkeypatch):
    monkeypatch.setattr("broker_server.run.publisher.Publisher.choose_upload_tolerance", lambda *_: 80)
    simulate_digits({"privacy": {"unit": "device", "epsilon": 3, "noise": "central"}})
    assert {work.task.tolerance_percent for work, _ in training_tasks} == {80}
    assert len({len(get_payload(entry)) for _, entry in training_tasks}) == 1
    assert not any(entry.algorithm_state for _, entry in training_tasks)


@pytest.mark.parametrize("round_count", [1, 2, 15])
def test_small_model_equals_float32(tmp_path, round_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 20)).astype(np.float32)
    data = x, x @ rng.normal(size=(20, 1)).astype(np.float32)
    model = save_plan(tmp_path, nn.Linear(20, 1), input_shape=(20,), loss="mse")
    job = {"rounds": round_count, "model": model, "training": {"epochs": 5, "learning_rate": 0.05}}
    default = simulate(job, data=data, devices=3)
    float32 = simulate(job | {"compression": {"codec": "none"}}, data=data, devices=3)
    assert compute_max_difference(default.model, float32.model) < 1e-5


@pytest.mark.parametrize("health", [Health.DIVERGED, Health.VARIANCE_OUTLIER])
def test_faulty_update_neither_repeats_nor_loses_the_residual(training_tasks, monkeypatch, health):
    updates = []

    def report_fault_in_round_5(probe, layout, start_weights, update, training_loss):
        updates.append(update.copy())
        return health if len(updates) == 5 else Health.UNVERIFIED

    monkeypatch.setattr("edge_client.tasks.update_encoding.check_health", report_fault_in_round_5)
    simulate_digits({"rounds": 20}, devices=1)
    residual_before, residual_after = (
        take_residual(unpack_arrays(training_tasks[index][0].algorithm_state)) for index in (4, 5)
    )
    sent = np.concatenate([values.ravel() for values in codecs.decode(get_payload(training_tasks[4][1]))])
    sent_fraction = (sent - updates[4]) @ residual_before / (residual_before @ residual_before)
    if health == Health.DIVERGED:
        np.testing.assert_array_equal(residual_after, residual_before)
    else:
        assert residual_after is None
    assert sent_fraction == pytest.approx(0 if health == Health.DIVERGED else 1, abs=0.1)


def test_first_download_of_an_untrained_module_is_its_seed():
    module = nn.Sequential(nn.Linear(64, 2000), nn.ReLU(), nn.Linear(2000, 10))
    job = {"rounds": 1, "model": {"input_shape": [64]}}
    with torch.random.fork_rng():
        torch.manual_seed(1234)
        for layer in module[::2]:
            layer.reset_parameters()
        result = simulate(job, model=module, data=[make_blobs(0)])
    assert result.metrics[0]["bytes_down"] < result.float32_bytes / 200


def test_late_device_gets_the_saved_model_in_one_small_download(fleet):
    fleet.write_job(rounds=30, round={"min_devices": 2})
    server = fleet.start_server("--stay")
    for seed, name in enumerate("abc"):
        fleet.write_data(name, *make_blobs(seed))
    fleet.invite_devices("a", "b")
    for device in [fleet.start_device(name) for name in "ab"]:
        device.assert_exit_code()
    fleet.invite_devices("c")
    fleet.start_device("c").assert_exit_code()
    server.kill()
    saved = safetensors.numpy.load_file(fleet.run_directory / "model.safetensors")
    tensors = [saved[name] for name in ("0.weight", "0.bias", "2.weight", "2.bias")]
    expected = np.concatenate([values.ravel() for values in tensors])
    for name in "abc":
        (model_path,) = (fleet.directory / name).rglob("run-*.model")
        disk = DirectoryDisk(model_path.parent)
        cache = ModelCache(RunDisk(disk, *list_stored_runs(disk)), [values.size for values in tensors])
        np.testing.assert_array_equal(cache.model.weights(), expected)
    assert model_path.stat().st_size < expected.nbytes / 2
