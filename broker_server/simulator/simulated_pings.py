"""The pings of a simulated connection. They cost data, and give the device the measurements of its link."""

import math

from broker_server.simulator.clock import VirtualClock
from broker_server.simulator.network_link import DOWNLINK, UPLINK, NetworkLink
from fedge.mqtt.link_state import LinkState
from fedge.mqtt.monitor import ConnectionMonitor

PING_PACKET_BYTES = 2


class SimulatedPings:
    """Drives the real `ConnectionMonitor` until the connection of `link` ends, or `stop` is called."""

    def __init__(self, clock: VirtualClock, link: NetworkLink, state: LinkState) -> None:
        self._clock = clock
        self._link = link
        self._connection_id = link.connection_id
        self._monitor = ConnectionMonitor(state, clock.now)
        self._timer_deadline = math.inf

    def stop(self) -> None:
        """Send no further ping."""
        self._connection_id = -1

    def record_sent(self, byte_count: int) -> None:
        """Record a message of the device, and send a ping after it if the monitor asks for one."""
        if self._monitor.record_sent(byte_count, self._clock.now):
            self._send_ping()

    def record_received(self) -> None:
        """Record a message to the device."""
        self._monitor.record_activity(self._clock.now)

    def schedule_timer(self) -> None:
        """Schedule the next ping. Call this after each event that may have changed the link's state."""
        deadline = max(self._monitor.ping_deadline, self._clock.now)
        if deadline < self._timer_deadline:
            self._timer_deadline = deadline
            self._clock.schedule_at(deadline, self._handle_timer, deadline)

    @property
    def _is_open(self) -> bool:
        return self._connection_id == self._link.connection_id

    def _handle_timer(self, deadline: float) -> None:
        if deadline != self._timer_deadline or not self._is_open:
            return
        self._timer_deadline = math.inf
        if self._link.is_receiving(self._clock.now):  # A part of a message is activity too.
            self.record_received()
        if self._clock.now >= self._monitor.ping_deadline:
            self._send_ping()
        self.schedule_timer()

    def _send_ping(self) -> None:
        self._monitor.record_ping(self._clock.now)
        arrival_time = self._link.transmit_packet(UPLINK, PING_PACKET_BYTES, self._clock.now)
        self._clock.schedule_at(arrival_time, self._send_response)

    def _send_response(self) -> None:
        if self._is_open:
            arrival_time = self._link.transmit_packet(DOWNLINK, PING_PACKET_BYTES, self._clock.now)
            self._clock.schedule_at(arrival_time, self._receive_response)

    def _receive_response(self) -> None:
        if self._is_open:
            self._monitor.record_ping_response(self._clock.now)
            self.schedule_timer()
