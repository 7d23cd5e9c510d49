"""Data for the convergence suite. `generate_data` and the loaders return keyword arguments for `simulate`.

The data directory holds these files:

- sp-sw-har.tar.xz: `DATA/` of github.com/GeoTecINIT/sp-sw-har-dataset. Matey-Sanz, Casteleyn and Granell,
  Data in Brief, 2023, doi:10.1016/j.dib.2023.109809. CC BY 4.0.
- spoken-digits.tar.xz: `recordings/` of github.com/Jakobovski/free-spoken-digit-dataset. Zohar Jackson and
  contributors. CC BY-SA 4.0.
- citylearn-2022.tar.xz: `data/datasets/citylearn_challenge_2022_phase_all/` of
  github.com/intelligent-environments-lab/CityLearn. The CityLearn Challenge 2022. MIT.
- tinyshakespeare.txt.xz: `data/tinyshakespeare/input.txt` of github.com/karpathy/char-rnn. Public-domain
  text, collected by Andrej Karpathy.

Fashion-MNIST comes from benchmarks/helpers/fashion_mnist.py, and the handwritten digits (Alpaydin and Kaynak,
1998) from scikit-learn.
"""

import io
import lzma
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import wave
from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.helpers import fashion_mnist
from fedge.data import Source
from fedge.job import Job

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
TEST_ROW_COUNT = 20_000


def generate_data(
    task, input_count, output_count, device_count, row_count, split="iid", condition_number=1, shift=0
):
    """Generate `row_count` normal rows per device, with targets from a random function of them.

    `task` is "regression" (linear, noise 0.1), "softmax" (linear, Gumbel noise) or "nonlinear" (classes from
    a tanh network). `condition_number` is that of the features' covariance, whose axes are rotated at random.
    `shift` is the standard deviation of each device's feature means.
    """
    rng = np.random.default_rng(0)
    train_count = device_count * row_count
    x = rng.normal(size=(train_count + TEST_ROW_COUNT, input_count))
    if condition_number > 1:
        rotation = np.linalg.qr(rng.normal(size=(input_count, input_count)))[0]
        x = x * np.geomspace(1, condition_number**-0.5, input_count) @ rotation
    if shift:
        x += rng.normal(0, shift, (device_count, input_count))[np.arange(len(x)) % device_count]
    features = x
    if task == "nonlinear":
        features = 3 * np.tanh(x @ rng.normal(0, 2 * input_count**-0.5, (input_count, 16)))
    outputs = features @ rng.normal(0, 0.6, (features.shape[1], output_count))
    if task == "regression":
        y = (outputs + rng.normal(0, 0.1, outputs.shape)).astype(np.float32)
    else:
        y = (outputs + rng.gumbel(size=outputs.shape)).argmax(axis=1)
    x = x.astype(np.float32)
    test = x[train_count:], y[train_count:]
    if shift:
        device_rows = (slice(index, train_count, device_count) for index in range(device_count))
        return {"data": [(x[rows], y[rows]) for rows in device_rows], "test": test}
    return {"data": (x[:train_count], y[:train_count]), "test": test, "devices": device_count, "split": split}


@cache
def load_fashion(device_count, row_count, split="iid"):
    """Load `row_count` images per device, averaged down to 14 x 14 pixels."""
    (x, y), (test_x, test_y) = fashion_mnist.load_dataset()
    train_count = device_count * row_count
    x, test_x = (
        images.reshape(-1, 1, 14, 2, 14, 2).mean(axis=(3, 5)) for images in (x[:train_count], test_x)
    )
    return {"data": (x, y[:train_count]), "test": (test_x, test_y), "devices": device_count, "split": split}


def load_digits():
    """Load 800 images for four devices, and the other 997 as the test set."""
    from sklearn import datasets

    x, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = (x[order] / 16).astype(np.float32), y[order]
    return {"data": (x[:800], y[:800]), "test": (x[800:], y[800:]), "devices": 4}


def prepare_activity(data_directory, output_directory):
    """Write the phones' logs to the new `output_directory`, with the prepare.py of examples/activity."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for path, content in _read_archive(data_directory / "sp-sw-har.tar.xz", "_sp.csv"):
            (directory / path.parent.name).mkdir(exist_ok=True)
            (directory / path.parent.name / path.name).write_bytes(content)
        _prepare_example("activity", directory, output_directory)


@cache
def load_activity(data_directory):
    """Load the windows of examples/activity: one device per person's phone."""
    with tempfile.TemporaryDirectory() as name:
        prepare_activity(data_directory, Path(name) / "output")
        return _read_example("activity", Path(name) / "output", "test")


@cache
def load_shakespeare(data_directory):
    """Load the sequences of examples/shakespeare: one device for each of the 50 longest roles."""
    with tempfile.TemporaryDirectory() as name:
        text_path = Path(name) / "input.txt"
        text_path.write_bytes(lzma.decompress((data_directory / "tinyshakespeare.txt.xz").read_bytes()))
        _prepare_example("shakespeare", text_path, Path(name) / "output", "--roles=50")
        return _read_example("shakespeare", Path(name) / "output", "test.npz")


@cache
def load_spoken_digits(data_directory):
    """Load spectrograms: one device per speaker, with 20 of each digit's 50 recordings in the test set."""
    recordings = sorted(_read_archive(data_directory / "spoken-digits.tar.xz", ".wav"))
    x = np.array([_compute_spectrogram(content) for _, content in recordings], np.float32)
    digits, speakers, indices = np.array([path.stem.split("_") for path, _ in recordings]).T
    y, is_test = digits.astype(np.int64), indices.astype(int) % 5 < 2
    device_rows = ((speakers == speaker) & ~is_test for speaker in np.unique(speakers))
    return {"data": [(x[rows], y[rows]) for rows in device_rows], "test": (x[is_test], y[is_test])}


@cache
def load_building_loads(data_directory):
    """Load three buildings' hourly load, to predict 24 hours from the last 48. The last fifth is the test."""
    files = {
        path.name: text for path, text in _read_archive(data_directory / "citylearn-2022.tar.xz", ".csv")
    }
    devices, tests = [], []
    for number in (1, 2, 3):
        table = np.genfromtxt(io.BytesIO(files[f"Building_{number}.csv"]), delimiter=",", names=True)
        load = table["non_shiftable_load"].astype(np.float32)
        train, test = (sliding_window_view(part, 72) for part in np.split(load, [len(load) * 4 // 5]))
        devices.append((train[:, :48], train[:, 48:]))
        tests.append(test)
    return {"data": devices, "test": tuple(np.split(np.concatenate(tests), [48], axis=1))}


def _read_archive(path, suffix):
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and member.name.endswith(suffix):
                yield Path(member.name), archive.extractfile(member).read()


def _prepare_example(example_name, input_path, output_directory, *options):
    """Run an example's prepare.py."""
    script_path = EXAMPLES_DIRECTORY / example_name / "prepare.py"
    command = [sys.executable, script_path, input_path, "--out", output_directory, *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _read_example(example_name, output_directory, test_name):
    """Read the output of an example's prepare.py with the [data] table of the example's job."""
    data_table = tomllib.loads((EXAMPLES_DIRECTORY / example_name / "job.toml").read_text()).get("data", {})
    data_settings = Job.load({"data": data_table}).data
    paths = [*sorted((output_directory / "devices").iterdir()), output_directory / test_name]
    *devices, test = [(part.x, part.y) for part in (Source(path, data_settings).read() for path in paths)]
    return {"data": devices, "test": test}


def _compute_spectrogram(wav_bytes):
    """Return the standardized log power of 16 frequency bands in 24 frames that span the recording."""
    with wave.open(io.BytesIO(wav_bytes)) as recording:
        samples = np.frombuffer(recording.readframes(recording.getnframes()), "<i2")
    frames = sliding_window_view(samples, 256)[np.linspace(0, len(samples) - 256, 24).astype(int)]
    power = np.abs(np.fft.rfft(frames * np.hanning(256))) ** 2
    band_starts = np.geomspace(10, 137, 17)[:-1].astype(int) - 8
    log_power = np.log1p(np.add.reduceat(power, band_starts, axis=1).T)
    return (log_power - log_power.mean()) / log_power.std()
