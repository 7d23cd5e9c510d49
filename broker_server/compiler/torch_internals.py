"""Every private or undocumented torch API that the compiler uses.

torch may change these in any release. No other module of the compiler uses them directly, and
tests/broker_server/compiler/test_torch_internals.py names any that the installed version lacks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch.autograd.grad_mode import _force_original_view_tracking
from torch.distributions import Distribution
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

CONVOLUTION_BASE_CLASS = _ConvNd
NORMALIZATION_BASE_CLASS = _NormBase  # The base of BatchNorm and InstanceNorm.
WEIGHT_NORM_FUNCTION = torch._weight_norm

_UntypedDispatchMode: Any = TorchDispatchMode


class DispatchMode(_UntypedDispatchMode):  # type: ignore[misc]
    """A context manager whose `__torch_dispatch__` intercepts each ATen operator, forward and backward."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its own compiler, which takes seconds.


def bind_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """Return every argument of `operator` in schema order, from `args`, `kwargs` and the defaults."""
    remaining = operator._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in remaining)]


def is_mutating(operator: Any) -> bool:
    """Return whether the ATen `operator` writes to any of its arguments."""
    return bool(operator._schema.is_mutable)


def list_mutated_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """Return the values in `args` and `kwargs` that the ATen `operator` writes to."""
    if not is_mutating(operator):
        return []
    arguments = zip(operator._schema.arguments, bind_arguments(operator, args, kwargs), strict=True)
    return [value for argument, value in arguments if argument.alias_info and argument.alias_info.is_write]


def run_decomposition(operator: Any, args: Any, kwargs: Any) -> Any:
    """Call torch's decomposition of `operator`. Return its result, or NotImplemented if there is none."""
    result = operator.decompose(*args, **kwargs)
    if result is NotImplemented and operator in decomposition_table:
        return decomposition_table[operator](*args, **kwargs)
    return result


def is_in_backward_pass() -> bool:
    """Return whether autograd is running a backward pass on this thread."""
    return torch._C._current_graph_task_id() >= 0


def get_tensor_version(tensor: Tensor) -> int:
    """Return the counter that torch increments at each in-place write to `tensor` or to a view of it."""
    return tensor._version


def has_post_accumulate_hooks(parameter: nn.Parameter) -> bool:
    """Return whether `parameter` has a hook from `register_post_accumulate_grad_hook`."""
    return bool(parameter._post_accumulate_grad_hooks)


def make_storage_weak_reference(tensor: Tensor) -> object:
    """Return a hashable weak reference to the storage of `tensor`, which prevents reuse of its address."""
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def map_tensors(function: Callable[[Tensor], Tensor], container: Any) -> Any:
    """Return a copy of the nested `container` with `function` applied to each of its tensors."""
    return tree_map_only(Tensor, function, container)


@contextmanager
def replay_view_operators() -> Iterator[None]:
    """Make autograd regenerate a view with its original operator instead of `as_strided`."""
    with _force_original_view_tracking(True):
        yield


@contextmanager
def disable_distribution_validation() -> Iterator[None]:
    """Disable the argument checks of `torch.distributions`, which branch on tensor values."""
    was_enabled = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(was_enabled)
