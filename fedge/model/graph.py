"""An ONNX graph as plain data, and its protobuf encoding as an ONNX file.

A plan stores graphs in this form. The form cannot reference an external file, an operator domain or a
loop, and its operators come from an allowlist, so a graph can only do arithmetic.
"""

import io
import math
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Self, TypeAlias, cast

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedge.model.pages import move_to_file

Attribute: TypeAlias = int | float | str | tuple[int, ...]

OPSET = 19  # The first opset in which Equal compares strings.
IR_VERSION = 9
# The values of TensorProto.DataType in onnx.proto.
ELEMENT_TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "int16": 5, "int32": 6, "int64": 7, "string": 8, "bool": 9,
    "float16": 10, "float64": 11,
}  # fmt: skip
_OPERATOR_NAMES = """
    Abs Acos Add And ArgMax ArgMin Asin Atan AveragePool Cast Ceil Concat Conv ConvTranspose Cos Cosh CumSum
    Div Equal Erf Exp Expand Floor Gather GatherElements Gemm Greater GreaterOrEqual Identity IsNaN Less
    LessOrEqual Log LogSoftmax MatMul Max MaxPool Min Mod Mul Neg Not Or Pad Pow RandomNormalLike
    RandomUniformLike Range Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Round
    ScatterElements Shape Sigmoid Sign Sin Sinh Slice Softmax Split Sqrt Sub Tan Tanh TopK Transpose Trilu
    Where Xor
"""
# A hint with n outputs returns its first n inputs. Its other inputs and its attribute "parameters" let a
# kernel compute the same values instead. See `fedge.model.kernels`.
CONV_HINT = "ConvHint"  # A convolution or one of its gradients.
LSTM_HINT = "LstmHint"  # The forward or the backward pass of an LSTM layer.
HINTS = (CONV_HINT, LSTM_HINT)
OPERATORS = frozenset([*_OPERATOR_NAMES.split(), *HINTS])
_KERNEL_DOMAIN = "fedge"
_SIGMOID_ONE_NAME = "sigmoid/one"
# The protobuf wire types.
_WIRE_VARINT = 0
_WIRE_LENGTH_DELIMITED = 2
_WIRE_FIXED32 = 5


class ConstantTensor(msgspec.Struct, frozen=True, array_like=True):
    """A constant tensor. `data` holds its elements in row-major order, little-endian."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    def __post_init__(self) -> None:
        if self.dtype not in ELEMENT_TYPES or self.dtype == "string":
            raise ValueError(f"a tensor has the unsupported dtype {self.dtype}")
        expected_bytes = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        if min(self.shape, default=0) < 0 or len(self.data) != expected_bytes:
            raise ValueError(
                f"the data of a {self.dtype} tensor does not fill its shape: {len(self.data)} bytes"
            )

    @classmethod
    def from_numpy(cls, values: ArrayLike) -> Self:
        """Copy `values` into a constant of the same dtype and shape."""
        array = np.asarray(values)
        return cls(array.dtype.name, array.shape, array.tobytes())

    @property
    def nbytes(self) -> int:
        """The size of `data`."""
        return len(self.data)

    def to_numpy(self) -> NDArray[Any]:
        """Return a read-only view of `data`."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class DisposableTensor(ConstantTensor, frozen=True):
    """A view of a writable array, whose memory `encode_onnx_model` frees while it copies the values."""

    @classmethod
    def from_numpy(cls, values: ArrayLike) -> Self:
        """Wrap the contiguous `values` without a copy."""
        array = np.asarray(values)
        return cls(array.dtype.name, array.shape, cast(bytes, array.reshape(-1).view(np.uint8).data))


class Port(msgspec.Struct, frozen=True, array_like=True):
    """An input or an output of a graph. A string in `shape` names a dynamic dimension."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def __post_init__(self) -> None:
        if self.dtype not in ELEMENT_TYPES:
            raise ValueError(f"{self.name} has the unsupported dtype {self.dtype}")


class Node(msgspec.Struct, frozen=True, array_like=True):
    """One call of an operator. `inputs` and `outputs` are value names."""

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Attribute] = {}

    def __post_init__(self) -> None:
        if self.operator not in OPERATORS:
            raise ValueError(f"the operator {self.operator} is not supported")


class KernelNode(Node, frozen=True):
    """A call of the custom operator in `fedge._core`. A plan cannot contain one."""

    def __post_init__(self) -> None:
        pass


class Graph(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Nodes in topological order. A name that is neither an input nor a node's output is a constant."""

    inputs: tuple[Port, ...] = msgspec.field(name="inputs")
    nodes: tuple[Node, ...] = msgspec.field(name="nodes")
    outputs: tuple[Port, ...] = msgspec.field(name="outputs")


def select_constants(constants: Mapping[str, ConstantTensor], *graphs: Graph) -> dict[str, ConstantTensor]:
    """Return those of `constants` that a node of `graphs` reads."""
    names = (name for graph in graphs for node in graph.nodes for name in node.inputs)
    return {name: constants[name] for name in names if name in constants}


def has_kernels(graph: Graph) -> bool:
    """Return whether `graph` contains a `KernelNode`."""
    return any(isinstance(node, KernelNode) for node in graph.nodes)


def replace_hints(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield `nodes`, with an Identity node for each output of a hint."""
    for node in nodes:
        if node.operator in HINTS:
            for source, output in zip(node.inputs, node.outputs, strict=False):
                yield Node("Identity", (source,), (output,))
        else:
            yield node


def encode_onnx_model(
    graph: Graph,
    constants: Mapping[str, ConstantTensor | Sequence[str]],
    metadata: Mapping[str, str] | None = None,
    external_names: Collection[str] = (),
) -> bytes:
    """Return `graph` as a serialized ModelProto, with `metadata` and the `constants` that it uses.

    The constants in `external_names` have no data, which the session's options must supply.
    The integer literals here and in the other encoders are field numbers from onnx.proto.
    """
    nodes = [expanded for node in replace_hints(graph.nodes) for expanded in _expand_sigmoid(node)]
    constants = {**constants, _SIGMOID_ONE_NAME: ConstantTensor.from_numpy(np.float32(1))}
    used_names = {name for node in nodes for name in node.inputs}
    graph_parts: list[bytes | ConstantTensor] = [
        *(_encode_field(1, _encode_node(node)) for node in nodes),
        _encode_field(2, "fedge"),
        *(
            part
            for name, value in constants.items()
            if name in used_names
            for part in _encode_initializer(name, value, name in external_names)
        ),
        *(_encode_field(11, _encode_port(port)) for port in graph.inputs),
        *(_encode_field(12, _encode_port(port)) for port in graph.outputs),
    ]
    model_fields = [
        _encode_field(1, IR_VERSION),
        _encode_field(2, "fedge"),
        _encode_field(8, _encode_field(2, OPSET)),
        encode_metadata(metadata or {}),
    ]
    if has_kernels(graph):
        model_fields.append(_encode_field(8, _encode_field(1, _KERNEL_DOMAIN) + _encode_field(2, 1)))
    graph_bytes = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in graph_parts)
    # A packed tensor is decoded only here, so the weights are in memory once.
    header = b"".join([*model_fields, _encode_length_prefix(7, graph_bytes)])
    output = io.BytesIO(bytes(len(header) + graph_bytes))
    for part in (header, *graph_parts):
        if isinstance(part, DisposableTensor):
            move_to_file(np.frombuffer(part.data, np.uint8), output)
        else:
            output.write(part if isinstance(part, bytes) else part.to_numpy().data)
    return output.getvalue()


def encode_metadata(metadata: Mapping[str, str]) -> bytes:
    """Return the fields of a serialized ModelProto that hold `metadata`."""
    properties = [_encode_field(1, key) + _encode_field(2, text) for key, text in metadata.items()]
    return _encode_repeated_field(14, properties)


def _expand_sigmoid(node: Node) -> list[Node]:
    """Replace a Sigmoid node with 1 / (1 + exp(-x)), and return any other node unchanged.

    onnxruntime's Sigmoid has an absolute error of 1e-7 and is 0 below -18. A logarithm of the result
    magnifies that error, and so does Adam in the gradient of a saturated unit.
    """
    if node.operator != "Sigmoid":
        return [node]
    negated, exponential, denominator = (f"{node.outputs[0]}/sigmoid{index}" for index in range(3))
    return [
        Node("Neg", node.inputs, (negated,)),
        Node("Exp", (negated,), (exponential,)),
        Node("Add", (exponential, _SIGMOID_ONE_NAME), (denominator,)),
        Node("Reciprocal", (denominator,), node.outputs),
    ]


def _encode_node(node: Node) -> bytes:
    """Return a serialized NodeProto."""
    attributes = [_encode_attribute(name, value) for name, value in node.attributes.items()]
    value_names = _encode_repeated_field(1, node.inputs) + _encode_repeated_field(2, node.outputs)
    domain = _encode_field(7, _KERNEL_DOMAIN) if isinstance(node, KernelNode) else b""
    return value_names + _encode_field(4, node.operator) + _encode_repeated_field(5, attributes) + domain


def _encode_attribute(name: str, value: Attribute) -> bytes:
    """Return a serialized AttributeProto. Field 20 is its AttributeType."""
    if isinstance(value, float):
        content = _encode_field(20, 1) + _encode_field(2, value)
    elif isinstance(value, int):
        content = _encode_field(20, 2) + _encode_field(3, value)
    elif isinstance(value, str):
        content = _encode_field(20, 3) + _encode_field(4, value)
    else:
        content = _encode_field(20, 7) + _encode_repeated_field(8, value)
    return _encode_field(1, name) + content


def _encode_initializer(
    name: str, value: ConstantTensor | Sequence[str], is_external: bool
) -> list[bytes | ConstantTensor]:
    """Return the parts of a graph's field with a TensorProto. A tensor among them stands for its data.

    A sequence of strings becomes a one-dimensional tensor.
    """
    header = _encode_field(8, name)
    if isinstance(value, Sequence):
        header += _encode_field(1, len(value)) + _encode_field(2, ELEMENT_TYPES["string"])
        return [_encode_field(5, header + _encode_repeated_field(6, value))]
    header += _encode_repeated_field(1, value.shape) + _encode_field(2, ELEMENT_TYPES[value.dtype])
    if is_external:  # The location is empty, so the tensor can never refer to a file.
        location = _encode_field(13, _encode_field(1, "location") + _encode_field(2, ""))
        return [_encode_field(5, header + location + _encode_field(14, 1))]
    header += _encode_length_prefix(9, value.nbytes)
    return [_encode_length_prefix(5, len(header) + value.nbytes) + header, value]


def _encode_port(port: Port) -> bytes:
    """Return a serialized ValueInfoProto."""
    dimensions = [_encode_field(2 if isinstance(size, str) else 1, size) for size in port.shape]
    shape = _encode_repeated_field(1, dimensions)
    tensor_type = _encode_field(1, ELEMENT_TYPES[port.dtype]) + _encode_field(2, shape)
    return _encode_field(1, port.name) + _encode_field(2, _encode_field(1, tensor_type))


def _encode_repeated_field(field_number: int, values: Iterable[int | str | bytes]) -> bytes:
    return b"".join(_encode_field(field_number, value) for value in values)


def _encode_field(field_number: int, value: int | float | str | bytes) -> bytes:
    if isinstance(value, int):
        return _encode_tag(field_number, _WIRE_VARINT) + _encode_varint(value % 2**64)
    if isinstance(value, float):
        return _encode_tag(field_number, _WIRE_FIXED32) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return _encode_length_prefix(field_number, len(data)) + data


def _encode_length_prefix(field_number: int, size: int) -> bytes:
    return _encode_tag(field_number, _WIRE_LENGTH_DELIMITED) + _encode_varint(size)


@cache
def _encode_tag(field_number: int, wire_type: int) -> bytes:
    return _encode_varint(field_number << 3 | wire_type)


def _encode_varint(value: int) -> bytes:
    data = bytearray()
    while value > 127:
        data.append(value & 127 | 128)
        value >>= 7
    data.append(value)
    return bytes(data)
