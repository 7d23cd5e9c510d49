"""The compute speed, network quality and availability of the simulated devices."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from broker_server.simulator.network_link import DEFAULT_LINK, LINK_PRESETS, LinkProfile
from fedge.errors import FedgeError
from fedge.seeds import derive_seed

PerDeviceValue: TypeAlias = float | Sequence[float]  # One number for all devices, or one per device.

DEFAULT_EXAMPLES_PER_SECOND = 1000.0
_VALID_RANGES = {
    "speed": (1e-3, 1e15),
    "speed_spread": (1, 1e6),
    "bandwidth": (100, 1e15),
    "bandwidth_spread": (1, 1e4),
    "latency": (0, 10),
    "loss": (0, 0.3),
    "reset_seconds": (1, math.inf),
    "availability": (1e-3, 1),
    "online_seconds": (1, 1e9),
    "dropouts": (0, 0.99),
    "awake_seconds": (1, 1e9),
}


class DeviceProfile(NamedTuple):
    """The conditions of one device."""

    examples_per_second: float
    link: LinkProfile
    availability: float


@dataclass(frozen=True)
class FleetConditions:
    """The conditions of a simulated fleet. The field names are keywords of `simulate`."""

    speed: PerDeviceValue | None = None  # Examples per second. The default is enough to meet the deadline.
    speed_spread: float = 1.0  # The ratio of the highest speed to the lowest.
    # Names in LINK_PRESETS, as a list or separated by commas. Devices take them in rotation.
    link: str | Sequence[str] | None = None
    # This field, `latency`, `loss` and `reset_seconds` override the values of `link`, or of DEFAULT_LINK.
    bandwidth: PerDeviceValue | None = None  # Bytes per second in each direction.
    bandwidth_spread: float = 1.0  # The ratio of the highest bandwidth to the lowest.
    latency: float | None = None  # One-way latency in seconds.
    loss: float | None = None  # The probability that an IP packet is lost.
    reset_seconds: float | None = None  # The mean time between connection resets.
    availability: PerDeviceValue = 1.0  # The fraction of the time that a device is online.
    online_seconds: float = 600.0  # The mean duration of an online period.
    # The probability that a device disconnects for `round.deadline` seconds when it starts training.
    dropouts: float = 0.0
    # The seconds between a device's wakes, or the name of a preset. A device with 0 stays online.
    wake_every: PerDeviceValue | str = 0
    awake_seconds: float = 60.0  # A device loses power this long after it wakes, unless it has exited.

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _VALID_RANGES.items():
            values = getattr(self, name)
            if values is None:
                continue
            for value in np.asarray(values, float).ravel():
                if not minimum <= value <= maximum:
                    raise FedgeError(f"{name} must be from {minimum:g} to {maximum:g}, but is {value:g}.")
        self._list_links()

    @cached_property
    def has_default_network(self) -> bool:
        """Whether every device is always connected over `DEFAULT_LINK`."""
        return all(
            np.array_equal(getattr(self, field.name), cast(Any, field.default))
            for field in fields(self)
            if field.name not in ("speed", "speed_spread")
        )

    def sample_profiles(
        self, device_count: int, min_default_speed: float, job_seed: int
    ) -> list[DeviceProfile]:
        """Return `device_count` profiles. If `speed` is None, none is slower than `min_default_speed`.

        Raise `FedgeError` if a per-device list does not have `device_count` items.
        """
        rng = np.random.default_rng(derive_seed(job_seed, "conditions"))

        def apply_spread(name: str, values: PerDeviceValue, spread: float) -> NDArray[np.float64]:
            """Multiply `values` by shuffled, geometrically spaced factors that span the ratio `spread`."""
            if np.shape(values) not in ((), (device_count,)):
                raise FedgeError(f"{name} must be one number, or one for each of the {device_count} devices.")
            exponents = np.linspace(-0.5, 0.5, device_count) if device_count > 1 else np.zeros(1)
            return np.asarray(np.multiply(values, spread ** rng.permutation(exponents)), float)

        default_speed = max(DEFAULT_EXAMPLES_PER_SECOND, min_default_speed * math.sqrt(self.speed_spread))
        links = list(islice(cycle(self._list_links()), device_count))
        up_rates = [link.up_bytes_per_second for link in links] if self.bandwidth is None else self.bandwidth
        columns = (
            apply_spread("speed", default_speed if self.speed is None else self.speed, self.speed_spread),
            apply_spread("bandwidth", up_rates, self.bandwidth_spread),
            apply_spread("availability", self.availability, 1),
        )
        profiles = []
        for link, (speed, up_rate, availability) in zip(
            links, np.column_stack(columns).tolist(), strict=True
        ):
            if self.bandwidth is not None:
                link = link._replace(up_bytes_per_second=up_rate, down_bytes_per_second=up_rate)
            elif up_rate != link.up_bytes_per_second:
                down_rate = link.down_bytes_per_second * up_rate / link.up_bytes_per_second
                link = link._replace(up_bytes_per_second=up_rate, down_bytes_per_second=down_rate)
            profiles.append(DeviceProfile(speed, link, availability))
        return profiles

    def _list_links(self) -> list[LinkProfile]:
        """Return the profiles that `link` names, with the overrides. Raise `FedgeError` if one is unknown."""
        links = [DEFAULT_LINK]
        if self.link is not None:
            names = self.link.split(",") if isinstance(self.link, str) else list(self.link)
            if not names or not set(names) <= LINK_PRESETS.keys():
                raise FedgeError(
                    f"link must be one or more of {', '.join(LINK_PRESETS)}, but is {self.link!r}."
                )
            links = [LINK_PRESETS[name] for name in names]
        values = {"latency_seconds": self.latency, "loss": self.loss, "reset_seconds": self.reset_seconds}
        overrides = {name: value for name, value in values.items() if value is not None}
        return [link._replace(**overrides) for link in links]

    def sample_period_seconds(self, availability: float, is_online: bool, rng: random.Random) -> float:
        """Draw the duration of an online or an offline period for a device with `availability`."""
        seconds = rng.expovariate(1 / self.online_seconds)
        return seconds if is_online else seconds * (1 / availability - 1)
