"""Jobs with several, standardized or masked labels, against numpy and plain torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.neural_network import MLPRegressor

from broker_server import simulate
from broker_server.run.initialization import compile_job, read_run_model
from fedge.data import Source, split_holdout
from fedge.errors import FedgeError
from fedge.job import Job
from tests.helpers.models import run_exported_model


@pytest.mark.parametrize("is_secure", [False, True])
def test_forecast_trains_on_raw_units_and_reports_and_exports_them(tmp_path, is_secure):
    rng = np.random.default_rng(0)
    (tmp_path / "sites").mkdir()
    for site in range(3):
        hours = np.arange(300) + 5 * site
        kw = 5000 + 800 * np.sin(2 * np.pi * hours / 24) + rng.normal(0, 10, 300)
        volts = 230 + np.cos(2 * np.pi * hours / 24)
        rows = zip(np.datetime64("2024-01-01T00") + hours, kw, volts, strict=True)
        (tmp_path / f"sites/{site}.csv").write_text(
            "time,kw,v\n" + "".join(f"{t},{a},{b}\n" for t, a, b in rows)
        )
    data = {"features": ["kw"], "label": ["kw", "v"], "timestamp": "time", "calendar": ["hour"]}
    job = Job.load(
        {
            "rounds": 8,
            "model": {"input_shape": [3, 4], "loss": "mse"},
            "data": data | {"window": 4, "horizon": 3, "stride": 1, "standardize": True},
            "training": {"learning_rate": 0.2},
            "evaluation": {"holdout": 0.2, "metrics": ["mae"], "every": 8},
            "privacy": {"secure_aggregation": is_secure},
        }
    )
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 6))
    result = simulate(job, data=tmp_path / "sites", model=model, out=tmp_path / "run")
    plan, weights, preprocessing, _ = read_run_model(tmp_path / "run")
    exported = plan.export_onnx(weights, preprocessing)
    errors = []
    for path in (tmp_path / "sites").iterdir():
        _, holdout = split_holdout(Source(path, job.data).read(), 0.2)
        predictions = run_exported_model(exported, x=holdout.x.astype(np.float32))
        errors.append(np.abs(predictions.reshape(holdout.y.shape) - holdout.y))
    errors = np.concatenate(errors)
    assert result.metrics[-1]["mae"] == pytest.approx(errors.mean(), rel=1e-3)
    assert errors[:, 0].mean() < 15 and errors[:, 1].mean() < 0.02
    if not is_secure:
        resumed = simulate(job, data=tmp_path / "sites", model=model, start_from=tmp_path / "run")
        assert resumed.metrics[-1]["mae"] < 1.1 * errors.mean()


@pytest.mark.parametrize(
    ("loss", "compute_loss"),
    [
        ("mse", F.mse_loss),
        ("mae", F.l1_loss),
        ("huber", F.huber_loss),
        ("binary_cross_entropy", F.binary_cross_entropy_with_logits),
    ],
)
def test_masked_targets_take_the_step_of_torch_on_the_others(tmp_path, loss, compute_loss):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 2)).astype(np.float32)
    y = rng.integers(0, 2, (600, 3)).astype(np.float32)
    y[rng.random(y.shape) < np.linspace(0, 1, 600)[:, None]] = np.nan  # Micro-batches differ in weight.
    np.savetxt(tmp_path / "site.csv", np.hstack([x, y]), delimiter=",", header="a,b,p,q,r")
    job = {
        "rounds": 1,
        "model": {"input_shape": [2], "loss": loss},
        "data": {"features": ["a", "b"], "label": ["p", "q", "r"], "mask_labels": True},
        "training": {"batch_size": 0, "learning_rate": 1},
        "compression": {"codec": "none"},
    }
    model = torch.nn.Linear(2, 3)
    result = simulate(job, data=tmp_path, model=model)
    is_known = ~np.isnan(y)
    compute_loss(model(torch.tensor(x))[is_known], torch.tensor(y[is_known])).backward()
    np.testing.assert_allclose(result.model["weight"], (model.weight - model.weight.grad).detach(), atol=1e-5)


def test_one_column_for_each_class_trains_as_probabilities(tmp_path):
    (tmp_path / "site.csv").write_text("a,cat,dog\n" + "-1,1,0\n1,0.2,0.8\n" * 20)
    job = Job.load({"model": {"input_shape": [1]}, "data": {"label": ["cat", "dog"], "standardize": True}})
    with pytest.raises(FedgeError, match=r'model\.target = "probabilities"'):
        simulate(job, data=tmp_path, model=torch.nn.Linear(1, 2))
    settings = {
        "model": {"input_shape": [1], "target": "probabilities"},
        "data": {"label": ["cat", "dog"], "standardize": True},
        "training": {"learning_rate": 1, "epochs": 5},
    }
    weights = simulate(settings, data=tmp_path, model=torch.nn.Linear(1, 2)).model
    logits = torch.tensor(weights["weight"][:, 0] + weights["bias"])
    assert logits.softmax(0).tolist() == pytest.approx([0.2, 0.8], abs=0.02)


def test_imported_regressor_forecasts_raw_units(tmp_path):
    kw = 5000 + 800 * np.sin(np.arange(300) * np.pi / 12)
    np.savetxt(tmp_path / "site.csv", kw, header="kw")
    data = {"features": ["kw"], "label": "kw", "window": 4, "horizon": 2, "stride": 1, "standardize": True}
    job = {"data": data, "evaluation": {"holdout": 0.2, "metrics": ["r2"]}}
    assert (
        simulate(job, data=tmp_path, model=MLPRegressor(hidden_layer_sizes=(16,), random_state=0)).metrics[
            -1
        ]["r2"]
        > 0.9
    )


def test_custom_loss_must_skip_masked_targets(tmp_path):
    (tmp_path / "loss.py").write_text("def compute(output, y):\n    return (output - y).square().mean()\n")
    model = {"input_shape": [2], "loss": f"{tmp_path}/loss.py:compute"}
    with pytest.raises(FedgeError, match="must skip the targets that are NaN"):
        compile_job(Job.load({"model": model, "data": {"mask_labels": True}}), torch.nn.Linear(2, 3))
