"""`fedge report`: write a self-contained HTML report of one or more runs."""

import argparse
import sqlite3
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from msgspec.structs import replace

from broker_server.commands import add_home_option, resolve_run_path
from broker_server.common.home_layout import FLEET_DATABASE, RUNS_DIRECTORY
from broker_server.dashboard import rendering
from broker_server.monitoring.run_history import RunHistory
from broker_server.monitoring.status import HomeStatus
from broker_server.monitoring.status_reader import StatusReader
from broker_server.run.initialization import read_lineage
from broker_server.run.output_files import METRICS_FILE, MODEL_FILE, SETTINGS_FILE, read_model
from broker_server.run.privacy_statement import build_statement, format_statement
from fedge.errors import FedgeError
from fedge.protocol.fields import sanitize_text
from fedge.storage import write_atomically

MAX_RUNS = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge report` to `parser`."""
    parser.add_argument(
        "run_directories",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="a run's name or directory, or a simulation's --out",
    )
    add_home_option(parser)
    parser.add_argument("--out", type=Path, default="report.html", help="output file (default: report.html)")


def run_command(args: argparse.Namespace) -> None:
    """Write the report of `args.run_directories` to `args.out`."""
    write_report([resolve_run_path(run, args.home) for run in args.run_directories], args.out)


def write_report(run_directories: Sequence[Path], output_path: Path) -> None:
    """Write one HTML report that compares the runs in `run_directories` to `output_path`.

    Raise `FedgeError` if a directory holds no run, there are more than `MAX_RUNS` runs, or
    `output_path` exists and is not an HTML file.
    """
    for directory in run_directories:
        _check_run_directory(directory)
    directories = list(dict.fromkeys(directory.resolve() for directory in run_directories))
    if len(directories) > MAX_RUNS:
        raise FedgeError(f"A report compares up to {MAX_RUNS} runs, not {len(directories)}.")
    # A mistake such as `--out model.safetensors` must not overwrite that file.
    has_html_suffix = output_path.suffix.lower() in (".html", ".htm")
    if output_path.is_dir() or (output_path.exists() and not has_html_suffix):
        raise FedgeError(
            f"{output_path} exists, and is not an HTML file. Give --out a name such as report.html."
        )
    with ExitStack() as stack:
        runs = [
            stack.enter_context(closing(RunHistory(directory, label)))
            for directory, label in zip(directories, _make_run_labels(directories), strict=True)
        ]
        statuses = list(map(_read_home_status, directories))
        html = rendering.render_report(runs, statuses, list(map(_read_privacy_statement, directories)))
    output_path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(output_path, html.encode())
    print(f"Wrote {output_path}.")


def _check_run_directory(directory: Path) -> None:
    """Raise `FedgeError` unless `directory` has a run's metrics and settings files."""
    if all((directory / name).is_file() for name in (METRICS_FILE, SETTINGS_FILE)):
        return
    nested_runs = sorted(str(path.parent) for path in directory.glob(f"{RUNS_DIRECTORY}/*/{METRICS_FILE}"))
    hint = f"Did you mean {' or '.join(nested_runs[:5])}?" if nested_runs else "Runs are in HOME/runs/."
    raise FedgeError(
        f"{directory} is not a run directory: it lacks {METRICS_FILE} or {SETTINGS_FILE}. {hint}"
    )


def _make_run_labels(directories: Sequence[Path]) -> list[str]:
    """Return the shortest unique path suffix of each of `directories`."""
    labels = []
    for directory in directories:
        other_paths = [other.parts for other in directories if other != directory]
        depth = 1
        while any(parts[-depth:] == directory.parts[-depth:] for parts in other_paths):
            depth += 1
        labels.append(sanitize_text(Path(*directory.parts[-depth:])))
    return labels


def _read_privacy_statement(run_directory: Path) -> list[list[str]]:
    """Return the rows of the privacy statement of the model in `run_directory`."""
    model_path = run_directory / MODEL_FILE
    metadata = read_model(model_path)[1] if model_path.exists() else None
    return format_statement(build_statement(read_lineage(model_path, metadata)))


def _read_home_status(run_directory: Path) -> HomeStatus | None:
    """Return the status of the home directory whose open or latest run is `run_directory`, if any."""
    home = run_directory.parent.parent
    if run_directory.parent.name != RUNS_DIRECTORY or not (home / FLEET_DATABASE).is_file():
        return None
    # Only its owner can open the fleet database. Other users get a report without device states.
    with suppress(sqlite3.OperationalError, PermissionError), StatusReader(home) as reader:
        status = reader.read_status()
        for run in (status.run, *status.runs):
            if run and run.name == run_directory.name:
                return replace(status, run=run)
    return None
