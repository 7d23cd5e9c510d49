"""Rotated and skipped files, unknown categories, and holdout of repeated rows."""

import gzip

import numpy as np
import pytest

from broker_server.simulator import datasets
from fedge.data import Examples, Source, split_holdout
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.settings import Data

DATA_SETTINGS = Data(features=("t",), label="y")


def write_table(path, *values):
    content = ("t,y\n" + "".join(f"{value},0\n" for value in values)).encode()
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)


def read_values(location):
    return Source(location, DATA_SETTINGS).read().x[:, 0].tolist()


@pytest.mark.parametrize(
    "names",
    [
        ["log.csv.10.gz", "log.csv.2.gz", "log.csv.1", "log.csv.0", "log.csv"],
        ["log.csv-20240130.gz", "log.csv-20240131", "log.csv"],
        ["log.tsv.2024-01-31_23", "log.tsv.2024-02-01_00", "log.tsv"],
        ["day2.CSV.GZ", "day10.csv.gz"],
        ["log.csv.gz", "log.csv"],
    ],
)
def test_rotated_files_are_read_oldest_first(tmp_path, caplog, names):
    for index, name in enumerate(names):
        write_table(tmp_path / name, index)
    assert read_values(tmp_path) == list(range(len(names)))
    assert read_values(tmp_path / "*") == list(range(len(names)))
    assert not caplog.records


def test_compressed_copy_counts_once(tmp_path):
    write_table(tmp_path / "log.csv", 1, 2)
    write_table(tmp_path / "log.csv.gz", 1, 2)
    assert read_values(tmp_path) == [1, 2]


def test_truncated_gzip_is_skipped_by_a_running_source_and_rejected_by_a_new_one(tmp_path):
    write_table(tmp_path / "log.csv", -1)
    source = Source(tmp_path, DATA_SETTINGS)
    source.read()
    path = tmp_path / "log.csv.1.gz"
    write_table(path, *range(50_000))
    content = path.read_bytes()
    path.write_bytes(content[:-1000])
    assert len(source.read()) == 1
    with pytest.raises(FedgeError, match=r"log\.csv\.1\.gz is not a complete gzip file"):
        read_values(tmp_path)
    path.write_bytes(content)
    assert source.read().x[:, 0].tolist() == [*range(50_000), -1]


def test_skipped_entries_are_reported_once(tmp_path, caplog):
    for name in ("log.csv", "log.csv.bak", "more.txt", ".lock"):
        write_table(tmp_path / name, 1)
    (tmp_path / "2023").mkdir()
    source = Source(tmp_path, DATA_SETTINGS)
    assert len(source.read()) == len(source.read()) == 1
    (message,) = caplog.messages
    assert "not reading 2023, log.csv.bak, more.txt." in message


def test_simulator_groups_rotated_files_by_device(tmp_path, caplog):
    for index, name in enumerate(["a.csv.2.gz", "a.csv.1", "a.csv", "b.csv.gz", "a.csv.bak"]):
        write_table(tmp_path / name, index)
    job = Job.load({"model": {"source": "model.py:build", "input_shape": [1]}, "data": {"label": "y"}})
    examples = datasets.load_device_datasets(tmp_path, job, None, None)
    assert {name: dataset.x[:, 0].tolist() for name, dataset in examples.items()} == {
        "a": [0, 1, 2],
        "b": [3],
    }
    assert "a.csv.bak" in caplog.text


@pytest.mark.parametrize(
    ("categories", "cells", "expected_slots", "expected_warning"),
    [
        (("DE", "FR"), [" de", "Fr ", "DE.", "US"], [0, 1, 0, 2], None),
        ((1, 2), ["1.0", "02", '"2"'], [0, 1, 1], None),
        (("DE", "FR"), ["Germany", "France"], [2, 2], "all values, such as 'Germany'"),
        (("DE", "FR"), ["1", "2", "DE"], [2, 2, 0], "most values, such as '1'"),
    ],
)
def test_unknown_categories_are_reported(
    tmp_path, caplog, categories, cells, expected_slots, expected_warning
):
    write_table(tmp_path / "log.csv", *cells)
    examples = Source(tmp_path, Data(categories={"t": categories}, label="y")).read()
    assert examples.x.argmax(axis=1).tolist() == expected_slots
    assert len(caplog.messages) == bool(expected_warning)
    assert not expected_warning or f"column 't': {expected_warning}" in caplog.text


def test_duplicate_rows_are_split_proportionally_and_stably():
    x = np.random.default_rng(0).integers(6, size=(6000, 1)).astype(np.float32)
    examples = Examples(x, np.arange(len(x)))
    _, holdout = split_holdout(examples, 0.25)
    holdout_fractions = np.bincount(holdout.x[:, 0].astype(int), minlength=6) / np.bincount(
        x[:, 0].astype(int)
    )
    np.testing.assert_allclose(holdout_fractions, 0.25, atol=0.05)
    _, earlier_holdout = split_holdout(examples.take(slice(3000)), 0.25)
    np.testing.assert_array_equal(earlier_holdout.y, holdout.y[holdout.y < 3000])
