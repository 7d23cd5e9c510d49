"""The time limit that the server may set on a running training task."""

import math
import time

from fedge.protocol.messages import FinishRequest


class TrainingTimeLimit:
    """Decides when training stops early. The device's main thread sets the limit, and its worker reads it."""

    def __init__(self) -> None:
        self.completed_fraction = 1.0  # Of the planned steps. It is below 1 once training has been stopped.
        self._finish_at = math.inf
        self._stop_at = math.inf
        self._started_at = 0.0

    def apply_request(self, request: FinishRequest, now: float) -> None:
        """Set the limit from `request`, which arrived at `now`. A repeated request never extends it."""
        self._finish_at = min(self._finish_at, now + request.finish_seconds)
        self._stop_at = min(self._stop_at, now + request.stop_seconds)

    def should_stop(self, step_index: int, step_count: int) -> bool:
        """Return whether to skip the steps from `step_index` on, of `step_count`. The first always runs."""
        now = self._get_time(step_index / step_count)
        if not step_index:
            self._started_at = now
            return False
        step_seconds = (now - self._started_at) / step_index
        can_finish = now + step_seconds * (step_count - step_index) <= self._finish_at
        if can_finish or now + step_seconds <= self._stop_at:
            return False
        self.completed_fraction = step_index / step_count
        return True

    def _get_time(self, completed_fraction: float) -> float:
        """Return the current time. The simulator derives it from `completed_fraction`."""
        return time.monotonic()
