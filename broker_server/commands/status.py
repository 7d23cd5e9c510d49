"""`fedge status`: print the status of the server, its jobs, runs and models, and each device."""

import argparse
from collections.abc import Iterator, Sequence

import msgspec

from broker_server.commands import add_home_option
from broker_server.monitoring import formatting
from broker_server.monitoring.device_status import DeviceSummary
from broker_server.monitoring.run_history import RunHistory
from broker_server.monitoring.status import HomeStatus, RunStatus
from broker_server.monitoring.status_reader import StatusReader
from fedge.protocol.fields import sanitize_text

MAX_TABLE_ROWS = 50
MAX_PAST_RUNS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge status` to `parser`."""
    add_home_option(parser)
    parser.add_argument("--json", action="store_true", help="print the complete status as JSON")
    parser.add_argument(
        "--all",
        action="store_true",
        help=f"list every past run, and every device beyond the first {MAX_TABLE_ROWS}",
    )


def run_command(args: argparse.Namespace) -> None:
    """Print the status of the home directory `args.home`, as text or as JSON."""
    with StatusReader(args.home) as reader:
        status = reader.read_status()
        if args.json:
            print(msgspec.json.format(msgspec.json.encode(status)).decode())
            return
        for label, text in _format_summary(status, reader, args.all):
            if text:
                print(f"{label:<9}{sanitize_text(text)}")
    listed_devices = status.devices if args.all else status.devices[:MAX_TABLE_ROWS]
    if listed_devices:
        print("", *_format_device_table(listed_devices), sep="\n")
    omitted_count = len(status.devices) - len(listed_devices)
    if omitted_count:
        print(f"and {omitted_count:,} more, which --all lists")


def _format_summary(status: HomeStatus, reader: StatusReader, lists_all: bool) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each summary line. The text is empty if the line does not apply."""
    yield "server", status.staleness_warning or "The server is up."
    for run in status.shown_runs:
        yield from _format_run(run, reader.read_history(run.name))
    if not status.run:
        yield "run", status.run_summary
    for job in status.waiting_jobs:
        yield "job", f"{job.name}: {job.state}. {job.summary}"
    past_runs = status.past_runs if lists_all else status.past_runs[:MAX_PAST_RUNS]
    for past_run in past_runs:
        parts = filter(None, (past_run.state, formatting.format_main_metric(past_run.metrics)))
        yield (
            "past",
            f"{past_run.name}: {', '.join(parts)}, {past_run.progress_summary} {past_run.reason}".rstrip(),
        )
    if omitted_count := len(status.past_runs) - len(past_runs):
        yield "past", f"and {omitted_count:,} more, which --all lists"
    for model in status.models:
        pending = f" Not yet on {formatting.format_names(model.pending)}." if model.pending else ""
        device_count = formatting.format_count(len(model.devices), "device")
        yield "model", f"{model.name}: run {model.run}, round {model.round}, on {device_count}.{pending}"
    state_counts = ", ".join(f"{count:,} {state}" for state, count in status.state_counts.items() if count)
    yield "devices", state_counts or "None yet. Add devices with `fedge invite`."


def _format_run(run: RunStatus, history: RunHistory | None) -> Iterator[tuple[str, str]]:
    time_left = f" About {formatting.format_duration(run.seconds_left)} left." if run.seconds_left else ""
    yield "run", f"{run.name}: {run.summary}{time_left}"
    yield "round", run.stage_summary
    yield "awaited", formatting.format_names(run.awaited)
    for sentence in run.uncounted_summary:
        yield "missing", sentence
    yield "latest", ", ".join(formatting.format_metrics(run.metrics))
    yield "best", formatting.format_best_round(run.best) if run.best else ""
    if history:
        yield "privacy", history.settings.get("lineage", {}).get("summary", "")
    yield "deploy", run.deployment
    if run.rounds_done:
        yield "traffic", _format_traffic(run)


def _format_traffic(run: RunStatus) -> str:
    parts = (
        f"{formatting.format_bytes(run.bytes_up)} up",
        f"{formatting.format_bytes(run.bytes_down)} down",
        formatting.format_compression_ratio(run.bytes_up + run.bytes_down, run.bytes_float32),
    )
    return ", ".join(filter(None, parts))


def _format_device_table(devices: Sequence[DeviceSummary]) -> Iterator[str]:
    """Yield a header line and one aligned line per device. An empty column is left out."""
    rows = [("DEVICE", "STATE", "VERSION", "MODEL", "LAST CONTACT", "REASON")]
    for device in devices:
        code = f" [{device.reason_code}]" if device.reason_code else ""
        reason = f"{sanitize_text(device.reason)}{code} {device.error}"
        model = "; ".join(device.list_models()[:1])
        age = formatting.format_age(device.last_contact)
        rows.append((device.name, device.state, device.version, model, age, reason))
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for cells in zip(*columns, strict=True):
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()
