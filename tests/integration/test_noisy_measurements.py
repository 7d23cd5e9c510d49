"""Tests of feature statistics and scores under differential privacy.

The noise has no seed, so each bound is at least five standard deviations wide.
"""

import itertools
import json
import math
from contextlib import closing

import msgspec
import numpy as np
import onnxruntime
import pytest
import torch
from sklearn import metrics as reference

from broker_server import simulate
from broker_server.aggregation.secure_aggregation import SecureAggregationSession
from broker_server.common.database import Database
from broker_server.coordinator.update_target import UpdateTarget
from broker_server.run.early_stopping import EarlyStopping
from broker_server.run.initialization import compile_job, read_run_model
from broker_server.run.run import Run
from broker_server.simulator import datasets
from broker_server.simulator.device_profiles import FleetConditions
from broker_server.simulator.event_loop import SimulationLoop
from broker_server.simulator.local_executor import LocalExecutor
from broker_server.simulator.measurement import simulate_measurement
from edge_client.privacy.noisy_sums import release_sums
from edge_client.privacy.policy import Policy
from edge_client.protocol.work_items import WorkItem
from edge_client.tasks import bounded_sums
from fedge import settings
from fedge.data import Examples, split_holdout
from fedge.data.model_inputs import Batch
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.metrics.selection import add_metrics
from fedge.model.plan import Plan
from fedge.privacy.measurement import columns, mechanism, scores
from fedge.privacy.measurement.mechanism import ColumnQuery, NoisySums, Query
from fedge.protocol.envelope import parse_message
from fedge.protocol.messages import Task, TaskResult
from fedge.protocol.reasons import ReasonCode
from fedge.protocol.sum_encoding import unpack_sums
from fedge.storage import MemoryDisk
from tests.broker_server.jobs.test_measurement import run_command
from tests.helpers.live_fleet import DIGITS_PLAN, format_toml, make_blobs
from tests.helpers.reference_privacy import compute_gaussian_epsilon
from tests.helpers.simulations import run_export, save_plan, simulate_digits

SECURE = {"secure_aggregation": True}
FEATURES = ["income", "age", "constant", "time"]
PLAN, WEIGHTS = Plan.load(DIGITS_PLAN)


def make_table(row_count):
    """Return columns of very different scales, and a label that depends on all that vary."""
    rng = np.random.default_rng(0)
    income = rng.lognormal(10.7, 0.5, row_count)
    x = np.column_stack(
        [
            income,
            rng.integers(18, 90, row_count),
            np.full(row_count, 7.25),
            rng.uniform(0, 9e4, row_count) + 1.7e9,
        ]
    )
    varying = x[:, [0, 1, 3]]
    return x, (((varying - varying.mean(axis=0)) / varying.std(axis=0)).sum(axis=1) > 0).astype(int)


@pytest.fixture(scope="module")
def table_job(tmp_path_factory):
    torch.manual_seed(0)
    model = save_plan(tmp_path_factory.mktemp("table"), torch.nn.Linear(4, 2), input_shape=(4,))
    data = {"features": FEATURES, "label": "y", "classes": [0, 1], "standardize": True}
    return {"rounds": 2, "model": model, "data": data, "training": {"learning_rate": 0.5}}


def write_table(path, x, y):
    np.savetxt(path, np.column_stack([x, y]), "%.12g", ",", header=",".join([*FEATURES, "y"]), comments="")
    return path


@pytest.mark.parametrize(
    ("privacy", "device_count"),
    [
        ({"unit": "example", "epsilon": 8}, 2),
        ({"unit": "device", "epsilon": 1000, "noise": "central"}, 12),
        ({"unit": "device", "epsilon": 1000} | SECURE, 12),
    ],
)
def test_raw_table_trains_without_bounds_or_server_data(table_job, tmp_path, privacy, device_count):
    x, y = make_table(2400)
    job = table_job | {"privacy": privacy, "evaluation": {"holdout": 0.2, "every": 2}}
    result = simulate(
        job, data=write_table(tmp_path / "all.csv", x, y), devices=device_count, out=tmp_path / "run"
    )
    preprocessing = read_run_model(tmp_path / "run").preprocessing
    assert (np.abs(preprocessing.mean - x.mean(axis=0)) < 0.5 * x.std(axis=0) + 1e-6).all()
    ratios = preprocessing.scale / np.where(x.std(axis=0), x.std(axis=0), 1)
    assert (np.abs(np.log2(ratios[[0, 1, 3]])) < 1).all() and ratios[2] <= 1
    last = result.metrics[-1]
    assert 0.97 * privacy["epsilon"] < last["epsilon"] <= privacy["epsilon"]
    assert json.loads(preprocessing.privacy)["epsilon"] == last["epsilon"]
    assert last["accuracy"] > 0.85 - 5 * last["accuracy_stderr"] > 0.6
    run_export(tmp_path / "run", "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert np.mean(session.run(None, {"x": x})[0].argmax(axis=1) == y) > 0.8
    outliers = np.array([[1e9, 50, 7.25, 1.7e9], [1e12, 50, 7.25, 1.7e9]])
    np.testing.assert_array_equal(*session.run(None, {"x": outliers})[0])


def create_loop(run, row_count, device_count):
    device_data = datasets.load_device_datasets(make_table(row_count), run.job, device_count, None)
    return SimulationLoop(run, LocalExecutor(run, device_data, None, None, None, 1), FleetConditions())


def test_hidden_statistics_are_an_error_that_a_restart_repeats(table_job):
    job = Job.load(table_job | {"privacy": {"unit": "device", "epsilon": 3}})
    disk = MemoryDisk()
    with closing(Database(None)) as database:
        run = Run(job, database, disk, lambda: compile_job(job))
        loop = create_loop(run, row_count=400, device_count=4)
        with pytest.raises(FedgeError, match=r"hides the statistics of income, age.*secure_aggregation"):
            loop.run_to_completion(lambda _: None)
        with pytest.raises(FedgeError, match="hides the statistics"):
            Run(job, database, disk, lambda: compile_job(job))


def abandon_secure_sum(monkeypatch, sum_index):
    """Drop every response to the confirm phase of the secure sum `sum_index`."""
    handle_responses = SecureAggregationSession.handle_responses
    sum_indices = itertools.count()

    def drop_responses(session, responses, privacy):
        is_dropped = session.phase == "confirm" and next(sum_indices) == sum_index
        return handle_responses(session, {} if is_dropped else responses, privacy)

    monkeypatch.setattr(SecureAggregationSession, "handle_responses", drop_responses)


@pytest.mark.parametrize("pass_index", range(4))
def test_statistics_survive_a_pass_that_is_abandoned_after_masking(
    table_job, tmp_path, monkeypatch, pass_index
):
    abandon_secure_sum(monkeypatch, pass_index)
    x, y = make_table(3000)
    job = table_job | {"rounds": 1, "privacy": {"unit": "example", "epsilon": 30} | SECURE}
    result = simulate(job, data=write_table(tmp_path / "all.csv", x, y), devices=3, out=tmp_path / "run")
    preprocessing = read_run_model(tmp_path / "run").preprocessing
    assert (np.abs(preprocessing.mean - x.mean(axis=0)) < 0.5 * x.std(axis=0) + 1e-6).all()
    assert (np.abs(np.log2(np.take(preprocessing.scale, [0, 1, 3]) / x.std(axis=0)[[0, 1, 3]])) < 1).all()
    assert result.metrics[-1]["epsilon"] <= 30


def test_description_whose_last_pass_is_abandoned_is_an_error(table_job, tmp_path, monkeypatch):
    abandon_secure_sum(monkeypatch, 4)
    job = Job.load(table_job | {"privacy": {"unit": "example", "epsilon": 30} | SECURE})
    path = write_table(tmp_path / "all.csv", *make_table(3000))
    with pytest.raises(FedgeError, match="too little remains to repeat it"):
        simulate_measurement("describe", job, str(path), device_count=3)


def test_first_pass_waits_for_its_deadline_while_devices_enroll(table_job):
    job = Job.load(table_job | {"round": {"devices": 2}, "privacy": {"unit": "device", "epsilon": 3}})
    with closing(Database(None)) as database:
        stage = Run(job, database, MemoryDisk(), lambda: compile_job(job)).build_stage()
    target = UpdateTarget(job, participants=None)
    target.fleet_size = 2
    assert target.has_all_expected_updates(stage, 2, 2, False)
    target.has_open_shared_invite = True
    assert not target.has_all_expected_updates(stage, 2, 2, False)


def test_restart_between_passes_continues_with_the_same_query(table_job):
    job = Job.load(table_job | {"privacy": {"unit": "example", "epsilon": 8}})
    disk = MemoryDisk()
    with closing(Database(None)) as database:
        run = Run(job, database, disk, lambda: compile_job(job))
        loop = create_loop(run, row_count=1000, device_count=1)

        def interrupt_third_pass(coordinator):
            if run.progress.stage == 3:
                raise InterruptedError

        with pytest.raises(InterruptedError):
            loop.run_to_completion(interrupt_third_pass)
        resumed = Run(job, database, disk, lambda: compile_job(job))
        assert resumed.progress.statistics.next_pass == "fine_phases"
        assert resumed.build_stage().blobs == run.build_stage().blobs


@pytest.mark.parametrize(
    # The variance in the sum of seven devices, relative to the variance that ε requires.
    ("privacy", "variance_ratio"),
    [
        ({"unit": "example"}, 7),
        ({"unit": "example"} | SECURE, 7),
        ({"unit": "device"}, 7),
        ({"unit": "device", "noise": "central"}, 1),
        ({"unit": "device", "noise": "central"} | SECURE, 1),
        ({"unit": "device"} | SECURE, 7 / 5),
    ],
)
def test_noise_in_the_servers_sums_matches_epsilon(tmp_path, monkeypatch, privacy, variance_ratio):
    releases = []
    decode_sums = mechanism.decode_sums
    monkeypatch.setattr(
        mechanism, "decode_sums", lambda *arguments: releases.append(decode_sums(*arguments)) or releases[-1]
    )
    np.savez(tmp_path / "data.npz", x=np.ones((70, 64)), y=np.zeros(70, int))
    job = Job.load({"model": {"input_shape": [64]}, "privacy": {"epsilon": 2} | privacy})
    result = simulate_measurement("describe", job, str(tmp_path / "data.npz"), device_count=7)
    # These bins and classes are empty, so they hold only noise.
    samples = [np.array(releases[0].blocks[:64])[:, 30:], releases[-1].blocks[-1][1:]]
    for release, sample in zip(releases, samples, strict=True):
        assert sample.std() == pytest.approx(release.stddev, rel=4 / math.sqrt(sample.size))
    mu = math.sqrt(sum(len(release.blocks) * variance_ratio / release.stddev**2 for release in releases))
    assert 1 <= result["privacy"]["epsilon"] / compute_gaussian_epsilon(mu) < 1.02
    assert 1.98 < result["privacy"]["epsilon"] <= 2
    assert result["columns"]["x[0]"] == {"hidden": True}


def test_description_is_within_its_standard_errors(table_job, tmp_path, capsys):
    x, y = make_table(6000)
    x[::4, 1] = np.nan
    (tmp_path / "job.toml").write_text(
        format_toml(table_job | {"privacy": {"unit": "example", "epsilon": 3}})
    )
    arguments = [
        "describe",
        str(tmp_path / "job.toml"),
        "--data",
        str(write_table(tmp_path / "all.csv", x, y)),
    ]
    run_command(*arguments, "--json")
    result = json.loads(capsys.readouterr().out)
    assert result["examples"] == pytest.approx(6000, abs=6 * result["count_stderr"])
    assert result["columns"]["y"]["values"]["1"] == pytest.approx(y.sum(), abs=6 * result["count_stderr"])
    assert result["columns"]["y"]["missing"] < 6 * result["count_stderr"]
    assert result["columns"]["age"]["missing"] == pytest.approx(1500, abs=6 * result["count_stderr"])
    for name, values in zip(FEATURES, x.T, strict=True):
        column = result["columns"][name]
        tolerance = 0.03 * np.nanstd(values) + 1e-6
        assert column["mean"] == pytest.approx(np.nanmean(values), abs=6 * column["mean_stderr"] + tolerance)
        assert column["std"] == pytest.approx(np.nanstd(values), abs=6 * column["std_stderr"] + tolerance)
        median_error = 6 * column["quantiles_stderr"]["0.5"] + tolerance
        assert column["quantiles"]["0.5"] == pytest.approx(np.nanmedian(values), abs=median_error)
    run_command(*arguments)
    assert "Each ± is the standard error" in capsys.readouterr().out


def test_evaluation_matches_scikit_learn(tmp_path):
    simulate_digits({"rounds": 1, "training": {"learning_rate": 0.01}}, out=tmp_path / "run")
    x, y = make_blobs(7, 400)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    names = ["f1", "top_2_accuracy", "perplexity", "confusion_matrix", "per_class"]
    privacy = {"unit": "example", "epsilon": 1000}
    job = Job.load(
        {"model": {"source": str(DIGITS_PLAN)}, "evaluation": {"metrics": names}, "privacy": privacy}
    )
    result = simulate_measurement("evaluate", job, str(tmp_path / "data.npz"), tmp_path / "run")
    plan, weights, *_ = read_run_model(tmp_path / "run")
    (logits,) = onnxruntime.InferenceSession(plan.export_onnx(weights)).run(None, {"x": x})
    loss = reference.log_loss(y, torch.tensor(logits, dtype=float).softmax(1))
    expected = {
        "loss": loss,
        "perplexity": math.exp(loss),
        "accuracy": reference.accuracy_score(y, logits.argmax(axis=1)),
        "f1": reference.f1_score(y, logits.argmax(axis=1), average="macro"),
        "top_2_accuracy": reference.top_k_accuracy_score(y, logits, k=2),
    }
    for name, value in expected.items():
        assert result[name] == pytest.approx(value, abs=6 * result[f"{name}_stderr"] + 0.003)
        assert result[f"{name}_stderr"] < 0.01 * value
    np.testing.assert_allclose(
        result["confusion_matrix"], reference.confusion_matrix(y, logits.argmax(axis=1)), atol=1
    )


@pytest.mark.parametrize("loss", ["mse", "binary_cross_entropy"])
def test_standard_errors_match_the_spread_of_noisy_scores(tmp_path, loss):
    module = torch.nn.Linear(1, 1)
    torch.nn.init.ones_(module.weight), torch.nn.init.zeros_(module.bias)
    plan, weights = Plan.load(save_plan(tmp_path, module, input_shape=(1,), loss=loss)["source"])
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 1)).astype(np.float32)
    if loss == "mse":
        y = x + 300 * rng.normal(size=x.shape)
        plan = add_metrics(plan, settings.Evaluation(metrics=("mae", "rmse")))
        expected = {"loss": np.mean((x - y) ** 2), "mae": np.abs(x - y).mean(), "rmse": np.std(x - y)}
    else:
        y = x + rng.normal(size=x.shape) > 0
        expected = {"auc": reference.roc_auc_score(y, x), "accuracy": np.mean((x > 0) == y)}
    query = Query(1, max_loss=scores.choose_max_loss(plan, False))
    batch = Batch(*plan.convert_examples(x, y.astype(np.float32), "test"))
    sums, _ = bounded_sums.sum_scores(plan, weights, batch, np.arange(500), None, query)
    blocks = scores.build_score_blocks(plan, query)
    bounds = np.cumsum([block.size for block in blocks])[:-1]
    draws = [
        scores.compute_noisy_metrics(plan, blocks, NoisySums(np.split(rng.normal(sums, 2), bounds), 2))
        for _ in range(12)
    ]
    for name, value in expected.items():
        errors = [(draw[name] - value) / draw[f"{name}_stderr"] for draw in draws]
        assert 0.5 < np.sqrt(np.mean(np.square(errors))) < 1.6, name


def test_canary_unit_adds_at_most_one_to_each_block():
    x, y = make_blobs(0, 300)
    x[100:] *= np.logspace(0, 37, 200, dtype=np.float32)[:, None]
    units = np.minimum(np.arange(300), 100)
    config = Job.load({"privacy": {"unit": "example", "epsilon": 1}}).make_client_config(b"")
    query = Query(1, tuple(ColumnQuery(kind, 3, 0.5, 1e-300) for kind in columns.BLOCK_SIZES))
    plan = add_metrics(PLAN, settings.Evaluation(metrics=("f1", "confusion_matrix", "perplexity")))
    sizes = columns.list_block_sizes(query.columns) + [
        block.size for block in scores.build_score_blocks(plan, query)
    ]

    def compute_sums(rows):
        features = bounded_sums.sum_features(
            Examples(x[rows], y[rows], units=units[rows]), plan, config, query
        )
        return np.concatenate(
            [
                features,
                bounded_sums.sum_scores(plan, WEIGHTS, Batch(x[rows], y[rows]), units[rows], None, query)[0],
            ]
        )

    influence = compute_sums(slice(300)) - compute_sums(slice(100))
    norms = [np.linalg.norm(block) for block in np.split(influence, np.cumsum(sizes)[:-1])]
    assert max(norms) <= 1 + 1e-9 and norms[0] == pytest.approx(1)


def test_added_duplicate_moves_no_other_example_between_the_sets():
    labels = np.random.default_rng(0).integers(5, size=201)
    counts = [
        np.bincount(
            split_holdout(Examples(np.zeros((len(y), 2)), y), 0.5, hashes_labels=True)[1].y, minlength=5
        )
        for y in (labels, labels[1:])
    ]
    assert np.abs(counts[0] - counts[1]).sum() <= 1


def test_device_enforces_the_share_and_its_policy():
    job = Job.load(
        {"evaluation": {"holdout": 0.2}, "privacy": {"unit": "device", "epsilon": 3, "noise": "central"}}
    )

    class Runner:
        tensor_sizes = ()
        work = WorkItem(
            Task("evaluate", b"run", 1, 1, {}), "a", {"query": msgspec.msgpack.encode(Query(0.5))}
        )

        def compute_bounded_sums(self, query):
            return np.ones(1), 1

    config = job.make_client_config(b"run")
    assert release_sums(config, Policy(epsilon=0.3), Runner()).reason_code == ReasonCode.PRIVACY_BUDGET_SPENT
    released = []
    for _ in range(3):
        entry = release_sums(config, Policy(), Runner())
        Runner.work.files.update(entry.files)
        released.append(unpack_sums(parse_message(entry.update, TaskResult).payload, 2)[1] > 0)
    assert released == [True, True, False]


def test_noise_neither_selects_the_best_model_nor_stops_a_run():
    evaluation = {"holdout": 0.2, "metric": "accuracy", "target": 0.9, "patience": 2}
    job = Job.load({"rounds": 50, "evaluation": evaluation, "privacy": {"unit": "example", "epsilon": 1}})
    early_stopping = EarlyStopping(job, PLAN)
    best = {"round": 10, "accuracy": 0.91, "accuracy_stderr": 0.02}
    assert early_stopping.replaces_best(best | {"accuracy": 0.87}, best)
    assert not early_stopping.replaces_best(best | {"accuracy": 0.84}, best)
    assert not early_stopping.describe_regression(best, best | {"accuracy": 0.87})
    assert "0.84 ± 0.02" in early_stopping.describe_regression(best, best | {"accuracy": 0.84})
    assert not early_stopping.get_stop_reason(best, 19)
    assert "not improved" in early_stopping.get_stop_reason(best, 20)
    assert "target" in early_stopping.get_stop_reason(best | {"accuracy": 0.95}, 10)


def test_earlier_runs_statistics_return_their_share_to_training(table_job, tmp_path):
    data = [make_table(100)]
    simulate(table_job, data=data, out=tmp_path / "first")
    job = Job.load(table_job | {"privacy": {"unit": "device", "epsilon": 3}})
    result = simulate(job, data=data, start_from=tmp_path / "first")
    assert result.metrics[-1]["run_epsilon"] == pytest.approx(3, rel=0.01)
    config = job.make_client_config(b"")
    without_share = msgspec.structs.replace(config.privacy, measurement_share=msgspec.UNSET)
    plan_bytes = PLAN.to_bytes()
    assert config.compute_digest(plan_bytes) == msgspec.structs.replace(
        config, privacy=without_share
    ).compute_digest(plan_bytes)


@pytest.mark.parametrize(("metric", "reason"), [("r2", "no bound"), ("custom.py:count", "no known bound")])
def test_unbounded_metric_is_rejected(tmp_path, metric, reason):
    (tmp_path / "custom.py").write_text("def count(output, y):\n    return (output - y).abs().mean()\n")
    job = {
        "model": {"loss": "mse", "input_shape": [1]},
        "evaluation": {"holdout": 0.2, "metrics": [metric]},
        "privacy": {"unit": "example", "epsilon": 1},
    }
    with pytest.raises(FedgeError, match=reason):
        simulate(
            Job.load(job, base_directory=tmp_path), model=torch.nn.Linear(1, 1), data=[(np.ones((9, 1)),) * 2]
        )
