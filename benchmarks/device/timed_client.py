"""Run `fedge-client`, and print the processor time of each task that it executes."""

import sys
import time

from edge_client import cli
from edge_client.tasks.executor import TaskExecutor


def main():
    execute_work = TaskExecutor.execute

    def execute_timed_work(executor, work):
        started_at = time.process_time()
        outcome = execute_work(executor, work)
        print(f"task {work.task.kind} {time.process_time() - started_at}", flush=True)
        return outcome

    TaskExecutor.execute = execute_timed_work
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
