"""Tests of whole jobs with `evaluation.metrics`: their files, their best model and what they display."""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn_metrics

from broker_server import simulate
from broker_server.commands.report import write_report
from broker_server.run.initialization import ChangedJobError, check_job_unchanged, compile_job
from broker_server.run.starting_model import COST_METRICS
from fedge import data
from fedge.errors import FedgeError
from fedge.job import Job
from tests.helpers.concurrent_runs import ConcurrentSimulation, TrainingDevice
from tests.helpers.live_fleet import DIGITS_PLAN

CUSTOM_METRICS = """
def compute_cost(output, target):
    return ((output.argmax(1) != target) * (1 + target)).float().mean()

def compute_margin(output, target):
    return output.softmax(1).gather(1, target[:, None])

compute_margin.higher_is_better = True
"""
COST, MARGIN = "metrics.py:compute_cost", "metrics.py:compute_margin"
CLASSES = ["idle", "<b>walk</b>", "run"]


def make_examples(seed):
    rng = np.random.default_rng(seed)
    y = rng.choice(3, 100 + 60 * seed, p=rng.dirichlet([1, 1, 1]))
    return rng.normal(np.eye(3, 4)[y], 0.8).astype(np.float32), y


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Return a job whose model is a plan with both custom metrics. Running it needs no metrics.py."""
    directory = tmp_path_factory.mktemp("job")
    (directory / "metrics.py").write_text(CUSTOM_METRICS)
    references = [str(directory / key) for key in (COST, MARGIN)]
    plan, weights, *_ = compile_job(Job.load({"evaluation": {"metrics": references}}), torch.nn.Linear(4, 3))
    plan.save(directory / "model.plan", weights)
    (directory / "metrics.py").unlink()
    metrics = ["f1", "per_class", "confusion_matrix", "top_2_accuracy", "perplexity", COST, MARGIN]
    return {
        "rounds": 3,
        "model": {"source": str(directory / "model.plan")},
        "data": {"classes": CLASSES},
        "compression": {"codec": "none"},
        "evaluation": {"holdout": 0.3, "metrics": metrics},
    }


DEVICE_DATA = [make_examples(seed) for seed in range(4)]


@pytest.mark.parametrize("is_secure", [False, True])
def test_reported_metrics_are_those_of_the_pooled_examples(job, is_secure):
    test_examples = make_examples(9)
    result = simulate(
        job | {"privacy": {"secure_aggregation": is_secure}}, data=DEVICE_DATA, test=test_examples
    )

    holdouts = [data.split_holdout(data.Examples(x, y, "examples"), 0.3)[1] for x, y in DEVICE_DATA]
    pooled_examples = [np.concatenate([getattr(part, name) for part in holdouts]) for name in "xy"]
    for prefix, (x, y) in ("", test_examples), ("devices_", pooled_examples):
        predictions = (x @ result.model["weight"].T + result.model["bias"]).argmax(1)
        actual = result.metrics[-1]
        assert actual[f"{prefix}f1"] == pytest.approx(
            sklearn_metrics.f1_score(y, predictions, average="macro")
        )
        assert (
            actual[f"{prefix}confusion_matrix"] == sklearn_metrics.confusion_matrix(y, predictions).tolist()
        )
        assert actual[prefix + COST] == pytest.approx(np.mean((predictions != y) * (1 + y)))


@pytest.mark.parametrize("is_secure", [False, True])
def test_crashes_change_neither_the_metrics_nor_the_best_model(job, is_secure, monkeypatch):
    monkeypatch.setattr(TrainingDevice, "load_data", lambda device, _: DEVICE_DATA["abc".index(device.name)])
    job = job | {"rounds": 2, "round": {"min_devices": 3}, "privacy": {"secure_aggregation": is_secure}}
    job["evaluation"] = job["evaluation"] | {"metric": MARGIN}

    def run_job(crash_probability):
        simulation = ConcurrentSimulation("abc", crashes=crash_probability)
        submitted = simulation.submit_job("first", **job)
        runs = set()
        simulation.run_until(lambda: runs.add(submitted.run) or not submitted.is_open)
        assert not submitted.error
        rows = simulation.read_job_records("first", "metrics.jsonl")
        rows = [{key: row[key] for key in row.keys() - COST_METRICS} for row in rows]
        return len(runs), rows, submitted.run.state_store.read_best_model()

    _, expected_rows, expected_weights = run_job(0)
    start_count, rows, weights = run_job(0.04)

    assert start_count > 3 and len(rows) == 2
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert row.keys() == expected_row.keys()
        for key in "confusion_matrix", "f1", "perplexity", COST, MARGIN:
            np.testing.assert_allclose(row[key], expected_row[key], rtol=1e-3 if is_secure else 0)
    np.testing.assert_allclose(weights, expected_weights, rtol=0, atol=1e-3 if is_secure else 0)


@pytest.mark.parametrize(("metric", "sign"), [("f1", 1), ("perplexity", -1), (COST, -1), (MARGIN, 1)])
def test_each_metric_stops_a_run_in_its_own_direction(job, metric, sign):
    job = job | {"training": {"learning_rate": 0.05}, "rounds": 4}
    values = [row[metric] for row in simulate(job, data=DEVICE_DATA).metrics]
    assert sign * values[2] > max(sign * value for value in values[:2])

    overrides = [f"evaluation.metric={metric}", f"evaluation.target={values[2]}"]
    assert len(simulate(job, data=DEVICE_DATA, overrides=overrides).metrics) == 3


def test_metrics_are_shown_in_the_terminal_and_in_a_report(job, tmp_path, capsys):
    result = simulate(job, data=DEVICE_DATA, out=tmp_path / "run", progress=True, baselines=True)
    output = "".join(capsys.readouterr())
    write_report([tmp_path / "run"], tmp_path / "report.html")

    final_metrics = result.metrics[-1]
    assert f"f1 {final_metrics['f1']:.3f}" in output and f"compute_cost {final_metrics[COST]:.4g}" in output
    assert "F1 on each device's holdout examples" in output and "True \\ predicted" in output
    spread = result.spread()
    assert spread[COST]["worst"] > spread[COST]["best"] and spread[MARGIN]["worst"] < spread[MARGIN]["best"]
    html = (tmp_path / "report.html").read_text()
    for title in "F1", "Top-2 accuracy", "compute_cost":
        assert f"<dt>{title}</dt>" in html and f'"title":"{title}"' in html
    cells = "".join(f"<td>{count}</td>" for count in final_metrics["confusion_matrix"][1])
    assert f"&lt;b&gt;walk&lt;/b&gt;</th>{cells}" in html
    assert json.loads((tmp_path / "run/simulation.json").read_text())["alone"]["spread"]["f1"]


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [
        ({"metrics": ["f1"]}, "no examples to evaluate on"),
        ({"holdout": 0.2, "metrics": ["f1", "F1"]}, '"f1" twice'),
        ({"holdout": 0.2, "metric": "f1"}, "listed in evaluation.metrics"),
        ({"holdout": 0.2, "metrics": ["per_class"], "metric": "per_class"}, "must be a number"),
        ({"holdout": 0.2, "anomaly_quantile": 0.9}, "needs an autoencoder"),
    ],
)
def test_conflicting_settings_are_rejected(job, evaluation, message):
    with pytest.raises(FedgeError, match=message):
        simulate(job | {"evaluation": evaluation}, data=DEVICE_DATA)


def test_metrics_are_in_the_digest_and_cannot_change_in_a_resumed_run():
    jobs = [
        Job.load({"model": {"source": str(DIGITS_PLAN)}, "evaluation": {"holdout": 0.2, "metrics": metrics}})
        for metrics in ([], ["f1"])
    ]
    digests = [job.make_client_config(b"").compute_digest(compile_job(job).plan.to_bytes()) for job in jobs]
    assert digests[0] != digests[1]

    earlier_settings, extended_settings = (job.get_effective_settings() for job in jobs)
    del earlier_settings["evaluation"]["metrics"]
    check_job_unchanged(earlier_settings, jobs[0].get_effective_settings())
    with pytest.raises(ChangedJobError, match=r"evaluation\.metrics was"):
        check_job_unchanged(earlier_settings, extended_settings)
