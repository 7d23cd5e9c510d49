"""Rewrites of BatchNorm, GroupNorm and LayerNorm. The last two use torch's decompositions for gradients."""

from typing import Any

import torch
from torch import Tensor

from broker_server.compiler.registry import register_rewrite


@register_rewrite("native_batch_norm")
def _rewrite_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Any,
    running_variance: Any,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalize `x`. With only one element per channel, use the running statistics and keep them as is."""
    mean = running_mean
    variance = running_variance
    if is_training:
        element_count, has_variance = _count_channel_elements(x)
        mean = _sum_per_channel(x) / element_count
        if running_mean is not None:
            mean = has_variance * mean + (1 - has_variance) * running_mean
    centered = x - _align_to_channels(mean, x)
    if is_training:
        variance = _sum_per_channel(centered * centered) / element_count
        if running_mean is not None:
            unbiased_variance = variance * (element_count / (element_count - 1).clamp_min(1))
            variance = has_variance * variance + (1 - has_variance) * running_variance
            running_mean.add_((mean - running_mean) * momentum)
            running_variance.add_((unbiased_variance - running_variance) * (has_variance * momentum))
    inverse_std = (variance + epsilon).rsqrt()
    scale = inverse_std if weight is None else inverse_std * weight
    output = centered * _align_to_channels(scale, x)
    if bias is not None:
        output = output + _align_to_channels(bias, x)
    return output, mean.clone(), inverse_std


@register_rewrite("native_batch_norm_backward")
def _rewrite_batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Any,
    running_variance: Any,
    mean: Tensor,
    inverse_std: Tensor,
    is_training: bool,
    epsilon: float,
    output_mask: list[bool],
) -> tuple[Tensor | None, ...]:
    centered = x - _align_to_channels(mean, x)
    bias_gradient = _sum_per_channel(gradient)
    weight_gradient = _sum_per_channel(gradient * centered) * inverse_std
    if is_training:
        element_count, has_variance = _count_channel_elements(x)
        slope = weight_gradient * inverse_std * (has_variance / element_count)
        offset = bias_gradient * (has_variance / element_count)
        gradient = gradient - centered * _align_to_channels(slope, x) - _align_to_channels(offset, x)
    scale = inverse_std if weight is None else inverse_std * weight
    input_gradient = gradient * _align_to_channels(scale, x)
    outputs = zip((input_gradient, weight_gradient, bias_gradient), output_mask, strict=True)
    return tuple(output if is_required else None for output, is_required in outputs)


@register_rewrite("native_layer_norm")
def _rewrite_layer_norm(
    x: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    output, mean, inverse_std = _standardize_last_axes(x, len(normalized_shape), epsilon)
    if weight is not None:
        output = output * weight
    if bias is not None:
        output = output + bias
    return output, mean, inverse_std


@register_rewrite("native_group_norm")
def _rewrite_group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch_size: int,
    channel_count: int,
    spatial_size: int,
    group_count: int,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    output, mean, inverse_std = _standardize_last_axes(x.reshape(batch_size, group_count, -1), 1, epsilon)
    output = output.reshape(x.shape)
    if weight is not None:
        output = output * _align_to_channels(weight, x)
    if bias is not None:
        output = output + _align_to_channels(bias, x)
    return output, mean.squeeze(2), inverse_std.squeeze(2)


def _align_to_channels(values: Tensor, x: Tensor) -> Tensor:
    """Reshape the per-channel `values` so that they broadcast along axis 1 of `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _sum_per_channel(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.ndim)])


def _count_channel_elements(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the number of elements per channel of `x`, and 1.0 if it exceeds 1, or else 0.0.

    Both are tensors, so that the graph computes them from the batch size.
    """
    element_count = torch.full((), float(x.numel() // x.shape[1]))
    return element_count, (element_count > 1).float()


def _standardize_last_axes(x: Tensor, axis_count: int, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the standardized `x`, its mean and its inverse standard deviation."""
    axes = list(range(-axis_count, 0))
    mean = x.mean(axes, keepdim=True)
    centered = x - mean
    inverse_std = ((centered * centered).mean(axes, keepdim=True) + epsilon).rsqrt()
    return centered * inverse_std, mean, inverse_std
