"""A Dask scheduler and its workers as processes, all on loopback."""

import sys

from tests.helpers.brokers import find_free_port
from tests.helpers.live_fleet import LiveFleet

DASK_COMMAND = [sys.executable, "-m", "dask"]
LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskCluster(LiveFleet):
    """A context manager that starts a scheduler at `self.address`, and kills all its processes on exit."""

    def __init__(self, directory, protocol="tcp"):
        super().__init__(directory)
        port = find_free_port()
        self.address = f"{protocol}://127.0.0.1:{port}"
        self._options = [*LOOPBACK_OPTIONS, "--protocol", protocol]
        self.scheduler = self.start_process(*DASK_COMMAND, "scheduler", "--port", port, *self._options)

    def start_workers(self, worker_count):
        """Start `worker_count` workers, and return their processes once they have registered."""
        command = [*DASK_COMMAND, "worker", self.address, "--no-nanny", "--nthreads", 1, *self._options]
        workers = [self.start_process(*command) for _ in range(worker_count)]
        for worker in workers:
            worker.wait_for_output("Registered to")
        return workers
