"""Measure secure aggregation's cost in bytes and accuracy: 100 devices, the MLP, Fashion-MNIST.

python -m benchmarks.privacy.secure_rounds [SPLIT ...] [--runs NAME ...]
"""

import argparse

import numpy as np

from benchmarks.helpers import experiments
from benchmarks.helpers.experiments import SEEDS, average_final_metric, build_mlp, load_images, print_row
from broker_server import simulate

ROUND_COUNT = 20
DEVICE_COUNT = 100

SECURE = {"secure_aggregation": True}
NOISED = SECURE | {"unit": "device", "epsilon": 3, "clip": 0.2}
UNCOMPRESSED = {"compression": {"codec": "none"}}
RUNS = {
    "float32": UNCOMPRESSED,
    "secure": {"privacy": SECURE},
    "secure-dense": {"privacy": SECURE} | UNCOMPRESSED,
    "noised": {"privacy": NOISED},
    "noised-dense": {"privacy": NOISED} | UNCOMPRESSED,
}


def simulate_rounds(settings, split, round_count, seed):
    """Return the final accuracy, and each round's bits per parameter and device, up and then down."""
    train, test = load_images()
    model = experiments.compile_model_table(build_mlp, (1, 28, 28), seed)
    job = {"rounds": round_count, "seed": seed, "model": model} | settings
    result = simulate(job, data=train, test=test, devices=DEVICE_COUNT, split=split)
    parameter_count = sum(array.size for array in result.model.values())
    bits_per_parameter = [
        [8 * metrics[key] / metrics["devices"] / parameter_count for metrics in result.metrics]
        for key in ("bytes_up", "bytes_down")
    ]
    return average_final_metric(result), *bits_per_parameter


def main():
    """Print a row for each split and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("splits", nargs="*", default=["iid", "dirichlet:0.5"])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=["float32", "secure"])
    arguments = parser.parse_args()
    print_row("split", "run", "accuracy by seed", "mean", "bits up", "in the largest round", "bits down")
    for split in arguments.splits:
        for name in arguments.runs:
            results = [
                experiments.run_cached(simulate_rounds, RUNS[name], split, ROUND_COUNT, seed)
                for seed in SEEDS
            ]
            accuracies, bits_up, bits_down = zip(*results, strict=True)
            print_row(
                split,
                name,
                ", ".join(f"{accuracy:.2%}" for accuracy in accuracies),
                f"{np.mean(accuracies):.2%}",
                *(f"{bits:.2f}" for bits in (np.mean(bits_up), np.max(bits_up), np.mean(bits_down))),
            )


if __name__ == "__main__":
    main()
