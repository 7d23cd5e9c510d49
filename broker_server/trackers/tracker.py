"""The interface of a tracker, and the values that it gets."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

RunState: TypeAlias = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]  # These are MLflow's names.

MAX_TRACKED_CLASSES = 50  # Each class is three series.
_INVALID_KEY_CHARACTERS = re.compile(r"[^A-Za-z0-9_.-]")


class RunIdentity(NamedTuple):
    """A run. Its `id` is the same after a resume, and differs for a new run of the same `name`."""

    name: str
    id: str
    settings: dict[str, Any]


class Scalar(NamedTuple):
    """The value of one metric in the round `step`."""

    key: str
    value: float
    step: int
    elapsed_seconds: float  # The sum of the durations of the run's rounds up to this one.


class TrackedRun(Protocol):
    """A run in a tracker's store."""

    complete_round: int  # The store has every scalar up to this round.

    def read_last_steps(self) -> dict[str, int]:
        """Return the last stored step of each key, which a crash may have left beyond `complete_round`."""

    def write_scalars(self, scalars: Sequence[Scalar], complete_round: int) -> None:
        """Store `scalars` in their order, and then `complete_round`."""

    def set_state(self, state: RunState) -> None:
        """Record the `state` of the run, if the store has such a concept."""

    def close(self) -> None:
        """Release the run's resources."""


class Tracker(Protocol):
    """A store of metrics. Its methods, and those of its runs, may raise any exception."""

    def open_run(self, run: RunIdentity) -> TrackedRun:
        """Return the stored form of `run`, which is created if it is new."""


def list_scalars(metrics: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield the key and the value of each number in a line of metrics.jsonl, and of each per-class result."""
    for name, value in metrics.items():
        key = _INVALID_KEY_CHARACTERS.sub("_", name)
        if _is_number(value) and name != "round":
            yield key, value
        elif isinstance(value, dict):
            for measure, values in value.items():
                if measure != "support" and len(values) <= MAX_TRACKED_CLASSES:
                    for index, class_value in enumerate(values):
                        if _is_number(class_value):
                            yield f"{key}_{measure}/{index}", class_value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
