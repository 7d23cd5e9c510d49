"""Examples that are decoded one batch at a time, so that memory does not grow with the data set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from fedge import _core
from fedge.errors import FedgeError
from fedge.model.batch import NamedArrays, create_ragged_array

DIGEST_DTYPE = np.dtype("V16")

T = TypeVar("T")


class BatchDecoder(Protocol):
    """Converts the items of a `LazyArray` to the model's input."""

    @property
    def signature(self) -> bytes:
        """A digest of every setting that affects the result without augmentation."""

    @property
    def has_augmentations(self) -> bool:
        """Whether `decode_batch` uses its `rng`."""

    def decode_batch(self, items: "LazyArray") -> Any:
        """Return `items` as a batch, which is augmented if `items.rng` is set."""


@dataclass(frozen=True, eq=False)
class LazyArray:
    """File paths or texts, in the role of the array x.

    `take` decodes a batch. Indexing decodes nothing, and returns another `LazyArray`.
    """

    items: NDArray[Any]  # One string per example.
    digests: NDArray[np.void]  # The digest of each example's content, of `DIGEST_DTYPE`.
    decoder: BatchDecoder | None = None  # Set by `convert_to_model_inputs`, which knows the model.
    rng: np.random.Generator | None = None  # Set by `enable_augmentation`.

    @classmethod
    def from_texts(cls, texts: NDArray[Any]) -> Self:
        """Return the examples `texts`, an array of strings."""
        digests = (compute_content_digest(text.encode()) for text in texts)
        return cls(texts, np.fromiter(digests, DIGEST_DTYPE, len(texts)))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, selection: NDArray[Any] | slice) -> Self:
        return replace(self, items=self.items[selection], digests=self.digests[selection])

    @property
    def is_augmented(self) -> bool:
        """Whether `take` returns different values at each call."""
        return self.rng is not None

    def take(self, rows: NDArray[Any] | slice, axis: int = 0) -> Any:
        """Return the batch of the examples at `rows`. Raise FedgeError if a file has changed or is gone."""
        assert self.decoder and axis == 0
        return self.decoder.decode_batch(self[rows])

    def get_keys(self, rows: NDArray[Any] | slice) -> list[bytes]:
        """Return a key for each of `rows`, which changes with the example's content or its preprocessing."""
        assert self.decoder
        signature = self.decoder.signature
        return [signature + digest for digest in self.digests[rows].tolist()]


def compute_content_digest(content: bytes) -> bytes:
    """Return the digest of `content`, with the size of `DIGEST_DTYPE`."""
    return _core.compute_digest(content)[: DIGEST_DTYPE.itemsize]


def enable_augmentation(x: T, rng: np.random.Generator) -> T:
    """Return a view of `x` that draws the job's augmentations from `rng`, or `x` if there are none."""
    if isinstance(x, LazyArray) and x.decoder and x.decoder.has_augmentations:
        return replace(x, rng=rng)
    if hasattr(x, "enable_augmentation"):  # A data set that is derived from a `LazyArray`.
        return cast(T, x.enable_augmentation(rng))
    return x


def concatenate_arrays(arrays: Sequence[Any]) -> Any:
    """Concatenate `arrays` along axis 0. A single array is returned without a copy."""
    if len(arrays) == 1:
        return arrays[0]
    if isinstance(arrays[0], NamedArrays):
        names = arrays[0].arrays
        return NamedArrays(
            {name: concatenate_arrays([part.arrays[name] for part in arrays]) for name in names}
        )
    lazy_count = sum(isinstance(array, LazyArray) for array in arrays)
    if not lazy_count:
        if len({array.shape[1:] for array in arrays}) > 1:  # These are sequences of different lengths.
            return create_ragged_array([row for array in arrays for row in array])
        return np.concatenate(arrays)
    if lazy_count < len(arrays):
        raise FedgeError("Images, audio and text cannot be combined with arrays. Use one kind of data.")
    items = np.concatenate([array.items for array in arrays])
    return replace(arrays[0], items=items, digests=np.concatenate([array.digests for array in arrays]))
