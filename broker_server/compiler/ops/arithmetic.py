"""Lowerings of elementwise operators, reductions and matrix products."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from broker_server.compiler.builder import GraphBuilder, SymbolicTensor, get_dtype_name
from broker_server.compiler.ops.batch_last import (
    reshape_from_batch_last,
    to_batch_last,
    transpose_from_batch_last,
    wrap_elementwise,
)
from broker_server.compiler.registry import LOWERINGS, register_lowering
from fedge.model.plan_spec import get_input_name

# Each of these tables maps ATen operators to ONNX operators.
_ELEMENTWISE_OPERATORS = {
    "abs": "Abs", "acos": "Acos", "asin": "Asin", "atan": "Atan", "bitwise_and": "And", "bitwise_not": "Not",
    "bitwise_or": "Or", "bitwise_xor": "Xor", "ceil": "Ceil", "clamp_max": "Min", "clamp_min": "Max",
    "cos": "Cos", "cosh": "Cosh", "div.Scalar": "Div", "div.Tensor": "Div", "erf": "Erf", "exp": "Exp",
    "floor": "Floor", "log": "Log", "logical_and": "And", "logical_not": "Not", "logical_or": "Or",
    "logical_xor": "Xor", "maximum": "Max", "minimum": "Min", "neg": "Neg", "pow": "Pow",
    "reciprocal": "Reciprocal", "relu": "Relu", "round.default": "Round", "sgn": "Sign",
    "sign": "Sign", "sin": "Sin", "sinh": "Sinh", "sqrt": "Sqrt", "tan": "Tan", "tanh": "Tanh",
}  # fmt: skip
_COMPARISON_OPERATORS = {
    "eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual",
}  # fmt: skip
_REDUCTION_OPERATORS = {
    "sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin",
    "max.default": "ReduceMax", "min.default": "ReduceMin",
}  # fmt: skip


def _lower_elementwise(operator: str, builder: GraphBuilder, result: Tensor, *operands: Any) -> str:
    """Apply the ONNX `operator` to `operands`, cast to the dtype of `result`."""
    dtype = get_dtype_name(result.dtype)
    return builder.add_node(operator, *(builder.cast(operand, dtype) for operand in operands))


def _lower_comparison(operator: str, builder: GraphBuilder, result: Tensor, *operands: Any) -> str:
    """Apply the ONNX `operator` to `operands`, promoted to a common dtype of at least 32 bits."""
    scalars = [
        np.zeros((), operand.dtype) if isinstance(operand, SymbolicTensor) else operand
        for operand in operands
    ]
    has_float = any(np.asarray(scalar).dtype.kind == "f" for scalar in scalars)
    dtype = np.result_type(*scalars, np.float32 if has_float else np.int32).name
    return builder.add_node(operator, *(builder.cast(operand, dtype) for operand in operands))


def _lower_reduction(
    operator: str,
    builder: GraphBuilder,
    result: Tensor,
    x: SymbolicTensor,
    axes: Any = None,
    keepdim: Any = False,
    *_: Any,
) -> str:
    """Reduce `x` with the ONNX `operator` over `axes`, or over all axes if none are given."""
    dtype = get_dtype_name(result.dtype)
    rank = len(x.shape)
    if not rank:
        return builder.cast(x, dtype)
    if not isinstance(axes, Sequence) or not axes:
        axes = range(rank)
    axes = sorted(axis % rank for axis in axes)
    if x not in builder.batch_last_values:
        return builder.add_node(operator, builder.cast(x, dtype), axes, keepdims=int(bool(keepdim)))
    batch_last_axes = sorted((axis - 1) % rank for axis in axes)
    reduced = builder.add_node(operator, builder.cast(to_batch_last(builder, x), dtype), batch_last_axes)
    if 0 in axes:
        return builder.reshape(reduced, result.shape)
    return reshape_from_batch_last(builder, reduced, result.shape)


def _lower_add_or_sub(
    operator: str, builder: GraphBuilder, result: Tensor, left: Any, right: Any, alpha: float
) -> str:
    """Apply `operator`, which is Add or Sub, to `left` and `alpha * right`."""
    dtype = get_dtype_name(result.dtype)
    scaled_right = builder.cast(right, dtype)
    if alpha != 1:
        scaled_right = builder.Mul(scaled_right, builder.cast(alpha, dtype))
    return builder.add_node("Or" if dtype == "bool" else operator, builder.cast(left, dtype), scaled_right)


def _lower_arg_reduction(
    operator: str, builder: GraphBuilder, result: Tensor, x: SymbolicTensor, axis: int | None, keepdim: bool
) -> str:
    """Apply `operator`, which is ArgMax or ArgMin, along `axis`, or to the flattened `x` if it is None."""
    values = builder.reshape(x, [-1]) if axis is None else x
    return builder.reshape(builder.add_node(operator, values, axis=axis or 0), result.shape)


def _select_by_condition(
    builder: GraphBuilder, result: Tensor, condition: SymbolicTensor, if_true: Any, if_false: Any
) -> str:
    """Lower `torch.where`. Boolean operands use logical operators instead of Where."""
    dtype = get_dtype_name(result.dtype)
    if dtype == "bool":
        true_branch = builder.And(condition, builder.cast(if_true, dtype))
        false_branch = builder.And(builder.Not(condition), builder.cast(if_false, dtype))
        return builder.Or(true_branch, false_branch)
    return builder.Where(condition, builder.cast(if_true, dtype), builder.cast(if_false, dtype))


for _name, _operator in _ELEMENTWISE_OPERATORS.items():
    LOWERINGS[_name] = wrap_elementwise(partial(_lower_elementwise, _operator))
for _name, _operator in _COMPARISON_OPERATORS.items():
    LOWERINGS[_name] = wrap_elementwise(partial(_lower_comparison, _operator))
for _name, _operator in _REDUCTION_OPERATORS.items():
    LOWERINGS[_name] = partial(_lower_reduction, _operator)
LOWERINGS.update(
    add=wrap_elementwise(partial(_lower_add_or_sub, "Add")),
    sub=wrap_elementwise(partial(_lower_add_or_sub, "Sub")),
    argmax=partial(_lower_arg_reduction, "ArgMax"),
    argmin=partial(_lower_arg_reduction, "ArgMin"),
    where=wrap_elementwise(_select_by_condition),
)


@register_lowering("rsub")
@wrap_elementwise
def _lower_rsub(builder: GraphBuilder, result: Tensor, left: Any, right: Any, alpha: float) -> str:
    return _lower_add_or_sub("Sub", builder, result, right, left, alpha)


@register_lowering("mul")
@wrap_elementwise
def _lower_mul(builder: GraphBuilder, result: Tensor, left: Any, right: Any) -> str:
    dtype = get_dtype_name(result.dtype)
    if dtype == "bool":
        return _lower_elementwise("And", builder, result, left, right)
    is_mask = isinstance(right, SymbolicTensor) and right.dtype == "bool"
    if is_mask and left in builder.unbounded_gradients and left.dtype == dtype:
        return builder.mask_gradient(left, right, dtype)
    return _lower_elementwise("Mul", builder, result, left, right)


@register_lowering("pow.Tensor_Scalar")
@wrap_elementwise
def _lower_pow(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, exponent: float) -> str:
    if exponent == 1:
        return _lower_elementwise("Identity", builder, result, x)
    return _lower_elementwise("Pow", builder, result, x, exponent)


@register_lowering("sigmoid")
@wrap_elementwise
def _lower_sigmoid(builder: GraphBuilder, result: Tensor, x: SymbolicTensor) -> str:
    dtype = get_dtype_name(result.dtype)
    if dtype == "float32":  # The ONNX exporter can expand Sigmoid only for this dtype.
        return builder.Sigmoid(builder.cast(x, dtype))
    exponential = builder.Exp(builder.Neg(builder.cast(x, dtype)))
    return builder.Reciprocal(builder.Add(exponential, builder.cast(1, dtype)))


@register_lowering("ne")
@wrap_elementwise
def _lower_ne(builder: GraphBuilder, result: Tensor, left: Any, right: Any) -> str:
    return builder.Not(_lower_comparison("Equal", builder, result, left, right))


@register_lowering("masked_fill")
@wrap_elementwise
def _lower_masked_fill(
    builder: GraphBuilder, result: Tensor, x: SymbolicTensor, mask: SymbolicTensor, fill_value: Any
) -> str:
    return _select_by_condition(builder, result, mask, fill_value, x)


@register_lowering("threshold_backward")
@wrap_elementwise
def _lower_threshold_backward(
    builder: GraphBuilder, result: Tensor, gradient: SymbolicTensor, x: SymbolicTensor, threshold: float
) -> str:
    is_active = builder.Greater(x, builder.cast(threshold, x.dtype))
    return builder.mask_gradient(gradient, is_active, gradient.dtype)


@register_lowering("_softmax")
def _lower_softmax(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, axis: int, _: bool) -> str:
    return builder.Softmax(x, axis=axis)


@register_lowering("_log_softmax")
def _lower_log_softmax(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, axis: int, _: bool) -> str:
    return builder.LogSoftmax(x, axis=axis)


@register_lowering("cumsum")
def _lower_cumsum(builder: GraphBuilder, result: Tensor, x: SymbolicTensor, axis: int, _: Any) -> str:
    return builder.CumSum(builder.cast(x, get_dtype_name(result.dtype)), axis)


@register_lowering("topk")
def _lower_topk(
    builder: GraphBuilder, results: Any, x: SymbolicTensor, count: int, axis: int, largest: bool, *_: Any
) -> tuple[str, ...]:
    return builder.add_multi_output_node("TopK", [x, [count]], 2, axis=axis, largest=int(largest))


@register_lowering("sort.default")
def _lower_sort(
    builder: GraphBuilder, results: Any, x: SymbolicTensor, axis: int, descending: bool
) -> tuple[str, ...]:
    return _lower_topk(builder, results, x, x.shape[axis], axis, descending)


@register_lowering("mm")
def _lower_mm(
    builder: GraphBuilder,
    result: Tensor,
    left: SymbolicTensor,
    right: SymbolicTensor,
    *biases: SymbolicTensor,
    **scales: float,
) -> str:
    """Add a Gemm node that absorbs transposed operands. `biases` and `scales` come from addmm."""
    left_source, left_permutation = builder.get_transpose_source(left)
    right_source, right_permutation = builder.get_transpose_source(right)
    is_frozen = right_source not in builder.input_dependent_values  # onnxruntime packs a constant once.
    is_right_a_weight = right_source.startswith(get_input_name(""))
    builder.has_frozen_layer |= is_right_a_weight and is_frozen
    is_repacked = builder.is_training and is_right_a_weight and not is_frozen
    if is_repacked and left not in builder.flattened_batch_values:
        # onnxruntime repacks the second operand at every call. A batch is smaller than the weights, so
        # compute the transposed product, in which the batch is the second operand.
        bias_columns = [to_batch_last(builder, bias, rank=2) for bias in biases]
        flags = {"transA": int(not right_permutation), "transB": int(not left_permutation)}
        product = builder.Gemm(right_source, left_source, *bias_columns, **flags, **scales)
        return transpose_from_batch_last(builder, product, rank=2)
    flags = {"transA": int(bool(left_permutation)), "transB": int(bool(right_permutation))}
    return builder.Gemm(left_source, right_source, *biases, **flags, **scales)


@register_lowering("bmm")
def _lower_bmm(builder: GraphBuilder, result: Tensor, left: SymbolicTensor, right: SymbolicTensor) -> str:
    return builder.MatMul(left, right)


@register_lowering("addmm")
def _lower_addmm(
    builder: GraphBuilder,
    result: Tensor,
    bias: SymbolicTensor,
    left: SymbolicTensor,
    right: SymbolicTensor,
    beta: float,
    alpha: float,
) -> str:
    return _lower_mm(builder, result, left, right, bias, beta=float(beta), alpha=float(alpha))
