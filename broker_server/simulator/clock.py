"""Virtual time for discrete-event simulation."""

import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import Any


class VirtualClock:
    """A queue of timed callbacks. Callbacks with equal times run in the order they were scheduled."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._sequence_numbers = count()

    def schedule_at(self, time: float, callback: Callable[..., None], *arguments: Any) -> None:
        """Schedule `callback(*arguments)` for the virtual time `time`."""
        heapq.heappush(self._events, (time, next(self._sequence_numbers), callback, arguments))

    def advance(self, limit: float) -> None:
        """Move `now` to the next event, or to `limit` if that is earlier, and run every due callback."""
        events = self._events
        next_event_time = events[0][0] if events else math.inf
        self.now = max(self.now, min(limit, next_event_time))
        while events and events[0][0] <= self.now:
            _, _, callback, arguments = heapq.heappop(events)
            callback(*arguments)
