"""The events that the MQTT client reports, and the explanations of its failures."""

import socket
import ssl
from typing import TypeAlias

import msgspec
from paho.mqtt import client as mqtt

from fedge.address import Address, CertificateMismatchError


class Connected(msgspec.Struct, frozen=True):
    """The broker has granted the subscriptions."""


class Disconnected(msgspec.Struct, frozen=True):
    """A connection or a connection attempt has failed. The client retries by itself."""

    reason: str
    denied: bool = False  # Whether the broker refused the login or a subscription.


class MessageReceived(msgspec.Struct, frozen=True):
    """A message has arrived on a subscribed topic."""

    topic: str
    payload: bytes
    is_retained: bool = False  # Whether the broker stored it before the subscription.


MqttEvent: TypeAlias = Connected | Disconnected | MessageReceived


def describe_disconnect(address: Address, was_ready: bool) -> str:
    """Return a message for a connection that the peer closed, before or after it `was_ready`."""
    if was_ready:
        return (
            f"The connection to {address} was lost. If this repeats, check the network, "
            "and that no other client uses the same id."
        )
    likely_cause = (
        "it requires a client certificate (--cert, --key)" if address.uses_tls else "it requires TLS"
    )
    return f"{address} closed the connection before the login. Check the port, and whether {likely_cause}."


def describe_error(error: Exception, address: Address) -> str:
    """Return a message with the likely cause of the connection `error` and its fix."""
    match error:
        case socket.gaierror() | UnicodeError():
            return f"The name {address.host} can't be looked up. Check its spelling, and DNS."
        case ConnectionRefusedError():
            return f"{address} refused the connection. Check that the broker runs, and on this port."
        case TimeoutError():
            return f"{address} doesn't answer. Check the address, the network and any firewall."
        case CertificateMismatchError():
            return (
                f"{address} presents another certificate than the invite pins. "
                "Check the address, or get a new invite."
            )
        case ssl.SSLCertVerificationError():
            return (
                f"The certificate of {address} isn't trusted ({error.verify_message}). "
                "Check --ca, the host name and this machine's clock."
            )
        case ssl.SSLError() | ConnectionResetError() if address.uses_tls:
            return f"TLS with {address} failed ({error}). Check that the port uses TLS, and --cert and --key."
        case mqtt.WebsocketConnectionError():
            return f"{address} didn't open a WebSocket. Check the port and the path."
        case _:
            return f"The connection to {address} failed ({error}). Check the network."
