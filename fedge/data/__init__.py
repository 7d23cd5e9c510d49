"""Reading, holdout splitting and standardization of examples. docs/data.md describes the formats."""

from fedge.data.examples import Examples
from fedge.data.holdout import split_holdout
from fedge.data.source import Source
from fedge.data.standardization import (
    apply_preprocessing,
    are_statistics_plausible,
    build_preprocessing,
    compute_statistics,
    get_count_and_magnitudes,
    get_statistics_size,
)

__all__ = [
    "Examples",
    "Source",
    "apply_preprocessing",
    "are_statistics_plausible",
    "build_preprocessing",
    "compute_statistics",
    "get_count_and_magnitudes",
    "get_statistics_size",
    "split_holdout",
]
