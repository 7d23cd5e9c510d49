"""Imports a Keras 3 model. Keras runs its own layers on torch, with the weights held by a torch module."""

import logging
import re
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np
import torch
from keras.src.losses.losses import LossFunctionWrapper
from msgspec.structs import replace
from torch import Tensor, nn

from broker_server.importers.base import (
    ImportedLoss,
    ImportedModule,
    InputSignature,
    add_penalties,
    are_outputs_close,
)
from broker_server.importers.trained_model import TrainedModel
from fedge.errors import FedgeError
from fedge.job_spec import JobSpec
from fedge.model.torch_utils import call_module, flatten_tensors
from fedge.plugins import wrap_user_errors

_NORMALIZATION_TYPES = (
    keras.layers.BatchNormalization,
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
    keras.layers.RMSNormalization,
)
_TRAINING_METHODS = ("train_step", "compute_loss")
_CLIPPING_OPTIONS = ("clipnorm", "clipvalue", "global_clipnorm")
# With its default options, each of these Keras losses equals the built-in loss.
_EQUIVALENT_LOSSES = {
    keras.losses.SparseCategoricalCrossentropy: "cross_entropy",
    keras.losses.CategoricalCrossentropy: "cross_entropy",
    keras.losses.BinaryCrossentropy: "binary_cross_entropy",
    keras.losses.MeanSquaredError: "mse",
    keras.losses.MeanAbsoluteError: "mae",
    keras.losses.Huber: "huber",
}
# Each of these takes the same target as the built-in loss. Any other takes floats in the output's shape.
_RELATED_LOSSES = _EQUIVALENT_LOSSES | {
    keras.losses.CategoricalFocalCrossentropy: "cross_entropy",
    keras.losses.BinaryFocalCrossentropy: "binary_cross_entropy",
}
_ONE_HOT_LOSSES = (keras.losses.CategoricalCrossentropy, keras.losses.CategoricalFocalCrossentropy)

log = logging.getLogger(__name__)


class _Weight(NamedTuple):
    """A Keras variable, and the layer that owns it."""

    variable: Any
    layer: Any


def read_model(path: Path) -> Any:
    """Return the model in the .keras file `path`. Keras's safe mode runs no code from it."""
    with wrap_user_errors(path.name):
        return keras.saving.load_model(path, safe_mode=True)


def serialize_model(model: Any) -> bytes:
    """Return a .keras file of `model`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.keras"
        model.save(path)
        return path.read_bytes()


def import_model(model: Any, job: JobSpec) -> ImportedModule:
    """Return a module with a copy of the weights of `model`. Raise FedgeError if it would train otherwise."""
    if keras.backend.backend() != "torch":
        raise FedgeError(
            f"Keras runs on {keras.backend.backend()}, but fedge needs its torch back end. Set "
            "KERAS_BACKEND=torch before Keras is imported, or save the model and name its .keras file."
        )
    if not isinstance(model, keras.Model):
        raise FedgeError(f"{type(model).__name__} is not a keras.Model. Wrap it in keras.Sequential.")
    if not model.built:
        if not job.model.input_shape or "length" in job.model.input_shape:
            raise FedgeError("The Keras model is not built. Call it once, or set model.input_shape.")
        _build_model(model, job.model.input_shape)
    _reject_unsupported_features(model)
    return _KerasModule(model, job)


def load_weights(model: Any, trained: TrainedModel) -> None:
    """Assign the `trained` weights to `model`, on any back end."""
    trained.reject_standardization()
    if not model.built:
        _build_model(model, trained.input_shape)
    weights = _list_weights(model)
    values = [trained.get_tensor(name, weight.variable.shape) for name, weight in weights.items()]
    for weight, value in zip(weights.values(), values, strict=True):
        weight.variable.assign(value)


class _KerasModule(ImportedModule):
    """Calls a Keras model in a stateless scope, which substitutes this module's tensors for its variables."""

    def __init__(self, model: Any, job: JobSpec) -> None:
        keras_loss = _get_compiled_loss(model)
        super().__init__(job, keras_loss and _convert_loss(keras_loss))
        # As an attribute, the model would add its own parameters to this module.
        self._get_model: Callable[[], Any] = lambda: model
        from_logits = (
            keras_loss.get_config().get("from_logits") if type(keras_loss) in _RELATED_LOSSES else None
        )
        # The compiler inspects a module's attributes for Python state that changes between calls.
        self._custom_layers = [
            layer for layer in _list_layers(model) if not type(layer).__module__.startswith("keras.")
        ]
        self._needs_final_activation = from_logits is False
        if from_logits:
            self.final_activation = None  # The compiler then rejects a model that ends in one.
        has_class_indices = len(job.data.label_names) == 1 or job.data.classes or job.model.target != "label"
        if isinstance(keras_loss, _ONE_HOT_LOSSES) and not has_class_indices:
            self.model_settings = replace(self.model_settings, target="probabilities")
        signatures = _get_input_signatures(model)
        self._input_names = list(signatures)
        self.declare_inputs(signatures, job, keras.config.image_data_format() == "channels_last")

        weights = _list_weights(model)
        self._get_weights: Callable[[], dict[str, _Weight]] = lambda: weights
        trainable_ids = set(map(id, model.trainable_weights))
        for name, (variable, layer) in weights.items():
            tensor = variable.value.detach().cpu().clone()
            is_trainable = id(variable) in trainable_ids
            if is_trainable or (not layer.trainable and tensor.is_floating_point()):
                tensor = nn.Parameter(tensor, requires_grad=is_trainable)
            self.add_tensor(name, tensor, isinstance(layer, _NORMALIZATION_TYPES))

    def compute_output(self, x: Any) -> Any:
        model = self._get_model()
        mapping = [(weight.variable, self.get_tensor(name)) for name, weight in self._get_weights().items()]
        with _run_on_torch_generator(), keras.StatelessScope(mapping, collect_losses=True) as scope:
            output = model(self._order_inputs(x), training=self.training)
            add_penalties(lambda: [loss.sum() for loss in model.losses])
            for layer in _list_layers(model):
                layer._clear_losses()
        with torch.no_grad():
            for variable, tensor in mapping:
                if (value := scope.get_current_value(variable)) is not tensor:
                    tensor.copy_(value)
        return output

    def verify_import(self, x: Any) -> None:
        inputs = self.convert_layout(x)
        with _run_on_torch_generator(), torch.random.fork_rng(devices=[]):
            expected = self._get_model()(self._order_inputs(inputs), training=False)
        pairs = zip(flatten_tensors(self.compute_output(inputs)), flatten_tensors(expected), strict=True)
        if not all(are_outputs_close(tensor, reference.detach()) for tensor, reference in pairs):
            raise FedgeError("The Keras model gives another output when imported. Keep its state in weights.")
        if self._needs_final_activation and not isinstance(call_module(self, x), dict):
            raise FedgeError(
                f"The Keras model's loss takes probabilities, but the model does not end in a "
                f"{self.final_activation}. Add that activation, or give the loss from_logits=True."
            )
        if self.loss and getattr(expected, "_keras_mask", None) is not None:
            raise FedgeError(
                "The Keras model's output has a mask, which its loss would apply. Leave the model "
                "uncompiled, and label the padded positions -100."
            )

    def _order_inputs(self, x: Any) -> Any:
        """Return `x` in the structure of the model's inputs."""
        if not isinstance(x, dict) or not self._input_names:
            return x
        if x.keys() != set(self._input_names):
            raise FedgeError(
                f"The job has the inputs {', '.join(x)}, but the Keras model has "
                f"{', '.join(self._input_names)}. Give each keras.Input the name of one in [model.inputs]."
            )
        model = self._get_model()
        tensors = [x[name] for name in self._input_names]
        return keras.tree.pack_sequence_as(model.input, tensors) if len(tensors) > 1 else tensors[0]


@contextmanager
def _run_on_torch_generator() -> Iterator[None]:
    """Run Keras on the CPU with torch's default generator. An error names the layer that raised it.

    A plan takes its random numbers as inputs, which a device derives from the job's seed.
    """

    def get_generator(seed: object) -> None:
        if isinstance(seed, int):
            raise FedgeError(
                f"Each call repeats the random numbers of the fixed seed {seed}. "
                "Pass a keras.random.SeedGenerator instead"
            )

    filters_tracebacks = keras.config.is_traceback_filtering_enabled()
    keras.config.disable_traceback_filtering()
    try:
        with (
            keras.device("cpu"),
            mock.patch("keras.src.backend.torch.random.torch_seed_generator", get_generator),
        ):
            yield
    except Exception as error:
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        layers = [owner for owner in owners if isinstance(owner, keras.Layer)]
        if layers and error.args:
            error.args = (f"{error.args[0]}, in {_describe_layer(layers[-1])}", *error.args[1:])
        raise
    finally:
        if filters_tracebacks:
            keras.config.enable_traceback_filtering()


def _build_model(model: Any, input_shape: tuple[Any, ...]) -> None:
    model(np.zeros((2, *input_shape), np.float32))


def _list_layers(model: Any) -> list[Any]:
    """Return `model` and every layer inside it, including those that a layer holds as attributes."""
    return list(model._flatten_layers())


def _describe_layer(layer: Any) -> str:
    return f'the Keras layer "{layer.name}" ({type(layer).__name__})'


def _list_weights(model: Any) -> dict[str, _Weight]:
    """Return the weights of `model` in Keras's order, under names such as "dense_0.kernel".

    Layers are numbered by type. Keras's own names depend on the models that the process has built before.
    """
    owners = {id(variable): layer for layer in _list_layers(model) for variable in layer.weights}
    layer_names: dict[int, str] = {}
    type_counts: Counter[str] = Counter()
    weights: dict[str, _Weight] = {}
    for variable in model.weights:
        layer = owners[id(variable)]
        if id(layer) not in layer_names:
            type_name = type(layer).__name__.lower()
            layer_names[id(layer)] = f"{type_name}_{type_counts[type_name]}"
            type_counts[type_name] += 1
        variable_name = re.sub(r"^variable_\d+$", "variable", variable.name).replace(".", "_")
        name = f"{layer_names[id(layer)]}.{variable_name}"
        while name in weights or hasattr(nn.Module(), name.rpartition(".")[2]):
            name += "_"
        weights[name] = _Weight(variable, layer)
    return weights


def _get_input_signatures(model: Any) -> dict[str, InputSignature]:
    """Return the declared inputs of `model`. A subclassed model declares none."""
    inputs = getattr(model, "inputs", None) or []
    return {tensor.name: InputSignature(tuple(tensor.shape[1:]), "int" in tensor.dtype) for tensor in inputs}


def _reject_unsupported_features(model: Any) -> None:
    """Raise FedgeError for each part of Keras's training that a plan cannot express."""
    for name in _TRAINING_METHODS:
        if getattr(type(model), name) is not getattr(keras.Model, name):
            raise FedgeError(
                f"{type(model).__name__} overrides {name}, which fedge does not call. "
                "Use add_loss in a layer, or a custom model.loss."
            )
    for layer in _list_layers(model):
        if layer.dtype_policy.name != "float32" and not isinstance(layer, keras.layers.InputLayer):
            raise FedgeError(
                f"The dtype policy of {_describe_layer(layer)} is {layer.dtype_policy.name}. Use float32."
            )
        if getattr(layer, "stateful", False):
            raise FedgeError(
                f"A device shuffles its examples, so {_describe_layer(layer)} cannot be stateful."
            )
    for variable, layer in _list_weights(model).values():
        if variable.constraint is not None and variable.trainable:
            raise FedgeError(
                f'The weight "{variable.name}" of {_describe_layer(layer)} has a constraint, which Keras '
                "applies after each step and a device does not. Remove it, or use a regularizer."
            )
    if optimizer := getattr(model, "optimizer", None):
        for name in _CLIPPING_OPTIONS:
            if getattr(optimizer, name, None):
                raise FedgeError(f"The Keras optimizer has {name}, but a device does not clip. Remove it.")
        log.info(
            "Devices train with the job's [training] table, and not with the model's %s.", optimizer.name
        )


def _get_compiled_loss(model: Any) -> Any:
    """Return the loss that `model` was compiled with, as a `keras.Loss`, or None."""
    losses = keras.tree.flatten(getattr(model, "loss", None) or [])
    if not losses:
        return None
    loss_weights = keras.tree.flatten(model.get_compile_config().get("loss_weights") or 1)
    if len(losses) > 1 or len(getattr(model, "outputs", None) or []) > 1 or loss_weights != [1]:
        raise FedgeError(
            "The Keras model is compiled with several outputs or with loss_weights. Leave it uncompiled, "
            "and set model.output, or combine the outputs in a custom model.loss."
        )
    loss = keras.losses.get(losses[0])
    if isinstance(loss, keras.Loss):
        return loss
    for loss_type in _RELATED_LOSSES:
        if loss_type().fn is loss:
            return loss_type()
    return LossFunctionWrapper(loss, name=getattr(loss, "__name__", "loss"))


def _convert_loss(keras_loss: Any) -> ImportedLoss:
    """Return the built-in equivalent of `keras_loss`, or else a loss that calls it."""
    loss_type = type(keras_loss)
    if loss_type not in _RELATED_LOSSES:
        return _wrap_loss(keras_loss, "mse")
    config = keras_loss.get_config()
    if "from_logits" in config:  # The module returns the input of the final activation too.
        config["from_logits"] = True
    default_config = loss_type().get_config()
    changed_keys = {key for key, value in config.items() if value != default_config[key]}
    if loss_type in _EQUIVALENT_LOSSES and changed_keys <= {"name", "from_logits"}:
        return ImportedLoss(_EQUIVALENT_LOSSES[loss_type])
    if config.get("ignore_class") is not None:
        raise FedgeError("The Keras loss has ignore_class. Remove it, and label those positions -100.")
    return _wrap_loss(loss_type.from_config(config), _RELATED_LOSSES[loss_type])


def _wrap_loss(keras_loss: Any, built_in_name: str) -> ImportedLoss:
    def compute_loss(prediction: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point():
            target = target.reshape(prediction.shape)
        elif isinstance(keras_loss, _ONE_HOT_LOSSES):
            target = (target[..., None] == torch.arange(prediction.shape[-1])).float()
        with _run_on_torch_generator():
            loss: Tensor = keras_loss(target, prediction)
        return loss.reshape(())

    return ImportedLoss(built_in_name, f"keras:{keras_loss.name}", compute_loss)
