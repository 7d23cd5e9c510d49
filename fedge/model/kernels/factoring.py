"""Makes a gradient graph output the operands of its large gradients, instead of the gradients themselves.

A linear layer's gradient is the product of two thin matrices, and an embedding's has a few non-zero rows.
"""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from fedge.model.graph import Graph, Node, Port
from fedge.model.kernels import SYMBOLIC_BATCH_SIZE, infer_gradient_values
from fedge.model.kernels.shape_inference import ValueInfo
from fedge.model.plan import Plan

_MIN_FACTORED_SIZE = 2**17
# At this batch size, a gradient must have `_MIN_SIZE_RATIO` times as many values as its operands.
_TYPICAL_BATCH_SIZE = 32
_MIN_SIZE_RATIO = 4


class FactoredTensor(NamedTuple):
    """A parameter whose gradient, as a matrix of `shape`, is given by the two graph outputs in `ports`.

    For a "product" they have the shapes (rows, k) and (k, columns). For "rows" they are k row indices, and
    the values of shape (k, columns) that are added to those rows.
    """

    kind: Literal["product", "rows"]
    shape: tuple[int, ...]
    ports: tuple[Port, Port]


def factor_gradients(plan: Plan) -> tuple[Graph, dict[int, FactoredTensor]]:
    """Return the gradient graph, and the tensors whose operands are its last outputs, by layout index."""
    graph = plan.gradient_graph
    assert graph
    values = infer_gradient_values(plan, graph)
    producers = {name: node for node in graph.nodes for name in node.outputs}
    loss_port, *result_ports = graph.outputs
    nodes = list(graph.nodes)
    factored = {}
    for index, (tensor, port) in enumerate(zip(plan.layout.tensors, result_ports, strict=True)):
        if tensor.kind != "parameter" or tensor.size < _MIN_FACTORED_SIZE:
            continue
        try:
            node = producers[port.name]
            while node.operator == "Reshape":
                node = producers[node.inputs[0]]
            match = _match_operands(node, producers, values)
            shape = values.shapes[node.outputs[0]]
        except LookupError:  # A value is an input, or its shape depends on the data.
            continue
        if match and len(shape) == 2 and shape[0] * shape[1] == tensor.size:
            kind, operand_size, operands = match
            if _MIN_SIZE_RATIO * operand_size * _TYPICAL_BATCH_SIZE <= tensor.size * SYMBOLIC_BATCH_SIZE:
                left, right = (
                    _add_output(nodes, f"factor/{index}/{side}", *operand, values)
                    for side, operand in enumerate(operands)
                )
                factored[index] = FactoredTensor(kind, shape, (left, right))
    dense_ports = [port for index, port in enumerate(result_ports) if index not in factored]
    factor_ports = [port for tensor in factored.values() for port in tensor.ports]
    return replace(graph, nodes=tuple(nodes), outputs=(loss_port, *dense_ports, *factor_ports)), factored


def _match_operands(
    node: Node, producers: dict[str, Node], values: ValueInfo
) -> tuple[Literal["product", "rows"], int, list[tuple[str, bool]]] | None:
    """Return the kind of `node`, its operands' total size, and each one's name and need for transposition."""
    shapes, attributes = values.shapes, node.attributes
    if node.operator in ("Gemm", "MatMul") and len(node.inputs) == 2 and attributes.get("alpha", 1) == 1:
        if {len(shapes[name]) for name in node.inputs} != {2}:
            return None
        is_transposed = [bool(attributes.get(key)) for key in ("transA", "transB")]
        size = sum(shapes[name][0] * shapes[name][1] for name in node.inputs)
        return "product", size, list(zip(node.inputs, is_transposed, strict=True))
    if node.operator == "ScatterElements" and attributes == {"axis": 0, "reduction": "add"}:
        zeros, indices = (producers[name] for name in node.inputs[:2])
        if zeros.operator != "Expand" or indices.operator != "Expand" or values.arrays[zeros.inputs[0]].any():
            return None
        count, *row_shape = shapes[node.inputs[2]]
        if shapes[indices.inputs[0]] == (count, 1) and row_shape == [shapes[node.outputs[0]][-1]]:
            return "rows", count * row_shape[0], [(indices.inputs[0], False), (node.inputs[2], False)]
    return None


def _add_output(nodes: list[Node], name: str, source: str, is_transposed: bool, values: ValueInfo) -> Port:
    """Append a node that gives the matrix `source`, or its transpose, the name `name`. Return its port."""
    if is_transposed:
        nodes.append(Node("Transpose", (source,), (name,), {"perm": (1, 0)}))
    else:
        nodes.append(Node("Identity", (source,), (name,)))
    return Port(name, values.dtypes[source], (f"{name}/rows", f"{name}/columns"))
