"""Writes the files in a run directory that users read. All of them are derived from the state store."""

import time
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from broker_server.run.lineage import Ancestor
from broker_server.run.output_files import (
    BEST_MODEL_FILE,
    METRICS_FILE,
    PLAN_FILE,
    PREPROCESSING_FILE,
    ROUNDS_FILE,
    SETTINGS_FILE,
    ModelMetadata,
    encode_model,
)
from broker_server.run.privacy_statement import build_statement
from broker_server.run.state_store import RunProgress
from fedge.job import Job
from fedge.metrics.names import get_threshold_key
from fedge.model.layout import Vector
from fedge.model.onnx_export import Preprocessing
from fedge.model.plan import Plan
from fedge.storage import Disk

# A model file includes the frozen weights, so with this many bytes of them it can take longer than a round.
MIN_DEFERRED_FROZEN_BYTES = 4 << 20
MAX_WRITE_TIME_FRACTION = 0.05


class ArtifactWriter:
    """Writes a run's settings, metrics, round records, preprocessing and model files."""

    def __init__(
        self, disk: Disk, plan: Plan, plan_checksum: int, job: Job, lineage: Sequence[Ancestor]
    ) -> None:
        """`plan_checksum`, the privacy settings of `job` and `lineage` go into each model file's metadata."""
        self._disk = disk
        self._plan = plan
        self._plan_checksum = plan_checksum
        self._job = job
        self._threshold_key = get_threshold_key(job.evaluation)
        self._lineage = lineage
        frozen_bytes = sum(len(tensor.data) for tensor in plan.constants.values())
        self._can_defer_models = frozen_bytes >= max(MIN_DEFERRED_FROZEN_BYTES, 4 * plan.layout.size)
        self._deferred_models: dict[str, tuple[Vector, RunProgress]] = {}  # By file name.
        self._next_write_at = 0.0

    def write_settings(self, settings: dict[str, Any]) -> None:
        """Write the job's effective `settings` as JSON."""
        self._disk.write(SETTINGS_FILE, msgspec.json.format(msgspec.json.encode(settings)) + b"\n")

    def write_preprocessing(self, preprocessing: Preprocessing | None) -> None:
        """Write `preprocessing` as JSON. None means that the feature statistics are not known yet."""
        self._disk.write(PREPROCESSING_FILE, msgspec.json.encode(preprocessing))

    def write_rounds(self, rounds: Iterable[tuple[bytes, bytes]]) -> None:
        """Replace the metrics file and the rounds file with the JSON lines in `rounds`."""
        rounds = list(rounds)
        self._disk.write(METRICS_FILE, b"".join(metrics + b"\n" for metrics, _ in rounds))
        self._disk.write(ROUNDS_FILE, b"".join(record + b"\n" for _, record in rounds))

    def append_round(self, metrics: bytes, record: bytes) -> None:
        """Append one round's JSON lines to the metrics file and the rounds file."""
        self._disk.append(METRICS_FILE, metrics + b"\n")
        self._disk.append(ROUNDS_FILE, record + b"\n")

    def update_model(self, model: Vector, progress: RunProgress, *file_names: str) -> None:
        """Like `write_model`, but defer a mostly frozen model if writing would slow the rounds down."""
        if not self._can_defer_models:
            self.write_model(model, progress, *file_names)
            return
        self._deferred_models |= dict.fromkeys(file_names, (model.copy(), progress))
        self.write_due_models()

    def write_due_models(self) -> None:
        """Write the deferred models, unless that would exceed `MAX_WRITE_TIME_FRACTION`."""
        if self._deferred_models and time.monotonic() >= self._next_write_at:
            self.flush_models()

    def flush_models(self) -> None:
        """Write the models that `update_model` has deferred."""
        started_at = time.monotonic()
        for file_name, (model, progress) in list(self._deferred_models.items()):
            self.write_model(model, progress, file_name)
        self._next_write_at = started_at + (time.monotonic() - started_at) / MAX_WRITE_TIME_FRACTION

    def write_model(self, model: Vector, progress: RunProgress, *file_names: str) -> None:
        """Write the weights `model` to each of `file_names`, with the epsilon that `progress` has spent."""
        if not file_names:
            return
        file_checksums = {
            PLAN_FILE: self._plan_checksum,
            PREPROCESSING_FILE: zlib.crc32(msgspec.json.encode(progress.preprocessing)),
        }
        current_run = Ancestor.create(self._job.resolved_privacy, self._job.data, progress.epsilon)
        round_number = progress.trained_round_count
        threshold = progress.anomaly_threshold
        if BEST_MODEL_FILE in file_names:
            threshold = progress.best_metrics.get(self._threshold_key)
            round_number = int(progress.best_metrics["round"])
        lineage = [*self._lineage, current_run]
        metadata = ModelMetadata(
            file_checksums, lineage, round=round_number, privacy=build_statement(lineage)
        )
        if threshold is not None:
            metadata = msgspec.structs.replace(metadata, anomaly_threshold=threshold)
        content = encode_model(self._plan.view_state_dict(model), metadata)
        for file_name in file_names:
            self._disk.write(file_name, content)
            self._deferred_models.pop(file_name, None)
