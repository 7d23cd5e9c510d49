"""Measure a device's memory for 1,000 and 10,000 photos, and its decoding time beside torchvision's.

python -m benchmarks.device.media
"""

import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from edge_client.trainers import make_trainer
from edge_client.training.loop import train_model
from fedge import settings
from fedge.data import Source, build_preprocessing
from fedge.data.lazy_array import enable_augmentation
from fedge.data.model_inputs import convert_to_model_inputs
from fedge.model.plan import Plan

INPUT_SHAPE = (3, 224, 224)
DATA_SETTINGS = settings.Data(classes=(0, 1), normalize="imagenet", augment=("crop", "flip", "color"))
BATCH_SIZE = 16
REPEAT_COUNT = 3


def write_photos(directory: Path, count: int, size: tuple[int, int]) -> None:
    """Write `count` JPEG files of `size`, with detail at several scales and about 2 bits per pixel."""
    rng = np.random.default_rng(0)
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for divisor, amplitude in ((64, 180), (8, 50), (2, 25)):
        noise = rng.integers(0, amplitude, (size[1] // divisor, size[0] // divisor, 3), np.uint8)
        pixels += np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR))
    for label in "01":
        (directory / label).mkdir(parents=True)
    Image.fromarray(pixels).save(directory / "0/0.jpg", quality=90)
    content = (directory / "0/0.jpg").read_bytes()
    for index in range(1, count):  # The bytes after the image make each file's digest different.
        (directory / f"{index % 2}/{index}.jpg").write_bytes(content + index.to_bytes(4))


def read_photos(source: Source, plan: Plan):
    """Return the lazy x and the labels of `source`."""
    preprocessing = build_preprocessing(DATA_SETTINGS, None, INPUT_SHAPE)
    return convert_to_model_inputs(source.read(), plan, DATA_SETTINGS, preprocessing)


def measure_epoch_memory(directory: Path, plan_path: Path) -> float:
    """Train for an epoch on `directory`, and return this process's peak resident memory in MiB."""
    plan, weights = Plan.load(plan_path)
    x, y = read_photos(Source(directory, DATA_SETTINGS), plan)
    training = settings.Training(batch_size=BATCH_SIZE)
    train_model(make_trainer(plan), weights, x, y, training, np.random.default_rng(0))
    # Unlike ru_maxrss, this excludes the parent's memory at the fork.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def time_per_photo(function, photo_count: int) -> float:
    """Return the CPU milliseconds per photo of the fastest of several calls of `function`."""
    durations = []
    for _ in range(REPEAT_COUNT):
        started_at = time.process_time()
        function()
        durations.append(time.process_time() - started_at)
    return min(durations) * 1000 / photo_count


def compare_decoding(directory: Path, plan: Plan) -> str:
    """Return the table cells for one batch of the photos in `directory`."""
    import torch
    from torchvision import datasets, transforms

    torch.set_num_threads(1)
    source = Source(directory, DATA_SETTINGS)
    x, _ = read_photos(source, plan)
    normalization = DATA_SETTINGS.normalization
    last_steps = [transforms.ToTensor(), transforms.Normalize(normalization.mean, normalization.std)]
    augmentations = [
        transforms.RandomResizedCrop(INPUT_SHAPE[1:], scale=(0.5, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.2, 0.2, 0.2),
    ]
    cells = [f"{time_per_photo(lambda: Source(directory, DATA_SETTINGS).read(), len(x)):.1f}"]
    for photos, first_steps in (
        (x, [transforms.Resize(INPUT_SHAPE[1:])]),
        (enable_augmentation(x, np.random.default_rng(0)), augmentations),
    ):
        image_folder = datasets.ImageFolder(directory, transforms.Compose(first_steps + last_steps))
        loader = torch.utils.data.DataLoader(image_folder, BATCH_SIZE)
        fedge_ms = time_per_photo(lambda photos=photos: photos.take(slice(None)), len(x))
        torch_ms = time_per_photo(lambda loader=loader: list(loader), len(x))
        cells += [f"{fedge_ms:.1f}", f"{torch_ms:.1f} ({torch_ms / fedge_ms:.1f}×)"]
    return " | ".join(cells)


def main() -> None:
    # The measured processes import this module, and must not load torch.
    from torch import nn

    from broker_server.compiler import compile_model

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        module = nn.Sequential(nn.AvgPool2d(32), nn.Flatten(), nn.Linear(147, 2))
        plan, weights = compile_model(settings.Model(input_shape=INPUT_SHAPE), directory, 0, module)
        plan.save(directory / "model.plan", weights)
        print("| Photos | First check | Decoding | ImageFolder | Augmented | ImageFolder, augmented |")
        print("|---|---|---|---|---|---|")
        for size in ((320, 240), (640, 480), (1920, 1080), (4032, 3024)):
            write_photos(directory / str(size), BATCH_SIZE, size)
            print(f"| {size[0]} × {size[1]} | {compare_decoding(directory / str(size), plan)} |", flush=True)
        print("\nPeak memory of an epoch (target: no more for 10,000 photos than for 1,000):")
        for count in (1_000, 10_000):
            write_photos(directory / str(count), count, (320, 240))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak = pool.submit(measure_epoch_memory, directory / str(count), directory / "model.plan")
                print(f"{count:,} photos: {peak.result():.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
