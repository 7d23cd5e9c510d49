"""Fair selection among sleeping devices, which fill a round in the order of their wakes.

That order repeats, so without a restriction some devices would always train, and others always evaluate.
"""

import math
from typing import NamedTuple

MAX_SELECTION_LAG = 1  # A device may trail the median selection count by this much.


class Candidate(NamedTuple):
    """A sleeping device. The fields are in the order of their priority."""

    selection_count: int
    due_at: float
    device: str


def choose_deferred_devices(
    candidates: list[Candidate], unknown_count: float, round_size: int, round_number: int
) -> set[str]:
    """Return those of `candidates` that must not be among the `round_size` devices of round `round_number`.

    `unknown_count` further devices have not woken yet, and come before any that has been selected.
    """
    if not candidates:
        return set()
    candidates = sorted(candidates)
    eligible_count = max(round_size, len(candidates) // 2)
    # Waiting for particular devices takes up to a period, so it happens only once in a pass over the fleet.
    lag = candidates[len(candidates) // 2].selection_count - candidates[0].selection_count
    if lag > MAX_SELECTION_LAG and round_number % math.ceil(len(candidates) / round_size) == 0:
        eligible_count = round_size
    deferred = candidates[int(max(eligible_count - unknown_count, 0)) :]
    return {candidate.device for candidate in deferred if candidate.selection_count}
