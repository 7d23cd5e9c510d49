"""Runs apps that are written for Flower, with Flower's own classes, live and in the simulator."""

import numpy as np
import pytest

from broker_server import simulate
from fedge.errors import FedgeError
from fedge.model.plan import Plan
from tests.helpers.live_fleet import DIGITS_PLAN, make_blobs

pytest.importorskip("flwr")

# Each app adds (partition-id + 1) × shift × round to every weight, and reports partition-id + 1 examples.
APPS = """
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp


class Client(NumPyClient):
    def __init__(self, context):
        self.count = context.node_config["partition-id"] + 1
        self.shift = context.run_config["shift"]

    def fit(self, parameters, config):
        step = self.count * self.shift * config["server_round"]
        return [array + step for array in parameters], self.count, {"loss": 0.5}


def client_fn(context):
    return Client(context).to_client()


def require_learning_rate(message, context, call_next):
    assert message.content["config"]["lr"] == 0.1
    return call_next(message, context)


legacy_app = ClientApp(client_fn)
app = ClientApp(mods=[require_learning_rate])


@app.train()
def train(message, context):
    calls = context.state.metric_records.setdefault("calls", MetricRecord({"count": 0}))
    calls["count"] += 1
    assert calls["count"] == message.content["config"]["server-round"]
    count = context.node_config["partition-id"] + 1
    step = count * context.run_config["shift"] * calls["count"]
    items = reversed(list(message.content["arrays"].items()))
    arrays = ArrayRecord({name: Array(array.numpy() + step) for name, array in items})
    metrics = MetricRecord({"train_loss": 0.5, "num-examples": count})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


uncounted_app = ClientApp()


@uncounted_app.train()
def train_without_count(message, context):
    return Message(RecordDict({"arrays": message.content["arrays"]}), reply_to=message)
"""
JOB = {"rounds": 2, "compression": {"codec": "none"}}
EXPECTED_SHIFT = 0.001 * (1 + 2) * (1 * 1 + 2 * 2) / 3


@pytest.fixture(autouse=True)
def write_app(tmp_path, monkeypatch):
    (tmp_path / "client_app.py").write_text(APPS)
    (tmp_path / "pyproject.toml").write_text("[tool.flwr.app.config]\nshift = 0.001\n")
    monkeypatch.chdir(tmp_path)


def run_simulation(name):
    job = JOB | {"model": {"source": str(DIGITS_PLAN)}}
    return simulate(job, data=[make_blobs(0), make_blobs(1)], trainer=f"client_app.py:{name}")


def assert_model_is_shifted(state_dict):
    plan, initial_weights = Plan.load(DIGITS_PLAN)
    shift = plan.flatten_state_dict(state_dict) - initial_weights
    np.testing.assert_allclose(shift, EXPECTED_SHIFT, atol=1e-6)


@pytest.mark.parametrize("name", ["client_fn", "legacy_app", "app"])
def test_simulated_app_gets_its_context_and_the_round(name):
    assert_model_is_shifted(run_simulation(name).model)


def test_reply_without_an_example_count_is_an_error(caplog):
    with pytest.raises(FedgeError):
        run_simulation("uncounted_app")
    assert '"num-examples"' in caplog.text


def test_live_devices_run_both_kinds_of_app(fleet):
    fleet.write_job(**JOB)
    server = fleet.start_server()
    fleet.invite_devices("app", "legacy_app")
    for index, name in enumerate(["app", "legacy_app"]):
        fleet.write_data(name, *make_blobs(index))
        fleet.start_device(name, "--trainer", f"client_app:{name}", "--node-config", f"partition-id={index}")
    server.assert_exit_code()
    assert_model_is_shifted(fleet.read_model())
