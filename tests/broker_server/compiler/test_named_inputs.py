"""Tests of named inputs and targets, a varying length, soft labels and torch.stft, against plain torch."""

import copy
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from broker_server import simulate
from broker_server.compiler import compile_model
from edge_client.local_training import LocalModel
from edge_client.private_training.gradient_clipping import ClippedSum
from edge_client.trainers import make_trainer
from edge_client.training.loop import compute_batch_gradient
from fedge.data import Source, split_holdout
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.model.plan import Plan
from fedge.settings import Data
from tests.helpers.compiled_models import assert_matches_autograd
from tests.helpers.models import run_exported_model

SEQUENCE = {"shape": ["length"], "type": "integer"}
TEXT_SETTINGS = {"inputs": {"input_ids": SEQUENCE, "attention_mask": SEQUENCE}, "max_length": 24}
TWO_TASK_SETTINGS = {
    "inputs": {"signal": {"shape": [4]}, "site": {"type": "integer"}},
    "targets": {"kind": {"classes": 3}, "size": {}},
    "loss": f"{__name__}:compute_two_task_loss",
}


class Tagger(nn.Module):
    """Predicts a class for each position, with one masked attention layer."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(9, 4)
        self.positions = nn.Embedding(24, 4)
        self.head = nn.Linear(4, 9)

    def forward(self, input_ids, attention_mask):
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        return self.head(x + F.scaled_dot_product_attention(x, x, x, attention_mask[:, None].bool()))


class UnmaskedClassifier(Tagger):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, attention_mask).mean(1)


class RecurrentClassifier(Tagger):
    def __init__(self):
        super().__init__()
        self.recurrence = nn.GRU(4, 4, batch_first=True)

    def forward(self, input_ids, attention_mask):
        return self.head((self.recurrence(self.tokens(input_ids))[0] * attention_mask[..., None]).sum(1))


class TwoTaskModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.sites = nn.Embedding(5, 4)
        self.head = nn.Linear(4, 4)

    def forward(self, site, signal):
        output = self.head(signal * self.sites(site))
        return {"kind": output[:, :3], "size": output[:, 3]}


def compute_two_task_loss(output, target):
    return F.cross_entropy(output["kind"], target["kind"]) + F.mse_loss(output["size"], target["size"])


def compute_root_loss(output, target):
    return F.cross_entropy(output.transpose(1, 2), target).sqrt()


def compile_module(module, **model_settings):
    plan, weights = compile_model(Job.load({"model": model_settings}).model, Path(), 0, module)
    return module, Plan.from_bytes(plan.to_bytes()), weights


@functools.cache
def compile_tagger(**model_settings):
    torch.manual_seed(0)
    return compile_module(Tagger(), **TEXT_SETTINGS, **model_settings)


@functools.cache
def compile_two_task_model():
    torch.manual_seed(0)
    return compile_module(TwoTaskModel(), **TWO_TASK_SETTINGS)


def make_sequences(lengths, seed=0):
    """Return ragged inputs, and labels that equal the tokens, except for an ignored first one."""
    rng = np.random.default_rng(seed)
    tokens = [rng.integers(0, 9, length).tolist() for length in lengths]
    x = {"input_ids": tokens, "attention_mask": [[1] * length for length in lengths]}
    return x, [[-100, *row[1:]] for row in tokens]


def make_two_task_examples(count, seed=0):
    rng = np.random.default_rng(seed)
    signal = rng.standard_normal((count, 4), np.float32)
    x = {"signal": signal, "site": rng.integers(0, 5, count)}
    return x, {"kind": signal[:, :3].argmax(1), "size": signal[:, 3]}


def pad_rows(rows, value=0):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def run_tagger(module, x):
    return module(**{name: pad_rows(rows) for name, rows in x.items()})


def convert_examples(plan, x, y):
    examples = Source((x, y), Data()).read()
    return plan.convert_examples(examples.x, examples.y, "examples")


def compute_torch_gradient(module, loss):
    gradients = torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients]).numpy()


def compute_plan_gradient(plan, weights, x, y, trainer_source=None):
    trainer = make_trainer(plan, copy.deepcopy(trainer_source))
    trainer.weights[:] = weights
    x, y = convert_examples(plan, x, y)
    compute_batch_gradient(trainer, x, y, np.arange(len(x)), 1.0, np.random.default_rng(0))
    return trainer.gradient


@pytest.mark.parametrize("target", ["label", "next_token"])
@pytest.mark.parametrize("lengths", [[2], [1, 5, 3], [24, 2, 9, 4, 16, 7, 1]])
def test_sequences_match_torch_in_training_and_evaluation(target, lengths):
    module, plan, weights = compile_tagger(target=target)
    x, y = make_sequences(lengths)
    logits, labels = run_tagger(module, x), pad_rows(y, -100)
    if target == "next_token":
        logits, labels, y = logits[:, :-1], pad_rows(x["input_ids"], -100)[:, 1:], None
    loss = F.cross_entropy(logits.transpose(1, 2), labels)
    accuracy = (logits.argmax(2) == labels)[labels >= 0].float().mean()
    expected_gradient = compute_torch_gradient(module, loss)
    micro_batch_plan = replace(plan, example_bytes=2**26)
    assert plan.is_separable and micro_batch_plan.micro_batch_size == 2
    for candidate_plan in plan, micro_batch_plan:
        for trainer_source in None, module:
            gradient = compute_plan_gradient(candidate_plan, weights, x, y, trainer_source)
            np.testing.assert_allclose(gradient, expected_gradient, atol=1e-6)
        metrics = LocalModel(candidate_plan).evaluate(weights, *convert_examples(plan, x, y))
        assert metrics == pytest.approx({"loss": loss.item(), "accuracy": accuracy.item()}, abs=1e-5)


@pytest.mark.parametrize(
    ("lengths", "expected_shapes"),
    [
        ([24, 2, 23, 3, 2], [(3, 3), (2, 24)]),
        ([9, 24, 9, 9, 9], [(4, 9), (1, 24)]),
        ([24, 2, 12, 2, 12], [(2, 2), (2, 12), (1, 24)]),
    ],
)
def test_micro_batches_group_examples_of_similar_lengths(lengths, expected_shapes):
    _, plan, _ = compile_tagger(target="label")
    trainer = make_trainer(replace(plan, example_bytes=2**25))  # At most four examples fit.
    shapes = []
    trainer.backward = lambda x, *_: shapes.append(x["input_ids"].shape) or 0.0
    examples = convert_examples(plan, *make_sequences(lengths))
    compute_batch_gradient(trainer, *examples, np.arange(len(lengths)), 1.0, np.random.default_rng(0))
    assert shapes == expected_shapes


def test_batch_is_padded_to_its_longest_example_and_exports_at_any_length():
    module, plan, weights = compile_tagger(target="label")
    x, y = make_sequences([3, 20, 6])
    batch_x, batch_y = plan.take_batch(*convert_examples(plan, x, y), np.array([0, 2]))
    assert batch_x["input_ids"].shape == batch_y.shape == (2, 6)
    output = run_exported_model(plan.export_onnx(weights), **batch_x)
    np.testing.assert_allclose(output, run_tagger(module, x)[[0, 2], :6].data, atol=1e-5)


def test_target_that_is_longer_than_its_input_is_not_truncated():
    _, plan, _ = compile_tagger(target="label")
    x, y = convert_examples(plan, *make_sequences([3, 20]))
    y = np.array(y.take(np.arange(2), axis=0))
    y[0, :9] = 1
    batch_x, batch_y = plan.take_batch(x, y, np.array([0]))
    assert batch_y.tolist() == [[1] * 9] and batch_x["input_ids"].shape == (1, 9)


def test_loss_that_is_not_a_mean_is_evaluated_on_all_lengths_at_once():
    module, plan, weights = compile_tagger(loss=f"{__name__}:compute_root_loss")
    x, y = make_sequences([2, 3, 15, 4, 8])
    metrics = LocalModel(replace(plan, example_bytes=2**26)).evaluate(weights, *convert_examples(plan, x, y))
    assert metrics["loss"] == pytest.approx(
        compute_root_loss(run_tagger(module, x), pad_rows(y, -100)).item()
    )


def test_dp_sgd_gives_each_example_its_own_length():
    module, plan, weights = compile_module(UnmaskedClassifier(), **TEXT_SETTINGS)
    assert not plan.is_separable  # The padding changes the mean.
    x, _ = make_sequences([3, 20, 6])
    trainer = make_trainer(plan)
    trainer.weights[:] = weights
    total = ClippedSum(trainer, 0.01, 3).compute_sum(*convert_examples(plan, x, [1, 2, 3]), np.arange(3))
    expected = 0
    for row in range(3):
        logits = run_tagger(module, {name: rows[row : row + 1] for name, rows in x.items()})
        gradient = compute_torch_gradient(module, F.cross_entropy(logits, torch.tensor([row + 1])))
        expected += 0.01 * gradient / np.linalg.norm(gradient)
    np.testing.assert_allclose(total, expected, atol=1e-6)


def test_recurrent_layer_needs_padding_to_the_maximum_length():
    module = RecurrentClassifier()
    model_settings = TEXT_SETTINGS | {"max_length": 8}
    with pytest.raises(FedgeError, match='padding = "max_length"'):
        compile_module(module, **model_settings)
    _, plan, weights = compile_module(module, **model_settings, padding="max_length")
    x, _ = make_sequences([3, 5])
    loss = F.cross_entropy(run_tagger(module, x), torch.tensor([1, 2]))
    expected = [
        gradient.flatten()
        for gradient in torch.autograd.grad(loss, list(module.parameters()), allow_unused=True)
        if gradient is not None
    ]
    np.testing.assert_allclose(
        compute_plan_gradient(plan, weights, x, [1, 2]), torch.cat(expected), atol=1e-6
    )


def test_several_inputs_and_targets_match_torch_with_and_without_dp_sgd():
    module, plan, weights = compile_two_task_model()
    x, y = make_two_task_examples(7)
    inputs, targets = ({name: torch.tensor(array) for name, array in group.items()} for group in (x, y))
    expected = compute_torch_gradient(module, compute_two_task_loss(module(**inputs), targets))
    for trainer_source in None, module:
        np.testing.assert_allclose(
            compute_plan_gradient(plan, weights, x, y, trainer_source), expected, atol=1e-6
        )
    trainer = make_trainer(plan)
    trainer.weights[:] = weights
    total = ClippedSum(trainer, 1e6, 7).compute_sum(*convert_examples(plan, x, y), np.arange(7))
    np.testing.assert_allclose(total / 7, expected, atol=1e-5)


def test_fleet_learns_from_named_arrays_in_files(tmp_path):
    _, plan, weights = compile_two_task_model()
    plan.save(tmp_path / "model.plan", weights)
    for seed in range(2):
        x, y = make_two_task_examples(60, seed)
        arrays = {f"x_{name}": x[name] for name in x} | {f"y_{name}": y[name] for name in y}
        np.savez(tmp_path / f"{seed}.npz", **arrays)
    job = {"rounds": 5, "model": {"source": str(tmp_path / "model.plan")}, "training": {"batch_size": 4}}
    options = {"data": str(tmp_path / "*.npz"), "devices": 3, "test": make_two_task_examples(40, 2)}
    result = simulate(job | {"evaluation": {"holdout": 0.2}}, baselines=True, **options)
    assert result.metrics[-1]["loss"] < 0.8 * result.metrics[0]["loss"]
    assert result.metrics[-1]["devices_loss"] < result.metrics[0]["devices_loss"]
    assert (
        simulate(job | {"privacy": {"unit": "example", "epsilon": 8}}, **options).metrics[-1]["epsilon"] <= 8
    )
    with pytest.raises(FedgeError, match=r"data\.standardize needs one unnamed input"):
        simulate(job | {"data": {"standardize": True}}, **options)
    with pytest.raises(FedgeError, match="one class for each example"):
        simulate(job, split="dirichlet:0.5", **options)


def test_files_of_different_widths_keep_their_holdout_examples(tmp_path):
    _, plan, _ = compile_tagger(target="label")
    x, y = make_sequences(range(4, 20))
    arrays = {f"x_{name}": pad_rows(rows).numpy() for name, rows in x.items()} | {
        "y": pad_rows(y, -100).numpy()
    }
    np.savez(tmp_path / "0.npz", **{name: array[:8, :11] for name, array in arrays.items()})
    np.savez(tmp_path / "1.npz", **{name: array[8:] for name, array in arrays.items()})
    holdout_sets = [split_holdout(Source(location, Data()).read(), 0.5)[1] for location in (tmp_path, (x, y))]
    from_files, from_lists = (plan.convert_examples(part.x, part.y, "")[1] for part in holdout_sets)
    assert 0 < len(from_files) < 16
    np.testing.assert_array_equal(from_files, from_lists)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"input_ids": [[1, 2]]}, 'no array "attention_mask"'),
        ({"input_ids": [[1, 9]], "attention_mask": [[1, 1]]}, "input_ids is 9, but the model takes 0 to 8"),
        ({"input_ids": [[1] * 25], "attention_mask": [[1] * 25]}, "length 25, but model.max_length is 24"),
        ({"input_ids": [[1], [2]], "attention_mask": [[1]]}, "one row per example"),
        ({"input_ids": ["hello"], "attention_mask": [[1]]}, "input_ids must hold numbers"),
        ([[1, 2]], 'no array "input_ids"'),
    ],
)
def test_invalid_named_arrays_are_rejected(x, message):
    with pytest.raises(FedgeError, match=message):
        convert_examples(compile_tagger(target="next_token")[1], x, None)


@pytest.mark.parametrize(
    ("model_settings", "message"),
    [
        ({"max_length": 25}, r"Lower model\.max_length"),
        ({"loss": "mse"}, "would count the padded positions"),
        ({"targets": {"kind": {}}}, "needs a custom loss"),
        ({"inputs": {"tokens": SEQUENCE}}, r"unexpected keyword argument 'tokens'\s+Check \[model\.inputs\]"),
        ({"input_shape": [24]}, r"Remove model\.input_shape"),
        ({"target": "input"}, "next_token"),
    ],
)
def test_invalid_settings_are_rejected(model_settings, message):
    with pytest.raises(FedgeError, match=message):
        compile_module(Tagger(), **TEXT_SETTINGS | model_settings)


def test_soft_labels_match_torch():
    module, plan, weights = compile_module(nn.Linear(4, 3), target="probabilities", class_weights=[1, 2, 5])
    x, y = torch.randn(20, 4), torch.randn(20, 3).softmax(1)
    loss = F.cross_entropy(module(x), y, torch.tensor([1.0, 2.0, 5.0]))
    accuracy = (module(x).argmax(1) == y.argmax(1)).float().mean()
    gradient = compute_plan_gradient(replace(plan, example_bytes=2**24), weights, x.numpy(), y.numpy())
    np.testing.assert_allclose(gradient, compute_torch_gradient(module, loss), atol=1e-6)
    examples = Source((x.numpy(), y.numpy()), Data(classes=("a", "b", "c")), plan.label_limit).read()
    metrics = LocalModel(plan).evaluate(weights, examples.x, examples.y)
    assert metrics == pytest.approx({"loss": loss.item(), "accuracy": accuracy.item()})


class SpectrogramClassifier(nn.Module):
    """Has a trainable gain before the transform, so that its gradient is used too."""

    def __init__(self, transform):
        super().__init__()
        self.transform = transform
        self.gain = nn.Parameter(torch.rand(50))
        self.head = nn.Linear(transform(torch.zeros(1, 50)).numel(), 2)

    def forward(self, x):
        return self.head(self.transform(x * self.gain).flatten(1))


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: (
            torch.stft(x, 16, 5, window=torch.hann_window(16), return_complex=True)[..., :-1].abs() ** 2
        ),
        lambda x: torch.abs(
            x.stft(15, 4, 9, torch.arange(9.0), pad_mode="constant", normalized=True, return_complex=True)
        ),
        lambda x: torch.view_as_real(
            torch.stft(x, 8, window=torch.ones(8), center=False, onesided=False, return_complex=True) / 2
        ),
    ],
)
def test_stft_matches_torch(transform):
    module, plan, weights = compile_module(SpectrogramClassifier(transform), input_shape=[50])
    x, y = torch.randn(4, 50), torch.tensor([0, 1, 1, 0])
    x[0] = 0  # The magnitude has no derivative in silence.
    assert_matches_autograd(
        plan, weights, module, lambda output: F.cross_entropy(output, y), x.numpy(), y.numpy()
    )


def test_other_complex_operations_are_rejected_by_name():
    with pytest.raises(FedgeError, match=r"angle on the complex result of torch\.stft"):
        module = SpectrogramClassifier(
            lambda x: torch.stft(x, 8, window=torch.ones(8), return_complex=True).angle()
        )
        compile_module(module, input_shape=[50])


class LayerDropModel(nn.Linear):
    probability = 0.0

    def forward(self, x):
        return x if self.training and torch.rand([]) < self.probability else super().forward(x)


def test_layer_drop_compiles_only_with_a_probability_of_zero():
    module, plan, weights = compile_module(LayerDropModel(3, 3))
    x, y = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    assert_matches_autograd(
        plan, weights, module, lambda output: F.cross_entropy(output, y), x.numpy(), y.numpy()
    )
    module.probability = 1e-9
    with pytest.raises(FedgeError, match="as a Python number"):
        compile_module(module)
