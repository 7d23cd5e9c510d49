"""Rewrites of advanced indexing, and of the gradients of slices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from broker_server.compiler.builder import UnsupportedFeatureError
from broker_server.compiler.registry import register_rewrite


@register_rewrite("slice_backward")
def _rewrite_slice_backward(
    gradient: Tensor, input_shape: list[int], axis: int, start: int, end: int, step: int
) -> Tensor:
    start, end, _ = slice(start, end).indices(input_shape[axis])
    if step != 1:
        return gradient.new_zeros(input_shape).index_add(axis, torch.arange(start, end, step), gradient)
    end_padding = input_shape[axis] - start - gradient.shape[axis]
    trailing_axis_count = len(input_shape) - 1 - axis % len(input_shape)
    return torch.constant_pad_nd(gradient, [0, 0] * trailing_axis_count + [start, end_padding])


@register_rewrite("select_backward")
def _rewrite_select_backward(gradient: Tensor, input_shape: list[int], axis: int, index: int) -> Tensor:
    return _rewrite_slice_backward(gradient.unsqueeze(axis), input_shape, axis, index, input_shape[axis], 1)


@register_rewrite("diagonal_backward")
def _rewrite_diagonal_backward(gradient: Tensor, input_shape: list[int], *offset_and_axes: int) -> Tensor:
    input_gradient = gradient.new_zeros(input_shape)
    torch.ops.aten.diagonal(input_gradient, *offset_and_axes).copy_(gradient)
    return input_gradient


@register_rewrite("stack")
def _rewrite_stack(tensors: list[Tensor], axis: int) -> Tensor:
    return torch.cat([tensor.unsqueeze(axis) for tensor in tensors], axis)


@register_rewrite("repeat")
def _rewrite_repeat(x: Tensor, repeats: list[int]) -> Tensor:
    """Insert an axis before each axis of `x`, broadcast it to the repeat count, and merge each pair."""
    sizes = [1] * (len(repeats) - x.ndim) + list(x.shape)
    unsqueezed_shape = []
    expanded_shape = []
    output_shape = []
    for repeat_count, size in zip(repeats, sizes, strict=True):
        unsqueezed_shape += [1, size]
        expanded_shape += [repeat_count, size]
        output_shape.append(repeat_count * size)
    return x.reshape(unsqueezed_shape).expand(expanded_shape).contiguous().clone().view(output_shape)


@register_rewrite("index.Tensor", "_unsafe_index.Tensor")
def _rewrite_index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    rows, row_indices, indexed_axes = _flatten_indexed_axes(x, indices)
    selected = rows.index_select(0, row_indices.reshape(-1)).reshape(*row_indices.shape, *rows.shape[1:])
    return selected.movedim(list(range(row_indices.ndim)), _get_result_axes(indexed_axes, row_indices.ndim))


@register_rewrite("index_put", "_unsafe_index_put", "_index_put_impl")
def _rewrite_index_put(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool, *_: Any
) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == torch.bool and values.ndim == 0:
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))
        return torch.where(mask, x + values if accumulate else values, x)

    rows, row_indices, indexed_axes = _flatten_indexed_axes(x, indices)
    row_shape = rows.shape[1:]
    result_axes = _get_result_axes(indexed_axes, row_indices.ndim)
    if result_axes:
        first_axis = result_axes[0]
        values = values.expand(*row_shape[:first_axis], *row_indices.shape, *row_shape[first_axis:])
    else:
        values = values.expand(row_shape)
    values = values.movedim(result_axes, list(range(row_indices.ndim))).reshape(-1, *row_shape)
    scatter_indices = row_indices.reshape(-1, *[1] * len(row_shape)).expand(values.shape)
    scatter = rows.scatter_add if accumulate else rows.scatter
    updated_rows = scatter(0, scatter_indices, values)
    indexed_shape = [x.shape[axis] for axis in indexed_axes]
    return updated_rows.reshape(*indexed_shape, *row_shape).movedim(
        list(range(len(indexed_axes))), indexed_axes
    )


def _flatten_indexed_axes(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, Tensor, list[int]]:
    """Return `x` with its indexed axes merged into axis 0, the indices into that axis, and those axes."""
    indexed_axes = []
    row_indices = torch.zeros((), dtype=torch.int64)
    for axis, index in enumerate(indices):
        if index is None:
            continue
        if index.dtype == torch.bool:
            raise UnsupportedFeatureError(
                "indexing with a mask, whose result has no fixed shape (multiply by the mask)"
            )
        indexed_axes.append(axis)
        # The last term wraps negative indices.
        row_indices = row_indices * x.shape[axis] + index + (index < 0) * x.shape[axis]
    rows = x.movedim(indexed_axes, list(range(len(indexed_axes)))).flatten(0, len(indexed_axes) - 1)
    return rows, row_indices, indexed_axes


def _get_result_axes(indexed_axes: list[int], index_rank: int) -> list[int]:
    """Return the axes that the indices occupy in the result: in place if adjacent, and otherwise first."""
    are_adjacent = indexed_axes[-1] - indexed_axes[0] == len(indexed_axes) - 1
    first_axis = indexed_axes[0] if are_adjacent else 0
    return list(range(first_axis, first_axis + index_rank))
