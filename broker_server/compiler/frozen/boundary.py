"""Finds the features: the values at which a plan's graphs are split into a frozen prefix and a head.

A value belongs to the prefix only if training and evaluation compute it by the same expression, from x and
constants alone. That excludes everything after dropout, BatchNorm in training mode or a trainable layer.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge.model.batch import MASK_NAME
from fedge.model.graph import Graph, Node
from fedge.model.graph_analysis import (
    MATRIX_OPERATORS,
    Shapes,
    find_dependent_values,
    infer_dtypes,
    list_required_nodes,
)
from fedge.model.input_spec import TensorSpec
from fedge.model.onnx_session import measure_value_shapes
from fedge.model.plan import Plan

_MAX_EXACT_INTEGER = 2**24  # Features are stored as float32.
# The prefix is worth a cache if it has this many multiply-adds in total, for each feature that is read from
# disk, and as a fraction of the forward pass.
_MIN_PREFIX_COST = 2**16
_MIN_COST_PER_FEATURE = 20
_MIN_COST_FRACTION = 0.2


def sample_feed(plan: Plan, lengths: Sequence[int], padded_length: int) -> dict[str, NDArray[Any]]:
    """Return random values of the plan's x and y, with one example for each of `lengths`."""
    rng = np.random.default_rng(0)
    feed = {}
    for name, spec in plan.port_specs.items():
        examples = []
        for length in lengths:
            values = spec.clamp_values(rng.random((1, *spec.shape)) * _get_range(spec))
            values = np.ones_like(values) if name == f"x/{MASK_NAME}" else values
            examples.append(spec.resize_length(spec.resize_length(values, length), padded_length))
        feed[name] = np.concatenate(examples).astype(spec.dtype)
    return feed


def _get_range(spec: TensorSpec) -> NDArray[Any] | int:
    """Return the upper bound of random values for `spec`."""
    return 1 if spec.max_values is None else np.abs(spec.max_values.to_numpy())


class BoundaryAnalysis:
    """The frozen values of a plan's canonical `graphs`, of which the last is the inference graph."""

    def __init__(self, plan: Plan, graphs: Sequence[Graph]) -> None:
        self._plan = plan
        self._graphs = graphs
        self.nodes = graphs[-1].nodes
        self.input_names = [name for name in plan.port_specs if name[0] == "x"]
        self.dtypes = infer_dtypes(graphs[-1], plan.constants)
        self.data_values = find_dependent_values(self.nodes, self.input_names, reads_shapes=False)
        self.variable_values = find_dependent_values(self.nodes, self.input_names, reads_shapes=True)
        self.short_length = plan.min_length or 1
        other_inputs = [port.name for port in graphs[-1].inputs if port.name not in self.input_names]
        random_values = [node.outputs[0] for node in self.nodes if node.operator.startswith("Random")]
        common_values = set.intersection(
            *({name for node in graph.nodes for name in node.outputs} for graph in graphs)
        )
        self._frozen_values = (common_values | set(self.input_names)) & self.data_values
        self._frozen_values -= find_dependent_values(self.nodes, other_inputs + random_values, True)
        self.shapes: Shapes = {}  # For one example of the maximum length.
        self.short_shapes: Shapes = {}  # For one example of the minimum length.

    def find_features(self) -> list[str]:
        """Return the names of the features, or none if the plan has no prefix that is worth a cache."""
        if not any(self._is_frozen_product(node) for node in self.nodes):
            return []
        candidates = self._find_candidates()
        required_values: set[str] = set()
        for graph in self._graphs:
            nodes = [self.redirect_batch_size(node) for node in graph.nodes]
            required_values |= list_required_nodes(nodes, (port.name for port in graph.outputs), candidates)[
                1
            ]
        if any(name in required_values and name not in candidates for name in self.input_names):
            return []
        features = self._shrink_features(required_values & candidates, candidates)
        prefix_cost = self._count_multiply_adds(list_required_nodes(self.nodes, features)[0])
        min_cost = max(
            _MIN_PREFIX_COST,
            _MIN_COST_PER_FEATURE * self.count_elements(features),
            _MIN_COST_FRACTION * self._count_multiply_adds(self.nodes),
        )
        return sorted(features) if prefix_cost >= min_cost else []

    def redirect_batch_size(self, node: Node) -> Node:
        """Return `node`, but reading the value "features" if it reads the batch size from an input."""
        if node.operator == "Shape" and node.inputs[0] in self.input_names and node.attributes == {"end": 1}:
            return Node("Shape", ("features",), node.outputs, node.attributes)
        return node

    def count_elements(self, names: Sequence[str] | set[str]) -> int:
        """Return the total size of the values `names` for one example."""
        return sum(math.prod(self.shapes[name]) for name in names)

    def _is_frozen_product(self, node: Node) -> bool:
        return node.operator in MATRIX_OPERATORS and node.outputs[0] in self._frozen_values

    def _find_candidates(self) -> set[str]:
        """Return the frozen values that have one row of a fixed shape for each example."""
        plan = self._plan
        self.shapes = self._measure_shapes(1, plan.max_length)
        self.short_shapes = self._measure_shapes(1, self.short_length) if plan.max_length else self.shapes
        pair_shapes = self._measure_shapes(2, plan.max_length)
        # A value whose size is not proportional to the batch size, such as x.max(), mixes the examples.
        mixed_values = [
            name
            for name in self._frozen_values
            if math.prod(pair_shapes[name]) != 2 * math.prod(self.shapes[name])
        ]
        return {
            name
            for name in self._frozen_values - find_dependent_values(self.nodes, mixed_values, False)
            if self.shapes[name] == self.short_shapes[name] == (1, *pair_shapes[name][1:])
            and all(self.shapes[name])
            and self._is_exact_in_float32(name)
        }

    def _measure_shapes(self, batch_size: int, length: int) -> Shapes:
        plan = self._plan
        feed = sample_feed(plan, [length] * batch_size, length)
        feed |= plan.build_feed(np.zeros(plan.layout.size, np.float32))
        shapes = {name: constant.shape for name, constant in plan.constants.items()}
        return shapes | measure_value_shapes(self._graphs[-1], plan.constants, feed)

    def _is_exact_in_float32(self, name: str) -> bool:
        spec = self._plan.port_specs.get(name)
        if spec and spec.max_values is not None:
            bounds = spec.max_values.to_numpy()
            if ((bounds >= 0) & (bounds <= _MAX_EXACT_INTEGER)).all():
                return True
        return self.dtypes[name] in ("float32", "bool") or name == f"x/{MASK_NAME}"

    def _shrink_features(self, features: set[str], candidates: set[str]) -> set[str]:
        """Move each cheap node to the head if its inputs take less space than its output."""
        for node in reversed(self.nodes):
            if node.operator in MATRIX_OPERATORS or len(node.outputs) > 1 or node.outputs[0] not in features:
                continue
            operands = self.variable_values.intersection(node.inputs)
            is_smaller = self.count_elements(operands - features) < self.count_elements(node.outputs)
            if operands <= candidates and is_smaller:
                features = (features | operands) - {node.outputs[0]}
        return features

    def _count_multiply_adds(self, nodes: Sequence[Node]) -> int:
        """Return the multiply-adds of the convolutions and matrix products in `nodes`, for one example."""
        total = 0
        for node in nodes:
            if node.operator in MATRIX_OPERATORS and node.outputs[0] in self.data_values:
                left, right = (self.shapes[name] for name in node.inputs[:2])
                inner_size = left[0] if node.attributes.get("transA") else left[-1]
                if node.operator.startswith("Conv"):
                    inner_size = math.prod(right[1:])
                total += inner_size * self.count_elements(node.outputs)
        return total
