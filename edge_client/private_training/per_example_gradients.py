"""Rewrites a plan's gradient graph, on the device, into two graphs that process many examples at once.

The factor graph runs the plan's graph at batch size 1 in every lane, and outputs the per-example gradients
in factored form. The sum graph computes their weighted sum, with one weight per lane.

A linear layer's gradient for one example is an outer product. It is kept as its two factors (Goodfellow,
2015), so that the sum is one matrix product. An embedding's gradient is kept as the rows that the example
looked up. Any other gradient is its own single factor.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from numpy.typing import NDArray

from edge_client.private_training.vmap_builder import Shape, VectorizationError, VmapBuilder, VmapValue
from edge_client.private_training.vmap_rules import orient_matmul_operands, vectorize_node
from fedge.model.graph import ELEMENT_TYPES, ConstantTensor, Graph, Node, Port
from fedge.model.onnx_session import measure_value_shapes
from fedge.model.plan import Plan
from fedge.model.plan_spec import get_input_name

_NORM_PRESERVING_OPERATORS = ("Identity", "Reshape", "Transpose")


class PerExampleGraphs(NamedTuple):
    """The two graphs that replace a plan's gradient graph in DP-SGD."""

    # The plan's inputs in order, with a vmap axis on all but the weights -> (factors, embedding row indices)
    factor_graph: Graph
    # (outputs of factor_graph, one weight per lane) -> one gradient per parameter
    sum_graph: Graph
    constants: dict[str, ConstantTensor]
    factor_counts: list[int]  # For each parameter: 2 for an outer product, and otherwise 1.
    bytes_per_lane: int  # The working memory, assuming that no value's buffer is reused.


def measure_shapes(plan: Plan, feed: Mapping[str, NDArray[Any]]) -> dict[str, Shape]:
    """Run the gradient graph of `plan` on `feed`, and return the shape of every value in it.

    `feed` must contain no private data. Raise FedgeError if the graph fails.
    """
    assert plan.gradient_graph
    return measure_value_shapes(plan.gradient_graph, plan.constants, feed)


def build_per_example_graphs(plan: Plan, shapes: Mapping[str, Shape], lane_count: int) -> PerExampleGraphs:
    """Rewrite the gradient graph of `plan` for `lane_count` examples, given `shapes` from `measure_shapes`.

    All value names are generated, so none collides with a name in the plan. Raise VectorizationError if the
    graph cannot be vectorized.
    """
    assert plan.gradient_graph
    builder = VmapBuilder(lane_count)
    inputs, values = _vectorize_gradient_graph(builder, plan, shapes)
    producers = {name: node for node in plan.gradient_graph.nodes for name in node.outputs}
    unallocated_names = {name for name, node in producers.items() if node.operator == "Reshape"}
    lane_weights = Port("weights", "float32", (lane_count, 1))
    factor_ports: list[Port] = []
    index_ports: list[Port] = []
    sum_ports = []
    factor_counts = []
    scratch_size = 0
    for tensor, output in zip(plan.layout.tensors, plan.gradient_graph.outputs[1:], strict=True):
        if tensor.kind == "buffer":
            break
        # Operators that preserve the norm are deferred until the lanes have been summed.
        name = output.name
        deferred_nodes = []
        while name in producers and producers[name].operator in _NORM_PRESERVING_OPERATORS:
            unallocated_names.add(name)
            deferred_nodes.append(producers[name])
            name = producers[name].inputs[0]
        gradient = values[name]

        embedding_match = _match_embedding_gradient(plan, producers, name, values)
        if embedding_match:
            index_port, rows = _merge_duplicate_rows(builder, *embedding_match, gradient.shape[0])
            factors = [rows]
            index_ports.append(index_port)
            row_count, row_size = rows.shape
            scratch_size += row_count * (3 * row_count + 4 * row_size)
        else:
            factors = _match_outer_product(builder, producers.get(name), values) or [gradient]
        if factors != [gradient]:
            unallocated_names.add(name)
        ports = [_add_factor_output(builder, factor) for factor in factors]
        factor_ports += ports
        factor_counts.append(len(factors))

        if embedding_match:
            total = _add_embedding_sum(builder, lane_weights, ports[0], index_ports[-1], gradient.shape)
        else:
            total = builder.reshape_value(_add_weighted_sum(builder, lane_weights, ports), gradient.shape)
        for node in reversed(deferred_nodes):
            (total,) = vectorize_node(builder, node, [shapes[node.outputs[0]]], [total])
        total = builder.reshape_value(total, tensor.shape)
        sum_ports.append(Port(builder.add_node("Identity", total.name), "float32", tensor.shape))

    allocated_size = sum(
        math.prod(value.shape)
        for name, value in values.items()
        if value.vmap_axis and name not in unallocated_names
    )
    factor_outputs = factor_ports + index_ports
    return PerExampleGraphs(
        factor_graph=builder.extract_graph(inputs, factor_outputs),
        sum_graph=builder.extract_graph([*factor_outputs, lane_weights], sum_ports),
        constants=builder.constants,
        factor_counts=factor_counts,
        bytes_per_lane=4 * (scratch_size + allocated_size),
    )


def _vectorize_gradient_graph(
    builder: VmapBuilder, plan: Plan, shapes: Mapping[str, Shape]
) -> tuple[list[Port], dict[str, VmapValue]]:
    """Add the vectorized nodes to `builder`. Return the new inputs, and the new value for each old name."""
    assert plan.gradient_graph
    values = {
        name: VmapValue(builder.register_constant(array), array.shape)
        for name, array in plan.constants.items()
    }
    weight_names = {get_input_name(tensor.name) for tensor in plan.layout.tensors}
    inputs: list[Port] = []
    for port in plan.gradient_graph.inputs:
        value = VmapValue(
            f"i{len(inputs)}", shapes[port.name], None if port.name in weight_names else "first"
        )
        inputs.append(Port(value.name, port.dtype, builder.get_full_shape(value.shape, value.vmap_axis)))
        values[port.name] = value
    for node in plan.gradient_graph.nodes:
        if not values.keys() >= set(node.inputs):
            raise VectorizationError(f"{node.operator} has an undefined input")
        operands = [values[name] for name in node.inputs]
        output_shapes = [shapes[name] for name in node.outputs]
        if any(operand.vmap_axis for operand in operands):
            outputs = vectorize_node(builder, node, output_shapes, operands)
        else:
            outputs = _add_shared_node(builder, node, output_shapes, operands)
        values.update(zip(node.outputs, outputs, strict=True))
    return inputs, values


def _add_shared_node(
    builder: VmapBuilder, node: Node, shapes: list[Shape], operands: list[VmapValue]
) -> list[VmapValue]:
    """Add `node`, none of whose `operands` depends on the example, and return its outputs."""
    operand_names = [operand.name for operand in operands]
    names = builder.add_multi_output_node(node.operator, operand_names, len(shapes), **node.attributes)
    # The rules rely on the measured shapes. If other weights give other shapes, this Reshape fails.
    return [
        VmapValue(builder.add_reshape(name, shape), shape) for name, shape in zip(names, shapes, strict=True)
    ]


def _add_factor_output(builder: VmapBuilder, factor: VmapValue) -> Port:
    """Return an output port for `factor`, with the vmap axis first."""
    name = builder.add_node("Identity", builder.move_vmap_axis(factor, "first"))
    return Port(name, "float32", builder.get_full_shape(factor.shape, "first"))


def _match_outer_product(
    builder: VmapBuilder, node: Node | None, values: Mapping[str, VmapValue]
) -> list[VmapValue]:
    """Return [column, row] if `node` computes only their outer product, and otherwise an empty list."""
    if not node or node.operator not in ("Gemm", "MatMul"):
        return []
    has_bias = len(node.inputs) > 2
    if has_bias or node.attributes.get("alpha", 1) != 1:
        return []
    column, row = orient_matmul_operands(builder, node, *(values[name] for name in node.inputs))
    is_outer_product = set(column.shape[:-2] + row.shape[:-1]) == {1}
    return [column, row] if is_outer_product and column.vmap_axis and row.vmap_axis else []


def _match_embedding_gradient(
    plan: Plan, producers: Mapping[str, Node], name: str, values: Mapping[str, VmapValue]
) -> tuple[VmapValue, VmapValue] | None:
    """Return (indices, rows) if `name` is `rows` scatter-added at `indices` into a larger table of zeros."""
    node = producers.get(name)
    if not node or node.operator != "ScatterElements" or node.attributes != {"axis": 0, "reduction": "add"}:
        return None
    table_node = producers.get(node.inputs[0])
    index_node = producers.get(node.inputs[1])
    if not (table_node and index_node and table_node.operator == index_node.operator == "Expand"):
        return None
    fill_value = plan.constants.get(table_node.inputs[0])
    indices = values[index_node.inputs[0]]
    rows = values[node.inputs[2]]
    if not fill_value or fill_value.to_numpy().any() or len(rows.shape) != 2:
        return None
    row_count, row_size = rows.shape
    table_shape = values[name].shape
    scatters_whole_rows = indices.shape == (row_count, 1) and table_shape[1:] == (row_size,)
    is_smaller_than_table = row_count * max(row_count, row_size) < math.prod(table_shape)
    return (indices, rows) if scatters_whole_rows and is_smaller_than_table else None


def _merge_duplicate_rows(
    builder: VmapBuilder, indices: VmapValue, rows: VmapValue, table_row_count: int
) -> tuple[Port, VmapValue]:
    """Sum `rows` with equal `indices` into the first of them, so that their norm equals the table's norm.

    Return the port of the normalized indices, and the merged rows.
    """
    row_count = rows.shape[0]
    full_shape = builder.get_full_shape(rows.shape, "first")
    column = builder.add_node("Cast", builder.move_vmap_axis(indices, "first"), to=ELEMENT_TYPES["int64"])
    # After Mod, each table row has exactly one index, and no index is out of range.
    column = builder.add_node("Mod", column, builder.add_int_constant(table_row_count))
    is_equal = builder.add_node(
        "Equal", column, builder.add_reshape(column, (builder.lane_count, 1, row_count))
    )
    matches = builder.add_node("Cast", is_equal, to=ELEMENT_TYPES["float32"])
    first_match = builder.add_node("ArgMax", matches, axis=2)
    destinations = builder.add_node("Expand", first_match, builder.add_int_constant(full_shape))
    merged = _add_scatter_sum(
        builder, full_shape, destinations, builder.move_vmap_axis(rows, "first"), axis=1
    )
    return Port(column, "int64", (builder.lane_count, row_count, 1)), VmapValue(merged, rows.shape, "first")


def _add_embedding_sum(
    builder: VmapBuilder, lane_weights: Port, rows: Port, indices: Port, table_shape: Shape
) -> VmapValue:
    """Return the table that results from scatter-adding every lane's weighted `rows` at its `indices`."""
    weights = builder.add_reshape(lane_weights.name, (builder.lane_count, 1, 1))
    weighted_rows = builder.add_node("Mul", rows.name, weights)
    element_indices = builder.add_node(
        "Expand", indices.name, builder.add_int_constant(cast(Shape, rows.shape))
    )
    flat_indices = builder.add_reshape(element_indices, (-1, table_shape[1]))
    flat_rows = builder.add_reshape(weighted_rows, (-1, table_shape[1]))
    return VmapValue(_add_scatter_sum(builder, table_shape, flat_indices, flat_rows, axis=0), table_shape)


def _add_scatter_sum(builder: VmapBuilder, shape: Shape, indices: str, updates: str, axis: int) -> str:
    """Scatter-add `updates` at `indices` into zeros of `shape`, and return the result's name."""
    zeros = builder.add_node("Expand", builder.add_float_constant(0), builder.add_int_constant(shape))
    return builder.add_node("ScatterElements", zeros, indices, updates, axis=axis, reduction="add")


def _add_weighted_sum(builder: VmapBuilder, lane_weights: Port, factors: list[Port]) -> VmapValue:
    """Return the weighted sum over the lanes of one factor, or of the outer product of two."""
    sizes = [math.prod(cast(Shape, factor.shape[1:])) for factor in factors]
    matrices = [
        builder.add_reshape(factor.name, (builder.lane_count, size))
        for factor, size in zip(factors, sizes, strict=True)
    ]
    if len(matrices) == 1:
        return VmapValue(builder.add_node("Gemm", lane_weights.name, matrices[0], transA=1), (1, sizes[0]))
    weighted_columns = builder.add_node("Mul", matrices[0], lane_weights.name)
    return VmapValue(builder.add_node("Gemm", weighted_columns, matrices[1], transA=1), tuple(sizes))
