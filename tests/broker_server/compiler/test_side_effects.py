"""Side effects of a module or its loss that the differential test does not generate."""

import functools
import gc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from broker_server.compiler import compile_model
from fedge.errors import FedgeError
from fedge.settings import Model
from tests.helpers import models
from tests.helpers.differential_models import WIDTH, FunctionLayer

MODEL_SOURCE = """
import itertools, torch
step_counter = itertools.count()
def build(): return torch.nn.Linear(4, 3)
def build_clipped():
    layer = build()
    layer.weight.register_hook(lambda gradient: gradient.clamp(-5, 5))
    return layer
def compute_annealed_loss(output, target):
    return torch.nn.functional.cross_entropy(output, target) * (1 + next(step_counter) // 1000)
"""


def compile_function(function, compile=True, **attributes):
    """Compile a `FunctionLayer` of `function`. Return the module, its plan and its weights."""
    module = FunctionLayer(function, **attributes)
    return module, *compile_model(
        Model(input_shape=(WIDTH,), compile=compile), Path(), 0, module, needs_predictions=True
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Model("model.py:build_clipped"), 'clips the gradient of "weight"'),
        (Model("model.py:build", loss="model.py:compute_annealed_loss"), "iterator.*model.py, line 10"),
    ],
)
def test_clipping_hook_and_stateful_loss_are_rejected(tmp_path, model, message):
    (tmp_path / "model.py").write_text(MODEL_SOURCE)
    with pytest.raises(FedgeError, match=message):
        compile_model(model, tmp_path, 0)


def test_branch_on_a_large_batch_is_rejected():
    with pytest.raises(FedgeError, match="batch of 300"):
        compile_function(lambda self, x: self.linear(x) * (2 if len(x) > 100 else 1))


def test_reseeding_is_rejected():
    def add_fixed_noise(self, x):
        return self.linear(x) + torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))

    with pytest.raises(FedgeError, match="manual_seed"):
        compile_function(add_fixed_noise)


def test_recurrent_state_in_an_attribute_is_rejected():
    def carry_state(self, x):
        output = self.linear(x) + 1e-9 * self.state
        self.state = output.detach().mean(0)
        return output

    with pytest.raises(FedgeError, match='attribute "state"'):
        compile_function(carry_state, state=torch.zeros(WIDTH))


def test_finalizer_of_unrelated_garbage_is_not_model_state():
    finalized = []

    class Garbage:
        def __del__(self):
            finalized.append(True)

    def allocate_garbage(self, x):
        garbage = Garbage.__new__(Garbage)
        garbage.cycle = garbage
        del garbage
        return self.linear(x) + len([[] for _ in range(2000)])

    compile_function(allocate_garbage)
    assert finalized and gc.isenabled()


def test_memoized_constant_compiles():
    get_mask = functools.cache(lambda size: torch.arange(size) % 2)
    module, plan, weights = compile_function(lambda self, x: self.linear(x) * get_mask(WIDTH))
    x = torch.randn(4, WIDTH)
    np.testing.assert_allclose(
        models.run_exported_model(plan.export_onnx(weights), x=x.numpy()), module(x).data, atol=1e-6
    )


def test_uncompiled_model_exports_its_max_norm_constraint():
    def constrain_weight(self, x):
        self.linear.weight.data = torch.renorm(self.linear.weight.data, 2, 0, 0.1)
        return self.linear(x)

    module, plan, weights = compile_function(constrain_weight, compile=False)
    x = torch.randn(4, WIDTH)
    np.testing.assert_allclose(
        models.run_exported_model(plan.export_onnx(weights), x=x.numpy()), module(x).data, atol=1e-6
    )


@pytest.mark.parametrize("compile", [True, False])
def test_subclass_of_a_keras_layer_is_rejected(compile):
    keras_layer = type("Layer", (nn.Linear,), {"__module__": "keras.src.layers.layer"})
    module = nn.Sequential(type("Dense", (keras_layer,), {})(4, 3))
    with pytest.raises(FedgeError, match='"0" is a Keras layer'):
        compile_model(Model(compile=compile), Path(), 0, module, needs_predictions=True)


def test_running_mean_is_trained_even_if_the_probe_batch_leaves_it_at_zero():
    module = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.BatchNorm1d(3))
    nn.init.constant_(module[0].bias, -10)
    plan, _ = compile_model(Model(), Path(), 0, module)
    assert "2.running_mean" in [tensor.name for tensor in plan.layout.tensors]
