"""Copies a home directory as it was at one instant, while its server keeps running.

With the write lock of every database held, a read transaction is begun on each, and every other file is
opened. The locks are then released, and copying may take any time: the server replaces a file by renaming, or
appends to it, so an open file keeps its content. The copy is a state that a crash could have left.
"""

import os
import re
import resource
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from broker_server.common.database import Database
from broker_server.fleet.home_directory import check_fleet_exists
from fedge.errors import FedgeError
from fedge.storage import sync_path

LOCK_TIMEOUT_SECONDS = 60.0
# The server may hold one lock while it waits for another, so a longer wait for one lock releases all of them.
_LOCK_ATTEMPT_SECONDS = 0.1
_COPY_CHUNK_BYTES = 2**20
_MAX_OPEN_FILES = 10_240  # macOS allows no more.
_RUN_DATABASES = "runs/[!.]*/state.sqlite"
# These are locks, temporary files, databases, and files that each start writes again.
_EXCLUDED_PATHS = re.compile(
    r"(runs/[^/]+/|models/|broker/)?\.[^/]*(lock|new|serving)|([^/]+|runs/[^/]+/state)\.sqlite(-wal|-shm)?"
    r"|runs/\.[^/]*|broker/mosquitto|lost\+found"
)
_DAMAGE_HINT = "No backup was written. Repair it, or move it out of the home."


class _OpenFile(NamedTuple):
    """A file, and its size at the instant of the backup."""

    path: Path
    file: BinaryIO
    stat: os.stat_result


def back_up_home(home: str | Path, out: str | Path) -> None:
    """Copy `home` to the new directory `out`, which only its owner can read and which is itself a home.

    `out` appears only once it is complete and on disk. Raise FedgeError if it exists or is inside `home`,
    or if a database is damaged.
    """
    home, out = Path(home), Path(out)
    check_fleet_exists(home)
    if out.exists():
        raise FedgeError(f"{out} exists. Give --out a new name, such as one with today's date.")
    if out.resolve().is_relative_to(home.resolve()):
        raise FedgeError(
            f"{out} is inside {home}. Give --out a directory elsewhere, if possible on another disk."
        )
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft_limit < _MAX_OPEN_FILES:
        soft_limit = _MAX_OPEN_FILES if hard_limit < 0 else min(hard_limit, _MAX_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    out.parent.mkdir(parents=True, exist_ok=True)
    target = Path(tempfile.mkdtemp(prefix=f".{out.name}.", dir=out.parent))
    try:
        # A run that no process has open lacks a write-ahead log. Copying those later keeps the locks short.
        closed_runs = {path.parent for path in home.glob(_RUN_DATABASES) if not Path(f"{path}-wal").exists()}
        _copy_instant(home, target, home, closed_runs)
        for directory in closed_runs:
            _copy_instant(home, target, directory, set())
        for path in (*target.rglob("*"), target):
            path.chmod(0o700 if path.is_dir() else 0o600)
            sync_path(path)
        target.rename(out)
    except BaseException:
        shutil.rmtree(target, ignore_errors=True)
        raise
    sync_path(out.parent)


def _copy_instant(home: Path, target: Path, root: Path, skipped_directories: Collection[Path]) -> None:
    """Copy the directory `root` in `home`, as it is at one instant, to the same path in `target`."""

    def prepare_copy_path(path: Path) -> Path:
        copy_path = target / path.relative_to(home)
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        return copy_path

    def list_databases() -> list[Path]:
        # The small ones come first, because the server waits for their readers before it empties their logs.
        paths = [*sorted(home.glob("*.sqlite")), *sorted(home.glob(_RUN_DATABASES))]
        return [
            path for path in paths if path.is_relative_to(root) and path.parent not in skipped_directories
        ]

    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with ExitStack() as sources, ExitStack() as locks:
            paths = list_databases()
            readers = _lock_databases(paths, locks, sources)
            if readers is not None:
                files = _open_files(_list_files(home, root, skipped_directories), sources)
                if list_databases() == paths:  # Otherwise a run has started, and was not locked.
                    locks.close()
                    for path, reader in zip(paths, readers, strict=True):
                        _copy_database(reader, path, prepare_copy_path(path))
                    for file in files:
                        _copy_file(file, prepare_copy_path(file.path))
                    return
        time.sleep(_LOCK_ATTEMPT_SECONDS)
    raise FedgeError(
        f"A database in {root} stayed locked for {LOCK_TIMEOUT_SECONDS:g} s. Is the server suspended?"
    )


def _lock_databases(
    paths: Iterable[Path], locks: ExitStack, sources: ExitStack
) -> list[sqlite3.Connection] | None:
    """Hold each write lock until `locks` closes. Return a reader of each, or None if one is busy or gone."""
    readers = []
    for path in paths:
        try:
            uri = f"{path.resolve().as_uri()}?mode=rw"
            writer, reader = (
                stack.enter_context(closing(sqlite3.connect(uri, _LOCK_ATTEMPT_SECONDS, uri=True)))
                for stack in (locks, sources)
            )
            writer.execute("BEGIN IMMEDIATE")
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM sqlite_master").fetchall()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY or not path.exists():
                return None
            raise FedgeError(f"{path} can't be read ({error}). {_DAMAGE_HINT}") from None
        readers.append(reader)
    return readers


def _list_files(home: Path, directory: Path, skipped_directories: Collection[Path]) -> Iterator[Path]:
    with suppress(FileNotFoundError):  # The server deletes expired runs and used submissions.
        for path in list(directory.iterdir()):
            if path in skipped_directories or _EXCLUDED_PATHS.fullmatch(path.relative_to(home).as_posix()):
                continue
            if path.is_dir():
                yield from _list_files(home, path, skipped_directories)
            elif path.is_file():
                yield path


def _open_files(paths: Iterable[Path], sources: ExitStack) -> list[_OpenFile]:
    """Open each of `paths` that still exists, before any file that it refers to.

    A journal's size log refers to the journal, which refers to the files of a cluster's collectors.
    """
    files = []
    for path in sorted(
        paths, key=lambda path: (path.suffix != ".synced", not path.name.startswith("journal-"))
    ):
        with suppress(FileNotFoundError):
            file = sources.enter_context(path.open("rb", buffering=0))
            files.append(_OpenFile(path, file, os.fstat(file.fileno())))
    return files


def _copy_database(reader: sqlite3.Connection, path: Path, copy_path: Path) -> None:
    """Copy what `reader` sees of `path` to `copy_path`, close `reader`, and verify the copy's checksums."""
    with closing(reader), closing(sqlite3.connect(copy_path)) as copy:
        reader.backup(copy)
    try:
        with closing(Database(copy_path, recovery_hint=_DAMAGE_HINT)) as database:
            version = database.query_value("PRAGMA user_version")
            if version > 1:  # Earlier versions have no checksums, and must not be migrated.
                database.create_schema(version, [])
    except FedgeError as error:
        raise FedgeError(str(error).replace(str(copy_path), str(path))) from None


def _copy_file(source: _OpenFile, copy_path: Path) -> None:
    with copy_path.open("wb") as copy:
        while chunk := source.file.read(min(source.stat.st_size - copy.tell(), _COPY_CHUNK_BYTES)):
            copy.write(chunk)
    os.utime(copy_path, ns=(source.stat.st_atime_ns, source.stat.st_mtime_ns))
