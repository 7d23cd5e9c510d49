"""Inference of a job's `[data]` table from a sample table, with the readers that devices use."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedge.data.examples import NumpyArray
from fedge.data.source import Source
from fedge.data.value_parser import MISSING_VALUES, normalize_text
from fedge.errors import FedgeError
from fedge.settings import Data

MAX_CATEGORIES = 100
MAX_TEXT_CLASSES = 1000
MAX_INTEGER_CLASSES = 10  # A label with more distinct integers is a quantity.
_IDENTIFIER_PATTERN = re.compile(r"(?:^|[\W_])(?i:id|index)$|[a-z]I[dD]$")


class InferredSchema(NamedTuple):
    """The settings that read a table, and what they omit."""

    settings: Data
    omitted_columns: dict[str, str]  # The reason, by name.
    row_count: int

    @property
    def input_size(self) -> int:
        """The number of values in one example."""
        return len(self.settings.features) + sum(map(len, self.settings.categories.values()))


def infer_schema(location: Path, label: str) -> InferredSchema:
    """Return the settings that predict the column `label` at `location` from its other usable columns.

    Raise FedgeError if the table is unreadable, or has no usable label or feature.
    """
    source = Source(location, Data(text=label, missing="drop"))
    labels = _get_texts(source)
    names = [name for name in source.list_columns() if name and normalize_text(name) != normalize_text(label)]
    if not labels:
        raise FedgeError(f"{location} has no table with a value in the column {label!r}.")
    numbers = dict(_read_numeric_columns(location, [label, *names]))
    label_values = numbers[label]
    classes = _infer_classes(label, label_values, labels)
    categories: dict[str, tuple[str | int, ...]] = {}
    omitted_columns = {}
    for name in names:
        values = numbers[name]
        if isinstance(values, FedgeError):
            texts = _read_categories(location, name)
            if 1 < len(texts) <= min(MAX_CATEGORIES, len(labels) / 2):
                categories[name] = texts
            elif _IDENTIFIER_PATTERN.search(name):
                omitted_columns[name] = "it is an identifier"
            else:
                omitted_columns[name] = "it is constant" if len(texts) == 1 else _describe_text(texts, values)
        elif reason := _find_reason_to_omit(name, values):
            omitted_columns[name] = reason
    features = tuple(name for name in names if name not in omitted_columns)
    if not features:
        raise FedgeError(f"{location} has no column of numbers or categories other than {label!r}.")
    settings = Data(features=features, categories=categories, label=label, classes=classes, missing="mean")
    return InferredSchema(settings, omitted_columns, len(labels))


def _get_texts(source: Source) -> list[str]:
    examples = source.read()
    return list(getattr(examples.x, "items", ()))


def _read_numeric_columns(
    location: Path, names: Sequence[str]
) -> Iterator[tuple[str, NumpyArray | FedgeError]]:
    """Yield each of `names` with its numbers, or the error of reading it. Bisection keeps the reads few."""
    settings = Data(features=tuple(names), missing="mean", missing_values=(), standardize=True)
    try:
        yield from zip(names, Source(location, settings).read().x.T, strict=True)
    except FedgeError as error:
        if len(names) == 1:
            yield names[0], error
        else:
            yield from _read_numeric_columns(location, names[: len(names) // 2])
            yield from _read_numeric_columns(location, names[len(names) // 2 :])


def _read_categories(location: Path, name: str) -> tuple[str, ...]:
    """Return the distinct texts of the column `name`, or none if it is unreadable."""
    try:
        return _list_distinct_texts(_get_texts(Source(location, Data(text=name, missing="drop"))))
    except FedgeError:
        return ()


def _list_distinct_texts(texts: Sequence[str]) -> tuple[str, ...]:
    """Return the most frequent spelling of each of `texts`, sorted."""
    spellings: dict[str, str] = {}
    for text, _ in Counter(texts).most_common():
        spellings.setdefault(normalize_text(text), text)
    return tuple(sorted(spellings.values()))


def _describe_text(texts: Sequence[str], error: FedgeError) -> str:
    return f"it has {len(texts):,} distinct texts. As a number: {error}" if texts else str(error)


def _find_reason_to_omit(name: str, values: NumpyArray) -> str:
    """Return why the numeric column `name` is no feature, or "" if it is one."""
    distinct_values = np.unique(values[~np.isnan(values)])
    if not len(distinct_values):
        return "it is empty"
    if len(distinct_values) == len(values) > MAX_CATEGORIES and (np.diff(distinct_values) == 1).all():
        return "it numbers the rows"
    return "it is an identifier" if _IDENTIFIER_PATTERN.search(name) else ""


def _infer_classes(
    label: str, values: NumpyArray | FedgeError, texts: Sequence[str]
) -> tuple[str | int, ...]:
    """Return the classes of the column `label`, which has `values` and `texts`, or none for a quantity."""
    missing_texts = set(MISSING_VALUES) - {"none"}
    classes: tuple[str | int, ...] = tuple(
        text for text in _list_distinct_texts(texts) if normalize_text(text) not in missing_texts
    )
    if isinstance(values, FedgeError):
        if len(classes) > min(MAX_TEXT_CLASSES, max(2, len(texts) / 2)):
            raise FedgeError(f"The label {label!r} has too many distinct texts to be classes. {values}")
    elif not {"true", "false"}.issuperset(normalize_text(str(name)) for name in classes):
        distinct_values = np.unique(values[~np.isnan(values)])
        if len(distinct_values) > MAX_INTEGER_CLASSES or (distinct_values % 1).any():
            return ()
        classes = tuple(map(int, distinct_values))
    if len(classes) < 2:
        raise FedgeError(f"The label {label!r} has fewer than two values. Give a table that has every class.")
    return classes
