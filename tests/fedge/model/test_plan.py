"""A plan's serialization, input validation, ONNX export and evaluation metrics."""

import json
import zlib
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
import torch
from sklearn import metrics
from torch import nn

from broker_server.compiler import compile_model
from fedge import evaluation
from fedge.errors import FedgeError
from fedge.model.onnx_export import Preprocessing
from fedge.model.plan import Plan
from fedge.settings import Model
from tests.helpers import models

torch.manual_seed(0)
WINDOW_MODEL = nn.Sequential(nn.Flatten(), nn.Linear(12, 3))


@pytest.fixture(scope="module")
def plan_and_weights():
    return compile_model(Model(input_shape=(4, 3)), Path(), 0, WINDOW_MODEL)


@pytest.fixture(scope="module")
def plan(plan_and_weights):
    return plan_and_weights[0]


def test_plan_file_contains_the_weights_and_download_does_not(plan_and_weights, tmp_path):
    plan, weights = plan_and_weights
    plan.save(tmp_path / "model.plan", weights)
    loaded, initial_weights = Plan.load(tmp_path / "model.plan")
    assert loaded.to_bytes() == plan.to_bytes() and np.array_equal(initial_weights, weights)
    assert len(plan.to_bytes()) < 2000 and weights[:4].tobytes() not in zlib.decompress(plan.to_bytes()[5:])
    plan.save(tmp_path / "model.plan", weights[1:])
    for name, message in (("model.plan", "do not match"), ("absent.plan", "No such file")):
        with pytest.raises(FedgeError, match=message):
            Plan.load(tmp_path / name)


def test_corrupt_plans_are_rejected(plan, monkeypatch):
    data = plan.to_bytes()
    corrupt_payloads = [data[:end] for end in range(0, len(data), 7)]
    for offset in range(0, len(data), 7):
        corrupt_payloads.append(data[:offset] + bytes([data[offset] ^ 255]) + data[offset + 1 :])
    for payload in corrupt_payloads:
        with pytest.raises(FedgeError):
            Plan.from_bytes(payload)
    with pytest.raises(FedgeError, match="version 9"):
        Plan.from_bytes(data[:4] + b"\x09" + data[5:])
    monkeypatch.setattr("fedge.model.plan_format.MAX_PLAN_BYTES", 1000)
    with pytest.raises(FedgeError, match="larger than"):
        Plan.from_bytes(data)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan["gradient"]["nodes"].append(["com.example.Custom", [], ["z"], {}]), "operator"),
        (lambda plan: plan["gradient"]["nodes"].append(["Loop", [], ["z"], {}]), "operator Loop"),
        (
            lambda plan: plan["constants"].update(w=["float32", [2], {"location": "w.bin"}]),
            "Expected `bytes`",
        ),
        (lambda plan: plan["constants"].update(w=["float32", [10**12], b""]), "does not fill"),
        (lambda plan: plan["names"].update(extra="extra"), "has no tensor"),
    ],
)
def test_unsupported_operators_and_external_data_are_rejected(plan, edit, message):
    data = plan.to_bytes()
    content = msgspec.msgpack.decode(zlib.decompress(data[5:]))
    edit(content)
    with pytest.raises(FedgeError, match=message):
        Plan.from_bytes(data[:5] + zlib.compress(msgspec.msgpack.encode(content)))


def test_flatten_state_dict_inverts_build_state_dict(plan_and_weights):
    plan, weights = plan_and_weights
    state = plan.build_state_dict(weights)
    assert np.array_equal(plan.flatten_state_dict(state), weights)
    with pytest.raises(FedgeError, match=r'lack "1\.bias"'):
        plan.flatten_state_dict({"1.weight": state["1.weight"]})
    with pytest.raises(FedgeError, match=r'include "2\.bias"'):
        plan.flatten_state_dict(state | {"2.bias": 0})


def test_matching_arrays_are_not_copied_and_flat_rows_are_reshaped(plan):
    x, y = np.arange(24, dtype=np.float32).reshape(2, 4, 3), np.array([0, 2])
    converted = plan.convert_examples(x, y, "a.npz")
    assert converted[0] is x and converted[1] is y
    converted = plan.convert_examples(x.reshape(2, 12).astype(np.uint8), [[0.0], [2.0]], "a.npz")
    np.testing.assert_array_equal(converted[0], x, strict=True)
    np.testing.assert_array_equal(converted[1], y, strict=True)
    assert plan.convert_examples([], [], "a.npz")[0].shape == (0, 4, 3)


def make_x_with_value(value, row_count=2):
    x = np.zeros((row_count, 4, 3))
    x[-1, 2, 1] = value
    return x


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.zeros((2, 3, 4)), [0, 1], r"x has shape \[3, 4\], but the model takes \[4, 3\]"),
        (np.zeros((2, 11)), [0, 1], r"x has shape \[11\]"),
        (make_x_with_value(np.nan, 100_000), [0], "row 100000, column 8: x is nan"),
        (make_x_with_value(1e300), [0, 1], r"row 2, column 8: x is 1e\+300"),
        (make_x_with_value(0), [0, 3], "row 2: y is 3, but the model takes 0 to 2"),
        (make_x_with_value(0), [-1, 0], "row 1: y is -1"),
        (make_x_with_value(0), [0, 1.5], "row 2: y is 1.5, but it must be an integer"),
        (make_x_with_value(0), [0, np.nan], "row 2: y is nan"),
        (make_x_with_value(0), ["a", "b"], "y must hold numbers"),
        (make_x_with_value(0), [0], "2 examples in x, but 1 in y"),
        (make_x_with_value(0), None, "no labels"),
    ],
)
def test_invalid_data_error_names_the_location(plan, x, y, message):
    with pytest.raises(FedgeError, match=f"^a.npz.*{message}"):
        plan.convert_examples(x, y, "a.npz")


def test_export_imputes_and_scales_each_channel(plan_and_weights):
    plan, weights = plan_and_weights
    preprocessing = Preprocessing(mean=(1, 2, 3, 4), scale=(2, 4, 8, 16), fill=(9, 8, 7, 6))
    raw = make_x_with_value(np.nan).astype(np.float32)
    x = (make_x_with_value(7) - np.c_[[1, 2, 3, 4]]) / np.c_[[2, 4, 8, 16]]
    expected = WINDOW_MODEL(torch.tensor(x).float()).data
    np.testing.assert_allclose(
        models.run_exported_model(plan.export_onnx(weights, preprocessing), x=raw), expected, atol=1e-6
    )
    exported = plan.export_onnx(weights, Preprocessing(mean=tuple(range(12))))  # One mean per value.
    expected = WINDOW_MODEL(-torch.arange(12.0)[None]).data
    np.testing.assert_allclose(
        models.run_exported_model(exported, x=np.zeros((1, 4, 3), np.float32)), expected, atol=1e-6
    )
    with pytest.raises(FedgeError, match="5 features"):
        plan.export_onnx(weights, Preprocessing(mean=(0,) * 5))


def test_export_accepts_windows_with_a_categorical_column(plan_and_weights):
    plan, weights = plan_and_weights
    exported = plan.export_onnx(
        weights, Preprocessing(columns=("mode", "load"), categories={"mode": ("a", "b")})
    )
    actual = models.run_exported_model(exported, x=np.float32([[[5, 6, 7]]]), mode=[["b", "z", "a"]])
    expected = WINDOW_MODEL(torch.tensor([[[0.0, 0, 1], [1, 0, 0], [0, 1, 0], [5, 6, 7]]])).data
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_export_accepts_categories_as_strings():
    module = nn.Linear(7, 2)
    plan, weights = compile_model(Model(), Path(), 0, module)
    categories = {"country": ("DE", "Côte d'Ivoire"), "x": ("1",)}
    preprocessing = Preprocessing(
        mean=(10, 0, 0, 0, 30, 0, 0),
        columns=("amount", "country", "age", "x"),
        categories=categories,
        classes=("good", "bad"),
    )
    exported = plan.export_onnx(weights, preprocessing)
    onnx.checker.check_model(onnx.load_from_string(exported), full_check=True)
    numbers = np.float32([[11, 32], [13, 34]])
    actual = models.run_exported_model(exported, x=numbers, country=["Côte d'Ivoire", "PE"], x_=["1", ""])
    expected = module(torch.tensor([[1.0, 0, 1, 0, 2, 1, 0], [3, 0, 0, 1, 4, 0, 1]])).data
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    metadata = models.open_exported_model(exported).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["good", "bad"]
    assert json.loads(metadata["columns"]) == list(preprocessing.columns)


def test_metric_sums_are_additive_across_devices(plan_and_weights):
    plan, weights = plan_and_weights
    rng = np.random.default_rng(0)
    x = rng.standard_normal((900, 4, 3), np.float32)
    y = rng.integers(3, size=900)
    sums = sum(
        evaluation.compute_metric_sums(plan, weights, x[rows], y[rows])
        for rows in np.split(np.arange(900), [0, 7])
    )
    probabilities = WINDOW_MODEL(torch.tensor(x)).data.softmax(1).numpy()
    expected = {"loss": metrics.log_loss(y, probabilities), "accuracy": np.mean(probabilities.argmax(1) == y)}
    assert evaluation.compute_metrics(plan, sums) == pytest.approx(expected)
    assert evaluation.are_sums_plausible(plan, sums) and sums[evaluation.EXAMPLE_COUNT] == 900
    assert evaluation.compute_metrics(plan, np.zeros(evaluation.get_sums_size(plan))) == {}


@pytest.mark.parametrize(
    ("loss", "weights"), [("binary_cross_entropy", [1, 0]), ("cross_entropy", [-1, 0, 0, 0])]
)
def test_auc_and_average_precision_with_rare_positives(loss, weights):
    plan, _ = compile_model(Model(loss=loss), Path(), 0, nn.Linear(1, len(weights) // 2))
    rng = np.random.default_rng(0)
    weights = np.float32(weights)
    y = rng.random(100_000) < 0.002
    x, y = plan.convert_examples(rng.normal(-8 + 3.5 * y, 1.2), y, "fraud")
    sums = evaluation.compute_metric_sums(plan, weights, x, y)
    actual = evaluation.compute_metrics(plan, sums)
    assert actual["auc"] == pytest.approx(metrics.roc_auc_score(y, x[:, 0]), abs=3e-4)
    assert actual["average_precision"] == pytest.approx(metrics.average_precision_score(y, x[:, 0]), abs=0.01)
    assert actual["accuracy"] == pytest.approx(np.mean((x[:, 0] > 0) == y))
    negative_sums = evaluation.compute_metric_sums(plan, weights, x[y == 0][:9], y[y == 0][:9])
    assert set(evaluation.compute_metrics(plan, negative_sums)) == {"loss", "accuracy"}

    assert evaluation.are_sums_plausible(plan, sums) and not evaluation.are_sums_plausible(plan, sums[:-1])
    for index, value in ((0, 1e9), (1, -1), (1, np.nan), (2, 1), (3, 2e5), (9, 5), (9, -1), (9, np.inf)):
        modified_sums = sums.copy()
        modified_sums[index] = value
        assert not evaluation.are_sums_plausible(plan, modified_sums)
