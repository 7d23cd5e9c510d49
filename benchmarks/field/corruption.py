"""Damages each stored file of a killed fleet in turn, and restarts the fleet. It needs root and Mosquitto.

    python -m benchmarks.field.corruption [plain] [secure] [private] [--seed N] [--files GLOB]

A server with its own Mosquitto and three devices are killed in mid-round, with an update in the journal and
another in an outbox. Each file of the server's home and of one device's state is then truncated, zeroed and
bit-flipped. A case passes if the job ends with the undisturbed model on the server and all devices, or if a
process exits with the file's name and a fix.
"""

import argparse
import random
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import onnxruntime
import safetensors.numpy

from benchmarks.helpers.fleets import kill_process_tree
from tests.helpers.file_damage import DAMAGE_METHODS, damage_content
from tests.helpers.live_fleet import LiveFleet, make_blobs, wait_until
from tests.helpers.namespaces import create_host_pair

TIMEOUT_SECONDS = 90
DEVICE_NAMES = ("a", "b", "c")
FIX_PATTERN = re.compile(r"Restore|[Dd]elete|Copy|Upgrade")
COMMON_JOB = {"round": {"min_devices": 3}, "evaluation": {"holdout": 0.2}}
JOBS = {
    "plain": COMMON_JOB | {"rounds": 14, "data": {"standardize": True}},
    "secure": COMMON_JOB | {"rounds": 5, "privacy": {"secure_aggregation": True}},
    "private": {
        "rounds": 5,
        "round": {"min_devices": 3},
        "privacy": {"unit": "example", "epsilon": 8.0},
    },
}
# Secure rounding is not seeded, so an output may differ by this multiple of two undisturbed runs' distance.
NOISE_MULTIPLE = 3
# Nor is privacy noise, so this job passes only by stopping. Its other files are those of the plain job.
FILE_PATTERNS = {"private": "a/privacy/spent-*"}


def start_fleet(fleet):
    """Start the server, and then the devices unless it exits. Return the processes."""
    server = fleet.start_server(wait=False)
    fleet.callback(kill_process_tree, server)
    wait_until(lambda: "Devices connect to" in server.output or server.poll() is not None)
    if server.poll() is not None:
        return [server]
    return [server, *(fleet.start_device(name, "--monthly-budget=1GB") for name in DEVICE_NAMES)]


def create_snapshot(directory, job, host):
    """Run `job` in `directory`, and kill every process while the server waits for the last device."""
    with LiveFleet(directory, ("--listen", f"{host.ip}:8883")) as fleet:
        fleet.write_job(**job)
        fleet.invite_devices(*DEVICE_NAMES, "--address", f"mqtts://{host.ip}:8883")
        for seed, name in enumerate(DEVICE_NAMES):
            fleet.write_data(name, *make_blobs(seed, 200))
        server, *devices = start_fleet(fleet)
        wait_until(lambda: len(fleet.read_metrics()) >= 2)
        while not list(directory.glob("c/*/outbox")):
            devices[-1].send_signal(signal.SIGCONT)
            time.sleep(0.001)
            devices[-1].send_signal(signal.SIGSTOP)
            time.sleep(0.002)
        time.sleep(2)
        assert server.poll() is None, "the job ended before it was interrupted"


def restore_snapshot(snapshot, directory):
    """Replace `directory` by a copy of `snapshot`."""
    shutil.rmtree(directory)
    shutil.copytree(snapshot, directory)


def read_outputs(fleet):
    """Return the server's models, the devices' predictions, and each round's participants."""
    outputs = {}
    for path in sorted(fleet.run_directory.glob("*.safetensors")):
        arrays = safetensors.numpy.load_file(path)
        outputs[path.name] = np.concatenate([arrays[name].ravel() for name in sorted(arrays)])
    for name in DEVICE_NAMES:
        session = onnxruntime.InferenceSession(fleet.directory / name / "model.onnx")
        outputs[name] = session.run(None, {session.get_inputs()[0].name: make_blobs(9)[0]})[0]
    outputs["participants"] = np.array([len(line["devices"]) for line in fleet.read_metrics("rounds.jsonl")])
    outputs["rounds"] = np.array([line["round"] for line in fleet.read_metrics()])
    return outputs


def resume_fleet(directory, host):
    """Restart the fleet. Return its outputs if it finishes, and otherwise None, with the deciding log."""
    with LiveFleet(directory, ("--listen", f"{host.ip}:8883")) as fleet:
        processes = start_fleet(fleet)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            for process in processes:
                if process.poll():
                    return None, process.output
            if all(process.poll() == 0 for process in processes):
                return read_outputs(fleet), "".join(process.output for process in processes)
            time.sleep(0.05)
        return None, "".join(process.output for process in processes) + "\nTimed out."


def classify_outcome(outputs, log, expected, repeated, path):
    """Return "finished", "stopped", or a description of the failure."""
    last_line = log.strip().rpartition("\n")[2]
    if "Traceback" in log:
        return f"TRACEBACK: {last_line}"
    if outputs is None:
        names_file = path.name.removesuffix("-wal").removesuffix("-shm") in last_line
        return "stopped" if names_file and FIX_PATTERN.search(last_line) else f"UNEXPLAINED: {last_line}"
    is_rounding_random = repeated is not None
    for name, values in expected.items():
        limit = NOISE_MULTIPLE * np.linalg.norm(repeated[name] - values) if is_rounding_random else 0
        actual = outputs.get(name, np.empty(0))
        error = np.linalg.norm(actual - values) if actual.shape == values.shape else np.inf
        if not error <= limit:
            return f"WRONG: {name}, by {error / np.linalg.norm(values):.2%}"
    return "finished"


def sweep_job(name, host, seed, pattern):
    """Print the outcome of each case for the job `name`, and return the count of each outcome."""
    rng = random.Random(seed)
    counts = Counter()
    with tempfile.TemporaryDirectory(prefix="fedge-bench-") as root:
        directory = Path(root, "fleet")
        create_snapshot(directory, JOBS[name], host)
        snapshot = shutil.copytree(directory, Path(root, "snapshot"))
        expected, log = resume_fleet(directory, host)
        assert expected, log
        repeated = None
        if name == "secure":
            restore_snapshot(snapshot, directory)
            repeated, _ = resume_fleet(directory, host)
        tops = ("home", "c") if pattern == "*" else ("home", *DEVICE_NAMES)
        paths = [path for top in tops for path in sorted((snapshot / top).rglob("*"))]
        for path in paths:
            relative_path = path.relative_to(snapshot)
            if not (path.is_file() and path.stat().st_size and fnmatch(relative_path, pattern)):
                continue
            outcomes = []
            for method in DAMAGE_METHODS:
                restore_snapshot(snapshot, directory)
                (directory / relative_path).write_bytes(damage_content(path.read_bytes(), method, rng))
                outcome = classify_outcome(*resume_fleet(directory, host), expected, repeated, path)
                counts[outcome if outcome.islower() else "failed"] += 1
                outcomes.append(f"{method} {outcome}")
            print(f"{name:8} {relative_path!s:44} {', '.join(outcomes)}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--files", metavar="GLOB")
    args = parser.parse_args()
    counts = Counter()
    with create_host_pair() as (host, _):
        for name in args.jobs:
            counts += host.call_function(
                sweep_job, name, host, args.seed, args.files or FILE_PATTERNS.get(name, "*")
            )
    print(
        f"{counts['finished']} cases finished with the right model, {counts['stopped']} stopped with the "
        f"file's name and a fix, and {counts['failed']} failed (target 0)."
    )


if __name__ == "__main__":
    main()
