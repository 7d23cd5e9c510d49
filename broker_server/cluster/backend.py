"""The server backend for `fedge serve --scheduler`, which collects and aggregates on a Dask cluster."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from broker_server.cluster.actor_pool import ActorPool, ClusterConfig
from broker_server.cluster.distributed_aggregator import DistributedAggregator
from broker_server.cluster.distributed_collector import DistributedCollector
from broker_server.state_machine import ServerBackend

__all__ = ["ClusterConfig", "start_cluster_backend"]


@contextmanager
def start_cluster_backend(client: Any, config: ClusterConfig) -> Iterator[ServerBackend]:
    """Start a collector on each worker of `client`, and yield a backend that also aggregates on them."""
    with closing(ActorPool(client, config)) as pool:
        aggregator = DistributedAggregator(client, config.run_directory, lambda: pool.workers)
        yield ServerBackend(partial(DistributedCollector, pool), aggregator)
    pool.remove_unused_directories()
