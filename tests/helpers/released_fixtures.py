"""Opens the server homes and device states that a release has written."""

import shutil
import socket
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures/0.1.0"


def copy_fixture(fleet, kind):
    """Copy a fixture to the fleet's directory, and select a free port in place of the recorded one."""
    shutil.copytree(FIXTURES / kind, fleet.directory, dirs_exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fleet.broker_arguments = "--listen", f"127.0.0.1:{listener.getsockname()[1]}"


def finish_run(fleet):
    """Run the copied fixture's server and devices until they exit, and return the server's output."""
    server = fleet.start_server()
    broker_url = f"mqtt://{fleet.broker_arguments[1]}"
    devices = [fleet.start_device(name, "--broker", broker_url) for name in "abc"]
    for device in devices:
        device.assert_exit_code()
    return server.assert_exit_code()
