"""A device's version and error text: when they are sent, and what the server's status makes of them."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

from broker_server.monitoring.snapshot_writer import SnapshotWriter
from broker_server.monitoring.status_reader import StatusReader
from edge_client.protocol import device_reporter
from fedge.protocol.messages import ReportingCheckIn
from fedge.version import VERSION
from tests.helpers.deployment_fleet import DeploymentFleet
from tests.helpers.fault_simulation import create_simulation
from tests.helpers.live_fleet import make_blobs
from tests.helpers.synthetic_home import NO_DASHBOARD


def read_status(fleet):
    with SnapshotWriter(fleet.home_path, NO_DASHBOARD) as writer:
        writer.update_snapshot(fleet.server)
    with StatusReader(fleet.home_path) as reader:
        return reader.read_status()


def test_version_is_that_of_the_build():
    manifest = tomllib.loads((Path(__file__).parents[2] / "Cargo.toml").read_text())
    assert manifest["workspace"]["package"]["version"] == VERSION


def test_version_is_sent_only_when_the_server_lacks_it(monkeypatch):
    simulation = create_simulation("a", rounds=5)
    device = simulation.devices["a"]

    def count_reports(seconds=100):
        simulation.published_messages.clear()
        simulation.run_for(seconds)
        messages = [simulation.decode_message(*message) for message in simulation.published_messages]
        return sum(isinstance(message, ReportingCheckIn) for message in messages)

    assert count_reports() == 1 and simulation.coordinator.is_done
    assert count_reports(3000) == 0
    device.kill(1)
    assert count_reports() == 0
    simulation.kill_server(1)
    assert count_reports(1000) == 1
    monkeypatch.setattr(device_reporter, "VERSION", "9.0")
    device.kill(1)
    assert count_reports() == 1 and simulation.server.sessions.reports["a"].version == "9.0"


@pytest.mark.parametrize("shares_errors", [False, True])
def test_failed_task_shows_its_error_only_by_policy(tmp_path, shares_errors):
    fleet = DeploymentFleet(tmp_path, "")
    x, y = make_blobs(0)
    policy = {"share_errors": True} if shares_errors else None
    device = fleet.add_device("a", (np.float32(1e30) * x, y), policy=policy)
    fleet.run_for()
    (summary,) = read_status(fleet).devices
    assert (summary.state, summary.version) == ("ready", VERSION)

    fleet.add_device("b").stop()  # The run waits for this device, instead of failing.
    coordinator, _ = fleet.open_run("job", training={"learning_rate": 1e10, "epochs": 3})
    fleet.run_until(lambda: coordinator.participants.last_refused)
    fleet.run_for(1)
    summary = read_status(fleet).devices[0]
    assert (summary.state, summary.reason_code) == ("refused", "diverged")
    assert bool(summary.error) == bool(fleet.server.sessions.reports["a"].error) == shares_errors

    device.start()  # Its owner has withdrawn the permission.
    fleet.run_for(1)
    assert not read_status(fleet).devices[0].error
    assert "NaN" not in repr(fleet.server.sessions.reports)


def test_long_gate_message_is_cut_to_one_line(tmp_path):
    fleet = DeploymentFleet(tmp_path, "")
    device = fleet.add_device("a", policy={"share_errors": True})
    fleet.run_for()
    device.machine.set_paused("door\x1b[2J\nopen " + "x" * 10_000, fleet.now)
    fleet.run_for()
    (summary,) = read_status(fleet).devices
    assert (summary.state, summary.reason_code) == ("paused", "custom_gate_closed")
    assert summary.error.startswith("door [2J open x") and len(summary.error) == 500
