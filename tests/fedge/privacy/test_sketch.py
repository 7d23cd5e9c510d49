"""The linear maps that compress an update before it is masked."""

import msgspec
import numpy as np
import pytest

from fedge import _core, codecs
from fedge.model.layout import Layout, TensorInfo
from fedge.privacy.secure_aggregation.cohort import PUBLIC_KEYS_BYTES, Cohort
from fedge.privacy.secure_aggregation.sketch import (
    EncodedBases,
    LowRankSketch,
    RandomProjection,
    encode_bases,
)

LAYOUT = Layout(
    [TensorInfo("bias", (7,)), TensorInfo("weight", (60, 10, 9)), TensorInfo("mean", (3,), "buffer")]
)
SEED = bytes(32)


def draw_normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize(("row_count", "column_count", "rank"), [(30, 50, 1), (50, 30, 4), (70, 45, 12)])
def test_bases_match_the_projection_formula(row_count, column_count, rank):
    rng = np.random.default_rng(rank)
    left, right = draw_normal(rng, rank, row_count), draw_normal(rng, rank, column_count)
    matrix = draw_normal(rng, row_count, column_count)
    left_complement, right_complement = (
        np.eye(side.shape[1]) - np.linalg.pinv(side.astype(float)) @ side for side in (left, right)
    )
    expected = left_complement @ matrix @ right_complement
    bases = _core.SketchBases(left.ravel(), right.ravel(), rank)
    remainder = matrix.flatten()
    sketch = bases.project(remainder)
    np.testing.assert_allclose(remainder, expected.ravel(), atol=1e-5)
    np.testing.assert_allclose(bases.reconstruct(sketch), (matrix - expected).ravel(), atol=1e-5)


def test_dependent_and_huge_bases_do_not_amplify_an_update():
    rng = np.random.default_rng(0)
    left, right = np.tile(1e15 * draw_normal(rng, 30), 5), np.zeros(5 * 40, np.float32)
    matrix = draw_normal(rng, 30 * 40)
    sketch = _core.SketchBases(left, right, 5).project(matrix.copy())
    assert 0 < np.linalg.norm(sketch) < np.linalg.norm(matrix)


def test_summed_sketches_and_residuals_add_up_to_the_updates():
    rng = np.random.default_rng(0)
    sketch = LowRankSketch(
        LAYOUT, encode_bases(SEED, [None, (draw_normal(rng, 4, 60), draw_normal(rng, 4, 90))])
    )
    updates = draw_normal(rng, 5, LAYOUT.parameters)
    sketches, residuals = zip(*(sketch.project(update, update / 2) for update in updates), strict=True)
    parameters, matrix_sums = sketch.reconstruct(sum(sketches))
    assert len(sketches[0]) == sketch.size == 7 + 4 * 150 + 256
    np.testing.assert_allclose(parameters + sum(residuals), updates.sum(axis=0), atol=1e-5)
    ratio = np.linalg.norm(matrix_sums[1].residual_probe) / np.linalg.norm(matrix_sums[1].progress_probe)
    assert ratio == pytest.approx(2 * np.linalg.norm(sum(residuals)) / np.linalg.norm(sum(updates)), rel=0.15)


@pytest.mark.parametrize(
    "changes",
    [
        {"version": 2},
        {"ranks": [4]},
        {"ranks": [0, 5]},
        {"ranks": [1, 4]},
        {"ranks": [0, 2**62]},
        {"vectors": b"damaged"},
        {"vectors": codecs.encode([np.zeros(240, np.float32)], "none")},
    ],
)
def test_invalid_bases_are_rejected(changes):
    blob = encode_bases(SEED, [None, (np.eye(4, 60, dtype=np.float32), np.eye(4, 90, dtype=np.float32))])
    changed = msgspec.structs.replace(msgspec.msgpack.decode(blob, type=EncodedBases), **changes)
    with pytest.raises(ValueError):
        LowRankSketch(LAYOUT, msgspec.msgpack.encode(changed))


@pytest.mark.parametrize("index", [0, 350, 699])
def test_random_projection_is_unbiased_with_the_predicted_error(index):
    values = np.eye(700, dtype=np.float32)[index]
    projections = [RandomProjection(number.to_bytes(32), 700, 100) for number in range(400)]
    errors = np.array([projection.expand(projection.project(values)) - values for projection in projections])
    assert np.square(errors).sum(axis=1).mean() == pytest.approx(700 / 100 - 1, rel=0.05)
    assert np.square(errors.mean(axis=0)).sum() == pytest.approx(6 / 400, rel=0.25)


def test_cohort_digest_covers_the_compression_and_is_unchanged_without_it():
    members = [bytes(PUBLIC_KEYS_BYTES)] * 3
    cohorts = Cohort(members, 2.0), Cohort(members, 2.0, SEED), Cohort(members, 2.0, sample_count=5)
    assert cohorts[0].digest == _core.compute_digest(msgspec.msgpack.encode([members, 2.0]))
    assert len({cohort.digest for cohort in cohorts}) == 3
