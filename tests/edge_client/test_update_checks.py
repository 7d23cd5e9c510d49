"""A device reuses a measurement of the loss that rounding adds only where it gives the same step."""

import numpy as np
import pytest

from edge_client.tasks import update_checks
from edge_client.tasks.update_checks import RoundingHistory, encode_within_tolerance
from tests.helpers.simulations import compute_max_difference, simulate_digits


def run_rounds(curvature, update_norms):
    """Return the rounds that measure a quadratic loss, and each step. `update_norms` is keyed by round."""
    state, measured_rounds, steps = {}, [], []
    for round_number, norm in update_norms.items():

        def measure_increase(error, round_number=round_number):
            measured_rounds.append(round_number)
            return curvature * error**2

        history = RoundingHistory(state, round_number, np.array([norm], np.float64))
        _, step = encode_within_tolerance(lambda step, norm=norm: step * norm, measure_increase, 1.0, history)
        assert curvature * (step * norm) ** 2 <= update_checks.ROUNDING_LOSS_TOLERANCE
        steps.append(step)
    return list(dict.fromkeys(measured_rounds)), steps


@pytest.mark.parametrize(
    ("curvature", "expected_rounds"),
    [(1e-9, [1, 6]), (5e-6, [1, 4, 7]), (5e-5, [1, 2, 3, 4, 5, 6, 7]), (1, [1, 2, 3, 4, 5, 6, 7])],
)
def test_a_measurement_lasts_longer_the_larger_its_margin(curvature, expected_rounds):
    measured_rounds, steps = run_rounds(curvature, dict.fromkeys(range(1, 8), 1))
    assert measured_rounds == expected_rounds
    assert len(set(steps)) == 1


@pytest.mark.parametrize("update_norms", [{1: 1, 2: 5000}, {1: 0, 2: 1}, {1: 1, 9: 1}, {5: 1, 2: 1}])
def test_a_larger_update_or_a_distant_round_is_measured_again(update_norms):
    assert run_rounds(1e-9, update_norms)[0] == list(update_norms)


def test_reusing_measurements_does_not_change_a_job(monkeypatch):
    meter_calls = []
    measure = update_checks.RoundingMeter.measure_relative_increase
    monkeypatch.setattr(
        update_checks.RoundingMeter,
        "measure_relative_increase",
        lambda *arguments: meter_calls.append(1) or measure(*arguments),
    )
    job = {"rounds": 8, "training": {"learning_rate": 0.002}}
    expected = simulate_digits(job)
    call_count = len(meter_calls)
    monkeypatch.setattr(update_checks, "_MIN_EXPENSIVE_PROBE_BYTES", 0)
    actual = simulate_digits(job)
    assert len(meter_calls) - call_count < call_count / 2
    assert compute_max_difference(actual.model, expected.model) == 0
