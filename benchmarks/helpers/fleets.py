"""Live fleets for the benchmarks: a server, its broker and its devices, as processes on loopback."""

import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from broker_server.load_test import harness
from broker_server.load_test.processes import CLIENT_COMMAND, SERVER_COMMAND, ProcessGroup, read_json_lines
from fedge.job import Job

TIMEOUT_SECONDS = 900


def find_free_port():
    """Return a loopback port that nothing is listening on."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def get_peak_memory_mib(process):
    """Return the peak resident memory of the running `process`, which must have no children."""
    assert len(list_process_tree(process)) == 1, "the peak would not include the child processes"
    return harness.get_peak_memory_mib(process.pid)


def list_process_tree(process):
    """Return `process` and its descendants as psutil processes, or [] if it has exited."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        return [root, *root.children(recursive=True)]
    return []


def kill_process_tree(process):
    """Kill `process` and all of its descendants, unless it has exited."""
    if process.poll() is None:
        for member in list_process_tree(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()


class BenchmarkProcesses(ProcessGroup):
    """Processes in a temporary directory. Both end with the context."""

    def __init__(self):
        temporary_directory = tempfile.TemporaryDirectory(prefix="fedge-bench-")
        super().__init__(Path(temporary_directory.name))
        self.enter_context(temporary_directory)

    def start_process(self, *command, **variables):
        """Start `command` with the environment `variables`, and return its process."""
        # An installed package has bytecode. Without it, every start would compile numpy or torch again.
        process = super().start_process(*command, variables={"PYTHONDONTWRITEBYTECODE": ""} | variables)
        self.callback(kill_process_tree, process)
        return process

    def wait_until(self, condition, poll_interval_seconds=0.01):
        """Return the first true result of `condition()`. Exit if a process fails or the timeout passes."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (result := condition()):
            for process in self.processes:
                if process.poll() or time.monotonic() > deadline:
                    raise SystemExit(f"{' '.join(process.args)} failed or timed out:\n{process.output}")
            time.sleep(poll_interval_seconds)
        return result

    def wait_for_exit(self, *processes):
        """Wait until all of `processes` have exited successfully."""
        self.wait_until(lambda: all(process.poll() == 0 for process in processes), poll_interval_seconds=0.1)


class BenchmarkFleet(BenchmarkProcesses):
    """A server with the embedded broker on `port`, and its devices."""

    def __init__(self):
        super().__init__()
        self.port = find_free_port()
        self.run_directory = None

    def start_server(self, job, names, *settings, stay=False):
        """Serve the `job` file with the overrides `settings`. Each round waits for all devices in `names`."""
        settings = [f"round.min_devices={len(names)}", *settings]
        self.run_directory = self.directory / "fedge-home/runs" / Job.load(job, settings).name
        arguments = [f"--set={setting}" for setting in settings]
        if stay:
            arguments.append("--stay")
        server = self.start_process(
            *SERVER_COMMAND, "serve", job, f"--listen=127.0.0.1:{self.port}", *arguments
        )
        self.wait_until(lambda: "Devices connect to" in server.output)
        self.wait_for_exit(self.start_process(*SERVER_COMMAND, "invite", *names))
        return server

    def start_device(self, name, data, *arguments):
        """Start the invited device `name` on the file `data`, and return its process."""
        return self.start_process(
            *CLIENT_COMMAND, f"{name}.invite", "--data", data, "--state", name, *arguments
        )

    def read_metrics(self):
        """Return the metrics of each finished round."""
        return read_json_lines(self.run_directory / "metrics.jsonl")
