"""Tests of the partitioning of a dataset over device_count."""

import numpy as np
import pytest

from broker_server.simulator.partitioning import partition_dataset
from fedge.errors import FedgeError

LABELS = np.arange(2000) % 10
SPLITS = ["iid", "dirichlet:0.5", "dirichlet:0.001", "shards:1", "sizes:1", "sizes:100"]


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("device_count", [1, 7, 500, 2000])
def test_partitions_are_disjoint_complete_and_non_empty(split, device_count):
    partitions = partition_dataset(2000, LABELS, device_count, split, 0)
    assert len(partitions) == device_count and min(map(len, partitions)) > 0
    assert np.array_equal(np.sort(np.concatenate(partitions)), np.arange(2000))


@pytest.mark.parametrize("split", SPLITS)
def test_partitioning_is_determined_by_seed(split):
    original, repeated, reseeded = (
        [rows.tolist() for rows in partition_dataset(2000, LABELS, 10, split, seed)] for seed in (1, 1, 2)
    )
    assert original == repeated != reseeded


@pytest.mark.parametrize("alpha", [0.1, 0.5, 5])
def test_class_fractions_have_dirichlet_variance(alpha):
    labels = np.arange(200_000) % 200
    device_count = 10
    class_fractions = [
        np.bincount(labels[rows], minlength=200) / 1000
        for rows in partition_dataset(200_000, labels, device_count, f"dirichlet:{alpha}", 0)
    ]
    assert np.var(class_fractions) == pytest.approx(0.1 * 0.9 / (device_count * alpha + 1), rel=0.15)


def test_two_shards_contain_at_most_two_classes():
    assert {len(set(LABELS[rows])) for rows in partition_dataset(2000, LABELS, 20, "shards:2", 0)} <= {1, 2}


def test_partition_sizes_are_log_normal():
    sizes = [len(rows) for rows in partition_dataset(10**6, None, 500, "sizes:1", 0)]
    assert np.std(np.log(sizes)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("labels", "device_count", "split", "message"),
    [
        (LABELS, 5, "random", "is not one of"),
        (LABELS, 5, "dirichlet:0", "is not one of"),
        (LABELS, 5, "dirichlet:nan", "is not one of"),
        (LABELS, 5, "shards:1.5", "whole number"),
        (LABELS, 1500, "shards:2", "an example for each"),
        (LABELS, 2001, "iid", "Lower --devices"),
        (None, 5, "dirichlet", "one class for each"),
        (LABELS / 3, 5, "shards", "one class for each"),
    ],
)
def test_invalid_split_is_rejected(labels, device_count, split, message):
    with pytest.raises(FedgeError, match=message):
        partition_dataset(2000, labels, device_count, split, 0)
