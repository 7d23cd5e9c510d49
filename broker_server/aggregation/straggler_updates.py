"""Gives a slow device its full share of a round, although its update is partial, late or still in progress.

Local training saturates, so dividing a partial update by its fraction of the steps (FedNova; Wang et al.,
2020) overshoots. The norm of the round's complete updates shows how far the remaining steps would have gone.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from broker_server.stage.journal import JournalEntry, PayloadLocation, StoredPayload
from fedge.algorithms.fedavg import Float64Array, StateArrays
from fedge.protocol.update_report import FRACTION_KEY

# The stored late updates may take twice the size of a float32 model, plus a minimum for small models.
MAX_STORED_BYTES_PER_WEIGHT = 8
MIN_STORED_BYTES = 2**22

_LATE_UPDATES_KEY = "@late updates"  # In the algorithm's state.
_NO_LOCATION = PayloadLocation("", 0, 0)


def compute_reference_norm(norms: Float64Array, fractions: Float64Array, min_count: int) -> float:
    """Return the median norm of the complete updates, or of the `min_count` that are most nearly complete."""
    count = max(int(np.sum(fractions == 1)), min_count)
    return float(np.median(norms[np.argsort(-fractions, kind="stable")[:count]]))


def compute_scale_factors(
    norms: Float64Array, max_factors: Float64Array, is_late: np.ndarray, reference_norm: float
) -> Float64Array:
    """Return the factors, up to `max_factors`, that bring `norms` closest to `reference_norm`.

    Only an update that `is_late` may shrink, because the model has since made part of its progress.
    """
    factors = np.clip(reference_norm / np.maximum(norms, 1e-30), ~is_late, max_factors)
    return np.asarray(factors, float)


class _LateUpdate(msgspec.Struct, array_like=True):
    """The stored form of a late or partial update."""

    entry: JournalEntry
    round: int  # The round in which it arrived.
    payload: bytes


class ReusedUpdates(NamedTuple):
    """The stored updates that stand in for the running tasks of a round."""

    entries: list[JournalEntry]
    payloads: list[StoredPayload]  # They are in memory, where a cluster's workers cannot read them.
    next_state: StateArrays  # To be merged into the algorithm's state.


def reuse_late_updates(
    algorithm_state: StateArrays,
    updates: Sequence[tuple[JournalEntry, StoredPayload]],
    late_devices: Collection[str],
    stage_number: int,
    rounds: range,
    weight_count: int,
) -> ReusedUpdates:
    """Return the stored update of each of `late_devices`, and store the late and partial `updates`.

    As in MIFA (Gu et al., 2021), a device then counts in every round that it works on. `rounds` ends with the
    current round, and an update that arrived before its start is discarded.
    """
    encoded = algorithm_state.get(_LATE_UPDATES_KEY)
    stored = [] if encoded is None else msgspec.msgpack.decode(encoded.data, type=list[_LateUpdate])
    kept = {update.entry.device: update for update in stored if update.round in rounds}
    reused = [update for device, update in kept.items() if device in late_devices]
    for entry, _ in updates if kept else ():
        kept.pop(entry.device, None)
    free_bytes = MAX_STORED_BYTES_PER_WEIGHT * weight_count + MIN_STORED_BYTES
    free_bytes -= sum(len(update.payload) for update in kept.values())
    for entry, payload in updates:
        is_straggler = entry.stage < stage_number or FRACTION_KEY in entry.scalars
        if is_straggler and len(payload.data) <= free_bytes:
            kept[entry.device] = _LateUpdate(entry, rounds[-1], bytes(payload.data))
            free_bytes -= len(payload.data)
    next_state = {}
    if stored or kept:
        next_state[_LATE_UPDATES_KEY] = np.frombuffer(msgspec.msgpack.encode(list(kept.values())), np.uint8)
    payloads = [StoredPayload(memoryview(update.payload), _NO_LOCATION) for update in reused]
    return ReusedUpdates([update.entry for update in reused], payloads, next_state)
