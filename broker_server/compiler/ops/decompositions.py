"""Rewrites of operators that have no ONNX equivalent."""

import math
from typing import Any

import torch
from torch import Tensor

from broker_server.compiler.registry import register_rewrite


@register_rewrite("max.dim")
def _rewrite_max(x: Tensor, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return x.amax(axis, keepdim), x.argmax(axis, keepdim)


@register_rewrite("min.dim")
def _rewrite_min(x: Tensor, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return x.amin(axis, keepdim), x.argmin(axis, keepdim)


@register_rewrite("any")
def _rewrite_any(x: Tensor, axes: Any = None, keepdim: bool = False) -> Tensor:
    return x.bool().float().sum(axes, keepdim) > 0


@register_rewrite("all")
def _rewrite_all(x: Tensor, axes: Any = None, keepdim: bool = False) -> Tensor:
    return ~_rewrite_any(x.logical_not(), axes, keepdim)


@register_rewrite("var_mean.correction")
def _rewrite_var_mean(x: Tensor, axes: Any, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes, keepdim=True)
    squared_deviations = (x - mean).square().sum(axes, keepdim)
    degrees_of_freedom = x.numel() // mean.numel() - (1 if correction is None else correction)
    return squared_deviations / degrees_of_freedom, mean.reshape(squared_deviations.shape)


@register_rewrite("var.correction")
def _rewrite_var(*arguments: Any) -> Tensor:
    return _rewrite_var_mean(*arguments)[0]


@register_rewrite("linalg_vector_norm")
def _rewrite_vector_norm(x: Tensor, order: float, axes: Any, keepdim: bool, _: Any) -> Tensor:
    if math.isinf(order):
        return x.abs().amax(axes or (), keepdim) if order > 0 else x.abs().amin(axes or (), keepdim)
    return x.abs().pow(order).sum(axes, keepdim).pow(1 / order)


@register_rewrite("clamp")
def _rewrite_clamp(x: Tensor, min_value: Any, max_value: Any) -> Tensor:
    if min_value is not None:
        x = x.clamp_min(min_value)
    if max_value is not None:
        x = x.clamp_max(max_value)
    return x


@register_rewrite("div.Tensor_mode", "div.Scalar_mode", "floor_divide")
def _rewrite_div(dividend: Tensor, divisor: Any, rounding_mode: str | None = "floor") -> Tensor:
    if rounding_mode is None:
        return dividend.div(divisor)
    quotient = dividend.double().div(divisor)
    rounded = quotient.floor() if rounding_mode == "floor" else quotient.abs().floor() * quotient.sign()
    return rounded.to(torch.result_type(dividend, divisor))


@register_rewrite("remainder")
def _rewrite_remainder(dividend: Tensor, divisor: Any) -> Tensor:
    return dividend.sub(_rewrite_div(dividend, divisor) * divisor)


@register_rewrite("log1p")
def _rewrite_log1p(x: Tensor) -> Tensor:
    one_plus_x = x + 1
    rounding_error = (one_plus_x - 1) - x  # This equals -x if x is below the precision of `one_plus_x`.
    return one_plus_x.log() - torch.where(x.abs() < 0.5, rounding_error / one_plus_x, 0.0)


@register_rewrite("expm1")
def _rewrite_expm1(x: Tensor) -> Tensor:
    return x.exp() - 1


@register_rewrite("log2")
def _rewrite_log2(x: Tensor) -> Tensor:
    return x.log() / math.log(2)


@register_rewrite("log10")
def _rewrite_log10(x: Tensor) -> Tensor:
    return x.log() / math.log(10)


@register_rewrite("rsqrt")
def _rewrite_rsqrt(x: Tensor) -> Tensor:
    return x.sqrt().reciprocal()


@register_rewrite("isnan")
def _rewrite_isnan(x: Tensor) -> Tensor:
    return x.ne(x)
