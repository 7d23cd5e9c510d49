"""The reported traffic agrees with a relay that counts the bytes at the socket."""

import json
import signal

import pytest

from benchmarks.helpers.shaping_relay import ShapingRelay
from broker_server.simulator.simulation import simulate
from fedge.protocol.invite import Invite
from tests.helpers.live_fleet import make_blobs


def read_reported_traffic(fleet):
    run = json.loads(fleet.run_fedge("status", "--home", "home", "--json"))["run"]
    return run["bytes_up"], run["bytes_down"]


def test_status_and_simulation_count_the_bytes_at_the_socket(fleet):
    data = {name: make_blobs(seed) for seed, name in enumerate("ab")}
    fleet.write_job(rounds=5, round={"min_devices": 2})
    server = fleet.start_server("--stay")
    for name in "abc":
        fleet.write_data(name, *data.get(name, data["a"]))
    fleet.invite_devices(*data)
    port = int(Invite.load(fleet.directory / "a.invite").address.rpartition(":")[2])
    with ShapingRelay(port) as relay:
        for device in [fleet.start_device(name, "--broker", relay.url) for name in data]:
            device.assert_exit_code()
    bytes_up, bytes_down = relay.bytes_up, relay.bytes_down
    result = simulate(fleet.directory / "job.toml", data=data)
    # A simulation lacks the departure of each device, and any retry that a slow machine causes.
    assert result.bytes_up + result.bytes_down == pytest.approx(bytes_up + bytes_down, rel=0.05)

    fleet.invite_devices("c")  # This device gets only the final model, after the job has ended.
    with ShapingRelay(port) as relay:
        fleet.start_device("c", "--broker", relay.url).assert_exit_code()
    server.send_signal(signal.SIGTERM)
    server.wait(30)
    expected = bytes_up + relay.bytes_up, bytes_down + relay.bytes_down
    assert read_reported_traffic(fleet) == pytest.approx(expected, rel=0.02)
