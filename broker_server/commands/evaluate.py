"""`fedge evaluate`: score a run's model on the fleet, with no training or deployment."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from broker_server.commands import measurement
from broker_server.monitoring.class_tables import format_class_tables
from broker_server.monitoring.formatting import format_count, format_metrics
from fedge.job import Job
from fedge.metrics.names import HOLDOUT_PREFIX


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge evaluate` to `parser`."""
    parser.add_argument(
        "--from",
        dest="start_from",
        type=Path,
        required=True,
        metavar="RUN",
        help="score this run's latest model, or RUN/best.safetensors",
    )
    measurement.add_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    """Score the model `args.start_from` as the job `args.job` specifies."""
    measurement.run_measurement("evaluate", args, args.start_from, _format_result)


def _format_result(result: dict[str, Any], job: Job) -> Iterator[str]:
    yield from format_class_tables(result, job.data.classes)
    device_scores = result
    if job.evaluation.data:
        yield f"On {job.evaluation.data}: {_format_scores(result)}."
        device_scores = {
            name.removeprefix(HOLDOUT_PREFIX): value
            for name, value in result.items()
            if name.startswith(HOLDOUT_PREFIX)
        }
    if result["devices"]:
        examples = "holdout sets" if job.evaluation.holdout else "examples"
        devices = format_count(result["devices"], "device")
        yield f"On the {examples} of {devices}: {_format_scores(device_scores)}."
    for device, cause in result.get("left_out", {}).items():
        yield f"{device} is left out: {cause}."


def _format_scores(scores: dict[str, Any]) -> str:
    return ", ".join(format_metrics(scores)) or "no finite score"
