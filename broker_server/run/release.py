"""Turns one set of a run's weights into a model that the deployment store can deliver.

The run directory holds all that this needs, so `fedge deploy` uses neither the job file nor a server.
"""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np
from msgspec import field

from broker_server.deployment.records import ModelRecord
from broker_server.run.output_files import (
    BEST_MODEL_FILE,
    MODEL_FILE,
    RECOVERY_HINT,
    RELEASE_FILE,
    SETTINGS_FILE,
    read_model,
)
from broker_server.run.stage_builder import Blobs, build_job_blobs
from broker_server.run.state_store import RunProgress
from broker_server.stage.model_history import ModelHistory
from broker_server.stage.stage import Stage
from fedge import _core, checksums
from fedge.algorithms import FedBN
from fedge.errors import FedgeError
from fedge.job import ClientJobConfig, Job
from fedge.model.input_spec import TensorSpec
from fedge.model.label import ModelLabel, add_label
from fedge.model.layout import Vector
from fedge.model.onnx_export import Preprocessing
from fedge.model.plan import Plan
from fedge.protocol.fields import shorten_digest
from fedge.protocol.manifest import DELIVERY_STAGE
from fedge.published import Published
from fedge.settings import Deployment, Fleet


class RunModel(NamedTuple):
    """One set of a run's weights."""

    file_name: str
    round: int  # The last round that has trained it, which is 0 for the starting model.
    weights: Vector
    preprocessing: Preprocessing


class Release(msgspec.Struct, frozen=True):
    """The parts of a run's job that all of its deployed models share."""

    job_blob: bytes = field(name="job")  # An encoded `ClientJobConfig`.
    shared_data: bytes = field(name="shared")
    tensor_sizes: tuple[int, ...] = field(name="tensor_sizes")
    fleet: Fleet = field(name="fleet")
    settings: Deployment = field(name="deployment")
    is_exclusive: bool = field(name="is_exclusive")
    is_personal: bool = field(name="is_personal")  # Each device completes the weights with its own.
    version: int = field(default=1, name="version")

    @classmethod
    def create(cls, job: Job, run_id: bytes, plan: Plan, shared_data: bytes, is_exclusive: bool) -> Self:
        """Describe the run `run_id` of `job`. `is_exclusive` is as in `ModelRecord`."""
        algorithm = job.make_algorithm()
        return cls(
            msgspec.msgpack.encode(job.make_client_config(run_id)),
            shared_data,
            algorithm.get_published_sizes(plan.layout),
            job.fleet,
            job.deployment,
            is_exclusive,
            isinstance(algorithm, FedBN),
        )

    @classmethod
    def read(cls, run_directory: Path, plan: Plan) -> Self:
        """Read the release of the run in `run_directory`. Raise FedgeError if it is damaged."""
        path = run_directory / RELEASE_FILE
        try:
            if path.exists():
                return msgspec.msgpack.decode(checksums.verify_checksum(path.read_bytes()), type=cls)
            # Release 0.1.0 wrote no such file.
            settings = msgspec.json.decode((run_directory / SETTINGS_FILE).read_bytes())
            settings.pop("lineage", None)
            return cls.create(
                Job.load(settings), _read_stored_value(run_directory, "id"), plan, b"", is_exclusive=True
            )
        except (OSError, ValueError, sqlite3.Error, FedgeError) as error:
            raise FedgeError(
                f"{path} is damaged or missing ({error}). "
                "Run `fedge serve --stay` with the run's job to write it again."
            ) from None

    @property
    def run_id(self) -> bytes:
        """The id of the run."""
        return self._decode_config().run_id

    def encode(self) -> bytes:
        """Return the content of the file that `read` reads."""
        return checksums.add_checksum(msgspec.msgpack.encode(self))

    def describe_model(self, model: RunModel, plan: Plan, run_path: Path) -> ModelRecord:
        """Return the record of `model`, whose run's directory is `run_path`."""
        config = self._decode_config()
        # Integer buffers are rounded in a model's file, so they are left out of its id.
        parameters_digest = _core.compute_digest(model.weights[: plan.layout.parameters].tobytes())
        identity = msgspec.msgpack.encode((config.run_id, model.round, parameters_digest))
        return ModelRecord(
            id=shorten_digest(_core.compute_digest(identity)),
            name=self.settings.name or config.name,
            job=config.name,
            run=run_path.name,
            round=model.round,
            run_id=config.run_id,
            path=str(run_path / model.file_name),
            interface=_compute_interface(config, plan, model.preprocessing),
            fleet=self.fleet,
            has_explicit_name=bool(self.settings.name),
            is_exclusive=self.is_exclusive,
            personal_scores={} if self.is_personal else None,
        )

    def build_delivery(
        self,
        model: RunModel,
        plan: Plan,
        plan_blobs: Blobs,
        history: ModelHistory | None = None,
    ) -> Stage:
        """Return the stage that delivers `model`, with the deltas of `history` if that ends in `model`."""
        config = self._decode_config()
        history = publish_exactly(model.weights, self.tensor_sizes, history).load_deltas()
        blobs = build_job_blobs(self.job_blob, plan_blobs, model.preprocessing, self.shared_data)
        # The round sets the learning rate and the seed of any fine-tuning.
        round_number = min(model.round + 1, config.rounds)
        return Stage(
            config.run_id, DELIVERY_STAGE, "deliver", round_number, DELIVERY_STAGE, plan, blobs, history, ()
        )

    def _decode_config(self) -> ClientJobConfig:
        return msgspec.msgpack.decode(self.job_blob, type=ClientJobConfig)


def publish_exactly(
    weights: Vector, tensor_sizes: tuple[int, ...], history: ModelHistory | None = None
) -> ModelHistory:
    """Return `history` if it ends in `weights`, or else a new one of them with a broadcast of zeros."""
    if history and history.model.starts_with(np.ascontiguousarray(weights, np.float32)):
        return history
    vector = np.pad(weights, (0, sum(tensor_sizes) - len(weights)))
    return ModelHistory(Published.first(vector, tensor_sizes, [True] * len(tensor_sizes)), tensor_sizes)


def label_export(onnx: bytes, run_path: Path, plan: Plan, weights: Vector) -> bytes:
    """Return the export `onnx` of a run's `weights` with the label that devices give it, if that is known."""
    path = run_path / MODEL_FILE if run_path.is_dir() else run_path
    if not path.with_name(RELEASE_FILE).exists():
        return onnx
    model = RunModel(path.name, read_model_round(path), weights, Preprocessing())
    record = Release.read(path.parent, plan).describe_model(model, plan, path.resolve().parent)
    return add_label(onnx, ModelLabel(record.job, record.run, record.round, record.id.hex()))


def read_model_round(path: Path) -> int:
    """Return the last round that has trained the model in a run's file at `path`."""
    _, metadata = read_model(path)
    if metadata and metadata.round is not None:
        return metadata.round
    if path.name == BEST_MODEL_FILE:  # Release 0.1.0 recorded no round in the file.
        return int(_read_stored_progress(path.parent).best_metrics.get("round", 0))
    return _read_stored_progress(path.parent).trained_round_count


def was_delivered_unversioned(path: Path) -> bool:
    """Return whether a release that kept no record of deployments has delivered the model at `path`."""
    _, metadata = read_model(path)
    return (not metadata or metadata.round is None) and _read_stored_progress(path.parent).delivered


def _read_stored_progress(run_directory: Path) -> RunProgress:
    try:
        return msgspec.json.decode(_read_stored_value(run_directory, "progress"), type=RunProgress)
    except (sqlite3.Error, ValueError) as error:
        raise FedgeError(f"The state of {run_directory} cannot be read ({error}). {RECOVERY_HINT}") from None


def _read_stored_value(run_directory: Path, name: str) -> bytes:
    """Read the value `name` from the run's database, which is neither migrated nor locked."""
    uri = f"{(run_directory / 'state.sqlite').resolve().as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, uri=True)) as connection:
        row = connection.execute("SELECT CAST(value AS BLOB) FROM facts WHERE name = ?", (name,)).fetchone()
    return bytes(row[0]) if row else b""


def _compute_interface(config: ClientJobConfig, plan: Plan, preprocessing: Preprocessing) -> int:
    """Return a checksum of what an application passes to the model, and of what its output means."""
    specs: list[Mapping[str, TensorSpec | None]] = [
        plan.named_inputs or {"x": plan.x},
        plan.named_targets or {"y": plan.y},
    ]
    shapes = [{name: spec and (spec.shape, spec.dtype) for name, spec in group.items()} for group in specs]
    names = preprocessing.columns, preprocessing.categories, preprocessing.classes, config.data.label
    return checksums.compute_checksum(
        shapes, plan.class_count, names, preprocessing.sample_rate, preprocessing.tokenizer
    )
