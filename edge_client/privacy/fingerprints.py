"""Fingerprints of devices' signing keys, which a policy lists in `peers`."""

from pathlib import Path

from edge_client.protocol.state_directory import get_fleet_directory, lock_fleet_directory
from edge_client.protocol.state_store import DeviceStateStore, load_identity
from fedge import _core
from fedge.protocol.invite import Invite
from fedge.storage import DirectoryDisk

FINGERPRINT_HEX_DIGITS = 32


def compute_fingerprint(public_key: bytes) -> str:
    """Return the truncated hexadecimal digest of `public_key`."""
    return _core.compute_digest(public_key).hex()[:FINGERPRINT_HEX_DIGITS]


def get_fingerprints(state_directory: Path, invite: Invite | None) -> dict[str, str]:
    """Return the fingerprint for `invite`, or all in `state_directory`, keyed by subdirectory name.

    The keys for `invite` are created if they do not exist, so that peers can pin them before any job.
    """
    if invite:
        directory = get_fleet_directory(state_directory, invite)
        if not load_identity(DirectoryDisk(directory), invite):
            with lock_fleet_directory(directory):
                DeviceStateStore(DirectoryDisk(directory), invite)
        directories = [directory]
    else:
        directories = sorted(path.parent for path in state_directory.glob("*/identity"))
    fingerprints = {}
    for directory in directories:
        identity = load_identity(DirectoryDisk(directory), invite)
        if identity:
            public_key = _core.get_signing_public_key(identity.signing_secret)
            fingerprints[directory.name] = compute_fingerprint(public_key)
    return fingerprints
