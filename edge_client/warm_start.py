"""The warm start of a slow device, whose training continues from its last partial update.

A device that does the fraction f of its steps starts from the published model plus (1 - f) times its last
update, and sends the sum. After about 1 / f rounds, that approximates the update of a complete training.
"""

from typing import NamedTuple

import numpy as np

from edge_client.residual import store_residual, take_residual
from fedge.algorithms.fedavg import StateArrays
from fedge.model.layout import Vector

_CHANGE_KEY = "@warm start"
_METADATA_KEY = "@warm start metadata"


class WarmStart(NamedTuple):
    """A change of the parameters, and the fraction of a complete training that it stands for."""

    change: Vector
    progress: float


def take_warm_start(state: StateArrays, round_number: int) -> WarmStart | None:
    """Remove the last partial update from `state`, and return it decayed to `round_number`, if it exists."""
    change = take_residual(state, _CHANGE_KEY)
    if change is None:
        return None
    progress, step_fraction, stored_round = state.pop(_METADATA_KEY).tolist()
    decay = (1 - step_fraction) ** max(round_number - stored_round, 1)
    change *= np.float32(decay)
    return WarmStart(change, decay * progress)


def add_warm_start(update: Vector, step_fraction: float, previous: WarmStart) -> WarmStart:
    """Return `previous` plus the parameters' `update`, scaled down if that exceeds one complete training.

    The result reuses the vector of `previous`.
    """
    progress = previous.progress + step_fraction
    change = np.add(previous.change, update, out=previous.change)
    change /= np.float32(max(progress, 1))
    return WarmStart(change, min(progress, 1))


def store_warm_start(
    state: StateArrays, warm_start: WarmStart, step_fraction: float, round_number: int, seed: int
) -> None:
    """Put `warm_start` in `state`. The device has done `step_fraction` of its steps in `round_number`."""
    store_residual(state, warm_start.change, seed, _CHANGE_KEY)
    state[_METADATA_KEY] = np.array([warm_start.progress, step_fraction, round_number])
