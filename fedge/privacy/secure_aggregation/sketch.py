"""Linear maps that shorten an update before it is masked. The sum of the images is the image of the sum."""

import math
from typing import Literal, NamedTuple, cast

import msgspec
import numpy as np

from fedge import _core, codecs
from fedge.model.layout import Layout, Vector
from fedge.protocol.envelope import parse_message
from fedge.protocol.fields import Key, Unsigned
from fedge.protocol.messages import Message

# The length of a probe: a random projection from which the server estimates a norm, to about 6%.
PROBE_SIZE = 128
# Probes are scaled down, so that they take little of the range that scale estimation has set.
_PROBE_SCALE = 0.25


class RandomProjection(NamedTuple):
    """Takes `sample_count` values of a rotated vector of `size`. `expand(project(x))` is x on average."""

    seed: bytes
    size: int
    sample_count: int

    def project(self, values: Vector) -> Vector:
        """Return the samples of `values`, scaled to have the same squared norm on average."""
        rotated = values.copy()
        _core.rotate(rotated, self.seed, False)
        return rotated[self._compute_indices()] * self._gain

    def expand(self, samples: Vector) -> Vector:
        """Return the transposed projection of `samples`."""
        values = np.zeros(self.size, np.float32)
        values[self._compute_indices()] = samples * self._gain
        _core.rotate(values, self.seed, True)
        return values

    @property
    def _gain(self) -> np.float32:
        return np.float32(math.sqrt(self.size / self.sample_count))

    def _compute_indices(self) -> np.typing.NDArray[np.int64]:
        """Return evenly spaced indices. Their random offset makes every index equally likely."""
        offset = int.from_bytes(_core.compute_digest(self.seed)) % self.size
        spaced = np.arange(self.sample_count, dtype=np.int64) * self.size // self.sample_count
        return (spaced + offset) % self.size


class EncodedBases(Message, frozen=True):
    """The "bases" blob, which all members of a round's cohorts download."""

    version: Literal[1]
    probe_seed: Key
    ranks: list[Unsigned]  # One for each parameter tensor. A tensor of rank 0 is sent in full.
    vectors: bytes  # A payload with the left and then the right vectors of each other tensor.


class MatrixSum(NamedTuple):
    """What a summed sketch reveals about one matrix, apart from its reconstruction."""

    left: Vector  # The matrix times the right basis, with a row for each vector.
    right: Vector  # The left basis times the matrix, likewise.
    residual_probe: Vector  # The probe of what the sketch has missed.
    progress_probe: Vector  # The probe of this round's training alone, without earlier residuals.


def get_matrix_shapes(layout: Layout) -> list[tuple[int, int]]:
    """Return the shape of each parameter tensor as a matrix: its first axis by all the others."""
    shapes = [tensor.shape for tensor in layout.tensors if tensor.kind == "parameter"]
    return [(math.prod(shape[:1]), math.prod(shape[1:])) for shape in shapes]


def count_sketch_values(shape: tuple[int, int], rank: int) -> int:
    """Return the number of values that a matrix of `shape` takes at `rank`."""
    return rank * sum(shape) + 2 * PROBE_SIZE if rank else math.prod(shape)


def encode_bases(probe_seed: bytes, vectors: list[tuple[Vector, Vector] | None]) -> bytes:
    """Return the blob for each tensor's left and right `vectors`, as rows. None sends a tensor in full."""
    arrays: list[Vector] = []
    for left, right in filter(None, vectors):
        arrays += _core.SketchBases(left.ravel(), right.ravel(), len(left)).get_vectors()
    ranks = [len(pair[0]) if pair else 0 for pair in vectors]
    payload = codecs.encode(arrays, "int4", int.from_bytes(probe_seed[:8]))
    return msgspec.msgpack.encode(EncodedBases(1, probe_seed, ranks, payload))


class LowRankSketch:
    """Projects each large matrix of an update onto a left and a right basis that all members share."""

    def __init__(self, layout: Layout, blob: bytes) -> None:
        """Parse the untrusted `blob`. Raise ValueError unless it holds bases that shorten `layout`."""
        encoded = parse_message(blob, EncodedBases)
        self._layout = layout
        self._probe_seed = encoded.probe_seed
        self._shapes = get_matrix_shapes(layout)
        self._ranks = encoded.ranks
        self._sizes = [count_sketch_values(*pair) for pair in zip(self._shapes, self._ranks, strict=True)]
        if any(size > math.prod(shape) for size, shape in zip(self._sizes, self._shapes, strict=True)):
            raise ValueError("a sketch is larger than its tensor")
        self.size = sum(self._sizes)
        ranks = {index: rank for index, rank in enumerate(self._ranks) if rank}
        shapes = [(rank * length,) for index, rank in ranks.items() for length in self._shapes[index]]
        codecs.inspect(encoded.vectors, shapes)
        arrays = (
            np.asarray(array, np.float32) for array in cast(list[Vector], codecs.decode(encoded.vectors))
        )
        self._bases = {
            index: _core.SketchBases(next(arrays), next(arrays), rank) for index, rank in ranks.items()
        }

    def project(self, change: Vector, progress: Vector) -> tuple[Vector, Vector]:
        """Return the sketch of the parameters' `change`, and the residual that it misses.

        `progress` is the part of `change` that this round's training has made.
        """
        residual = change.copy()
        parts = []
        for index, span in enumerate(self._layout.spans[: len(self._shapes)]):
            if index not in self._bases:
                parts.append(change[span])
                residual[span] = 0
                continue
            parts.append(self._bases[index].project(residual[span]))
            probe = RandomProjection(self._probe_seed, span.stop - span.start, PROBE_SIZE)
            parts += [
                np.float32(_PROBE_SCALE) * probe.project(values[span]) for values in (residual, progress)
            ]
        return np.concatenate(parts), residual

    def reconstruct(self, sketch: Vector) -> tuple[Vector, dict[int, MatrixSum]]:
        """Return the parameters that `sketch` determines, and the parts of each matrix by tensor index."""
        tensors = np.split(sketch, np.cumsum(self._sizes)[:-1])
        matrix_sums = {}
        for index, bases in self._bases.items():
            rank = self._ranks[index]
            products, *probes = np.split(tensors[index], [-2 * PROBE_SIZE, -PROBE_SIZE])
            right, left = np.split(products, [rank * self._shapes[index][1]])
            matrix_sums[index] = MatrixSum(left.reshape(rank, -1), right.reshape(rank, -1), *probes)
            tensors[index] = bases.reconstruct(products)
        return np.concatenate(tensors), matrix_sums
