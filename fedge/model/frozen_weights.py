"""The lossless encoding of a plan's frozen tensors, which a device downloads and stores apart from the plan.

The blob has neither names nor trainable tensors, so jobs with the same backbone share it. A device decodes
a tensor only while a session is being opened, and otherwise keeps the blob on disk.
"""

import io
import math
import mmap
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedge import _core
from fedge.errors import FedgeError
from fedge.model.graph import ConstantTensor

MIN_QUANTIZED_SIZE = 4096  # A tensor with fewer elements stays in float32.
MIN_BLOB_BYTES = 2**18  # Frozen tensors that total less than this stay in the plan.
_CONTAINER_HEADER = struct.Struct("<4sI")  # The magic, and the size of the plan's blob, which is versioned.
_CONTAINER_MAGIC = b"FPLF"
_PLACEHOLDER = ConstantTensor("float32", (0,), b"")
_INT8_MAX = 127
_CHUNK_SIZE = 2**18  # The number of elements in one zlib stream.
# A scale has 16 significant bits, so its product with an int8 is exact in float32.
_SCALE_MASK = np.uint32(0xFFFFFF00)


class PackedTensorInfo(msgspec.Struct, frozen=True, array_like=True):
    """The location of one tensor in the blob."""

    dtype: str
    shape: tuple[int, ...]
    is_quantized: bool  # If true, one float32 scale per row precedes the int8 elements.
    offset: int
    chunk_bytes: tuple[int, ...]  # The size of each zlib stream.

    def __post_init__(self) -> None:
        ConstantTensor(self.dtype, (0,), b"")  # This validates the dtype.
        if min(self.shape, default=0) < 0:
            raise ValueError("a frozen tensor has a negative dimension")

    @property
    def nbytes(self) -> int:
        """The size of the decoded tensor."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class FrozenIndex(msgspec.Struct, frozen=True, array_like=True):
    """The part of a plan that describes its blob. Through `digest`, a job's digest covers the blob."""

    digest: bytes
    tensors: dict[str, PackedTensorInfo]


def quantize_rows(values: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return int8 rows and one scale per row, whose product is nearest to `values` split along axis 0.

    Quantizing that product again gives the same result.
    """
    rows = values.reshape(len(values), -1)
    scales = np.maximum(rows.max(axis=1), -rows.min(axis=1))[:, None] / np.float32(_INT8_MAX)
    scales = (scales.view(np.uint32) & _SCALE_MASK).view(np.float32)
    with np.errstate(all="ignore"):  # A row of zeros has a scale of 0.
        levels = np.nan_to_num(rows / scales, copy=False)
    return levels.round(out=levels).clip(-_INT8_MAX, _INT8_MAX, out=levels).astype(np.int8), scales


def is_quantizable(values: NDArray[Any]) -> bool:
    """Return whether `values` is a large float32 matrix or kernel."""
    return values.dtype == np.float32 and values.ndim > 1 and values.size >= MIN_QUANTIZED_SIZE


def join_blobs(plan_blob: bytes, frozen_blob: bytes) -> bytes:
    """Return both blobs as the server stores them. Without frozen weights, that is `plan_blob` itself."""
    if not frozen_blob:
        return plan_blob
    return b"".join([_CONTAINER_HEADER.pack(_CONTAINER_MAGIC, len(plan_blob)), plan_blob, frozen_blob])


def split_blobs(data: bytes) -> tuple[bytes, memoryview]:
    """Invert `join_blobs`, without a copy of the frozen weights."""
    if len(data) < _CONTAINER_HEADER.size or not data.startswith(_CONTAINER_MAGIC):
        return data, memoryview(b"")
    plan_end = _CONTAINER_HEADER.size + _CONTAINER_HEADER.unpack_from(data)[1]
    return data[_CONTAINER_HEADER.size : plan_end], memoryview(data)[plan_end:]


def pack_constants(
    constants: dict[str, ConstantTensor], frozen_names: Sequence[str]
) -> tuple[dict[str, ConstantTensor], FrozenIndex | None, bytes]:
    """Move `frozen_names` to a blob, unless they are small. Return the constants, the index and the blob."""
    tensors = {name: constants[name] for name in frozen_names}
    if sum(tensor.nbytes for tensor in tensors.values()) < MIN_BLOB_BYTES:
        return constants, None, b""
    return constants | dict.fromkeys(tensors, _PLACEHOLDER), *_pack_tensors(tensors)


def _pack_tensors(tensors: Mapping[str, ConstantTensor]) -> tuple[FrozenIndex, bytes]:
    """Return the index and the blob of `tensors`. A tensor is stored as int8 only if that is exact."""
    output = io.BytesIO()  # Joining a list of chunks would hold the blob twice.
    infos = {}
    for name, tensor in tensors.items():
        values = tensor.to_numpy()
        is_quantized = is_quantizable(values) and _is_exact_in_int8(values[:1]) and _is_exact_in_int8(values)
        arrays = quantize_rows(values)[::-1] if is_quantized else (values,)
        offset = output.tell()
        chunks = (chunk for array in arrays for chunk in _split_into_chunks(array))
        chunk_bytes = tuple(output.write(_compress_chunk(chunk)) for chunk in chunks)
        infos[name] = PackedTensorInfo(tensor.dtype, tensor.shape, is_quantized, offset, chunk_bytes)
    blob = output.getvalue()
    return FrozenIndex(_core.compute_digest(blob), infos), blob


def _is_exact_in_int8(values: NDArray[np.float32]) -> bool:
    levels, scales = quantize_rows(values)
    with np.errstate(all="ignore"):
        return np.array_equal((levels * scales).ravel().view(np.uint32), values.ravel().view(np.uint32))


def _split_into_chunks(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    """Yield views of consecutive parts of `array`, each with one row of bytes per element."""
    elements = array.reshape(-1).view(np.uint8).reshape(-1, array.itemsize)
    for start in range(0, len(elements), _CHUNK_SIZE):
        yield elements[start : start + _CHUNK_SIZE]


def _compress_chunk(chunk: NDArray[np.uint8]) -> bytes:
    """Compress each byte position with its own Huffman code, since exponents and mantissas differ."""
    compressor = zlib.compressobj(memLevel=9, strategy=zlib.Z_RLE)
    planes = [compressor.compress(plane.tobytes()) + compressor.flush(zlib.Z_BLOCK) for plane in chunk.T]
    return b"".join(planes) + compressor.flush()


class FrozenWeights:
    """The blob that `index` describes. `blob` is None until the device has downloaded it."""

    def __init__(self, index: FrozenIndex, blob: bytes | memoryview | None = None) -> None:
        self.index = index
        self.blob = blob

    def get_tensors(self) -> dict[str, ConstantTensor]:
        """Return a `PackedTensor` for each name in the index."""
        tensors = self.index.tensors.items()
        return {name: cast(ConstantTensor, PackedTensor(self, info)) for name, info in tensors}

    def decode_tensor(self, info: PackedTensorInfo) -> NDArray[Any]:
        """Return a new array with the tensor at `info`. Raise FedgeError if the blob is absent or corrupt."""
        if self.blob is None:
            raise FedgeError("The plan's frozen weights have not been downloaded.")
        blob = memoryview(self.blob)
        try:
            values = np.empty(info.shape, np.int8 if info.is_quantized else info.dtype)
            scales = np.empty((len(values) if info.is_quantized else 0, 1), np.float32)
            offset = info.offset
            chunks = (chunk for array in (scales, values) for chunk in _split_into_chunks(array))
            for chunk, size in zip(chunks, info.chunk_bytes, strict=True):
                _core.decompress_planes(blob[offset : offset + size], chunk.shape[1], chunk.reshape(-1))
                offset += size
        except (ValueError, TypeError) as error:
            raise FedgeError(f"The plan's frozen weights are damaged: {error}.") from error
        if isinstance(blob.obj, mmap.mmap):
            blob.obj.madvise(mmap.MADV_DONTNEED)  # The pages that were read would count as resident.
        if info.is_quantized:
            return np.asarray(values.reshape(len(values), -1) * scales).reshape(info.shape)
        return values


@dataclass(frozen=True)
class PackedTensor:
    """A frozen tensor with the interface of a `ConstantTensor`, which is decoded at each access."""

    weights: FrozenWeights
    info: PackedTensorInfo

    @property
    def dtype(self) -> str:
        """The NumPy name of the element type."""
        return self.info.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The dimensions of the tensor."""
        return self.info.shape

    @property
    def nbytes(self) -> int:
        """The size of `data`."""
        return self.info.nbytes

    @property
    def data(self) -> bytes:
        """The elements in row-major order."""
        return self.to_numpy().tobytes()

    def to_numpy(self) -> NDArray[Any]:
        """Return the decoded tensor."""
        return self.weights.decode_tensor(self.info)
