"""The attacks in examples/leak succeed without noise, and fail with it."""

import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="module")
def leak():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/leak/leak.py"))


def test_image_is_reconstructed_only_from_a_plain_update(leak):
    images = leak["run_reconstruction_attack"]()
    originals = images["on the device"]
    np.testing.assert_allclose(images["plain update"], originals, atol=1e-3)
    correlations = np.diag(np.corrcoef(originals, images["local noise"]), len(originals))
    # Between unrelated images of 64 pixels, the correlation has a deviation of 0.125.
    assert np.abs(correlations).max() < 0.7 and np.abs(correlations).mean() < 0.25


def test_membership_is_inferred_only_from_a_model_without_noise(leak):
    results = leak["run_membership_attack"]()
    # A guess has an AUC of 0.5, with a deviation of 0.03 for this many members.
    assert results["plain"][0] > 0.65 > results["local noise"][0]
    assert results["plain"][1] > results["DP-SGD"][1] > 0.15


def test_figure_is_written(leak, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    leak["plot_images"](leak["run_reconstruction_attack"](), tmp_path / "leak.png")
    assert image.imread(tmp_path / "leak.png").std() > 0.1
