"""The layout and locking of a device's `--state` directory."""

from contextlib import AbstractContextManager
from pathlib import Path

from fedge.protocol.invite import Invite
from fedge.storage import lock_directory


def get_fleet_directory(state_directory: Path, invite: Invite) -> Path:
    """Return the subdirectory for `invite`, so that joining another fleet overwrites no keys."""
    return state_directory / f"{invite.name}@{invite.fleet}"


def lock_fleet_directory(directory: Path) -> AbstractContextManager[None]:
    """Lock `directory` against other processes. Raise FedgeError on entry if it is already locked."""
    message = f"Another fedge-client is using {directory}. Give each device its own --state."
    return lock_directory(directory, message)
