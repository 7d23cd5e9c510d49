"""Run jobs over slow, resetting and interrupted links, and measure the traffic of an idle device.

python -m benchmarks.field.links [transfer] [outage] [half-open] [restart] [idle]

The server, the devices and Mosquitto are real processes. The scenarios mostly sleep, so they run
concurrently, in about half an hour. Those that use network namespaces need root, iproute2 and nftables.
"""

import argparse
import itertools
import subprocess
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from benchmarks.helpers.shaping_relay import ShapingRelay
from broker_server.load_test.processes import CLIENT_COMMAND
from fedge.protocol.limits import IDLE_POLL_INTERVAL_SECONDS
from tests.helpers.brokers import Mosquitto, find_free_port
from tests.helpers.certificates import issue_certificate
from tests.helpers.live_fleet import LiveFleet, make_blobs, wait_until
from tests.helpers.namespaces import create_host_pair, set_packet_loss
from tests.helpers.simulations import write_plan_file

HIDDEN_SIZE = 1334  # The model has 100,060 parameters.
ROUNDS_BY_CODEC = {"auto": 5, "none": 2}
POOR_LINKS = {
    "20 kbit/s, 2 s each way": {"bits_per_second": 20_000, "latency_seconds": 2},
    "40 kbit/s, reset every 10 s": {
        "bits_per_second": 40_000,
        "latency_seconds": 0.15,
        "reset_interval_seconds": 10,
    },
}
# A round of the outage scenario takes 6 seconds, in which the device is in each phase at these times.
OUTAGE_LINK_BITS_PER_SECOND = 2_000_000
PHASE_OFFSETS_SECONDS = {"download": 0.8, "training": 2.6, "upload": 4.5, "waiting": 5.75}
OUTAGES = [*itertools.product((2, 13, 70), PHASE_OFFSETS_SECONDS), (200, "upload")]
OUTAGE_METHODS = {"refused": "refuse_connections", "stalled": "stall_traffic", "dropped": "drop_connections"}
MONTH_SECONDS = 30 * 86_400
TIMEOUT_SECONDS = 3000
START_INTERVAL_SECONDS = 15  # Staggered starts keep the scenarios from competing for the processor.
TRAINER_SOURCE = """
import time
import numpy as np

class SleepingTrainer:
    def fit(self, parameters, config):
        time.sleep({seconds})
        return [array + np.float32(np.random.normal(0, 0.01, array.shape)) for array in parameters], 10, {{}}
"""


class FieldFleet(LiveFleet):
    """A fleet whose broker is a Mosquitto with a plain listener, and one with TLS on `tls_port`."""

    def __init__(self, directory, broker_ip=None):
        super().__init__(directory)
        issue_certificate(self.directory, "broker", issue_certificate(self.directory, "ca"), ip=broker_ip)
        self.tls_port = find_free_port()
        self.broker = Mosquitto(
            directory,
            f"listener {self.tls_port} {broker_ip or '127.0.0.1'}\n"
            f"certfile {directory}/broker.crt\nkeyfile {directory}/broker.key",
        )
        self.broker_arguments = "--broker", self.broker.url

    def start_job(self, names, *arguments, **job):
        """Start the broker and the server, invite the devices `names`, and return the server."""
        self.enter_context(self.broker)
        self.write_job(**job)
        server = self.start_server(*arguments)
        self.invite_devices(*names)
        for seed, name in enumerate(names):
            self.write_data(name, *make_blobs(seed, 600))
        return server

    def open_relay(self, uses_tls, **link):
        """Return a relay with the options `link`, and the arguments with which a device connects to it."""
        relay = self.enter_context(ShapingRelay(self.tls_port if uses_tls else self.broker.port, **link))
        return relay, build_tls_arguments(relay.port) if uses_tls else ("--broker", relay.url)

    def write_trainer(self, seconds):
        """Return the arguments that make a device train for `seconds`."""
        name = f"sleep_{seconds}".replace(".", "_")
        (self.directory / f"{name}.py").write_text(TRAINER_SOURCE.format(seconds=seconds))
        return "--trainer", f"{name}.py:SleepingTrainer"

    def wait_for_rounds(self, round_count):
        """Wait until `round_count` further rounds have finished, and return their durations."""
        first_index = len(self.read_metrics())
        wait_until(lambda: time.sleep(0.03) or self.read_metrics()[first_index + round_count - 1 :], 600)
        return [metrics["seconds"] for metrics in self.read_metrics()[first_index:]]


def build_tls_arguments(port):
    return "--broker", f"mqtts://localhost:{port}", "--ca", "ca.crt"


@contextmanager
def open_fleet(*arguments):
    with (
        tempfile.TemporaryDirectory(prefix="fedge-links-") as directory,
        FieldFleet(directory, *arguments) as fleet,
    ):
        try:
            yield fleet
        except Exception as error:
            error.add_note("\n".join(process.output[-1000:] for process in fleet.processes))
            raise


def run_in_namespaces(scenario, *arguments):
    """Call `scenario` in the server's namespace, with a fleet, both hosts and the remote device's options."""
    with create_host_pair() as hosts, ExitStack() as stack:
        server_host, device_host = hosts
        for host in hosts:  # Router solicitations are not the device's traffic.
            disable_ipv6 = Path("/proc/sys/net/ipv6/conf/cable/disable_ipv6").write_text
            host.call_function(disable_ipv6, "1")
        fleet = stack.enter_context(open_fleet(server_host.ip))
        start_remote_device = partial(
            fleet.start_device,
            "a",
            *("--broker", f"mqtts://{server_host.ip}:{fleet.tls_port}", "--ca", "ca.crt"),
            client=device_host.build_command(*CLIENT_COMMAND),
        )
        return server_host.call_function(scenario, fleet, hosts, start_remote_device, *arguments)


def limit_rate(hosts, bits_per_second):
    """Shape both directions with the kernel's token bucket, which has a burst of 16 kB."""
    for host in hosts:
        options = f"qdisc add dev cable root tbf rate {bits_per_second} burst 16000 limit 64000"
        subprocess.run(host.build_command("tc", *options.split()), check=True)
        subprocess.run(host.build_command("ip", "link", "set", "cable", "gso_max_segs", 1), check=True)


def build_job(plan, codec, round_count, **round):
    return {"rounds": round_count, "model": {"source": plan}, "compression": {"codec": codec}, "round": round}


def wait_for_delivery(fleet, server, device):
    """Wait for both processes to exit, and assert that the server knows that the model has arrived."""
    device.assert_exit_code(seconds=TIMEOUT_SECONDS)
    assert "Not known to have the model" not in server.assert_exit_code(seconds=200)
    assert (fleet.directory / "a/model.onnx").exists()


def run_relayed_job(plan, codec, uses_tls, link):
    """Return the bytes, the connections and the seconds of a job whose only device is behind `link`."""
    with open_fleet() as fleet:
        server = fleet.start_job("a", **build_job(plan, codec, ROUNDS_BY_CODEC[codec]))
        relay, arguments = fleet.open_relay(uses_tls, **link)
        started_at = time.monotonic()
        wait_for_delivery(fleet, server, fleet.start_device("a", *arguments))
        return relay.bytes_up + relay.bytes_down, relay.connection_count, time.monotonic() - started_at


def measure_transfer(plan, codec, uses_tls, link_name):
    clean_bytes, *_ = run_relayed_job(plan, codec, uses_tls, {})
    byte_count, connection_count, seconds = run_relayed_job(plan, codec, uses_tls, POOR_LINKS[link_name])
    return (
        f"{link_name}, codec {codec}, {'TLS' if uses_tls else 'no TLS'}: delivered in {seconds:.0f} s over "
        f"{connection_count} connections. {byte_count:,} bytes are {byte_count / clean_bytes:.2f}x those of "
        "a clean link (target: 1.5x)"
    )


def measure_token_bucket(fleet, hosts, start_remote_device, plan):
    """Run a job over real TCP at 20 kbit/s, whose initial burst makes the link seem fast."""
    limit_rate(hosts, 20_000)
    server = fleet.start_job("a", **build_job(plan, "none", 1))
    started_at = time.monotonic()
    device = start_remote_device()
    wait_for_delivery(fleet, server, device)
    return (
        f"20 kbit/s token bucket, codec none, TLS: delivered in {time.monotonic() - started_at:.0f} s over "
        f"{device.output.count('Connected to')} connections (target: 1)"
    )


def measure_outages(fleet, plan, start_device, start_outage):
    """Return the extra delay of each of `OUTAGES`. A second device on a perfect link paces the rounds."""
    fleet.start_job("ab", **build_job(plan, "none", 10**6, min_devices=2))
    start_device(*fleet.write_trainer(2))
    fleet.start_device("b", *fleet.write_trainer(6))
    fleet.wait_for_rounds(4)
    durations = []
    for seconds, phase in OUTAGES:
        time.sleep(PHASE_OFFSETS_SECONDS[phase])
        start_outage(seconds)
        durations.append(sum(fleet.wait_for_rounds(2)))  # A late outage delays the second of these.
    # Comparing with the fastest round charges any other delay to the outage too.
    round_seconds = min(metrics["seconds"] for metrics in fleet.read_metrics())
    results = [
        f"{seconds} s in {phase}: t{duration - 2 * round_seconds - seconds:+.1f}"
        for (seconds, phase), duration in zip(OUTAGES, durations, strict=True)
    ]
    return f"(target: t+5; a round takes {round_seconds:.1f} s) {', '.join(results)}"


def measure_relay_outages(plan, kind):
    with open_fleet() as fleet:
        relay, arguments = fleet.open_relay(
            True, bits_per_second=OUTAGE_LINK_BITS_PER_SECOND, latency_seconds=0.025
        )
        start_device = partial(fleet.start_device, "a", *arguments)
        start_outage = getattr(relay, OUTAGE_METHODS[kind])
        return f"Outage, {kind} {measure_outages(fleet, plan, start_device, start_outage)}"


def measure_packet_outages(fleet, hosts, start_remote_device, plan):
    def drop_packets(seconds):
        set_packet_loss(hosts, 100)
        timer.submit(lambda: time.sleep(seconds) or set_packet_loss(hosts, 0))

    limit_rate(hosts, OUTAGE_LINK_BITS_PER_SECOND)
    with ThreadPoolExecutor(1) as timer:
        return f"Outage, all packets lost {measure_outages(fleet, plan, start_remote_device, drop_packets)}"


def measure_half_open(plan, link):
    """Return how long a device takes to notice half-open connections, in a job with long training."""
    with open_fleet() as fleet:
        fleet.start_job("a", **build_job(plan, "auto", 10**6))
        relay, arguments = fleet.open_relay(False, **link)
        fleet.start_device("a", *arguments, *fleet.write_trainer(40))
        detection_seconds = []
        for _ in range(8):
            time.sleep(37)
            connection_count = relay.connection_count
            relay.drop_connections()
            started_at = time.monotonic()
            wait_until(lambda count=connection_count: time.sleep(0.1) or relay.connection_count > count, 600)
            detection_seconds.append(time.monotonic() - started_at)
        return (
            f"Half-open, {link or 'fast link'}: noticed after {min(detection_seconds):.1f} to "
            f"{max(detection_seconds):.1f} s (target: 30)"
        )


def measure_second_serve(pause_seconds):
    """Return the time from the start of a second `serve`, with its own broker, to its first round's end."""
    with (
        tempfile.TemporaryDirectory(prefix="fedge-links-") as directory,
        LiveFleet(directory, ("--listen", f"127.0.0.1:{find_free_port()}")) as fleet,
    ):
        fleet.write_job(rounds=1, round={"min_devices": 3})
        server = fleet.start_server()
        fleet.invite_devices(*"abc")
        for seed, name in enumerate("abc"):
            fleet.write_data(name, *make_blobs(seed))
            fleet.start_device(name, exit_arguments=())
        server.assert_exit_code()
        time.sleep(pause_seconds)
        fleet.write_job(name="second", rounds=1)
        fleet.start_server()
        started_at = time.monotonic()
        (metrics,) = wait_until(fleet.read_metrics)
        return (
            f"A second serve after {pause_seconds} s: its first round ends after "
            f"{time.monotonic() - started_at:.1f} s, with {metrics['devices']} of 3 devices"
        )


def measure_idle_traffic(fleet, hosts, start_remote_device, has_server):
    """Count the bytes at the device's interface over two check-in periods, then time its next job."""

    def read_interface_bytes():
        lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
        (fields,) = [line.split() for line in lines if "cable:" in line]
        return int(fields[1]) + int(fields[9])

    server = fleet.start_job("a", *["--stay"] * has_server, rounds=1)
    device = start_remote_device(exit_arguments=())
    device.wait_for_output("The job is done")
    time.sleep(20)
    first_bytes = hosts[1].call_function(read_interface_bytes)
    seconds = 2 * IDLE_POLL_INTERVAL_SECONDS
    time.sleep(seconds)
    month_bytes = (hosts[1].call_function(read_interface_bytes) - first_bytes) * MONTH_SECONDS / seconds
    server.kill_and_wait()
    fleet.write_job(name="second", rounds=1)
    fleet.start_server()
    started_at = time.monotonic()
    wait_until(fleet.read_metrics, 600)
    return (
        f"Idle, {'with' if has_server else 'without'} a server: {month_bytes / 1e6:.2f} MB a month with TLS, "
        f"TCP/IP, Ethernet and ARP (target: 5). A new job's first round ends after "
        f"{time.monotonic() - started_at:.1f} s"
    )


def list_scenarios(plan):
    """Return the functions of each group of scenarios. Each returns a line of results."""
    transfers = itertools.product(reversed(ROUNDS_BY_CODEC), (False, True), POOR_LINKS)
    return {
        "idle": [
            partial(run_in_namespaces, measure_idle_traffic, has_server) for has_server in (False, True)
        ],
        "transfer": [
            *(partial(measure_transfer, plan, *arguments) for arguments in transfers),
            partial(run_in_namespaces, measure_token_bucket, plan),
        ],
        "outage": [
            *(partial(measure_relay_outages, plan, kind) for kind in OUTAGE_METHODS),
            partial(run_in_namespaces, measure_packet_outages, plan),
        ],
        "half-open": [
            partial(measure_half_open, plan, link) for link in ({}, POOR_LINKS["20 kbit/s, 2 s each way"])
        ],
        "restart": [partial(measure_second_serve, 120)],
    }


def print_result(scenario):
    """Run `scenario`, print its result or its error, and return whether it has finished."""
    try:
        print(scenario(), flush=True)
    except Exception:
        print(f"{scenario} failed:\n{traceback.format_exc()}", flush=True)
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", help="the groups of scenarios to run (default: all)")
    groups = parser.parse_args().groups
    with tempfile.TemporaryDirectory(prefix="fedge-links-") as directory, ThreadPoolExecutor(32) as pool:
        torch.manual_seed(0)
        layers = torch.nn.Linear(64, HIDDEN_SIZE), torch.nn.ReLU(), torch.nn.Linear(HIDDEN_SIZE, 10)
        plan = write_plan_file(
            Path(directory) / "model.plan", torch.nn.Sequential(*layers), input_shape=(64,)
        )
        scenarios = list_scenarios(plan)
        futures = []
        for scenario in [scenario for group in groups or scenarios for scenario in scenarios[group]]:
            futures.append(pool.submit(print_result, scenario))
            time.sleep(START_INTERVAL_SECONDS)
        if not all(future.result() for future in futures):
            raise SystemExit(1)


if __name__ == "__main__":
    main()
