"""A model of one device's TCP connection to the broker: its timing, and its bytes at each layer."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

UPLINK = 0
DOWNLINK = 1
SEGMENT_BYTES = 1448  # The payload of a TCP segment with timestamps, in a packet of 1,500 bytes.
TCP_IP_HEADER_BYTES = 52
TLS_RECORD_BYTES = 16_384
TLS_RECORD_OVERHEAD_BYTES = 22  # The header, content type and tag of TLS 1.3.
TLS_HANDSHAKE_BYTES = (600, 1300)  # Up and down, with the managed broker's certificate.
MQTT_HANDSHAKE_BYTES = (170, 10)  # CONNECT with a login and SUBSCRIBE, and their acknowledgments.
HANDSHAKE_ROUND_TRIPS = 4  # TCP, TLS, CONNECT and SUBSCRIBE.
HANDSHAKE_PACKET_COUNT = 14
MIN_RETRANSMISSION_SECONDS = 0.2  # Linux adds this to the round-trip time before it resends a last segment.


class LinkProfile(NamedTuple):
    """The properties of a network link."""

    up_bytes_per_second: float
    down_bytes_per_second: float
    latency_seconds: float  # One way.
    loss: float = 0.0  # The probability that an IP packet is lost.
    reset_seconds: float = math.inf  # The mean time between connection resets.


DEFAULT_LINK = LinkProfile(1e6, 1e6, 0.02)
# These are nominal values for a fair signal, not measurements. A rate in bit/s is divided by 8.
LINK_PRESETS = {
    "wifi": LinkProfile(10e6 / 8, 20e6 / 8, 0.01, 0.001, 6 * 3600),
    "lte": LinkProfile(5e6 / 8, 20e6 / 8, 0.04, 0.001, 3600),
    "lte-m": LinkProfile(200e3 / 8, 300e3 / 8, 0.15, 0.005, 1800),
    "2g": LinkProfile(20e3 / 8, 40e3 / 8, 0.4, 0.01, 600),
    "nb-iot": LinkProfile(20e3 / 8, 25e3 / 8, 1.5, 0.01, 600),
    "satellite": LinkProfile(256e3 / 8, 2e6 / 8, 0.35, 0.005, 1800),
}


@dataclass(slots=True)
class DataUsage:
    """One device's bytes in both directions, by the layer that adds them."""

    mqtt_bytes: float = 0.0  # Whole MQTT packets.
    tls_bytes: float = 0.0
    tcp_ip_bytes: float = 0.0  # Headers, acknowledgments and retransmissions.
    connection_count: int = 0

    @property
    def total_bytes(self) -> float:
        """The bytes that a carrier counts."""
        return self.mqtt_bytes + self.tls_bytes + self.tcp_ip_bytes

    def add_packet(self, packet_bytes: int) -> int:
        """Count one MQTT packet of `packet_bytes`, and return the size of its TLS records."""
        tls_bytes = TLS_RECORD_OVERHEAD_BYTES * -(-packet_bytes // TLS_RECORD_BYTES)
        segment_count = -(-(packet_bytes + tls_bytes) // SEGMENT_BYTES)
        self.mqtt_bytes += packet_bytes
        self.tls_bytes += tls_bytes
        # The receiver acknowledges every second segment, and the last.
        self.tcp_ip_bytes += TCP_IP_HEADER_BYTES * (segment_count + (segment_count + 1) // 2)
        return packet_bytes + tls_bytes

    def add_connection(self) -> None:
        """Count the handshakes of one connection."""
        self.connection_count += 1
        self.mqtt_bytes += sum(MQTT_HANDSHAKE_BYTES)
        self.tls_bytes += sum(TLS_HANDSHAKE_BYTES)
        self.tcp_ip_bytes += HANDSHAKE_PACKET_COUNT * TCP_IP_HEADER_BYTES

    def remove_unsent_bytes(self, stream_bytes: float) -> None:
        """Subtract `stream_bytes` of counted packets that never left their sender, with their headers."""
        self.mqtt_bytes -= stream_bytes
        self.tcp_ip_bytes -= 1.5 * TCP_IP_HEADER_BYTES * stream_bytes / SEGMENT_BYTES


class NetworkLink:
    """Computes when each message arrives over a link with `profile`, and adds its bytes to `usage`."""

    __slots__ = ("_arrives_at", "_idle_at", "_profile", "_rates", "_rng", "connection_id", "usage")

    def __init__(self, profile: LinkProfile, usage: DataUsage, rng: random.Random) -> None:
        self.usage = usage
        self.connection_id = 0  # It changes at each disconnection, which loses the messages in flight.
        self._profile = profile
        self._rng = rng
        self._idle_at = [0.0, 0.0]  # When each direction will have sent its queue.
        self._arrives_at = [0.0, 0.0]  # The arrival time of each direction's last message.
        max_rate = math.inf
        if profile.loss and profile.latency_seconds:  # The limit of congestion control (Mathis et al., 1997).
            max_rate = SEGMENT_BYTES / (2 * profile.latency_seconds) * math.sqrt(1.5 / profile.loss)
        payload_fraction = SEGMENT_BYTES / (SEGMENT_BYTES + TCP_IP_HEADER_BYTES)
        self._rates = (
            min(payload_fraction * profile.up_bytes_per_second, max_rate),
            min(payload_fraction * profile.down_bytes_per_second, max_rate),
        )

    def is_receiving(self, now: float) -> bool:
        """Return whether data is on its way to the device at `now`."""
        return self._arrives_at[DOWNLINK] > now

    def open_connection(self, now: float) -> float:
        """Count the handshakes of a connection that starts at `now`, and return when it is subscribed."""
        self.usage.add_connection()
        sizes = zip(TLS_HANDSHAKE_BYTES, MQTT_HANDSHAKE_BYTES, self._rates, strict=True)
        transmission_seconds = sum((tls_bytes + mqtt_bytes) / rate for tls_bytes, mqtt_bytes, rate in sizes)
        return now + 2 * HANDSHAKE_ROUND_TRIPS * self._profile.latency_seconds + transmission_seconds

    def close_connection(self, now: float) -> None:
        """Discard the messages in flight. The bytes that were sent before `now` stay counted."""
        self.connection_id += 1
        for direction, rate in enumerate(self._rates):
            self.usage.remove_unsent_bytes(max(self._idle_at[direction] - now, 0) * rate)
            self._idle_at[direction] = self._arrives_at[direction] = now

    def transmit_packet(self, direction: int, packet_bytes: int, now: float) -> float:
        """Queue an MQTT packet of `packet_bytes` in `direction` at `now`, and return its arrival time."""
        profile = self._profile
        stream_bytes: float = self.usage.add_packet(packet_bytes)
        recovery_seconds = 0.0
        if profile.loss:
            segment_count = math.ceil(stream_bytes / SEGMENT_BYTES)
            lost_count = self._sample_loss_count(segment_count)
            resent_bytes = lost_count * stream_bytes / segment_count
            self.usage.tcp_ip_bytes += resent_bytes + lost_count * TCP_IP_HEADER_BYTES
            stream_bytes += resent_bytes
            if lost_count:
                recovery_seconds = 2 * profile.latency_seconds + MIN_RETRANSMISSION_SECONDS
        sent_at = max(self._idle_at[direction], now) + stream_bytes / self._rates[direction]
        self._idle_at[direction] = sent_at
        # TCP delivers in order, so a retransmission also delays the messages behind it.
        arrives_at = max(sent_at + profile.latency_seconds + recovery_seconds, self._arrives_at[direction])
        self._arrives_at[direction] = arrives_at
        return arrives_at

    def _sample_loss_count(self, segment_count: int) -> int:
        """Return the number of lost transmissions until `segment_count` segments have arrived."""
        lost_count = 0
        while segment_count:
            segment_count = sum(self._rng.random() < self._profile.loss for _ in range(segment_count))
            lost_count += segment_count
        return lost_count
