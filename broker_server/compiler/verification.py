"""Compares a plan's graphs with torch, at batch sizes and lengths that were not traced."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from broker_server.compiler.builder import UnsupportedFeatureError
from broker_server.compiler.example_specs import BatchSize, Tensors
from broker_server.compiler.module_analysis import AnalyzedModule
from broker_server.compiler.ops.random import RANDOM_RULES, DistributionName
from broker_server.compiler.registry import find_rule
from broker_server.compiler.side_effects import CallPhase
from broker_server.compiler.torch_internals import DispatchMode, bind_arguments
from broker_server.importers.base import ImportedModule
from fedge.errors import FedgeError
from fedge.model.batch import NamedArrays, get_port_values, map_arrays
from fedge.model.graph import Graph, Port
from fedge.model.kernels import optimize_gradient_graph
from fedge.model.layout import compute_norm
from fedge.model.onnx_session import open_session, wrap_runtime_errors
from fedge.model.plan import Plan
from fedge.model.plan_spec import get_input_name
from fedge.model.torch_utils import flatten_tensors
from fedge.plugins import wrap_user_errors

_LARGE_BATCH_SIZES = (32, 300)  # Each is verified only if the batch fits in _MAX_BATCH_BYTES.
_MAX_BATCH_BYTES = 2**25
# Normally distributed inputs reach negative values and the saturated regions of activations.
_INPUT_STANDARD_DEVIATIONS = (1.0, 30.0)
_RELATIVE_TOLERANCE = 1e-3  # This applies to each tensor. A correct graph is typically within 1e-6.
_LOSS_TOLERANCE = 1e-5  # The relative difference between a batch's loss and that of its micro-batches.
_MAX_ATTEMPTS = 3
_BLOCK_SIZE = 2**18
MIN_LENGTH = 2  # At a length of 1, an axis could vanish in squeeze() or in a shift by one position.
# onnxruntime keeps several copies of a constant, so larger frozen tensors are passed as inputs.
_MAX_CONSTANT_BYTES = 2**18


class TorchReference(NamedTuple):
    """The torch computation that one kind of graph must reproduce."""

    # compute_outputs(analysis, x, y, feed) returns the expected outputs, and adds other inputs to `feed`.
    compute_outputs: Callable[[AnalyzedModule, Tensors, Tensors | None, dict[str, Any]], list[Tensor]]
    stateless_phases: tuple[CallPhase, ...] = ()  # These phases must not depend on Python state.
    needs_gradients: bool = False


def _compute_gradient_outputs(
    analysis: AnalyzedModule, x: Tensors, y: Tensors | None, feed: dict[str, Any]
) -> list[Tensor]:
    loss = analysis.compute_training_loss(x, y)
    state = analysis.get_state_dict()
    tensors = [state[tensor.name] for tensor in analysis.layout.tensors]
    parameter_count = analysis.layout.buffer_flags.count(False)
    feed["scale"] = np.array(2, np.float32)
    gradients = torch.autograd.grad(2 * loss, tensors[:parameter_count], materialize_grads=True)
    return [loss, *gradients, *tensors[parameter_count:]]


def _compute_inference_outputs(
    analysis: AnalyzedModule, x: Tensors, y: Tensors | None, feed: dict[str, Any]
) -> list[Tensor]:
    return flatten_tensors(analysis.run_module(x, False))


def _compute_evaluation_outputs(
    analysis: AnalyzedModule, x: Tensors, y: Tensors | None, feed: dict[str, Any]
) -> list[Tensor]:
    output = analysis.run_module(x, False)
    results = [analysis.compute_loss(output, x, y)]
    if analysis.objective.class_count:
        results.append(analysis.objective.compute_logits(output))
    return results


def _compute_criterion_outputs(
    analysis: AnalyzedModule, x: Tensors, y: Tensors | None, feed: dict[str, Any]
) -> list[Tensor]:
    output = analysis.compute_detached_output(x)
    _add_outputs_to_feed(output, feed)
    loss = analysis.compute_loss(output, x, y)
    float_outputs = [tensor for tensor in flatten_tensors(output) if tensor.requires_grad]
    return [loss, *torch.autograd.grad(loss, float_outputs, materialize_grads=True)]


def _compute_whole_set_loss_outputs(
    analysis: AnalyzedModule, x: Tensors, y: Tensors | None, feed: dict[str, Any]
) -> list[Tensor]:
    output = analysis.run_module(x, False)
    _add_outputs_to_feed(output, feed)
    return [analysis.compute_loss(output, x, y)]


def _add_outputs_to_feed(output: Any, feed: dict[str, Any]) -> None:
    for index, tensor in enumerate(flatten_tensors(output)):
        feed[f"output{index}"] = tensor.detach().numpy()


GRADIENT_REFERENCE = TorchReference(_compute_gradient_outputs, needs_gradients=True)
INFERENCE_REFERENCE = TorchReference(_compute_inference_outputs, ("inference",))
EVALUATION_REFERENCE = TorchReference(_compute_evaluation_outputs, ("inference", "loss"))
CRITERION_REFERENCE = TorchReference(_compute_criterion_outputs, ("loss",), needs_gradients=True)
WHOLE_SET_LOSS_REFERENCE = TorchReference(_compute_whole_set_loss_outputs)


def verify_graph(plan: Plan, analysis: AnalyzedModule, graph: Graph, reference: TorchReference) -> None:
    """Compare `graph`, which belongs to `plan`, with `reference` on random batches.

    Raise UnsupportedFeatureError if an output differs, if onnxruntime cannot run the graph, or if the
    reference depends on Python state.
    """
    analysis.require_stateless(*reference.stateless_phases)
    comparison = _GraphComparison(plan, analysis, graph, reference)
    for size, standard_deviation in _list_cases(plan, analysis):
        # An incorrect graph fails on every batch. A correct one fails only if rounding flips a ReLU.
        for _ in range(_MAX_ATTEMPTS):
            output_name = comparison.find_mismatched_output(size, standard_deviation)
            if output_name is None:
                break
        else:
            output_description = str(output_name).replace("result/", "the gradient or new value of ")
            batch_description = f"batch of {size.example_count}"
            if size.length:
                batch_description += f", length {size.length}"
            if standard_deviation:
                batch_description += f", standard deviation {standard_deviation:g}"
            raise UnsupportedFeatureError(
                f"code that makes the plan and torch differ on {output_description} ({batch_description})"
            )


def _list_cases(plan: Plan, analysis: AnalyzedModule) -> list[tuple[BatchSize, float | None]]:
    """Return the size of each batch to verify, and the standard deviation if its inputs are normal."""
    probe_size = analysis.probe_size
    sizes = [probe_size, BatchSize(1, analysis.max_length)]
    if analysis.has_varying_length:
        sizes.append(BatchSize(2, MIN_LENGTH))
    if not analysis.has_large_activations:
        counts = [count for count in _LARGE_BATCH_SIZES if count * plan.example_bytes <= _MAX_BATCH_BYTES]
        sizes += [BatchSize(count, analysis.max_length) for count in counts]
    cases: list[tuple[BatchSize, float | None]] = [(size, None) for size in sizes]
    if _list_unbounded_inputs(plan):
        size = BatchSize(1, probe_size.length) if analysis.has_large_activations else probe_size
        cases += [(size, deviation) for deviation in _INPUT_STANDARD_DEVIATIONS]
    return cases


def _list_unbounded_inputs(plan: Plan) -> list[str]:
    specs = get_port_values(plan.named_inputs or plan.x)
    return [name for name, spec in specs.items() if spec.dtype == "float32" and spec.max_values is None]


class _GraphComparison:
    """Runs one graph and its torch reference on the same inputs and random numbers."""

    def __init__(self, plan: Plan, analysis: AnalyzedModule, graph: Graph, reference: TorchReference) -> None:
        self._plan = plan
        self._analysis = analysis
        self._graph = graph
        self._reference = reference
        used_names = {name for node in graph.nodes for name in node.inputs}
        constants = {name: constant for name, constant in plan.constants.items() if name in used_names}
        self._large_constants = {
            name: constants.pop(name).to_numpy()
            for name in map(get_input_name, analysis.frozen_names)
            if name in constants and len(constants[name].data) > _MAX_CONSTANT_BYTES
        }
        ports = [Port(name, array.dtype.name, array.shape) for name, array in self._large_constants.items()]
        with _convert_runtime_errors():
            if graph is plan.gradient_graph:
                graph = optimize_gradient_graph(plan, thread_count=1)
            extended_graph = msgspec.structs.replace(graph, inputs=(*graph.inputs, *ports))
            self._session = open_session(extended_graph, constants, threads=1, allocation="heap")

    def find_mismatched_output(self, size: BatchSize, standard_deviation: float | None) -> str | None:
        """Return the name of an output that differs from torch's on a random batch, or None.

        If `standard_deviation` is given, x is normally distributed instead of uniformly in [0, 1).
        """
        x, y = self._analysis.sample_batch(*size)
        if standard_deviation:
            for name in _list_unbounded_inputs(self._plan):
                get_port_values(x)[name].normal_(std=standard_deviation)
        feed = self._build_feed(x, y)
        try:
            expected_outputs, random_tensors = self._run_reference(x, y, feed)
        except FedgeError:
            if size != self._analysis.probe_size or standard_deviation:
                return None  # torch has no result: squeeze() dropped the batch axis, or x is out of range.
            raise
        actual_outputs = self._run_graph(feed, random_tensors)
        if random_tensors and self._graph is not self._plan.gradient_graph:
            return None  # The module is random in eval mode, where the graph has its own generators.

        if standard_deviation and not all(np.isfinite(output).all() for output in expected_outputs):
            return None
        if self._compare_outputs(actual_outputs, expected_outputs, expected_outputs) is None:
            return None
        # In a deep network with BatchNorm, rounding alone changes gradients by several percent. The
        # tolerance therefore includes the sensitivity of torch's results to the last bits of the weights.
        with torch.random.fork_rng(devices=[]):
            self._analysis.perturb_parameters(1e-5)
        perturbed_outputs, _ = self._run_reference(x, y, feed)
        return self._compare_outputs(actual_outputs, expected_outputs, perturbed_outputs)

    def _compare_outputs(self, *outputs: list[NDArray[Any]]) -> str | None:
        """Return the name of a mismatched output, given the actual, expected and perturbed `outputs`."""
        norms = [_compute_norm(output) for output in outputs[1]]
        absolute_tolerance = 1e-4 * max(np.nan_to_num(norms, posinf=0))
        for port, norm, actual, expected, perturbed in zip(self._graph.outputs, norms, *outputs, strict=True):
            sensitivity = _compute_distance(perturbed, expected)
            tolerance = _RELATIVE_TOLERANCE * norm + 2 * sensitivity + absolute_tolerance
            if not np.isfinite(tolerance):
                continue  # Random examples can be outside the domain of the module or its loss.
            # The negated comparison also rejects NaN.
            if actual.size != expected.size or not _compute_distance(actual.ravel(), expected) <= tolerance:
                return str(port.name)
        return None

    def _build_feed(self, x: Tensors, y: Tensors | None) -> dict[str, Any]:
        """Return the inputs and the weights, which are views of the module's where that is possible."""
        state = self._analysis.get_state_dict()
        feed = {
            get_input_name(tensor.name): state[tensor.name].detach().float().contiguous().numpy()
            for tensor in self._plan.layout.tensors
        }
        return feed | {name: tensor.numpy() for name, tensor in get_port_values(x, y).items()}

    def _run_reference(
        self, x: Tensors, y: Tensors | None, feed: dict[str, Any]
    ) -> tuple[list[NDArray[Any]], list[Tensor]]:
        """Return torch's outputs as flat arrays, and the random tensors that it drew."""
        with (
            torch.random.fork_rng(devices=[]),
            self._analysis.preserve_state(),
            torch.set_grad_enabled(self._reference.needs_gradients),
            wrap_user_errors("The model"),
            _RandomNumberRecorder() as recorder,
        ):
            outputs = self._reference.compute_outputs(self._analysis, x, y, feed)
            # Restoring or perturbing the state would change an output that is a view of it.
            state = self._analysis.get_state_dict().values()
            state_addresses = {tensor.untyped_storage().data_ptr() for tensor in state}
            arrays = [
                np.array(output.detach().numpy(), copy=_is_stored_at(output, state_addresses) or None).ravel()
                for output in outputs
            ]
        return arrays, recorder.random_tensors

    def _run_graph(self, feed: dict[str, Any], random_tensors: list[Tensor]) -> Any:
        """Return the graph's outputs for `feed`, with `random_tensors` as its random inputs."""
        noise = {f"noise{index}": tensor.numpy().ravel() for index, tensor in enumerate(random_tensors)}
        available_inputs = feed | noise
        inputs = dict(self._large_constants)
        for port in self._graph.inputs:
            values = available_inputs[port.name]
            if values.ndim < len(port.shape):  # squeeze() dropped the batch axis.
                values = values.reshape([size if isinstance(size, int) else -1 for size in port.shape])
            inputs[port.name] = values
        with _convert_runtime_errors(), wrap_runtime_errors():
            return self._session.run(None, inputs)


class _RandomNumberRecorder(DispatchMode):
    """Records the random tensors that the module draws, so that the graph can receive the same values.

    If `is_constant` is true, every random number is 0.01, which makes batches of any size comparable.
    """

    def __init__(self, is_constant: bool = False) -> None:
        super().__init__()
        self.random_tensors: list[Tensor] = []
        self._is_constant = is_constant

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if random_rule := find_rule(RANDOM_RULES, func):
            return random_rule(self._draw_random_tensor, *bind_arguments(func, args, kwargs))
        return func(*args, **kwargs)

    def _draw_random_tensor(self, distribution: DistributionName, shape: torch.Size) -> Tensor:
        sample = torch.rand if distribution == "uniform" else torch.randn
        if self._is_constant:
            return torch.full(shape, 0.01)
        tensor = sample(shape)
        self.random_tensors.append(tensor)
        return tensor.clone()


def is_loss_decomposable(plan: Plan, analysis: AnalyzedModule) -> bool:
    """Return whether a batch's loss in eval mode is the weighted mean of its micro-batches' losses."""
    if analysis.objective.is_nonlinear_in_batch:
        return False
    weighted_losses = []
    with (
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
        analysis.preserve_state(),
        wrap_user_errors("The model"),
    ):
        for x, y, total_weight in sample_batch_and_micro_batches(plan, analysis):
            with _RandomNumberRecorder(is_constant=True):
                loss = analysis.compute_loss(analysis.run_module(x, False), x, y)
            weighted_losses.append(float(loss) * total_weight)
    whole, first, second = weighted_losses
    return abs(whole - first - second) <= _LOSS_TOLERANCE * abs(whole)


def is_separable(plan: Plan, analysis: AnalyzedModule) -> bool:
    """Return whether a batch's gradient is the weighted mean of its micro-batches' gradients.

    This holds unless the examples of a batch interact, as they do in BatchNorm or through unmasked padding.
    """
    if any(plan.layout.buffer_flags) or analysis.objective.is_nonlinear_in_batch:
        return False
    if isinstance(analysis.module, ImportedModule) and analysis.module.is_penalty_per_batch:
        return False
    differences: list[Tensor] = []  # The whole batch's weighted outputs, minus those of its micro-batches.
    for x, y, total_weight in sample_batch_and_micro_batches(plan, analysis):
        with wrap_user_errors("The model"), _RandomNumberRecorder(is_constant=True):
            outputs = [output.detach() for output in _compute_gradient_outputs(analysis, x, y, {})]
        if differences:
            for index, difference in enumerate(differences):
                difference.sub_(outputs[index].reshape(-1), alpha=total_weight)
        else:
            differences = [total_weight * output.reshape(-1) for output in outputs]
            loss_norm, *norms = (_compute_norm(values.numpy()) for values in differences)
        del outputs  # They are as large as the model.
    loss_error, *errors = (_compute_norm(values.numpy()) for values in differences)
    total_norm = math.hypot(*norms)
    # A term with a small coefficient hardly changes the whole gradient. It does change the loss, which has
    # less rounding error, and it can dominate one tensor's gradient, which Adam then scales up.
    return (
        math.hypot(*errors) <= 1e-3 * total_norm
        and not loss_error > _LOSS_TOLERANCE * loss_norm  # Random examples can have a loss of NaN.
        and all(error <= 1e-2 * norm + 1e-6 * total_norm for error, norm in zip(errors, norms, strict=True))
    )


def sample_batch_and_micro_batches(
    plan: Plan, analysis: AnalyzedModule
) -> Iterator[tuple[Tensors, Tensors | None, float]]:
    """Yield `(x, y, total_weight)` for a random batch, and then for two micro-batches that partition it."""
    example_count = max(4, analysis.probe_size.example_count)
    split_index = max(2, example_count // 3)
    arrays = (map_arrays(Tensor.numpy, tensors) for tensors in analysis.sample_batch(example_count))
    all_x, all_y = (NamedArrays(values) if isinstance(values, dict) else values for values in arrays)
    for rows in slice(None), slice(split_index), slice(split_index, None):
        x, y = plan.take_batch(all_x, all_y, np.arange(example_count)[rows])
        yield (
            map_arrays(torch.from_numpy, x),
            map_arrays(torch.from_numpy, y),
            plan.compute_total_weight(x, y),
        )


@contextmanager
def _convert_runtime_errors() -> Iterator[None]:
    """Raise a FedgeError from onnxruntime as UnsupportedFeatureError."""
    try:
        yield
    except FedgeError as error:
        raise UnsupportedFeatureError(
            f"an operator that onnxruntime cannot run ({error.__cause__})"
        ) from error


def _is_stored_at(tensor: Tensor, addresses: set[int]) -> bool:
    return tensor.untyped_storage().data_ptr() in addresses


def _compute_norm(values: NDArray[Any]) -> float:
    return compute_norm(values.astype(np.result_type(values, np.float32), copy=False))


def _compute_distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the norm of the difference of two flat arrays, computed in float64 one block at a time."""
    blocks = (slice(start, start + _BLOCK_SIZE) for start in range(0, first.size, _BLOCK_SIZE))
    return math.hypot(*(_compute_norm(first[block].astype(np.float64) - second[block]) for block in blocks))
