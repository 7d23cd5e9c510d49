"""Tensors that have a shape and strides, but occupy no physical memory, for tracing large models.

A placeholder is an ordinary CPU tensor of zeros, in pages that are never written. Unlike a meta tensor, it
takes the same path through torch as a real one, so the trace is the same.
"""

import mmap
from typing import Any

import torch
from torch import Tensor

from broker_server.compiler.torch_internals import DispatchMode, map_tensors
from fedge.model.torch_utils import flatten_tensors

_MIN_MAPPED_BYTES = 2**14  # A process has a limited number of memory mappings.


def create_placeholder(template: Tensor) -> Tensor:
    """Return a placeholder with the shape, strides and dtype of `template`, which may be a meta tensor."""
    byte_count = template.untyped_storage().nbytes()
    if byte_count < _MIN_MAPPED_BYTES:
        return torch.empty_strided(template.shape, template.stride(), dtype=template.dtype).zero_()
    pages = torch.frombuffer(mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY), dtype=template.dtype)
    return pages.new_empty(0).set_(pages.untyped_storage(), 0, template.shape, template.stride())


def infer_result(operator: Any, args: Any, kwargs: Any) -> Any:
    """Return placeholders for the result of the ATen `operator`, without computing it."""
    args, kwargs = map_tensors(_create_meta_tensor, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    return map_tensors(create_placeholder, operator(*args, **kwargs))


def _create_meta_tensor(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class AllocationCounter(DispatchMode):
    """Adds up the sizes of the tensors that operators allocate, in `byte_count`."""

    byte_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.byte_count += sum(
                tensor.numel() * tensor.element_size() for tensor in flatten_tensors(result)
            )
        return result
