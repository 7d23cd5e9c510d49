"""Tests that an exported autoencoder's threshold is numpy's quantile of its scores on the pooled examples."""

import json

import numpy as np
import onnxruntime
import pytest
import torch

from broker_server import simulate
from broker_server.run.deployment_commands import deploy_model
from fedge import data
from fedge.errors import FedgeError
from fedge.job import Job
from tests.helpers.deployment_fleet import DeploymentFleet
from tests.helpers.simulations import run_export, run_live_job, save_plan

QUANTILE = 0.95
FEATURE_SCALES = np.array([1, 50, 0.1, 3], np.float32)


def make_readings(seed, count=400):
    """Return readings of four sensors that follow one hidden variable, with noise that differs by device."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(count, 1)) + rng.normal(0, 0.05 * (1 + seed), (count, 4))
    return (100 + FEATURE_SCALES * values).astype(np.float32)


DEVICE_DATA = {f"sensor-{seed}": (make_readings(seed), None) for seed in range(3)}
HOLDOUT = np.concatenate(
    [data.split_holdout(data.Examples(x, None, "readings"), 0.5)[1].x for x, _ in DEVICE_DATA.values()]
)
DATA_WITHOUT_HOLDOUT = {"sensor": (data.split_holdout(data.Examples(make_readings(0), None), 0.5)[0].x, None)}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Linear(1, 4))
    return {
        "rounds": 4,
        "model": save_plan(tmp_path_factory.mktemp("job"), module, loss="mse", target="input"),
        "data": {"standardize": True},
        "training": {"epochs": 3},
        "evaluation": {"holdout": 0.5, "anomaly_quantile": QUANTILE, "metrics": ["mae"]},
    }


def assert_threshold_is_quantile(model_path, x):
    """Check the ONNX model at `model_path` on `x`. Return its threshold and a function that runs it."""
    session = onnxruntime.InferenceSession(model_path)
    threshold = json.loads(session.get_modelmeta().custom_metadata_map["anomaly_threshold"])
    scores, is_anomaly = session.run(["score", "is_anomaly"], {"x": x})
    assert threshold == pytest.approx(np.quantile(scores, QUANTILE), rel=0.0101)
    assert np.array_equal(is_anomaly, scores > threshold)
    return threshold, lambda x: session.run(None, {"x": x})


def export_model(path):
    run_export(path, "--out", path.with_suffix(".onnx"))
    return path.with_suffix(".onnx")


@pytest.mark.parametrize("is_secure", [False, True])
def test_exported_model_flags_readings_that_disagree(job, tmp_path, is_secure):
    result = simulate(
        job | {"privacy": {"secure_aggregation": is_secure}}, data=DEVICE_DATA, out=tmp_path / "run"
    )

    threshold, predict = assert_threshold_is_quantile(export_model(tmp_path / "run"), HOLDOUT)

    assert threshold == result.metrics[-1]["anomaly_threshold"]
    assert result.metrics[-1]["mae"] == pytest.approx(np.abs(predict(HOLDOUT)[0] - HOLDOUT).mean(), rel=1e-3)
    faulty_readings = HOLDOUT + FEATURE_SCALES * np.float32([0, 0, 2, 0])
    faulty_readings[0, 0] = np.nan
    assert predict(faulty_readings)[2].all()


def test_each_model_file_has_the_threshold_of_its_own_weights(job, tmp_path):
    simulate(job, data=DEVICE_DATA, out=tmp_path / "first")
    overrides = ["rounds=1", "training.learning_rate=0.6", "training.batch_size=2", "training.epochs=1"]
    overrides += ["training.optimizer=adam"]
    simulate(
        job, data=DEVICE_DATA, overrides=overrides, start_from=tmp_path / "first", out=tmp_path / "second"
    )

    thresholds = {
        name: assert_threshold_is_quantile(export_model(tmp_path / f"second/{name}.safetensors"), HOLDOUT)[0]
        for name in ("model", "best", "rejected")
    }

    assert thresholds["model"] == thresholds["best"] < thresholds["rejected"]


def test_under_differential_privacy_the_threshold_comes_from_the_servers_data(job, tmp_path):
    x = make_readings(1)
    job = job | {"evaluation": {"anomaly_quantile": QUANTILE}, "privacy": {"unit": "device", "epsilon": 500}}

    simulate(job | {"rounds": 1}, data=DEVICE_DATA, test=(x, None), out=tmp_path / "run")

    assert_threshold_is_quantile(export_model(tmp_path / "run"), x)


def create_fleet(directory, device_data=DEVICE_DATA):
    fleet = DeploymentFleet(directory, "")
    for name, examples in device_data.items():
        fleet.add_device(name, examples)
    return fleet


def test_abandoned_secure_evaluation_is_repeated(job, tmp_path, caplog):
    fleet = create_fleet(tmp_path)
    coordinator, database = fleet.open_run("v1", **job | {"rounds": 1}, privacy={"secure_aggregation": True})
    run = coordinator.run
    fleet.run_until(lambda: run.secure_session and run.secure_session.task_kind == "evaluate")

    fleet.devices["sensor-0"].stop()
    fleet.run_until(lambda: "abandoned" in caplog.text)
    fleet.devices["sensor-0"].start()
    fleet.finish_run(coordinator, database)

    for name in DEVICE_DATA:
        assert_threshold_is_quantile(tmp_path / name / "model.onnx", HOLDOUT)


def test_model_without_a_threshold_is_neither_deployed_nor_exported(job, tmp_path):
    fleet = create_fleet(tmp_path, DATA_WITHOUT_HOLDOUT)
    np.savez(tmp_path / "test.npz", x=HOLDOUT)
    evaluation = job["evaluation"] | {"data": str(tmp_path / "test.npz")}

    message = fleet.run_job("v1", **job | {"evaluation": evaluation}, deployment={"best_so_far": True})

    assert "not deployed: it has no anomaly threshold" in message and "fedge deploy" not in message
    assert not list((tmp_path / "sensor").rglob("*.onnx"))
    with pytest.raises(FedgeError, match="no anomaly threshold"):
        deploy_model("v1", fleet.home_path)
    with pytest.raises(FedgeError, match="no anomaly threshold"):
        export_model(fleet.home.get_run_directory("v1"))


def test_starting_model_without_a_score_is_not_the_best_and_passes_on_no_threshold(job, tmp_path):
    job = job | {"rounds": 1}
    simulate(job, data=DEVICE_DATA, out=tmp_path / "first")

    simulate(job, data=DATA_WITHOUT_HOLDOUT, start_from=tmp_path / "first", out=tmp_path / "second")

    assert not (tmp_path / "second/best.safetensors").exists()
    with pytest.raises(FedgeError, match="no anomaly threshold"):
        export_model(tmp_path / "second")


def test_run_that_resumes_at_every_stage_exports_the_threshold_of_its_final_weights(job, tmp_path):
    fleet = create_fleet(tmp_path)
    for rounds in 1, 2:  # The second pass extends a finished run.
        while True:
            fleet.start_server()
            coordinator, database = fleet.open_run("v1", **job | {"rounds": rounds})
            if coordinator.run.is_finished:
                break
            stage = coordinator.stage
            fleet.run_until(lambda: coordinator.stage is not stage)  # noqa: B023 (called at once)
            database.close()
        fleet.finish_run(coordinator, database)

        expected = fleet.read_last_metrics("v1")["anomaly_threshold"]
        for path in tmp_path / "sensor-0/model.onnx", export_model(fleet.home.get_run_directory("v1")):
            assert assert_threshold_is_quantile(path, HOLDOUT)[0] == expected


def test_live_devices_export_the_fleets_threshold(job, fleet):
    run_live_job(fleet, DEVICE_DATA, **job | {"rounds": 2})

    for name in DEVICE_DATA:
        assert_threshold_is_quantile(fleet.directory / name / "model.onnx", HOLDOUT)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["evaluation.anomaly_quantile=99"], "anomaly_quantile"),
        (["training.fine_tune_epochs=1"], "its own model"),
        (["time_limit=60"], "time_limit could end the run"),
        (["time_limit=60", "evaluation.holdout=0", "evaluation.every=2"], "Remove evaluation.every"),
    ],
)
def test_a_job_whose_last_model_could_lack_a_threshold_is_rejected(job, overrides, message):
    with pytest.raises(FedgeError, match=message):
        Job.load(job, overrides)
