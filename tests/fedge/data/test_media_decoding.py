"""Tests of the values that images and recordings decode to, with and without augmentation."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from fedge.data.lazy_array import enable_augmentation
from fedge.errors import FedgeError
from tests.helpers.media import decode_all, read_lazily, write_audio, write_image

SHAPE = (3, 24, 32)


def make_gradient(height, width):
    """Return an RGB image whose red channel increases downwards, and whose green one to the right."""
    rows, columns = np.mgrid[0 : 255 : height * 1j, 0 : 255 : width * 1j]
    return np.stack([rows, columns, np.full_like(rows, 60)], axis=-1).astype(np.uint8)


def resize_with_pillow(image):
    """Return `image` at `SHAPE`, as torchvision's Resize and ToTensor would."""
    resized = image.convert("RGB").resize((SHAPE[2], SHAPE[1]), Image.Resampling.BILINEAR)
    return np.asarray(resized).transpose(2, 0, 1) / 255


def make_tone(sample_rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(sample_rate * seconds)) / sample_rate)


def draw_augmented(x, count, seed=0):
    return enable_augmentation(x, np.random.default_rng(seed)).take(np.zeros(count, int))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["JPG", "png", "tif"])
def test_exif_orientation_is_applied(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"photo.{suffix}"
    write_image(path, make_gradient(250, 330), exif=exif)
    with Image.open(path) as image:
        expected = resize_with_pillow(ImageOps.exif_transpose(image))
    np.testing.assert_allclose(decode_all(tmp_path, SHAPE)[0], expected, atol=0.02)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "jpg"),
        ("CMYK", "jpg"),
        ("P", "png"),
        ("P", "gif"),
        ("1", "png"),
        ("RGBA", "png"),
        ("RGB", "bmp"),
    ],
)
def test_color_modes_become_rgb(mode, suffix, tmp_path):
    image = Image.fromarray(make_gradient(50, 40)).convert(mode)
    write_image(tmp_path / f"photo.{suffix}", image)
    np.testing.assert_allclose(decode_all(tmp_path, SHAPE)[0], resize_with_pillow(image), atol=0.03)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_images_keep_their_precision(suffix, tmp_path):
    pixels = np.arange(30000, 30012, dtype=np.uint16).reshape(3, 4)
    write_image(tmp_path / f"thermal.{suffix}", pixels)
    np.testing.assert_allclose(decode_all(tmp_path, (3, 3, 4))[0], [pixels / 65535] * 3, rtol=1e-6)


def test_transparent_pixels_are_white_and_one_channel_is_luma(tmp_path):
    write_image(tmp_path / "drawing.png", np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 255, 0, 255]]]))
    np.testing.assert_allclose(decode_all(tmp_path, (1, 3)), [[[1, 0, 0.587]]], atol=0.003)


def test_crop_keeps_the_center_and_normalize_applies_to_each_channel(tmp_path):
    pixels = make_gradient(8, 16)
    write_image(tmp_path / "wide.png", pixels)
    expected = (pixels[:, 4:12] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    batch = decode_all(tmp_path, (3, 8, 8), resize="crop", normalize="imagenet")
    np.testing.assert_allclose(batch[0], expected.transpose(2, 0, 1), atol=1e-6)


@pytest.mark.parametrize("shape", [(8, 8, 3), (64,), (4, 8, 8)])
def test_input_shape_that_is_not_an_image_is_rejected(shape, tmp_path):
    write_image(tmp_path / "photo.png", make_gradient(8, 8))
    with pytest.raises(FedgeError, match="channels, height, width"):
        read_lazily(tmp_path, shape)


@pytest.mark.parametrize(
    ("suffix", "file_rate", "subtype"),
    [("WAV", 44100, "PCM_24"), ("wav", 8000, "PCM_U8"), ("wav", 16000, "FLOAT"), ("flac", 48000, "PCM_16")],
)
def test_audio_is_mixed_to_mono_resampled_and_truncated(suffix, file_rate, subtype, tmp_path):
    tone = make_tone(file_rate)
    write_audio(
        tmp_path / f"tone.{suffix}", np.stack([1.5 * tone, 0.5 * tone], 1), file_rate, subtype=subtype
    )
    (samples,) = decode_all(tmp_path, (8000,), sample_rate=16000)
    np.testing.assert_allclose(samples[100:], make_tone(16000, 0.5)[100:], atol=0.015)


def test_resampling_removes_frequencies_above_the_new_nyquist_rate(tmp_path):
    write_audio(tmp_path / "tone.wav", make_tone(8000), 8000)
    assert np.abs(decode_all(tmp_path, (600,), sample_rate=600)[0, 150:-150]).max() < 0.005


def test_short_audio_is_padded_and_stereo_is_kept(tmp_path):
    write_audio(tmp_path / "click.wav", np.array([[0.5, -0.25]]), 8000)
    assert decode_all(tmp_path, (2, 3), sample_rate=8000).tolist() == [[[0.5, 0, 0], [-0.25, 0, 0]]]


def test_augmentation_is_opt_in_seeded_and_independent_of_batch_size(tmp_path):
    write_image(tmp_path / "photo.png", make_gradient(40, 40))
    x, _ = read_lazily(tmp_path, SHAPE, augment=["crop", "flip", "color"])
    np.testing.assert_array_equal(x.take(slice(None)), decode_all(tmp_path, SHAPE))
    batch = draw_augmented(x, 4)
    assert len(np.unique(batch, axis=0)) == 4
    augmented = enable_augmentation(x, np.random.default_rng(0))
    assert augmented.is_augmented and not x.is_augmented
    np.testing.assert_array_equal([augmented.take(slice(1))[0] for _ in range(4)], batch)


def test_image_augmentations_have_their_stated_strength(tmp_path):
    write_image(tmp_path / "photo.png", make_gradient(96, 96))
    (original,) = decode_all(tmp_path, SHAPE)
    flipped = draw_augmented(read_lazily(tmp_path, SHAPE, augment={"flip": 1})[0], 1)
    np.testing.assert_array_equal(flipped[0], original[..., ::-1])
    cropped = draw_augmented(read_lazily(tmp_path, SHAPE, augment={"crop": 0.6})[0], 100)
    areas = np.ptp(cropped[:, :2], axis=(2, 3)).prod(axis=1) / np.ptp(original[:2], axis=(1, 2)).prod()
    assert 0.38 < areas.min() < 0.45 and 0.9 < areas.max() < 1.01
    write_image(tmp_path / "photo.png", np.full((4, 4), 102, np.uint8))
    levels = draw_augmented(read_lazily(tmp_path, SHAPE, augment={"color": 0.5})[0], 100)
    np.testing.assert_allclose([levels.min(), levels.max()], [0.2, 0.6], atol=0.02)


def test_audio_augmentations_have_their_stated_strength(tmp_path):
    write_audio(tmp_path / "click.wav", 0.5 * np.eye(200)[50], 8000)

    def draw_clicks(**augment):
        return draw_augmented(read_lazily(tmp_path, (100,), sample_rate=8000, augment=augment)[0], 200)

    assert set(draw_clicks(shift=0.05).argmax(axis=1)) == set(range(45, 56))
    peaks = draw_clicks(gain=6).max(axis=1)
    np.testing.assert_allclose([peaks.min(), peaks.max()], [0.25, 1], rtol=0.03)
    assert draw_clicks(noise=1)[:, :50].std() == pytest.approx(0.05 / np.sqrt(3), rel=0.1)
