"""Compare round time and device memory with a Flower deployment of the same model, data and devices.

python -m benchmarks.server.deployed PEERS [--rounds 3]

PEERS is a virtual environment with flwr 1.42 and torch. Everything listens on loopback.
"""

import argparse
import json
import os
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.compression.traffic_jobs import JOBS, write_images
from benchmarks.helpers.fleets import (
    BenchmarkFleet,
    BenchmarkProcesses,
    find_free_port,
    get_peak_memory_mib,
    list_process_tree,
)
from fedge.job import Job

JOB_PATH = JOBS["mlp"].path
DEVICE_COUNT = 4
MIN_FEDGE_ROUNDS = 50  # fedge's rounds are too short to time only a few accurately.
OFFLINE_VARIABLES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
PYPROJECT_TEMPLATE = """\
[project]
name = "mlp"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedge"
components = {{ serverapp = "deployed_flower:server", clientapp = "deployed_flower:client" }}

[tool.flwr.app.config]
directory = "{directory}"
devices = {devices}
rounds = {rounds}
epochs = {training.epochs}
batch_size = {training.batch_size}
learning_rate = {training.learning_rate}
"""


class DeploymentResult(NamedTuple):
    """The measurements of one framework."""

    round_seconds: float  # The first round is excluded.
    device_memory_mib: float
    accuracy: float


def measure_fedge(round_count):
    """Return fedge's round time, its largest device's peak memory, and the accuracy after `round_count`."""
    with BenchmarkFleet() as fleet:
        names = list(write_images(fleet.directory, seed=0, device_count=DEVICE_COUNT).devices)
        total_rounds = max(round_count, MIN_FEDGE_ROUNDS)
        settings = f"rounds={total_rounds}", f"evaluation.data={fleet.directory}/test.npz"
        server = fleet.start_server(JOB_PATH, names, *settings)
        devices = [fleet.start_device(name, f"{name}.npz") for name in names]
        untimed_rounds = len(fleet.wait_until(fleet.read_metrics))
        started_at = time.monotonic()
        fleet.wait_until(lambda: len(fleet.read_metrics()) == total_rounds)
        round_seconds = (time.monotonic() - started_at) / (total_rounds - untimed_rounds)
        fleet.wait_for_exit(server)
        accuracy = fleet.read_metrics()[round_count - 1]["accuracy"]
        return DeploymentResult(round_seconds, max(map(get_peak_memory_mib, devices)), accuracy)


def measure_flower(environment, round_count):
    """Return Flower's round time, its smallest device's peak memory, and the accuracy after `round_count`.

    A Flower device starts short-lived child processes, so the memory of its process tree is sampled.
    """
    with BenchmarkProcesses() as processes:
        directory = processes.directory
        port = find_free_port()
        names = list(write_images(directory, seed=0, device_count=DEVICE_COUNT).devices)
        write_flower_app(directory, port, round_count)

        def start_program(home_name, program, *arguments):
            return processes.start_process(
                environment / "bin" / program,
                *arguments,
                FLWR_HOME=str(directory / home_name),
                PATH=f"{environment / 'bin'}:{os.environ['PATH']}",
                **OFFLINE_VARIABLES,
            )

        listen_arguments = "--insecure", "--host", "127.0.0.1", "--port"
        start_program("server", "flower-superlink", *listen_arguments, port)
        processes.wait_until(lambda: is_listening(port))
        peak_mib_by_node = {}
        for name in names:
            arguments = "--superlink", f"127.0.0.1:{port}", "--node-config", f'data="{directory / name}.npz"'
            node = start_program(name, "flower-supernode", *listen_arguments, find_free_port(), *arguments)
            peak_mib_by_node[node] = 0
        run_process = start_program("user", "flwr", "run", "app", "--stream")

        def sample_memory():
            """Update each node's peak, and return whether the run has ended."""
            for node, peak_mib in peak_mib_by_node.items():
                peak_mib_by_node[node] = max(peak_mib, get_tree_memory_mib(node))
            return run_process.poll() is not None

        processes.wait_until(sample_memory, poll_interval_seconds=0.2)
        if not (directory / "rounds.json").exists():
            raise SystemExit(f"Flower's run failed:\n{run_process.output}")
        first_round, *_, last_round = json.loads((directory / "rounds.json").read_text())
        round_seconds = (last_round["time"] - first_round["time"]) / (round_count - 1)
        return DeploymentResult(round_seconds, min(peak_mib_by_node.values()), last_round["accuracy"])


def write_flower_app(directory, port, round_count):
    """Write the Flower app, and a user configuration for the SuperLink on `port`, into `directory`."""
    (directory / "app").mkdir()
    for source in (JOB_PATH.with_name("model.py"), Path(__file__).with_name("deployed_flower.py")):
        shutil.copy(source, directory / "app")
    pyproject = PYPROJECT_TEMPLATE.format(
        directory=directory, devices=DEVICE_COUNT, rounds=round_count, training=Job.load(JOB_PATH).training
    )
    (directory / "app/pyproject.toml").write_text(pyproject)
    (directory / "user").mkdir()
    (directory / "user/config.toml").write_text(
        f'[superlink]\ndefault = "here"\nhere = {{ address = "127.0.0.1:{port}", insecure = true }}\n'
    )


def is_listening(port):
    """Return whether the loopback `port` accepts connections."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def get_tree_memory_mib(process):
    """Return the current resident memory of `process` and its descendants."""
    total_bytes = 0
    for member in list_process_tree(process):
        with suppress(psutil.NoSuchProcess):
            total_bytes += member.memory_info().rss
    return total_bytes / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peers", type=Path, metavar="PEERS", help="a virtual environment with flwr and torch")
    parser.add_argument("--rounds", type=int, default=3, help="Flower's round count; round 1 is not timed")
    options = parser.parse_args()
    if options.rounds < 2 or not (options.peers / "bin/flwr").exists():
        parser.error("--rounds must be at least 2, and PEERS must contain bin/flwr")
    fedge = measure_fedge(options.rounds)
    flower = measure_flower(options.peers.absolute(), options.rounds)
    print(f"           s/round    MiB/device  accuracy after {options.rounds} rounds")
    for name, result in (("fedge", fedge), ("Flower", flower)):
        print(f"{name:8}{result.round_seconds:10.3f}{result.device_memory_mib:14.1f}{result.accuracy:10.1%}")
    time_ratio = flower.round_seconds / fedge.round_seconds
    memory_ratio = flower.device_memory_mib / fedge.device_memory_mib
    print(f"ratio   {time_ratio:9.0f}x{memory_ratio:13.1f}x")


if __name__ == "__main__":
    main()
