"""Measures the time from starting `fedge submit` until a compiled job's first round has finished.

That includes the command's start-up and the round itself, so it bounds the time until the round starts.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.service.fleet import ServiceFleet, wait_until
from broker_server import wait_for_job
from broker_server.load_test.processes import read_json_lines

TARGET_SECONDS = 1.0


def measure_latency(fleet: ServiceFleet, name: str) -> float:
    """Submit the job `name`, and return the seconds until its first round has finished."""
    started_at = time.monotonic()
    command = fleet.start_command("submit", "--set", f"name={name}", "--set", "rounds=2")
    wait_until(lambda: read_json_lines(fleet.home / "runs" / name / "metrics.jsonl"))
    seconds = time.monotonic() - started_at
    command.wait()
    wait_for_job(name, fleet.home, timeout=120)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10)
    parser.add_argument("--devices", type=int, default=3)
    parser.add_argument("--idle", type=float, default=1.0, help="seconds between two jobs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, ServiceFleet(Path(directory), args.devices) as fleet:
        fleet.start_all()
        measure_latency(fleet, "enrollment")
        latencies = []
        for index in range(args.jobs):
            time.sleep(args.idle)
            latencies.append(measure_latency(fleet, f"job-{index}"))
    print(
        f"From `fedge submit` to the end of round 1: median {statistics.median(latencies):.2f} s, "
        f"maximum {max(latencies):.2f} s of {args.jobs} jobs (target: start within {TARGET_SECONDS:g} s)."
    )


if __name__ == "__main__":
    main()
