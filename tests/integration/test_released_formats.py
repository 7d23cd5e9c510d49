"""Files that fedge 0.1.0 wrote open with the current code, and their runs finish."""

import json

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy

from fedge import codecs
from fedge.job import Job
from fedge.model.plan import Plan
from fedge.protocol.invite import Invite
from tests.helpers.released_fixtures import FIXTURES, copy_fixture, finish_run


def test_journaled_and_outbox_updates_count(fleet):
    copy_fixture(fleet, "plain")
    first_round = fleet.read_metrics()
    for name in "ab":  # An update that was trained again would count 10 examples.
        with np.load(fleet.directory / f"{name}.npz") as arrays:
            fleet.write_data(name, arrays["x"][:10], arrays["y"][:10])
    assert "Resuming at round 2" in finish_run(fleet)
    assert fleet.read_metrics()[:1] == first_round
    assert [metrics["examples"] for metrics in fleet.read_metrics()] == [
        20 + 30 + 50,
        20 + 30 + 50,
        10 + 10 + 50,
    ]


def test_secure_sum_resumes_and_budget_stays_spent(fleet):
    copy_fixture(fleet, "secure")
    assert "have spent their privacy budgets" in finish_run(fleet)
    assert [metrics["devices"] for metrics in fleet.read_metrics()] == [3, 3]
    assert fleet.read_metrics()[-1]["epsilon"] == pytest.approx(3, abs=0.01)
    assert "left_out" not in fleet.read_metrics("rounds.jsonl")[-1]


def test_finished_run_is_unchanged_and_exports(fleet):
    copy_fixture(fleet, "finished")
    released_run = FIXTURES / "finished/home/runs/job"
    x = np.load(fleet.directory / "test.npz")["x"]
    expected = onnxruntime.InferenceSession(fleet.directory / "a/model.onnx").run(None, {"x": x})[0]
    for _ in range(2):  # Export before and after the server migrates the run.
        fleet.run_fedge("export", fleet.run_directory)
        actual = onnxruntime.InferenceSession(fleet.directory / "model.onnx").run(None, {"x": x})[0]
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        assert "already finished" in fleet.start_server(wait=False).assert_exit_code()
    expected_metrics = (released_run / "metrics.jsonl").read_bytes()
    assert (fleet.run_directory / "metrics.jsonl").read_bytes() == expected_metrics
    for name in ("model.safetensors", "best.safetensors"):
        models = [
            safetensors.numpy.load_file(directory / name) for directory in (fleet.run_directory, released_run)
        ]
        np.testing.assert_equal(*models)
    assert "Finished 3 rounds" in fleet.run_fedge("status", "--home", "home")


@pytest.mark.parametrize("kind", ["plain", "secure", "finished"])
def test_plan_bytes_and_job_digest_are_equal(kind):
    plan_bytes = Plan.load(FIXTURES / kind / "model.plan")[0].to_bytes()
    assert plan_bytes == (FIXTURES / kind / "home/runs/job/plan").read_bytes()
    digest = Job.load(FIXTURES / kind / "job.toml").make_client_config(b"").compute_digest(plan_bytes)
    assert digest == json.loads((FIXTURES / "job_digests.json").read_text())[kind]


def test_invite_loads():
    path = FIXTURES / "plain/a.invite"
    invite = Invite.load(path)
    fields = json.loads(path.read_text())
    assert (invite.name, invite.fleet, invite.address) == ("a", fields["fleet"], fields["address"])


@pytest.mark.parametrize("codec", ["entropy", "int8", "int4", "none"])
def test_payload_decodes_to_equal_values(codec):
    decoded = codecs.decode((FIXTURES / f"{codec}.payload").read_bytes())
    np.testing.assert_array_equal(decoded, np.load(FIXTURES / "decoded_payloads.npz")[codec])
