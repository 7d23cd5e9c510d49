"""The work items that the state machine gives to the task executor, and their outcomes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgspec

from edge_client.protocol.state_store import OutboxEntry
from edge_client.protocol.time_limit import TrainingTimeLimit
from fedge.protocol.envelope import parse_message
from fedge.protocol.fields import compact_number
from fedge.protocol.messages import FinishRequest, Task, TaskResult
from fedge.protocol.reasons import ReasonCode
from fedge.published import Published
from fedge.storage import Bytes, pack_arrays

PREPARATION_RETRY_INTERVAL_SECONDS = 10.0  # A device that cannot train reads its data again this often.
_EMPTY_ARCHIVE = b"PK\x05\x06" + bytes(18)  # An .npz file without arrays.


@dataclass(frozen=True)
class WorkItem:
    """A task with all of its inputs, so that executing it needs no access to the state store."""

    task: Task
    device: str  # The device's name.
    blobs: dict[str, bytes]
    model: Published | None = None
    algorithm_state: Bytes = b""  # A large one is a mapped file.
    files: dict[str, bytes] = field(default_factory=dict, repr=False)  # Stored by earlier tasks.
    signing_secret: bytes = field(default=b"", repr=False)
    time_limit: TrainingTimeLimit = field(default_factory=TrainingTimeLimit, repr=False, compare=False)
    # The executor appends the text of a task's failure, which its outbox entry does not contain.
    error_messages: list[str] = field(default_factory=list, repr=False, compare=False)
    open_run_ids: Sequence[bytes] = ()  # The executor may free whatever it holds for any other run.


@dataclass(frozen=True)
class LimitTraining:
    """An action for the driver: apply `request` to the time limit of the running `work`."""

    work: WorkItem
    request: FinishRequest


@dataclass(frozen=True)
class PreparationResult:
    """Whether the device can work on a job, and with how many examples."""

    tensor_sizes: tuple[int, ...] = ()  # Those of the published model. Empty if the job is unreadable.
    example_count: int = 0
    reason_code: ReasonCode = ReasonCode.NONE  # Sent to the server.
    error: str = ""  # Shown only to the device's owner.
    retry_interval_seconds: float = PREPARATION_RETRY_INTERVAL_SECONDS


@dataclass(frozen=True)
class ExportResult:
    """The final model in ONNX format, or the reason why `onnx` is empty."""

    onnx: bytes
    missing_reason: str = "it has no ONNX form"


# None means that the work was cancelled.
WorkOutcome: TypeAlias = PreparationResult | OutboxEntry | ExportResult | None


def pack_algorithm_state(state: Mapping[str, Any], stored_state: Bytes) -> bytes:
    """Return the `algorithm_state` of a result that replaces `stored_state` with `state`.

    No bytes would keep `stored_state`, so a state that has become empty is an archive without arrays.
    """
    if state or not stored_state or stored_state == _EMPTY_ARCHIVE:
        return pack_arrays(state)
    return _EMPTY_ARCHIVE


def build_result(
    task: Task,
    payload: bytes | memoryview,
    example_count: int = 1,
    scalars: Mapping[str, float] = {},
    algorithm_state: bytes = b"",
    files: Mapping[str, bytes] = {},
) -> OutboxEntry:
    """Return the outbox entry that answers `task`. `algorithm_state` and `files` stay on the device."""
    compact_scalars = {name: compact_number(value) for name, value in scalars.items()}
    result = TaskResult(task.run_id, task.stage, example_count, memoryview(payload), compact_scalars)
    return OutboxEntry(task.run_id, task.stage, msgspec.msgpack.encode(result), algorithm_state, dict(files))


def build_failure(task: Task, code: ReasonCode, files: Mapping[str, bytes] = {}) -> OutboxEntry:
    """Return the outbox entry that reports `task` as failed with `code`. `files` stay on the device."""
    result = TaskResult(task.run_id, task.stage, 0, memoryview(b""), failure=code)
    return OutboxEntry(task.run_id, task.stage, msgspec.msgpack.encode(result), files=dict(files))


def remove_free_text(entry: OutboxEntry) -> OutboxEntry | None:
    """Return `entry` with a reason code in place of the failure text that release 0.1.0 stored."""
    try:
        result = parse_message(entry.update, TaskResult)
    except ValueError:
        return None  # A malformed update could contain anything, and the server would refuse it.
    if not result.failure:
        return entry
    return msgspec.structs.replace(entry, update=msgspec.msgpack.encode(result))
