"""Traces each of a plan's graphs at one batch size."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.hooks import RemovableHandle

from broker_server.compiler import torch_internals
from broker_server.compiler.builder import UnsupportedFeatureError
from broker_server.compiler.dynamic_batch import Trace
from broker_server.compiler.example_specs import BatchSize
from broker_server.compiler.function_overrides import FunctionOverrideMode
from broker_server.compiler.module_analysis import AnalyzedModule
from broker_server.compiler.python_state import describe_layer
from broker_server.compiler.tracer import Tracer
from fedge.model.batch import get_port_values
from fedge.model.graph import Port
from fedge.model.plan_spec import get_input_name
from fedge.model.torch_utils import flatten_tensors


class GraphRecorder:
    """Traces the module on one random batch. Call only one `trace_*` method on each instance.

    The methods raise UnsupportedFeatureError, with the layer at fault, if the code cannot be traced.
    """

    def __init__(self, analysis: AnalyzedModule, size: BatchSize, is_training: bool) -> None:
        self.tracer = Tracer(is_training, uses_placeholders=analysis.has_large_activations)
        self._analysis = analysis
        self._size = size
        self._x, self._y = analysis.sample_batch(*size)
        for name, tensor in get_port_values(self._x, self._y).items():
            self.tracer.add_input(tensor, name)
        self._location_stack = ["the loss"]  # The last entry describes the code that is running.
        self._autograd_hooks: dict[Any, RemovableHandle] = {}  # The keys are autograd nodes.

    def trace_gradient(self) -> Trace:
        """Trace the loss, the parameters' gradients times the input "scale", and the updated buffers."""
        analysis = self._analysis
        tensors = analysis.layout.tensors
        scale = torch.ones(())
        self.tracer.add_input(scale, "scale")
        with self._enable_tracing():
            loss = analysis.compute_training_loss(self._x, self._y, None)
            state = analysis.get_state_dict()
            parameters = [state[tensor.name] for tensor in tensors if tensor.kind == "parameter"]
            buffers = [state[tensor.name].float() for tensor in tensors if tensor.kind == "buffer"]
            scaled_loss = loss * scale
            self._label_autograd_nodes(scaled_loss)
            gradients = torch.autograd.grad(scaled_loss, parameters, materialize_grads=True)
            results = {"loss": loss}
            for tensor, result in zip(tensors, [*gradients, *buffers], strict=True):
                results[f"result/{tensor.name}"] = result
            return self._build_trace(results)

    def trace_predictions(self) -> tuple[Trace, Trace | None]:
        """Return the inference trace and the evaluation trace, which is None if the loss is unsupported."""
        analysis = self._analysis
        with self._enable_tracing(), torch.no_grad():
            output = analysis.run_module(self._x)
            inference_trace = self._build_trace(
                {f"output{index or ''}": tensor for index, tensor in enumerate(flatten_tensors(output))}
            )
            try:
                results = {"loss": analysis.compute_loss(output, self._x, self._y)}
            except UnsupportedFeatureError:
                return inference_trace, None
            if analysis.objective.class_count:
                results["logits"] = analysis.objective.compute_logits(output)
            return inference_trace, self._build_trace(results)

    def trace_criterion(self) -> Trace:
        """Trace the loss and its gradients as functions of the module's outputs in training mode."""
        output = self._analysis.create_output(self._size, is_training=True)
        self._add_outputs_as_inputs(output)
        with self._enable_tracing(has_weight_inputs=False):
            loss = self._analysis.compute_loss(output, self._x, self._y)
            float_outputs = {
                f"result{index}": tensor
                for index, tensor in enumerate(flatten_tensors(output))
                if tensor.is_floating_point()
            }
            gradients = torch.autograd.grad(loss, list(float_outputs.values()), materialize_grads=True)
            return self._build_trace({"loss": loss} | dict(zip(float_outputs, gradients, strict=True)))

    def trace_whole_set_loss(self) -> Trace:
        """Trace the loss as a function of the module's outputs in eval mode."""
        output = self._analysis.create_output(self._size, is_training=False)
        self._add_outputs_as_inputs(output)
        with self._enable_tracing(has_weight_inputs=False), torch.no_grad():
            return self._build_trace({"loss": self._analysis.compute_loss(output, self._x, self._y)})

    def trace_metric(self, compute_metric: Callable[[Any, Any], Tensor], location: str) -> Trace:
        """Trace `compute_metric(output, target)` in eval mode. An error names `location`."""
        output = self._analysis.create_output(self._size, is_training=False)
        self._add_outputs_as_inputs(output)
        self._location_stack = [location]
        with self._enable_tracing(has_weight_inputs=False), torch.no_grad():
            target = self._analysis.get_target(self._x, self._y)
            return self._build_trace({"metric": compute_metric(output, target)})

    def _add_outputs_as_inputs(self, output: Any) -> None:
        """Declare each tensor in the module's `output` as an input of the graph."""
        for index, tensor in enumerate(flatten_tensors(output)):
            self.tracer.add_input(tensor, f"output{index}")

    def _build_trace(self, results: dict[str, Tensor]) -> Trace:
        """Return the nodes recorded so far, with `results` as the outputs."""
        outputs = []
        for name, tensor in results.items():
            value = self.tracer.get_value(tensor)
            outputs.append((Port(name, value.dtype, value.shape), str(value)))
        return Trace(
            self.tracer.builder, list(self.tracer.inputs), outputs, self._size, self.tracer.random_draws
        )

    @contextmanager
    def _enable_tracing(self, has_weight_inputs: bool = True) -> Iterator[None]:
        """Record the operators in the block. Raise any error as UnsupportedFeatureError with its location."""
        analysis = self._analysis
        state = analysis.get_state_dict()
        if has_weight_inputs:
            for tensor in analysis.layout.tensors:
                self.tracer.add_input(state[tensor.name], get_input_name(tensor.name), "float32")
        for name in analysis.frozen_names:
            self.tracer.bind_tensor(state[name], get_input_name(name))
        analysis.module.train(self.tracer.builder.is_training)
        with ExitStack() as hooks:
            hooks.callback(self._remove_autograd_hooks)
            for path, layer in analysis.module.named_modules():
                location = describe_layer(path, layer) if path else f"{type(layer).__name__}.forward"
                pre_hook = partial(self._enter_layer, location)
                hooks.enter_context(layer.register_forward_pre_hook(pre_hook, prepend=True))
                hooks.enter_context(layer.register_forward_hook(self._exit_layer))
            try:
                with (
                    analysis.preserve_state(),
                    _use_traceable_operators(),
                    self.tracer,
                    FunctionOverrideMode(self.tracer),
                ):
                    yield
            except UnsupportedFeatureError as error:
                raise UnsupportedFeatureError(f"{error}, in {self._location_stack[-1]}") from error
            except Exception as error:
                cause = str(error).partition("\n")[0]
                raise UnsupportedFeatureError(
                    f"code that cannot be traced ({cause}), in {self._location_stack[-1]}"
                ) from error

    def _remove_autograd_hooks(self) -> None:
        """Break the cycles through autograd's nodes, which the garbage collector cannot see."""
        while self._autograd_hooks:
            self._autograd_hooks.popitem()[1].remove()

    def _enter_layer(self, location: str, layer: nn.Module, inputs: Any) -> None:
        self._label_autograd_nodes(inputs)
        self._location_stack.append(location)

    def _exit_layer(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        self._label_autograd_nodes(output)
        self._location_stack.pop()

    def _label_autograd_nodes(self, tensors: Any) -> None:
        """Attribute the unlabeled autograd nodes upstream of `tensors` to the current layer.

        Each node pushes that location when it runs, so that an error in the backward pass names the layer.
        """
        location = f"the gradient of {self._location_stack[-1]}"
        pending_nodes = [tensor.grad_fn for tensor in flatten_tensors(tensors)]
        while pending_nodes:
            node = pending_nodes.pop()
            if node is not None and node not in self._autograd_hooks:
                self._autograd_hooks[node] = node.register_prehook(
                    lambda _: self._location_stack.append(location)
                )
                pending_nodes.extend(upstream_node for upstream_node, _ in node.next_functions)


@contextmanager
def _use_traceable_operators() -> Iterator[None]:
    """Disable fused kernels, checks of tensor values and stride-based views, which have no lowering."""
    backends: Any = torch.backends
    was_mkldnn_enabled = backends.mkldnn.enabled
    was_fastpath_enabled = backends.mha.get_fastpath_enabled()
    backends.mkldnn.enabled = False
    backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch_internals.disable_distribution_validation(),
            sdpa_kernel(SDPBackend.MATH),
            # Libraries such as transformers then avoid branching on the values of an attention mask.
            mock.patch.object(torch.compiler, "is_compiling", lambda: True),
            torch_internals.replay_view_operators(),
        ):
            yield
    finally:
        backends.mkldnn.enabled = was_mkldnn_enabled
        backends.mha.set_fastpath_enabled(was_fastpath_enabled)
