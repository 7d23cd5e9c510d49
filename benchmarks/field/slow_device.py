"""Four devices with disjoint Fashion-MNIST classes, of which one is 100 times slower than the others.

With real processes, each device's trainer sleeps in every batch, and one sleeps 100 times as long. With
`--simulate`, the same jobs run on the virtual clock, for several seeds and also on IID data.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.helpers.fashion_mnist import load_dataset
from benchmarks.helpers.fleets import BenchmarkFleet
from broker_server import simulate
from broker_server.load_test.processes import SERVER_COMMAND, read_json_lines
from broker_server.run.initialization import compile_job
from fedge.job import Job

NAMES = ["fast-1", "fast-2", "fast-3", "slow"]
EXAMPLES_PER_CLASS = 400
SLOWDOWN = 100
FAST_BATCH_SECONDS = 0.02
BATCH_SIZE = 32
ROUND_COUNT = 15
MAX_GAP_POINTS = 2
MODELS = """from torch import nn

def mlp():
    return nn.Sequential(nn.Linear(49, 64), nn.ReLU(), nn.Linear(64, 10))

def linear():
    return nn.Linear(49, 10)
"""
JOB = f"""name = "job"
rounds = {ROUND_COUNT}
model = {{ source = "models.py:mlp", input_shape = [49] }}
evaluation = {{ data = "test.npz" }}
"""
TRAINER = """import time
import numpy as np

class SleepingMlp:
    def gradients(self, state, x, y):
        time.sleep(BATCH_SECONDS)
        hidden = np.maximum(x @ state["0.weight"].T + state["0.bias"], 0)
        logits = hidden @ state["2.weight"].T + state["2.bias"]
        error = np.exp(logits - logits.max(1, keepdims=True))
        error /= error.sum(1, keepdims=True)
        loss = -np.log(error[np.arange(len(y)), y]).mean()
        error[np.arange(len(y)), y] -= 1
        error /= len(y)
        hidden_error = (error @ state["2.weight"]) * (hidden > 0)
        first = {"0.weight": hidden_error.T @ x, "0.bias": hidden_error.sum(0)}
        return float(loss), first | {"2.weight": error.T @ hidden, "2.bias": error.sum(0)}

def make():
    return SleepingMlp()
"""


def write_inputs(directory):
    """Write the job, its models and its test set. Return the training examples, as 7 x 7 pixels."""
    (x, y), (test_x, test_y) = load_dataset()
    x, test_x = (images.reshape(-1, 7, 4, 7, 4).mean((2, 4)).reshape(-1, 49) for images in (x, test_x))
    mean, deviation = x.mean(0), x.std()
    np.savez(directory / "test.npz", x=(test_x - mean) / deviation, y=test_y)
    for name, text in {"models.py": MODELS, "job.toml": JOB, "trainer.py": TRAINER}.items():
        (directory / name).write_text(text)
    return (x - mean) / deviation, y


def partition_examples(x, y, seed, is_iid=False):
    """Return each device's examples. The last device has three classes, unless the split `is_iid`."""
    rng = np.random.default_rng(seed)
    datasets = []
    for classes in np.array_split(rng.permutation(10), len(NAMES))[::-1]:
        candidates = np.arange(len(y)) if is_iid else np.flatnonzero(np.isin(y, classes))
        rows = rng.choice(candidates, EXAMPLES_PER_CLASS * len(classes), replace=False)
        datasets.append((x[rows], y[rows]))
    return datasets


def run_live_job(slowdown, settings):
    """Run the job with real processes. Return its metrics and its round records."""
    with BenchmarkFleet() as fleet:
        datasets = partition_examples(*write_inputs(fleet.directory), seed=0)
        fleet.run_directory = fleet.directory / "fedge-home/runs/job"
        arguments = [f"--listen=127.0.0.1:{fleet.port}", *(f"--set={setting}" for setting in settings)]
        server = fleet.start_process(*SERVER_COMMAND, "serve", "job.toml", *arguments)
        fleet.wait_until(lambda: "Devices connect to" in server.output)
        fleet.wait_for_exit(fleet.start_process(*SERVER_COMMAND, "invite", *NAMES))
        for name, (x, y) in zip(NAMES, datasets, strict=True):
            np.savez(fleet.directory / f"{name}.npz", x=x, y=y)
            seconds = FAST_BATCH_SECONDS * (slowdown if name == "slow" else 1)
            trainer_file = f"{name}-trainer.py"
            (fleet.directory / trainer_file).write_text(TRAINER.replace("BATCH_SECONDS", str(seconds)))
            fleet.start_device(name, f"{name}.npz", f"--trainer={trainer_file}:make")
        for round_count in range(1, ROUND_COUNT + 1):  # Each wait has its own timeout.
            fleet.wait_until(lambda count=round_count: len(fleet.read_metrics()) >= count, 0.5)
        fleet.wait_for_exit(server)
        return fleet.read_metrics(), read_json_lines(fleet.run_directory / "rounds.jsonl")


def measure_live_jobs(deadlines):
    """Print the accuracy under each of `deadlines`, beside that of a fleet with no slow device."""
    fast_accuracy = 100 * run_live_job(1, [])[0][-1]["accuracy"]
    print(f"all fast: {fast_accuracy:.1f}%", flush=True)
    for deadline in deadlines:
        metrics, records = run_live_job(SLOWDOWN, [f"round.deadline={deadline}"] if deadline else [])
        accuracy = 100 * metrics[-1]["accuracy"]
        counted_count = sum("slow" in record["devices"] | record.get("reused", {}) for record in records)
        print(
            f"deadline {deadline or 'unset'}: {accuracy:.1f}%, {accuracy - fast_accuracy:+.1f} points "
            f"(target: at least -{MAX_GAP_POINTS}). The slow device counts in {counted_count} of "
            f"{ROUND_COUNT} rounds, and the longest takes {max(line['seconds'] for line in metrics):.1f} s.",
            flush=True,
        )


def measure_simulated_jobs(directory, deadlines, seed_count):
    """Print the mean and the worst difference from the all-fast accuracy, for each model and split."""
    x, y = write_inputs(directory)
    speed = BATCH_SIZE / FAST_BATCH_SECONDS
    for model, is_iid in (("mlp", False), ("linear", False), ("mlp", True)):
        plan_path = directory / f"{model}.plan"
        initial = compile_job(Job.load(directory / "job.toml", [f'model.source="models.py:{model}"']))
        initial.plan.save(plan_path, initial.weights)
        runs = [(1, 0), *((SLOWDOWN, deadline) for deadline in deadlines)]
        accuracies = np.zeros((seed_count, len(runs)))
        for seed, index in np.ndindex(accuracies.shape):
            slowdown, deadline = runs[index]
            settings = [f'model.source="{plan_path}"', f"seed={seed}"]
            if deadline:
                settings.append(f"round.deadline={deadline}")
            data = partition_examples(x, y, seed, is_iid)
            speeds = [speed, speed, speed, speed / slowdown]
            result = simulate(directory / "job.toml", data=data, overrides=settings, speed=speeds)
            accuracies[seed, index] = 100 * result.metrics[-1]["accuracy"]
        print(f"{model}, {'IID' if is_iid else 'disjoint classes'}: all fast {accuracies[:, 0].mean():.1f}%")
        for deadline, gaps in zip(deadlines, (accuracies[:, 1:] - accuracies[:, :1]).T, strict=True):
            print(
                f"  deadline {deadline or 'unset'}: mean {gaps.mean():+.1f} points, worst {gaps.min():+.1f} "
                f"(target: at least -{MAX_GAP_POINTS})",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deadlines", type=float, nargs="+", default=[0, 20, 8, 3], help="0 sets none")
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--seeds", type=int, default=5, help="with --simulate")
    args = parser.parse_args()
    if not args.simulate:
        measure_live_jobs(args.deadlines)
        return
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        measure_simulated_jobs(Path(directory), args.deadlines, args.seeds)


if __name__ == "__main__":
    main()
