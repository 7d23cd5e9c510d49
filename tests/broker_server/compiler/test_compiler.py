"""Compares compiled plans with torch running the same module, and tests the compiler's errors."""

import copy
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from broker_server.compiler import compile_model
from edge_client.trainers import make_trainer
from edge_client.training.loop import train_model
from fedge import evaluation
from fedge.errors import FedgeError
from fedge.model.plan import Plan
from fedge.settings import Model, Training
from tests.helpers import models
from tests.helpers.compiled_models import (
    assert_matches_autograd,
    compile_zoo_model,
    compute_torch_loss,
    run_backward_pass,
    sample_examples,
)
from tests.helpers.models import wrap_in_linear_layers

DEMO_DIRECTORY = Path(__file__).parents[3] / "broker_server" / "demo"


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", models.ZOO)
def test_gradients_and_buffers_equal_autograd(name):
    module, plan, weights = compile_zoo_model(name)
    x, y = sample_examples(plan, 19)
    assert_matches_autograd(
        plan, weights, module, lambda output: compute_torch_loss(name, output, x, y), x, y
    )


@pytest.mark.parametrize("name", models.ZOO)
def test_export_and_evaluation_equal_the_module_in_eval_mode(name):
    module, plan, weights = compile_zoo_model(name)
    x, y = sample_examples(plan, 6)
    weights = train_model(make_trainer(plan), weights, x, y, Training(), np.random.default_rng(0)).weights
    module = copy.deepcopy(module).eval().requires_grad_(False)
    module.load_state_dict(
        {key: torch.from_numpy(value) for key, value in plan.build_state_dict(weights).items()}
    )
    expected = module(torch.from_numpy(x))
    exported = plan.export_onnx(weights)
    onnx.checker.check_model(onnx.load_from_string(exported), full_check=True)
    np.testing.assert_allclose(models.run_exported_model(exported, x=x), expected, atol=1e-4)
    metrics = evaluation.compute_metrics(plan, evaluation.compute_metric_sums(plan, weights, x, y))
    assert metrics["loss"] == pytest.approx(compute_torch_loss(name, expected, x, y).item(), rel=1e-4)


def test_tied_and_frozen_weights_are_stored_once():
    _, plan, _ = compile_zoo_model("recurrent")
    assert [(tensor.name, tensor.aliases) for tensor in plan.layout.tensors if tensor.aliases] == [
        ("embedding.weight", ("head.weight",))
    ]
    module, plan, weights = compile_zoo_model("tabular")
    assert not {"frozen.weight", "scale"} & {tensor.name for tensor in plan.layout.tensors}
    assert zlib.decompress(plan.to_bytes()[5:]).count(module.frozen.weight.numpy().tobytes()) == 1
    np.testing.assert_array_equal(plan.build_state_dict(weights)["scale"], module.scale.numpy(), strict=True)


@pytest.mark.parametrize(("example_count", "step_count"), [(17, 2), (1, 1)])
def test_batch_norm_accepts_a_batch_of_one(example_count, step_count):
    module, plan, weights = compile_zoo_model("sensors")
    x, y = sample_examples(plan, example_count)
    trained = train_model(make_trainer(plan), weights, x, y, Training(batch_size=8), np.random.default_rng(0))
    state = plan.build_state_dict(trained.weights)
    assert list(state) == list(module.state_dict())
    assert trained.steps == step_count
    np.testing.assert_array_equal(state["12.num_batches_tracked"], np.array(step_count), strict=True)
    assert np.isfinite(trained.weights).all()
    assert (state["12.running_var"] == 1).all() == (example_count == 1)
    normalization_layers = {
        tensor.name.rpartition(".")[0] for tensor in plan.layout.tensors if tensor.normalization
    }
    assert normalization_layers == {"1", "4.1", "6", "12", "13"}


def test_each_column_has_its_own_embedding_range():
    _, plan, _ = compile_zoo_model("tabular")
    plan.convert_examples([[2, 19]], [1], "shops.csv")
    with pytest.raises(FedgeError, match=r"shops.csv, row 2, column 1: x is 3, but the model takes 0 to 2"):
        plan.convert_examples([[2, 19], [3, 0]], [1, 0], "shops.csv")


def test_dropout_zeroes_its_fraction_and_is_reproducible_from_a_seed():
    module = nn.Sequential(nn.Dropout(0.25), nn.Linear(4000, 1, bias=False))
    plan, weights = compile_model(Model(input_shape=(4000,), loss="mse"), Path(), 0, module)
    x = np.ones((1, 4000), np.float32)
    y = np.full((1, 1), -0.5, np.float32)
    gradient = run_backward_pass(plan, 0 * weights, x, y)[1].gradient
    assert np.unique(gradient) == pytest.approx([0, 1 / 0.75])
    assert np.mean(gradient == 0) == pytest.approx(0.25, abs=0.03)
    trainer = make_trainer(plan)
    trained_weights = [
        train_model(trainer, weights, x, y, Training(), np.random.default_rng(seed)).weights
        for seed in (1, 2, 1)
    ]
    assert np.array_equal(trained_weights[0], trained_weights[2])
    assert not np.array_equal(trained_weights[0], trained_weights[1])


LOSSES_SOURCE = """
import torch, torch.nn.functional as F
def compute_focal_loss(output, target):
    cross_entropy = F.cross_entropy(output, target.long(), reduction="none", label_smoothing=0.1)
    return ((1 - (-cross_entropy).exp()) ** 2 * cross_entropy).mean()
def compute_quantile_loss(output, target):
    error = target[:, None] - output
    quantiles = torch.tensor([0.1, 0.5, 0.9])
    return torch.maximum(quantiles * error, (quantiles - 1) * error).sum() / len(target)
def compute_huber_loss(output, target):
    return F.smooth_l1_loss(output, target)
def compute_squeezed_loss(output, target):
    return ((output.squeeze(1) - target) ** 2).sum()
def compute_imbalanced_loss(output, target):
    return F.binary_cross_entropy_with_logits(output, target, pos_weight=torch.tensor(9.0))
def compute_unreduced_loss(output, target):
    return output - target
def compute_spectral_loss(output, target):
    return torch.fft.rfft(output - target).abs().mean()
"""


@pytest.mark.parametrize(
    ("name", "output_size", "target", "class_count", "is_separable"),
    [
        ("compute_focal_loss", 3, ((), "int64"), 3, True),
        ("compute_quantile_loss", 3, ((), "float32"), 0, True),
        ("compute_huber_loss", 5, ((5,), "float32"), 0, True),
        ("compute_squeezed_loss", 1, ((), "float32"), 0, False),
        ("compute_imbalanced_loss", 1, ((1,), "float32"), 2, True),
    ],
)
def test_target_of_a_custom_loss_is_inferred(tmp_path, name, output_size, target, class_count, is_separable):
    (tmp_path / "losses.py").write_text(LOSSES_SOURCE)
    functions = {}
    exec(LOSSES_SOURCE, functions)
    module = nn.Linear(4, output_size)
    plan, weights = compile_model(Model(loss=f"{tmp_path}/losses.py:{name}"), Path(), 0, module)
    assert (plan.y.shape, plan.y.dtype) == target
    assert plan.class_count == class_count
    assert plan.is_separable == is_separable
    assert str(tmp_path).encode() not in zlib.decompress(plan.to_bytes()[5:])
    x, y = sample_examples(plan, 10)
    assert_matches_autograd(
        plan, weights, module, lambda output: functions[name](output, torch.from_numpy(y)), x, y
    )


def test_binary_class_weights_equal_torch_pos_weight():
    module = nn.Linear(4, 1)
    plan, weights = compile_model(Model(loss="binary_cross_entropy", class_weights=(1, 7)), Path(), 0, module)
    x, y = sample_examples(plan, 10)
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(7.0))
    assert_matches_autograd(
        plan, weights, module, lambda output: loss(output[:, 0], torch.from_numpy(y)), x, y
    )


def test_class_axis_of_a_segmentation_convolution_is_first():
    module = nn.Conv1d(3, 3, 3, padding=1)
    plan, weights = compile_model(Model(input_shape=(3, 8)), Path(), 0, module)
    assert (plan.class_count, plan.y.shape) == (3, (8,))
    x, y = sample_examples(plan, 4)
    assert_matches_autograd(
        plan, weights, module, lambda output: F.cross_entropy(output, torch.from_numpy(y)), x, y
    )


class VariationalAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 4)
        self.decoder = nn.Linear(2, 4)

    def forward(self, x):
        mean, log_std = self.encoder(x).chunk(2, 1)
        return self.decoder(torch.distributions.Normal(mean, log_std.exp()).rsample()), mean, log_std


def test_variational_autoencoder_trains_with_several_outputs_and_noise(tmp_path):
    (tmp_path / "elbo.py").write_text(
        "def loss(output, x):\n"
        "    reconstruction, mean, log_std = output\n"
        "    divergence = (mean**2 + (2 * log_std).exp() - 2 * log_std).mean()\n"
        "    return ((reconstruction - x) ** 2).mean() + 0.01 * divergence\n"
    )
    training = Training(epochs=100, learning_rate=0.02)
    plan, weights = compile_model(
        Model(loss="elbo.py:loss", target="input"), tmp_path, 0, VariationalAutoencoder()
    )
    x, y = plan.convert_examples(np.random.default_rng(0).normal(size=(64, 1)) * [1, -1, 2, 0], None, "x")
    for source in (None, VariationalAutoencoder):
        trained = train_model(make_trainer(plan, source), weights, x, y, training, np.random.default_rng(0))
        initial_loss = evaluation.compute_metric_sums(plan, weights, x, y)[evaluation.LOSS]
        final_loss = evaluation.compute_metric_sums(plan, trained.weights, x, y)[evaluation.LOSS]
        assert final_loss < initial_loss / 4


def test_uncompiled_plan_keeps_its_supported_graphs(tmp_path):
    plan, weights = compile_model(
        Model(compile=False),
        Path(),
        0,
        wrap_in_linear_layers(lambda x: x if x.sum() else -x),
        needs_predictions=True,
    )
    x, y = sample_examples(plan, 8)
    with pytest.raises(FedgeError, match="--trainer"):
        make_trainer(plan)
    with pytest.raises(FedgeError, match="cannot be written as ONNX"):
        plan.export_onnx(weights)
    with pytest.raises(FedgeError, match="evaluat"):
        evaluation.compute_metric_sums(plan, weights, x, y)
    trainer = make_trainer(plan, wrap_in_linear_layers(lambda x: x))
    compiled_trainer = make_trainer(compile_model(Model(), Path(), 0, wrap_in_linear_layers(lambda x: x))[0])
    actual = train_model(trainer, weights, x, y, Training(), np.random.default_rng(0))
    expected = train_model(compiled_trainer, weights, x, y, Training(), np.random.default_rng(0))
    np.testing.assert_allclose(actual.weights, expected.weights, atol=1e-6)

    (tmp_path / "losses.py").write_text(LOSSES_SOURCE)
    module = nn.Linear(4, 4)
    plan, weights = compile_model(
        Model(compile=False, loss="losses.py:compute_spectral_loss"),
        tmp_path,
        0,
        module,
        needs_predictions=True,
    )
    np.testing.assert_allclose(
        models.run_exported_model(plan.export_onnx(weights), x=x), module(torch.tensor(x)).data, atol=1e-6
    )
    with pytest.raises(FedgeError, match=r"a method loss\(output, target\)"):
        make_trainer(plan, module)
    module.loss = lambda output, target: torch.fft.rfft(output - target).abs().mean()
    trainer = make_trainer(plan, module)
    rng = np.random.default_rng(0)
    one_epoch_loss = train_model(trainer, weights, x, x, Training(epochs=1), rng).loss
    fifty_epoch_loss = train_model(trainer, weights, x, x, Training(epochs=50), rng).loss
    assert fifty_epoch_loss < one_epoch_loss / 2


@pytest.mark.parametrize(
    ("module", "model_settings", "message"),
    [
        (nn.Linear(4, 2), {"input_shape": (5,)}, r"Check model.input_shape, which is \[5\]"),
        (nn.Conv1d(4, 2, 1), {}, "Set model.input_shape"),
        (nn.Embedding(4, 2), {"input_shape": (5,)}, 'input_type = "integer"'),
        (nn.Linear(4, 1), {}, "binary_cross_entropy"),
        (nn.Linear(4, 2), {"loss": "hinge"}, "must be cross_entropy"),
        (nn.Linear(4, 2), {"loss": "losses.py:compute_unreduced_loss"}, "one number"),
        (nn.Linear(4, 2), {"class_weights": (1, 2, 3)}, "needs 2 numbers"),
        (nn.Linear(4, 2), {"class_weights": (1, 2), "loss": "mse"}, "needs the loss"),
        (nn.Linear(4, 4), {"target": "input"}, 'model.loss = "mse"'),
        (nn.Linear(4, 2), {"target": "input", "loss": "mse"}, "must match the input"),
        (nn.Linear(4, 2).double(), {}, "float32"),
        (nn.Linear(4, 2).requires_grad_(False), {}, "nothing to train"),
        (nn.Sequential(nn.Linear(4, 2), nn.Flatten(0)), {}, "batch as its first axis"),
        (None, {"source": "losses.py:torch"}, "not callable"),
        (None, {"source": "builtins:dict"}, "must return a torch.nn.Module"),
        (None, {}, "Set model.source"),
    ],
)
def test_invalid_model_settings_are_rejected(tmp_path, module, model_settings, message):
    (tmp_path / "losses.py").write_text(LOSSES_SOURCE)
    with pytest.raises(FedgeError, match=message):
        compile_model(Model(**model_settings), tmp_path, 0, module)


def test_shipped_demo_plan_matches_its_compiled_model(capfd):
    shipped_plan, weights = Plan.load(DEMO_DIRECTORY / "digits.plan")
    model = Model(source="model.py:build")
    random_state = torch.get_rng_state()
    plan, initial_weights = compile_model(model, DEMO_DIRECTORY, 0)
    same_seed_plan, same_seed_weights = compile_model(model, DEMO_DIRECTORY, 0)
    _, other_seed_weights = compile_model(model, DEMO_DIRECTORY, 1)
    assert capfd.readouterr() == ("", "")
    assert torch.get_rng_state().equal(random_state)
    assert plan.to_bytes() == same_seed_plan.to_bytes()
    assert np.array_equal(initial_weights, same_seed_weights)
    assert not np.array_equal(initial_weights, other_seed_weights)
    assert plan.layout.tensors == shipped_plan.layout.tensors
    x, y = sample_examples(plan, 10)
    _, trainer = run_backward_pass(plan, weights, x, y)
    _, shipped_trainer = run_backward_pass(shipped_plan, weights, x, y)
    np.testing.assert_allclose(trainer.gradient, shipped_trainer.gradient, atol=1e-6)


def test_device_trains_and_exports_without_torch_or_onnx():
    script = f"""
import os, sys, numpy as np
from edge_client import trainers
from edge_client.training import loop
from fedge import evaluation, settings
from fedge.model import plan
assert "onnxruntime" not in sys.modules
plan, weights = plan.Plan.load({str(DEMO_DIRECTORY / "digits.plan")!r})
x, y = plan.convert_examples(np.eye(64), np.arange(64) % 10, "eye")
loop.train_model(trainers.make_trainer(plan), weights, x, y, settings.Training(), np.random.default_rng(0))
evaluation.compute_metric_sums(plan, weights, x, y), plan.export_onnx(weights)
assert not {{"torch", "onnx"}} & set(sys.modules) and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
