"""Calls a module in eval mode, to infer the range of its integer inputs and the sizes of its tensors."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from broker_server.compiler.example_specs import BatchSize, Specs, create_constant_batch
from broker_server.compiler.placeholders import AllocationCounter
from fedge.model.batch import get_port_values
from fedge.model.graph import ConstantTensor
from fedge.model.input_spec import TensorSpec
from fedge.model.torch_utils import call_module, flatten_tensors

_UNBOUNDED = 2**62
_CAST_METHODS = {"long", "int", "to"}
_REARRANGING_METHODS = {
    "__getitem__", "chunk", "contiguous", "flatten", "permute", "reshape", "split", "squeeze", "t",
    "transpose", "unbind", "unsqueeze", "view",
}  # fmt: skip


class InputProbe(NamedTuple):
    """The findings of one call of a module."""

    input_specs: Specs  # With the bounds of the embeddings that the inputs index.
    dimensions: list[int]  # Every dimension of every input and output, in order, except the batch axis.
    example_bytes: int  # The bytes that the call allocated for each example.


def probe_inputs(module: nn.Module, input_specs: Specs, size: BatchSize) -> InputProbe:
    """Call `module` on a constant batch of `size`, and return the findings."""
    x = create_constant_batch(input_specs, size)
    observers = [EmbeddingIndexObserver(tensor) for tensor in flatten_tensors(x)]
    with ExitStack() as modes, torch.no_grad(), AllocationCounter() as counter:
        for observer in observers:
            modes.enter_context(observer)
        output = call_module(module.eval(), x)
    specs = [
        msgspec.structs.replace(spec, max_values=spec.max_values or observer.get_max_values(spec))
        for spec, observer in zip(get_port_values(input_specs).values(), observers, strict=True)
    ]
    shapes = [tensor.shape for tensor in flatten_tensors([x, output])]
    example_shapes = [shape[1:] if shape[:1] == (size.example_count,) else shape for shape in shapes]
    return InputProbe(
        dict(zip(input_specs, specs, strict=True)) if isinstance(input_specs, dict) else specs[0],
        [dimension for shape in example_shapes for dimension in shape],
        counter.byte_count // size.example_count,
    )


class EmbeddingIndexObserver(TorchFunctionMode):
    """Tracks which elements of the batch `x` index an embedding, whose size then bounds their values."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._max_values = torch.full(x.shape, _UNBOUNDED)
        # Maps the id of each tensor derived from x to that tensor, which prevents reuse of the id, and to
        # the flat index in x of each of its elements.
        self._source_indices = {id(x): (x, torch.arange(x.numel()).view(x.shape))}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not args or id(args[0]) not in self._source_indices:
            return result
        _, indices = self._source_indices[id(args[0])]
        function_name = getattr(func, "__name__", "")
        if func is F.embedding:
            flat_max_values = self._max_values.view(-1)
            flat_max_values[indices] = flat_max_values[indices].clamp_max(len(args[1]) - 1)
        elif function_name in _CAST_METHODS:
            self._source_indices[id(result)] = result, indices
        elif function_name in _REARRANGING_METHODS:
            rearranged_indices = flatten_tensors(func(indices, *args[1:], **kwargs))
            for tensor, tensor_indices in zip(flatten_tensors(result), rearranged_indices, strict=True):
                self._source_indices[id(tensor)] = tensor, tensor_indices
        return result

    def get_max_values(self, spec: TensorSpec) -> ConstantTensor | None:
        """Return the maximum of each element of an example of `spec`, with -1 for an unbounded element.

        Return a scalar if all maxima are equal, and None if no element is bounded.
        """
        max_values = self._max_values.amin(0)
        if spec.batch_length_axis:
            max_values = max_values.amin(spec.batch_length_axis - 1, keepdim=True)
        max_values[max_values == _UNBOUNDED] = -1
        if max_values.min() < max_values.max():
            return ConstantTensor.from_numpy(max_values.numpy())
        return ConstantTensor.from_numpy(int(max_values.max())) if max_values.max() >= 0 else None
