"""Lowerings of max pooling, average pooling and their gradients."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from broker_server.compiler.builder import GraphBuilder, SymbolicTensor
from broker_server.compiler.ops.batch_last import reshape_from_batch_last, to_batch_last
from broker_server.compiler.ops.im2col import WindowGeometry
from broker_server.compiler.registry import register_lowering


@register_lowering("max_pool2d_with_indices", "max_pool3d_with_indices")
def _lower_max_pool(builder: GraphBuilder, results: Any, x: SymbolicTensor, *options: Any) -> list[str]:
    output_shape = results[0].shape
    geometry = _create_geometry(x.shape, output_shape, *options[:4])
    attributes = _build_pool_attributes(geometry) | {"dilations": geometry.dilation}
    # onnxruntime's MaxPool is many times slower when it outputs indices, so they get a separate node.
    _, flat_indices = builder.add_multi_output_node("MaxPool", [x], 2, **attributes)
    indices = builder.Mod(flat_indices, math.prod(geometry.input_shape))
    if not builder.is_training or (builder.has_frozen_layer and x not in builder.batch_last_values):
        return [builder.MaxPool(x, **attributes), indices]
    _, running_maxima = _compute_running_maxima(builder, x, geometry)
    return [reshape_from_batch_last(builder, running_maxima[-1], output_shape), indices]


@register_lowering("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def _lower_max_pool_backward(
    builder: GraphBuilder, result: Tensor, gradient: SymbolicTensor, x: SymbolicTensor, *options: Any
) -> str:
    """Route each window's gradient to its maximum, or to the first of equal maxima as torch does."""
    geometry = _create_geometry(x.shape, gradient.shape, *options[:4])
    taps, running_maxima = _compute_running_maxima(builder, x, geometry)
    unrouted_gradient = _flatten_spatial_axes(builder, gradient)
    tap_gradients = []
    for tap_index in reversed(range(1, geometry.tap_count)):
        is_maximum = builder.Greater(taps[tap_index], running_maxima[tap_index - 1])
        tap_gradient = builder.mask_gradient(unrouted_gradient, is_maximum, x.dtype)
        tap_gradients.append(tap_gradient)
        if unrouted_gradient in builder.unbounded_gradients:  # Subtracting would give inf - inf = NaN.
            unrouted_gradient = builder.mask_gradient(unrouted_gradient, builder.Not(is_maximum), x.dtype)
        else:
            unrouted_gradient = builder.Sub(unrouted_gradient, tap_gradient)
    tap_gradients.append(unrouted_gradient)
    return _accumulate_tap_gradients(builder, tap_gradients[::-1], geometry, result.shape)


@register_lowering("avg_pool2d", "avg_pool3d")
def _lower_avg_pool(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, *options: Any) -> str:
    geometry = _create_geometry(x.shape, result.shape, *options[:3])
    means = builder.AveragePool(x, count_include_pad=1, **_build_pool_attributes(geometry))
    corrections = _compute_inverse_divisors(geometry, options) * geometry.tap_count
    return means if np.allclose(corrections, 1) else builder.Mul(means, corrections)


@register_lowering("avg_pool2d_backward", "avg_pool3d_backward")
def _lower_avg_pool_backward(
    builder: GraphBuilder, result: Tensor, gradient: SymbolicTensor, x: SymbolicTensor, *options: Any
) -> str:
    geometry = _create_geometry(x.shape, gradient.shape, *options[:3])
    inverse_divisors = _compute_inverse_divisors(geometry, options).reshape(-1, 1)
    tap_gradient = builder.Mul(_flatten_spatial_axes(builder, gradient), inverse_divisors)
    return _accumulate_tap_gradients(builder, [tap_gradient] * geometry.tap_count, geometry, result.shape)


def _create_geometry(
    input_shape: Sequence[int],
    output_shape: Sequence[int],
    kernel_shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1,),
) -> WindowGeometry:
    """Return the geometry of a pooling. An empty `stride` defaults to `kernel_shape`."""
    stride = stride or kernel_shape
    return WindowGeometry.from_torch(input_shape, output_shape, kernel_shape, stride, padding, dilation)


def _build_pool_attributes(geometry: WindowGeometry) -> dict[str, tuple[int, ...]]:
    """Return the ONNX attributes. ceil_mode becomes end padding, since ONNX defines it differently."""
    end_padding = [
        padding - min(remainder, 0)
        for padding, remainder in zip(geometry.padding, geometry.compute_remainders(), strict=True)
    ]
    return geometry.get_onnx_attributes() | {"pads": (*geometry.padding, *end_padding)}


def _compute_inverse_divisors(geometry: WindowGeometry, options: Any) -> NDArray[np.float32]:
    """Return 1 / divisor for each window of an average pooling. Divisors can differ at the edges."""
    average_pool = getattr(torch.ops.aten, f"avg_pool{len(geometry.input_shape)}d")
    ones = torch.ones(1, 1, *geometry.input_shape)
    means = average_pool(ones, *options)
    sums = average_pool(ones, *options[:-1], 1)  # The last option is divisor_override.
    return np.asarray(means / sums)


def _compute_running_maxima(
    builder: GraphBuilder, x: SymbolicTensor, geometry: WindowGeometry
) -> tuple[list[str], list[str]]:
    """Return the values of `x` at each tap, and their maxima up to and including each tap."""
    taps = geometry.extract_taps(builder, x, padding_value=-math.inf)
    return taps, list(accumulate(taps, builder.Max))


def _flatten_spatial_axes(builder: GraphBuilder, value: SymbolicTensor) -> str:
    """Return `value` as [channels, positions, batch]."""
    batch_size, channel_count, *spatial_shape = value.shape
    return builder.reshape(
        to_batch_last(builder, value), [channel_count, math.prod(spatial_shape), batch_size]
    )


def _accumulate_tap_gradients(
    builder: GraphBuilder, tap_gradients: list[str], geometry: WindowGeometry, input_shape: torch.Size
) -> str:
    """Sum `tap_gradients`, each of shape [channels, windows, batch], into the gradient of the input."""
    batch_size, channel_count = input_shape[:2]
    zero_window = builder.broadcast_scalar(0, [channel_count, 1, batch_size], "float32")
    parts = []
    for tap_gradient in tap_gradients:
        parts += [tap_gradient, zero_window]
    input_gradient = geometry.accumulate_columns(builder, builder.Concat(*parts, axis=1), input_shape)
    return reshape_from_batch_last(builder, input_gradient, input_shape)
