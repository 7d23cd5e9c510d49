"""Twenty real `fedge-client --once` processes that wake in turn, each with one class of twenty.

Each device starts when the previous one has exited, so no two are ever online together, and one pass over
the fleet stands for an hour. The reference is a simulation of the same job on devices that stay online.
"""

import argparse
import itertools
import re
import statistics
import time

import numpy as np
import safetensors.numpy

from benchmarks.helpers.fleets import BenchmarkFleet
from broker_server import simulate
from broker_server.load_test.processes import SERVER_COMMAND

DEVICE_COUNT = 20
FEATURE_COUNT = 32
MAX_AWAKE_SECONDS = 60
DECLARED_PERIOD_SECONDS = 300  # A pass must fit in this, even on a loaded machine.
MODEL = f"import torch\n\ndef build():\n    return torch.nn.Linear({FEATURE_COUNT}, {DEVICE_COUNT})\n"
JOB = f"""name = "job"
model = {{ source = "model.py:build", input_shape = [{FEATURE_COUNT}] }}
training = {{ learning_rate = 0.5 }}
evaluation = {{ data = "test.npz" }}
"""
SETTINGS = {"holdout": "evaluation.holdout=0.2", "secure": "privacy.secure_aggregation=true"}


def write_inputs(directory, names):
    """Write the job, a test set, and one class for each of `names`."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(DEVICE_COUNT, FEATURE_COUNT))

    def write_examples(path, y):
        np.savez(path, x=rng.normal(centers[y], 1.5).astype(np.float32), y=y)

    (directory / "model.py").write_text(MODEL)
    (directory / "job.toml").write_text(JOB)
    (directory / "data").mkdir()
    write_examples(directory / "test.npz", rng.integers(DEVICE_COUNT, size=2000))
    for label, name in enumerate(names):
        write_examples(directory / f"data/{name}.npz", np.full(100, label))


def wake_devices(fleet, server, names):
    """Wake each of `names` in turn until `server` exits. Return the seconds of each wake."""
    durations = []
    for name in itertools.cycle(names):
        if server.poll() is not None:
            break
        woke_at = time.monotonic()
        device = fleet.start_device(
            name, f"data/{name}.npz", "--once", f"--wake-every={DECLARED_PERIOD_SECONDS}"
        )
        device.wait(MAX_AWAKE_SECONDS)
        assert re.search(r"^next_wake_seconds=\d+$", device.output, re.MULTILINE), device.output
        durations.append(time.monotonic() - woke_at)
    assert server.returncode == 0, server.output
    return durations


def measure_job(kind, round_count):
    """Run the job of `kind` on sleeping devices, and print its figures beside their targets."""
    names = [f"device-{index:02}" for index in range(DEVICE_COUNT)]
    settings = [SETTINGS[kind], f"rounds={round_count}"]
    with BenchmarkFleet() as fleet:
        write_inputs(fleet.directory, names)
        fleet.run_directory = fleet.directory / "fedge-home/runs/job"
        arguments = [f"--listen=127.0.0.1:{fleet.port}", *(f"--set={setting}" for setting in settings)]
        server = fleet.start_process(*SERVER_COMMAND, "serve", "job.toml", *arguments)
        fleet.wait_until(lambda: "Devices connect to" in server.output)
        fleet.wait_for_exit(fleet.start_process(*SERVER_COMMAND, "invite", *names))
        durations = wake_devices(fleet, server, names)
        metrics = fleet.read_metrics()
        model = safetensors.numpy.load_file(fleet.run_directory / "model.safetensors")
        exports = [path.read_bytes() for path in fleet.directory.glob("device-*/model.onnx")]
        online = simulate(fleet.directory / "job.toml", data=fleet.directory / "data", overrides=settings)
    difference = max(np.abs(model[name] - online.model[name]).max() for name in model)
    pass_seconds = DEVICE_COUNT * statistics.mean(durations)
    print(
        f"{kind}: {round_count} rounds, "
        f"an hour compressed to {pass_seconds:.0f} s ({3600 / pass_seconds:.0f}-fold)\n"
        f"  devices in each round: {[row['devices'] for row in metrics]} (target {DEVICE_COUNT})\n"
        f"  accuracy: {metrics[-1]['accuracy']:.2%} (always on: {online.metrics[-1]['accuracy']:.2%}); "
        f"largest difference of a weight: {difference:.1e}\n"
        f"  devices with model.onnx: {len(exports)} (target {DEVICE_COUNT}), {len(set(exports))} distinct\n"
        f"  wakes of a device: {len(durations) / DEVICE_COUNT:.1f}; seconds awake: median "
        f"{statistics.median(durations):.1f}, longest {max(durations):.1f} (target {MAX_AWAKE_SECONDS})"
    )


def main():
    """Measure the jobs that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=SETTINGS, help="default: both")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    for kind in [args.job] if args.job else SETTINGS:
        measure_job(kind, args.rounds)


if __name__ == "__main__":
    main()
