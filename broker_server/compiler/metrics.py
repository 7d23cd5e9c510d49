"""Compiles a user's metric, and divides its graph at the sums and means over the examples.

Devices run the nodes up to those sums, and the server runs the rest on the fleet's totals. Any function of
sums and means is therefore exact, such as a ratio or a square root. Any other metric is rejected.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from broker_server.compiler import verification
from broker_server.compiler.builder import UnsupportedFeatureError
from broker_server.compiler.dynamic_batch import merge_traces
from broker_server.compiler.example_specs import BatchSize
from broker_server.compiler.loss import load_custom_loss
from broker_server.compiler.module_analysis import AnalyzedModule
from broker_server.compiler.recording import GraphRecorder
from fedge import plugins
from fedge.errors import FedgeError
from fedge.metrics import names
from fedge.metrics.custom import CustomMetricGroup
from fedge.metrics.group import ScoredBatch
from fedge.model.batch import count_rows, get_port_values, map_arrays
from fedge.model.graph import ConstantTensor, Graph, Node, Port, select_constants
from fedge.model.graph_analysis import Shapes, find_dependent_values, infer_dtypes, list_required_nodes
from fedge.model.metric_spec import EXAMPLE_COUNT_PORT, LENGTH_PORT, CustomMetric, MetricSpec
from fedge.model.onnx_session import measure_value_shapes
from fedge.model.plan import Plan
from fedge.model.torch_utils import flatten_tensors

_SUM_OPERATORS = ("ReduceSum", "ReduceMean", "MatMul", "Gemm")
_SIZE_PORTS = (Port(EXAMPLE_COUNT_PORT, "int64", (1,)), Port(LENGTH_PORT, "int64", (1,)))
_OPERATOR_DESCRIPTIONS = {"ReduceMax": "a maximum", "ReduceMin": "a minimum", "TopK": "a sort"}
_PADDING_CAUSE = "it counts padded positions. Mask them, and divide the sum by the mask's sum"
_RELATIVE_TOLERANCE = 1e-3


class _NotSummableError(Exception):
    """The metric is not a function of sums over the examples. The message is the cause."""


def add_custom_metrics(
    plan: Plan, analysis: AnalyzedModule, references: Sequence[str], base_directory: Path
) -> Plan:
    """Return `plan` with the metrics that `references` name, such as "metrics.py:compute_cost".

    Raise FedgeError, naming the metric, if one cannot be compiled or cannot be summed over devices.
    """
    metrics = {}
    for reference in references:
        try:
            metrics[names.remove_directories(reference)] = _compile_metric(
                plan, analysis, reference, base_directory
            )
        except UnsupportedFeatureError as error:
            raise FedgeError(
                f"The metric {reference} cannot be compiled: it uses {error}. "
                "Write it with torch's sums and means over the examples."
            ) from error
        except _NotSummableError as error:
            raise FedgeError(
                f"The metric {reference} cannot be summed exactly over devices: {error}. "
                "A metric must be a function of sums or means over the examples."
            ) from None
    return replace(plan, metrics=MetricSpec(custom=metrics)) if metrics else plan


def _compile_metric(
    plan: Plan, analysis: AnalyzedModule, reference: str, base_directory: Path
) -> CustomMetric:
    function = load_custom_loss(reference, base_directory)
    is_higher_better = getattr(function, "higher_is_better", False)
    if not isinstance(is_higher_better, bool):
        raise FedgeError(f"{reference}.higher_is_better is {is_higher_better!r}. Set it to True or False.")

    def compute_metric(output: Any, target: Any) -> Tensor:
        with plugins.wrap_user_errors(reference):
            result = function(output, dict(target) if isinstance(target, dict) else target)
        example_count = count_rows(target)
        if not isinstance(result, Tensor) or (result.numel() != 1 and result.shape[0] != example_count):
            raise FedgeError(f"{reference} must return a tensor with one number, or one for each example.")
        return result.float().reshape(()) if result.numel() == 1 else result.float().mean()

    with torch.no_grad(), analysis.preserve_state():
        batches = [(x, y) for x, y, _ in verification.sample_batch_and_micro_batches(plan, analysis)]
        with plugins.wrap_user_errors("The model"):
            outputs = [analysis.run_module(x, False) for x, _ in batches]
        # The function may modify its arguments, so the arrays are copied first.
        micro_batches = [
            _convert_batch(*batch, output) for batch, output in zip(batches[1:], outputs[1:], strict=True)
        ]
        x, y = batches[0]
        expected_value = float(compute_metric(outputs[0], analysis.get_target(x, y)))
        if math.isnan(expected_value) and isinstance(y, Tensor) and y.isnan().any():
            unmasked_value = compute_metric(analysis.run_module(x, False), y.nan_to_num(0.5))
            if not unmasked_value.isnan():
                raise FedgeError(
                    f"With data.mask_labels, the metric {reference} must skip the targets that are NaN. "
                    "Use nanmean() or nansum()."
                )

    traces = [
        GraphRecorder(analysis, size, is_training=False).trace_metric(compute_metric, reference)
        for size in analysis.traced_sizes
    ]
    constants: dict[str, ConstantTensor] = {}
    graph = merge_traces(traces, plan, constants)
    sum_names, mean_names, shapes = _find_sums(graph, constants, analysis)
    dtypes = infer_dtypes(graph, constants)
    sum_ports = tuple(Port(name, dtypes[name], shapes[name]) for name in sum_names)
    nodes = [_replace_shape_node(node) for node in graph.nodes]
    sums_graph = _extract_graph(nodes, (*graph.inputs, *_SIZE_PORTS), sum_ports)
    result_graph = _extract_graph(nodes, (*sum_ports, *_SIZE_PORTS), graph.outputs)
    if any(port.name == LENGTH_PORT for port in result_graph.inputs):
        raise _NotSummableError(_PADDING_CAUSE)
    if _scales_by_example_count(sums_graph, shapes):
        raise _NotSummableError("an example's term depends on the batch's size. Divide the sum instead")
    constants = select_constants(constants, sums_graph, result_graph)
    metric = CustomMetric(sums_graph, tuple(mean_names), result_graph, constants, is_higher_better)

    group = CustomMetricGroup(reference, metric, None)
    with np.errstate(all="ignore"):
        sums = np.sum([group.compute_sums(batch) for batch in micro_batches], axis=0)
        example_count = sum(batch.example_count for batch in micro_batches)
        actual_value = group.compute_metrics(sums, example_count)[reference]
    # Random examples can be outside the function's domain.
    if math.isfinite(expected_value) and not math.isclose(
        actual_value, expected_value, rel_tol=_RELATIVE_TOLERANCE, abs_tol=1e-6
    ):
        cause = "an example's term depends on the other examples of its batch"
        raise _NotSummableError(f"{cause}, or on its padding" if analysis.has_varying_length else cause)
    return metric


def _convert_batch(x: Any, y: Any, output: Any) -> ScoredBatch:
    def copy_tensor(tensor: Tensor) -> Any:
        return tensor.numpy().copy()

    ports = map_arrays(copy_tensor, get_port_values(x, y))
    return ScoredBatch(ports, None, list(map(copy_tensor, flatten_tensors(output))), None)


def _measure_shapes(
    graph: Graph, constants: dict[str, ConstantTensor], analysis: AnalyzedModule, size: BatchSize
) -> Shapes:
    """Return the shape of each value of `graph` for a batch of `size`."""
    outputs = flatten_tensors(analysis.create_output(size, is_training=False))
    batch = _convert_batch(*analysis.sample_batch(*size), outputs)
    feed = batch.ports | {f"output{index}": output for index, output in enumerate(batch.outputs)}
    return measure_value_shapes(graph, constants, feed)


def _find_sums(
    graph: Graph, constants: dict[str, ConstantTensor], analysis: AnalyzedModule
) -> tuple[list[str], list[str], Shapes]:
    """Return the values of `graph` that reduce the batch axis, those of them that are means, and the shapes.

    Raise _NotSummableError if such a value is neither a sum nor a mean, or enters a per-example value.
    """
    size, other_size = analysis.traced_sizes[:2]
    shapes, larger_batch_shapes, other_length_shapes = (
        _measure_shapes(graph, constants, analysis, BatchSize(example_count, length))
        for example_count, length in (
            size,
            (2 * size.example_count, size.length),
            (size[0], other_size.length),
        )
    )

    def has_batch_axis(name: str) -> bool:
        return shapes[name] != larger_batch_shapes[name]

    def count_terms(node: Node, shapes: Shapes) -> int:
        return math.prod(shapes.get(node.inputs[0], ())) // max(1, math.prod(shapes[node.outputs[0]]))

    example_values = {port.name for port in graph.inputs if has_batch_axis(port.name)}
    reduced_outputs = {port.name for port in graph.inputs} - example_values
    total_values: set[str] = set()
    sum_names = []
    mean_names = []
    for node in graph.nodes:
        if node.operator == "Shape":
            continue
        name = node.outputs[0]
        if not reduced_outputs.isdisjoint(node.inputs):
            raise _NotSummableError("it uses an output of the model that has no batch axis")
        if not total_values.isdisjoint(node.inputs):
            if has_batch_axis(name) or not example_values.isdisjoint(node.inputs):
                raise _NotSummableError("an example's term depends on a sum or mean of the other examples")
            total_values.update(node.outputs)
            continue
        is_per_example = any(value in shapes and has_batch_axis(value) for value in node.inputs)
        is_mean = node.operator == "ReduceMean"
        if is_mean and count_terms(node, shapes) != count_terms(node, other_length_shapes):
            raise _NotSummableError(_PADDING_CAUSE)
        if has_batch_axis(name):
            if math.prod(larger_batch_shapes[name]) != 2 * math.prod(shapes[name]):
                raise _NotSummableError("it combines different examples, or broadcasts one against another")
            example_values.update(node.outputs)
        elif is_per_example:
            if node.operator not in _SUM_OPERATORS:
                description = _OPERATOR_DESCRIPTIONS.get(node.operator, "a selection")
                raise _NotSummableError(f"it takes {description} over the examples")
            if shapes[name] != other_length_shapes[name]:
                raise _NotSummableError("it has a sum for each position of an axis whose length varies")
            total_values.add(name)
            sum_names.append(name)
            if is_mean:
                mean_names.append(name)
    if not sum_names:
        raise _NotSummableError("its value does not depend on the examples")
    return sum_names, mean_names, shapes


def _scales_by_example_count(sums_graph: Graph, shapes: Shapes) -> bool:
    """Return whether `sums_graph` converts the batch's size to a float, and so uses it outside of shapes."""
    size_values = find_dependent_values(sums_graph.nodes, [EXAMPLE_COUNT_PORT], reads_shapes=True)
    return any(
        node.operator == "Cast" and node.inputs[0] in size_values and not shapes[node.inputs[0]]
        for node in sums_graph.nodes
    )


def _replace_shape_node(node: Node) -> Node:
    """Return `node`, reading a size from its own input and not from x, which the server does not have."""
    if node.operator != "Shape":
        return node
    return Node(
        "Identity", (LENGTH_PORT if "start" in node.attributes else EXAMPLE_COUNT_PORT,), node.outputs
    )


def _extract_graph(nodes: Sequence[Node], inputs: Sequence[Port], outputs: tuple[Port, ...]) -> Graph:
    """Return the graph of those `nodes` and `inputs` that `outputs` depend on."""
    required_nodes, required_names = list_required_nodes(
        nodes, [port.name for port in outputs], [port.name for port in inputs]
    )
    required_inputs = tuple(port for port in inputs if port.name in required_names)
    return Graph(required_inputs, tuple(required_nodes), outputs)
