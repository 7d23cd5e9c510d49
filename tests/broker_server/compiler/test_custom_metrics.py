"""Tests that a user's metric equals its torch value on the pooled examples, or is rejected by name."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from broker_server.compiler import compile_model
from broker_server.compiler.metrics import add_custom_metrics
from broker_server.compiler.module_analysis import AnalyzedModule
from fedge import settings
from fedge.errors import FedgeError
from fedge.model.onnx_export import Preprocessing
from tests.helpers.metric_sums import Passthrough, add_named_metrics, compile_passthrough, evaluate_fleet

SUMMABLE_METRICS = {
    "mean": "(3 * (y - p).relu() + (p - y).relu()).mean()",
    "total": "(p - y).abs().sum()",
    "per_example": "(p - y).abs().amax(1)",
    "ratio": "(p - y).abs().sum() / y.abs().sum()",
    "root": "F.mse_loss(p, y).sqrt()",
    "worst_column": "(p - y).square().mean(0).max()",
    "count": "((p - y).abs() > 2).sum() / len(y)",
    "dot": "p[:, 0] @ y[:, 0] / y[:, 0].norm()",
}
UNSUMMABLE_METRICS = {
    "maximum": ("(p - y).abs().max()", "takes a maximum over the examples"),
    "median": ("(p - y).median()", "cannot be"),
    "centered": ("(y - y.mean()).square().mean()", "depends on a sum or mean of the other examples"),
    "difference": ("(p[1:] - y[:-1]).abs().mean()", "combines different examples"),
    "pairwise": ("(p[:, :1] - y[:, 0]).abs().mean()", "broadcasts one against another"),
    "cumulative": ("(p - y).cumsum(0).abs().mean()", "depends on the other examples of its batch"),
    "first": ("(p - y)[0].sum()", "takes a selection"),
    "scaled": ("((p > 100) / len(y)).sum()", "depends on the batch's size"),
    "constant": ("torch.tensor(1.0)", "does not depend on the examples"),
    "python": ("torch.tensor((p - y).sum().item())", "cannot be compiled: it uses a tensor's value"),
    "number": ("1.0", "must return a tensor"),
    "vector": ("(p - y).mean(0)", "must return a tensor with one number"),
}


def write_metrics(directory, expressions):
    """Write a function for each of `expressions` to metrics.py in `directory`, and return the references."""
    functions = [f"def {name}(p, y):\n    return {expression}\n" for name, expression in expressions.items()]
    (directory / "metrics.py").write_text(
        "import torch\nimport torch.nn.functional as F\n" + "".join(functions)
    )
    return [f"metrics.py:{name}" for name in expressions]


@pytest.fixture(scope="module")
def analysis():
    return AnalyzedModule(Passthrough(), settings.Model(input_shape=(3,), loss="mse"), Path())


def test_functions_of_sums_equal_torch_on_the_pooled_raw_values(tmp_path, analysis):
    references = write_metrics(tmp_path, SUMMABLE_METRICS)
    plan, weights = compile_passthrough((3,), "mse")
    plan = add_named_metrics(add_custom_metrics(plan, analysis, references, tmp_path), *references)
    rng = np.random.default_rng(0)
    y = np.sort(rng.normal(size=(900, 3)), axis=0).astype(np.float32)
    x = (y * rng.normal(1, 0.5, y.shape)).astype(np.float32)
    mean, scale = (10, 0, -3), (2, 5, 1)

    actual = evaluate_fleet(plan, weights, x, y, Preprocessing(label_mean=mean, label_scale=scale))

    variables = {"p": torch.tensor(x * scale + mean), "y": torch.tensor(y * scale + mean), "F": F}
    for name, expression in SUMMABLE_METRICS.items():
        expected = eval(expression, variables).double().mean().item()
        assert actual[f"metrics.py:{name}"] == pytest.approx(expected, rel=1e-5), name


def test_a_metric_that_is_not_finite_on_one_device_is_omitted_alone(tmp_path, analysis):
    references = write_metrics(tmp_path, {"relative": "((p - y) / y).abs().mean()"})
    plan, weights = compile_passthrough((3,), "mse")
    plan = add_named_metrics(add_custom_metrics(plan, analysis, references, tmp_path), "mae", *references)
    y = np.arange(60, dtype=np.float32).reshape(20, 3)

    assert evaluate_fleet(plan, weights, y + 2, y) == {"loss": 4, "mae": 2}


@pytest.mark.parametrize("name", UNSUMMABLE_METRICS)
def test_a_metric_that_cannot_be_summed_is_rejected_by_name(tmp_path, analysis, name):
    expression, message = UNSUMMABLE_METRICS[name]
    references = write_metrics(tmp_path, {name: expression})
    plan, _ = compile_passthrough((3,), "mse")
    with pytest.raises(FedgeError, match=f"metrics.py:{name} .*{message}"):
        add_custom_metrics(plan, analysis, references, tmp_path)


def test_a_metric_of_masked_targets_must_skip_nan(tmp_path):
    expressions = {"masked": "(p - y).abs().nanmean()", "unmasked": "(p - y).abs().mean()"}
    masked_reference, unmasked_reference = write_metrics(tmp_path, expressions)
    plan, weights = compile_passthrough((3,), "mse", masks_labels=True)
    analysis = AnalyzedModule(Passthrough(), settings.Model(input_shape=(3,), loss="mse"), tmp_path, True)
    plan = add_custom_metrics(plan, analysis, [masked_reference], tmp_path)
    y = np.arange(60, dtype=np.float32).reshape(20, 3)
    y[:7, 1] = np.nan

    actual = evaluate_fleet(add_named_metrics(plan, masked_reference), weights, np.zeros_like(y), y)

    assert actual[masked_reference] == pytest.approx(np.nanmean(y))
    with pytest.raises(FedgeError, match="unmasked must skip the targets that are NaN"):
        add_custom_metrics(plan, analysis, [unmasked_reference], tmp_path)


def test_a_metric_of_padded_sequences_must_mask_the_padding(tmp_path):
    masked_reference, *padded_references = write_metrics(
        tmp_path,
        {
            "masked": "((p.argmax(-1) - y).abs() * (y >= 0)).sum() / (y >= 0).sum()",
            "mean": "(p.argmax(-1) == y + 100).float().mean()",
            "numel": "(p.argmax(-1) == y + 100).sum() / y.numel()",
        },
    )
    model = settings.Model(input_shape=("length",), input_type="integer", max_length=30)
    module = torch.nn.Embedding(9, 4)
    plan, weights = compile_model(model, tmp_path, 0, module, custom_metrics=[masked_reference])
    rng = np.random.default_rng(0)
    is_padding = np.arange(30) >= np.sort(rng.integers(1, 30, (50, 1)), axis=0)
    x = np.where(is_padding, 0, rng.integers(1, 9, (50, 30)))
    y = np.where(is_padding, -100, rng.integers(0, 4, (50, 30)))

    actual = evaluate_fleet(add_named_metrics(plan, masked_reference), weights, x, y)

    errors = np.abs(module.weight.argmax(1).numpy()[x] - y)
    assert actual[masked_reference] == pytest.approx(errors[~is_padding].mean())
    analysis = AnalyzedModule(module, model, tmp_path)
    for reference in padded_references:
        with pytest.raises(FedgeError, match="counts padded positions"):
            add_custom_metrics(plan, analysis, [reference], tmp_path)
