"""`fedge demo`: partition the digits dataset, start one process per device, and serve the demo job."""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from broker_server.fleet.home_directory import HomeDirectory
from broker_server.monitoring.dashboard_launcher import DashboardOptions
from broker_server.service import ServeOptions, serve
from broker_server.simulator.partitioning import partition_dataset
from fedge.job import Job
from fedge.protocol.invite import Invite

DEVICE_COUNT = 8
TEST_EXAMPLE_COUNT = 360
_JOB_PATH = Path(__file__).parents[1] / "demo/job.toml"
# The device exits when its standard input closes, which happens even if the demo process is killed.
_DEVICE_SCRIPT = """
import os, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
from edge_client.cli import main
sys.exit(main())
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge demo` to `parser`."""
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="keep the data, the run and the models in this directory"
    )
    parser.add_argument(
        "--stay", action="store_true", help="keep serving the dashboard after the last round, until Ctrl-C"
    )
    DashboardOptions.add_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    """Run the demo in `args.out` and write a report there, or run it in a temporary directory."""
    with ExitStack() as stack:
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
            directory = args.out.resolve()
        else:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedge-demo-"))).resolve()
        device_names = _write_datasets(directory)
        job = Job.load(_JOB_PATH, [f"evaluation.data={directory / 'test.npz'}"])

        def start_devices(home: HomeDirectory) -> None:
            assert home.fleet.endpoint
            for invite in home.fleet.create_invites(device_names, home.fleet.endpoint):
                # Exiting the context closes the device's standard input and waits for the process.
                stack.enter_context(_start_device(invite, directory))

        options = ServeOptions(
            listen="127.0.0.1:0",
            stay=args.stay,
            print_output_directory=bool(args.out),
            dashboard=DashboardOptions.from_arguments(args),
        )
        serve(job, directory / "home", options, start_devices)
        if args.out:
            from broker_server.commands import report  # A late import keeps the startup fast.

            report.write_report([directory / "home/runs" / job.name], args.out / "report.html")


def _start_device(invite: Invite, directory: Path) -> subprocess.Popen[bytes]:
    """Save `invite` in `directory`, and start a device process that keeps its files there."""
    path_prefix = directory / invite.name
    invite.save(path_prefix.with_suffix(".invite"))
    command = [sys.executable, "-P", "-c", _DEVICE_SCRIPT, f"{path_prefix}.invite"]
    command += ["--data", f"{path_prefix}.npz", "--state", str(path_prefix)]
    command += ["--exit-when-done", "--quiet", "--broker", invite.address]
    # With the device in a new session, Ctrl-C reaches only the demo process.
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _write_datasets(directory: Path) -> list[str]:
    """Write the test set and one training set per device to `directory`. Return the device names."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x = (digits.data[order] / 16).astype(np.float32)
    y = digits.target[order]
    np.savez(directory / "test.npz", x=x[:TEST_EXAMPLE_COUNT], y=y[:TEST_EXAMPLE_COUNT])
    train_x = x[TEST_EXAMPLE_COUNT:]
    train_y = y[TEST_EXAMPLE_COUNT:]
    print(f"{DEVICE_COUNT} devices, each a process with its own partition of the handwritten digits:")
    device_names = [f"device-{index + 1}" for index in range(DEVICE_COUNT)]
    partitions = partition_dataset(len(train_y), train_y, DEVICE_COUNT, "dirichlet:0.5", 0)
    for name, rows in zip(device_names, partitions, strict=True):
        np.savez(directory / f"{name}.npz", x=train_x[rows], y=train_y[rows])
        class_counts = " ".join(f"{count:3}" for count in np.bincount(train_y[rows], minlength=10))
        print(f"  {name}, examples per digit: {class_counts}")
    return device_names
