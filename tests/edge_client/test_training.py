"""The local loop against torch.optim, and each kind of trainer against the compiled trainer."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from broker_server.compiler import compile_model
from edge_client.trainers import make_trainer
from edge_client.training.loop import train_model
from fedge.errors import FedgeError
from fedge.settings import Model, Training

CLASS_WEIGHTS = (1.0, 4.0, 0.0)
X = np.random.default_rng(0).standard_normal((700, 5), np.float32)
Y = X[:, :3].argmax(axis=1)


def build_mlp(*extra_layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), *extra_layers, nn.Tanh(), nn.Linear(7, 3))


@pytest.fixture(scope="module")
def compiled_mlp():
    return compile_model(Model(class_weights=CLASS_WEIGHTS), Path(), 0, build_mlp())


@pytest.fixture(scope="module")
def compiled_batch_norm():
    return compile_model(Model(), Path(), 0, build_mlp(nn.BatchNorm1d(7)))


@pytest.fixture(scope="module")
def compiled_linear():
    return compile_model(Model(loss="mse"), Path(), 0, nn.Linear(5, 1))


def run_training(plan_and_weights, source=None, example_count=41, correction=None, **options):
    plan, weights = plan_and_weights
    x, y = plan.convert_examples(X[:example_count], Y[:example_count], "data")
    rng = np.random.default_rng(5)
    return train_model(make_trainer(plan, source), weights, x, y, Training(**options), rng, correction)


def train_with_torch(module, example_count, training, class_weights=None, mu=0.0):
    """Train `module` with torch.optim and the proximal weight `mu`. Return (state dict, mean loss)."""
    initial_module = copy.deepcopy(module)
    rng = np.random.default_rng(5)
    losses = []
    optimizer_options = {"lr": training.learning_rate, "weight_decay": training.weight_decay}
    if training.optimizer == "adam":
        optimizer = torch.optim.Adam(module.parameters(), **optimizer_options)
    else:
        optimizer = torch.optim.SGD(module.parameters(), momentum=training.momentum, **optimizer_options)
    for _ in range(training.epochs):
        for rows in torch.tensor(rng.permutation(example_count)).split(training.batch_size or example_count):
            optimizer.zero_grad()
            loss = F.cross_entropy(module(torch.tensor(X)[rows]), torch.tensor(Y)[rows], class_weights)
            losses += [loss.item()] * len(rows)
            pairs = zip(module.parameters(), initial_module.parameters(), strict=True)
            squared_distance = sum((current - initial.data).square().sum() for current, initial in pairs)
            (loss + mu / 2 * squared_distance).backward()
            optimizer.step()
    return module.state_dict(), np.mean(losses)


@pytest.mark.parametrize("mu", [0.0, 0.5])
@pytest.mark.parametrize(
    ("example_count", "options", "expected_steps"),
    [
        (41, {"epochs": 2}, 4),
        (41, {"epochs": 3, "momentum": 0.9, "weight_decay": 0.05}, 6),
        (41, {"epochs": 3, "optimizer": "adam", "learning_rate": 0.02, "weight_decay": 0.05}, 6),
        (700, {"epochs": 2, "batch_size": 0}, 2),
    ],
)
def test_training_loop_matches_torch_optim(compiled_mlp, example_count, options, expected_steps, mu):
    plan, initial_weights = compiled_mlp
    original_weights = initial_weights.copy()

    def add_proximal_term(gradient, parameters):
        gradient += mu * (parameters - initial_weights)

    result = run_training(compiled_mlp, None, example_count, add_proximal_term if mu else None, **options)
    state, loss = train_with_torch(
        build_mlp(), example_count, Training(**options), torch.tensor(CLASS_WEIGHTS), mu
    )
    np.testing.assert_allclose(result.weights, plan.flatten_state_dict(state), atol=2e-6)
    assert result.steps == expected_steps
    assert result.example_count == example_count
    assert result.loss == pytest.approx(loss, rel=1e-5)
    assert np.array_equal(initial_weights, original_weights) and plan.micro_batch_size < 700


def test_batch_norm_uses_the_full_batch_and_the_optimizer_skips_its_buffers(compiled_batch_norm):
    options = {"batch_size": 0, "epochs": 2, "weight_decay": 0.1}
    state, _ = train_with_torch(build_mlp(nn.BatchNorm1d(7)), 700, Training(**options))
    np.testing.assert_allclose(
        run_training(compiled_batch_norm, None, 700, **options).weights,
        compiled_batch_norm[0].flatten_state_dict(state),
        atol=1e-5,
    )


def test_reused_trainer_keeps_no_state_between_calls(compiled_batch_norm):
    plan, weights = compiled_batch_norm
    trainer = make_trainer(plan)
    training = Training(momentum=0.9)
    first, _, repeated = (
        train_model(
            trainer, weights, X[:example_count], Y[:example_count], training, np.random.default_rng(0)
        )
        for example_count in (50, 70, 50)
    )
    assert np.array_equal(first.weights, repeated.weights) and first.weights is not repeated.weights


def test_empty_data_and_zero_weight_examples_leave_weights_unchanged(compiled_mlp):
    plan, weights = compiled_mlp
    assert run_training(compiled_mlp, example_count=0)[1:] == (0, 0.0, 0)
    result = train_model(
        make_trainer(plan), weights, X[:4], np.full(4, 2), Training(), np.random.default_rng(0)
    )
    assert np.array_equal(result.weights, weights) and result.loss == 0


@pytest.mark.parametrize("example_count", [41, 1])
def test_module_trainer_matches_compiled_trainer(compiled_mlp, compiled_batch_norm, example_count):
    options = {"example_count": example_count, "batch_size": 8, "momentum": 0.5}
    for plan_and_weights, module in (
        (compiled_mlp, build_mlp()),
        (compiled_batch_norm, build_mlp(nn.BatchNorm1d(7))),
    ):
        expected = run_training(plan_and_weights, **options)
        actual = run_training(plan_and_weights, module, **options)
        np.testing.assert_allclose(expected.weights, actual.weights, atol=1e-5)
        assert expected.loss == pytest.approx(actual.loss, rel=1e-5)


def test_module_trainer_dropout_is_seeded_by_rng(compiled_mlp):
    module = build_mlp()
    module[1] = nn.Dropout()
    assert np.array_equal(
        run_training(compiled_mlp, module).weights, run_training(compiled_mlp, module).weights
    )


def read_documented_example(marker):
    """Return the code block in docs/trainers.md that contains `marker`."""
    page = (Path(__file__).parents[2] / "docs" / "trainers.md").read_text()
    return next(block.partition("```")[0] for block in page.split("```python\n")[1:] if marker in block)


def test_documented_custom_trainer_matches_compiled_trainer(compiled_linear, tmp_path):
    (tmp_path / "trainer.py").write_text(read_documented_example("def gradients"))
    expected = run_training(compiled_linear, momentum=0.5)
    actual = run_training(compiled_linear, f"{tmp_path}/trainer.py:make", momentum=0.5)
    np.testing.assert_allclose(expected.weights, actual.weights, atol=1e-6)
    assert expected.loss == pytest.approx(actual.loss)


class FlowerClient:
    def fit(self, parameters, config):
        return [array + config["epochs"] for array in parameters], 70, {"train_loss": 0.25}


def test_flower_client_receives_the_state_dict_in_order(compiled_batch_norm):
    plan, weights = compiled_batch_norm
    trainer = make_trainer(plan, FlowerClient)
    assert not trainer.needs_data and not trainer.exposes_gradients
    result = train_model(trainer, weights, None, None, Training(epochs=2), np.random.default_rng(0))
    assert np.array_equal(result.weights, weights + 2) and result[1:] == (6, 0.25, 70)
    with pytest.raises(FedgeError, match="runs its own training loop"):
        run_training(compiled_batch_norm, FlowerClient, correction=print)


def make_class(**methods):
    return type("UserTrainer", (), {name: staticmethod(method) for name, method in methods.items()})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: 3, "It must be a torch module"),
        (lambda: 1 / 0, r"test_training.py, line \d+: ZeroDivisionError"),
        (lambda: nn.Linear(5, 2), "does not match the job's model.*size mismatch for weight"),
        (
            make_class(gradients=lambda *_: (0.0, {"weight": np.zeros((1, 5))})),
            r'a gradient of shape \[1\] for "bias"',
        ),
        (make_class(fit=lambda arrays, _: (arrays[:1], 1, {})), "returned 1 arrays"),
        (
            make_class(fit=lambda arrays, _: ([array.T for array in arrays], 1, {})),
            r'"weight" has shape \[5, 1\]',
        ),
    ],
)
def test_invalid_trainer_is_rejected(compiled_linear, source, message):
    with pytest.raises(FedgeError, match=message):
        run_training(compiled_linear, source)
