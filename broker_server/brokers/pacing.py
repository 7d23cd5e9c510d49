"""Pacing of the server's messages under a broker's quota. It does no I/O and reads no clock.

Each message costs a fraction of a second of its connection's quota, in either direction. Sent messages wait
for that capacity. Received messages cannot be delayed, so tasks are pushed only as fast as the traffic that
they cause fits in the quota.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from broker_server.brokers.quotas import Quota
from fedge.protocol.envelope import UNKNOWN_KEY_NOTICE, Publish, get_packet_size

TARGET_UTILIZATION = 0.85  # The rest of the quota absorbs the bursts and the jitter of received messages.
TASK_UTILIZATION = 0.8  # This is lower, so that responses do not queue.
BURST_SECONDS = 0.03
MAX_DEBT_SECONDS = 1.0  # A flood of received messages delays sending by at most this time after it ends.
# No task is pushed while the queues exceed either limit. One long queue must not idle the others.
MAX_MEAN_QUEUE_SECONDS = 0.25
MAX_QUEUE_SECONDS = 2.0
MAX_QUEUED_PER_TOPIC = 64  # This exceeds any window of chunks. Further messages are dropped.
EXCHANGE_GAP_SECONDS = 1.0  # A device's exchange continues if its next request follows within this time.
WAITING_TOPIC_INTERVAL = 8  # One message in this many goes to a waiting device, so that none starves.
MIN_RETRY_SECONDS = 0.4
MAX_REPEATED_RESPONSE_BYTES = 400
INITIAL_TASK_MESSAGE_COUNT = 3  # A device's first task is assumed to need a task, an update and a receipt.
MAX_TASK_SPACING_SECONDS = 2.0
MAX_UNANSWERED_SENDERS = 100_000  # This bounds the memory for senders that are not in the fleet.


class QuotaCost(NamedTuple):
    """The seconds of a connection's two quotas that some messages use."""

    message_seconds: float = 0.0
    byte_seconds: float = 0.0

    def add(self, other: "QuotaCost") -> "QuotaCost":
        """Return the sum of this cost and `other`."""
        return QuotaCost(self.message_seconds + other.message_seconds, self.byte_seconds + other.byte_seconds)


class _QueuedMessage(NamedTuple):
    message: Publish
    cost: QuotaCost
    queued_at: float


class _PacedQueue:
    """One connection's unsent messages. Each topic's messages stay in order.

    A device in the middle of an exchange has priority. Under overload the others then wait once, and back
    off. With equal shares every request would time out, and the retries would use up the quota.
    """

    def __init__(self) -> None:
        # The times at which the traffic so far has been paid for, in the generic cell rate algorithm.
        self._paid_at = (-math.inf, -math.inf)
        self._messages_by_topic: dict[str, deque[_QueuedMessage]] = {}
        self._active_topics: deque[str] = deque()  # These are served round-robin.
        self._waiting_topics: deque[str] = deque()
        self._last_sent_at: OrderedDict[str, float] = OrderedDict()  # By topic, oldest first.
        self._sent_count = 0
        self.queued_seconds = 0.0  # The time that sending the queued messages takes.

    @property
    def next_deadline(self) -> float:
        return max(self._paid_at) - BURST_SECONDS if self._messages_by_topic else math.inf

    def get_lag_seconds(self, now: float) -> float:
        """Return the longest time for which the next message of either priority has been queued."""
        topics = [topics[0] for topics in (self._active_topics, self._waiting_topics) if topics]
        return now - min((self._messages_by_topic[topic][0].queued_at for topic in topics), default=now)

    def charge_cost(self, cost: QuotaCost, now: float) -> None:
        message_time, byte_time = (
            min(max(paid_at, now), now + MAX_DEBT_SECONDS) + seconds / TARGET_UTILIZATION
            for paid_at, seconds in zip(self._paid_at, cost, strict=True)
        )
        self._paid_at = message_time, byte_time

    def put_message(self, message: Publish, cost: QuotaCost, now: float) -> None:
        queue = self._messages_by_topic.get(message.topic)
        if not queue:
            queue = self._messages_by_topic[message.topic] = deque()
            while self._last_sent_at and next(iter(self._last_sent_at.values())) < now - EXCHANGE_GAP_SECONDS:
                self._last_sent_at.popitem(last=False)
            is_active = message.topic in self._last_sent_at
            (self._active_topics if is_active else self._waiting_topics).append(message.topic)
        elif _is_repeated_response(message, queue[-1], now):
            queue[-1] = queue[-1]._replace(message=message)
            return
        if len(queue) < MAX_QUEUED_PER_TOPIC:
            queue.append(_QueuedMessage(message, cost, now))
            self.queued_seconds += max(cost)

    def take_due_messages(self, now: float) -> list[Publish]:
        messages = []
        while self.next_deadline <= now:
            self._sent_count += 1
            serves_waiting = not self._active_topics or self._sent_count % WAITING_TOPIC_INTERVAL == 0
            topics = self._waiting_topics if serves_waiting and self._waiting_topics else self._active_topics
            topic = topics.popleft()
            queue = self._messages_by_topic[topic]
            message, cost, _ = queue.popleft()
            if queue:
                self._active_topics.append(topic)
            else:
                del self._messages_by_topic[topic]
            self._last_sent_at[topic] = now
            self._last_sent_at.move_to_end(topic)
            self.queued_seconds -= max(cost)
            self.charge_cost(cost, now)
            messages.append(message)
        return messages


def _is_repeated_response(message: Publish, previous: _QueuedMessage, now: float) -> bool:
    """Return whether `message` answers a retry of the request that the unsent `previous` answers.

    Both are encrypted, so this compares sizes. A wrong match is a lost message, which the device retries.
    """
    is_same_size = len(message.data) == len(previous.message.data) <= MAX_REPEATED_RESPONSE_BYTES
    return is_same_size and now - previous.queued_at >= MIN_RETRY_SECONDS


class Pacer:
    """Schedules the messages of `connection_count` connections that each have `quota`.

    `get_connection_index` maps a device's name to the connection that receives its messages.
    """

    def __init__(
        self, quota: Quota, connection_count: int, get_connection_index: Callable[[str], int]
    ) -> None:
        self._quota = quota
        self._get_connection_index = get_connection_index
        self._queues = [_PacedQueue() for _ in range(connection_count)]
        self._send_queues: dict[str, _PacedQueue] = {}  # By device.
        self._message_shares = [0] * connection_count  # Each connection's messages in a round of all devices.
        self._initial_task_cost = QuotaCost(INITIAL_TASK_MESSAGE_COUNT / quota.messages_per_second)
        self._costs_since_push: dict[str, QuotaCost] = {}  # By device. Each predicts the device's next task.
        self._unanswered_costs: dict[str, QuotaCost] = {}  # By device, for requests without a response.
        self._task_spacing_seconds = self._get_task_spacing(self._initial_task_cost)
        self._next_task_at = -math.inf

    @property
    def next_deadline(self) -> float:
        """The time at which the next queued message is due."""
        return min(queue.next_deadline for queue in self._queues)

    def get_lag_seconds(self, now: float) -> float:
        """Return the longest queueing delay of any connection."""
        return max(queue.get_lag_seconds(now) for queue in self._queues)

    def get_task_capacity(self, now: float) -> int:
        """Return the number of tasks that may be pushed at `now`."""
        backlogs = [queue.queued_seconds for queue in self._queues]
        if sum(backlogs) / len(backlogs) > MAX_MEAN_QUEUE_SECONDS or max(backlogs) > MAX_QUEUE_SECONDS:
            return 0
        credit_seconds = now + BURST_SECONDS - max(self._next_task_at, now)
        return max(math.ceil(credit_seconds / self._task_spacing_seconds), 0)

    def record_request(self, topic: str, data: bytes, now: float) -> None:
        """Charge the received message `data` to the connection of its sender."""
        device = topic.rpartition("/")[2]
        cost = self._get_cost(topic, data)
        self._queues[self._get_connection_index(device)].charge_cost(cost, now)
        if len(self._unanswered_costs) >= MAX_UNANSWERED_SENDERS:
            self._unanswered_costs.clear()
        self._unanswered_costs[device] = cost.add(self._unanswered_costs.get(device, QuotaCost()))

    def put_messages(self, messages: Iterable[Publish], now: float) -> None:
        """Queue the `messages` of one step. One to a device without an unanswered request is a task push."""
        answered_devices = set()
        for message in messages:
            device = message.topic.rpartition("/")[2]
            cost = self._get_cost(*message)
            if message.data == UNKNOWN_KEY_NOTICE:  # Anyone can choose that name, so nothing is kept for it.
                self._queues[0].put_message(message, cost, now)
                continue
            self._get_send_queue(device).put_message(message, cost, now)
            if device in self._unanswered_costs:
                answered_devices.add(device)
                cost = cost.add(self._unanswered_costs.pop(device))
            if device not in answered_devices:
                self._record_push(device, now)
            if device in self._costs_since_push:
                self._costs_since_push[device] = cost.add(self._costs_since_push[device])

    def take_due_messages(self, now: float) -> list[list[Publish]]:
        """Remove and return the messages that each connection may send at `now`."""
        return [queue.take_due_messages(now) for queue in self._queues]

    def _get_send_queue(self, device: str) -> _PacedQueue:
        """Return the queue for `device`. A new device gets the least loaded, because shards are uneven."""
        if device not in self._send_queues:
            shares = self._message_shares
            shares[self._get_connection_index(device)] += 1
            index = shares.index(min(shares))
            shares[index] += INITIAL_TASK_MESSAGE_COUNT - 1
            self._send_queues[device] = self._queues[index]
        return self._send_queues[device]

    def _record_push(self, device: str, now: float) -> None:
        """Delay the next push by the predicted cost of the task of `device`."""
        predicted_cost = self._costs_since_push.get(device, self._initial_task_cost)
        self._costs_since_push[device] = QuotaCost()
        self._task_spacing_seconds = self._get_task_spacing(predicted_cost)
        self._next_task_at = max(self._next_task_at, now) + self._task_spacing_seconds

    def _get_task_spacing(self, cost: QuotaCost) -> float:
        seconds = max(cost) / (TASK_UTILIZATION * len(self._queues))
        return min(max(seconds, 1e-6), MAX_TASK_SPACING_SECONDS)

    def _get_cost(self, topic: str, data: bytes) -> QuotaCost:
        quota = self._quota
        return QuotaCost(1 / quota.messages_per_second, get_packet_size(topic, data) / quota.bytes_per_second)
