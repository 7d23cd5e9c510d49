"""The load test's processes: a broker, `fedge serve` and a load generator, in a temporary directory."""

import getpass
import math
import os
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from broker_server.brokers import ports
from broker_server.brokers.embedded import EmbeddedBroker
from broker_server.brokers.mosquitto import COMMON_SETTINGS
from broker_server.brokers.mosquitto_process import CONFIG_FILE, MosquittoProcess, find_mosquitto
from broker_server.fleet.home_directory import HomeDirectory
from broker_server.fleet.registry import BrokerEndpoint
from broker_server.load_test.load_generator import LoadGenerator
from broker_server.load_test.processes import SERVER_COMMAND, ProcessGroup
from broker_server.run.output_files import METRICS_FILE
from fedge.address import Address
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.model.input_spec import TensorSpec
from fedge.model.layout import TensorInfo
from fedge.model.plan import Plan

PROGRESS_TIMEOUT_SECONDS = 90.0  # The test fails if no round finishes within this time.
POLL_INTERVAL_SECONDS = 0.002
_JOB_TEMPLATE = """\
name = "load"
rounds = 1_000_000
model.source = "mlp.plan"
round = {{ devices = {devices_per_round}, min_devices = {devices_per_round}, deadline = 3600 }}
"""


class CounterSample(NamedTuple):
    """The cumulative counters of a load test at one monotonic `timestamp`."""

    timestamp: float
    round_count: int
    update_count: int
    bytes_up: int
    bytes_down: int
    message_count: int  # Only messages from devices are counted.
    server_cpu_seconds: float  # This is user and system time over all threads, or NaN if unknown.
    broker_cpu_seconds: float


def build_mlp_plan(parameter_count: int) -> tuple[Plan, np.ndarray[Any, Any]]:
    """Return a plan without graphs, and initial weights, for a 784-h-h-10 multilayer perceptron.

    The hidden size h is chosen to give about `parameter_count` parameters; 200,000 gives h = 200.
    """
    hidden_size = max(int(math.sqrt(398**2 + parameter_count - 10) - 398), 1)
    weight_shapes = [(hidden_size, 784), (hidden_size, hidden_size), (10, hidden_size)]
    tensors = tuple(
        TensorInfo(f"{index}.{rank}", shape[:rank])
        for index, shape in enumerate(weight_shapes)
        for rank in (2, 1)  # Each layer has a weight matrix and a bias vector.
    )
    names = {tensor.name: tensor.name for tensor in tensors}
    plan = Plan(tensors, names, {}, TensorSpec((784,), "float32"), None, "mse", 0, (), True, 1)
    return plan, np.random.default_rng(0).uniform(-0.05, 0.05, plan.layout.size).astype(np.float32)


class LoadTestHarness(ExitStack):
    """A context manager that runs a server process against `device_count` synthetic devices.

    `brokers` is "mosquitto", "embedded", or a comma-separated list of URLs. The server connects to the first
    URL, and devices are assigned to the URLs round-robin. `server_arguments` are passed to `fedge serve`.
    """

    def __init__(
        self,
        device_count: int,
        devices_per_round: int,
        parameter_count: int,
        brokers: str,
        server_arguments: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.plan, self._initial_weights = build_mlp_plan(parameter_count)
        self.metrics: list[dict[str, Any]] = []
        self.progress_timeout_seconds = PROGRESS_TIMEOUT_SECONDS
        self.mosquitto: MosquittoProcess | None = None
        self._device_count = device_count
        self._devices_per_round = devices_per_round
        self._brokers = brokers
        self._server_arguments = server_arguments
        self._metrics_file_size = 0

    def __enter__(self) -> Self:
        _raise_open_file_limit(self._device_count)
        with ExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedge-load-")))
            self.run_directory = self.directory / "home/runs/load"
            self.addresses = self._start_broker(stack)
            job = self._write_job()
            names = [f"device-{index}" for index in range(self._device_count)]
            invites = HomeDirectory(self.directory / "home").fleet.create_invites(
                names, BrokerEndpoint("outside", "")
            )
            self._processes = stack.enter_context(ProcessGroup(self.directory))
            self.start_server()
            self.load_generator = LoadGenerator(invites, self.addresses, self.plan.layout, job.codec)
            stack.callback(self.load_generator.close)
            self.push(stack.pop_all())
        return self

    @property
    def server_log(self) -> str:
        """The output of the most recently started server process."""
        return self.server.output

    def start_server(self) -> None:
        """Start `fedge serve` as `self.server`, without waiting for it to connect."""
        arguments = ["serve", "job.toml", "--home=home", "--page=off", *self._server_arguments]
        variables = {"FEDGE_BROKER": self.addresses[0].url}
        self.server = self._processes.start_process(*SERVER_COMMAND, *arguments, variables=variables)

    def kill_server(self) -> None:
        """Send SIGKILL to the server, and wait for it to exit."""
        self.server.kill_and_wait()

    def start_mosquitto(self) -> None:
        """Start Mosquitto with the configuration file in `self.directory`."""
        self.mosquitto = MosquittoProcess(find_mosquitto(), self.directory)

    def stop_mosquitto(self) -> None:
        """Stop Mosquitto if it is running."""
        if self.mosquitto:
            self.mosquitto.stop()
        self.mosquitto = None

    def run_until(self, condition: Callable[[], object]) -> CounterSample:
        """Run the devices until `condition()` is true, and return the counters at that time.

        Raise `FedgeError` if the server exits first, or finishes no round within the progress timeout.
        """
        deadline = time.monotonic() + self.progress_timeout_seconds + self._device_count / 100
        next_poll_at = 0.0

        def poll_condition() -> bool:
            nonlocal deadline, next_poll_at
            now = time.monotonic()
            if now < next_poll_at:
                return False
            next_poll_at = now + POLL_INTERVAL_SECONDS
            # Test for an exit before reading the metrics, so that the server's last round is included.
            has_exited = self.server.poll() is not None
            if self.mosquitto:
                self.mosquitto.read_log()
            if self._refresh_metrics():
                deadline = now + self.progress_timeout_seconds
            if condition():
                return True
            if has_exited or now > deadline:
                problem = "has exited" if has_exited else "makes no progress, or the broker is overloaded"
                raise FedgeError(f"The server {problem}. Its output was:\n{self.server_log[-1000:]}")
            return False

        self.load_generator.run_until(poll_condition)
        return self._sample_counters()

    def run_until_round(self, round_count: int) -> CounterSample:
        """Run the devices until `round_count` rounds have finished, and return the counters."""
        return self.run_until(lambda: len(self.metrics) >= round_count)

    def _write_job(self) -> Job:
        """Write the plan and the job file, and return the job with the server's `--set` overrides applied."""
        self.plan.save(self.directory / "mlp.plan", self._initial_weights)
        job_path = self.directory / "job.toml"
        job_path.write_text(_JOB_TEMPLATE.format(devices_per_round=self._devices_per_round))
        overrides = [
            argument.removeprefix("--set=")
            for argument in self._server_arguments
            if argument.startswith("--set=")
        ]
        return Job.load(job_path, overrides)

    def _sample_counters(self) -> CounterSample:
        return CounterSample(
            timestamp=time.monotonic(),
            round_count=len(self.metrics),
            update_count=sum(record["devices"] for record in self.metrics),
            bytes_up=sum(record["bytes_up"] for record in self.metrics),
            bytes_down=sum(record["bytes_down"] for record in self.metrics),
            message_count=self.load_generator.sent_count,
            server_cpu_seconds=get_cpu_seconds(self.server.pid) if self.server.poll() is None else math.nan,
            broker_cpu_seconds=get_cpu_seconds(self.mosquitto.pid) if self.mosquitto else math.nan,
        )

    def _refresh_metrics(self) -> bool:
        """Reload `self.metrics` if the metrics file has changed size, and return whether it has."""
        path = self.run_directory / METRICS_FILE
        if not path.exists() or path.stat().st_size == self._metrics_file_size:
            return False
        content = path.read_bytes()
        self._metrics_file_size = len(content)
        self.metrics = [msgspec.json.decode(line) for line in content.split(b"\n")[:-1]]
        return True

    def _start_broker(self, stack: ExitStack) -> list[Address]:
        """Start the broker unless it is external, register its cleanup on `stack`, and return addresses."""
        if self._brokers == "embedded":
            return [stack.enter_context(EmbeddedBroker()).address]
        if self._brokers != "mosquitto":
            addresses = [Address.parse(url) for url in self._brokers.split(",")]
            if any(address.scheme != "mqtt" for address in addresses):
                raise FedgeError(
                    "The load generator supports only plain TCP. Give --broker an mqtt:// address."
                )
            return addresses
        with ports.open_listening_socket("127.0.0.1", 0) as listener:
            port = listener.getsockname()[1]
        (self.directory / CONFIG_FILE).write_text(
            f"user {getpass.getuser()}\nallow_anonymous true\n{COMMON_SETTINGS}listener {port} 127.0.0.1\n"
        )
        self.start_mosquitto()
        stack.callback(self.stop_mosquitto)
        return [Address("mqtt", "127.0.0.1", port)]


def get_cpu_seconds(pid: int) -> float:
    """Return the user and system CPU time of the process `pid`, from /proc."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def get_peak_memory_mib(pid: int) -> float:
    """Return the peak resident set size of the process `pid`, from /proc."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def _raise_open_file_limit(device_count: int) -> None:
    """Allow one socket per device. Raise `FedgeError` if the hard limit is too low, or if not on Linux."""
    if sys.platform != "linux":
        raise FedgeError("--end-to-end reads the server's CPU time and memory from /proc, so it needs Linux.")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_limit = device_count + 100
    if required_limit > hard_limit:
        raise FedgeError(
            f"Each device needs a connection, and the limit on open files is {hard_limit:,}. "
            "Lower --devices, or raise `ulimit -Hn`."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, required_limit), hard_limit))
