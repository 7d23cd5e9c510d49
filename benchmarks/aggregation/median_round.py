"""Measure the server's memory in a live median round of 200 devices and 5M parameters.

    python -m benchmarks.aggregation.median_round

The server is `fedge serve` on Mosquitto. The devices are the real state machines on real connections,
all in this process, and they send prepared updates. Needs about 3 GB of memory.
"""

import queue
import random
import re
import subprocess
import threading
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from benchmarks.helpers.fleets import TIMEOUT_SECONDS, BenchmarkFleet
from broker_server.load_test.processes import SERVER_COMMAND
from edge_client.protocol.model_cache import ModelCache
from edge_client.protocol.state_machine import DeviceStateMachine
from edge_client.protocol.state_store import OutboxEntry
from edge_client.protocol.work_items import PreparationResult, WorkItem
from fedge import codecs
from fedge.model.input_spec import TensorSpec
from fedge.model.layout import TensorInfo
from fedge.model.plan import Plan
from fedge.mqtt_client import Address, Connected, MessageReceived, MqttClient
from fedge.protocol.envelope import Publish
from fedge.protocol.invite import Invite
from fedge.protocol.messages import TaskResult
from fedge.protocol.update_report import UNMEASURED_STEP
from fedge.storage import MemoryDisk

DEVICE_COUNT = 200
PARAMETER_COUNT = 5_000_000
TARGET_MIB = 512
TIMER_INTERVAL_SECONDS = 0.2


class DigestOnlyModelCache(ModelCache):
    """A cache that stores only the digest, because 200 model copies do not fit in memory."""

    digest = b""

    def apply_delta(self, delta, data):
        self.digest = delta.digest


def run_devices(fleet, names, payloads, is_finished):
    """Run a state machine for each of `names`, uploading `payloads`, until `is_finished()` is true."""
    events = queue.SimpleQueue()
    devices = {}
    for name in names:
        invite = Invite.load(fleet.directory / f"{name}.invite")
        machine = DeviceStateMachine(invite, MemoryDisk(), random.Random(), DigestOnlyModelCache)
        on_event = lambda event, name=name: events.put((name, event))  # noqa: E731
        mqtt_client = MqttClient(Address.parse(invite.address), name, machine.channel.subscriptions, on_event)
        devices[name] = machine, fleet.enter_context(mqtt_client)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    next_timer_poll = 0.0
    while not is_finished():
        assert time.monotonic() < deadline, f"the round did not finish in {TIMEOUT_SECONDS} s"
        name = event = None
        if time.monotonic() < next_timer_poll:
            with suppress(queue.Empty):
                name, event = events.get(timeout=TIMER_INTERVAL_SECONDS)
        else:
            next_timer_poll = time.monotonic() + TIMER_INTERVAL_SECONDS
        for device_name in [name] if name else names:  # Without an event, run every device's timers.
            machine, mqtt_client = devices[device_name]
            now = time.monotonic()
            match event:
                case Connected():
                    machine.handle_connected(now)
                case MessageReceived(topic, data):
                    machine.handle_message(topic, data, now)
            machine.handle_timer(now)
            for action in chain.from_iterable(iter(machine.take_actions, [])):  # An action can cause more.
                match action:
                    case Publish(topic, data):
                        mqtt_client.publish(topic, data)
                    case WorkItem(task) if task.kind == "prepare":
                        machine.handle_outcome(PreparationResult((PARAMETER_COUNT,), 1), now)
                    case WorkItem(task) if task.kind == "train":
                        update = TaskResult(
                            task.run_id, task.stage, 1, memoryview(payloads[int(device_name) % len(payloads)])
                        )
                        machine.handle_outcome(
                            OutboxEntry(task.run_id, task.stage, msgspec.msgpack.encode(update)), now
                        )


def main():
    """Run one round, verify its result, and print the server's peak memory."""
    rng = np.random.default_rng(0)
    payloads = [codecs.encode([rng.standard_normal(PARAMETER_COUNT, np.float32)], "int8") for _ in range(5)]
    plan = Plan(
        (TensorInfo("w", (PARAMETER_COUNT,)),),
        {"w": "w"},
        {},
        TensorSpec((1,), "float32"),
        None,
        "mse",
        0,
        (),
        True,
        1,
    )
    initial_weights = rng.standard_normal(PARAMETER_COUNT, np.float32)
    names = [str(index) for index in range(DEVICE_COUNT)]
    with BenchmarkFleet() as fleet:
        plan.save(fleet.directory / "model.plan", initial_weights)
        (fleet.directory / "job.toml").write_text(
            'name = "median"\nrounds = 1\n[model]\nsource = "model.plan"\n'
            f'[round]\nmin_devices = {DEVICE_COUNT}\ndeadline = 900\n[aggregation]\nrule = "median"\n'
            '[compression]\ncodec = "int8"\n'  # The default would round the initial weights too.
        )
        # Without a configuration file, Mosquitto listens only on loopback.
        fleet.start_process("mosquitto", "-p", fleet.port)
        url = f"mqtt://127.0.0.1:{fleet.port}"
        subprocess.run(
            [*SERVER_COMMAND, "invite", *names, "--address", url],
            cwd=fleet.directory,
            check=True,
            capture_output=True,
        )
        server = fleet.start_process(*SERVER_COMMAND, "serve", "--broker", url)
        fleet.run_directory = fleet.directory / "fedge-home/runs/median"
        status_path = Path(f"/proc/{server.pid}/status")
        peak_mib = 0.0
        finished = threading.Event()

        def sample_server_memory():
            """Track the peak of RssAnon, which excludes mapped journals because they are page cache."""
            nonlocal peak_mib
            while "round 1/1" not in server.output:
                anonymous_kib = int(re.search(r"RssAnon:\s*(\d+)", status_path.read_text())[1])
                peak_mib = max(peak_mib, anonymous_kib / 1024)
                time.sleep(0.005)
            finished.set()

        threading.Thread(target=sample_server_memory, daemon=True).start()
        run_devices(fleet, names, payloads, finished.is_set)
        (metrics,) = fleet.read_metrics()
        model = safetensors.numpy.load_file(fleet.run_directory / "model.safetensors")["w"]
    median = np.median([codecs.decode(payload)[0] for payload in payloads], axis=0)
    # The server adopts the published model, whose change is rounded up or down by less than one step.
    np.testing.assert_allclose(model, initial_weights + median, atol=UNMEASURED_STEP * median.std())
    print(
        f"{metrics['devices']} updates, {metrics['bytes_up'] / 1e6:.0f} MB up in {metrics['seconds']:.0f} s"
    )
    print(f"the server allocated at most {peak_mib:.0f} MiB (target: under {TARGET_MIB})")


if __name__ == "__main__":
    main()
