"""The default mean counts every honest device in full, and no faulty device wrecks it."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from broker_server import simulate
from fedge.errors import FedgeError
from tests.helpers.simulations import compute_max_difference, save_plan

SECURE = {"privacy": {"secure_aggregation": True}}
UNFILTERED = {"aggregation": {"filter_outliers": False}}
with_and_without_masks = pytest.mark.parametrize("privacy", [{}, SECURE], ids=["plain", "secure"])


def make_job(directory, module, rounds=3, learning_rate=0.1, **model):
    plan = save_plan(directory, module, **model)
    return {"rounds": rounds, "model": plan, "training": {"learning_rate": learning_rate}}


def make_site(seed, load, is_factory, row_count=400):
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.normal(size=(row_count, 2)), np.full(row_count, is_factory)])
    y = load + 0.2 * x[:, 0] + rng.normal(0, 0.1, row_count)
    return x.astype(np.float32), y.astype(np.float32)[:, None]


def get_filtered_devices(result):
    return {
        name for record in result.rounds for key in ("clipped", "left_out") for name in record.get(key, {})
    }


@with_and_without_masks
@pytest.mark.parametrize("factory_load", [100, 1e5])
def test_a_site_of_another_scale_counts_in_full(tmp_path, privacy, factory_load):
    torch.manual_seed(0)
    job = make_job(tmp_path, nn.Linear(3, 1), rounds=8, input_shape=(3,), loss="mse")
    sites = [make_site(seed, 1, 0) for seed in range(3)] + [make_site(3, factory_load, 1)]
    result = simulate(job | privacy, data=sites)
    expected = simulate(job | UNFILTERED, data=sites)
    assert not get_filtered_devices(result)
    assert compute_max_difference(result.model, expected.model) < 1e-3 * factory_load


def test_a_million_examples_beside_a_hundred_have_their_weight(tmp_path):
    job = make_job(tmp_path, nn.Linear(3, 1), rounds=1, input_shape=(3,), loss="mse")
    job["training"]["batch_size"] = 1000
    sites = {"large": make_site(0, 50, 1, 1_000_001), "small": make_site(1, 1, 0, 100)}
    result = simulate(job, data=sites)
    assert result.rounds[0]["devices"] == {"large": 1_000_001, "small": 100}
    assert not get_filtered_devices(result)


def test_statistics_pool_sensors_of_any_range(tmp_path):
    rng = np.random.default_rng(0)
    readings = [rng.uniform(0, limit, (200, 1)).astype(np.float32) for limit in (3, 3, 20_000)]
    job = make_job(tmp_path, nn.Linear(1, 1), rounds=20, input_shape=(1,), loss="mse")
    job["data"] = {"standardize": True}
    pooled = np.concatenate(readings)
    test = pooled, (pooled - pooled.mean()) / pooled.std()
    data = [(x, (x - pooled.mean()) / pooled.std()) for x in readings]
    result = simulate(job, data=data, test=test)
    assert not get_filtered_devices(result)
    np.testing.assert_allclose(
        [result.model["weight"].item(), result.model["bias"].item()], [1, 0], atol=0.01
    )


def split_digits(device_count):
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32)
    devices = {
        f"d{index}": (x[index:1500:device_count], y[index:1500:device_count]) for index in range(device_count)
    }
    return devices, (x[1500:], y[1500:])


CLASSIFIERS = {
    "linear": lambda: nn.Linear(64, 10),
    "relu": lambda: nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)),
    "batch_norm": lambda: nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)),
}


@with_and_without_masks
@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_unscaled_images_on_one_device_do_not_wreck_the_model(tmp_path, privacy, classifier, caplog):
    torch.manual_seed(0)
    job = make_job(tmp_path, CLASSIFIERS[classifier](), rounds=12, learning_rate=0.3, input_shape=(64,))
    devices, test = split_digits(6)
    x, y = devices.pop("d0")
    expected = simulate(job, data=devices, test=test).metrics[-1]["accuracy"]
    result = simulate(job | privacy, data=devices | {"d0": (255 * x, y)}, test=test)
    assert result.metrics[-1]["accuracy"] > expected - 0.03 > 0.75
    assert get_filtered_devices(result) == {"d0"}
    cause = "diverged" if classifier != "batch_norm" else "variances" if privacy else "buffers"
    assert cause in str(result.rounds[0]) and cause in caplog.text


def test_the_filter_can_be_turned_off(tmp_path):
    job = make_job(tmp_path, nn.Linear(64, 10), input_shape=(64,))
    devices, _ = split_digits(4)
    devices["d0"] = 255 * devices["d0"][0], devices["d0"][1]
    result = simulate(job | UNFILTERED, data=devices)
    assert not get_filtered_devices(result)
    assert all(len(record["devices"]) == 4 for record in result.rounds)


def test_a_secure_job_stops_if_too_few_devices_are_healthy(tmp_path):
    job = make_job(tmp_path, nn.Linear(64, 10), input_shape=(64,))
    devices, _ = split_digits(3)
    devices["d0"] = 255 * devices["d0"][0], devices["d0"][1]
    with pytest.raises(FedgeError, match=r"d0: its training diverged.*min_cohort"):
        simulate(job | SECURE, data=devices)


class ShiftingClient:
    """A Flower client that adds its first label to every weight, and claims its second as its count."""

    def __init__(self, data):
        self.shift, self.example_count = data[1][:2, 0].astype(float)

    def fit(self, parameters, config):
        return [array + self.shift for array in parameters], round(self.example_count), {}


def make_shifting_client(data=None):
    return ShiftingClient(data)


@with_and_without_masks
@pytest.mark.parametrize(("shift", "example_count"), [(1e6, 100), (1.0, 1e12), (1e6, 1e12)])
def test_a_faulty_flower_client_does_not_wreck_the_model(tmp_path, privacy, shift, example_count):
    module = nn.Linear(3, 1)
    job = make_job(tmp_path, module, rounds=1, input_shape=(3,), loss="mse")
    claims = dict.fromkeys("abcd", (0.01, 100)) | {"faulty": (shift, example_count)}
    data = {name: (np.zeros((2, 3), np.float32), np.array(claim)[:, None]) for name, claim in claims.items()}
    result = simulate(job | privacy, data=data, trainer=make_shifting_client)
    assert 0.009 < result.model["bias"].item() - module.bias.item() < 0.21
    assert get_filtered_devices(result) == {"faulty"}


@with_and_without_masks
def test_server_reports_that_every_device_has_diverged(tmp_path, privacy, caplog):
    job = make_job(tmp_path, nn.Linear(64, 10), rounds=1, input_shape=(64,))
    devices, _ = split_digits(3)
    simulate(job | privacy, data=[(255 * x, y) for x, y in devices.values()])
    assert "Training diverged on 3 of the counted devices" in caplog.text
