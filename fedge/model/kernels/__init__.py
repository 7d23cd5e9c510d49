"""Rewrites a plan's gradient graph to use the kernels of `fedge._core`, before a session is opened for it.

The plan itself contains only standard operators and hints. `fusion` merges elementwise operators and sums
into single nodes, and each hint becomes a call of its kernel. `inference` rewrites a frozen prefix.
"""

import sys

from msgspec.structs import replace

from fedge.model.graph import CONV_HINT, HINTS, LSTM_HINT, Graph, KernelNode, Node, replace_hints
from fedge.model.graph_analysis import Shapes, find_dependent_values, list_required_nodes
from fedge.model.kernels.fusion import fuse_elementwise_nodes
from fedge.model.kernels.shape_inference import ValueInfo, infer_values
from fedge.model.plan import Plan

# Shapes are inferred at this batch size. It is a large prime, so that no fixed size equals it by chance.
SYMBOLIC_BATCH_SIZE = 1009
_HINTED_KERNELS = {CONV_HINT: 1, LSTM_HINT: 2}
# The sizes that are valid, but reach the kernels' MAX_PARAMETER. Only a 32-bit system has any, from 32,768.
_UNSUPPORTED_SIZES = range(1 << sys.maxsize.bit_length() // 2, 2**31)


def optimize_gradient_graph(plan: Plan, thread_count: int, graph: Graph | None = None) -> Graph:
    """Return an equivalent of `graph` whose kernels use up to `thread_count` threads.

    `graph` is `plan.gradient_graph` by default, or that graph with other outputs.
    """
    graph = graph or plan.gradient_graph
    assert graph
    nodes = [
        replacement
        for node in graph.nodes
        for replacement in (_resolve_hint(node, thread_count) if node.operator in HINTS else [node])
    ]
    values = infer_gradient_values(plan, graph)
    graph = _replace_nodes(graph, nodes)
    # onnxruntime has its own fusions for the frozen layers, which depend on the examples alone.
    sources = [port.name for port in graph.inputs if port.name not in plan.port_specs]
    candidates = find_dependent_values(graph.nodes, sources, reads_shapes=False)
    return _order_output_nodes(
        replace(graph, nodes=fuse_elementwise_nodes(graph, values, candidates, thread_count))
    )


def infer_gradient_values(plan: Plan, graph: Graph) -> ValueInfo:
    """Return what is known about the values of the gradient `graph`, at `SYMBOLIC_BATCH_SIZE`."""
    return infer_values(graph, plan.constants, _get_input_shapes(plan))


def remove_hints(graph: Graph) -> Graph:
    """Return `graph` with standard operators only."""
    return _replace_nodes(graph, list(replace_hints(graph.nodes)))


def _replace_nodes(graph: Graph, nodes: list[Node]) -> Graph:
    """Return `graph` with those of `nodes` that its outputs depend on."""
    return replace(graph, nodes=tuple(list_required_nodes(nodes, (port.name for port in graph.outputs))[0]))


def _resolve_hint(hint: Node, thread_count: int) -> list[Node]:
    """Return the call of the kernel for `hint`, or its standard operators if a size is too large for that."""
    parameters = hint.attributes.get("parameters")
    parameters = parameters if isinstance(parameters, tuple) else ()
    if any(size in _UNSUPPORTED_SIZES for size in parameters):
        return list(replace_hints([hint]))
    code = (_HINTED_KERNELS[hint.operator], thread_count, *parameters)
    return [KernelNode("Kernel", hint.inputs[len(hint.outputs) :], hint.outputs, {"code": code})]


def _get_input_shapes(plan: Plan) -> Shapes:
    """Return the shape of each input of the gradient graph, for a batch of the maximum length."""
    assert plan.gradient_graph
    shapes = {
        port.name: tuple(size for size in port.shape if isinstance(size, int))
        for port in plan.gradient_graph.inputs
    }
    shapes |= {name: (SYMBOLIC_BATCH_SIZE, *spec.shape) for name, spec in plan.port_specs.items()}
    for random_input in plan.random_inputs:
        size = plan.count_random_values(random_input, SYMBOLIC_BATCH_SIZE, plan.max_length)
        shapes[random_input.name] = (size,)
    return shapes


def _order_output_nodes(graph: Graph) -> Graph:
    """Return `graph` with each output as an extra input of the next kernel, which ignores its value.

    onnxruntime otherwise defers the weight gradients, whose operands then stay in memory until the end.
    """
    output_names = {port.name for port in graph.outputs}
    pending_names: list[str] = []
    nodes = []
    for node in graph.nodes:
        if isinstance(node, KernelNode):
            node = replace(node, inputs=(*node.inputs, *pending_names))
            pending_names.clear()
        pending_names += [name for name in node.outputs if name in output_names]
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
