"""The fleet database: the server's keys, its invites, and the enrolled devices."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import msgspec

from broker_server.common.database import Database
from fedge import _core
from fedge.errors import FedgeError
from fedge.protocol import envelope
from fedge.protocol.envelope import Topics, check_name
from fedge.protocol.invite import Invite
from fedge.protocol.messages import EnrollmentRequest

SCHEMA_VERSION = 2
SERVER_USERNAME = "~~server"  # No device or invite can have this name.
REVOKED_MESSAGE = "it was revoked. Ask for a new invite."
MAX_TAGS_PER_INVITE = 32
_MAX_SHARED_INVITE_NAME_LENGTH = 55  # A device appends a hyphen and eight characters to this name.
_SCHEMA = [
    "CREATE TABLE invites (name TEXT PRIMARY KEY, secret BLOB UNIQUE, shared, uses, expires)",
    "CREATE TABLE devices (name TEXT PRIMARY KEY, invite, key, public_key, revoked)",
]


class BrokerEndpoint(msgspec.Struct, frozen=True):
    """The broker address that invites give to devices. It never contains a password."""

    broker: Literal["embedded", "managed", "outside"] = msgspec.field(name="broker")
    address: str = msgspec.field(name="address")
    topic_prefix: str = msgspec.field(default="", name="topic_prefix")


class DeviceRecord(NamedTuple):
    """An enrolled device's symmetric key and revocation flag."""

    key: bytes
    revoked: bool


class FleetSummary(NamedTuple):
    """The fleet's size and revocations, with the values that determine when they are stale."""

    size: int  # The number of enrolled devices, plus unused and unexpired single-device invites.
    has_open_shared_invite: bool  # Whether an unexpired shared invite has uses left.
    revoked_names: set[str]  # The names of the revoked devices.
    data_version: int  # SQLite's `data_version`, which changes when another process commits.
    next_expiry: float  # The time at which the next usable invite expires.


class FleetRegistry:
    """Creates invites, and enrolls and revokes devices. Several processes may share its database."""

    def __init__(self, database: Database) -> None:
        self._db = database
        database.create_schema(SCHEMA_VERSION, _SCHEMA, self._validate_version_1)
        if not database.get_metadata("secret"):
            with self._write_transaction():
                if not database.get_metadata("secret"):  # Another process may have held the lock first.
                    database.set_metadata(secret=os.urandom(32), id=os.urandom(4).hex(), boot=0)
        self.id: str = database.get_metadata("id")
        secret = database.get_metadata("secret")
        self.sealing_secret = _core.derive_key(secret, b"sealing")
        self.signing_secret = _core.derive_key(secret, b"signing")
        self.broker_login = SERVER_USERNAME, envelope.derive_broker_password(secret)
        self._sealing_public_key = _core.get_sealing_public_key(self.sealing_secret)
        self._signing_public_key = _core.get_signing_public_key(self.signing_secret)
        self._enrollment_count = 0
        self._cached_summary: FleetSummary | None = None
        self._summary_time = 0.0

    @property
    def endpoint(self) -> BrokerEndpoint | None:
        """The endpoint that was last recorded, if any."""
        encoded = self._db.get_metadata("contact")
        return msgspec.json.decode(encoded, type=BrokerEndpoint) if encoded else None

    @endpoint.setter
    def endpoint(self, endpoint: BrokerEndpoint) -> None:
        with self._write_transaction():
            self._db.set_metadata(contact=msgspec.json.encode(endpoint))

    def read_wake_periods(self) -> dict[str, float]:
        """Return the period in seconds of each device that exits between wakes, which is 0 if unknown."""
        return msgspec.json.decode(self._db.get_metadata("wake_periods") or "{}", type=dict[str, float])

    def write_wake_periods(self, periods: dict[str, float]) -> None:
        """Replace the result of `read_wake_periods`."""
        with self._write_transaction():
            self._db.set_metadata(wake_periods=msgspec.json.encode(periods))

    def increment_boot_count(self) -> int:
        """Increment the persistent boot counter that replay protection uses, and return its new value."""
        with self._write_transaction():
            boot_count: int = self._db.get_metadata("boot") + 1
            self._db.set_metadata(boot=boot_count)
        return boot_count

    def get_revision(self) -> tuple[int, int]:
        """Return a value that changes when this process enrolls a device or another process commits."""
        return self._db.query_value("PRAGMA data_version"), self._enrollment_count

    def get_summary(self, now: float) -> FleetSummary:
        """Return the summary at the Unix time `now`.

        It is cached until an invite is created, revoked or expires. Most enrollments only adjust its size.
        """
        self._summary_time = now
        data_version = self._db.query_value("PRAGMA data_version")
        summary = self._cached_summary
        if not summary or summary.data_version != data_version or now >= summary.next_expiry:
            summary = self._cached_summary = self._compute_summary(now, data_version)
        return summary

    def list_device_names(self) -> list[str]:
        """Return the names of the devices that count toward the size in the last `get_summary` call."""
        query = (
            "SELECT name FROM devices WHERE NOT revoked"
            " UNION SELECT name FROM invites WHERE uses AND NOT shared AND expires > ?"
        )
        return [name for (name,) in self._db.execute(query, (self._summary_time,))]

    def read_invite_tags(self) -> dict[str, frozenset[str]]:
        """Return the tags by invite name. They outlive a revoked invite, whose devices may stay enrolled."""
        return msgspec.json.decode(self._db.get_metadata("tags") or "{}", type=dict[str, frozenset[str]])

    def read_device_tags(self) -> dict[str, frozenset[str]]:
        """Return the tags of each device in `list_device_names`, which are those of its invite."""
        query = (
            "SELECT name, invite FROM devices WHERE NOT revoked"
            " UNION SELECT name, name FROM invites WHERE uses AND NOT shared AND expires > ?"
        )
        return self._query_tags(query)

    def read_shared_invite_tags(self) -> dict[str, frozenset[str]]:
        """Return the tags of each shared invite that was open in the last `get_summary` call."""
        return self._query_tags("SELECT name, name FROM invites WHERE uses AND shared AND expires > ?")

    def get_device_record(self, name: str) -> DeviceRecord | None:
        """Return the record of the device called `name`, or `None` if it has never enrolled."""
        row = self._db.execute("SELECT key, revoked FROM devices WHERE name = ?", (name,)).fetchone()
        return DeviceRecord(*row) if row else None

    def get_broker_logins(self) -> dict[str, str]:
        """Return the managed broker's password, by username, for each unrevoked device and each invite."""
        secrets = dict(self._db.execute("SELECT name, key FROM devices WHERE NOT revoked"))
        for name, secret in self._db.execute("SELECT name, secret FROM invites"):
            secrets[envelope.get_enrollment_username(name)] = secret
        return {username: envelope.derive_broker_password(secret) for username, secret in secrets.items()}

    def create_invites(
        self,
        names: Sequence[str],
        endpoint: BrokerEndpoint,
        certificate: str | None = None,
        uses: int | None = None,
        expires: float = math.inf,
        tags: Collection[str] | None = None,
    ) -> list[Invite]:
        """Store and return an invite to `endpoint` for each of `names`, valid until the Unix time `expires`.

        With `uses`, each invite is shared by up to that many devices. Inviting a name again keeps its
        secret, so existing invite files stay valid. `tags` replaces each name's tags, unless it is None.
        Raise `FedgeError` if a name or a tag is invalid, or if a name is in use.
        """
        Topics(self.id, endpoint.topic_prefix)  # The constructor validates the prefix.
        self._cached_summary = None
        with self._write_transaction():
            if tags is not None:
                self._store_tags(names, tags)
            return [
                Invite(
                    fleet=self.id,
                    name=name,
                    shared=uses is not None,
                    address=endpoint.address,
                    topic_prefix=endpoint.topic_prefix,
                    certificate=certificate,
                    secret=self._store_invite(name, uses, expires),
                    sealing_key=self._sealing_public_key,
                    signing_key=self._signing_public_key,
                )
                for name in names
            ]

    def enroll_devices(
        self, requests: Sequence[tuple[EnrollmentRequest, bytes]], now: float
    ) -> tuple[list[str], list[str]]:
        """Process `requests`, each paired with its device key, in one transaction at the Unix time `now`.

        Enrollment is idempotent. Return each request's refusal reason (empty if it was accepted), and the
        names of the devices whose key was replaced.
        """
        rekeyed_names: list[str] = []
        if not requests:
            return [], rekeyed_names
        try:
            with self._write_transaction():
                reasons = [self._enroll_device(request, key, now, rekeyed_names) for request, key in requests]
        except BaseException:
            self._cached_summary = None  # It may count enrollments that were rolled back.
            raise
        return reasons, rekeyed_names

    def revoke_devices(self, names: Sequence[str]) -> None:
        """Revoke the devices and delete the invites called `names`.

        Devices that enrolled through a shared invite stay enrolled when it is deleted. If any name is
        unknown, raise `FedgeError` and change nothing.
        """
        self._cached_summary = None
        with self._write_transaction():
            for name in names:
                updated = self._db.execute("UPDATE devices SET revoked = 1 WHERE name = ?", (name,))
                deleted = self._db.execute("DELETE FROM invites WHERE name = ?", (name,))
                if not (updated.rowcount or deleted.rowcount):
                    raise FedgeError(
                        f"The fleet has no device or invite named {name!r}. Nothing was revoked."
                    )

    def _compute_summary(self, now: float, data_version: int) -> FleetSummary:
        query = (
            "SELECT total(NOT shared), total(shared), min(expires) FROM invites WHERE uses AND expires > ?"
        )
        single_invite_count, shared_invite_count, next_expiry = self._db.execute(query, (now,)).fetchone()
        enrolled_count = self._db.query_value("SELECT count(*) FROM devices WHERE NOT revoked")
        return FleetSummary(
            size=int(single_invite_count) + enrolled_count,
            has_open_shared_invite=bool(shared_invite_count),
            revoked_names={name for (name,) in self._db.execute("SELECT name FROM devices WHERE revoked")},
            data_version=data_version,
            next_expiry=next_expiry or math.inf,
        )

    def _query_tags(self, query: str) -> dict[str, frozenset[str]]:
        """Return the tags by name, for a `query` that selects names and their invites' names."""
        rows = self._db.execute(query, (self._summary_time,)).fetchall()
        tags = self.read_invite_tags()
        return {name: tags.get(invite_name, frozenset()) for name, invite_name in rows}

    def _store_tags(self, invite_names: Sequence[str], tags: Collection[str]) -> None:
        tag_set = frozenset(check_name(tag, "a tag") for tag in tags)
        if len(tag_set) > MAX_TAGS_PER_INVITE:
            raise FedgeError(f"An invite can have {MAX_TAGS_PER_INVITE} tags, not {len(tag_set)}. Use fewer.")
        all_tags = self.read_invite_tags() | dict.fromkeys(invite_names, tag_set)
        self._db.set_metadata(tags=msgspec.json.encode(all_tags, order="deterministic"))

    def _store_invite(self, name: str, uses: int | None, expires: float) -> bytes:
        """Insert or replace the row of the invite called `name`, and return its secret."""
        is_shared = uses is not None
        if is_shared and len(name) > _MAX_SHARED_INVITE_NAME_LENGTH:
            check_name(f"{name}-12345678", "a device")  # This reports the name that a device would get.
        check_name(name, "a device")
        row = self._db.execute("SELECT secret, shared FROM invites WHERE name = ?", (name,)).fetchone()
        record = self.get_device_record(name)
        is_enrolled = record is not None and not record.revoked
        if row:
            secret: bytes = row[0]
            is_name_taken = row[1] != is_shared
        else:
            secret = os.urandom(32)
            is_name_taken = is_enrolled
        if is_name_taken:
            raise FedgeError(f"The name {name} is taken. Choose another, or run `fedge revoke {name}`.")
        remaining_uses = uses or int(not is_enrolled)
        self._db.execute(
            "REPLACE INTO invites VALUES (?, ?, ?, ?, ?)", (name, secret, is_shared, remaining_uses, expires)
        )
        return secret

    def _enroll_device(
        self, request: EnrollmentRequest, key: bytes, now: float, rekeyed_names: list[str]
    ) -> str:
        """Return the refusal reason, or "" on success. Append to `rekeyed_names` if a key is replaced."""
        name = request.name
        record = self.get_device_record(name)
        if record and record.key == key:
            return REVOKED_MESSAGE if record.revoked else ""
        query = "SELECT name, shared, uses, expires FROM invites WHERE secret = ?"
        row = self._db.execute(query, (request.secret,)).fetchone()
        if not row:
            return "its invite is unknown, or was revoked. Ask for a new one."
        invite_name, is_shared, remaining_uses, expires = row
        if not remaining_uses:
            return (
                "its invite has been used up. If the device has lost its state, "
                f"run `fedge revoke {invite_name}` and invite it again."
            )
        if expires <= now:
            return "its invite has expired. Ask for a new one."
        if is_shared:
            is_name_taken = record or self._db.query_value("SELECT 1 FROM invites WHERE name = ?", name)
            is_name_allowed = name.startswith(f"{invite_name}-") and not is_name_taken
            endpoint = None if is_name_allowed else self.endpoint
            if endpoint and endpoint.broker == "outside":  # The name is the device's login on that broker.
                if is_name_taken and not (record and record.revoked):
                    return f"another device has its login. If that one is gone, run `fedge revoke {name}`."
                is_name_allowed = True
        else:
            is_name_allowed = name == invite_name
        if not (is_name_allowed and envelope.is_valid_name(name)):
            return "its invite is not for that name."

        self._db.execute("UPDATE invites SET uses = uses - 1 WHERE name = ?", (invite_name,))
        self._db.execute(
            "REPLACE INTO devices VALUES (?, ?, ?, ?, 0)", (name, invite_name, key, request.public_key)
        )
        self._enrollment_count += 1
        if record:
            rekeyed_names.append(name)
        if record or (is_shared and remaining_uses == 1):
            self._cached_summary = None
        elif is_shared and self._cached_summary:  # A single-device invite is already counted.
            self._cached_summary = self._cached_summary._replace(size=self._cached_summary.size + 1)
        return ""

    @contextmanager
    def _write_transaction(self) -> Iterator[None]:
        """Checkpoint after the commit, or a corrupt write-ahead log could silently undo a revocation."""
        with self._db.transaction():
            yield
        self._db.checkpoint()

    def _validate_version_1(self) -> None:
        """Raise `FedgeError` if a version 1 database, which has no checksums, lacks required metadata."""
        found_types = [type(self._db.get_metadata(name)) for name in ("secret", "id", "boot")]
        if found_types != [bytes, str, int] and self._db.query_value("SELECT count(*) FROM facts"):
            raise self._db.make_corruption_error("the fleet's secret, id or boot count is missing")
