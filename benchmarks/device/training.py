"""Compare a training epoch on a device with the same epoch in eager torch, and measure its peak memory.

python -m benchmarks.device.training [--threads 1] [--batch-size 32] [MODEL ...]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.device.small_models import (
    CharacterLstm,
    build_depthwise_cnn,
    build_lenet,
    build_mcmahan_cnn,
    build_mlp,
)
from broker_server.compiler import compile_model
from edge_client.trainers import make_trainer
from edge_client.training.loop import train_model
from fedge import plugins, settings

# This script loads a plan, trains it on 1,000 examples, and prints its peak resident memory in KiB.
PEAK_MEMORY_SCRIPT = """
import re, sys, pathlib, numpy as np
from edge_client.trainers import make_trainer
from edge_client.training.loop import train_model
from fedge import settings
from fedge.model.plan import Plan
plan, weights = Plan.load(sys.argv[1])
rng = np.random.default_rng(0)
x = rng.random((1000, *plan.input_shape), np.float32).astype(plan.input_dtype, copy=False)
y = np.zeros((1000, *plan.y.shape), np.int64)
train_model(make_trainer(plan), weights, x, y, settings.Training(batch_size=int(sys.argv[2])), rng)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""

# Each value is (model factory, shape of one example, batches per epoch).
MODELS = {
    "mlp": (build_mlp, (784,), 100),
    "lenet": (build_lenet, (1, 28, 28), 20),
    "activity": (
        plugins.load_object("examples/activity/model.py:build", Path(__file__).parents[2]),
        (6, 50),
        50,
    ),
    "mcmahan": (build_mcmahan_cnn, (1, 28, 28), 4),
    "depthwise": (build_depthwise_cnn, (3, 32, 32), 6),
    "lstm": (CharacterLstm, (80,), 4),
}


def train_eager_epoch(module, x, y, training):
    """Train `module` for one epoch in eager torch, with the settings `training`."""
    optimizer = torch.optim.SGD(module.parameters(), training.learning_rate)
    for rows in torch.randperm(len(x)).split(training.batch_size):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x[rows]).flatten(0, -2), y[rows].flatten()).backward()
        optimizer.step()


def time_call(function):
    """Return the seconds that `function()` takes: processor time on one thread, and else wall-clock time."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    started_at = clock()
    function()
    return clock() - started_at


def measure_peak_memory_mib(plan, weights, batch_size):
    """Return the peak resident memory of a new process that trains `plan`."""
    with tempfile.TemporaryDirectory() as directory:
        plan_path = Path(directory, "model.plan")
        plan.save(plan_path, weights)
        command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, plan_path, str(batch_size)]
        return int(subprocess.check_output(command)) / 1024


def measure_model(name, options):
    """Compile and time the model `name`, print its table row, and return its speedup."""
    build_model, input_shape, batch_count = MODELS[name]
    module = build_model()
    rng = np.random.default_rng(0)
    model_settings = settings.Model(
        input_shape=input_shape, input_type="integer" if name == "lstm" else "float"
    )
    started_at = time.process_time()
    plan, weights = compile_model(model_settings, Path(), 0, module)
    compile_seconds = time.process_time() - started_at

    example_count = batch_count * options.batch_size
    x_shape = (example_count, *input_shape)
    x = rng.integers(plan.class_count, size=x_shape) if name == "lstm" else rng.random(x_shape, np.float32)
    y = rng.integers(plan.class_count, size=(example_count, *plan.y.shape))
    training = settings.Training(batch_size=options.batch_size, learning_rate=0.01)
    run_fedge = partial(train_model, make_trainer(plan, None, options.threads), weights, x, y, training, rng)
    run_torch = partial(train_eager_epoch, module, torch.from_numpy(x), torch.from_numpy(y), training)
    # The runs alternate, so that both see the same background load. The first pair is a warm-up.
    duration_pairs = [(time_call(run_fedge), time_call(run_torch)) for _ in range(options.repeats + 1)][1:]
    fedge_ms, torch_ms = (
        1000 * statistics.median(durations) / batch_count for durations in zip(*duration_pairs, strict=True)
    )
    row = f"{name:10} {compile_seconds:9.2f} {fedge_ms:10.3f} {torch_ms:10.3f} {torch_ms / fedge_ms:7.2f}x"
    if options.memory:
        row += f" {measure_peak_memory_mib(plan, weights, options.batch_size):9.0f}"
    print(row, flush=True)
    return torch_ms / fedge_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument(
        "--memory", action="store_true", help="also measure the peak RSS of training in a new process"
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print("model      compile s    ms/step   torch ms  speedup" + ("  peak MiB" if options.memory else ""))
    speedups = [measure_model(name, options) for name in options.models]
    print(
        f"Geometric mean: {statistics.geometric_mean(speedups):.2f}x. Targets: 2x, and 1.5x for each model."
    )


if __name__ == "__main__":
    main()
