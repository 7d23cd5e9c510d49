"""Tests of `fedge-client --check`."""

import json
import re

from tests.helpers.brokers import Mosquitto
from tests.helpers.live_fleet import LiveFleet, make_blobs


def run_diagnostics(fleet, name="a", exit_code=1):
    """Run --check for the device `name`. Return its last (status, check) pair and its output."""
    output = fleet.start_device(name, exit_arguments=["--check"]).assert_exit_code(exit_code)
    return re.findall(r"^(ok|FAILED) +(\w+)", output, re.M)[-1], output


def edit_invite(fleet, name, **changes):
    """Apply `changes` to the invite of `name`, and remove its checksum."""
    path = fleet.directory / f"{name}.invite"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes | {"checksum": None}))


def test_each_fault_fails_the_matching_check(fleet):
    fleet.write_job(rounds=1, round={"devices": 1})
    server = fleet.start_server()
    fleet.invite_devices("a", "truncated", "revoked", "tls")
    x, y = make_blobs(0)
    fleet.write_data("a", x[:, :5], y)
    last_result, output = run_diagnostics(fleet)
    assert last_result == ("FAILED", "data") and "shape" in output
    fleet.write_data("a", x, y)
    assert run_diagnostics(fleet, exit_code=0)[0] == ("ok", "data")
    assert not fleet.read_metrics()

    (fleet.directory / "truncated.invite").write_text("{")
    assert run_diagnostics(fleet, "truncated")[0] == ("FAILED", "invite")
    fleet.run_fedge("revoke", "revoked", "--home", "home")
    assert run_diagnostics(fleet, "revoked")[0] == ("FAILED", "invite")
    edit_invite(fleet, "tls", address=re.search(r"mqtt://\S+", server.output)[0].replace("mqtt", "mqtts"))
    assert run_diagnostics(fleet, "tls")[0] == ("FAILED", "TLS")

    fleet.start_device("a").assert_exit_code()
    server.assert_exit_code()
    assert run_diagnostics(fleet)[0] == ("FAILED", "broker")


def test_broker_without_server_fails_the_server_check(tmp_path):
    with Mosquitto(tmp_path) as broker, LiveFleet(tmp_path) as fleet:
        fleet.invite_devices("a", "--address", broker.url)
        last_result, output = run_diagnostics(fleet)
    assert last_result == ("FAILED", "server") and "fedge serve" in output
