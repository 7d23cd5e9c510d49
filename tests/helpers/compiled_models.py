"""Compiles the models of `models.ZOO`, and compares a plan's gradients with torch's."""

import copy
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from broker_server.compiler import compile_model
from edge_client.trainers import make_trainer
from fedge.model.plan import Plan
from fedge.settings import Model
from tests.helpers import models


@functools.cache
def compile_zoo_model(name):
    """Return the module `name`, its plan after a serialization round trip, and its initial weights."""
    build_module, model_settings = models.ZOO[name]
    torch.manual_seed(1)
    module = build_module()
    plan, weights = compile_model(Model(**model_settings), Path(), 0, module)
    return module, Plan.from_bytes(plan.to_bytes()), weights


def sample_examples(plan, example_count):
    """Return `example_count` random inputs and labels that are valid for `plan`."""
    rng = np.random.default_rng(example_count)

    def sample_values(spec):
        shape = (example_count, *spec.shape)
        if spec.max_values is None:
            return rng.standard_normal(shape, np.float32)
        return rng.integers(0, spec.max_values.to_numpy() + 1, shape)

    x = sample_values(plan.x)
    y = None if plan.y is None else sample_values(plan.y)
    return plan.convert_examples(x, y, "examples")


def compute_torch_loss(name, output, x, y):
    """Return the loss of the model `name` for `output`, computed with torch's own loss functions."""
    _, model_settings = models.ZOO[name]
    target = torch.from_numpy(x if y is None else y)
    if model_settings.get("loss") == "mse":
        return F.mse_loss(output, target)
    if model_settings.get("loss") == "binary_cross_entropy":
        return F.binary_cross_entropy_with_logits(output[:, 0], target)
    class_weights = None
    if "class_weights" in model_settings:
        class_weights = torch.tensor(model_settings["class_weights"])
    return F.cross_entropy(output.flatten(0, -2), target.flatten(), class_weights)


def run_backward_pass(plan, weights, x, y):
    """Run the gradient graph of `plan` once. Return the loss, and the trainer that holds the gradient."""
    trainer = make_trainer(plan)
    trainer.weights[:] = weights
    return trainer.backward(x, y, 1.0, np.random.default_rng(0)), trainer


def assert_matches_autograd(plan, weights, module, compute_loss, x, y):
    """Assert that `plan` gives the loss, gradients and buffers of `compute_loss(module(x))`."""
    module = copy.deepcopy(module).train()
    loss, trainer = run_backward_pass(plan, weights, x, y)
    expected_loss = compute_loss(module(torch.from_numpy(x)))
    expected_loss.backward()
    assert loss == pytest.approx(expected_loss.item(), rel=1e-4)
    state = module.state_dict(keep_vars=True)
    for entry, span in zip(plan.layout.tensors, plan.layout.spans, strict=True):
        tensor = state[entry.name]
        if entry.kind == "buffer":
            np.testing.assert_allclose(trainer.weights[span], tensor.flatten(), rtol=1e-4, atol=1e-6)
        else:
            expected = torch.zeros(entry.size) if tensor.grad is None else tensor.grad.flatten()
            tolerance = 1e-4 * expected.abs().max().item() + 1e-6
            np.testing.assert_allclose(trainer.gradient[span], expected, atol=tolerance, err_msg=entry.name)
