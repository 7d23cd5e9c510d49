"""Compare a device's DP-SGD with Opacus, on Fashion-MNIST with the same settings, one thread each.

python -m benchmarks.privacy.private_training [--batch-size 256] [--accuracy] [MODEL ...]

It needs fedge and Opacus in one environment: pip install opacus==1.6.0.
"""

import argparse
import copy
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

from benchmarks.helpers import experiments
from benchmarks.privacy.accuracy import build_tanh_cnn
from broker_server.compiler import compile_model
from edge_client.private_training.dp_sgd import train_privately
from edge_client.trainers import make_trainer
from fedge import evaluation, settings
from fedge.privacy.accounting import calibrate
from fedge.privacy.noise import DpSgdSchedule

EPSILON = 3.0
DELTA = 1e-5
MAX_NORM = 1.0


MODELS = {"mlp": experiments.build_mlp, "cnn": build_tanh_cnn}


def train_with_opacus(use_ghost_clipping, module, x, y, training, schedule):
    """Train a copy of `module` on `x` and `y` according to `schedule`, and return its state dict.

    Batches are sampled from the arrays, which is faster than Opacus's data loader.
    """
    module = copy.deepcopy(module)
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    sgd = torch.optim.SGD(module.parameters(), training.learning_rate, training.momentum)
    privacy = {
        "noise_multiplier": schedule.noise_multiplier,
        "max_grad_norm": schedule.max_norm,
        "expected_batch_size": schedule.batch_size,
    }
    if use_ghost_clipping:
        wrapped_module = GradSampleModuleFastGradientClipping(module, max_grad_norm=schedule.max_norm)
        optimizer = DPOptimizerFastGradientClipping(sgd, **privacy)
        loss = DPLossFastGradientClipping(wrapped_module, optimizer, nn.CrossEntropyLoss())
    else:
        wrapped_module = GradSampleModule(module)
        optimizer = DPOptimizer(sgd, **privacy)
        loss = nn.CrossEntropyLoss()
    for _ in range(schedule.sample_count):
        sample_indices = torch.nonzero(torch.rand(len(x)) < schedule.sampling_rate)[:, 0]
        optimizer.zero_grad()
        loss(wrapped_module(x[sample_indices]), y[sample_indices]).backward()
        optimizer.step()
    return module.state_dict()


def build_training_functions(name, seed):
    """Return the plan of model `name`, and a training function for each implementation.

    Each maps (x, y, training, schedule) to trained weights, from the same initial weights.
    """
    torch.manual_seed(seed)
    module = MODELS[name]()
    plan, weights = compile_model(settings.Model(input_shape=(1, 28, 28)), Path(), 0, module)
    trainer = make_trainer(plan)

    def train_peer(use_ghost_clipping, *arguments):
        return plan.flatten_state_dict(
            {
                key: value.numpy()
                for key, value in train_with_opacus(use_ghost_clipping, module, *arguments).items()
            }
        )

    return plan, {
        "fedge": lambda *arguments: train_privately(trainer, weights, *arguments).weights,
        "hooks": partial(train_peer, False),
        "ghost": partial(train_peer, True),
    }


def measure_speed(name, options):
    """Print each implementation's median CPU time per step for model `name`."""
    (x, y), _ = experiments.load_images()
    x, y = x[:6000], y[:6000]
    batch_size = options.batch_size
    schedule = DpSgdSchedule(MAX_NORM, 1.0, batch_size / len(x), max(10, 2560 // batch_size), batch_size)
    _, training_functions = build_training_functions(name, 0)
    step_milliseconds = {key: [] for key in training_functions}
    # Interleave the implementations, so that all see the same load. The first repetition is a warm-up.
    for _ in range(options.repeats + 1):
        for key, train in training_functions.items():
            start = time.process_time()
            train(x, y, settings.Training(), schedule)
            step_milliseconds[key].append(1000 * (time.process_time() - start) / schedule.sample_count)
    fedge_ms, *opacus_ms = (statistics.median(durations[1:]) for durations in step_milliseconds.values())
    experiments.print_row(
        name,
        batch_size,
        *(f"{value:.2f}" for value in (fedge_ms, *opacus_ms)),
        f"{min(opacus_ms) / fedge_ms:.1f}x",
    )


def measure_accuracy(name, options):
    """Print the test accuracy that fedge and Opacus reach with model `name` at `EPSILON`."""
    (x, y), test = experiments.load_images()
    batch_size = options.batch_size
    sampling_rate = batch_size / len(x)
    sample_count = options.epochs * len(x) // batch_size
    schedule = DpSgdSchedule(
        MAX_NORM,
        calibrate(EPSILON, DELTA, sampling_rate, sample_count),
        sampling_rate,
        sample_count,
        batch_size,
    )
    training = settings.Training(learning_rate=batch_size / 256)
    scores = {"fedge": [], "ghost" if name == "mlp" else "hooks": []}  # Use Opacus's faster mode.
    for seed in range(options.runs):
        plan, training_functions = build_training_functions(name, seed)
        for key, accuracies in scores.items():
            sums = evaluation.compute_metric_sums(
                plan, training_functions[key](x, y, training, schedule), *test
            )
            accuracies.append(evaluation.compute_metrics(plan, sums)["accuracy"])
    experiments.print_row(
        name, f"{schedule.noise_multiplier:.3f}", *map(experiments.format_percent, scores.values())
    )


def main():
    """Print the speed table, or the accuracy table with --accuracy."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--accuracy", action="store_true", help=f"train at ε = {EPSILON:g}, and time nothing")
    parser.add_argument("--epochs", type=int, default=2, help="with --accuracy")
    parser.add_argument("--runs", type=int, default=3, help="with --accuracy")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Full backward hook")
    if options.accuracy:
        experiments.print_row("model", "noise", "fedge %", "Opacus %")
    else:
        experiments.print_row("model", "batch", "fedge ms", "hooks ms", "ghost ms", "against the faster")
    for name in options.models:
        (measure_accuracy if options.accuracy else measure_speed)(name, options)


if __name__ == "__main__":
    main()
