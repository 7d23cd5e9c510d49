"""`fedge revoke`: revoke the credentials of devices or invites."""

import argparse

from broker_server.commands import add_home_option
from broker_server.fleet.home_directory import HomeDirectory
from fedge.errors import FedgeError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge revoke` to `parser`."""
    parser.add_argument("names", nargs="+", metavar="NAME", help="a device or a shared invite")
    add_home_option(parser)


def run_command(args: argparse.Namespace) -> None:
    """Revoke `args.names`. Raise `FedgeError` if the home directory does not exist."""
    if not args.home.is_dir():
        raise FedgeError(f"There is no fleet in {args.home}. Check --home.")
    HomeDirectory(args.home).fleet.revoke_devices(args.names)
    print(f"Revoked {', '.join(args.names)}. A running server applies this within a second.")
