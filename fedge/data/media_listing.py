"""Listing of the images or recordings in a directory that has a subdirectory for each class."""

import json
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedge.data.examples import NumpyArray
from fedge.data.file_listing import get_format_suffix, select_data_files
from fedge.data.value_parser import CellError, Vocabulary, quote_cell
from fedge.errors import FedgeError
from fedge.settings import Data

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".pgm", ".ppm", ".tif", ".tiff", ".webp", ".avif"),
)
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
# The additional formats are recognized only so that an error can name them.
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES, ".heic", ".heif", ".dng", ".m4a", ".aac")
MAX_FILE_COUNT = 1_000_000
_SIDECAR_SUFFIXES = (
    ".xmp",
    ".aae",
    ".thm",
    ".json",
    ".xml",
    ".txt",
    ".md",
    ".db",
    ".ini",
    ":zone.identifier",
)
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information")


class MediaListing(NamedTuple):
    """The files of a directory."""

    paths: NumpyArray  # Strings, in sorted order.
    labels: NumpyArray | None
    skipped_paths: list[str]  # Files that are neither examples nor sidecar files.


def find_media_file(directory: Path) -> str | None:
    """Return the path of the first image or recording under `directory`, or None if it has none."""
    return next((path for path in _walk_files(str(directory)) if path.lower().endswith(MEDIA_SUFFIXES)), None)


def is_media_directory(directory: Path, data_settings: Data) -> bool:
    """Return whether the examples in `directory` are its images or recordings, and not tables or arrays."""
    table_keys = ("features", "categories", "string_column", "label", "label_from", "window", "timestamp")
    reads_tables = any(getattr(data_settings, key) for key in table_keys) or data_settings.holds_out_by_time
    if reads_tables or not directory.is_dir():
        return False
    suffixes = {get_format_suffix(path) for path in select_data_files(directory.glob("[!.~]*"))}
    media_keys = ("classes", "sample_rate", "resize", "augment")
    # Photos may have a table of metadata beside them, and a table may have a plot.
    if ".npz" in suffixes or (suffixes and not any(getattr(data_settings, key) for key in media_keys)):
        return False
    return find_media_file(directory) is not None


def list_media_files(directory: Path, data_settings: Data, class_count: int | None) -> MediaListing:
    """List the recordings under `directory` if data.sample_rate is set, and otherwise the images.

    The name of a file's top-level subdirectory is its class. Raise FedgeError if that is not in data.classes.
    """
    root = os.path.join(directory.absolute(), "")
    suffixes = AUDIO_SUFFIXES if data_settings.sample_rate else IMAGE_SUFFIXES
    has_labels = bool(data_settings.classes or class_count)
    paths = []
    skipped_paths = []
    for path in _walk_files(root):
        if path.lower().endswith(suffixes) and (not has_labels or os.sep in path[len(root) :]):
            paths.append(path)
        elif not path.lower().endswith(_SIDECAR_SUFFIXES):
            skipped_paths.append(path)
        if len(paths) + len(skipped_paths) > MAX_FILE_COUNT:
            raise FedgeError(f"{directory} has more than {MAX_FILE_COUNT:,} files. Move some elsewhere.")
    if not paths and skipped_paths:
        raise FedgeError(f"{directory} has no examples. {_explain_skipped(skipped_paths, suffixes)}")
    labels = None
    if has_labels:
        labels = _encode_directory_names(
            [path[len(root) :].partition(os.sep)[0] for path in paths], root, data_settings
        )
    return MediaListing(np.array(paths, object), labels, skipped_paths)


def resolve_listed_paths(cells: NumpyArray, table_directory: Path) -> NumpyArray:
    """Return the absolute paths that `cells` name, relative to `table_directory`. An empty cell gives "".

    Raise CellError for a path outside that directory, because it is the job that chooses the column.
    """
    root = os.path.join(table_directory.resolve(), "")
    paths = cells.copy()
    for row_index in np.flatnonzero(cells != "").tolist():
        cell = cells[row_index]
        name = cell.replace("\\", "/")
        # macOS decomposes the accents in file names, and other systems compose them.
        spellings = dict.fromkeys([name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))])
        candidates = [os.path.normpath(os.path.join(root, spelling)) for spelling in spellings]
        candidates = [path for path in candidates if path.startswith(root)]
        if not candidates:
            raise CellError(
                row_index,
                f"{quote_cell(cell)} is not inside {root}. Give the path relative to the table, "
                "and put the table in a directory that contains its files.",
            )
        paths[row_index] = max(candidates, key=os.path.exists)
    return paths


def _encode_directory_names(names: list[str], root: str, data_settings: Data) -> NumpyArray:
    """Return the index in data.classes of each of `names`, which are subdirectories of `root`."""
    if not data_settings.classes:
        class_list = json.dumps(list(dict.fromkeys(names))[:100], ensure_ascii=False)
        raise FedgeError(
            f"{root} has a subdirectory for each class, so the job must list the classes of all devices. "
            f"Under [data], set classes = {class_list}."
        )
    try:
        return Vocabulary(data_settings.classes, missing_values=[]).encode_labels(names).astype(np.int64)
    except CellError as error:
        raise FedgeError(f"{root}: the subdirectory {error.message}") from None


def _explain_skipped(paths: list[str], suffixes: tuple[str, ...]) -> str:
    """Return the reason why none of `paths` is an example, given the `suffixes` that the job reads."""
    if any(path.lower().endswith(suffixes) for path in paths):
        return "Put each file in a subdirectory named after its class, or list the files with data.file."
    if any(path.lower().endswith(AUDIO_SUFFIXES) for path in paths):
        return "To read audio, set data.sample_rate to the rate that the model expects, in Hz."
    return f"The job reads {', '.join(suffixes)} files, and not {paths[0]}."


def _walk_files(directory: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the paths of the visible regular files under `directory`, in sorted order. Links are followed."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # A link forms a cycle.
        return
    file_paths = []
    subdirectories = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name[0] in ".~" or entry.name in _SYSTEM_DIRECTORIES:
                continue
            if entry.is_dir():
                subdirectories.append(entry.path)
            elif entry.is_file():
                file_paths.append(entry.path)
    yield from sorted(file_paths)
    for subdirectory in sorted(subdirectories):
        yield from _walk_files(subdirectory, (*ancestors, real_path))
