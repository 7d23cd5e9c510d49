"""Converts the job's declared inputs and targets to `TensorSpec`s, and samples random batches of them."""

from typing import Any, NamedTuple, TypeAlias

import msgspec
import torch
from torch import Tensor, nn

from fedge import settings
from fedge.errors import FedgeError
from fedge.model.batch import IGNORE_INDEX, MASK_NAME, TOKENS_NAME, get_port_values, map_arrays
from fedge.model.graph import ConstantTensor
from fedge.model.input_spec import TensorSpec

Tensors: TypeAlias = Tensor | dict[str, Tensor]
Specs: TypeAlias = TensorSpec | dict[str, TensorSpec]


class BatchSize(NamedTuple):
    """The dynamic dimensions of a batch."""

    example_count: int
    length: int  # The size of the varying axis, or 0 if there is none.


def create_input_specs(model: settings.Model, module: nn.Module) -> Specs:
    """Return the specs of the inputs that `model` declares. Raise FedgeError if they are invalid."""
    if not model.inputs:
        shape = model.input_shape
        if shape is None:
            first_layer = next(layer for layer in module.modules() if not list(layer.children()))
            if not isinstance(first_layer, nn.Linear) or not first_layer.in_features:
                raise FedgeError("Set model.input_shape to the shape of one example, such as [1, 28, 28].")
            shape = (first_layer.in_features,)
        tensor = settings.TensorSettings(shape=shape, type=model.input_type)
        return _create_spec("model.input_shape", tensor, model.max_length)
    if model.input_shape is not None:
        raise FedgeError(
            "model.input_shape describes a model with one input, but model.inputs or data.text names the "
            "inputs. Remove model.input_shape. model.max_length limits the length of a text."
        )
    if model.target == "input":
        raise FedgeError(
            'model.target = "input" needs a model with one input. For a language model, set it to '
            '"next_token". Otherwise, declare the input again in [model.targets].'
        )
    specs = {}
    for name, tensor in model.inputs.items():
        if name == MASK_NAME:
            tensor = msgspec.structs.replace(tensor, classes=2)
        elif name == TOKENS_NAME and tensor.padding is None:
            tensor = msgspec.structs.replace(tensor, padding=_find_pad_token(module))
        specs[name] = _create_spec(f"model.inputs.{name}", tensor, model.max_length)
    return specs


def create_target_specs(model: settings.Model) -> dict[str, TensorSpec]:
    """Return the specs of `model.targets`. The padding of a class index is also its ignored label."""
    specs = {}
    for name, tensor in model.targets.items():
        if tensor.classes:
            padding = IGNORE_INDEX if tensor.padding is None and tensor.shape else tensor.padding
            tensor = msgspec.structs.replace(tensor, type="integer", padding=padding)
        specs[name] = _create_spec(f"model.targets.{name}", tensor, model.max_length)
        if tensor.classes and tensor.padding is not None:
            specs[name] = msgspec.structs.replace(specs[name], ignored=(tensor.padding,))
    return specs


def _create_spec(job_key: str, tensor: settings.TensorSettings, max_length: int) -> TensorSpec:
    if tensor.shape.count("length") > 1:
        raise FedgeError(f'{job_key} has "length" more than once. Only one axis of a tensor may vary.')
    return TensorSpec(
        tuple(max_length if size == "length" else size for size in tensor.shape),
        "int64" if tensor.type == "integer" else "float32",
        ConstantTensor.from_numpy(tensor.classes - 1) if tensor.classes else None,
        length_axis=tensor.shape.index("length") if "length" in tensor.shape else msgspec.UNSET,
        padding=tensor.padding or msgspec.UNSET,
    )


def _find_pad_token(module: nn.Module) -> int | None:
    """Return the padding token of a transformers model, which may use it to find a sequence's end."""
    tokens = (getattr(getattr(layer, "config", None), "pad_token_id", None) for layer in module.modules())
    return next((token for token in tokens if isinstance(token, int) and token >= 0), None)


def get_primary_input(inputs: Any) -> Any:
    """Return the entry of `inputs` whose shape the targets follow: the tokens, or else the first."""
    return inputs.get(TOKENS_NAME, next(iter(inputs.values()))) if isinstance(inputs, dict) else inputs


def create_constant_batch(input_specs: Specs, size: BatchSize) -> Tensors:
    """Return inputs of zeros, which are valid whatever their range is, with an attention mask of ones."""
    x: Tensors = map_arrays(
        lambda spec: torch.zeros(spec.get_batch_shape(*size), dtype=getattr(torch, spec.dtype)), input_specs
    )
    if isinstance(x, dict) and MASK_NAME in x:
        x[MASK_NAME].fill_(1)
    return x


def sample_batch(input_specs: Specs, target_specs: Specs | None, size: BatchSize) -> tuple[Tensors, Any]:
    """Return random inputs and targets. Along a varying axis, only the last example has no padding."""
    x, y = (
        map_arrays(lambda spec: _sample_tensor(spec, size), specs) for specs in (input_specs, target_specs)
    )
    tensors = get_port_values(x, y)
    lengths = torch.arange(1, size.example_count + 1) * size.length // size.example_count
    is_padding = torch.arange(size.length) >= lengths.clamp_min(2)[:, None]
    for name, spec in get_port_values(input_specs, target_specs).items():
        tensor = tensors[name]
        if name == f"x/{MASK_NAME}" and tensor.ndim > 1:
            (tensor if spec.batch_length_axis else tensor[..., :1]).fill_(1)
        if spec.batch_length_axis:
            tensor.movedim(spec.batch_length_axis, 1)[is_padding] = spec.padding or 0
    return x, y


def _sample_tensor(spec: TensorSpec, size: BatchSize) -> Tensor:
    """Return a batch of `spec`, uniformly distributed from 0 to its maximum, or else to 1.

    The default range suits most modules, since it is valid for logarithms, roots and probabilities.
    """
    shape = spec.get_batch_shape(*size)
    max_values = torch.tensor(-1 if spec.max_values is None else spec.max_values.to_numpy())
    max_values = torch.where(max_values < 0, 1, max_values)
    if spec.dtype != "int64":
        values = torch.rand(shape) * max_values
        if spec.allows_nan:  # Only the later examples have NaN, so that micro-batches differ in total weight.
            values.view(size.example_count, -1)[size.example_count // 2 + 1 :, 1::2] = torch.nan
        return values
    values = (torch.rand(shape, dtype=torch.float64) * (max_values + 1)).long()
    if spec.ignored_labels:
        # Only the later examples are padded, so that micro-batches differ in total weight.
        is_padding = torch.rand(shape) < 0.5
        is_padding[: size.example_count // 2 + 1] = False
        values[is_padding] = spec.ignored_labels[0]
    return values
