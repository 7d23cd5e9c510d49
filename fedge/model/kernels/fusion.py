"""Fuses elementwise nodes, and the sums of their results, into kernels that make one pass over memory.

A value is a sink if it must be in memory: it is a sum or a graph output, or its consumer cannot be fused with
it. In graph order, each sink starts a group with the nodes that it needs, and with the other sinks that read
the same tensors and are ready. Any other value that a later group needs is recomputed there if that is cheap,
which keeps it out of memory between the forward and the backward pass.
"""

from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from fedge.model.graph import ELEMENT_TYPES, Graph, Node
from fedge.model.kernels.program import REDUCTION_OPERATORS, encode_group, get_operands, is_encodable
from fedge.model.kernels.shape_inference import ValueInfo

_MAX_GROUP_SIZE = 64  # A group stops growing at this many nodes, so that its registers fit the L1 cache.
_MAX_RECOMPUTED_NODES = 6
_EXPENSIVE_OPERATORS = ("Erf", "Exp", "Sigmoid", "Sqrt", "Tanh")


def fuse_elementwise_nodes(
    graph: Graph, values: ValueInfo, candidates: Collection[str], thread_count: int
) -> tuple[Node, ...]:
    """Return the nodes of `graph`, with kernels for those whose outputs are among `candidates`."""
    fuser = _Fuser(graph, values, candidates)
    nodes: list[Node] = []
    for node in graph.nodes:
        if fuser.fusable_nodes.keys().isdisjoint(node.outputs):
            nodes.append(node)
            fuser.available_values.update(node.outputs)
        elif node.outputs[0] in fuser.sinks and node.outputs[0] not in fuser.available_values:
            nodes += fuser.emit_group(node.outputs[0], thread_count)
    return tuple(nodes)


class _Fuser:
    """The state of the pass. A fusable node is identified by the name of its only output."""

    def __init__(self, graph: Graph, values: ValueInfo, candidates: Collection[str]) -> None:
        self._values = values
        self.fusable_nodes: dict[str, Node] = {}
        self.sinks = {port.name for port in graph.outputs}
        self._consumers: dict[str, list[str]] = defaultdict(list)  # Those that can be fused with a value.
        self._visited_nodes: set[str] = set()  # Those that have been in a group.
        self._indices = {name: index for index, node in enumerate(graph.nodes) for name in node.outputs}
        self.available_values = {name for node in graph.nodes for name in node.inputs} - self._indices.keys()
        for node in reversed(graph.nodes):
            name = node.outputs[0]
            is_fusable = name in candidates and is_encodable(node, values)
            if not is_fusable or (self._is_bool(name) and name in self.sinks):  # Kernels output only floats.
                self.sinks.update(node.inputs)
                continue
            self.fusable_nodes[name] = node
            if node.operator in REDUCTION_OPERATORS:
                self.sinks.add(name)
            for operand in get_operands(node):
                if values.shapes[operand] == self._get_loop_shape(name):
                    self._consumers[operand].append(name)
                else:
                    self.sinks.add(operand)

    def emit_group(self, sink: str, thread_count: int) -> list[Node]:
        """Return the nodes that compute `sink`, and any other values that are cheaper to compute with it."""
        group = self._find_ancestors(sink, self._get_loop_shape(sink))
        assert group is not None  # Every earlier sink is available.
        self._add_ready_sinks(group, self._get_loop_shape(sink))
        names = sorted(group, key=self._indices.__getitem__)
        self._visited_nodes |= group
        outputs = self._select_outputs(names)
        nodes = [self.fusable_nodes[name] for name in names]
        if len(nodes) == 1 and nodes[0].operator not in (*REDUCTION_OPERATORS, "Sigmoid", "Where"):
            return nodes
        kernel = encode_group(nodes, outputs, self._values, thread_count)
        casts = {
            name: Node("Cast", (name,), (f"{sink}/float/{name}",), {"to": ELEMENT_TYPES["float32"]})
            for name in kernel.inputs
            if self._is_bool(name)
        }
        inputs = tuple(casts[name].outputs[0] if name in casts else name for name in kernel.inputs)
        return [*casts.values(), replace(kernel, inputs=inputs)]

    def _is_bool(self, name: str) -> bool:
        return self._values.dtypes[name] == "bool"

    def _get_loop_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape over which the fusable node `name` iterates."""
        node = self.fusable_nodes[name]
        return self._values.shapes[node.inputs[0] if node.operator in REDUCTION_OPERATORS else name]

    def _find_ancestors(self, root: str, loop_shape: tuple[int, ...]) -> set[str] | None:
        """Return the nodes that compute `root` from available values, or None if they cannot be one group."""
        ancestors = {root}
        pending_names = [root]
        while pending_names:
            for name in get_operands(self.fusable_nodes[pending_names.pop()]):
                if name in self.available_values or name in ancestors:
                    continue
                node = self.fusable_nodes.get(name)
                if (
                    not node
                    or node.operator in REDUCTION_OPERATORS
                    or self._values.shapes[name] != loop_shape
                ):
                    return None
                ancestors.add(name)
                pending_names.append(name)
        return ancestors

    def _list_full_size_inputs(self, group: set[str], loop_shape: tuple[int, ...]) -> list[str]:
        """Return the values outside `group` that it reads without broadcasting."""
        operands = {name for member in group for name in get_operands(self.fusable_nodes[member])} - group
        return sorted(name for name in operands if self._values.shapes[name] == loop_shape)

    def _add_ready_sinks(self, group: set[str], loop_shape: tuple[int, ...]) -> None:
        """Add to `group` the sinks downstream of its nodes and inputs that can be computed now."""
        pending_names = [*sorted(group), *self._list_full_size_inputs(group, loop_shape)]
        seen_names = set(pending_names)
        while pending_names and len(group) < _MAX_GROUP_SIZE:
            for name in self._consumers[pending_names.pop()]:
                if (
                    name in seen_names
                    or name in self.available_values
                    or self._get_loop_shape(name) != loop_shape
                ):
                    continue
                seen_names.add(name)
                if ancestors := self._find_ancestors(name, loop_shape):
                    pending_names.append(name)
                    if name in self.sinks:
                        group |= ancestors

    def _select_outputs(self, names: list[str]) -> set[str]:
        """Return the values of the group `names` that go to memory, and mark them as available."""
        needed_later: set[str] = set()
        for name in reversed(names):
            if any(
                consumer not in self._visited_nodes or (consumer in needed_later and self._is_bool(consumer))
                for consumer in self._consumers[name]
            ):
                needed_later.add(name)
        for name in names:
            if name in self.sinks or (name in needed_later and not self._is_recomputable(name)):
                self.available_values.add(name)
        return self.available_values.intersection(names)

    def _is_recomputable(self, name: str) -> bool:
        """Return whether computing `name` again reads no more memory than storing it, and is cheap."""
        loop_shape = self._get_loop_shape(name)
        ancestors = self._find_ancestors(name, loop_shape) or set()
        return self._is_bool(name) or (
            len(ancestors) <= _MAX_RECOMPUTED_NODES
            and len(self._list_full_size_inputs(ancestors, loop_shape)) <= 1
            and all(self.fusable_nodes[other].operator not in _EXPENSIVE_OPERATORS for other in ancestors)
        )
