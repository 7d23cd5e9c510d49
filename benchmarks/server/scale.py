"""Measure what `fedge bench --end-to-end` omits: raw MQTT throughput, restarts, floods and Dask workers.

python -m benchmarks.server.scale subscriber|restart|noise|cluster [--devices N]

Everything runs on loopback, through the machine's Mosquitto, with a tenth of the devices in a round.
"""

import argparse
import multiprocessing
import os
import queue
import random
import time

from distributed import Client, LocalCluster
from paho.mqtt import client as mqtt

from broker_server.fleet.home_directory import HomeDirectory
from broker_server.fleet.registry import BrokerEndpoint
from broker_server.load_test.harness import LoadTestHarness, get_peak_memory_mib
from edge_client.protocol.state_machine import DeviceStateMachine
from fedge.mqtt_client import MessageReceived, MqttClient
from fedge.protocol.envelope import Publish
from fedge.protocol.limits import CHUNK_BYTES
from fedge.protocol.messages import CheckIn, Chunk
from fedge.protocol.reasons import ReasonCode
from fedge.storage import MemoryDisk

PARAMETER_COUNT = 200_000
UPDATES_PER_SENDER = 5
FLOOD_MESSAGES_PER_SECOND = 5000  # One message in ten is a full chunk.
MAX_FLOOD_SECONDS = 60
spawn_context = multiprocessing.get_context("spawn")


def run_subscriber(port, message_count, results):
    """Receive `message_count` updates in paho's own loop, with a callback that only records times.

    Put None on the queue `results` once subscribed, and then the rates per wall-clock and per CPU second.
    """
    timestamps = []

    def on_message(client, _, message):
        if len(message.payload) > 1000:
            timestamps.append((time.monotonic(), time.process_time()))
        if len(timestamps) == message_count:
            client.disconnect()

    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.on_message = on_message
    client.on_subscribe = lambda *_: results.put(None)
    client.connect("127.0.0.1", port)
    client.subscribe("fedge/+/up/+/+")
    client.loop_forever()
    results.put(
        [message_count / (end - start) for start, end in zip(timestamps[0], timestamps[-1], strict=True)]
    )


def measure_subscriber(harness):
    """Print the throughput of a bare MQTT subscriber, which is an upper bound for the server's."""
    generator = harness.load_generator
    tasks = []
    generator.should_defer = lambda work: tasks.append(work.task) or True
    harness.run_until(lambda: tasks)
    senders = generator.clients[:1000]
    payload = os.urandom(len(generator.get_update(tasks[0], "any").payload))
    harness.kill_server()
    results = spawn_context.Queue()
    arguments = harness.addresses[0].port, UPDATES_PER_SENDER * len(senders), results
    spawn_context.Process(target=run_subscriber, args=arguments, daemon=True).start()
    results.get(timeout=30)
    deadline = time.monotonic() + 60
    for _ in range(UPDATES_PER_SENDER):
        for index, client in enumerate(senders):
            client.publish(Publish(f"fedge/bare/up/0/{index}", payload))
            client.process_actions()
    generator.run_until(lambda: not results.empty() or time.monotonic() > deadline)
    wall_rate, cpu_rate = results.get_nowait()
    print(
        f"Bare subscriber: {wall_rate:,.0f} messages/s of {len(payload):,} bytes, {cpu_rate:,.0f} per core."
    )


def measure_reconnection(harness, label):
    """Print the time, messages, CPU and memory that a restarted server needs to answer every device."""
    generator = harness.load_generator
    device_count = len(generator.clients)
    started_at = time.monotonic()
    initial_sent_count = generator.sent_count
    first = latest = harness.run_until(lambda: "Resuming" in harness.server_log)
    initial_memory_mib = get_peak_memory_mib(harness.server.pid)
    message_rates = []
    while not all(client.last_response_at > started_at for client in generator.clients):
        previous = latest
        latest = harness.run_until(lambda sample=previous: time.monotonic() > sample.timestamp + 1)
        message_count = latest.message_count - previous.message_count
        message_rates.append(message_count / (latest.timestamp - previous.timestamp))
    elapsed_seconds = latest.timestamp - first.timestamp
    messages_per_device = (generator.sent_count - initial_sent_count) / device_count
    cpu_ms_per_device = 1000 * (latest.server_cpu_seconds - first.server_cpu_seconds) / device_count
    kib_per_device = 1024 * (get_peak_memory_mib(harness.server.pid) - initial_memory_mib) / device_count
    print(f"{label}: all devices have a response within {elapsed_seconds:.0f} s of the server's start.")
    print(f"  {messages_per_device:.2f} messages per device, at most {max(message_rates):,.0f} per second.")
    print(f"  Each device costs the server {cpu_ms_per_device:.2f} ms and {kib_per_device:.1f} KiB.")


def measure_restarts(harness):
    """Restart the server during a round, then the server and the broker, and print the cost of each."""
    generator = harness.load_generator
    harness.run_until_round(1)
    generator.should_defer = lambda _: True  # Without updates, all messages are due to the reconnection.
    devices_per_round = len(generator.clients) // 10
    harness.run_until(
        lambda: sum(client.machine.is_working for client in generator.clients) >= devices_per_round
    )
    harness.kill_server()
    harness.start_server()
    measure_reconnection(harness, "The server restarts")
    harness.kill_server()
    harness.stop_mosquitto()
    harness.start_mosquitto()
    harness.start_server()
    measure_reconnection(harness, "The server and the broker restart")
    generator.release_deferred()
    harness.run_until_round(2)
    print(f"The interrupted round aggregated {harness.metrics[1]['devices']:,} updates.")


def flood_server(invite, address, sent_counter):
    """Enroll with `invite`, then send correctly encrypted messages and count them in `sent_counter`."""
    machine = DeviceStateMachine(invite, MemoryDisk(), random.Random())
    channel = machine.channel
    events = queue.SimpleQueue()
    with MqttClient(address, "noisy", channel.subscriptions, events.put) as client:
        events.get(timeout=30)
        while machine.store.identity.enrollment_request:
            client.publish(*channel.seal_request(CheckIn(), progress=True))
            event = events.get(timeout=30)
            if isinstance(event, MessageReceived):
                machine.handle_message(event.topic, event.payload, 0)
        chunk = Chunk(b"", 0, bytes(CHUNK_BYTES))
        started_at = time.monotonic()
        for index in range(FLOOD_MESSAGES_PER_SECOND * MAX_FLOOD_SECONDS):
            message = CheckIn(pause_code=ReasonCode.STOPPED) if index % 10 else chunk
            client.publish(*channel.seal_request(message, progress=True))
            if index % 50 == 0:
                sent_counter.value = index
                time.sleep(max(started_at + index / FLOOD_MESSAGES_PER_SECOND - time.monotonic(), 0))


def measure_flood(harness):
    """Print the round time without and with one device that floods the server."""
    sent_counter = spawn_context.Value("q")

    def time_ten_rounds():
        """Return the seconds per round and the flood's messages per second."""
        start = harness.run_until_round(len(harness.metrics) + 1)
        initial_sent_count = sent_counter.value
        end = harness.run_until_round(start.round_count + 10)
        seconds = end.timestamp - start.timestamp
        return seconds / 10, (sent_counter.value - initial_sent_count) / seconds

    harness.run_until_round(10)
    baseline_seconds, _ = time_ten_rounds()
    fleet = HomeDirectory(harness.directory / "home").fleet
    (invite,) = fleet.create_invites(["noisy"], BrokerEndpoint("outside", ""))
    arguments = invite, harness.addresses[0], sent_counter
    spawn_context.Process(target=flood_server, args=arguments, daemon=True).start()
    harness.run_until(lambda: sent_counter.value)
    flooded_seconds, flood_rate = time_ten_rounds()
    print(f"A round takes {baseline_seconds:.3f} s without a flood.")
    print(f"It takes {flooded_seconds:.3f} s with a flood of {flood_rate:,.0f} messages/s.")
    print(f"The server's peak memory is {get_peak_memory_mib(harness.server.pid):.0f} MiB.")


def measure_cluster(device_count):
    """Print the CPU time per update of the server and of two Dask workers."""
    loopback_options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback_options) as cluster,
        Client(cluster) as client,
        create_harness(device_count, f"--scheduler={cluster.scheduler_address}") as harness,
    ):
        start = harness.run_until_round(10)
        initial_worker_seconds = sum(client.run(time.process_time).values())
        end = harness.run_until_round(15)
        worker_seconds = sum(client.run(time.process_time).values()) - initial_worker_seconds
    update_count = end.update_count - start.update_count
    server_seconds = end.server_cpu_seconds - start.server_cpu_seconds
    print(
        f"An update costs the server {1000 * server_seconds / update_count:.2f} ms, "
        f"and the workers {1000 * worker_seconds / update_count:.2f} ms."
    )


def create_harness(device_count, *server_arguments):
    """Return a load test on Mosquitto that selects a tenth of `device_count` devices per round."""
    return LoadTestHarness(device_count, device_count // 10, PARAMETER_COUNT, "mosquitto", server_arguments)


def main():
    scenarios = {"subscriber": measure_subscriber, "restart": measure_restarts, "noise": measure_flood}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenario", choices=[*scenarios, "cluster"])
    parser.add_argument("--devices", type=int, default=1000)
    options = parser.parse_args()
    if options.scenario == "cluster":
        measure_cluster(options.devices)
    else:
        with create_harness(options.devices) as harness:
            scenarios[options.scenario](harness)


if __name__ == "__main__":
    main()
