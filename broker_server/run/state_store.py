"""A run's durable state in SQLite. One transaction commits a stage, so a crash never leaves half of one."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import numpy as np

from broker_server.aggregation import adaptive_clip, sketch_planner
from broker_server.aggregation.noisy_statistics import StatisticsEstimate
from broker_server.aggregation.secure_aggregation import SecureAggregationSession
from broker_server.collector.upload_admission import CommittedUpdate
from broker_server.common.database import Database
from broker_server.stage.journal import JournalEntry
from broker_server.stage.model_history import HistoryEntry, ModelHistory
from fedge.algorithms.fedavg import StateArrays
from fedge.model.layout import Vector
from fedge.model.onnx_export import Preprocessing
from fedge.protocol.messages import PrivacyParameters, TaskKind
from fedge.storage import Bytes, pack_arrays, unpack_arrays

PRIVACY_LEDGER_KEY = "privacy_ledger"  # In the metadata.
RUN_FORMAT_VERSION = 5  # This covers the whole run directory.
# The key, in the algorithm's state, of the change that has not been published yet.
RESIDUAL_KEY = "@residual"
# SQLite copies a value twice to write it, so a larger one is split into the rows NAME, NAME:1, NAME:2...
MAX_VALUE_BYTES = 2**22
_IS_LATER_PART = "name BETWEEN :name || ':' AND :name || ';'"
# These are stored apart from the rest of the algorithm's state, which can be several times the model's size.
_PLANNER_KEYS = (adaptive_clip.STATE_KEY, *sketch_planner.STATE_KEYS)
# Table names, column names and metadata keys are part of the stored format.
_SCHEMA = [
    # A row for each device: whether it is selected, how often it has been, and its last committed update.
    "CREATE TABLE parts (device TEXT PRIMARY KEY, invited, turns, stage DEFAULT 0, digest DEFAULT x'')"
    " WITHOUT ROWID",
    "CREATE INDEX awaited ON parts (invited) WHERE invited",
    # The recent deltas of the published model.
    "CREATE TABLE steps (stage INTEGER PRIMARY KEY, base, difference)",
    # The lines of metrics.jsonl and rounds.jsonl.
    "CREATE TABLE rounds (round INTEGER PRIMARY KEY, metrics, record)",
]


class RunProgress(msgspec.Struct, frozen=True):
    """The position of a run, and what its current round has measured so far."""

    # The kind of the open stage.
    kind: TaskKind = msgspec.field(name="kind")
    stage: int = msgspec.field(default=1, name="stage")
    round: int = msgspec.field(default=1, name="round")
    elapsed_seconds: float = msgspec.field(default=0.0, name="seconds")
    # The current round's lines of metrics.jsonl and rounds.jsonl, so far.
    metrics: dict[str, Any] = msgspec.field(default_factory=dict, name="metrics")
    round_record: dict[str, Any] = msgspec.field(default_factory=dict, name="record")
    preprocessing: Preprocessing | None = msgspec.field(default=None, name="preprocessing")
    delivered: bool = msgspec.field(default=False, name="delivered")
    best_metrics: dict[str, float | int] = msgspec.field(default_factory=dict, name="best")
    # Set if the run has ended before its last round.
    stop_reason: str = msgspec.field(default="", name="stopped")
    privacy_budget_exhausted: bool = msgspec.field(default=False, name="exhausted")
    # The largest epsilon that any device has spent.
    epsilon: float = msgspec.field(default=0.0, name="epsilon")
    # Whether the open stage evaluates the starting model that `--from` gave.
    scoring_start: bool = msgspec.field(default=False, name="scoring_start")
    # That model's metrics on the devices' holdout sets, without a name prefix.
    start_scores: dict[str, float | int] = msgspec.field(default_factory=dict, name="start_scores")
    # The size of the fleet in the last training stage, and the number of updates in it.
    fleet_size: int = msgspec.field(default=0, name="fleet_size")
    update_count: int = msgspec.field(default=0, name="update_count")
    # The largest sum of squared norms of any cohort in the last secure sum of updates, or 0 if unknown.
    squared_norm: float = msgspec.field(default=0.0, name="squared_norm")
    # The threshold that the last finished round measured, until the model changes again.
    anomaly_threshold: float | None = msgspec.field(default=None, name="anomaly_threshold")
    # The id of the deployed model that devices score in the first stage, whether they still do, and how well.
    baseline_id: str | None = msgspec.field(default=None, name="baseline")
    scoring_baseline: bool = msgspec.field(default=False, name="scoring_baseline")
    baseline_scores: dict[str, float | int] = msgspec.field(default_factory=dict, name="baseline_scores")
    # Set if devices release feature statistics with noise, which takes several stages.
    statistics: StatisticsEstimate | None = msgspec.field(default=None, name="statistics")
    # The parameters of differential privacy in the last training stage that was opened.
    privacy: PrivacyParameters | None = msgspec.field(default=None, name="privacy")

    @property
    def trained_round_count(self) -> int:
        """The number of rounds that have trained the model. The last may still await its evaluation."""
        return self.round if "devices" in self.metrics else self.round - 1

    @property
    def participation_rate(self) -> float:
        """The fraction of the fleet that took part in the last training stage, or 1 before the first."""
        return self.update_count / self.fleet_size if 0 < self.update_count < self.fleet_size else 1.0


class ServerState(NamedTuple):
    """The model as published, and the algorithm's broadcast and state in full precision."""

    model: Vector
    broadcast: Vector
    algorithm_state: StateArrays
    # A stored state lacks `RESIDUAL_KEY`, so that the residual takes no memory during aggregation.
    read_residual: Callable[[], Vector | None] = lambda: None

    def get_published_vector(self) -> Vector:
        """Return the model followed by the broadcast, which is the vector that devices download."""
        return np.concatenate([self.model, self.broadcast]) if len(self.broadcast) else self.model


class RunStateStore:
    """Typed access to a run's database. Methods that write must be called inside `transaction()`.

    Another thread may read the server's state.
    """

    def __init__(self, database: Database, validate_version_1: Callable[["RunStateStore"], None]) -> None:
        """Create or open the schema. `validate_version_1` checks an old database before it is migrated."""
        self._database = database
        # A trigger takes the GIL inside SQLite's mutex, so a query on another thread could deadlock.
        self._lock = database.lock
        self.get_metadata = database.get_metadata
        self.set_metadata = database.set_metadata
        self.make_corruption_error = database.make_corruption_error
        database.create_schema(RUN_FORMAT_VERSION, _SCHEMA, lambda: validate_version_1(self))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the writes of the block atomically."""
        with self._lock, self._database.transaction():
            yield

    def clear(self) -> None:
        """Delete everything that is stored."""
        for table in ("facts", "parts", "steps", "rounds"):
            self._database.execute(f"DELETE FROM {table}")

    def read_progress(self) -> RunProgress:
        """Return the committed progress."""
        return msgspec.json.decode(self.get_metadata("progress"), type=RunProgress)

    def write_progress(self, progress: RunProgress) -> None:
        """Replace the stored progress."""
        self.set_metadata(progress=msgspec.json.encode(progress))

    def read_secure_session(self) -> SecureAggregationSession | None:
        """Return the secure-aggregation session that is between two phases, if there is one."""
        encoded = self.get_metadata("summing")
        return msgspec.msgpack.decode(encoded, type=SecureAggregationSession) if encoded else None

    def write_secure_session(self, session: SecureAggregationSession | None) -> None:
        """Store `session`, or delete the stored one if it is None."""
        self.set_metadata(summing=session and msgspec.msgpack.encode(session))

    def read_server_state(self, model_size: int) -> ServerState:
        """Return the state for a model of `model_size` weights, in new arrays."""
        model, broadcast = np.split(self.read_published_vector(), [model_size])
        algorithm_state = self._read_arrays("state") | self._read_arrays("planner_state")
        return ServerState(model, broadcast, algorithm_state, self._read_residual)

    def read_published_vector(self) -> Vector:
        """Return the result of `ServerState.get_published_vector`."""
        return self._read_vector("weights")

    def read_planner_state(self) -> StateArrays:
        """Return at least the part of `algorithm_state` from which a round's clip and sketch are planned."""
        is_separate = self.get_metadata("planner_state") is not None  # Format version 4 has one value.
        return self._read_arrays("planner_state" if is_separate else "state")

    def read_model_history(self, tensor_sizes: tuple[int, ...]) -> ModelHistory:
        """Return the published model, whose tensors have `tensor_sizes`, with its recent deltas."""
        deltas = [HistoryEntry(*row) for row in self._database.execute("SELECT * FROM steps ORDER BY stage")]
        return ModelHistory.from_snapshot(b"".join(self._read_parts("snapshot")), tensor_sizes, deltas)

    def read_delta(self, stage: int) -> bytes:
        """Return the delta that `stage` has added to the stored history."""
        with self._lock:
            return bytes(self._database.query_value("SELECT difference FROM steps WHERE stage = ?", stage))

    def write_server_state(self, state: ServerState, history: ModelHistory) -> None:
        """Store `state`, and remove its residual. Store `history`, of which only the last delta is new."""
        self._write_parts("residual", state.algorithm_state.pop(RESIDUAL_KEY, np.zeros(0, np.float32)).data)
        self._write_parts("weights", state.get_published_vector().data)
        arrays = dict(state.algorithm_state)
        planner_arrays = {key: arrays.pop(key) for key in _PLANNER_KEYS if key in arrays}
        self._write_parts("state", pack_arrays(arrays))
        self._write_parts("planner_state", pack_arrays(planner_arrays))
        self._write_parts("snapshot", history.snapshot)
        oldest_stage = history.deltas[0].stage if history.deltas else 2**62
        self._database.execute("DELETE FROM steps WHERE stage < ?", (oldest_stage,))
        self._database.executemany("INSERT INTO steps VALUES (?, ?, ?)", history.deltas[-1:])

    def read_best_model(self) -> Vector:
        """Return the weights that had the best metrics so far."""
        return self._read_vector("best")

    def write_best_model(self, model: Vector) -> None:
        """Store `model` as the weights with the best metrics."""
        self._write_parts("best", model.data)

    def read_starting_model(self) -> Vector:
        """Return the weights that `--from` gave the run."""
        return self._read_vector("start")

    def write_starting_model(self, model: Vector) -> None:
        """Store `model` as the weights that `--from` gave the run."""
        self._write_parts("start", model.data)

    def list_selected_devices(self) -> list[str]:
        """Return the devices that were selected and have no committed update for that task."""
        return [device for (device,) in self._database.execute("SELECT device FROM parts WHERE invited")]

    def list_latest_devices(self) -> list[str]:
        """Return the devices whose updates were committed last."""
        query = "SELECT device FROM parts WHERE stage = (SELECT max(stage) FROM parts)"
        return [device for (device,) in self._database.execute(query)]

    def get_selection_counts(self) -> dict[str, int]:
        """Return how often each device has been selected to train."""
        return dict(self._database.execute("SELECT device, turns FROM parts"))

    def get_committed_update(self, device: str) -> CommittedUpdate:
        """Return the stage and the digest of the last committed update of `device`."""
        query = "SELECT stage, digest FROM parts WHERE device = ?"
        return CommittedUpdate(*self._database.execute(query, (device,)).fetchone() or ())

    def record_selections(self, selection_counts: Iterable[tuple[str, int]]) -> None:
        """Mark each device in `selection_counts` as selected, and store its new count."""
        self._database.executemany(
            "INSERT INTO parts (device, invited, turns) VALUES (?, 1, ?)"
            " ON CONFLICT (device) DO UPDATE SET invited = 1, turns = excluded.turns",
            selection_counts,
        )

    def record_committed_updates(self, entries: Iterable[JournalEntry]) -> None:
        """Record each of `entries` as its device's last committed update."""
        rows = ((entry.stage, entry.digest, entry.device) for entry in entries)
        query = "UPDATE parts SET stage = ?, digest = ?, invited = 0 WHERE device = ?"
        self._database.executemany(query, rows)

    def clear_selections(self) -> None:
        """Mark every device as not selected."""
        self._database.execute("UPDATE parts SET invited = 0 WHERE invited")

    def add_round(self, round_number: int, metrics: bytes, record: bytes) -> None:
        """Store a finished round's `metrics` and `record`, which are JSON."""
        self._database.execute("INSERT INTO rounds VALUES (?, ?, ?)", (round_number, metrics, record))

    def read_rounds(self) -> Iterator[tuple[bytes, bytes]]:
        """Return each finished round's metrics and record as JSON, in order."""
        return self._database.execute("SELECT metrics, record FROM rounds ORDER BY round")

    def _read_residual(self) -> Vector | None:
        residual = self._read_vector("residual")
        return residual if len(residual) else None

    def _read_arrays(self, name: str) -> StateArrays:
        return unpack_arrays(b"".join(self._read_parts(name)))

    def _read_vector(self, name: str) -> Vector:
        """Return the float32 values that are stored as `name`, as a new array."""
        query = f"SELECT total(length(value)) FROM facts WHERE name = :name OR {_IS_LATER_PART}"
        with self._lock:
            content = np.empty(int(self._database.execute(query, {"name": name}).fetchone()[0]), np.uint8)
            offset = 0
            for part in self._read_parts(name):
                content.data[offset : offset + len(part)] = part
                offset += len(part)
        return content.view(np.float32)

    def _read_parts(self, name: str) -> Iterator[bytes]:
        for index in itertools.count():
            part = self.get_metadata(_get_part_name(name, index))
            if not part:
                return
            yield part

    def _write_parts(self, name: str, data: Bytes) -> None:
        self._database.execute(f"DELETE FROM facts WHERE {_IS_LATER_PART}", {"name": name})
        content = memoryview(data).cast("B") if len(data) else memoryview(b"")
        for index, start in enumerate(range(0, len(content) or 1, MAX_VALUE_BYTES)):
            self.set_metadata(**{_get_part_name(name, index): content[start : start + MAX_VALUE_BYTES]})


def _get_part_name(name: str, index: int) -> str:
    return f"{name}:{index}" if index else name
