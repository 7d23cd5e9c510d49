"""Synthetic images, recordings and tokenizers, and reading them without a compiled model."""

import numpy as np
import soundfile
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fedge.data import Source, build_preprocessing
from fedge.data.model_inputs import convert_to_model_inputs
from fedge.job import Job
from fedge.model.input_spec import TensorSpec
from fedge.model.plan import Plan

WORDS = ["[UNK]", "[PAD]", "[CLS]", "good", "bad", "film", "very", ","]


def write_image(path, pixels, **options):
    """Save `pixels`, an array of shape (height, width[, channels]) or an image, to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def write_audio(path, samples, sample_rate, **options):
    """Save `samples`, of shape (frames[, channels]), to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, sample_rate, **options)


def write_photos(directory, count, seed=0):
    """Write `count` noisy images of mixed sizes, which are red in `directory`/red and blue in /blue."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        pixels = rng.integers(0, 100, (*rng.integers(8, 30, 2), 3), np.uint8)
        pixels[..., 2 * (index % 2)] += 100
        write_image(directory / ("red", "blue")[index % 2] / f"{seed}-{index}.png", pixels)


def write_tokenizer(path, words=WORDS):
    """Write a tokenizer that maps each of `words` to its index, and starts a text with [CLS]."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    tokenizer.save(str(path))


def make_plan(x_spec, **fields):
    """Return a plan without graphs or labels, whose input is `x_spec`."""
    return Plan((), {}, {}, x_spec, None, "mse", 0, (), True, 0, **fields)


def load_data_settings(**keys):
    """Return the validated `[data]` table that has `keys`."""
    return Job.load({"data": keys}).data


def read_lazily(location, input_shape, **keys):
    """Return the lazy x and the labels of the files at `location`, under the `[data]` table `keys`."""
    data_settings = load_data_settings(**keys)
    examples = Source(location, data_settings).read()
    preprocessing = build_preprocessing(data_settings, None, input_shape)
    plan = make_plan(TensorSpec(input_shape, "float32"))
    return convert_to_model_inputs(examples, plan, data_settings, preprocessing).x, examples.y


def decode_all(location, input_shape, **keys):
    """Return all examples at `location` as one batch."""
    return read_lazily(location, input_shape, **keys)[0].take(slice(None))
