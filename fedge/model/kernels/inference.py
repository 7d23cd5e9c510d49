"""Rewrites the segments of a frozen prefix, which run on one example, to use the kernels of `fedge._core`."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from fedge.model.graph import ConstantTensor, Graph, KernelNode, Node, select_constants
from fedge.model.graph_analysis import find_dependent_values
from fedge.model.kernels.fusion import fuse_elementwise_nodes
from fedge.model.kernels.shape_inference import ValueInfo, infer_values
from fedge.model.node_builder import NodeBuilder
from fedge.model.plan import Plan

_WINOGRAD_KERNEL = 3
_WINOGRAD_ATTRIBUTES = {
    "kernel_shape": (3, 3), "strides": (1, 1), "dilations": (1, 1), "pads": (1, 1, 1, 1), "group": 1,
}  # fmt: skip
_VECTOR_SIZE = 16
# The transformed weights are four times as large, which pays only for few weights that are used many times.
_WINOGRAD_WEIGHT_FACTOR = 4
_MAX_WINOGRAD_CHANNEL_PAIRS = 128 * 128
_MIN_WINOGRAD_PIXELS = 256
# The matrix G of F(4, 3), for the interpolation points 0, 1, -1, 2, -2 and infinity.
_WEIGHT_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


class PrefixOptimizer(NodeBuilder[ConstantTensor]):
    """Holds the equivalents of a plan's prefix `segments`, and the `constants` that they add."""

    def __init__(self, plan: Plan, thread_count: int) -> None:
        super().__init__()
        self.segments: list[Graph] = []
        self._thread_count = thread_count
        shapes = {name: (1, *spec.shape) for name, spec in plan.port_specs.items()}
        for graph in plan.frozen_prefix.segments if plan.frozen_prefix else ():
            values = infer_values(graph, select_constants(plan.constants, graph), shapes)
            shapes = values.shapes
            self.segments.append(self._optimize_segment(graph, values))

    def _optimize_segment(self, graph: Graph, values: ValueInfo) -> Graph:
        variables = find_dependent_values(graph.nodes, (port.name for port in graph.inputs), False)
        # onnxruntime fuses the operators on images into its convolutions, which have their own layout.
        candidates = {name for name in variables if len(values.shapes.get(name, ())) < 4}
        self.nodes = []
        for node in fuse_elementwise_nodes(graph, values, candidates, self._thread_count):
            if _is_winograd_faster(node, values.shapes) and variables.isdisjoint(node.inputs[1:]):
                self._add_winograd_nodes(node, values.shapes[node.inputs[1]])
            else:
                self.nodes.append(node)
        return replace(graph, nodes=tuple(self.nodes))

    def _add_winograd_nodes(self, convolution: Node, weight_shape: tuple[int, ...]) -> None:
        """Add nodes with the output of `convolution`. onnxruntime computes those of the weights only once."""
        x, weight, *biases = convolution.inputs
        filter_count, channel_count = weight_shape[:2]
        bias = biases[0] if biases else self._add_constant(np.zeros(filter_count), "float32")
        blocks = self._add_reshape(weight, -1, _VECTOR_SIZE, channel_count, 9)
        taps = self._add_reshape(self.add_node("Transpose", blocks, perm=(3, 0, 2, 1)), 9, -1)
        matrix = self._add_constant(np.kron(_WEIGHT_TRANSFORM, _WEIGHT_TRANSFORM), "float32")
        points = self._add_reshape(self.add_node("MatMul", matrix, taps), 36, -1, channel_count, _VECTOR_SIZE)
        inputs = (self.add_node("Transpose", x, perm=(0, 2, 3, 1)), points, bias)
        output = (f"{convolution.outputs[0]}/channels_last",)
        self.nodes.append(
            KernelNode("Kernel", inputs, output, {"code": (_WINOGRAD_KERNEL, self._thread_count)})
        )
        self.nodes.append(Node("Transpose", output, convolution.outputs, {"perm": (0, 3, 1, 2)}))

    def _add_reshape(self, value: str, *shape: int) -> str:
        return self.add_node("Reshape", value, self._add_constant(shape, "int64"))

    def _add_constant(self, values: ArrayLike, dtype: str) -> str:
        return self.register_constant(ConstantTensor.from_numpy(np.array(values, dtype)))

    def _make_output_names(self, output_count: int) -> tuple[str, ...]:
        return tuple(f"kernel/{name}" for name in super()._make_output_names(output_count))

    def _make_constant_name(self) -> str:
        return f"kernel/{super()._make_constant_name()}"


def estimate_added_bytes(constant: ConstantTensor) -> int:
    """Return the most memory that a transform of `constant` can add. This does not read its elements."""
    return (_WINOGRAD_WEIGHT_FACTOR - 1) * constant.nbytes if _is_winograd_weight(constant.shape) else 0


def _is_winograd_weight(shape: tuple[int, ...]) -> bool:
    if shape[2:] != (3, 3) or shape[0] % _VECTOR_SIZE or shape[1] % _VECTOR_SIZE:
        return False
    return shape[0] * shape[1] <= _MAX_WINOGRAD_CHANNEL_PAIRS


def _is_winograd_faster(node: Node, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Return whether `node` is a convolution that the Winograd kernel supports, and is worth its weights."""
    if node.operator != "Conv" or node.attributes != _WINOGRAD_ATTRIBUTES:
        return False
    match [shapes.get(name, ()) for name in node.inputs]:
        case [(1, _, row_count, column_count), weight_shape, *_]:
            return _is_winograd_weight(weight_shape) and row_count * column_count >= _MIN_WINOGRAD_PIXELS
    return False
