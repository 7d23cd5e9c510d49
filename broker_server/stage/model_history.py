"""The published model with its recent deltas, from which each device gets its smallest download."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

from fedge.model.layout import MIN_LARGE_MODEL_SIZE, Vector
from fedge.model.pages import release_free_memory
from fedge.protocol.chunking import describe_blob
from fedge.protocol.messages import ModelDelta
from fedge.published import Published, combine

MAX_DELTA_COUNT = 1024
# Beyond this many, deltas are kept only while they are smaller together than the snapshot.
_RECENT_DELTA_COUNT = 64
# The recent deltas may take twice the size of a float32 model, plus a minimum for small models.
_MAX_BYTES_PER_WEIGHT = 8
_MIN_CAPACITY_BYTES = 65_536


@dataclass(frozen=True)
class _UnloadedDelta:
    """A delta that `bytes()` reads from the run's database."""

    size: int
    read: Callable[[], bytes]

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        return self.read()

    def __reduce__(self) -> tuple[object, ...]:
        return bytes, (self.read(),)


class HistoryEntry(NamedTuple):
    """The delta from one version of the published model to the next."""

    stage: int
    base_digest: bytes  # Empty for the first version, whose delta is a compact snapshot.
    delta: bytes  # After `unload_deltas`, this may only have a length and convert to bytes.


class ModelHistory:
    """One version of the published model, and the deltas that lead to it."""

    deltas: Sequence[HistoryEntry]

    def __init__(
        self,
        model: Published,
        tensor_sizes: Sequence[int],
        deltas: Sequence[HistoryEntry] = (),
        snapshot: bytes = b"",
    ) -> None:
        """`snapshot` is that of `model`, if the caller has it."""
        self._model: Published | None = model
        self.digest = model.digest
        self.snapshot = snapshot or model.snapshot()  # The encoding of the whole model.
        self.tensor_sizes = tensor_sizes
        self._is_large = sum(tensor_sizes) >= MIN_LARGE_MODEL_SIZE
        self._set_deltas(deltas)

    @classmethod
    def from_snapshot(
        cls, snapshot: bytes, tensor_sizes: Sequence[int], deltas: Sequence[HistoryEntry]
    ) -> "ModelHistory":
        """Return the history that `deltas` and `snapshot` store. Raise ValueError if that is corrupted."""
        history = cls(Published.load(snapshot, tensor_sizes), tensor_sizes, deltas, snapshot)
        history.unload_model()
        return history

    def __reduce__(self) -> tuple[object, ...]:
        """Serialize the model as its snapshot, for the workers of a cluster."""
        return ModelHistory.from_snapshot, (self.snapshot, self.tensor_sizes, self.deltas)

    @property
    def model(self) -> Published:
        """The published model. After `unload_model`, each access may decode it again."""
        return self._model or Published.load(self.snapshot, self.tensor_sizes)

    def round_toward(self, weights: Vector, step: float, seed: int) -> tuple[Published, bytes]:
        """Return `model.toward(weights, step, seed)`, without a second version of an unloaded model."""
        if self._model:
            return self._model.toward(weights, step, seed)
        return Published.load_toward(self.snapshot, self.tensor_sizes, weights, step, seed)

    def unload_model(self) -> None:
        """Keep only the snapshot of a large model, which is all that downloads need."""
        if self._is_large:
            self._model = None
            release_free_memory()

    def unload_deltas(self, read_delta: Callable[[int], bytes]) -> None:
        """Keep only the last delta of a large model. `read_delta(stage)` returns an earlier one."""
        if self._is_large:
            deltas = list(self.deltas)
            for index, entry in enumerate(deltas[:-1]):
                unloaded = _UnloadedDelta(len(entry.delta), partial(read_delta, entry.stage))
                deltas[index] = entry._replace(delta=cast(bytes, unloaded))
            self.deltas = deltas

    def load_deltas(self) -> "ModelHistory":
        """Return a copy of this history that does not need the `read_delta` of `unload_deltas`."""
        return self.with_deltas([entry._replace(delta=bytes(entry.delta)) for entry in self.deltas])

    def with_deltas(self, deltas: Sequence[HistoryEntry]) -> "ModelHistory":
        """Return a history of the same model that holds `deltas`."""
        history = object.__new__(ModelHistory)
        vars(history).update(vars(self))
        history._set_deltas(deltas)
        return history

    def advance_to(self, model: Published, delta: bytes, stage: int) -> "ModelHistory":
        """Return the history after `stage`, in which `delta` has led to `model`."""
        self._trim_heap()  # Encoding frees several buffers of the size of its result.
        snapshot = model.snapshot()
        self._trim_heap()
        deltas = [*self.deltas, HistoryEntry(stage, self.digest, delta)][-MAX_DELTA_COUNT:]
        capacity_bytes = _MAX_BYTES_PER_WEIGHT * sum(self.tensor_sizes) + _MIN_CAPACITY_BYTES
        total_bytes = sum(len(entry.delta) for entry in deltas)
        while total_bytes > (capacity_bytes if len(deltas) <= _RECENT_DELTA_COUNT else len(snapshot)):
            total_bytes -= len(deltas.pop(0).delta)
        return ModelHistory(model, self.tensor_sizes, deltas, snapshot)

    def get_delta(self, model_digest: bytes) -> tuple[ModelDelta, bytes]:
        """Return the descriptor and the blob that update a device whose model has `model_digest`.

        The blob is a combined delta, or the snapshot if that is smaller or the device's model is unknown.
        """
        digest = self.digest
        if model_digest == digest:
            return ModelDelta(digest), b""
        base_digest = model_digest if model_digest in self._index_by_base else b""
        if base_digest not in self._downloads_by_base:
            self._downloads_by_base[base_digest] = self._build_download(base_digest)
        return self._downloads_by_base[base_digest]

    def _trim_heap(self) -> None:
        if self._is_large:
            release_free_memory()

    def _set_deltas(self, deltas: Sequence[HistoryEntry]) -> None:
        self.deltas: Sequence[HistoryEntry] = deltas  # The oldest is first, and the last leads to `model`.
        self._index_by_base = {entry.base_digest: index for index, entry in enumerate(deltas)}
        self._downloads_by_base: dict[bytes, tuple[ModelDelta, bytes]] = {}
        self._combined_by_first_index: dict[int, bytes] = {}

    def _build_download(self, base_digest: bytes) -> tuple[ModelDelta, bytes]:
        if base_digest in self._index_by_base:
            blob = self._combine_deltas(self._index_by_base[base_digest])
            if len(blob) < len(self.snapshot):
                return ModelDelta(self.digest, base_digest, describe_blob(blob)), blob
        if base_digest:
            return self.get_delta(b"")
        return ModelDelta(self.digest, b"", describe_blob(self.snapshot)), self.snapshot

    def _combine_deltas(self, first_index: int) -> bytes:
        """Return the deltas from `first_index` on as one delta, reusing any cached combination after it."""
        cache = self._combined_by_first_index
        cached_index = min((index for index in cache if index > first_index), default=len(self.deltas))
        parts = [bytes(entry.delta) for entry in self.deltas[first_index:cached_index]]
        if cached_index in cache:
            parts.append(cache[cached_index])
        cache[first_index] = combine(parts, self.tensor_sizes) if len(parts) > 1 else parts[0]
        return cache[first_index]
