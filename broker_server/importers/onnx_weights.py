"""Decides which initializers of an ONNX graph are trained. ONNX does not tell weights from constants."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from fedge import settings
from fedge.errors import FedgeError

# The indices of the inputs that are weights.
_WEIGHT_INPUTS = {
    "BatchNormalization": (1, 2),
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "GRU": (1, 2, 3),
    "Gather": (0,),
    "Gemm": (0, 1, 2),
    "GroupNormalization": (1, 2),
    "InstanceNormalization": (1, 2),
    "LSTM": (1, 2, 3),
    "LayerNormalization": (1, 2),
    "MatMul": (0, 1),
    "PRelu": (1,),
    "RMSNormalization": (1,),
    "RNN": (1, 2, 3),
}
# An initializer in any other input than these, such as a clipping bound or an initial state, is a constant.
_AMBIGUOUS_OPERATORS = {"Add", "Einsum", "Exp", "Expand", "Mul", "Sigmoid", "Softmax", "Tile"}
_REARRANGING_OPERATORS = {
    "Cast", "Concat", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip
_PRODUCT_OPERATORS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_WEIGHT_NAME_PATTERN = re.compile(r"(^|[./_])(weight|bias|kernel|gamma|beta)(:0)?$")
_TORCH_KIND_KEY = "pkg.torch.export.graph_signature.InputSpec.kind"
_TORCH_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_TORCH_NAMESPACE_KEY = "namespace"
_TORCH_NORMALIZATIONS = ("group_norm.default", "layer_norm.default")
_TORCH_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_MAX_MERGED_SIZE = 1024  # torch's exporter merges equal initializers of up to this many elements.


class _Use(NamedTuple):
    """One input of one node."""

    node: onnx.NodeProto
    input_index: int


def separate_merged_initializers(model: onnx.ModelProto) -> None:
    """Give each layer its own copy of a weight that an exporter merged with an equal one.

    torch's older exporter leaves an Identity node under the name of each copy. Other exporters leave no
    trace, but a weight whose elements are all equal, such as a new bias, is not a tied one.
    """
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == tensor.FLOAT}
    output_names = {output.name for output in graph.output}

    def add_copy(tensor: onnx.TensorProto, name: str) -> None:
        initializers[name] = graph.initializer.add()
        initializers[name].CopyFrom(tensor)
        initializers[name].name = name

    for node in list(graph.node):
        is_copy = node.op_type == "Identity" and node.input[0] in initializers
        if is_copy and model.producer_name == "pytorch" and node.output[0] not in output_names:
            add_copy(initializers[node.input[0]], node.output[0])
            graph.node.remove(node)
    uses = _list_uses(graph)
    for name, tensor in list(initializers.items()):
        groups = _group_by_layer(uses[name], model)
        if len(groups) > 1 and tensor.dims and len(np.unique(numpy_helper.to_array(tensor))) == 1:
            for copy_index, group in enumerate(groups[1:], 1):
                add_copy(tensor, f"{name}_copy{copy_index}")
                for use in group:
                    use.node.input[use.input_index] = f"{name}_copy{copy_index}"


def select_trainable_names(model: onnx.ModelProto, model_settings: settings.Model) -> set[str]:
    """Return the names of the initializers to train. Raise FedgeError if the job must decide on some."""
    graph = model.graph
    tensors = [tensor for tensor in graph.initializer if tensor.data_type == tensor.FLOAT]
    for key, patterns in ("trainable", model_settings.trainable), ("frozen", model_settings.frozen):
        for pattern in patterns:
            if not any(fnmatchcase(tensor.name, pattern) for tensor in tensors):
                raise FedgeError(
                    f'"{pattern}" in model.{key} matches no float initializer. '
                    f"The last ones are {', '.join(tensor.name for tensor in tensors[-10:])}."
                )
    classifier = _InitializerClassifier(model)
    trainable_names = set()
    undecided_names = []
    for tensor in tensors:
        if any(fnmatchcase(tensor.name, pattern) for pattern in model_settings.trainable):
            is_trainable = (
                tensor.name in model_settings.trainable or classifier.is_weight(tensor) is not False
            )
        elif any(fnmatchcase(tensor.name, pattern) for pattern in model_settings.frozen):
            is_trainable = False
        elif (is_weight := classifier.is_weight(tensor)) is None:
            undecided_names.append(f"{tensor.name} {list(tensor.dims)}")
            continue
        else:
            is_trainable = is_weight
        if is_trainable:
            trainable_names.add(tensor.name)
            if tensor.name not in model_settings.trainable:
                classifier.reject_merged_weight(tensor)
    if undecided_names:
        raise FedgeError(
            f"The ONNX file does not say whether these initializers are weights or constants: "
            f"{', '.join(undecided_names)}. Name each in model.trainable or model.frozen."
        )
    return trainable_names


class _InitializerClassifier:
    """Tells weights from constants by the exporter's metadata, the nodes that use them, and their names."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self._model = model
        self._uses = _list_uses(graph)
        self._producers = {name: node for node in graph.node for name in node.output}
        self._torch_kinds = {value.name: _get_metadata(value, _TORCH_KIND_KEY) for value in graph.value_info}
        self._has_torch_signature = bool(_get_metadata(graph, _TORCH_SIGNATURE_KEY))

    def is_weight(self, tensor: onnx.TensorProto) -> bool | None:
        """Return whether `tensor` is a weight, or None if the graph does not show it."""
        if kind := self._torch_kinds.get(re.sub(r"_copy\d+$", "", tensor.name)):
            return kind == "PARAMETER"
        uses = list(self._follow_uses(tensor.name))
        if any(self._is_weight_input(use, tensor) for use in uses):
            return True
        if not any(use.node.op_type in _AMBIGUOUS_OPERATORS or use.node.op_type == "Concat" for use in uses):
            return False
        if _WEIGHT_NAME_PATTERN.search(tensor.name):
            return True
        # torch's older exporter stores a literal as a node, so even a scalar initializer may be a weight.
        stores_literals = self._model.producer_name != "pytorch" or self._has_torch_signature
        return False if np.prod(tensor.dims) == 1 and stores_literals else None

    def reject_merged_weight(self, tensor: onnx.TensorProto) -> None:
        """Raise FedgeError if torch's exporter may have merged `tensor` from the weights of two layers."""
        groups = _group_by_layer(self._uses[tensor.name], self._model)
        roles = {(group[0].node.op_type, group[0].input_index) for group in groups}
        if (
            self._has_torch_signature
            and len(roles) < len(groups)
            and np.prod(tensor.dims) <= _MAX_MERGED_SIZE
        ):
            raise FedgeError(
                f'Several layers use the initializer "{tensor.name}". If they share that weight, name it in '
                "model.trainable. If their weights were merely equal, export with optimize=False."
            )

    def _follow_uses(self, name: str) -> Iterator[_Use]:
        """Yield the uses of the value `name`, and those of its rearrangements."""
        for use in self._uses[name]:
            yield use
            is_data = use.input_index == 0 or use.node.op_type == "Concat"
            if use.node.op_type in _REARRANGING_OPERATORS and is_data and self._is_constant(use.node):
                for output_name in use.node.output:
                    yield from self._follow_uses(output_name)

    def _is_constant(self, node: onnx.NodeProto) -> bool:
        """Return whether the data that the rearranging `node` reads comes only from initializers."""
        for name in node.input if node.op_type == "Concat" else node.input[:1]:
            producer = self._producers.get(name)
            if producer and not (producer.op_type in _REARRANGING_OPERATORS and self._is_constant(producer)):
                return False
        return True

    def _is_weight_input(self, use: _Use, tensor: onnx.TensorProto) -> bool:
        node = use.node
        is_normalization = _get_metadata(node, _TORCH_NAMESPACE_KEY).endswith(_TORCH_NORMALIZATIONS)
        if is_normalization and tensor.name.startswith("val_"):
            # The exporter gives the normalization constant inputs, and reshapes a GroupNorm's own weights.
            return node.op_type in ("Add", "Mul") and len(tensor.dims) > 0
        if node.op_type == "Add":  # The bias of a product.
            producer = self._producers.get(node.input[1 - use.input_index])
            return bool(producer and producer.op_type in _PRODUCT_OPERATORS and self._has_weight(producer))
        return use.input_index in _WEIGHT_INPUTS.get(node.op_type, ())

    def _has_weight(self, product: onnx.NodeProto) -> bool:
        """Return False for a product of two activations, such as attention scores that take a mask."""
        producer = self._producers.get(product.input[1])
        return not producer or (producer.op_type in _REARRANGING_OPERATORS and self._is_constant(producer))


def _list_uses(graph: onnx.GraphProto) -> defaultdict[str, list[_Use]]:
    uses = defaultdict(list)
    for node in graph.node:
        for index, name in enumerate(node.input):
            uses[name].append(_Use(node, index))
    return uses


def _group_by_layer(uses: list[_Use], model: onnx.ModelProto) -> list[list[_Use]]:
    """Group `uses` by the torch module that made them, if the exporter recorded it, or else by node."""
    groups = defaultdict(list)
    for index, use in enumerate(uses):
        if scopes := _get_metadata(use.node, _TORCH_SCOPES_KEY):
            key: object = (*ast.literal_eval(scopes)[:-1], use.node.op_type, use.input_index)
        else:
            is_older_torch = model.producer_name == "pytorch" and not model.graph.metadata_props
            key = None if is_older_torch else index
        groups[key].append(use)
    return list(groups.values())


def _get_metadata(proto: onnx.GraphProto | onnx.NodeProto | onnx.ValueInfoProto, key: str) -> str:
    return next((str(entry.value) for entry in proto.metadata_props if entry.key == key), "")
