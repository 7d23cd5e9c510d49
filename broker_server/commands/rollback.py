"""`fedge rollback`: undo the latest deployment."""

import argparse

from broker_server.commands import add_devices_option, add_home_option
from broker_server.run.deployment_commands import roll_back_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge rollback` to `parser`."""
    add_home_option(parser)
    add_devices_option(parser)
    parser.add_argument(
        "--job", metavar="NAME", help="undo this job's latest deployment (default: any job's)"
    )


def run_command(args: argparse.Namespace) -> None:
    """Restore the previous model on `args.devices`."""
    print(roll_back_model(args.home, args.devices, args.job))
    print("Each device applies this once it is connected to a server. `fedge status` shows which have.")
