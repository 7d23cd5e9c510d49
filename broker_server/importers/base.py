"""The torch module that every importer returns, and the parts of importing that they share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedge import settings
from fedge.errors import FedgeError
from fedge.job_spec import JobSpec

DEFAULT_LOSS = settings.Model().loss
_RELATIVE_TOLERANCE = 1e-3  # The compiler's own. A correct import is typically within 1e-6.
_FINAL_ACTIVATIONS = {"cross_entropy": "softmax", "binary_cross_entropy": "sigmoid"}
_penalties: ContextVar[list[Tensor] | None] = ContextVar("penalties", default=None)


class InputSignature(NamedTuple):
    """What a model declares about one input. A size of None varies."""

    shape: tuple[int | None, ...]  # Of one example.
    is_integer: bool


class ImportedLoss(NamedTuple):
    """The loss that the original model defines."""

    built_in_name: str  # The built-in loss that takes the same target, and implies the metrics.
    name: str = ""  # The framework's name for it, such as "sklearn:hinge", if it differs from that loss.
    compute_loss: Callable[[Tensor, Tensor], Tensor] | None = None  # Takes the prediction and the target.


class NormalizationState(nn.Module):
    """Holds the tensors of a normalization layer, which FedBN keeps on each device."""


@contextmanager
def collect_penalties() -> Iterator[list[Tensor]]:
    """Yield a list that receives the penalties, such as L2 terms, of the forward passes in the block."""
    penalties: list[Tensor] = []
    token = _penalties.set(penalties)
    try:
        yield penalties
    finally:
        _penalties.reset(token)


def add_penalties(compute_penalties: Callable[[], Sequence[Tensor]]) -> None:
    """Add scalars to the training loss. `compute_penalties` is called only within `collect_penalties`."""
    if (penalties := _penalties.get()) is not None:
        penalties.extend(compute_penalties())


class ImportedModule(nn.Module):
    """A torch module that computes what a model of another framework does.

    Attributes:
        model_settings: The job's `[model]` table, completed from the original model.
        loss: The original model's loss, if it has one.
        final_activation: If the model ends in this function, the module also returns its input as "logits".
        is_penalty_per_batch: A penalty depends on the batch size, so a batch cannot be split.
        ends_in_convolution: The classes of an output that has positions are on axis 1.
    """

    def __init__(self, job: JobSpec, loss: ImportedLoss | None = None) -> None:
        super().__init__()
        self.model_settings = _apply_loss(job, loss) if loss else job.model
        self.loss = loss
        self.final_activation = _FINAL_ACTIVATIONS.get(self.model_settings.loss)
        self.is_penalty_per_batch = False
        self.ends_in_convolution = False
        self._moves_channels_last = False
        self._horizon = job.data.horizon

    def compute_output(self, x: Any) -> Any:
        """Return the original model's output for `x`, which is a tensor or a dict of them in its layout."""
        raise NotImplementedError

    def verify_import(self, x: Any) -> None:
        """Raise FedgeError unless `compute_output(x)` in eval mode equals the original framework's result."""
        raise NotImplementedError

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        with _ActivationRecorder(self.final_activation) as recorder:
            output = self.compute_output(self.convert_layout(args[0] if args else kwargs))
        if not isinstance(output, Tensor):
            return output
        class_axis = 1 if self.ends_in_convolution else output.ndim - 1
        if output is recorder.result and (recorder.axis is None or recorder.axis % output.ndim == class_axis):
            probabilities, logits = map(self._restore_layout, (output, recorder.argument))
            return {"probabilities": probabilities, "logits": logits}
        return self._restore_layout(output)

    def _restore_layout(self, output: Tensor) -> Tensor:
        """Move the channels of a reconstruction, or the labels of a forecast, to axis 1 as in the target."""
        is_forecast = output.ndim == 3 and output.shape[1] == self._horizon
        has_channels = is_forecast or self.model_settings.target == "input"
        return output.movedim(-1, 1) if has_channels and self._moves_channels_last else output

    def convert_layout(self, x: Any) -> Any:
        """Return the batch `x` in the layout of the original model."""
        return x.movedim(1, -1) if self._moves_channels_last else x

    def declare_inputs(
        self, signatures: Mapping[str, InputSignature], job: JobSpec, is_channels_last: bool
    ) -> None:
        """Complete `model_settings` from the original model's inputs, where the job does not declare them.

        Windows and images have their channels first. They are transposed for a model that takes them last.
        """
        model = self.model_settings
        if model.inputs or not signatures:
            return
        if len(signatures) > 1:
            inputs = {name: _convert_signature(name, signature) for name, signature in signatures.items()}
            self.model_settings = replace(model, inputs=inputs)
            return
        ((name, signature),) = signatures.items()
        shape = signature.shape
        transposed_shape = (*shape[-1:], *shape[:-1])
        input_shape = model.input_shape
        if job.data.window and len(shape) == 2:
            is_ambiguous = shape[1] in (job.data.window, None)
            self._moves_channels_last = (
                is_channels_last if is_ambiguous else shape[0] in (job.data.window, None)
            )
            feature_count = shape[1] if self._moves_channels_last else shape[0]
            if feature_count:
                input_shape = input_shape or (feature_count, job.data.window)
        elif input_shape:
            self._moves_channels_last = not _matches_shape(input_shape, shape)
        input_shape = input_shape or _convert_signature(name, signature).shape
        if not _matches_shape(input_shape, transposed_shape if self._moves_channels_last else shape):
            raise FedgeError(
                f"One example has shape {list(input_shape)}, but the model takes {list(shape)}. "
                "Check model.input_shape and data.window."
            )
        input_type = "integer" if signature.is_integer else model.input_type
        self.model_settings = replace(model, input_shape=input_shape, input_type=input_type)

    def add_tensor(self, name: str, tensor: Tensor, is_normalization: bool = False) -> None:
        """Register a parameter or a buffer under the state dict key `name`, which may contain dots."""
        *layer_names, attribute_name = name.split(".")
        layer: nn.Module = self
        for depth, layer_name in enumerate(layer_names, 1):
            if not hasattr(layer, layer_name):
                holds_normalization = is_normalization and depth == len(layer_names)
                layer.add_module(layer_name, NormalizationState() if holds_normalization else nn.Module())
            layer = layer.get_submodule(layer_name)
        if isinstance(tensor, nn.Parameter):
            layer.register_parameter(attribute_name, tensor)
        else:
            layer.register_buffer(attribute_name, tensor)

    def get_tensor(self, name: str) -> Tensor:
        """Return the tensor that `add_tensor` registered as `name`."""
        path, _, attribute_name = name.rpartition(".")
        tensor: Tensor = getattr(self.get_submodule(path), attribute_name)
        return tensor


def are_outputs_close(actual: Tensor, expected: ArrayLike) -> bool:
    """Return whether `actual` has the shape of `expected`, and its values up to rounding."""
    expected = np.asarray(expected, np.float64)
    tolerance = _RELATIVE_TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0) + 1e-6
    return actual.shape == expected.shape and np.allclose(
        actual.detach().numpy(), expected, rtol=0, atol=tolerance, equal_nan=True
    )


def _apply_loss(job: JobSpec, loss: ImportedLoss) -> settings.Model:
    """Return `job.model` with the original model's `loss`. Raise FedgeError if the job would change it."""
    model = job.model
    if model.loss not in (DEFAULT_LOSS, loss.built_in_name):
        raise FedgeError(
            f'model.loss is "{model.loss}", but the model has its own loss, '
            f"{loss.name or loss.built_in_name}. Remove one of them."
        )
    if loss.compute_loss and (model.class_weights or job.data.mask_labels):
        key = "model.class_weights" if model.class_weights else "data.mask_labels"
        raise FedgeError(f"{key} does not apply to the model's own loss, {loss.name}. Remove it.")
    return replace(model, loss=loss.built_in_name)


def _matches_shape(shape: Sequence[int | str], pattern: Sequence[int | None]) -> bool:
    return len(shape) == len(pattern) and all(
        expected in (None, size) for size, expected in zip(shape, pattern, strict=True)
    )


def _convert_signature(name: str, signature: InputSignature) -> settings.TensorSettings:
    """Return the settings of an input. Only an integer input's single unknown axis is taken for a length."""
    if signature.shape.count(None) > signature.is_integer:
        raise FedgeError(
            f'The model\'s input "{name}" has shape {list(signature.shape)} for one example. '
            "Give the missing sizes in model.input_shape, or in [model.inputs] for several inputs."
        )
    return settings.TensorSettings(
        shape=tuple("length" if size is None else size for size in signature.shape),
        type="integer" if signature.is_integer else "float",
    )


class _ActivationRecorder(TorchFunctionMode):
    """Records the arguments and the result of the last call of the torch function `function_name`."""

    def __init__(self, function_name: str | None) -> None:
        super().__init__()
        self._function_name = function_name
        self.argument = torch.empty(0)
        self.axis: int | None = None  # That of a softmax.
        self.result: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and getattr(func, "__name__", "") == self._function_name:
            self.argument = args[0]
            self.axis = args[1] if len(args) > 1 else (kwargs or {}).get("dim")
            self.result = result
        return result
