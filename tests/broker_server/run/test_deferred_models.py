"""The files of a mostly frozen model are not rewritten after each fast round."""

from contextlib import closing, suppress
from unittest.mock import Mock

import pytest
from torch import nn

from broker_server.jobs.open_runs import RunRequest
from broker_server.jobs.single_job import SingleJob
from broker_server.run import artifact_writer
from broker_server.run.initialization import compile_job
from broker_server.run.output_files import encode_model, read_model
from broker_server.simulator import datasets
from broker_server.simulator.device_profiles import FleetConditions
from broker_server.simulator.event_loop import SimulationLoop
from broker_server.simulator.local_executor import LocalExecutor
from fedge.job import Job
from tests.helpers.live_fleet import make_blobs
from tests.helpers.simulations import save_plan, simulate_digits


@pytest.fixture(scope="module")
def model_table(tmp_path_factory):
    module = nn.Sequential(nn.Linear(64, 16).requires_grad_(False), nn.Linear(16, 10))
    return save_plan(tmp_path_factory.mktemp("plan"), module, input_shape=(64,))


@pytest.mark.parametrize("last_round", [6, None])
def test_deferred_files_are_current_once_the_run_ends_or_stops(
    tmp_path, monkeypatch, model_table, last_round
):
    encoded_rounds = []

    def record_encoding(tensors, metadata):
        encoded_rounds.append(metadata.round)
        return encode_model(tensors, metadata)

    def interrupt_run(metrics):
        if metrics["round"] == last_round:
            raise KeyboardInterrupt

    def read_model_files(directory):
        with suppress(KeyboardInterrupt):
            job = {"rounds": 8, "model": model_table}
            simulate_digits(job, 2, test=make_blobs(9), on_round=interrupt_run, out=directory)
        return [(directory / name).read_bytes() for name in ("model.safetensors", "best.safetensors")]

    expected = read_model_files(tmp_path / "eager")
    monkeypatch.setattr(artifact_writer, "MIN_DEFERRED_FROZEN_BYTES", 0)
    monkeypatch.setattr(artifact_writer, "MAX_WRITE_TIME_FRACTION", 1e-9)
    monkeypatch.setattr(artifact_writer, "encode_model", record_encoding)
    assert read_model_files(tmp_path / "deferred") == expected
    assert set(encoded_rounds) == {0, 1, last_round or 8}


def test_server_writes_deferred_files_while_the_run_is_stalled(tmp_path, monkeypatch, model_table):
    monkeypatch.setattr(artifact_writer, "MIN_DEFERRED_FROZEN_BYTES", 0)
    monkeypatch.setattr(artifact_writer, "MAX_WRITE_TIME_FRACTION", 1e-9)
    job = Job.load({"rounds": 8, "model": model_table})
    with closing(SingleJob(RunRequest(job, tmp_path, lambda: compile_job(job)), stay=False)) as source:
        run = source.run
        device_data = datasets.load_device_datasets(make_blobs(9), job, 2, None)
        loop = SimulationLoop(run, LocalExecutor(run, device_data, None, None, None, 1), FleetConditions())

        def stall_run(coordinator):
            if run.progress.round == 5:
                raise InterruptedError

        with pytest.raises(InterruptedError):
            loop.run_to_completion(stall_run)
        server = Mock(take_failed_runs=list)
        source.display = Mock()
        source.add_runs(server, 0)
        source.update_runs(server, 0)
        assert read_model(tmp_path / "model.safetensors")[1].round == 1
        monkeypatch.setattr(artifact_writer, "time", Mock(monotonic=lambda: 1e12))
        source.update_runs(server, 0)
        assert read_model(tmp_path / "model.safetensors")[1].round == 4
