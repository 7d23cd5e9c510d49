"""Runs torch code on real tensors, and records each operator as ONNX nodes.

ONNX values are immutable, and torch tensors are not. The tracer therefore maps each tensor to its current
value and, for a view, to a function that recomputes that value after a write to the view's base.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from broker_server.compiler import placeholders, torch_internals
from broker_server.compiler.builder import (
    GraphBuilder,
    SymbolicTensor,
    UnsupportedFeatureError,
    get_dtype_name,
)

# Importing these modules registers their rules.
from broker_server.compiler.ops import (
    arithmetic,  # noqa: F401
    convolution,  # noqa: F401
    decompositions,  # noqa: F401
    gradients,  # noqa: F401
    indexing,  # noqa: F401
    normalization,  # noqa: F401
    pooling,  # noqa: F401
    shapes,  # noqa: F401
)
from broker_server.compiler.ops.random import RANDOM_RULES, DistributionName
from broker_server.compiler.registry import LOWERINGS, REWRITES, OperatorRule, find_rule
from fedge.model.graph import Port
from fedge.model.torch_utils import flatten_tensors

_STRIDE_CHANGING_OPERATORS = ("as_strided_", "resize_", "set_")


class RandomDraw(NamedTuple):
    """A graph input that supplies the random numbers of one operator."""

    name: str
    distribution: DistributionName
    element_count: int


@dataclass(eq=False)
class _TensorBinding:
    """The graph value that a tensor currently holds, and the tensor's base and views."""

    tensor: Tensor  # This reference prevents reuse of the tensor's id.
    value_name: str | None  # None after a write to the base has invalidated the value.
    base: "_TensorBinding | None" = None
    replay_view: Callable[[SymbolicTensor], str] | None = None  # Maps the base's value to this view's.
    views: list["_TensorBinding"] = field(default_factory=list)

    def get_value(self) -> SymbolicTensor:
        """Return the current value, recomputing it from the base if it was invalidated."""
        if self.value_name is None:
            assert self.base and self.replay_view
            self.value_name = self.replay_view(self.base.get_value())
        return SymbolicTensor(self.value_name, self.tensor.shape, get_dtype_name(self.tensor.dtype))

    def set_value(self, value_name: str | None) -> None:
        """Bind the tensor to `value_name`, and invalidate the values of all its views."""
        self.value_name = value_name
        for view in self.views:
            view.set_value(None)


class Tracer(torch_internals.DispatchMode):
    """A context manager that executes each ATen operator and adds its ONNX nodes to `builder`.

    With `uses_placeholders`, values that depend on the inputs are not computed, and take no memory.
    """

    def __init__(self, is_training: bool, uses_placeholders: bool = False) -> None:
        super().__init__()
        self._uses_placeholders = uses_placeholders
        self.builder = GraphBuilder(is_training)
        self.inputs: list[Port] = []
        self.random_draws: list[RandomDraw] = []
        self._is_paused = False
        self._bindings_by_id: dict[int, _TensorBinding] = {}
        self._bindings_by_memory: dict[object, _TensorBinding] = {}

    def bind_tensor(self, tensor: Tensor, value_name: str) -> None:
        """Declare that `tensor` holds the existing graph value `value_name`."""
        self._register_binding(_TensorBinding(tensor, value_name))

    def add_input(self, tensor: Tensor, name: str, dtype: str | None = None) -> None:
        """Declare `tensor` as the graph input `name`. An input of another `dtype` is cast to the tensor's."""
        tensor_dtype = get_dtype_name(tensor.dtype)
        port = Port(name, dtype or tensor_dtype, tuple(tensor.shape))
        self.inputs.append(port)
        self.builder.input_dependent_values.add(name)
        input_value = SymbolicTensor(name, tensor.shape, port.dtype)
        self.bind_tensor(tensor, self.builder.cast(input_value, tensor_dtype))

    def get_value(self, tensor: Tensor) -> SymbolicTensor:
        """Return the graph value that `tensor` currently holds. An untraced tensor becomes a constant."""
        return self._get_binding(tensor).get_value()

    def depends_on_inputs(self, tensor: Tensor) -> bool:
        """Return whether `tensor` depends on the graph's inputs. Return False while tracing is paused."""
        return not self._is_paused and self.get_value(tensor) in self.builder.input_dependent_values

    def add_hint(
        self, operator: str, tensors: Sequence[Tensor], operands: Sequence[Tensor], parameters: Sequence[int]
    ) -> list[Tensor]:
        """Return copies of `tensors`, which the kernel of the hint `operator` computes from `operands`."""
        inputs = [self.get_value(tensor) for tensor in (*tensors, *operands)]
        names = self.builder.add_multi_output_node(operator, inputs, len(tensors), parameters=parameters)
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        for copy, name in zip(copies, names, strict=True):
            self._get_binding(copy).set_value(name)
        return copies

    @contextmanager
    def pause_tracing(self) -> Iterator[None]:
        """Run the block without recording it. The tensors that it creates become constants of the graph."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch disables this mode inside the method, so `with self` is needed to trace nested operators.
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        arguments = torch_internals.bind_arguments(func, args, kwargs)
        if random_rule := find_rule(RANDOM_RULES, func):
            with self:
                return random_rule(self._draw_random_tensor, *arguments)
        if torch_internals.is_mutating(func):
            return self._trace_mutation(func, args, kwargs)
        if rewrite := find_rule(REWRITES, func):
            with self:
                return rewrite(*arguments)
        if lowering := find_rule(LOWERINGS, func):
            is_skipped = not func.is_view and self._has_placeholder([args, kwargs])
            result = placeholders.infer_result(func, args, kwargs) if is_skipped else func(*args, **kwargs)
            self._apply_lowering(lowering, func, arguments, result)
            # An operator such as ones_like reads only the shape. Python code may read its result.
            if is_skipped and not self._has_placeholder(result) and lowering is not LOWERINGS["zeros"]:
                result.copy_(func(*args, **kwargs))
            return result
        return self._trace_decomposition(func, args, kwargs)

    def _has_placeholder(self, tensors: Any) -> bool:
        return self._uses_placeholders and any(map(self.depends_on_inputs, flatten_tensors(tensors)))

    def _apply_lowering(
        self, lowering: OperatorRule, operator: Any, arguments: list[Any], result: Any
    ) -> None:
        """Add the nodes of `lowering`, and bind each tensor in `result` to its output."""
        values = [self._convert_to_symbolic(argument) for argument in arguments]

        def add_nodes(*inputs: Any) -> Any:
            names = lowering(self.builder, result, *inputs)
            return [names] if isinstance(names, str) else names

        def replay_view(output_index: int, base_value: SymbolicTensor) -> Any:
            return add_nodes(base_value, *values[1:])[output_index]

        previous_node_count = len(self.builder.nodes)
        output_names = add_nodes(*values)
        if self._can_divide_by_zero(operator, values):
            new_nodes = self.builder.nodes[previous_node_count:]
            self.builder.unbounded_gradients.update(node.outputs[0] for node in new_nodes)

        output_tensors = [result] if isinstance(result, Tensor) else result
        for output_index, (tensor, name) in enumerate(zip(output_tensors, output_names, strict=True)):
            if tensor is None or id(tensor) in self._bindings_by_id:
                continue
            binding = _TensorBinding(tensor, name)
            if operator.is_view:
                binding.base = self._get_binding(arguments[0])
                binding.replay_view = partial(replay_view, output_index)
                binding.base.views.append(binding)
            else:
                self.builder.value_bytes[name] = tensor.nbytes
            self._register_binding(binding)

    def _can_divide_by_zero(self, operator: Any, values: list[Any]) -> bool:
        """Return whether `operator` is in the backward pass and can map finite `values` to infinity."""
        name = operator.overloadpacket.__name__
        if name not in ("div", "reciprocal", "log", "pow") or not torch_internals.is_in_backward_pass():
            return False
        if name == "pow" and not isinstance(values[1], SymbolicTensor) and values[1] >= 0:
            return False
        divisor = values[1] if name == "div" else values[0]
        if not isinstance(divisor, SymbolicTensor) or not divisor.shape:
            return False
        return not self.builder.is_nonzero(divisor)

    def _trace_decomposition(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Trace an `operator` that has no rule through torch's decomposition, or fold it to a constant."""
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        is_constant = not is_random and not any(map(self.depends_on_inputs, flatten_tensors([args, kwargs])))
        try:
            with self:
                result = torch_internals.run_decomposition(operator, args, kwargs)
            if result is not NotImplemented:
                return result
        except UnsupportedFeatureError:
            pass  # Report the operator that the user called, instead of one in its decomposition.
        if is_constant:
            return operator(*args, **kwargs)  # The result has no binding, so it becomes a constant.
        if torch.Tag.data_dependent_output in operator.tags:
            raise UnsupportedFeatureError(
                "a tensor's value as a Python number, as in .item() or `if tensor:`"
            )
        raise UnsupportedFeatureError(f"the operator {operator.overloadpacket}")

    def _trace_mutation(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Trace an in-place or `out=` `operator` as its functional variant, and rebind the destination."""
        name = operator.overloadpacket.__name__
        functional_operator = getattr(torch.ops.aten, name.removesuffix("_"), None)
        destination = kwargs.pop("out", None)
        if destination is None and name.endswith("_"):
            destination = args[0]
        if functional_operator is None or destination is None or name in _STRIDE_CHANGING_OPERATORS:
            raise UnsupportedFeatureError(f"the operator {operator.overloadpacket}")
        with self:
            result = functional_operator(*args, **kwargs)
            value = self.get_value(result.to(destination.dtype))
        if torch.Tag.inplace_view in operator.tags:
            # An operator such as squeeze_ makes the destination a view of its previous self.
            view_binding = self._get_binding(result)
            self._get_binding(destination).tensor = destination.detach()
            view_binding.tensor = operator(*args, **kwargs)
            self._register_binding(view_binding)
            return destination
        self._write_through_views(self._get_binding(destination), value)
        return destination if self._has_placeholder(result) else destination.copy_(result)

    def _write_through_views(self, binding: _TensorBinding, value: str) -> None:
        """Assign `value` to `binding`, by updating the tensor at the root of its chain of views."""
        builder = self.builder
        while binding.base and binding.replay_view:
            base = binding.base
            shape = base.tensor.shape
            is_contiguous = binding.tensor.is_contiguous() and base.tensor.is_contiguous()
            if is_contiguous and binding.tensor.numel() == shape.numel():
                value = builder.reshape(value, shape)
            else:
                # Applying the view to the base's flat indices gives the destination of each element.
                base_indices = builder.reshape(builder.Range(0, shape.numel(), 1), shape)
                view_indices = binding.replay_view(SymbolicTensor(base_indices, shape, "int64"))
                operands = [builder.reshape(name, [-1]) for name in (base.get_value(), view_indices, value)]
                value = builder.reshape(builder.ScatterElements(*operands), shape)
            binding = base
        binding.set_value(value)

    def _draw_random_tensor(self, distribution: DistributionName, shape: torch.Size) -> Tensor:
        """Return a random tensor: a graph input in training, and otherwise the output of a random node."""
        sample = torch.rand if distribution == "uniform" else torch.randn
        with self.pause_tracing():
            samples = sample(math.prod(shape), device="meta" if self._uses_placeholders else "cpu")
            if samples.is_meta:
                samples = placeholders.create_placeholder(samples)
        builder = self.builder
        if builder.is_training:
            name = f"noise{len(self.random_draws)}"
            self.random_draws.append(RandomDraw(name, distribution, len(samples)))
            self.add_input(samples, name)
        else:
            # An exported model has no random inputs. A distinct seed gives each node an independent stream.
            operator = "RandomUniformLike" if distribution == "uniform" else "RandomNormalLike"
            zeros = builder.broadcast_scalar(0, samples.shape, "float32")
            self.bind_tensor(samples, builder.add_node(operator, zeros, seed=float(len(builder.nodes))))
            builder.input_dependent_values.add(self.get_value(samples))
        return samples.view(shape)

    def _convert_to_symbolic(self, argument: Any) -> Any:
        """Return `argument` with each tensor in it replaced by its graph value."""
        if isinstance(argument, list | tuple):
            return [self._convert_to_symbolic(item) for item in argument]
        return self.get_value(argument) if isinstance(argument, Tensor) else argument

    def _get_binding(self, tensor: Tensor) -> _TensorBinding:
        """Return the binding of `tensor`. If it has none, bind it to a new constant."""
        binding = self._bindings_by_id.get(id(tensor)) or self._bindings_by_memory.get(
            _get_memory_key(tensor)
        )
        if binding is None:
            dtype = get_dtype_name(tensor.dtype)
            with self.pause_tracing():
                binding = _TensorBinding(tensor, self.builder.add_constant(tensor.detach().numpy(), dtype))
            self._register_binding(binding)
        return binding

    def _register_binding(self, binding: _TensorBinding) -> None:
        self._bindings_by_id[id(binding.tensor)] = binding
        self._bindings_by_memory.setdefault(_get_memory_key(binding.tensor), binding)


def _get_memory_key(tensor: Tensor) -> object:
    """Return a key that is equal for `tensor` and its `.data`, which torch creates without an operator."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
