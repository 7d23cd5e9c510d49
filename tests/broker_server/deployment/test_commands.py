"""`fedge deploy` and `fedge rollback`, and the effects of several jobs, policies and restarts."""

import os
import shutil
import threading

import numpy as np
import onnxruntime
import pytest

from broker_server import deploy_model, roll_back_model
from broker_server.deployment.catalog import MAX_RECENT_JOB_COUNT
from edge_client import DeployedModel, Device, read_model_label
from fedge.errors import FedgeError
from fedge.settings import Fleet
from tests.helpers.deployment_fleet import DeploymentFleet
from tests.helpers.live_fleet import make_blobs, wait_until
from tests.helpers.released_fixtures import FIXTURES, copy_fixture

MANUAL = {"deployment": {"automatic": False}, "seed": 1}


def read_held_runs(fleet):
    return {name: slots[""].run for name, slots in fleet.home.deployments.read_holdings().items() if slots}


def test_staged_deployment_and_rollback(tmp_path):
    fleet = DeploymentFleet(tmp_path, "abc")
    home = fleet.home_path
    with pytest.raises(FedgeError, match="nothing to roll back"):
        roll_back_model(home)
    fleet.run_job("v0")
    with pytest.raises(FedgeError, match="replaced no other"):
        roll_back_model(home)
    fleet.run_job("v1", seed=2)
    first_bytes = (tmp_path / "a/model.onnx").read_bytes()
    assert "deployment.automatic is false" in fleet.run_job("v2", **MANUAL)
    with pytest.raises(FedgeError, match="matches no device"):
        deploy_model("v2", home, "x*")
    with pytest.raises(FedgeError, match="no run v9"):
        deploy_model("v9", home)

    assert "to 2 devices" in deploy_model("v2", home, "[ab]")
    fleet.run_for()
    assert fleet.read_runs() == "v2 v2 v1" and read_held_runs(fleet) == {"a": "v2", "b": "v2", "c": "v1"}
    assert fleet.home.deployments.get_catalog().find_deployed_model("v2", "v2", Fleet(), {}) is None

    device = fleet.devices["a"]
    device.received_bytes = 0
    device.task_counts.clear()
    roll_back_model(home, "a")
    fleet.run_for()
    assert fleet.read_runs() == "v1 v2 v1" and (tmp_path / "a/model.onnx").read_bytes() == first_bytes
    assert device.received_bytes < 400 and not device.task_counts
    assert "on 1 device" in roll_back_model(home)  # Only b is left, and c does not go back to v0.
    assert "already rolled back" in roll_back_model(home)
    fleet.run_for()
    assert fleet.read_runs() == "v1 v1 v1" and fleet.read_runs("model.previous.onnx") == "v2 v2 v0"
    assert not (tmp_path / "a/models/v2").exists()

    deploy_model(home / "runs/v2", home)
    fleet.run_for()
    assert fleet.read_runs() == "v2 v2 v2" and not device.task_counts


def test_devices_catch_up_without_a_run_and_after_a_restart(tmp_path):
    fleet = DeploymentFleet(tmp_path, "ab")
    fleet.run_job("v1")
    fleet.run_job("v2", **MANUAL)
    fleet.devices["b"].stop()
    deploy_model("v2", fleet.home_path)
    for path in fleet.home_path.glob("runs/*/*"):
        path.unlink()
    fleet.start_server()
    fleet.run_for()
    assert read_held_runs(fleet) == {"a": "v2", "b": "v1"}
    fleet.devices["b"].start()
    newcomer = fleet.add_device("c", data=(np.zeros((5, 3), np.float32), np.zeros(5, int)))
    fleet.run_for()
    assert len({(tmp_path / name / "model.onnx").read_bytes() for name in "abc"}) == 1
    assert "unable" not in newcomer.events  # Its data does not suit the job, which a delivery does not need.

    (tmp_path / "a/models/v1/model.onnx").unlink()
    with (tmp_path / "a/model.previous.onnx").open("r+b") as file:
        file.write(b"damage")
    fleet.devices["a"].start()
    roll_back_model(fleet.home_path)
    fleet.run_for()
    assert fleet.read_runs() == "v1 v1 v1"


def test_device_keeps_its_model_while_its_policy_declines_the_new_one(tmp_path):
    fleet = DeploymentFleet(tmp_path, "ab")
    fleet.run_job("v1")
    fleet.run_job("v2", **MANUAL)
    device = fleet.devices["b"]
    device.start({"secure_aggregation": True})
    deploy_model("v2", fleet.home_path)
    fleet.run_for()
    assert fleet.read_runs() == "v2 v1" and read_held_runs(fleet) == {"a": "v2", "b": "v1"}
    device.task_counts.clear()
    device.start({"secure_aggregation": True})
    fleet.run_for()
    assert not device.task_counts
    device.start()
    fleet.run_for()
    assert fleet.read_runs() == "v2 v2"


def test_jobs_of_a_queue_do_not_overwrite_each_other(tmp_path):
    fleet = DeploymentFleet(tmp_path, "a", is_single_job=False)
    fleet.add_device("b", tags=["pump"])
    runs = [fleet.open_run("first", rounds=1), fleet.open_run("beside", rounds=3)]
    for run in runs:
        fleet.finish_run(*run)
    assert (
        fleet.read_runs() == "first first" and fleet.read_runs("models/beside/model.onnx") == "beside beside"
    )
    fleet.run_job("named", deployment={"name": "kept"})
    fleet.run_job("other-labels", data={"classes": list(range(10))})
    assert fleet.read_runs() == "first first"
    assert "replaces the deployed model (run first" in fleet.run_job("successor", fleet={"tags": ["pump"]})
    assert fleet.read_runs() == "first successor"
    assert fleet.read_runs("models/first/model.onnx") == "first first"

    for index in range(MAX_RECENT_JOB_COUNT):
        fleet.run_job(f"job{index}", rounds=1, data={"classes": list(range(10))})
    names = {path.name for path in (tmp_path / "a/models").iterdir()}
    assert names == {"kept", *(f"job{index}" for index in range(MAX_RECENT_JOB_COUNT))}
    assert fleet.read_runs() == "first successor"


def test_server_forgets_only_models_that_no_rollback_needs(tmp_path):
    fleet = DeploymentFleet(tmp_path, "a")
    names = {f"v{seed}" for seed in range(3)}
    for seed, name in enumerate(sorted(names)):
        fleet.run_job(name, rounds=1, seed=seed, deployment={"name": "model"})
    assert fleet.home.deployments.forget_runs(names, fleet.home.fleet.read_device_tags()) == {"v0"}
    assert len(list(fleet.home_path.glob("models/model-*"))) == 2
    roll_back_model(fleet.home_path, job="model")
    fleet.add_device("b")
    fleet.run_for()
    assert fleet.read_runs("models/model/model.onnx") == "v1 v1"


def test_server_deletes_the_blobs_that_only_forgotten_models_use(tmp_path):
    fleet = DeploymentFleet(tmp_path, "a")
    shared_path = tmp_path / "shared.npz"
    for index, seed in enumerate([0, 1, 1, 2]):
        np.savez(shared_path, x=np.random.default_rng(seed).random((1100, 64), "f4"), y=np.zeros(1100, int))
        fleet.run_job(f"v{index}", rounds=1, data={"shared": str(shared_path)}, deployment={"name": "model"})
    assert fleet.home.deployments.forget_runs({"v0", "v1"}, {}) == {"v0", "v1"}
    assert len(list(fleet.home_path.glob("models/blob-*"))) == 2
    roll_back_model(fleet.home_path)
    fleet.add_device("b")
    fleet.run_for()
    assert fleet.read_runs() == "v2 v2"


def test_prediction_follows_the_file(tmp_path):
    fleet = DeploymentFleet(tmp_path, "a")
    model = DeployedModel(tmp_path / "a")
    x, _ = make_blobs(9)
    assert not model.wait_for_change(0)
    with pytest.raises(FedgeError, match="no model"):
        model.predict(x)
    for name, rounds in (("v1", 1), ("v2", 2)):
        fleet.run_job(name, rounds=rounds)
        assert model.wait_for_change(0) and not model.wait_for_change(0)
        session = onnxruntime.InferenceSession(model.path)
        np.testing.assert_allclose(model.predict(x.tolist()), session.run(None, {"x": x})[0], atol=1e-6)
        metadata = session.get_modelmeta().custom_metadata_map
        assert metadata.items() >= {"job": name, "run": name, "round": str(rounds)}.items()
    with pytest.raises(FedgeError, match="shapes"):
        model.predict(x[:, :5])
    with pytest.raises(FedgeError, match="has the inputs"):
        model.predict(x, mask=x)


def test_live_fleet_rolls_back_to_the_model_of_release_0_1_0(fleet):
    copy_fixture(fleet, "finished")
    path = fleet.directory / "a/model.onnx"
    released_bytes = path.read_bytes()
    changes = []
    server = fleet.start_server("--set", "name=new", "--from", "home/runs/job", "--stay")
    broker_url = f"mqtt://{fleet.broker_arguments[1]}"
    for name in "bc":
        fleet.start_device(name, "--broker", broker_url)
    device = Device(
        fleet.directory / "a.invite",
        fleet.directory / "a.npz",
        fleet.directory / "a",
        broker=broker_url,
        on_model_change=lambda *change: changes.append(change),
    )
    thread = threading.Thread(target=device.run)
    thread.start()
    try:
        wait_until(lambda: changes)
        assert changes[0] == (path, read_model_label(path)) and changes[0][1].run == "new"
        assert "Restored run job" in fleet.run_fedge("rollback", "--home", "home")
        wait_until(lambda: changes[-1] == (path, None))
        assert path.read_bytes() == released_bytes
    finally:
        device.stop()
        thread.join()
    assert "Traceback" not in server.output


def test_device_that_never_held_the_model_of_release_0_1_0_fetches_it_in_a_rollback(tmp_path):
    released = FIXTURES / "finished"
    shutil.copytree(released / "home", tmp_path / "home")
    fleet = DeploymentFleet(tmp_path, "z")
    fleet.run_job("new", fleet={"names": ["z"]}, rounds=1, **MANUAL)
    deploy_model("new", fleet.home_path)
    fleet.run_for()
    assert fleet.read_runs() == "new"
    assert "Restored run job" in roll_back_model(fleet.home_path)
    fleet.run_for()
    assert fleet.read_runs() == "job"
    with np.load(released / "test.npz") as examples:
        x = examples["x"]
    expected = DeployedModel(released / "a").predict(x)
    np.testing.assert_allclose(DeployedModel(tmp_path / "z").predict(x), expected, atol=1e-5)


def test_wake_applies_a_rollback_before_it_declines_an_open_job(tmp_path):
    fleet = DeploymentFleet(tmp_path, "a")
    fleet.run_job("v1")
    fleet.run_job("v2", seed=2)
    device = fleet.devices["a"]
    device.start(wake_period_seconds=600)
    fleet.run_for()
    device.machine.announce_departure()
    device.perform_actions()
    device.stop()
    fleet.run_for()
    _, database = fleet.open_run("declined")
    roll_back_model(fleet.home_path)
    fleet.run_for()
    device.start({"secure_aggregation": True}, wake_period_seconds=600)
    fleet.run_until(lambda: "unable" in device.events)  # `fedge-client --once` exits at this event.
    assert fleet.read_runs() == "v1"
    database.close()


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can change a file's owner.")
def test_deployment_by_root_belongs_to_the_owner_of_the_home(tmp_path):
    fleet = DeploymentFleet(tmp_path, "a")
    fleet.run_job("v1", **MANUAL)
    for path in (fleet.home_path, *fleet.home_path.rglob("*")):
        os.chown(path, 12345, 12345)
    deploy_model("v1", fleet.home_path)
    assert {path.stat().st_uid for path in fleet.home_path.rglob("*")} == {12345}


def test_rollback_keeps_a_model_that_an_earlier_deployment_gave_its_job(tmp_path):
    fleet = DeploymentFleet(tmp_path, "a", is_single_job=False)
    first, second = fleet.open_run("first", rounds=1), fleet.open_run("second", rounds=3)
    assert "is unchanged" not in fleet.finish_run(*first)
    assert "STATE/model.onnx is unchanged" in fleet.finish_run(*second)
    deploy_model("second", fleet.home_path)
    fleet.run_for()
    assert fleet.read_runs() == "second"
    roll_back_model(fleet.home_path)
    fleet.run_for()
    assert fleet.read_runs() == "first" and fleet.read_runs("models/second/model.onnx") == "second"
