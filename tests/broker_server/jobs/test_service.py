"""`fedge serve --queue` with real devices. benchmarks/service has the full-size scenarios."""

import re
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy

from broker_server import cancel_job, list_jobs, submit_job, wait_for_job
from broker_server.load_test.processes import SERVER_COMMAND, read_json_lines
from broker_server.run.consistency_checks import open_state_database
from broker_server.run.initialization import read_run_model
from edge_client import read_model_label
from fedge.errors import FedgeError
from tests.helpers.live_fleet import make_blobs, wait_until

DEVICE_NAMES = ("a", "b")
ROUND_COUNT = 12


def start_server(fleet):
    return fleet.start_process(
        *SERVER_COMMAND, "serve", "--queue", "--home", "home", "--page=off", *fleet.broker_arguments
    )


def start_fleet(fleet):
    server = start_server(fleet)
    server.wait_for_output("Devices connect to")
    fleet.invite_devices(*DEVICE_NAMES)
    for index, name in enumerate(DEVICE_NAMES):
        fleet.write_data(name, *make_blobs(index))
    return server, [fleet.start_device(name, exit_arguments=()) for name in DEVICE_NAMES]


def read_metrics(home, run_name):
    return read_json_lines(home / "runs" / run_name / "metrics.jsonl")


def read_weights(home, run_name):
    tensors = safetensors.numpy.load_file(home / "runs" / run_name / "model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def test_concurrent_jobs_survive_kills(fleet):
    home = fleet.directory / "home"
    job_path = fleet.directory / "job.toml"
    fleet.write_job(rounds=ROUND_COUNT, round={"min_devices": len(DEVICE_NAMES)})
    server, devices = start_fleet(fleet)
    for seed in range(3):
        submit_job(job_path, home, [f"name=alone{seed}", f"seed={seed}"])
        wait_for_job(f"alone{seed}", home, timeout=60)

    (fleet.directory / "rule.py").write_text("def combine(*arguments):\n    raise ValueError('no result')")
    submit_job(job_path, home, ["name=failing", "aggregation.rule=rule.py:combine", "aggregation.f=0"])
    assert "rule.py, line 2: ValueError: no result" in wait_for_job("failing", home, timeout=60).reason
    for seed in range(3):
        submit_job(job_path, home, [f"name=killed{seed}", f"seed={seed}"])
    wait_until(lambda: len(read_metrics(home, "killed0")) >= 2)
    server.kill_and_wait()
    assert "running" in {entry.state for entry in list_jobs(home)}
    servers = [server, start_server(fleet)]
    wait_until(lambda: len(read_metrics(home, "killed2")) >= ROUND_COUNT // 2)
    devices[0].kill_and_wait()
    fleet.start_device(DEVICE_NAMES[0], exit_arguments=())

    for seed in range(3):
        assert wait_for_job(f"killed{seed}", home, timeout=60).state == "finished"
        np.testing.assert_array_equal(read_weights(home, f"killed{seed}"), read_weights(home, f"alone{seed}"))
        for name in DEVICE_NAMES:
            model_path = fleet.directory / name / f"models/killed{seed}/model.onnx"
            wait_until(model_path.exists)
            label = read_model_label(model_path)
            assert (label.run, label.round) == (f"killed{seed}", ROUND_COUNT)
    printed_rounds = re.findall(r"\[killed\d\] round \d+", "".join(server.output for server in servers))
    assert set(Counter(printed_rounds).values()) == {1}

    assert "[killed0] The job's digest" in server.output

    finished_entry = wait_for_job("alone0", home)
    assert submit_job(job_path, home, ["name=alone0", "seed=0"]) == finished_entry
    with pytest.raises(FedgeError, match="seed was 0, and is now 5"):
        submit_job(job_path, home, ["name=alone0", "seed=5"])
    output = fleet.run_fedge("submit", "--home", "home", "--set=name=alone0", "--set=rounds=14", "--wait")
    assert "alone0 finished" in output
    assert [metrics["round"] for metrics in read_metrics(home, "alone0")] == list(range(1, 15))


def test_recurring_job_continues_its_model_and_its_privacy_lineage(fleet):
    home = fleet.directory / "home"
    privacy = {"unit": "device", "epsilon": 1000, "noise": "central"}
    fleet.write_job(rounds=1, privacy=privacy, round={"min_devices": len(DEVICE_NAMES)})
    server, _ = start_fleet(fleet)
    submit_job(fleet.directory / "job.toml", home, every=1, keep=1)
    metrics = wait_until(lambda: read_metrics(home, "job@0004"))[0]
    assert metrics["epsilon"] == pytest.approx(4 * metrics["run_epsilon"])
    wait_until(lambda: not (home / "runs/job@0001").exists())
    last_run_number = cancel_job("job", home).run_number
    server.kill_and_wait()
    # The last run may not have been opened yet.
    run_number = last_run_number - (not read_metrics(home, f"job@{last_run_number:04}"))
    with closing(open_state_database(home / f"runs/job@{run_number:04}")) as database:
        starting_weights = np.frombuffer(database.get_metadata("start"), np.float32)
    expected_weights = read_run_model(home / f"runs/job@{run_number - 1:04}").weights
    np.testing.assert_array_equal(starting_weights, expected_weights)
