"""The part of a fleet that a job's `[fleet]` table selects, which is all that its run sees."""

from broker_server.fleet.registry import FleetRegistry, FleetSummary
from fedge.settings import Fleet

_GENERATED_NAME_SUFFIX = "-00000000"  # A device appends such a suffix to the name of a shared invite.


class SelectedFleet:
    """A view of `registry` with only the devices that `selector` matches."""

    def __init__(self, registry: FleetRegistry, selector: Fleet) -> None:
        self.devices: frozenset[str] | None = None  # None means every device.
        self.size = 0
        self.has_open_shared_invite = False
        self._registry = registry
        self._selector = selector
        self._summary: FleetSummary | None = None

    def refresh_devices(self, summary: FleetSummary) -> bool:
        """Apply the registry's latest `summary`, and return whether `devices` has changed."""
        if summary is self._summary:
            return False
        self._summary = summary
        selector = self._selector
        if not (selector.names or selector.tags):
            self.size = summary.size
            self.has_open_shared_invite = summary.has_open_shared_invite
            return False
        previous_devices = self.devices
        device_tags = self._registry.read_device_tags()
        self.devices = frozenset(
            name for name, tags in device_tags.items() if selector.selects_device(name, tags)
        )
        self.size = len(self.devices)
        self.has_open_shared_invite = any(
            selector.selects_device(name + _GENERATED_NAME_SUFFIX, tags)
            for name, tags in self._registry.read_shared_invite_tags().items()
        )
        return self.devices != previous_devices

    def list_device_names(self) -> list[str]:
        """Return the names of the devices that count toward `size`."""
        return self._registry.list_device_names() if self.devices is None else sorted(self.devices)

    def read_wake_periods(self) -> dict[str, float]:
        """Return the selected devices' part of `FleetRegistry.read_wake_periods`."""
        periods = self._registry.read_wake_periods()
        return {name: period for name, period in periods.items() if self._has_device(name)}

    def write_wake_periods(self, periods: dict[str, float]) -> None:
        """Replace the result of `read_wake_periods`, and keep the periods of all other devices."""
        stored = self._registry.read_wake_periods()
        other_periods = {name: period for name, period in stored.items() if not self._has_device(name)}
        self._registry.write_wake_periods(other_periods | periods)

    def _has_device(self, name: str) -> bool:
        return self.devices is None or name in self.devices
