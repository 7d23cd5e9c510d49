"""A training time limit on the virtual clock, where a task's duration is known before it runs."""

from edge_client.protocol.state_store import OutboxEntry
from edge_client.protocol.time_limit import TrainingTimeLimit
from edge_client.protocol.work_items import WorkOutcome
from fedge.protocol.envelope import parse_message
from fedge.protocol.messages import FinishRequest, TaskResult
from fedge.protocol.update_report import get_completed_fraction


class VirtualTimeLimit(TrainingTimeLimit):
    """The limit of a task that starts at `started_at`, and takes `task_seconds` unless it is stopped."""

    def __init__(self, started_at: float, task_seconds: float) -> None:
        super().__init__()
        self._task_started_at = started_at
        self._task_seconds = task_seconds
        self._requested_at = started_at

    @property
    def is_exceeded(self) -> bool:
        """Whether the complete task would end after the limit."""
        return self._get_time(1.0) > max(self._finish_at, self._stop_at)

    def apply_request(self, request: FinishRequest, now: float) -> None:
        """Set the limit from `request`. It affects only the steps that start from `now` on."""
        super().apply_request(request, now)
        self._requested_at = now

    def should_stop(self, step_index: int, step_count: int) -> bool:
        """Decide as a device does, which cannot stop before the request has arrived."""
        if step_index and self._get_time(step_index / step_count) < self._requested_at:
            return False
        return super().should_stop(step_index, step_count)

    def get_end_time(self, outcome: WorkOutcome) -> float:
        """Return when the task that had `outcome` under this limit has ended."""
        scalars = (
            parse_message(outcome.update, TaskResult).scalars if isinstance(outcome, OutboxEntry) else {}
        )
        return self._get_time(get_completed_fraction(scalars))

    def _get_time(self, completed_fraction: float) -> float:
        return self._task_started_at + completed_fraction * self._task_seconds
