"""Converts ONNX nodes to torch functions of the node's inputs, through onnx2pytorch.

That library copies weights into its layers and computes inference only. The operators that have weights or a
training mode are therefore defined here, so that each initializer stays one tensor in its own layout.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from onnx2pytorch.convert.operations import convert_operations
from torch import Tensor, nn

from fedge.errors import FedgeError

# It takes whether the module is in training mode, and the node's inputs, with None for an omitted one.
Operator: TypeAlias = Callable[..., Any]

# The position in ONNX's weights of each of torch's gates.
_GATE_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_DEFAULT_ACTIVATIONS = {
    "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"],
    "GRU": [b"Sigmoid", b"Tanh"],
    "RNN": [b"Tanh"],
}


def describe_node(node: onnx.NodeProto) -> str:
    """Return the name of `node` for error messages."""
    return f'the ONNX node "{node.name or node.output[0]}" ({node.op_type})'


def convert_node(node: onnx.NodeProto, opset_version: int, initializers: Mapping[str, Any]) -> Operator:
    """Return the torch function for `node`. Raise FedgeError if there is none."""
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    try:
        if node.op_type in ("Conv", "ConvTranspose"):
            kernel_shape = attributes.get("kernel_shape") or initializers[node.input[1]].dims[2:]
            return _convert_convolution(node, opset_version, [attributes.get("group", 1), 1, *kernel_shape])
        if node.op_type in _GATE_ORDERS:
            _validate_recurrence(node, attributes)
            return partial(_run_recurrence, node.op_type, attributes["hidden_size"])
        if node.op_type in _OPERATORS:
            return partial(_OPERATORS[node.op_type], attributes)
        layer = _convert_with_library(node, opset_version, [])
    except (NotImplementedError, KeyError, TypeError, ValueError) as error:
        raise FedgeError(f"The model cannot be imported: {describe_node(node)} has {error}") from error
    if node.op_type == "Concat":
        return lambda _, *inputs: layer(inputs)
    return lambda _, *inputs: layer(*inputs)


def _convert_with_library(node: onnx.NodeProto, opset_version: int, weights: list[onnx.TensorProto]) -> Any:
    graph = helper.make_graph([node], "node", [], [], weights)
    ((_, _, layer),) = convert_operations(graph, opset_version, enable_pruning=False)
    return layer


def _convert_convolution(node: onnx.NodeProto, opset_version: int, weight_shape: list[int]) -> Operator:
    """The library's layer supplies the padding and strides. It is called with the graph's own weights."""
    shapes = [weight_shape, weight_shape[:1]]
    placeholders = [
        numpy_helper.from_array(np.zeros(shape, np.float32), name)
        for name, shape in zip(filter(None, node.input[1:]), shapes, strict=False)
    ]
    layer: nn.Module = _convert_with_library(node, opset_version, placeholders)
    names = [name for name, _ in layer.named_parameters()]
    return lambda _, x, *weights: torch.func.functional_call(
        layer, dict(zip(names, weights, strict=False)), x
    )


def _compute_gemm(
    attributes: dict[str, Any], _: bool, a: Tensor, b: Tensor, c: Tensor | None = None
) -> Tensor:
    a = a.t() if attributes.get("transA") else a
    weight = b if attributes.get("transB") else b.t()
    alpha = attributes.get("alpha", 1)
    beta = attributes.get("beta", 1)
    if alpha == beta == 1 and (c is None or c.shape == weight.shape[:1]):
        return F.linear(a, weight, c)
    product = alpha * F.linear(a, weight)
    result: Tensor = product if c is None else product + beta * c
    return result


def _compute_matmul(_: dict[str, Any], __: bool, a: Tensor, b: Tensor) -> Tensor:
    return F.linear(a, b.t()) if b.ndim == 2 else a @ b


def _gather_slices(attributes: dict[str, Any], _: bool, data: Tensor, indices: Tensor) -> Tensor:
    """A lookup in a table is an embedding, from which the compiler infers the range of an integer input."""
    axis = attributes.get("axis", 0) % data.ndim
    if not indices.ndim:
        return data.select(axis, int(indices))
    if axis == 0 and data.ndim == 2 and isinstance(data, nn.Parameter):
        return F.embedding(indices.long(), data)
    indices = torch.where(indices < 0, indices + data.shape[axis], indices).long()
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    return data.index_select(axis, indices.flatten()).reshape(shape)


def _normalize_batch(
    attributes: dict[str, Any], is_training: bool, x: Tensor, scale: Tensor, bias: Tensor, *statistics: Tensor
) -> Tensor:
    """Train as torch's BatchNorm does. A frozen layer, or one value per channel, uses the statistics."""
    uses_batch = is_training and scale.requires_grad and x.numel() > x.shape[1]
    momentum = 1 - attributes.get("momentum", 0.9)
    mean, variance = statistics
    return F.batch_norm(x, mean, variance, scale, bias, uses_batch, momentum, attributes.get("epsilon", 1e-5))


def _normalize_instance(
    attributes: dict[str, Any], _: bool, x: Tensor, scale: Tensor, bias: Tensor
) -> Tensor:
    return F.group_norm(x, x.shape[1], scale, bias, attributes.get("epsilon", 1e-5))


def _normalize_layer(
    attributes: dict[str, Any], _: bool, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    shape = x.shape[attributes.get("axis", -1) :]
    bias = bias if bias is None else bias.expand(shape)
    return F.layer_norm(x, shape, scale.expand(shape), bias, attributes.get("epsilon", 1e-5))


def _apply_dropout(
    attributes: dict[str, Any], is_training: bool, x: Tensor, ratio: Tensor | None = None, _: object = None
) -> Tensor:
    return F.dropout(x, attributes.get("ratio", 0.5) if ratio is None else float(ratio), is_training)


_OPERATORS: dict[str, Operator] = {
    "BatchNormalization": _normalize_batch,
    "Dropout": _apply_dropout,
    "Gather": _gather_slices,
    "Gemm": _compute_gemm,
    "InstanceNormalization": _normalize_instance,
    "LayerNormalization": _normalize_layer,
    "MatMul": _compute_matmul,
}


def _validate_recurrence(node: onnx.NodeProto, attributes: dict[str, Any]) -> None:
    """Raise NotImplementedError for an option of the recurrent `node` that torch's layers lack."""
    default_activations = _DEFAULT_ACTIVATIONS[node.op_type]
    has_options = {
        "sequence_lens": any(node.input[4:5]),
        "peephole weights": any(node.input[7:]),
        "activations": attributes.get("activations", default_activations)
        not in (default_activations, 2 * default_activations),
        "direction = reverse": attributes.get("direction") == b"reverse",
        "linear_before_reset = 0": node.op_type == "GRU" and not attributes.get("linear_before_reset"),
        **{name: attributes.get(name) for name in ("clip", "input_forget", "layout")},
    }
    for option, is_present in has_options.items():
        if is_present:
            raise NotImplementedError(f"{option}, which torch's {node.op_type} lacks.")


def _run_recurrence(
    op_type: str,
    hidden_size: int,
    _: bool,
    x: Tensor,
    weight: Tensor,
    recurrent_weight: Tensor,
    *optional: Any,
) -> tuple[Tensor, ...]:
    """Return the outputs of an ONNX LSTM, GRU or RNN: the sequence, and then each final state."""
    bias, _sequence_lengths, *initial_states = (*optional, None, None, None, None)[:4]
    direction_count = len(weight)
    parameters = []
    for direction in range(direction_count):
        biases = () if bias is None else bias[direction].chunk(2)
        for tensor in weight[direction], recurrent_weight[direction], *biases:
            gates = tensor.split(hidden_size)
            parameters.append(torch.cat([gates[index] for index in _GATE_ORDERS[op_type]]))
    state_shape = (direction_count, x.shape[1], hidden_size)
    states = [
        x.new_zeros(state_shape) if state is None else state.expand(state_shape) for state in initial_states
    ]
    run_layer: Any = {"LSTM": torch.lstm, "GRU": torch.gru, "RNN": torch.rnn_tanh}[op_type]
    initial_state = states if op_type == "LSTM" else states[0]
    has_biases = bias is not None
    output, *final_states = run_layer(
        x, initial_state, parameters, has_biases, 1, 0.0, True, direction_count == 2, False
    )
    return output.unflatten(2, (direction_count, hidden_size)).transpose(1, 2), *final_states
