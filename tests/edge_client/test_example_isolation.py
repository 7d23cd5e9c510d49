"""Under DP-SGD an example affects nothing but its own clipped gradient, and ε covers the job."""

import itertools
import math
import os
import subprocess
import sys
from collections import deque
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

from broker_server.compiler import compile_model
from edge_client.privacy import budget_accounting
from edge_client.privacy.policy import Policy
from edge_client.private_training.dp_sgd import split_sample, train_privately
from edge_client.private_training.gradient_clipping import ClippedSum
from edge_client.private_training.trainer_validation import check_example_independence, check_private_trainer
from edge_client.trainers import make_trainer
from fedge import codecs, evaluation
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.model.plan import Plan
from fedge.privacy import noise
from fedge.privacy.accounting import Release
from fedge.settings import Model
from tests.helpers.live_fleet import DIGITS_PLAN, make_blobs

PRIVACY = {"unit": "example", "epsilon": 3}
global_total = 0.0


class StatefulModule(nn.Module):
    """Adds the sum of all earlier inputs to each input. `storage` selects where it keeps that sum."""

    class_total = 0.0

    def __init__(self, storage="none"):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.storage = storage
        self.frozen = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.register_buffer("transient", torch.zeros(()), persistent=False)
        self.nested = {"history": deque()}
        self.array = np.zeros(1)
        self.opaque = itertools.count()
        closure_total = 0.0

        def add_to_closure(value):
            nonlocal closure_total
            closure_total += value
            return closure_total

        self.add_to_closure = add_to_closure

    def accumulate_value(self, value):
        global global_total
        match self.storage:
            case "parameter":
                self.linear.bias.data.add_(value)
            case "rebound_parameter":
                self.linear.bias.data = self.linear.bias.data + value
            case "frozen":
                return self.frozen.data.add_(value).item()
            case "transient":
                self.transient = self.transient + value
                return self.transient.item()
            case "new_attribute":
                self.total = getattr(self, "total", 0) + value
                return self.total
            case "nested":
                self.nested["history"].append(value)
                return sum(self.nested["history"])
            case "array":
                self.array += value
                return self.array.item()
            case "closure":
                return self.add_to_closure(value)
            case "class":
                type(self).class_total += value
                return self.class_total
            case "global":
                global_total += value
                return global_total
            case "opaque":
                return next(self.opaque)
        return 0.0

    def forward(self, x):
        return self.linear(x if self.storage == "none" else x + self.accumulate_value(x.sum().item()))


@pytest.fixture(scope="module")
def stateless_plan():
    return compile_model(Model(input_shape=(4,)), Path(), 0, StatefulModule())


@pytest.mark.parametrize(
    "storage",
    [
        "parameter",
        "rebound_parameter",
        "frozen",
        "transient",
        "new_attribute",
        "nested",
        "array",
        "closure",
        "class",
        "global",
    ],
)
def test_canary_changes_only_its_own_clipped_gradient(stateless_plan, storage):
    plan, weights = stateless_plan
    trainer = make_trainer(plan, StatefulModule(storage))
    check_private_trainer(trainer)
    x = np.random.default_rng(0).standard_normal((21, 4), np.float32)
    y = np.arange(21) % 3
    x[0] = 100
    trainer.weights[:] = weights
    clipped_sum = ClippedSum(trainer, 0.1, 20)
    before, with_canary, after = (
        clipped_sum.compute_sum(x, y, np.arange(start, 21)).copy() for start in (1, 0, 1)
    )
    assert before.any() and np.linalg.norm(with_canary - before) <= 0.1001
    np.testing.assert_array_equal(before, after)
    np.testing.assert_array_equal(trainer.weights, weights)


def test_state_that_cannot_be_reset_is_rejected(stateless_plan):
    with pytest.raises(FedgeError, match="cannot reset"):
        check_private_trainer(make_trainer(stateless_plan[0], StatefulModule("opaque")))


def test_a_trainers_generator_is_reseeded_for_each_example(stateless_plan):
    draws = []

    class RandomTrainer:
        def __init__(self):
            self.rng = np.random.default_rng(0)
            self.record_draw = draws.append

        def gradients(self, state, x, y):
            value = self.rng.random()
            self.record_draw(value)
            return 0.0, {name: np.full_like(array, value) for name, array in state.items()}

    trainer = make_trainer(stateless_plan[0], RandomTrainer())
    check_private_trainer(trainer)
    x = np.zeros((1, 4), np.float32)
    y = np.zeros(1, int)
    totals = [ClippedSum(trainer, 1e3, 1).compute_sum(x, y, np.arange(1))[0] for _ in range(5)]
    assert len(set(totals)) == 5


LOSSES_SOURCE = """
import torch
import torch.nn.functional as F

def pairwise(output, y):
    scores = output[:, 0]
    return (F.softplus(scores[None] - scores[:, None]) * (y[:, None] > y[None])).mean()

def regularized(output, y):
    return F.cross_entropy(output, y) + (output - output.mean(0)).square().mean()

def root_mean(output, y):
    return F.cross_entropy(output, y).sqrt()

def summed(output, y):
    return F.cross_entropy(output, y, reduction="sum")

def padded(output, y):
    return F.cross_entropy(output.flatten(0, 1), y.flatten(), ignore_index=0)
"""


class CenterBatch(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize(
    ("loss", "layer", "is_valid"),
    [
        ("losses.py:pairwise", nn.Tanh(), False),
        ("losses.py:regularized", nn.Tanh(), False),
        ("losses.py:root_mean", nn.Tanh(), False),
        ("cross_entropy", CenterBatch(), False),
        ("losses.py:summed", nn.Dropout(0.5), True),
        ("losses.py:padded", nn.Dropout(0.5), True),
    ],
)
def test_only_losses_that_combine_examples_are_rejected(tmp_path, loss, layer, is_valid, is_compiled):
    (tmp_path / "losses.py").write_text(LOSSES_SOURCE)
    module = nn.Sequential(nn.Linear(4, 8), layer, nn.Linear(8, 3))
    model = Model(input_shape=(5, 4) if "padded" in loss else (4,), loss=loss, compile=is_compiled)
    plan, _ = compile_model(model, tmp_path, 0, module)
    trainer = None if is_compiled else make_trainer(plan, module)
    if is_valid:
        assert check_example_independence(plan, trainer) is None
    else:
        with pytest.raises(FedgeError, match="combines the examples of a batch"):
            check_example_independence(plan, trainer)


@pytest.mark.parametrize(("loss", "output_count"), [("cross_entropy", 2), ("binary_cross_entropy", 1)])
def test_clipping_preserves_class_weights(loss, output_count):
    model = Model(input_shape=(4,), loss=loss, class_weights=(1, 20))
    plan, _ = compile_model(model, Path(), 0, nn.Linear(4, output_count))
    clipped_sum = ClippedSum(make_trainer(plan), 1e-3, 4)
    x, y = plan.convert_examples(np.ones((2, 4)), [0, 1], "data")
    norms = [np.linalg.norm(clipped_sum.compute_sum(x, y, np.array([row]))) for row in (0, 1)]
    assert norms == pytest.approx([1e-3 / 20, 1e-3], rel=1e-3)


def train_device(example_counts):
    """Train one round per entry of `example_counts`. Return the test loss and the last round's charge."""
    job = Job.load({"rounds": len(example_counts), "privacy": PRIVACY, "training": {"learning_rate": 0.5}})
    plan, weights = Plan.load(DIGITS_PLAN)
    job_config = job.make_client_config(b"")
    files = {}
    trainer = make_trainer(plan)
    for count in example_counts:
        charge = budget_accounting.charge_round(job_config, Policy(), files, count, 0)
        files |= charge.record_files
        weights = train_privately(
            trainer, weights, *make_blobs(0, count), job.training, charge.schedule
        ).weights
    sums = evaluation.compute_metric_sums(plan, weights, *make_blobs(1, 500))
    return evaluation.compute_metrics(plan, sums)["loss"], charge


@pytest.mark.parametrize("example_counts", [[64] + [3200] * 7, [3200] * 4 + [64] * 4])
def test_training_converges_when_the_example_count_changes(example_counts):
    loss, charge = train_device(example_counts)
    assert loss < 0.4 * math.log(10) and 2.9 < charge.epsilon <= 3
    assert charge.example_count == pytest.approx(example_counts[-1], rel=0.1, abs=150)


def test_a_split_sample_contains_each_row_once():
    batches = split_sample(np.arange(10_000), 4)
    np.testing.assert_array_equal(np.sort(np.concatenate(batches)), np.arange(10_000))
    assert [len(batch) for batch in batches] == pytest.approx([2500] * 4, abs=300)


def test_a_record_without_recounts_continues_within_epsilon():
    job_config = Job.load({"rounds": 4, "privacy": PRIVACY}).make_client_config(b"")
    count_release = noise.get_count_release(job_config.privacy)
    multiplier = noise.calibrate(3, 1e-5, 0.032, 4 * 31, [count_release])
    record = {"unit": "example", "rounds": 1, "examples": 1000, "version": 1}
    record["releases"] = [count_release, Release(multiplier, 0.032, 31)]
    files = {f"{budget_accounting.BUDGET_FILE_PREFIX}-example": msgspec.json.encode(record)}
    for _ in range(3):
        charge = budget_accounting.charge_round(job_config, Policy(), files, 1000, 0)
        files |= charge.record_files
    assert len(files) == 1 and 2.9 < charge.epsilon <= 3


def test_overlapping_windows_are_rejected():
    with pytest.raises(FedgeError, match=r"Remove data\.stride"):
        Job.load({"data": {"window": 50, "stride": 49}, "privacy": PRIVACY})


@pytest.mark.parametrize("data", [{"window": 50}, {"window": 50, "stride": 60}])
def test_disjoint_windows_get_the_noise_for_a_replaced_gradient(data):
    job_config = Job.load({"data": data, "privacy": PRIVACY}).make_client_config(b"")
    charge = budget_accounting.charge_round(job_config, Policy(), {}, 500, 0)
    base_schedule = noise.plan_dp_sgd_steps(job_config.privacy, job_config.training, charge.example_count)
    assert charge.schedule.noise_multiplier == 2 * base_schedule.noise_multiplier


@pytest.mark.parametrize("codec", codecs.CODECS)
def test_payload_size_is_constant_under_central_noise(codec):
    job = {"privacy": {"unit": "device", "epsilon": 3, "noise": "central"}, "compression": {"codec": codec}}
    values = np.random.default_rng(0).standard_normal(5000, np.float32)
    updates = values, 0 * values, values**5, values * (values > 2)
    sent_codec = "int8" if codec == "auto" else codec
    if len({len(codecs.encode([update], sent_codec, 0)) for update in updates}) == 1:
        assert Job.load(job).scalar_codec == sent_codec
    else:
        with pytest.raises(FedgeError, match="size of a payload"):
            Job.load(job)


@pytest.mark.parametrize("package", ["fedge", "edge_client", "broker_server"])
def test_importing_a_package_disables_onnxruntime_telemetry(package):
    code = (
        f"import os, sys, {package}; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).split() == [b"1", b"False"]
