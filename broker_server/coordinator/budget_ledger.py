"""The server's estimate of each device's privacy spending, and the least noise that lets a run finish.

Devices do the binding accounting themselves. An error here can only waste budget or end a run early.
A *weight* is the inverse of a noise multiplier.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedge.algorithms.fedavg import Float64Array
from fedge.privacy.correlated_noise import BUFFER_COUNT, build_strategy

LEDGER_VERSION = 1
NEVER = -(2**30)  # The round number of an event that has not happened.
_ROW_TYPE = np.dtype(
    [
        ("selection_count", "<i4"),
        ("selected_round", "<i4"),  # The last round that the device was charged for.
        ("available_round", "<i4"),  # The last round at whose start it was available.
        ("cost", "<f8"),
        # The sum of its weights as of `selected_round`, with each of the noise strategy's decays.
        ("weight_sums", "<f8", BUFFER_COUNT),
    ]
)
_EMPTY_ROW = np.array([(0, NEVER, NEVER, 0, 0)], _ROW_TYPE)
_MIN_WEIGHT = 1e-9
_BISECTION_COUNT = 24

DeviceMask: TypeAlias = NDArray[np.bool_]


class Ledger(msgspec.Struct):
    """One row for each device of the fleet. It is stored with the run, which checksums it."""

    version: int = msgspec.field(default=LEDGER_VERSION, name="version")
    # The training stage that was planned last, and its round.
    stage: int = msgspec.field(default=0, name="stage")
    round: int = msgspec.field(default=0, name="round")
    remaining_round_count: int = msgspec.field(default=1, name="remaining")  # This includes that round.
    # Whether the devices of that stage have been asked for their updates, which is when they are charged.
    is_charged: bool = msgspec.field(default=False, name="charged")
    # The mean weight of the rounds before that one, or 0 if there are none.
    mean_weight: float = msgspec.field(default=0.0, name="mean_weight")
    devices: list[str] = msgspec.field(default_factory=list, name="devices")
    data: bytearray = msgspec.field(default_factory=bytearray, name="rows")
    # Whether the devices of the planned stage may vote on the clipping norm.
    has_vote: bool = msgspec.field(default=False, name="vote")

    @property
    def rows(self) -> NDArray[np.void]:
        """A writable view of the rows, in the order of `devices`."""
        return np.frombuffer(self.data, _ROW_TYPE)

    def set_devices(self, devices: Sequence[str]) -> None:
        """Keep the rows of `devices` only, and add an empty one for each that is new."""
        if devices != self.devices:
            indices = {device: index for index, device in enumerate(self.devices)}
            rows = np.concatenate([self.rows, _EMPTY_ROW])[[indices.get(device, -1) for device in devices]]
            self.devices = list(devices)
            self.data = bytearray(rows.tobytes())

    def charge_selections(self, selection_counts: Mapping[str, int], weight: float, gap: int) -> None:
        """Charge each increase in `selection_counts` as the planned round, which had `weight` and `gap`."""
        rows = self.rows
        counts = np.array([selection_counts.get(device, 0) for device in self.devices], int)
        increases = counts - rows["selection_count"]
        rows["selection_count"] = counts
        if not self.is_charged:
            return
        is_selected = increases > 0
        sums = self._decay_weight_sums(is_selected, gap, 0)
        unit_cost = build_strategy(gap).compute_cost(weight, sums, self.remaining_round_count, self.has_vote)
        rows["cost"][is_selected] += increases[is_selected] * unit_cost
        rows["weight_sums"][is_selected] = sums + weight * increases[is_selected, None] * (gap > 1)
        rows["selected_round"][is_selected] = self.round

    def get_capacity(self, mask: DeviceMask, budget: float, gap: int, interval: int) -> "Capacity":
        """Return what the devices in `mask` can afford of `budget` each, from the planned round on.

        The noise is correlated for `gap`, and a device takes part at most once in `interval` rounds.
        """
        strategy = build_strategy(gap)
        correlations = strategy.compute_correlations(self.remaining_round_count)
        return Capacity(
            budget - self.rows["cost"][mask],
            strategy.compute_single_cost(self.remaining_round_count, self.has_vote),
            self._decay_weight_sums(mask, gap, interval) @ correlations,
            strategy.compute_repeat_factor(interval),
        )

    def _decay_weight_sums(self, mask: DeviceMask, gap: int, min_age: int) -> Float64Array:
        rows = self.rows[mask]
        ages = np.maximum(self.round - rows["selected_round"], min_age)
        return np.asarray(rows["weight_sums"] * build_strategy(gap).decays ** ages[:, None])


class Capacity(NamedTuple):
    """The budgets that some devices have left, and what further participations would cost."""

    remaining_costs: Float64Array
    # A device's next participation costs weight × (weight × `next_factor` + 2 × its overlap).
    next_factor: float
    overlaps: Float64Array
    repeat_factor: float  # Each one after that costs at most this times the squared weight.

    def count_participations(self, weight: float) -> Float64Array:
        """Return the number of participations with `weight` that each device can afford."""
        surplus = self.remaining_costs - weight * (weight * self.next_factor + 2 * self.overlaps)
        return np.asarray(np.maximum(1 + surplus // (self.repeat_factor * weight**2), 0))

    def find_max_weight(self, round_size: int, round_count: int, max_weight: float) -> float:
        """Return the largest weight up to `max_weight` that fills `round_count` rounds of `round_size`."""
        demand = min(round_size, len(self.overlaps)) * round_count

        def is_affordable(weight: float) -> bool:
            return bool(np.minimum(self.count_participations(weight), round_count).sum() >= demand)

        low, high = _MIN_WEIGHT, max_weight
        if is_affordable(high):
            return high
        for _ in range(_BISECTION_COUNT):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if is_affordable(middle) else (low, middle)
        return low
