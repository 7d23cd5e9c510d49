"""Runs the fast synthetic jobs of benchmarks/compression/convergence.py, and tests its pass criterion."""

import math

import pytest

from benchmarks.compression.convergence import (
    SEED_COUNT,
    Measurement,
    average_measurements,
    find_failures,
    measure_job,
)
from benchmarks.compression.convergence_jobs import JOBS
from fedge.algorithms import ALGORITHMS

# The worst final score of a float32 run that has learned. The regressions' noise has a variance of 0.01.
FLOAT32_BOUNDS = {
    "softmax-1x2000": 0.7,
    "softmax-adam": 0.7,
    "regression-1x2000": 0.011,
    "regression-2x2000": 0.011,
    "regression-ill-conditioned": 0.011,
    "regression-large-skew": 0.011,
    "mlp-1x5000": 0.7,
    "algorithm-scaffold": 0.7,
}


@pytest.mark.parametrize(("name", "bound"), FLOAT32_BOUNDS.items())
def test_default_codec_converges_like_float32(name, bound):
    job = JOBS[name]
    references = [measure_job(job, seed, "float32") for seed in range(SEED_COUNT)]
    measurements = [measure_job(job, seed, "compressed") for seed in range(SEED_COUNT)]
    reference = average_measurements(references)
    assert reference.final_score > bound if job.metric == "accuracy" else reference.final_score < bound
    assert not find_failures(job.metric, measurements, references), (measurements, references)
    assert average_measurements(measurements).upload_ratio > reference.upload_ratio


@pytest.mark.parametrize(
    ("metric", "early_scores", "final_score", "expected"),
    [
        ("accuracy", [0.49, 0.49, 0.49], 0.796, []),
        ("accuracy", [0.5, 0.5, 0.5], 0.794, ["behind at the end"]),
        ("accuracy", [0.47, 0.47, 0.47], 0.9, ["behind at a third"]),
        ("accuracy", [0.4, 0.4, 0.51], 0.8, []),
        ("loss", [0.59, 0.59, 0.59], 0.83, []),
        ("loss", [0.4, 0.4, 0.4], 0.85, ["behind at the end"]),
        ("loss", [0.61, 0.61, 0.61], 0.7, ["behind at a third"]),
        ("loss", [math.nan] * 3, math.nan, ["behind at the end", "behind at a third"]),
    ],
)
def test_criterion_reports_violated_conditions(metric, early_scores, final_score, expected):
    measurements = [Measurement(early_score, final_score, 1, 1) for early_score in early_scores]
    assert find_failures(metric, measurements, [Measurement(0.5, 0.8, 1, 1)] * 3) == expected


def test_suite_covers_every_algorithm():
    names = {job.settings.get("algorithm", {}).get("name", "fedavg") for job in JOBS.values()}
    assert names == set(ALGORITHMS)
