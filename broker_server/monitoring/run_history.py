"""The settings and the finished rounds of a run, read incrementally from its directory."""

from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from broker_server.coordinator.traffic_log import Traffic, read_extra_traffic
from broker_server.monitoring import formatting
from broker_server.monitoring.class_tables import ClassTable, build_class_tables
from broker_server.monitoring.jsonl_reader import JsonlReader
from broker_server.monitoring.participation import ParticipationHistory
from broker_server.run.output_files import METRICS_FILE, PLAN_FILE, ROUNDS_FILE, SETTINGS_FILE
from fedge.errors import FedgeError
from fedge.model.plan import Plan

ESTIMATE_WINDOW_ROUNDS = 20  # The mean duration of this many recent rounds predicts the remaining time.
STALL_MARGIN_SECONDS = 5.0
_SUMMED_METRICS = ("devices", "bytes_up", "bytes_down", "seconds")


class RunHistory:
    """A read-only view of the run in `directory`. Reading a corrupt file raises `FedgeError`."""

    def __init__(self, directory: Path, label: str) -> None:
        self.directory = directory
        self.label = label
        self.settings: dict[str, Any] = _read_settings(directory / SETTINGS_FILE)
        self.round_metrics: list[dict[str, float]] = []
        # The last value of each metric, since not every round has every metric.
        self.latest_metrics: dict[str, float] = {}
        self._latest_tables: dict[str, Any] = {}  # The same for the metrics that are not numbers.
        self.totals: dict[str, float] = dict.fromkeys(_SUMMED_METRICS, 0)
        self._metrics_reader = JsonlReader(directory / METRICS_FILE)
        self._rounds_reader = JsonlReader(directory / ROUNDS_FILE)
        self.read_new_rounds()

    @property
    def is_replaced(self) -> bool:
        """Whether a file was replaced or deleted, which makes this object out of date."""
        return self._metrics_reader.is_replaced or self._rounds_reader.is_replaced

    @cached_property
    def participation(self) -> ParticipationHistory:
        """The per-device record of each round."""
        return ParticipationHistory(self._rounds_reader)

    @cached_property
    def weight_count(self) -> int:
        """The number of values in the model."""
        return Plan.from_bytes((self.directory / PLAN_FILE).read_bytes()).layout.size

    @property
    def planned_rounds(self) -> int:
        """The job's `rounds` setting."""
        return int(self.settings["rounds"])

    @property
    def traffic(self) -> Traffic:
        """The traffic of the finished rounds and of everything outside them, such as the final delivery."""
        return self._extra_traffic.add(self.totals["bytes_up"], self.totals["bytes_down"])

    @property
    def total_bytes(self) -> int:
        """The sum of both directions of `traffic`."""
        return self.traffic.bytes_up + self.traffic.bytes_down

    @property
    def float32_bytes(self) -> int:
        """The traffic that the finished rounds would have caused without compression."""
        return formatting.compute_float32_bytes(self.weight_count, self.totals["devices"])

    @property
    def epsilon_budget(self) -> float | None:
        """The job's ε plus that of its initial model, or None if there is no privacy guarantee."""
        epsilon: float | None = self.settings.get("privacy", {}).get("epsilon")
        inherited_epsilon: float | None = self.settings.get("lineage", {}).get("epsilon", 0)
        return None if epsilon is None or inherited_epsilon is None else epsilon + inherited_epsilon

    def read_new_rounds(self) -> None:
        """Read the metrics of the rounds that have finished since the last call, and the other traffic."""
        self._extra_traffic = read_extra_traffic(self.directory)
        reader = self._metrics_reader
        reader.index_new_lines()
        for index in range(len(self.round_metrics), len(reader)):
            record = reader.read_line(index, dict[str, Any])
            metrics = {name: value for name, value in record.items() if type(value) in (int, float)}
            for name in ("round", *_SUMMED_METRICS):
                if name not in metrics:
                    raise reader.make_corruption_error(index, f"it has no number for {name}")
            self.round_metrics.append(metrics)
            self.latest_metrics |= metrics
            self._latest_tables |= {name: value for name, value in record.items() if name not in metrics}
            for name in _SUMMED_METRICS:
                self.totals[name] += metrics[name]

    def build_class_tables(self) -> list[ClassTable]:
        """Return the latest per-class results and confusion matrices."""
        try:
            return build_class_tables(self._latest_tables, self.settings.get("data", {}).get("classes", ()))
        except ValueError as error:
            raise FedgeError(f"{self.directory / METRICS_FILE} is damaged: {error}.") from None

    def estimate_seconds_left(self, stage_elapsed_seconds: float) -> float | None:
        """Estimate the remaining duration of the run from that of the recent rounds.

        Return None if no round has finished, or if `stage_elapsed_seconds` shows that the stage has stalled.
        """
        durations = [metrics["seconds"] for metrics in self.round_metrics[-ESTIMATE_WINDOW_ROUNDS:]]
        if not durations or stage_elapsed_seconds > 2 * max(durations) + STALL_MARGIN_SECONDS:
            return None
        remaining_rounds = self.planned_rounds - len(self.round_metrics)
        seconds_left = sum(durations) / len(durations) * remaining_rounds
        time_limit = self.settings.get("time_limit")
        if time_limit:
            seconds_left = min(seconds_left, time_limit - self.totals["seconds"])
        return max(seconds_left - stage_elapsed_seconds, 1)

    def close(self) -> None:
        """Close the run's files."""
        self._metrics_reader.close()
        self._rounds_reader.close()


def _read_settings(path: Path) -> dict[str, Any]:
    """Read a settings file. Raise `FedgeError` unless it is a JSON object with an integer `rounds`."""
    try:
        settings = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        msgspec.convert(settings.get("rounds"), int)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FedgeError(f"{path} is damaged: {error}.") from None
    return settings
