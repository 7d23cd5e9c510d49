"""The end of a job: how long the server waits for devices to download the final model."""

import logging
import math
from collections.abc import Iterable, Mapping

from broker_server.collector.interface import DeviceStatus
from broker_server.coordinator.participant_tracker import format_device_list
from fedge.mqtt.reconnection import MAX_RECONNECT_DELAY_SECONDS

RECONNECT_TIMEOUT_SECONDS = MAX_RECONNECT_DELAY_SECONDS + 10.0
# The delivery ends this long after its start or its last chunk request, whichever is later.
PROGRESS_TIMEOUT_SECONDS = 120.0

log = logging.getLogger(__name__)


class FinalModelDelivery:
    """Tracks the available devices that do not have the final model yet."""

    def __init__(
        self, statuses: Mapping[str, DeviceStatus], offline_devices: Iterable[str], now: float
    ) -> None:
        """`offline_devices` took part before a restart, and may be in a reconnection backoff."""
        self._started_at = now
        self._pending_states = dict.fromkeys(offline_devices, "offline")
        # Each pending device that is offline is awaited until its deadline.
        self._return_deadlines = dict.fromkeys(self._pending_states, now + RECONNECT_TIMEOUT_SECONDS)
        self.handle_statuses(statuses)

    def handle_statuses(self, statuses: Mapping[str, DeviceStatus]) -> None:
        """Update the pending devices from their changed `statuses`."""
        for device, status in statuses.items():
            self._return_deadlines.pop(device, None)
            has_exited = status.state == "silent" and status.wake_period_seconds is not None
            if has_exited or status.state in ("done", "paused"):
                self._pending_states.pop(device, None)
            elif status.state != "silent":
                self._pending_states[device] = status.state
            elif device in self._pending_states:  # An outage has interrupted its download.
                self._pending_states[device] = "offline"
                self._return_deadlines[device] = status.last_seen_at + PROGRESS_TIMEOUT_SECONDS

    def get_deadline(self, last_fetch_at: float) -> float:
        """Return when delivery ends if no chunk is requested after `last_fetch_at`; -inf if it has ended."""
        if len(self._pending_states) == len(self._return_deadlines):
            return max(self._return_deadlines.values(), default=-math.inf)
        return max(self._started_at, last_fetch_at) + PROGRESS_TIMEOUT_SECONDS

    def log_undelivered_devices(self) -> None:
        """Log a warning that names the devices that have not confirmed the final model, if any."""
        if self._pending_states:
            devices = format_device_list(self._pending_states)
            log.warning("Not known to have the model: %s. Any later server of this home offers it.", devices)
