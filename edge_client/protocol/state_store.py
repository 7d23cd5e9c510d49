"""A device's persistent state. Downloads and the cached model are not synced, since they can be refetched."""

import logging
import os
from contextlib import suppress
from typing import TypeVar

import msgspec

from edge_client.protocol.run_files import get_run_file_name, list_stored_runs
from fedge import _core, checksums
from fedge.errors import FedgeError
from fedge.protocol import envelope
from fedge.protocol.chunking import describe_blob
from fedge.protocol.fields import Digest
from fedge.protocol.invite import Invite
from fedge.protocol.messages import SECURE_AGGREGATION_PHASES, Blob, EnrollmentRequest, TaskKind
from fedge.storage import Bytes, Disk, format_path, release_mapped_pages

STATE_VERSION = 3  # The identity stores it for all files of the device.
MEMBERSHIP_FILE = "membership"  # The device's keys and phase in a secure sum.
ADDEND_FILE = "addend"  # Its input to that sum.
OUTBOX_COPY_FILE = "outbox-copy"  # It is not synced, and so rarely reaches the disk.
BUDGET_FILE_PREFIX = "spent-"  # The run's id and the privacy unit follow.
# The files that version 2 kept for its only run. The job comes last, because it names the run.
_VERSION_2_RUN_FILES = (
    *("plan", "preprocessing", "shared", "bases", "phase", "query", "model", "download"),
    *(MEMBERSHIP_FILE, ADDEND_FILE, "job"),
)
_MIN_MAPPED_STATE_BYTES = 2**20
T = TypeVar("T")
_IDENTITY_HINT = (
    "Restore it from a backup, or delete its directory, "
    "and run `fedge revoke` and `fedge invite` for this device."
)
_BUDGET_HINT = (
    "Restore it from a backup: without it, the privacy budget that this device has spent is unknown."
)

log = logging.getLogger(__name__)


class Identity(msgspec.Struct):
    """A device's name, keys and boot count in one fleet."""

    name: str = msgspec.field(name="name")
    # The digest of the invite's secret.
    invite_digest: bytes = msgspec.field(name="invite")
    signing_secret: bytes = msgspec.field(name="signing_secret")
    # The symmetric key that is shared with the server.
    key: bytes = msgspec.field(name="key")
    # The encrypted enrollment request, which is empty once the server has accepted it.
    enrollment_request: bytes = msgspec.field(name="introduction")
    boot: int = msgspec.field(default=0, name="boot")
    version: int = msgspec.field(default=STATE_VERSION, name="version")
    # The names of the privacy budget records, so that a deleted one is detected.
    budget_file_names: list[str] = msgspec.field(default_factory=list, name="spending_records")


class AlgorithmState(msgspec.Struct, frozen=True):
    """The arrays that an algorithm keeps on this device between the rounds of one run."""

    run_id: bytes = msgspec.field(default=b"", name="run")
    arrays: bytes = msgspec.field(default=b"", name="arrays")


class _AlgorithmStateView(msgspec.Struct, frozen=True):
    """An `AlgorithmState` that is decoded without a copy."""

    arrays: memoryview = msgspec.field(default=memoryview(b""), name="arrays")


class OutboxEntry(msgspec.Struct, frozen=True):
    """A task's encoded result, which is stored until the server's receipt arrives."""

    run_id: bytes = msgspec.field(name="run")
    stage: int = msgspec.field(name="stage")
    update: bytes = msgspec.field(name="update")
    # This replaces the stored state if the server accepts the update.
    algorithm_state: bytes = msgspec.field(default=b"", name="memory")
    # These are stored before the update is sent, whether or not it is accepted.
    files: dict[str, bytes] = msgspec.field(default_factory=dict, name="files")


def load_identity(disk: Disk, invite: Invite | None) -> Identity | None:
    """Return the identity on `disk` for `invite`, or the current one if `invite` is None.

    Return None if there is none. Raise FedgeError if it is corrupt.
    """
    identity = _read_identity(disk, "identity")
    if not identity or not invite:
        return identity
    invite_digest = _core.compute_digest(invite.secret)
    if identity.invite_digest == invite_digest:
        return identity
    return _read_identity(disk, _get_backup_name(invite_digest))


class DeviceStateStore:
    """Reads and writes the checksummed files that must survive a crash."""

    def __init__(self, disk: Disk, invite: Invite, budget_disk: Disk | None = None) -> None:
        """Load or create the identity for `invite`, recover the outbox, and increment the boot count.

        `budget_disk` holds the privacy budget records, which all of the device's fleets share.
        Raise FedgeError if the identity or a budget record is missing or corrupt.
        """
        self.disk = disk
        self._budget_disk = budget_disk or disk
        previous = _read_identity(disk, "identity")
        if not previous and (list_stored_runs(disk) or {"job", "outbox", "memory"} & set(disk.list_files())):
            raise FedgeError(f"{format_path(disk, 'identity')} is missing. {_IDENTITY_HINT}")
        self.identity = load_identity(disk, invite) or _create_identity(invite)
        if previous and previous.version == 1:
            self._migrate_version_1()
        if previous and previous.version <= 2:
            self._migrate_version_2()
        if previous and previous.invite_digest != self.identity.invite_digest:
            # Back up the previous identity, so that another invite never destroys a key.
            previous.version = STATE_VERSION
            self._write_record(_get_backup_name(previous.invite_digest), previous)
            self.identity.budget_file_names = previous.budget_file_names
        self.identity.version = STATE_VERSION
        self.outbox = None
        try:
            self.outbox = _read_record(self.disk, "outbox", OutboxEntry)
        except FedgeError:
            self._recover_outbox()
        if self.outbox:
            self._write_task_files(self.outbox)
        self.identity.budget_file_names = list(self._read_budget_records())
        self.increment_boot_count()

    def increment_boot_count(self, last_seen_boot: int = 0) -> None:
        """Store a boot count that exceeds both the current one and the server's `last_seen_boot`."""
        self.identity.boot = max(self.identity.boot, last_seen_boot) + 1
        self._write_record("identity", self.identity)

    def rename_identity(self, invite: Invite, name: str) -> None:
        """Replace the pending enrollment request with one for `name`. The signing key is kept."""
        identity = self.identity
        renamed = _create_identity(invite, name, identity.signing_secret)
        identity.name = name
        identity.key = renamed.key
        identity.enrollment_request = renamed.enrollment_request
        self._write_record("identity", identity)

    def mark_enrolled(self) -> None:
        """Record that the server has accepted the enrollment request."""
        self.identity.enrollment_request = b""
        self._write_record("identity", self.identity)

    def write_outbox(self, entry: OutboxEntry) -> None:
        """Commit `entry` with one write. After a crash, the next start writes its files again."""
        stored = checksums.encode_with_checksum(entry)
        self.disk.write("outbox", stored, private=True)
        # Retraining cannot replace the state of an update that the server has accepted. An entry with files
        # gets no copy, because an outdated one could roll back a privacy record.
        if entry.algorithm_state and not entry.files:
            self.disk.remove(OUTBOX_COPY_FILE)
            self.disk.append(OUTBOX_COPY_FILE, *stored)
        self._write_task_files(entry)
        self.outbox = entry

    def clear_outbox(self, accepted: bool) -> None:
        """Remove the outbox entry, and first store its algorithm state if `accepted`.

        After a crash between the two writes both are repeated, because the server repeats its receipt.
        """
        assert self.outbox
        if accepted and self.outbox.algorithm_state:
            self._write_algorithm_state(AlgorithmState(self.outbox.run_id, self.outbox.algorithm_state))
        if self.outbox.algorithm_state:
            self.disk.remove(OUTBOX_COPY_FILE)
        self.disk.remove("outbox")
        self.outbox = None

    def read_algorithm_state(self, run_id: bytes) -> Bytes:
        """Return the algorithm state of the run `run_id`, or no bytes if none is stored.

        A large one stays in its mapped file, and takes no memory until it is read.
        """
        state = _read_record(self.disk, get_run_file_name(run_id, "memory"), _AlgorithmStateView)
        if not state:
            return b""
        is_mapped = len(state.arrays) >= _MIN_MAPPED_STATE_BYTES and release_mapped_pages([state.arrays])
        return state.arrays if is_mapped else bytes(state.arrays)

    def read_task_files(self, run_id: bytes, task_kind: TaskKind) -> dict[str, bytes]:
        """Return the files from earlier tasks that a task of `task_kind` in `run_id` needs, keyed by name."""
        files = {}
        if task_kind in ("train", *SECURE_AGGREGATION_PHASES):
            files[MEMBERSHIP_FILE] = bytes(
                _read_verified(self.disk, get_run_file_name(run_id, MEMBERSHIP_FILE)) or b""
            )
        if task_kind in ("keys", "mask"):
            files[ADDEND_FILE] = bytes(
                _read_verified(self.disk, get_run_file_name(run_id, ADDEND_FILE)) or b""
            )
        if task_kind in ("train", "mask", "statistics", "count", "evaluate"):
            files |= self._read_budget_records()
        return files

    def read_blob(self, name: str, expected: Blob) -> bytes | None:
        """Return the stored blob `name` if its digest and size match `expected`, or else None."""
        stored = self.disk.read(name)
        if len(stored) != expected.size:
            return None
        data = bytes(stored)
        return data if describe_blob(data) == expected else None

    def _write_algorithm_state(self, state: AlgorithmState) -> None:
        self._write_record(get_run_file_name(state.run_id, "memory"), state)

    def _write_task_files(self, entry: OutboxEntry) -> None:
        """Write the files of `entry` with checksums, and list each new budget record in the identity."""
        for name, data in entry.files.items():
            if not name.startswith(BUDGET_FILE_PREFIX):
                file_name = get_run_file_name(entry.run_id, name)
                self.disk.write(file_name, checksums.add_checksum(data), private=True)
                continue
            self._budget_disk.write(name, checksums.add_json_checksum(data), private=True)
            if name not in self.identity.budget_file_names:
                self.identity.budget_file_names.append(name)
                self._write_record("identity", self.identity)

    def _write_record(self, name: str, value: object) -> None:
        self.disk.write(name, checksums.encode_with_checksum(value), private=True)

    def _read_budget_records(self) -> dict[str, bytes]:
        """Verify and return the privacy records of all fleets, and add a checksum to those of version 1."""
        records = {}
        names = {name for name in self._budget_disk.list_files() if name.startswith(BUDGET_FILE_PREFIX)}
        if missing_names := set(self.identity.budget_file_names) - names:
            raise FedgeError(
                f"{format_path(self._budget_disk, min(missing_names))} is missing. {_BUDGET_HINT}"
            )
        for name in sorted(names):
            stored = bytes(self._budget_disk.read(name))
            try:
                if stored.startswith(b'{"unit":'):
                    _validate_version_1_record(stored)
                    stored = checksums.add_json_checksum(stored)
                    self._budget_disk.write(name, stored, private=True)
                records[name] = checksums.verify_json_checksum(stored)
            except (ValueError, msgspec.DecodeError) as error:
                raise _make_corruption_error(self._budget_disk, name, error, _BUDGET_HINT) from None
        return records

    def _recover_outbox(self) -> None:
        """Replace a damaged outbox by its copy, or else discard it."""
        with suppress(FedgeError):
            self.outbox = _read_record(self.disk, OUTBOX_COPY_FILE, OutboxEntry)
        if self.outbox:
            log.warning("%s is damaged, so its copy is used.", format_path(self.disk, "outbox"))
        else:
            self._discard_outbox()

    def _discard_outbox(self) -> None:
        """Delete the outbox. This loses no privacy record, since those are stored before anything is sent."""
        log.warning(
            "%s is damaged or incomplete, so its update is discarded.", format_path(self.disk, "outbox")
        )
        self.disk.remove("outbox")

    def _migrate_version_1(self) -> None:
        """Add checksums. The identity is written last, so a crash repeats the migration."""
        for name in ("outbox", "memory", MEMBERSHIP_FILE, ADDEND_FILE):
            data = bytes(self.disk.read(name))
            if name not in self.disk.list_files() or data.startswith(checksums.BINARY_PREFIX):
                continue
            if name == "outbox" and not self._is_version_1_outbox_consistent(data):
                self._discard_outbox()
            else:
                self.disk.write(name, checksums.add_checksum(data), private=True)

    def _migrate_version_2(self) -> None:
        """Move the only run's files to names with its id. A crash repeats the migration."""
        disk = self.disk
        state = _read_record(disk, "memory", AlgorithmState)
        try:
            run_id = msgspec.msgpack.decode(disk.read("job"), type=_StoredJob).run_id
        except (ValueError, msgspec.DecodeError):  # The job is downloaded again.
            run_id = state.run_id if state else b""
        for name in filter(disk.list_files().__contains__, _VERSION_2_RUN_FILES):
            disk.write(get_run_file_name(run_id, name), disk.read(name), private=True)
            disk.remove(name)
        if state:
            self._write_algorithm_state(state)
            disk.remove("memory")

    def _is_version_1_outbox_consistent(self, data: bytes) -> bool:
        """Compare the outbox's files with the stored ones. One that differs is corrupt or unsent."""
        try:
            files = msgspec.msgpack.decode(data, type=OutboxEntry).files
        except (ValueError, msgspec.DecodeError):
            return False
        records = self._read_budget_records()
        return all(records.get(name, self.disk.read(name)) == content for name, content in files.items())


class _StoredJob(msgspec.Struct):
    """The part of a job's blob that names its run."""

    run_id: Digest = msgspec.field(name="run")


class _Version1Record(msgspec.Struct):
    """A privacy budget record from before checksums were added."""

    unit: str
    rounds: int
    examples: int
    releases: list[tuple[float, float, int]]  # Noise multiplier, sampling rate and count.


def _validate_version_1_record(data: bytes) -> None:
    """Raise ValueError if the record's release count is inconsistent with its round count."""
    record = msgspec.json.decode(data, type=_Version1Record)
    release_count = sum(count for _, _, count in record.releases)
    if release_count < record.rounds or (record.unit == "device" and release_count != record.rounds):
        raise ValueError(f"it has {release_count} releases for {record.rounds} rounds")


def _get_backup_name(invite_digest: bytes) -> str:
    return f"identity-{invite_digest[:8].hex()}"


def _make_corruption_error(
    disk: Disk, name: str, cause: Exception, hint: str = "Restore it from a backup, or delete it."
) -> FedgeError:
    return FedgeError(f"{format_path(disk, name)} is damaged ({cause}). {hint}")


def _read_identity(disk: Disk, name: str) -> Identity | None:
    """Return the identity in the file `name`, or None if it does not exist."""
    if name not in disk.list_files():
        return None
    stored = bytes(disk.read(name))
    has_checksum = stored.startswith(checksums.BINARY_PREFIX)
    try:
        data = checksums.verify_checksum(stored) if has_checksum else stored
        identity = msgspec.msgpack.decode(data, type=Identity)
        if not has_checksum and identity.version != 1:
            raise ValueError("it has no checksum")
    except (ValueError, msgspec.DecodeError) as error:
        raise _make_corruption_error(disk, name, error, _IDENTITY_HINT) from None
    if identity.version > STATE_VERSION:
        raise FedgeError(f"The device's state is of version {identity.version}. Upgrade fedge to read it.")
    return identity


def _read_verified(disk: Disk, name: str) -> memoryview | None:
    """Return a file's content without its checksum, or None if the file does not exist."""
    stored = disk.read(name)
    try:
        return checksums.view_verified_content(stored) if stored or name in disk.list_files() else None
    except ValueError as error:
        raise _make_corruption_error(disk, name, error) from None


def _read_record(disk: Disk, name: str, record_type: type[T]) -> T | None:
    """Return the decoded file `name`, or None if it does not exist."""
    data = _read_verified(disk, name)
    try:
        return None if data is None else msgspec.msgpack.decode(data, type=record_type)
    except msgspec.DecodeError as error:
        raise _make_corruption_error(disk, name, error) from None


def generate_device_name(invite: Invite) -> str:
    """Return the name in `invite`, with a random suffix if the invite is shared."""
    return f"{invite.name}-{os.urandom(4).hex()}" if invite.shared else invite.name


def _create_identity(invite: Invite, name: str = "", signing_secret: bytes = b"") -> Identity:
    name = name or generate_device_name(invite)
    signing_secret = signing_secret or os.urandom(32)
    request = EnrollmentRequest(name, invite.secret, _core.get_signing_public_key(signing_secret))
    sealed_request, key = envelope.seal_enrollment_request(invite.sealing_key, request)
    return Identity(name, _core.compute_digest(invite.secret), signing_secret, key, sealed_request)
