"""Starts real server and device processes for tests."""

import json
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

from broker_server.load_test import processes
from broker_server.load_test.processes import CLIENT_COMMAND, SERVER_COMMAND, ProcessGroup, read_json_lines

DIGITS_PLAN = Path(__file__).parents[2] / "broker_server/demo/digits.plan"


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition was not met within the timeout"
        time.sleep(0.01)
    return result


def format_toml(job):
    def format_keys(table):
        return [f"{key} = {json.dumps(value)}" for key, value in table.items() if not isinstance(value, dict)]

    tables = [[f"[{name}]", *format_keys(table)] for name, table in job.items() if isinstance(table, dict)]
    return "\n".join([*format_keys(job), *(line for table in tables for line in table)]) + "\n"


def make_blobs(seed, count=60):
    """Return `count` examples for the demo's plan, in ten classes around fixed centers."""
    rng = np.random.default_rng(seed)
    y = rng.integers(10, size=count)
    centers = np.random.default_rng(2**20).random((10, 64))
    return (centers[y] + rng.normal(0, 0.3, (count, 64))).astype(np.float32), y


class LoggedProcess(processes.LoggedProcess):
    """A child process with assertions on its output."""

    def wait_for_output(self, text):
        wait_until(lambda: text in self.output or self.poll() is not None)
        assert text in self.output, self.output

    def assert_exit_code(self, code=0, seconds=120):
        assert self.wait(seconds) == code, self.output
        assert "Traceback" not in self.output, self.output
        return self.output


class LiveFleet(ProcessGroup):
    """A directory with a job, a server home, and each device's invite, data and state."""

    process_class = LoggedProcess

    def __init__(self, directory, broker_arguments=("--listen", "127.0.0.1:0")):
        super().__init__(Path(directory))
        self.directory.mkdir(parents=True, exist_ok=True)
        self.broker_arguments = broker_arguments
        self.name = "job"

    def run_fedge(self, *arguments, code=0):
        return self.start_process(*SERVER_COMMAND, *arguments).assert_exit_code(code)

    def write_job(self, **job):
        job = {"name": "job", "model": {"source": str(DIGITS_PLAN)}} | job
        self.name = job["name"]
        (self.directory / "job.toml").write_text(format_toml(job))

    def start_server(self, *arguments, prefix=(), wait=True):
        server = self.start_process(
            *prefix,
            *SERVER_COMMAND,
            "serve",
            "job.toml",
            "--home",
            "home",
            "--page=off",  # This saves a process. A later --page overrides it.
            *self.broker_arguments,
            *arguments,
        )
        if wait:
            server.wait_for_output("Devices connect to")
        return server

    def invite_devices(self, *arguments):
        return self.run_fedge("invite", *arguments, "--home", "home")

    def write_data(self, name, x, y):
        np.savez(self.directory / f"{name}.npz", x=x, **({} if y is None else {"y": y}))

    def start_device(
        self, name, *arguments, invite=None, client=CLIENT_COMMAND, exit_arguments=("--exit-when-done",)
    ):
        files = [f"{invite or name}.invite", "--data", f"{name}.npz", "--state", name]
        return self.start_process(*client, *files, *exit_arguments, *arguments)

    def run_job(self, data, *arguments):
        """Run the job to its end on the devices in `data`, and return the server's output."""
        server = self.start_server(*arguments)
        for name, (x, y) in data.items():
            self.write_data(name, x, y)
        self.invite_devices(*data)
        for device in [self.start_device(name) for name in data]:
            device.assert_exit_code()
        return server.assert_exit_code()

    @property
    def run_directory(self):
        return self.directory / "home/runs" / self.name

    def read_model(self):
        return safetensors.numpy.load_file(self.run_directory / "model.safetensors")

    def read_metrics(self, file="metrics.jsonl"):
        return read_json_lines(self.run_directory / file)
