"""A device's copy of a run's published model."""

from collections.abc import Sequence
from contextlib import suppress

from fedge.model.layout import MIN_LARGE_MODEL_SIZE
from fedge.model.pages import release_free_memory
from fedge.protocol.fields import shorten_digest
from fedge.protocol.messages import ModelDelta
from fedge.published import Published
from fedge.storage import Disk, RecordLog

MAX_MODEL_LOG_RECORDS = 32  # A longer log is compacted into one snapshot.


class ModelCache:
    """The published model, stored as a snapshot and later deltas so that a round writes little."""

    def __init__(self, disk: Disk, tensor_sizes: Sequence[int]) -> None:
        self._log = RecordLog(disk, "model")
        self._tensor_sizes = tensor_sizes
        self.model: Published | None = None
        if records := self._log.read_records():
            with suppress(ValueError):  # The log belongs to another job.
                model = Published.load(records[0], tensor_sizes)
                for delta_data in records[1:]:
                    model = model.apply(delta_data)
                self.model = model

    @property
    def digest(self) -> bytes:
        """The digest of the cached model, or no bytes if there is none."""
        return self.model.digest if self.model else b""

    def apply_delta(self, delta: ModelDelta, data: bytes) -> None:
        """Apply `data`, the content of `delta`. Raise ValueError if the result has another digest."""
        if sum(self._tensor_sizes) >= MIN_LARGE_MODEL_SIZE:
            release_free_memory()  # Two versions exist at once, beside what the last upload left in the heap.
        if self.model and delta.base:
            model = self.model.apply(data)
        else:
            model = Published.load(data, self._tensor_sizes)
        if shorten_digest(model.digest) != shorten_digest(delta.digest):
            raise ValueError("the model does not match its digest")
        self.model = model
        if not delta.base or len(self._log) > MAX_MODEL_LOG_RECORDS:
            self._log.clear()
            data = model.snapshot() if delta.base else data
        self._log.append(data)

    def clear(self) -> None:
        """Delete the cached model."""
        self.model = None
        self._log.clear()
