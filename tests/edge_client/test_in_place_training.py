"""The paths that train and encode a large model in the trainer's weights, exercised with a small model."""

import dataclasses
import threading
from contextlib import contextmanager

import msgspec
import numpy as np
import pytest

from edge_client import residual, trainers
from edge_client.protocol.time_limit import TrainingTimeLimit
from edge_client.tasks import task_runner
from edge_client.tasks.task_runner import TaskCancelled, TaskRunner
from edge_client.trainers import factored
from edge_client.training.loop import compute_batch_gradient, train_model
from fedge import codecs, settings
from fedge.model import pages
from fedge.model.kernels import factoring
from fedge.model.plan import Plan
from fedge.protocol.messages import TaskResult
from fedge.storage import DirectoryDisk, unpack_arrays
from tests.helpers.live_fleet import DIGITS_PLAN, make_blobs
from tests.helpers.simulations import compute_max_difference, simulate_digits

EXACT_CODEC = {"compression": {"codec": "none"}}


@contextmanager
def lower_thresholds():
    """Treat every model as large, and fill each discarded buffer with NaN."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for module in trainers, task_runner:
            monkeypatch.setattr(module, "MIN_LARGE_MODEL_SIZE", 0)
        monkeypatch.setattr(factoring, "_MIN_FACTORED_SIZE", 200)
        monkeypatch.setattr(factoring, "_MIN_SIZE_RATIO", 0)
        monkeypatch.setattr(factored, "_BLOCK_SIZE", 300)
        monkeypatch.setattr(residual, "_BLOCK_SIZE", 512)
        for module in pages, factored, residual:
            monkeypatch.setattr(module, "discard_pages", lambda array: array.view(np.uint8).fill(255))
        yield


@pytest.mark.parametrize(
    "job",
    [
        EXACT_CODEC | {"training": {"optimizer": "adam", "learning_rate": 0.01, "weight_decay": 0.01}},
        EXACT_CODEC | {"training": {"momentum": 0.9, "fine_tune_epochs": 1}, "evaluation": {"holdout": 0.2}},
        {"algorithm": {"name": "scaffold"}},
        {"algorithm": {"name": "qfedavg"}},
    ],
)
def test_model_does_not_depend_on_the_size_thresholds(job):
    expected = simulate_digits(job, devices=2)
    with lower_thresholds():
        actual = simulate_digits(job, devices=2)
    assert compute_max_difference(actual.model, expected.model) == 0
    assert actual.metrics == expected.metrics


def test_partial_updates_with_a_warm_start_differ_only_by_rounding():
    job = EXACT_CODEC | {"round": {"deadline": 8}, "training": {"epochs": 4}}
    expected = simulate_digits(job, devices=2, speed=[1000, 10])
    assert all(record["partial"] for record in expected.rounds)
    with lower_thresholds():
        actual = simulate_digits(job, devices=2, speed=[1000, 10])
    assert compute_max_difference(actual.model, expected.model) < 1e-4


def decode_change(entry):
    """Return the sum of the update and the residual in the outbox `entry`, and the residual."""
    stored_residual = residual.take_residual(unpack_arrays(entry.algorithm_state))
    tensors = codecs.decode(msgspec.msgpack.decode(entry.update, type=TaskResult).payload)
    return np.concatenate([tensor.ravel() for tensor in tensors]) + stored_residual, stored_residual


def test_repeated_task_keeps_the_change_with_a_mapped_residual_of_one_block(monkeypatch, tmp_path):
    runners = []
    run_training = TaskRunner.run_training
    monkeypatch.setattr(TaskRunner, "run_training", lambda self: runners.append(self) or run_training(self))
    simulate_digits({"rounds": 24}, devices=2, threads=1)
    monkeypatch.undo()
    runner = runners[10]
    expected, expected_residual = decode_change(runner.run_training())
    assert np.linalg.norm(expected_residual) > 0.1 * np.linalg.norm(expected)

    disk = DirectoryDisk(tmp_path)
    disk.write("state", runner.work.algorithm_state)
    work = dataclasses.replace(runner.work, algorithm_state=disk.read("state"))
    cancel_event = threading.Event()

    def cancel_at_second_step(step_index, step_count):
        if step_index:
            cancel_event.set()

    time_limit = TrainingTimeLimit()
    time_limit.should_stop = cancel_at_second_step
    context = runner.job_context
    with lower_thresholds():
        context.release_trainer()
        assert context.trains_in_place
        cancelled_work = dataclasses.replace(work, time_limit=time_limit)
        with pytest.raises(TaskCancelled):
            TaskRunner(context, runner.dataset, cancelled_work, cancel_event).run_training()
        runner = TaskRunner(context, runner.dataset, work, threading.Event())
        actual, _ = decode_change(runner.run_training())
        exported_model = runner.export_model()
    # Each residual is rounded to eight bits.
    np.testing.assert_allclose(actual, expected, atol=np.abs(expected_residual).max() / 50)
    assert exported_model == context.plan.export_onnx(work.model.weights(), runner.examples.preprocessing)


def test_batch_of_zero_weight_does_not_apply_an_earlier_gradient():
    plan, weights = Plan.load(DIGITS_PLAN)
    plan = msgspec.structs.replace(plan, max_micro_batch_size=8, class_weights=(0.0,) + (1.0,) * 9)
    x, y = make_blobs(0, 32)
    rng = np.random.default_rng(0)
    with lower_thresholds():
        trainer = trainers.make_trainer(plan)
    assert len(trainer.gradient_spans) > 1
    trainer.weights[:] = weights
    compute_batch_gradient(trainer, x, y, np.arange(8), 1.0, rng, in_blocks=True)
    result = train_model(trainer, weights, x, np.zeros_like(y), settings.Training(), rng)
    np.testing.assert_array_equal(result.weights, weights)
