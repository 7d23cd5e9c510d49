"""Imports an ONNX model as a module whose state dict holds the graph's float initializers."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from broker_server.importers.base import ImportedModule, InputSignature, are_outputs_close
from broker_server.importers.onnx_operators import convert_node, describe_node
from broker_server.importers.onnx_weights import select_trainable_names, separate_merged_initializers
from broker_server.importers.trained_model import TrainedModel
from fedge.errors import FedgeError
from fedge.job_spec import JobSpec
from fedge.model.torch_utils import flatten_tensors
from fedge.plugins import wrap_user_errors

_SEGMENT_INPUT_NAME = "token_type_ids"  # A single text has zeros here, and data.text does not supply them.
_INTEGER_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
_SUPPORTED_TYPES = (onnx.TensorProto.FLOAT, *_INTEGER_TYPES)
_FIXED_BATCH_ADVICE = "Export it with a dynamic batch axis."


def read_model(path: Path) -> onnx.ModelProto:
    """Return the model in the file `path`, with any external data from that file's directory."""
    with wrap_user_errors(path.name):
        return onnx.load(path)


def serialize_model(model: onnx.ModelProto) -> bytes:
    """Return an ONNX file of `model`, without external data."""
    return bytes(model.SerializeToString())


def import_model(model: onnx.ModelProto, job: JobSpec) -> ImportedModule:
    """Return a module with a copy of the weights of `model`. Raise FedgeError if it cannot be trained."""
    model = copy.deepcopy(model)
    _normalize_model(model)
    _reject_unsupported_features(model.graph)
    return _GraphModule(model, job)


def load_weights(model: onnx.ModelProto, trained: TrainedModel) -> None:
    """Replace the float initializers of `model` with the `trained` ones."""
    trained.reject_standardization()
    _normalize_model(model)
    names = _map_state_dict_names(model.graph)
    for tensor in model.graph.initializer:
        if tensor.name in names:
            values = trained.get_tensor(names[tensor.name], tensor.dims)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


class _GraphModule(ImportedModule):
    """Runs the nodes of a graph in order."""

    def __init__(self, model: onnx.ModelProto, job: JobSpec) -> None:
        super().__init__(job)
        graph = model.graph
        initializers = {tensor.name: tensor for tensor in graph.initializer}
        opset_version = max(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
        self._model = model
        self._inputs = [value for value in graph.input if value.name not in initializers]
        self._operators = [convert_node(node, opset_version, initializers) for node in graph.node]
        self._names = _map_state_dict_names(graph)
        self._constants = {
            name: torch.tensor(numpy_helper.to_array(tensor))
            for name, tensor in initializers.items()
            if name not in self._names
        }
        self._declare_graph_inputs(job)
        products = [
            node.op_type for node in graph.node if node.op_type.startswith(("Conv", "Gemm", "MatMul"))
        ]
        self.ends_in_convolution = bool(products) and products[-1].startswith("Conv")

        trainable_names = select_trainable_names(model, job.model)
        normalizations = [node for node in graph.node if node.op_type.endswith("Normalization")]
        normalization_names = {name for node in normalizations for name in node.input[1:]}
        statistic_names = {name for node in normalizations for name in node.input[3:]}
        for name, key in self._names.items():
            tensor = torch.tensor(numpy_helper.to_array(initializers[name]))
            if name not in statistic_names:
                tensor = nn.Parameter(tensor, requires_grad=name in trainable_names)
            self.add_tensor(key, tensor, name in normalization_names)

    def compute_output(self, x: Any) -> Any:
        graph = self._model.graph
        values: dict[str, Any] = {"": None, **self._constants, **self._name_inputs(x)}
        values |= {name: self.get_tensor(key) for name, key in self._names.items()}
        batch_dependent_names = {value.name for value in self._inputs}
        for node, operator in zip(graph.node, self._operators, strict=True):
            inputs = [values[name] for name in node.input]
            if not batch_dependent_names.isdisjoint(node.input):
                batch_dependent_names.update(node.output)
                if (
                    self._fixed_batch_size
                    and node.op_type == "Reshape"
                    and node.input[0] in batch_dependent_names
                ):
                    inputs[1] = self._generalize_shape(inputs[1].tolist(), inputs[0])
            try:
                result = operator(self.training, *inputs)
            except Exception as error:
                advice = f". {_FIXED_BATCH_ADVICE}" if self._fixed_batch_size else ""
                cause = str(error).partition("\n")[0]
                error.args = (f"{cause}, in {describe_node(node)}{advice}",)
                raise
            values.update(
                zip(node.output, result if isinstance(result, tuple | list) else [result], strict=False)
            )
            values[""] = None
        outputs = {value.name: values[value.name] for value in graph.output}
        return outputs if len(outputs) > 1 else values[graph.output[0].name]

    def verify_import(self, x: Any) -> None:
        """Compare with onnxruntime. A graph with a fixed batch size runs once for each example."""
        x = self.convert_layout(x)
        actual_outputs = flatten_tensors(self.compute_output(x))
        feed = {}
        for value, tensor in zip(self._inputs, self._name_inputs(x).values(), strict=True):
            feed[value.name] = tensor.numpy().astype(
                helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            )
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(_serialize_inference_model(self._model), options)
        if not self._fixed_batch_size:
            expected_outputs = session.run(None, feed)
        else:
            results = [
                session.run(
                    None, {name: array[[row] * self._fixed_batch_size] for name, array in feed.items()}
                )
                for row in range(len(feed[self._inputs[0].name]))
            ]
            expected_outputs = [
                np.concatenate([rows[:1] for rows in output]) for output in zip(*results, strict=True)
            ]
        for value, actual, expected in zip(
            self._model.graph.output, actual_outputs, expected_outputs, strict=True
        ):
            if not are_outputs_close(actual, expected):
                advice = _FIXED_BATCH_ADVICE if self._fixed_batch_size else "Export it with another opset."
                raise FedgeError(
                    f'The output "{value.name}" of the imported model differs from onnxruntime\'s. {advice}'
                )

    def _declare_graph_inputs(self, job: JobSpec) -> None:
        signatures = {}
        batch_sizes = set()
        for value in self._inputs:
            tensor_type = value.type.tensor_type
            sizes = [
                dimension.dim_value if dimension.dim_value > 0 else None
                for dimension in tensor_type.shape.dim
            ]
            batch_sizes.update(sizes[:1])
            if sizes or len(self._inputs) > 1:  # Otherwise the shape is unknown.
                signatures[value.name] = InputSignature(
                    tuple(sizes[1:]), tensor_type.elem_type in _INTEGER_TYPES
                )
        self._fixed_batch_size = max(filter(None, batch_sizes), default=0)
        self.declare_inputs(signatures, job, is_channels_last=False)

    def _name_inputs(self, x: Any) -> dict[str, Tensor]:
        """Return the graph's inputs in order, from the batch `x`."""
        names = [value.name for value in self._inputs]
        if not isinstance(x, dict):
            return {names[0]: x}
        tensors = {_SEGMENT_INPUT_NAME: torch.zeros_like(next(iter(x.values())))} | x
        if not x.keys() <= set(names) <= tensors.keys():
            raise FedgeError(
                f"The job has the inputs {', '.join(x)}, but the ONNX model has {', '.join(names)}."
            )
        return {
            value.name: tensors[value.name].bool()
            if value.type.tensor_type.elem_type == onnx.TensorProto.BOOL
            else tensors[value.name]
            for value in self._inputs
        }

    def _generalize_shape(self, shape: list[int], data: Tensor) -> list[int]:
        """Return the target of a Reshape without the fixed batch size. `verify_import` checks the result."""
        if shape and -1 not in shape and 0 not in shape:
            return [-1, *shape[1:]]
        return [*data.shape[:1], *shape[1:]] if shape[:1] == [self._fixed_batch_size] else shape


def _normalize_model(model: onnx.ModelProto) -> None:
    """Inline the functions of `model`, and separate its merged weights. Its outputs stay the same."""
    if model.functions:
        model.CopyFrom(onnx.inliner.inline_local_functions(model))
    separate_merged_initializers(model)


def _reject_unsupported_features(graph: onnx.GraphProto) -> None:
    if not graph.node or not graph.output:
        raise FedgeError("The ONNX model has no nodes or no outputs.")
    for node in graph.node:
        if node.domain not in ("", "ai.onnx"):
            problem = f"is in the domain {node.domain}. Export standard operators, without optimizations."
        elif any(attribute.type == attribute.GRAPH for attribute in node.attribute):
            problem = "is control flow, which a plan cannot express. Export the model without it."
        elif any(word in node.op_type for word in ("uantize", "QLinear", "Integer")):
            problem = "is quantized, so it has no gradient. Use the float32 model."
        else:
            continue
        raise FedgeError(f"The model cannot be imported: {describe_node(node)} {problem}")
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    types |= {value.name: value.type.tensor_type.elem_type for value in graph.input}
    for name, data_type in types.items():
        if data_type not in _SUPPORTED_TYPES:
            type_name = onnx.TensorProto.DataType.Name(data_type).lower()
            raise FedgeError(f'The ONNX tensor "{name}" has the type {type_name}. Use the float32 model.')


def _map_state_dict_names(graph: onnx.GraphProto) -> dict[str, str]:
    """Map each float initializer to its state dict key, which is its own name if torch allows that."""
    names = [tensor.name for tensor in graph.initializer if tensor.data_type == tensor.FLOAT]
    prefixes = {name.rsplit(".", count)[0] for name in names for count in range(1, name.count(".") + 1)}
    reserved_names = {"", *dir(ImportedModule(JobSpec())), *dir(_GraphModule)}
    keys = {}
    for index, name in enumerate(names):
        is_valid = name not in prefixes and name[0] != "_" and reserved_names.isdisjoint(name.split("."))
        keys[name] = name if is_valid else f"initializer{index}_{name.replace('.', '_')}"
    return keys


def _serialize_inference_model(model: onnx.ModelProto) -> bytes:
    """Return `model` with its BatchNormalization and Dropout nodes in inference mode."""
    model = copy.deepcopy(model)
    for node in model.graph.node:
        if node.op_type == "Dropout":
            del node.input[2:]
        elif node.op_type == "BatchNormalization":
            del node.output[1:]
            for attribute in node.attribute:
                if attribute.name == "training_mode":
                    attribute.i = 0
    return serialize_model(model)
