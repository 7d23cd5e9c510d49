"""End-to-end tests with real server, device and broker processes."""

import os
import re
import signal
import sys

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch

from fedge import aggregate
from tests.helpers import models
from tests.helpers.live_fleet import SERVER_COMMAND, make_blobs, wait_until
from tests.helpers.simulations import write_plan_file

# The x and y values of each device, for regressions whose results can be computed by hand.
UNEQUAL_DATASETS = {
    "a": ([2, 4], [3, 5]),
    "b": ([1, 2, 3], [1, 2, 3]),
    "c": ([2, 2, 4, 4, 5], [1, 1, 2, 2, 1]),
}
SINGLE_EXAMPLE_DATASETS = {"a": ([2], [3]), "b": ([3], [6]), "c": ([1], [1.5])}


@pytest.fixture(scope="module")
def linear_plan(tmp_path_factory):
    """Return the path of a plan for y = w x, with w = 1."""
    module = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(module.weight)
    return write_plan_file(
        tmp_path_factory.mktemp("line") / "line.plan", module, input_shape=(1,), loss="mse"
    )


def fit_linear_model(fleet, plan, datasets, round_count=1):
    """Train `plan` on `datasets` for `round_count` rounds, and return its only weight."""
    fleet.write_job(rounds=round_count, model={"source": plan}, training={"learning_rate": 0.05})
    fleet.run_job({name: (np.c_[x].astype(float), np.array(y, float)) for name, (x, y) in datasets.items()})
    return fleet.read_model()["weight"].item()


def test_one_round_gives_the_example_weighted_mean(any_fleet, linear_plan):
    assert fit_linear_model(any_fleet, linear_plan, UNEQUAL_DATASETS) == pytest.approx(0.66, abs=1e-6)
    (metrics,) = any_fleet.read_metrics()
    assert (metrics["round"], metrics["devices"], metrics["examples"]) == (1, 3, 10)
    assert min(metrics["bytes_up"], metrics["bytes_down"], metrics["seconds"]) > 0


def test_duplicated_rows_increase_the_weight_of_a_device(fleet, linear_plan):
    x, y = UNEQUAL_DATASETS["b"]
    datasets = UNEQUAL_DATASETS | {"b": (x * 10, y * 10)}
    assert fit_linear_model(fleet, linear_plan, datasets) == pytest.approx(0.9081, abs=5e-5)


def test_finished_run_can_be_extended_by_a_round(any_fleet, linear_plan):
    assert fit_linear_model(any_fleet, linear_plan, SINGLE_EXAMPLE_DATASETS) == pytest.approx(
        1.3833, abs=5e-5
    )
    assert "already finished" in any_fleet.start_server(wait=False).assert_exit_code()
    assert fit_linear_model(any_fleet, linear_plan, SINGLE_EXAMPLE_DATASETS, round_count=2) == pytest.approx(
        1.5878, abs=5e-5
    )
    assert [metrics["round"] for metrics in any_fleet.read_metrics()] == [1, 2]


def test_weighted_mean_uses_example_counts():
    updates = [np.array([value], np.float32) for value in (2.0, 3.5, 1.5)]
    assert aggregate.weighted_mean(updates, [50, 10, 40]).item() == pytest.approx(1.95)


def test_fedsgd_equals_gradient_descent_on_pooled_data(any_fleet):
    torch.manual_seed(1)
    module = torch.nn.Sequential(torch.nn.Linear(64, 40), torch.nn.Tanh(), torch.nn.Linear(40, 10))
    plan = write_plan_file(any_fleet.directory / "mlp.plan", module, input_shape=(64,))
    data = {"a": make_blobs(1, 20), "b": make_blobs(2, 150), "c": make_blobs(3, 77)}
    any_fleet.write_job(
        rounds=3, model={"source": plan}, algorithm={"name": "fedsgd"}, compression={"codec": "none"}
    )
    any_fleet.run_job(data)

    x, y = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*data.values(), strict=True))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(x), y).backward()
        optimizer.step()
    federated_state_dict = safetensors.torch.load_file(any_fleet.run_directory / "model.safetensors")
    torch.testing.assert_close(federated_state_dict, dict(module.state_dict()), atol=1e-6, rtol=0)

    any_fleet.run_fedge("export", any_fleet.run_directory, "--out", "model.onnx")
    exported = (any_fleet.directory / "model.onnx").read_bytes()
    assert all((any_fleet.directory / name / "model.onnx").read_bytes() == exported for name in data)
    session = models.open_exported_model(exported)
    (logits,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(logits, module(x).detach(), atol=1e-5)


def test_init_compile_invite_and_serve_train_the_sample_job(fleet):
    fleet.run_fedge("init", ".")
    assert "exists already" in fleet.run_fedge("init", ".", code=2)
    fleet.run_fedge("compile", "job.toml", "--out", "model.plan")
    server = fleet.start_server("--set", "rounds=5", "--set", "model.source=model.plan")
    fleet.invite_devices("a", "b", "c")
    import_logging_client = [sys.executable, "-X", "importtime", "-m", "edge_client"]
    devices = [
        fleet.start_device(name, "--data", f"data/{name}.npz", client=import_logging_client) for name in "abc"
    ]
    assert "Finished 5 rounds" in server.assert_exit_code()
    for device in devices:
        imported = {line.rpartition("|")[2].strip() for line in device.assert_exit_code().splitlines()}
        assert "onnxruntime" in imported
        assert not imported & {"torch", "amqtt", "rich", "onnx", "broker_server"}
    fleet.name = "sample"
    assert fleet.read_metrics()[-1]["accuracy"] > 0.85
    secret_paths = ["a.invite", "home/fleet.sqlite", *fleet.directory.glob("a/*/identity")]
    assert [(fleet.directory / path).stat().st_mode & 0o777 for path in secret_paths] == [0o600] * 3


def test_model_larger_than_one_message_is_transferred(any_fleet):
    module = torch.nn.Sequential(torch.nn.Linear(64, 8000), torch.nn.ReLU(), torch.nn.Linear(8000, 10))
    plan = write_plan_file(any_fleet.directory / "wide.plan", module, input_shape=(64,))
    any_fleet.write_job(rounds=2, model={"source": plan}, compression={"codec": "none"})
    any_fleet.run_job({"a": make_blobs(1), "b": make_blobs(2)})
    assert all(2 * 2.4e6 < metrics["bytes_up"] < 2 * 2.5e6 for metrics in any_fleet.read_metrics())


def test_failing_devices_report_a_reason_and_the_job_continues(fleet):
    fleet.write_job(rounds=2, round={"min_devices": 1})
    x, y = make_blobs(0)
    x_with_nan = np.where(np.arange(64) == 5, np.nan, x)
    data = {
        "valid": (x, y),
        "empty": (x[:0], y[:0]),
        "nan": (x_with_nan, y),
        "narrow": (x[:, :9], y),
        "diverging": (x * 1e30, y),
    }
    server = fleet.start_server()
    fleet.invite_devices(*data)
    for name, arrays in data.items():
        fleet.write_data(name, *arrays)
    devices = {name: fleet.start_device(name, exit_arguments=()) for name in data}
    output = server.assert_exit_code()
    assert [metrics["devices"] for metrics in fleet.read_metrics()] == [1, 1]
    assert "empty sits out: it has no examples" in output
    assert "NaN or infinity" in fleet.read_metrics("rounds.jsonl")[0]["refused"]["diverging"]
    assert "nan.npz" in devices["nan"].output
    assert "nan.npz" not in output, "details of a data error must stay on the device"
    assert (fleet.directory / "empty/model.onnx").exists()
    for device in devices.values():
        device.terminate()
        device.assert_exit_code()

    fleet.start_server("--set", "name=next")
    assert "narrow.npz" in fleet.start_device("narrow").assert_exit_code(2)


def test_devices_stay_enrolled_and_can_start_before_the_server(fleet):
    fleet.write_job(name="first", rounds=2)
    fleet.run_job({"a": make_blobs(1)})
    device = fleet.start_device("a", exit_arguments=())
    device.wait_for_output("Still trying")
    fleet.start_server(
        "--set", "name=second", "--set", "rounds=1", "--from", "home/runs/first"
    ).assert_exit_code()
    fleet.start_server("--set", "name=third", "--set", "rounds=3").assert_exit_code()
    assert (fleet.directory / "home/runs/third/model.safetensors").exists()
    fleet.name = "second"
    assert len(fleet.read_metrics()) == 1
    assert device.poll() is None


def test_once_does_all_available_work_and_stay_serves_late_devices(fleet):
    fleet.write_job(rounds=2, evaluation={"holdout": 0.2})
    for seed, name in enumerate("ab"):
        fleet.write_data(name, *make_blobs(seed))
    server = fleet.start_server("--stay")
    fleet.invite_devices("a", "b")

    def wake_device(name):
        device = fleet.start_device(name, exit_arguments=["--once", "--wake-every", "100"])
        return int(re.search(r"^next_wake_seconds=(\d+)$", device.assert_exit_code(), re.MULTILINE)[1])

    assert 50 < wake_device("a") <= 100
    wait_until(
        lambda: re.search(r"^a +asleep .* due at", fleet.run_fedge("status", "--home", "home"), re.MULTILINE)
    )
    for name in "bab":  # Each wake ends one stage and starts the next.
        wake_device(name)
    assert not (fleet.directory / "a/model.onnx").exists()
    assert wake_device("a") == 100
    assert (fleet.directory / "a/model.onnx").exists()
    assert [metrics["devices"] for metrics in fleet.read_metrics()] == [2, 2]
    assert "Another server" in fleet.start_server(wait=False).assert_exit_code(2)
    assert server.poll() is None


def test_sigterm_interrupts_training(fleet):
    fleet.write_job(training={"epochs": 10**8})
    fleet.write_data("a", *make_blobs(1))
    fleet.start_server()
    fleet.invite_devices("a")
    device = fleet.start_device("a")
    device.wait_for_output("Job job")
    initial_cpu_seconds = psutil.Process(device.pid).cpu_times().user
    wait_until(lambda: psutil.Process(device.pid).cpu_times().user > initial_cpu_seconds + 0.5)
    assert "Another fedge-client" in fleet.start_device("a").assert_exit_code(2)
    device.terminate()
    device.assert_exit_code()


def test_demo_reaches_its_target_accuracy(fleet):
    output = fleet.run_fedge("demo", "--out", "demo")
    fleet.directory /= "demo"
    fleet.name = "digits"
    assert fleet.read_metrics()[-1]["accuracy"] >= 0.95
    assert {metrics["devices"] for metrics in fleet.read_metrics()} == {8}
    assert "fewer bytes" in output


@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_interrupted_demo_leaves_no_child_process(fleet, signal_number, exit_code):
    demo = fleet.start_process(*SERVER_COMMAND, "demo", "--out", "demo", start_new_session=True)
    demo.wait_for_output("round 1/")
    children = psutil.Process(demo.pid).children(recursive=True)
    assert len(children) == 9
    os.killpg(demo.pid, signal_number)
    demo.assert_exit_code(exit_code)

    def has_exited(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, children)), 10)
