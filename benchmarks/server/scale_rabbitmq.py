"""Run a job with devices on both nodes of a RabbitMQ cluster, and kill and restart each node in turn.

micromamba create -y -p RABBIT -c conda-forge rabbitmq-server
python -m benchmarks.server.scale_rabbitmq RABBIT [--devices 100]

Everything listens on loopback, including Erlang's port mapper (epmd).
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path

import safetensors.numpy

from benchmarks.helpers.fleets import BenchmarkProcesses, find_free_port, list_process_tree
from broker_server.load_test.harness import LoadTestHarness
from fedge.storage import write_atomically

ROUND_COUNT = 8
NODE_NAMES = ("a", "b")
CONFIG_TEMPLATE = """\
listeners.tcp = none
mqtt.listeners.tcp.1 = 127.0.0.1:{port}
distribution.listener.interface = 127.0.0.1
cluster_formation.peer_discovery_backend = classic_config
{nodes}
cluster_formation.discovery_retry_limit = 8
log.console = true
"""


class RabbitMqCluster(BenchmarkProcesses):
    """A RabbitMQ cluster on loopback, run from the conda environment at `prefix`."""

    def __init__(self, prefix, node_names=NODE_NAMES):
        super().__init__()
        self.prefix = prefix
        self.epmd_port = str(find_free_port())
        self.mqtt_ports = {name: find_free_port() for name in node_names}
        self.distribution_ports = {name: find_free_port() for name in node_names}
        self.nodes = {}
        (self.directory / "plugins").write_text("[rabbitmq_mqtt].\n")
        write_atomically(self.directory / ".erlang.cookie", os.urandom(16).hex().encode(), private=True)
        self.start_process(prefix / "bin/epmd", "-address", "127.0.0.1", "-port", self.epmd_port)

    def start_node(self, name):
        """Start the node `name`, without waiting for it to be ready."""
        config_path = self.directory / f"{name}.conf"
        nodes = "\n".join(
            f"cluster_formation.classic_config.nodes.{number} = {node}@localhost"
            for number, node in enumerate(self.mqtt_ports, 1)
        )
        config_path.write_text(CONFIG_TEMPLATE.format(port=self.mqtt_ports[name], nodes=nodes))
        self.nodes[name] = self.start_process(
            self.prefix / "lib/rabbitmq/sbin/rabbitmq-server",
            PATH=f"{self.prefix / 'bin'}:{os.environ['PATH']}",
            HOME=str(self.directory),
            ERL_EPMD_ADDRESS="127.0.0.1",
            ERL_EPMD_PORT=self.epmd_port,
            ERL_AFLAGS="-kernel inet_dist_use_interface {127,0,0,1}",
            RABBITMQ_NODENAME=f"{name}@localhost",
            RABBITMQ_DIST_PORT=str(self.distribution_ports[name]),
            RABBITMQ_CONFIG_FILE=str(config_path),
            RABBITMQ_ENABLED_PLUGINS_FILE=str(self.directory / "plugins"),
            RABBITMQ_MNESIA_BASE=str(self.directory / "data"),
            RABBITMQ_LOG_BASE=str(self.directory / "logs"),
        )

    def is_node_ready(self, name):
        """Return whether the node `name` has finished starting."""
        return "Server startup complete" in self.nodes[name].output

    def kill_node(self, name):
        """Kill the node `name` and its child processes."""
        for process in list_process_tree(self.nodes[name]):
            process.kill()
        self.nodes[name].wait()


def run_job(device_count, brokers, faults=()):
    """Run the job through `brokers`, and return the final weights.

    Each of `faults` is called with the harness in a separate round, once half of the updates have arrived.
    """
    arguments = [f"--set=rounds={ROUND_COUNT}"]
    with LoadTestHarness(device_count, device_count, 200_000, brokers, arguments) as harness:
        for number, inject_fault in enumerate(faults, 1):
            update_count = (2 * number + 0.5) * device_count
            harness.run_until(lambda count=update_count: harness.load_generator.acknowledged_count >= count)
            inject_fault(harness)
        harness.run_until(lambda: harness.server.poll() is not None)
        assert harness.server.returncode == 0, harness.server_log
        assert [record["devices"] for record in harness.metrics] == [device_count] * ROUND_COUNT
        print("Seconds per round:", *(f"{record['seconds']:.1f}" for record in harness.metrics))
        return safetensors.numpy.load_file(harness.run_directory / "model.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefix", type=Path, metavar="RABBIT", help="an environment with rabbitmq-server")
    parser.add_argument("--devices", type=int, default=100)
    options = parser.parse_args()
    with RabbitMqCluster(options.prefix.absolute()) as cluster:
        for name in NODE_NAMES:
            cluster.start_node(name)
        cluster.wait_until(lambda: all(map(cluster.is_node_ready, NODE_NAMES)), poll_interval_seconds=0.2)

        def restart_node(name, harness):
            killed_at = time.monotonic()
            cluster.kill_node(name)
            cluster.start_node(name)
            harness.run_until(lambda: cluster.is_node_ready(name))
            print(f"Node {name} was down for {time.monotonic() - killed_at:.0f} s.")

        urls = ",".join(f"mqtt://127.0.0.1:{port}" for port in cluster.mqtt_ports.values())
        weights = run_job(options.devices, urls, [partial(restart_node, "b"), partial(restart_node, "a")])
    reference_weights = run_job(options.devices, "embedded")
    difference = max(abs(weights[name] - reference_weights[name]).max() for name in reference_weights)
    print(f"The model differs from that of a run without faults by at most {difference:g}.")


if __name__ == "__main__":
    main()
