"""A quantile sketch of fixed size, whose counts can be added across devices, also under secure aggregation.

Like DDSketch (Masson et al., 2019), it is a histogram whose bins grow with the magnitude of the value. The
bins are uniform in asinh(value / resolution), which is linear near zero and covers both signs.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FLOAT32 = np.finfo(np.float32)
_VALUES_PER_BLOCK = 2**18  # Arrays are processed in blocks of this size, to bound memory.


@dataclass(frozen=True)
class QuantileSketch:
    """The bins of a sketch. The defaults cover the range of float32 with 17,765 bins.

    Each value v in the range is represented to within `relative_error * hypot(v, resolution)`, and zero
    exactly. A value outside the range counts in the nearest bin. For data far from zero, such as 1e6 ± 1,
    subtract the mean first.
    """

    relative_error: float = 0.01
    resolution: float = float(_FLOAT32.tiny)  # Below this magnitude, the error is absolute.
    max_magnitude: float = float(_FLOAT32.max)
    is_signed: bool = True  # Otherwise the range starts at zero, which halves `size`.

    @property
    def size(self) -> int:
        """The number of counts for each column."""
        return self._max_index - self._min_index + 1

    def count_values(self, values: ArrayLike) -> NDArray[np.float64]:
        """Return the counts for each column of `values`, whose first axis is the rows. NaN is not counted.

        The result has the shape `(*values.shape[1:], size)`.
        """
        array = np.asarray(values)
        column_count = math.prod(array.shape[1:])
        table = array.reshape(len(array), column_count)
        column_offsets = np.arange(column_count) * self.size - self._min_index
        counts = np.zeros(column_count * self.size)
        block_size = max(1, _VALUES_PER_BLOCK // max(1, column_count))
        for start in range(0, len(table), block_size):
            with np.errstate(over="ignore"):
                scaled = table[start : start + block_size].astype(np.float64) / self.resolution
            indices = np.rint(np.arcsinh(scaled) / self._bin_width).clip(self._min_index, self._max_index)
            np.add.at(counts, (indices + column_offsets)[~np.isnan(indices)].astype(np.intp), 1)
        return counts.reshape(*array.shape[1:], self.size)

    def estimate_quantiles(self, counts: ArrayLike, probabilities: ArrayLike) -> NDArray[np.float64]:
        """Return `numpy.quantile` of the represented values, for each column of the summed `counts`.

        The result has the shape `(*counts.shape[:-1], *probabilities.shape)`. An empty column gives NaN.
        """
        cumulative_counts = np.cumsum(counts, axis=-1)
        fractions = np.asarray(probabilities, np.float64)
        bin_values = self.resolution * np.sinh((np.arange(self.size) + self._min_index) * self._bin_width)
        quantiles = np.full(cumulative_counts.shape[:-1] + fractions.shape, np.nan)
        for column in np.ndindex(cumulative_counts.shape[:-1]):
            if value_count := cumulative_counts[column][-1]:
                ranks = fractions * (value_count - 1)
                lower, upper = (
                    bin_values[np.searchsorted(cumulative_counts[column], round_ranks(ranks), "right")]
                    for round_ranks in (np.floor, np.ceil)
                )
                quantiles[column] = lower + (upper - lower) * (ranks % 1)
        return quantiles

    @property
    def _bin_width(self) -> float:
        return 2 * math.log1p(self.relative_error)

    @property
    def _max_index(self) -> int:
        return math.ceil(math.asinh(self.max_magnitude / self.resolution) / self._bin_width)

    @property
    def _min_index(self) -> int:
        return -self._max_index if self.is_signed else 0
