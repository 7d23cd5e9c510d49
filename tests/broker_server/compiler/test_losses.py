"""Output selection, ignored labels and losses that are not means, compared with torch and scikit-learn."""

from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score
from torch import nn

from broker_server import simulate
from broker_server.compiler import compile_model
from edge_client.trainers import make_trainer
from edge_client.training.loop import compute_batch_gradient, train_model
from fedge import evaluation
from fedge.errors import FedgeError
from fedge.settings import Model, Training

EXAMPLE_COUNT = 600  # This is more than two micro-batches.
CLASS_WEIGHTS = torch.tensor([1.0, 8.0, 0.5])
Outputs = namedtuple("Outputs", "features logits")
CONTAINERS = {
    "dict": lambda features, logits: {"features": features, "logits": logits},
    "named_tuple": Outputs,
    "tuple": lambda features, logits: (features, logits),
    "other_keys": lambda features, logits: {"hidden": features, "scores": logits},
}


class TwoOutputs(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.container = container
        self.encoder = nn.Linear(4, 8)
        self.classifier = nn.Linear(8, 3)

    def forward(self, x):
        features = self.encoder(x).tanh()
        return CONTAINERS[self.container](features, self.classifier(features))


def get_last_output(output):
    return list(output.values())[-1] if isinstance(output, dict) else output[-1]


def compute_last_output_loss(output, target):
    return F.cross_entropy(get_last_output(output), target)


def compute_padded_loss(output, target):
    return F.cross_entropy(output.transpose(1, 2), target, ignore_index=0)


def compute_default_padded_loss(output, target):
    return F.cross_entropy(output.flatten(0, 1), target.flatten())


def compute_smoothed_loss(output, target):
    return F.cross_entropy(output.flatten(0, 1), target.flatten(), label_smoothing=0.1)


def compute_masked_loss(output, target):
    mask = target != 0
    return (F.cross_entropy(output.transpose(1, 2), target, reduction="none") * mask).sum() / mask.sum()


def compute_weighted_loss(output, target):
    return F.cross_entropy(output, target, weight=CLASS_WEIGHTS)


def compute_summed_loss(output, target):
    return F.cross_entropy(output, target, reduction="sum") / 100


def compute_rmse(output, target):
    return F.mse_loss(output, target).sqrt()


def compute_sentinel_loss(output, target):
    is_valid = target > -2
    return ((output - target) ** 2 * is_valid).sum() / is_valid.sum()


def assert_matches_torch(module, model, compute_loss, x, y, uses_module_trainer=False):
    """Assert that a full-batch step and the evaluated loss are torch's. Return the metrics."""
    plan, weights = compile_model(model, Path(), 0, module)
    examples = plan.convert_examples(x, y, "examples")
    sums = evaluation.compute_metric_sums(plan, weights, *examples)
    assert evaluation.are_sums_plausible(plan, sums)
    metrics = evaluation.compute_metrics(plan, sums)
    loss = compute_loss(module(torch.from_numpy(x)), torch.from_numpy(y))
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    gradients = torch.autograd.grad(loss, list(module.parameters()))
    expected = torch.cat([gradient.flatten() for gradient in gradients])
    trainer = make_trainer(plan, module if uses_module_trainer else None)
    training = Training(batch_size=0, learning_rate=1.0)
    step = weights - train_model(trainer, weights, *examples, training, np.random.default_rng(0)).weights
    np.testing.assert_allclose(step, expected, atol=1e-5)
    return metrics


def get_loss_reference(function):
    """Return the value of `model.loss` that names `function`."""
    return f"{__name__}:{function.__name__}"


def make_sorted_examples():
    """Return examples that are ordered by label, so that micro-batches differ."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    x = rng.normal(size=(EXAMPLE_COUNT, 4)).astype(np.float32)
    y = np.sort(rng.integers(3, size=EXAMPLE_COUNT))
    return x, y


@pytest.mark.parametrize("uses_module_trainer", [False, True])
@pytest.mark.parametrize(
    ("container", "settings"),
    [
        ("dict", {}),
        ("named_tuple", {}),
        ("tuple", {"output": 1}),
        ("other_keys", {"output": "scores"}),
        ("dict", {"loss": get_loss_reference(compute_last_output_loss)}),
        ("tuple", {"loss": get_loss_reference(compute_last_output_loss)}),
    ],
)
def test_selected_output_is_trained_and_scored(container, settings, uses_module_trainer):
    x, y = make_sorted_examples()
    module = TwoOutputs(container)
    expected = accuracy_score(y, get_last_output(module(torch.from_numpy(x))).argmax(1))
    model = Model(input_shape=(4,), **settings)
    metrics = assert_matches_torch(module, model, compute_last_output_loss, x, y, uses_module_trainer)
    assert metrics["accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("container", "output", "message"),
    [
        ("tuple", None, r"0 with shape \[8\], 1 with shape \[3\]. Set model.output"),
        ("other_keys", None, "hidden .*scores .*model.output"),
        ("dict", "logit", "model.output is 'logit'.*features"),
        ("tuple", 2, "model.output is 2"),
    ],
)
def test_ambiguous_or_unknown_output_is_rejected(container, output, message):
    with pytest.raises(FedgeError, match=message):
        compile_model(Model(input_shape=(4,), output=output), Path(), 0, TwoOutputs(container))


class FunctionalSigmoid(nn.Linear):
    def forward(self, x):
        return torch.sigmoid(super().forward(x)).squeeze(1)


@pytest.mark.parametrize(
    ("module", "loss", "message"),
    [
        (nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), "binary_cross_entropy", r'"1" \(Sigmoid\)'),
        (nn.Sequential(nn.Linear(4, 3), nn.Softmax(1), nn.Flatten()), "cross_entropy", r'"1" \(Softmax\)'),
        (FunctionalSigmoid(4, 1), "binary_cross_entropy", "sigmoid in FunctionalSigmoid.forward"),
    ],
)
def test_probabilities_are_rejected_where_the_loss_takes_logits(module, loss, message):
    with pytest.raises(FedgeError, match=message):
        compile_model(Model(input_shape=(4,), loss=loss), Path(), 0, module)


def test_final_log_softmax_is_accepted():
    x, y = make_sorted_examples()
    assert_matches_torch(nn.Sequential(nn.Linear(4, 3), nn.LogSoftmax(1)), Model(), F.nll_loss, x, y)


def make_padded_sequences(padding):
    """Return sequences that are ordered by length. The first micro-batch holds only padding."""
    rng = np.random.default_rng(0)
    x = rng.integers(1, 5, (EXAMPLE_COUNT, 7))
    lengths = np.sort(rng.integers(-5, 8, EXAMPLE_COUNT))
    torch.manual_seed(0)
    return x, np.where(np.arange(7) < lengths[:, None], x, padding)


def build_tagger():
    return nn.Sequential(nn.Embedding(5, 6), nn.Linear(6, 5))


@pytest.mark.parametrize("uses_module_trainer", [False, True])
@pytest.mark.parametrize(
    ("loss", "compute_loss", "padding"),
    [
        ("cross_entropy", compute_default_padded_loss, -100),
        (None, compute_default_padded_loss, -100),
        (None, compute_smoothed_loss, -100),
        (None, compute_padded_loss, 0),
        (None, compute_masked_loss, 0),
    ],
)
def test_padding_is_excluded_from_the_step_and_the_metrics(loss, compute_loss, padding, uses_module_trainer):
    x, y = make_padded_sequences(padding)
    module = build_tagger()
    predictions = module(torch.from_numpy(x)).argmax(2).numpy()
    model = Model(input_shape=(7,), input_type="integer", loss=loss or get_loss_reference(compute_loss))
    metrics = assert_matches_torch(module, model, compute_loss, x, y, uses_module_trainer)
    assert metrics["accuracy"] == pytest.approx(accuracy_score(y[y != padding], predictions[y != padding]))


@pytest.mark.parametrize("privacy", [{}, {"secure_aggregation": True}])
def test_fleet_learns_from_padded_sequences(privacy):
    x, y = make_padded_sequences(-100)
    job = {
        "rounds": 4,
        "model": {"input_type": "integer", "loss": get_loss_reference(compute_default_padded_loss)},
        "training": {"batch_size": 4},
        "evaluation": {"holdout": 0.2},
        "privacy": privacy,
    }
    result = simulate(job, model=build_tagger(), data=[(x[start::3], y[start::3]) for start in range(3)])
    assert result.metrics[-1]["accuracy"] == pytest.approx(1)
    assert [record.keys() & {"left_out", "refused"} for record in result.rounds] == [set()] * 4


@pytest.mark.parametrize("compute_loss", [compute_weighted_loss, compute_summed_loss])
def test_weighted_or_summed_loss_matches_the_full_batch_loss(compute_loss):
    x, y = make_sorted_examples()
    assert_matches_torch(nn.Linear(4, 3), Model(loss=get_loss_reference(compute_loss)), compute_loss, x, y)


@pytest.mark.parametrize("compute_loss", [compute_rmse, compute_sentinel_loss])
def test_nonlinear_or_masked_regression_loss_matches_the_full_batch_loss(compute_loss):
    x, _ = make_sorted_examples()
    y = np.linspace(-3, 9, 2 * EXAMPLE_COUNT, dtype=np.float32).reshape(-1, 2)
    assert_matches_torch(nn.Linear(4, 2), Model(loss=get_loss_reference(compute_loss)), compute_loss, x, y)


class WeakBatchStatistics(nn.Linear):
    """Adds a small function of the batch's mean, which alone determines the gradient of `gate`."""

    def __init__(self):
        super().__init__(4, 3)
        self.gate = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return super().forward(x) + 1e-4 * self.gate * x[:, :3].mean(0)


def compute_weakly_contrastive_loss(output, target):
    return F.cross_entropy(output, target) + 2e-4 * (output @ output.t()).logsumexp(1).mean()


def test_tensor_with_a_small_gradient_from_batch_statistics_matches_the_full_batch():
    torch.manual_seed(0)
    module = WeakBatchStatistics()
    x, y = make_sorted_examples()
    plan, weights = compile_model(Model(input_shape=(4,)), Path(), 0, module)
    trainer = make_trainer(plan)
    trainer.weights[:] = weights
    compute_batch_gradient(trainer, x, y, np.arange(len(x)), 1.0, np.random.default_rng(0))
    F.cross_entropy(module(torch.from_numpy(x)), torch.from_numpy(y)).backward()
    np.testing.assert_allclose(trainer.gradient[-3:], module.gate.grad, rtol=1e-2)


def test_loss_with_a_small_pairwise_term_is_not_separable():
    torch.manual_seed(0)
    model = Model(loss=get_loss_reference(compute_weakly_contrastive_loss))
    plan, _ = compile_model(model, Path(), 0, nn.Linear(4, 3))
    assert not plan.is_separable


def test_flower_client_that_changes_a_frozen_tensor_is_rejected():
    class Client:
        def fit(self, parameters, config):
            return [array + 1 for array in parameters], 10, {}

    module = nn.Linear(4, 3)
    module.bias.requires_grad_(False)
    plan, weights = compile_model(Model(), Path(), 0, module)
    with pytest.raises(FedgeError, match='"bias", which is frozen'):
        make_trainer(plan, Client()).fit(weights, Training(), 1)
