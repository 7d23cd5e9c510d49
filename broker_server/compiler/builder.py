"""The builder to which lowering rules add ONNX nodes while a module is traced."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fedge.errors import FedgeError
from fedge.model.graph import ELEMENT_TYPES
from fedge.model.node_builder import NodeBuilder

_NONZERO_PRESERVING_OPERATORS = ("Sqrt", "Reshape", "Transpose", "Expand", "Cast", "Neg")


class UnsupportedFeatureError(FedgeError):
    """The module uses a feature that a plan cannot represent. The message completes "it uses ..."."""


def get_dtype_name(dtype: torch.dtype) -> str:
    """Return the NumPy name of `dtype`. Raise UnsupportedFeatureError if a graph cannot represent it."""
    name = str(dtype).removeprefix("torch.")
    if name not in ELEMENT_TYPES:
        raise UnsupportedFeatureError(f"the type {name}")
    return name


class SymbolicTensor(str):
    """The name of a value in the graph, with the shape and dtype that it has in the current trace."""

    shape: tuple[int, ...]
    dtype: str

    def __new__(cls, name: str, shape: Sequence[int], dtype: str) -> Self:
        tensor = super().__new__(cls, name)
        tensor.shape = tuple(shape)
        tensor.dtype = dtype
        return tensor


class TracedConstant(NamedTuple):
    """A constant of one trace, and the dtype that it will have in the graph."""

    values: NDArray[Any]  # Python floats stay float64, so that they can be fitted to the batch size.
    dtype: str


class GraphBuilder(NodeBuilder[TracedConstant]):
    """Accumulates the nodes of one trace, and the facts about their values that rules optimize with.

    Each ONNX operator is a method: `builder.Add(a, b)` appends a node and returns the name of its output.
    An input that is not a string becomes a constant.
    """

    def __init__(self, is_training: bool) -> None:
        super().__init__()
        # Outside training, layers lower to the standard ONNX operators that every runtime optimizes.
        self.is_training = is_training
        self.has_frozen_layer = False  # Whether a convolution or a matrix product so far had frozen weights.
        self.value_bytes: dict[str, int] = {}  # The size of each value that is not a view.
        # The bytes per example of each im2col matrix that the forward and the backward pass share.
        self.cached_column_bytes: dict[object, int] = {}
        self.batch_last_values: set[str] = set()  # See `ops.batch_last`.
        self.flattened_batch_values: set[str] = set()  # Matrices with several rows for each example.
        self.broadcast_sources: dict[str, SymbolicTensor] = {}  # Each expanded value before its expansion.
        self.input_dependent_values: set[str] = set()
        self.unbounded_gradients: set[str] = set()  # Gradients that a division by zero can make infinite.

    def __getattr__(self, operator: str) -> Callable[..., str]:
        if not operator[0].isupper():
            raise AttributeError(f"{type(self).__name__} has no attribute {operator!r}")
        return partial(self.add_node, operator)

    def add_multi_output_node(
        self, operator: str, inputs: Sequence[Any], output_count: int, **attributes: Any
    ) -> tuple[str, ...]:
        """Append an `operator` node and return its output names. Non-string `inputs` become constants."""
        input_names = [str(value) if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output_names = super().add_multi_output_node(operator, input_names, output_count, **attributes)
        if not self.input_dependent_values.isdisjoint(input_names):
            self.input_dependent_values.update(output_names)
        if not self.unbounded_gradients.isdisjoint(input_names):
            self.unbounded_gradients.update(output_names)
        return output_names

    def add_constant(self, values: Any, dtype: str | None = None) -> str:
        """Add `values` as a constant and return its name. `dtype` defaults to float32 for Python floats."""
        array = np.array(values)
        if dtype is None:
            if array.size == 0:
                dtype = "int64"  # An empty list is the shape of a scalar.
            elif array.dtype == np.float64:
                dtype = "float32"
            else:
                dtype = array.dtype.name
        return self.register_constant(TracedConstant(array, dtype))

    def mask_gradient(self, gradient: str, mask: str, dtype: str) -> str:
        """Return a value of `dtype` that equals `gradient` where `mask` is true, and 0 elsewhere."""
        # Mul is faster than Where, but inf * 0 is NaN.
        if gradient in self.unbounded_gradients:
            return self.Where(mask, gradient, self.add_constant(0, dtype))
        return self.Mul(gradient, self.Cast(mask, to=ELEMENT_TYPES[dtype]))

    def is_nonzero(self, value: str) -> bool:
        """Return whether `value` is constant, or is bounded away from 0 as in sqrt(variance + 1e-5)."""
        if value not in self.input_dependent_values:
            return True
        producer = self.producers.get(value)
        if producer is None:
            return False
        if producer.operator in ("Add", "Max"):
            constants = [self.constants[name].values for name in producer.inputs if name in self.constants]
            return any((values > 0).all() for values in constants)
        return producer.operator in _NONZERO_PRESERVING_OPERATORS and self.is_nonzero(producer.inputs[0])

    def cast(self, value: Any, dtype: str) -> str:
        """Return `value`, a symbolic tensor or a Python number, as a graph value of `dtype`."""
        if not isinstance(value, SymbolicTensor):
            return self.add_constant(value, dtype)
        return value if value.dtype == dtype else self.Cast(value, to=ELEMENT_TYPES[dtype])

    def broadcast_scalar(self, scalar: Any, shape: Sequence[int], dtype: str) -> str:
        """Return a value of `shape` and `dtype` whose elements all equal `scalar`."""
        return self.expand(SymbolicTensor(self.cast(scalar, dtype), (), dtype), shape)

    def expand(self, value: SymbolicTensor, shape: Sequence[int]) -> str:
        """Return `value` broadcast to `shape`, and record its source in `broadcast_sources`."""
        if value.shape == tuple(shape):
            return value
        expanded = self.Expand(value, list(shape))
        self.broadcast_sources[expanded] = self.broadcast_sources.get(value, value)
        return expanded

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        """Return `value` reshaped to `shape`. Consecutive reshapes are fused."""
        producer = self.producers.get(value)
        if producer and producer.operator == "Reshape":
            value = producer.inputs[0]
        return self.Reshape(value, list(shape))

    def transpose(self, value: str, permutation: Sequence[int]) -> str:
        """Return `value` with its axes in the order `permutation`. Consecutive transposes are fused."""
        source, previous_permutation = self.get_transpose_source(value)
        if previous_permutation:
            permutation = [previous_permutation[axis] for axis in permutation]
        if list(permutation) == sorted(permutation):
            return source
        return self.Transpose(source, perm=list(permutation))

    def get_transpose_source(self, value: str) -> tuple[str, Any]:
        """Return the input and the permutation of the Transpose that produced `value`, or `(value, ())`."""
        producer = self.producers.get(value)
        if producer and producer.operator == "Transpose":
            return producer.inputs[0], producer.attributes["perm"]
        return value, ()
