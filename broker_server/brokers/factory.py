"""Selection of the server's broker: an external one, the embedded one, or a managed Mosquitto."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from broker_server.brokers.embedded import EmbeddedBroker
from broker_server.common.hosts import is_loopback
from broker_server.fleet.home_directory import HomeDirectory
from broker_server.fleet.registry import BrokerEndpoint
from fedge.address import Address


class Broker(NamedTuple):
    """A broker's addresses, and the callbacks through which the server maintains it."""

    address: Address  # The server connects to this address.
    endpoint: BrokerEndpoint  # Devices connect to this endpoint.
    on_fleet_changed: Callable[[], None] = lambda: None
    on_connection_lost: Callable[[], None] = lambda: None


@contextmanager
def open_broker(
    home: HomeDirectory, listen: str | None, url: str | None, topics_root: str
) -> Iterator[Broker]:
    """Yield the broker that `url` or `listen` selects, and run it during the block unless it is external.

    `url` names an external broker, and defaults to FEDGE_BROKER if `listen` is unset. Otherwise a loopback
    address selects the embedded broker, and any other selects Mosquitto with an ACL for `topics_root`.
    """
    if not url and not listen:
        url = os.environ.get("FEDGE_BROKER")
    if url:
        address = Address.parse(url)
        yield Broker(address, BrokerEndpoint("outside", address.without_credentials.url))
        return

    host, port = home.get_listen_address(listen)
    if is_loopback(host):
        with EmbeddedBroker(host, port) as embedded:
            endpoint = BrokerEndpoint("embedded", embedded.address.url)
            yield Broker(embedded.address, endpoint, on_connection_lost=embedded.restart_if_exited)
        return

    from broker_server.brokers.mosquitto import ManagedMosquitto

    managed = ManagedMosquitto(home.broker_directory, host, port, home.fleet.broker_login, topics_root)

    def update_logins() -> None:
        managed.set_logins(home.fleet.get_broker_logins())

    update_logins()
    with managed:
        public_host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        endpoint = BrokerEndpoint("managed", Address("mqtts", public_host, managed.port).url)
        yield Broker(managed.local_address, endpoint, on_fleet_changed=update_logins)
