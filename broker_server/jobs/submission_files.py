"""A submission: a directory with everything that a server needs to run a job without its original files."""

import fcntl
import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import field

from broker_server.fleet.job_queue import SUBMISSIONS_DIRECTORY, JobQueue
from broker_server.run.initialization import InitialModel, StoredInitialModel
from broker_server.run.lineage import Ancestor
from fedge.data.text import TOKENIZER_FILE
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.model.onnx_export import Preprocessing, decompress_tokenizer
from fedge.model.plan import Plan
from fedge.storage import DirectoryDisk

RECORD_FILE = ".submission"
MODEL_PLAN_FILE = "model.plan"
MAX_CODE_BYTES = 64 * 2**20
_CHECKSUM_SIZE = 4


class SubmissionRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `RECORD_FILE`, after its CRC-32."""

    version: Literal[1] = field(default=1, name="version")
    job_values: dict[str, Any] = field(name="job")  # Its relative paths refer to the submission.
    seeds: tuple[int, ...] = field(name="seeds")
    preprocessing: Preprocessing | None = field(name="preprocessing")
    lineage: tuple[Ancestor, ...] = field(name="lineage")  # This is empty without `--from`.
    file_checksums: dict[str, int] = field(name="file_checksums")


class Submission:
    """Reads the submission in `directory`. The constructor raises FedgeError if a file is corrupt."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        path = directory / RECORD_FILE
        try:
            data = path.read_bytes()
            if int.from_bytes(data[:_CHECKSUM_SIZE]) != zlib.crc32(data[_CHECKSUM_SIZE:]):
                raise ValueError("checksum mismatch")
            self.record = msgspec.msgpack.decode(data[_CHECKSUM_SIZE:], type=SubmissionRecord)
            for name, expected_checksum in self.record.file_checksums.items():
                path = directory / name
                if _compute_file_checksum(path) != expected_checksum:
                    raise ValueError("checksum mismatch")
        except (FileNotFoundError, ValueError, msgspec.DecodeError) as error:
            raise FedgeError(f"{path} is damaged or missing ({error}). Submit the job again.") from None

    def load_job(self) -> Job:
        """Return the job. This executes its custom algorithm's file, if it has one."""
        return Job.load(self.record.job_values, base_directory=self._directory.resolve())

    def load_model(self) -> InitialModel:
        """Return the compiled model, with the weights of `--from` if that was given."""
        record = self.record
        model = InitialModel(
            *Plan.load(self._directory / MODEL_PLAN_FILE), record.preprocessing, record.seeds
        )
        return StoredInitialModel.create(model, record.lineage) if record.lineage else model


def write_submission(
    directory: Path, job: Job, job_values: dict[str, Any], model: InitialModel, copies_data: bool
) -> None:
    """Durably store `job`, which was loaded from `job_values`, its files and `model` in `directory`.

    Without `copies_data`, each run reads `evaluation.data` and `data.shared` from their original paths.
    """
    replacements = {"model.source": MODEL_PLAN_FILE}
    for key, reference in (("aggregation.rule", job.rule), ("algorithm.name", job.algorithm_name)):
        if ":" in reference:
            replacements[key] = _copy_code(key, reference, job.base_directory, directory)
    for key, name in (("evaluation.data", job.evaluation.data), ("data.shared", job.data.shared)):
        if name:
            path = (job.base_directory / name).resolve()
            # A table of file names refers to other files, and a SQLite database may have a write-ahead log.
            is_self_contained = path.is_file() and not job.data.file and not Path(f"{path}-wal").exists()
            replacements[key] = str(path)
            if copies_data and is_self_contained:
                replacements[key] = _get_stored_name(key, name)
                _copy_file(path, directory / replacements[key])
    if job.data.tokenizer:
        tokenizer = decompress_tokenizer(job.build_preprocessing(model.plan.input_shape).tokenizer)
        (directory / TOKENIZER_FILE).write_bytes(tokenizer.encode())
        replacements["data.tokenizer"] = TOKENIZER_FILE
    model.plan.save(directory / MODEL_PLAN_FILE, model.weights)

    stored_values = dict(job_values)
    for key, value in replacements.items():
        table_name, _, name = key.partition(".")
        table = stored_values.get(table_name, {})
        stored_values[table_name] = {k: v for k, v in table.items() if k.lower() != name} | {name: value}
    file_checksums = {}
    for path in sorted(filter(Path.is_file, directory.rglob("*"))):
        DirectoryDisk(path.parent).sync(path.name)
        file_checksums[str(path.relative_to(directory))] = _compute_file_checksum(path)
    record = SubmissionRecord(
        job_values=stored_values,
        seeds=model.seeds,
        preprocessing=model.preprocessing,
        lineage=model.lineage if isinstance(model, StoredInitialModel) else (),
        file_checksums=file_checksums,
    )
    data = msgspec.msgpack.encode(record)
    DirectoryDisk(directory).write(
        RECORD_FILE, zlib.crc32(data).to_bytes(_CHECKSUM_SIZE) + data, private=True
    )


def compute_submission_digest(directory: Path) -> str:
    """Return a hex digest of the record in `directory`, which covers the job and every file's checksum."""
    return hashlib.sha256((directory / RECORD_FILE).read_bytes()).hexdigest()


@contextmanager
def create_submission_directory(home: Path) -> Iterator[Path]:
    """Yield a new directory, which `remove_unused_submissions` keeps until the context or process ends."""
    parent = DirectoryDisk(home / SUBMISSIONS_DIRECTORY).path
    directory = parent / os.urandom(8).hex()
    with _lock_path(parent, fcntl.LOCK_SH):
        directory.mkdir(mode=0o700)
        yield directory


def remove_unused_submissions(home: Path, queue: JobQueue) -> None:
    """Delete the submissions that no active entry of `queue` needs, unless a job is being submitted."""
    parent = home / SUBMISSIONS_DIRECTORY
    with suppress(BlockingIOError, FileNotFoundError), _lock_path(parent, fcntl.LOCK_EX | fcntl.LOCK_NB):
        used_ids = {entry.submission_id for entry in queue.list_entries(active_only=True)}
        for directory in parent.iterdir():
            if directory.name not in used_ids:
                shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _lock_path(path: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def _copy_code(key: str, reference: str, base_directory: Path, directory: Path) -> str:
    """Copy the modules and packages beside the code that `reference` names. Return the copy's reference."""
    location, _, attribute_name = reference.rpartition(":")
    source_directory = base_directory
    if location.endswith(".py"):
        source_directory = (base_directory / location).parent
        location = _get_stored_name(key, location)
        directory = (directory / location).parent
    package_paths = [path.parent for path in source_directory.glob("*/__init__.py")]
    if not location.endswith(".py"):  # It may be a namespace package.
        package_paths.append(source_directory / location.partition(".")[0])
    paths = {*source_directory.glob("*.py"), *(p for root in package_paths for p in root.rglob("*.py"))}
    paths = set(filter(Path.is_file, paths))
    if sum(path.stat().st_size for path in paths) > MAX_CODE_BYTES:
        raise FedgeError(
            f"{key}: the Python files in {source_directory} exceed {MAX_CODE_BYTES >> 20} MiB. "
            "Move the job's code to a directory of its own."
        )
    for path in paths:
        _copy_file(path, directory / path.relative_to(source_directory))
    return f"{location}:{attribute_name}"


def _get_stored_name(key: str, name: str) -> str:
    """Return `name` if it is a path within the job's directory, or else one in a directory called `key`."""
    path = Path(name)
    return f"{key}/{path.name}" if path.is_absolute() or ".." in path.parts else name


def _copy_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


def _compute_file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum
