"""Reads a `SeriesStore`, whose series are independent recordings with possibly different columns."""

from pathlib import Path

from fedge.data.examples import Examples
from fedge.data.file_listing import FileVersion, SeriesStore
from fedge.data.source import CachedFile, DataLocation, Source
from fedge.data.table_header import MissingColumnError
from fedge.errors import FedgeError
from fedge.settings import Data


def create_source(location: DataLocation, data_settings: Data, class_count: int | None = None) -> Source:
    """Return the reader of `location`, which may also be a `SeriesStore`."""
    if isinstance(location, SeriesStore):
        return _StoreSource(location, data_settings, class_count)
    return Source(location, data_settings, class_count)


class _StoreSource(Source):
    """Concatenates the examples of each series, so that no window spans two of them."""

    def __init__(self, store: SeriesStore, data_settings: Data, class_count: int | None) -> None:
        super().__init__(store.directory, data_settings, class_count)
        self.name = store.name
        self._directory = store.directory
        self._sources: dict[Path, _SeriesSource] = {}
        self._datasets: list[Examples] = []

    def read(self) -> Examples:
        """Return the current examples. Raise FedgeError if there are rows, but none has the job's columns."""
        if self._data_settings.file:
            raise FedgeError(f"data.file names files, which the readings of {self.name} cannot refer to.")
        self._sources = {
            path: self._sources.get(path) or _SeriesSource(path, self._data_settings, self._class_count)
            for path in sorted(filter(Path.is_dir, self._directory.glob("*")))
        }
        datasets = list(filter(len, (source.read() for source in self._sources.values())))
        errors = [source.column_error for source in self._sources.values() if source.column_error]
        if errors and not any(source.has_columns for source in self._sources.values()):
            raise FedgeError(f"No topic of {self.name} has all the job's columns. {errors[0]}")
        if self._examples is None or list(map(id, datasets)) != list(map(id, self._datasets)):
            self._datasets = datasets
            self._examples = self._concatenate_examples(datasets)
        return self._examples


class _SeriesSource(Source):
    """Skips the files that lack one of the job's columns."""

    column_error = ""
    has_columns = False

    def _refresh_file(self, path: Path, version: FileVersion) -> CachedFile:
        try:
            file = super()._refresh_file(path, version)
        except MissingColumnError as error:
            self.column_error = str(error)
            return CachedFile(self._create_reader(path), version)
        self.has_columns |= file.rows is not None
        return file
