"""Compiles a torch module into a plan: ONNX graphs that a device runs without torch.

The stages are `module_analysis` (inputs, loss and trainable tensors), `recording` (traces at several
batch sizes and lengths), `dynamic_batch` (one graph for all of them) and `verification` (comparison with
torch). docs/models.md lists what a module may use.
"""

import gc
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch
from msgspec import UNSET
from msgspec.structs import replace

from broker_server.compiler import verification
from broker_server.compiler.adapters import describe_adapter
from broker_server.compiler.allocator import map_large_allocations
from broker_server.compiler.builder import UnsupportedFeatureError
from broker_server.compiler.dynamic_batch import Trace, add_size_functions, merge_traces
from broker_server.compiler.frozen.memory_estimate import tighten_memory_estimates
from broker_server.compiler.frozen.splitting import add_frozen_prefix
from broker_server.compiler.metrics import add_custom_metrics
from broker_server.compiler.module_analysis import AnalyzedModule
from broker_server.compiler.outputs import get_named_outputs
from broker_server.compiler.plan_cache import PlanCache
from broker_server.compiler.recording import GraphRecorder
from broker_server.compiler.sources import create_module
from broker_server.importers.base import ImportedModule
from fedge import plugins, settings
from fedge.errors import FedgeError
from fedge.job_spec import JobSpec
from fedge.model.graph import Graph
from fedge.model.layout import MIN_LARGE_MODEL_SIZE, Vector
from fedge.model.plan import Plan
from fedge.model.plan_spec import get_input_name

_DEFAULT_EXAMPLE_BYTES = 2**16  # The memory estimate for one example if there is no gradient trace.

T = TypeVar("T")


def compile_model(
    model: settings.Model,
    base_directory: Path,
    seed: int,
    module: object = None,
    report_seed: Callable[[int], None] = lambda _: None,
    needs_predictions: bool = False,
    custom_metrics: Sequence[str] = (),
    job: JobSpec | None = None,
) -> tuple[Plan, Vector]:
    """Compile the module that `model` describes, and return its plan and its initial weights.

    If `module` is given, a copy of it replaces `model.source`. Relative paths in `model` are resolved
    against `base_directory`, and `seed` seeds torch. `report_seed` is called with the seed under which the
    module was built. If `model.compile` is false, the module is traced only if `needs_predictions` is true,
    for evaluation and export. `custom_metrics` are references to functions. An importer also reads the other
    tables of `job`. Raise FedgeError if the module or the settings are invalid, or if `model.compile` is true
    and a graph cannot be compiled.
    """
    caller_seed = torch.initial_seed()
    with _isolate_torch_state(seed), map_large_allocations(), plugins.wrap_user_errors("The model"):
        is_from_caller = module is not None
        module = create_module(module, replace(job or JobSpec(), model=model), base_directory, seed)
        report_seed(caller_seed if is_from_caller else torch.initial_seed())  # The model may set its own.
        if isinstance(module, ImportedModule):
            model = module.model_settings
        analysis = AnalyzedModule(module, model, base_directory, bool(job and job.data.mask_labels))
        plan = _create_plan_without_graphs(analysis, model)
        cache = PlanCache(analysis, model)
        if cached_plan := cache.load_plan():
            plan = replace(cached_plan, adapter=plan.adapter)
        else:
            start_seconds = time.process_time()
            plan = add_frozen_prefix(_add_graphs(plan, analysis, model.compile, needs_predictions))
            plan = tighten_memory_estimates(plan)
            cache.store_plan(plan, time.process_time() - start_seconds)
        plan = add_custom_metrics(plan, analysis, custom_metrics, base_directory)
        initial_state = {name: tensor.to_numpy() for name, tensor in analysis.initial_state.items()}
        return plan, plan.flatten_state_dict(initial_state)


def _add_graphs(plan: Plan, analysis: AnalyzedModule, is_compiled: bool, needs_predictions: bool) -> Plan:
    """Return `plan` with its verified graphs. Unless `is_compiled`, omit those that cannot be compiled."""
    # Parameters that are initialized to 0 or 1 could mask an incorrect gradient.
    analysis.perturb_parameters(0.1)
    plan = replace(plan, is_separable=verification.is_separable(plan, analysis))
    compilation_passes = [_add_gradient_graph] if is_compiled else []
    if is_compiled or needs_predictions:
        compilation_passes.append(_add_prediction_graphs)
    compilation_passes.append(_add_criterion_graph)
    for add_graphs in compilation_passes:
        try:
            plan = add_graphs(plan, analysis)
        except UnsupportedFeatureError as error:
            if is_compiled:
                raise FedgeError(
                    f"The model cannot be compiled: it uses {error}.\nWrite that part another way, "
                    "or set model.compile = false and start each device with --trainer."
                ) from error
    return plan


@contextmanager
def _isolate_torch_state(seed: int) -> Iterator[None]:
    """Seed torch, suppress warnings and use one thread. Restore the previous state on exit."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # More threads are slower on batches this small.
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(previous_thread_count)


def _create_plan_without_graphs(analysis: AnalyzedModule, model: settings.Model) -> Plan:
    frozen_tensors = {get_input_name(name): analysis.initial_state[name] for name in analysis.frozen_names}
    inputs, labels = analysis.input_specs, analysis.label_specs
    min_length = verification.MIN_LENGTH if analysis.has_varying_length else analysis.max_length
    loss_path, separator, loss_name = analysis.loss_name.rpartition(":")
    return Plan(
        tensors=analysis.layout.tensors,
        state_dict_names=analysis.canonical_names,
        constants=frozen_tensors,
        x=next(iter(inputs.values())) if isinstance(inputs, dict) else inputs,
        y=next(iter(labels.values())) if isinstance(labels, dict) else labels,
        named_inputs=inputs if isinstance(inputs, dict) else UNSET,
        named_targets=labels if isinstance(labels, dict) else UNSET,
        target_kind=UNSET if model.target == "label" or model.target == "input" else model.target,
        min_length=min_length or UNSET,
        adapter=describe_adapter(analysis.module) or UNSET,
        loss=Path(loss_path).name + separator + loss_name,  # Devices must not see the server's directories.
        class_count=analysis.objective.class_count,
        class_weights=analysis.objective.class_weights,
        is_separable=False,
        example_bytes=_DEFAULT_EXAMPLE_BYTES,
    )


def _record_traces(
    analysis: AnalyzedModule, is_training: bool, record: Callable[[GraphRecorder], T]
) -> list[T]:
    """Return the result of `record` at each traced size."""
    is_large = analysis.layout.size >= MIN_LARGE_MODEL_SIZE
    results = []
    for size in analysis.traced_sizes:
        results.append(record(GraphRecorder(analysis, size, is_training)))
        if is_large or (analysis.has_large_activations and size == analysis.traced_sizes[-1]):
            gc.collect()  # A tracer holds its tensors in reference cycles.
    return results


def _merge_into_plan(plan: Plan, traces: list[Trace]) -> tuple[Plan, Graph]:
    """Merge `traces`. Return a copy of `plan` that includes the graph's constants, and the graph."""
    constants = dict(plan.constants)
    graph = merge_traces(traces, plan, constants)
    return replace(plan, constants=constants), graph


def _add_gradient_graph(plan: Plan, analysis: AnalyzedModule) -> Plan:
    """Return `plan` with a verified gradient graph, its random inputs and its memory use per example."""
    traces = _record_traces(analysis, True, GraphRecorder.trace_gradient)
    plan, graph = _merge_into_plan(plan, traces)
    plan = add_size_functions(replace(plan, gradient_graph=graph), traces)
    verification.verify_graph(plan, analysis, graph, verification.GRADIENT_REFERENCE)
    return plan


def _add_prediction_graphs(plan: Plan, analysis: AnalyzedModule) -> Plan:
    """Return `plan` with a verified inference graph and, if the loss compiles, the evaluation graphs."""
    trace_pairs = _record_traces(analysis, False, GraphRecorder.trace_predictions)
    plan, graph = _merge_into_plan(plan, [inference_trace for inference_trace, _ in trace_pairs])
    plan = replace(plan, inference_graph=graph)
    verification.verify_graph(plan, analysis, graph, verification.INFERENCE_REFERENCE)

    evaluation_traces = [trace for _, trace in trace_pairs if trace]
    if evaluation_traces:
        plan, graph = _merge_into_plan(plan, evaluation_traces)
        plan = replace(plan, evaluation_graph=graph)
        verification.verify_graph(plan, analysis, graph, verification.EVALUATION_REFERENCE)
        is_custom_loss = ":" in plan.loss
        if is_custom_loss and not verification.is_loss_decomposable(plan, analysis):
            plan = _add_whole_set_loss_graph(plan, analysis)

    with torch.random.fork_rng(devices=[]), analysis.preserve_state():
        x, _ = analysis.sample_batch(2)
        output_names = list(get_named_outputs(analysis.compute_detached_output(x, is_training=False)))
    if analysis.objective.output_name in output_names[1:]:
        plan = replace(plan, output_index=output_names.index(analysis.objective.output_name))
    return plan


def _add_whole_set_loss_graph(plan: Plan, analysis: AnalyzedModule) -> Plan:
    """Return `plan` with a verified graph that computes the loss from the outputs for a whole dataset."""
    traces = _record_traces(analysis, False, GraphRecorder.trace_whole_set_loss)
    plan, graph = _merge_into_plan(plan, traces)
    plan = replace(plan, whole_set_loss=graph)
    verification.verify_graph(plan, analysis, graph, verification.WHOLE_SET_LOSS_REFERENCE)
    return plan


def _add_criterion_graph(plan: Plan, analysis: AnalyzedModule) -> Plan:
    """Return `plan` with a verified graph of the loss and its gradient with respect to the outputs."""
    traces = _record_traces(analysis, True, GraphRecorder.trace_criterion)
    if traces[0].random_draws:
        return plan  # The device's own trainer must implement a loss that draws random numbers.
    plan, graph = _merge_into_plan(plan, traces)
    plan = replace(plan, criterion_graph=graph)
    verification.verify_graph(plan, analysis, graph, verification.CRITERION_REFERENCE)
    return plan
