"""Measure the simulator's peak memory with a large fleet: FedAvg, a 784-200-200-10 MLP, 100 devices/round.

python -m benchmarks.simulator.memory [--devices 100000] [--rounds 100]

The result is the peak of the whole process, including torch, minus the size of the dataset.
"""

import argparse
import resource
import time

from benchmarks.helpers.experiments import build_mlp, compile_model_table, load_images
from broker_server import simulate

EXAMPLES_PER_DEVICE = 8  # The devices' datasets are views of one array.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()

    (x, y), test = load_images()
    offsets = (index * EXAMPLES_PER_DEVICE % len(x) for index in range(options.devices))
    row_slices = (slice(offset, offset + EXAMPLES_PER_DEVICE) for offset in offsets)
    datasets = [(x[rows], y[rows]) for rows in row_slices]
    job = {
        "rounds": options.rounds,
        "model": compile_model_table(build_mlp, (1, 28, 28), 0),
        "round": {"devices": 100},
        "evaluation": {"every": options.rounds},
    }
    cpu_times = [time.process_time()]
    result = simulate(job, data=datasets, test=test, on_round=lambda _: cpu_times.append(time.process_time()))
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - x.nbytes - test[0].nbytes
    first_round_seconds = cpu_times[1] - cpu_times[0]
    remaining_seconds = cpu_times[-1] - cpu_times[1]
    print(f"{options.devices:,} devices: {peak_bytes / 2**30:.2f} GiB, excluding their data.")
    print(f"CPU time: {first_round_seconds:.0f} s through round 1, {remaining_seconds:.0f} s after.")
    print(f"Accuracy after {len(result.metrics)} rounds: {result.metrics[-1]['accuracy']:.1%}.")


if __name__ == "__main__":
    main()
