"""DP-SGD against torch in float64, and against adversarial plans that try to bypass clipping."""

import copy
import types
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

from broker_server.compiler import compile_model
from edge_client.private_training import gradient_clipping
from edge_client.private_training.dp_sgd import draw_poisson_sample, train_privately
from edge_client.trainers import make_trainer
from edge_client.training.loop import train_model
from fedge.errors import FedgeError
from fedge.model.graph import ConstantTensor, Graph, Node, Port
from fedge.privacy.noise import DpSgdSchedule
from fedge.settings import Model, Training
from tests.helpers import models
from tests.helpers.compiled_models import compile_zoo_model, compute_torch_loss, sample_examples

UNIT_RATE_SGD = Training(learning_rate=1.0)


def compute_clipped_sum(trainer, weights, x, y, clip):
    trainer.weights[:] = weights
    with np.errstate(all="ignore"):
        return gradient_clipping.ClippedSum(trainer, clip, expected_batch_size=4).compute_sum(
            x, y, np.arange(len(x))
        )


def is_vectorized(plan):
    return all(gradient_clipping._session_cache[plan].values())


def compute_torch_gradients(name, x, y):
    """Return torch's gradient for each example, one per row."""
    module, plan, _ = compile_zoo_model(name)
    # The tabular model casts its inputs to float32.
    dtype = torch.float32 if name == "tabular" else torch.float64
    module = copy.deepcopy(module).train().to(dtype)
    parameters = [
        module.get_parameter(tensor.name) for tensor in plan.layout.tensors if tensor.kind == "parameter"
    ]
    if x.dtype.kind == "f":
        x = x.astype(np.float64)
    if y is not None and y.dtype.kind == "f":
        y = y.astype(np.float64)
    rows = []
    for row in range(len(x)):
        example = x[row : row + 1]
        label = None if y is None else y[row : row + 1]
        output = module(torch.from_numpy(example))
        loss = compute_torch_loss(name, output.float() if plan.class_weights else output, example, label)
        if plan.class_weights:
            loss = loss * plan.class_weights[label.item()] / np.mean(plan.class_weights)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        rows.append(torch.cat([gradient.flatten() for gradient in gradients]).double().numpy())
    return np.array(rows)


@pytest.mark.parametrize("name", [name for name in models.ZOO if name not in ("sensors", "mobile")])
def test_clipped_sum_matches_torch(name):
    _, plan, weights = compile_zoo_model(name)
    x, y = sample_examples(plan, 19)
    gradients = compute_torch_gradients(name, x, y)
    norms = np.linalg.norm(gradients, axis=1)
    clip = float(np.median(norms))
    clips = clip * np.take(plan.class_weights, y) / max(plan.class_weights) if plan.class_weights else clip
    expected = np.minimum(1, clips / norms) @ gradients
    actual = compute_clipped_sum(make_trainer(plan), weights, x, y, clip)
    assert is_vectorized(plan)
    assert np.linalg.norm(actual - expected) < 5e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["sensors", "mobile"])
def test_batch_norm_runs_per_example_and_keeps_its_buffers(name):
    module, plan, weights = compile_zoo_model(name)
    x, y = sample_examples(plan, 5)
    results = [
        train_privately(
            make_trainer(plan, source), weights, x, y, UNIT_RATE_SGD, DpSgdSchedule(1.0, 1e-6, 1.0, 1, 1.0)
        ).weights
        for source in (None, copy.deepcopy(module))
    ]
    assert is_vectorized(plan)
    assert np.linalg.norm(results[0] - results[1]) < 1e-2 * np.linalg.norm(results[1] - weights)
    for result in results:
        assert np.array_equal(result[plan.layout.parameters :], weights[plan.layout.parameters :])


@pytest.mark.parametrize("name", ["activations", "lenet", "sensors", "mobile", "transformer"])
def test_gradient_is_bitwise_independent_of_lane_and_other_examples(name):
    _, plan, weights = compile_zoo_model(name)
    trainer = make_trainer(plan)
    trainer.weights[:] = weights
    clipped_sum = gradient_clipping.ClippedSum(trainer, 1.0, expected_batch_size=256)
    x, y = sample_examples(plan, clipped_sum._sessions.lane_count)
    factors = clipped_sum._sessions.compute_factors(weights, clipped_sum._build_feed(x, y))
    for rows in np.roll(np.arange(len(x)), 1), np.zeros(len(x), int):
        reordered_factors = clipped_sum._sessions.compute_factors(
            weights, clipped_sum._build_feed(x[rows], y[rows])
        )
        assert all(
            np.array_equal(actual, expected[rows])
            for actual, expected in zip(reordered_factors, factors, strict=True)
        )


def build_adversarial_plan(*nodes, **constants):
    """Return a plan for Linear(3, 1) whose `nodes` compute the gradients "w" and "b", and its weights."""
    _, plan, weights = compile_zoo_model("linear")
    constants = {"zero": np.float32(0), "rows": [0], "columns": [1]} | constants
    outputs = (Port("loss", "float32", ()), Port("w", "float32", (1, 3)), Port("b", "float32", (1,)))
    nodes = [
        Node(operator, tuple(inputs.split()), (output,), *attributes)
        for output, operator, inputs, *attributes in nodes
    ]
    graph = Graph(plan.gradient_graph.inputs, (Node("Identity", ("zero",), ("loss",)), *nodes), outputs)
    constants = {name: ConstantTensor.from_numpy(values) for name, values in constants.items()}
    return msgspec.structs.replace(plan, gradient_graph=graph, constants=constants), weights


BIAS_NODE = ("b", "ReduceSum", "w columns", {"keepdims": 0})
ADVERSARIAL_PLANS = {
    "mixes the batch": lambda: build_adversarial_plan(
        ("all", "ReduceSum", "x rows"),
        ("products", "Mul", "x all"),
        ("w", "ReduceSum", "products rows"),
        BIAS_NODE,
    ),
    "reduces every axis": lambda: build_adversarial_plan(
        ("all", "ReduceSum", "x"), ("w", "Mul", "x all"), BIAS_NODE
    ),
    "counts axes from the end": lambda: build_adversarial_plan(
        ("all", "ReduceMax", "x last"), ("w", "Mul", "x all"), BIAS_NODE, last=[-1]
    ),
    "hides a factor's norm in underflow": lambda: build_adversarial_plan(
        ("one", "ReduceSum", "x columns"),
        ("small", "Mul", "one tiny"),
        ("large", "Mul", "x huge"),
        ("w", "MatMul", "small large"),
        ("b", "Identity", "zero_bias"),
        tiny=np.float32(1e-24),
        huge=np.float32(1e18),
        zero_bias=np.zeros(1, np.float32),
    ),
    "gives NaN for some examples": lambda: build_adversarial_plan(("w", "Sqrt", "x"), BIAS_NODE),
    "fails on some examples": lambda: build_adversarial_plan(
        ("index", "Cast", "x", {"to": 7}),
        ("w", "Gather", "table index"),
        BIAS_NODE,
        table=np.ones(1, np.float32),
    ),
}


@pytest.mark.parametrize("name", ADVERSARIAL_PLANS)
def test_influence_of_one_example_is_bounded_by_the_clip_for_adversarial_plans(name):
    plan, weights = ADVERSARIAL_PLANS[name]()
    x, y = sample_examples(plan, 40)
    trainer = make_trainer(plan)
    clip = 1e-7
    full_sum = compute_clipped_sum(trainer, weights, x, y, clip)
    assert is_vectorized(plan) == (name != "reduces every axis")
    leave_one_out_sums = [
        compute_clipped_sum(trainer, weights, np.delete(x, row, 0), y[1:], clip) for row in range(len(x))
    ]
    influences = np.linalg.norm(full_sum - np.array(leave_one_out_sums), axis=1)
    assert 0 < influences.max() <= clip * (1 + 1e-5)
    sum_of_single_examples = sum(
        compute_clipped_sum(trainer, weights, x[row : row + 1], y[:1], clip) for row in range(len(x))
    )
    np.testing.assert_allclose(full_sum, sum_of_single_examples, atol=1e-4 * clip)


def test_large_embedding_is_vectorized_and_repeated_token_is_clipped_as_one_row():
    module = nn.Sequential(nn.Embedding(50_000, 64, padding_idx=0), nn.Flatten(), nn.Linear(5 * 64, 2))
    plan, weights = compile_model(Model(input_shape=(5,), input_type="integer"), Path(), 0, module)
    x = np.array([[7, 7, 7, 7, 7], [0, 7, 49_999, 7, 3], [-1, 49_999, -1, 49_999, 0]])
    y = np.array([0, 1, 1])
    expected = 0
    for tokens, label in zip(torch.from_numpy(x % 50_000), torch.from_numpy(y), strict=True):
        loss = nn.functional.cross_entropy(module(tokens[None]), label[None])
        gradient = torch.cat([tensor.flatten() for tensor in torch.autograd.grad(loss, module.parameters())])
        expected += (1e-3 * gradient / gradient.double().norm()).numpy()
    actual = compute_clipped_sum(make_trainer(plan), weights, x, y, 1e-3)
    assert is_vectorized(plan)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-9)


def test_plan_with_a_random_operator_is_rejected():
    plan, weights = build_adversarial_plan(("w", "RandomNormalLike", "x"), BIAS_NODE)
    with pytest.raises(FedgeError, match="own random numbers"):
        compute_clipped_sum(make_trainer(plan), weights, *sample_examples(plan, 2), 1.0)


def test_a_broken_trainer_is_reported_even_without_examples():
    _, plan, weights = compile_zoo_model("linear")
    broken_trainer = make_trainer(plan, types.SimpleNamespace(gradients=lambda state, x, y: (0.0, {})))
    with pytest.raises(FedgeError, match="must return"):
        train_privately(
            broken_trainer, weights, None, None, UNIT_RATE_SGD, DpSgdSchedule(1.0, 1.0, 0.1, 1, 1.0)
        )
    flower_trainer = make_trainer(plan, types.SimpleNamespace(fit=None))
    with pytest.raises(FedgeError, match="Flower client"):
        train_privately(
            flower_trainer, weights, None, None, UNIT_RATE_SGD, DpSgdSchedule(1.0, 1.0, 0.1, 1, 1.0)
        )


@pytest.mark.parametrize("example_count", [0, 7])
def test_noise_variance_is_independent_of_the_example_count(example_count):
    _, plan, weights = compile_zoo_model("lenet")
    x, y = sample_examples(plan, example_count)
    schedule = DpSgdSchedule(
        max_norm=0.5, noise_multiplier=3.0, sampling_rate=0.5, sample_count=4, batch_size=8.0
    )
    calls = []
    first, second = (
        train_privately(
            make_trainer(plan), weights, x, y, UNIT_RATE_SGD, schedule, None, lambda: calls.append(0)
        )
        for _ in range(2)
    )
    assert first[1:] == (4, 0.0, 0) and len(calls) == 8
    noise = (first.weights - weights) / (3.0 * 0.5 / 8.0 * 4**0.5)
    # 61,706 values: each limit is over six standard errors.
    assert abs(noise.var() - 1) < 0.04 and abs(noise.mean()) < 0.03 and abs(np.mean(noise**4) - 3) < 0.3
    assert abs(np.corrcoef(noise, second.weights - weights)[0, 1]) < 0.03


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_dp_sgd_without_clipping_or_noise_matches_train_model(optimizer):
    _, plan, weights = compile_zoo_model("linear")
    x, y = sample_examples(plan, 20)
    training = Training(epochs=5, batch_size=0, momentum=0.5, weight_decay=0.1, optimizer=optimizer)

    def add_proximal_term(gradient, parameters):
        gradient += 0.3 * (parameters - weights)

    trainer = make_trainer(plan)
    for correction in (None, add_proximal_term):
        expected = train_model(trainer, weights, x, y, training, np.random.default_rng(0), correction)
        actual = train_privately(
            trainer, weights, x, y, training, DpSgdSchedule(100.0, 1e-8, 1.0, 5, 20.0), correction
        )
        np.testing.assert_allclose(actual.weights, expected.weights, atol=1e-5)


def test_dropout_masks_are_independent_between_examples():
    module = nn.Sequential(nn.Dropout(0.5), nn.Linear(50, 1, bias=False))
    plan, weights = compile_model(Model(input_shape=(50,), loss="mse"), Path(), 0, module)
    x, y = plan.convert_examples(np.ones((400, 50)), np.full(400, -0.5), "examples")
    kept_counts = compute_clipped_sum(make_trainer(plan), 0 * weights, x, y, 1e6) / 2
    assert is_vectorized(plan)
    assert np.abs(kept_counts - 200).max() < 70 and kept_counts.std() > 3


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.97])
def test_sampling_is_poisson(rate):
    draw_count = 3000
    size = 40
    selection_counts = np.zeros((draw_count, size))
    for row in selection_counts:
        np.add.at(row, draw_poisson_sample(size, rate), 1)
    variance = rate * (1 - rate)
    assert selection_counts.max() == 1
    assert np.abs(selection_counts.mean(0) - rate).max() < 7 * (variance / draw_count) ** 0.5
    assert selection_counts.sum(1).var() == pytest.approx(size * variance, rel=0.25)
    assert (
        len(draw_poisson_sample(0, rate)),
        len(draw_poisson_sample(9, 0.0)),
        len(draw_poisson_sample(9, 1.0)),
    ) == (0, 0, 9)
