"""Small models and simulated fleets for tests that run complete jobs."""

import argparse

import numpy as np
import torch

from broker_server import simulate
from broker_server.commands import export
from broker_server.compiler import compile_model
from fedge import settings
from tests.helpers.live_fleet import DIGITS_PLAN, make_blobs


def simulate_digits(job=(), devices=4, **options):
    """Simulate the demo's model with the settings in `job`, on `devices` devices with synthetic data.

    `options` are passed to `simulate`, and may replace the data.
    """
    job = {"rounds": 3, "model": {"source": str(DIGITS_PLAN)}} | dict(job)
    options = {"data": [make_blobs(seed) for seed in range(devices)]} | options
    return simulate(job, **options)


def write_plan_file(path, module, **model_settings):
    """Compile `module` with `model_settings`, write the plan to `path`, and return `path` as a string."""
    plan, weights = compile_model(settings.Model(**model_settings), path.parent, 0, module)
    plan.save(path, weights)
    return str(path)


def save_plan(directory, module, **model_settings):
    """Compile `module` to model.plan in `directory`, and return the `[model]` table that refers to it."""
    return {"source": write_plan_file(directory / "model.plan", module, **model_settings)}


def run_export(*arguments):
    """Run `fedge export` with `arguments` in this process."""
    parser = argparse.ArgumentParser()
    export.add_arguments(parser)
    export.run_command(parser.parse_args(map(str, arguments)))


def build_batch_norm_model():
    """Build a seeded MLP for the data of `make_blobs`, with BatchNorm as layer 1."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 16), torch.nn.BatchNorm1d(16), torch.nn.Tanh(), torch.nn.Linear(16, 10)
    return torch.nn.Sequential(*layers)


def compute_max_difference(state_dict, other_state_dict):
    """Return the largest absolute difference between the values of two state dicts with equal keys."""
    assert state_dict.keys() == other_state_dict.keys()
    return max(np.abs(state_dict[name] - other_state_dict[name]).max() for name in state_dict)


def run_live_job(fleet, data, client_arguments=None, /, **job):
    """Run `job` with real processes on `fleet`, and return a function that simulates the same job.

    `data` maps each device name to its examples, and `client_arguments` maps some to extra arguments.
    """
    fleet.write_job(**job)
    server = fleet.start_server()
    (fleet.directory / "data").mkdir()
    for name, (x, y) in data.items():
        fleet.write_data(name, x, y)
        fleet.write_data(f"data/{name}", x, y)
    fleet.invite_devices(*data)
    devices = [fleet.start_device(name, *(client_arguments or {}).get(name, ())) for name in data]
    for device in devices:
        device.assert_exit_code()
    server.assert_exit_code()
    return lambda **options: simulate(fleet.directory / "job.toml", data=fleet.directory / "data", **options)
