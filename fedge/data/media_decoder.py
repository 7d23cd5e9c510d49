"""Decoding of a batch of image or audio files to a model's input."""

from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from fedge.data.examples import NumpyArray
from fedge.data.lazy_array import LazyArray, compute_content_digest
from fedge.data.media_index import read_media_file
from fedge.errors import FedgeError
from fedge.model.batch import Arrays
from fedge.model.onnx_export import Preprocessing
from fedge.settings import Data

_DECODER_VERSION = 1  # Increment it if a file decodes to other values, so that cached features are dropped.


@dataclass(frozen=True)
class MediaDecoder:
    """The `BatchDecoder` of recordings if data.sample_rate is set, and otherwise of images."""

    input_shape: tuple[int, ...]
    data_settings: Data
    preprocessing: Preprocessing
    input_name: str = ""  # Set if the model names its input.

    def __post_init__(self) -> None:
        """Raise FedgeError if `input_shape` is not that of an image or a recording."""
        shape = list(self.input_shape)
        if self.data_settings.sample_rate:
            if len(shape) not in (1, 2) or shape[-1] < shape[0]:
                raise FedgeError(f"For audio, model.input_shape must be [channels, samples], not {shape}.")
        elif len(shape) < 2 or shape[:-2] not in ([], [1], [3]):
            raise FedgeError(
                f"For images, model.input_shape must be [1 or 3 channels, height, width], not {shape}."
            )
        if (
            self.data_settings.standardize or self.data_settings.normalize
        ) and self._example_shape != self.input_shape:
            raise FedgeError(
                "data.standardize and data.normalize apply to each channel. "
                f"Set model.input_shape = {list(self._example_shape)}."
            )

    @cached_property
    def signature(self) -> bytes:
        """A digest of every setting that affects the result without augmentation."""
        data_settings = self.data_settings
        settings = (
            _DECODER_VERSION,
            self.input_shape,
            data_settings.sample_rate or 0,
            data_settings.resize == "crop",
        )
        return compute_content_digest(
            msgspec.json.encode((settings, self.preprocessing.mean, self.preprocessing.scale))
        )

    @property
    def has_augmentations(self) -> bool:
        """Whether the job has data.augment."""
        return bool(self.data_settings.augment)

    def decode_batch(self, items: LazyArray) -> Arrays:
        """Return the files `items` as float32. Raise FedgeError if one has changed since it was checked."""
        batch = np.empty((len(items), *self._example_shape), np.float32)
        channel_shape = (-1,) + (1,) * (batch.ndim - 2)
        mean = np.array(self.preprocessing.mean, np.float32).reshape(channel_shape)
        scale = np.array(self.preprocessing.scale, np.float32).reshape(channel_shape)
        for path, digest, output in zip(items.items, items.digests.tolist(), batch, strict=True):
            self._decode_file(_read_unchanged_file(path, digest), output, items.rng)
            if len(mean):
                output -= mean
                output /= scale
        batch = batch.reshape(len(items), *self.input_shape)
        return {self.input_name: batch} if self.input_name else batch

    @property
    def _example_shape(self) -> tuple[int, ...]:
        """`input_shape`, with a channel axis if it has none."""
        axis_count = 2 if self.data_settings.sample_rate else 3
        return (1, *self.input_shape)[-axis_count:]

    def _decode_file(self, content: bytes, output: NumpyArray, rng: np.random.Generator | None) -> None:
        data_settings = self.data_settings
        if data_settings.sample_rate:
            from fedge.data.audio import decode_audio

            decode_audio(content, output, data_settings.sample_rate, data_settings.augmentation, rng)
        else:
            from fedge.data.images import decode_image

            decode_image(content, output, data_settings.resize == "crop", data_settings.augmentation, rng)


def _read_unchanged_file(path: str, digest: bytes) -> bytes:
    try:
        content = read_media_file(path)
    except (OSError, ValueError):
        content = b""
    if compute_content_digest(content) != digest:
        raise FedgeError(f"{path} was changed or removed while it was in use.")
    return content
