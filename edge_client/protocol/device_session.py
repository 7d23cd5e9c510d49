"""The part of the device's state machine that is independent of runs: enrollment, pauses and requests.

When a response is overdue, it sends one small status request: the offer of its update, or else a check-in.
The response is delivered after all messages that were in flight, so any chunk that is still missing by
then is lost, and a slow link never carries a chunk twice.
"""

import logging
import random
from abc import ABC, abstractmethod

from edge_client.failures import get_reason_code
from edge_client.protocol.actions import Action, DeviceEvent
from edge_client.protocol.channel import SecureChannel
from edge_client.protocol.device_reporter import DeviceReporter
from edge_client.protocol.state_store import DeviceStateStore
from edge_client.protocol.transfer_sizing import TransferSizer
from edge_client.protocol.uploads import Uploads
from edge_client.protocol.work_items import (
    remove_free_text,
)
from fedge.protocol.envelope import PROTOCOL_VERSION, UNKNOWN_KEY_NOTICE
from fedge.protocol.fields import sanitize_text
from fedge.protocol.invite import Invite
from fedge.protocol.limits import POLL_INTERVAL_SECONDS
from fedge.protocol.messages import (
    CheckIn,
    ChunkRequest,
    DeviceRefused,
    DownlinkMessage,
    EnrollmentAccepted,
    Request,
    StatusRequest,
    Task,
    VersionMismatch,
)
from fedge.protocol.reasons import ReasonCode
from fedge.storage import Disk, format_path

UNKNOWN_KEY_NOTICE_LIMIT = 4  # A cluster's worker can learn a new device's key after its first requests.
UNKNOWN_KEY_MESSAGE = (
    "The server does not have this device's key, as happens when its home is restored from an older backup. "
    "Delete {directory}, and start the device with a new invite from `fedge invite`."
)
OUTDATED_STATE_MESSAGE = (
    "The server has seen a later start of this device, so its state was restored from a backup or copied. "
    "Privacy records do not include what was spent since then."
)

log = logging.getLogger(__name__)


class DeviceSession(ABC):
    """Keeps the device's session with the server, and sends its requests. A subclass handles tasks."""

    def __init__(self, invite: Invite, disk: Disk, rng: random.Random, budget_disk: Disk | None) -> None:
        self.store = DeviceStateStore(disk, invite, budget_disk)
        if self.store.outbox:
            self.store.outbox = remove_free_text(self.store.outbox)
        self.channel = SecureChannel(invite, self.store.identity, rng)
        self.reporter = DeviceReporter(disk)
        self._actions: list[Action] = []
        self._timer = self.channel.timer
        self._sizer = TransferSizer(self.channel.link)
        self._last_request_at = 0.0
        self.version_error = ""  # Set while the server uses another version of the protocol.
        self._pending_task: Task | None = None  # It is waiting for its downloads.
        self._pause_code = ReasonCode.NONE
        self._logged_pause_message = ""
        self._uploads = Uploads(self.store, self._sizer)

    def set_paused(self, reason: str, now: float) -> None:
        """Pause for a gate's `reason`, or resume if it is empty. Running work is not interrupted."""
        message = sanitize_text(reason)
        if message != self._logged_pause_message:
            log.info(f"Paused: {message}" if message else "Ready again.")
            self._logged_pause_message = message
        code = get_reason_code(reason, ReasonCode.CUSTOM_GATE_CLOSED) if reason else ReasonCode.NONE
        if code != self._pause_code:
            self._pause_code = code
            self._pending_task = None
            self._send_request(self._build_check_in(), now)

    def announce_departure(self) -> None:
        """Tell the server to select another device. An update in the outbox is offered at the next start."""
        self._pause_code = self._pause_code or ReasonCode.STOPPED
        if not self.store.identity.enrollment_request:
            self._actions.append(self.channel.seal_request(self._build_check_in(), progress=True))
            self._actions.append(self.channel.disconnect_notice)

    def handle_message(self, topic: str, data: bytes, now: float) -> None:
        """Process the MQTT message `data` from `topic`. An invalid or outdated message is ignored."""
        message = self.channel.open_response(topic, data, now)
        if not message:
            if (
                data == UNKNOWN_KEY_NOTICE
                and self.channel.unknown_key_notice_count == UNKNOWN_KEY_NOTICE_LIMIT
            ):
                error = UNKNOWN_KEY_MESSAGE.format(directory=format_path(self.store.disk, ""))
                log.warning("Not participating: %s", error)
                self._actions.append(DeviceEvent("unable", error))
            return
        if not isinstance(message.response, VersionMismatch | DeviceRefused):
            self.reporter.handle_response(message)
        if self.version_error and not isinstance(message.response, VersionMismatch):
            log.info("The server now uses this device's version of the protocol.")
            self.version_error = ""
            self._send_request(self._build_status(), now)
        match message.response:
            case VersionMismatch(version):
                self._handle_version_mismatch(version, now)
            case EnrollmentAccepted() if self.store.identity.enrollment_request:
                self.store.mark_enrolled()
                log.info("Enrolled as %s.", self.store.identity.name)
                self._actions.append(DeviceEvent("enrolled"))
                self._send_status(now)
            case DeviceRefused(boot=boot) if boot:
                log.warning(OUTDATED_STATE_MESSAGE)
                self.store.increment_boot_count(last_seen_boot=boot)
                self.channel.restart_session()
                self._send_status(now)
            case DeviceRefused(reason):
                self._actions.append(DeviceEvent("refused", sanitize_text(reason)))
            case StatusRequest():
                self._timer.advance_deadline(now)
            case ChunkRequest() as request:
                self._upload_chunks(request, now)
            case _:
                self._handle_response(message, now)

    @abstractmethod
    def _handle_response(self, message: DownlinkMessage, now: float) -> None:
        """Process an authentic `message` that concerns a task."""

    @abstractmethod
    def _build_check_in(self) -> CheckIn:
        """Return a check-in, which the caller must send, and mark the channel as checked in."""

    def _handle_version_mismatch(self, server_version: int, now: float) -> None:
        """Report this device as paused, and keep checking in until the server has been upgraded."""
        if self.version_error:
            self._timer.schedule_check_in(now, POLL_INTERVAL_SECONDS)
            return
        older_side = "the server" if server_version < PROTOCOL_VERSION else "this device"
        self.version_error = (
            f"The server uses version {server_version} of the protocol, and this device uses version "
            f"{PROTOCOL_VERSION}. Upgrade fedge on {older_side}. This device keeps its identity and state."
        )
        log.warning("Not participating: %s", self.version_error)
        self._pending_task = None
        self._send_status(now)
        self._actions.append(DeviceEvent("unable", self.version_error))

    def _upload_chunks(self, request: ChunkRequest, now: float) -> None:
        """Send the requested chunks of the offered update, and then the offer again."""
        chunks, upload_seconds = self._uploads.get_chunks(request)
        if chunks and self._uploads.offer:
            self._actions += [self.channel.seal_request(chunk, progress=False) for chunk in chunks]
            self._send_request(self._uploads.offer, now, upload_seconds)

    def _build_status(self) -> Request:
        """Return the pending offer, or else a check-in."""
        offer = self._uploads.offer
        return offer if offer and not self.version_error else self._build_check_in()

    def _check_in_again(self, now: float) -> None:
        """Check in now, or after the receipt of a pending offer."""
        self.channel.is_checked_in = False
        self._send_status(now)

    def _send_status(self, now: float) -> None:
        self._send_request(self._build_status(), now)

    def _repeat_status(self, now: float) -> None:
        """Send the status without making the responses to earlier requests outdated."""
        self._last_request_at = now
        self._actions.append(self.channel.seal_request(self._build_status(), progress=False))

    def _send_request(self, request: Request, now: float, transfer_seconds: float = 0.0) -> None:
        """Send `request`, whose response follows data that occupies the link for `transfer_seconds`."""
        self._last_request_at = now
        self._actions.append(self.channel.seal_request(request, progress=True))
        self._timer.start_response_timer(now, transfer_seconds)
