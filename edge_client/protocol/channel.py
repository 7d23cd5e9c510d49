"""The device's end of the message channel: encryption and replay protection."""

import math
import random

from edge_client.protocol.request_timer import RequestTimer
from edge_client.protocol.state_store import Identity
from fedge.mqtt.link_state import LinkState
from fedge.protocol import envelope
from fedge.protocol.envelope import Publish, Topics
from fedge.protocol.invite import Invite
from fedge.protocol.limits import POLL_INTERVAL_SECONDS
from fedge.protocol.messages import (
    Chunk,
    DeviceRefused,
    DownlinkMessage,
    PacingAdvice,
    Receipt,
    Request,
    TaskMessage,
    UplinkMessage,
    Wait,
)

COLLECTOR_OVERLAP_SECONDS = 15.0  # A cluster's replaced collector stops responding within this time.


class SecureChannel:
    """Encrypts requests, filters responses, and tracks when the next request is due."""

    def __init__(self, invite: Invite, identity: Identity, rng: random.Random) -> None:
        self._invite = invite
        self._identity = identity
        self._rng = rng
        self._topics = Topics(invite.fleet, invite.topic_prefix)
        self._boot = identity.boot
        self._instance = rng.getrandbits(63)
        self._last_sent_sequence = 0
        self._last_answered_sequence = 0
        self._min_request_sequence = 0  # Responses to earlier requests describe an outdated state.
        self._last_response_id = (0, 0)  # The server's (boot, sequence).
        self._last_response_at = -math.inf
        self._last_announcement_id = (0, 0)
        self.link = LinkState()  # The driver shares it with the MQTT client, which measures the link.
        self.timer = RequestTimer(self.link, rng)
        self.unknown_key_notice_count = 0  # The number since the last authentic response.
        self.is_checked_in = False  # Whether the current server process has had a check-in.

    @property
    def login(self) -> str:
        """The name in this device's topics, which is also its username on the fleet's own broker."""
        if self._invite.certificate and self._identity.enrollment_request:
            return envelope.get_enrollment_username(self._invite.name)
        return self._identity.name

    @property
    def subscriptions(self) -> list[str]:
        """The topics that this device subscribes to."""
        return [self._topics.get_downlink_topic(self.login), self._topics.broadcast]

    @property
    def disconnect_notice(self) -> Publish:
        """The message that tells the server that this device's connection has ended. It is the MQTT will."""
        return Publish(self._topics.get_uplink_topic(self.login), envelope.DISCONNECT_NOTICE)

    @property
    def next_sequence(self) -> int:
        """The sequence number that the next request gets."""
        return self._last_sent_sequence + 1

    def seal_request(self, request: Request, progress: bool) -> Publish:
        """Return the encrypted `request`, or the enrollment request if the device is not yet enrolled.

        `progress` means that the device's state has changed, so responses to earlier requests are outdated.
        """
        identity = self._identity
        self._last_sent_sequence += 1
        if progress:
            self._min_request_sequence = self._last_sent_sequence
        message = UplinkMessage(self._boot, self._instance, self._last_sent_sequence, request)
        data = identity.enrollment_request or envelope.seal_message(identity.key, message)
        return Publish(self._topics.get_uplink_topic(self.login), data)

    def open_response(self, topic: str, data: bytes, now: float) -> DownlinkMessage | None:
        """Return the message in `data` if it is authentic, addressed to this process, and not outdated."""
        if data == envelope.UNKNOWN_KEY_NOTICE:
            self.unknown_key_notice_count += 1
            return None
        try:
            if data.startswith(envelope.SIGNED_TAG):  # RabbitMQ rewrites a `topic` that contains dots.
                self._handle_announcement(data, now)
                return None
            message = envelope.unseal_message(self._identity.key, data, DownlinkMessage, self._instance)
        except ValueError:
            return None
        if self._identity.enrollment_request:
            return message  # The key is new, so any message that it decrypts answers the enrollment.
        if message.instance != self._instance and not data.startswith(envelope.ADDRESSED_TAG):
            return None
        self.unknown_key_notice_count = 0
        response = message.response
        if isinstance(response, DeviceRefused) and response.boot:
            return message if response.boot >= self._boot else None
        if isinstance(response, Chunk):
            return message
        if isinstance(response, Wait) and response.seconds >= POLL_INTERVAL_SECONDS:
            is_large_fleet = response.seconds > POLL_INTERVAL_SECONDS
            self.link.reconnect_window_seconds = response.seconds / 10 if is_large_fleet else 0.0
        is_new = self._accept_sequence(message, now)
        if isinstance(response, PacingAdvice):
            if is_new:
                self.timer.pacing_seconds = response.seconds
            return None
        is_outdated = 0 < message.request_sequence < self._min_request_sequence
        if message.request_sequence == self._min_request_sequence:
            self.timer.record_first_response(now)
        if (is_new and not is_outdated) or isinstance(response, Receipt):
            self.link.is_idle = isinstance(response, Wait) and response.is_idle
            return message
        return None

    def restart_session(self) -> None:
        """Send with the identity's raised boot count. The server then numbers its responses from 1."""
        self._boot = self._identity.boot
        self._last_response_id = (self._last_response_id[0], 0)
        self.is_checked_in = False

    def _accept_sequence(self, message: DownlinkMessage, now: float) -> bool:
        """Record the (boot, sequence) of `message`. Return False if it is a replay or out of order."""
        last_boot = self._last_response_id[0]
        # A server that is restored from a backup has a lower boot count, or by chance the same one again.
        is_server_restored = (
            (message.boot < last_boot or message.request_sequence > self._last_answered_sequence)
            and message.request_sequence == self._last_sent_sequence
            and now > self._last_response_at + COLLECTOR_OVERLAP_SECONDS
        )
        message_id = (message.boot, message.sequence)
        if message_id <= self._last_response_id and not is_server_restored:
            return False
        answers_check_in = message.request_sequence and isinstance(message.response, TaskMessage | Wait)
        if last_boot not in (0, message.boot) and not answers_check_in:
            self.is_checked_in = False
        if message.boot != last_boot:
            self.timer.pacing_seconds = 0.0
        self._last_response_id = message_id
        self._last_answered_sequence = max(self._last_answered_sequence, message.request_sequence)
        self._last_response_at = now
        return True

    def _handle_announcement(self, data: bytes, now: float) -> None:
        """Schedule a check-in at a random time within a new announcement's window."""
        announcement = envelope.verify_announcement(self._invite.signing_key, data)
        announcement_id = (announcement.boot, announcement.sequence)
        if announcement_id > self._last_announcement_id:
            self._last_announcement_id = announcement_id
            self.timer.advance_deadline(now + self._rng.uniform(0, announcement.window))
