"""The decoded job, trainer and examples of each open run, so that alternating between runs is free."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from edge_client.protocol.work_items import WorkItem
from edge_client.tasks.job_context import DeviceConfig, JobContext
from edge_client.tasks.local_dataset import LocalDataset
from fedge.data.source import DataLocation
from fedge.model.pages import release_free_memory
from fedge.protocol.fields import sanitize_text

# Other jobs stay loaded only while this multiple of a task's estimated memory is available.
_MEMORY_MARGIN = 2

log = logging.getLogger(__name__)


class LoadedJob(NamedTuple):
    """A run's job, with the device's data for it."""

    context: JobContext
    dataset: LocalDataset
    data_location: DataLocation | None


class JobCache:
    """Loads each run's job once. `job_data` has the data by job name, and `default_data` is for any other."""

    def __init__(
        self, default_data: DataLocation | None, job_data: Mapping[str, DataLocation], config: DeviceConfig
    ) -> None:
        self._default_data = default_data
        self._job_data = job_data
        self._config = config
        self._jobs: dict[bytes, LoadedJob] = {}

    def load_job(self, work: WorkItem) -> LoadedJob:
        """Return the job of `work`, and free those of closed runs. Raise FedgeError if it is unusable."""
        run_id = work.task.run_id
        cache_key = (work.blobs["job"], work.blobs["plan"])
        job = self._jobs.pop(run_id, None)
        self._jobs = {other: self._jobs[other] for other in work.open_run_ids if other in self._jobs}
        if not job or job.context.cache_key != cache_key:
            job = None  # Free the previous job's memory first.
            job = self._create_job(work)
        if (
            self._jobs
            and _MEMORY_MARGIN * job.context.estimate_memory() > self._config.get_available_memory()
        ):
            self._jobs = {}  # Otherwise this job would fail, or use smaller micro-batches than it does alone.
            release_free_memory()
        self._jobs[run_id] = job
        return job

    def _create_job(self, work: WorkItem) -> LoadedJob:
        config = self._config
        if config.cache_path:
            config = replace(config, cache_path=_claim_feature_cache(config.cache_path, work))
        context = JobContext(work.blobs["job"], work.blobs["plan"], config)
        job_config = context.job_config
        location = self._job_data.get(job_config.name, self._default_data)
        log.info("Job %s: %d rounds.", sanitize_text(job_config.name), job_config.rounds)
        return LoadedJob(context, LocalDataset(location, job_config, context.plan), location)


def _claim_feature_cache(base_path: Path, work: WorkItem) -> Path:
    """Return the run's cache file. It takes over a closed run's, which may have the same features."""

    def get_path(run_id: bytes) -> Path:
        return base_path.with_name(f"{base_path.name}-{run_id.hex()}")

    path = get_path(work.task.run_id)
    if work.task.run_id in work.open_run_ids:  # Otherwise the server has not listed the open runs yet.
        with suppress(OSError):
            paths = set(base_path.parent.glob(f"{base_path.name}*")) - set(map(get_path, work.open_run_ids))
            for closed_path in sorted(paths, key=lambda closed_path: -closed_path.stat().st_mtime):
                if path.exists():
                    closed_path.unlink()
                else:
                    closed_path.rename(path)
    return path
