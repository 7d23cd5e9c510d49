"""Trains generated modules with fedge and with plain torch, and compares the results.

    python -m tests.helpers.differential START STOP

runs the seeds from START to STOP - 1, prints a line for each, and exits with 1 if any of them fails.
"""

import re
import sys
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import torch
from numpy.linalg import norm
from sklearn import metrics
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from broker_server.compiler import compile_model
from edge_client.trainers import make_trainer
from edge_client.training.loop import train_model
from fedge import evaluation
from fedge.errors import FedgeError
from fedge.model.plan import Plan
from fedge.model.torch_utils import flatten_tensors
from tests.helpers.differential_models import DifferentialCase

EVALUATION_EXAMPLE_COUNT = 300  # This exceeds the size of a micro-batch.
LAST_PERTURBATION_SEED = 8
RELATIVE_TOLERANCE = 2e-3  # This is relative to the change of each tensor in training.


def compile_case(case):
    """Compile `case` through `model.source`, since a copy of a module loses the hooks of its tensors."""
    with mock.patch("tests.helpers.differential_models.build_current_case", case.build_module, create=True):
        plan, weights = compile_model(case.model, Path(), case.seed)
    return Plan.from_bytes(plan.to_bytes()), weights


def copy_state_dict(module):
    return {name: tensor.numpy().astype(np.float64) for name, tensor in module.state_dict().items()}


class TanhRounding(TorchDispatchMode):
    """Rounds the last bit of each tanh away from zero.

    Near saturation that bit decides whether the gradient is zero, and Adam scales such a gradient up.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.tanh, torch.ops.aten.tanh_):
            result.copy_(result.nextafter(result.sign()))
        return result


def train_in_torch(case, x, y, perturbation_seed=None):
    """Train the module of `case` on `x` and `y` in plain torch, and return its state dict.

    To show the effect of rounding, a `perturbation_seed` of 0 trains in float64, and any other changes the
    last bits of the inputs and the parameters. The last seed also changes the last bit of each tanh.
    """
    module = case.build_module()
    settings = case.training
    rng = np.random.default_rng(case.seed)
    for layer in module.modules():
        if isinstance(layer, nn.Embedding):
            layer.sparse = False  # torch's Adam and weight decay reject sparse gradients.
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    if perturbation_seed == 0:
        module = module.double()
        x = x.double()
        y = y.double() if y.is_floating_point() else y
    elif perturbation_seed:
        torch.manual_seed(perturbation_seed)
        x = x * (1 + 3e-7 * torch.randn_like(x))
        for parameter in module.parameters():
            parameter.data.mul_(1 + 3e-7 * torch.randn_like(parameter))
    options = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
    if settings.optimizer == "adam":
        optimizer = torch.optim.Adam(module.parameters(), **options)
    else:
        optimizer = torch.optim.SGD(module.parameters(), momentum=settings.momentum, **options)

    def apply_dropout(values, probability, training, inplace):
        """Apply dropout with the random numbers that fedge draws."""
        if not training or not probability:
            return values
        mask = torch.from_numpy(rng.random(values.shape, np.float32)) < 1 - probability
        return values * mask / (1 - probability)

    case.set_training_mode(module)
    batch_size = settings.batch_size or len(x)
    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.nn.functional.dropout", apply_dropout))
        if perturbation_seed == LAST_PERTURBATION_SEED:
            stack.enter_context(torch.backends.mkldnn.flags(enabled=False))  # Its LSTM bypasses aten.tanh.
            stack.enter_context(TanhRounding())
        for _ in range(settings.epochs):
            order = rng.permutation(len(x)) if batch_size < len(x) else np.arange(len(x))
            for rows in torch.from_numpy(order).split(batch_size):
                optimizer.zero_grad()
                case.compute_loss(module(x[rows]), y[rows]).backward()
                optimizer.step()
    return copy_state_dict(module)


def compare_training(case, plan, weights):
    """Assert that fedge and torch train alike. Return fedge's weights, or None if torch diverges."""
    x, y = case.draw_examples(case.example_count, 0)
    initial = copy_state_dict(case.build_module())
    expected = train_in_torch(case, x, y)
    if not all((np.abs(values) < 1e4).all() for values in expected.values()):
        return None
    trainer = make_trainer(plan, case.build_module() if case.uses_module_trainer else None)
    rng = np.random.default_rng(case.seed)
    weights = train_model(
        trainer, weights, *plan.convert_examples(x, y, "examples"), case.training, rng
    ).weights
    actual = plan.build_state_dict(weights)
    # The tolerance grows with the largest effect that rounding has had on torch's own result.
    rounding_errors = dict.fromkeys(expected, 0.0)
    for perturbation_seed in range(LAST_PERTURBATION_SEED + 2):
        errors = {}
        for name, values in expected.items():
            error = norm(actual[name] - values)
            change = norm(values - initial[name])
            tolerance = RELATIVE_TOLERANCE * change + 3e-7 * norm(values) + 1e-9 + 4 * rounding_errors[name]
            if not error <= tolerance:  # The negated comparison also rejects NaN.
                errors[name] = (error, change)
        if not errors:
            return weights
        for name, values in train_in_torch(case, x, y, perturbation_seed).items():
            rounding_errors[name] = max(rounding_errors[name], norm(values - expected[name]))
    raise AssertionError(f"trained tensors differ, as (error, change in torch): {errors}")


def compare_predictions(case, plan, weights):
    """Assert that the exported model matches torch, and that the metrics match scikit-learn's."""
    x, y = case.draw_examples(EVALUATION_EXAMPLE_COUNT, 1)
    module = case.build_module().eval().requires_grad_(False)
    module.load_state_dict(
        {key: torch.from_numpy(value) for key, value in plan.build_state_dict(weights).items()}
    )
    output = module(torch.from_numpy(x))
    session = onnxruntime.InferenceSession(plan.export_onnx(weights))
    for batch_size in (1, len(x)):
        for actual, expected in zip(
            session.run(None, {"x": x[:batch_size]}), flatten_tensors(output), strict=True
        ):
            error = np.abs(actual.ravel() - expected[:batch_size].numpy().ravel())
            assert error.max() <= 2e-3 * expected.abs().max(), f"the export differs by {error.max()}"
    actual = evaluation.compute_metrics(
        plan, evaluation.compute_metric_sums(plan, weights, *plan.convert_examples(x, y, "examples"))
    )
    expected_loss = case.compute_loss(output, torch.from_numpy(y)).item()
    assert np.isclose(actual["loss"], expected_loss, rtol=1e-3), f"loss {actual['loss']}, not {expected_loss}"
    if not case.task.class_count:
        return
    logits = case.task.get_logits(output).double()
    labels = y.ravel()
    logits = (logits.logit() if case.task_name == "saturated" else logits).numpy()
    if logits.shape[1] == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    is_scored = labels != (0 if case.task_name == "ignored_class" else -1)
    accuracy = metrics.accuracy_score(labels[is_scored], logits.argmax(1)[is_scored])
    assert abs(actual["accuracy"] - accuracy) <= 1.01 / is_scored.sum(), f"{actual}, not accuracy {accuracy}"
    if case.task.class_count == 2:
        # Scores in one bin of the histogram are ties, so a bin's width bounds the AUC on both sides.
        scores = np.arcsinh(np.clip(logits[:, 1] - logits[:, 0], -64, 64))
        low, high = (metrics.roc_auc_score(labels, scores + shift * labels) for shift in (-0.01, 0.01))
        assert low - 1e-9 <= actual["auc"] <= high + 1e-9, f"{actual}, not auc in {low, high}"


def run_case(case):
    """Return "matched", "rejected" or "diverged" (in torch) for `case`. Raise on any other outcome."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        try:
            plan, weights = compile_case(case)
        except FedgeError as error:
            assert case.error_pattern and re.search(case.error_pattern, str(error)), f"rejected: {error}"
            return "rejected"
        assert not case.error_pattern, "compiled, but must be rejected"
        weights = compare_training(case, plan, weights)
        if weights is None:
            return "diverged"
        compare_predictions(case, plan, weights)
    return "matched"


def run_seeds(start, stop):
    """Run and print the case of each seed in `range(start, stop)`. Return whether any failed."""
    outcome_counts = Counter()
    for seed in range(start, stop):
        try:
            outcome = run_case(DifferentialCase(seed))
            details = ""
        except Exception as error:
            outcome = "FAILED"
            details = f"{DifferentialCase(seed)}: {error!r}"
        outcome_counts[outcome] += 1
        print(seed, outcome, details, flush=True)
    print(dict(outcome_counts))
    return outcome_counts["FAILED"] > 0


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(run_seeds(*map(int, sys.argv[1:])))
