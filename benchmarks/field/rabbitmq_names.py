"""Run a job on RabbitMQ with dots in the devices' names and in the topic prefix, and restart its server.

micromamba create -y -p RABBIT -c conda-forge rabbitmq-server
python -m benchmarks.field.rabbitmq_names RABBIT
"""

import argparse
import time
from pathlib import Path

from benchmarks.server.scale_rabbitmq import RabbitMqCluster
from tests.helpers.live_fleet import LiveFleet, make_blobs, wait_until

DEVICE_NAMES = ("pi", "pi.1", "10.0.0.7", "a..b.")
TOPIC_PREFIX = "plant.7/line.2"
TARGET_SECONDS = 5  # An idle device that misses the announcement takes far longer.


def run_jobs(fleet, connection_count):
    """Run two jobs on the same devices. They learn of the second from its server's announcement."""
    arguments = f"--topic-prefix={TOPIC_PREFIX}", f"--connections={connection_count}"
    fleet.write_job(name="first", rounds=2, round={"min_devices": len(DEVICE_NAMES)})
    server = fleet.start_server(*arguments)
    fleet.invite_devices(*DEVICE_NAMES)
    for seed, name in enumerate(DEVICE_NAMES):
        fleet.write_data(name, *make_blobs(seed))
        fleet.start_device(name, exit_arguments=())
    server.assert_exit_code()
    fleet.write_job(name="second", rounds=1, round={"min_devices": len(DEVICE_NAMES)})
    server = fleet.start_server(*arguments)
    started_at = time.monotonic()
    (record,) = wait_until(lambda: fleet.read_metrics("rounds.jsonl"))
    print(
        f"{connection_count} connections: {', '.join(record['devices'])} finished the second job's round "
        f"after {time.monotonic() - started_at:.1f} s (target {TARGET_SECONDS} s)."
    )
    server.assert_exit_code()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefix", type=Path, metavar="RABBIT", help="an environment with rabbitmq-server")
    with RabbitMqCluster(parser.parse_args().prefix.absolute(), ["a"]) as cluster:
        cluster.start_node("a")
        cluster.wait_until(lambda: cluster.is_node_ready("a"), poll_interval_seconds=0.2)
        url = f"mqtt://127.0.0.1:{cluster.mqtt_ports['a']}"
        for connection_count in (1, 3):
            with LiveFleet(cluster.directory / f"fleet-{connection_count}", ("--broker", url)) as fleet:
                run_jobs(fleet, connection_count)


if __name__ == "__main__":
    main()
