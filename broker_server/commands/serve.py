"""`fedge serve`: run or resume a job on the fleet, or the jobs that are submitted."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack

from broker_server.brokers.quotas import QUOTA_PRESETS, ConnectionOptions, parse_quota
from broker_server.commands import DEFAULT_JOB_FILE, add_from_option, add_home_option, add_job_argument
from broker_server.fleet.startup_lock import hold_startup_lock
from broker_server.monitoring.dashboard_launcher import DashboardOptions
from broker_server.trackers.launcher import TrackerOptions
from fedge import cli_utils
from fedge.errors import FedgeError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge serve` to `parser`."""
    add_job_argument(parser)
    parser.set_defaults(job=None)  # This shows whether a job file was given.
    parser.add_argument(
        "--queue", action="store_true", help="stay up, and run the jobs of `fedge submit` instead of one job"
    )
    add_home_option(parser)
    add_from_option(parser)
    parser.add_argument(
        "--stay", action="store_true", help="keep serving the final model after the last round"
    )
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="collect and aggregate on the workers of this Dask cluster"
    )
    DashboardOptions.add_arguments(parser)
    TrackerOptions.add_arguments(parser)
    add_broker_arguments(parser)


def add_broker_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that start a broker, or connect to one, to `parser`."""
    parser.add_argument(
        "--listen",
        metavar="HOST:PORT",
        help="listen address of the broker that fedge starts; on a non-loopback address "
        "it is Mosquitto with TLS (default: 127.0.0.1:11883)",
    )
    group = cli_utils.add_connection_options(parser)
    group.add_argument(
        "--quota",
        metavar="QUOTA",
        help=f"the broker's limits for one connection: {', '.join(QUOTA_PRESETS)}, or MESSAGES,BYTES per "
        "second (default: chosen by the host name)",
    )
    group.add_argument(
        "--connections",
        type=cli_utils.parse_positive_int,
        metavar="COUNT",
        help="the number of connections to the broker (default: 1, or 16 for AWS without --client-id)",
    )


def run_command(args: argparse.Namespace) -> None:
    """Serve the job `args.job`, or the queue. Raise `FedgeError` if two options conflict."""
    if args.queue and (args.job or args.set or args.start_from):
        raise FedgeError("--queue takes no job file, --set or --from. Give those to `fedge submit`.")
    if args.queue and args.scheduler:
        raise FedgeError(
            "A cluster serves one job at a time. Remove --scheduler, or name a job and no --queue."
        )
    connection = parse_connection_options(args)
    with ExitStack() as startup:
        startup.enter_context(hold_startup_lock(args.home))
        _start_server(args, connection, startup.close)


def parse_connection_options(args: argparse.Namespace) -> ConnectionOptions:
    """Return the options of `add_broker_arguments` that concern the connection to the broker."""
    if args.listen and args.broker:
        raise FedgeError("--listen starts a broker and --broker names another. Give one of them.")
    quota = parse_quota(args.quota) if args.quota else None
    return ConnectionOptions(cli_utils.get_tls_settings(args), args.client_id, quota, args.connections)


def _start_server(
    args: argparse.Namespace, connection: ConnectionOptions, on_start: Callable[[], None]
) -> None:
    # These imports are slow, so they follow the lock. A `fedge invite` that starts later then finds it held.
    from broker_server.service import ServeOptions, serve, serve_queue
    from fedge.job import Job

    options = ServeOptions(
        args.listen,
        args.broker,
        args.topic_prefix,
        connection,
        args.start_from,
        args.stay,
        dashboard=DashboardOptions.from_arguments(args),
        scheduler=args.scheduler,
        trackers=TrackerOptions(args.tensorboard, args.mlflow),
    )
    if args.queue:
        serve_queue(args.home, options, lambda _: on_start())
    else:
        serve(Job.load(args.job or DEFAULT_JOB_FILE, args.set), args.home, options, lambda _: on_start())
