"""The working memory of a model with frozen layers, whose backward pass keeps few of its activations."""

import math

import numpy as np
from msgspec.structs import replace

from broker_server.compiler.frozen.boundary import sample_feed
from fedge.features.extractor import build_head_plan
from fedge.model.frozen_weights import MIN_BLOB_BYTES
from fedge.model.graph import Graph
from fedge.model.graph_analysis import Shapes
from fedge.model.kernels import optimize_gradient_graph
from fedge.model.onnx_session import measure_value_shapes
from fedge.model.plan import Plan
from fedge.model.plan_spec import get_input_name

_SAFETY_FACTOR = 2  # onnxruntime runs the nodes in another order, and its arena fragments.


def tighten_memory_estimates(plan: Plan) -> Plan:
    """Return `plan` with the `example_bytes` of its head, or its own if it is large."""
    if prefix := plan.frozen_prefix:
        example_bytes = _measure_example_bytes(build_head_plan(plan, prefix))
        return replace(plan, frozen_prefix=replace(prefix, example_bytes=example_bytes))
    frozen_sizes = (
        tensor.nbytes for name, tensor in plan.constants.items() if name.startswith(get_input_name(""))
    )
    if plan.gradient_graph and sum(frozen_sizes) >= MIN_BLOB_BYTES:
        return replace(plan, example_bytes=_measure_example_bytes(plan))
    if plan.gradient_graph and not plan.is_separable and plan.allocation == "arena":
        # Such a batch cannot be split, so an overestimate would make devices decline the job.
        return replace(plan, example_bytes=_measure_example_bytes(plan, optimize_gradient_graph(plan, 1)))
    return plan


def _measure_example_bytes(plan: Plan, graph: Graph | None = None) -> int:
    """Return the memory that one more example of the maximum length adds to the gradient graph or `graph`."""
    assert plan.gradient_graph
    shapes = []
    for batch_size in (2, 3):
        feed = sample_feed(plan, [plan.max_length] * batch_size, plan.max_length)
        x = {name: feed[f"x/{name}"] for name in plan.named_inputs} if plan.named_inputs else feed["x"]
        feed |= plan.draw_random_inputs(x, np.random.default_rng(0))
        feed |= plan.build_feed(np.zeros(plan.layout.size, np.float32)) | {"scale": np.ones((), np.float32)}
        shapes.append(measure_value_shapes(plan.gradient_graph, plan.constants, feed))
    peak_size = _count_peak_elements(graph or plan.gradient_graph, *shapes)
    return min(plan.example_bytes, 4 * _SAFETY_FACTOR * peak_size)


def _count_peak_elements(graph: Graph, smaller_shapes: Shapes, larger_shapes: Shapes) -> int:
    """Return the largest growth, between the two batch sizes, of the values that are live at one time."""
    sizes = {
        name: math.prod(larger_shapes[name]) - math.prod(shape) for name, shape in smaller_shapes.items()
    }
    live_values: set[str] = set()
    live_size = peak_size = 0
    for node in reversed(graph.nodes):
        new_values = {*node.inputs, *node.outputs} - live_values
        live_size += sum(sizes.get(name, 0) for name in new_values)
        peak_size = max(peak_size, live_size)
        live_size -= sum(sizes.get(name, 0) for name in node.outputs)
        live_values |= new_values
    return peak_size
