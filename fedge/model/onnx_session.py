"""Creation of onnxruntime sessions. No other module imports onnxruntime."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from fedge import _core
from fedge.errors import FedgeError
from fedge.model.graph import (
    ConstantTensor,
    Graph,
    Node,
    Port,
    encode_onnx_model,
    has_kernels,
    select_constants,
)
from fedge.model.pages import release_free_memory

# Where a session's activations live. "heap": they are freed after each run. "arena": the session keeps their
# memory. "planned": it also keeps one block for each input shape, which is fastest but doubles that memory.
Allocation: TypeAlias = Literal["heap", "arena", "planned"]

_LOG_SEVERITY_FATAL = 4  # At lower levels, onnxruntime logs the errors that it also raises.
_MIN_EXTERNAL_BYTES = 2**16  # A larger constant bypasses the protobuf, which would hold two more copies.


def open_session(
    graph: Graph, constants: Mapping[str, ConstantTensor], threads: int, allocation: Allocation = "planned"
) -> Any:
    """Return an `onnxruntime.InferenceSession` for `graph`, with `threads` non-spinning threads.

    Raise FedgeError if onnxruntime rejects the graph.
    """
    onnxruntime, options = _create_options(threads)
    options.enable_cpu_mem_arena = allocation != "heap"
    options.enable_mem_pattern = allocation == "planned"
    arrays = {
        name: constant.to_numpy() for name, constant in _select_large_constants(constants, graph).items()
    }
    model = encode_onnx_model(graph, constants, external_names=arrays)
    with wrap_runtime_errors():
        if has_kernels(graph):
            options.register_custom_ops_library(_core.__file__)
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays.values()]
        if values:  # The session copies them.
            options.add_external_initializers(list(arrays), values)
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    if arrays:
        del arrays, values
        release_free_memory()
    return session


def open_model_session(onnx: bytes, threads: int) -> Any:
    """Return a session for the exported model `onnx`. Raise FedgeError if onnxruntime rejects it."""
    onnxruntime, options = _create_options(threads)
    with wrap_runtime_errors():
        return onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])


def _create_options(threads: int) -> tuple[Any, Any]:
    """Import onnxruntime without its telemetry, and return it with the options that all sessions share."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # The user's code may have imported it first.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_FATAL
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime, options


def _select_large_constants(
    constants: Mapping[str, ConstantTensor], graph: Graph
) -> dict[str, ConstantTensor]:
    used_constants = select_constants(constants, graph).items()
    return {name: constant for name, constant in used_constants if constant.nbytes >= _MIN_EXTERNAL_BYTES}


def run_graph(
    graph: Graph, constants: Mapping[str, ConstantTensor], feed: Mapping[str, NDArray[Any]]
) -> list[NDArray[Any]]:
    """Run `graph` once on `feed`, which may have unused entries. Raise FedgeError if it fails."""
    # With fixed shapes, onnxruntime evaluates Shape nodes in advance, so they keep no value alive.
    inputs = tuple(Port(port.name, port.dtype, feed[port.name].shape) for port in graph.inputs)
    session = open_session(Graph(inputs, graph.nodes, graph.outputs), constants, 1, "heap")
    with wrap_runtime_errors():
        return list(session.run(None, {port.name: feed[port.name] for port in inputs}))


def measure_value_shapes(
    graph: Graph, constants: Mapping[str, ConstantTensor], feed: Mapping[str, NDArray[Any]]
) -> dict[str, tuple[int, ...]]:
    """Return the shape of each entry of `feed`, and of each value that `graph` computes from it."""
    names = [name for node in graph.nodes for name in node.outputs]
    shape_nodes = tuple(Node("Shape", (name,), (f"shape/{name}",)) for name in names)
    outputs = tuple(
        Port(node.outputs[0], "int64", (f"rank{index}",)) for index, node in enumerate(shape_nodes)
    )
    # A session copies its constants, but not its inputs.
    weights = {
        name: constant.to_numpy() for name, constant in _select_large_constants(constants, graph).items()
    }
    inputs = (*graph.inputs, *(Port(name, array.dtype.name, array.shape) for name, array in weights.items()))
    other_constants = {name: constant for name, constant in constants.items() if name not in weights}
    shape_arrays = run_graph(
        Graph(inputs, graph.nodes + shape_nodes, outputs), other_constants, {**feed, **weights}
    )
    shapes = {name: tuple(shape.tolist()) for name, shape in zip(names, shape_arrays, strict=True)}
    return shapes | {name: values.shape for name, values in feed.items()}


@contextmanager
def wrap_runtime_errors() -> Iterator[None]:
    """Re-raise any exception as FedgeError, because onnxruntime's exceptions share no base class."""
    try:
        yield
    except Exception as error:
        raise FedgeError(f"onnxruntime could not run the plan: {error}") from error
