"""Whole jobs on a frozen backbone: cached features, the separate download, and scarce memory."""

import msgspec
import numpy as np
import pytest

from broker_server import simulate
from edge_client.failures import CodedError
from edge_client.local_training import LocalModel
from edge_client.tasks.job_context import DeviceConfig, JobContext
from edge_client.tasks.update_checks import LossProbe, StartWeights, check_health
from edge_client.trainers import make_trainer
from edge_client.training.loop import train_model
from fedge import settings
from fedge.data.model_inputs import Batch
from fedge.features.extractor import FeatureExtractor
from fedge.job import Job
from fedge.protocol.reasons import ReasonCode
from fedge.protocol.update_report import Health
from tests.helpers.frozen_models import build_classifier, compile_classifier, make_images, train_in_torch
from tests.helpers.live_fleet import LiveFleet
from tests.helpers.simulations import compute_max_difference

WIDTH = 96  # The frozen weights are then large enough for a separate blob.


@pytest.fixture(scope="module")
def compiled():
    return compile_classifier(build_classifier(width=WIDTH))


def save_model(path, plan, weights):
    plan.save(path, weights)
    return {"source": str(path)}


def test_a_simulation_computes_each_example_once_with_the_same_result(compiled, tmp_path, monkeypatch):
    plan, weights = compiled
    np.savez(tmp_path / "test.npz", **dict(zip("xy", make_images(9), strict=True)))
    calls = []
    iterate_features = FeatureExtractor.iterate_features
    monkeypatch.setattr(
        FeatureExtractor, "iterate_features", lambda *args: calls.extend(args[2]) or iterate_features(*args)
    )
    results = []
    for variant in (plan, msgspec.structs.replace(plan, frozen_prefix=msgspec.UNSET)):
        job = {
            "rounds": 3,
            "model": save_model(tmp_path / "model.plan", variant, weights),
            "training": {"batch_size": 4},
            "compression": {"codec": "none"},
            "evaluation": {"data": str(tmp_path / "test.npz"), "holdout": 0.25},
        }
        results.append(simulate(job, data=[make_images(seed) for seed in range(3)]))
    assert len(calls) == 4 * 12
    assert compute_max_difference(results[0].model, results[1].model) < 1e-4
    assert compute_max_difference(results[0].model, plan.build_state_dict(weights)) > 1e-2


def test_dp_sgd_on_features_matches_the_whole_graph(compiled, monkeypatch):
    plan, weights = compiled
    monkeypatch.setattr("fedge._core.add_noise", lambda *_: None)
    training = settings.Training(epochs=2, batch_size=0)
    with_prefix, without_prefix = (
        LocalModel(variant).train_with_dp_sgd(weights, *make_images(0), training, 1, 1e-5, clip=0.5)
        for variant in (plan, msgspec.structs.replace(plan, frozen_prefix=msgspec.UNSET))
    )
    assert np.abs(with_prefix - without_prefix).max() < 1e-5 < 1e-3 < np.abs(with_prefix - weights).max()


def test_a_device_shrinks_its_micro_batches_before_it_declines(tmp_path):
    module = build_classifier()
    module[0][0].requires_grad_(True)
    plan, weights = compile_classifier(module)
    job = Job.load(
        {"model": save_model(tmp_path / "model.plan", plan, weights), "training": {"batch_size": 64}}
    )

    def create_context(available_bytes):
        job_blob = msgspec.msgpack.encode(job.make_client_config(b""))
        return JobContext(
            job_blob, plan.to_bytes(), DeviceConfig(get_available_memory=lambda: available_bytes)
        )

    context = create_context(plan.estimate_memory(5))
    assert 1 < context.trainer.plan.micro_batch_size <= 5
    x, y = make_images(0, 64)
    examples = context.extractor.wrap_examples(Batch(x, y))
    result = train_model(context.trainer, weights, *examples, job.training, np.random.default_rng(0))
    expected = train_in_torch(module, x, y, 1, job.training.learning_rate)
    assert compute_max_difference(plan.build_state_dict(result.weights), expected) < 1e-5
    with pytest.raises(CodedError) as error:
        create_context(plan.estimate_memory(1) - 1).check_trainer()
    assert error.value.code == ReasonCode.OUT_OF_MEMORY


def test_a_large_model_is_probed_on_few_examples_unless_it_seems_to_diverge(compiled):
    plan, weights = compiled
    extractor = FeatureExtractor(plan)
    trainer = make_trainer(msgspec.structs.replace(extractor.head_plan, example_bytes=2**23))
    batch_sizes = []
    backward = trainer.backward
    trainer.backward = lambda x, *arguments: batch_sizes.append(len(x)) or backward(x, *arguments)
    probe = LossProbe(trainer, extractor.wrap_examples(Batch(*make_images(0, 64))), 32, seed=0)
    start = StartWeights.from_vector(plan.layout, weights)
    assert check_health(probe, plan.layout, start, -weights, 1.0) != Health.DIVERGED
    assert sum(batch_sizes) == 2 * 8
    assert check_health(probe, plan.layout, start, 1e4 * weights, 1.0) == Health.DIVERGED
    assert sum(batch_sizes) == 2 * 8 + 2 * 8 + 2 * 64


def list_cache_files(directory):
    return [*directory.glob("pi/*/frozen-*"), *directory.glob("pi/*/features-*")]


def test_a_device_checks_its_data_first_and_keeps_weights_and_features_across_jobs(compiled, tmp_path):
    x, y = make_images(0)
    with LiveFleet(tmp_path) as fleet:
        options = {"rounds": 2, "round": {"min_devices": 1}, "compression": {"codec": "none"}}
        fleet.write_job(model=save_model(tmp_path / "first.plan", *compiled), **options)
        server = fleet.start_server()
        fleet.invite_devices("pi")
        fleet.write_data("pi", x, y + 3)
        assert "is not one of the model's classes" in fleet.start_device("pi").assert_exit_code(2)
        assert not list(tmp_path.glob("pi/*/frozen-*"))

        fleet.write_data("pi", x, y)
        fleet.start_device("pi").assert_exit_code()
        server.assert_exit_code()
        paths = list_cache_files(tmp_path)
        assert [path.stat().st_mode & 0o777 for path in paths] == [0o600, 0o600]
        write_times = [path.stat().st_mtime_ns for path in paths]

        module = build_classifier(width=WIDTH, class_count=5)
        model = save_model(tmp_path / "second.plan", *compile_classifier(module))
        fleet.write_job(name="second", model=model, **options)
        server = fleet.start_server()
        fleet.start_device("pi").assert_exit_code()
        server.assert_exit_code()
        assert [path.stat().st_mtime_ns for path in list_cache_files(tmp_path)] == write_times
        assert compute_max_difference(fleet.read_model(), train_in_torch(module, x, y, 2, 0.1)) < 1e-3
