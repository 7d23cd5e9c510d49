"""Infers the shapes and dtypes of a graph's values without running it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedge.model.graph import HINTS, ConstantTensor, Graph, Node
from fedge.model.graph_analysis import Shapes, infer_dtypes

_MAX_EVALUATED_SIZE = 4096  # Only the elements of a small constant can determine a shape.
_ARITHMETIC_FUNCTIONS = {"Add": np.add, "Mul": np.multiply}
_SAME_SHAPE_OPERATORS = ("CumSum", "LogSoftmax", "ScatterElements", "Softmax", "Trilu")


class ValueInfo(NamedTuple):
    """What is known about a graph's values. One whose shape depends on the data is not in `shapes`."""

    shapes: Shapes
    dtypes: dict[str, str]
    arrays: dict[str, NDArray[Any]]  # The elements of the small values that depend only on shapes.


def infer_values(graph: Graph, constants: Mapping[str, ConstantTensor], input_shapes: Shapes) -> ValueInfo:
    """Return what follows from `input_shapes` and `constants`. Invalid nodes are left to onnxruntime."""
    shapes = {name: constant.shape for name, constant in constants.items()} | input_shapes
    arrays = {
        name: constant.to_numpy()
        for name, constant in constants.items()
        if math.prod(constant.shape) <= (_MAX_EVALUATED_SIZE if constant.dtype == "int64" else 1)
    }
    try:
        values = ValueInfo(shapes, infer_dtypes(graph, constants), arrays)
    except (LookupError, TypeError):
        return ValueInfo({}, {}, {})
    for node in graph.nodes:
        with suppress(LookupError, TypeError, ValueError, ArithmeticError):
            shapes.update(zip(node.outputs, _infer_output_shapes(node, values), strict=False))
            if math.prod(shapes[node.outputs[0]]) <= _MAX_EVALUATED_SIZE:
                _evaluate_node(node, values)
    return values


def _evaluate_node(node: Node, values: ValueInfo) -> None:
    """Add the output of `node` to `values.arrays`, if it is part of a computation of sizes."""
    shapes, dtypes, arrays = values
    source, output = node.inputs[0], node.outputs[0]
    if node.operator == "Shape":
        bounds: dict[str, Any] = node.attributes
        arrays[output] = np.array(shapes[source][bounds.get("start") : bounds.get("end")], np.int64)
    elif source not in arrays or dtypes[source] != "int64":
        return
    elif node.operator == "Reshape":
        arrays[output] = arrays[source].reshape(shapes[output])
    elif node.operator in _ARITHMETIC_FUNCTIONS:
        arrays[output] = np.asarray(
            _ARITHMETIC_FUNCTIONS[node.operator](arrays[source], arrays[node.inputs[1]])
        )


def _infer_output_shapes(node: Node, values: ValueInfo) -> list[tuple[int, ...]]:
    """Return the shape of each output of `node`. Raise KeyError if an operand is unknown."""
    shapes = [values.shapes[name] for name in node.inputs]
    shape = list(shapes[0])
    attributes: dict[str, Any] = node.attributes
    axis = attributes.get("axis", 0)

    def read_input(index: int) -> list[int]:
        return list(values.arrays[node.inputs[index]].ravel().tolist())

    match node.operator:
        case operator if operator in HINTS:
            return shapes
        case "Reshape":
            sizes = [size or shapes[0][index] for index, size in enumerate(read_input(1))]
            shape = [math.prod(shape) // -math.prod(sizes) if size == -1 else size for size in sizes]
        case "Transpose":
            shape = [shape[index] for index in attributes["perm"]]
        case "Gemm":
            shape = [shape[attributes.get("transA", 0)], shapes[1][1 - attributes.get("transB", 0)]]
        case "MatMul":
            shape = [*np.broadcast_shapes(shapes[0][:-2], shapes[1][:-2]), shape[-2], shapes[1][-1]]
        case "Split":
            axis %= len(shape)
            sizes = (
                read_input(1) if len(shapes) > 1 else [shape[axis] // len(node.outputs)] * len(node.outputs)
            )
            if sum(sizes) != shape[axis]:
                raise ValueError("the parts differ in size")
            return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]
        case "Concat":
            shape[axis] = sum(part[axis] for part in shapes)
        case "Gather":
            axis %= len(shape)
            shape[axis : axis + 1] = shapes[1]
        case "GatherElements":
            shape = list(shapes[1])
        case "Expand":
            shape = list(np.broadcast_shapes(shapes[0], tuple(read_input(1))))
        case "Pad":
            pads = read_input(1)
            shape = [sum(sizes) for sizes in zip(shape, pads[: len(shape)], pads[len(shape) :], strict=True)]
        case "Slice":
            starts, ends, axes = (read_input(index) for index in (1, 2, 3))
            steps = read_input(4) if len(shapes) > 4 else [1] * len(axes)
            for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
                shape[axis] = len(range(shape[axis])[start:end:step])
        case "Range":
            shape = [len(range(*read_input(0), *read_input(1), *read_input(2)))]
        case "Shape":
            shape = [len(shape[attributes.get("start") : attributes.get("end")])]
        case "TopK":
            shape[attributes.get("axis", -1)] = read_input(1)[0]
        case "ArgMax" | "ArgMin" | "ReduceMax" | "ReduceMean" | "ReduceMin" | "ReduceSum":
            axes = [axis] if node.operator.startswith("Arg") else read_input(1)
            for axis in sorted((axis % len(shape) for axis in axes), reverse=True):
                shape[axis : axis + 1] = [1] * bool(attributes.get("keepdims", 1))
        case "AveragePool" | "Conv" | "ConvTranspose" | "MaxPool":
            shape = _infer_window_shape(node, *shapes)
        case operator if operator not in _SAME_SHAPE_OPERATORS and len(set(shapes)) > 1:
            shape = list(np.broadcast_shapes(*shapes))
    return [tuple(shape)] * len(node.outputs)


def _infer_window_shape(
    node: Node, input_shape: tuple[int, ...], *weight_shapes: tuple[int, ...]
) -> list[int]:
    """Return the output shape of `node`, which is a convolution or a pooling."""
    attributes: dict[str, Any] = node.attributes
    batch_size, channel_count, *sizes = input_shape
    for axis, size in enumerate(sizes):
        dilation = attributes["dilations"][axis] if "dilations" in attributes else 1
        margin = (attributes["kernel_shape"][axis] - 1) * dilation - sum(
            attributes["pads"][axis :: len(sizes)]
        )
        if node.operator == "ConvTranspose":
            sizes[axis] = (
                (size - 1) * attributes["strides"][axis] + margin + 1 + attributes["output_padding"][axis]
            )
        else:
            sizes[axis] = (size - margin - 1) // attributes["strides"][axis] + 1
    if node.operator == "Conv":
        channel_count = weight_shapes[0][0]
    elif node.operator == "ConvTranspose":
        channel_count = weight_shapes[0][1] * attributes["group"]
    return [batch_size, channel_count, *sizes]
