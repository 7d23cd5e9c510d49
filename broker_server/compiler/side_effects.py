"""Detects behavior that a trace cannot reproduce: writes to parameters, and state that outlives a call."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from broker_server.compiler import torch_internals
from broker_server.compiler.python_state import PythonStateObserver, describe_layer
from fedge.model.torch_utils import flatten_tensors

CallPhase: TypeAlias = Literal["training", "inference", "loss"]

_BLOCK_SIZE = 2**18
_STATE_ADVICE = (
    "Draw random numbers with torch and multiply by them, as in x + (torch.rand(()) > p) * block(x), "
    "and keep counters and other state in tensors that are registered with register_buffer"
)


class SideEffectDetector(torch_internals.DispatchMode):
    """Calls a module's code repeatedly, and records its writes to parameters and its use of hidden state.

    A storage is dynamic if it depends on the inputs, the trainable parameters or random numbers. A trace
    would freeze a dynamic storage from an earlier call as a constant, so reading one is an error.
    """

    def __init__(self, module: nn.Module, preserve_state: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self.parameter_writes: list[str] = []  # Each entry names a parameter and its layer.
        self.state_errors: dict[CallPhase, str] = {}  # The cause and the advice for each stateful phase.
        self._module = module
        self._preserve_state = preserve_state
        self.python_state = PythonStateObserver(module, self._hash_static_tensor)
        self._dynamic_storages: set[object] = set()  # Those of the current call.
        self._stale_storages: set[object] = set()  # The dynamic storages of earlier calls.
        self._written_storages: set[object] = set()
        self._has_read_stale_storage = False
        self._conversion_count = 0  # The conversions of dynamic tensors to Python objects in the last call.

    def inspect_calls(self, phase: CallPhase, function: Callable[[], Any], inputs: list[Tensor]) -> Any:
        """Call `function` twice from equal buffers and seeds, and return its second result.

        `inputs` are the tensors that differ between batches. Add any findings to `parameter_writes` and
        `state_errors[phase]`.
        """
        if any(map(is_lazy, [*self._module.parameters(), *self._module.buffers()])):
            function()  # Initializing a lazy layer is not a side effect.
        first_result = self._observe_call(function, inputs)
        first_conversion_count = self._conversion_count
        first_snapshot = self.python_state.take_snapshot()
        second_result = self._observe_call(function, inputs)
        changed_variables = [
            name
            for name, value in self.python_state.take_snapshot().items()
            if name not in first_snapshot or first_snapshot[name] != value
        ]
        cause = None
        if self.python_state.nondeterministic_call:
            cause = self.python_state.nondeterministic_call
        elif changed_variables:
            cause = f"Python state that changes at each call, in {changed_variables[0]}"
        elif self._has_read_stale_storage:
            cause = f"a tensor that it cached in an earlier call{self._locate_cached_tensor()}"
        elif first_conversion_count != self._conversion_count or not _are_close(first_result, second_result):
            cause = f"state that makes two equal calls of {type(self._module).__name__} differ"
        if cause:
            self.state_errors.setdefault(phase, f"{cause}.\n{_STATE_ADVICE}")
        return second_result

    def _observe_call(self, function: Callable[[], Any], inputs: list[Tensor]) -> Any:
        """Call `function` once under observation, then restore the module's state and the generator's."""
        parameters = dict(self._module.named_parameters())
        initial_storages = {name: _get_storage_key(parameter) for name, parameter in parameters.items()}
        trainable_parameters = [parameter for parameter in parameters.values() if parameter.requires_grad]
        self._stale_storages |= self._dynamic_storages
        self._stale_storages -= _get_storage_keys([*inputs, *parameters.values(), *self._module.buffers()])
        self._dynamic_storages = _get_storage_keys([*inputs, *trainable_parameters])
        self._written_storages = set()
        self._has_read_stale_storage = False
        self._conversion_count = 0
        with torch.random.fork_rng(devices=[]), self._preserve_state():
            with self, self.python_state.record_calls():
                result = function()
            self._record_parameter_writes(initial_storages)
        self._conversion_count += self.python_state.conversion_count
        return result

    def _record_parameter_writes(self, initial_storages: dict[str, object]) -> None:
        """Record each parameter that was written to, or whose storage is not that in `initial_storages`."""
        for name, parameter in self._module.named_parameters():
            storage = _get_storage_key(parameter)
            if storage is None:
                continue
            if (
                storage in self._written_storages
                or name not in initial_storages
                or storage != initial_storages[name]
            ):
                path = name.rpartition(".")[0]
                location = describe_layer(path, self._module.get_submodule(path))
                self.parameter_writes.append(f'"{name}", in {location}')

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        input_storages = _get_storage_keys(flatten_tensors([args, kwargs]))
        self._has_read_stale_storage |= not self._stale_storages.isdisjoint(input_storages)
        mutated_arguments = torch_internals.list_mutated_arguments(func, args, kwargs)
        self._written_storages |= _get_storage_keys(flatten_tensors(mutated_arguments))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random or not self._dynamic_storages.isdisjoint(input_storages):
            if torch.Tag.data_dependent_output in func.tags:
                self._conversion_count += 1
            name = func.overloadpacket.__name__
            # Operators such as new_zeros and ones_like read only the shape and dtype of their argument.
            reads_only_metadata = name.startswith("new_") or name.endswith("_like")
            if name.startswith("rand") or not reads_only_metadata:
                self._dynamic_storages |= _get_storage_keys(flatten_tensors(result))
        return result

    def _hash_static_tensor(self, tensor: Tensor) -> bytes | None:
        """Return a hash of the contents of `tensor`, or None if it is dynamic.

        A module may store a dynamic tensor, for example to plot it, provided that no later call reads it.
        """
        storage = _get_storage_key(tensor)
        if storage is None or storage in self._dynamic_storages or storage in self._stale_storages:
            return None
        return hashlib.sha256(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().data).digest()

    def _locate_cached_tensor(self) -> str:
        """Return a message suffix that names the attribute that caches a tensor, or "" if there is none."""
        # An attribute that each call overwrites holds a storage of the current call instead of a stale one.
        # Aliases of registered tensors, such as the flat weights of a GRU, are not caches.
        registered_storages = _get_storage_keys([*self._module.parameters(), *self._module.buffers()])
        for storages in (
            self._stale_storages - registered_storages,
            self._dynamic_storages - registered_storages,
        ):
            for path, layer in self._module.named_modules():
                for name, value in vars(layer).items():
                    if not storages.isdisjoint(_get_storage_keys(flatten_tensors(value))):
                        return f', in the attribute "{name}" of {describe_layer(path, layer)}'
        return ""


def _get_storage_key(tensor: Tensor) -> object:
    """Return a key that `tensor` shares with its views, or None if it is sparse or uninitialized."""
    if tensor.layout != torch.strided or is_lazy(tensor):
        return None
    return torch_internals.make_storage_weak_reference(tensor)


def _get_storage_keys(tensors: Iterable[Tensor]) -> set[object]:
    return set(map(_get_storage_key, tensors)) - {None}


def _are_close(first_result: Any, second_result: Any) -> bool:
    """Return whether the results are equal up to rounding, which can depend on memory alignment."""
    first_tensors = flatten_tensors(first_result)
    second_tensors = flatten_tensors(second_result)
    is_close = partial(torch.allclose, rtol=1e-3, atol=1e-4, equal_nan=True)
    return len(first_tensors) == len(second_tensors) and all(
        first.shape == second.shape and all(map(is_close, _split_blocks(first), _split_blocks(second)))
        for first, second in zip(first_tensors, second_tensors, strict=True)
    )


def _split_blocks(tensor: Tensor) -> tuple[Tensor, ...]:
    """Split `tensor`, since a comparison has several temporary tensors of its operands' size."""
    return torch.split(tensor.reshape(-1), _BLOCK_SIZE) if tensor.numel() > _BLOCK_SIZE else (tensor,)
