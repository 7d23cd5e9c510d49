"""The model and the lineage from which a recurring job's run starts."""

import shutil
from contextlib import closing, contextmanager

import numpy as np
import pytest

from broker_server import list_jobs, roll_back_model, submit_job
from broker_server.run.initialization import read_run_model
from tests.broker_server.jobs.test_queue import QueueServer, make_job
from tests.helpers.deployment_fleet import DeploymentFleet


@pytest.fixture
def fleet(tmp_path):
    return DeploymentFleet(tmp_path, "ab", is_single_job=False)


def read_weights(fleet, run_name):
    return read_run_model(fleet.home.get_run_directory(run_name)).weights


@contextmanager
def open_recurring_run(fleet, name, /, **tables):
    submit_job(make_job(name, **tables), fleet.home_path, every=1000)
    with closing(QueueServer(fleet.home_path)) as server:
        server.run_until_states(**{name: "running"})
        yield server.get_runs()[name]


@pytest.mark.parametrize(("other_names", "expected_run"), [(["b"], "own"), (["a", "b"], "other")])
def test_shared_deployment_name_counts_only_on_the_devices_of_the_job(fleet, other_names, expected_run):
    tables = {"fleet": {"names": ["a"]}, "deployment": {"name": "shared"}}
    fleet.run_job("own", **tables)
    fleet.run_job("other", **tables | {"fleet": {"names": other_names}})
    with open_recurring_run(fleet, "own", **tables) as run:
        np.testing.assert_array_equal(run.read_weights(), read_weights(fleet, expected_run))


def test_run_starts_from_the_restored_model_of_an_extended_run(fleet):
    fleet.run_job("job")
    expected = read_weights(fleet, "job")
    fleet.run_job("job", rounds=3)
    roll_back_model(fleet.home_path)
    with open_recurring_run(fleet, "job") as run:
        np.testing.assert_array_equal(run.read_weights(), expected)


def test_run_fails_if_the_deployed_run_has_been_replaced(fleet):
    fleet.run_job("job")
    shutil.rmtree(fleet.home.get_run_directory("job"))
    fleet.run_job("job", deployment={"automatic": False})
    submit_job(make_job("job"), fleet.home_path, every=1000)
    with closing(QueueServer(fleet.home_path)) as server:
        server.run_until_states(job="scheduled")
    assert "now holds another run" in list_jobs(fleet.home_path)[0].reason


def test_epsilon_includes_earlier_runs_before_any_is_deployed(fleet):
    privacy = {"unit": "device", "epsilon": 1000, "noise": "central"}
    tables = {"rounds": 1, "privacy": privacy, "deployment": {"automatic": False}}
    fleet.run_job("job", **tables)
    fleet.home.get_run_directory("job").rename(fleet.home.get_run_directory("job@0001"))
    spent_epsilon = fleet.read_last_metrics("job@0001")["epsilon"]
    assert spent_epsilon > 0
    with open_recurring_run(fleet, "job", **tables) as run:
        assert run.inherited_privacy.epsilon == pytest.approx(spent_epsilon)
