"""Binding of a broker's port."""

import errno
import socket
import time

from fedge.errors import FedgeError

BIND_TIMEOUT_SECONDS = 1.0  # The broker of a killed server keeps its port briefly.


def open_listening_socket(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`. Port 0 selects a free port.

    Raise `FedgeError` if binding fails, or if the port is still in use after `BIND_TIMEOUT_SECONDS`.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    deadline = time.monotonic() + BIND_TIMEOUT_SECONDS
    while True:
        try:
            return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise FedgeError(
                    f"Can't listen on {host}, port {port}: {error.strerror}. "
                    "Give --listen one of this machine's addresses, and a port above 1023."
                ) from None
            if time.monotonic() > deadline:
                raise FedgeError(
                    f"Port {port} on {host} is in use. Stop the program that uses it, choose another port "
                    "with --listen, or, if it is a broker, use it with --broker."
                ) from None
        time.sleep(0.02)
