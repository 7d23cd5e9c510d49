"""Compare the simulator's time and bytes with real runs over TLS behind the shaping relay.

python -m benchmarks.field.simulator_accuracy

The relay counts the TCP stream, so the simulated bytes are those of MQTT and TLS. It resets connections at a
fixed interval, and the simulator at random with that mean, so the simulator's figure is a mean over seeds.
"""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.field.links import TIMEOUT_SECONDS, build_job, open_fleet
from broker_server import simulate
from tests.helpers.live_fleet import make_blobs, wait_until
from tests.helpers.simulations import write_plan_file

ROUND_COUNT = 5
SEED_COUNT = 5
HIDDEN_SIZE = 267  # The model has 20,035 parameters.
# Each link is (bits per second, one-way latency, seconds between resets).
LINKS = [(200_000, 0.15, float("inf")), (20_000, 1.5, float("inf")), (40_000, 0.15, 15)]


def run_real_job(job, link):
    """Return the seconds from the first connection until the device has the model, and the relay's bytes."""
    bits_per_second, latency_seconds, reset_seconds = link
    with open_fleet() as fleet:
        fleet.start_job("a", **job)
        relay, arguments = fleet.open_relay(
            True,
            bits_per_second=bits_per_second,
            latency_seconds=latency_seconds,
            reset_interval_seconds=reset_seconds,
        )
        device = fleet.start_device("a", *arguments)
        wait_until(lambda: relay.connection_count)
        started_at = time.monotonic()
        wait_until((fleet.directory / "a/model.onnx").exists, TIMEOUT_SECONDS)
        seconds = time.monotonic() - started_at
        device.assert_exit_code()
        return seconds, relay.bytes_up + relay.bytes_down


def simulate_job(job, link):
    """Return the same two figures from the simulator."""
    conditions = {"bandwidth": link[0] / 8, "latency": link[1], "reset_seconds": link[2], "speed": 20_000}
    results = [
        simulate(job | {"seed": seed}, data={"a": make_blobs(0, 600)}, **conditions)
        for seed in range(SEED_COUNT)
    ]
    bills = [result.data_bills["a"] for result in results]
    return (
        statistics.mean(result.total_seconds for result in results),
        statistics.mean(bill.mqtt_bytes + bill.tls_bytes for bill in bills),
    )


def main():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, HIDDEN_SIZE), torch.nn.ReLU(), torch.nn.Linear(HIDDEN_SIZE, 10)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(LINKS)) as pool:
        plan = write_plan_file(Path(directory, "mlp.plan"), torch.nn.Sequential(*layers), input_shape=(64,))
        job = build_job(plan, "auto", ROUND_COUNT)
        predictions = [simulate_job(job, link) for link in LINKS]
        measurements = pool.map(lambda link: run_real_job(job, link), LINKS)
        for link, predicted, measured in zip(LINKS, predictions, measurements, strict=True):
            print(
                "{} bit/s, {} s each way, reset every {} s:".format(*link),
                f"{predicted[0]:.0f} s and {predicted[1] / 1e3:.0f} kB simulated,",
                f"{measured[0]:.0f} s and {measured[1] / 1e3:.0f} kB real.",
            )


if __name__ == "__main__":
    main()
