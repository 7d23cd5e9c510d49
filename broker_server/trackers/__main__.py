"""The process of one tracker. It flushes and exits when its standard input closes."""

import fcntl
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from broker_server.trackers.synchronizer import Synchronizer
from broker_server.trackers.tracker import Tracker
from fedge.protocol.fields import sanitize_text

POLL_INTERVAL_SECONDS = 1.0
RETRY_INTERVAL_SECONDS = 10.0
WARNING_INTERVAL_SECONDS = 600.0
STALL_TIMEOUT_SECONDS = 10.0  # The flush ends if the tracker has not responded for this long.
_MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # A retry must first ask what has been stored.
}


def _load_tracker_class(kind: str) -> Callable[[str], Tracker]:
    if kind == "tensorboard":
        from broker_server.trackers.tensorboard_tracker import TensorBoardTracker

        return TensorBoardTracker
    os.environ |= _MLFLOW_ENVIRONMENT
    from broker_server.trackers.mlflow_tracker import MlflowTracker

    return MlflowTracker


def _exit_on_stalled_flush(is_stopping: threading.Event, has_progress: threading.Event) -> None:
    """Set `is_stopping` at the end of standard input, and then exit as soon as progress stalls."""
    os.read(sys.stdin.fileno(), 1)
    is_stopping.set()
    while has_progress.wait(STALL_TIMEOUT_SECONDS):
        has_progress.clear()
    os._exit(1)


def main(kind: str, destination: str, home: str) -> int:
    """Synchronize the runs in `home` with `destination`. Return 0 if the last attempt has succeeded."""
    tracker_class = _load_tracker_class(kind)
    is_stopping = threading.Event()
    has_progress = threading.Event()
    threading.Thread(target=_exit_on_stalled_flush, args=(is_stopping, has_progress), daemon=True).start()
    synchronizer = None
    next_warning_at = 0.0
    with (Path(home) / f".{kind}.lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # A killed server's tracker may still be flushing.
        while True:
            is_final = is_stopping.is_set()
            try:
                synchronizer = synchronizer or Synchronizer(
                    Path(home), tracker_class(destination), has_progress.set
                )
                errors = list(synchronizer.synchronize_runs(is_final))
            except Exception as error:
                errors = [error]
            if errors and time.monotonic() >= next_warning_at:
                next_warning_at = time.monotonic() + WARNING_INTERVAL_SECONDS
                print(
                    f"--{kind} failed, which does not affect runs: {sanitize_text(errors[0])}",
                    file=sys.stderr,
                )
            if is_final:
                return int(bool(errors))
            is_stopping.wait(RETRY_INTERVAL_SECONDS if errors else POLL_INTERVAL_SECONDS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
