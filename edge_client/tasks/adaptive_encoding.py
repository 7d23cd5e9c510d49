"""Encodes an update with the auto codec, as coarsely as the task and the device's own loss allow."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edge_client.tasks.pending_change import PendingChange
from fedge import tolerances
from fedge.algorithms.fedavg import StateArrays
from fedge.model.layout import Layout, Vector, compute_norm

# The residual may add between these fractions of the device's loss. Within them, the fraction is
# DRIFT_FACTOR times the square of the one that an error as large as the whole change would add. A device
# whose data pulls far from the published model tolerates more, since most of its change is averaged away.
MIN_LOSS_INCREASE = 0.001
MAX_LOSS_INCREASE = 0.05
DRIFT_FACTOR = 0.2
# One batch measures the limit on the residual's norm to about this factor.
MEASUREMENT_MARGIN = 1.5
# A measurement has this weight against the earlier ones, unless the residual exceeds it by OUTLIER_RATIO.
# A limit that fluctuated would cost more in the rounds that flush the residual than it saved in the others.
SMOOTHING_WEIGHT = 0.4
OUTLIER_RATIO = 3.0
# A limit that is clearly above the residual is trusted for this many further updates, and one that is just
# above it for half as many.
MAX_UNMEASURED_UPDATES = 4
MAX_ATTEMPTS = 4
MAX_TOLERANCE = 0.99

_MAX_REPORTED_NORM = 1e30  # The server refuses an infinite scalar.
_LIMIT_KEY = "@error limit"


class EncodedUpdate(NamedTuple):
    """An update's payload, and what the device keeps and reports with it."""

    payload: bytes
    residual: Vector
    max_error_norm: float  # The norm of an error that was measured to be harmless.


def encode_adaptively(
    change: PendingChange, layout: Layout, max_tolerance: float, state: StateArrays
) -> EncodedUpdate:
    """Encode `change` within `max_tolerance`. `state` keeps the last measurement between rounds."""
    # The limit is stored as a tolerance, since it shrinks with the change while a model converges.
    measured_tolerance, trusted_count = map(float, state.get(_LIMIT_KEY, (math.inf, 0)))
    change_norm = _estimate_norm(change.get_values()[: layout.parameters]) or 1.0
    tolerance = tolerances.limit_for_small_model(min(max_tolerance, MAX_TOLERANCE), layout.parameters)

    def encode_within(max_norm: float) -> EncodedUpdate:
        payload, residual = change.encode_and_subtract(layout, min(tolerance, max_norm / change_norm))
        return EncodedUpdate(payload, residual, max_norm)

    encoded = encode_within(measured_tolerance * change_norm)
    if trusted_count and tolerance < measured_tolerance < math.inf:
        state[_LIMIT_KEY] = np.array([measured_tolerance, trusted_count - 1])
        return encoded
    encoded = _measure_error_limit(encoded, change, encode_within)
    margin = encoded.max_error_norm / change_norm / max(tolerance, 1e-30)
    trusted_count = MAX_UNMEASURED_UPDATES if margin > MEASUREMENT_MARGIN else MAX_UNMEASURED_UPDATES // 2
    # An exact payload measures nothing, so its limit could never rise again.
    is_exact = not _estimate_norm(encoded.residual)
    measured_tolerance = math.inf if is_exact else encoded.max_error_norm / change_norm
    state[_LIMIT_KEY] = np.array([measured_tolerance, trusted_count])
    return encoded._replace(max_error_norm=min(encoded.max_error_norm, _MAX_REPORTED_NORM))


def _measure_error_limit(
    encoded: EncodedUpdate, change: PendingChange, encode_within: Callable[[float], EncodedUpdate]
) -> EncodedUpdate:
    """Return `encoded` with a newly measured limit, or a finer encoding if its residual is far larger."""
    if not _estimate_norm(encoded.residual):
        return encoded
    drift = min(change.measure_drift(), 1.0)
    allowed_increase = min(max(DRIFT_FACTOR * drift**2, MIN_LOSS_INCREASE), MAX_LOSS_INCREASE)
    previous_limit = encoded.max_error_norm
    for attempt in range(MAX_ATTEMPTS):
        error_norm = _estimate_norm(encoded.residual)
        if not error_norm:
            break
        increase = change.measure_residual()
        limit = error_norm * math.sqrt(allowed_increase / max(increase, 1e-12))
        if not attempt and 0 < previous_limit < math.inf and error_norm <= OUTLIER_RATIO * limit:
            smoothed_limit = previous_limit * min(limit / previous_limit, OUTLIER_RATIO) ** SMOOTHING_WEIGHT
            return encoded._replace(max_error_norm=smoothed_limit)
        if error_norm <= MEASUREMENT_MARGIN * limit:
            return encoded._replace(max_error_norm=limit)
        encoded = encode_within(limit)
    return encoded


def _estimate_norm(values: Vector) -> float:
    """Return the norm of `values` in float32, which is several times as fast, unless that is out of range."""
    norm = math.sqrt(np.einsum("i,i->", values, values))
    return norm if 1e-15 < norm < 1e15 else compute_norm(values)
