"""Runs the real state machines and the pacer on a virtual clock, behind a broker with a message quota."""

import math
from collections import defaultdict, deque

from benchmarks.helpers.quota_relay import BYTES_PER_SECOND, MESSAGES_PER_SECOND
from broker_server.brokers.pacing import Pacer
from broker_server.brokers.quotas import QUOTA_PRESETS, ConnectionOptions
from broker_server.collector.interface import ServerLoad
from broker_server.transport import MAX_TASKS_PER_STEP, MIN_PACED_WAIT_SECONDS
from fedge.address import Address
from fedge.protocol.envelope import get_shard_index
from tests.helpers.fault_simulation import FaultSimulation


class QuotaSimulation(FaultSimulation):
    """Each server connection carries `MESSAGES_PER_SECOND` in any second, and discards further messages.

    Bytes beyond `BYTES_PER_SECOND` are delayed. The devices start over `start_seconds`, and
    each trains for 80% to 100% of `training_seconds`.
    """

    def __init__(
        self, job, device_count, connection_count, start_seconds, training_seconds, is_paced=True, size=50
    ):
        super().__init__(job, [], size=size)
        self.dropped_count = 0
        self._connection_count = connection_count
        self._pacer = Pacer(QUOTA_PRESETS["aws"], connection_count, self._get_connection_index)
        self._is_paced = is_paced
        if is_paced:
            options = ConnectionOptions(quota=QUOTA_PRESETS["aws"], connection_count=connection_count)
            self.max_check_in_rate = options.get_check_in_rate(Address("mqtt", "broker", 1))
        self._message_times = defaultdict(deque)
        self._bytes_paid_at = defaultdict(float)
        self._wake_at = math.inf
        for index in range(device_count):
            device = self.add_device(f"device-{index}")
            device.training_seconds = training_seconds * self.rng.uniform(0.8, 1)
            device.has_left = True  # This defers its start.
            self.schedule(1 + start_seconds * index / device_count, self._start_device, device)

    def deliver_message(self, topic, data, generation=None):
        name = topic.rpartition("/")[2]
        if "/up/" not in topic:
            if device := self.devices.get(name):
                device.apply_event(lambda machine: machine.handle_message(topic, data, self.now))
        else:
            self._forward_message(self._get_connection_index(name), self._receive_request, topic, data)

    def apply_server_event(self, event):
        server = self.server
        event(server)
        if server.sessions.has_enrollment_requests:
            server.refresh_fleet(self.now)
        pacer = self._pacer
        if self._is_paced:
            capacity = min(pacer.get_task_capacity(self.now), MAX_TASKS_PER_STEP)
            pacer.put_messages(
                server.step(self.now, ServerLoad(pacer.get_lag_seconds(self.now), capacity)), self.now
            )
            batches = pacer.take_due_messages(self.now)
        else:
            batches = [server.step(self.now)]
        for index, batch in enumerate(batches):
            for message in batch:
                self._forward_message(index, self.publish, *message)
        wake_at = max(min(server.next_deadline, pacer.next_deadline), self.now + MIN_PACED_WAIT_SECONDS)
        if wake_at < self._wake_at:
            self._wake_at = wake_at
            self.schedule(wake_at - self.now, self._wake_server, wake_at)

    def _receive_request(self, topic, data):
        self._pacer.record_request(topic, data, self.now)
        self.apply_server_event(lambda server: server.handle_message(topic, data, self.now))

    def _forward_message(self, connection_index, deliver, topic, data):
        starts_at = max(self._bytes_paid_at[connection_index], self.now)
        self._bytes_paid_at[connection_index] = starts_at + (len(topic) + len(data)) / BYTES_PER_SECOND
        self.schedule(
            starts_at - self.now, lambda: self._admit_message(connection_index) and deliver(topic, data)
        )

    def _wake_server(self, wake_at):
        if wake_at == self._wake_at:
            self._wake_at = math.inf
            self.apply_server_event(lambda _: None)

    def _start_device(self, device):
        device.has_left = False
        device.start()

    def _get_connection_index(self, name):
        return get_shard_index(name) % self._connection_count

    def _admit_message(self, connection_index):
        times = self._message_times[connection_index]
        while times and times[0] <= self.now - 1:
            times.popleft()
        if len(times) >= MESSAGES_PER_SECOND:
            self.dropped_count += 1
            return False
        times.append(self.now)
        return True
