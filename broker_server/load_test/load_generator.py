"""Thousands of synthetic devices on one thread.

Each has the real device state machine and its own MQTT connection, but sends precomputed updates.
"""

import logging
import math
import random
import selectors
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion

from broker_server.load_test.synthetic_updates import SyntheticUpdate, create_update
from broker_server.simulator.clock import VirtualClock
from broker_server.simulator.simulated_device import DigestOnlyModelCache
from edge_client.protocol.actions import DeviceEvent
from edge_client.protocol.state_machine import DeviceStateMachine
from edge_client.protocol.work_items import ExportResult, PreparationResult, WorkItem, build_result
from fedge.address import Address
from fedge.model.layout import Layout
from fedge.mqtt.reconnection import Backoff
from fedge.protocol.envelope import Publish
from fedge.protocol.invite import Invite
from fedge.protocol.messages import Task
from fedge.seeds import derive_seed
from fedge.storage import MemoryDisk

EXAMPLE_COUNT = 600  # Every device reports this many examples.
PAYLOADS_PER_ROUND = 16  # The devices share this many distinct updates.
# A blocking `connect` would stall every device if the broker's listen backlog overflowed.
MAX_CONCURRENT_HANDSHAKES = 50
SELECT_TIMEOUT_SECONDS = 0.005
# Mosquitto 2.0.12 to 2.0.15 refuse a keep-alive of 0, and Azure Event Grid refuses one above 1,160.
KEEPALIVE_SECONDS = 1000


class LoadGenerator:
    """An event loop that drives one `SyntheticClient` per invite.

    No update is sent until every device has prepared, so that rounds are timed with the whole fleet.
    """

    def __init__(
        self, invites: Sequence[Invite], brokers: Sequence[Address], layout: Layout, codec: str
    ) -> None:
        self.selector = selectors.DefaultSelector()
        self.clock = VirtualClock()
        self.handshaking_clients: set[SyntheticClient] = set()
        self.sent_count = 0  # The number of messages that devices have published.
        self.acknowledged_count = 0  # The number of updates that have a receipt.
        # Training for which this predicate is true does not finish until `release_deferred` is called.
        self.should_defer: Callable[[WorkItem], bool] = lambda _: False
        self.waits_for_fleet = True  # Whether updates are deferred until every device has prepared.
        self._layout = layout
        self._codec = codec
        self._updates_by_round: dict[int, list[SyntheticUpdate]] = {}
        self._unprepared_names = {invite.name for invite in invites}
        self._deferred_work: list[tuple[SyntheticClient, WorkItem]] = []
        logging.getLogger("edge_client").setLevel(logging.WARNING)
        rng = random.Random()
        self.clients: list[SyntheticClient] = []
        for index, invite in enumerate(invites):
            machine = DeviceStateMachine(invite, MemoryDisk(), rng, DigestOnlyModelCache)
            self.clients.append(SyntheticClient(self, machine, brokers[index % len(brokers)]))
        self.clients_to_connect = list(self.clients)
        self._send_keepalives()

    @property
    def is_ready(self) -> bool:
        """Whether every device has finished its prepare task."""
        return not self._unprepared_names

    def run_until(self, condition: Callable[[], object]) -> None:
        """Process connections, messages and timers until `condition()` is true."""
        while not condition():
            while self.clients_to_connect and len(self.handshaking_clients) < MAX_CONCURRENT_HANDSHAKES:
                self.clients_to_connect.pop().connect()
            select_started_at = time.monotonic()
            for key, events in self.selector.select(SELECT_TIMEOUT_SECONDS):
                key.data.handle_socket_events(events)
            # Fire only the timers that were due before the sockets were read. Otherwise this process's own
            # delay would cause timeouts, as if the server were slow.
            while self.clock.now < select_started_at:
                self.clock.advance(select_started_at)

    def close(self) -> None:
        """Disconnect every client."""
        for client in self.clients:
            client.disconnect()
        self.selector.close()

    def get_update(self, task: Task, device: str) -> SyntheticUpdate:
        """Return the random update of `device` for `task`. One round's updates are cached."""
        if task.round not in self._updates_by_round:
            rng = np.random.default_rng(task.round)
            updates = [create_update(self._layout, self._codec, task, rng) for _ in range(PAYLOADS_PER_ROUND)]
            self._updates_by_round = {task.round: updates}
        return self._updates_by_round[task.round][derive_seed(device) % PAYLOADS_PER_ROUND]

    def release_deferred(self) -> None:
        """Reset `should_defer`, and finish the training that it deferred."""
        self.should_defer = lambda _: False
        self._execute_deferred_work()

    def execute_work(self, client: "SyntheticClient", work: WorkItem) -> None:
        """Give the state machine of `client` a synthetic outcome for `work`, or defer `work`."""
        task = work.task
        now = time.monotonic()
        if task.kind == "prepare":
            tensor_sizes = tuple(tensor.size for tensor in self._layout.tensors)
            client.machine.handle_outcome(PreparationResult(tensor_sizes, EXAMPLE_COUNT), now)
            self._unprepared_names.discard(work.device)
            if self.is_ready:
                self._execute_deferred_work()
        elif task.kind == "deliver":
            client.machine.handle_outcome(ExportResult(b""), now)
        elif (self.is_ready or not self.waits_for_fleet) and not self.should_defer(work):
            payload, scalars = self.get_update(task, work.device)
            result = build_result(task, payload, EXAMPLE_COUNT, scalars)
            client.machine.handle_outcome(result, now)
        else:
            self._deferred_work.append((client, work))

    def _send_keepalives(self) -> None:
        for client in self.clients:
            client.send_keepalive()
        self.clock.schedule_at(time.monotonic() + KEEPALIVE_SECONDS / 4, self._send_keepalives)

    def _execute_deferred_work(self) -> None:
        deferred_work = self._deferred_work
        self._deferred_work = []
        for client, work in deferred_work:
            self.execute_work(client, work)
            client.process_actions()


class SyntheticClient:
    """Connects one device state machine to a non-blocking MQTT socket in the generator's event loop."""

    def __init__(self, generator: LoadGenerator, machine: DeviceStateMachine, broker: Address) -> None:
        self.machine = machine
        self.last_response_at = 0.0  # The time of the last message from the server, excluding broadcasts.
        self._generator = generator
        self._broker = broker
        self._backoff = Backoff()
        self._mqtt_client: mqtt.Client | None = None
        self._subscribed_at = math.inf
        self._timer_deadline = math.inf
        self._has_pending_writes = False

    @property
    def is_online(self) -> bool:
        """Whether the broker has acknowledged the subscriptions of the current connection."""
        return self._subscribed_at < math.inf

    def connect(self) -> None:
        """Open the TCP connection and start the MQTT handshake, or schedule a retry on failure."""
        client = mqtt.Client(
            CallbackAPIVersion.VERSION2, self.machine.channel.login, reconnect_on_failure=False
        )
        client.username_pw_set(self._broker.username, self._broker.password)
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message
        try:
            client.connect(self._broker.host, self._broker.port, KEEPALIVE_SECONDS)
            tcp_socket: Any = client.socket()
            if tcp_socket is None:
                raise ConnectionResetError
        except OSError:
            self._schedule_reconnect()
            return
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._mqtt_client = client
        self._socket = tcp_socket
        self._has_pending_writes = False
        self._generator.selector.register(tcp_socket, selectors.EVENT_READ, self)
        self._generator.handshaking_clients.add(self)

    def disconnect(self) -> None:
        """Close the socket if it is open."""
        if self._mqtt_client:
            self._generator.selector.unregister(self._socket)
            self._generator.handshaking_clients.discard(self)
            self._socket.close()
            self._mqtt_client = None

    def send_keepalive(self) -> None:
        """Send a PINGREQ if the connection has been idle for its keep-alive interval."""
        if self._mqtt_client:
            self._mqtt_client.loop_misc()
            self.process_actions()

    def handle_socket_events(self, events: int) -> None:
        """Read and write the socket according to the selector mask `events`, then process the actions."""
        client = self._mqtt_client
        if not client:
            return
        if events & selectors.EVENT_READ:
            client.loop_read()
        if client.want_write():
            client.loop_write()
        self.process_actions()

    def process_actions(self) -> None:
        """Execute the state machine's pending actions, then update its timer and selector registration."""
        while actions := self.machine.take_actions():  # An action can cause further actions.
            for action in actions:
                match action:
                    case Publish():
                        self.publish(action)
                    case DeviceEvent("settled"):
                        self._generator.acknowledged_count += 1
                    case WorkItem():
                        self._generator.execute_work(self, action)
        deadline = self.machine.next_deadline
        if deadline < self._timer_deadline:
            self._timer_deadline = deadline
            self._generator.clock.schedule_at(deadline, self._on_timer, deadline)
        client = self._mqtt_client
        if client and client.socket() is None:
            self.disconnect()
            self._schedule_reconnect()
        elif client and self._has_pending_writes != client.want_write():
            self._has_pending_writes = not self._has_pending_writes
            events = selectors.EVENT_READ
            if self._has_pending_writes:
                events |= selectors.EVENT_WRITE
            self._generator.selector.modify(self._socket, events, self)

    def publish(self, message: Publish) -> None:
        """Publish `message`, or drop it if the client is offline."""
        if self._mqtt_client and self.is_online:
            self._generator.sent_count += 1
            self._mqtt_client.publish(*message)

    def _schedule_reconnect(self) -> None:
        now = time.monotonic()
        window_seconds = self.machine.channel.link.reconnect_window_seconds
        delay_seconds = self._backoff.get_next_delay(now - self._subscribed_at, window_seconds)
        self._subscribed_at = math.inf
        self._generator.clock.schedule_at(
            now + delay_seconds, self._generator.clients_to_connect.append, self
        )

    def _on_timer(self, deadline: float) -> None:
        if deadline == self._timer_deadline:  # Otherwise another timer has superseded this one.
            self._timer_deadline = math.inf
            self.machine.handle_timer(time.monotonic())
            self.process_actions()

    def _on_connect(self, client: mqtt.Client, *_: object) -> None:
        client.subscribe([(topic, 0) for topic in self.machine.channel.subscriptions])

    def _on_subscribe(self, *_: object) -> None:
        self._subscribed_at = time.monotonic()
        self._generator.handshaking_clients.discard(self)
        self.machine.handle_connected(self._subscribed_at)

    def _on_message(self, _: mqtt.Client, __: object, message: mqtt.MQTTMessage) -> None:
        now = time.monotonic()
        if not message.topic.endswith("/all"):
            self.last_response_at = now
        self.machine.handle_message(message.topic, bytes(message.payload), now)
