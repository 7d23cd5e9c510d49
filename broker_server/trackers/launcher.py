"""Starts and ends the trackers' processes."""

import argparse
import logging
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from fedge.optional_dependencies import require_extra

# A tracker's process that gets no response ends much earlier. This limits one that makes slow progress.
FLUSH_TIMEOUT_SECONDS = 120.0
INTERRUPTED_FLUSH_TIMEOUT_SECONDS = 3.0

log = logging.getLogger(__name__)


class TrackerOptions(NamedTuple):
    """The destination of each tracker. A field's name is that of the tracker's option, module and extra."""

    tensorboard: str | Path | None = None
    mlflow: str | Path | None = None

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        """Add an option for each field to `parser`."""
        group = parser.add_argument_group("trackers")
        group.add_argument("--tensorboard", metavar="DIR", help="write each round's metrics for TensorBoard")
        group.add_argument(
            "--mlflow", metavar="URI", help="send each round's metrics to this MLflow server or directory"
        )


@contextmanager
def run_trackers(home: Path, options: TrackerOptions) -> Iterator[None]:
    """Track the runs in `home` during the block, and then flush. Raise FedgeError if a library is missing."""
    destinations = {kind: str(destination) for kind, destination in options._asdict().items() if destination}
    for kind in destinations:
        with require_extra(kind, f"--{kind}"):
            if not find_spec(kind):
                raise ModuleNotFoundError(name=kind)
    processes = {
        kind: subprocess.Popen(
            [sys.executable, "-P", "-m", __package__, kind, destination, home],
            stdin=subprocess.PIPE,  # It closes even if this process is killed.
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not prevent the flush.
        )
        for kind, destination in destinations.items()
    }
    timeout_seconds = INTERRUPTED_FLUSH_TIMEOUT_SECONDS
    try:
        yield
        timeout_seconds = FLUSH_TIMEOUT_SECONDS
    finally:
        for process in processes.values():
            assert process.stdin
            process.stdin.close()
        for kind, process in processes.items():
            try:
                process.wait(timeout_seconds)
            except subprocess.TimeoutExpired:
                pass
            finally:
                process.kill()
            if process.wait():
                log.warning("--%s may lack the last rounds. metrics.jsonl has all of them.", kind)
