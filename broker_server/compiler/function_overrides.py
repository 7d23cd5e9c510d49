"""Replaces torch functions before autograd records them, so that it differentiates simpler operators."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from broker_server.compiler.builder import UnsupportedFeatureError
from broker_server.compiler.frozen.functions import compute_attention, compute_linear
from broker_server.compiler.ops import fourier, recurrent
from broker_server.compiler.torch_internals import WEIGHT_NORM_FUNCTION, get_tensor_version
from broker_server.compiler.tracer import Tracer
from fedge.model.graph import LSTM_HINT

_MAX_PROBE_ELEMENTS = 2**24  # The size limit of the batch from which a resampling matrix is computed.
_DATA_SETTER = inspect.getattr_static(Tensor, "data").__set__
_CONVERSION_METHODS = (Tensor.numpy, Tensor.tolist, Tensor.__array__)
_LESS_THAN_METHODS = (Tensor.__lt__, Tensor.lt)
_MAX_POOLS = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
_ADAPTIVE_MAX_POOLS = (F.adaptive_max_pool1d, F.adaptive_max_pool2d, F.adaptive_max_pool3d)
_ADAPTIVE_AVERAGE_POOLS = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)


class _ReluCall(NamedTuple):
    """An out-of-place ReLU, recorded so that a max pooling that follows can be moved before it."""

    output: Tensor  # This reference prevents reuse of the tensor's id.
    input: Tensor
    input_version: int


class FunctionOverrideMode(TorchFunctionMode):
    """Intercepts torch functions during a trace, and substitutes equivalents that `tracer` can lower."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._relu_calls: dict[int, _ReluCall] = {}  # The key is the id of the output.
        self._last_uniform_sample: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CONVERSION_METHODS and self._tracer.depends_on_inputs(args[0]):
            raise UnsupportedFeatureError("a tensor's values outside torch, as in .numpy() or .tolist()")
        if func in (torch.lstm, torch.gru) and _is_supported_recurrence(*args):
            return recurrent.run_recurrent_layers(partial(self._tracer.add_hint, LSTM_HINT), *args)
        if func in (torch.stft, Tensor.stft):
            return fourier.compute_stft(*args, **kwargs)
        if fourier.ComplexPair in types:
            return fourier.ComplexPair.__torch_function__(func, types, args, kwargs)
        if func in _LESS_THAN_METHODS and args[0] is self._last_uniform_sample and _is_zero(args[1]):
            # transformers skips a layer `if torch.rand([]) < layerdrop`, even if that probability is 0.
            return torch.zeros((), dtype=torch.bool)
        if func is WEIGHT_NORM_FUNCTION:
            direction, magnitude, axis = args[:3]
            return direction * (magnitude / torch.norm_except_dim(direction, 2, axis))
        if func in (torch.expm1, Tensor.expm1, torch.special.expm1):
            # This identity avoids the cancellation of exp(x) - 1 near 0.
            return (args[0] / 2).tanh() * (args[0].exp() + 1)
        if func == _DATA_SETTER and isinstance(args[0], torch.nn.Parameter):
            # Assigning to `.data` dispatches no operator, so the tracer would not record it.
            args[0].detach().copy_(args[1])
            return None
        if (
            func is F.linear
            and len(args) > 1
            and args[1].ndim == 2
            and not self._tracer.depends_on_inputs(args[1])
        ):
            return compute_linear(*args, **kwargs)
        if func is F.scaled_dot_product_attention and self._tracer.builder.has_frozen_layer:
            return compute_attention(*args, **kwargs)
        if func is F.one_hot:
            return _encode_one_hot(*args, **kwargs)
        if func is F.pad and kwargs["mode"] in ("reflect", "replicate"):
            return self._pad_by_indexing(args[0], args[1], kwargs["mode"])
        if func in _ADAPTIVE_MAX_POOLS and _is_global_pooling(args, kwargs):
            x = args[0]
            return x.flatten(2).max(2).values.reshape(*x.shape[:2], *[1] * (x.ndim - 2))
        if func is F.interpolate or (
            func in _ADAPTIVE_AVERAGE_POOLS and not _is_global_pooling(args, kwargs)
        ):
            return self._resample_by_matmul(args[0], lambda x: func(x, *args[1:], **kwargs), func.__name__)
        if func in _MAX_POOLS and (relu_input := self._find_relu_input(args[0])) is not None:
            # ReLU commutes with max pooling, and has fewer elements to process after it.
            return func(relu_input, *args[1:], **kwargs).relu()
        result = func(*args, **kwargs)
        if func is torch.rand and not result.ndim:
            self._last_uniform_sample = result
        if func in (F.relu, torch.relu) and result is not args[0]:
            self._relu_calls[id(result)] = _ReluCall(result, args[0], get_tensor_version(args[0]))
        return result

    def _find_relu_input(self, tensor: Tensor) -> Tensor | None:
        """Return the input of the ReLU that produced `tensor`, if neither has been modified since."""
        call = self._relu_calls.get(id(tensor))
        if call is None or get_tensor_version(tensor) != 0:
            return None
        return call.input if get_tensor_version(call.input) == call.input_version else None

    def _pad_by_indexing(self, x: Tensor, pads: list[int], mode: str) -> Tensor:
        """Compute `F.pad(x, pads, mode)` with one `index_select` for each padded axis."""
        for axis_from_end, axis_pads in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
            with self._tracer.pause_tracing():
                positions = torch.arange(x.shape[-axis_from_end])[None].double()
                indices = F.pad(positions, axis_pads, mode)[0].long()
            x = x.index_select(-axis_from_end, indices)
        return x

    def _resample_by_matmul(self, x: Tensor, resample: Callable[[Tensor], Tensor], name: str) -> Tensor:
        """Compute `resample(x)` with one matrix product for each spatial axis.

        `resample` must be linear and separable, and must preserve a constant image. Each matrix is its
        response to the basis vectors of that axis. `name` identifies the function in error messages.
        """
        spatial_shape = x.shape[2:]
        if max(spatial_shape) * math.prod(spatial_shape) > _MAX_PROBE_ELEMENTS:
            raise UnsupportedFeatureError(f"{name} of an input as large as {list(spatial_shape)}")
        for axis, length in enumerate(spatial_shape, 2):
            with self._tracer.pause_tracing():
                basis = torch.eye(length).view(length, *[1] * len(spatial_shape), length).transpose(axis, -1)
                responses = resample(basis.expand(length, 1, *spatial_shape).contiguous()).movedim(axis, 1)
                matrix = responses.flatten(2)[:, :, 0].clone()
            x = (x.transpose(axis, -1) @ matrix).transpose(axis, -1)
        return x.contiguous()


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


def _is_global_pooling(args: Any, kwargs: Any) -> bool:
    """Return whether an adaptive pooling with these arguments outputs one value for each channel."""
    output_size = args[1] if len(args) > 1 else kwargs["output_size"]
    return bool(np.all(np.equal(output_size, 1)))


def _encode_one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise UnsupportedFeatureError("one_hot without num_classes")
    return (tensor[..., None] == torch.arange(num_classes)).long()


def _is_supported_recurrence(x: Tensor, initial_state: Any, *_: Any) -> bool:
    """Return False for a packed sequence and for an LSTM with projections."""
    if x.ndim != 3:
        return False
    return isinstance(initial_state, Tensor) or initial_state[0].shape == initial_state[1].shape
