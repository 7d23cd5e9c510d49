"""The tracker that writes TensorBoard's event files."""

import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.summary import Writer

from broker_server.trackers.tracker import RunIdentity, RunState, Scalar
from fedge.storage import write_atomically

# It only saves reading the event files, which is what happens if it is missing or damaged.
PROGRESS_FILE = "fedge-progress.json"


class TensorBoardTracker:
    """Writes each run to `destination`/NAME/ID."""

    def __init__(self, destination: str) -> None:
        self._directory = Path(destination).expanduser()

    def open_run(self, run: RunIdentity) -> "_TensorBoardRun":
        return _TensorBoardRun(self._directory / run.name / run.id[:8])


class _TensorBoardRun:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._writer: Writer | None = None
        try:
            progress = msgspec.json.decode((directory / PROGRESS_FILE).read_bytes(), type=tuple[int, float])
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            progress = 0, time.time()
        self.complete_round, self._started_at = progress

    def read_last_steps(self) -> dict[str, int]:
        last_steps: dict[str, int] = {}
        for path in self._directory.glob("*tfevents*"):
            for event in LegacyEventFileLoader(str(path)).Load():
                for value in event.summary.value:
                    last_steps[value.tag] = max(event.step, last_steps.get(value.tag, 0))
        return last_steps

    def write_scalars(self, scalars: Sequence[Scalar], complete_round: int) -> None:
        self._writer = self._writer or Writer(str(self._directory))
        for key, value, step, elapsed_seconds in scalars:
            self._writer.add_scalar(key, value, step, wall_time=self._started_at + elapsed_seconds)
        self._writer.flush()
        write_atomically(
            self._directory / PROGRESS_FILE, msgspec.json.encode((complete_round, self._started_at))
        )
        self.complete_round = complete_round

    def set_state(self, state: RunState) -> None:
        pass

    def close(self) -> None:
        if self._writer:
            self._writer.close()
