"""The jobs of the traffic benchmark, with their targets. Never change a job to improve the score of a codec.

convergence_data.py lists the files of the data directory, with their sources.
"""

import lzma
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.compression import convergence_data
from benchmarks.helpers import fashion_mnist
from fedge.data import Source
from fedge.job import Job

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parents[1]
IMAGES_PER_DEVICE = 600
DIRICHLET_ALPHA = 0.5
SEQUENCES_PER_DEVICE = 320
SEQUENCE_LENGTH = 32


class DataPaths(NamedTuple):
    """The data of one run."""

    devices: dict[str, Path]  # The keys are the devices' names.
    test: Path


class TrafficJob(NamedTuple):
    """A job file with its data, and the result that the default codec must reach."""

    path: Path
    write_data: Callable  # It takes (output_directory, seed, data_directory), and returns DataPaths.
    target_ratio: float
    max_accuracy_gap: float = 0.5  # In percentage points behind float32.
    overrides: tuple[str, ...] = ()
    averaged_round_count: int = 1  # The accuracy is the mean over this many final rounds.
    needs_data_directory: bool = False

    def list_overrides(self, seed, paths):
        """Return the `--set` values for a run with `seed` on the DataPaths `paths`."""
        return [*self.overrides, f"seed={seed}", f"evaluation.data={paths.test}"]

    def read_arrays(self, paths):
        """Return (x, y) by device name, and the test set's (x, y), before any standardization."""
        data_settings = Job.load(self.path, self.overrides).data
        parts = (Source(path, data_settings).read() for path in (*paths.devices.values(), paths.test))
        *devices, test = [(part.x, part.y) for part in parts]
        return dict(zip(paths.devices, devices, strict=True)), test


def write_images(output_directory, seed, data_directory=None, device_count=10, shape=(784,)):
    """Write Fashion-MNIST images of `shape`, with Dirichlet class proportions on each device.

    If the devices need more images of a class than it has, some images are on two devices.
    """
    (x, y), (test_x, test_y) = fashion_mnist.load_dataset()
    rng = np.random.default_rng(seed)
    class_counts = rng.multinomial(IMAGES_PER_DEVICE, rng.dirichlet([DIRICHLET_ALPHA] * 10, device_count))
    partitions_by_class = []
    for label, counts in enumerate(class_counts.T):
        rows = np.resize(rng.permutation(np.flatnonzero(y == label)), counts.sum())
        partitions_by_class.append(np.split(rows, counts.cumsum()[:-1]))
    device_rows = map(np.concatenate, zip(*partitions_by_class, strict=True))
    devices = [(x[rows].reshape(-1, *shape), y[rows]) for rows in device_rows]
    return _write_arrays(output_directory, devices, (test_x.reshape(-1, *shape), test_y))


def write_text(output_directory, seed, data_directory, device_count=5):
    """Write tiny Shakespeare. Its last tenth is the test set, and each device samples its own other part."""
    text = lzma.decompress((data_directory / "tinyshakespeare.txt.xz").read_bytes())
    _, character_indices = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    rows = sliding_window_view(character_indices, SEQUENCE_LENGTH + 1)[::SEQUENCE_LENGTH]
    train_rows, test_rows = np.split(rows, [len(rows) * 9 // 10])
    rng = np.random.default_rng(seed)
    parts = np.array_split(train_rows, device_count)
    samples = [rng.choice(part, SEQUENCES_PER_DEVICE, replace=False) for part in parts]
    *devices, test = [(part[:, :-1], part[:, 1:]) for part in (*samples, test_rows)]
    return _write_arrays(output_directory, devices, test)


def write_activity(output_directory, seed, data_directory):
    """Write the CSV logs of examples/activity with its prepare.py. They are the same for every `seed`."""
    prepared_directory = output_directory / "data"
    convergence_data.prepare_activity(data_directory, prepared_directory)
    devices = {path.name: path for path in sorted((prepared_directory / "devices").iterdir())}
    return DataPaths(devices, prepared_directory / "test")


def _write_arrays(output_directory, devices, test):
    device_paths = {
        f"device-{index}": output_directory / f"device-{index}.npz" for index in range(len(devices))
    }
    paths = DataPaths(device_paths, output_directory / "test.npz")
    for path, (x, y) in zip([*device_paths.values(), paths.test], [*devices, test], strict=True):
        np.savez(path, x=x, y=y)
    return paths


# The MLP's learning rate is constant, so its accuracy varies from round to round. The other jobs decay it.
JOBS = {
    "mlp": TrafficJob(
        BENCHMARKS_DIRECTORY / "mlp/job.toml",
        write_images,
        200,
        max_accuracy_gap=0.3,
        averaged_round_count=10,
    ),
    "sampled": TrafficJob(
        BENCHMARKS_DIRECTORY / "mlp/job.toml",
        partial(write_images, device_count=100),
        60,
        overrides=("round.devices=10", "round.min_devices=10"),
        averaged_round_count=10,
    ),
    "cnn": TrafficJob(BENCHMARKS_DIRECTORY / "cnn/job.toml", partial(write_images, shape=(1, 28, 28)), 100),
    "transformer": TrafficJob(
        BENCHMARKS_DIRECTORY / "transformer/job.toml", write_text, 100, needs_data_directory=True
    ),
    "activity": TrafficJob(
        convergence_data.EXAMPLES_DIRECTORY / "activity/job.toml",
        write_activity,
        40,
        needs_data_directory=True,
    ),
}
