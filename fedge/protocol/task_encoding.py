"""Conversion between a `Task` and its wire form, which omits what the device has or can compute."""

import msgspec

from fedge import _core
from fedge.protocol.fields import shorten_digest
from fedge.protocol.limits import MAX_DEVICE_RUNS
from fedge.protocol.messages import TASK_KINDS, ModelDelta, Task, TaskInputs, TaskMessage

_NO_MODEL = ModelDelta(b"")


def compute_inputs_id(inputs: TaskInputs) -> bytes:
    """Return the identifier by which later tasks refer to `inputs`."""
    return shorten_digest(_core.compute_digest(msgspec.msgpack.encode(inputs)))


def encode_task(task: Task, inputs_id: bytes | None) -> TaskMessage:
    """Return the wire form of `task`. `inputs_id`, if given, replaces its run id and blob descriptors."""
    delta = task.model or _NO_MODEL
    return TaskMessage(
        TASK_KINDS.index(task.kind),
        inputs_id or TaskInputs(task.run_id, task.blobs),
        task.stage,
        task.round,
        task.tolerance_percent,
        shorten_digest(delta.digest),
        shorten_digest(delta.base),
        delta.data,
        task.phase_payload,
        task.stage - task.oldest_stage,
        None if delta.data else delta.blob,
        privacy=task.privacy,
    )


class TaskDecoder:
    """Restores tasks from their wire form. It keeps the parts that the server sends only once."""

    def __init__(self) -> None:
        self._inputs_by_id: dict[bytes, TaskInputs] = {}  # The last of each run, the most recent last.
        self._inline_delta = _NO_MODEL

    def decode_task(self, message: TaskMessage) -> Task | None:
        """Return the task in `message`, or None if that refers to inputs that never arrived.

        The digests of the task's model are shortened.
        """
        inputs: TaskInputs | None
        if isinstance(message.inputs, TaskInputs):
            inputs = message.inputs
            others = [item for item in self._inputs_by_id.items() if item[1].run_id != inputs.run_id]
            self._inputs_by_id = dict([*others[-MAX_DEVICE_RUNS:], (compute_inputs_id(inputs), inputs)])
        elif not (inputs := self._inputs_by_id.get(message.inputs)):
            return None
        return Task(
            TASK_KINDS[message.kind_index],
            inputs.run_id,
            message.stage,
            message.round,
            inputs.blobs,
            self._decode_delta(message) if message.model_id else None,
            message.stage - message.max_staleness,
            message.phase_payload,
            message.tolerance_percent,
            message.privacy,
        )

    def release_inline_delta(self) -> None:
        """Free the data of the last inline delta, once it has been applied."""
        self._inline_delta = _NO_MODEL

    def _decode_delta(self, message: TaskMessage) -> ModelDelta:
        """Return the delta in `message`, with its data if this or an earlier task had that inline."""
        if message.delta_data:
            self._inline_delta = ModelDelta(message.model_id, message.base_id, None, message.delta_data)
        if (self._inline_delta.digest, self._inline_delta.base) == (message.model_id, message.base_id):
            return self._inline_delta
        return ModelDelta(message.model_id, message.base_id, message.delta_blob)
