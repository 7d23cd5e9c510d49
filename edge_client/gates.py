"""Gates: conditions under which a device may train. An application can add any `Gate` of its own."""

import argparse
import logging
import re
import subprocess
from collections.abc import Callable
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import TypeAlias

from edge_client.failures import CodedError, CodedText
from fedge.errors import FedgeError
from fedge.protocol.reasons import ReasonCode

# A gate returns the reason not to train now, which goes to the device's log, or None if it is open.
Gate: TypeAlias = Callable[[], str | None]

SYSFS = Path("/sys/class")
_NETWORK_MANAGER = "org.freedesktop.NetworkManager"
_UNMETERED_STATES = ("2", "4")  # NM_METERED_NO and NM_METERED_GUESS_NO.
_TIME_PATTERN = r"(\d{1,2})(?::([0-5]\d))?"
_MINUTES_PER_DAY = 24 * 60

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of the built-in gates to `parser`."""
    group = parser.add_argument_group("when to train")
    group.add_argument("--only-charging", action="store_true", help="only on external power")
    group.add_argument(
        "--min-battery", type=float, metavar="PERCENT", help="only at or above this battery level"
    )
    group.add_argument(
        "--max-temperature", type=float, metavar="CELSIUS", help="only at or below this temperature"
    )
    group.add_argument("--only-unmetered", action="store_true", help="only on an unmetered link")
    group.add_argument("--hours", metavar="22:00-06:00", help="only in these local hours")


def create_gates(args: argparse.Namespace, waits_for_sensors: bool = False) -> list[Gate]:
    """Return the gates that `args` enables.

    Raise FedgeError if a sensor is absent. With `waits_for_sensors`, its gate is instead closed until the
    sensor appears, since a driver may load after the device has started.
    """
    factories: list[Callable[[], Gate]] = []
    if args.hours is not None:
        factories.append(partial(create_hours_gate, args.hours))
    if args.only_charging:
        factories.append(create_charging_gate)
    if args.min_battery is not None:
        factories.append(partial(create_battery_gate, args.min_battery))
    if args.max_temperature is not None:
        factories.append(partial(create_temperature_gate, args.max_temperature))
    if args.only_unmetered:
        factories.append(create_unmetered_gate)
    return [_defer_gate(factory) if waits_for_sensors else factory() for factory in factories]


def _defer_gate(create_gate: Callable[[], Gate]) -> Gate:
    """Return a gate that is closed while `create_gate` finds no sensor. Invalid arguments still raise."""
    get_gate = cache(create_gate)

    def check_gate() -> str | None:
        try:
            gate = get_gate()
        except CodedError as error:
            return CodedText(str(error), error.code)
        return gate()

    try:
        return get_gate()
    except CodedError as error:
        log.warning("%s Waiting for it.", error)
        return check_gate


def create_charging_gate() -> Gate:
    """Return a gate that is open while the device is on external power."""
    if _is_on_external_power() is None:
        raise _make_missing_sensor_error(
            "--only-charging", "charger or battery", "power_supply", ReasonCode.BATTERY_UNREADABLE
        )

    def check_gate() -> str | None:
        return None if _is_on_external_power() else CodedText("not charging", ReasonCode.NOT_CHARGING)

    return check_gate


def create_battery_gate(percent: float) -> Gate:
    """Return a gate that is open while the battery level is at least `percent`."""
    if not 0 <= percent <= 100:
        raise FedgeError(f"--min-battery is a percentage from 0 to 100, not {percent:g}.")
    if _read_battery_percent() is None:
        raise _make_missing_sensor_error(
            "--min-battery", "battery level", "power_supply", ReasonCode.BATTERY_UNREADABLE
        )

    def check_gate() -> str | None:
        level = _read_battery_percent()
        if level is None:
            return CodedText("the battery level can't be read", ReasonCode.BATTERY_UNREADABLE)
        if level >= percent:
            return None
        return CodedText(f"the battery is at {level:.0f}%, below {percent:g}%", ReasonCode.BATTERY_LOW)

    return check_gate


def create_temperature_gate(celsius: float) -> Gate:
    """Return a gate that is open while no thermal zone exceeds `celsius`."""
    if not 0 < celsius <= 150:
        raise FedgeError(f"--max-temperature is in degrees Celsius, up to 150, not {celsius:g}.")
    if _read_max_temperature() is None:
        raise _make_missing_sensor_error(
            "--max-temperature", "temperature sensor", "thermal", ReasonCode.TEMPERATURE_UNREADABLE
        )

    def check_gate() -> str | None:
        temperature = _read_max_temperature()
        if temperature is None:
            return CodedText("the temperature can't be read", ReasonCode.TEMPERATURE_UNREADABLE)
        if temperature <= celsius:
            return None
        return CodedText(
            f"the temperature is {temperature:.1f} °C, above {celsius:g} °C", ReasonCode.TEMPERATURE_HIGH
        )

    return check_gate


def create_unmetered_gate() -> Gate:
    """Return a gate that is open while NetworkManager reports an unmetered connection."""
    if _query_metered_state() is None:
        raise CodedError(
            "--only-unmetered asks NetworkManager through busctl, and got no answer. "
            "Start NetworkManager, or use --monthly-budget instead.",
            ReasonCode.LINK_METERED,
        )

    def check_gate() -> str | None:
        if _query_metered_state() in _UNMETERED_STATES:
            return None
        return CodedText("the link is not known to be unmetered", ReasonCode.LINK_METERED)

    return check_gate


def create_hours_gate(span: str, get_time: Callable[[], datetime] = datetime.now) -> Gate:
    """Return a gate that is open during `span`, a range of local times such as "22:00-06:00"."""
    match = re.fullmatch(f"{_TIME_PATTERN}-{_TIME_PATTERN}", span.replace(" ", ""))
    start_minute = end_minute = 0
    if match:
        start_minute = int(match[1]) * 60 + int(match[2] or 0)
        end_minute = int(match[3]) * 60 + int(match[4] or 0)
    if start_minute == end_minute or start_minute >= _MINUTES_PER_DAY or end_minute > _MINUTES_PER_DAY:
        raise FedgeError(f"--hours takes two different times, such as 22:00-06:00 or 9-17, not {span!r}.")
    duration_minutes = (end_minute - start_minute) % _MINUTES_PER_DAY or _MINUTES_PER_DAY

    def check_gate() -> str | None:
        time = get_time()
        minutes_since_start = (time.hour * 60 + time.minute - start_minute) % _MINUTES_PER_DAY
        if minutes_since_start < duration_minutes:
            return None
        return CodedText(f"outside the hours {span}", ReasonCode.OUTSIDE_HOURS)

    return check_gate


def _make_missing_sensor_error(flag: str, sensor_name: str, sysfs_class: str, code: ReasonCode) -> CodedError:
    return CodedError(
        f"{flag}: there is no {sensor_name} in {SYSFS / sysfs_class}. Load its driver, or drop the flag.",
        code,
    )


def _read_text(path: Path) -> str:
    """Return the sysfs attribute at `path`, or an empty string if it is absent or unreadable."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _read_integer(path: Path) -> int | None:
    text = _read_text(path)
    return int(text) if text.removeprefix("-").isdigit() else None


def _list_power_supplies(batteries: bool) -> list[Path]:
    """Return the system's batteries, or else its chargers. The scope Device marks a peripheral's."""
    return [
        supply
        for supply in (SYSFS / "power_supply").glob("*")
        if (_read_text(supply / "type") in ("Battery", "UPS")) == batteries
        and _read_text(supply / "scope") != "Device"
        and _read_text(supply / "present") != "0"
    ]


def _is_on_external_power() -> bool | None:
    """Return whether a charger is connected, even to a full battery, or None if that is unknown."""
    online_flags = [_read_integer(supply / "online") for supply in _list_power_supplies(batteries=False)]
    battery_statuses = {_read_text(supply / "status") for supply in _list_power_supplies(batteries=True)} - {
        "",
        "Unknown",
    }
    if any(online_flags) or "Charging" in battery_statuses:
        return True
    if 0 in online_flags or "Discharging" in battery_statuses:
        return False
    return True if battery_statuses else None


def _read_battery_percent() -> float | None:
    """Return the mean charge of all batteries in percent, or None if none reports it."""
    levels: list[float] = []
    for battery in _list_power_supplies(batteries=True):
        capacity = _read_integer(battery / "capacity")
        if capacity is not None:
            levels.append(capacity)
            continue
        for unit in ("energy", "charge"):
            current = _read_integer(battery / f"{unit}_now")
            full = _read_integer(battery / f"{unit}_full")
            if current is not None and full:
                levels.append(100 * current / full)
                break
    return sum(levels) / len(levels) if levels else None


def _read_max_temperature() -> float | None:
    """Return the highest temperature of any thermal zone in degrees Celsius, or None."""
    readings = map(_read_integer, (SYSFS / "thermal").glob("thermal_zone*/temp"))
    return max((millidegrees / 1000 for millidegrees in readings if millidegrees is not None), default=None)


def _query_metered_state() -> str | None:
    """Return NetworkManager's Metered property, or None if it cannot be queried."""
    path = "/" + _NETWORK_MANAGER.replace(".", "/")
    command = ["busctl", "--system", "get-property", _NETWORK_MANAGER, path, _NETWORK_MANAGER, "Metered"]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return process.stdout.strip().removeprefix("u ")
