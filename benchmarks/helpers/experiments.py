"""Models, data sets and a result cache for the simulated experiments.

Each finished run is a JSON file in FEDGE_RESULTS (default: ~/.cache/fedge-benchmarks). Delete that
directory to measure again.
"""

import atexit
import hashlib
import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.helpers import fashion_mnist
from broker_server.run.initialization import compile_job
from fedge.job import Job

RESULTS_DIRECTORY = Path(os.environ.get("FEDGE_RESULTS", "~/.cache/fedge-benchmarks")).expanduser()

SEEDS = (0, 1, 2)

load_images = cache(fashion_mnist.load_dataset)


def build_mlp():
    """Return a 784-200-200-10 MLP."""
    layers = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def build_small_mlp():
    """Return a 64-32-10 MLP."""
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def build_lenet():
    """Return LeNet-5 for 28 x 28 grayscale images."""
    return nn.Sequential(
        nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
        nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10),
    )  # fmt: skip


@cache
def load_whitened_images():
    """Return the training and test sets as 64 whitened principal components, which train in seconds."""
    (x, y), (test_x, test_y) = ((x.reshape(len(x), -1), y) for x, y in load_images())
    pixel_means = x.mean(axis=0)
    variances, eigenvectors = np.linalg.eigh(np.cov(x[:10_000], rowvar=False))
    # The sign of an eigenvector depends on the LAPACK implementation, so normalize it.
    eigenvectors *= np.sign(eigenvectors.sum(axis=0))
    projection = (eigenvectors[:, -64:] / np.sqrt(variances[-64:])).astype(np.float32)
    return ((x - pixel_means) @ projection, y), ((test_x - pixel_means) @ projection, test_y)


@cache
def compile_model_table(build_module, shape, seed, loss="cross_entropy"):
    """Compile `build_module()` for the input `shape`, and return a job's [model] table for the plan."""
    torch.manual_seed(seed)
    initial_model = compile_job(Job.load({"model": {"input_shape": shape, "loss": loss}}), build_module())
    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    path = RESULTS_DIRECTORY / f"{build_module.__name__}-{seed}-{os.getpid()}.plan"
    initial_model.plan.save(path, initial_model.weights)
    atexit.register(path.unlink)
    return {"source": str(path)}


def run_cached(function, *arguments):
    """Return `function(*arguments)`, cached on disk. The arguments and result must be JSON values."""
    key = json.dumps([function.__name__, *arguments], sort_keys=True)
    path = RESULTS_DIRECTORY / f"{function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        result = function(*arguments)
        RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"key": key, "result": result}))
    return json.loads(path.read_text())["result"]


def average_final_metric(result, count=5, key="accuracy"):
    """Return the mean of metric `key` over the last `count` evaluations of `result`, to reduce noise."""
    return float(np.mean([metrics[key] for metrics in result.metrics if key in metrics][-count:]))


def format_percent(values):
    """Format the mean and the sample standard deviation of the fractions `values` in percent."""
    return f"{100 * np.mean(values):.1f} ± {100 * np.std(values, ddof=1):.1f}"


def print_row(*cells):
    """Print `cells` as a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
