"""A finished run replaces the deployed model only if its own scores at least as well."""

import re

import numpy as np
import pytest
import torch

from broker_server import deploy_model
from edge_client import DeployedModel
from tests.helpers.deployment_fleet import DeploymentFleet
from tests.helpers.live_fleet import make_blobs
from tests.helpers.simulations import build_batch_norm_model, save_plan

WEAK = {"rounds": 1, "training": {"learning_rate": 0.001}}
STRONG = {"rounds": 3, "training": {"epochs": 5}}
HOLDOUT = {"evaluation": {"holdout": 0.3}}


def write_test_data(directory, x, y):
    np.savez(directory / "test.npz", x=x, y=y)
    return {"evaluation": {"data": str(directory / "test.npz")}}


def parse_scores(message):
    return [float(score) for score in re.findall(r" is (-?[\d.e+-]*\d)[,.]", message)]


def compute_cross_entropy(state, x, y):
    logits = torch.from_numpy(DeployedModel(state).predict(x))
    return torch.nn.functional.cross_entropy(logits, torch.from_numpy(y)).item()


@pytest.mark.parametrize("evaluator", ["server", "devices", "secure"])
def test_worse_model_is_held_back_and_better_one_is_deployed(tmp_path, evaluator):
    fleet = DeploymentFleet(tmp_path, "abc")
    job = write_test_data(tmp_path, *make_blobs(9)) if evaluator == "server" else HOLDOUT
    job = job | {"data": {"standardize": True}, "privacy": {"secure_aggregation": evaluator == "secure"}}
    fleet.run_job("v1", **job)
    first_loss = fleet.read_last_metrics("v1")["loss"]

    message = fleet.run_job("v2", **job, **WEAK)
    assert "not deployed" in message and "`fedge deploy v2`" in message
    assert parse_scores(message) == pytest.approx([fleet.read_last_metrics("v2")["loss"], first_loss], 1e-3)
    assert fleet.read_runs() == "v1 v1 v1" and fleet.read_runs("models/v2/model.onnx") == "- - -"
    assert fleet.devices["a"].events.count("delivered") == 2  # It has learned that both runs are over.

    assert "is deployed" in fleet.run_job("v3", **job, **STRONG)
    assert fleet.read_runs() == "v3 v3 v3" and fleet.read_runs("model.previous.onnx") == "v1 v1 v1"
    deploy_model("v2", fleet.home_path)
    fleet.run_for()
    assert fleet.read_runs() == "v2 v2 v2"


def test_deployed_model_is_scored_on_the_new_data_with_its_own_architecture(tmp_path):
    fleet = DeploymentFleet(tmp_path)
    fleet.run_job("v1", data={"standardize": True}, **STRONG)
    x, y = make_blobs(7)
    model = save_plan(tmp_path, torch.nn.Linear(64, 10), input_shape=(64,))
    message = fleet.run_job("v2", model=model, **WEAK, **write_test_data(tmp_path, x, y))
    assert parse_scores(message)[1] == pytest.approx(compute_cross_entropy(tmp_path / "a", x, y), rel=1e-3)
    assert "cannot be compared" in fleet.run_job("v3", model=model, **STRONG, **HOLDOUT)
    assert fleet.read_runs() == "v1 v1"
    assert "no [evaluation]" in fleet.run_job("v4", model=model, **WEAK)
    assert fleet.read_runs() == "v4 v4"


def test_loss_is_compared_in_the_same_units_after_the_labels_change_scale(tmp_path):
    rng = np.random.default_rng(0)

    def make_examples(scale):
        x = rng.normal(0, scale, (80, 3)).astype(np.float32)
        return x, x.sum(1, keepdims=True) + rng.normal(0, 1, (80, 1)).astype(np.float32)

    fleet = DeploymentFleet(tmp_path, "")
    device = fleet.add_device("a", make_examples(1))
    model = save_plan(tmp_path, torch.nn.Linear(3, 1), input_shape=(3,), loss="mse")
    x, y = make_examples(10)
    job = write_test_data(tmp_path, x, y) | {
        "model": model,
        "data": {"standardize": True, "standardize_labels": True},
    }
    fleet.run_job("v1", **job, **STRONG)
    squared_error = np.mean((DeployedModel(device.state).predict(x) - y) ** 2)
    device.data = make_examples(10)
    message = fleet.run_job("v2", **job, **WEAK)
    assert parse_scores(message)[1] == pytest.approx(squared_error / device.data[1].var(), rel=0.02)


def test_comparison_survives_a_restart_and_uses_a_scored_model_at_the_time_limit(tmp_path):
    fleet = DeploymentFleet(tmp_path)
    fleet.run_job("v1", **HOLDOUT, **WEAK)
    job = {"rounds": 50, "evaluation": {"holdout": 0.3, "every": 2}}
    coordinator, database = fleet.open_run("v2", **job)
    for stage_number in (1, 5):  # The first scores the deployed model, and the fifth trains round 3.
        fleet.run_until(lambda stage=stage_number, run=coordinator.run: run.progress.stage == stage)
        database.close()
        fleet.start_server()
        coordinator, database = fleet.open_run("v2", **job)
    fleet.run_until(lambda: coordinator.run.progress.round == 4)
    database.close()
    fleet.start_server()
    assert "round 2 is deployed" in fleet.run_job("v2", time_limit=1e-6, **job)
    assert DeployedModel(tmp_path / "a").label.round == 2


def test_starting_model_must_pass_the_comparison_too(tmp_path):
    fleet = DeploymentFleet(tmp_path)
    fleet.run_job("v1", **HOLDOUT)
    fleet.run_job("v2", **HOLDOUT, **STRONG)
    assert "not deployed" in fleet.run_job("v3", start_from="v1", **HOLDOUT, **WEAK)
    evaluation_count = fleet.devices["a"].task_counts["evaluate"]
    diverging = {"rounds": 1, "training": {"learning_rate": 30}, "aggregation": {"filter_outliers": False}}
    assert "Devices keep" in fleet.run_job("v4", start_from="v2", **HOLDOUT, **diverging)
    assert fleet.devices["a"].task_counts["evaluate"] == evaluation_count + 2  # It was scored only once.
    assert fleet.read_runs() == "v2 v2"


def test_extended_run_replaces_its_own_model_while_a_new_device_catches_up(tmp_path):
    fleet = DeploymentFleet(tmp_path)
    fleet.run_job("v1", **HOLDOUT)
    fleet.add_device("c")
    assert "is deployed" in fleet.run_job("v1", rounds=4, **HOLDOUT)
    assert [change.label.round for change in fleet.devices["c"].changes if not change.slot] == [2, 4]


def test_devices_keep_their_own_layers_under_fedbn(tmp_path):
    fleet = DeploymentFleet(tmp_path)
    model = save_plan(tmp_path, build_batch_norm_model(), input_shape=(64,))
    job = HOLDOUT | {"model": model, "algorithm": {"name": "fedbn"}}
    fleet.run_job("v1", **job, **STRONG)
    message = fleet.run_job("v2", **job, **WEAK)
    assert parse_scores(message)[1] == pytest.approx(fleet.read_last_metrics("v1")["loss"], rel=1e-3)
    deploy_model("v2", fleet.home_path)
    fleet.run_for()
    assert fleet.read_runs() == "v2 v2"
    outputs = [DeployedModel(tmp_path / name).predict(make_blobs(9)[0]) for name in "ab"]
    assert np.abs(outputs[0] - outputs[1]).max() > 1e-3


def test_device_without_its_fedbn_layers_keeps_its_model(tmp_path):
    fleet = DeploymentFleet(tmp_path)
    model = save_plan(tmp_path, build_batch_norm_model(), input_shape=(64,))
    fleet.run_job("old", model=model, algorithm={"name": "fedbn"}, deployment={"automatic": False}, **WEAK)
    for name in ("v1", "v2", "v3"):
        fleet.run_job(name, model=model, algorithm={"name": "fedbn"}, **WEAK)
    deploy_model("old", fleet.home_path)
    fleet.run_for()
    assert fleet.read_runs() == "v3 v3"


def test_best_model_so_far_reaches_devices_that_are_not_selected(tmp_path):
    fleet = DeploymentFleet(tmp_path, "abc")
    x, y = make_blobs(9)
    job = write_test_data(tmp_path, x, y) | {"round": {"devices": 1}, "rounds": 4}
    fleet.run_job("v1", deployment={"best_so_far": True, "automatic": False}, **job)
    best_round = min(fleet.read_metrics("v1"), key=lambda metrics: metrics["loss"])["round"]
    for device in fleet.devices.values():
        rounds = [change.label.round for change in device.changes]
        assert len(rounds) > 1 and rounds == sorted(rounds)
        assert DeployedModel(device.state, "v1", best=True).label.round == best_round
    assert fleet.read_runs() == "- - -"
    assert len(list(fleet.home_path.glob("models/model-*"))) <= 2
