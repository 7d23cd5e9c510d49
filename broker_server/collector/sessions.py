"""The server's per-device sessions: encryption, replay protection and detection of cloned keys."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from broker_server.collector.clone_detection import RivalInstances
from broker_server.fleet.registry import REVOKED_MESSAGE, DeviceRecord
from fedge.protocol import envelope
from fedge.protocol.envelope import Publish, Topics
from fedge.protocol.limits import CHUNK_BYTES
from fedge.protocol.messages import (
    CheckIn,
    Chunk,
    DeviceRefused,
    DeviceReport,
    DownlinkMessage,
    EnrollmentAccepted,
    JobStatus,
    LinkReport,
    ModelReport,
    ReportingCheckIn,
    Request,
    Response,
    StatusRequest,
    UplinkMessage,
    VersionMismatch,
)
from fedge.protocol.reasons import ReasonCode

MAX_PENDING_ENROLLMENTS = 4096  # Further requests are dropped, and their devices retry.
MAX_NOTICES_PER_SECOND = 5  # Unknown senders must not use up a broker's quota.
MAX_ENROLLMENT_REQUEST_BYTES = 1024
MAX_RETAINED_BLOBS = 8
FAST_LINK = LinkReport(CHUNK_BYTES, 0)
CLONED_MESSAGE = (
    "another process has started with the same keys, as happens when an SD card is cloned. Delete the "
    "copy's state directory and give it its own invite; `fedge invite --uses` creates one for an image."
)
UNKNOWN_KEY_HINT = (
    "If this home was restored from an older backup, delete the device's directory in its --state, "
    "and invite it again"
)
VERSION_MESSAGE = (
    f"the server uses version {envelope.PROTOCOL_VERSION} of the protocol, and this device uses another. "
    "Install the server's release of fedge, and start the device again. It keeps its identity and state."
)
# A refusal must pass the device's replay check, whichever sequence number the device last accepted.
_REFUSAL_SEQUENCE = 2**62
_VERSIONLESS_RESPONSES = (EnrollmentAccepted, DeviceRefused)  # Every version of the protocol can read these.
_UNTHROTTLED_WARNING_COUNT = 16

log = logging.getLogger(__name__)


class Rejection(NamedTuple):
    """The event of a refused message, which its log record carries as the attribute `rejection`."""

    username: str
    reason: str
    is_clone: bool = False


def get_rejection(record: logging.LogRecord) -> Rejection | None:
    """Return the `Rejection` that is attached to `record`, if any."""
    return getattr(record, "rejection", None)


@dataclass(slots=True)
class TrafficCounter:
    """The bytes that the server has received and sent since they were last taken."""

    bytes_up: int = 0
    bytes_down: int = 0

    def add_bytes(self, bytes_up: int, bytes_down: int) -> None:
        """Add `bytes_up` and `bytes_down` to the counts."""
        self.bytes_up += bytes_up
        self.bytes_down += bytes_down

    def take_bytes(self) -> tuple[int, int]:
        """Return both counts, and reset them."""
        counts = self.bytes_up, self.bytes_down
        self.bytes_up = self.bytes_down = 0
        return counts


@dataclass(slots=True, eq=False)
class Session:
    """The server's state for one process of one device, which `boot` and `instance` identify."""

    name: str
    key: bytes
    boot: int
    instance: int
    last_received_sequence: int = 0
    last_sent_sequence: int = 0
    last_seen_at: float = 0.0
    check_in: CheckIn = field(default_factory=CheckIn)  # The last one.
    # The next two are from that check-in, as amended by later offers.
    jobs: dict[bytes, JobStatus] = field(default_factory=dict)  # By run id.
    is_busy: bool = False
    has_deferred_offer: bool = False  # Its update gets a receipt only in its run's next stage.
    active_source: object = None  # The `TaskSource` whose task it has.
    active_since: float = math.inf  # When `active_source` last changed.
    turn: int = 0  # The index of the task source that is asked first for its next task.
    traffic: TrafficCounter | None = None  # That of the source whose task it had last.
    sleep_seconds_by_run: dict[bytes, int] = field(default_factory=dict)  # Advice since its last status.
    recorded_models: bytes | ModelReport = b""  # The last `CheckIn.models` that has been stored.
    is_offline: bool = False
    offline_since: float = 0.0
    disconnected_at: float = math.inf  # The time of the device's will, if it has sent nothing since.
    is_waiting: bool = False  # The device was told to wait, and has sent nothing since.
    is_idle: bool = False  # It was also told that no task is expected.
    link: LinkReport = FAST_LINK
    next_deadline: float = math.inf  # When to repeat a task push or to mark the device offline.
    push_count: int = 0  # The number of unanswered task pushes.
    last_pushed_at: float = 0.0
    pacing_seconds: int = 0  # The last `PacingAdvice` that was sent.
    is_push_queued: bool = False
    transferred_bytes: int = 0  # Of chunks, in both directions.
    has_other_version: bool = False  # The device uses another version of the protocol.
    # By run id, the identifier of the last `TaskInputs` that were sent.
    sent_inputs_ids: dict[bytes, bytes] = field(default_factory=dict)
    last_delta_digest: bytes = b""  # The digest of the last delta blob that a task contained or named.
    retained_blobs: dict[bytes, bytes] = field(default_factory=dict)  # By digest, least recently used first.
    rivals: RivalInstances = field(default_factory=RivalInstances)

    def get_model_id(self, run_id: bytes) -> bytes:
        """Return the short digest of the device's model in the run `run_id`, or no bytes if it has none."""
        job = self.jobs.get(run_id)
        return job.model_id if job else b""

    def retain_blob(self, digest: bytes, blob: bytes) -> None:
        """Keep `blob` in the session's LRU cache, so that a slow download can outlast its round."""
        self.retained_blobs.pop(digest, None)
        self.retained_blobs[digest] = blob
        if len(self.retained_blobs) > MAX_RETAINED_BLOBS:
            del self.retained_blobs[next(iter(self.retained_blobs))]


class SessionTable:
    """Decrypts requests and encrypts responses for all devices, and counts their bytes.

    `get_device_record` looks up a device's key by name, and `boot` is the server's boot counter.
    """

    def __init__(
        self, get_device_record: Callable[[str], DeviceRecord | None], topics: Topics, boot: int
    ) -> None:
        self.get_device_record = get_device_record
        self.topics = topics
        self.boot = boot
        self.enrollment_requests: dict[bytes, str] = {}  # This maps each encrypted request to its topic.
        self.has_enrollment_requests = False
        self.by_name: dict[str, Session] = {}
        self.reports: dict[str, DeviceReport] = {}  # A report outlasts the session that has sent it.
        self.outgoing: list[Publish] = []
        self.traffic = TrafficCounter()  # The bytes that belong to no task source.
        self._next_notice_at = -math.inf
        self._warning_counts: Counter[str] = Counter()

    def open_request(self, topic: str, data: bytes, now: float) -> tuple[Session, Request] | None:
        """Decrypt `data`, which arrived on `topic`, and return its session and request.

        Return `None` for an enrollment request, which is queued, and for a replayed or refused message.
        """
        name = topic.rpartition("/")[2]
        if data.startswith(envelope.ENROLLMENT_TAG):
            if len(self.enrollment_requests) < MAX_PENDING_ENROLLMENTS:
                self.enrollment_requests[data[:MAX_ENROLLMENT_REQUEST_BYTES]] = topic
            self.has_enrollment_requests = True
            return None
        session = self.by_name.get(name)
        sender = session or self.get_device_record(name)
        if not sender:
            self._reject_unknown_key(name, "it has not enrolled", now)
            return None
        try:
            message = envelope.unseal_message(sender.key, data, UplinkMessage)
        except ValueError as error:
            self._reject_unknown_key(name, str(error), now)
            return None
        if session and message.instance == session.instance and message.boot < session.boot:
            return None  # The process sent this before it raised its boot count.
        if not session or (message.boot, message.instance) != (session.boot, session.instance):
            new_session = Session(name, sender.key, message.boot, message.instance)
            new_session.turn = message.boot  # A device that does one task in each wake must rotate too.
            new_session.has_other_version = isinstance(message.request, VersionMismatch)
            if refusal := self._check_new_session(new_session, session):
                self.send_response(new_session, refusal)
                return None
            if session:
                self._notify_replaced_session(session, new_session)
            session = self.by_name[name] = new_session
            self.traffic.add_bytes(*self.topics.estimate_connection_bytes(name))
        if message.sequence > session.last_received_sequence:
            session.last_received_sequence = message.sequence
            session.last_seen_at = now
            (session.traffic or self.traffic).bytes_up += envelope.get_packet_size(topic, data)
        elif not isinstance(message.request, Chunk):  # Chunks are idempotent, and may arrive in any order.
            return None
        if session.has_other_version:
            self.reports[name] = DeviceReport()
            return session, CheckIn(pause_code=ReasonCode.PROTOCOL_MISMATCH)
        if isinstance(message.request, ReportingCheckIn):
            self.reports[name] = message.request.report
        return session, message.request

    def send_response(self, session: Session, response: Response, request_sequence: int = 0) -> None:
        """Encrypt and queue `response` to the request `request_sequence`, which is 0 if unsolicited."""
        session.last_sent_sequence += 1
        if session.has_other_version and not isinstance(response, DeviceRefused):
            response = DeviceRefused(VERSION_MESSAGE)
        sequence = session.last_sent_sequence
        if type(response) in _VERSIONLESS_RESPONSES:
            sequence = _REFUSAL_SEQUENCE if isinstance(response, DeviceRefused) else sequence
            message = DownlinkMessage(self.boot, session.instance, sequence, request_sequence, response)
            data = envelope.seal_message(session.key, message)
        else:
            message = DownlinkMessage(self.boot, 0, sequence, request_sequence, response)
            data = envelope.seal_message(session.key, message, session.instance)
        self.publish(self.topics.get_downlink_topic(session.name), data, session.traffic)

    def request_status(self, session: Session) -> None:
        """Queue a `StatusRequest`. It is not counted as traffic, because it rarely reaches the device."""
        traffic = session.traffic or self.traffic
        bytes_down = traffic.bytes_down
        self.send_response(session, StatusRequest())
        traffic.bytes_down = bytes_down

    def publish(self, topic: str, data: bytes, traffic: TrafficCounter | None = None) -> None:
        """Queue `data` for publication on `topic`, and count it in `traffic`, or else in this table's."""
        (traffic or self.traffic).bytes_down += envelope.get_packet_size(topic, data)
        self.outgoing.append(Publish(topic, data))

    def take_outgoing(self) -> list[Publish]:
        """Remove and return the messages that are waiting to be published."""
        outgoing = self.outgoing
        self.outgoing = []
        return outgoing

    def take_enrollment_requests(self) -> dict[bytes, str]:
        """Remove and return the sealed enrollment requests, each with the topic that it arrived on."""
        requests = self.enrollment_requests
        self.enrollment_requests = {}
        self.has_enrollment_requests = False
        return requests

    def reject_unknown_device(self, name: str, reason: str) -> None:
        """Log that a message from the unauthenticated sender `name` was refused for `reason`."""
        rejection = Rejection(name[:64], reason.rstrip(".") + ".")
        self._log_rejection(rejection, "Refused a message from %r: %s", rejection.username, rejection.reason)

    def remove_device(self, name: str) -> None:
        """End the session of the device `name`, if it has one, and notify it that it is revoked."""
        if session := self.by_name.pop(name, None):
            self.send_response(session, DeviceRefused(REVOKED_MESSAGE))

    def _log_rejection(self, rejection: Rejection, template: str, *arguments: str) -> None:
        """Log a rate-limited warning: the first few of each `template`, then only at powers of two."""
        self._warning_counts[template] += 1
        count = self._warning_counts[template]
        if count <= _UNTHROTTLED_WARNING_COUNT or count.bit_count() == 1:
            log.warning(template, *arguments, extra={"rejection": rejection})

    def _reject_unknown_key(self, name: str, reason: str, now: float) -> None:
        """Log a message that no enrolled key opens, and send its topic's device an unsealed notice."""
        self.reject_unknown_device(name, f"{reason}. {UNKNOWN_KEY_HINT}")
        if envelope.is_valid_name(name) and now >= self._next_notice_at:
            self._next_notice_at = max(self._next_notice_at, now - 1) + 1 / MAX_NOTICES_PER_SECOND
            self.outgoing.append(Publish(self.topics.get_downlink_topic(name), envelope.UNKNOWN_KEY_NOTICE))

    def _notify_replaced_session(self, old: Session, new: Session) -> None:
        """Test whether the process of `old` is still running, or stop it if both are known to be."""
        match old.rivals.classify_successor(new.instance):
            case "takeover":
                new.rivals.displaced = old.instance
                self.send_response(old, DeviceRefused(CLONED_MESSAGE, new.boot))
            case "clone":
                new.rivals.evicted = old.instance
                self.send_response(old, DeviceRefused(CLONED_MESSAGE))
                reason = "a second process with its keys, as from a cloned SD card, was told to stop"
                template = "Two processes use the keys of %s. One is told to stop."
                self._log_rejection(Rejection(new.name, reason, is_clone=True), template, new.name)

    def _check_new_session(self, new: Session, current: Session | None) -> DeviceRefused | None:
        """Return a refusal if `new` is outdated, a clone or revoked, or None if it may replace `current`."""
        if current and new.instance == current.rivals.evicted:
            return DeviceRefused(CLONED_MESSAGE)
        if current and new.boot <= current.boot:
            current.rivals.outdated = new.instance
            return DeviceRefused(CLONED_MESSAGE, current.boot)
        record = self.get_device_record(new.name)
        if not record or record.revoked:
            return DeviceRefused(REVOKED_MESSAGE)
        return None
