"""A builder for vectorized graphs, in which each example is one index, or lane, of an added vmap axis.

The vmap axis is last wherever possible, so that every lane goes through the same SIMD instructions and is
rounded identically. Otherwise an example's gradient could depend on its position in the batch.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from fedge.model.graph import ConstantTensor, Graph, Port
from fedge.model.node_builder import NodeBuilder

Shape: TypeAlias = tuple[int, ...]
VmapAxis: TypeAlias = Literal["first", "last"]


class VectorizationError(Exception):
    """The graph contains a node that no vmap rule supports."""


class VmapValue(NamedTuple):
    """A value in a vectorized graph."""

    name: str
    shape: Shape  # The shape for one example, without the vmap axis.
    vmap_axis: VmapAxis | None = None  # None if all examples share the value.


class VmapBuilder(NodeBuilder[ConstantTensor]):
    """Builds nodes that process `lane_count` examples at once.

    Methods that take a `VmapValue` work with the shapes and axes of one example. Methods that take a name
    work with the full tensor.
    """

    def __init__(self, lane_count: int) -> None:
        super().__init__()
        self.lane_count = lane_count
        self._moved_names: dict[tuple[VmapValue, VmapAxis], str] = {}

    def add_int_constant(self, values: int | Sequence[int]) -> str:
        """Add `values` as an int64 constant, and return its name."""
        return self.register_constant(ConstantTensor.from_numpy(np.array(values, np.int64)))

    def add_float_constant(self, value: object) -> str:
        """Add `value` as a float32 constant, and return its name."""
        return self.register_constant(ConstantTensor.from_numpy(np.array(value, np.float32)))

    def add_reshape(self, name: str, full_shape: Sequence[int]) -> str:
        """Reshape the tensor `name` to `full_shape`, and return the result's name."""
        return self.add_node("Reshape", name, self.add_int_constant(full_shape), allowzero=1)

    def get_full_shape(self, shape: Shape, vmap_axis: VmapAxis | None) -> Shape:
        """Return the per-example `shape` with `lane_count` inserted at `vmap_axis`."""
        if vmap_axis is None:
            return shape
        return (self.lane_count, *shape) if vmap_axis == "first" else (*shape, self.lane_count)

    def move_vmap_axis(self, value: VmapValue, vmap_axis: VmapAxis) -> str:
        """Return the name of `value` with its lanes on `vmap_axis`. A shared value is copied to each lane."""
        if value.vmap_axis == vmap_axis:
            return value.name
        if (value, vmap_axis) not in self._moved_names:
            name = value.name
            size = math.prod(value.shape)
            if value.vmap_axis is None:
                expanded_shape = self.add_int_constant(self.get_full_shape((size,), vmap_axis))
                flattened = self.add_reshape(name, (size, 1) if vmap_axis == "last" else (size,))
                name = self.add_node("Expand", flattened, expanded_shape)
            elif size > 1:
                matrix = self.add_reshape(name, self.get_full_shape((size,), value.vmap_axis))
                name = self.add_node("Transpose", matrix, perm=(1, 0))
            full_shape = self.get_full_shape(value.shape, vmap_axis)
            self._moved_names[value, vmap_axis] = self.add_reshape(name, full_shape)
        return self._moved_names[value, vmap_axis]

    def reshape_value(self, value: VmapValue, shape: Shape) -> VmapValue:
        """Reshape each example of `value` to `shape`. Raise VectorizationError if the sizes differ."""
        if shape == value.shape:
            return value
        if math.prod(shape) != math.prod(value.shape):
            raise VectorizationError(f"cannot reshape {value.shape} to {shape}")
        name = self.add_reshape(value.name, self.get_full_shape(shape, value.vmap_axis))
        return VmapValue(name, shape, value.vmap_axis)

    def transpose_value(self, value: VmapValue, permutation: Sequence[int]) -> VmapValue:
        """Reorder the axes of each example of `value` by `permutation`."""
        shape = tuple(value.shape[axis] for axis in permutation)
        non_unit_axes = [axis for axis in permutation if value.shape[axis] > 1]
        if non_unit_axes == sorted(non_unit_axes):  # No element moves.
            return self.reshape_value(value, shape)
        if value.vmap_axis == "first":
            permutation = (0, *(axis + 1 for axis in permutation))
        elif value.vmap_axis == "last":
            permutation = (*permutation, len(permutation))
        return VmapValue(self.add_node("Transpose", value.name, perm=permutation), shape, value.vmap_axis)

    def transpose_matrix(self, value: VmapValue) -> VmapValue:
        """Swap the last two axes of each example of `value`."""
        rank = len(value.shape)
        return self.transpose_value(value, (*range(rank - 2), rank - 1, rank - 2))

    def extract_graph(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> Graph:
        """Return a graph of only the nodes that are needed to compute `outputs` from `inputs`."""
        input_names = {port.name for port in inputs}
        required_names = {port.name for port in outputs}
        required_nodes = []
        for node in reversed(self.nodes):
            if not required_names.isdisjoint(node.outputs) and input_names.isdisjoint(node.outputs):
                required_names.update(node.inputs)
                required_nodes.append(node)
        return Graph(tuple(inputs), tuple(reversed(required_nodes)), tuple(outputs))
