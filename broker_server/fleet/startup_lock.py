"""The lock that `fedge serve` holds until it has recorded its endpoint, and that `fedge invite` waits for.

It is a lock on the home directory itself, so it leaves no file, and ends with its process.
"""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

POLL_INTERVAL_SECONDS = 0.02

log = logging.getLogger(__name__)


@contextmanager
def hold_startup_lock(home_path: Path) -> Iterator[None]:
    """Mark a server as starting in `home_path`. A new directory that is still empty afterwards is removed."""
    is_new = not home_path.exists()
    home_path.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(home_path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)
        if is_new:
            with suppress(OSError):
                home_path.rmdir()


def wait_for_starting_server(home_path: Path, grace_seconds: float) -> None:
    """Block while a server is starting in `home_path`, after waiting up to `grace_seconds` for one."""
    deadline = time.monotonic() + grace_seconds
    while not _is_server_starting(home_path):
        if time.monotonic() >= deadline:
            return
        time.sleep(POLL_INTERVAL_SECONDS)
    log.info("Waiting for the server that is starting in %s.", home_path)
    while _is_server_starting(home_path):
        time.sleep(POLL_INTERVAL_SECONDS)


def _is_server_starting(home_path: Path) -> bool:
    descriptor = os.open(home_path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
