"""Measure the network traffic and the accuracy of live devices, with the default codec and with none.

python -m benchmarks.compression.traffic [--data DIRECTORY] [--results FILE] [--simulate] [JOB ...]

A TCP relay counts every byte in both directions, including enrollment, the first download and the delivery
of the final model. A ratio is the size of the float32 weights, once in each direction for each counted
update, over those bytes. The exit status is 1 if a job misses a target. traffic_jobs.py defines the jobs.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from benchmarks.compression.traffic_jobs import JOBS
from benchmarks.helpers.fleets import BenchmarkFleet
from benchmarks.helpers.results_file import ResultsFile
from benchmarks.helpers.shaping_relay import ShapingRelay
from broker_server import simulate
from fedge.job import Job

FLOAT32_OVERRIDES = ["compression.codec=none"]


class TrafficResult(NamedTuple):
    """The accuracy and the traffic of one run."""

    accuracy_percent: float
    bytes_up: int
    bytes_down: int
    reported_bytes_up: int  # This and the next field sum the rounds' metrics, without the final delivery.
    reported_bytes_down: int
    float32_bytes: int  # This is the size of the raw float32 tensors in one direction.

    @classmethod
    def from_run(cls, job, metrics, weights, bytes_up, bytes_down):
        """Summarize a run of `job`, given each round's `metrics` and the final state dict `weights`."""
        accuracy = np.mean([record["accuracy"] for record in metrics[-job.averaged_round_count :]])
        *reported_bytes, update_count = (
            sum(record[key] for record in metrics) for key in ("bytes_up", "bytes_down", "devices")
        )
        float32_bytes = 4 * sum(tensor.size for tensor in weights.values()) * update_count
        return cls(100 * accuracy, bytes_up, bytes_down, *reported_bytes, float32_bytes)

    @property
    def ratio(self):
        """The float32 weights' bytes over the measured bytes, in both directions."""
        return 2 * self.float32_bytes / (self.bytes_up + self.bytes_down)


def measure_live(job, seed, overrides=(), data_directory=None):
    """Run `job` with `overrides` as processes, through a relay, and return a TrafficResult."""
    with BenchmarkFleet() as fleet:
        paths = job.write_data(fleet.directory, seed, data_directory)
        overrides = [*job.list_overrides(seed, paths), *overrides]
        server = fleet.start_server(job.path, list(paths.devices), *overrides)
        with ShapingRelay(fleet.port) as relay:
            arguments = "--broker", relay.url, "--exit-when-done"
            devices = [fleet.start_device(name, path, *arguments) for name, path in paths.devices.items()]
            fleet.wait_for_exit(server, *devices)
        metrics = fleet.read_metrics()
        settings = Job.load(job.path, overrides)
        round_size = settings.round.devices or len(devices)
        assert [record["devices"] for record in metrics] == [round_size] * settings.rounds
        assert all((fleet.directory / name / "model.onnx").exists() for name in paths.devices)
        weights = safetensors.numpy.load_file(fleet.run_directory / "model.safetensors")
    return TrafficResult.from_run(job, metrics, weights, relay.bytes_up, relay.bytes_down)


def measure_simulated(job, seed, overrides=(), data_directory=None):
    """Simulate `job` with `overrides`, and return a TrafficResult with the simulator's byte counts."""
    with tempfile.TemporaryDirectory() as directory:
        paths = job.write_data(Path(directory), seed, data_directory)
        overrides = [*job.list_overrides(seed, paths), *overrides]
        result = simulate(job.path, data=paths.devices, overrides=overrides, threads=1)
    return TrafficResult.from_run(job, result.metrics, result.model, result.bytes_up, result.bytes_down)


def get_float32_result(results_file, name, seed, measure=measure_live, data_directory=None):
    """Return the TrafficResult of the job `name` with `codec = "none"`, from `results_file` if it has one."""
    run = partial(measure, JOBS[name], seed, FLOAT32_OVERRIDES, data_directory)
    return TrafficResult(*results_file.get_or_measure((name, seed, measure.__name__), run))


def average_results(results):
    """Return the field-wise mean of `results`."""
    return TrafficResult(*np.mean(results, axis=0))


def print_result(name, codec, seed, result):
    """Print the table row of the TrafficResult `result`."""
    accuracy, bytes_up, bytes_down, *reported_bytes, float32_bytes = result
    ratios = float32_bytes / bytes_up, float32_bytes / bytes_down, result.ratio
    size_cells = "".join(f"{size / 1e6:10.3f}" for size in (bytes_up, bytes_down, *reported_bytes))
    ratio_cells = "".join(f"{ratio:7.1f}x" for ratio in ratios)
    print(f"{name:13}{codec:9}{seed:<5}{accuracy:7.2f}%{size_cells}{ratio_cells}", flush=True)


def check_targets(name, result, reference):
    """Print `result` beside the targets of the job `name`, and return whether it meets both."""
    job = JOBS[name]
    accuracy_gap = reference.accuracy_percent - result.accuracy_percent
    is_met = result.ratio >= job.target_ratio and accuracy_gap <= job.max_accuracy_gap
    print(
        f"{name}: {result.ratio:.1f}x fewer bytes (target: {job.target_ratio}x), {accuracy_gap:.2f} points "
        f"behind float32 (at most {job.max_accuracy_gap}): {'pass' if is_met else 'FAIL'}\n"
    )
    return is_met


def parse_arguments():
    """Parse and validate the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(JOBS), help=f"of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--data", type=Path, help="the directory of the data sets' archives")
    parser.add_argument("--results", type=Path, help="append each float32 run to this file, and reuse them")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--simulate", action="store_true", help="use the simulator, for quick trials")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key of the compressed runs",
    )
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in JOBS:
            parser.error(f"there is no job {name!r}. The jobs are {', '.join(JOBS)}")
        if JOBS[name].needs_data_directory and not arguments.data:
            parser.error(f"--data is required for {name}")
    return arguments


def main():
    arguments = parse_arguments()
    measure = measure_simulated if arguments.simulate else measure_live
    results_file = ResultsFile(arguments.results)

    def measure_float32(name, seed):
        return get_float32_result(results_file, name, seed, measure, arguments.data)

    def measure_default(name, seed):
        return measure(JOBS[name], seed, arguments.set, arguments.data)

    print(f"{'MB simulated' if arguments.simulate else 'MB on the wire':>55}", end="")
    print(f"{'MB in the rounds':>20}{'fewer than float32':>24}")
    print(
        "job          codec    seed accuracy        up      down        up      down      up    down    both"
    )
    failure_count = 0
    for name in arguments.names:
        means = {}
        for codec, measure_codec in (("none", measure_float32), ("default", measure_default)):
            results = []
            for seed in arguments.seeds:
                results.append(measure_codec(name, seed))
                print_result(name, codec, seed, results[-1])
            means[codec] = average_results(results)
            print_result(name, codec, "mean", means[codec])
        failure_count += not check_targets(name, means["default"], means["none"])
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
