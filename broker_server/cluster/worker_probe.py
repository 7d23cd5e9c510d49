"""Health checks that determine which of a cluster's workers can run a collector."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distributed import wait

from broker_server.cluster.dask_client import CONNECT_TIMEOUT_SECONDS, list_workers, require_private_address
from fedge.address import Address
from fedge.errors import FedgeError

log = logging.getLogger(__name__)


class WorkerProbe:
    """Checks that workers have the server's fedge version, share `shared_directory`, and reach `broker`.

    After startup, probes are asynchronous, so an unresponsive worker delays neither the server nor others.
    """

    def __init__(self, client: Any, shared_directory: Path, broker: Address) -> None:
        self._client = client
        self._shared_directory = shared_directory
        self._broker = broker
        self._pending_probes: dict[str, tuple[Any, Path]] = {}  # Each is a future and its marker file.
        self._errors: dict[str, str] = {}  # The message is empty for a healthy worker.

    def require_healthy_workers(self) -> None:
        """Probe all workers and wait. Raise `FedgeError` if any is unhealthy or does not respond."""
        self.poll_healthy_workers()
        futures = [future for future, _ in self._pending_probes.values()]
        with suppress(TimeoutError):
            wait(futures, CONNECT_TIMEOUT_SECONDS)  # type: ignore[no-untyped-call]
        self._collect_results()
        errors = dict.fromkeys(self._pending_probes, "it does not respond.") | self._errors
        for worker, error in errors.items():
            if error:
                raise FedgeError(f"The worker at {worker} can't run a collector: {error}")

    def poll_healthy_workers(self) -> list[str]:
        """Start a probe on each new worker, and return the workers that have passed theirs."""
        workers = list_workers(self._client)
        self._pending_probes = {
            worker: probe for worker, probe in self._pending_probes.items() if worker in workers
        }
        self._errors = {worker: error for worker, error in self._errors.items() if worker in workers}
        for worker, error in self._collect_results().items():
            log.warning("The worker at %s can't run a collector: %s", worker, error)
        for worker in workers:
            if worker not in self._pending_probes and worker not in self._errors:
                self._start_probe(worker)
        return [worker for worker in workers if self._errors.get(worker) == ""]

    def invalidate_result(self, worker: str) -> None:
        """Treat `worker` as unhealthy until it has passed a new probe."""
        self._errors.pop(worker, None)

    def _start_probe(self, worker: str) -> None:
        marker_path = self._shared_directory / f"reply-{os.urandom(8).hex()}"
        arguments = str(marker_path), self._broker.host, self._broker.port
        future = self._client.submit(_make_probe_function(), *arguments, workers=[worker], pure=False)
        self._pending_probes[worker] = future, marker_path

    def _collect_results(self) -> dict[str, str]:
        """Record the results of the finished probes, and return their errors by worker."""
        new_errors = {}
        for worker, (future, marker_path) in list(self._pending_probes.items()):
            if future.done():
                del self._pending_probes[worker]
                error = self._errors[worker] = self._evaluate_probe(worker, future, marker_path)
                if error:
                    new_errors[worker] = error
        return new_errors

    def _evaluate_probe(self, worker: str, future: Any, marker_path: Path) -> str:
        """Return the reason why `worker` cannot run a collector, or "" if it can."""
        is_directory_shared = marker_path.exists()
        marker_path.unlink(missing_ok=True)
        try:
            require_private_address(worker, "worker")
            worker_version, connection_error = future.result(CONNECT_TIMEOUT_SECONDS)
        except ImportError as error:
            return f"{error}. Is fedge installed there?"
        except Exception as error:
            return str(error) or "it disconnected."
        server_version = version("fedge")
        if worker_version != server_version:
            return (
                f"it has fedge {worker_version}, and the server has {server_version}. "
                "Install the same version."
            )
        if not is_directory_shared:
            return (
                f"it does not share {self._shared_directory} with the server. Accepted updates must survive "
                "a worker's failure, so mount that directory on every worker, at the same path, "
                "from shared storage such as NFS."
            )
        if connection_error and self._can_server_reach_broker():
            return (
                f"it can't reach {self._broker} ({connection_error}). "
                "Give --broker an address that every worker can reach."
            )
        return ""

    def _can_server_reach_broker(self) -> bool:
        _, connection_error = _make_probe_function()("", self._broker.host, self._broker.port)
        return not connection_error


def _make_probe_function() -> Callable[[str, str, int], tuple[str, str]]:
    """Return the probe as a local function, which is pickled by value and so runs even without fedge."""

    def run_probe(marker_path: str, host: str, port: int) -> tuple[str, str]:
        """Create `marker_path`, connect to `host`, and return fedge's version and any connection error."""
        import socket

        with suppress(OSError):
            Path(marker_path).touch(exist_ok=False)
        try:
            socket.create_connection((host, port), timeout=2).close()
        except OSError as error:
            return version("fedge"), str(error)
        return version("fedge"), ""

    return run_probe
