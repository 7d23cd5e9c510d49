"""Rewrites of common losses and gradients. torch's decompositions need more nodes and slow imports."""

import torch
from torch import Tensor

from broker_server.compiler.registry import register_rewrite

# The values of ATen's `reduction` argument.
_MEAN_REDUCTION = 1
_SUM_REDUCTION = 2


def _reduce_losses(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _MEAN_REDUCTION:
        return losses.mean()
    if reduction == _SUM_REDUCTION:
        return losses.sum()
    return losses


@register_rewrite("mse_loss")
def _rewrite_mse(output: Tensor, target: Tensor, reduction: int) -> Tensor:
    error = output - target
    return _reduce_losses(error * error, reduction)


@register_rewrite("mse_loss_backward")
def _rewrite_mse_backward(gradient: Tensor, output: Tensor, target: Tensor, reduction: int) -> Tensor:
    scale = 2 / output.numel() if reduction == _MEAN_REDUCTION else 2.0
    return (output - target) * (gradient * scale)


@register_rewrite("binary_cross_entropy_with_logits")
def _rewrite_binary_cross_entropy_with_logits(
    logits: Tensor, target: Tensor, weight: Tensor | None, positive_weight: Tensor | None, reduction: int
) -> Tensor:
    # This is -log(sigmoid(logits)), in a form that cannot overflow.
    positive_loss = (1 + (-logits.abs()).exp()).log() + (-logits).relu()
    if positive_weight is not None:
        positive_loss = positive_loss * (1 + (positive_weight - 1) * target)
    losses = (1 - target) * logits + positive_loss
    return _reduce_losses(losses if weight is None else losses * weight, reduction)


@register_rewrite("binary_cross_entropy")
def _rewrite_binary_cross_entropy(
    output: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    losses = (target - 1) * (-output).log1p().clamp_min(-100) - target * output.log().clamp_min(-100)
    return _reduce_losses(losses if weight is None else losses * weight, reduction)


@register_rewrite("tanh_backward")
def _rewrite_tanh_backward(gradient: Tensor, output: Tensor) -> Tensor:
    return gradient * (1 - output * output)


@register_rewrite("sigmoid_backward")
def _rewrite_sigmoid_backward(gradient: Tensor, output: Tensor) -> Tensor:
    return gradient * (output * (1 - output))


@register_rewrite("hardswish")
def _rewrite_hardswish(x: Tensor) -> Tensor:
    return x * (x * (1 / 6) + 0.5).clamp(0, 1)


@register_rewrite("hardswish_backward")
def _rewrite_hardswish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    slope = torch.where(x < 3, x * (1 / 3) - 0.5, 0.0) + 1
    return torch.where(x > -3, gradient * slope, 0.0)


@register_rewrite("_softmax_backward_data")
def _rewrite_softmax_backward(gradient: Tensor, output: Tensor, axis: int, _: torch.dtype) -> Tensor:
    return output * (gradient - (gradient * output).sum(axis, keepdim=True))


@register_rewrite("_log_softmax_backward_data")
def _rewrite_log_softmax_backward(gradient: Tensor, output: Tensor, axis: int, _: torch.dtype) -> Tensor:
    return gradient - output.exp() * gradient.sum(axis, keepdim=True)


@register_rewrite("embedding_dense_backward")
def _rewrite_embedding_backward(
    gradient: Tensor, indices: Tensor, embedding_count: int, padding_index: int, scale_by_frequency: bool
) -> Tensor:
    indices = indices.reshape(-1, 1).long()
    gradient = gradient.reshape(len(indices), -1)
    if padding_index >= 0:
        gradient = gradient * (indices != padding_index)
    zeros = gradient.new_zeros(embedding_count, gradient.shape[1])
    weight_gradient = zeros.scatter_add(0, indices.expand(gradient.shape), gradient)
    if scale_by_frequency:
        frequencies = torch.zeros(embedding_count, 1).scatter_add(0, indices, torch.ones(indices.shape))
        weight_gradient = weight_gradient / frequencies.clamp_min(1)
    return weight_gradient
