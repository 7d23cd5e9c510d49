"""Fits a polynomial in the batch size and the length to the values that a quantity has in the traces."""

from functools import lru_cache
from itertools import combinations
from typing import TypeAlias

import numpy as np

from broker_server.compiler.example_specs import BatchSize

# Maps (i, j) to the coefficient of batch_size**i * length**j.
Polynomial: TypeAlias = dict[tuple[int, int], float]

# Attention is quadratic in the length.
_EXPONENTS = ((0, 0), (1, 0), (0, 1), (1, 1), (0, 2), (1, 2))


@lru_cache(maxsize=4096)
def fit_polynomial(
    sizes: tuple[BatchSize, ...], values: tuple[float, ...], is_integer: bool
) -> Polynomial | None:
    """Return the polynomial with the fewest terms that has `values` at `sizes`, or None if there is none.

    It has fewer terms than there are sizes, so that at least one value validates it. If `is_integer` is
    true, its coefficients are integers and it is exact.
    """
    if len(set(values)) == 1:
        return {(0, 0): values[0]}
    if not np.isfinite(values).all():
        return None
    for term_count in range(1, len(sizes)):
        for exponents in combinations(_EXPONENTS, term_count):
            terms = np.array([[count**i * length**j for i, j in exponents] for count, length in sizes])
            coefficients = np.linalg.lstsq(terms, np.array(values, float))[0]
            if is_integer:
                coefficients = np.rint(coefficients).astype(np.int64)
            if np.allclose(terms @ coefficients, values, rtol=0 if is_integer else 1e-6, atol=0):
                return dict(zip(exponents, coefficients.tolist(), strict=True))
    return None
