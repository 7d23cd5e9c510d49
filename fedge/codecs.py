"""Encoding of updates as compact payloads. docs/compression.md describes the codecs and the format."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedge import _core
from fedge._tensors import Payload, Update

__all__ = ["CODECS", "MAX_UNQUANTIZED_SIZE", "Payload", "PayloadSummary", "decode", "encode", "inspect"]

CODECS = ("auto", "entropy", "int8", "int4", "none")
MAX_UNQUANTIZED_SIZE = (
    _core.MAX_UNQUANTIZED_SIZE
)  # Tensors with at most this many values are never quantized.


class PayloadSummary(NamedTuple):
    """The codec of a valid payload, and the norms of its tensors."""

    codec: str
    norms: NDArray[np.float64]  # The L2 norm of each tensor.


def encode(
    update: Update,
    codec: str = "entropy",
    seed: int | None = None,
    *,
    exact: Iterable[int | str] = (),
    step: float = 4.0,
    tolerance: float = 0.05,
) -> bytes:
    """Encode `update`, an array or a list or dict of arrays, with `codec`, and return the payload.

    Rounding is stochastic and unbiased. The same `seed` gives the same bytes on every machine, and None takes
    a seed from the operating system. The tensors whose indices or names are in `exact` are not quantized, nor
    are integer tensors and those of at most `MAX_UNQUANTIZED_SIZE` values. `step` is the entropy codec's
    quantization step, in units of each tensor's root mean square: a larger step gives a smaller payload with
    more noise.

    The "auto" codec differs. It leaves an error of about `tolerance` times the norm in the largest tensor,
    and less in smaller ones, including those of at most `MAX_UNQUANTIZED_SIZE` values. It uses no `seed`, and
    its error does not average out over devices or rounds.

    Raise ValueError if an argument is out of range or a value is not finite.
    """
    seed = int.from_bytes(os.urandom(8)) if seed is None else operator.index(seed)
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"the seed must fit in 64 bits, but is {seed}")
    return _core.encode(update, codec, seed % 2**64, _resolve_exact_indices(update, exact), step, tolerance)


def _resolve_exact_indices(update: Update, exact: Iterable[int | str]) -> list[int]:
    """Return the ascending indices of the tensors of `update` whose names or indices are in `exact`."""
    if isinstance(exact, str):
        raise TypeError(f"exact must be a collection of names or indices: pass [{exact!r}]")
    exact_keys = set(exact)
    if not exact_keys:
        return []
    tensor_count = len(update) if isinstance(update, list | tuple) else 1
    keys = update if isinstance(update, Mapping) else range(tensor_count)
    unknown_keys = exact_keys.difference(keys)
    if unknown_keys:
        raise ValueError(f"exact holds {unknown_keys.pop()!r}, but the update has no such tensor")
    return [index for index, key in enumerate(keys) if key in exact_keys]


def decode(payload: Payload) -> Update:
    """Decode `payload` to numpy arrays, in the form, shapes and types of the encoded update.

    Raise ValueError if `payload` is corrupted.
    """
    return _core.decode(payload)


def inspect(payload: Payload, shapes: Sequence[Sequence[int]]) -> PayloadSummary:
    """Validate every byte of the untrusted `payload` without decoding it to arrays, and return its summary.

    Raise ValueError unless it is an intact list of float tensors with exactly these `shapes`, whose values
    are finite in float32. A payload that passes can be decoded and passed to any rule.
    """
    codec, norms = _core.inspect(payload, shapes)
    return PayloadSummary(codec, np.array(norms))
