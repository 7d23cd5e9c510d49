"""What a device holds in memory for each of its open runs."""

import math
from collections.abc import Callable, Sequence

import msgspec

from edge_client.protocol.downloads import Downloads
from edge_client.protocol.run_files import evict_closed_runs
from edge_client.protocol.state_store import DeviceStateStore
from edge_client.protocol.work_items import PreparationResult, WorkItem
from fedge.protocol.fields import shorten_digest
from fedge.protocol.limits import MAX_DEVICE_RUNS
from fedge.protocol.messages import JobStatus, ModelDelta, Task


class OpenRun:
    """A run's downloads, and the result of the device's preparation for its job."""

    def __init__(self, downloads: Downloads) -> None:
        self.downloads = downloads
        self.preparation_work: WorkItem | None = None  # The latest, which is kept for retries.
        self.preparation_result = PreparationResult()
        self.retry_at = math.inf  # When to repeat a failed preparation.

    def record_preparation(self, work: WorkItem, result: PreparationResult, now: float) -> None:
        """Keep the `result` of `work` for check-ins, and schedule a retry if it is a failure."""
        task = msgspec.structs.replace(work.task, kind="prepare", model=None, phase_payload=b"")
        if not result.reason_code and task.blobs.keys() - work.blobs.keys():
            # The server repeats the task, and this time the device downloads the frozen weights.
            self.downloads.checked_job = task.blobs["job"]
            self.preparation_work = None
        else:
            self.preparation_work = WorkItem(task, work.device, work.blobs)
            self.downloads.set_tensor_sizes(result.tensor_sizes)
        self.preparation_result = result
        self.retry_at = now + result.retry_interval_seconds if result.reason_code else math.inf


class OpenRuns:
    """The device's runs by id. The server says which are open, and the others are evicted."""

    def __init__(self, store: DeviceStateStore, create_downloads: Callable[[bytes], Downloads]) -> None:
        self.by_id: dict[bytes, OpenRun] = {}
        self.run_ids: Sequence[
            bytes
        ] = ()  # The server's last list, which includes runs that have sent no task.
        self._store = store
        self._create_downloads = create_downloads

    @property
    def next_retry_at(self) -> float:
        """The time at which the next failed preparation is repeated."""
        retry_at = math.inf
        for run in self.by_id.values():
            retry_at = min(retry_at, run.retry_at)
        return retry_at

    @property
    def is_unable(self) -> bool:
        """Whether the device has failed to prepare for every open run."""
        runs = map(self.by_id.get, self.run_ids)
        return all(run and run.preparation_result.reason_code for run in runs)

    @property
    def preparation_error(self) -> str:
        """The error of the first run for which the device has failed to prepare, if there is one."""
        return next(filter(None, (run.preparation_result.error for run in self.by_id.values())), "")

    def open_run(self, run_id: bytes) -> OpenRun:
        """Return the run `run_id`, which is created if it is new."""
        if run_id not in self.by_id:
            self.by_id[run_id] = OpenRun(self._create_downloads(run_id))
        return self.by_id[run_id]

    def retain_runs(self, run_ids: Sequence[bytes]) -> None:
        """Close every run except `run_ids`."""
        self.by_id = {run_id: run for run_id, run in self.by_id.items() if run_id in run_ids}
        if run_ids != self.run_ids:
            evict_closed_runs(self._store.disk, run_ids)
            self.run_ids = run_ids

    def take_next_retry(self, now: float) -> WorkItem:
        """Return the preparation that is due at `next_retry_at`, and schedule its next retry after `now`."""
        run = min(self.by_id.values(), key=lambda run: run.retry_at)
        assert run.preparation_work
        run.retry_at = now + run.preparation_result.retry_interval_seconds
        return run.preparation_work

    def build_statuses(self) -> tuple[JobStatus, ...]:
        """Return the status of each run whose job the device has tried to prepare for."""
        statuses = [
            JobStatus(
                run_id=run_id,
                job_id=shorten_digest(run.preparation_work.task.blobs["job"].digest),
                model_id=run.downloads.model_id,
                example_count=run.preparation_result.example_count,
                reason_code=run.preparation_result.reason_code,
                is_unreadable=not run.preparation_result.tensor_sizes,
            )
            for run_id, run in self.by_id.items()
            if run.preparation_work
        ]
        return tuple(statuses[-MAX_DEVICE_RUNS:])

    def build_work_item(self, task: Task) -> WorkItem:
        """Return `task` with its inputs, all of which must have been downloaded."""
        blobs, model = self.by_id[task.run_id].downloads.get_task_inputs(task)
        if phase_payload := blobs.pop("phase", b""):
            descriptors = {name: blob for name, blob in task.blobs.items() if name != "phase"}
            task = msgspec.structs.replace(task, blobs=descriptors, phase_payload=phase_payload)
        if model:  # Secure aggregation signs the model's full digest.
            task = msgspec.structs.replace(task, model=ModelDelta(model.digest))
        identity = self._store.identity
        algorithm_state = self._store.read_algorithm_state(task.run_id)
        files = self._store.read_task_files(task.run_id, task.kind)
        return WorkItem(task, identity.name, blobs, model, algorithm_state, files, identity.signing_secret)
