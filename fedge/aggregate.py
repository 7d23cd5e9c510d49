"""Aggregation rules, which combine n updates into one. Importing this loads only numpy and the extension.

An update is an array, a list of arrays or a dict of arrays, in numpy or CPU torch, and the result has the
same form. `updates` is a sequence of updates or payloads, or an array with one row for each device.

Every rule accepts two preprocessing steps, which are applied in this order:

- `clip` scales down each update whose L2 norm exceeds this bound. With "auto", the bound is the (f + 1)-th
  largest norm, where f is the rule's `f`, or else `mix`. Without either, it is the median norm.
- `mix` replaces each update by the mean of its n − `mix` nearest updates, including itself
  (nearest-neighbor mixing; Allouah et al., 2023).

Invalid input raises ValueError or TypeError. docs/aggregation.md has the details.
"""

import operator
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedge import _core
from fedge._core import set_simd_level, set_threads, simd_level, simd_levels, threads
from fedge._tensors import Payload, Update, contains_torch_tensors, convert_to_rows

__all__ = [
    "RULES",
    "RuleResult",
    "StreamingMean",
    "apply",
    "bulyan",
    "decorrelated_mean",
    "fewest_updates",
    "geometric_median",
    "krum",
    "median",
    "multi_krum",
    "set_simd_level",
    "set_threads",
    "simd_level",
    "simd_levels",
    "threads",
    "trimmed_mean",
    "weighted_mean",
]

RULES = (
    "mean",
    "median",
    "trimmed_mean",
    "krum",
    "multi_krum",
    "bulyan",
    "geometric_median",
    "decorrelated_mean",
)

Updates: TypeAlias = Iterable[Update | Payload]
Clip: TypeAlias = float | Literal["auto"] | None


class StreamingMean:
    """A weighted mean that accumulates one update at a time, and stores only a float64 sum.

    A call that raises leaves the state unchanged. It is thread-safe.
    """

    def __init__(self) -> None:
        self._accumulator = _core.Accumulator()
        self._returns_torch = False

    def add(self, update: Update | Payload, weight: float = 1) -> None:
        """Add `update` with `weight`. A payload is read without being decoded to arrays.

        Raise ValueError if `weight` is not positive and finite, or if `update` is corrupted, is not finite,
        or differs in form or shapes from the earlier updates.
        """
        self._accumulator.add(update, weight)
        self._returns_torch |= contains_torch_tensors(update)

    def merge(self, other: "StreamingMean") -> None:
        """Add all the updates that `other` has accumulated, without changing `other`."""
        if not isinstance(other, StreamingMean):
            raise TypeError(f"merge takes a StreamingMean, not {type(other).__name__}: use add for an update")
        self._accumulator.merge(other._accumulator)
        self._returns_torch |= other._returns_torch

    def result(self) -> Update:
        """Return the current mean in the form of the updates. Raise ValueError if there are none."""
        return self._accumulator.result(self._returns_torch)

    def total(self) -> NDArray[np.float64]:
        """Return the weighted sums of all tensors, concatenated. Raise ValueError if there are no updates."""
        return self._accumulator.total()

    @property
    def weight(self) -> float:
        """The sum of the weights."""
        return self._accumulator.weight

    @property
    def count(self) -> int:
        """The number of updates."""
        return self._accumulator.count


class RuleResult(NamedTuple):
    """The aggregate that a rule computed, and which updates were clipped or excluded."""

    result: Update
    clipped: list[int]  # The indices of the updates that `clip` scaled down.
    left_out: list[int]  # The indices of the updates that the rule excluded.


def apply(
    rule: str,
    updates: Updates,
    *,
    f: int | None = None,
    m: int | None = None,
    weights: ArrayLike | None = None,
    clip: Clip = None,
    mix: int | None = None,
) -> RuleResult:
    """Aggregate `updates` with the rule named `rule`, which must be one of `RULES`.

    Return the result and the indices of the clipped and the excluded updates. `f` is the number of malicious
    updates to tolerate, and is ignored by a rule that has no such parameter. `m` is only for "multi_krum",
    and `weights` only for "mean".
    """
    if isinstance(clip, str) and clip != "auto":
        raise ValueError(f'clip must be a number or "auto", but is {clip!r}')
    if not (weights is None or isinstance(weights, list)):
        weights = np.asarray(weights, dtype=np.float64)
        if weights.ndim != 1:
            raise ValueError(f"weights must hold one number for each update, but has shape {weights.shape}")
        weights = weights.tolist()
    rows, is_torch = convert_to_rows(updates)
    clip_norm = None if isinstance(clip, str) else clip
    is_adaptive = isinstance(clip, str)
    f = _validate_count("f", f)
    m = _validate_count("m", m)
    mix = _validate_count("mix", mix) or 0
    return RuleResult._make(_core.aggregate(rule, rows, f, m, weights, clip_norm, is_adaptive, mix, is_torch))


def _validate_count(name: str, value: int | None) -> int | None:
    """Return `value`, or raise ValueError if the parameter `name` is neither None nor a valid count."""
    if value is not None and not 0 <= operator.index(value) < 2**32:
        raise ValueError(f"{name} must be a count of updates, but is {value}")
    return value


def fewest_updates(rule: str, f: int | None = None) -> int:
    """Return the minimum number of updates that `rule` needs to tolerate `f` malicious ones."""
    return _core.get_min_updates(rule, _validate_count("f", f))


def weighted_mean(
    updates: Updates, weights: ArrayLike | None = None, *, clip: Clip = None, mix: int | None = None
) -> Update:
    """Return the mean of `updates`, with one non-negative weight each in `weights`, or equal weights."""
    return apply("mean", updates, weights=weights, clip=clip, mix=mix).result


def median(updates: Updates, *, clip: Clip = None, mix: int | None = None) -> Update:
    """Return the coordinate-wise median of `updates`. For an even count, average the middle two values."""
    return apply("median", updates, clip=clip, mix=mix).result


def trimmed_mean(updates: Updates, f: int, *, clip: Clip = None, mix: int | None = None) -> Update:
    """Return the coordinate-wise mean of `updates` without the `f` lowest and the `f` highest values.

    Requires n > 2f (Yin et al., 2018).
    """
    return apply("trimmed_mean", updates, f=f, clip=clip, mix=mix).result


def krum(updates: Updates, f: int, *, clip: Clip = None, mix: int | None = None) -> Update:
    """Return the update with the lowest sum of squared distances to its n − `f` − 2 nearest `updates`.

    Requires n ≥ 2f + 3 (Blanchard et al., 2017). A tie goes to the lowest index.
    """
    return apply("krum", updates, f=f, clip=clip, mix=mix).result


def multi_krum(
    updates: Updates, f: int, m: int | None = None, *, clip: Clip = None, mix: int | None = None
) -> Update:
    """Return the mean of the `m` `updates` with the lowest Krum scores.

    `m` defaults to n − `f`. Requires n ≥ 2f + 3.
    """
    return apply("multi_krum", updates, f=f, m=m, clip=clip, mix=mix).result


def bulyan(updates: Updates, f: int, *, clip: Clip = None, mix: int | None = None) -> Update:
    """Select n − 2`f` of `updates` by iterated Krum, and return a robust coordinate-wise mean of them.

    Each coordinate is the mean of the n − 4f selected values nearest to their median. Requires n ≥ 4f + 3 (El
    Mhamdi et al., 2018).
    """
    return apply("bulyan", updates, f=f, clip=clip, mix=mix).result


def geometric_median(updates: Updates, *, clip: Clip = None, mix: int | None = None) -> Update:
    """Return the point with the lowest sum of distances to `updates` (Pillutla et al., 2022)."""
    return apply("geometric_median", updates, clip=clip, mix=mix).result


def decorrelated_mean(updates: Updates, f: int, *, clip: Clip = None, mix: int | None = None) -> Update:
    """Return a mean that discounts the `updates` that deviate far from the center, or in a common direction.

    It removes the weight of about `f` updates in all. Requires n > 2f.
    """
    return apply("decorrelated_mean", updates, f=f, clip=clip, mix=mix).result
