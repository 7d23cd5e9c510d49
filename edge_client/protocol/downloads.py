"""Downloads of a task's blobs and model. A run has one download at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import msgspec

from edge_client.protocol.frozen_store import read_frozen_weights, write_frozen_weights
from edge_client.protocol.model_cache import ModelCache
from edge_client.protocol.run_files import RunDisk, get_run_file_name, list_stored_runs
from edge_client.protocol.state_store import DeviceStateStore
from edge_client.protocol.transfer_sizing import TransferSizer
from fedge.protocol.chunking import BlobAssembler, split_ranges
from fedge.protocol.fields import shorten_digest
from fedge.protocol.messages import Blob, Chunk, FetchRequest, ModelDelta, Task
from fedge.published import Published
from fedge.storage import Bytes, Disk, RecordLog


class _DownloadTarget(msgspec.Struct, frozen=True):
    """What is being downloaded. It is the first record of the download log."""

    name: str = msgspec.field(name="name")
    blob: Blob = msgspec.field(name="blob")
    delta: ModelDelta | None = msgspec.field(default=None, name="change")


class _ActiveDownload(NamedTuple):
    """A download in progress."""

    target: _DownloadTarget
    assembler: BlobAssembler


class Downloads:
    """Fetches and caches the task inputs of the run `run_id`.

    A download outlives the task that started it, or a slow link would never catch up with the rounds.
    """

    def __init__(
        self,
        store: DeviceStateStore,
        create_model_cache: Callable[[Disk, Sequence[int]], ModelCache],
        intern_blob: Callable[[bytes], bytes],
        sizer: TransferSizer,
        run_id: bytes,
    ) -> None:
        self._sizer = sizer
        self._store = store
        self.run_id = run_id
        self._disk = RunDisk(store.disk, run_id)
        self._download_log = RecordLog(self._disk, "download")
        self._create_model_cache = create_model_cache
        self._intern_blob = intern_blob
        self._model_cache: ModelCache | None = None
        self._tensor_sizes: Sequence[int] = ()
        self._blob_descriptors: dict[str, Blob] = {}
        self._blob_contents: dict[str, bytes] = {}
        self.checked_job: Blob | None = None  # The job that the device's data and policy are known to suit.
        self._active: _ActiveDownload | None = None
        self.pending_chunks: set[int] = set()  # Offsets in the last fetch request that have not arrived.

    @property
    def model_id(self) -> bytes:
        """The short digest of the cached model, or no bytes if there is none."""
        return shorten_digest(self._model_cache.digest) if self._model_cache else b""

    def set_tensor_sizes(self, tensor_sizes: Sequence[int]) -> None:
        """Open the model cache for `tensor_sizes`, and resume a download that a restart interrupted."""
        if tensor_sizes == self._tensor_sizes:
            return
        self._tensor_sizes = tensor_sizes
        self._model_cache = self._create_model_cache(self._disk, tensor_sizes) if tensor_sizes else None
        if not self._active and (records := self._download_log.read_records()):
            self._start_download(msgspec.msgpack.decode(records[0], type=_DownloadTarget))

    def add_chunk(self, chunk: Chunk) -> bool:
        """Store `chunk`, and return whether it is a new part of the active download."""
        if not self._active or not self._active.assembler.add_chunk(chunk):
            return False
        self.pending_chunks.discard(chunk.offset)
        if self._active.assembler.is_complete:  # A delayed chunk of another size may have completed it.
            self.pending_chunks = set()
        return True

    def cancel_download(self, digest: bytes) -> bool:
        """Discard the active download if its blob has `digest`, and return whether it did."""
        if not self._active or self._active.target.blob.digest != digest:
            return False
        self._active.assembler.discard()
        self._active = None
        self.pending_chunks = set()
        return True

    def get_next_fetch(self, task: Task | None) -> FetchRequest | None:
        """Return the request for the next missing chunks, or None if all inputs of `task` are present.

        Raise ValueError if the device must check in, so that the server learns what it has cached.
        """
        if self._active and self._active.assembler.is_complete:
            self._finish_download()
            if not task:
                raise ValueError("its round is over")
        if not self._active and task and (target := self._find_missing_input(task)):
            self._start_download(target)
        if not self._active:
            return None
        ranges = split_ranges(self._active.assembler.get_missing_ranges(), *self._sizer.download_window)
        self.pending_chunks = {start for start, _ in ranges}
        return FetchRequest(self._active.target.blob.digest, ranges, self._sizer.build_report())

    def get_task_inputs(self, task: Task) -> tuple[dict[str, bytes], Published | None]:
        """Return the blobs and the model of `task`, once `get_next_fetch` has returned None."""
        model = self._model_cache.model if self._model_cache and task.model else None
        names = [name for name, blob in task.blobs.items() if self._blob_descriptors.get(name) == blob]
        return {name: self._blob_contents[name] for name in names}, model

    def _find_missing_input(self, task: Task) -> _DownloadTarget | None:
        """Load stored blobs and apply an inline delta. Return the first input that is still missing."""
        for name, blob in task.blobs.items():
            if self._blob_descriptors.get(name) != blob:
                is_frozen = name == "frozen"
                data = read_frozen_weights(self._store, blob) if is_frozen else self._load_blob(name, blob)
                if data is not None:
                    self._cache_blob(name, blob, data)
                # Frozen weights are large, so the device first prepares without them.
                elif not is_frozen or task.kind != "prepare" or task.blobs["job"] == self.checked_job:
                    return _DownloadTarget(name, blob)
        delta = task.model
        if not delta or delta.digest == self.model_id:
            return None
        if delta.data:
            self._apply_delta(delta, delta.data)
            return None
        if not delta.blob or delta.base not in (b"", self.model_id):
            raise ValueError("the delta's base is not the cached model")
        if not self.model_id and (model := self._find_model_of_other_run(delta.digest)):
            self._apply_delta(delta, model.snapshot())
            return None
        return _DownloadTarget("model", delta.blob, delta)

    def _load_blob(self, name: str, blob: Blob) -> bytes | None:
        """Return the content of `blob` if this run has stored it, or else copy it from a run that has."""
        data = self._store.read_blob(get_run_file_name(self.run_id, name), blob)
        for run_id in () if data else list_stored_runs(self._store.disk):
            if data := self._store.read_blob(get_run_file_name(run_id, name), blob):
                self._disk.write(name, data, private=True)
                break
        return data

    def _find_model_of_other_run(self, model_id: bytes) -> Published | None:
        """Return the model `model_id` if another run has cached it, as after `--from`."""
        for run_id in list_stored_runs(self._store.disk) if self._tensor_sizes else ():
            if run_id != self.run_id:
                cache = self._create_model_cache(RunDisk(self._store.disk, run_id), self._tensor_sizes)
                if shorten_digest(cache.digest) == model_id:
                    return cache.model
        return None

    def _start_download(self, target: _DownloadTarget) -> None:
        assembler = BlobAssembler(target.blob, self._download_log, msgspec.msgpack.encode(target))
        self._active = _ActiveDownload(target, assembler)

    def _finish_download(self) -> None:
        """Verify and store the completed download. Raise ValueError if it is corrupt or does not apply."""
        assert self._active
        target, assembler = self._active
        self._active = None
        try:
            data = assembler.assemble_blob()
            if target.delta:
                self._apply_delta(target.delta, data)
            elif target.name == "frozen":
                stored = write_frozen_weights(self._store, target.blob, self._intern_blob(data))
                self._cache_blob(target.name, target.blob, stored)
            else:
                data = self._intern_blob(data)
                self._disk.write(target.name, data, private=True)
                self._cache_blob(target.name, target.blob, data)
        except ValueError:
            assembler.discard()
            raise
        assembler.discard()

    def _cache_blob(self, name: str, blob: Blob, data: Bytes) -> None:
        self._blob_descriptors[name] = blob
        self._blob_contents[name] = cast(bytes, data)  # Only "frozen" is a memory map.

    def _apply_delta(self, delta: ModelDelta, data: bytes) -> None:
        if not self._model_cache or shorten_digest(delta.base) not in (b"", self.model_id):
            raise ValueError("the delta's base is not the cached model")
        try:
            self._model_cache.apply_delta(delta, data)
        except ValueError:
            self._model_cache.clear()  # The next download is then a snapshot.
            raise
