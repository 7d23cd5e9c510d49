"""Live jobs on devices with custom trainers, CSV data and gates."""

import json
import runpy
import threading

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from sklearn.metrics import roc_auc_score

import broker_server
from edge_client import Device
from fedge import data, settings
from fedge.errors import FedgeError
from tests.helpers.live_fleet import make_blobs
from tests.helpers.simulations import write_plan_file

TRAINERS_SOURCE = """
import numpy as np

def module():
    import torch
    return torch.nn.Linear(3, 1)

class Gradients:
    def gradients(self, state, x, y):
        error = x @ state["weight"].T + state["bias"] - y
        output_gradient = 2 * error / error.size
        return (error**2).mean(), {"weight": output_gradient.T @ x, "bias": output_gradient.sum(axis=0)}

class Flower:
    def fit(self, parameters, config):
        dataset = np.load("flower.npz")
        state = dict(zip(["weight", "bias"], parameters))
        _, gradients = Gradients().gradients(state, dataset["x"], dataset["y"])
        weights = [state[name] - config["learning_rate"] * gradients[name] for name in state]
        return weights, len(dataset["x"]), {}
"""


def test_all_trainer_kinds_match_centralized_training_in_one_fleet(fleet):
    module = torch.nn.Linear(3, 1)
    plan = write_plan_file(fleet.directory / "line.plan", module, input_shape=(3,), loss="mse")
    fleet.write_job(rounds=3, model={"source": plan}, round={"min_devices": 4})
    (fleet.directory / "trainers.py").write_text(TRAINERS_SOURCE)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40, 3), np.float32)
    y = rng.standard_normal((40, 1), np.float32)
    names = ["plan", "module", "gradients", "flower"]
    for name, rows in zip(names, np.split(np.arange(40), [4, 12, 24]), strict=True):
        fleet.write_data(name, x[rows], y[rows])
    server = fleet.start_server()
    fleet.invite_devices(*names)
    trainer_flags = [
        (),
        *(("--trainer", f"trainers.py:{name}") for name in ("module", "Gradients", "Flower")),
    ]
    devices = [fleet.start_device(name, *flags) for name, flags in zip(names, trainer_flags, strict=True)]
    for process in [*devices, server]:
        process.assert_exit_code()

    reference_trainer = runpy.run_path(fleet.directory / "trainers.py")["Gradients"]()
    state = {name: tensor.numpy().astype(float) for name, tensor in module.state_dict().items()}
    for _ in range(3):
        _, gradients = reference_trainer.gradients(state, x, y)
        state = {name: state[name] - 0.1 * gradient for name, gradient in gradients.items()}
    for name, values in fleet.read_model().items():
        np.testing.assert_allclose(values, state[name], atol=1e-6)


def test_csv_data_is_standardized_and_evaluated_without_server_data(fleet):
    module = torch.nn.Linear(5, 1)
    plan = write_plan_file(
        fleet.directory / "loans.plan", module, input_shape=(5,), loss="binary_cross_entropy"
    )
    data_table = {"features": ["amount", "age", "country"], "label": "status", "classes": ["good", "bad"]}
    fleet.write_job(rounds=8, model={"source": plan}, round={"min_devices": 2}, evaluation={"holdout": 0.3})
    with (fleet.directory / "job.toml").open("a") as job:
        job.write("[data]\nstandardize = true\ncategories = { country = ['DE', 'FR'] }\n")
        job.writelines(f"{key} = {json.dumps(value)}\n" for key, value in data_table.items())
    rng = np.random.default_rng(0)
    amount = rng.normal(5e4, 1e4, 900).round(2)
    age = rng.integers(20, 70, 900)
    status = np.where(amount + rng.normal(0, 5e3, 900) > 6e4, "bad", "good")
    rows = list(zip(amount, age, rng.choice(["DE", "FR", "IT"], 900), status, strict=True))
    plain_csv = "".join(",".join(map(str, row)) + "\n" for row in rows[:300])
    spreadsheet_csv = "".join(
        f"{status};{age};{country};{amount}\r\n".replace(".", ",")
        for amount, age, country, status in rows[300:]
    )
    (fleet.directory / "a.csv").write_text(f"amount,age,country,status\n{plain_csv}")
    (fleet.directory / "b.csv").write_text(
        f"\ufeffLoans 2026\r\n\r\nStatus;Age;Country;Amount\r\n{spreadsheet_csv}"
    )
    server = fleet.start_server()
    fleet.invite_devices("a", "b")
    for process in [*(fleet.start_device(name, "--data", f"{name}.csv") for name in "ab"), server]:
        process.assert_exit_code()

    data_settings = settings.Data(**data_table, categories={"country": ("DE", "FR")}, standardize=True)
    splits = [
        data.split_holdout(data.Source(fleet.directory / f"{name}.csv", data_settings).read(), 0.3)
        for name in "ab"
    ]
    training_x = np.concatenate([training.x for training, _ in splits])
    holdout_x = np.concatenate([holdout.x for _, holdout in splits])
    holdout_y = np.concatenate([holdout.y for _, holdout in splits])
    preprocessing = json.loads((fleet.run_directory / "preprocessing.json").read_text())
    np.testing.assert_allclose(preprocessing["mean"][:2], training_x[:, :2].mean(axis=0))
    np.testing.assert_allclose(preprocessing["scale"][:2], training_x[:, :2].std(axis=0))

    module.load_state_dict(safetensors.torch.load_file(fleet.run_directory / "model.safetensors"))
    logits = (
        module(torch.tensor((holdout_x - preprocessing["mean"]) / preprocessing["scale"]).float())
        .detach()
        .numpy()
    )
    final_metrics = fleet.read_metrics()[-1]
    assert final_metrics["auc"] == pytest.approx(roc_auc_score(holdout_y, logits), abs=0.002)
    assert final_metrics["auc"] > 0.9
    assert 0.5 < final_metrics["average_precision"] <= 1
    session = onnxruntime.InferenceSession(fleet.directory / "b/model.onnx")
    raw_inputs = [
        holdout_x[:, :2].astype(np.float32),
        np.array(["DE", "FR", "IT"])[holdout_x[:, 2:].argmax(axis=1)],
    ]
    (outputs,) = session.run(
        None,
        {
            model_input.name: values
            for model_input, values in zip(session.get_inputs(), raw_inputs, strict=True)
        },
    )
    np.testing.assert_allclose(outputs, logits, atol=1e-4)


def test_custom_gate_pauses_device_and_loader_runs_every_round(fleet, monkeypatch):
    monkeypatch.setattr("edge_client.device.GATE_CHECK_INTERVAL_SECONDS", 0.05)
    fleet.write_job(rounds=3, round={"deadline": 0.5})
    server = fleet.start_server()
    fleet.invite_devices("a")
    in_use = threading.Event()
    in_use.set()

    def load_examples():
        return make_blobs(0, 10 + 5 * len(fleet.read_metrics()))

    device = Device(
        fleet.directory / "a.invite",
        load_examples,
        fleet.directory / "a",
        gates=[lambda: in_use.is_set() and "in use"],
    )
    thread = threading.Thread(target=device.run, kwargs={"exit_when_done": True})
    thread.start()
    try:
        server.wait_for_output("Waiting for a (a gate of its application is closed")
        assert not fleet.read_metrics()
        in_use.clear()
        server.assert_exit_code()
    finally:
        device.stop()
        thread.join()
    example_counts = [record["examples"] for record in fleet.read_metrics()]
    assert example_counts == [10, 15, 20]


def test_insufficient_memory_declines_job_with_reason_code(fleet, monkeypatch):
    monkeypatch.setattr("edge_client.device.get_available_memory", lambda: 1000)
    fleet.write_job(round={"deadline": 0.5})
    server = fleet.start_server()
    fleet.invite_devices("a")
    with pytest.raises(FedgeError, match="MiB are free"):
        Device(fleet.directory / "a.invite", make_blobs(0), fleet.directory / "a").run(once=True)
    server.wait_for_output("too little free memory")
    assert "MiB" not in server.output


def test_stale_updates_preserve_batch_norm_variance():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 10))
    job = {
        "rounds": 8,
        "model": {"input_shape": [64]},
        "training": {"epochs": 10},
        "round": {"mode": "buffered", "devices": 3},
    }
    devices = [make_blobs(seed, 100) for seed in range(10)]
    variance = broker_server.simulate(job, model=module, data=devices).model["0.running_var"]
    expected_variance = np.concatenate([x for x, _ in devices]).var(axis=0)
    np.testing.assert_allclose(variance, expected_variance, atol=0.06)
