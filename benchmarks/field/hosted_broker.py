"""Run a job with 300 devices behind a local mock of AWS IoT Core's per-connection quotas.

python -m benchmarks.field.hosted_broker [--connections 1 16] [--parameters 1000] [--training-seconds 0]

The server is a real process, and the broker is Mosquitto. The devices have the real state machine and their
own connections, but send precomputed updates. They start at a constant rate over `--start-seconds`.
"""

import argparse
import random
import statistics
import tempfile
import time

from benchmarks.helpers.quota_relay import BYTES_PER_SECOND, MESSAGES_PER_SECOND, QuotaRelay
from broker_server.load_test.harness import LoadTestHarness
from tests.helpers.brokers import Mosquitto

MIN_MESSAGES_PER_UPDATE = 3  # A task, an update and a receipt.
TARGET_RATIO = 1.5


def schedule_devices(generator, start_seconds, training_seconds):
    """Spread the devices' starts over `start_seconds`, and make each train for about `training_seconds`."""
    clients, generator.clients_to_connect = generator.clients_to_connect, []
    for index, client in enumerate(clients):
        starts_at = time.monotonic() + start_seconds * index / len(clients)
        generator.clock.schedule_at(starts_at, generator.clients_to_connect.append, client)
    generator.waits_for_fleet = False
    rng = random.Random(0)
    execute_now = generator.execute_work

    def finish_work(client, work):
        execute_now(client, work)
        client.process_actions()

    def execute_later(client, work):
        seconds = training_seconds * rng.uniform(0.8, 1) if work.task.kind == "train" else 0
        generator.clock.schedule_at(time.monotonic() + seconds, finish_work, client, work)

    if training_seconds:
        generator.execute_work = execute_later


def measure_job(options, connection_count):
    """Run the job, and print its dropped messages and its round time beside their targets."""
    arguments = [f"--set=rounds={options.rounds}", f"--quota={options.quota}"]
    arguments += [f"--connections={connection_count}", f"--set=compression.codec={options.codec}"]
    with (
        tempfile.TemporaryDirectory() as directory,
        Mosquitto(directory) as broker,
        QuotaRelay(broker.port) as relay,
        LoadTestHarness(
            options.devices, options.devices, options.parameters, relay.url, arguments
        ) as harness,
    ):
        harness.progress_timeout_seconds = 600  # Enrolling a fleet over one connection takes minutes.
        generator = harness.load_generator
        while "Devices connect to" not in harness.server_log and harness.server.poll() is None:
            time.sleep(0.05)
        schedule_devices(generator, options.start_seconds, options.training_seconds)
        harness.run_until(lambda: generator.is_ready)
        dropped_while_joining = relay.dropped_count
        harness.run_until(lambda: harness.server.poll() is not None)
        assert harness.server.returncode == 0, harness.server_log
        assert not relay.violations, relay.violations
        assert [record["devices"] for record in harness.metrics] == [options.devices] * options.rounds

    rounds = harness.metrics[1:]  # The first round includes the devices' start.
    round_seconds = statistics.mean(record["seconds"] for record in rounds)
    round_bytes = statistics.mean(record["bytes_up"] + record["bytes_down"] for record in rounds)
    message_seconds = MIN_MESSAGES_PER_UPDATE * options.devices / MESSAGES_PER_SECOND
    quota_seconds = max(message_seconds, round_bytes / BYTES_PER_SECOND) / connection_count
    min_seconds = quota_seconds + options.training_seconds
    print(
        f"{connection_count} connections: {relay.dropped_count} messages dropped (target 0),",
        f"{dropped_while_joining} of them while devices joined, in {harness.metrics[0]['seconds']:.0f} s.",
        f"A later round takes {round_seconds:.2f} s, and the quota allows {min_seconds:.2f} s:",
        f"{round_seconds / min_seconds:.2f}x (target {TARGET_RATIO}x).",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=300)
    parser.add_argument("--connections", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--parameters", type=int, default=1000)
    parser.add_argument("--codec", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--training-seconds", type=float, default=0)
    parser.add_argument("--start-seconds", type=float, default=30)
    parser.add_argument("--quota", default="aws", help="the server's --quota; 'none' turns pacing off")
    options = parser.parse_args()
    for connection_count in options.connections:
        measure_job(options, connection_count)


if __name__ == "__main__":
    main()
