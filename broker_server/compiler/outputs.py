"""Selects the output of a module that the built-in loss and the metrics use, and checks its last layer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fedge.errors import FedgeError

DEFAULT_OUTPUT_NAME = "logits"

# Autograd nodes of operators that only rearrange or clamp values, so that probabilities stay probabilities.
_VALUE_PRESERVING_NODES = (
    "Alias", "Clamp", "Clone", "Expand", "Permute", "Reshape", "Select", "Slice", "Squeeze", "TBackward",
    "ToCopy", "Transpose", "UnsafeView", "Unsqueeze", "View",
)  # fmt: skip
_PROBABILITY_LAYERS = {"sigmoid": (nn.Sigmoid,), "softmax": (nn.Softmax, nn.Softmax2d)}


def get_named_outputs(output: Any, prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors in `output` in order, each under its key, field name or index. Nesting adds dots."""
    if isinstance(output, Tensor):
        return {prefix: output}
    if isinstance(output, Mapping):
        items = list(output.items())
    elif isinstance(output, tuple | list):
        items = list(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        return {}
    tensors: dict[str, Tensor] = {}
    for key, value in items:
        tensors |= get_named_outputs(value, f"{prefix}.{key}" if prefix else str(key))
    return tensors


def select_output(output: Any, name: str) -> Tensor:
    """Return the tensor `name` of `output`, or its only tensor: a module may return fewer in eval mode."""
    tensors = get_named_outputs(output)
    if name in tensors:
        return tensors[name]
    if len(tensors) != 1:
        raise FedgeError(f'The model does not return its output "{name}" in both training and eval mode.')
    return next(iter(tensors.values()))


def list_candidate_outputs(output: Any, batch_size: int, selector: str | int | None) -> list[str]:
    """Return the names of the outputs that a loss can use: the one that `selector` names, or else all.

    Raise FedgeError if `selector`, which is `model.output`, names no output, or if there is no candidate.
    """
    tensors = get_named_outputs(output)
    names = list(tensors)
    if selector is not None:
        names_by_index = {str(index): name for index, name in enumerate(names)}
        names_by_index |= {str(index - len(names)): name for index, name in enumerate(names)}
        selected_name = str(selector) if str(selector) in tensors else names_by_index.get(str(selector))
        if selected_name is None:
            raise FedgeError(
                f"model.output is {selector!r}, but the model returns {_describe_outputs(tensors)}. "
                "Set it to one of those keys, or to an index from 0."
            )
        names = [selected_name]
    candidates = [
        name
        for name in names
        if tensors[name].is_floating_point() and tensors[name].shape[:1] == (batch_size,)
    ]
    if not candidates:
        description = f"shape {list(tensors[names[0]].shape)}" if names else f"a {type(output).__name__}"
        raise FedgeError(
            f"For a batch of {batch_size}, the model returned {description}. "
            "It must return a float tensor with the batch as its first axis."
        )
    return candidates


def resolve_output_name(output: Any, candidates: list[str]) -> str:
    """Return the only candidate, or the one named "logits". Raise FedgeError if the choice is ambiguous."""
    if len(candidates) == 1:
        return candidates[0]
    if DEFAULT_OUTPUT_NAME in candidates:
        return DEFAULT_OUTPUT_NAME
    tensors = get_named_outputs(output)
    description = _describe_outputs({name: tensors[name] for name in candidates})
    raise FedgeError(
        f"The model returns several outputs: {description}. "
        "Set model.output to the key or index of the one that predicts the label."
    )


def reject_final_activation(
    module: nn.Module, tensor: Tensor, loss: str, activations: tuple[str, ...]
) -> None:
    """Raise FedgeError if `tensor` is the result of one of `activations`, although `loss` takes logits."""
    node = tensor.grad_fn
    while node is not None and node.name().startswith(_VALUE_PRESERVING_NODES):
        node = node.next_functions[0][0]
    for activation in activations:
        if node is None or not node.name().lower().startswith(activation):
            continue
        layer_types = _PROBABILITY_LAYERS[activation]
        layers = [
            f'the layer "{name}" ({type(layer).__name__})'
            for name, layer in module.named_modules()
            if isinstance(layer, layer_types)
        ]
        location = layers[-1] if layers else f"a call to {activation} in {type(module).__name__}.forward"
        raise FedgeError(
            f"The model ends in {location}, but the loss {loss} takes logits and would convert its output to "
            f"probabilities a second time. Remove that {activation}, and apply it when predicting."
        )


def _describe_outputs(tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(
        f"{name or 'one tensor'} with shape {list(tensor.shape[1:])}" for name, tensor in tensors.items()
    )
