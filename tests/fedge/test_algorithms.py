"""Compares each algorithm, run through the real state machines, with an independent reference."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from broker_server import simulate
from fedge.algorithms import FedAvg, Local
from fedge.errors import FedgeError
from tests.helpers import reference_algorithms as reference
from tests.helpers.live_fleet import DIGITS_PLAN, make_blobs
from tests.helpers.simulations import (
    build_batch_norm_model,
    compute_max_difference,
    run_live_job,
    save_plan,
    simulate_digits,
)

INPUT_SIZE = 24
OUTPUT_SIZE = 12
ROUND_COUNT = 6
STEP_COUNT = 4
LEARNING_RATE = 0.3
CONSTANT_RATES = [LEARNING_RATE] * ROUND_COUNT
ADAPTIVE_OPTIONS = {"learning_rate": 0.05, "momentum": 0.8, "beta2": 0.6, "tau": 0.01}
ALGORITHM_OPTIONS = {
    "fedavg": {},
    "fedsgd": {},
    "fedprox": {"mu": 0.7},
    "scaffold": {},
    "fedavgm": {"learning_rate": 0.8, "momentum": 0.6},
    "fedadam": ADAPTIVE_OPTIONS,
    "fedyogi": ADAPTIVE_OPTIONS,
    "qfedavg": {"q": 2},
}
EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/own_algorithm"


def round_to_float32(values):
    return values.astype(np.float32).astype(float)


def generate_regression_data(seed, example_count):
    """Return a least-squares data set whose curvature and optimum depend on `seed`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(example_count, INPUT_SIZE)) * rng.uniform(0.5, 1.5, INPUT_SIZE)
    y = x @ rng.normal(0, 0.3, (INPUT_SIZE, OUTPUT_SIZE))
    return round_to_float32(x), round_to_float32(y)


INITIAL_WEIGHTS = round_to_float32(np.random.default_rng(0).normal(0, 0.3, (OUTPUT_SIZE, INPUT_SIZE)))
DATASETS = [generate_regression_data(seed, count) for seed, count in enumerate([30, 40, 50, 180], 1)]


@pytest.fixture(scope="module")
def simulate_regression(tmp_path_factory):
    """Return a function that simulates full-batch linear regression from `INITIAL_WEIGHTS`."""
    module = torch.nn.Linear(INPUT_SIZE, OUTPUT_SIZE, bias=False)
    module.weight.data = torch.tensor(INITIAL_WEIGHTS, dtype=torch.float32)
    model_table = save_plan(tmp_path_factory.mktemp("linear"), module, input_shape=(INPUT_SIZE,), loss="mse")

    def run_simulation(name="fedavg", options=(), training=(), datasets=DATASETS, **job_overrides):
        job = {
            "rounds": ROUND_COUNT,
            "model": model_table,
            "training": {"epochs": STEP_COUNT, "batch_size": 0, "learning_rate": LEARNING_RATE}
            | dict(training),
            "algorithm": {"name": name, **dict(options)},
            "compression": {"codec": "none"},
        }
        return simulate(job | job_overrides, data=datasets)

    return run_simulation


def run_reference(name="fedavg", datasets=DATASETS, rates=CONSTANT_RATES, **options):
    return getattr(reference, f"run_{name}")(INITIAL_WEIGHTS, datasets, rates, STEP_COUNT, **options)


def matches_weights(result, expected_weights, tolerance=2e-6):
    return np.abs(result.model["weight"] - expected_weights).max() < tolerance


def get_device_losses(result):
    return [metrics["loss"] for metrics in result.scores["federated"]["devices"].values()]


@pytest.mark.parametrize("name", ALGORITHM_OPTIONS)
def test_algorithm_matches_only_its_own_reference(simulate_regression, name):
    result = simulate_regression(name, ALGORITHM_OPTIONS[name])
    assert matches_weights(result, run_reference(name, **ALGORITHM_OPTIONS[name]))
    for other_name in ALGORITHM_OPTIONS.keys() - {name}:
        assert not matches_weights(result, run_reference(other_name, **ALGORITHM_OPTIONS[other_name]))


def test_scaffold_matches_the_reference_with_partial_participation(simulate_regression):
    # The server assumes the mean size for a device that has not trained yet, so all sizes are equal here.
    datasets = [(x[:30], y[:30]) for x, y in DATASETS]
    result = simulate_regression("scaffold", datasets=datasets, round={"devices": 3}, rounds=8)
    selections = [[int(name[-1]) - 1 for name in record["devices"]] for record in result.rounds]
    assert all(len(selected) == 3 for selected in selections)
    assert len(set(map(tuple, selections))) > 1
    expected = run_reference("scaffold", datasets, [LEARNING_RATE] * 8, selections=selections)
    assert matches_weights(result, expected)


@pytest.mark.parametrize(
    ("codec", "momentum", "round_size"),
    [("none", 0, 4), ("entropy", 0, 4), ("entropy", 0.5, 4), ("entropy", 0, 2)],
)
def test_scaffold_converges_to_the_optimum_unlike_fedavg(simulate_regression, codec, momentum, round_size):
    x, y = (np.concatenate(arrays) for arrays in zip(*DATASETS, strict=True))
    optimum = np.linalg.lstsq(x, y)[0].T
    job = {"rounds": 100, "compression": {"codec": codec}, "round": {"devices": round_size}}
    training = {"epochs": 20, "learning_rate": 0.15, "momentum": momentum}
    assert matches_weights(simulate_regression("scaffold", training=training, **job), optimum, tolerance=1e-4)
    if codec == "none":
        fedavg_result = simulate_regression(training=training, **job)
        assert np.abs(fedavg_result.model["weight"] - optimum).max() > 1e-2


def test_fedprox_with_zero_mu_equals_fedavg():
    fedprox_result = simulate_digits({"algorithm": {"name": "fedprox", "mu": 0}})
    assert compute_max_difference(fedprox_result.model, simulate_digits().model) == 0


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", reference.compute_cosine_rates(LEARNING_RATE, 0.02, ROUND_COUNT)),
        ("exponential", np.geomspace(LEARNING_RATE, 0.02, ROUND_COUNT)),
    ],
)
@pytest.mark.parametrize("name", ["fedavg", "scaffold"])
def test_learning_rate_schedule_matches_the_reference(simulate_regression, name, schedule, rates):
    result = simulate_regression(name, training={"schedule": schedule, "final_learning_rate": 0.02})
    assert matches_weights(result, run_reference(name, rates=rates))


def test_max_share_caps_the_weight_of_a_device(simulate_regression):
    capped_weights = [30, 40, 50, 80]  # 80 is 40% of the sum.
    result = simulate_regression(aggregation={"max_share": 0.4})
    assert matches_weights(result, run_reference(weights=capped_weights))


def test_shared_data_is_appended_on_each_device_and_adds_no_weight(simulate_regression, tmp_path):
    shared_x, shared_y = generate_regression_data(9, 20)
    np.savez(tmp_path / "shared.npz", x=shared_x, y=shared_y)
    datasets = [(np.concatenate([x, shared_x]), np.concatenate([y, shared_y])) for x, y in DATASETS]
    expected = run_reference(datasets=datasets, weights=reference.compute_size_fractions(DATASETS))
    assert matches_weights(simulate_regression(data={"shared": str(tmp_path / "shared.npz")}), expected)


def test_fine_tuning_changes_device_models_but_not_the_global_model(simulate_regression):
    result = simulate_regression(training={"fine_tune_epochs": 7})
    global_weights = run_reference()
    assert matches_weights(result, global_weights)
    expected_losses = [
        reference.compute_loss(
            reference.run_gradient_descent(global_weights, dataset, LEARNING_RATE, 7), *dataset
        )
        for dataset in DATASETS
    ]
    assert get_device_losses(result) == pytest.approx(expected_losses, rel=1e-4)


@pytest.fixture(scope="module")
def batch_norm_model_table(tmp_path_factory):
    return save_plan(tmp_path_factory.mktemp("batch_norm"), build_batch_norm_model(), input_shape=(64,))


def generate_feature_shifted_data(device_count=3):
    """Return data sets of 40, 50, ... examples, whose features differ in offset and scale."""
    datasets = []
    for seed in range(device_count):
        x, y = make_blobs(seed, 40 + 10 * seed)
        datasets.append((x * (1 + seed) + seed, y))
    return datasets


def run_reference_fedbn(datasets, round_count, step_count):
    """Run FedBN in PyTorch. Return the averaged tensors, and each device's final loss."""
    batches = [(torch.tensor(x).double(), torch.tensor(y)) for x, y in datasets]
    modules = [build_batch_norm_model().double() for _ in batches]
    example_counts = [len(x) for x, _ in batches]
    averaged_names = [name for name in modules[0].state_dict() if not name.startswith("1.")]
    for _ in range(round_count):
        for module, (x, y) in zip(modules, batches, strict=True):
            optimizer = torch.optim.SGD(module.parameters(), 0.1)
            for _ in range(step_count):
                optimizer.zero_grad()
                cross_entropy(module(x), y).backward()
                optimizer.step()
        averages = {}
        for name in averaged_names:
            tensors = [module.state_dict()[name].numpy() for module in modules]
            averages[name] = reference.compute_weighted_mean(tensors, example_counts)
        for module in modules:
            module.load_state_dict(
                {name: torch.tensor(value) for name, value in averages.items()}, strict=False
            )
    losses = [
        cross_entropy(module.eval()(x), y).item() for module, (x, y) in zip(modules, batches, strict=True)
    ]
    return averages, losses


def test_fedbn_matches_the_reference(batch_norm_model_table):
    datasets = generate_feature_shifted_data()
    expected_tensors, expected_losses = run_reference_fedbn(datasets, round_count=4, step_count=2)
    job = {
        "rounds": 4,
        "model": batch_norm_model_table,
        "training": {"epochs": 2, "batch_size": 0},
        "algorithm": {"name": "fedbn"},
        "compression": {"codec": "none"},
    }
    result = simulate(job, data=datasets)
    actual_tensors = {name: result.model[name] for name in expected_tensors}
    assert compute_max_difference(actual_tensors, expected_tensors) < 2e-6
    assert (result.model["1.running_mean"] == 0).all() and (result.model["1.weight"] == 1).all()
    assert get_device_losses(result) == pytest.approx(expected_losses, rel=1e-5)


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "fedyogi", "qfedavg", "scaffold"])
def test_buffers_bypass_the_server_optimizer(batch_norm_model_table, name):
    job = {"rounds": 1, "model": batch_norm_model_table}
    datasets = generate_feature_shifted_data(1) * 2
    actual = simulate(job | {"algorithm": {"name": name}}, data=datasets).model["1.running_var"]
    expected = simulate(job, data=datasets).model["1.running_var"]
    assert actual == pytest.approx(expected, rel=1e-6)
    assert not np.allclose(actual, 1)


# Together, these jobs use every algorithm and every setting for heterogeneous data.
@pytest.mark.parametrize(
    "job",
    [
        {
            "algorithm": {"name": "fedavg"},
            "aggregation": {"max_share": 0.55},
            "data": {"shared": "shared.npz"},
        },
        {"algorithm": {"name": "fedsgd"}, "data": {"standardize": True}},
        {"algorithm": {"name": "fedprox", "mu": 0.5}, "training": {"schedule": "cosine"}},
        {"algorithm": {"name": "scaffold"}, "training": {"momentum": 0.5}},
        {"algorithm": {"name": "fedavgm"}, "training": {"fine_tune_epochs": 2}},
        {"algorithm": {"name": "fedadam"}},
        {"algorithm": {"name": "fedyogi"}, "compression": {"codec": "int4"}},
        {"algorithm": {"name": "qfedavg"}},
        {"algorithm": {"name": "fedbn"}},
    ],
    ids=lambda job: job["algorithm"]["name"],
)
def test_live_run_matches_the_simulation(fleet, batch_norm_model_table, job):
    fleet.write_data("shared", *make_blobs(7, 10))
    data = {"clinic": make_blobs(1, 40), "ward.2": make_blobs(2, 90)}
    job = {"rounds": 4, "seed": 3, "model": batch_norm_model_table, "evaluation": {"holdout": 0.25}} | job
    run_simulation = run_live_job(fleet, data, **job)
    result = run_simulation()
    assert compute_max_difference(fleet.read_model(), result.model) < 1e-5
    for key in ("devices", "examples", "loss", "accuracy"):
        expected = [metrics[key] for metrics in result.metrics]
        assert [metrics[key] for metrics in fleet.read_metrics()] == pytest.approx(expected)


def test_custom_algorithm_runs_live_and_in_simulation(fleet):
    algorithm_name = f"{EXAMPLE_DIRECTORY}/fednova.py:FedNova"
    job = {"rounds": 3, "model": {"source": str(DIGITS_PLAN)}, "algorithm": {"name": algorithm_name}}
    data = {"a": make_blobs(1, 40), "b": make_blobs(2, 200)}
    client_arguments = dict.fromkeys(data, ("--algorithm", algorithm_name))
    run_simulation = run_live_job(fleet, data, client_arguments, **job)
    result = run_simulation()
    assert compute_max_difference(fleet.read_model(), result.model) < 1e-5
    assert compute_max_difference(simulate_digits(data=data).model, result.model) > 1e-3


def test_example_fednova_equals_fedavg_with_equal_step_counts(simulate_regression):
    assert matches_weights(simulate_regression(f"{EXAMPLE_DIRECTORY}/fednova.py:FedNova"), run_reference())


def test_example_rule_drops_the_update_farthest_from_the_median(simulate_regression):
    rule = f"{EXAMPLE_DIRECTORY}/rules.py:mean_around_median"
    result = simulate_regression(rounds=1, aggregation={"rule": rule, "f": 1})
    local_weights = [
        reference.run_gradient_descent(INITIAL_WEIGHTS, dataset, LEARNING_RATE, STEP_COUNT)
        for dataset in DATASETS
    ]
    updates = np.array(local_weights) - INITIAL_WEIGHTS
    farthest_index = np.linalg.norm(updates - np.median(updates, axis=0), axis=(1, 2)).argmax()
    assert matches_weights(result, INITIAL_WEIGHTS + np.delete(updates, farthest_index, axis=0).mean(axis=0))


def test_fedbn_rejects_a_model_without_normalization():
    with pytest.raises(FedgeError, match="needs a model with normalization"):
        simulate_digits({"algorithm": {"name": "fedbn"}})


def test_inherited_training_does_not_overwrite_a_result_that_a_subclass_keeps():
    class Personalized(FedAvg, frozen=True):
        def train(self, device):
            def train_and_store(weights, correction):
                device.state["trained"] = weights + 2
                return SimpleNamespace(weights=device.state["trained"], steps=1)

            return super().train(dataclasses.replace(device, train=train_and_store))

    device = Local(None, None, np.ones(3, np.float32), None, {}, None, None)
    assert Personalized().train(device).tolist() == [2] * 3
    assert device.state["trained"].tolist() == [3] * 3


STATE_CHECKER_SOURCE = """
import numpy as np
from fedge.algorithms import FedAvg

class StateChecker(FedAvg, frozen=True):
    def train(self, device):
        device.scalars["is_changed"] = not np.array_equal(device.state.get("model"), device.state.get("copy"))
        device.state.update(model=device.model, copy=device.model.copy())
        return super().train(device)

    def step(self, server):
        assert not any(update.scalars["is_changed"] for update in server.updates)
        super().step(server)
"""


def test_encoding_does_not_change_a_model_that_a_custom_algorithm_keeps_in_its_state(tmp_path):
    path = tmp_path / "checker.py"
    path.write_text(STATE_CHECKER_SOURCE)
    result = simulate_digits({"rounds": 2, "algorithm": {"name": f"{path}:StateChecker"}}, 2)
    assert [metrics["devices"] for metrics in result.metrics] == [2, 2]
