"""Compare a live device's rounds and peak memory with eager torch, on one thread and in processor time.

python -m benchmarks.device.fine_tuning [--rounds 6] [--plans DIRECTORY] [CASE ...]

A round on the device is its whole task, including the check and the encoding of its update. The first round
also includes reading the data and loading the model. A later round is the mean of the others, since the
device measures its rounding error in only some. For torch, a round is the median epoch after the first.
The device's peak covers its whole process, from the download to the export. Pretrained weights come from the
Hugging Face hub, and need timm, torchvision, transformers and peft.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.device.fine_tuning_models import CASES, LEARNING_RATE, make_examples
from benchmarks.helpers.fleets import BenchmarkFleet, get_peak_memory_mib
from broker_server.compiler import compile_model
from fedge import settings

TARGETS = "Targets: at most half of torch's memory; for resnet 200 MiB, and with int8 a download of 12 MB."
HEADER = "case         torch s  first s  (target)     later s   (target)       MiB  torch MiB  download MB"


def run_device(case, plan_path, round_count):
    """Run a job on one live device. Return its seconds per round, peak MiB and stored download in bytes."""
    with BenchmarkFleet() as fleet:
        np.savez(fleet.directory / "data.npz", **make_examples(case))
        job_path = fleet.directory / "job.toml"
        job_path.write_text(
            f'rounds = {round_count}\nmodel.source = "{plan_path}"\nround.deadline = 600\n'
            f"training = {{batch_size = {case.batch_size}, learning_rate = {LEARNING_RATE}}}\n"
        )
        fleet.start_server(job_path, ["pi"], stay=True)
        client_path = Path(__file__).with_name("timed_client.py")
        device = fleet.start_process(
            sys.executable, client_path, "pi.invite", "--data=data.npz", "--state=pi"
        )
        fleet.wait_until((fleet.directory / "pi/model.onnx").exists, poll_interval_seconds=0.5)
        preparation_durations, durations = (
            [float(seconds) for seconds in re.findall(rf"task {kind} (\S+)", device.output)]
            for kind in ("prepare", "train")
        )
        assert len(durations) == round_count, device.output
        durations[0] += sum(preparation_durations)
        paths = [
            path
            for name in ("run-*.job", "run-*.plan", "frozen-*")
            for path in fleet.directory.glob(f"pi/*/{name}")
        ]
        return durations, get_peak_memory_mib(device), sum(path.stat().st_size for path in paths)


def run_torch(name, round_count):
    """Train the case `name` in a new process. Return its seconds per epoch and its peak MiB."""
    command = [sys.executable, "-m", "benchmarks.device.fine_tuning_models", name, str(round_count)]
    output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    peak_mib, *durations = map(float, output.splitlines()[-1].split())
    return durations, peak_mib


def measure_case(name, plan_directory, round_count):
    """Compile the case `name` unless `plan_directory` has its plan, and print its row."""
    case = CASES[name]
    plan_path = plan_directory / f"{name}.plan"
    if not plan_path.exists():
        plan, weights = compile_model(
            msgspec.convert(case.settings, settings.Model), Path(), 0, case.build_model()
        )
        plan.save(plan_path, weights)
    durations, peak_mib, download_bytes = run_device(case, plan_path, round_count)
    torch_durations, torch_peak_mib = run_torch(name, round_count)
    torch_seconds = statistics.median(torch_durations[1:])
    later_seconds = statistics.mean(durations[1:])
    print(
        f"{name:12} {torch_seconds:7.3f} {durations[0]:7.3f} {torch_seconds / durations[0]:5.2f}x "
        f"({case.first_target or '-':>3}) {later_seconds:8.4f} {torch_seconds / later_seconds:7.2f}x "
        f"({case.later_target:3}) {peak_mib:5.0f} {torch_peak_mib:10.0f} {download_bytes / 1e6:12.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=6, help="at least 2")
    parser.add_argument("--plans", type=Path, metavar="DIRECTORY", help="keep and reuse compiled plans here")
    options = parser.parse_args()
    print(TARGETS, HEADER, sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in options.cases:
            measure_case(name, (options.plans or Path(temporary_directory)).resolve(), options.rounds)


if __name__ == "__main__":
    main()
