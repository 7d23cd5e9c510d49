"""The state machine of one wake of a sleeping device, which also decides when the wake is over."""

import math
import random
from typing import Any

from edge_client.protocol.actions import Action, DeviceEvent
from edge_client.protocol.state_machine import DeviceStateMachine
from edge_client.protocol.work_items import WorkItem, WorkOutcome
from fedge.protocol.invite import Invite
from fedge.protocol.limits import DEFAULT_WAKE_PERIOD_SECONDS, MAX_WAKE_IDLE_SECONDS
from fedge.protocol.messages import SleepAdvice
from fedge.storage import Disk

# The server normally ends a wake with its advice. These timeouts apply if that is lost, or the link is down.
IDLE_TIMEOUT_SECONDS = MAX_WAKE_IDLE_SECONDS + 10
TRANSFER_TIMEOUT_SECONDS = 180.0  # The longest time without a message from the server during a transfer.


class WakeStateMachine(DeviceStateMachine):
    """A `DeviceStateMachine` whose driver exits at `exit_deadline`."""

    def __init__(
        self,
        invite: Invite,
        disk: Disk,
        rng: random.Random,
        wake_period_seconds: int,
        now: float,
        **keywords: Any,
    ) -> None:
        """Start a wake at `now`. `wake_period_seconds` is that of the device's timer, or 0 if unknown."""
        super().__init__(invite, disk, rng, wake_period_seconds=wake_period_seconds, **keywords)
        # The time from the end of this wake until the next one is worthwhile.
        self.sleep_seconds = wake_period_seconds or DEFAULT_WAKE_PERIOD_SECONDS
        self._last_progress_at = now
        self._has_message = False
        self._is_finished = False

    @property
    def exit_deadline(self) -> float:
        """The time at which the wake is over, unless there is further progress."""
        if self.is_working:
            return math.inf
        if self._is_finished:
            return -math.inf
        has_transfer = self._has_message and self.is_transferring
        return self._last_progress_at + (TRANSFER_TIMEOUT_SECONDS if has_transfer else IDLE_TIMEOUT_SECONDS)

    def handle_message(self, topic: str, data: bytes, now: float) -> None:
        """Process a message. The first one, and each one during a transfer, counts as progress."""
        if self.is_transferring or not self._has_message:
            self._last_progress_at = now
        self._has_message = True
        super().handle_message(topic, data, now)

    def handle_outcome(self, outcome: WorkOutcome, now: float) -> None:
        """Process the `outcome` of the running work item, which counts as progress."""
        self._last_progress_at = now
        super().handle_outcome(outcome, now)

    def take_actions(self) -> list[Action]:
        """Remove and return the pending actions, and note those that end or prolong the wake."""
        actions = super().take_actions()
        for action in actions:
            match action:
                case SleepAdvice(seconds):
                    self.sleep_seconds = seconds
                    self._is_finished = True
                case DeviceEvent("done"):
                    self._is_finished = True
                case WorkItem():
                    self._is_finished = False
        return actions
