"""The base class of everything that generates ONNX nodes: the compiler, the exporter and vmap."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from fedge.model.graph import Node

ConstantT = TypeVar("ConstantT")


class NodeBuilder(Generic[ConstantT]):
    """Accumulates nodes in topological order, and gives each output and each constant a unique name.

    The generated names are stored in compiled plans, so changing them changes a plan's digest.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, ConstantT] = {}
        self.producers: dict[str, Node] = {}  # The node that outputs each generated name.

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Append an `operator` node with one output, and return the name of that output."""
        return self.add_multi_output_node(operator, inputs, 1, **attributes)[0]

    def add_multi_output_node(
        self, operator: str, inputs: Sequence[Any], output_count: int, **attributes: Any
    ) -> tuple[str, ...]:
        """Append an `operator` node, and return the names of its `output_count` outputs.

        `inputs` are value names, unless a subclass converts other types. Raise ValueError if `operator`
        is not in `graph.OPERATORS`.
        """
        output_names = self._make_output_names(output_count)
        stored_attributes = {
            name: tuple(value) if isinstance(value, list | tuple) else value
            for name, value in attributes.items()
        }
        node = Node(operator, tuple(inputs), output_names, stored_attributes)
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(output_names, node))
        return output_names

    def register_constant(self, constant: ConstantT) -> str:
        """Store `constant` under a new name, and return that name."""
        name = self._make_constant_name()
        self.constants[name] = constant
        return name

    def _make_output_names(self, output_count: int) -> tuple[str, ...]:
        return tuple(f"v{len(self.producers) + index}" for index in range(output_count))

    def _make_constant_name(self) -> str:
        return f"c{len(self.constants)}"
