"""Control of one process of the system's Mosquitto."""

import os
import re
import resource
import select
import shutil
import signal
import subprocess
import time
from pathlib import Path

from fedge.errors import FedgeError

CONFIG_FILE = "mosquitto.conf"
START_TIMEOUT_SECONDS = 20.0
RELOAD_TIMEOUT_SECONDS = 20.0
MAX_FILE_DESCRIPTORS = 1 << 17  # Each device needs one, and the usual soft limit is 1,024.
# This follows the listeners and the signal handlers. Version 2.1 logs "running mosquitto as user" earlier.
READY_PATTERN = re.compile(rb"mosquitto version \S+ running")
_RELOAD_PATTERN = re.compile(rb"Reloading config")

# The shell replaces itself with Mosquitto. A background subshell kills the process group when standard
# input closes, which happens even if the server is killed.
_LAUNCH_SCRIPT = 'exec 3<&0; (read -r _ <&3; kill -9 0) >/dev/null 2>&1 & ulimit -Sn "$1"; shift; exec "$@"'


def find_mosquitto() -> str:
    """Return the path of the `mosquitto` executable. Raise `FedgeError` if it is not installed."""
    directories = [*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin"]
    executable = shutil.which("mosquitto", path=os.pathsep.join(directories))
    if not executable:
        raise FedgeError(
            "Listening on a network needs Mosquitto 2, which isn't installed. Install it "
            "(sudo apt install mosquitto, or brew install mosquitto), or name another broker with --broker."
        )
    return executable


class MosquittoProcess:
    """A Mosquitto child process.

    It is not thread-safe. Its owner must call `read_log` often enough to keep the output pipe from filling.
    """

    def __init__(self, executable: str, config_directory: Path) -> None:
        """Start `executable` in `config_directory`, and wait until it runs. Raise `FedgeError` on failure."""
        descriptor_limit = MAX_FILE_DESCRIPTORS
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if hard_limit != resource.RLIM_INFINITY:
            descriptor_limit = min(descriptor_limit, hard_limit)
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _LAUNCH_SCRIPT, "sh", str(descriptor_limit), executable, "-c", CONFIG_FILE],
            # With relative paths, Mosquitto's user needs no permission on the parent directories.
            cwd=config_directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert self._process.stdout
        self._output_pipe = self._process.stdout
        self._log_tail = b""
        self.pid = self._process.pid
        self.is_alive = True
        if not self._wait_for_output(READY_PATTERN, START_TIMEOUT_SECONDS):
            self.stop()
            output = self._log_tail.decode(errors="replace")[-600:]
            raise FedgeError(f"Mosquitto didn't start. Its output was:\n{output}")

    def read_log(self, timeout: float = 0) -> bool:
        """Read pending output, waiting up to `timeout` seconds, and return whether there was any."""
        if not self.is_alive:
            return False
        poller = select.poll()
        poller.register(self._output_pipe, select.POLLIN)
        if not poller.poll(timeout * 1000):
            return False
        output = os.read(self._output_pipe.fileno(), 1 << 16)
        self._log_tail = self._log_tail[-4096:] + output
        self.is_alive = bool(output)
        return self.is_alive

    def reload_config(self) -> None:
        """Send SIGHUP, and return once Mosquitto has begun to reload its files. Stop it on a timeout.

        Mosquitto ignores a signal during a reload, so the signal is repeated until the log confirms it.
        """
        while self.read_log():
            pass
        self._log_tail = b""
        deadline = time.monotonic() + RELOAD_TIMEOUT_SECONDS
        while self.is_alive and time.monotonic() < deadline:
            self._process.send_signal(signal.SIGHUP)
            if self._wait_for_output(_RELOAD_PATTERN, 0.02):
                return
        self.stop()

    def stop(self) -> None:
        """Kill the process by closing its standard input, and wait for it to exit."""
        self.is_alive = False
        if not self._output_pipe.closed:
            self._process.communicate()

    def _wait_for_output(self, expected: re.Pattern[bytes], timeout: float) -> bool:
        """Return whether `expected` appears in the log within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while not expected.search(self._log_tail):
            remaining_seconds = deadline - time.monotonic()
            if not self.is_alive or remaining_seconds <= 0:
                return False
            self.read_log(remaining_seconds)
        return True
