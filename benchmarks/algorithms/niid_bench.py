"""Reproduce the Dirichlet 0.5 row of NIID-Bench (Li et al., 2022) on Fashion-MNIST.

python -m benchmarks.algorithms.niid_bench [--all-rounds] [--threads N] [ALGORITHM ...]

Compression is the default. The published figure is the best of 50 rounds, so a run
stops once it is within one percentage point of it.
"""

import argparse
from contextlib import suppress

from benchmarks.helpers.experiments import (
    build_lenet,
    compile_model_table,
    load_images,
    print_row,
    run_cached,
)
from broker_server import simulate

PUBLISHED_ACCURACY = {"fedavg": 0.8809, "fedprox": 0.8815, "scaffold": 0.8844}
TRAINING = {"epochs": 10, "batch_size": 64, "learning_rate": 0.01, "momentum": 0.9, "weight_decay": 1e-5}


class TargetReached(Exception):
    """Stops a simulation that has reached its target accuracy."""


def simulate_algorithm(algorithm, target_accuracy):
    """Return the test accuracy of `algorithm` after each round, stopping at `target_accuracy`."""
    accuracies = []

    def record_round(metrics):
        accuracies.append(metrics["accuracy"])
        print(f"{algorithm}, round {metrics['round']}: {metrics['accuracy']:.2%}", flush=True)
        if metrics["accuracy"] >= target_accuracy:
            raise TargetReached

    job = {
        "rounds": 50,
        "model": compile_model_table(build_lenet, (1, 28, 28), 0),
        "training": TRAINING,
        "algorithm": {"name": algorithm},
    }
    train, test = load_images()
    with suppress(TargetReached):
        simulate(
            job,
            data=train,
            test=test,
            devices=10,
            split="dirichlet:0.5",
            threads=args.threads,
            on_round=record_round,
        )
    return accuracies


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(PUBLISHED_ACCURACY))
    parser.add_argument("--all-rounds", action="store_true")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    runs = {
        name: run_cached(simulate_algorithm, name, 1 if args.all_rounds else PUBLISHED_ACCURACY[name] - 0.01)
        for name in args.algorithms
    }
    print_row("algorithm", "published", "best", "rounds run")
    for name, accuracies in runs.items():
        print_row(name, f"{PUBLISHED_ACCURACY[name]:.2%}", f"{max(accuracies):.2%}", len(accuracies))
