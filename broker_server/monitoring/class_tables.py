"""The per-class results and the confusion matrix of one evaluation, formatted for the terminal and HTML."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from broker_server.monitoring.formatting import align_columns
from fedge.metrics.names import HOLDOUT_PREFIX, STDERR_SUFFIX
from fedge.protocol.fields import sanitize_text

MAX_TERMINAL_CLASSES = 20  # A larger table would not be legible in a terminal.


class ClassTable(NamedTuple):
    """A table of formatted strings, with one row for each class. The first column holds the class names."""

    title: str
    header: list[str]
    rows: list[list[str]]


class _PerClassResults(msgspec.Struct):
    precision: list[float]
    recall: list[float]
    f1: list[float]
    support: list[int]


def build_class_tables(metrics: Mapping[str, Any], class_names: Sequence[object]) -> list[ClassTable]:
    """Return a table for each of `metrics` that is not a number. Raise ValueError if one is malformed.

    `class_names` is `data.classes`. Without it, a class is shown as its index.
    """
    tables = []
    for prefix, title_suffix in (("", ""), (HOLDOUT_PREFIX, " on devices")):
        results = msgspec.convert(metrics.get(f"{prefix}per_class"), _PerClassResults | None)
        matrix = msgspec.convert(metrics.get(f"{prefix}confusion_matrix", []), list[list[Any]])
        if results:
            rows = [
                [*(f"{score:.3f}" for score in scores), f"{support:,}"]
                for *scores, support in zip(*msgspec.structs.astuple(results), strict=True)
            ]
            if errors := msgspec.convert(
                metrics.get(f"{prefix}per_class{STDERR_SUFFIX}"), dict[str, Any] | None
            ):
                for column_index, name in enumerate(results.__struct_fields__):
                    for row, stderr in zip(rows, errors.get(name, ()), strict=True):
                        row[column_index] += f" ± {stderr:.2g}"
            header = ["Class", "Precision", "Recall", "F1", "Support"]
            tables.append(
                ClassTable(f"Results by class{title_suffix}", header, _name_rows(rows, class_names))
            )
        if matrix:
            title = f"Confusion matrix{title_suffix}"
            if stderrs := metrics.get(f"{prefix}confusion_matrix{STDERR_SUFFIX}"):
                title += f", each count ± {np.max(stderrs):.2g}"
            tables.append(_build_confusion_table(title, matrix, class_names))
    return tables


def format_class_tables(metrics: Mapping[str, Any], class_names: Sequence[object]) -> list[str]:
    """Return the lines of the tables of `build_class_tables`, with aligned columns."""
    lines = []
    for title, header, rows in build_class_tables(metrics, class_names):
        if len(rows) > MAX_TERMINAL_CLASSES:
            lines.append(f"{title}: {len(rows):,} classes, which are too many to print.")
            continue
        lines += [f"{title}:", *(f"  {line}" for line in align_columns([header, *rows]))]
    return lines


def _build_confusion_table(title: str, matrix: list[list[Any]], class_names: Sequence[object]) -> ClassTable:
    if any(isinstance(cell, list) for cell in matrix[0]):  # A multi-label target has a matrix per label.
        counts = msgspec.convert(matrix, list[tuple[tuple[int, int], tuple[int, int]]])
        rows = _name_rows([[f"{n:,}" for n in (*first, *second)] for first, second in counts], class_names)
        header = ["Class", "True negatives", "False positives", "False negatives", "True positives"]
        return ClassTable(title, header, rows)
    rows = _name_rows([[f"{n:,}" for n in msgspec.convert(row, list[int])] for row in matrix], class_names)
    return ClassTable(title, ["True \\ predicted", *(row[0] for row in rows)], rows)


def _name_rows(rows: list[list[str]], class_names: Sequence[object]) -> list[list[str]]:
    names = class_names if len(class_names) == len(rows) else range(len(rows))
    return [[sanitize_text(name), *row] for name, row in zip(names, rows, strict=True)]
