"""`fedge deploy`: send a run's model to devices, whatever its score."""

import argparse

from broker_server.commands import add_devices_option, add_home_option
from broker_server.run.deployment_commands import deploy_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge deploy` to `parser`."""
    parser.add_argument("run", metavar="RUN", help="a run's name or directory, or its best.safetensors")
    add_home_option(parser)
    add_devices_option(parser)


def run_command(args: argparse.Namespace) -> None:
    """Deploy the model of `args.run` to `args.devices`."""
    print(deploy_model(args.run, args.home, args.devices))
    print("Each device applies this once it is connected to a server. `fedge status` shows which have.")
