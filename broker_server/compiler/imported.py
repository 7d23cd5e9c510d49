"""The steps of the analysis that concern only a module from an importer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from broker_server.compiler.loss import Objective
from broker_server.compiler.outputs import select_output
from broker_server.importers.base import ImportedModule
from fedge import settings


def get_loss_name(module: nn.Module, model: settings.Model) -> str:
    """Return the name of the imported model's own loss, if it is not a built-in one, or else the job's."""
    return (isinstance(module, ImportedModule) and module.loss and module.loss.name) or model.loss


def verify_import(module: nn.Module, x: Any) -> None:
    """Raise FedgeError if `module` is imported, and differs from the original model on the batch `x`."""
    if isinstance(module, ImportedModule):
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            module.eval().verify_import(x)


def adapt_objective(objective: Objective, module: nn.Module) -> Objective:
    """Return the built-in `objective`, with the imported model's own loss function if it has one."""
    if not isinstance(module, ImportedModule) or not module.loss or not module.loss.compute_loss:
        return objective
    compute_imported_loss = module.loss.compute_loss

    def compute_loss(output: Any, target: Tensor) -> Tensor:
        return compute_imported_loss(select_output(output, objective.output_name), target)

    spec = objective.target_spec
    return replace(
        objective, compute_loss=compute_loss, target_spec=type(spec)(spec.shape, spec.dtype, spec.max_values)
    )
