"""Starts servers and devices as child processes, for the load test, the benchmarks and the tests."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

SERVER_COMMAND = [sys.executable, "-m", "broker_server"]
CLIENT_COMMAND = [sys.executable, "-m", "edge_client"]


class LoggedProcess(subprocess.Popen[bytes]):
    """A child process whose standard output and error go to a log file."""

    def __init__(self, command: list[object], log_path: Path, **options: Any) -> None:
        """Start `command`. `options` are passed to `subprocess.Popen`."""
        self.log_path = log_path
        with log_path.open("w") as log_file:
            super().__init__([str(word) for word in command], stdout=log_file, stderr=log_file, **options)

    @property
    def output(self) -> str:
        """Everything that the process has written so far."""
        return self.log_path.read_text()

    def kill_and_wait(self) -> None:
        """Send SIGKILL if the process is running, and wait for it to exit."""
        self.kill()
        self.wait()


class ProcessGroup(ExitStack):
    """A context manager that starts processes in one directory, and kills them on exit."""

    process_class = LoggedProcess

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory
        self.processes: list[LoggedProcess] = []

    def start_process(
        self, *command: object, variables: Mapping[str, str] = {}, **options: Any
    ) -> LoggedProcess:
        """Start `command` with the extra environment `variables`. `options` are passed to `Popen`."""
        # The user's own broker must not replace the one that the caller has set up.
        environment = {name: value for name, value in os.environ.items() if name != "FEDGE_BROKER"}
        options = {"cwd": self.directory, "env": environment | dict(variables)} | options
        log_path = self.directory / f"log-{len(self.processes)}.txt"
        process = self.process_class(list(command), log_path, **options)
        self.processes.append(process)
        self.callback(process.kill_and_wait)
        return process


def read_json_lines(path: Path) -> list[Any]:
    """Return the complete lines of the JSON Lines file at `path`, or [] if it does not exist yet."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]
