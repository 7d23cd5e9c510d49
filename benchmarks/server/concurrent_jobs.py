"""Runs 200 jobs, three at a time, through one server and three devices on a virtual clock.

Prints the time from a job's submission to its first training, and how memory and a device's disk use grow.
The state machines and the training are real, and all share this process's Python heap.
"""

import gc
import logging
import tempfile
import tracemalloc
from pathlib import Path

from fedge.storage import DirectoryDisk
from tests.helpers.concurrent_runs import ConcurrentSimulation

JOB_COUNT = 200
WARM_UP_JOB_COUNT = 50
CONCURRENT_JOB_COUNT = 3


def run_jobs(simulation: ConcurrentSimulation, job_count: int) -> None:
    """Run `job_count` jobs, and then discard what the simulation itself has recorded."""
    for index in range(job_count):
        simulation.submit_job(f"job-{index}", rounds=2, algorithm={"name": "scaffold"})
        simulation.run_until(lambda: len(simulation.server.coordinators) < CONCURRENT_JOB_COUNT)
    simulation.run_to_completion()
    simulation.run_for(1000)
    for submitted in simulation.jobs.values():
        submitted.database.close()
    simulation.jobs.clear()
    simulation.jobs_by_run_id.clear()
    simulation.published_messages.clear()
    for device in simulation.devices.values():
        for records in (device.executed_tasks, device.events, device.disk.written, device.disk.durable):
            records.clear()
    gc.collect()


def measure_start_seconds(simulation: ConcurrentSimulation) -> float:
    """Return the virtual seconds from the submission of a job until its last device starts to train."""
    submitted_at = simulation.now
    simulation.submit_job("first", rounds=1)
    simulation.run_to_completion()
    tasks = [task for device in simulation.devices.values() for task in device.executed_tasks]
    return max(time for _, kind, time in tasks if kind == "train") - submitted_at


def main(model_directory: Path) -> None:
    """Print each figure beside its target. The server's deployed models go to `model_directory`."""
    logging.disable(logging.WARNING)
    simulation = ConcurrentSimulation("abc")
    simulation.model_disk = DirectoryDisk(model_directory)
    simulation.run_for(5)
    print(f"First training after {measure_start_seconds(simulation):.2f} s at 10 ms of latency (target: 1 s)")
    run_jobs(simulation, CONCURRENT_JOB_COUNT)  # Imports would be slow under tracemalloc.
    tracemalloc.start()
    disk = simulation.devices["a"].disk
    for total_count, job_count in ((WARM_UP_JOB_COUNT,) * 2, (JOB_COUNT, JOB_COUNT - WARM_UP_JOB_COUNT)):
        run_jobs(simulation, job_count)
        disk_bytes = sum(len(disk.read(name)) for name in disk.list_files())
        print(
            f"After {total_count} jobs: heap {tracemalloc.get_traced_memory()[0] / 1000:.0f} kB, "
            f"a device's disk {disk_bytes / 1000:.0f} kB in {len(disk.list_files())} files (target: flat)"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
