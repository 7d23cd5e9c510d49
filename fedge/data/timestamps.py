"""Reading of a column of dates or Unix times as instants, and the calendar features of those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple, Self

import numpy as np

from fedge.data.columns import Column
from fedge.data.date_formats import SIX_DIGIT_TEMPLATE, DateCells, group_by_template
from fedge.data.examples import NumpyArray
from fedge.data.time_order import SECOND
from fedge.data.value_parser import CellError, normalize_text
from fedge.errors import FedgeError
from fedge.settings import Data

MINUTE = 60 * SECOND
DAY = 24 * 60 * MINUTE
MIN_UNIX_SECONDS = 1e8  # In 1973. Smaller numbers count from an unknown origin.
MAX_UNIX_SECONDS = 1e11  # Larger numbers are in milliseconds, microseconds or nanoseconds.
_MAX_SECONDS = 2**62 / SECOND
_DATE_ORDERS = ("dmy", "mdy", "ymd")
_COMPACT_DATE_RANGE = np.array(["1900", "2100"], "M8[us]").view(np.int64)
_EPOCH = datetime(1970, 1, 1)
_EARLIEST_TIME = (datetime(2, 1, 1) - _EPOCH).total_seconds() * SECOND  # Every zone's local time is valid.


class DateError(CellError):
    """Cells of a date column that are invalid or ambiguous. The message is about the first of `rows`."""

    def __init__(self, rows: list[int], message: str) -> None:
        super().__init__(rows[0], message)
        self.rows = rows
        self.is_malformed = False  # No format fits them, so a power cut may have torn their rows.


class Timestamps(NamedTuple):
    """A block's instants, in microseconds since 1970."""

    times: NumpyArray  # In UTC, unless neither the cells nor the job have a time zone.
    local_times: NumpyArray  # In data.timezone, or else as written.
    is_missing: NumpyArray


@dataclass(frozen=True)
class TimestampParser:
    """What the earlier rows of a file have settled about one column's format."""

    data_settings: Data
    needs_dates: bool  # Whether a number must be a Unix time, and not merely increase.
    date_orders: tuple[str, ...] = _DATE_ORDERS  # Those under which all dates are valid.
    number_unit: float | None = None  # In microseconds, or 0 if numbers are dates such as 20240131.
    has_offsets: bool | None = None
    last_times: tuple[int, ...] = ()  # Those of the two preceding rows.

    def parse_columns(self, columns: Sequence[Column], row_count: int) -> tuple[Timestamps, Self]:
        """Return the instants that `columns` hold together, and the state after them.

        Raise DateError for a cell that is invalid or ambiguous.
        """
        settings = self.data_settings
        missing_texts = [normalize_text(str(value)) for value in settings.missing_values or ()]
        groups = [group for group in group_by_template(columns, missing_texts) if not group.is_missing]
        groups.sort(key=lambda group: group.rows[0])
        number_unit = self._detect_number_unit(groups) if self.number_unit is None else self.number_unit
        date_groups = [group for group in groups if not (group.number_match and number_unit)]
        date_orders = self._narrow_date_orders([group for group in date_groups if not group.get_date_order()])
        times, offsets = np.zeros((2, row_count), np.int64)
        is_missing = np.ones(row_count, bool)
        is_local = np.zeros(row_count, bool)
        has_offsets = self.has_offsets
        errors = []
        for group in groups:
            rows = slice(None) if len(group.rows) == row_count else group.rows  # A slice is faster.
            is_missing[rows] = False
            if group.number_match and number_unit:
                times[rows], is_valid = self._convert_numbers(group, number_unit)
                if not is_valid.all():
                    errors.append(_make_error(group, ~is_valid, "is neither a date nor a Unix time."))
                continue
            written_times, is_valid = group.parse_dates(date_orders[0])
            if not is_valid.all() and not group.get_date_order():
                raise _make_error(group, ~is_valid, f"is not a date in this file's order, {date_orders[0]}.")
            if not is_valid.all():
                errors.append(
                    _make_error(group, ~is_valid, "is not a date such as 2024-01-31T08:30:00+01:00.")
                )
                continue
            group_offsets = group.parse_offsets()
            times[rows] = written_times
            offsets[rows] = 0 if group_offsets is None else group_offsets
            is_local[rows] = group_offsets is None
            if has_offsets == (group_offsets is None) and not settings.timezone:
                raise _make_error(
                    group, is_valid, "is among times with and without an offset. Set data.timezone."
                )
            has_offsets = group_offsets is not None
        if errors:
            first_error = min(errors, key=lambda error: error.row_index)
            first_error.rows = [row for error in errors for row in error.rows]
            first_error.is_malformed = True
            raise first_error
        local_times = times
        times = times - offsets
        if settings.timezone:
            zone = load_time_zone(settings.timezone)
            self._convert_local_times(times, np.flatnonzero(is_local), is_missing, zone)
            if settings.calendar:
                local_times = times + _look_up_offsets(
                    times, lambda time: time.replace(tzinfo=UTC).astimezone(zone)
                )
        last_times = (*self.last_times, *times[~is_missing][-2:].tolist())[-2:]
        return Timestamps(times, local_times, is_missing), replace(
            self,
            date_orders=date_orders,
            number_unit=number_unit,
            has_offsets=has_offsets,
            last_times=last_times,
        )

    def _detect_number_unit(self, groups: list[DateCells]) -> float | None:
        """Return `number_unit` for the first numbers of a file, or None if `groups` has no numbers."""
        numeric_groups = [group for group in groups if group.number_match]
        if not numeric_groups:
            return None
        start, end = _COMPACT_DATE_RANGE
        date_order = self.data_settings.date_order
        if not date_order and [group.template for group in numeric_groups] == [SIX_DIGIT_TEMPLATE]:
            _check_is_counter(numeric_groups[0])
        dates = (group.parse_dates(date_order or "none") for group in numeric_groups)
        if all((is_valid & (times >= start) & (times < end)).all() for times, is_valid in dates):
            return 0
        median = np.median(np.abs(np.concatenate([group.parse_numbers() for group in numeric_groups])))
        return next((SECOND / scale for scale in (1, 1e3, 1e6) if median < MAX_UNIX_SECONDS * scale), 1e-3)

    def _convert_numbers(self, group: DateCells, number_unit: float) -> tuple[NumpyArray, NumpyArray]:
        """Return the times that the numbers of `group` give, and a mask of the valid ones."""
        times = group.parse_numbers() * number_unit
        seconds = np.abs(times) / SECOND
        is_valid = seconds < _MAX_SECONDS
        if self.needs_dates or self.data_settings.timezone:
            is_valid = (seconds >= MIN_UNIX_SECONDS) & (seconds <= MAX_UNIX_SECONDS)
            is_valid &= times >= _EARLIEST_TIME
        return np.rint(np.where(is_valid, times, 0)).astype(np.int64), is_valid

    def _narrow_date_orders(self, groups: list[DateCells]) -> tuple[str, ...]:
        """Return the orders that remain possible after `groups`. Raise DateError if they disagree."""
        orders = (self.data_settings.date_order,) if self.data_settings.date_order else self.date_orders
        if len(orders) == 1 or not groups:
            return orders
        dates = {order: [group.parse_dates(order) for group in groups] for order in orders}
        invalid_counts = {order: sum((~is_valid).sum() for _, is_valid in dates[order]) for order in orders}
        best_order = min(orders, key=invalid_counts.__getitem__)
        if invalid_counts[best_order]:
            return (best_order,)  # The caller reports its first invalid cell.
        orders = tuple(order for order in orders if not invalid_counts[order])
        for index, group in enumerate(groups):
            is_ambiguous = np.ptp([dates[order][index][0] for order in orders], axis=0) > 0
            if is_ambiguous.any():
                choices = " or ".join(f'"{order}"' for order in orders)
                raise _make_error(
                    group, is_ambiguous, f"is an ambiguous date. Set data.date_order = {choices}."
                )
        return orders

    def _convert_local_times(
        self, times: NumpyArray, rows: NumpyArray, is_missing: NumpyArray, zone: tzinfo
    ) -> None:
        """Convert `times` at `rows` from `zone` to UTC, in place.

        An hour repeats when daylight saving ends. A time in it is the one that best continues the rows above.
        """
        offsets = _look_up_offsets(times[rows], lambda time: time.replace(tzinfo=zone))
        repeat_delays = offsets - _look_up_offsets(
            times[rows], lambda time: time.replace(tzinfo=zone, fold=1)
        )
        times[rows] -= offsets
        is_repeated = repeat_delays > 0
        present_rows = np.flatnonzero(~is_missing)
        for row, delay in zip(rows[is_repeated].tolist(), repeat_delays[is_repeated].tolist(), strict=True):
            previous_rows = present_rows[: present_rows.searchsorted(row)][-2:]
            previous_times = (*self.last_times, *times[previous_rows].tolist())[-2:]
            # After an unrelated row both copies keep one time, so they are skipped as duplicates.
            if (
                previous_times
                and delay // 2 < 2 * previous_times[-1] - previous_times[0] - times[row] <= 2 * delay
            ):
                times[row] += delay


def _check_is_counter(group: DateCells) -> None:
    """Raise DateError if the six-digit numbers of `group` may be dates.

    Many counters are valid dates with the year last, but those are a year or more apart.
    """
    orders = []
    for order in (*_DATE_ORDERS, "ym"):
        times, is_valid = group.parse_dates(order)
        steps = np.abs(np.diff(times))
        if is_valid.all() and not (steps.any() and np.median(steps[steps > 0]) >= 365 * DAY):
            orders.append(f'"{order}"')
    if orders:
        problem = f'may be a date. Set data.date_order = {" or ".join(orders)}, or "none" for a counter.'
        raise _make_error(group, np.ones(len(group.rows), bool), problem)


def _make_error(group: DateCells, is_invalid: NumpyArray, problem: str) -> DateError:
    return DateError(
        group.rows[is_invalid].tolist(), f"{group.quote_cell(int(is_invalid.argmax()))} {problem}"
    )


def load_time_zone(name: str) -> tzinfo:
    """Return the IANA time zone `name`. Raise FedgeError if the system has none of that name."""
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise FedgeError(
            f'data.timezone is {name!r}, which is not a known time zone. Use a name such as "Europe/Berlin", '
            "or install the package tzdata."
        ) from None


def _look_up_offsets(times: NumpyArray, attach_zone: Callable[[datetime], datetime]) -> NumpyArray:
    """Return the offset from UTC of `attach_zone(time)` for each of `times`, with few calls."""

    def get_offsets(instants: NumpyArray) -> NumpyArray:
        zoned_times = (attach_zone(_EPOCH + timedelta(microseconds=time)) for time in instants.tolist())
        return np.array([time.utcoffset() for time in zoned_times], "m8[us]").view(np.int64)

    days, day_indices = np.unique(times // DAY, return_inverse=True)
    first_offsets = get_offsets(days * DAY)
    offsets = first_offsets[day_indices]
    is_transition_day = (first_offsets != get_offsets((days + 1) * DAY - 1))[day_indices]
    minutes, minute_indices = np.unique(times[is_transition_day] // MINUTE, return_inverse=True)
    offsets[is_transition_day] = get_offsets(minutes * MINUTE)[minute_indices]
    return np.asarray(offsets)


def compute_calendar_features(local_times: NumpyArray, names: Sequence[str]) -> NumpyArray:
    """Return the sine and the cosine of the position of `local_times` in each of the cycles `names`."""
    dates = local_times.view("M8[us]")
    phases = []
    for name in names:
        if name == "hour":
            phases.append(local_times % DAY / DAY)
        elif name == "weekday":
            phases.append((local_times // DAY + 3) % 7 / 7)  # 1970 began on a Thursday, and Monday is 0.
        elif name == "month":
            phases.append(dates.astype("M8[M]").view(np.int64) % 12 / 12)
        else:
            phases.append((dates.astype("M8[D]") - dates.astype("M8[Y]")).view(np.int64) / 365.25)
    return np.stack(
        [function(2 * np.pi * phase) for phase in phases for function in (np.sin, np.cos)], axis=1
    )
