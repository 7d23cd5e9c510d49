"""A run with device-level privacy spends its whole budget and completes its rounds, in any fleet."""

from collections import defaultdict

import numpy as np
import pytest

from fedge.settings import PrivacyTable
from tests.helpers.private_fleet import PrivateSimulation
from tests.helpers.reference_privacy import compute_empirical_epsilon, compute_gaussian_epsilon
from tests.helpers.sleeping_fleet import HOUR, CustomSchedule, SleepingRun, create_schedules


def list_device_rounds(simulation):
    """Return the indices of the rounds that counted each device."""
    rounds = defaultdict(list)
    for index, record in enumerate(simulation.read_records("rounds.jsonl")):
        for device in record["devices"]:
            rounds[device].append(index)
    return rounds


def assert_budget_spent_in_full_rounds(simulation, round_size, min_median_epsilon):
    metrics = simulation.run_all_rounds()
    assert [row["devices"] for row in metrics] == [round_size] * simulation.job.rounds
    assert 2.95 < metrics[-1]["epsilon"] <= 3
    assert np.median(list(simulation.epsilons.values())) > min_median_epsilon
    return metrics


@pytest.mark.parametrize("round_settings", [{"devices": 3}, {"fraction": 0.25}])
def test_devices_rotate_and_the_measured_noise_gives_the_reported_epsilon(round_settings):
    simulation = PrivateSimulation(12, 12, round_settings, size=40_000)
    metrics = assert_budget_spent_in_full_rounds(simulation, 3, 2.95)
    device_rounds = list_device_rounds(simulation)
    assert all(np.diff(rounds).tolist() == [4, 4] for rounds in device_rounds.values())
    noise = simulation.read_noise()
    assert np.corrcoef(noise)[5, 6] < -0.3
    # Independent noise would need the multiplier of three releases in every round.
    multipliers = np.array([row["noise_multiplier"] for row in metrics])
    assert (multipliers @ noise).var() < 0.5 * 12 * 3 * 1.39**2
    measured = max(
        compute_empirical_epsilon(multipliers[:, None] * noise, rounds) for rounds in device_rounds.values()
    )
    assert 0.95 * metrics[-1]["epsilon"] < measured < 1.015 * metrics[-1]["epsilon"]
    assert simulation.run.read_server_state().algorithm_state["@noise buffers"].size == 0


@pytest.mark.parametrize("number", range(3))
def test_noise_is_published_once_and_stays_correlated_through_crashes(number):
    simulation = PrivateSimulation(8, 12, {"devices": 2}, size=10_000, number=number, crashes=0.01, loss=0.02)
    for round_number in (4, 7):
        simulation.run_until_round(round_number)
        simulation.kill_server()
    metrics = simulation.run_all_rounds()
    assert len(metrics) == 12 and max(simulation.epsilons.values()) <= 3
    assert all(len(parameters) == 1 for parameters in simulation.task_parameters.values())
    noise = simulation.read_noise()  # This fails if a round has had two models.
    gaps = [parameters.gap for _, (parameters,) in sorted(simulation.task_parameters.items())]
    correlations = np.diag(np.corrcoef(noise), 1)
    is_continued = (np.diff(gaps) == 0) & (np.array(gaps[1:]) > 0)
    assert is_continued.sum() >= 8 and (correlations[is_continued] < -0.15).all()
    multipliers = np.array([[row["noise_multiplier"]] for row in metrics])
    for device, rounds in list_device_rounds(simulation).items():
        assert compute_empirical_epsilon(multipliers * noise, rounds) < 1.04 * simulation.epsilons[device]


def test_noise_buffers_advance_in_a_skipped_round(monkeypatch):
    simulation = PrivateSimulation(8, 4, {"devices": 2}, size=10_000)
    simulation.run_until_round(2)
    with monkeypatch.context() as patch:
        patch.setattr("broker_server.run.model_updater._is_finite", lambda *_: False)
        simulation.run_until_round(3)
    simulation.run_all_rounds()
    first, skipped, third, _ = simulation.read_noise()
    assert not skipped.any()
    assert -0.15 < np.corrcoef(first, third)[0, 1] < 0  # Consecutive rounds have -0.35.


@pytest.mark.parametrize(
    ("device_count", "round_settings"),
    [
        (3, {"devices": 3}),
        (7, {"devices": 3}),
        (9, {"devices": 3, "selection": "uniform"}),
        (40, {"devices": 3}),
    ],
)
def test_run_completes_in_a_fleet_of_any_size(device_count, round_settings):
    assert_budget_spent_in_full_rounds(PrivateSimulation(device_count, 10, round_settings), 3, 2.2)


@pytest.mark.parametrize("leaving_round", [0, 6])
def test_run_completes_if_half_of_the_fleet_leaves(leaving_round):
    simulation = PrivateSimulation(12, 20, {"fraction": 0.25})
    if leaving_round:
        simulation.run_until_round(leaving_round)
    for device in list(simulation.devices.values())[::2]:
        device.leave_permanently()
    assert_budget_spent_in_full_rounds(simulation, 3, 2.0)


def test_noise_falls_and_becomes_correlated_when_the_fleet_grows():
    simulation = PrivateSimulation(3, 20, {"devices": 3})
    simulation.run_until_round(3)
    for index in range(15):
        simulation.add_device(f"new{index}")
    simulation.apply_server_event(lambda server: server.refresh_fleet(simulation.now))
    metrics = assert_budget_spent_in_full_rounds(simulation, 3, 2.7)
    assert metrics[10]["noise_multiplier"] < 0.6 * metrics[0]["noise_multiplier"]
    assert [parameters.gap for number in (1, 20) for parameters in simulation.task_parameters[number]] == [
        0,
        6,
    ]


def test_run_ends_instead_of_adding_far_more_noise_than_usual():
    simulation = PrivateSimulation(40, 40, {"devices": 1})
    simulation.run_until_round(2)
    for device in simulation.devices.values():  # Only one remains, and it has spent its budget.
        if device.name not in simulation.epsilons:
            simulation.fleet.revoke_devices([device.name])
    simulation.apply_server_event(lambda server: server.refresh_fleet(simulation.now))
    multipliers = [row["noise_multiplier"] for row in simulation.run_all_rounds()]
    assert simulation.run.progress.privacy_budget_exhausted and max(multipliers) < 2


def test_explicit_participations_keep_one_independent_noise_level():
    simulation = PrivateSimulation(6, 6, {"devices": 2}, {"participations": 3}, size=10_000)
    metrics = simulation.run_all_rounds()
    (multiplier,) = {row["noise_multiplier"] for row in metrics}
    assert compute_gaussian_epsilon(3**0.5 / multiplier) == pytest.approx(3, rel=0.01)
    np.testing.assert_allclose(np.cov(simulation.read_noise()), np.eye(6), atol=0.07)


def test_run_that_has_trained_without_a_ledger_keeps_its_parameters():
    simulation = PrivateSimulation(6, 4, {"devices": 2}, {"participations": 4})
    simulation.run_until_round(2)
    simulation.job = simulation.job.replace_tables(
        privacy=PrivacyTable(unit="device", epsilon=3.0, noise="central")
    )
    simulation.kill_server()
    assert len({row["noise_multiplier"] for row in simulation.run_all_rounds()}) == 1
    assert list(simulation.task_parameters.values()) == [{None}] * 4


def test_example_level_job_spreads_its_budget_over_a_devices_share_of_the_rounds():
    simulation = PrivateSimulation(10, 20, {"devices": 2}, {"unit": "example", "noise": "local"})
    metrics = simulation.run_all_rounds()
    assert len(metrics) == 20 and not simulation.declined_devices
    assert all(2.5 < epsilon <= 3 for epsilon in simulation.epsilons.values())


@pytest.mark.parametrize("privacy", [{}, {"unit": "example", "noise": "local"}])
@pytest.mark.parametrize("connected_count", [2, 3])
def test_run_completes_if_few_of_the_invited_devices_connect(privacy, connected_count):
    simulation = PrivateSimulation(40, 12, {"devices": 2}, privacy)
    for device in list(simulation.devices.values())[connected_count:]:
        device.leave_permanently()
    simulation.run_until(lambda: simulation.server and simulation.now > 3)
    simulation.kill_server()
    assert [row["devices"] for row in simulation.run_all_rounds()] == [2] * 12
    assert not simulation.declined_devices
    assert all(len(parameters) == 1 for parameters in simulation.task_parameters.values())
    assert all(2 < epsilon <= 3 for epsilon in simulation.epsilons.values())


@pytest.mark.parametrize(
    ("device_count", "round_settings"), [(20, {"fraction": 0.1}), (3, {"fraction": 0.1, "min_devices": 2})]
)
def test_example_level_budget_follows_the_real_share_of_a_fraction(device_count, round_settings):
    simulation = PrivateSimulation(device_count, 8, round_settings, {"unit": "example", "noise": "local"})
    for device in list(simulation.devices.values())[3:]:
        device.leave_permanently()
    assert [row["devices"] for row in simulation.run_all_rounds()] == [2] * 8
    assert not simulation.declined_devices
    assert all(2 < epsilon <= 3 for epsilon in simulation.epsilons.values())


def test_first_round_collects_devices_that_are_never_online_together():
    simulation = PrivateSimulation(12, 2, {"devices": 2, "min_devices": 2})
    devices = list(simulation.devices.values())
    for device in devices[2:]:
        device.leave_permanently()
    devices[1].kill(40)
    simulation.run_until(lambda: simulation.now > 5)
    devices[0].leave_permanently()
    simulation.run_until(lambda: simulation.epsilons, 300)
    assert list(simulation.epsilons) == ["d1"]


@pytest.mark.parametrize("waking_count", [3, 16])
def test_first_round_is_planned_for_the_sleeping_devices_that_wake(waking_count):
    schedules = create_schedules(waking_count) + [CustomSchedule(HOUR, 1e9) for _ in range(16 - waking_count)]
    job = {"rounds": 6, "round": {"devices": 2}, "privacy": {"unit": "device", "epsilon": 3}}
    metrics = SleepingRun(job, schedules).result.metrics
    assert len(metrics) == 6 and metrics[-1]["epsilon"] > 2
