"""The connection to a Dask scheduler, and the checks that the cluster's traffic is private."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from distributed import Client, KilledWorker
from distributed.client import ClosedClientError

from broker_server.common.hosts import is_loopback, parse_host_port
from fedge.errors import FedgeError

CONNECT_TIMEOUT_SECONDS = 30.0  # It applies separately to the scheduler and to its first worker.
_CLUSTER_ERRORS = (CancelledError, ClosedClientError, KilledWorker)


def require_private_address(address: str, role: str) -> None:
    """Raise `FedgeError` unless `address`, of a "scheduler" or "worker" (`role`), uses TLS or loopback.

    Device keys and the broker's password pass through both roles, which also execute any code they receive.
    """
    host, _ = parse_host_port(
        address, f"{address!r} is not the address of a Dask {role}, such as tls://HOST:8786."
    )
    if not address.startswith("tls://") and not is_loopback(host):
        raise FedgeError(
            f"The Dask {role} at {address} has no TLS and is not on loopback, so it can't be trusted. "
            "Start the cluster with --protocol tls, or with --host 127.0.0.1."
        )


@contextmanager
def connect_to_cluster(address: str, default: bool = False) -> Iterator[Any]:
    """Yield a client of the scheduler at `address`, once the cluster has a worker.

    `default` makes it Dask's default client, which actors require. Raise `FedgeError` if the cluster is
    unreachable, is not private, or fails during the block.
    """
    require_private_address(address, "scheduler")
    try:
        client: Any = Client(  # type: ignore[no-untyped-call]
            address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=default, direct_to_workers=True
        )
    except (OSError, TypeError, RuntimeError, ValueError) as error:
        raise FedgeError(
            f"Can't reach a Dask scheduler at {address}: {error.__cause__ or error}. "
            "Check the address, and for tls://, the certificates in Dask's configuration."
        ) from None
    with client:
        # A scheduler that was reached on loopback may also accept code on every other interface.
        listen_addresses = client.run_on_scheduler(
            lambda dask_scheduler: [listener.listen_address for listener in dask_scheduler.listeners]
        )
        for listen_address in listen_addresses:
            require_private_address(listen_address, "scheduler")
        try:
            client.wait_for_workers(1, CONNECT_TIMEOUT_SECONDS)
        except TimeoutError:
            raise FedgeError(f"The Dask cluster has no worker. Start one: dask worker {address}") from None
        for worker in list_workers(client):
            require_private_address(worker, "worker")
        try:
            yield client
        except _CLUSTER_ERRORS as error:
            raise _make_cluster_error(error) from None


def list_workers(client: Any) -> list[str]:
    """Return the sorted addresses of the workers of `client`. Raise `FedgeError` if it is disconnected."""
    try:
        return sorted(client.nthreads())
    except (OSError, AttributeError) as error:  # A disconnected client sets its `scheduler` to None.
        raise _make_cluster_error(error) from None


def _make_cluster_error(cause: BaseException) -> FedgeError:
    return FedgeError(f"The Dask cluster has failed ({type(cause).__name__}: {cause}). Start it again.")
