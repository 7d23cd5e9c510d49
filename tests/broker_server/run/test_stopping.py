"""Selection of the best model, and early stopping."""

import json

import numpy as np
import pytest
import safetensors.numpy

from fedge.errors import FedgeError
from tests.helpers.live_fleet import make_blobs
from tests.helpers.simulations import compute_max_difference, simulate_digits


def make_mislabeled_examples():
    """Return examples on which the loss rises as the model learns the true labels."""
    x, y = make_blobs(9, 200)
    return x, np.where(np.arange(200) < 120, (y + 1) % 10, y)


def test_a_run_keeps_its_best_model_and_stops_when_it_no_longer_improves(tmp_path):
    job = {"rounds": 100, "training": {"epochs": 3}, "evaluation": {"patience": 3}}
    job["compression"] = {"codec": "entropy"}  # The default's precision depends on the number of rounds.
    result = simulate_digits(job, test=make_mislabeled_examples(), out=tmp_path / "run")
    best = min(result.metrics, key=lambda line: line["loss"])["round"]
    assert 1 < best == len(result.metrics) - 3
    best_model = safetensors.numpy.load_file(tmp_path / "run/best.safetensors")
    assert (
        compute_max_difference(
            best_model, simulate_digits(job | {"rounds": best}, test=make_mislabeled_examples()).model
        )
        == 0
    )
    assert compute_max_difference(best_model, result.model) > 0
    negligible_training = {"rounds": 1, "training": {"learning_rate": 1e-20}}
    assert (
        compute_max_difference(
            simulate_digits(negligible_training, start_from=tmp_path / "run/best.safetensors").model,
            best_model,
        )
        < 2**-24
    )


@pytest.mark.parametrize(
    ("metric", "holdout_settings"), [("accuracy", {}), ("worst_accuracy", {"holdout": 0.3})]
)
def test_a_run_stops_at_its_target(metric, holdout_settings):
    job = {"rounds": 100, "evaluation": {"metric": metric, "target": 0.8} | holdout_settings}
    *earlier_scores, last_score = (
        line[metric]
        for line in simulate_digits(job, test=None if holdout_settings else make_blobs(9)).metrics
    )
    assert max(earlier_scores) < 0.8 <= last_score


def test_a_metric_that_the_run_will_not_have_is_refused():
    with pytest.raises(FedgeError, match="It is one of: loss, accuracy"):
        simulate_digits({"evaluation": {"metric": "auc"}}, test=make_blobs(9))
    with pytest.raises(FedgeError, match="no examples to evaluate on"):
        simulate_digits({"evaluation": {"patience": 2}})


def test_a_stopped_run_is_finished_until_its_target_is_raised(fleet):
    fleet.write_data("test", *make_blobs(9, 200))
    fleet.write_job(rounds=100, evaluation={"data": "test.npz", "metric": "accuracy", "target": 0.6})
    assert "accuracy reached its target of 0.6" in fleet.run_job({"a": make_blobs(0, 100)})
    first_metrics = fleet.read_metrics()
    assert "already finished" in fleet.start_server(wait=False).assert_exit_code()
    fleet.run_job({"a": make_blobs(0, 100)}, "--set", "evaluation.target=0.95")
    assert (
        fleet.read_metrics()[: len(first_metrics)] == first_metrics
        and fleet.read_metrics()[-1]["accuracy"] >= 0.95
    )
    assert json.loads((fleet.run_directory / "settings.json").read_text())["evaluation"]["target"] == 0.95
    fleet.run_fedge("export", fleet.run_directory / "best.safetensors")
    assert (fleet.directory / "model.onnx").read_bytes() == (fleet.directory / "a/model.onnx").read_bytes()
