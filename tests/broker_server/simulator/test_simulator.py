"""Tests of `simulate` and `fedge simulate`."""

import json
import os
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import torch

from broker_server import simulate
from broker_server.simulator import results
from fedge.errors import FedgeError
from fedge.job import Job
from tests.helpers.live_fleet import DIGITS_PLAN, SERVER_COMMAND, make_blobs
from tests.helpers.simulations import compute_max_difference, simulate_digits

UNRELIABLE_CONDITIONS = {
    "speed": 20,
    "speed_spread": 10,
    "bandwidth_spread": 10,
    "availability": 0.6,
    "dropouts": 0.2,
}
NO_COMPRESSION = {"compression": {"codec": "none"}}


def build_linear_model():
    """Return the model y = w * x, with w = 1."""
    module = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(module.weight)
    return module


def sum_metric(result, key):
    return sum(metrics[key] for metrics in result.metrics)


def test_linear_regression_matches_analytic_result():
    datasets = [([2, 4], [3, 5]), ([1, 2, 3], [1, 2, 3]), ([2, 2, 4, 4, 5], [1, 1, 2, 2, 1])]
    job = {"rounds": 1, "model": {"loss": "mse"}, "training": {"learning_rate": 0.05}}
    module = build_linear_model()
    data = [(np.c_[x], np.c_[y]) for x, y in datasets]
    result = simulate(Job.load(job), model=module, data=data, test=data[0], baselines=True)
    assert module.weight.item() == 1
    assert result.load_into(module).weight.item() == pytest.approx(0.66)
    assert (result.metrics[0]["devices"], result.metrics[0]["examples"]) == (3, 10)

    def compute_loss(weight):
        return np.mean((weight * np.array([2, 4]) - [3, 5]) ** 2)

    test_losses = {method: scores["test"]["loss"] for method, scores in result.scores.items()}
    alone = np.mean([compute_loss(weight) for weight in (1.3, 1.0, 0.2)])
    assert test_losses == pytest.approx(
        {"federated": compute_loss(0.66), "pooled": compute_loss(0.66), "alone": alone}, rel=1e-5
    )


@pytest.mark.parametrize("mode", ["synchronous", "buffered"])
def test_result_depends_on_seed_but_not_on_thread_count(mode):
    job = {"rounds": 8, "round": {"devices": 4, "mode": mode}, "evaluation": {"holdout": 0.2}}
    options = {
        "devices": 12,
        "attack": "little_is_enough",
        "attackers": 0.25,
        "baselines": True,
        **UNRELIABLE_CONDITIONS,
    }
    serial, parallel = (simulate_digits(job, threads=threads, **options) for threads in (1, 5))
    assert compute_max_difference(serial.model, parallel.model) == 0
    assert (serial.metrics, serial.rounds, serial.scores) == (
        parallel.metrics,
        parallel.rounds,
        parallel.scores,
    )
    assert compute_max_difference(serial.model, simulate_digits(job | {"seed": 1}, **options).model) > 0


def test_conditions_do_not_change_model_with_full_participation():
    job = {"round": {"min_devices": 4}}
    reliable = simulate_digits(job)
    unreliable = simulate_digits(job, **UNRELIABLE_CONDITIONS)
    assert compute_max_difference(reliable.model, unreliable.model) == 0
    assert unreliable.seconds > 100 * reliable.seconds


def test_round_duration_follows_speed_and_bandwidth():
    result = simulate_digits({"training": {"epochs": 2}}, speed=[10, 20, 40, 80])
    assert result.metrics[-1]["seconds"] == pytest.approx(12, abs=0.2)
    last_metrics = simulate_digits(NO_COMPRESSION, devices=1, speed=1e9, bandwidth=50_000, latency=0).metrics[
        -1
    ]
    assert last_metrics["seconds"] == pytest.approx(
        (last_metrics["bytes_up"] + last_metrics["bytes_down"]) / 50_000, rel=0.1
    )


def test_straggler_misses_deadline_unless_speed_is_default():
    result = simulate_digits({"round": {"deadline": 10}}, speed=[100, 100, 100, 0.1])
    assert [metrics["devices"] for metrics in result.metrics] == [3, 3, 3]
    assert result.rounds[0]["missing"] == {"device-4": "training"}
    assert (
        sum_metric(simulate_digits({"round": {"deadline": 2}, "training": {"epochs": 50}}), "devices") == 12
    )


def test_dropouts_and_availability_reduce_updates_proportionally():
    job = {"rounds": 15, "round": {"min_devices": 1, "deadline": 100}}
    result = simulate_digits(job, devices=20, dropouts=0.3)
    assert sum_metric(result, "devices") / 300 == pytest.approx(0.7, abs=0.08)
    result = simulate_digits(job, devices=20, availability=0.3, online_seconds=1000)
    assert sum_metric(result, "devices") / 300 == pytest.approx(0.35, abs=0.2)


def test_time_limit_uses_simulated_time():
    result = simulate_digits({"rounds": 1000, "time_limit": 35}, speed=6)
    assert (len(result.metrics), result.seconds) == (3, 35)


def test_spread_matches_last_round_scores():
    result = simulate_digits({"evaluation": {"holdout": 0.3}} | NO_COMPRESSION, devices=6)
    assert result.scores["federated"]["devices"] == result.rounds[-1]["scores"]
    spread = result.spread()
    assert spread["accuracy"]["worst"] == result.metrics[-1]["worst_accuracy"] < spread["accuracy"]["best"]
    assert spread["loss"]["worst"] > spread["loss"]["median"] > spread["loss"]["best"]


def test_federated_training_beats_local_only_on_skewed_classes():
    job = {"rounds": 20, "training": {"learning_rate": 0.3}}
    result = simulate(
        job | {"model": {"source": str(DIGITS_PLAN)}},
        data=make_blobs(0, 1000),
        test=make_blobs(1, 300),
        devices=10,
        split="shards:2",
        baselines=True,
    )
    federated, pooled, alone = (
        result.scores[method]["test"]["accuracy"] for method in ("federated", "pooled", "alone")
    )
    assert pooled >= federated > 0.8 and alone < 0.45


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        ({"round": {"min_devices": 5}}, {}, "needs 5 updates, but only 4"),
        ({"aggregation": {"rule": "krum", "f": 1}}, {}, "needs 5 updates, but only 4"),
        (
            {"training": {"learning_rate": 1e30}, "round": {"deadline": 1e9}},
            {},
            "Lower training.learning_rate",
        ),
        ({"round": {"devices": 6, "deadline": 1e12}}, {}, "is stuck"),
        ({}, {"data": [make_blobs(0), (np.zeros((5, 3)), np.zeros(5))]}, "Device device-2: .*shape"),
        ({}, {"data": [(make_blobs(0)[0], np.full(60, 10))]}, "takes 0 to 9"),
        ({}, {"data": []}, "is for 0"),
        ({}, {"data": make_blobs(0)}, "--devices"),
        ({}, {"data": "nowhere"}, "no file or directory"),
        ({}, {"data": {"a b": make_blobs(0)}}, "name of a device"),
        ({}, {"split": "iid"}, "needs --devices"),
        ({}, {"baselines": True}, "evaluation.holdout"),
        ({}, {"availability": 0}, "availability must be"),
        ({}, {"dropouts": float("nan")}, "dropouts must be"),
        ({}, {"speed": [1, 2]}, "one for each of the 4"),
        ({}, {"attack": "mimic"}, "go together"),
        ({}, {"attack": "signflop", "attackers": 0.2}, "Did you mean sign_flip"),
        ({}, {"attack": "mimic", "attackers": 5}, "between 0 and 1"),
        ({}, {"attack": "mimic", "attackers": ["eve"]}, "not one of the devices"),
    ],
)
def test_invalid_simulation_raises_with_reason(monkeypatch, job, options, message):
    monkeypatch.setattr("broker_server.simulator.event_loop.MAX_IDLE_TIMER_COUNT", 1000)
    with pytest.raises(FedgeError, match=message):
        simulate_digits(job, **options)


def test_device_without_examples_does_not_participate():
    x, y = make_blobs(0)
    result = simulate_digits(data=[make_blobs(1), make_blobs(2), (x[:0], y[:0])])
    assert sum_metric(result, "devices") == 6 and result.seconds < 5


def test_data_directory_gives_one_device_per_file_except_evaluation_data(tmp_path):
    (tmp_path / "ward").mkdir()
    (tmp_path / "notes").mkdir()
    for seed, stem in enumerate(["a", "New York", "北京", "ward/monday", "ward/tuesday", "test", ".a"]):
        np.savez(tmp_path / f"{stem}.npz", **dict(zip("xy", make_blobs(seed), strict=True)))
    result = simulate_digits({"evaluation": {"data": str(tmp_path / "test.npz")}}, data=tmp_path)
    weights = result.rounds[0]["devices"]
    assert len(weights) == 4 and (weights["a"], weights["ward"]) == (60, 120)
    assert any(name.startswith("New-York") for name in weights)


def test_only_simulation_output_is_overwritten(tmp_path):
    simulate_digits(out=tmp_path / "run")
    result = simulate_digits({"rounds": 2}, out=tmp_path / "run", start_from=tmp_path / "run")
    assert (
        compute_max_difference(safetensors.numpy.load_file(tmp_path / "run/model.safetensors"), result.model)
        == 0
    )
    assert compute_max_difference(result.model, simulate_digits({"rounds": 2}).model) > 0.01
    with (
        results.lock_output_directory(tmp_path / "run"),
        pytest.raises(FedgeError, match="Another simulation"),
    ):
        simulate_digits(out=tmp_path / "run")
    for name, message in [("state.sqlite", "a real run"), ("simulation.json", "no simulation wrote")]:
        directory = tmp_path / name.upper()
        directory.mkdir()
        (directory / name).write_text("mine")
        with pytest.raises(FedgeError, match=message):
            simulate_digits(out=directory)
        assert [path.read_text() for path in directory.iterdir()] == ["mine"]


def test_interrupted_simulation_writes_finished_rounds(tmp_path):
    def raise_interrupt(metrics):
        if metrics["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate_digits({"rounds": 9} | NO_COMPRESSION, out=tmp_path, on_round=raise_interrupt)
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert compute_max_difference(saved, simulate_digits({"rounds": 2} | NO_COMPRESSION).model) == 0


def test_torch_trainer_matches_compiled_plan():
    def build_model():
        torch.manual_seed(0)
        return torch.nn.Linear(64, 10)

    job = {"rounds": 2} | NO_COMPRESSION
    data = [make_blobs(0), make_blobs(1)]
    planned, eager = (
        simulate(job, model=build_model(), data=data, trainer=trainer).model
        for trainer in (None, build_model)
    )
    assert compute_max_difference(planned, eager) < 1e-6


def test_flower_client_factory_receives_device_data():
    class Client:
        def __init__(self, count):
            self.count = count

        def fit(self, arrays, config):
            return [array + self.count for array in arrays], self.count, {}

    def create_client(data=None):
        return Client(len(data[0]))

    job = {"rounds": 1} | NO_COMPRESSION
    data = [make_blobs(0, 10), make_blobs(1, 30)]
    initial_model = simulate_digits(job | {"training": {"learning_rate": 1e-30}}).model
    assert compute_max_difference(
        simulate_digits(job, data=data, trainer=create_client).model, initial_model
    ) == pytest.approx(25)


def test_command_partitions_csv_file_reproducibly(fleet):
    x, y = make_blobs(0, 300)
    columns = [f"p{i}" for i in range(64)]
    rows = [f"{','.join(map(str, row))},{'abcdefghij'[label]}" for row, label in zip(x, y, strict=True)]
    (fleet.directory / "all.csv").write_text("\n".join([",".join(columns) + ",kind", *rows]))
    fleet.write_job(
        data={"features": columns, "label": "kind", "classes": list("abcdefghij"), "standardize": True},
        round={"devices": 3},
    )
    command = [*SERVER_COMMAND, "simulate", "--data", "all.csv", "--devices", "6", "--split", "dirichlet:0.5"]
    command += ["--set", "evaluation.holdout=0.2", "--baselines", "--dropouts", "0.2", "--speed-spread", "4"]
    outputs = [
        subprocess.check_output(
            command, cwd=fleet.directory, env=os.environ | {"PYTHONHASHSEED": hash_seed}, text=True
        )
        for hash_seed in "12"
    ]
    assert outputs[0] == outputs[1]
    assert all(word in outputs[0] for word in ("round 10/10", "pooled", "alone", "worst", "Simulated time"))
    run = fleet.directory / "fedge-simulation"
    first = json.loads((run / "metrics.jsonl").read_text().split("\n")[0])
    assert first.keys() >= {"round", "devices", "examples", "bytes_up", "bytes_down", "seconds", "accuracy"}
    assert json.loads((run / "simulation.json").read_text())["pooled"]["spread"]["accuracy"]["mean"] > 0.9
    fleet.run_fedge("export", run, "--out", "model.onnx")


def test_binary_classifier_comparison_includes_auc():
    data = [(x, y % 2) for x, y in map(make_blobs, range(3))]
    result = simulate({"rounds": 2}, model=torch.nn.Linear(64, 2), data=data)
    assert [line.split()[0] for line in result.format_comparison()[::3]] == ["Accuracy", "AUC"]
    assert f"{result.spread()['auc']['mean']:.4g}" in result.format_comparison()[-1]
