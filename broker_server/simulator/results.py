"""The result of a simulation, and its output directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from numpy.typing import NDArray

from broker_server.importers import load_trained_model
from broker_server.importers.trained_model import TrainedModel
from broker_server.monitoring.formatting import (
    format_count,
    format_duration,
    get_metric_format,
    list_quality_metrics,
)
from broker_server.run.output_files import BEST_MODEL_FILE, REJECTED_MODEL_FILE
from broker_server.simulator.baselines import MetricValues, summarize_device_metrics
from broker_server.simulator.data_bill import DeviceBill, format_bills, summarize_bills
from fedge.errors import FedgeError
from fedge.storage import Disk, lock_directory, write_atomically

SUMMARY_FILE = "simulation.json"  # It also marks a directory that a later simulation may overwrite.
SUMMARY_VERSION = 1
_OPTIONAL_FILES = {BEST_MODEL_FILE, REJECTED_MODEL_FILE}  # Not every run writes these.


@dataclass(frozen=True, repr=False)
class SimulationResult:
    """The final model and the metrics that `simulate` returns."""

    model: dict[str, NDArray[Any]]  # The state dict.
    metrics: list[dict[str, Any]]  # The lines of metrics.jsonl, one per round.
    rounds: list[dict[str, Any]]  # The lines of rounds.jsonl, one per round.
    seconds: float  # The simulated duration of the rounds.
    # The simulated time from the devices' start until the last one has the final model.
    total_seconds: float
    undelivered_devices: list[str]  # The devices that were offline during the final model's delivery.
    data_bills: dict[str, DeviceBill]  # By device.
    attackers: list[str]
    held_back: bool  # Whether devices are evaluated on holdout examples rather than training examples.
    # The metrics of "federated", "pooled" and "alone", each with the keys "test" and "devices".
    scores: dict[str, dict[str, Any]]
    # All traffic of the fleet, from enrollment to the final model's delivery, with MQTT headers.
    bytes_up: int
    bytes_down: int
    float32_bytes: int  # The counted updates without compression, in both directions together.
    trained_model: TrainedModel  # `model`, with its preprocessing.
    minimized_metrics: tuple[str, ...] = ("loss",)  # The metrics for which lower is better.

    def __repr__(self) -> str:
        return f"SimulationResult({self.metrics[-1] if self.metrics else 'no rounds'})"

    def spread(self, method: str = "federated") -> dict[str, MetricValues]:
        """Return each metric's quantiles, mean and standard deviation over the devices for `method`."""
        return summarize_device_metrics(self.scores[method]["devices"], self.minimized_metrics)

    def load_into(self, module: Any, *, standardized: bool = False) -> Any:
        """Load the final weights into `module`, as `broker_server.load_weights` does, and return it."""
        trained = self.trained_model
        load_trained_model(module, trained._replace(is_standardized=False) if standardized else trained)
        return module

    def build_summary(self) -> dict[str, Any]:
        """Return the contents of `SUMMARY_FILE`, without its version."""
        summary = {"seconds": self.seconds, "attackers": self.attackers, "held_back": self.held_back}
        summary |= {name: getattr(self, name) for name in ("bytes_up", "bytes_down", "float32_bytes")}
        summary |= {"total_seconds": self.total_seconds, "undelivered_devices": self.undelivered_devices}
        summary["data_bill"] = summarize_bills(self.data_bills)
        for method, scores in self.scores.items():
            summary[method] = {**scores, "spread": self.spread(method)}
        return summary

    def format_costs(self) -> list[str]:
        """Return the lines that report the simulated time and the devices' data."""
        total = f"{self.total_seconds:,.1f} s"
        if self.total_seconds >= 120:
            total += f" ({format_duration(self.total_seconds)})"
        line = f"Simulated time: {self.seconds:,.1f} s for the rounds, {total} with joining and delivery."
        if self.undelivered_devices:
            line += f" The delivery missed {format_count(len(self.undelivered_devices), 'offline device')}."
        return [*format_bills(self.data_bills), line]

    def format_comparison(self) -> list[str]:
        """Return the lines of the tables that compare the training methods.

        A binary classifier also gets an AUC table, because accuracy is uninformative if one class is rare.
        Each number in `evaluation.metrics` gets a table too.
        """
        available_metrics = self.spread() if self.scores else {}
        lines = []
        for metric in list_quality_metrics(available_metrics):
            if metric != "loss" or "accuracy" not in available_metrics:
                lines += self._format_metric_table(metric)
        return lines

    def _format_metric_table(self, metric: str) -> list[str]:
        columns = ["mean", "worst", "worst_tenth", "median", "best"]
        if metric in self.scores["federated"]["test"]:
            columns.append("test")
        title, format_spec = get_metric_format(metric)
        examples = "holdout examples" if self.held_back else "training examples (see evaluation.holdout)"
        format_spec = ">13.2%" if format_spec.endswith("%") else ">13.4g"
        lines = [
            f"{title} on each device's {examples}:",
            " " * 11 + "".join(f"{column.replace('_', ' '):>13}" for column in columns),
        ]
        for method, scores in self.scores.items():
            values = self.spread(method).get(metric, {}) | {"test": scores["test"].get(metric)}
            line = f"  {method:<9}"
            for column in columns:
                value = values.get(column)
                line += f"{'diverged':>13}" if value is None else format(value, format_spec)
            lines.append(line)
        return lines


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` for the duration of the context.

    Raise `FedgeError` if it is already locked, or is not new, empty or the output of an earlier simulation.
    """
    if directory.exists():
        if not directory.is_dir():
            raise FedgeError(f"{directory} is a file. Set --out to a directory.")
        file_names = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
        if "state.sqlite" in file_names:
            raise FedgeError(
                f"{directory} holds a real run, which a simulation would overwrite. Choose another --out."
            )
        if file_names and not _is_summary_file(directory / SUMMARY_FILE):
            raise FedgeError(
                f"{directory} holds files that no simulation wrote. Choose a new or empty --out."
            )
    with lock_directory(directory, f"Another simulation is writing to {directory}. Choose another --out."):
        yield


def write_results(directory: Path, disk: Disk, summary: dict[str, Any]) -> None:
    """Write `summary` and the output files on the run's `disk` to `directory`, replacing earlier results."""
    encoded_summary = msgspec.json.encode({"fedge_simulation": SUMMARY_VERSION, **summary})
    write_atomically(directory / SUMMARY_FILE, msgspec.json.format(encoded_summary) + b"\n")
    for name in _OPTIONAL_FILES - set(disk.list_files()):
        (directory / name).unlink(missing_ok=True)
    for name in disk.list_files():
        if not name.startswith(("journal-", "upload-")):
            write_atomically(directory / name, disk.read(name))


def _is_summary_file(path: Path) -> bool:
    return path.is_file() and b'"fedge_simulation"' in path.read_bytes()[:40]
