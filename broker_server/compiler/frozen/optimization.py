"""Rewrites a frozen prefix for inference on one example: BatchNorm folding, GELU and attention."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedge.model.graph import ConstantTensor, Node
from fedge.model.graph_analysis import Shapes
from fedge.model.node_builder import NodeBuilder

_INVERSE_SQRT_2 = ConstantTensor.from_numpy(np.float32(math.sqrt(0.5)))
_MAX_SCORE_COUNT = 2**21  # Attention with more scores than this runs one head at a time.


class _PrefixBuilder(NodeBuilder[ConstantTensor]):
    """Generates names that differ from those of a canonical graph."""

    def add_reshape(self, value: str, shape: Sequence[int]) -> str:
        """Return `value` reshaped to `shape`."""
        return self.add_node("Reshape", value, self.add_constant(np.array(shape, np.int64)))

    def add_constant(self, values: ArrayLike) -> str:
        """Store `values`, and return their name."""
        return self.register_constant(ConstantTensor.from_numpy(values))

    def _make_output_names(self, output_count: int) -> tuple[str, ...]:
        return tuple(f"optimized/{name}" for name in super()._make_output_names(output_count))

    def _make_constant_name(self) -> str:
        return f"optimized/{super()._make_constant_name()}"


def optimize_prefix(
    nodes: Sequence[Node],
    constants: Mapping[str, ConstantTensor],
    variable_values: Collection[str],
    shapes: Shapes,
) -> tuple[list[Node], dict[str, ConstantTensor]]:
    """Return faster equivalents of `nodes`, including dead nodes, and the constants that they add.

    Values that are not in `variable_values` are constant. Folded weights are expressions of the original
    ones, which onnxruntime evaluates when it opens the session, so the plan stores each weight once.
    """
    use_counts = Counter(name for node in nodes for name in node.inputs)
    builder = _PrefixBuilder()
    producers: dict[str, Node] = {}  # Only those whose output has one use.
    for node in nodes:
        source = producers.get(node.inputs[0])
        new_node = node
        if source and source.operator == "Conv" and node.operator in ("Add", "Sub", "Mul"):
            is_constant = not any(name in variable_values for name in (*source.inputs[1:], node.inputs[1]))
            if is_constant and _is_per_channel(shapes[node.inputs[1]], shapes[node.inputs[0]]):
                new_node = _fold_node(builder, source, node, shapes[node.inputs[0]])
        elif source and node.operator == "Erf" and _is_gelu_scaling(source, constants):
            # onnxruntime fuses a GELU only if it is written with a division.
            quotient = builder.add_node("Div", source.inputs[0], builder.add_constant(np.sqrt(np.float32(2))))
            new_node = Node("Erf", (quotient,), node.outputs)
        elif node.operator == "MatMul" and (scores := _find_attention_scores(node, producers, shapes)):
            new_node = _split_attention(builder, scores, node, shapes[node.outputs[0]][0])
        builder.nodes.append(new_node)
        if use_counts[node.outputs[0]] == 1:
            producers[node.outputs[0]] = new_node
    return builder.nodes, builder.constants


def _is_gelu_scaling(node: Node, constants: Mapping[str, ConstantTensor]) -> bool:
    return node.operator == "Mul" and constants.get(node.inputs[1]) == _INVERSE_SQRT_2


def _find_attention_scores(product: Node, producers: Mapping[str, Node], shapes: Shapes) -> Node | None:
    """Return the node that computes Q K^T, if `product` is softmax(Q K^T) V for several large heads."""
    chain = [product]
    for operator in ("Reshape", "Softmax", "Reshape", "MatMul"):
        node = producers.get(chain[-1].inputs[0])
        if not node or node.operator != operator or node.attributes.get("axis", -1) != -1:
            return None
        chain.append(node)
    shape = shapes[product.inputs[0]]
    has_same_rows = shapes[chain[-1].outputs[0]] == shape and shapes[chain[2].outputs[0]][-1] == shape[-1]
    has_heads = all(shapes[name][:-2] == shape[:1] for name in (*chain[-1].inputs, *product.inputs))
    return chain[-1] if has_same_rows and has_heads and math.prod(shape) > _MAX_SCORE_COUNT else None


def _split_attention(builder: _PrefixBuilder, scores: Node, product: Node, head_count: int) -> Node:
    """Return a node with the output of `product`, which needs the scores of only one head at a time."""
    operands = (
        builder.add_multi_output_node("Split", [name], head_count, axis=0, num_outputs=head_count)
        for name in (*scores.inputs, product.inputs[1])
    )
    outputs = []
    for query, key, value in zip(*operands, strict=True):
        weights = builder.add_node("Softmax", builder.add_node("MatMul", query, key), axis=-1)
        outputs.append(builder.add_node("MatMul", weights, value))
    return Node("Concat", tuple(outputs), product.outputs, {"axis": 0})


def _is_per_channel(shape: tuple[int, ...], output_shape: tuple[int, ...]) -> bool:
    """Return whether an operand of `shape` varies at most along axis 1 of `output_shape`."""
    aligned_shape = (1,) * (len(output_shape) - len(shape)) + shape
    is_same_rank = len(aligned_shape) == len(output_shape)
    return is_same_rank and math.prod(shape) == aligned_shape[1] and aligned_shape[1] in (1, output_shape[1])


def _fold_node(builder: _PrefixBuilder, convolution: Node, node: Node, shape: tuple[int, ...]) -> Node:
    """Return a convolution that computes the output of `node`, whose first input is `convolution`."""
    x, weight, *biases = convolution.inputs
    bias = biases[0] if biases else builder.add_constant(np.zeros(shape[1], np.float32))
    bias = builder.add_node(node.operator, bias, builder.add_reshape(node.inputs[1], [-1]))
    if node.operator == "Mul":
        scale = builder.add_reshape(node.inputs[1], [-1] + [1] * (len(shape) - 1))
        weight = builder.add_node("Mul", weight, scale)
    return Node("Conv", (x, weight, bias), node.outputs, convolution.attributes)
