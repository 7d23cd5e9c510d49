"""A priority queue of devices whose entries can be replaced and removed."""

import heapq
import math


class DeviceTimes:
    """A time for each of some devices, with fast access to the latest."""

    def __init__(self) -> None:
        self.by_device: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []  # Negated times. Outdated entries are dropped when read.

    def set_time(self, device: str, time: float) -> None:
        """Set or replace the `time` of `device`."""
        self.by_device[device] = time
        heapq.heappush(self._heap, (-time, device))

    def get_latest_time(self) -> float:
        """Return the latest time in `by_device`, or -inf if that is empty."""
        heap = self._heap
        while heap and self.by_device.get(heap[0][1]) != -heap[0][0]:
            heapq.heappop(heap)
        return -heap[0][0] if heap else -math.inf
