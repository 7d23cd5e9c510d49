"""Runs 200 jobs on one server, and prints the memory, file descriptors and disk use of it and a device."""

import argparse
import tempfile
from pathlib import Path

import psutil

from benchmarks.service.fleet import ServiceFleet, wait_until
from broker_server import list_jobs, submit_job, wait_for_job

SAMPLE_COUNT = 8


def measure_directory(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`."""
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def print_sample(fleet: ServiceFleet, job_count: int) -> None:
    """Print one row of measurements after `job_count` jobs."""
    name = fleet.device_names[0]
    cells = [f"{job_count:4} jobs"]
    for role, process, directory in (
        ("server", psutil.Process(fleet.server.pid), fleet.home),
        ("device", psutil.Process(fleet.devices[name].pid), fleet.directory / name),
    ):
        cells.append(
            f"{role}: {process.memory_info().rss / 1e6:.1f} MB resident, {process.num_fds()} descriptors, "
            f"{process.num_threads()} threads, {measure_directory(directory) / 1e6:.2f} MB on disk"
        )
    print(" | ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--recurring", action="store_true", help="run one recurring job that many times")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, ServiceFleet(Path(directory), 2) as fleet:
        fleet.start_all()
        job_path = fleet.directory / "job.toml"
        if args.recurring:
            submit_job(job_path, fleet.home, ["name=recurring", "rounds=2"], every=1)
        for number in range(1, args.jobs + 1):
            if args.recurring:
                wait_until(lambda number=number: list_jobs(fleet.home)[0].run_number >= number)
                entry = wait_for_job("recurring", fleet.home, timeout=120)
            else:
                submit_job(job_path, fleet.home, [f"name=job-{number}", "rounds=2", f"seed={number}"])
                entry = wait_for_job(f"job-{number}", fleet.home, timeout=120)
            if entry.has_failed:
                raise SystemExit(f"{entry.run_name} failed: {entry.reason}")
            if number % max(args.jobs // SAMPLE_COUNT, 1) == 0:
                print_sample(fleet, number)
    print("Target: flat memory on both sides, and bounded disk use on the device.")


if __name__ == "__main__":
    main()
