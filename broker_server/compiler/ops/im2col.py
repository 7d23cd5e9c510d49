"""im2col and col2im for batch-last activations, implemented with Gather nodes.

A window is the region of the input under the kernel at one output position. A tap is one position in
the kernel.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from broker_server.compiler.builder import GraphBuilder, SymbolicTensor
from broker_server.compiler.ops.batch_last import to_batch_last


class WindowGeometry(NamedTuple):
    """The sliding windows of a convolution or a pooling. Each field has one entry per spatial axis."""

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    kernel_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def from_torch(
        cls, input_shape: Sequence[int], output_shape: Sequence[int], *options: Sequence[int]
    ) -> "WindowGeometry":
        """Return the geometry for shapes of the form [batch, channels, *spatial].

        `options` are the kernel shape, stride, padding and dilation. One of length 1 applies to every axis.
        """
        spatial_rank = len(input_shape) - 2
        expanded_options = (tuple(option) * (spatial_rank // len(option)) for option in options)
        return cls(tuple(input_shape[2:]), tuple(output_shape[2:]), *expanded_options)

    @property
    def tap_count(self) -> int:
        return math.prod(self.kernel_shape)

    @property
    def window_count(self) -> int:
        return math.prod(self.output_shape)

    @property
    def is_pointwise(self) -> bool:
        """Whether each window is one input position, so that im2col is the identity."""
        return self.tap_count == 1 and self.input_shape == self.output_shape and not any(self.padding)

    def get_onnx_attributes(self) -> dict[str, tuple[int, ...]]:
        """Return the attributes that ONNX's convolution and pooling operators share."""
        return {"kernel_shape": self.kernel_shape, "strides": self.stride, "pads": self.padding * 2}

    def compute_remainders(self) -> list[int]:
        """Return, for each axis, how far the padded input extends past the last window."""
        return [
            input_size + 2 * padding - (output_size - 1) * stride - (kernel_size - 1) * dilation - 1
            for input_size, output_size, kernel_size, stride, padding, dilation in zip(*self, strict=True)
        ]

    def extract_columns(self, builder: GraphBuilder, x: SymbolicTensor, force_recompute: bool = False) -> str:
        """Return the im2col matrix of `x`, with elements in the order [channels, taps, windows, batch].

        Common subexpression elimination makes a second call share the first one's result, unless
        `force_recompute` is true.
        """
        if self.is_pointwise:
            return to_batch_last(builder, x)
        batch_size, channel_count = x.shape[:2]
        *outer_tables, last_table = self._compute_input_indices()
        *outer_shape, row_length = self.input_shape
        row_count = math.prod(outer_shape)
        last_kernel_size, last_output_size = last_table.shape

        # Gather along the last spatial axis first, so that the other axes can be copied in whole rows.
        columns = builder.reshape(
            to_batch_last(builder, x), [channel_count, row_count, row_length, batch_size]
        )
        padded_row_length = row_length
        if any(self.padding):
            # Indices in the padding point to one extra row and one extra column of zeros.
            columns = builder.Pad(columns, [0, 0, 0, 0, 0, 1 if outer_shape else 0, 1, 0])
            padded_row_length += 1
        indices = np.where(last_table < 0, row_length, last_table).ravel()
        if force_recompute:
            # Negative indices select the same elements, but make this node differ from the first call's.
            indices = indices - padded_row_length
        columns = builder.Gather(columns, indices, axis=2)
        if not outer_shape:
            return columns

        tables = [*outer_tables, np.arange(last_kernel_size)[:, None]]
        strides = [last_kernel_size * stride for stride in _compute_strides(outer_shape)]
        row_indices = _combine_index_tables(builder, tables, [*strides, 1], last_kernel_size * row_count)
        rows = builder.reshape(columns, [channel_count, -1, last_output_size * batch_size])
        return builder.Gather(rows, row_indices, axis=1)

    def extract_taps(self, builder: GraphBuilder, x: SymbolicTensor, padding_value: float) -> list[str]:
        """Return the elements of `x`, padded with `padding_value`, as [channels, windows, batch] per tap."""
        batch_size, channel_count = x.shape[:2]
        tables = self._compute_input_indices()
        position_count = math.prod(self.input_shape)
        rows = builder.reshape(to_batch_last(builder, x), [channel_count, position_count, batch_size])
        if any((table < 0).any() for table in tables):
            rows = builder.Pad(rows, [0, 0, 0, 0, 1, 0], padding_value)
        strides = _compute_strides(self.input_shape)
        taps = []
        for table_rows in itertools.product(*tables):
            tap_tables = [table_row[None] for table_row in table_rows]
            indices = _combine_index_tables(builder, tap_tables, strides, position_count)
            taps.append(builder.Gather(rows, indices, axis=1))
        return taps

    def accumulate_columns(self, builder: GraphBuilder, columns: str, input_shape: Sequence[int]) -> str:
        """Sum `columns` into the batch-last elements of `input_shape`: col2im, the adjoint of im2col.

        `columns` is in the order [channels, taps, windows + 1, batch], and the extra window must be 0.
        """
        batch_size, channel_count = input_shape[:2]
        padded_window_count = self.window_count + 1
        tables = []
        for window_indices, tap_stride, window_stride in zip(
            self._compute_window_indices(),
            _compute_strides(self.kernel_shape),
            _compute_strides(self.output_shape),
            strict=True,
        ):
            tap_offsets = np.arange(len(window_indices))[:, None] * tap_stride * padded_window_count
            offsets = np.where(window_indices < 0, -1, tap_offsets + window_indices * window_stride)
            # Sorting moves the -1 entries first, so that rows with no valid entry can be dropped.
            max_overlap = max(1, (offsets >= 0).sum(0).max())
            tables.append(np.sort(offsets, axis=0)[-max_overlap:])
        overlap_count = math.prod(map(len, tables))
        row_count = self.tap_count * padded_window_count
        rows = builder.reshape(columns, [channel_count, row_count, batch_size])
        indices = _combine_index_tables(builder, tables, [1] * len(tables), padding_index=row_count - 1)
        addends = builder.Gather(rows, indices, axis=1)
        if overlap_count == 1:
            return addends
        return builder.ReduceSum(builder.reshape(addends, [channel_count, overlap_count, -1]), [1])

    def _compute_input_indices(self) -> list[NDArray[Any]]:
        """Return a [kernel, output] table per axis: the input index of each tap, or -1 in the padding."""
        tables = []
        for input_size, output_size, kernel_size, stride, padding, dilation in zip(*self, strict=True):
            indices = np.arange(kernel_size)[:, None] * dilation + np.arange(output_size) * stride - padding
            tables.append(np.where((indices >= 0) & (indices < input_size), indices, -1))
        return tables

    def _compute_window_indices(self) -> list[NDArray[Any]]:
        """Return a [kernel, input] table per axis: the window whose tap reads that input index, or -1."""
        tables = []
        for input_size, output_size, kernel_size, stride, padding, dilation in zip(*self, strict=True):
            window_starts = np.arange(input_size) + padding - np.arange(kernel_size)[:, None] * dilation
            indices, remainders = np.divmod(window_starts, stride)
            is_valid = (remainders == 0) & (indices >= 0) & (indices < output_size)
            tables.append(np.where(is_valid, indices, -1))
        return tables


def _compute_strides(shape: Sequence[int]) -> list[int]:
    """Return the row-major strides of `shape`, in elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _combine_index_tables(
    builder: GraphBuilder, tables: list[NDArray[Any]], strides: list[int], padding_index: int
) -> str:
    """Return flat indices from one table and one stride for each axis. A -1 entry gives `padding_index`.

    The plan stores only the small per-axis tables. onnxruntime folds these nodes when it loads the graph.
    """
    flat_indices = builder.add_constant(0)
    for axis, (table, stride) in enumerate(zip(tables, strides, strict=True)):
        broadcast_shape = [1] * (2 * len(tables))
        broadcast_shape[axis], broadcast_shape[len(tables) + axis] = table.shape
        offsets = np.where(table < 0, padding_index, table * stride)
        flat_indices = builder.Add(flat_indices, offsets.reshape(broadcast_shape))
    return builder.reshape(builder.Min(flat_indices, padding_index), [-1])
