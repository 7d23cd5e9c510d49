"""Tests of the compiler's use of memory and time: placeholders, the cache, and work that it skips."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from broker_server import compiler, simulate
from broker_server.compiler import compile_model, module_analysis, module_state, plan_cache, verification
from broker_server.compiler.recording import GraphRecorder
from broker_server.compiler.tracer import Tracer
from fedge.errors import FedgeError
from fedge.settings import Model
from tests.helpers import models
from tests.helpers.compiled_models import compile_zoo_model
from tests.helpers.simulations import run_export

MODEL_SOURCE = """
import os
import torch
import threshold


class Net(torch.nn.Sequential):
    max_batch_size = 1000

    @torch.compiler.disable  # As in transformers. This stores the function's address in an attribute.
    def generate(self):
        pass

    def forward(self, x):
        x = x * float(os.getenv("INPUT_GAIN", "1"))
        return super().forward(x if len(x) < self.max_batch_size and threshold.accepts(len(x)) else -x)


def build():
    net = Net(torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 2))
    net.max_batch_size = int(os.getenv("MAX_BATCH_SIZE", "1000"))
    return net
"""


@pytest.fixture
def compile_source(tmp_path, monkeypatch):
    """Return a function that compiles `MODEL_SOURCE` with a cache, and also returns whether it verified."""
    (tmp_path / "model.py").write_text(MODEL_SOURCE)
    (tmp_path / "threshold.py").write_text("def accepts(size):\n    return size < 1000\n")
    monkeypatch.setenv(plan_cache.DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(plan_cache, "MIN_COMPILE_SECONDS", 0)
    verified_graphs = []
    verify_graph = verification.verify_graph
    monkeypatch.setattr(
        verification, "verify_graph", lambda *args: verified_graphs.append(verify_graph(*args))
    )

    def compile_source(seed=0, **model_settings):
        verified_graphs.clear()
        plan, weights = compile_model(Model(source="model.py:build", **model_settings), tmp_path, seed)
        return plan.to_bytes() + weights.tobytes(), bool(verified_graphs)

    yield compile_source
    sys.modules.pop("threshold", None)


def test_cache_returns_the_same_plan_until_anything_changes(compile_source, tmp_path, monkeypatch):
    content, _ = compile_source()
    assert compile_source() == (content, False)
    assert compile_source(seed=1)[1]
    assert compile_source(loss="mse")[1]
    with monkeypatch.context() as patch:
        patch.setenv("INPUT_GAIN", "2")
        assert compile_source()[0] != content

    # Neither change affects a traced batch size, but each makes the plan wrong for a larger one.
    with monkeypatch.context() as patch, pytest.raises(FedgeError, match="plan and torch differ"):
        patch.setenv("MAX_BATCH_SIZE", "10")
        compile_source()
    (tmp_path / "threshold.py").write_text("def accepts(size):\n    return size < 10\n")
    del sys.modules["threshold"]
    with pytest.raises(FedgeError, match="plan and torch differ"):
        compile_source()


def test_cache_is_bounded_and_ignores_damaged_files(compile_source, tmp_path, monkeypatch):
    content, _ = compile_source()
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert compile_source() == (content, True)
    monkeypatch.setattr(plan_cache, "MAX_CACHE_BYTES", 1.5 * path.stat().st_size)
    compile_source(seed=1)
    assert [entry != path for entry in path.parent.iterdir()] == [True]
    monkeypatch.setenv(plan_cache.DIRECTORY_VARIABLE, str(tmp_path / "model.py"))
    assert compile_source() == (content, True)


def test_placeholders_give_the_same_plan_as_real_activations(monkeypatch):
    module, plan, _ = compile_zoo_model("sensors")
    monkeypatch.setattr(module_analysis, "_MAX_ACTIVATION_BYTES", 1)
    actual_plan, _ = compile_model(Model(**models.ZOO["sensors"][1]), Path(), 0, module)
    assert actual_plan.to_bytes() == plan.to_bytes()


def test_placeholders_take_no_memory():
    process = psutil.Process()
    tracer = Tracer(is_training=True, uses_placeholders=True)
    x = torch.ones(2**13, 1)
    tracer.add_input(x, "x")
    with tracer:
        (x[:2] @ x[:2].T).relu_()  # The first use of a meta kernel imports modules.
        initial_bytes = process.memory_info().rss
        product = torch.dropout((x @ x.T).relu_(), 0.5, True)
    assert product.nbytes == 2**28
    assert process.memory_info().rss - initial_bytes < 2**26


def test_uncompiled_model_is_traced_only_for_export(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text("import torch\n\ndef build():\n    return torch.nn.Linear(4, 2)\n")
    job_path = tmp_path / "job.toml"
    job_path.write_text('rounds = 1\n[model]\nsource = "model.py:build"\ncompile = false\n')
    x = np.eye(4, dtype=np.float32)
    with monkeypatch.context() as patch:
        patch.delattr(GraphRecorder, "trace_gradient")
        patch.delattr(GraphRecorder, "trace_predictions")
        result = simulate(job_path, data=[(x, [0, 1, 1, 0])], trainer=nn.Linear(4, 2), out=tmp_path / "run")
    arguments = [tmp_path / "run", "--out", tmp_path / "model.onnx"]
    with pytest.raises(FedgeError, match="--job"):
        run_export(*arguments)
    run_export(*arguments, "--job", job_path)
    expected = x @ result.model["weight"].T + result.model["bias"]
    np.testing.assert_allclose(models.run_exported_model(tmp_path / "model.onnx", x=x), expected, atol=1e-6)


def test_too_many_trained_weights_are_rejected_before_tracing(monkeypatch):
    monkeypatch.setattr(module_state, "MAX_WEIGHT_COUNT", 10)
    module = nn.Linear(4, 2)
    module.unused = nn.Parameter(torch.zeros(50))
    assert compile_model(Model(), Path(), 0, module)[0].layout.size == 10
    monkeypatch.delattr(compiler, "GraphRecorder")
    with pytest.raises(FedgeError, match="15 weights to train"):
        compile_model(Model(), Path(), 0, nn.Linear(4, 3))
