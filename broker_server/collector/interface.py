"""What the server needs from a local or a distributed collector.

A coordinator gives its run's collector a stage and the selected devices. It gets back status changes,
admission results and, when the stage closes, the journal. They share no other state.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeAlias

from broker_server.collector.model_deliveries import DeliveryReader, DeploymentState
from broker_server.collector.upload_admission import UploadAdmission
from broker_server.stage.journal import Journal
from broker_server.stage.stage import Stage
from fedge.protocol.limits import POLL_INTERVAL_SECONDS
from fedge.protocol.manifest import Manifest
from fedge.protocol.messages import DeviceReport, FinishRequest
from fedge.protocol.reasons import ReasonCode

ProtocolState: TypeAlias = Literal["preparing", "ready", "busy", "unable", "paused", "silent", "done"]


@dataclass(slots=True)
class DeviceStatus:
    """A device's state in one run. The state "silent" means offline."""

    state: ProtocolState
    example_count: int = 0
    reason: str = ""  # The description of `code`, for display only.
    last_seen_at: float = field(default=0.0, compare=False)  # The time of the device's last message.
    code: ReasonCode = ReasonCode.NONE
    wake_period_seconds: int | None = None  # Set once a device that exits between wakes has checked in.
    boot: int = 0  # Each wake has a new one.
    transferred_bytes: int = 0  # A running count of the chunks' bytes, which grows during a transfer.
    is_queued: bool = False  # It works for another run, and this run's task would have to wait.
    report: DeviceReport | None = field(default=None, compare=False)  # For display only.


# The changed statuses, and the new admission results as (device, refusal reason or "").
RunEvents: TypeAlias = tuple[dict[str, DeviceStatus], list[tuple[str, str]]]


class ServerLoad(NamedTuple):
    """The server's message backlog, as input to backpressure."""

    lag_seconds: float = 0.0  # The queueing delay of messages, by which device timeouts are extended.
    task_capacity: float = math.inf  # The maximum number of task pushes in this step.


class PollSettings(NamedTuple):
    """How often devices without a task check in."""

    interval_seconds: float = POLL_INTERVAL_SECONDS
    # The runs in whose open stage no device is working, so that those that have finished expect no task soon.
    stalled_run_ids: frozenset[bytes] = frozenset()
    pacing_seconds: int = 0  # The interval between a working device's reports that the broker's quota needs.
    push_rate: float = math.inf  # How many devices are sent a new run's first task in each second.


class RunCollectorInterface(Protocol):
    """The operations that concern one run, and only the devices that its job selects."""

    last_fetch_at: float  # The time of the last download request in the current stage.

    @property
    def journal(self) -> Journal:
        """The journal of the current stage's accepted updates."""

    def take_traffic(self) -> tuple[int, int]:
        """Return the numbers of bytes received and sent since the previous call."""

    def open_stage(self, stage: Stage, selected_devices: Iterable[str]) -> set[str]:
        """Start collecting for `stage`, and return the `selected_devices` with no update in its journal."""

    def close_stage(self) -> None:
        """Defer new updates until the next stage opens. All other requests are still answered."""

    def assign_task(self, devices: Iterable[str]) -> None:
        """Select `devices` for the current stage, and queue a task push to each."""

    def advise_sleep(self, device: str, seconds: int) -> None:
        """Tell `device` that no task is expected for `seconds`."""

    def send_finish_request(self, device: str, request: FinishRequest) -> None:
        """Push `request` to `device`, which ignores it unless it is training."""

    def take_events(self) -> RunEvents:
        """Return the events up to the last call of `sync_and_acknowledge` that have not been returned.

        Raise FedgeError if the run's stored state was found to be corrupt.
        """

    def set_devices(self, devices: frozenset[str] | None, now: float) -> None:
        """Run on `devices`, or on all if that is None, and push the tasks of those that are new."""


class CollectorInterface(Protocol):
    """The operations that concern the whole fleet."""

    @property
    def can_add_run(self) -> bool:
        """Whether `add_run` may be called."""

    @property
    def next_deadline(self) -> float:
        """The time at which the collector needs another step, even if no message arrives."""

    def add_run(self, run_id: bytes, uploads: UploadAdmission) -> RunCollectorInterface:
        """Return the collector of a new run. The caller must open its stage and set its devices at once."""

    def remove_run(self, run_id: bytes, now: float) -> None:
        """Stop serving the run `run_id`, and cancel its running tasks."""

    def set_deployments(self, state: DeploymentState, read_delivery: DeliveryReader) -> None:
        """Give each device its models of `state` from now on, which `read_delivery` loads."""

    def take_holdings(self) -> dict[str, Manifest]:
        """Return the model in each slot of the devices that have reported a change since the last call."""

    def set_poll_settings(self, settings: PollSettings) -> None:
        """Apply `settings` to the responses to later check-ins."""

    def remove_device(self, device: str) -> None:
        """End the session of `device`, and notify it that its key is revoked."""

    def handle_message(self, topic: str, data: bytes, now: float) -> None:
        """Process the encrypted message `data`, which a device published on `topic`."""

    def sync_and_acknowledge(self, now: float, load: ServerLoad) -> None:
        """Sync the journals, then send the receipts, and expire the timeouts that are due at `now`."""

    def dispatch_tasks(self, now: float, load: ServerLoad) -> None:
        """Respond to the pending check-ins, and send up to `load.task_capacity` queued task pushes."""
