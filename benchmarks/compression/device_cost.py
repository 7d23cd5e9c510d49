"""Measure the processor time that the default codec adds to a device's training task.

python -m benchmarks.compression.device_cost [--data DIRECTORY] [JOB ...]

Each job of traffic_jobs.py is simulated on one thread. Encoding includes the loss check, and reading and
writing the residual. The rest of the task is training and the health check. It excludes the download, the
protocol and the disk, so a live round is longer.
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from benchmarks.compression.traffic import measure_simulated
from benchmarks.compression.traffic_jobs import JOBS
from edge_client.protocol import work_items
from edge_client.tasks import task_runner
from edge_client.tasks.task_runner import TaskRunner

TARGET_FRACTION = 0.15


def measure_job(job, data_directory):
    """Return the mean seconds of a training task of `job` without its encoding, and of the encoding."""
    seconds, call_counts = Counter(), Counter()

    def time_calls(owner, name, key):
        function = getattr(owner, name)

        def call_and_time(*arguments):
            started_at = time.thread_time()
            result = function(*arguments)
            seconds[key] += time.thread_time() - started_at
            call_counts[key] += 1
            return result

        return patch.object(owner, name, call_and_time)

    with (
        time_calls(TaskRunner, "run_training", "task"),
        time_calls(TaskRunner, "start_from_residual", "encoding"),
        time_calls(TaskRunner, "encode_update", "encoding"),
        time_calls(task_runner, "unpack_arrays", "encoding"),
        time_calls(work_items, "pack_arrays", "encoding"),
    ):
        measure_simulated(job, 0, (), data_directory)
    task_count = call_counts["task"]
    return (seconds["task"] - seconds["encoding"]) / task_count, seconds["encoding"] / task_count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(JOBS), help=f"of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--data", type=Path, help="the directory of the data sets' archives")
    arguments = parser.parse_args()
    for name in arguments.names:
        task_seconds, encoding_seconds = measure_job(JOBS[name], arguments.data)
        fraction = encoding_seconds / task_seconds
        suffix = " MISS" if fraction > TARGET_FRACTION else ""
        print(
            f"{name}: {1e3 * encoding_seconds:.2f} ms on {1e3 * task_seconds:.1f} ms, {fraction:.1%}{suffix}"
        )


if __name__ == "__main__":
    main()
