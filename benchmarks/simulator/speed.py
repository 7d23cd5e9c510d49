"""Compare the simulator with a plain torch loop and Apple's pfl, on the same FedAvg job with Fashion-MNIST.

python -m benchmarks.simulator.speed [mlp] [lenet]

The job has 100 devices of 600 examples, ten per round, one epoch and batches of 32. Each time is the minimum
of two runs, with one torch thread and with all. fedge's time includes partitioning, enrollment, compression,
encryption and per-device evaluation. Compilation is timed separately. pfl is included if it is installed.
"""

import importlib.util
import sys
import time

import numpy as np
import torch

from benchmarks.helpers.experiments import build_lenet, build_mlp, compile_model_table, load_images, print_row
from broker_server import simulate
from fedge import aggregate

DEVICE_COUNT = 100
DEVICES_PER_ROUND = 10
BATCH_SIZE = 32
LEARNING_RATE = 0.1
INPUT_SHAPE = (1, 28, 28)
MODELS = {"mlp": (build_mlp, 40), "lenet": (build_lenet, 15)}  # Each value is (model factory, round count).


def partition_dataset():
    """Return the training set as one (x, y) pair of tensors per device."""
    x, y = map(torch.from_numpy, load_images()[0])
    return list(zip(x.chunk(DEVICE_COUNT), y.chunk(DEVICE_COUNT), strict=True))


def train_with_torch(build_model, round_count):
    """Run FedAvg as a plain torch loop, and return the trained module."""
    global_model = build_model()
    local_model = build_model()
    partitions = partition_dataset()
    rng = np.random.default_rng(0)
    optimizer = torch.optim.SGD(local_model.parameters(), LEARNING_RATE)
    for _ in range(round_count):
        mean_state = {name: torch.zeros_like(tensor) for name, tensor in global_model.state_dict().items()}
        for device_index in rng.choice(DEVICE_COUNT, DEVICES_PER_ROUND, replace=False):
            x, y = partitions[device_index]
            local_model.load_state_dict(global_model.state_dict())
            for rows in torch.randperm(len(x)).split(BATCH_SIZE):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(local_model(x[rows]), y[rows]).backward()
                optimizer.step()
            for name, tensor in local_model.state_dict().items():
                mean_state[name].add_(tensor, alpha=1 / DEVICES_PER_ROUND)
        global_model.load_state_dict(mean_state)
    return global_model


def train_with_pfl(build_model, round_count):
    """Run FedAvg in pfl, and return the trained module."""
    from benchmarks.simulator.pfl_peer import train_fedavg

    return train_fedavg(
        build_model(), partition_dataset(), round_count, DEVICES_PER_ROUND, BATCH_SIZE, LEARNING_RATE
    )


def train_with_fedge(build_model, round_count):
    """Run FedAvg in fedge's simulator, and return the trained module."""
    job = {
        "rounds": round_count,
        "model": compile_model_table(build_model, INPUT_SHAPE, 0),
        "training": {"batch_size": BATCH_SIZE, "learning_rate": LEARNING_RATE},
        "round": {"devices": DEVICES_PER_ROUND},
    }
    return simulate(job, data=load_images()[0], devices=DEVICE_COUNT).load_into(build_model())


def time_call(function, *arguments):
    """Return the wall-clock seconds and the result of `function(*arguments)`."""
    started_at = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started_at, result


def main():
    test_x, test_y = map(torch.from_numpy, load_images()[1])
    frameworks = {"fedge": train_with_fedge, "torch": train_with_torch}
    if importlib.util.find_spec("pfl"):
        frameworks["pfl"] = train_with_pfl
    print_row("model", "framework", "seconds", "relative to fedge", "accuracy")
    for model_name in sys.argv[1:] or MODELS:
        build_model, round_count = MODELS[model_name]
        compile_seconds, _ = time_call(compile_model_table, build_model, INPUT_SHAPE, 0)
        print_row(model_name, "compiling", f"{compile_seconds:.2f}", "", "")
        runs = {framework: [] for framework in frameworks}
        for thread_count in (1, aggregate.threads()):
            torch.set_num_threads(thread_count)
            for framework, train in frameworks.items():
                runs[framework].append(time_call(train, build_model, round_count))
        fedge_seconds = min(seconds for seconds, _ in runs["fedge"])
        for framework in frameworks:
            seconds, module = min(runs[framework], key=lambda run: run[0])
            with torch.no_grad():
                accuracy = (module(test_x).argmax(1) == test_y).float().mean()
            print_row(
                model_name, framework, f"{seconds:.2f}", f"{seconds / fedge_seconds:.2f}", f"{accuracy:.1%}"
            )


if __name__ == "__main__":
    main()
