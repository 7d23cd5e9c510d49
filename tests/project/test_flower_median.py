"""Compares the flower_median example's strategy with Flower's FedMedian."""

import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.parametrize("device_count", [4, 7])
def test_fast_median_matches_flower_fed_median(device_count, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    app = pytest.importorskip("flwr.app")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/flower_median/strategy.py"))

    def build_reply(device_index):
        rng = np.random.default_rng(device_index)
        arrays = {"weight": rng.standard_normal((30, 20), np.float32), "bias": rng.standard_normal(30)}
        content = {
            "arrays": app.ArrayRecord({name: app.Array(values) for name, values in arrays.items()}),
            "metrics": app.MetricRecord({"num-examples": device_index + 1, "loss": rng.random()}),
        }
        metadata = app.Metadata(1, "", device_index, 0, "", "", 0.0, 60.0, "train")
        return app.Message(content=app.RecordDict(content), metadata=metadata)

    actual, actual_metrics = example["FastMedian"]().aggregate_train(1, map(build_reply, range(device_count)))
    expected, expected_metrics = example["FedMedian"]().aggregate_train(
        1, map(build_reply, range(device_count))
    )
    assert list(actual) == list(expected) == ["weight", "bias"]
    for name in expected:
        np.testing.assert_array_equal(actual[name].numpy(), expected[name].numpy(), strict=True)
    assert actual_metrics == expected_metrics
