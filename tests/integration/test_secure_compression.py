"""Compression under secure aggregation, in complete jobs and across faults."""

import math
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch

from broker_server import simulate
from broker_server.aggregation.sketch_planner import SketchPlanner
from edge_client.privacy.fingerprints import compute_fingerprint
from edge_client.privacy.policy import Policy
from edge_client.privacy.secure_sum import join_secure_sum
from edge_client.protocol.work_items import WorkItem, build_result
from edge_client.residual import take_residual
from edge_client.tasks import secure_aggregation
from edge_client.tasks.job_context import DeviceConfig
from edge_client.tasks.secure_compression import compress_addend
from fedge import _core
from fedge.job import Job
from fedge.model.layout import Layout, TensorInfo
from fedge.model.plan import Plan
from fedge.privacy import noise
from fedge.privacy.secure_aggregation import encoding
from fedge.privacy.secure_aggregation.client import CohortMember
from fedge.privacy.secure_aggregation.cohort import Cohort
from fedge.protocol.messages import SECURE_AGGREGATION_PHASES
from fedge.seeds import derive_seed
from fedge.storage import unpack_arrays
from tests.broker_server.aggregation.test_secure_rounds import SecureDevice, SecureSimulation
from tests.helpers.simulations import save_plan

SHAPE = (80, 160)
SIZE = math.prod(SHAPE)
SECURE = {"secure_aggregation": True}
DEVICE_LEVEL = SECURE | {"unit": "device", "epsilon": 1, "clip": 0.5}


@pytest.fixture(scope="module")
def linear_model(tmp_path_factory):
    module = torch.nn.Linear(*SHAPE[::-1], bias=False)
    torch.nn.init.zeros_(module.weight)
    return save_plan(tmp_path_factory.mktemp("plan"), module, input_shape=SHAPE[1:], loss="mse")


def simulate_regression(model, rank, **job):
    """Simulate three devices whose labels are a noisy linear function of `rank`."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(SHAPE[1], rank)) @ rng.normal(size=(rank, SHAPE[0])) / math.sqrt(160 * rank)
    x = rng.standard_normal((4, 400, SHAPE[1]), np.float32)
    y = (x @ weights + rng.normal(0, 0.1, (4, 400, SHAPE[0]))).astype(np.float32)
    *data, test = zip(x, y, strict=True)
    return simulate({"model": model, "training": {"learning_rate": 4}} | job, data=data, test=test)


def get_uplink_bits(result):
    return [8 * metrics["bytes_up"] / metrics["devices"] / SIZE for metrics in result.metrics]


@pytest.mark.parametrize("rank", [2, 80])
def test_sketch_matches_float32_and_becomes_dense_if_updates_have_full_rank(linear_model, rank):
    expected = simulate_regression(linear_model, rank, rounds=12, compression={"codec": "none"})
    result = simulate_regression(linear_model, rank, rounds=12, privacy=SECURE)
    assert result.metrics[-1]["loss"] < 1.03 * expected.metrics[-1]["loss"]
    bits = get_uplink_bits(result)
    assert bits[1] < 4
    assert bits[5] > 16 if rank == 80 else bits[5] < 5


@pytest.mark.parametrize(
    ("job", "participation_rate"),
    [
        ({"compression": {"codec": "none"}}, 1),
        ({"rounds": 4}, 1),
        ({"training": {"optimizer": "adam"}}, 1),
        ({"time_limit": 60}, 1),
        ({}, 0.04),
        ({"privacy": SECURE | {"unit": "example", "epsilon": 1}}, 1),
        ({"privacy": DEVICE_LEVEL}, 1),
    ],
)
def test_sum_is_dense_where_a_residual_would_be_lost_or_useless(job, participation_rate):
    layout = Layout([TensorInfo("w", SHAPE)])
    default = {"rounds": 100, "privacy": SECURE}
    assert SketchPlanner(Job.load(default), layout).plan_round({}, 1, 1).bases
    assert not SketchPlanner(Job.load(default | job), layout).plan_round({}, 1, participation_rate).bases


@pytest.mark.parametrize("noise_kind", ["distributed", "central"])
def test_projected_sum_has_the_noise_of_the_dense_sum(linear_model, noise_kind):
    job = {"rounds": 1, "privacy": DEVICE_LEVEL | {"noise": noise_kind}}
    result = simulate_regression(linear_model, 2, **job)
    expected_stddev = noise.compute_noise_stddev(Job.load(job).resolved_privacy) / 3
    assert result.model["weight"].std() == pytest.approx(expected_stddev, rel=0.06)
    assert get_uplink_bits(result)[0] < 8


@pytest.mark.parametrize("noise_kind", ["distributed", "central"])
def test_projected_sum_is_the_dense_sum_on_average(linear_model, noise_kind, monkeypatch):
    # The projection is sized for the usual noise, but almost none is added.
    monkeypatch.setattr(encoding, "compute_sample_count", lambda *_: 4096)
    monkeypatch.setattr(noise, "compute_noise_multiplier", lambda _: 1e-6)
    monkeypatch.setattr("edge_client.privacy.budget_accounting.epsilon", lambda *_: 1.0)
    job = {"rounds": 1, "privacy": DEVICE_LEVEL | {"noise": noise_kind}}
    dense = simulate_regression(linear_model, 2, compression={"codec": "none"}, **job).model["weight"]
    projected = simulate_regression(linear_model, 2, **job).model["weight"]
    assert np.vdot(projected, dense) / np.vdot(dense, dense) == pytest.approx(1, abs=0.12)


def compress_for_cohort(job, cohort, parameters, policy=None):
    job = Job.load(job)
    context = SimpleNamespace(
        job_config=job.make_client_config(b""),
        algorithm=job.make_algorithm(),
        device_config=DeviceConfig(policy=policy or Policy()),
    )
    member = CohortMember(b"task", 0, job.resolved_privacy, b"", cohort=cohort)
    addend = encoding.Addend(b"", 1, parameters.tobytes())
    addend, _ = compress_addend(context, member, addend, WorkItem(None, "d", {}))
    return np.frombuffer(addend.parameters, np.float32)


@pytest.mark.parametrize("sample_count", [1, 100, 4096])
def test_projection_is_clipped_even_if_it_is_aligned_with_the_update(sample_count):
    job = {"privacy": DEVICE_LEVEL}
    cohort = Cohort([], 1.0, sample_count=sample_count)
    projection = encoding.build_projection(cohort, Job.load(job).resolved_privacy, b"task", SIZE)
    update = noise.clip_update(projection.expand(np.ones(sample_count, np.float32)), 0.5)
    assert np.linalg.norm(projection.project(update)) > 0.8
    assert 0.499 < np.linalg.norm(compress_for_cohort(job, cohort, update).astype(float)) <= 0.5


@pytest.mark.parametrize(
    ("job", "compression", "message"),
    [
        ({"privacy": DEVICE_LEVEL}, {"bases_digest": _core.compute_digest(b"")}, "needs a residual"),
        ({"privacy": SECURE}, {"bases_digest": bytes(32)}, "bases differ"),
        ({"privacy": SECURE}, {"sample_count": 5}, "does not allow a projection"),
        ({"privacy": DEVICE_LEVEL}, {"sample_count": SIZE + 1}, "does not allow a projection"),
        ({"privacy": SECURE, "compression": {"codec": "none"}}, {"bases_digest": bytes(32)}, "codec"),
    ],
)
def test_device_refuses_a_compression_that_its_job_does_not_allow(job, compression, message):
    with pytest.raises(ValueError, match=message):
        compress_for_cohort(job, Cohort([], 1.0, **compression), np.zeros(SIZE, np.float32))


def test_device_with_pinned_peers_refuses_a_sketch():
    with pytest.raises(ValueError, match="needs a residual"):
        compress_for_cohort(
            {"privacy": SECURE},
            Cohort([], 1.0, bytes(32)),
            np.zeros(SIZE, np.float32),
            Policy(peers=("0" * 32,)),
        )


class SketchingDevice(SecureDevice):
    policy = Policy()

    def execute_work(self, work):
        simulation = self.world
        job = simulation.job
        if work.task.kind in SECURE_AGGREGATION_PHASES:
            job_context = SimpleNamespace(
                device_config=DeviceConfig(policy=self.policy),
                job_config=job.make_client_config(b""),
                algorithm=job.make_algorithm(),
                plan=simulation.plan,
            )
            entry = secure_aggregation.handle_phase(job_context, work)
        elif work.task.kind == "train":
            change = simulation.make_update(self.name, work.task.round) + self.read_residual()
            keys, files = join_secure_sum(work, job.privacy, np.zeros(0), self.example_count, change)
            entry = build_result(work.task, keys, files=files)
        else:
            return super().execute_work(work)
        simulation.record_update(entry.update, work.task.stage)
        return entry

    def read_residual(self):
        residual = take_residual(unpack_arrays(self.machine.store.read_algorithm_state(self.world.run.id)))
        return 0 if residual is None else residual


class SketchingSimulation(SecureSimulation):
    device_class = SketchingDevice

    def __init__(self, device_count, **options):
        super().__init__(device_count, rounds=20, size=SIZE, **options)
        fields = {name: getattr(self.plan, name) for name in Plan.__struct_fields__}
        self.plan = Plan(**fields | {"tensors": (TensorInfo("w", SHAPE),)})

    def make_update(self, name, stage):
        rng = np.random.default_rng(derive_seed(name))
        return np.outer(rng.normal(0, 0.1, SHAPE[0]), rng.normal(0, 0.1, SHAPE[1])).astype(np.float32).ravel()


@pytest.mark.parametrize("phase", ["share", "mask", "confirm"])
@pytest.mark.parametrize("delay_seconds", [0, 0.065, 0.095, 0.105])
def test_model_and_residuals_hold_every_update_once_after_a_restart(phase, delay_seconds):
    simulation = SketchingSimulation(3)
    simulation.run_until_stage(phase, 2)
    session = msgspec.msgpack.encode(simulation.run.secure_session)
    assert simulation.run.secure_session.bases
    assert msgspec.msgpack.encode(simulation.run.state_store.read_secure_session()) == session
    simulation.run_for(delay_seconds)
    simulation.kill_server(20)
    devices = simulation.devices.values()
    for device in devices:
        device.kill(20)
    simulation.run_until_stage("train", 3)
    weights = [device.example_count for device in devices]
    expected = 2 * np.average([simulation.make_update(device.name, 0) for device in devices], 0, weights)
    residual = np.average([device.read_residual() for device in devices], 0, weights)
    error = simulation.get_unrounded_model() + residual - expected
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(expected)


def test_member_with_pinned_peers_gets_a_dense_sum_which_empties_all_residuals():
    simulation = SketchingSimulation(3)
    simulation.run_until_stage("train", 2)
    devices = list(simulation.devices.values())
    assert all(device.read_residual().any() for device in devices)
    keys = [_core.get_signing_public_key(device.machine.store.identity.signing_secret) for device in devices]
    devices[0].policy = Policy(peers=tuple(map(compute_fingerprint, keys)))
    simulation.run_until_stage("train", 3)
    assert [device.read_residual() for device in devices] == [0, 0, 0]
    weights = [device.example_count for device in devices]
    expected = 2 * np.average([simulation.make_update(device.name, 0) for device in devices], 0, weights)
    assert np.linalg.norm(simulation.get_unrounded_model() - expected) < 0.02 * np.linalg.norm(expected)


def test_residual_is_unchanged_if_the_masked_input_is_not_accepted():
    simulation = SketchingSimulation(4, round={"deadline": 30})
    simulation.run_until_stage("mask", 2)
    device = simulation.devices["d1"]
    residual = device.read_residual()
    simulation.is_blocked = lambda topic, _: topic.endswith("/d1") and bool(device.machine.store.outbox)
    simulation.run_until_stage("confirm", 2)
    assert device.machine.store.outbox.algorithm_state
    simulation.is_blocked = lambda *_: False
    simulation.run_until(lambda: not device.machine.store.outbox)
    assert residual.any()
    assert np.array_equal(device.read_residual(), residual)
