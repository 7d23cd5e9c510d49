"""Compare FedBN with FedAvg under feature skew: each person's phone and watch are two devices.

python examples/activity/prepare.py DATA --sensors both --out DIR
python -m benchmarks.algorithms.sensor_skew DIR/devices
"""

import sys
import tomllib
from pathlib import Path

import numpy as np
from torch import nn

from benchmarks.helpers.experiments import SEEDS, compile_model_table, format_percent, print_row, run_cached
from broker_server import simulate

JOB_PATH = Path(__file__).parents[2] / "examples/activity/job.toml"
MITIGATION_OVERRIDES = [
    [],
    ["algorithm.name=fedbn"],
    ["training.fine_tune_epochs=1"],
    ["algorithm.name=fedbn", "compression.codec=none"],
]


def build_batch_norm_cnn():
    """Return a 1D CNN with batch normalization, for six signals and five activities."""
    return nn.Sequential(
        nn.Conv1d(6, 16, 5, stride=2), nn.BatchNorm1d(16), nn.ReLU(),
        nn.Conv1d(16, 32, 5, stride=2), nn.BatchNorm1d(32), nn.ReLU(),
        nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 5),
    )  # fmt: skip


def simulate_sensors(settings, seed):
    """Return each device's holdout accuracy with the overrides `settings`."""
    job = tomllib.loads(JOB_PATH.read_text()) | {
        "rounds": 20,
        "seed": seed,
        "model": compile_model_table(build_batch_norm_cnn, (6, 50), seed),
        "training": {"momentum": 0.9, "schedule": "cosine"},
        "algorithm": {},
        "evaluation": {"holdout": 0.2, "every": 20},
    }
    result = simulate(job, overrides=["training.epochs=1", *settings], data=sys.argv[1])
    return {device: metrics["accuracy"] for device, metrics in result.scores["federated"]["devices"].items()}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print_row("accuracy on held-out windows", "phones", "watches", "all", "worst device")
    for settings in MITIGATION_OVERRIDES:
        runs = [run_cached(simulate_sensors, settings, seed) for seed in SEEDS]
        mean_accuracies = [
            [np.mean([value for device, value in run.items() if device.endswith(suffix)]) for run in runs]
            for suffix in ("phone", "watch", "")
        ]
        print_row(
            " ".join(settings) or "FedAvg",
            *map(format_percent, mean_accuracies),
            format_percent([min(run.values()) for run in runs]),
        )
