"""The default broker, amqtt. It is not hardened for network exposure, so it listens on loopback only."""

import subprocess
import sys
from pathlib import Path
from typing import Self

from broker_server.brokers import ports
from broker_server.common.hosts import is_loopback
from fedge.address import Address
from fedge.errors import FedgeError


class EmbeddedBroker:
    """A context manager that runs amqtt in a child process, so that it does not share the server's GIL.

    The child exits when its standard input closes, which happens even if the server is killed.
    """

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        if not is_loopback(host):
            raise FedgeError(
                f"The embedded broker has no authentication, so it listens on loopback only, not {host}."
            )
        self.host = host
        self.port = port

    @property
    def address(self) -> Address:
        return Address("mqtt", self.host, self.port)

    def __enter__(self) -> Self:
        with ports.open_listening_socket(self.host, self.port) as listener:
            self.port = listener.getsockname()[1]
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("amqtt_process.py"), str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                # Ctrl-C must not reach the broker, because the server may still have messages to send.
                start_new_session=True,
            )
        assert self._process.stdout
        if not self._process.stdout.readline():
            self.__exit__()
            raise FedgeError("The embedded broker didn't start. It needs fedge's [server] extra.")
        return self

    def restart_if_exited(self) -> None:
        """Restart the broker on the same port if its process has exited."""
        if self._process.poll() is not None:
            self.__exit__()
            self.__enter__()

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
