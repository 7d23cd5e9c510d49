"""Queries on a merged `Graph`: structural identity, types, shapes and subgraphs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from fedge.model.graph import ELEMENT_TYPES, ConstantTensor, Graph, Node

Shapes: TypeAlias = dict[str, tuple[int, ...]]

MATRIX_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_BOOL_OPERATORS = ("And", "Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual")
_INT64_OPERATORS = ("ArgMax", "ArgMin", "Shape")
_OPERATORS_WITH_INDICES = ("MaxPool", "TopK")
_DTYPES_BY_ELEMENT_TYPE: dict[object, str] = {number: name for name, number in ELEMENT_TYPES.items()}


def canonicalize_graphs(graphs: Sequence[Graph]) -> list[Graph]:
    """Rename the values of `graphs`, so that equal names mean equal expressions (value numbering)."""
    numbers: dict[object, int] = {}
    renamed_graphs = []
    for graph in graphs:
        new_names: dict[str, str] = {}
        nodes: dict[int, Node] = {}
        for node in graph.nodes:
            inputs = tuple(new_names.get(name, name) for name in node.inputs)
            expression = (node.operator, inputs, len(node.outputs), *sorted(node.attributes.items()))
            number = numbers.setdefault(expression, len(numbers))
            outputs = tuple(f"n{number}_{index}" for index in range(len(node.outputs)))
            new_names.update(zip(node.outputs, outputs, strict=True))
            nodes[number] = Node(node.operator, inputs, outputs, node.attributes)
        output_nodes = [Node("Identity", (new_names[port.name],), (port.name,)) for port in graph.outputs]
        renamed_graphs.append(Graph(graph.inputs, (*nodes.values(), *output_nodes), graph.outputs))
    return renamed_graphs


def list_required_nodes(
    nodes: Sequence[Node], outputs: Iterable[str], inputs: Collection[str] = ()
) -> tuple[list[Node], set[str]]:
    """Return the `nodes` that compute `outputs` from `inputs`, and all values that are read or output."""
    required_names = set(outputs)
    required_nodes = []
    for node in reversed(nodes):
        if any(name in required_names and name not in inputs for name in node.outputs):
            required_names.update(node.inputs)
            # The unused outputs of a node must not redefine an input.
            outputs = tuple(f"{name}/unused" if name in inputs else name for name in node.outputs)
            required_nodes.append(replace(node, outputs=outputs))
    return required_nodes[::-1], required_names


def find_dependent_values(nodes: Sequence[Node], sources: Iterable[str], reads_shapes: bool) -> set[str]:
    """Return `sources` and the values that depend on their elements or, if `reads_shapes`, their shapes."""
    names = set(sources)
    for node in nodes:
        if (reads_shapes or node.operator != "Shape") and not names.isdisjoint(node.inputs):
            names.update(node.outputs)
    return names


def infer_dtypes(graph: Graph, constants: Mapping[str, ConstantTensor]) -> dict[str, str]:
    """Return the dtype of each value of `graph`."""
    dtypes = {name: constant.dtype for name, constant in constants.items()}
    dtypes |= {port.name: port.dtype for port in graph.inputs}
    for node in graph.nodes:
        if node.operator == "Cast":
            dtype = _DTYPES_BY_ELEMENT_TYPE[node.attributes["to"]]
        elif node.operator in _BOOL_OPERATORS:
            dtype = "bool"
        elif node.operator in _INT64_OPERATORS:
            dtype = "int64"
        else:
            dtype = dtypes[node.inputs[1 if node.operator == "Where" else 0]]
        dtypes.update(dict.fromkeys(node.outputs, dtype))
        if node.operator in _OPERATORS_WITH_INDICES:
            dtypes.update(dict.fromkeys(node.outputs[1:], "int64"))
    return dtypes
