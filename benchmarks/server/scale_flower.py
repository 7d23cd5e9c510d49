"""Measure Flower's server throughput, with precomputed updates of the `fedge bench --end-to-end` model.

PEERS/bin/python -m benchmarks.server.scale_flower [--devices 100] [--rounds 3]

PEERS is a virtual environment with flwr 1.42. This is Flower's lightest server, `start_server`: one process
with a gRPC stream to each client, on loopback, with no TLS, no polling and nothing written to disk.
"""

import argparse
import logging
import multiprocessing
import os
import resource
import socket
import threading
import time

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

import numpy as np
from flwr.common import Code, FitRes, Parameters, Status, ndarrays_to_parameters
from flwr.compat.client.app import start_client
from flwr.compat.client.client import Client
from flwr.compat.server.app import start_server
from flwr.server import ServerConfig
from flwr.server.strategy import FedAvg

SHAPES = [(200, 784), (200,), (200, 200), (200,), (10, 200), (10,)]
PARAMETERS = ndarrays_to_parameters([np.random.default_rng(0).random(shape, np.float32) for shape in SHAPES])
logging.getLogger("flwr").setLevel(logging.ERROR)


def copy_parameters():
    """Return the model with a new tensor list, because Flower empties the list that it sends."""
    return Parameters(list(PARAMETERS.tensors), PARAMETERS.tensor_type)


class PrecomputedClient(Client):
    """A client that returns a precomputed update without training."""

    def fit(self, instructions):
        return FitRes(Status(Code.OK, ""), copy_parameters(), 600, {})


def run_clients(address, client_count):
    """Run `client_count` clients of the server at `address`, one per thread, until they disconnect."""

    def run_client():
        start_client(server_address=address, client=PrecomputedClient(), insecure=True, max_retries=30)

    time.sleep(1)  # Wait for the server to listen.
    threads = [threading.Thread(target=run_client, daemon=True) for _ in range(client_count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=100, help="the number of devices in every round")
    parser.add_argument("--rounds", type=int, default=3, help="round 1 is not timed")
    options = parser.parse_args()
    client_count = options.devices
    wall_times, cpu_times, update_counts = [], [], []
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    multiprocessing.get_context("spawn").Process(
        target=run_clients, args=(address, client_count), daemon=True
    ).start()

    def record_round(metrics):
        wall_times.append(time.monotonic())
        cpu_times.append(time.process_time())
        update_counts.append(len(metrics))
        return {}

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=client_count,
        min_available_clients=client_count,
        initial_parameters=copy_parameters(),
        fit_metrics_aggregation_fn=record_round,
    )
    start_server(server_address=address, config=ServerConfig(options.rounds), strategy=strategy)
    assert update_counts == [client_count] * options.rounds, "a client failed"
    timed_updates = client_count * (options.rounds - 1)
    wall_rate = timed_updates / (wall_times[-1] - wall_times[0])
    cpu_rate = timed_updates / (cpu_times[-1] - cpu_times[0])
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"Flower: {wall_rate:,.0f} updates/s, {cpu_rate:,.0f} per server core, in {peak_mib:,.0f} MiB.")


if __name__ == "__main__":
    main()
