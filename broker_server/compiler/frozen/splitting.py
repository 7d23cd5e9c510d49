"""Splits a plan's graphs into a frozen prefix, whose output a device caches, and a trainable head."""

import logging
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from broker_server.compiler.frozen.boundary import BoundaryAnalysis, sample_feed
from broker_server.compiler.frozen.optimization import optimize_prefix
from fedge.errors import FedgeError
from fedge.features.extractor import FeatureExtractor
from fedge.model.batch import NamedArrays
from fedge.model.frozen_prefix import FrozenPrefix
from fedge.model.graph import ELEMENT_TYPES, ConstantTensor, Graph, Node, Port
from fedge.model.graph_analysis import (
    MATRIX_OPERATORS,
    canonicalize_graphs,
    list_required_nodes,
)
from fedge.model.onnx_session import run_graph
from fedge.model.plan import Plan
from fedge.model.plan_spec import get_input_name

_MAX_SEGMENT_BYTES = 6 * 2**20  # A segment ends before the layer that would exceed this size of weights.
_LIVE_ACTIVATION_COUNT = 4  # The prefix's working memory, in multiples of its largest value.
_RELATIVE_TOLERANCE = 1e-4
_FEATURES = "features"

log = logging.getLogger(__name__)


def add_frozen_prefix(plan: Plan) -> Plan:
    """Return `plan` with a verified `frozen_prefix`, or unchanged if it has none that is worth a cache."""
    has_frozen_tensors = any(name.startswith(get_input_name("")) for name in plan.constants)
    # The head sees neither the original x nor a batch's length.
    has_fixed_targets = plan.y and not any(
        spec.batch_length_axis for name, spec in plan.port_specs.items() if name[0] == "y"
    )
    if not (has_frozen_tensors and has_fixed_targets):
        return plan
    if not (plan.gradient_graph and plan.evaluation_graph and plan.inference_graph):
        return plan
    graphs = canonicalize_graphs([plan.gradient_graph, plan.evaluation_graph, plan.inference_graph])
    analysis = BoundaryAnalysis(plan, graphs)
    try:
        if features := analysis.find_features():
            return _PlanSplitter(plan, analysis, features).split_plan(graphs)
    except FedgeError as error:
        log.info("The output of the frozen layers is not cached. %s", error)
    return plan


class _PlanSplitter:
    """Builds the graphs on both sides of `features`, which are concatenated into one float32 row."""

    def __init__(self, plan: Plan, analysis: BoundaryAnalysis, features: list[str]) -> None:
        self._plan = plan
        self._analysis = analysis
        self._features = features
        self._feature_count = analysis.count_elements(features)
        self._constants = dict(plan.constants)

    def split_plan(self, graphs: Sequence[Graph]) -> Plan:
        """Return the plan with a prefix. Raise FedgeError if features depend on the rest of their batch."""
        analysis = self._analysis
        prefix_nodes, prefix_values = list_required_nodes(
            [*analysis.nodes, *self._build_packing_nodes()], [_FEATURES]
        )
        nodes, constants = optimize_prefix(
            prefix_nodes, self._constants, analysis.variable_values, analysis.shapes
        )
        self._constants |= constants
        gradient_graph, evaluation_graph, inference_graph = map(self._build_head_graph, graphs)
        activation_sizes = [analysis.count_elements([name]) for name in prefix_values & analysis.data_values]
        prefix = FrozenPrefix(
            segments=self._build_segments(list_required_nodes(nodes, [_FEATURES])[0]),
            feature_count=self._feature_count,
            working_bytes=4 * _LIVE_ACTIVATION_COUNT * max(activation_sizes),
            gradient_graph=gradient_graph,
            evaluation_graph=evaluation_graph,
            inference_graph=inference_graph,
            example_bytes=self._plan.example_bytes,
        )
        plan = replace(self._plan, constants=self._constants, frozen_prefix=prefix)
        self._verify_prefix(plan, prefix_nodes)
        return plan

    def _build_packing_nodes(self) -> list[Node]:
        nodes = []
        for name in self._features:
            row_shape = self._add_integers(-1, self._analysis.count_elements([name]))
            nodes.append(Node("Cast", (name,), (f"{name}/float",), {"to": ELEMENT_TYPES["float32"]}))
            nodes.append(Node("Reshape", (f"{name}/float", row_shape), (f"{name}/row",)))
        rows = tuple(f"{name}/row" for name in self._features)
        return [*nodes, Node("Concat", rows, (_FEATURES,), {"axis": 1})]

    def _build_head_graph(self, graph: Graph) -> Graph:
        """Return the part of `graph` after the features, whose input x is their concatenation."""
        analysis = self._analysis
        output_names = [port.name for port in graph.outputs]
        nodes = [analysis.redirect_batch_size(node) for node in graph.nodes]
        # The model's own x may be one of the features.
        new_names = {name: f"{name}/feature" for name in self._features} | {_FEATURES: "x"}
        head_nodes = [
            replace(node, inputs=tuple(new_names.get(name, name) for name in node.inputs))
            for node in list_required_nodes(nodes, output_names, self._features)[0]
        ]
        unpacking_nodes = []
        start = 0
        for name in self._features:
            row = "x"
            stop = start + analysis.count_elements([name])
            if len(self._features) > 1:
                row = f"{name}/row"
                bounds = (self._add_integers(value) for value in (start, stop, 1))
                unpacking_nodes.append(Node("Slice", ("x", *bounds), (row,)))
            shape = self._add_integers(-1, *analysis.shapes[name][1:])
            element_type = ELEMENT_TYPES[analysis.dtypes[name]]
            unpacking_nodes.append(Node("Reshape", (row, shape), (f"{name}/float",)))
            unpacking_nodes.append(Node("Cast", (f"{name}/float",), (new_names[name],), {"to": element_type}))
            start = stop
        other_inputs = (port for port in graph.inputs if port.name not in analysis.input_names)
        inputs = (Port("x", "float32", ("batch", self._feature_count)), *other_inputs)
        return Graph(inputs, _remove_copies([*unpacking_nodes, *head_nodes], output_names), graph.outputs)

    def _build_segments(self, nodes: list[Node]) -> tuple[Graph, ...]:
        """Partition the prefix's `nodes`. Each segment computes the constant expressions that it reads."""
        analysis = self._analysis
        bounds = [0]
        segment_bytes = 0
        for index, node in enumerate(nodes):
            if node.operator in (*MATRIX_OPERATORS, "Gather") and node.outputs[0] in analysis.data_values:
                sources = list_required_nodes(nodes[:index], node.inputs, analysis.variable_values)[1]
                weight_bytes = sum(self._constants[name].nbytes for name in sources & self._constants.keys())
                if segment_bytes and segment_bytes + weight_bytes > _MAX_SEGMENT_BYTES:
                    bounds.append(index)
                    segment_bytes = 0
                segment_bytes += weight_bytes
        segments: list[Graph] = []
        outputs = [Port(_FEATURES, "float32", (1, self._feature_count))]
        pending_values: set[str] = set()  # Later segments read these.
        for start, stop in reversed(list(pairwise([*bounds, len(nodes)]))):
            available_values = {
                name for node in nodes[:start] for name in node.outputs
            } & analysis.data_values
            available_values.update(analysis.input_names)
            if segments:
                outputs = self._describe_ports(pending_values - available_values)
            segment_nodes, sources = list_required_nodes(
                nodes[:stop], (port.name for port in outputs), available_values
            )
            inputs = self._describe_ports(sources & available_values)
            pending_values = (pending_values | sources) & available_values
            segments.append(Graph(tuple(inputs), tuple(segment_nodes), tuple(outputs)))
        return tuple(segment for segment in reversed(segments) if segment.outputs)

    def _describe_ports(self, names: set[str]) -> list[Port]:
        """Return ports for the values `names` at a batch size of 1."""
        analysis = self._analysis
        ports = []
        for name in sorted(names):
            size_pairs = enumerate(zip(analysis.shapes[name], analysis.short_shapes[name], strict=True))
            shape = tuple(size if size == short else f"{name}_{axis}" for axis, (size, short) in size_pairs)
            ports.append(Port(name, analysis.dtypes[name], shape))
        return ports

    def _verify_prefix(self, plan: Plan, original_nodes: list[Node]) -> None:
        """Compare the features of single examples with those that `original_nodes` give for their batch."""
        assert plan.inference_graph
        analysis = self._analysis
        lengths = [max(analysis.short_length, plan.max_length // 2), plan.max_length]
        feed = sample_feed(plan, lengths, plan.max_length)
        inputs = tuple(port for port in plan.inference_graph.inputs if port.name in analysis.input_names)
        output = Port(_FEATURES, "float32", ("batch", self._feature_count))
        (expected,) = run_graph(Graph(inputs, tuple(original_nodes), (output,)), plan.constants, feed)
        x = (
            NamedArrays({name: feed[f"x/{name}"] for name in plan.named_inputs})
            if plan.named_inputs
            else feed["x"]
        )
        extractor = FeatureExtractor(plan)
        actual = np.stack([extractor.compute_features(x, row) for row in range(len(lengths))])
        boundaries = np.cumsum([analysis.count_elements([name]) for name in self._features[:-1]], dtype=int)
        for actual_part, expected_part in zip(
            np.split(actual, boundaries, axis=1),
            np.split(expected.astype(float), boundaries, axis=1),
            strict=True,
        ):
            if not np.linalg.norm(actual_part - expected_part) <= _RELATIVE_TOLERANCE * np.linalg.norm(
                expected_part
            ):
                raise FedgeError("It depends on the other examples of a batch, or on their padding.")

    def _add_integers(self, *values: int) -> str:
        name = f"integers/{values}"
        self._constants[name] = ConstantTensor.from_numpy(np.array(values, np.int64))
        return name


def _remove_copies(nodes: list[Node], output_names: list[str]) -> tuple[Node, ...]:
    """Return the `nodes` that `output_names` need, with each output's Identity merged into its producer."""
    nodes = list_required_nodes(nodes, output_names)[0]
    produced_values = {name for node in nodes for name in node.outputs}
    new_names = {
        node.inputs[0]: node.outputs[0]
        for node in nodes
        if node.operator == "Identity" and node.inputs[0] in produced_values
    }

    def rename_values(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(new_names.get(name, name) for name in names)

    renamed_nodes = (
        replace(node, inputs=rename_values(node.inputs), outputs=rename_values(node.outputs))
        for node in nodes
    )
    return tuple(node for node in renamed_nodes if node.inputs != node.outputs)
