"""Check that compressed training converges like float32 training (`codec = "none"`).

python -m benchmarks.compression.convergence [--data DIRECTORY] [--results FILE] [PATTERN ...]

A job passes if its mean test score over three seeds meets both conditions:

- At the last round it is at most 0.5 points of accuracy, or 5% of a regression's loss, behind float32.
- At a third of the rounds it is not clearly behind: by more than four times that tolerance in the mean,
  and also behind in every seed. Scores still change quickly there, so they vary more between runs.

The exit status is 1 if a job fails. convergence_jobs.py defines the jobs, and convergence_data.py lists
the files of --data with their sources. A saving is the float32 size of the counted updates over all
bytes in that direction, final delivery included.
"""

import argparse
import math
import sys
import tempfile
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.compression.convergence_jobs import JOBS
from benchmarks.helpers.results_file import ResultsFile
from broker_server import simulate
from broker_server.run.initialization import compile_job
from fedge.job import Job

SEED_COUNT = 3
TOLERANCES = {"accuracy": 0.005, "loss": 0.05}
EARLY_TOLERANCE_FACTOR = 4


class Measurement(NamedTuple):
    """The test scores and the traffic of one run."""

    early_score: float  # This is the score at a third of the rounds.
    final_score: float
    upload_ratio: float
    download_ratio: float


def compute_deficit(metric, score, reference_score):
    """Return how far `score` is behind `reference_score`: absolute for accuracy, relative for loss."""
    return reference_score - score if metric == "accuracy" else score / reference_score - 1


def find_failures(metric, measurements, references):
    """Return the violated conditions. Both lists have one Measurement per seed; NaN violates a condition."""
    mean, reference_mean = average_measurements(measurements), average_measurements(references)
    tolerance = TOLERANCES[metric]
    failures = []
    if not compute_deficit(metric, mean.final_score, reference_mean.final_score) <= tolerance:
        failures.append("behind at the end")
    early_deficit = compute_deficit(metric, mean.early_score, reference_mean.early_score)
    if not early_deficit <= EARLY_TOLERANCE_FACTOR * tolerance and not any(
        compute_deficit(metric, measurement.early_score, reference.early_score) <= 0
        for measurement, reference in zip(measurements, references, strict=True)
    ):
        failures.append("behind at a third")
    return failures


def average_measurements(measurements):
    """Return the field-wise mean of `measurements`."""
    return Measurement(*np.mean(measurements, axis=0))


@cache
def compile_model(model):
    """Return the plan and the initial weights, which all seeds share."""
    torch.manual_seed(0)
    table = {"input_shape": model.input_shape, "input_type": model.input_type, "loss": model.loss}
    return compile_job(Job.load({"model": table}), model.build(*model.arguments))


def measure_job(job, seed, variant, data_directory=None):
    """Simulate `job`. `variant` is "compressed", "float32" or "perturbed" (the control in float32)."""
    settings = job.settings | {"rounds": job.round_count, "seed": seed}
    settings["evaluation"] = settings.get("evaluation", {}) | {"every": job.round_count // 3}
    if variant != "compressed":
        settings["compression"] = {"codec": "none"}
    compiled = compile_model(job.model)
    weights = compiled.weights
    if variant == "perturbed":
        weights = weights * np.random.default_rng(seed).normal(1, 1e-4, weights.shape).astype(weights.dtype)
    data_arguments = job.load_data(data_directory) if job.needs_data_directory else job.load_data()
    if "holdout" in settings["evaluation"]:  # Devices evaluate their own models.
        data_arguments = data_arguments | {"test": None}
    with tempfile.TemporaryDirectory() as directory:
        plan_path = Path(directory) / "model.plan"
        compiled.plan.save(plan_path, weights)
        settings["model"] = {"source": str(plan_path)}
        result = simulate(settings, threads=1, **data_arguments, **job.simulator_options)
    scores = {line["round"]: line.get(job.metric) for line in result.metrics}
    early_and_final = (scores.get(index) for index in (job.round_count // 3, job.round_count))
    return Measurement(
        *(math.nan if score is None else score for score in early_and_final),
        *(result.float32_bytes / 2 / byte_count for byte_count in (result.bytes_up, result.bytes_down)),
    )


def format_row(name, measurements, references, failures):
    """Return the Markdown table row of the job `name`."""
    mean, reference = average_measurements(measurements), average_measurements(references)
    score_format = ".2%" if JOBS[name].metric == "accuracy" else ".4g"
    scores = reference.final_score, mean.final_score, reference.early_score, mean.early_score
    savings = mean.upload_ratio, mean.download_ratio
    cells = [name, *(format(score, score_format) for score in scores)]
    cells += ["FAIL: " + ", ".join(failures) if failures else "pass", *(f"{ratio:.1f}x" for ratio in savings)]
    return f"| {' | '.join(cells)} |"


def parse_arguments():
    """Parse and validate the command line. The result's `names` lists the selected jobs."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="job names, with wildcards (default: all)")
    parser.add_argument("--data", type=Path, help="the directory of the data sets' archives")
    parser.add_argument("--results", type=Path, help="append each run to this file, and skip the runs in it")
    parser.add_argument("--seeds", type=int, default=SEED_COUNT, help="the number of seeds")
    parser.add_argument(
        "--variant",
        choices=["compressed", "perturbed"],
        default="compressed",
        help="perturbed: a control, in float32 with the initial weights changed by 0.01%%",
    )
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error(f"--seeds must be at least 1, but is {arguments.seeds}")
    for pattern in arguments.patterns:
        if not any(fnmatch(name, pattern) for name in JOBS):
            parser.error(f"no job matches {pattern!r}. The jobs are {', '.join(JOBS)}")
    arguments.names = [name for name in JOBS if any(fnmatch(name, pattern) for pattern in arguments.patterns)]
    names_needing_data = [name for name in arguments.names if JOBS[name].needs_data_directory]
    if names_needing_data and not arguments.data:
        parser.error(f"--data is required for {', '.join(names_needing_data)}")
    return arguments


def main():
    arguments = parse_arguments()
    results_file = ResultsFile(arguments.results)

    def get_measurement(name, seed, variant):
        run = partial(measure_job, JOBS[name], seed, variant, arguments.data)
        return Measurement(*results_file.get_or_measure((name, seed, variant), run))

    variant = arguments.variant
    print(f"| job | float32 | {variant} | float32 at 1/3 | {variant} at 1/3 | verdict | up | down |")
    print("|---" * 8 + "|")
    failure_count = 0
    for name in arguments.names:
        references = [get_measurement(name, seed, "float32") for seed in range(arguments.seeds)]
        measurements = [get_measurement(name, seed, variant) for seed in range(arguments.seeds)]
        failures = find_failures(JOBS[name].metric, measurements, references)
        failure_count += bool(failures)
        print(format_row(name, measurements, references, failures), flush=True)
    print(f"\n{failure_count} of {len(arguments.names)} jobs failed.")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
