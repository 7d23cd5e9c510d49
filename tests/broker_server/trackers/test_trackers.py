"""Tests against the real TensorBoard and MLflow libraries, with local stores."""

import fcntl
import json
import subprocess
import sys

import pytest

from broker_server import simulate
from broker_server.trackers import __main__ as tracker_process
from broker_server.trackers import launcher, synchronizer
from broker_server.trackers.synchronizer import Synchronizer
from broker_server.trackers.tracker import list_scalars
from fedge.errors import FedgeError
from tests.helpers.deployment_fleet import DeploymentFleet
from tests.helpers.live_fleet import DIGITS_PLAN, make_blobs
from tests.helpers.synthetic_home import SyntheticHome


@pytest.fixture(autouse=True)
def set_mlflow_environment(monkeypatch):
    for name, value in tracker_process._MLFLOW_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def read_tensorboard_series(directory, key):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    (run_directory,) = directory.glob("*/*")
    accumulator = EventAccumulator(str(run_directory), tensor_size_guidance={"scalars": 0}).Reload()
    return [(event.step, float(make_ndarray(event.tensor_proto))) for event in accumulator.Tensors(key)]


def read_mlflow_run(directory):
    from mlflow import MlflowClient

    client = MlflowClient(str(directory))
    (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return client, run


def read_mlflow_series(directory, key):
    client, run = read_mlflow_run(directory)
    return [(metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, key)]


READERS = {"tensorboard": read_tensorboard_series, "mlflow": read_mlflow_series}


def assert_series_match(kind, directory, lines, keys=("loss", "accuracy", "bytes_up")):
    for key in keys:
        expected = [(line["round"], pytest.approx(line[key], rel=1e-6)) for line in lines]
        assert READERS[kind](directory, key) == expected


@pytest.mark.parametrize("kind", READERS)
def test_failures_and_restarts_neither_lose_nor_repeat_steps(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(synchronizer, "BATCH_SCALAR_COUNT", 15)
    tracker = tracker_process._load_tracker_class(kind)(str(tmp_path / kind))
    open_run = tracker.open_run
    write_counts = [None, 0, 7, None, 100]  # A number is that of the scalars that are stored before an error.

    def open_failing_run(run):
        tracked_run = open_run(run)
        write_scalars = tracked_run.write_scalars

        def write_some_scalars(scalars, complete_round):
            count = write_counts.pop(0) if write_counts else None
            if count is None:
                return write_scalars(scalars, complete_round)
            write_scalars(scalars[:count], tracked_run.complete_round)
            raise ConnectionError

        tracked_run.write_scalars = write_some_scalars
        return tracked_run

    tracker.open_run = open_failing_run
    errors = []
    with SyntheticHome(tmp_path / "home", 3) as home:
        for _ in range(3):
            restarted = Synchronizer(home.home_directory, tracker)
            for is_final in (False, False, True):
                home.append_rounds(4, 2, **{"metrics.py:compute_cost": 0.5})
                errors += restarted.synchronize_runs(is_final)
    assert [type(error) for error in errors] == 3 * [ConnectionError]
    lines = [json.loads(line) for line in (home.run_directory / "metrics.jsonl").read_text().splitlines()]
    assert_series_match(kind, tmp_path / kind, lines)
    assert READERS[kind](tmp_path / kind, "metrics.py_compute_cost") == [(step, 0.5) for step in range(1, 37)]
    if kind == "mlflow":
        assert read_mlflow_run(tmp_path / kind)[1].info.status == "KILLED"


def test_simulation_streams_to_one_tracker_while_the_other_fails(tmp_path, caplog):
    job = {"name": "digits", "rounds": 3, "model": {"source": str(DIGITS_PLAN)}}
    (tmp_path / "file").touch()
    destinations = {"mlflow": tmp_path / "mlflow", "tensorboard": tmp_path / "file"}
    result = simulate(job, data=[make_blobs(0), make_blobs(1)], test=make_blobs(9), **destinations)
    assert "--tensorboard may lack the last rounds" in caplog.text and "--mlflow" not in caplog.text
    assert_series_match("mlflow", tmp_path / "mlflow", result.metrics)
    _, run = read_mlflow_run(tmp_path / "mlflow")
    assert (run.info.run_name, run.info.status, run.data.params["rounds"]) == ("digits", "FINISHED", "3")


def test_server_sends_the_rounds_that_the_tracker_lacks(fleet):
    DeploymentFleet(fleet.directory).run_job("job")
    fleet.write_job(rounds=2)
    assert "already finished" in fleet.start_server("--tensorboard", "board", wait=False).assert_exit_code()
    assert_series_match("tensorboard", fleet.directory / "board", fleet.read_metrics(), ["bytes_up"])


def test_flush_ends_if_it_makes_no_progress(tmp_path):
    code = f"import sys, {tracker_process.__name__} as m; m.STALL_TIMEOUT_SECONDS = 0; m.main(*sys.argv[1:])"
    with (tmp_path / ".tensorboard.lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        command = [sys.executable, "-c", code, "tensorboard", tmp_path, tmp_path]
        result = subprocess.run(command, input=b"", capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (1, b"")


def test_missing_library_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "find_spec", lambda _: None)
    options = launcher.TrackerOptions(mlflow="mlruns")
    with pytest.raises(FedgeError, match=r"\[mlflow\] extra"), launcher.run_trackers(tmp_path, options):
        pass


def test_only_finite_numbers_become_scalars():
    metrics = {
        "round": 3,
        "loss": None,
        "f1": 0.5,
        "per_class": {"f1": [0.25, None, 0.75], "support": [4, 0, 4]},
        "devices_per_class": {"f1": [0.5] * 1000},
        "confusion_matrix": [[1, 2], [3, 4]],
    }
    assert dict(list_scalars(metrics)) == {"f1": 0.5, "per_class_f1/0": 0.25, "per_class_f1/2": 0.75}
