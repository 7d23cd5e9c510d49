"""Setup of torch modules. This imports torch, so only the compiler and the torch trainer import it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from fedge.errors import FedgeError


def flatten_tensors(value: Any) -> list[torch.Tensor]:
    """Return the tensors in `value`, which may nest tuples, lists and mappings, in depth-first order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in flatten_tensors(item)]
    return []


def call_module(module: torch.nn.Module, x: torch.Tensor | dict[str, torch.Tensor]) -> Any:
    """Return the output of `module` for the batch `x`. Named inputs are passed as keyword arguments."""
    return module(**x) if isinstance(x, dict) else module(x)


def prepare_module(module: torch.nn.Module) -> None:
    """Make the embedding gradients of `module` dense, and keep its frozen layers in eval mode.

    Call it before `module.train()`, `module.eval()` or `module.requires_grad_()`.
    Raise FedgeError if `module` contains a Keras layer.
    """
    for name, layer in module.named_modules():
        if any(base.__module__.startswith("keras.") for base in type(layer).__mro__):
            raise FedgeError(
                f'"{name or type(layer).__name__}" is a Keras layer. Keras keeps its training mode, '
                "penalties and random seeds outside torch, so it would not train as in Keras. "
                "Let model.source return the keras.Model itself, without a torch module around it."
            )
        if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
            layer.sparse = False
    frozen_layers = list(_find_frozen_layers(module, parent_changes_mode=False))
    original_train = module.train

    def train(mode: bool = True) -> torch.nn.Module:
        original_train(mode)
        for layer in frozen_layers:
            layer.training = False
        return module

    if frozen_layers:
        vars(module)["train"] = train


def _find_frozen_layers(layer: torch.nn.Module, parent_changes_mode: bool) -> Iterator[torch.nn.Module]:
    """Yield the layers in eval mode that have no trainable parameter.

    A layer without parameters, such as dropout, follows a parent that goes from eval to training mode.
    """
    requires_grad = [parameter.requires_grad for parameter in layer.parameters()]
    changes_mode = not layer.training and (any(requires_grad) if requires_grad else parent_changes_mode)
    if not layer.training and not changes_mode:
        yield layer
    for child in layer.children():
        yield from _find_frozen_layers(child, changes_mode)


def allow_single_examples(module: torch.nn.Module) -> None:
    """Make BatchNorm in `module` use running statistics if a batch has one value per channel, like a plan."""
    for layer in module.modules():
        if isinstance(layer, _BatchNorm) and layer.track_running_stats:
            layer.register_forward_pre_hook(_select_batch_norm_mode)
            layer.register_forward_hook(_restore_batch_norm_mode, always_call=True)


def _select_batch_norm_mode(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    layer.was_training = layer.training
    if layer.training and inputs[0].numel() == layer.num_features:
        layer.training = False
        layer.num_batches_tracked.add_(1)


def _restore_batch_norm_mode(layer: Any, inputs: object, output: object) -> None:
    layer.training = layer.was_training
