"""Trainers, which compute gradients on a device. docs/trainers.md describes each kind."""

import sys
from pathlib import Path
from typing import Any, TypeAlias

from edge_client.trainers.base import StepTrainer
from edge_client.trainers.compiled import CompiledTrainer
from edge_client.trainers.custom import CustomTrainer
from edge_client.trainers.factored import FactoredTrainer
from edge_client.trainers.flower import FlowerTrainer
from edge_client.trainers.flower_app import FlowerApp, FlowerAppClient, is_flower_app
from fedge import plugins
from fedge.errors import FedgeError
from fedge.model.layout import MIN_LARGE_MODEL_SIZE
from fedge.model.plan import Plan

Trainer: TypeAlias = StepTrainer | FlowerTrainer


def make_trainer(plan: Plan, source: object = None, threads: int = 1) -> Trainer:
    """Return a trainer for `plan` that uses up to `threads` threads.

    `source` is None for the compiled trainer. Otherwise it is a torch module, an object with `gradients()`,
    a Flower client or app, a factory of one of those, or a reference such as "trainer.py:make".
    Raise FedgeError if it is anything else, or does not match `plan`.
    """
    if source is None:
        return (FactoredTrainer if is_large_model(plan) else CompiledTrainer)(plan, threads)
    candidate: Any = plugins.load_object(source, Path.cwd()) if isinstance(source, str) else source
    if _is_factory(candidate) and not is_flower_app(candidate):
        with plugins.wrap_user_errors(source if isinstance(source, str) else "The trainer"):
            candidate = candidate()
    if is_flower_app(candidate):
        candidate = FlowerApp(candidate)
    if isinstance(candidate, FlowerApp):
        with plugins.wrap_user_errors("The Flower app"):
            candidate = FlowerAppClient(candidate, list(plan.state_dict_names))
    if _is_torch_module(candidate):
        from edge_client.trainers.torch_module import ModuleTrainer

        return ModuleTrainer(plan, candidate, threads)
    if hasattr(candidate, "gradients"):
        return CustomTrainer(plan, candidate)
    # NumPyClient.to_client() wraps the client and keeps it in this attribute.
    client = getattr(candidate, "numpy_client", candidate)
    if hasattr(client, "fit"):
        return FlowerTrainer(plan, client)
    raise FedgeError(
        f"The trainer is a {type(candidate).__name__}. It must be a torch module, "
        "an object with gradients(state, x, y), or a Flower NumPyClient, client_fn or ClientApp."
    )


def is_large_model(plan: Plan) -> bool:
    """Return whether the compiled trainer of `plan` is a `FactoredTrainer`."""
    return plan.layout.size >= MIN_LARGE_MODEL_SIZE


def _is_factory(value: object) -> bool:
    if isinstance(value, type):
        return True
    return callable(value) and not _is_torch_module(value) and not hasattr(value, "gradients")


def _is_torch_module(value: object) -> bool:
    """Return whether `value` is a `torch.nn.Module`, without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)
