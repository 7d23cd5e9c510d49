"""Measure selection bias with intermittent devices, and the speedup of buffered rounds with stragglers.

python -m benchmarks.server.rounds [selection] [buffered]
"""

import logging
import sys

import numpy as np

from benchmarks.helpers.experiments import (
    SEEDS,
    average_final_metric,
    build_small_mlp,
    compile_model_table,
    load_whitened_images,
    print_row,
    run_cached,
)
from broker_server import simulate

STABLE_DEVICE_COUNT = 20  # These devices are always online.
INTERMITTENT_DEVICE_COUNT = 80  # These devices are online a tenth of the time.
EXAMPLES_PER_SECOND = 30  # At this speed, a device trains for 20 seconds.
CONCURRENCY = 20
BUFFER_SIZE = 5
SYNCHRONOUS_ROUND_COUNT = 60


def measure_stable_weight(selection, online_seconds, seed, round_count):
    """Return the always-online devices' mean fraction of the aggregation weight under `selection`."""
    job = {
        "rounds": round_count,
        "seed": seed,
        "model": compile_model_table(build_small_mlp, (64,), seed),
        "training": {"batch_size": 200},
        "round": {"devices": 10, "selection": selection},
    }
    availability = [1.0] * STABLE_DEVICE_COUNT + [0.1] * INTERMITTENT_DEVICE_COUNT
    result = simulate(
        job,
        data=load_whitened_images()[0],
        devices=len(availability),
        speed=EXAMPLES_PER_SECOND,
        availability=availability,
        online_seconds=online_seconds,
    )
    fractions = []
    for record in result.rounds:
        weights = record["devices"]
        is_stable = [int(name.partition("-")[2]) <= STABLE_DEVICE_COUNT for name in weights]
        fractions.append(np.average(is_stable, weights=list(weights.values())))
    return float(np.mean(fractions))


def print_selection_table():
    """Compare uniform and fair selection.

    Selection counts equalize only after the intermittent devices have reconnected several times, so the
    table includes a longer run.
    """
    print_row(
        "online for", "selection", "rounds", "the always-online devices' fraction of the weight, by seed"
    )
    cases = [("uniform", 300, SEEDS), ("fair", 300, SEEDS), ("fair", 1200, SEEDS[:1])]
    for online_seconds in (120, 600):
        for selection, round_count, seeds in cases:
            fractions = [
                run_cached(measure_stable_weight, selection, online_seconds, seed, round_count)
                for seed in seeds
            ]
            print_row(
                f"{online_seconds} s",
                selection,
                round_count,
                ", ".join(f"{value:.1%}" for value in fractions),
            )


def measure_learning_curve(round_count, round_settings, seed):
    """Return the simulated time and accuracy after each round, with `round_settings` as the [round] table."""
    job = {
        "rounds": round_count,
        "seed": seed,
        "model": compile_model_table(build_small_mlp, (64,), seed),
        "round": round_settings,
    }
    train, test = load_whitened_images()
    result = simulate(
        job,
        data=train,
        test=test,
        devices=100,
        split="dirichlet:0.5",
        speed=EXAMPLES_PER_SECOND,
        speed_spread=10,
    )
    return {
        "times": np.cumsum([record["seconds"] for record in result.metrics]).tolist(),
        "accuracies": [record["accuracy"] for record in result.metrics],
        "final": average_final_metric(result),
    }


def find_time_to_accuracy(curve, target_accuracy):
    """Return the time at which the five-round moving average first reaches `target_accuracy`, or infinity."""
    moving_averages = np.convolve(curve["accuracies"], np.ones(5) / 5, "valid")
    for seconds, accuracy in zip(curve["times"][4:], moving_averages, strict=True):
        if accuracy >= target_accuracy:
            return seconds
    return np.inf


def print_buffered_table():
    """Compare the time that synchronous and buffered rounds need to reach the same accuracy."""
    # The deadline is long, so that a synchronous round waits for all selected devices.
    synchronous_settings = {"devices": CONCURRENCY, "deadline": 3600}
    buffered_settings = {
        "mode": "buffered",
        "devices": BUFFER_SIZE,
        "concurrency": CONCURRENCY,
        "deadline": 3600,
    }
    buffered_round_count = 2 * SYNCHRONOUS_ROUND_COUNT * CONCURRENCY // BUFFER_SIZE
    print_row(
        "seed",
        "synchronous: accuracy",
        "seconds",
        "to within one point",
        "buffered: to the same",
        "time ratio",
    )
    for seed in SEEDS:
        synchronous = run_cached(measure_learning_curve, SYNCHRONOUS_ROUND_COUNT, synchronous_settings, seed)
        buffered = run_cached(measure_learning_curve, buffered_round_count, buffered_settings, seed)
        target_accuracy = synchronous["final"] - 0.01
        total_seconds = synchronous["times"][-1]
        synchronous_seconds = find_time_to_accuracy(synchronous, target_accuracy)
        buffered_seconds = find_time_to_accuracy(buffered, target_accuracy)
        durations = (f"{seconds:,.0f}" for seconds in (total_seconds, synchronous_seconds, buffered_seconds))
        print_row(seed, f"{synchronous['final']:.1%}", *durations, f"{buffered_seconds / total_seconds:.2f}")


def main():
    logging.disable(logging.WARNING)  # Rounds that close without their offline devices log warnings.
    tables = {"selection": print_selection_table, "buffered": print_buffered_table}
    for name in sys.argv[1:] or tables:
        tables[name]()


if __name__ == "__main__":
    main()
