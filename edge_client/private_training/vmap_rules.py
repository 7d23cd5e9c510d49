"""Vectorization rules, each of which rewrites an operator on one example into operators on all lanes.

No rule reduces, indexes or permutes along the vmap axis. So for any graph, the outputs of a lane depend
only on the inputs of that lane.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from edge_client.private_training.vmap_builder import Shape, VectorizationError, VmapBuilder, VmapValue
from fedge.model.graph import ELEMENT_TYPES, Node

# Called as rule(builder, node, shapes, *inputs), where `shapes` holds each output's shape for one example.
_VmapRule: TypeAlias = Callable[..., VmapValue | list[VmapValue]]
_RULES: dict[str, _VmapRule] = {}


def vectorize_node(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], inputs: Sequence[VmapValue]
) -> list[VmapValue]:
    """Add the vectorized form of `node` on `inputs` to `builder`, and return its outputs.

    `shapes` holds each output's shape for one example. Raise VectorizationError if no rule supports `node`.
    """
    if node.operator not in _RULES:
        raise VectorizationError(f"{node.operator} has no vmap rule")
    if any(0 in shape for shape in shapes):
        raise VectorizationError(f"{node.operator} has an empty output")
    result = _RULES[node.operator](builder, node, shapes, *inputs)
    outputs = result if isinstance(result, list) else [result]
    if [value.shape for value in outputs] != list(shapes):
        raise VectorizationError(f"the outputs of {node.operator} do not have the shapes {shapes}")
    return outputs


def orient_matmul_operands(
    builder: VmapBuilder, node: Node, left: VmapValue, right: VmapValue
) -> tuple[VmapValue, VmapValue]:
    """Return `left` and `right` with the transA and transB attributes of a Gemm or MatMul `node` applied."""
    if node.attributes.get("transA"):
        left = builder.transpose_matrix(left)
    if node.attributes.get("transB"):
        right = builder.transpose_matrix(right)
    return left, right


def _register_rule(operators: str) -> Callable[[_VmapRule], _VmapRule]:
    """Return a decorator that registers a rule for the whitespace-separated `operators`."""

    def register(rule: _VmapRule) -> _VmapRule:
        _RULES.update(dict.fromkeys(operators.split(), rule))
        return rule

    return register


def _require_shared(*values: VmapValue) -> list[str]:
    """Return the names of `values`, such as sizes or axes, which must be the same for all examples."""
    if any(value.vmap_axis for value in values):
        raise VectorizationError("an operand that must be shared depends on the example")
    return [value.name for value in values]


def _normalize_axes_input(builder: VmapBuilder, axes: VmapValue, operand: VmapValue) -> str:
    """Return the name of `axes` modulo the rank of `operand`, so that none refers to the vmap axis."""
    if not operand.shape or 0 in axes.shape:  # An empty list of axes would include the vmap axis.
        raise VectorizationError("the operand is a scalar, or the list of axes is empty")
    int64_axes = builder.add_node("Cast", *_require_shared(axes), to=ELEMENT_TYPES["int64"])
    return builder.add_node("Mod", int64_axes, builder.add_int_constant(len(operand.shape)))


def _normalize_axis_attribute(node: Node, operand: VmapValue, default: int) -> int:
    """Return the axis attribute of `node` modulo the rank of `operand`."""
    axis = node.attributes.get("axis", default)
    if not isinstance(axis, int) or not operand.shape:
        raise VectorizationError(f"{node.operator} has axis={axis!r} for the shape {operand.shape}")
    return axis % len(operand.shape)


def _copy_node(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], *inputs: str, **attribute_overrides: int
) -> list[VmapValue]:
    """Add `node` with new `inputs`, whose vmap axis is last, and return its outputs."""
    attributes = node.attributes | attribute_overrides
    names = builder.add_multi_output_node(node.operator, inputs, len(shapes), **attributes)
    return [VmapValue(name, shape, "last") for name, shape in zip(names, shapes, strict=True)]


def _align_for_broadcast(builder: VmapBuilder, value: VmapValue) -> str:
    """Return the name of `value` with the vmap axis last. For a shared value, that axis has size 1."""
    if value.vmap_axis:
        return builder.move_vmap_axis(value, "last")
    return builder.add_reshape(value.name, (*value.shape, 1))


@_register_rule("""
    Abs Acos Add And Asin Atan Cast Ceil Cos Cosh Div Equal Erf Exp Floor Greater GreaterOrEqual IsNaN Less
    LessOrEqual Log Max Min Mod Mul Neg Not Or Pow Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan
    Tanh Where Xor
""")
def _vmap_elementwise(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], *inputs: VmapValue
) -> list[VmapValue]:
    return _copy_node(builder, node, shapes, *(_align_for_broadcast(builder, value) for value in inputs))


@_register_rule("Identity Reshape")
def _vmap_reshape(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], x: VmapValue, *shape: VmapValue
) -> VmapValue:
    _require_shared(*shape)
    return builder.reshape_value(x, shapes[0])


@_register_rule("Transpose")
def _vmap_transpose(builder: VmapBuilder, node: Node, shapes: Sequence[Shape], x: VmapValue) -> VmapValue:
    permutation = node.attributes.get("perm")
    if not isinstance(permutation, tuple) or sorted(permutation) != list(range(len(x.shape))):
        raise VectorizationError(f"Transpose has perm={permutation!r} for the shape {x.shape}")
    return builder.transpose_value(x, permutation)


@_register_rule("Shape")
def _vmap_shape(builder: VmapBuilder, node: Node, shapes: Sequence[Shape], x: VmapValue) -> VmapValue:
    attributes: Any = node.attributes
    sizes = x.shape[attributes.get("start") : attributes.get("end")]
    return VmapValue(builder.add_int_constant(sizes), (len(sizes),))


@_register_rule("Expand")
def _vmap_expand(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], x: VmapValue, shape: VmapValue
) -> list[VmapValue]:
    _require_shared(shape)
    operand = builder.move_vmap_axis(x, "last")
    full_shape = builder.add_int_constant(builder.get_full_shape(shapes[0], "last"))
    return _copy_node(builder, node, shapes, operand, full_shape)


@_register_rule("ReduceMax ReduceMean ReduceMin ReduceSum CumSum")
def _vmap_reduction(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], x: VmapValue, *axes: VmapValue
) -> list[VmapValue]:
    if node.operator != "CumSum" and math.prod(shapes[0]) == math.prod(x.shape):
        # The reduced axes have size 1, as the batch axis does for one example.
        return [builder.reshape_value(x, shapes[0])]
    if not axes:
        raise VectorizationError(f"{node.operator} has no axes input")
    operand = builder.move_vmap_axis(x, "last")
    return _copy_node(builder, node, shapes, operand, _normalize_axes_input(builder, axes[0], x))


@_register_rule("ArgMax ArgMin LogSoftmax Softmax Split TopK")
def _vmap_axis_operator(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], x: VmapValue, *sizes: VmapValue
) -> list[VmapValue]:
    default_axis = 0 if node.operator in ("ArgMax", "ArgMin", "Split") else -1
    axis = _normalize_axis_attribute(node, x, default_axis)
    operand = builder.move_vmap_axis(x, "last")
    return _copy_node(builder, node, shapes, operand, *_require_shared(*sizes), axis=axis)


@_register_rule("Concat GatherElements ScatterElements")
def _vmap_equal_rank_operator(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], *inputs: VmapValue
) -> list[VmapValue]:
    """Give every input a full vmap axis, because these operators do not broadcast."""
    operands = [builder.move_vmap_axis(value, "last") for value in inputs]
    return _copy_node(builder, node, shapes, *operands, axis=_normalize_axis_attribute(node, inputs[0], 0))


@_register_rule("Gather")
def _vmap_gather(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], x: VmapValue, indices: VmapValue
) -> VmapValue | list[VmapValue]:
    axis = _normalize_axis_attribute(node, x, 0)
    if not indices.vmap_axis:
        return _copy_node(builder, node, shapes, builder.move_vmap_axis(x, "last"), indices.name, axis=axis)
    if axis:
        raise VectorizationError(f"Gather has per-example indices on axis {axis}")
    rows = builder.add_node("Gather", *_require_shared(x), builder.move_vmap_axis(indices, "first"))
    return VmapValue(rows, indices.shape + x.shape[1:], "first")


@_register_rule("Slice")
def _vmap_slice(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], x: VmapValue, *bounds: VmapValue
) -> list[VmapValue]:
    """Vectorize Slice, where `bounds` is (starts, ends, axes) and optionally steps."""
    if len(bounds) < 3:
        raise VectorizationError("Slice has no axes input")
    starts, ends, _, *steps = (
        builder.add_node("Cast", name, to=ELEMENT_TYPES["int64"]) for name in _require_shared(*bounds)
    )
    operand = builder.move_vmap_axis(x, "last")
    axes = _normalize_axes_input(builder, bounds[2], x)
    return _copy_node(builder, node, shapes, operand, starts, ends, axes, *steps)


@_register_rule("Pad")
def _vmap_pad(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], x: VmapValue, *options: VmapValue
) -> list[VmapValue]:
    """Vectorize Pad, where `options` is pads, and optionally the fill value and the axes."""
    pads, fill_value = [*_require_shared(*options[:2]), ""][:2]  # An empty name omits an optional input.
    if len(options) > 2:
        axes = _normalize_axes_input(builder, options[2], x)
    else:
        axes = builder.add_int_constant(range(len(x.shape)))
    return _copy_node(builder, node, shapes, builder.move_vmap_axis(x, "last"), pads, fill_value, axes)


@_register_rule("AveragePool Conv ConvTranspose MaxPool Trilu")
def _vmap_batched_operator(
    builder: VmapBuilder, node: Node, shapes: Sequence[Shape], x: VmapValue, *shared_inputs: VmapValue
) -> VmapValue:
    """Merge the vmap axis into the first axis, which these operators already treat as a batch axis."""
    if len(x.shape) < 3:
        x = builder.reshape_value(x, (1, *x.shape))
    merged_shape = (builder.lane_count * x.shape[0], *x.shape[1:])
    operand = builder.add_reshape(builder.move_vmap_axis(x, "first"), merged_shape)
    merged_output = builder.add_node(
        node.operator, operand, *_require_shared(*shared_inputs), **node.attributes
    )
    output = builder.add_reshape(merged_output, builder.get_full_shape(shapes[0], "first"))
    return VmapValue(output, shapes[0], "first")


@_register_rule("Gemm MatMul")
def _vmap_matmul(
    builder: VmapBuilder,
    node: Node,
    shapes: Sequence[Shape],
    left: VmapValue,
    right: VmapValue,
    *bias: VmapValue,
) -> VmapValue:
    def scale_by_attribute(name: str, attribute: str) -> str:
        factor = node.attributes.get(attribute, 1.0)
        return name if factor == 1 else builder.add_node("Mul", name, builder.add_float_constant(factor))

    if min(len(left.shape), len(right.shape)) < 2:
        raise VectorizationError(f"{node.operator} has an operand of rank below 2")
    left, right = orient_matmul_operands(builder, node, left, right)
    product = _multiply_matrices(builder, left, right, shapes[0])
    product = product._replace(name=scale_by_attribute(product.name, "alpha"))
    if not bias:
        return product
    aligned_product = builder.move_vmap_axis(product, "last")
    scaled_bias = scale_by_attribute(_align_for_broadcast(builder, bias[0]), "beta")
    return VmapValue(builder.add_node("Add", aligned_product, scaled_bias), shapes[0], "last")


def _multiply_matrices(builder: VmapBuilder, left: VmapValue, right: VmapValue, shape: Shape) -> VmapValue:
    """Return `left @ right`, which has `shape` for each example."""
    if not left.vmap_axis:
        # The lanes become additional columns of `right`.
        merged_shape = (*right.shape[:-1], right.shape[-1] * builder.lane_count)
        columns = builder.add_reshape(builder.move_vmap_axis(right, "last"), merged_shape)
        name = builder.add_node("MatMul", left.name, columns)
        return VmapValue(builder.add_reshape(name, builder.get_full_shape(shape, "last")), shape, "last")
    if not right.vmap_axis:
        # A @ B = (B.T @ A.T).T, which is the case above.
        transposed_shape = (*shape[:-2], shape[-1], shape[-2])
        transposed_product = _multiply_matrices(
            builder, builder.transpose_matrix(right), builder.transpose_matrix(left), transposed_shape
        )
        return builder.transpose_matrix(transposed_product)
    # Both operands get the rank of the result, so that their vmap axes line up.
    operands = [
        builder.reshape_value(value, (1,) * (len(shape) - len(value.shape)) + value.shape)
        for value in (left, right)
    ]
    names = [builder.move_vmap_axis(value, "first") for value in operands]
    return VmapValue(builder.add_node("MatMul", *names), shape, "first")
