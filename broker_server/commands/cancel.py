"""`fedge cancel`: end a submitted job."""

import argparse

from broker_server.commands import add_home_option
from broker_server.fleet.job_queue import cancel_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge cancel` to `parser`."""
    parser.add_argument("name", metavar="NAME", help="the job's name, as `fedge jobs` shows it")
    add_home_option(parser)


def run_command(args: argparse.Namespace) -> None:
    """Cancel the job `args.name`."""
    cancel_job(args.name, args.home)
    print(f"Cancelled {args.name}. Submit it again to continue it.")
