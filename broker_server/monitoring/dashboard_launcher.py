"""The dashboard's listening socket, and the launch of its process.

The process starts at the first connection, so a dashboard that is never opened uses no resources.
"""

import argparse
import logging
import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from broker_server.common.hosts import is_loopback, parse_host_port
from fedge.errors import FedgeError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 11880
TOKEN_VARIABLE = "FEDGE_PAGE_TOKEN"  # An environment variable keeps the token off the command line.
MIN_TOKEN_LENGTH = 16
RESTART_DELAY_SECONDS = 5.0  # The delay before a dashboard process that has exited is restarted.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DashboardOptions:
    """The values of `--page` and `--page-name`."""

    listen: str | None = None  # HOST:PORT, "off", or None for the default address.
    allowed_hosts: tuple[str, ...] = ()  # Additional host names that requests may use.

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        """Add `--page` and `--page-name` to `parser`."""
        group = parser.add_argument_group("dashboard")
        group.add_argument(
            "--page",
            metavar="HOST:PORT",
            help=f"listen address of the dashboard, or off; a non-loopback address needs {TOKEN_VARIABLE} "
            f"(default: {DEFAULT_HOST}:{DEFAULT_PORT}, or a free port if that is in use)",
        )
        group.add_argument(
            "--page-name",
            action="append",
            default=[],
            metavar="HOST",
            help="additional host name that the dashboard accepts, such as that of a reverse proxy",
        )

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> Self:
        """Return the options in the parsed `args`."""
        return cls(args.page, tuple(args.page_name))


class DashboardLauncher:
    """A context manager that holds the dashboard's socket and starts its process on demand.

    Entering it raises `FedgeError` if the address or the token is invalid, or the address is in use.
    """

    def __init__(self, home: Path, options: DashboardOptions) -> None:
        self.url = ""  # It stays empty if the dashboard is off.
        self._home = home
        self._options = options

    def __enter__(self) -> Self:
        if self._options.listen == "off":
            return self
        host, self._listener = _open_listener(self._options)
        bound_address, port = self._listener.getsockname()[:2]
        if bound_address in ("0.0.0.0", "::"):
            host = socket.gethostname()
        self.url = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
        # The dashboard process exits when this pipe closes, which happens even if the server is killed.
        self._shutdown_read_fd, self._shutdown_write_fd = os.pipe()
        self._supervisor = threading.Thread(
            target=self._supervise_process, args=[host], name="dashboard-launcher", daemon=True
        )
        self._supervisor.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.url:
            os.close(self._shutdown_write_fd)
            self._supervisor.join()
            os.close(self._shutdown_read_fd)
            self._listener.close()

    def _supervise_process(self, host: str) -> None:
        """Run the dashboard process whenever a connection is pending, until the shutdown pipe closes."""
        listener_fd = self._listener.fileno()
        shutdown_fd = self._shutdown_read_fd
        command = [sys.executable, "-P", "-m", "broker_server.dashboard"]
        command += [str(self._home), str(listener_fd), host, *self._options.allowed_hosts]
        while shutdown_fd not in _wait_until_readable(shutdown_fd, listener_fd):
            try:
                subprocess.run(command, stdin=shutdown_fd, pass_fds=[listener_fd], start_new_session=True)
            except OSError as error:
                log.warning("The dashboard process failed to start: %s.", error.strerror)
            _wait_until_readable(shutdown_fd, timeout_seconds=RESTART_DELAY_SECONDS)


def _wait_until_readable(*descriptors: int, timeout_seconds: float | None = None) -> list[int]:
    """Return the `descriptors` that are readable or closed. The list is empty after a timeout."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    timeout_milliseconds = None if timeout_seconds is None else timeout_seconds * 1000
    return [descriptor for descriptor, _ in poller.poll(timeout_milliseconds)]


def _open_listener(options: DashboardOptions) -> tuple[str, socket.socket]:
    """Return the host and a listening socket. Only the default address falls back to a free port."""
    if options.listen is None:
        host, port = DEFAULT_HOST, DEFAULT_PORT
    else:
        host, port = parse_host_port(
            options.listen,
            f"--page {options.listen} should be HOST:PORT, such as {DEFAULT_HOST}:{DEFAULT_PORT}, or off.",
        )
    _check_token(is_required=not all(map(is_loopback, (host, *options.allowed_hosts))))
    if options.listen is None:
        with suppress(OSError):
            return host, socket.create_server((host, port))
        port = 0
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return host, socket.create_server((host, port), family=family)
    except OSError as error:
        raise FedgeError(
            f"The dashboard can't listen on {host}, port {port}: {error.strerror}. "
            "Set --page to one of this machine's addresses and a free port, or to off."
        ) from None


def _check_token(is_required: bool) -> None:
    """Raise `FedgeError` if the token is malformed, or is missing although it `is_required`."""
    token = os.environ.get(TOKEN_VARIABLE, "")
    hint = f"To generate one: export {TOKEN_VARIABLE}=$(openssl rand -hex 16)"
    if is_required and not token:
        raise FedgeError(f"A dashboard with a non-loopback address or host name needs a token. {hint}")
    is_printable_ascii = all("!" <= character <= "~" for character in token)
    if token and (len(token) < MIN_TOKEN_LENGTH or not is_printable_ascii):
        raise FedgeError(
            f"{TOKEN_VARIABLE} should be {MIN_TOKEN_LENGTH} or more ASCII characters, without spaces. {hint}"
        )
