"""Subscribes to the topics that `--data` names, and stores each reading with its receive time."""

import json
import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from edge_client.collection.reading_store import MAX_TOPIC_COUNT, ReadingStore
from edge_client.collection.topic_url import TopicUrl, is_topic_url
from fedge.data.file_listing import SeriesStore
from fedge.data.source import DataLocation
from fedge.errors import FedgeError
from fedge.mqtt_client import Connected, Disconnected, MessageReceived, MqttClient, MqttEvent
from fedge.storage import lock_directory

TIME_COLUMN = "received_at"
MAX_MESSAGES_PER_SECOND = 1000
DROP_REPORT_INTERVAL_SECONDS = 600.0

log = logging.getLogger(__name__)


class TopicCollectors:
    """The topics among a device's data sources. Their stores are under `state_directory`."""

    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory
        self._urls: dict[Path, TopicUrl] = {}  # By the directory of the store.

    def register_source(self, location: DataLocation) -> DataLocation:
        """Return the store that `location` is collected into if it is a topic's URL, or else `location`."""
        if not is_topic_url(location):
            return location
        url = TopicUrl.parse(str(location))
        directory = url.get_store_directory(self._state_directory)
        if self._urls.setdefault(directory, url) != url:
            raise FedgeError(f"--data names {url} twice, with different options or credentials.")
        return SeriesStore(directory, str(url))

    @contextmanager
    def collect_readings(self, is_single_wake: bool = False) -> Iterator[None]:
        """Collect on a thread for each URL, until the context ends."""
        with ExitStack() as resources:
            for directory, url in self._urls.items():
                resources.enter_context(_collect_topic(url, directory))
                if is_single_wake:
                    log.warning("With --once, %s is collected only during this wake.", url)
            yield


@contextmanager
def _collect_topic(url: TopicUrl, directory: Path) -> Iterator[None]:
    with lock_directory(
        directory, f"Another fedge-client collects {url} in {directory}. Use another --state."
    ):
        directory.chmod(0o700)
        recorder = ReadingRecorder(url, ReadingStore(directory, url.max_store_bytes))
        client_id = f"fedge-data-{os.urandom(4).hex()}"
        try:
            with MqttClient(url.address, client_id, [url.topic_filter], recorder.handle_event, url.tls):
                yield
        finally:
            recorder.close()


class ReadingRecorder:
    """Validates and rate-limits the messages of `url`, and appends them to `store`."""

    def __init__(self, url: TopicUrl, store: ReadingStore) -> None:
        self._url = url
        self._store = store
        self._lock = threading.Lock()  # The client's thread may outlive `close`.
        self._is_closed = False
        self._disconnect_reason = ""
        self._last_intervals: dict[
            str, int
        ] = {}  # By topic, the index of the last stored reading's interval.
        self._current_second = 0
        self._messages_in_second = 0
        self._drop_counts: Counter[str] = Counter()  # By reason, since the last report.
        self._dropped_topic = ""
        self._next_report_time = -math.inf

    def handle_event(self, event: MqttEvent) -> None:
        """Handle one event of the MQTT client. A retained message is ignored, because its time is unknown."""
        match event:
            case Connected():
                self._disconnect_reason = ""
                log.info("Collecting readings from %s.", self._url)
            case Disconnected(reason) if reason != self._disconnect_reason:
                self._disconnect_reason = reason
                log.warning("No readings are collected. %s Still trying.", reason)
            case MessageReceived(topic, payload, is_retained=False):
                with self._lock:
                    if not self._is_closed:
                        self.record_message(topic, payload, time.time(), time.monotonic())

    def record_message(self, topic: str, payload: bytes, unix_time: float, now: float) -> None:
        """Store one message that arrived at `unix_time`, or count it as dropped. `now` is monotonic."""
        if drop_reason := self._store_message(topic, payload, unix_time, now):
            self._drop_counts[drop_reason] += 1
            self._dropped_topic = topic
        if self._drop_counts and now >= self._next_report_time:
            self._next_report_time = now + DROP_REPORT_INTERVAL_SECONDS
            self._report_drops()

    def close(self) -> None:
        """Make the stored readings durable, and store no further one."""
        with self._lock, suppress(OSError):
            self._is_closed = True
            if self._drop_counts:
                self._report_drops()
            self._store.sync()

    def _store_message(self, topic: str, payload: bytes, unix_time: float, now: float) -> str:
        """Return the reason for dropping the message, or "" if it is stored or its interval has a reading."""
        interval_seconds = self._url.min_interval_seconds
        interval_index = int(unix_time // interval_seconds) if interval_seconds else None
        if interval_seconds and self._last_intervals.get(topic) == interval_index:
            return ""
        if int(now) != self._current_second:
            self._current_second = int(now)
            self._messages_in_second = 0
        self._messages_in_second += 1
        if self._messages_in_second > MAX_MESSAGES_PER_SECOND:
            return f"beyond {MAX_MESSAGES_PER_SECOND} a second"
        try:
            if not self._store.append_line(topic, _encode_reading(topic, payload, unix_time)):
                return f"beyond {MAX_TOPIC_COUNT} topics"
        except (ValueError, RecursionError):
            return "with no JSON object or number"
        except OSError as error:
            return f"not written ({error.strerror})"
        if interval_index is not None:
            self._last_intervals[topic] = interval_index
        return ""

    def _report_drops(self) -> None:
        counts = ", ".join(f"{count} {reason}" for reason, count in self._drop_counts.items())
        log.warning(
            "%s: dropped messages: %s. The last was on %.100r.", self._url, counts, self._dropped_topic
        )
        self._drop_counts.clear()


def _encode_reading(topic: str, payload: bytes, unix_time: float) -> bytes:
    """Return `payload` as one line of strict JSON. Raise ValueError unless it is an object or a number."""
    reading = json.loads(payload, parse_constant=lambda _: None)
    if isinstance(reading, int | float):
        reading = {"value": reading}
    if not isinstance(reading, dict):
        raise ValueError("The payload is neither an object nor a number.")
    reading |= {TIME_COLUMN: round(unix_time, 6), "topic": topic}
    return json.dumps(reading, separators=(",", ":"), allow_nan=False).encode() + b"\n"
