"""Compare mitigations for label skew and quantity skew, over three seeds.

python -m benchmarks.algorithms.data_skew [labels] [personal] [hospitals]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from torch import nn

from benchmarks.helpers.experiments import (
    SEEDS,
    average_final_metric,
    build_small_mlp,
    compile_model_table,
    format_percent,
    load_whitened_images,
    print_row,
    run_cached,
)
from broker_server import simulate

# Each value is the partition options and the job overrides. The learning rate is 0.1 or 0.3,
# whichever is better for FedAvg.
FLEETS = {
    "10 devices, Dirichlet 0.1": (
        {"devices": 10, "split": "dirichlet:0.1"},
        ["rounds=20", "training.epochs=3", "training.batch_size=64", "training.learning_rate=0.1"],
    ),
    "10 of 100, two classes each": (
        {"devices": 100, "split": "shards:2"},
        ["rounds=100", "round.devices=10", "training.learning_rate=0.3"],
    ),
}
SHARED_EXAMPLE_COUNT = 300  # These examples are excluded from the devices' partitions in every run.
MITIGATION_OVERRIDES = [
    [],
    ["training.schedule=cosine"],
    ["data.shared"],
    ["algorithm.name=fedprox"],
    ["algorithm.name=fedprox", "algorithm.mu=0.1"],
    ["algorithm.name=scaffold"],
    ["algorithm.name=fedavgm"],
    ["algorithm.name=fedavgm", "algorithm.learning_rate=0.3"],
    ["algorithm.name=fedadam"],
    ["algorithm.name=fedyogi"],
    ["algorithm.name=qfedavg"],
    ["compression.codec=none"],
    ["algorithm.name=fedavgm", "compression.codec=none"],
    ["algorithm.name=fedadam", "compression.codec=none"],
]
FAIRNESS_OVERRIDES = [
    [],
    ["aggregation.max_share=0.4"],
    ["aggregation.max_share=0.25"],
    *(["algorithm.name=qfedavg", f"algorithm.q={q}"] for q in (0, 1, 5)),
]
RECORD_COUNTS = (50, 50, 50, 50, 800)
FEATURE_COUNT = 10
TEST_RECORD_COUNT = 5000


def simulate_label_skew(fleet, settings, seed):
    """Return the test accuracy and the per-device summary for `fleet` with the overrides `settings`."""
    partition_options, base_overrides = fleet
    (x, y), test = load_whitened_images()
    with tempfile.TemporaryDirectory() as directory:
        shared_path = Path(directory, "shared.npz")
        np.savez(shared_path, x=x[:SHARED_EXAMPLE_COUNT], y=y[:SHARED_EXAMPLE_COUNT])
        overrides = [
            f"{override}={shared_path}" if override == "data.shared" else override
            for override in base_overrides + settings
        ]
        job = {"seed": seed, "model": compile_model_table(build_small_mlp, (64,), seed)}
        result = simulate(
            job,
            overrides=overrides,
            data=(x[SHARED_EXAMPLE_COUNT:], y[SHARED_EXAMPLE_COUNT:]),
            test=test,
            **partition_options,
        )
    return {"test": average_final_metric(result, len(result.metrics) // 10), **result.spread()["accuracy"]}


def collect_over_seeds(function, *arguments):
    """Call `function(*arguments, seed)` for each seed, and return a list of values for each result key."""
    runs = [run_cached(function, *arguments, seed) for seed in SEEDS]
    return {key: [run[key] for run in runs] for key in runs[0]}


def print_label_skew_table():
    """Print the test accuracy of each mitigation on each fleet."""
    print_row("test accuracy", *FLEETS)
    for settings in MITIGATION_OVERRIDES:
        cells = (
            format_percent(collect_over_seeds(simulate_label_skew, fleet, settings)["test"])
            for fleet in FLEETS.values()
        )
        print_row(" ".join(settings) or "FedAvg", *cells)


def print_personalization_table():
    """Print the devices' holdout accuracy with and without fine-tuning."""
    print_row(
        "accuracy on held-out examples", *(f"{name}: {key}" for name in FLEETS for key in ("mean", "worst"))
    )
    for settings in ([], ["training.fine_tune_epochs=1"]):
        holdout_overrides = ["evaluation.holdout=0.2", "evaluation.every=1000", *settings]
        runs = [
            collect_over_seeds(simulate_label_skew, fleet, holdout_overrides) for fleet in FLEETS.values()
        ]
        print_row(
            " ".join(settings) or "FedAvg",
            *(format_percent(run[key]) for run in runs for key in ("mean", "worst")),
        )


def build_logistic_model():
    """Return a two-class logistic regression model."""
    return nn.Linear(FEATURE_COUNT, 2)


def simulate_hospitals(settings, seed):
    """Return the worst, mean and largest hospital's test accuracy with the overrides `settings`.

    The records are synthetic. Each hospital has its own feature means and regression coefficients.
    """
    rng = np.random.default_rng(seed)
    shared_coefficients = rng.normal(size=FEATURE_COUNT)
    train_sets = []
    test_sets = []
    for record_count in RECORD_COUNTS:
        feature_means = rng.normal(0, 0.5, FEATURE_COUNT)
        coefficients = shared_coefficients + rng.normal(0, 0.7, FEATURE_COUNT)
        x = rng.normal(feature_means, 1, (record_count + TEST_RECORD_COUNT, FEATURE_COUNT))
        y = (x @ coefficients + rng.logistic(size=len(x)) > 0).astype(int)
        train_sets.append((x[:record_count], y[:record_count]))
        test_sets.append((x[record_count:], y[record_count:]))
    job = {
        "rounds": 200,
        "seed": seed,
        "model": compile_model_table(build_logistic_model, (FEATURE_COUNT,), seed),
        "training": {"batch_size": 0, "learning_rate": 0.5},
    }
    weights = simulate(job, overrides=settings, data=train_sets).model
    accuracies = [
        np.mean((x @ weights["weight"].T + weights["bias"]).argmax(axis=1) == y) for x, y in test_sets
    ]
    return {"worst": min(accuracies), "mean": np.mean(accuracies), "largest": accuracies[-1]}


def print_fairness_table():
    """Print the hospitals' accuracy under each fairness setting."""
    print_row("accuracy on test records", "worst hospital", "mean", "largest hospital", "worst, by seed")
    for settings in FAIRNESS_OVERRIDES:
        runs = collect_over_seeds(simulate_hospitals, settings)
        worst_by_seed = ", ".join(f"{100 * worst:.1f}" for worst in runs["worst"])
        print_row(" ".join(settings) or "FedAvg", *map(format_percent, runs.values()), worst_by_seed)


if __name__ == "__main__":
    tables = {
        "labels": print_label_skew_table,
        "personal": print_personalization_table,
        "hospitals": print_fairness_table,
    }
    for name in sys.argv[1:] or tables:
        tables[name]()
