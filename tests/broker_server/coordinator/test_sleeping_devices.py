"""Devices that exit between wakes, on the virtual clock at true scale. The reference is an online fleet."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from broker_server.state_machine import ServerStateMachine
from fedge.algorithms import FedAvg
from fedge.errors import FedgeError
from fedge.privacy.secure_aggregation import encoding
from fedge.protocol.limits import MAX_WAKE_IDLE_SECONDS
from tests.helpers.simulations import compute_max_difference, save_plan, simulate_digits
from tests.helpers.sleeping_fleet import HOUR, CustomSchedule, SleepingRun, create_schedules, split_by_class

HOLDOUT = {"evaluation": {"holdout": 0.2}}
SECURE = {"privacy": {"secure_aggregation": True}}
UNCOMPRESSED = {"compression": {"codec": "none"}}


def assert_never_awake_together(run):
    wakes = sorted(itertools.chain(*run.wakes))
    assert all(end < next_start for (_, end), (next_start, _) in itertools.pairwise(wakes))


def test_twenty_hourly_devices_train_and_evaluate_like_online_ones():
    job = HOLDOUT | {"seed": 1, "data": {"standardize": True}}
    run = SleepingRun(job, 20)
    online = simulate_digits(job, data=split_by_class(20))
    assert compute_max_difference(run.result.model, online.model) == 0
    assert [row["loss"] for row in run.result.metrics] == [row["loss"] for row in online.metrics]
    assert (run.round_sizes, run.delivered_count) == ([20] * 3, 20)
    assert run.end_time < 8 * HOUR  # Statistics, three rounds of two stages, and the delivery.
    assert_never_awake_together(run)
    durations = sorted(end - start for start, end in itertools.chain(*run.wakes))
    assert durations[-2] < 2 and durations[-1] < MAX_WAKE_IDLE_SECONDS + 2  # The first waits for others.


def test_twenty_hourly_devices_finish_secure_rounds_in_five_wakes_after_the_first():
    job = SECURE | UNCOMPRESSED | {"seed": 2}
    run = SleepingRun(job, 20)
    online = simulate_digits(UNCOMPRESSED | {"seed": 2}, data=split_by_class(20))
    assert compute_max_difference(run.result.model, online.model) < 1e-3
    assert (run.round_sizes, run.delivered_count) == ([20] * 3, 20)
    assert max(map(len, run.wakes)) <= 10 + 5 + 5
    assert_never_awake_together(run)


def test_sum_with_distributed_noise_waits_for_each_sleeper_to_reveal_its_excess(monkeypatch):
    seed_counts = []
    decode_ring_values = encoding.decode_ring_values

    def count_and_decode(*arguments):
        seed_counts.append(len(arguments[-1]))
        return decode_ring_values(*arguments)

    monkeypatch.setattr(encoding, "decode_ring_values", count_and_decode)
    SleepingRun({"rounds": 1, "privacy": {"secure_aggregation": True, "unit": "device", "epsilon": 3}}, 7)
    assert seed_counts == [7]


@pytest.mark.parametrize("period", [120, HOUR, 24 * HOUR])
def test_undeclared_period_is_learned(period):
    run = SleepingRun(SECURE | HOLDOUT | {"rounds": 1}, create_schedules(4, period, declared=False))
    assert (run.round_sizes, run.delivered_count) == ([4], 4)
    assert "loss" in run.result.metrics[0] and run.end_time < 15 * period
    assert "missing" not in run.result.rounds[0]


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("wake_count", [1, 3, 8])
def test_dead_device_delays_a_secure_job_once(wake_count, declared):
    schedules = create_schedules(5, declared=declared)
    schedules[2].max_wake_count = wake_count
    run = SleepingRun(SECURE | {"rounds": 2}, schedules)
    assert (run.round_sizes[-1], run.delivered_count) == (4, 4)
    assert run.end_time < 15 * HOUR


def test_invited_device_that_never_connects_delays_only_the_first_round():
    run = SleepingRun({}, [*create_schedules(3), CustomSchedule(HOUR, np.inf)])
    assert run.round_sizes == [3] * 3
    assert [metrics["seconds"] <= HOUR for metrics in run.result.metrics] == [False, True, True]


def test_cohort_waits_for_a_member_that_it_needs_and_that_misses_a_wake(caplog):
    schedules = create_schedules(3)
    schedules[1].skipped_wakes = [5]
    assert SleepingRun(SECURE | {"rounds": 1}, schedules).round_sizes == [3]
    assert "abandoned" not in caplog.text


def test_final_model_reaches_every_device_after_a_time_limit_and_a_missed_wake():
    schedules = create_schedules(5)
    schedules[3].skipped_wakes = [1]
    run = SleepingRun({"rounds": 9, "time_limit": 1.1 * HOUR}, schedules)
    assert (run.round_sizes, run.delivered_count) == ([5], 5)


def test_server_restarts_do_not_abandon_sleeping_devices(caplog):
    def restart_server(loop):
        server = loop._server
        now = loop._clock.now
        loop._server = ServerStateMachine(
            server._fleet, server.sessions.topics, now, deployments=server.deployments
        )
        loop._coordinator = loop._server.add_run(loop._run, now)
        if not loop._run.is_finished:
            loop._clock.schedule_at(now + HOUR / 4 + 1, restart_server, loop)

    def schedule_restarts(loop):
        loop._clock.schedule_at(1000, restart_server, loop)

    job = SECURE | {"rounds": 1}
    run = SleepingRun(job, create_schedules(5, declared=False), schedule_restarts)
    assert (run.round_sizes, run.delivered_count) == ([5], 5)
    assert "abandoned" not in caplog.text and run.end_time < 11 * HOUR


@pytest.mark.parametrize(("device_count", "round_size"), [(4, 1), (4, 2), (4, 3), (12, 3)])
def test_fixed_wake_order_gives_every_device_its_share_of_sampled_rounds(device_count, round_size):
    job = HOLDOUT | {"rounds": 6 * device_count // round_size, "round": {"devices": round_size}}
    counts = SleepingRun(job, device_count).update_counts
    assert len(counts) == device_count and min(counts.values()) >= 5


def test_online_devices_wait_for_a_declared_sleeper_within_the_sleep_timeout():
    def run_job(**settings):
        return SleepingRun({"rounds": 2, "round": settings}, [None, None, CustomSchedule(HOUR, 0)], speed=1)

    assert run_job().update_counts["device-3"] == 2
    assert run_job(sleep_timeout=0).end_time < HOUR / 4


def test_single_undeclared_wake_does_not_stop_an_online_fleet():
    schedule = CustomSchedule(HOUR, 0, declared=False, wake_count=1)
    run = SleepingRun({"rounds": 5}, [None, None, schedule], speed=1)
    assert run.round_sizes[-1] == 2 and run.end_time < HOUR / 4


@pytest.mark.parametrize("declared", [True, False])
def test_devices_that_follow_the_advice_meet_and_finish_in_few_wakes(declared):
    run = SleepingRun(SECURE, create_schedules(5, declared=declared, follows=True))
    assert (run.round_sizes, run.delivered_count) == ([5] * 3, 5)
    assert max(map(len, run.wakes)) <= 5


def test_devices_on_one_timer_finish_in_one_wake():
    run = SleepingRun(SECURE, [CustomSchedule(HOUR, 3 * index) for index in range(4)])
    assert (run.round_sizes, run.delivered_count) == ([4] * 3, 4)
    assert run.end_time < 60


def test_device_whose_training_outlasts_a_wake_sends_partial_updates():
    run = SleepingRun({"training": {"epochs": 20}}, 4, speed=[1000, 1000, 1000, 5])  # The last needs 4 min.
    assert run.round_sizes == [4] * 3 and run.end_time < 8 * HOUR


def test_device_that_never_finishes_within_a_wake_is_no_longer_awaited():
    run = SleepingRun({}, 4, speed=[1000, 1000, 1000, 0.001], awake_seconds=5)
    assert run.round_sizes == [3] * 3 and run.end_time < 12 * HOUR


@pytest.mark.parametrize(("awake_seconds", "max_wake_count"), [(HOUR / 2, 1), (120, 12)])
def test_transfer_of_a_megabyte_at_30_kilobits_finishes(tmp_path, awake_seconds, max_wake_count):
    module = torch.nn.Sequential(torch.nn.Linear(64, 3400), torch.nn.Linear(3400, 10))
    job = UNCOMPRESSED | {"rounds": 1, "model": save_plan(tmp_path, module, input_shape=(64,))}
    run = SleepingRun(job, 1, bandwidth=3750, awake_seconds=awake_seconds)
    assert (run.round_sizes, run.delivered_count) == ([1], 1)
    assert run.result.bytes_up > 1e6 and run.end_time < max_wake_count * HOUR


@pytest.mark.parametrize("bandwidth", [200, 500])
def test_stage_waits_for_a_transfer_that_spans_wakes(bandwidth):
    job = UNCOMPRESSED | {"rounds": 4}
    run = SleepingRun(job, create_schedules(3), bandwidth=[1e6, 1e6, bandwidth], awake_seconds=60)
    assert (run.round_sizes, run.delivered_count) == ([3] * 4, 3)


@pytest.mark.parametrize("factor", [1000, 1 / 1000])
def test_wrong_scale_prediction_unmasks_one_sum_for_each_model(factor, caplog, monkeypatch):
    training_counts = Counter()
    train = FedAvg.train

    def train_with_abrupt_change(algorithm, device):
        training_counts["total"] += 1
        is_first_round = "trained" not in device.state
        device.state["trained"] = np.zeros(1)
        return train(algorithm, device) * np.float32(min(1 / factor if is_first_round else factor, 1))

    monkeypatch.setattr(FedAvg, "train", train_with_abrupt_change)
    job = UNCOMPRESSED | {"rounds": 2, "training": {"batch_size": 0}}
    run = SleepingRun(job | SECURE, 4)
    assert training_counts["total"] == 2 * 4
    has_grown = factor > 1  # The updates then get reduced weights, and the server says so.
    assert ("4 updates exceeded the estimated scale" in caplog.text) == has_grown
    online = simulate_digits(job, data=split_by_class(4))
    assert compute_max_difference(run.result.model, online.model) < (1e-2 if has_grown else 1e-4)


@pytest.mark.parametrize("wake_every", ["often", -1, 0.5, 1e9, [60, 60]])
def test_invalid_wake_period_is_rejected(wake_every):
    with pytest.raises(FedgeError, match="wake_every must be"):
        simulate_digits(wake_every=wake_every)
