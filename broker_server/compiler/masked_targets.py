"""Losses that skip the targets that are NaN."""

from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from broker_server.compiler import outputs
from broker_server.compiler.loss import Objective
from broker_server.compiler.torch_internals import map_tensors
from fedge import plugins, settings
from fedge.errors import FedgeError

_CERTAINLY_NEGATIVE_LOGIT = -100.0


def mask_objective(objective: Objective, model: settings.Model, output: Any) -> Objective:
    """Return `objective` for targets that may be NaN. `output` is the module's for some batch.

    A built-in loss becomes the mean over the other targets. A custom loss receives the NaN.
    Raise FedgeError if the targets are not numbers, or if a custom loss does not skip NaN.
    """
    spec = objective.target_spec
    if model.target != "label" or spec.dtype != "float32":
        raise FedgeError(
            'data.mask_labels needs labels that are numbers or 0 and 1. Set data.missing = "drop" instead.'
        )
    masked_objective = replace(objective, target_spec=msgspec.structs.replace(spec, allows_nan=True))
    if ":" in model.loss:
        target = torch.ones(len(outputs.select_output(output, objective.output_name)), *spec.shape)
        target.view(-1)[-1] = torch.nan
        with plugins.wrap_user_errors(model.loss):
            if objective.compute_loss(output, target).isnan():
                raise FedgeError(
                    f"With data.mask_labels, {model.loss} must skip the targets that are NaN. "
                    "Replace them with torch.where(y.isnan(), 0, y), and multiply their losses by 0."
                )
        return masked_objective
    # This prediction of a target of 0 has no loss.
    exact_prediction = _CERTAINLY_NEGATIVE_LOGIT if model.loss == "binary_cross_entropy" else 0.0

    def compute_loss(output: Any, target: Tensor) -> Tensor:
        prediction = outputs.select_output(output, objective.output_name)
        is_masked = target.isnan()
        masked_prediction = prediction.masked_fill(is_masked.reshape(prediction.shape), exact_prediction)
        output = map_tensors(lambda tensor: masked_prediction if tensor is prediction else tensor, output)
        loss = objective.compute_loss(output, target.masked_fill(is_masked, 0.0))
        return loss / (~is_masked).float().mean().clamp_min(1e-30)

    return replace(masked_objective, compute_loss=compute_loss)
