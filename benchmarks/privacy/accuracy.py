"""Measure the accuracy of example-level DP-SGD on Fashion-MNIST, partitioned over ten devices.

python -m benchmarks.privacy.accuracy [--epsilon 1 3 10] [--runs 3] [--split iid] [MODEL ...]

An epsilon of 0 disables privacy.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.helpers.experiments import (
    compile_model_table,
    format_percent,
    load_images,
    print_row,
    run_cached,
)
from broker_server import simulate


class TextureFeatures(nn.Module):
    """The magnitudes of 16 DCT filters on a 7 x 7 grid. The filters are fixed and data-independent."""

    def __init__(self):
        super().__init__()
        cosine_basis = F.normalize(
            torch.cos(math.pi / 4 * torch.outer(torch.arange(4), torch.arange(4) + 0.5))
        )
        self.filters = nn.Parameter(
            torch.kron(cosine_basis, cosine_basis).reshape(16, 1, 4, 4), requires_grad=False
        )

    def forward(self, x):
        magnitudes = F.conv2d(x, self.filters, stride=2, padding=1).abs()
        return F.group_norm(F.avg_pool2d(magnitudes, 2), 16).flatten(1)


def build_texture_model():
    """Return a linear classifier on texture features."""
    return nn.Sequential(TextureFeatures(), nn.Linear(784, 10))


def build_pixel_model():
    """Return a linear classifier on normalized pixels."""
    return nn.Sequential(nn.Flatten(), nn.LayerNorm(784, elementwise_affine=False), nn.Linear(784, 10))


def build_tanh_cnn():
    """Return the standard small CNN for DP-SGD on this data set, which has 26,010 parameters."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, 1),
        nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, 1), nn.Flatten(),
        nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10),
    )  # fmt: skip


MODELS = {"textures": build_texture_model, "pixels": build_pixel_model, "tanh_cnn": build_tanh_cnn}
ROUND_COUNT = 10
BATCH_SIZE = 256
# The learning rate, by model name and epsilon.
LEARNING_RATES = {
    "textures": {1: 2.0, 3: 4.0, 10: 4.0, 0: 0.05},
    "pixels": {1: 2.0, 3: 4.0, 10: 4.0, 0: 0.05},
    "tanh_cnn": {1: 1.0, 3: 2.0, 10: 2.0, 0: 0.5},
}


def simulate_private_run(name, epsilon, learning_rate, split, seed):
    """Return the final test accuracy of model `name`, and the largest ε that any device spent."""
    job = {
        "rounds": ROUND_COUNT,
        "seed": seed,
        "model": compile_model_table(MODELS[name], (1, 28, 28), seed),
        "training": {"batch_size": BATCH_SIZE, "learning_rate": learning_rate},
        "evaluation": {"every": ROUND_COUNT},
        "privacy": {"unit": "example", "epsilon": epsilon, "delta": 1e-5, "clip": 1.0} if epsilon else {},
    }
    train, test = load_images()
    final_metrics = simulate(job, data=train, test=test, devices=10, split=split, threads=1).metrics[-1]
    return final_metrics["accuracy"], final_metrics.get("epsilon", math.inf)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", default=["textures"], help=", ".join(MODELS))
    parser.add_argument("--epsilon", type=int, nargs="+", default=[1, 3, 10, 0], choices=[1, 3, 10, 0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--split", default="iid")
    args = parser.parse_args()
    print_row("model", "ε spent", "accuracy %")
    for name in args.models:
        for epsilon in args.epsilon:
            arguments = name, epsilon, LEARNING_RATES[name][epsilon], args.split
            accuracies, spent_epsilons = zip(
                *(run_cached(simulate_private_run, *arguments, seed) for seed in range(args.runs)),
                strict=True,
            )
            print_row(
                name,
                f"{max(spent_epsilons):.3g}",
                format_percent(accuracies) if args.runs > 1 else f"{100 * accuracies[0]:.1f}",
            )
