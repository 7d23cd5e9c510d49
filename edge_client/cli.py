"""The `fedge-client` command."""

import argparse
import logging
import signal
import sys
from pathlib import Path

from edge_client import gates
from edge_client.data_options import parse_data_options
from edge_client.device import Device, RefusedError
from edge_client.diagnostics import Diagnostics, print_check_result
from edge_client.privacy.fingerprints import get_fingerprints
from edge_client.resources.traffic_budget import parse_size
from edge_client.trainers.flower_app import FlowerApp, parse_node_config
from fedge import cli_utils
from fedge.errors import FedgeError
from fedge.features.cache import DEFAULT_CACHE_BYTES
from fedge.log_prefix import prefix_log_messages
from fedge.model.pages import use_single_heap
from fedge.protocol.invite import Invite

log = logging.getLogger(__name__)


def main() -> int:
    """Run `fedge-client` with `sys.argv`, and return its exit code."""
    parser = _create_parser()
    args = parser.parse_args()
    if args.fingerprint:
        return cli_utils.run_command(lambda: _print_fingerprints(args))
    if args.bench is not None:
        return cli_utils.run_command(lambda: _run_benchmark(args))
    if not args.invite:
        parser.error("name this device's invite, which `fedge invite` writes")
    if not args.data and not args.trainer:
        parser.error("give this device's examples with --data")
    if args.check:
        cli_utils.configure_logging(logging.ERROR)
        logging.getLogger("fedge.data").setLevel(logging.WARNING)  # It names the files that are skipped.
        return cli_utils.run_command(lambda: _run_diagnostics(args))
    cli_utils.configure_logging(logging.WARNING if args.quiet else logging.INFO)
    with prefix_log_messages():
        return cli_utils.run_command(lambda: _run_device(args))


def _create_parser() -> argparse.ArgumentParser:
    parser = cli_utils.create_parser(
        "fedge-client",
        "Enroll in a fleet, and train its jobs on data that never leaves this device.",
        "fedge-client pi-1.invite --data logs/ --state state/",
    )
    parser.add_argument("invite", type=Path, nargs="?", help="the file that `fedge invite` wrote")
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="[JOB=]PATH",
        help="an .npz or CSV file, a directory or glob of them, loader.py:function, or mqtt://HOST/TOPIC. "
        "Repeat it with JOB= for each job that has its own data",
    )
    parser.add_argument(
        "--state", type=Path, default="fedge-state", help="the directory for keys, outbox and model.onnx"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--exit-when-done", action="store_true", help="do not wait for the next job")
    mode.add_argument(
        "--once", action="store_true", help="do the work there is, print when to wake next, and exit"
    )
    mode.add_argument("--check", action="store_true", help="test invite, broker, TLS, server and data")
    mode.add_argument(
        "--fingerprint", action="store_true", help="print the key fingerprint for peers' policies"
    )
    mode.add_argument(
        "--bench",
        nargs="?",
        const="",
        metavar="model.plan",
        help="time training, encoding and aggregation on this machine (default: a built-in MLP)",
    )
    parser.add_argument(
        "--wake-every",
        type=cli_utils.parse_positive_int,
        default=0,
        metavar="SECONDS",
        help="the period of the timer that runs --once (default: the server learns it)",
    )
    parser.add_argument(
        "--policy", type=Path, metavar="policy.toml", help="the privacy requirements that a job must meet"
    )
    parser.add_argument("--trainer", metavar="FILE.py:make", help="train with your own code, not the plan")
    parser.add_argument(
        "--node-config", metavar="'KEY=VALUE ...'", help="context.node_config, if --trainer is a Flower app"
    )
    parser.add_argument("--algorithm", metavar="FILE.py:Class", help="the job's algorithm, if it is custom")
    parser.add_argument(
        "--threads", type=cli_utils.parse_positive_int, default=1, help="training threads (default: 1)"
    )
    parser.add_argument("--monthly-budget", metavar="SIZE", help="pause after this much traffic, like 200MB")
    parser.add_argument(
        "--cache-size", metavar="SIZE", help="disk space for the outputs of frozen layers (default: 1GB)"
    )
    parser.add_argument("--quiet", action="store_true", help="print only warnings")
    gates.add_arguments(parser)
    cli_utils.add_connection_options(parser)
    return parser


def _print_fingerprints(args: argparse.Namespace) -> None:
    invite = Invite.load(args.invite) if args.invite else None
    fingerprints = get_fingerprints(args.state, invite)
    if not fingerprints:
        raise FedgeError(f"{args.state} holds no keys yet. Name the device's invite, or another --state.")
    for name, fingerprint in fingerprints.items():
        print(fingerprint if len(fingerprints) == 1 else f"{fingerprint}  {name}")


def _run_benchmark(args: argparse.Namespace) -> None:
    from edge_client.board_benchmark import run_benchmark

    run_benchmark(Path(args.bench) if args.bench else None, args.threads)


def _run_diagnostics(args: argparse.Namespace) -> int:
    try:
        Invite.load(args.invite)
    except (FedgeError, OSError) as error:
        print_check_result("FAILED", "invite", error)
        return cli_utils.EXIT_FAILED
    device = _create_device(args, [])
    return 0 if Diagnostics(device).run_checks() else cli_utils.EXIT_FAILED


def _run_device(args: argparse.Namespace) -> int:
    # A service can start before its disks are mounted and its drivers are loaded.
    stays_online = not (args.exit_when_done or args.once)
    default_data, job_data = parse_data_options(args.data)
    for source in filter(None, (default_data, *job_data.values())):
        is_plain_path = not any(character in source for character in "*?[:")
        if is_plain_path and not Path(source).expanduser().exists():
            message = f"There is no file or directory {source}. Check --data."
            if not stays_online:
                raise FedgeError(message)
            log.warning("%s Waiting for it.", message)
    use_single_heap()
    device = _create_device(args, gates.create_gates(args, waits_for_sensors=stays_online))
    try:
        sleep_seconds = device.run(
            exit_when_done=args.exit_when_done, once=args.once, wake_every=args.wake_every
        )
    except RefusedError as error:
        print(error, file=sys.stderr)
        return cli_utils.EXIT_REFUSED
    if sleep_seconds is not None:
        print(f"next_wake_seconds={sleep_seconds}")
    return 0


def _create_device(args: argparse.Namespace, device_gates: list[gates.Gate]) -> Device:
    """Create the device that `args` describes, and make SIGTERM stop it."""
    trainer = args.trainer
    if args.node_config:
        trainer = FlowerApp(trainer, parse_node_config(args.node_config))
    default_data, job_data = parse_data_options(args.data)
    device = Device(
        args.invite,
        default_data,
        args.state,
        job_data=job_data,
        trainer=trainer,
        algorithm=args.algorithm,
        policy=args.policy,
        gates=device_gates,
        monthly_budget=parse_size(args.monthly_budget) if args.monthly_budget else None,
        threads=args.threads,
        cache_size=parse_size(args.cache_size) if args.cache_size else DEFAULT_CACHE_BYTES,
        broker=args.broker,
        topic_prefix=args.topic_prefix,
        client_id=args.client_id,
        tls=cli_utils.get_tls_settings(args),
    )
    signal.signal(signal.SIGTERM, lambda *_: device.stop())
    return device
