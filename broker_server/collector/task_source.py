"""The interface of whatever has tasks for devices: an open run, or a deployment."""

from collections.abc import Collection
from typing import Protocol

from broker_server.collector.sessions import Session
from fedge.protocol.messages import Response


class TaskSource(Protocol):
    """Offers tasks to devices. `TaskScheduler` decides which source each device serves next."""

    def get_run_ids(self, session: Session) -> Collection[bytes]:
        """Return the runs whose state the device must keep for this source, if it uses the device."""

    def handle_check_in(self, session: Session, now: float) -> None:
        """Process `session.check_in`, which has arrived at `now`."""

    def has_task(self, session: Session) -> bool:
        """Return whether `build_task` has a task for the device."""

    def build_task(self, session: Session, is_push: bool) -> Response:
        """Return the device's task. It is sent repeatedly, until `has_task` is false."""

    def find_blob(self, session: Session, digest: bytes, now: float) -> bytes | None:
        """Return the blob with `digest` that a task of the device has named, or None if there is none."""

    def is_done(self, session: Session) -> bool:
        """Return whether this source will have no further task for the device."""
