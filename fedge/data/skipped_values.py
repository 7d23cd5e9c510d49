"""Warnings about the rows and values of a table that do not reach the model."""

import logging

from fedge.data.record_converter import RecordConverter
from fedge.data.time_order import SECOND, TimeOrder
from fedge.data.value_parser import quote_cell

log = logging.getLogger(__name__)


class SkippedValueLog:
    """Logs each finding once, and a count again whenever it has doubled."""

    def __init__(self) -> None:
        self._reported_columns: set[str] = set()
        self._reported_counts: dict[tuple[str, str], int] = {}

    def report_file(self, converter: RecordConverter) -> None:
        """Log what `converter` has skipped so far."""
        name = converter.file_name
        total_count = converter.row_count + converter.torn_count
        if self._has_doubled(name, "torn", converter.torn_count):
            template = "%s: skipped %d of %d rows as malformed. The first is %s"
            log.warning(template, name, converter.torn_count, total_count, converter.first_torn_row)
        if self._has_doubled(name, "dropped", converter.dropped_count):
            template = "%s: skipped %d of %d rows for a missing value."
            level = logging.WARNING if 2 * converter.dropped_count > total_count else logging.INFO
            log.log(level, template, name, converter.dropped_count, total_count)
        # This is not an error, because all of a device's values may belong in the slot for unlisted ones.
        for column, counts in converter.category_counts.items():
            if counts.unknown_count > counts.known_count and column not in self._reported_columns:
                self._reported_columns.add(column)
                log.warning(
                    "%s, column %r: %s values, such as %s, are unknown to data.categories (%s) and count as "
                    '"any other". Correct them, or add them to data.categories.',
                    name,
                    column,
                    "most" if counts.known_count else "all",
                    quote_cell(counts.first_unknown),
                    ", ".join(map(str, converter.data_settings.categories[column][:12])),
                )

    def report_series(self, name: str, order: TimeOrder) -> None:
        """Log the rows of the series `name` that duplicates and gaps leave unused."""
        if self._has_doubled(name, "conflicts", len(order.conflict_times)):
            template = "%s has %s. They are skipped: see data.timezone and data.duplicates."
            log.warning(template, name, order.describe_conflicts())
        if self._has_doubled(name, "isolated", order.isolated_count):
            template = (
                "%s: %d of %d rows are in no window, since their steps are not near %g s. See data.max_gap."
            )
            level = logging.WARNING if 10 * order.isolated_count > len(order.indices) else logging.INFO
            log.log(
                level, template, name, order.isolated_count, len(order.indices), order.median_step / SECOND
            )

    def _has_doubled(self, file_name: str, kind: str, count: int) -> bool:
        if not count or count < 2 * self._reported_counts.get((file_name, kind), 0):
            return False
        self._reported_counts[file_name, kind] = count
        return True
