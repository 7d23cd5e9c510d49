"""`fedge simulate`: run a job on simulated devices."""

import argparse
from dataclasses import fields
from pathlib import Path

from broker_server.commands import add_from_option, add_job_argument
from broker_server.simulator.attacks import ATTACKS
from broker_server.simulator.device_profiles import FleetConditions
from broker_server.simulator.network_link import LINK_PRESETS
from broker_server.simulator.partitioning import SPLIT_EXAMPLES
from broker_server.simulator.simulation import simulate
from broker_server.simulator.wake_schedule import WAKE_PRESETS
from broker_server.trackers.launcher import TrackerOptions
from fedge import cli_utils

# The metavar and the help text of the option for each field of `FleetConditions`.
_CONDITION_OPTIONS = {
    "speed": ("N", "training examples per second (default: 1000, or enough to meet the deadline)"),
    "speed_spread": ("RATIO", "ratio of the highest to the lowest device speed (default: 1)"),
    "bandwidth": ("BYTES", "bytes per second in each direction (default: the link's, or 1e6)"),
    "bandwidth_spread": ("RATIO", "ratio of the highest to the lowest device bandwidth (default: 1)"),
    "latency": ("SECONDS", "one-way network latency (default: the link's, or 0.02)"),
    "loss": ("PROBABILITY", "probability that an IP packet is lost (default: the link's, or 0)"),
    "reset_seconds": ("SECONDS", "mean time between connection resets (default: the link's, or none)"),
    "availability": ("FRACTION", "fraction of the time that a device is online (default: 1)"),
    "online_seconds": ("SECONDS", "mean duration of an online period (default: 600)"),
    "dropouts": ("PROBABILITY", "probability that a device disconnects during training (default: 0)"),
    "awake_seconds": ("SECONDS", "time after which a device that has woken loses power (default: 60)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge simulate` to `parser`."""
    add_job_argument(parser)
    parser.add_argument(
        "--data",
        required=True,
        help="a directory with one file per device, or one file to split with --devices",
    )
    parser.add_argument(
        "--devices",
        type=cli_utils.parse_positive_int,
        metavar="N",
        help="number of devices to split the data over",
    )
    parser.add_argument("--split", help=f"partitioning: {SPLIT_EXAMPLES} (default: iid)")
    parser.add_argument(
        "--out",
        type=Path,
        default="fedge-simulation",
        metavar="RUN",
        help="output directory (default: fedge-simulation)",
    )
    add_from_option(parser)
    parser.add_argument(
        "--baselines", action="store_true", help="also train on the pooled data, and on each device alone"
    )
    parser.add_argument("--trainer", metavar="FILE.py:make", help="use a custom trainer instead of the plan")
    parser.add_argument(
        "--algorithm", metavar="FILE.py:Class", help="device-side algorithm (default: the job's)"
    )
    parser.add_argument(
        "--threads",
        type=cli_utils.parse_positive_int,
        metavar="N",
        help="number of threads (default: one per core)",
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="train on the workers of this Dask cluster")
    TrackerOptions.add_arguments(parser)
    group = parser.add_argument_group("fleet conditions")
    group.add_argument(
        "--link", metavar="NAME", help=f"network preset, or several with commas: {', '.join(LINK_PRESETS)}"
    )
    for name, (metavar, help_text) in _CONDITION_OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=float, metavar=metavar, help=help_text)
    group.add_argument(
        "--wake-every",
        metavar="SECONDS",
        help=f"devices sleep, and wake with this period, or: {', '.join(WAKE_PRESETS)}",
    )
    group.add_argument("--attack", metavar="NAME", help=f"poisoning attack: {', '.join(ATTACKS)}")
    group.add_argument(
        "--attackers", type=float, metavar="FRACTION", help="fraction of the devices that attack, such as 0.2"
    )


def run_command(args: argparse.Namespace) -> None:
    """Call `simulate` with the options in `args`, and print its progress."""
    conditions = {field.name: getattr(args, field.name) for field in fields(FleetConditions)}
    simulate(
        args.job,
        data=args.data,
        devices=args.devices,
        split=args.split,
        overrides=args.set,
        out=args.out,
        start_from=args.start_from,
        trainer=args.trainer,
        algorithm=args.algorithm,
        baselines=args.baselines,
        attack=args.attack,
        attackers=args.attackers,
        threads=args.threads,
        scheduler=args.scheduler,
        tensorboard=args.tensorboard,
        mlflow=args.mlflow,
        progress=True,
        **{name: value for name, value in conditions.items() if value is not None},
    )
