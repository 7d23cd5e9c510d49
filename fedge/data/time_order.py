"""Ordering of rows by their timestamps, and the runs of rows that have no gap."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge.errors import FedgeError
from fedge.settings import Data

SECOND = 10**6  # Times are in microseconds.
GAP_RATIO = 1.5  # By default, a step of more than this many median steps is a gap.
# A series may have this many timestamps with conflicting rows, plus this fraction of its timestamps.
MAX_CONFLICTS = 2
MAX_CONFLICT_FRACTION = 0.01
_MIN_EXAMPLES_TO_JUDGE_GAPS = 4
_MAX_JUMPS_PER_REVERSAL = 4


@dataclass(frozen=True)
class TimeOrder:
    """The usable rows of a series, oldest first."""

    indices: NDArray[Any]
    run_offsets: NDArray[Any]  # See `FileRows.run_offsets`.
    conflict_times: Sequence[int] = ()  # The timestamps whose rows are dropped because they differ.
    median_step: int = 0
    isolated_count: int = 0  # The rows between gaps that are too close together for an example.
    is_interleaved: bool = False  # Whether the order alternates between long stretches of the input.

    def describe_conflicts(self) -> str:
        """Return the number of `conflict_times` and the first of them, for a message."""
        first_time = np.datetime_as_string(np.datetime64(self.conflict_times[0], "us"), "s")
        return (
            f"different rows at {len(self.conflict_times):,} timestamps, such as {first_time} (UTC if zoned)"
        )

    def check_series(self, source_name: str, data_settings: Data) -> None:
        """Raise FedgeError if duplicates or gaps are too common to skip, or if several series mix."""
        if len(self.conflict_times) > MAX_CONFLICTS + MAX_CONFLICT_FRACTION * len(self.indices):
            raise FedgeError(
                f'{source_name} has {self.describe_conflicts()}. Set data.duplicates = "last" if a later row '
                'corrects an earlier one, or "keep" if the clock is coarse. If daylight saving repeats an '
                "hour, set data.timezone. If each file is another sensor's, set data.separate_files = true."
            )
        if self.is_interleaved and data_settings.separate_files is not False:
            raise FedgeError(
                f"{source_name} has several series over one period, which sorting would interleave. Set "
                "data.separate_files = true if each file has one, or false to merge them. If a clock "
                "restarts within a file, remove data.timestamp."
            )
        row_count = data_settings.example_row_count
        is_fragmented = 2 * self.isolated_count > len(self.indices) >= _MIN_EXAMPLES_TO_JUDGE_GAPS * row_count
        if is_fragmented and not data_settings.max_gap:
            raise FedgeError(
                f"{source_name} has a row every {self.median_step / SECOND:g} s, with so many "
                f"irregular steps that most rows are in no run of {row_count}. "
                "Set data.max_gap to the longest step, in seconds, that a window may span."
            )


def order_rows(
    times: NDArray[Any], is_valid: NDArray[Any], values: Sequence[NDArray[Any]], data_settings: Data
) -> TimeOrder:
    """Order the rows that have `times`, and for windows find their runs. `values` holds the rows' x and y."""
    is_increasing = (times[1:] > times[:-1]).all()
    indices = np.arange(len(times)) if is_increasing else np.lexsort((is_valid, times))
    if not data_settings.window or not len(times):
        indices = indices if is_valid.all() else indices[is_valid[indices]]
        return TimeOrder(indices, np.zeros(len(indices), np.int32))
    conflict_times = times[:0]
    if not is_increasing and data_settings.duplicates != "keep":
        is_repeated = np.diff(times[indices]) == 0
        if data_settings.duplicates != "last":
            earlier, later = indices[:-1][is_repeated], indices[1:][is_repeated]
            is_conflict = is_valid[earlier] & _find_different_rows(values, earlier, later)
            conflict_times = np.unique(times[earlier[is_conflict]])
            is_valid = is_valid & ~np.isin(times, conflict_times)
        indices = indices[np.append(~is_repeated, True)]
    is_valid = is_valid[indices]
    steps = np.diff(times[indices])
    median_step = int(np.quantile(steps[steps > 0], 0.5, method="lower")) if steps.any() else 0
    is_gap = steps > (data_settings.max_gap * SECOND if data_settings.max_gap else GAP_RATIO * median_step)
    if data_settings.horizon and not data_settings.max_gap:  # An extra row would shift the later targets.
        is_gap |= (steps > 0) & (steps < median_step / GAP_RATIO)
    run_lengths = np.diff(np.flatnonzero(np.concatenate([[True], is_gap, [True]])))
    positions = np.arange(len(indices))
    is_run_start = np.append(True, is_gap | ~is_valid[:-1])
    run_offsets = positions - np.maximum.accumulate(np.where(is_run_start, positions, 0))
    return TimeOrder(
        indices[is_valid],
        run_offsets[is_valid],
        conflict_times.tolist(),
        median_step,
        int(run_lengths[run_lengths < data_settings.example_row_count].sum()),
        not is_increasing and _is_interleaved(times, indices, steps),
    )


def _is_interleaved(times: NDArray[Any], indices: NDArray[Any], steps: NDArray[Any]) -> bool:
    """Return whether `times` consists of a few ordered stretches between which `indices` alternates.

    A late row or a misplaced file causes a few jumps for each reversal. A shuffled table has many reversals.
    """
    directions = np.sign(np.diff(times))
    reversal_count = np.count_nonzero(np.diff(directions[directions != 0]))
    jump_count = np.count_nonzero((np.abs(np.diff(indices)) > 1) & (steps > 0))
    # Skipping a duplicate is a jump too.
    return bool(jump_count - (len(times) - len(indices)) > _MAX_JUMPS_PER_REVERSAL * (reversal_count + 1))


def _find_different_rows(
    values: Sequence[NDArray[Any]], first_rows: NDArray[Any], second_rows: NDArray[Any]
) -> NDArray[Any]:
    """Return a mask of the pairs of `first_rows` and `second_rows` that differ in any of `values`."""
    is_different = np.zeros(len(first_rows), bool)
    for array in values:
        first, second = array[first_rows], array[second_rows]
        is_unequal = (first != second) & ~(np.isnan(first) & np.isnan(second))
        is_different |= is_unequal.any(axis=tuple(range(1, array.ndim)))
    return is_different
