"""`fedge backup`: copy a home directory consistently, whether or not its server is running."""

import argparse
from pathlib import Path

from broker_server.backup import back_up_home
from broker_server.commands import add_home_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge backup` to `parser`."""
    add_home_option(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the directory to create")


def run_command(args: argparse.Namespace) -> None:
    """Copy `args.home` to `args.out`."""
    back_up_home(args.home, args.out)
    print(f"Wrote {args.out}, which holds the fleet's keys. To restore it, give a copy of it as --home.")
