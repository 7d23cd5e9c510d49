"""Array and .npz sources, the holdout split, and the statistics for standardization."""

import os

import numpy as np
import pytest

from fedge.data import (
    Source,
    apply_preprocessing,
    are_statistics_plausible,
    build_preprocessing,
    compute_statistics,
    get_statistics_size,
    split_holdout,
)
from fedge.errors import FedgeError
from fedge.settings import Data

X = np.arange(12.0).reshape(4, 3)
Y = np.array([0, 1, 2, 1])


def make_x_with_value(value):
    x = X.copy()
    x[2, 1] = value
    return x


def test_all_source_types_return_the_same_examples(tmp_path):
    np.savez(tmp_path / "part2.npz", x=X[:1], y=Y[:1])
    np.savez_compressed(tmp_path / "part10.npz", x=X[1:], y=Y[1:])
    (tmp_path / "._part2.npz").write_text("not data")
    (tmp_path / "loader.py").write_text(f"def load():\n    return {X.tolist()}, {Y.tolist()}")
    for location in (
        tmp_path,
        f"{tmp_path}/**/part*.npz",
        f"{tmp_path}/loader.py:load",
        lambda: (X, Y),
        (X, Y),
    ):
        examples = Source(location, Data()).read()
        assert (examples.x.tolist(), examples.y.tolist()) == (X.tolist(), Y.tolist())
        assert examples.x.dtype == np.float32


def test_float32_and_tokens_are_not_copied():
    for x in (X.astype(np.float32), X.astype(np.int64)):
        assert np.shares_memory(Source((x, None), Data()).read().x, x)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": make_x_with_value(np.nan), "y": Y}, r"data.npz, row 2, column 1 .*x is NaN"),
        ({"x": make_x_with_value(np.inf).astype(np.float16), "y": Y}, r"row 2, column 1 .*x is inf"),
        ({"x": make_x_with_value(1e300), "y": Y}, r"row 2, column 1 .*float32"),
        ({"x": X, "y": Y + 1}, r"row 2 .*label 3 .* 0 to 2"),
        ({"x": X, "y": Y[:3]}, r"x has shape \(4, 3\) and y \(3,\)"),
        ({"x": X, "y": Y.astype(str)}, r"data\.classes"),
        ({"x": X.astype(object), "y": Y}, r"arrays of numbers"),
        ({"images": X}, r"no array 'x', only \['images'\]"),
    ],
)
def test_invalid_arrays_are_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(FedgeError, match=message):
        Source(tmp_path / "data.npz", Data(), class_count=3).read()


def test_invalid_locations_are_rejected(tmp_path):
    with pytest.raises(FedgeError, match="no file or directory"):
        Source(tmp_path / "nothing.npz", Data()).read()
    with pytest.raises(FedgeError, match="ZeroDivisionError"):
        Source(lambda: 1 / 0, Data()).read()
    assert len(Source(tmp_path, Data()).read()) == 0
    (tmp_path / "may").mkdir()
    np.savez(tmp_path / "may/a.npz", x=X, y=Y)
    np.savez(tmp_path / "may/b.npz", x=X[:, :2], y=Y)
    with pytest.raises(FedgeError, match=r"\*\*/\*\.npz"):
        Source(tmp_path, Data()).read()
    with pytest.raises(FedgeError, match=r"a.npz has x of shape \(3,\).*b.npz has x of shape \(2,\)"):
        Source(tmp_path / "may", Data()).read()


def test_classes_drop_and_windows_apply_to_arrays():
    assert Source((X, ["b", "A", "b", "a"]), Data(classes=("a", "b"))).read().y.tolist() == [1, 0, 1, 0]
    assert Source((X, Y + 5.0), Data(classes=(7, 6, 5))).read().y.tolist() == [2, 1, 0, 1]
    windows = Source((make_x_with_value(np.nan), Y), Data(missing="drop", window=2, stride=1)).read()
    assert (windows.x.tolist(), windows.y.tolist()) == ([X[:2].T.tolist()], [1])


def test_truncated_archive_is_skipped_until_the_write_timeout(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    source = Source(tmp_path, Data())
    source.read()
    (tmp_path / "b.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:100])
    assert len(source.read()) == 4
    os.utime(tmp_path / "b.npz", (0, 0))
    with pytest.raises(FedgeError, match=r"b\.npz is not a complete"):
        source.read()


def test_max_examples_keeps_the_newest_and_opens_no_older_file(tmp_path):
    (tmp_path / "z.npz").write_text("never opened")
    np.savez(tmp_path / "b.npz", x=X, y=Y)
    np.savez(tmp_path / "a.npz", x=X + 100, y=Y)
    for mtime, name in enumerate("zba"):
        os.utime(tmp_path / f"{name}.npz", (mtime, mtime))
    assert Source(tmp_path, Data(max_examples=5)).read().x[:, 0].tolist() == [9, 100, 103, 106, 109]


def test_holdout_assignment_is_independent_of_other_examples():
    x = np.random.default_rng(0).integers(0, 50, (5000, 4)).astype(np.float32)
    train, holdout = split_holdout(Source((x, np.arange(5000)), Data()).read(), 0.2)
    assert sorted([*train.y, *holdout.y]) == list(range(5000))
    assert len(holdout) == pytest.approx(1000, rel=0.08)
    _, later_holdout = split_holdout(
        Source((x[::-1][:3000], np.arange(5000)[::-1][:3000]), Data()).read(), 0.2
    )
    assert set(later_holdout.y) == {y for y in holdout.y if y >= 2000}


@pytest.mark.parametrize(("window", "stride"), [(10, 10), (10, 5), (10, 3), (10, 1), (4, 7)])
def test_training_and_holdout_windows_share_no_row_as_the_log_grows(window, stride):
    rows = np.arange(20_000.0)
    data_settings = Data(window=window, stride=stride)
    all_windows = Source((rows, rows), data_settings).read()
    train, holdout = split_holdout(all_windows, 0.2)
    assert len(holdout) / len(all_windows) == pytest.approx(0.2, abs=0.04)
    assert len(train) / len(all_windows) > 0.4
    assert not np.isin(train.x, holdout.x).any()
    for length in range(100, 400, 7):
        early_train, early_holdout = split_holdout(
            Source((rows[:length], rows[:length]), data_settings).read(), 0.2
        )
        assert not np.isin(early_train.x, holdout.x).any()
        assert set(early_holdout.y) <= set(holdout.y)


def test_summed_statistics_match_the_pooled_data():
    rng = np.random.default_rng(0)
    means = np.array([1e9, -3, 0, 1.7e12, 5e20])
    scales = np.array([1, 2, 1e-12, 50, 1e19])
    x = means[:, None] + scales[:, None] * rng.normal(size=(3000, 5, 4))
    x[rng.random(x.shape) < 0.1] = np.nan
    device_sums = [
        compute_statistics(device_x) for device_x in np.split(x, [0, *sorted(rng.integers(0, 3000, 100))])
    ]
    sums = np.sum(device_sums, axis=0)
    assert all(map(are_statistics_plausible, [sums, *device_sums]))
    assert sums.shape == (get_statistics_size((5, 4)),)
    preprocessing = build_preprocessing(Data(standardize=True, missing="mean"), sums)
    np.testing.assert_allclose(preprocessing.scale, np.nanstd(x - means[:, None], axis=(0, 2)), rtol=1e-7)
    standardized = apply_preprocessing(x, preprocessing)
    assert standardized.dtype == np.float32
    assert not standardized[np.isnan(x)].any()
    np.testing.assert_allclose(standardized.mean(axis=(0, 2)), 0, atol=1e-5)


def test_constant_features_and_one_hot_slots_are_not_scaled():
    x = np.tile([0.1, 1e9 + 0.1, -7e30, 0, np.nan, 1, 0], (70, 1))
    x[::2, 5:] = 0, 1
    sums = sum(compute_statistics(x[:count]) for count in range(1, 70))
    assert are_statistics_plausible(sums)
    preprocessing = build_preprocessing(Data(standardize=True, categories={"zone": (4,)}), sums)
    assert preprocessing.scale == (1,) * 7
    assert preprocessing.mean == pytest.approx([0.1, 1e9 + 0.1, -7e30, 0, 0, 0, 0])
    assert (len(preprocessing.columns), preprocessing.categories) == (6, {"zone": ("4",)})


@pytest.mark.parametrize(("index", "value"), [(0, -1), (0, 0), (0, 4.5), (2, 1e3), (5, np.nan), (3, 1e300)])
def test_implausible_statistics_are_rejected(index, value):
    sums = compute_statistics(X)
    sums[index] = value
    assert not are_statistics_plausible(sums)
