"""The durable state of deployment. The server and the commands share it, so either may run alone."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import msgspec

from broker_server.common.database import Database
from broker_server.deployment import model_archive
from broker_server.deployment.catalog import MAX_BEST_MODEL_COUNT, Catalog
from broker_server.deployment.records import DeploymentEvent, DeviceTags, ModelRecord, RunOutcome
from broker_server.stage.stage import Stage
from fedge.protocol.manifest import Manifest
from fedge.storage import DirectoryDisk, Disk, MemoryDisk

DATABASE_FILE = "deployments.sqlite"
ARCHIVE_DIRECTORY = "models"
SCHEMA_VERSION = 2  # `Database` reserves version 1 for files without checksums.
_SCHEMA = [
    "CREATE TABLE models (id BLOB PRIMARY KEY, record) WITHOUT ROWID",
    "CREATE TABLE events (sequence INTEGER PRIMARY KEY, model, record)",
    # The best model so far of each job that publishes it.
    "CREATE TABLE best_models (sequence INTEGER PRIMARY KEY, name TEXT UNIQUE, model)",
    "CREATE TABLE outcomes (run TEXT PRIMARY KEY, record) WITHOUT ROWID",
    # The model in each slot of a device, as it last reported.
    "CREATE TABLE holdings (device TEXT PRIMARY KEY, slots) WITHOUT ROWID",
]


class DeploymentStore:
    """The models, the log of deployments and rollbacks, and the models that each device holds."""

    def __init__(self, database: Database | None = None, disk: Disk | None = None) -> None:
        """Use `database`, and `disk` for the models' files. Both are in memory by default."""
        self._database = database or Database(None)
        self._disk = disk or MemoryDisk()
        self.close = self._database.close
        self._database.create_schema(SCHEMA_VERSION, _SCHEMA)
        self._cached_catalog: tuple[int, Catalog] | None = None  # With SQLite's `data_version`.
        self._latest_delivery: dict[bytes, Stage] = {}  # It is about to be read, unless it has been.

    @classmethod
    def open(cls, home_path: Path) -> Self:
        """Open or create the store in the home directory `home_path`. Raise FedgeError if it is damaged."""
        archive_path = home_path / ARCHIVE_DIRECTORY
        hint = f"Restore it from a backup, or delete it and {archive_path}, and run `fedge deploy` again."
        database = Database(home_path / DATABASE_FILE, any(archive_path.glob("model-*")), hint)
        return cls(database, DirectoryDisk(archive_path))

    def get_catalog(self) -> Catalog:
        """Return the current catalog, which is the same object until a process changes the store."""
        data_version = self._database.query_value("PRAGMA data_version")
        if not self._cached_catalog or self._cached_catalog[0] != data_version:
            # One statement reads a consistent state, even while another process writes.
            rows = self._database.execute(
                "SELECT 0, 0, record FROM models UNION ALL SELECT 1, sequence, record FROM events"
                " UNION ALL SELECT 2, -sequence, model FROM best_models ORDER BY 1, 2"
            )
            tables: tuple[list[bytes], ...] = [], [], []
            event_indices = []
            for table_index, sequence, value in rows:
                tables[table_index].append(value)
                if table_index == 1:
                    event_indices.append(sequence - 1)
            models = (msgspec.msgpack.decode(record, type=ModelRecord) for record in tables[0])
            events = [msgspec.msgpack.decode(record, type=DeploymentEvent) for record in tables[1]]
            catalog = Catalog({model.id: model for model in models}, events, tables[2], event_indices)
            self._cached_catalog = data_version, catalog
        return self._cached_catalog[1]

    def forget_runs(self, run_names: set[str], device_tags: DeviceTags) -> set[str]:
        """Delete the models of those of `run_names` that are neither deployed nor one rollback away.

        Return the names of those runs. Their entries leave the log once they are old and held by no device.
        """
        if not run_names:
            return set()
        with self.transaction():
            catalog = self.get_catalog()
            forgotten_names = run_names - {model.run for model in catalog.list_needed_models(device_tags)}
            forgotten_ids = {model.id for model in catalog.models.values() if model.run in forgotten_names}
            # The latest models come first, since they most likely share the blobs, which ends the search.
            model_ids = dict.fromkeys([*(event.model_id for event in catalog.events[::-1]), *catalog.models])
            kept_ids = (model_id for model_id in model_ids if model_id not in forgotten_ids)
            model_archive.remove_unshared_blobs(self._disk, forgotten_ids, kept_ids)
            for model_id in forgotten_ids:
                model_archive.remove_delivery(self._disk, model_id)
            self._database.executemany("DELETE FROM outcomes WHERE run = ?", zip(forgotten_names))
            self._compact_log(catalog, device_tags)
        self._database.checkpoint()  # Otherwise the write-ahead log grows with each run, up to 4 MB.
        return forgotten_names

    def _compact_log(self, catalog: Catalog, device_tags: DeviceTags) -> None:
        """Delete the records and events of the models that have no file, if that changes no slot."""
        held_ids = {model.id for slots in self.read_holdings().values() for model in slots.values()}
        deleted_ids = model_archive.select_deleted_models(self._disk, catalog.models.keys() - held_ids)
        removed_ids = catalog.select_removable_models(deleted_ids, device_tags)
        self._database.executemany("DELETE FROM models WHERE id = ?", zip(removed_ids))
        self._database.execute("DELETE FROM events WHERE model NOT IN (SELECT id FROM models)")

    def shorten_path(self, path: Path) -> Path:
        """Return `path` relative to the home directory if it is inside that, and else as an absolute path."""
        path = path.resolve()
        home_path = self._disk.path.parent.resolve() if isinstance(self._disk, DirectoryDisk) else None
        return path.relative_to(home_path) if home_path and path.is_relative_to(home_path) else path

    def read_outcome(self, run_name: str) -> RunOutcome | None:
        """Return whether the run `run_name` has deployed its model, or None if it has not finished."""
        record = self._database.query_value("SELECT record FROM outcomes WHERE run = ?", run_name)
        return msgspec.msgpack.decode(record, type=RunOutcome) if record else None

    def read_holdings(self) -> dict[str, dict[str, ModelRecord]]:
        """Return the model in each slot of each device. The slot "" is STATE/model.onnx."""
        rows = self._database.execute("SELECT device, slots FROM holdings").fetchall()
        models = self.get_catalog().models
        holdings_by_encoding = {}
        for encoded in {slots for _, slots in rows}:
            slots = msgspec.msgpack.decode(encoded, type=Manifest).items()
            holdings_by_encoding[encoded] = {slot: models[held] for slot, held in slots if held in models}
        return {device: holdings_by_encoding[encoded] for device, encoded in rows}

    def read_delivery(self, model_id: bytes) -> Stage:
        """Return the stage that delivers the model `model_id`. Raise FedgeError if its file is damaged."""
        return self._latest_delivery.pop(model_id, None) or model_archive.read_delivery(self._disk, model_id)

    def write_holdings(self, holdings: Mapping[str, Manifest]) -> None:
        """Store the model id in each slot of each device in `holdings`."""
        with self._database.transaction():
            self._database.executemany(
                "INSERT INTO holdings VALUES (?, ?) ON CONFLICT (device)"
                " DO UPDATE SET slots = excluded.slots WHERE slots != excluded.slots",
                ((device, msgspec.msgpack.encode(slots)) for device, slots in holdings.items()),
            )

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Hold the write lock, and commit the calls of the methods below atomically."""
        try:
            with self._database.transaction():
                yield
        finally:
            self._cached_catalog = None

    def add_model(self, model: ModelRecord, delivery: Stage) -> None:
        """Store `model` and the stage that delivers it."""
        model_archive.write_delivery(self._disk, model.id, delivery)
        self._latest_delivery = {model.id: delivery}
        record = msgspec.msgpack.encode(model)
        self._database.execute("INSERT OR REPLACE INTO models VALUES (?, ?)", (model.id, record))

    def add_event(self, event: DeploymentEvent) -> None:
        """Append `event` to the log, with the current time."""
        record = msgspec.msgpack.encode(msgspec.structs.replace(event, time=time.time()))
        self._database.execute("INSERT INTO events (model, record) VALUES (?, ?)", (event.model_id, record))

    def write_outcome(self, run_name: str, outcome: RunOutcome) -> None:
        """Replace the result of `read_outcome`."""
        record = msgspec.msgpack.encode(outcome)
        self._database.execute("INSERT OR REPLACE INTO outcomes VALUES (?, ?)", (run_name, record))

    def set_best_model(self, model: ModelRecord, delivery: Stage) -> None:
        """Store `model` as its job's best so far, and delete the best models that were replaced earlier."""
        execute = self._database.execute
        query = "SELECT id FROM models EXCEPT SELECT model FROM events EXCEPT SELECT model FROM best_models"
        for (model_id,) in execute(query).fetchall():
            execute("DELETE FROM models WHERE id = ?", (model_id,))
            model_archive.remove_delivery(self._disk, model_id)
        self.add_model(model, delivery)
        execute("INSERT OR REPLACE INTO best_models (name, model) VALUES (?, ?)", (model.name, model.id))
        execute(
            "DELETE FROM best_models WHERE sequence NOT IN"
            " (SELECT sequence FROM best_models ORDER BY sequence DESC LIMIT ?)",
            (MAX_BEST_MODEL_COUNT,),
        )
