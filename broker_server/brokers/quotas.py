"""The per-connection quotas of hosted brokers, and the options of the server's connections."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from fedge.address import Address, Tls
from fedge.errors import FedgeError
from fedge.protocol.envelope import MAX_NAME_LENGTH, SHARD_COUNT, Topics

MIN_MESSAGES_PER_SECOND = 10
MIN_BYTES_PER_SECOND = 10_000
# A device that joins a job exchanges about this many messages, including the downloads and their responses.
MESSAGES_PER_JOIN = 12
MIN_PACING_SECONDS = 4  # A shorter interval would save devices hardly any message.
MAX_PACING_SECONDS = 512


class Quota(NamedTuple):
    """A broker's limits. The rates apply to each connection, and to the sum of both directions."""

    messages_per_second: float = math.inf
    bytes_per_second: float = math.inf
    max_topic_levels: float = math.inf
    max_topic_bytes: float = math.inf
    default_connection_count: int = 1

    @property
    def limits_rate(self) -> bool:
        """Whether either rate is finite."""
        return min(self.messages_per_second, self.bytes_per_second) < math.inf

    def check_topics(self, topics: Topics) -> None:
        """Raise FedgeError if the topic of any valid device name exceeds the broker's limits."""
        longest_topic = f"{topics.root}/up/{SHARD_COUNT - 1}/{'x' * MAX_NAME_LENGTH}"
        for unit, size, limit in (
            ("levels", longest_topic.count("/") + 1, self.max_topic_levels),
            ("bytes", len(longest_topic.encode()), self.max_topic_bytes),
        ):
            if size > limit:
                raise FedgeError(
                    f"With this prefix a topic has up to {size} {unit}, and the broker allows {limit}. "
                    "Shorten --topic-prefix."
                )


QUOTA_PRESETS = {
    "aws": Quota(100, 512 * 1024, max_topic_levels=8, max_topic_bytes=256, default_connection_count=16),
    # By default, a namespace allows one session for each login and has the bandwidth of one session.
    "azure": Quota(100, 1_000_000, max_topic_levels=15, max_topic_bytes=256),
    "none": Quota(),
}
_HOST_PATTERNS = {
    "aws": re.compile(r".+\.iot(-fips)?\.[\w-]+\.(amazonaws\.com(\.cn)?|api\.aws)\.?"),
    "azure": re.compile(r".+\.eventgrid\.azure\.(net|cn|us)\.?"),
}


def parse_quota(text: str) -> Quota:
    """Return the preset named `text`, or the quota in the form `MESSAGES,BYTES`, both per second."""
    if text in QUOTA_PRESETS:
        return QUOTA_PRESETS[text]
    try:
        message_rate, byte_rate = map(float, text.split(","))
    except ValueError:
        raise FedgeError(
            f"--quota {text} must be one of {', '.join(QUOTA_PRESETS)}, or the messages and bytes per "
            "second of one connection, such as 200,1e6."
        ) from None
    if not (message_rate >= MIN_MESSAGES_PER_SECOND and byte_rate >= MIN_BYTES_PER_SECOND):
        raise FedgeError(
            f"--quota {text} is too low. The server needs at least {MIN_MESSAGES_PER_SECOND} messages and "
            f"{MIN_BYTES_PER_SECOND} bytes per second."
        )
    return Quota(message_rate, byte_rate)


def get_default_quota(address: Address) -> Quota:
    """Return the preset of the service that the host name of `address` belongs to, or no limits."""
    names = (name for name, pattern in _HOST_PATTERNS.items() if pattern.fullmatch(address.host))
    return QUOTA_PRESETS[next(names, "none")]


def get_pacing_seconds(fleet_size: int, check_in_rate: float) -> int:
    """Return the interval at which working devices may report, or 0 if the quota allows the usual one.

    It is a power of two, so that a growing fleet is rarely told a new value.
    """
    seconds = min(fleet_size / check_in_rate, MAX_PACING_SECONDS)
    return 1 << int(math.log2(seconds)) if seconds >= MIN_PACING_SECONDS else 0


@dataclass(frozen=True)
class ConnectionOptions:
    """How the server connects to its broker. A field that is `None` takes its default for that broker."""

    tls: Tls = field(default_factory=Tls)
    client_id: str | None = None
    quota: Quota | None = None
    connection_count: int | None = None

    def __post_init__(self) -> None:
        if self.connection_count is not None and not 1 <= self.connection_count <= SHARD_COUNT:
            raise FedgeError(f"--connections must be from 1 to {SHARD_COUNT}, not {self.connection_count}.")

    def get_quota(self, address: Address) -> Quota:
        """Return `quota`, or the default for the broker at `address`."""
        return self.quota or get_default_quota(address)

    def get_connection_count(self, address: Address) -> int:
        """Return `connection_count`, or its default. A broker that prescribes `client_id` allows only one."""
        default_count = 1 if self.client_id else self.get_quota(address).default_connection_count
        return self.connection_count or default_count

    def get_check_in_rate(self, address: Address) -> float:
        """Return the number of devices per second that the quota lets check in and join a job."""
        message_rate = self.get_connection_count(address) * self.get_quota(address).messages_per_second
        return message_rate / MESSAGES_PER_JOIN

    def add_client_id_suffix(self, suffix: str) -> Self:
        """Return these options for another process of the same server, which needs its own client IDs."""
        return replace(self, client_id=self.client_id and f"{self.client_id}-{suffix}")
