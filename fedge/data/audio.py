"""Decoding, resampling and augmentation of audio. This module needs the [media] extra."""

import io
import math

import numpy as np
import soundfile
import soxr

from fedge.data.examples import NumpyArray
from fedge.settings import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, Augmentation

MAX_SAMPLE_COUNT = 2**26  # Over all channels: 11 minutes of stereo at 48 kHz.
SAMPLES_PER_BLOCK = 2**16
RESAMPLER_MARGIN = 128  # Samples beyond the end of the clip that the resampler's filter reads.


def check_content(content: bytes) -> None:
    """Raise an exception if the audio file `content` is corrupt, empty or oversized."""
    with _open_audio(content) as file:
        frame_count = 0
        while len(block := file.read(SAMPLES_PER_BLOCK // file.channels, "float32")):
            frame_count += len(block)
            if not np.isfinite(block).all():
                raise ValueError("a sample is NaN or infinite")
    if not frame_count:
        raise ValueError("it has no samples")


def decode_audio(
    content: bytes,
    output: NumpyArray,
    sample_rate: int,
    augmentation: Augmentation,
    rng: np.random.Generator | None,
) -> None:
    """Write the start of the audio file `content` to `output`, of shape (channels, samples).

    A shorter recording is padded with silence. One with another number of channels is mixed to mono.
    `augmentation` applies only if `rng` is given.
    """
    channel_count, sample_count = output.shape
    delay = round(rng.uniform(-1, 1) * augmentation.shift * sample_count) if rng else 0
    with _open_audio(content) as file:
        file_rate = file.samplerate
        frame_count = math.ceil((sample_count - delay + RESAMPLER_MARGIN) * file_rate / sample_rate)
        frames = file.read(frame_count + RESAMPLER_MARGIN, "float32", always_2d=True)
    if frames.shape[1] != channel_count:
        frames = frames.mean(axis=1, keepdims=True)
    if file_rate != sample_rate:
        frames = soxr.resample(frames, file_rate, sample_rate)
    start = max(delay, 0)
    samples = frames[max(-delay, 0) : sample_count - delay].T
    output[:] = 0
    output[:, start : start + samples.shape[1]] = samples
    if rng and augmentation.noise and samples.size:
        noise_level = augmentation.noise * rng.random() * math.sqrt(np.square(samples).mean())
        output += noise_level * rng.standard_normal(output.shape, np.float32)
    if rng and augmentation.gain:
        output *= 10 ** (rng.uniform(-1, 1) * augmentation.gain / 20)


def _open_audio(content: bytes) -> soundfile.SoundFile:
    try:
        file = soundfile.SoundFile(io.BytesIO(content))
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string) from None
    if not MIN_SAMPLE_RATE <= file.samplerate <= MAX_SAMPLE_RATE:
        raise ValueError(f"its sample rate {file.samplerate} is not {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}")
    if file.frames * file.channels > MAX_SAMPLE_COUNT:
        raise ValueError(
            f"it has {file.frames * file.channels:,} samples, and the limit is {MAX_SAMPLE_COUNT:,}"
        )
    return file
