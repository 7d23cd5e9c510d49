"""The batch-last memory layout, which makes training graphs faster.

With the batch as the last axis, a convolution is one matrix product for the whole batch, and im2col
copies contiguous runs as long as the batch. The tracer still sees torch's batch-first layout: each value in
`builder.batch_last_values` is a Transpose of batch-last data. Layout-agnostic operators read the input of
that Transpose, and dead code elimination removes it if no other node uses it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from broker_server.compiler.builder import GraphBuilder, SymbolicTensor, get_dtype_name


def to_batch_last(builder: GraphBuilder, value: SymbolicTensor, rank: int = 0) -> SymbolicTensor:
    """Return `value` with its first axis moved last, after prepending axes of size 1 up to `rank`."""
    shape = (1,) * (rank - len(value.shape)) + value.shape
    batch_last_shape = (*shape[1:], shape[0])
    has_same_element_order = shape[0] == 1 or math.prod(shape[1:]) == 1
    if has_same_element_order and value not in builder.batch_last_values:
        return SymbolicTensor(builder.reshape(value, batch_last_shape), batch_last_shape, value.dtype)
    full_rank_value = value if shape == value.shape else builder.reshape(value, shape)
    transposed = builder.transpose(full_rank_value, [*range(1, len(shape)), 0])
    return SymbolicTensor(transposed, batch_last_shape, value.dtype)


def reshape_from_batch_last(builder: GraphBuilder, value: str, shape: Sequence[int]) -> str:
    """Return the batch-first value of `shape` whose elements `value` holds in batch-last order."""
    return transpose_from_batch_last(builder, builder.reshape(value, [*shape[1:], shape[0]]), len(shape))


def transpose_from_batch_last(builder: GraphBuilder, value: str, rank: int) -> str:
    """Return `value`, which has `rank` axes, with its last axis moved first."""
    if rank < 2:
        return value
    transposed = builder.Transpose(value, perm=[rank - 1, *range(rank - 1)])
    builder.batch_last_values.add(transposed)
    return transposed


def wrap_elementwise(lowering: Callable[..., str]) -> Callable[..., str]:
    """Wrap an elementwise `lowering` so that it preserves the batch-last layout and defers broadcasts."""

    def lower_elementwise(builder: GraphBuilder, result: Tensor, *arguments: Any) -> str:
        operands = [
            builder.broadcast_sources.get(argument, argument)
            if isinstance(argument, SymbolicTensor)
            else argument
            for argument in arguments
        ]
        tensors = [operand for operand in operands if isinstance(operand, SymbolicTensor)]
        if any(
            tensor in builder.batch_last_values and len(tensor.shape) == result.ndim for tensor in tensors
        ):
            for index, operand in enumerate(operands):
                if isinstance(operand, SymbolicTensor) and operand.shape:
                    operands[index] = to_batch_last(builder, operand, result.ndim)
            output = transpose_from_batch_last(builder, lowering(builder, result, *operands), result.ndim)
        else:
            output = lowering(builder, result, *operands)
        output_shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
        return builder.expand(
            SymbolicTensor(output, output_shape, get_dtype_name(result.dtype)), result.shape
        )

    return lower_elementwise
