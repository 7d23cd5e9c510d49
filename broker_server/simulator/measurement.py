"""Runs `fedge evaluate` or `fedge describe` on simulated devices."""

from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from broker_server.common.database import Database
from broker_server.run.measurement_runs import RESULT_FILE, RUN_CLASSES, load_run_model
from broker_server.simulator import datasets
from broker_server.simulator.device_profiles import FleetConditions
from broker_server.simulator.event_loop import SimulationLoop
from broker_server.simulator.local_executor import LocalExecutor
from broker_server.simulator.simulation import suppress_device_logs
from fedge.job import Job
from fedge.storage import MemoryDisk


def simulate_measurement(
    kind: str,
    job: Job,
    data: str,
    start_from: Path | None = None,
    device_count: int | None = None,
    split: str | None = None,
) -> dict[str, Any]:
    """Return the result of the run of `kind` on devices that hold `data`, the value of `--data`.

    A single data set without `device_count` is one device.
    """
    model = load_run_model(kind, job, start_from)
    disk = MemoryDisk()
    with closing(Database(None)) as database, suppress_device_logs():
        run = RUN_CLASSES[kind](job, database, disk, lambda: model)
        if not run.is_finished:
            if device_count is None and datasets.is_single_dataset(Path(data).expanduser(), job):
                device_count = 1
            reading_job = job.replace_tables(data=run.job.make_client_config(run.id).data)
            device_datasets = datasets.load_device_datasets(data, reading_job, device_count, split)
            executor = LocalExecutor(run, device_datasets, None, None, None, None)
            with executor.thread_pool:
                SimulationLoop(run, executor, FleetConditions()).run_to_completion(lambda _: None)
    return msgspec.json.decode(disk.read(RESULT_FILE), type=dict[str, Any])
