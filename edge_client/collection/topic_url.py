"""The URL in `--data mqtt://HOST/TOPIC`, which only the device's owner sets."""

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from msgspec.structs import replace

from edge_client.resources.traffic_budget import parse_size
from fedge.address import Address, Tls
from fedge.errors import FedgeError

DEFAULT_STORE_BYTES = 50 * 10**6
MIN_STORE_BYTES = 10**6
_URL_PATTERN = re.compile(r"(?P<broker>mqtts?://[^/]*)(?:/(?P<filter>[^?]*))?(?:\?(?P<query>.*))?", re.DOTALL)
_FILTER_PATTERN = re.compile(r"(?:(?:\+|[^/+#\0]*)/)*(?:\+|#|[^/+#\0]*)")
_OPTION_NAMES = ("max_size", "interval", "ca", "password_file")
_STORE_VERSION = 1


def is_topic_url(location: object) -> bool:
    """Return whether the data source `location` names an MQTT topic."""
    return isinstance(location, str) and location.startswith(("mqtt://", "mqtts://"))


@dataclass(frozen=True)
class TopicUrl:
    """A broker, a topic filter, and the limits of their store. `str` omits the credentials."""

    address: Address
    topic_filter: str
    tls: Tls
    max_store_bytes: int
    min_interval_seconds: float  # Between two stored readings of one topic.

    @classmethod
    def parse(cls, url: str) -> Self:
        """Parse `url`. Raise FedgeError without quoting it, since any part of it may be the password."""
        match = _URL_PATTERN.fullmatch(url)
        topic_filter = unquote(match["filter"] or "") if match else ""
        if not match or not topic_filter or not _FILTER_PATTERN.fullmatch(topic_filter):
            raise FedgeError(
                "--data needs a topic filter after the broker, as in mqtt://localhost/sensors/#. "
                "A + or a final # must be a whole level."
            )
        address = Address.parse(match["broker"])
        pairs = (item.partition("=") for item in (match["query"] or "").split("&") if item)
        options = {name: unquote(value) for name, _, value in pairs}
        if not options.keys() <= set(_OPTION_NAMES):
            raise FedgeError(f"After the ? in --data, the options are {', '.join(_OPTION_NAMES)}.")
        if "password_file" in options:
            address = replace(address, password=_read_password(options["password_file"], address))
        max_store_bytes = parse_size(options.get("max_size", str(DEFAULT_STORE_BYTES)))
        if max_store_bytes < MIN_STORE_BYTES:
            raise FedgeError(f"max_size in --data is {max_store_bytes} bytes, but must be at least 1MB.")
        interval_seconds = _parse_interval(options.get("interval", "0"))
        return cls(address, topic_filter, Tls(ca=options.get("ca")), max_store_bytes, interval_seconds)

    def get_store_directory(self, state_directory: Path) -> Path:
        """Return the directory of the readings. It does not depend on the credentials or the options."""
        digest = hashlib.sha256(str(self).encode()).hexdigest()
        return state_directory / "readings" / f"v{_STORE_VERSION}-{digest[:12]}"

    def __str__(self) -> str:
        return f"{self.address}/{self.topic_filter}"


def _read_password(path: str, address: Address) -> str:
    if not address.username:
        raise FedgeError("password_file in --data needs a user, as in mqtt://USER@localhost/sensors/#.")
    try:
        return Path(path).expanduser().read_text().rstrip("\r\n")
    except (OSError, ValueError) as error:
        raise FedgeError(f"password_file in --data cannot be read: {error}") from None


def _parse_interval(text: str) -> float:
    try:
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise FedgeError(f"interval in --data is {text!r}, but must be a number of seconds from 0.")
