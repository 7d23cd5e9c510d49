"""The short-time Fourier transform as a matrix product, and its complex result as two real tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from broker_server.compiler.builder import UnsupportedFeatureError

# Methods that are linear over the reals, and so apply to the real and the imaginary part separately.
_LINEAR_METHODS = {
    "clone", "contiguous", "div", "flatten", "movedim", "mul", "narrow", "permute", "reshape", "squeeze",
    "transpose", "unsqueeze", "view",
}  # fmt: skip
_METADATA_ATTRIBUTES = {"device", "dim", "ndim", "shape", "size"}


class ComplexPair:
    """Replaces a complex tensor during a trace, because a graph has no complex dtype."""

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real = real
        self.imag = imag

    def abs(self) -> Tensor:
        """Return the magnitude. As in torch, its gradient at 0 is 0."""
        power = self.real * self.real + self.imag * self.imag
        if not power.requires_grad:
            return power.sqrt()
        return torch.where(power > 0, torch.where(power > 0, power, 1.0).sqrt(), 0.0)

    __abs__ = absolute = abs

    def view_as_real(self) -> Tensor:
        """Return the real and the imaginary part, stacked on a new last axis."""
        return torch.stack([self.real, self.imag], -1)

    def __getitem__(self, index: Any) -> "ComplexPair":
        return ComplexPair(self.real[index], self.imag[index])

    def __mul__(self, factor: Any) -> "ComplexPair":
        return self._apply_to_parts("mul")(factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "ComplexPair":
        return self._apply_to_parts("div")(divisor)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.real, name) if name in _METADATA_ATTRIBUTES else self._apply_to_parts(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not args or not isinstance(args[0], cls):
            raise _create_operation_error(func.__name__)
        attribute = getattr(args[0], func.__name__)
        return attribute(*args[1:], **(kwargs or {})) if callable(attribute) else attribute

    def _apply_to_parts(self, method_name: str) -> Callable[..., "ComplexPair"]:
        def apply_method(*args: Any, **kwargs: Any) -> ComplexPair:
            if any(isinstance(argument, ComplexPair | complex) for argument in args):
                raise _create_operation_error(method_name)
            return ComplexPair(
                *(getattr(part, method_name)(*args, **kwargs) for part in (self.real, self.imag))
            )

        if method_name not in _LINEAR_METHODS:
            raise _create_operation_error(method_name)
        return apply_method


def _create_operation_error(name: str) -> UnsupportedFeatureError:
    return UnsupportedFeatureError(
        f"{name} on the complex result of torch.stft (take abs, real or imag first)"
    )


def compute_stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> ComplexPair | Tensor:
    """Compute `torch.stft` of a real signal, with the same arguments.

    The indices and the basis are computed by nodes, which onnxruntime folds, so the plan does not store them.
    """
    if align_to_window or pad_mode not in ("reflect", "replicate", "constant"):
        raise UnsupportedFeatureError(f"torch.stft with {align_to_window=} and {pad_mode=}")
    hop_length = hop_length or n_fft // 4
    margin = n_fft // 2 if center else 0
    if pad_mode == "constant":
        input = torch.constant_pad_nd(input, [margin, margin])
        margin = 0
    last_index = input.shape[-1] - 1
    frame_count = (input.shape[-1] + 2 * margin - n_fft) // hop_length + 1
    offsets = torch.arange(n_fft)
    indices = torch.arange(frame_count)[:, None] * hop_length + (offsets - margin)
    if pad_mode == "reflect":
        indices = last_index - (last_index - indices.abs()).abs()
    samples = input.index_select(-1, indices.clamp(0, last_index).flatten())
    frames = torch.unflatten(samples, -1, indices.shape)

    window = torch.ones(win_length or n_fft) if window is None else window
    left_padding = (n_fft - len(window)) // 2
    window = torch.constant_pad_nd(window, [left_padding, n_fft - len(window) - left_padding])[:, None]
    if normalized:
        window = window / math.sqrt(n_fft)
    frequencies = torch.arange(n_fft if onesided is False else n_fft // 2 + 1)
    # The remainder keeps the angles small, and so precise in float32.
    angles = (offsets[:, None] * frequencies % n_fft).float() * (-2 * math.pi / n_fft)
    result = ComplexPair(*((frames @ (window * basis)).mT for basis in (angles.cos(), angles.sin())))
    return result if return_complex else result.view_as_real()
