"""What a job learns when one device is slow, with real training on the simulator's clock."""

import numpy as np
import pytest

from broker_server.collector.collector import Collector
from edge_client.tasks.task_runner import TaskRunner
from fedge.job import Job
from fedge.storage import unpack_arrays
from tests.helpers.simulations import (
    build_batch_norm_model,
    compute_max_difference,
    save_plan,
    simulate_digits,
)
from tests.helpers.sleeping_fleet import split_by_class

SLOW_DEVICE = "device-4"
FAST_SPEEDS = [1000] * 4
SPEEDS = [1000, 1000, 1000, 10]
DEVICE_CLASSES = [(0, 1), (2, 3), (4, 5, 6), (7, 8, 9)]


def make_examples(seed, classes, count):
    """Return `count` examples of `classes`, which overlap so much that about 90% can be classified."""
    rng = np.random.default_rng(seed)
    y = rng.choice(classes, count)
    centers = np.random.default_rng(2**20).normal(0, 0.4, (10, 64))
    return (centers[y] + rng.normal(0, 1, (count, 64))).astype(np.float32), y


def simulate_disjoint_classes(job, seed=0, **options):
    """Simulate `job` on four devices with disjoint classes. At speed 1000, a round's training takes 0.6 s."""
    data = [make_examples([seed, *classes], classes, 600) for classes in DEVICE_CLASSES]
    test = make_examples(seed, range(10), 2000)
    return simulate_digits({"rounds": 15, "seed": seed} | job, data=data, test=test, **options)


def list_counted_rounds(result, key="devices"):
    return [record["round"] for record in result.rounds if SLOW_DEVICE in record.get(key, ())]


def get_accuracy(result):
    return result.metrics[-1]["accuracy"]


@pytest.fixture(scope="module")
def fast_accuracy():
    return get_accuracy(simulate_disjoint_classes({}, speed=FAST_SPEEDS))


def test_summary_names_a_device_without_which_the_model_is_far_worse(fast_accuracy, capsys):
    job = {"round": {"devices": 3, "spare": 1}}
    result = simulate_disjoint_classes(job, speed=[1000, 1000, 1000, 0.1], progress=True)
    reason = "its training or upload did not end before its round closed. Remove round.spare"
    assert f"Never counted: {SLOW_DEVICE} ({reason})." in capsys.readouterr().out
    assert not list_counted_rounds(result)
    assert get_accuracy(result) < fast_accuracy - 0.2


@pytest.mark.parametrize("deadline", [30, 8])
def test_partial_updates_meet_an_explicit_deadline_within_two_points(deadline, fast_accuracy):
    result = simulate_disjoint_classes({"round": {"deadline": deadline}}, speed=SPEEDS)
    assert list_counted_rounds(result, "partial") == list(range(1, 16))
    assert max(metrics["seconds"] for metrics in result.metrics) <= deadline
    assert get_accuracy(result) > fast_accuracy - 0.02


def test_default_deadline_limits_training_to_a_minute_within_two_points(fast_accuracy):
    result = simulate_disjoint_classes({}, speed=[1000, 1000, 1000, 2])
    assert list_counted_rounds(result, "partial") == list(range(1, 16))
    assert max(metrics["seconds"] for metrics in result.metrics) < 85  # One batch takes 16 s.
    assert get_accuracy(result) > fast_accuracy - 0.02


@pytest.mark.parametrize("holdout", [0, 0.02])
def test_batch_that_outlasts_the_deadline_counts_in_later_rounds(holdout, fast_accuracy):
    job = {"round": {"deadline": 2}, "evaluation": {"holdout": holdout}}
    result = simulate_disjoint_classes(job, speed=SPEEDS)
    late_rounds = list_counted_rounds(result, "late")
    assert sorted(late_rounds + list_counted_rounds(result, "reused")) == list(range(2, 16))
    assert max(metrics["seconds"] for metrics in result.metrics) < 2.2
    # It trains on 224 examples in the whole job. Without it, over 20 points are lost.
    assert get_accuracy(result) > fast_accuracy - 0.07


@pytest.mark.parametrize("settings", [{}, {"deadline": 6.2}])
def test_device_that_finishes_just_in_time_changes_no_bit(settings):
    job = {"rounds": 3, "round": settings}
    slow_result = simulate_digits(job, speed=[1000, 1000, 1000, 10 if settings else 1.02])
    assert compute_max_difference(slow_result.model, simulate_digits(job).model) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": {"name": "scaffold"}},
        {"algorithm": {"name": "qfedavg"}},
        {"privacy": {"secure_aggregation": True}},
        {"privacy": {"unit": "device", "epsilon": 50}},
        {"privacy": {"unit": "example", "epsilon": 50}},
    ],
)
def test_round_waits_where_a_partial_update_would_be_unsafe(options):
    job = {"rounds": 2, "round": {"deadline": 2}} | options
    result = simulate_digits(job, speed=SPEEDS)
    assert list_counted_rounds(result) == [1, 2]
    assert not list_counted_rounds(result, "partial")
    if "algorithm" in options:
        assert compute_max_difference(result.model, simulate_digits(job).model) == 0


@pytest.mark.parametrize("unit", ["device", "example"])
def test_private_device_ignores_a_server_that_asks_it_to_stop(unit, monkeypatch):
    monkeypatch.setattr(Job, "allows_partial_updates", True)
    job = {"rounds": 1, "round": {"deadline": 2, "min_devices": 4}, "privacy": {"unit": unit, "epsilon": 50}}
    result = simulate_digits(job, speed=SPEEDS)
    assert not list_counted_rounds(result, "partial")
    assert result.seconds > 6


def test_partial_update_leaves_batch_norm_statistics_unscaled(tmp_path):
    job = {
        "rounds": 1,
        "round": {"deadline": 5},
        "training": {"epochs": 10},
        "compression": {"codec": "none"},
    }
    job["model"] = save_plan(tmp_path, build_batch_norm_model(), input_shape=(64,))
    result = simulate_digits(job, speed=SPEEDS)
    assert result.rounds[0]["partial"] == {SLOW_DEVICE: 0.05}
    assert result.model["1.num_batches_tracked"] == round((3 * 20 + 1) / 4)


def test_robust_rule_counts_partial_updates_and_keeps_its_deadline():
    job = {"round": {"deadline": 5}, "aggregation": {"rule": "median"}, "training": {"epochs": 5}}
    result = simulate_digits(job, speed=SPEEDS)
    assert list_counted_rounds(result, "partial") == [1, 2, 3]
    assert max(metrics["seconds"] for metrics in result.metrics) <= 5


def test_buffered_rounds_count_a_device_whose_epochs_outlast_the_job():
    job = {"rounds": 20, "round": {"mode": "buffered", "devices": 2}, "training": {"batch_size": 4}}
    result = simulate_disjoint_classes(job, speed=SPEEDS)
    assert len(list_counted_rounds(result, "partial")) >= 5
    assert result.seconds < 30  # Its complete training takes 60 s.


def test_slow_link_counts_in_every_round_that_selects_it():
    job = {"rounds": 12, "round": {"devices": 3}, "compression": {"codec": "none"}}
    result = simulate_digits(job, bandwidth=[1e6, 1e6, 1e6, 1000], speed=20)
    assert len(list_counted_rounds(result)) >= 8
    assert not list_counted_rounds(result, "missing")


@pytest.mark.parametrize("options", [{}, {"privacy": {"secure_aggregation": True}}])
def test_every_stage_waits_for_a_slow_link(options):
    job = {"rounds": 2, "data": {"standardize": True}, "evaluation": {"holdout": 0.2}} | options
    result = simulate_digits(
        job | {"compression": {"codec": None if options else "none"}}, bandwidth=[1e6, 1e6, 1e6, 500]
    )
    assert list_counted_rounds(result) == [1, 2]
    assert not list_counted_rounds(result, "missing")
    assert min(metrics["seconds"] for metrics in result.metrics) > 60


LATE_JOB = {"training": {"batch_size": 0}, "evaluation": {"holdout": 0.2}}


def test_late_update_that_arrives_during_an_evaluation_counts():
    job = LATE_JOB | {"rounds": 12, "round": {"deadline": 5}}
    result = simulate_digits(job, data=split_by_class(4), speed=[1000, 1000, 1000, 5], latency=0.7)
    assert len(list_counted_rounds(result)) >= 4


def test_evaluation_selects_a_late_device_if_the_others_have_left(monkeypatch):
    handle_message = Collector.handle_message
    departure_times = []

    def drop_messages_of_first_device(collector, topic, data, now):
        if any(run.uploads.stage.late_devices for run in collector._runs.values()):
            departure_times.append(now)
        if departure_times:
            assert now < departure_times[0] + 600
        if not (departure_times and topic.endswith("device-1")):
            handle_message(collector, topic, data, now)

    monkeypatch.setattr(Collector, "handle_message", drop_messages_of_first_device)
    job = LATE_JOB | {"rounds": 4, "round": {"deadline": 5, "min_devices": 1}}
    result = simulate_digits(job, data=split_by_class(2), speed=[1000, 4], latency=0.7)
    assert list(result.rounds[-1]["devices"]) == ["device-2"]


def test_warm_start_is_used_only_in_the_round_after_a_partial_update(monkeypatch):
    def stop_in_round_1(runner):
        time_limit = runner.work.time_limit
        if runner.work.task.round == 1:
            time_limit.completed_fraction = 0.5
            time_limit.should_stop = lambda step_index, _: step_index > 0
        state_sizes.append(len(unpack_arrays(runner.work.algorithm_state)))
        entry = run_training(runner)
        has_written.append(bool(entry.algorithm_state))
        return entry

    state_sizes, has_written = [], []
    run_training = TaskRunner.run_training
    monkeypatch.setattr(TaskRunner, "run_training", stop_in_round_1)
    simulate_digits({"rounds": 4}, devices=1)
    assert state_sizes == [0, 2, 0, 0]
    assert has_written == [True, True, False, False]
