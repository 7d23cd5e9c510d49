"""Estimates each column's mean and standard deviation from noisy sums, given no bounds on its values.

1. A histogram of magnitudes bounds the column.
2. The mean of exp(2πi x / period) has a modulus near 1 while the period is far above the column's spread, and
   its angle then locates the column. Three descending periods find the spread of most columns.
3. Fourteen more find that of a column which is narrow for its distance from zero, such as timestamps.
4. The moments of the values, clipped to the range that is now known, give the result.
"""

import math
from typing import Literal, Self

import msgspec
import numpy as np
from msgspec import field
from msgspec.structs import replace
from numpy.typing import NDArray

from fedge.algorithms.fedavg import Float64Array
from fedge.privacy.measurement.columns import COUNT_WEIGHT, MAGNITUDES, PERIOD_RATIO, PERIODS, VALUE_WEIGHT
from fedge.privacy.measurement.mechanism import ColumnKind, ColumnQuery, NoisySums

# Each pass's fraction of the statistics' budget. The moments also get that of any pass that is skipped.
_BUDGET_FRACTIONS: dict[ColumnKind, float] = {"magnitudes": 0.3, "coarse_phases": 0.25, "fine_phases": 0.25}
SIGNIFICANT_STDDEVS = 4.5
MIN_SIGNAL_TO_NOISE = 10  # A column needs this many units for each standard deviation of the noise.
_MAX_PHASE_ERROR = 0.2  # With a larger standard error, a column's location could slip by a whole period.
_MAX_UNLOCATED_FRACTION = 0.2  # A column is hidden if more of its values are nonzero and in no known bin.
_MAX_ANGLE = 2.4  # In radians. The error of the previous level is smaller.


class ColumnEstimate(msgspec.Struct, frozen=True):
    """What is known of one column."""

    index: int = field(name="index")
    # The pass that the column needs next, or its final state.
    state: ColumnKind | Literal["measured", "constant", "empty", "hidden"] = field(
        default="magnitudes", name="state"
    )
    mean: float = field(default=0.0, name="mean")
    stddev: float = field(default=0.0, name="stddev")
    # The first period or the clipping radius of the next pass. For a constant, the resolution of `mean`.
    scale: float = field(default=1.0, name="scale")
    signal_to_noise: float = field(default=0.0, name="signal_to_noise")
    mean_error: float = field(default=0.0, name="mean_error")  # These are standard errors.
    stddev_error: float = field(default=0.0, name="stddev_error")

    @property
    def standard_scale(self) -> float:
        """The divisor that standardizes the column. A constant is centered, and not magnified."""
        return self.stddev if self.state == "measured" else max(self.scale, 1.0)


class StatisticsEstimate(msgspec.Struct, frozen=True):
    """The columns' estimates between two passes."""

    columns: tuple[ColumnEstimate, ...] = field(name="columns")
    spent_fraction: float = field(default=0.0, name="spent")
    # The noisy number of units, and the standard deviation of the noise in the first pass.
    unit_count: float = field(default=0.0, name="units")
    noise_stddev: float = field(default=0.0, name="noise")
    # The factor on each pass's fraction. It is below 1 once an abandoned pass has spent budget.
    budget_factor: float = field(default=1.0, name="budget_factor")

    @property
    def next_pass(self) -> ColumnKind | None:
        """The kind of the next pass, or None if every column has its final state."""
        states = {column.state for column in self.columns}
        kinds: list[ColumnKind] = [*_BUDGET_FRACTIONS, "moments"]
        return next((kind for kind in kinds if kind in states), None)

    @property
    def next_fraction(self) -> float:
        """The next pass's fraction of the statistics' budget."""
        assert self.next_pass
        if self.next_pass == "moments":
            return 1 - self.spent_fraction
        return self.budget_factor * _BUDGET_FRACTIONS[self.next_pass]

    def abandon_pass(self) -> Self:
        """Return the estimate after devices have paid for the next pass, and its sum was lost.

        The repeated pass and the later ones share the remaining budget. The moments leave none, so the
        columns then keep the location and the spread that their phases gave.
        """
        spent_fraction = self.spent_fraction + self.next_fraction
        budget_factor = self.budget_factor * (1 - spent_fraction) / (1 - self.spent_fraction)
        columns = self.columns
        if self.next_pass == "moments":
            columns = tuple(
                replace(column, state="measured") if column.state == "moments" else column
                for column in columns
            )
        return replace(self, columns=columns, spent_fraction=spent_fraction, budget_factor=budget_factor)

    def build_queries(self) -> tuple[ColumnQuery, ...]:
        """Return the blocks of the next pass."""
        kind = self.next_pass
        assert kind
        queries = [
            ColumnQuery(kind, column.index, column.mean, column.scale)
            for column in self.columns
            if column.state == kind
        ]
        return (*queries, ColumnQuery("count")) if kind == "magnitudes" else tuple(queries)

    def apply_sums(self, sums: NoisySums) -> Self:
        """Return the estimate after the pass of `build_queries`, whose result is `sums`."""
        kind = self.next_pass
        estimate = replace(self, spent_fraction=self.spent_fraction + self.next_fraction)
        if kind == "magnitudes":
            estimate = replace(estimate, unit_count=float(sums.blocks[-1][0]), noise_stddev=sums.stddev)
        blocks = iter(sums.blocks)

        def update_column(column: ColumnEstimate) -> ColumnEstimate:
            if kind == "magnitudes":
                return _apply_magnitudes(column, next(blocks), sums.stddev, estimate.unit_count)
            return (_apply_moments if kind == "moments" else _apply_phases)(column, next(blocks), sums.stddev)

        columns = [update_column(column) if column.state == kind else column for column in self.columns]
        return replace(estimate, columns=tuple(columns))


def _apply_magnitudes(
    column: ColumnEstimate, block: Float64Array, stddev: float, unit_count: float
) -> ColumnEstimate:
    """Bound the column. If its magnitudes differ widely, set `stddev` to their root mean square."""
    counts, missing_count = block[:-1], block[-1]
    threshold = SIGNIFICANT_STDDEVS * stddev
    value_count = unit_count - (missing_count if missing_count > threshold else 0)
    indices = np.flatnonzero(counts > threshold)
    if not len(indices) and unit_count >= MIN_SIGNAL_TO_NOISE * stddev and value_count < 0.1 * unit_count:
        return replace(column, state="empty")
    if not len(indices) or value_count < MIN_SIGNAL_TO_NOISE * stddev:
        return replace(column, state="hidden")
    # A rare spike of noise is barely significant, and is not next to the largest bin.
    is_kept = (counts[indices] > threshold + stddev) | (np.abs(indices - counts.argmax()) <= 2)
    indices = indices[is_kept]
    nonzero_count = value_count - counts[0]
    if not indices[-1] and nonzero_count > 3 * math.sqrt(2) * stddev:
        indices = np.append(indices, _find_tail_bins(counts, stddev))
        if not indices[-1] and nonzero_count > _MAX_UNLOCATED_FRACTION * value_count:
            return replace(column, state="hidden")
    if not indices[-1]:
        return replace(column, state="constant")
    spread = 0.0
    if indices[-1] - indices[0] > 1 or not indices[0]:
        spread = math.sqrt(counts[indices] @ MAGNITUDES[indices] ** 2 / counts[indices].sum())
    upper_edge = 2 * float(MAGNITUDES[indices[-1]])
    signal_to_noise = float(value_count / stddev)
    return replace(
        column, state="coarse_phases", stddev=spread, scale=4 * upper_edge, signal_to_noise=signal_to_noise
    )


def _find_tail_bins(counts: Float64Array, stddev: float) -> NDArray[np.intp]:
    """Return the indices of nonzero magnitudes whose `counts` are significant only as a group of three."""
    sums = np.convolve(counts[1:], np.ones(3), "valid")
    indices = sums.argmax() + np.arange(1, 4)
    is_significant = (counts[indices] > 2 * stddev) & (sums.max() > 4 * math.sqrt(3) * stddev)
    return np.asarray(indices[is_significant], np.intp)


def _apply_phases(column: ColumnEstimate, block: Float64Array, stddev: float) -> ColumnEstimate:
    """Follow the column through descending periods, until its values are no longer in phase."""
    periods = column.scale * PERIODS[column.state]
    value_count = max(block[0] / COUNT_WEIGHT, stddev)
    factor = math.sqrt(len(periods)) / VALUE_WEIGHT / value_count
    phasors = (block[1::2] + 1j * block[2::2]) * factor
    phase_error = stddev * factor
    count_error = stddev / COUNT_WEIGHT / value_count
    if phase_error > _MAX_PHASE_ERROR:
        return replace(column, state="hidden")
    moduli = np.abs(phasors)
    offsets = [0.0]  # The location after each level.
    for index, (period, phasor) in enumerate(zip(periods, phasors, strict=True)):
        angle = np.angle(phasor * np.exp(-2j * np.pi * offsets[-1] / period))
        if abs(angle) > _MAX_ANGLE:  # The values lie on both sides of the location, half a period away.
            moduli[index] = 0
        offsets.append(offsets[-1] + (period * angle / (2 * np.pi) if moduli[index] > 0.5 else 0))
    level = _find_incoherent_level(moduli, phase_error, count_error)
    plateau_level = _find_plateau_level(np.abs(phasors), phase_error, count_error)
    column = replace(column, mean=column.mean + float(offsets[: min(level, plateau_level) + 2][-1]))
    if plateau_level < len(periods):
        # The other values are spread over about a period, or over a longer one if it is the first.
        period = periods[plateau_level] * (1 if plateau_level else PERIOD_RATIO)
        other_fraction = 1 - np.abs(phasors[plateau_level:]).mean()
        column = replace(column, stddev=float(period / 2 * math.sqrt(other_fraction)))
    elif level < len(periods):  # A normal distribution has a modulus of exp(-2 (π stddev / period)²).
        modulus = np.clip(moduli[level], 0.15, 0.99)
        column = replace(
            column, stddev=float(periods[level] * math.sqrt(-2 * math.log(modulus)) / (2 * np.pi))
        )
    if column.stddev:  # A wider range clips fewer values, and magnifies the noise.
        radius = column.stddev * min(max(column.signal_to_noise**0.3, 2.5), 12)
        return replace(column, state="moments", scale=radius)
    if column.state == "coarse_phases":
        return replace(column, state="fine_phases", scale=float(periods[-1] / PERIOD_RATIO))
    resolution = float(periods[-1])
    return replace(
        column, state="constant", scale=resolution, mean=_round_to_resolution(column.mean, resolution)
    )


def _find_incoherent_level(moduli: Float64Array, phase_error: float, count_error: float) -> int:
    """Return the index of the first of `moduli` that is significantly below 1, or their number."""
    threshold = min(max(1 - 4 * math.hypot(phase_error, count_error), 0.5), 0.9)
    return int((moduli < threshold).argmax()) if (moduli < threshold).any() else len(moduli)


def _find_plateau_level(moduli: Float64Array, phase_error: float, count_error: float) -> int:
    """Return the first index from which `moduli` stay between 0 and 1, or their number if they do not.

    If most values are equal, the others lower every later modulus by the same amount. A threshold on single
    moduli would then select an arbitrary level.
    """
    if len(moduli) <= len(PERIODS["coarse_phases"]) or moduli[-2:].min() < 0.4:
        return len(moduli)
    level_counts = np.arange(len(moduli), 0, -1)
    drops = np.cumsum(1 - moduli[::-1])[::-1] / level_counts
    scores = drops * np.sqrt(level_counts)
    # Of the levels that fit equally well within the noise, the first gives the largest spread.
    level = int((scores**2 >= scores.max() ** 2 - 2 * phase_error**2).argmax())
    drop_error = math.hypot(phase_error / math.sqrt(level_counts[level]), count_error)
    return level if drops[level] > max(4 * drop_error, 0.01) else len(moduli)


def _round_to_resolution(value: float, resolution: float) -> float:
    return round(value, -math.floor(math.log10(resolution / 2)) - 1) if resolution < 1e-3 else value


def _apply_moments(column: ColumnEstimate, block: Float64Array, stddev: float) -> ColumnEstimate:
    value_count = block[0] / COUNT_WEIGHT
    count_error = stddev / COUNT_WEIGHT / max(value_count, stddev)
    if count_error > 0.3:
        return replace(column, state="hidden")
    factor = math.sqrt(2) / VALUE_WEIGHT / value_count
    first_moment, shifted_second_moment = block[1:] * factor
    if shifted_second_moment > 0.4:  # Most values are clipped, so the noise has misled an earlier pass.
        return replace(column, state="hidden")
    radius = column.scale
    variance = ((shifted_second_moment + 1) / 2 - first_moment**2) * radius**2
    variance_error = math.hypot(stddev * factor, shifted_second_moment * count_error) / 2 * radius**2
    # The earlier passes bound a variance that the noise has pushed toward zero.
    column_stddev = math.sqrt(max(variance, min(column.stddev**2 / 2, 2 * variance_error)))
    return replace(
        column,
        state="measured",
        mean=float(column.mean + first_moment * radius),
        stddev=column_stddev,
        mean_error=float(math.hypot(stddev * factor, first_moment * count_error) * radius),
        stddev_error=float(variance_error / (2 * column_stddev)),
    )
