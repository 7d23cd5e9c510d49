"""Incremental reading of a JSON Lines file, in which each object is a row."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec

from fedge.data.columns import PythonCells
from fedge.data.csv_layout import LINE_TERMINATORS
from fedge.data.csv_reader import CsvReader
from fedge.data.examples import FileRows
from fedge.data.record_converter import RecordConverter
from fedge.data.table_header import GAP_MARKER, TableHeader, resolve_columns
from fedge.data.value_parser import format_cell
from fedge.errors import FedgeError

_OBJECT_DECODER = msgspec.json.Decoder(dict)  # Unlike `json.loads`, it rejects NaN and Infinity.
_SCALAR_TYPE: Any = bool | int | float | str | None
_CONTAINER_TYPES = frozenset((dict, list))


class JsonLinesReader(CsvReader):
    """Reads objects' keys as columns. The key of a nested value is its path, such as "air.humidity"."""

    def _find_header(self, lines: Sequence[str]) -> TableHeader | None:
        """Return the keys of the first objects as a header."""
        complete_lines = [line for line in lines if line.endswith(LINE_TERMINATORS) and line.strip()]
        keys = list(dict.fromkeys(key for line in lines for key in _parse_object(line) or ()))
        if keys:
            header = resolve_columns(keys, self._data_settings, str(self._path))
            return replace(header, line_number=0)
        if complete_lines:
            raise FedgeError(f"{self._path} is not JSON Lines. Write one JSON object on each line.")
        return None

    def _convert_valid_text(
        self, converter: RecordConverter, text: bytes
    ) -> tuple[FileRows, RecordConverter] | None:
        keys = converter.header.cells
        used_keys = {index: keys[index] for index in converter.header.used_indices}
        try:
            if text and not any("." in key for key in used_keys.values()):
                return _convert_top_level_values(converter, text, used_keys)
            objects = map(_OBJECT_DECODER.decode, text.splitlines())
            rows = [tuple(map(_flatten_object(values, "").get, keys)) for values in objects]
        except (ValueError, RecursionError):
            return None
        return converter.convert_typed_rows(rows)

    def _split_records(self, lines: Sequence[str], header: TableHeader) -> tuple[list[list[str]], int]:
        records = []
        for line in lines:
            values = _parse_object(line)
            record = [] if values is None else [format_cell(values.get(key)) for key in header.cells]
            if "\0" in line or (values is None and line.strip()):
                record.append(GAP_MARKER)
            records.append(record)
        return records, len(lines)

    def _parse_last_line(self, lines: Sequence[str], header: TableHeader) -> list[list[str]]:
        return self._split_records(lines, header)[0] if lines and _parse_object(lines[0]) else []


def _convert_top_level_values(
    converter: RecordConverter, text: bytes, keys: dict[int, str]
) -> tuple[FileRows, RecordConverter] | None:
    """Decode only `keys`, by column index. Raise ValueError if `text` is malformed, or a value is nested."""
    lines = text.splitlines()
    rows = list(map(_build_row_decoder(tuple(keys.items())).decode, lines))
    columns = {index: PythonCells(list(map(attrgetter(f"column{index}"), rows))) for index in keys}
    first_row = map(_flatten_object(_OBJECT_DECODER.decode(lines[0]), "").get, converter.header.cells)
    return converter.convert_typed_columns(columns, len(rows), first_row)


@lru_cache(maxsize=16)
def _build_row_decoder(keys: tuple[tuple[int, str], ...]) -> "msgspec.json.Decoder[Any]":
    names = {f"column{index}": key for index, key in keys}
    fields = [(name, _SCALAR_TYPE, None) for name in names]
    return msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=names, gc=False))


def _parse_object(line: str) -> dict[str, Any] | None:
    """Return the flattened object after the last NUL of `line`, or None if it is not a valid object."""
    try:
        value = json.loads(line.rpartition("\0")[2].removeprefix("\ufeff"))
        return _flatten_object(value, "") if isinstance(value, dict) else None
    except (ValueError, RecursionError):
        return None


def _flatten_object(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    if not prefix and _CONTAINER_TYPES.isdisjoint(map(type, values.values())):
        return values
    flattened: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict):
            flattened |= _flatten_object(value, f"{prefix}{key}.")
        else:
            flattened[prefix + key] = value
    return flattened
