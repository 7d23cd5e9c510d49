"""Adds a link for each device to a fault simulation, with the MQTT client's real timeouts and retries."""

import math
from functools import partial

from broker_server.simulator.network_link import (
    DOWNLINK,
    SEGMENT_BYTES,
    UPLINK,
    DataUsage,
    LinkProfile,
    NetworkLink,
)
from fedge.mqtt.monitor import ConnectionMonitor
from fedge.mqtt.reconnection import ReconnectionPolicy
from fedge.protocol.envelope import get_packet_size
from tests.helpers.fault_simulation import FaultSimulation, SimulatedDevice

FAST_LINK = LinkProfile(1e7, 1e7, 0.02)
PING_BYTES = 2


class LinkedDevice(SimulatedDevice):
    """A device with a model of the MQTT client's I/O loop. `usage` counts its bytes with TLS and TCP/IP."""

    def __init__(self, world, name, invite):
        super().__init__(world, name, invite)
        self.training_seconds = 1
        self.usage = DataUsage()
        self.link = NetworkLink(FAST_LINK, self.usage, world.rng)
        self.monitor = None  # It is set while the client believes that it is connected.
        self.is_half_open = False
        self.max_connection_bytes = math.inf  # The link resets a connection that has delivered this much.
        self.timeout_times = []  # The times at which the client gave up a connection.
        self._attempt = None
        self._refused_until = self._black_hole_until = 0.0

    def set_profile(self, profile):
        self.profile = profile
        connection_id = self.link.connection_id
        self.link = NetworkLink(profile, self.usage, self.world.rng)
        self.link.connection_id = connection_id

    def connect(self):
        self.policy = ReconnectionPolicy(self.machine.channel.link, self.world.rng, self.world.now)
        self._close_connection()
        self._start_attempt(self._attempt)

    def reset_connection(self):
        self._fail_connection("closed" if self.monitor else "unreachable")

    def refuse_connections(self, seconds):
        self._refused_until = self.world.now + seconds
        self.reset_connection()

    def drop_connections(self, seconds):
        """Lose all packets for `seconds`. The current connection stays half-open for good."""
        self._black_hole_until = self.world.now + seconds
        self.is_half_open = bool(self.monitor)
        self.link.close_connection(self.world.now)

    def send_message(self, topic, data):
        if self.monitor:
            self._payload_bytes += len(data)
            self._transmit(UPLINK, get_packet_size(topic, data), self.world.forward_message, topic, data)
            if self.monitor.record_sent(len(topic) + len(data), self.world.now):
                self._send_ping()
            self._check_deadlines(self.monitor)

    def receive_message(self, topic, data):
        def handle_message():
            self._payload_bytes += len(data)
            self.apply_event(lambda machine: machine.handle_message(topic, data, self.world.now))

        self._transmit(DOWNLINK, get_packet_size(topic, data), handle_message)

    def _transmit(self, direction, packet_bytes, on_arrival, *arguments):
        if not self.monitor or self.is_half_open:
            return
        world = self.world
        connection_id = self.link.connection_id
        seconds = self.link.transmit_packet(direction, packet_bytes, world.now) - world.now

        def receive_bytes(byte_count):
            if connection_id == self.link.connection_id and self.machine:
                self._connection_bytes += byte_count
                if self._connection_bytes > self.max_connection_bytes:
                    self.reset_connection()
                elif direction == DOWNLINK:
                    self.monitor.record_activity(world.now)

        def receive_packet():
            receive_bytes(packet_bytes)
            if connection_id == self.link.connection_id and self.machine:
                on_arrival(*arguments)
                self._check_deadlines(self.monitor)

        if direction == DOWNLINK:  # The socket becomes readable for each segment.
            segment_seconds = max(SEGMENT_BYTES / self.profile.down_bytes_per_second, 0.5)
            segment_count = int(packet_bytes / self.profile.down_bytes_per_second / segment_seconds)
            for index in range(segment_count, 0, -1):
                world.schedule(seconds - index * segment_seconds, receive_bytes, 0)
        world.schedule(seconds, receive_packet)

    def _send_ping(self):
        monitor = self.monitor
        monitor.record_ping(self.world.now)
        respond = partial(
            self._transmit, DOWNLINK, PING_BYTES, lambda: monitor.record_ping_response(self.world.now)
        )
        self._transmit(UPLINK, PING_BYTES, respond)

    def _check_deadlines(self, monitor):
        now = self.world.now
        if not monitor or monitor is not self.monitor or not self.machine:
            return
        if now >= monitor.ping_deadline:
            self._send_ping()
        if now >= monitor.failure_deadline:
            self.timeout_times.append(now)
            self._fail_connection("timeout")
            return
        deadline = min(monitor.ping_deadline, monitor.failure_deadline) + 1e-6
        if deadline < self._check_at or self._check_at <= now:
            self._check_at = deadline
            self.world.schedule(deadline - now + 1e-6, self._handle_check, monitor, deadline)

    def _handle_check(self, monitor, deadline):
        if deadline == self._check_at:
            self._check_deadlines(monitor)

    def _close_connection(self):
        if self.monitor and self.machine and not self.is_half_open:
            self.world.forward_message(*self.machine.channel.disconnect_notice)
        self.link.close_connection(self.world.now)
        self.monitor = None
        self.is_half_open = False
        self._attempt = object()  # This cancels the events of earlier attempts.
        self._check_at = math.inf
        self._connection_bytes = self._payload_bytes = 0

    def _fail_connection(self, kind):
        delay_seconds = self.policy.record_failure(self.world.now, kind, self._payload_bytes)
        self._close_connection()
        self.world.schedule(delay_seconds, self._start_attempt, self._attempt)

    def _start_attempt(self, attempt):
        world = self.world
        if attempt is not self._attempt or not self.machine:
            return
        if world.now < self._refused_until:
            self._fail_connection("unreachable")
        elif world.now < self._black_hole_until:
            world.schedule(self.policy.get_retry_interval(world.now), self._start_attempt, attempt)
        else:
            self.policy.record_transport_opened(world.now, 2 * self.profile.latency_seconds)
            world.schedule(self.link.open_connection(world.now) - world.now, self._finish_handshake, attempt)

    def _finish_handshake(self, attempt):
        now = self.world.now
        if attempt is not self._attempt or not self.machine:
            return
        if now < self._black_hole_until:
            self._fail_connection("unreachable")
            return
        self.policy.record_connected(now, 2 * self.profile.latency_seconds)
        self.monitor = ConnectionMonitor(self.machine.channel.link, now, self.policy.min_ping_timeout_seconds)
        super().connect()


class LinkSimulation(FaultSimulation):
    """A job whose devices are behind links with `profile`. The server is next to the broker."""

    device_class = LinkedDevice

    def __init__(self, names, profile=FAST_LINK, seed=0, size=100_000, codec="none", rounds=2, **round):
        job = {
            "rounds": rounds,
            "round": {"min_devices": len(names)} | round,
            "compression": {"codec": codec},
        }
        super().__init__(job, names, seed, size)
        for device in self.devices.values():
            device.set_profile(profile)

    def publish(self, topic, data):
        if "/up/" in topic:
            self.devices[topic.rpartition("/")[2]].send_message(topic, data)
        elif not self.is_blocked(topic, data):
            for device in self.devices.values():
                if device.machine and topic in device.machine.channel.subscriptions:
                    device.receive_message(topic, data)

    def forward_message(self, topic, data):
        """Pass a message that has reached the broker to the server."""
        if not self.is_blocked(topic, data):
            self.schedule(
                0, self.apply_server_event, lambda server: server.handle_message(topic, data, self.now)
            )

    def lose_messages(self, seconds):
        """Make the broker discard all messages for `seconds`, while it keeps answering pings."""
        ends_at = self.now + seconds
        self.is_blocked = lambda topic, data: self.now < ends_at

    def repeat_action(self, interval_seconds, action):
        """Call `action` every `interval_seconds` from now on."""
        self.schedule(interval_seconds, lambda: (action(), self.repeat_action(interval_seconds, action)))

    def get_state(self, name):
        return self.coordinator.participants.get_state(name)
