"""Only fixed reason codes leave a device. The details stay in its log."""

import json
import logging
import pickle
import sys
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

import broker_server
from broker_server.cluster.collector_actor import _WarningForwarder
from broker_server.cluster.messages import CollectorReport
from broker_server.collector import sessions
from broker_server.monitoring.snapshot_writer import LogRecorder
from edge_client import gates
from edge_client.failures import CodedError
from edge_client.privacy.policy import Policy
from edge_client.protocol.state_store import OutboxEntry
from edge_client.resources.traffic_budget import MonthlyBudget
from fedge import _core
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.protocol.envelope import SEALED_TAG, Topics
from fedge.protocol.messages import CheckIn, JobStatus, Request, TaskResult
from fedge.protocol.reasons import ReasonCode
from tests.helpers.fault_simulation import create_simulation
from tests.helpers.live_fleet import CLIENT_COMMAND, DIGITS_PLAN, make_blobs, wait_until

SECRET = "patient4711"

# The real server, which also records each decrypted message before parsing it.
RECORDING_SERVER = """
import runpy
from fedge.protocol import envelope

parse_message = envelope.parse_message

def record_and_parse(data, message_type):
    with open("received.bin", "ab") as file:
        file.write(data)
    return parse_message(data, message_type)

envelope.parse_message = record_and_parse
runpy.run_module("broker_server", run_name="__main__")
"""

PLUGINS = f"""
from fedge.errors import FedgeError

def raise_fedge_error():
    raise FedgeError("{SECRET}")

def raise_key_error():
    raise KeyError("{SECRET}")

class FailingTrainer:
    error = FedgeError

    def gradients(self, state, x, y):
        raise self.error("{SECRET}")

class OversizedTrainer(FailingTrainer):
    error = MemoryError
"""

# The Python API, which takes custom gates and does not check that the data exists before it connects.
API_CLIENT = f"""
import logging, sys
from edge_client import Device

logging.basicConfig(level=logging.INFO)
gates = [lambda: "in use by {SECRET}"] if sys.argv[1] == "gate.invite" else []
Device(sys.argv[1], "{SECRET}.csv", sys.argv[5], gates=gates).run()
"""

FAILURES = {
    "load": (["--trainer", "plugins.py:raise_fedge_error"], ReasonCode.TRAINER_LOAD_FAILED),
    "path": (["--trainer", f"{SECRET}/trainer.py:make"], ReasonCode.TRAINER_LOAD_FAILED),
    "step": (["--trainer", "plugins.py:FailingTrainer"], ReasonCode.TRAINER_FAILED),
    "memory": (["--trainer", "plugins.py:OversizedTrainer"], ReasonCode.OUT_OF_MEMORY),
    "loader": (["--data", "plugins.py:raise_key_error"], ReasonCode.DATA_LOADER_FAILED),
    "shape": (["--data", f"{SECRET}.npz"], ReasonCode.DATA_MISMATCH),
    "missing": ([], ReasonCode.DATA_NOT_FOUND),
    "policy": (["--policy", "policy.toml"], ReasonCode.POLICY_DIFFERENTIAL_PRIVACY),
    "gate": ([], ReasonCode.CUSTOM_GATE_CLOSED),
}


def build_client_config(privacy):
    return Job.load({"privacy": privacy}).make_client_config(b"")


def test_server_receives_and_stores_no_detail_of_any_failure(fleet):
    fleet.write_job(rounds=1, round={"deadline": 2, "min_devices": 1})
    (fleet.directory / "plugins.py").write_text(PLUGINS)
    (fleet.directory / "policy.toml").write_text("epsilon = 1.23456")
    fleet.write_data(SECRET, np.zeros((5, 3)), np.zeros(5, int))
    arguments = ["serve", "job.toml", "--home", "home", *fleet.broker_arguments]
    server = fleet.start_process(sys.executable, "-c", RECORDING_SERVER, *arguments)
    server.wait_for_output("Devices connect to")
    fleet.invite_devices(*FAILURES, "healthy")
    for name, (options, code) in FAILURES.items():
        fleet.write_data(name, *make_blobs(0))
        client = CLIENT_COMMAND if options else [sys.executable, "-c", API_CLIENT]
        device = fleet.start_device(name, *options, exit_arguments=(), client=client)
        device.wait_for_output("1.23456" if name == "policy" else SECRET)
        expected = [f"{name} sits out: {code.description}", f"update of {name}: {code.description}"]
        wait_until(lambda expected=expected: any(line in server.output for line in expected), 30)

    def has_all_descriptions_in_status():
        devices = json.loads(fleet.run_fedge("status", "--home", "home", "--json"))["devices"]
        reasons = {device["name"]: device["reason"] for device in devices}
        return all(code.description in reasons[name] for name, (_, code) in FAILURES.items())

    wait_until(has_all_descriptions_in_status, 30)
    for process in fleet.processes[1:]:
        process.kill()
    fleet.write_data("healthy", *make_blobs(1))
    fleet.start_device("healthy").assert_exit_code()
    server.kill()
    server.wait()

    received = (fleet.directory / "received.bin").read_bytes()
    assert all(code.encode() in received for _, code in FAILURES.values())
    stored = [path.read_bytes() for path in (fleet.directory / "home").rglob("*") if path.is_file()]
    for content in [received, server.output.encode(), *stored]:
        for detail in (SECRET, "1.23456", "plugins.py"):
            assert detail.encode() not in content


def test_messages_cannot_hold_free_text():
    update = TaskResult(b"run", 1, 0, memoryview(b""))
    for message in (
        CheckIn(pause_code=SECRET),
        replace(JobStatus(b"run", b"job"), reason_code=f"it has no examples of {SECRET}"),
        replace(update, failure=SECRET),
    ):
        assert SECRET.encode() not in msgspec.msgpack.encode(message)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("its privacy budget is spent: it has had the 2 rounds", ReasonCode.PRIVACY_BUDGET_SPENT),
        ("its data does not fit the job; its log says where", ReasonCode.DATA_MISMATCH),
        (f"There is no file {SECRET}.", ReasonCode.UNKNOWN),
        ("code_of_a_later_release", ReasonCode.UNKNOWN),
        ("", ReasonCode.NONE),
    ],
)
def test_server_decodes_reasons_of_other_releases(text, expected):
    encoded = msgspec.msgpack.encode([1, [[b"", b"", b"", 0, text]], text])
    check_in = msgspec.msgpack.decode(encoded, type=Request)
    assert check_in.pause_code is check_in.jobs[0].reason_code is expected


def test_free_text_in_a_released_outbox_is_not_sent():
    simulation = create_simulation("a", rounds=1)
    device = simulation.devices["a"]

    simulation.run_until(
        lambda: "a" in simulation.coordinator.participants.selected if simulation.server else False
    )
    stage = simulation.coordinator.stage
    update = msgspec.msgpack.encode([stage.run_id, stage.number, 0, b"", {}, f"no cell {SECRET}"])
    outbox = msgspec.msgpack.encode(OutboxEntry(stage.run_id, stage.number, update))
    store = device.machine.store
    key = store.identity.key
    identity = msgspec.to_builtins(store.identity, builtin_types=[bytes]) | {"version": 1}
    del identity["spending_records"]
    store.disk.write("identity", msgspec.msgpack.encode(identity))
    store.disk.write("outbox", outbox)
    device.kill(1)
    simulation.run_until(lambda: simulation.coordinator.participants.refused, 100)

    assert simulation.coordinator.participants.refused == {"a": ReasonCode.UNKNOWN.description}
    sealed = [
        data for topic, data in simulation.published_messages if "/up/" in topic and data[:1] == SEALED_TAG
    ]
    received = b"".join(_core.unseal(key, SEALED_TAG + b"Up", data[1:]) for data in sealed)
    assert b"unknown" in received and SECRET.encode() not in received


@pytest.mark.parametrize(
    ("policy", "privacy", "expected"),
    [
        ({"secure_aggregation": True}, {}, ReasonCode.POLICY_SECURE_AGGREGATION),
        ({"jobs": ["0" * 64]}, {}, ReasonCode.POLICY_JOB_UNAPPROVED),
        ({"epsilon": 3}, {}, ReasonCode.POLICY_DIFFERENTIAL_PRIVACY),
        ({"epsilon": 3}, {"unit": "example", "epsilon": 4}, ReasonCode.POLICY_EPSILON),
        ({"epsilon": 3, "unit": "device"}, {"unit": "example", "epsilon": 3}, ReasonCode.POLICY_UNIT),
        (
            {"epsilon": 3},
            {"unit": "device", "epsilon": 3, "noise": "central"},
            ReasonCode.POLICY_CENTRAL_NOISE,
        ),
    ],
)
def test_each_policy_refusal_has_its_code(policy, privacy, expected):
    assert Policy.load(policy).check_job(build_client_config(privacy), b"").code is expected


def test_device_declines_settings_that_overstate_privacy():
    example_level = build_client_config({"unit": "example", "epsilon": 3})
    central = build_client_config({"unit": "device", "epsilon": 3, "noise": "central"})
    assert not Policy().check_job(example_level, b"") and not Policy().check_job(central, b"")
    overlapping = replace(example_level, data=replace(example_level.data, window=50, stride=25))
    for job_config in (overlapping, replace(central, codec="entropy")):
        assert Policy().check_job(job_config, b"").code is ReasonCode.PRIVACY_INCONSISTENT


def test_each_gate_has_its_code(tmp_path, monkeypatch):
    files = {
        "power_supply/BAT0/type": "Battery",
        "power_supply/BAT0/status": "Discharging",
        "power_supply/BAT0/capacity": "10",
        "thermal/thermal_zone0/temp": "90000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(gates, "SYSFS", tmp_path)
    monkeypatch.setattr(gates, "_query_metered_state", lambda: "1")
    closed_gates = {
        ReasonCode.NOT_CHARGING: gates.create_charging_gate(),
        ReasonCode.BATTERY_LOW: gates.create_battery_gate(50),
        ReasonCode.TEMPERATURE_HIGH: gates.create_temperature_gate(70),
        ReasonCode.LINK_METERED: gates.create_unmetered_gate(),
        ReasonCode.OUTSIDE_HOURS: gates.create_hours_gate("9-17", lambda: SimpleNamespace(hour=3, minute=0)),
        ReasonCode.MONTHLY_BUDGET_SPENT: MonthlyBudget(tmp_path / "budget", 0),
    }
    assert [gate().code for gate in closed_gates.values()] == list(closed_gates)


def test_simulator_shows_the_detailed_error(caplog):
    class FailingTrainer:
        def gradients(self, state, x, y):
            raise KeyError(SECRET)

    def fail_to_load():
        raise FedgeError(SECRET)

    job = {"model": {"source": str(DIGITS_PLAN)}}
    data = [make_blobs(0), make_blobs(1)]
    with pytest.raises(FedgeError, match=SECRET):
        broker_server.simulate(job, data=data, trainer=fail_to_load)
    with pytest.raises(FedgeError, match="its trainer failed"):
        broker_server.simulate(job, data=data, trainer=FailingTrainer)
    assert SECRET in caplog.text


def test_coded_error_survives_the_transfer_from_a_simulation_worker():
    error = pickle.loads(pickle.dumps(CodedError(SECRET, ReasonCode.DIVERGED)))
    assert (str(error), error.code) == (SECRET, ReasonCode.DIVERGED)


def test_rejections_are_typed_events_that_ignore_the_log_text(monkeypatch):
    recorder = LogRecorder(None)
    shard_collector = SimpleNamespace(report=CollectorReport())
    monkeypatch.setattr(sessions.log, "handlers", [recorder, _WarningForwarder(shard_collector)])
    sessions.log.log(logging.WARNING, "Refused a message from %r: %s", "other", "text only")
    sessions.SessionTable(lambda name: None, Topics("fedge/x"), 1).open_request("fedge/x/up/0/pi", b"\x11", 0)

    reason = f"it has not enrolled. {sessions.UNKNOWN_KEY_HINT}."
    assert {name: rejection.reason for name, rejection in recorder.rejected_messages.items()} == {
        "pi": reason
    }
    assert shard_collector.report.warnings[-1].rejection == sessions.Rejection("pi", reason)


def test_recorder_evicts_the_least_recent_rejection(monkeypatch):
    monkeypatch.setattr("broker_server.monitoring.snapshot_writer.MAX_REJECTED_MESSAGES", 2)
    recorder = LogRecorder(None)
    for name in ("a", "b", "a", "c"):
        rejection = sessions.Rejection(name, "it has not enrolled.")
        recorder.emit(logging.makeLogRecord({"levelno": logging.WARNING, "rejection": rejection}))
    assert list(recorder.rejected_messages) == ["a", "c"]
