"""Winograd's minimal filtering along the rows of a 2-D convolution (Lavin and Gray, 2016).

A tile of 4 output rows takes 4 × K row products with a kernel of K rows. After a linear transform of the
rows, it takes K + 3: one for each interpolation point. Those products are a convolution with one group per
point and a kernel of one row. Only one axis is transformed, since each multiplies the rounding error.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from broker_server.compiler.builder import GraphBuilder, SymbolicTensor
from broker_server.compiler.ops.batch_last import reshape_from_batch_last, to_batch_last
from broker_server.compiler.ops.im2col import WindowGeometry

_TILE_ROWS = 4
_FINITE_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # The last point is always infinity.
# The cost of moving one transformed value through memory, in multiply-adds. That of a weight is per example,
# in a batch of about 16.
_ACTIVATION_COST = 30
_WEIGHT_COST = 10


class WinogradTransform:
    """Maps the tensors of an ungrouped convolution to and from those of the convolution of `geometry`."""

    def __init__(self, builder: GraphBuilder, original: WindowGeometry) -> None:
        self._builder = builder
        self._original = original
        self._tile_count = math.ceil(original.output_shape[0] / _TILE_ROWS)
        self.point_count = original.kernel_shape[0] + _TILE_ROWS - 1
        row_axis = (self._tile_count, self._tile_count, 1, 1, 0, 1)
        self.geometry = WindowGeometry(
            *((row, field[-1]) for row, field in zip(row_axis, original, strict=True))
        )

    def is_faster(self, weight_shape: tuple[int, ...], group_count: int) -> bool:
        """Return whether the transform applies, and saves more multiply-adds than it costs."""
        original = self._original
        if (len(original.input_shape), group_count, original.stride[0], original.dilation[0]) != (2, 1, 1, 1):
            return False
        filter_count, channel_count, kernel_rows, kernel_columns = weight_shape
        (input_rows, input_columns), (output_rows, output_columns) = original[:2]
        row_count = self.point_count * self._tile_count
        row_weights = filter_count * channel_count * kernel_columns
        # The convolution kernel skips the rows in the padding.
        direct_row_count = output_rows * kernel_rows - original.padding[0] * (original.padding[0] + 1)
        saving = (direct_row_count - row_count) * output_columns * row_weights
        row_length = channel_count * input_columns + filter_count * output_columns
        cost = row_count * row_length * (input_rows + _ACTIVATION_COST)
        cost += self.point_count * row_weights * _WEIGHT_COST
        return self.point_count <= len(_FINITE_POINTS) + 1 and saving > cost

    def transform_input(self, x: SymbolicTensor) -> SymbolicTensor:
        """Return the input of the grouped convolution."""
        return self._expand_rows(x, self._build_input_matrix())

    def transform_output_gradient(self, gradient: SymbolicTensor) -> SymbolicTensor:
        """Return the gradient of the grouped convolution's output."""
        return self._expand_rows(gradient, self._build_output_matrix())

    def restore_output(self, output: str, shape: tuple[int, ...]) -> str:
        """Return the batch-last elements of the output of `shape`, given those of the grouped one."""
        return self._combine_rows(output, self._build_output_matrix(), shape)

    def restore_input_gradient(self, gradient: SymbolicTensor, shape: tuple[int, ...]) -> str:
        """Return the gradient of the input of `shape`, given the `gradient` of the grouped one."""
        rows = self._combine_rows(to_batch_last(self._builder, gradient), self._build_input_matrix(), shape)
        return reshape_from_batch_last(self._builder, rows, shape)

    def transform_weight(self, weight: SymbolicTensor) -> SymbolicTensor:
        """Return the weight of the grouped convolution."""
        builder = self._builder
        filter_count, channel_count, kernel_rows, kernel_columns = weight.shape
        rows = builder.reshape(builder.transpose(weight, (2, 0, 1, 3)), [kernel_rows, -1])
        product = builder.MatMul(self._build_vandermonde_matrix(kernel_rows), rows)
        shape = (self.point_count * filter_count, channel_count, 1, kernel_columns)
        return SymbolicTensor(builder.reshape(product, shape), shape, weight.dtype)

    def restore_weight_gradient(self, gradient: str, shape: tuple[int, ...]) -> str:
        """Return the gradient of the weight of `shape`, given the `gradient` of the grouped one."""
        builder = self._builder
        matrix = self._build_vandermonde_matrix(shape[2]).T
        rows = builder.MatMul(matrix, builder.reshape(gradient, [self.point_count, -1]))
        return builder.transpose(builder.reshape(rows, [shape[2], *shape[:2], shape[3]]), (1, 2, 0, 3))

    def _expand_rows(self, value: SymbolicTensor, matrix: NDArray[Any]) -> SymbolicTensor:
        """Apply `matrix`, of shape [points, tiles, rows], to the rows of `value`. Points become groups."""
        builder = self._builder
        batch_size, channel_count, row_count, column_count = value.shape
        rows = builder.reshape(to_batch_last(builder, value), [1, channel_count, row_count, -1])
        product = builder.MatMul(matrix[:, None], rows)
        shape = (batch_size, self.point_count * channel_count, self._tile_count, column_count)
        builder.value_bytes[product] = 4 * math.prod(shape)
        return SymbolicTensor(reshape_from_batch_last(builder, product, shape), shape, value.dtype)

    def _combine_rows(self, value: str, matrix: NDArray[Any], shape: tuple[int, ...]) -> str:
        """Apply the adjoint of `_expand_rows` to the batch-last `value`, giving the elements of `shape`."""
        builder = self._builder
        row_count = self.point_count * self._tile_count
        channels = builder.transpose(builder.reshape(value, [self.point_count, shape[1], -1]), (1, 0, 2))
        return builder.MatMul(
            matrix.reshape(row_count, -1).T, builder.reshape(channels, [shape[1], row_count, -1])
        )

    def _build_vandermonde_matrix(self, coefficient_count: int) -> NDArray[Any]:
        """Return the matrix that evaluates a polynomial with `coefficient_count` terms at each point."""
        points = np.array(_FINITE_POINTS[: self.point_count - 1], np.float64)
        return np.vstack(
            [np.vander(points, coefficient_count, increasing=True), np.eye(coefficient_count)[-1]]
        )

    def _build_input_matrix(self) -> NDArray[Any]:
        block = np.linalg.inv(self._build_vandermonde_matrix(self.point_count)).T
        # Rounding makes the plan independent of the last bits of the inverse, which vary between platforms.
        return self._repeat_block(
            block.round(12) + 0.0, self._original.input_shape[0], self._original.padding[0]
        )

    def _build_output_matrix(self) -> NDArray[Any]:
        return self._repeat_block(
            self._build_vandermonde_matrix(_TILE_ROWS), self._original.output_shape[0], 0
        )

    def _repeat_block(self, block: NDArray[Any], row_count: int, padding: int) -> NDArray[Any]:
        """Return [points, tiles, `row_count`], in which each tile has `block` at the rows that it covers."""
        offsets = np.arange(row_count) + padding - _TILE_ROWS * np.arange(self._tile_count)[:, None]
        is_covered = (offsets >= 0) & (offsets < block.shape[1])
        return np.where(is_covered, block.take(offsets, axis=1, mode="clip"), 0.0)
