"""The feature cache returns what the prefix would compute, whatever happens to its file or the examples."""

import errno
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedge.data.lazy_array import DIGEST_DTYPE, LazyArray, enable_augmentation
from fedge.data.model_inputs import Batch
from fedge.features import cache
from fedge.features.extractor import FeatureExtractor
from tests.helpers.frozen_models import build_classifier, compile_classifier, make_images

ROWS = np.arange(12)
RECORD_BYTES = 20 + 4 * 16


class CountingExtractor(FeatureExtractor):
    call_count = 0

    def iterate_features(self, x, rows):
        self.call_count += len(rows)
        return super().iterate_features(x, rows)


@pytest.fixture(scope="module")
def plan():
    return compile_classifier(build_classifier())[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "features"


def count_misses(plan, path, x, module=None, **options):
    """Read the features of `x` as a new process would, compare them with torch's, and count the misses."""
    extractor = CountingExtractor(plan, cache_path=path, **options)
    batch = extractor.wrap_examples(Batch(x, None))
    extractor.discard_other_features(batch)
    expected = (module or build_classifier())[0](torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(batch.x.take(np.arange(len(x))), expected, atol=1e-5)
    return extractor.call_count


def test_only_new_and_changed_examples_are_computed(plan, path):
    x, _ = make_images(0)
    assert [count_misses(plan, path, x), count_misses(plan, path, x[::-1].copy())] == [12, 0]
    x[3, 0, 0, 0] += 1
    assert count_misses(plan, path, np.concatenate([make_images(1, 2)[0], x])) == 3
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_cache_follows_the_frozen_weights_and_not_the_head(plan, path):
    x, _ = make_images(0)
    count_misses(plan, path, x)
    assert count_misses(compile_classifier(build_classifier(class_count=5))[0], path, x) == 0
    module = build_classifier()
    module[0][0].weight[0, 0, 0, 0] += 1
    assert count_misses(compile_classifier(module)[0], path, x, module) == 12


def test_a_damaged_file_is_repaired(plan, path):
    x, _ = make_images(0)
    count_misses(plan, path, x)
    intact = path.read_bytes()
    for offset in range(0, len(intact), 37):
        flipped = intact[:offset] + bytes([intact[offset] ^ 64]) + intact[offset + 1 :]
        for damaged in (flipped, intact[:offset]):
            path.write_bytes(damaged)
            assert count_misses(plan, path, x) > 0
            assert path.stat().st_size == len(intact)
    assert count_misses(plan, path, x) == 0


def test_a_full_cache_keeps_its_records_and_frees_those_of_removed_examples(plan, path):
    x, _ = make_images(0)
    max_bytes = 6 * RECORD_BYTES
    assert [count_misses(plan, path, x, max_cache_bytes=max_bytes) for _ in range(2)] == [12, 7]
    assert path.stat().st_size <= max_bytes
    first_features = FeatureExtractor(plan).compute_features(x, 0).tobytes()
    assert first_features in path.read_bytes()
    assert [count_misses(plan, path, x[7:], max_cache_bytes=max_bytes) for _ in range(2)] == [5, 0]
    assert first_features not in path.read_bytes()


def test_disk_errors_bypass_the_cache(plan, path, monkeypatch):
    x, _ = make_images(0)
    assert count_misses(plan, path / "missing" / "features", x) == 12
    with monkeypatch.context() as patch:
        patch.setattr(cache, "MIN_FREE_DISK_BYTES", 2**62)
        assert [count_misses(plan, path, x) for _ in range(2)] == [12, 12]

    def fail_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", fail_write)
    assert [count_misses(plan, path, x) for _ in range(2)] == [12, 12]


def test_augmented_examples_bypass_the_cache(plan, path):
    images, _ = make_images(0)

    class NoisyDecoder:
        signature = b"noise"
        has_augmentations = True

        def decode_batch(self, items):
            batch = images[items.items]
            return batch + items.rng.random(batch.shape, np.float32) if items.rng else batch

    x = LazyArray(ROWS, np.arange(24).view(DIGEST_DTYPE), NoisyDecoder())
    extractor = CountingExtractor(plan, cache_path=path)
    features = extractor.wrap_examples(Batch(x, None)).x
    plain = features.take(ROWS)
    augmented = enable_augmentation(features, np.random.default_rng(0)).take(ROWS)
    noisy_images = images + np.random.default_rng(0).random(images.shape, np.float32)
    np.testing.assert_allclose(augmented, build_classifier()[0](torch.from_numpy(noisy_images)), atol=1e-5)
    assert np.array_equal(features.take(ROWS), plain)
    assert extractor.call_count == 24


def test_a_job_without_a_prefix_deletes_the_features_of_an_earlier_job(path):
    path.write_bytes(b"features")
    extractor = FeatureExtractor(SimpleNamespace(frozen_prefix=None), cache_path=path)
    for _ in range(2):  # The second call finds no file.
        extractor.discard_other_features()
        assert not path.exists()
