"""Lowerings of operators that create, rearrange or select elements without arithmetic."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from broker_server.compiler.builder import GraphBuilder, SymbolicTensor, get_dtype_name
from broker_server.compiler.ops.batch_last import reshape_from_batch_last, to_batch_last, wrap_elementwise
from broker_server.compiler.registry import LOWERINGS, register_lowering

_SLICE_END = 2**63 - 1  # ONNX's Slice clamps this index to the end of the axis.


@register_lowering("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy")
def _lower_identity(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, *_: Any) -> str:
    return x


@register_lowering("_to_copy")
@wrap_elementwise
def _lower_to_copy(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, *_: Any) -> str:
    return builder.cast(x, get_dtype_name(result.dtype))


@register_lowering("view.default", "_unsafe_view")
def _lower_view(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, *_: Any) -> str:
    if x in builder.batch_last_values and x.shape[:1] == result.shape[:1]:
        return reshape_from_batch_last(builder, to_batch_last(builder, x), result.shape)
    reshaped = builder.reshape(x, result.shape)
    if result.ndim == 2 and len(x.shape) > 2 and len(result) > x.shape[0]:
        builder.flattened_batch_values.add(reshaped)
    return reshaped


@register_lowering("squeeze", "unsqueeze")
def _lower_squeeze(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, *_: Any) -> str:
    """Add or remove axes of size 1. If `x` is a broadcast, do so before the broadcast."""
    source = builder.broadcast_sources.get(x)
    if source is None or len(source.shape) != len(x.shape):
        return _lower_view(builder, result, x)
    source_sizes = iter(
        [source_size for source_size, size in zip(source.shape, x.shape, strict=True) if size != 1]
    )
    shape = [1 if size == 1 else next(source_sizes) for size in result.shape]
    return builder.expand(SymbolicTensor(builder.reshape(source, shape), shape, x.dtype), result.shape)


@register_lowering("expand")
def _lower_expand(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, *_: Any) -> str:
    return builder.expand(x, result.shape)


@register_lowering("copy")
def _lower_copy(
    builder: GraphBuilder, result: Tensor, destination: SymbolicTensor, source: SymbolicTensor, _: bool
) -> str:
    dtype = get_dtype_name(result.dtype)
    return _lower_expand(builder, result, SymbolicTensor(builder.cast(source, dtype), source.shape, dtype))


@register_lowering("permute")
def _lower_permute(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, permutation: list[int]) -> str:
    return builder.transpose(x, [axis % result.ndim for axis in permutation])


@register_lowering("t", "transpose")
def _lower_transpose(
    builder: GraphBuilder, result: Tensor, x: SymbolicTensor, first_axis: int = 0, second_axis: int = -1
) -> str:
    permutation = list(range(result.ndim))
    if permutation:
        permutation[first_axis], permutation[second_axis] = permutation[second_axis], permutation[first_axis]
    return builder.transpose(x, permutation)


@register_lowering("slice")
def _lower_slice(
    builder: GraphBuilder,
    result: Tensor,
    x: SymbolicTensor,
    axis: int,
    start: int | None,
    end: int | None,
    step: int,
) -> str:
    return builder.Slice(x, [start or 0], [_SLICE_END if end is None else end], [axis], [step])


@register_lowering("select")
def _lower_select(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, axis: int, index: int) -> str:
    end = _SLICE_END if index == -1 else index + 1
    return builder.reshape(builder.Slice(x, [index], [end], [axis]), result.shape)


@register_lowering("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _lower_split(
    builder: GraphBuilder, results: list[Tensor], x: SymbolicTensor, _: Any, axis: int
) -> tuple[str, ...]:
    split_sizes = [tensor.shape[axis] for tensor in results]
    return builder.add_multi_output_node("Split", [x, split_sizes], len(results), axis=axis)


@register_lowering("unbind")
def _lower_unbind(builder: GraphBuilder, results: list[Tensor], x: SymbolicTensor, axis: int) -> list[str]:
    slices = builder.add_multi_output_node("Split", [x, [1] * len(results)], len(results), axis=axis)
    return [builder.reshape(value, results[0].shape) for value in slices]


@register_lowering("cat")
def _lower_cat(builder: GraphBuilder, result: Tensor, tensors: list[SymbolicTensor], axis: int) -> str:
    dtype = get_dtype_name(result.dtype)
    nonempty_tensors = [builder.cast(tensor, dtype) for tensor in tensors if 0 not in tensor.shape]
    return builder.Concat(*nonempty_tensors, axis=axis)


@register_lowering("flip")
def _lower_flip(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, axes: list[int]) -> str:
    starts = steps = [-1] * len(axes)
    return builder.Slice(x, starts, [-_SLICE_END] * len(axes), axes, steps)


@register_lowering("constant_pad_nd")
def _lower_constant_pad(
    builder: GraphBuilder, result: Tensor, x: SymbolicTensor, pads: list[int], value: float
) -> str:
    # torch lists (begin, end) pairs from the last axis backward. ONNX lists all begins, and then all ends.
    unpadded_axes = [0] * (result.ndim - len(pads) // 2)
    begin_pads = [*unpadded_axes, *pads[-2::-2]]
    end_pads = [*unpadded_axes, *pads[::-2]]
    return builder.Pad(x, begin_pads + end_pads, builder.cast(value, x.dtype))


def _lower_triangular(
    upper: int, builder: GraphBuilder, result: Tensor, x: SymbolicTensor, diagonal: int
) -> str:
    return builder.Trilu(x, diagonal, upper=upper)


def _lower_constant_fill(value: int, builder: GraphBuilder, result: Tensor, *_: Any) -> str:
    return builder.broadcast_scalar(value, result.shape, get_dtype_name(result.dtype))


LOWERINGS.update(tril=partial(_lower_triangular, 0), triu=partial(_lower_triangular, 1))
LOWERINGS.update(dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_lower_constant_fill, 1)))
LOWERINGS.update(
    dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), partial(_lower_constant_fill, 0))
)
for _name in ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"):
    LOWERINGS[_name] = LOWERINGS["zeros"]


@register_lowering("full", "full_like", "fill")
def _lower_full(builder: GraphBuilder, result: Tensor, size_or_tensor: Any, value: Any, *_: Any) -> str:
    return _lower_constant_fill(value, builder, result)


@register_lowering("scalar_tensor")
def _lower_scalar_tensor(builder: GraphBuilder, result: Tensor, value: Any, *_: Any) -> str:
    return _lower_constant_fill(value, builder, result)


@register_lowering("arange")
def _lower_arange(builder: GraphBuilder, result: Tensor, *arguments: Any) -> str:
    # The overloads take (end), (start, end) or (start, end, step), then dtype, layout, device and pin_memory.
    range_arguments = arguments[:-4]
    start = range_arguments[0] if len(range_arguments) > 1 else 0
    step = range_arguments[2] if len(range_arguments) > 2 else 1
    dtype = get_dtype_name(result.dtype)
    indices = builder.cast(SymbolicTensor(builder.Range(0, len(result), 1), result.shape, "int64"), dtype)
    return builder.Add(builder.Mul(indices, builder.cast(step, dtype)), builder.cast(start, dtype))


@register_lowering("index_select")
def _lower_index_select(
    builder: GraphBuilder, result: Tensor, x: SymbolicTensor, axis: int, index: SymbolicTensor
) -> str:
    return builder.Gather(x, builder.reshape(index, [-1]), axis=axis)


@register_lowering("embedding")
def _lower_embedding(
    builder: GraphBuilder, result: Tensor, weight: SymbolicTensor, indices: SymbolicTensor, *_: Any
) -> str:
    return builder.Gather(weight, indices, axis=0)


@register_lowering("unfold")
def _lower_unfold(
    builder: GraphBuilder, result: Tensor, x: SymbolicTensor, axis: int, size: int, step: int
) -> str:
    axis %= len(x.shape)
    window_indices = np.arange(result.shape[axis])[:, None] * step + np.arange(size)
    windows = builder.Gather(x, window_indices, axis=axis)
    return builder.transpose(windows, [*range(axis + 1), *range(axis + 2, result.ndim), axis + 1])


@register_lowering("diagonal")
def _lower_diagonal(
    builder: GraphBuilder, result: Tensor, x: SymbolicTensor, offset: int, first_axis: int, second_axis: int
) -> str:
    axes = [first_axis % len(x.shape), second_axis % len(x.shape)]
    other_axes = [axis for axis in range(len(x.shape)) if axis not in axes]
    flat_matrices = builder.reshape(builder.transpose(x, other_axes + axes), [*result.shape[:-1], -1])
    column_count = x.shape[second_axis]
    start_index = offset if offset >= 0 else -offset * column_count
    main_diagonal_indices = builder.Mul(builder.Range(0, result.shape[-1], 1), column_count + 1)
    return builder.Gather(flat_matrices, builder.Add(main_diagonal_indices, start_index), axis=-1)


@register_lowering("gather")
def _lower_gather(
    builder: GraphBuilder, result: Tensor, x: SymbolicTensor, axis: int, index: SymbolicTensor, _: bool
) -> str:
    return builder.GatherElements(x, index, axis=axis)


def _lower_scatter(
    reduction: str,
    builder: GraphBuilder,
    result: Tensor,
    x: SymbolicTensor,
    axis: int,
    index: SymbolicTensor,
    source: Any,
) -> str:
    if not isinstance(source, SymbolicTensor):
        source = builder.broadcast_scalar(source, index.shape, x.dtype)
    return builder.ScatterElements(x, index, source, axis=axis, reduction=reduction)


LOWERINGS.update(dict.fromkeys(("scatter.src", "scatter.value"), partial(_lower_scatter, "none")))
LOWERINGS.update(scatter_add=partial(_lower_scatter, "add"))
