"""Validates, describes, copies and restores a module's parameters and buffers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from broker_server.compiler import torch_internals
from broker_server.compiler.builder import get_dtype_name
from broker_server.importers.base import NormalizationState
from fedge.errors import FedgeError
from fedge.model.graph import ELEMENT_TYPES, ConstantTensor
from fedge.model.layout import TensorInfo
from fedge.model.plan import MAX_WEIGHT_COUNT
from fedge.model.torch_utils import flatten_tensors

_NORMALIZATION_TYPES = (
    torch_internals.NORMALIZATION_BASE_CLASS,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.RMSNorm,
    NormalizationState,
)


class _RunningStatisticsObserver(torch_internals.DispatchMode):
    """Records the statistics that BatchNorm updates. A mean of 0 stays equal if the activations are all 0."""

    def __init__(self) -> None:
        super().__init__()
        self.updated_ids: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.native_batch_norm.default:
            *_, running_mean, running_variance, is_training = args[:6]
            if is_training:
                self.updated_ids |= {id(running_mean), id(running_variance)}
        return func(*args, **(kwargs or {}))


def validate_state_types(module: nn.Module) -> None:
    """Raise FedgeError unless a plan can store the state dict and all parameters are float32 on the CPU."""
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise FedgeError(f'"{name}" in the state dict is not a tensor. Store it with register_buffer.')
        if value.layout != torch.strided or str(value.dtype).removeprefix("torch.") not in ELEMENT_TYPES:
            raise FedgeError(
                f'"{name}" has the type {value.dtype} and the layout {value.layout}. '
                "A plan cannot store that. Convert it with .to_dense().float()."
            )
    for name, parameter in module.named_parameters():
        if parameter.dtype != torch.float32 or parameter.device.type != "cpu":
            raise FedgeError(f'"{name}" must be float32 and on the CPU. Return module.float().cpu().')


def reject_excess_weights(module: nn.Module, compute_output: Callable[[], Any]) -> None:
    """Raise FedgeError if `compute_output()` depends on more than `MAX_WEIGHT_COUNT` trainable weights."""
    parameters = [tensor for tensor in module.parameters() if tensor.requires_grad and not is_lazy(tensor)]
    if sum(tensor.numel() for tensor in parameters) <= MAX_WEIGHT_COUNT:
        return
    weight_count = _count_upstream_weights(compute_output())
    if weight_count > MAX_WEIGHT_COUNT:
        raise FedgeError(
            f"The model has {weight_count:,} weights to train, and fedge takes {MAX_WEIGHT_COUNT:,}. "
            "Freeze some with requires_grad_(False), or train LoRA adapters."
        )


def _count_upstream_weights(output: Any) -> int:
    """Return the total size of the trainable tensors on which `output` depends."""
    visited_nodes = set()
    pending_nodes = [tensor.grad_fn for tensor in flatten_tensors(output)]
    while pending_nodes:
        node = pending_nodes.pop()
        if node is not None and node not in visited_nodes:
            visited_nodes.add(node)
            pending_nodes.extend(upstream_node for upstream_node, _ in node.next_functions)
    return sum(node.variable.numel() for node in visited_nodes if hasattr(node, "variable"))


def copy_state(module: nn.Module) -> dict[str, ConstantTensor]:
    """Return a copy of the state dict of `module`. Tied entries share one copy."""
    state = module.state_dict(keep_vars=True)
    tensors = {id(tensor): tensor for tensor in state.values()}
    copies = {key: ConstantTensor.from_numpy(tensor.detach().numpy()) for key, tensor in tensors.items()}
    return {name: copies[id(tensor)] for name, tensor in state.items()}


def share_frozen_parameters(module: nn.Module, state: dict[str, ConstantTensor]) -> None:
    """Make the frozen parameters of `module` views of `state`, so that they are in memory only once."""
    for name, parameter in module.named_parameters():
        if parameter.is_contiguous() and not parameter.requires_grad and name in state:
            parameter.data = torch.from_numpy(state[name].to_numpy())
        else:  # Otherwise one tensor could keep a whole checkpoint file mapped.
            parameter.data = parameter.data.clone()


@contextmanager
def preserve_state(module: nn.Module, includes_parameters: bool) -> Iterator[None]:
    """Restore the buffers of `module` on exit, and also its parameters if `includes_parameters`."""
    saved_parameters = []
    if includes_parameters:
        saved_parameters = [(tensor, tensor.detach().clone()) for tensor in module.parameters()]
    saved_buffers = [
        (layer, name, buffer, buffer.clone())
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if not is_lazy(buffer)
    ]
    try:
        yield
    finally:
        for parameter, saved_values in saved_parameters:
            parameter.data.copy_(saved_values)
        for layer, name, buffer, saved_values in saved_buffers:
            setattr(layer, name, buffer)
            if not buffer.equal(saved_values):
                buffer.detach().copy_(saved_values)


def find_changed_buffers(module: nn.Module, compute_output: Callable[[], Any]) -> tuple[Any, set[str]]:
    """Return `compute_output()`, and the names of the buffers of `module` that the call changes."""
    buffers = dict(module.named_buffers())
    versions = {name: torch_internals.get_tensor_version(buffer) for name, buffer in buffers.items()}
    previous_values = {name: buffer.clone() for name, buffer in buffers.items()}
    with _RunningStatisticsObserver() as observer:
        output = compute_output()
    changed_names = {
        name
        for name, buffer in module.named_buffers()
        if versions.get(name) != torch_internals.get_tensor_version(buffer)
        or not buffer.equal(previous_values[name])
        or id(buffer) in observer.updated_ids
    }
    return output, changed_names


def describe_tensor(
    module: nn.Module, name: str, tensor: Tensor, canonical_names: Mapping[str, str]
) -> TensorInfo:
    """Return the layout's entry for `tensor`, which has the canonical key `name` in the state dict."""
    layer = module.get_submodule(name.rpartition(".")[0])
    aliases = tuple(alias for alias, canonical in canonical_names.items() if canonical == name != alias)
    return TensorInfo(
        name,
        tuple(tensor.shape),
        "parameter" if tensor.requires_grad else "buffer",
        get_dtype_name(tensor.dtype),
        isinstance(layer, _NORMALIZATION_TYPES),
        aliases,
    )
