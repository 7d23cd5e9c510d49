"""Parsing and classification of the host names and ports that users supply."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from fedge.errors import FedgeError


def parse_host_port(address: str, error_message: str) -> tuple[str, int]:
    """Parse `address` as [SCHEME://]HOST:PORT. Raise `FedgeError(error_message)` if it is malformed."""
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.port is not None:
            return parts.hostname, parts.port
    raise FedgeError(error_message)


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address or "localhost", without a DNS lookup."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
