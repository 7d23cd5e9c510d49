"""Lowerings of convolutions.

In training, a convolution is a matrix product with the im2col matrix, which the weight gradient reuses. Hints
let a device run its convolution kernel instead, unless it needs per-example gradients.
"""

import math
from typing import Any

from torch import Tensor

from broker_server.compiler.builder import GraphBuilder, SymbolicTensor
from broker_server.compiler.ops.batch_last import (
    reshape_from_batch_last,
    to_batch_last,
    transpose_from_batch_last,
)
from broker_server.compiler.ops.im2col import WindowGeometry
from broker_server.compiler.ops.winograd import WinogradTransform
from broker_server.compiler.registry import register_lowering
from fedge.model.graph import CONV_HINT

_SWAP_MATRIX_AXES = (0, 2, 1)
_FORWARD, _INPUT_GRADIENT, _WEIGHT_GRADIENT = range(3)  # The passes of the convolution kernel.
_UNIT_AXIS = (1, 1, 1, 1, 0, 1)  # The fields of `WindowGeometry` for the rows of a 1-D convolution.
_MAX_CACHED_COLUMN_BYTES = 2**20  # The limit per example on im2col matrices kept for the backward pass.


@register_lowering("convolution")
def _lower_convolution(
    builder: GraphBuilder,
    result: Tensor,
    x: SymbolicTensor,
    weight: SymbolicTensor,
    bias: SymbolicTensor | None,
    *options: Any,
) -> str:
    stride, padding, dilation, is_transposed, _, group_count = options
    window_options = (weight.shape[2:], stride, padding, dilation)
    inputs = [x, weight] if bias is None else [x, weight, bias]
    if is_transposed:
        geometry = WindowGeometry.from_torch(result.shape, x.shape, *window_options)
        return _add_conv_transpose_node(builder, geometry, group_count, *inputs)
    geometry = WindowGeometry.from_torch(x.shape, result.shape, *window_options)
    is_frozen = weight not in builder.input_dependent_values
    builder.has_frozen_layer |= is_frozen
    if is_frozen or not builder.is_training:  # No weight gradient needs the im2col matrix.
        return builder.Conv(*inputs, **_build_conv_attributes(geometry, group_count))
    winograd = WinogradTransform(builder, geometry)
    if winograd.is_faster(weight.shape, group_count):
        operands = (winograd.transform_input(x), winograd.transform_weight(weight))
        product = _convolve_batch_last(builder, *operands, winograd.geometry, winograd.point_count)
        product = winograd.restore_output(product, result.shape)
    else:
        product = _convolve_batch_last(builder, x, weight, geometry, group_count)
    product = builder.reshape(product, [*result.shape[1:], result.shape[0]])
    if bias is not None:
        product = builder.Add(product, builder.reshape(bias, [-1] + [1] * (result.ndim - 1)))
    return transpose_from_batch_last(builder, product, result.ndim)


@register_lowering("convolution_backward")
def _lower_convolution_backward(
    builder: GraphBuilder,
    results: Any,
    gradient: SymbolicTensor,
    x: SymbolicTensor,
    weight: SymbolicTensor,
    *options: Any,
) -> list[str]:
    """Return the input, weight and bias gradients. Dead code elimination removes the unused ones."""
    _, stride, padding, dilation, is_transposed, _, group_count, _ = options
    # The kernel slides over `image`, and `feature_map` has one position for each window.
    image, feature_map = (gradient, x) if is_transposed else (x, gradient)
    geometry = WindowGeometry.from_torch(
        image.shape, feature_map.shape, weight.shape[2:], stride, padding, dilation
    )
    bias_gradient = builder.ReduceSum(to_batch_last(builder, gradient), [*range(1, len(x.shape))], keepdims=0)
    winograd = WinogradTransform(builder, geometry)
    if is_transposed:
        input_gradient = builder.Conv(gradient, weight, **_build_conv_attributes(geometry, group_count))
    elif weight in builder.input_dependent_values and winograd.is_faster(weight.shape, group_count):
        image, feature_map = winograd.transform_input(x), winograd.transform_output_gradient(gradient)
        kernels = winograd.transform_weight(weight)
        grouping = (winograd.geometry, winograd.point_count)
        image_gradient = _compute_input_gradient(builder, feature_map, kernels, image.shape, *grouping)
        kernel_gradient = _compute_weight_gradient(builder, feature_map, image, kernels.shape, *grouping)
        return [
            winograd.restore_input_gradient(SymbolicTensor(image_gradient, image.shape, x.dtype), x.shape),
            winograd.restore_weight_gradient(kernel_gradient, weight.shape),
            bias_gradient,
        ]
    else:
        input_gradient = _compute_input_gradient(builder, gradient, weight, x.shape, geometry, group_count)
    weight_gradient = _compute_weight_gradient(
        builder, feature_map, image, weight.shape, geometry, group_count
    )
    return [input_gradient, weight_gradient, bias_gradient]


def _convolve_batch_last(
    builder: GraphBuilder,
    x: SymbolicTensor,
    weight: SymbolicTensor,
    geometry: WindowGeometry,
    group_count: int,
) -> str:
    """Return the elements of the convolution of `x` with `weight`, in batch-last order."""
    columns = _extract_and_cache_columns(builder, x, geometry)
    column_length = math.prod(weight.shape[1:])
    product = _multiply_grouped(builder, weight, columns, weight.shape[0], column_length, group_count)
    if not _is_kernel_faster(geometry, weight.shape, group_count):
        return product
    filters = builder.transpose(
        builder.reshape(weight, [*weight.shape[:2], -1, weight.shape[-1]]), (0, 2, 1, 3)
    )
    product = builder.reshape(product, [weight.shape[0], geometry.window_count, x.shape[0]])
    operands = (to_batch_last(builder, x), filters)
    return _add_hint(builder, product, operands, _FORWARD, weight.shape, geometry, group_count)


def _is_kernel_faster(geometry: WindowGeometry, weight_shape: tuple[int, ...], group_count: int) -> bool:
    """Return whether the convolution kernel applies, and im2col would copy more than the output has."""
    has_large_columns = group_count * math.prod(weight_shape[1:]) > weight_shape[0]
    return len(geometry.input_shape) <= 2 and not geometry.is_pointwise and has_large_columns


def _add_hint(
    builder: GraphBuilder,
    value: str,
    operands: tuple[str, str],
    kernel_pass: int,
    weight_shape: tuple[int, ...],
    geometry: WindowGeometry,
    group_count: int,
) -> str:
    """Return `value`, with the hint that `kernel_pass` of the convolution kernel computes it from `operands`.

    rust_core/kernels/src/training/convolution/ defines the parameters and the layouts of the tensors.
    """
    axes = [_UNIT_AXIS, *zip(*geometry, strict=True)][-2:]
    parameters = [
        kernel_pass,
        group_count,
        weight_shape[1],
        weight_shape[0] // group_count,
        *axes[0],
        *axes[1],
    ]
    return builder.add_node(CONV_HINT, value, *operands, parameters=parameters)


def _swap_matrix_axes(builder: GraphBuilder, matrices: str, filter_count: int) -> str:
    """Return `matrices` transposed, or unchanged if that moves no element because `filter_count` is 1."""
    return matrices if filter_count == 1 else builder.transpose(matrices, _SWAP_MATRIX_AXES)


def _extract_and_cache_columns(builder: GraphBuilder, x: SymbolicTensor, geometry: WindowGeometry) -> str:
    """Return the im2col matrix of `x`, and keep it for the backward pass if the cache has capacity."""
    columns = geometry.extract_columns(builder, x)
    batch_size, channel_count = x.shape[:2]
    example_bytes = 0
    if not geometry.is_pointwise:
        example_bytes = 4 * channel_count * geometry.tap_count * geometry.window_count
    batch_bytes = example_bytes * batch_size
    if sum(builder.cached_column_bytes.values()) + example_bytes <= _MAX_CACHED_COLUMN_BYTES:
        builder.cached_column_bytes[x, geometry] = example_bytes
        builder.value_bytes[columns] = batch_bytes
    else:
        # Uncached matrices are not live at the same time, so only the largest counts.
        largest_bytes = builder.value_bytes.get("uncached_columns", 0)
        builder.value_bytes["uncached_columns"] = max(largest_bytes, batch_bytes)
    return columns


def _build_conv_attributes(geometry: WindowGeometry, group_count: int) -> dict[str, Any]:
    return {"group": group_count, "dilations": geometry.dilation, **geometry.get_onnx_attributes()}


def _add_conv_transpose_node(
    builder: GraphBuilder, geometry: WindowGeometry, group_count: int, *inputs: str
) -> str:
    attributes = _build_conv_attributes(geometry, group_count)
    return builder.ConvTranspose(*inputs, **attributes, output_padding=geometry.compute_remainders())


def _multiply_grouped(
    builder: GraphBuilder, left: str, right: str, row_count: int, inner_size: int, group_count: int
) -> str:
    """Multiply each group of `left`, which has `row_count` rows in total, by the same group of `right`."""
    return builder.MatMul(
        builder.reshape(left, [group_count, row_count // group_count, inner_size]),
        builder.reshape(right, [group_count, inner_size, -1]),
    )


def _compute_weight_gradient(
    builder: GraphBuilder,
    feature_map: SymbolicTensor,
    image: SymbolicTensor,
    weight_shape: tuple[int, ...],
    geometry: WindowGeometry,
    group_count: int,
) -> str:
    """Multiply `feature_map` by the transposed im2col matrix of `image`."""
    filter_count = weight_shape[0] // group_count
    is_cached = (image, geometry) in builder.cached_column_bytes
    columns = geometry.extract_columns(builder, image, force_recompute=not is_cached)
    columns = builder.reshape(columns, [group_count, math.prod(weight_shape[1:]), -1])
    rows = builder.reshape(to_batch_last(builder, feature_map), [group_count, filter_count, -1])
    # onnxruntime repacks the second operand unless the first is a single row, so the larger goes first.
    if filter_count >= math.prod(weight_shape[1:]):
        return builder.reshape(
            builder.MatMul(rows, builder.transpose(columns, _SWAP_MATRIX_AXES)), weight_shape
        )
    if filter_count == 1:
        taps = builder.MatMul(rows, builder.transpose(columns, _SWAP_MATRIX_AXES))
    else:
        taps = builder.MatMul(columns, builder.transpose(rows, _SWAP_MATRIX_AXES))
    if _is_kernel_faster(geometry, weight_shape, group_count):
        operands = (to_batch_last(builder, image), _swap_matrix_axes(builder, rows, filter_count))
        taps = builder.reshape(taps, [-1, geometry.tap_count, filter_count])
        taps = _add_hint(builder, taps, operands, _WEIGHT_GRADIENT, weight_shape, geometry, group_count)
        taps = builder.reshape(taps, [group_count, -1, filter_count])
    return builder.reshape(_swap_matrix_axes(builder, taps, filter_count), weight_shape)


def _compute_input_gradient(
    builder: GraphBuilder,
    gradient: SymbolicTensor,
    weight: SymbolicTensor,
    input_shape: tuple[int, ...],
    geometry: WindowGeometry,
    group_count: int,
) -> str:
    """Return the gradient of a convolution's input, given the `gradient` of its output."""
    input_gradient = _transpose_convolution(builder, gradient, weight, input_shape, geometry, group_count)
    is_frozen = weight not in builder.input_dependent_values  # Its activations are not batch-last.
    if is_frozen or not _is_kernel_faster(geometry, weight.shape, group_count):
        return input_gradient
    filter_count = weight.shape[0] // group_count
    filters = builder.reshape(weight, [group_count, filter_count, -1])
    operands = (to_batch_last(builder, gradient), _swap_matrix_axes(builder, filters, filter_count))
    elements = to_batch_last(builder, SymbolicTensor(input_gradient, input_shape, gradient.dtype))
    planes = builder.reshape(elements, [input_shape[1], math.prod(input_shape[2:]), input_shape[0]])
    planes = _add_hint(builder, planes, operands, _INPUT_GRADIENT, weight.shape, geometry, group_count)
    return reshape_from_batch_last(builder, planes, input_shape)


def _transpose_convolution(
    builder: GraphBuilder,
    gradient: SymbolicTensor,
    weight: SymbolicTensor,
    input_shape: tuple[int, ...],
    geometry: WindowGeometry,
    group_count: int,
) -> str:
    """Return the transposed convolution of `gradient` with `weight`, using standard operators."""
    if len(geometry.input_shape) > 1 and not geometry.is_pointwise:
        # With two or more spatial axes, windows overlap so much that col2im is slower than ConvTranspose.
        return _add_conv_transpose_node(builder, geometry, group_count, gradient, weight)
    batch_size, output_channels = gradient.shape[:2]
    group_channels = output_channels // group_count
    kernels = builder.transpose(builder.reshape(weight, [group_count, group_channels, -1]), _SWAP_MATRIX_AXES)
    rows = builder.reshape(
        to_batch_last(builder, gradient), [output_channels, geometry.window_count, batch_size]
    )
    if not geometry.is_pointwise:
        rows = builder.Pad(rows, [0, 0, 0, 0, 1, 0])  # `accumulate_columns` requires a final window of zeros.
    row_count = input_shape[1] * geometry.tap_count
    input_gradient = _multiply_grouped(builder, kernels, rows, row_count, group_channels, group_count)
    if not geometry.is_pointwise:
        input_gradient = geometry.accumulate_columns(builder, input_gradient, input_shape)
    return reshape_from_batch_last(builder, input_gradient, input_shape)
