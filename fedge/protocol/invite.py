"""The invite file, with which a device finds its fleet and enrolls in it."""

import logging
from pathlib import Path

import msgspec

from fedge.checksums import compute_checksum
from fedge.errors import FedgeError
from fedge.protocol.envelope import check_name
from fedge.protocol.fields import Key
from fedge.storage import write_atomically

INVITE_VERSION = 1
MAX_INVITE_BYTES = 2**16

log = logging.getLogger(__name__)


class _Checksums(msgspec.Struct, frozen=True):
    """The checksum fields of an invite file. An invite from release 0.1.0 has neither."""

    checksum: int | None = msgspec.field(default=None, name="checksum")
    # This checksum is separate, because a user may edit address and topic_prefix.
    address_checksum: int | None = msgspec.field(default=None, name="address_checksum")


class Invite(msgspec.Struct, frozen=True, kw_only=True):
    """The broker's address, the server's public keys, and an enrollment secret, which `repr` omits."""

    version: int = msgspec.field(default=INVITE_VERSION, name="version")
    fleet: str = msgspec.field(name="fleet")
    name: str = msgspec.field(name="name")
    # Whether many devices can enroll with it, each under a generated name.
    shared: bool = msgspec.field(default=False, name="shared")
    address: str = msgspec.field(name="address")
    topic_prefix: str = msgspec.field(default="", name="topic_prefix")
    # The certificate of the fleet's own broker, whose password is derived from `secret`.
    certificate: str | None = msgspec.field(default=None, name="certificate")
    sealing_key: Key = msgspec.field(name="sealing_key")
    signing_key: Key = msgspec.field(name="signing_key")
    secret: Key = msgspec.field(name="secret")

    def __repr__(self) -> str:
        return f"Invite({self.name!r})"

    def save(self, path: Path) -> None:
        """Write this invite to `path` as JSON that only its owner can read."""
        fields = msgspec.to_builtins(self) | msgspec.to_builtins(self._compute_checksums())
        write_atomically(path, msgspec.json.format(msgspec.json.encode(fields)) + b"\n", private=True)

    def _compute_checksums(self) -> _Checksums:
        keys = self.certificate, self.sealing_key, self.signing_key, self.secret
        return _Checksums(
            compute_checksum(self.fleet, self.name, self.shared, *keys),
            compute_checksum(self.address, self.topic_prefix),
        )

    @staticmethod
    def load(path: Path) -> "Invite":
        """Read the invite at `path`. Raise FedgeError if it is malformed, corrupt or of another version."""
        if path.stat().st_size > MAX_INVITE_BYTES:
            raise FedgeError(
                f"{path} is larger than {MAX_INVITE_BYTES >> 10} KiB, so it is not an invite. "
                "Name the file that `fedge invite` wrote."
            )
        try:
            text = path.read_text(encoding="utf-8-sig")
            invite = msgspec.json.decode(text, type=Invite)
            stored = msgspec.json.decode(text, type=_Checksums)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise FedgeError(
                f"{path} is not a whole invite ({error}). Copy it again, or make one with `fedge invite`."
            ) from None
        if invite.version != INVITE_VERSION:
            raise FedgeError(f"{path} is an invite of version {invite.version}. Upgrade fedge to read it.")
        actual = invite._compute_checksums()
        if stored.checksum not in (None, actual.checksum):
            raise FedgeError(
                f"{path} is damaged (checksum mismatch). Copy it again, or make one with `fedge invite`."
            )
        if stored.address_checksum not in (None, actual.address_checksum):
            log.warning(
                "%s has another address or topic_prefix than `fedge invite` wrote. Unless you edited it, "
                "it is damaged: copy it again.",
                path,
            )
        check_name(invite.fleet, "a fleet")
        check_name(invite.name, "a device")
        return invite
