"""Conversion between the caller's tensors and the contiguous numpy arrays that the extension uses."""

import mmap
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Update: TypeAlias = Any  # An array, or a list or dict of arrays, in numpy or CPU torch.
Payload: TypeAlias = bytes | bytearray | memoryview | mmap.mmap

BFLOAT16 = np.dtype("V2")  # Numpy has no bfloat16, so the extension receives it as two raw bytes.


def _is_torch_tensor(tensor: object) -> bool:
    torch = sys.modules.get("torch")  # A torch tensor can exist only if torch is already imported.
    return torch is not None and isinstance(tensor, torch.Tensor)


def as_array(tensor: Any) -> NDArray[Any]:
    """Return `tensor` as a C-contiguous numpy array in native byte order, copying only if necessary.

    The extension calls this, by name, for a tensor that it cannot read in place. Raise ValueError if `tensor`
    has masked values.
    """
    if _is_torch_tensor(tensor):
        torch = sys.modules["torch"]
        tensor = tensor.detach().resolve_neg()
        is_bfloat16 = tensor.dtype is torch.bfloat16
        array = tensor.view(torch.int16).numpy().view(BFLOAT16) if is_bfloat16 else tensor.numpy()
        return np.asarray(array, order="C")
    if isinstance(tensor, np.ndarray) and hasattr(tensor, "mask") and tensor.mask.any():
        raise ValueError("a tensor has masked values. Replace them with its `filled` method")
    array = np.asarray(tensor)
    return np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")


def contains_torch_tensors(update: Update) -> bool:
    """Return whether the first tensor of `update` is a torch tensor."""
    if isinstance(update, (np.ndarray, bytes)):
        return False
    if isinstance(update, Mapping):
        return _is_torch_tensor(next(iter(update.values()), None))
    if isinstance(update, list | tuple) and update:
        return _is_torch_tensor(update[0])
    return _is_torch_tensor(update)


def convert_to_rows(updates: Any) -> tuple[list[Any] | NDArray[Any], bool]:
    """Return `updates` as a list or a contiguous array of rows, and whether they were torch tensors.

    Raise TypeError if `updates` is a single update, and ValueError if it is an array with fewer than two
    dimensions.
    """
    if isinstance(updates, list):
        return updates, bool(updates) and contains_torch_tensors(updates[0])
    if isinstance(updates, np.ndarray) or _is_torch_tensor(updates):
        if updates.ndim < 2:
            raise ValueError(
                f"an array of updates needs one row for each device, but has shape {tuple(updates.shape)}"
            )
        if isinstance(updates, np.ndarray) and updates.flags.c_contiguous:
            return as_array(updates), False
    elif isinstance(updates, Mapping | str | Payload):
        raise TypeError(f"expected a sequence of updates, but got one {type(updates).__name__}")
    return convert_to_rows(list(updates))


def convert_bfloat16(array: NDArray[Any], as_torch: bool) -> Any:
    """Return the raw bfloat16 values in `array` as a torch tensor if `as_torch` is true, or else as float32.

    The extension calls this, by name, for a result.
    """
    if as_torch:
        torch = sys.modules["torch"]
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    bits = array.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)
