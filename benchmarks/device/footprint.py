"""Measure a device's time to its first check-in, its memory in training, and its CPU usage while idle.

python -m benchmarks.device.footprint DATA [--idle 65]

DATA is the output directory of examples/activity/prepare.py.
"""

import argparse
import queue
import statistics
import time
from pathlib import Path

import psutil

from benchmarks.helpers.fleets import BenchmarkFleet, get_peak_memory_mib
from fedge.mqtt_client import Address, Connected, MessageReceived, MqttClient
from fedge.protocol.envelope import ENROLLMENT_TAG

JOB_PATH = Path(__file__).resolve().parents[2] / "examples/activity/job.toml"
DEVICE_COUNT = 5


def time_device_startup(fleet, name, data_directory):
    """Start the device `name`. Return its process and the seconds until the response to its check-in."""
    events = queue.SimpleQueue()

    def wait_for_sealed_message(direction):
        while True:
            match events.get(timeout=30):
                case MessageReceived(topic, payload):
                    if f"/{direction}/" in topic and not payload.startswith(ENROLLMENT_TAG):
                        return

    topics = [f"fedge/+/up/+/{name}", f"fedge/+/down/{name}"]
    with MqttClient(Address("mqtt", "127.0.0.1", fleet.port), f"observer-{name}", topics, events.put):
        assert isinstance(events.get(timeout=30), Connected)
        started_at = time.monotonic()
        device = fleet.start_device(name, data_directory)
        wait_for_sealed_message("up")  # An enrollment request has another tag, so this is the check-in.
        wait_for_sealed_message("down")
        return device, time.monotonic() - started_at


def get_cpu_seconds(process):
    """Return the user and system CPU time of `process`."""
    cpu_times = psutil.Process(process.pid).cpu_times()
    return cpu_times.user + cpu_times.system


def get_directory_size(directory):
    """Return the total size in bytes of the files in `directory`."""
    return sum(path.stat().st_size for path in directory.iterdir())


def measure_idle_cpu(devices, idle_seconds):
    """Print the highest CPU usage among the idle `devices` over `idle_seconds`."""
    time.sleep(1)
    initial_seconds = {device: get_cpu_seconds(device) for device in devices}
    time.sleep(idle_seconds)
    cpu_seconds = max(get_cpu_seconds(device) - initial_seconds[device] for device in devices)
    print(
        f"idle: {cpu_seconds:.2f} s of CPU in {idle_seconds:.0f} s, "
        f"{cpu_seconds / idle_seconds:.3%} of a core"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA", help="the output of examples/activity/prepare.py")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--idle", type=float, default=65, help="seconds; a device polls twice per minute")
    options = parser.parse_args()
    data_directory = options.data.resolve()
    largest_directories = sorted(data_directory.glob("devices/*"), key=get_directory_size)[-DEVICE_COUNT:]
    if not largest_directories:
        parser.error(f"{data_directory} contains no devices/NAME directories")
    names = [directory.name for directory in largest_directories]

    with BenchmarkFleet() as fleet:
        settings = f"rounds={options.rounds}", f"evaluation.data={data_directory / 'test'}"
        server = fleet.start_server(JOB_PATH, names, *settings, stay=True)
        devices = []
        startup_durations = []
        for directory in largest_directories:
            device, seconds = time_device_startup(fleet, directory.name, directory)
            devices.append(device)
            startup_durations.append(seconds)
            time.sleep(1)  # The device now reads its data, which would slow the next device's startup.
        median_seconds = statistics.median(startup_durations)
        print(f"start to check-in: median {median_seconds:.2f} s, longest {max(startup_durations):.2f} s")

        model_paths = [fleet.directory / name / "model.onnx" for name in names]
        fleet.wait_until(lambda: all(path.exists() for path in model_paths), poll_interval_seconds=0.1)
        print(f"peak RSS: {max(map(get_peak_memory_mib, devices)):.1f} MiB")
        libraries = [
            Path(region.path).name
            for device in devices
            for region in psutil.Process(device.pid).memory_maps()
        ]
        assert any("onnxruntime" in name for name in libraries)
        print(f"torch loaded: {any('torch' in name for name in libraries)}", flush=True)

        if options.idle:
            measure_idle_cpu(devices, options.idle)
            assert all(process.poll() is None for process in (server, *devices))


if __name__ == "__main__":
    main()
