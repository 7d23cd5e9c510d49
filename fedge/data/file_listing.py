"""Listing and ordering of the data files at a path, in a directory, or matching a glob pattern."""

import glob
import re
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedge.errors import FedgeError

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
SQLITE_SUFFIXES = (".sqlite", ".sqlite3", ".db")
# A directory is read in the first of these formats that it has, since the others may be copies or summaries.
_FORMAT_GROUPS = (
    (".csv", ".tsv", ".npz"),
    JSON_LINES_SUFFIXES,
    (".parquet",),
    (".dat",),
    SPREADSHEET_SUFFIXES,
    SQLITE_SUFFIXES,
)
DATA_FILE_SUFFIXES = sum(_FORMAT_GROUPS, ())
TIMESTAMP_RESOLUTION_SECONDS = 0.01  # The kernel may give two writes within this time the same timestamp.
# Log rotation appends an index or a date, and then .gz: log.csv.1, log.csv-20240131.gz.
_DATA_FILE_PATTERN = re.compile(
    r"(?P<stem>.+)(?:(?P<binary>\.(?:npz|parquet|xlsx?|ods|sqlite3?|db))|(?P<text>\.(?:[ct]sv|jsonl|ndjson|dat))"
    r"(?:\.(?P<index>\d{1,3})|(?P<date>[-._]\d[-._:T\d]*))?(?P<gzip>\.gz)?)",
    re.IGNORECASE | re.DOTALL,
)


class FileVersion(NamedTuple):
    """The fields of a file's status that change when it is modified or replaced."""

    mtime_ns: int
    ctime_ns: int
    size: int
    inode: int


@dataclass(frozen=True)
class FileGroup:
    """A fixed set of files that are read as one source."""

    paths: tuple[Path, ...]

    def __str__(self) -> str:
        return str(self.paths[0])


@dataclass(frozen=True)
class SeriesStore:
    """A directory with a subdirectory of tables for each series, such as the readings of one MQTT topic."""

    directory: Path
    name: str


def wait_for_new_timestamp(ctime_ns: int) -> None:
    """Wait until any further write to a file that last changed at `ctime_ns` gets a different timestamp."""
    if abs(time.time() - ctime_ns / 1e9) < TIMESTAMP_RESOLUTION_SECONDS:
        time.sleep(TIMESTAMP_RESOLUTION_SECONDS)


def get_base_name(path: Path) -> str:
    """Return the file name of `path` without its rotation and gzip suffixes."""
    stem = get_data_stem(path)
    return path.name[: len(stem) + len(get_format_suffix(path))] if stem else path.name


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path` that precedes any rotation and gzip suffixes."""
    match = _DATA_FILE_PATTERN.fullmatch(path.name)
    return (match["binary"] or match["text"] if match else path.suffix).lower()


def select_data_files(paths: Iterable[Path]) -> list[Path]:
    """Return those of `paths` that are files in the first of the formats that any of them has."""
    suffixes = {path: get_format_suffix(path) for path in paths if get_data_stem(path) and not path.is_dir()}
    groups = ([path for path, suffix in suffixes.items() if suffix in group] for group in _FORMAT_GROUPS)
    return next(filter(None, groups), [])


def get_data_stem(path: Path) -> str | None:
    """Return the file name of `path` without format, rotation and gzip suffixes, or None for other files."""
    match = _DATA_FILE_PATTERN.fullmatch(path.name)
    return match["stem"] if match else None


def get_sort_key(path: Path) -> tuple[str, int, str, bool, str]:
    """Return a key that sorts `path` oldest first: day2 before day10, and log.csv.2, log.csv.1, log.csv."""
    match = _DATA_FILE_PATTERN.fullmatch(path.name)
    rotation_age = int(match["index"]) + 1 if match and match["index"] else 0
    date = match["date"] if match and match["date"] else "~"  # "~" sorts after every date.
    is_compressed = bool(match and match["gzip"])
    base_path = str(path.with_name(get_base_name(path)))
    zero_padded_path = re.sub(r"\d+", lambda digits: digits[0].zfill(24), base_path)
    return zero_padded_path, -rotation_age, date, not is_compressed, str(path)


def list_files(location: str | Path | FileGroup) -> tuple[dict[Path, FileVersion], set[Path]]:
    """Return the version of each data file at `location`, and the directory entries that are skipped.

    Raise FedgeError if `location` does not exist, is a special file, or has data only in subdirectories.
    """
    root = Path(str(location)).expanduser()
    skipped_paths: set[Path] = set()
    if isinstance(location, FileGroup):
        paths = list(location.paths)
    elif root.is_dir():
        # Names that start with . or ~ are editors' lock files and partial copies.
        entries = [path for path in root.iterdir() if path.name[0] not in ".~"]
        paths = select_data_files(entries)
        skipped_paths = {path for path in entries if not path.name.endswith(("-wal", "-shm"))} - set(paths)
        nested_file = None if paths else next(filter(get_data_stem, root.glob("*/*")), None)
        if nested_file:
            pattern = root / "**" / f"*{nested_file.suffix}"
            raise FedgeError(f"{location} has data only in subdirectories. To read it, use '{pattern}'.")
    elif root.exists():
        paths = [root]
    elif re.search(r"[*?[]", str(location)):
        paths = [Path(name) for name in glob.glob(str(root), recursive=True)]  # noqa: PTH207 (absolute)
    else:
        raise FedgeError(f"There is no file or directory {location}.")
    versions: dict[Path, FileVersion] = {}
    for path in paths:
        try:
            status = path.stat()
        except FileNotFoundError:
            continue
        if stat.S_ISREG(status.st_mode):
            versions[path] = FileVersion(
                status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
            )
        elif path == root:
            raise FedgeError(f"{location} is not a regular file, so it cannot be read again each round.")
    return versions, skipped_paths
