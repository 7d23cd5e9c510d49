"""A custom aggregation rule."""

import numpy as np


def mean_around_median(updates: np.ndarray, f: int) -> np.ndarray:
    """Return the mean of the rows of `updates`, excluding the `f` rows farthest from the median."""
    distances = np.linalg.norm(updates - np.median(updates, axis=0).astype(float), axis=1)
    return updates[np.argsort(distances)[: len(updates) - f]].mean(axis=0)
