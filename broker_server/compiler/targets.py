"""Completes the objective for targets that are named, vary in length, or derive from the input's tokens."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from broker_server.compiler import outputs
from broker_server.compiler.example_specs import Specs, Tensors, get_primary_input
from broker_server.compiler.loss import Objective, load_custom_loss
from broker_server.compiler.loss_analysis import LossObserver
from fedge import plugins, settings
from fedge.errors import FedgeError
from fedge.model.batch import IGNORE_INDEX, MASK_NAME, TOKENS_NAME
from fedge.model.input_spec import TensorSpec


def create_named_objective(
    model: settings.Model, base_directory: Path, output: Any, y: dict[str, Tensor], first_spec: TensorSpec
) -> Objective:
    """Return the objective of a custom loss whose target is the dict `y`. It has no metric but the loss."""
    if ":" not in model.loss or model.target != "label" or model.class_weights:
        raise FedgeError(
            '[model.targets] needs a custom loss, such as model.loss = "losses.py:f", which receives the '
            "targets in a dict. Set one, and remove model.target and model.class_weights."
        )
    loss_function = load_custom_loss(model.loss, base_directory)
    with plugins.wrap_user_errors(model.loss), LossObserver(outputs.get_named_outputs(output), y) as observer:
        loss = loss_function(output, dict(y))
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise FedgeError(f"{model.loss} must return one number as a tensor, such as losses.mean().")
    return Objective(
        lambda output, target: loss_function(output, dict(target)).reshape(()),
        first_spec,
        is_nonlinear_in_batch=observer.is_nonlinear_in_batch,
    )


def mark_length_axis(
    spec: TensorSpec, model: settings.Model, length: int, fixed_sizes: Collection[int]
) -> TensorSpec:
    """Return the inferred target `spec` with the axis that has the inputs' `length` marked as varying.

    `fixed_sizes` are the output dimensions that do not change with the length. Raise FedgeError if the loss
    cannot exclude the padding.
    """
    if any(size != length and size not in fixed_sizes for size in spec.shape) or (
        spec.shape.count(length) > 1 and model.padding == "longest"
    ):
        raise FedgeError(
            f"For inputs of length {length}, the target has shape {list(spec.shape)}. One axis of a target "
            "may have the length of the inputs. Return one output per position, "
            'or set model.padding = "max_length".'
        )
    if length not in spec.shape or (model.padding == "max_length" and spec.dtype != "int64"):
        return spec
    if not spec.ignored_labels and (spec.dtype == "int64" or ":" not in model.loss):
        raise FedgeError(
            f"The loss {model.loss} would count the padded positions of a batch. Use cross_entropy with "
            f"class indices, or a custom loss that ignores the label {IGNORE_INDEX} "
            "or takes a mask in [model.targets]."
        )
    axis = spec.shape.index(length)
    shape = (*spec.shape[:axis], model.max_length, *spec.shape[axis + 1 :])
    padding = spec.ignored_labels[0] if spec.ignored_labels else msgspec.UNSET
    return msgspec.structs.replace(spec, shape=shape, length_axis=axis, padding=padding)


def validate_next_token(objective: Objective, input_specs: Specs, x: Tensors) -> None:
    """Raise FedgeError unless `objective` suits the labels that `shift_tokens` derives from the batch `x`."""
    spec = get_primary_input(input_specs)
    names = input_specs if isinstance(input_specs, dict) else {}
    if spec.dtype != "int64" or len(spec.shape) != 1 or (names and TOKENS_NAME not in names):
        raise FedgeError(
            f'model.target = "next_token" needs a sequence of integers, '
            f'as the only input or as "{TOKENS_NAME}".'
        )
    if spec.batch_length_axis and MASK_NAME not in names:
        raise FedgeError(
            f'model.target = "next_token" needs the input "{MASK_NAME}" to exclude padding. '
            "Add it to [model.inputs]."
        )
    target_spec = objective.target_spec
    if target_spec.shape != get_primary_input(x).shape[1:] or target_spec.ignored_labels != (IGNORE_INDEX,):
        raise FedgeError(
            'model.target = "next_token" needs one logit per position and token, and a loss that ignores the '
            f"label {IGNORE_INDEX}. The output implies labels of shape {list(target_spec.shape)}."
        )


def shift_tokens(x: Tensors) -> Tensor:
    """Return each position's next token, or `IGNORE_INDEX` if there is none. It equals `Plan.get_labels`."""
    tokens = get_primary_input(x)
    if isinstance(x, dict) and MASK_NAME in x:
        tokens = tokens.masked_fill(x[MASK_NAME] == 0, IGNORE_INDEX)
    return torch.constant_pad_nd(tokens, [0, 1], IGNORE_INDEX)[:, 1:]
