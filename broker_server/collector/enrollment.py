"""The operations that need the server's private keys: enrollment and signed announcements."""

import math

from broker_server.collector.sessions import Session, SessionTable
from broker_server.fleet.registry import FleetRegistry
from fedge.protocol import envelope
from fedge.protocol.envelope import Publish
from fedge.protocol.messages import Announcement, DeviceRefused, EnrollmentAccepted, EnrollmentRequest

# An idle device that misses an announcement would check in only minutes later. Devices ignore repeats.
ANNOUNCEMENT_REPEAT_DELAYS_SECONDS = (2.0, 4.0, 8.0)


class EnrollmentHandler:
    """Answers the enrollment requests that `sessions` has queued. It never runs on a cluster's worker."""

    def __init__(self, fleet: FleetRegistry, sessions: SessionTable) -> None:
        self._fleet = fleet
        self._sessions = sessions
        self._announcement_count = 0
        self._signed_announcement = b""
        self._repeat_delays: list[float] = []
        self.next_deadline = math.inf  # The time at which `repeat_announcement` must be called.

    def enroll_pending_devices(self, now: float) -> list[str]:
        """Process all queued requests with one disk sync, and return the names whose key was replaced."""
        sessions = self._sessions
        usernames: list[str] = []
        requests: list[tuple[EnrollmentRequest, bytes]] = []
        for data, topic in sessions.take_enrollment_requests().items():
            username = topic.rpartition("/")[2]
            try:
                request, key = envelope.open_enrollment_request(self._fleet.sealing_secret, data)
            except ValueError:
                sessions.reject_unknown_device(username, "its invite is not from this fleet")
                continue
            if envelope.is_valid_name(username.removeprefix("~")):
                sessions.traffic.bytes_up += envelope.get_packet_size(topic, data)
                usernames.append(username)
                requests.append((request, key))
        refusal_reasons, rekeyed_names = self._fleet.enroll_devices(requests, now)
        for username, (_, key), reason in zip(usernames, requests, refusal_reasons, strict=True):
            if reason:
                sessions.reject_unknown_device(username, reason)
            response = DeviceRefused(reason) if reason else EnrollmentAccepted()
            sessions.send_response(Session(username, key, boot=0, instance=0), response)
        return rekeyed_names

    def announce_server(self, window_seconds: float) -> None:
        """Broadcast a signed request for each device to check in at a random time in `window_seconds`."""
        self._announcement_count += 1
        announcement = Announcement(self._sessions.boot, self._announcement_count, window_seconds)
        signed = envelope.sign_announcement(self._fleet.signing_secret, announcement)
        self._sessions.publish(self._sessions.topics.broadcast, signed)
        self._signed_announcement = signed
        self._repeat_delays = [window_seconds + seconds for seconds in ANNOUNCEMENT_REPEAT_DELAYS_SECONDS]
        self.next_deadline = math.inf

    def repeat_announcement(self, now: float, may_be_missed: bool) -> None:
        """Broadcast the last announcement again if that is due and `may_be_missed`."""
        if now >= self.next_deadline:
            self.next_deadline = math.inf
            if may_be_missed:
                self._sessions.outgoing.append(
                    Publish(self._sessions.topics.broadcast, self._signed_announcement)
                )
        if self._repeat_delays and self.next_deadline == math.inf:
            self.next_deadline = now + self._repeat_delays.pop(0)
