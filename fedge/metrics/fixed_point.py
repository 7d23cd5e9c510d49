"""Encodes real numbers as digits, so that their sums over batches and devices have no rounding error.

The digits are small integers in float64, which secure aggregation sums like any other count. A digit's sum
is exact for 2**29 terms, and is rounded like any float64 beyond that.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

FRACTION_BITS = 144  # The least significant digit counts units of 2**-144.
_DIGIT_BITS = 24
_DIGIT_COUNT = 12
WORD_COUNT = _DIGIT_COUNT + 1  # The last word counts the terms that are NaN or out of range.
_DIGIT_UNITS = np.ldexp(1.0, _DIGIT_BITS * np.arange(_DIGIT_COUNT) - FRACTION_BITS)
_INTEGER_UNITS = np.array([1 << _DIGIT_BITS * index for index in range(_DIGIT_COUNT)], object)


def encode_reals(values: ArrayLike) -> NDArray[np.float64]:
    """Return the words of `values`, on a new last axis."""
    column = np.asarray(values, np.float64)[..., None]
    is_valid = np.abs(column) < _DIGIT_UNITS[-1] * 2**_DIGIT_BITS
    quotients = np.trunc(np.where(is_valid, column, 0) / _DIGIT_UNITS)
    quotients[..., :-1] -= quotients[..., 1:] * 2**_DIGIT_BITS
    return np.concatenate([quotients, ~is_valid], axis=-1)


def decode_reals(words: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the sums whose words are on the last axis of `words`. A sum with an invalid term is NaN."""
    return np.where(words[..., -1], np.nan, words[..., :-1] @ _DIGIT_UNITS)


def decode_integers(words: NDArray[np.float64]) -> NDArray[Any]:
    """Return the sums in `words` exactly, as Python integers in units of 2**-`FRACTION_BITS`."""
    return np.asarray(np.frompyfunc(int, 1, 1)(words[..., :-1]) @ _INTEGER_UNITS)
