"""MQTT topics, and the encryption and signing of messages."""

import re
from typing import NamedTuple, TypeVar

import msgspec

from fedge import _core
from fedge.errors import FedgeError
from fedge.protocol.messages import (
    Announcement,
    DownlinkMessage,
    EnrollmentRequest,
    Message,
    TaskResult,
    UplinkMessage,
    VersionMismatch,
)

PROTOCOL_VERSION = 2
# An envelope's first byte. The low nibble is the envelope type. Enrollment requests and announcements are the
# same in every version of the protocol. The high nibble of the other types is the sender's version.
ENROLLMENT_TAG = b"\x10"
SIGNED_TAG = b"\x12"
SEALED_TAG = bytes([PROTOCOL_VERSION << 4 | 1])
ADDRESSED_TAG = bytes([PROTOCOL_VERSION << 4 | 3])  # Sealed, with the receiver's instance as associated data.
# The whole reply to a message whose key the server lacks. It is unauthenticated, so it only causes a report.
UNKNOWN_KEY_NOTICE = b"\x14"
# A device's MQTT will. It is unauthenticated, so it only makes the server ask whether the device is online.
DISCONNECT_NOTICE = b"\x15"
# Associated data that binds a sealed message to its direction. These bytes are part of the protocol.
_DIRECTION_LABELS: dict[type[Message], bytes] = {UplinkMessage: b"Up", DownlinkMessage: b"Down"}
_ADDRESSED_DATA_BYTES = 64  # Poly1305 processes a message faster after a multiple of four blocks.
SHARD_COUNT = 64
MAX_NAME_LENGTH = 64

_NAME_PATTERN = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{MAX_NAME_LENGTH - 1}}}")
M = TypeVar("M", bound=Message)
T = TypeVar("T")


class Publish(NamedTuple):
    """An MQTT message for the driver to send."""

    topic: str
    data: bytes


def get_packet_size(topic: str, data: bytes) -> int:
    """Return the size of the MQTT packet that publishes `data` on `topic` at QoS 0."""
    body_size = 2 + len(topic) + len(data)
    return body_size + (2 if body_size < 2**7 else 3 if body_size < 2**14 else 4)


def is_valid_name(name: str) -> bool:
    """Return whether `name` needs no escaping in a topic, a username or a file name."""
    return bool(_NAME_PATTERN.fullmatch(name))


def check_name(name: str, description: str) -> str:
    """Return `name` if it is valid. Otherwise raise FedgeError with `description`, such as "a device"."""
    if not is_valid_name(name):
        raise FedgeError(
            f"{name[:80]!r} can't be the name of {description}. Use up to 64 letters, digits, dots, "
            "dashes and underscores, starting with a letter or a digit."
        )
    return name


def get_enrollment_username(invite_name: str) -> str:
    """Return the username and topic name of an enrolling device on the fleet's own broker."""
    return f"~{invite_name}"


def get_shard_index(device_name: str) -> int:
    """Return the shard, below SHARD_COUNT, whose topic `device_name` publishes to."""
    return _core.compute_digest(device_name.encode())[0] % SHARD_COUNT


class Topics:
    """The MQTT topics of one fleet, under an optional prefix.

    RabbitMQ treats a dot as a level separator, and delivers it as a slash. Filters therefore end in `#`.
    """

    def __init__(self, fleet: str, prefix: str = "") -> None:
        if re.search(r"[+#\x00-\x1f]|^\$", prefix) or len(prefix) > 200:
            raise FedgeError("A topic prefix has at most 200 characters, no + or #, and no $ at its start.")
        self.root = f"{prefix.strip('/')}/fedge/{fleet}".lstrip("/")
        self.broadcast = f"{self.root}/all"
        self._uplink_slash_count = self.root.count("/") + 3

    def get_uplink_topic(self, device_name: str) -> str:
        """Return the topic that `device_name` publishes to."""
        return f"{self.root}/up/{get_shard_index(device_name)}/{device_name}"

    def get_uplink_filters(self, shards: range) -> list[str]:
        """Return the topic filters that match the uplink topics of `shards`."""
        if len(shards) == SHARD_COUNT:  # Hosted brokers allow 50 subscriptions for each connection.
            return [f"{self.root}/up/#"]
        return [f"{self.root}/up/{shard_index}/#" for shard_index in shards]

    def restore_uplink_topic(self, topic: str) -> str:
        """Return the delivered uplink `topic` as it was published, with the dots that a broker replaced."""
        if topic.count("/") == self._uplink_slash_count:
            return topic
        shard, _, device_name = topic[len(self.root) + len("/up/") :].partition("/")
        return f"{self.root}/up/{shard}/{device_name.replace('/', '.')}"

    def get_downlink_topic(self, device_name: str) -> str:
        """Return the topic that `device_name` subscribes to."""
        return f"{self.root}/down/{device_name}"

    def estimate_connection_bytes(self, device_name: str) -> tuple[int, int]:
        """Return the bytes up and down of the MQTT packets that open and close a device's connection."""
        topic_bytes = len(self.get_downlink_topic(device_name)) + len(self.broadcast)
        will_bytes = 4 + len(self.get_uplink_topic(device_name)) + len(DISCONNECT_NOTICE)
        # This excludes any login. A device that exits also publishes its will.
        connect_bytes = 23 + len(device_name) + 2 * will_bytes
        # SUBSCRIBE, UNSUBSCRIBE and DISCONNECT follow, and the broker acknowledges all but the last.
        return connect_bytes + (10 + topic_bytes) + (8 + topic_bytes) + 2, 4 + 6 + 4


def seal_message(key: bytes, message: Message, instance: int | None = None) -> bytes:
    """Encode `message`, and encrypt and authenticate it with `key`.

    If `instance` is given, only the device process with that instance number can open the envelope.
    """
    tag = SEALED_TAG if instance is None else ADDRESSED_TAG
    associated_data = _build_associated_data(tag, type(message), instance or 0)
    return tag + _core.seal(key, associated_data, msgspec.msgpack.encode(message))


def unseal_message(key: bytes, data: bytes, message_type: type[M], instance: int = 0) -> M:
    """Decrypt `data` with `key`. Raise ValueError unless it is an authentic `message_type`.

    `instance` is that of the receiving device. The content of a message in another version of the protocol
    is replaced by a `VersionMismatch`.
    """
    tag = data[:1]
    plaintext = _core.unseal(key, _build_associated_data(tag, message_type, instance), data[1:])
    if tag not in (SEALED_TAG, ADDRESSED_TAG):
        plaintext = _replace_foreign_content(plaintext, data[0] >> 4)
    return parse_message(plaintext, message_type)


def _build_associated_data(tag: bytes, message_type: type[Message], instance: int) -> bytes:
    # The type is authenticated, so a message that is reflected to its sender fails to decrypt.
    associated_data = tag + _DIRECTION_LABELS[message_type]
    if tag != ADDRESSED_TAG:
        return associated_data
    return (associated_data + instance.to_bytes(8)).ljust(_ADDRESSED_DATA_BYTES, b"\0")


def _replace_foreign_content(plaintext: bytes, version: int) -> bytes:
    """Return the message `plaintext` of `version`, with a `VersionMismatch` as its last field.

    The other fields are the same in every version, as is the response to an enrollment, whose instance is 0.
    """
    *header, _ = parse_message(plaintext, list[msgspec.Raw])
    if header[1:2] == [msgspec.Raw(b"\0")]:
        return plaintext
    return msgspec.msgpack.encode([*header, VersionMismatch(version)])


def seal_enrollment_request(server_key: bytes, request: EnrollmentRequest) -> tuple[bytes, bytes]:
    """Encrypt `request` to `server_key`. Return the envelope and the new device's symmetric key."""
    sealed, key = _core.seal_to_public_key(server_key, ENROLLMENT_TAG, msgspec.msgpack.encode(request))
    return ENROLLMENT_TAG + sealed, key


def open_enrollment_request(server_secret: bytes, data: bytes) -> tuple[EnrollmentRequest, bytes]:
    """Return the request in `data` and the device's symmetric key. Raise ValueError if it is invalid."""
    message, key = _core.open_with_secret_key(server_secret, data[:1], data[1:])
    return parse_message(message, EnrollmentRequest), key


def sign_announcement(secret: bytes, announcement: Announcement) -> bytes:
    """Return the envelope of `announcement`, signed with the server's `secret`."""
    return SIGNED_TAG + _core.sign(secret, SIGNED_TAG + msgspec.msgpack.encode(announcement))


def verify_announcement(public_key: bytes, data: bytes) -> Announcement:
    """Return the announcement in `data`. Raise ValueError unless `public_key` verifies it."""
    signed = _core.verify(public_key, data[1:])
    if not data[:1] == signed[:1] == SIGNED_TAG:
        raise ValueError("it is not an announcement")
    return parse_message(signed[1:], Announcement)


def parse_message(data: bytes | memoryview, message_type: type[T]) -> T:
    """Decode the MessagePack `data` as `message_type`. Raise ValueError if it is malformed."""
    try:
        return msgspec.msgpack.decode(data, type=message_type)
    except (msgspec.DecodeError, RecursionError) as error:
        type_name = "update" if message_type is TaskResult else message_type.__name__
        raise ValueError(f"it is not a well-formed {type_name}: {error}") from None


def derive_broker_password(secret: bytes) -> str:
    """Return the password for the fleet's own broker, from which `secret` cannot be recovered."""
    return _core.derive_key(secret, b"broker password").hex()
