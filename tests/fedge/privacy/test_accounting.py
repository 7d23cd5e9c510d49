"""Compares the accountant with closed forms, numerical integrals, and dp-accounting if it is installed."""

import math
from itertools import pairwise

import msgspec
import numpy as np
import pytest
from scipy import integrate, optimize, special

from fedge.privacy.accounting import Release, calibrate, epsilon


def solve_for_epsilon(profile, delta):
    """Return the ε at which the privacy profile `profile` equals `delta`."""
    return optimize.brentq(lambda epsilon_value: profile(epsilon_value) / delta - 1, 0, 5000)


def compute_gaussian_delta(mu, epsilon_value):
    """Return δ at `epsilon_value` for a Gaussian mechanism with parameter `mu`."""
    upper_z = mu / 2 - epsilon_value / mu
    lower_z = -mu / 2 - epsilon_value / mu
    return special.ndtr(upper_z) - np.exp(epsilon_value + special.log_ndtr(lower_z))


def compute_sampled_delta(noise, rate, epsilon_value):
    """Return δ of one sampled release for removal, at any real `epsilon_value`.

    See Balle, Barthe and Gaboardi, 2018, theorem 2.
    """
    if epsilon_value <= math.log1p(-rate):
        return -math.expm1(epsilon_value)
    unsampled_epsilon = epsilon_value + math.log(-math.expm1(math.log1p(-rate) - epsilon_value) / rate)
    return rate * compute_gaussian_delta(1 / noise, unsampled_epsilon)


def compose_with_release(noise, rate, profile):
    """Return the privacy profile of `profile` composed with one release, by integration."""

    def compute_integrand(outcome, epsilon_value):
        loss = np.logaddexp(math.log1p(-rate), math.log(rate) + (outcome - 0.5) / noise**2)
        density = math.exp(loss - (outcome / noise) ** 2 / 2) / (noise * math.sqrt(2 * math.pi))
        return density * profile(epsilon_value - loss)

    breakpoints = np.linspace(-10 * noise, 1 + 10 * noise, 21)
    return lambda epsilon_value: integrate.quad(
        compute_integrand,
        breakpoints[0],
        breakpoints[-1],
        (epsilon_value,),
        points=breakpoints,
        epsabs=0,
        epsrel=1e-4,
        limit=200,
    )[0]


def assert_tight_upper_bound(actual, exact):
    assert exact <= actual <= 1.025 * exact


@pytest.mark.parametrize("delta", [1e-3, 1e-5, 1e-12])
@pytest.mark.parametrize(("noise", "count"), [(30, 1), (1, 1), (1, 10), (1, 100), (80, 10**7)])
def test_unsampled_and_nearly_unsampled_releases_match_the_closed_form(noise, count, delta):
    exact = solve_for_epsilon(
        lambda epsilon_value: compute_gaussian_delta(count**0.5 / noise, epsilon_value), delta
    )
    assert_tight_upper_bound(epsilon([Release(noise, 1.0, count)], delta), exact)
    assert_tight_upper_bound(epsilon([Release(noise, 1 - 1e-9, count)], delta), exact)


@pytest.mark.parametrize(
    ("noise", "rate", "delta"),
    [(1, 0.1, 1e-5), (0.5, 1e-5, 1e-12), (0.3, 1e-3, 1e-6), (0.05, 0.5, 1e-5), (5, 0.5, 1e-9)],
)
def test_few_sampled_releases_match_integrals(noise, rate, delta):
    def compute_single_delta(epsilon_value):
        return compute_sampled_delta(noise, rate, epsilon_value)

    release = Release(noise, rate)
    assert_tight_upper_bound(epsilon([release], delta), solve_for_epsilon(compute_single_delta, delta))
    assert_tight_upper_bound(
        epsilon([release, release], delta),
        solve_for_epsilon(compose_with_release(noise, rate, compute_single_delta), delta),
    )
    mixed_profile = compose_with_release(
        noise, rate, lambda epsilon_value: compute_gaussian_delta(0.2, epsilon_value)
    )
    assert_tight_upper_bound(epsilon([release, Release(5.0)], delta), solve_for_epsilon(mixed_profile, delta))


@pytest.mark.parametrize(("noise", "rate"), [(2, 1e-5), (1.5, 1e-3), (4, 0.04)])
def test_many_sampled_releases_approach_the_central_limit(noise, rate):
    """The limit (Bu, Dong, Long and Su, 2020) is not a bound, so the comparison has a tolerance."""
    mu = rate * math.sqrt(10**7 * math.expm1(noise**-2))
    limit = solve_for_epsilon(lambda epsilon_value: compute_gaussian_delta(mu, epsilon_value), 1e-12)
    assert epsilon([Release(noise, rate, 10**7)], 1e-12) == pytest.approx(1.01 * limit, rel=0.015)


@pytest.mark.parametrize(
    ("releases", "delta"),
    [
        ([Release(1.1, 256 / 60_000, 14_063)], 1e-5),
        ([Release(0.7, 1e-3, 500)], 1e-9),
        ([Release(8.0, 0.01, 200)], 1e-6),
        ([Release(1.0, 0.3, 3000)], 1e-5),
        ([Release(2.0, 0.05, 500), Release(30.0), Release(3.0, 0.2, 40)], 1e-12),
        ([Release(1.0, 1.0, 10)], 1e-5),
    ],
)
def test_epsilon_is_a_tight_upper_bound_on_dp_accounting(releases, delta):
    dp_accounting = pytest.importorskip("dp_accounting")
    accountant = dp_accounting.pld.PLDAccountant()
    for release in releases:
        event = dp_accounting.GaussianDpEvent(release.noise)
        sampled = event if release.rate == 1 else dp_accounting.PoissonSampledDpEvent(release.rate, event)
        accountant.compose(sampled, release.count)
    assert_tight_upper_bound(epsilon(releases, delta), accountant.get_epsilon(delta))


@pytest.mark.parametrize(
    ("noise", "rate", "delta"), [(1.0, 0.01, 1e-5), (0.6, 0.003, 1e-12), (6.0, 0.3, 1e-8)]
)
def test_epsilon_is_monotonic_in_the_count(noise, rate, delta):
    counts = sorted({*range(12), *(2**power + offset for power in range(4, 17) for offset in (-1, 0, 1))})
    for other_releases in [], [Release(20.0), Release(2.0, 0.1, 30)]:
        epsilons = [epsilon([*other_releases, Release(noise, rate, count)], delta) for count in counts]
        assert all(earlier <= later for earlier, later in pairwise(epsilons))


def test_epsilon_depends_only_on_the_total_count_for_each_noise_and_rate():
    sampled = Release(1.3, 0.02, 700)
    unsampled = Release(9.0)
    assert epsilon([sampled, unsampled, sampled], 1e-6) == epsilon(
        [unsampled, Release(1.3, 0.02, 1400)], 1e-6
    )
    assert epsilon([], 1e-6) == epsilon([Release(1.0, 0.0), Release(0.0, 1.0, 0)], 1e-6) == 0.0
    assert epsilon([Release(0.0)], 1e-6) == math.inf


@pytest.mark.parametrize("other_releases", [(), (Release(200.0), Release(30.0, 0.01, 100))])
@pytest.mark.parametrize(("target", "rate", "count"), [(0.05, 1.0, 3), (3, 0.04, 900), (1000, 0.5, 10)])
def test_calibration_finds_the_minimum_noise(target, rate, count, other_releases):
    noise = calibrate(target, 1e-5, rate, count, other_releases)
    assert epsilon([*other_releases, Release(noise, rate, count)], 1e-5) <= target
    assert epsilon([*other_releases, Release(0.995 * noise, rate, count)], 1e-5) > target


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="other releases spend"):
        calibrate(1.0, 1e-5, 0.1, 10, [Release(1.0)])
    for target, delta in (0.0, 1e-5), (math.nan, 1e-5), (1.0, 0.0), (1.0, 1.0):
        with pytest.raises(ValueError, match="must be"):
            calibrate(target, delta, 0.1, 10)
    for fields in [math.nan, 1.0, 1], [1.0, 1.5, 1], [1.0, 1.0, -1]:
        with pytest.raises(msgspec.ValidationError, match="A release needs"):
            msgspec.convert(fields, Release)
