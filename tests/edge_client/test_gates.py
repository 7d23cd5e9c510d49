"""Tests of the gates, the available memory and the monthly traffic budget."""

import argparse
import os
from datetime import UTC, datetime
from functools import partial

import pytest

from edge_client import gates
from edge_client.resources import available_memory, traffic_budget
from edge_client.resources.traffic_budget import MonthlyBudget, parse_size
from fedge.errors import FedgeError
from fedge.protocol.reasons import ReasonCode


@pytest.fixture
def write_attributes(tmp_path, monkeypatch):
    """Return a function that writes attribute files into a fake /sys, /proc and /run."""
    monkeypatch.setattr(gates, "SYSFS", tmp_path)
    monkeypatch.setattr(available_memory, "FILESYSTEM_ROOT", tmp_path)
    monkeypatch.setattr(traffic_budget, "CLOCK_SYNCHRONIZED_FILE", tmp_path / "run/synchronized")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def write_files(directory, **attributes):
        (tmp_path / directory).mkdir(parents=True, exist_ok=True)
        for name, value in attributes.items():
            (tmp_path / directory / name).write_text(f"{value}\n")

    return write_files


def create_gate(*flags, **options):
    """Return the one gate that the command-line `flags` enable."""
    parser = argparse.ArgumentParser()
    gates.add_arguments(parser)
    (gate,) = gates.create_gates(parser.parse_args(flags), **options)
    return gate


@pytest.mark.parametrize(
    "flag",
    [
        "--only-charging",
        "--min-battery=0",
        "--min-battery=101",
        "--max-temperature=70",
        "--max-temperature=nan",
        "--only-unmetered",
        "--hours=night",
        "--hours=8-8",
        "--hours=22-25",
    ],
)
def test_missing_sensor_or_invalid_value_fails_at_startup(write_attributes, flag):
    write_attributes("power_supply/mouse", type="Battery", scope="Device", capacity=90, status="Charging")
    with pytest.raises(FedgeError, match=flag.partition("=")[0]):
        create_gate(flag)


def test_gate_is_closed_until_a_late_sensor_appears(write_attributes):
    gate = create_gate("--max-temperature=70", waits_for_sensors=True)
    assert "no temperature sensor" in gate() and gate().code == ReasonCode.TEMPERATURE_UNREADABLE
    write_attributes("thermal/thermal_zone0", temp=40_000)
    assert gate() is None
    with pytest.raises(FedgeError, match="from 0 to 100"):
        create_gate("--min-battery=101", waits_for_sensors=True)


def test_charging_gate_follows_battery_and_charger_state(write_attributes):
    write_attributes("power_supply/BAT0", type="Battery", status="Discharging")
    gate = create_gate("--only-charging")
    assert gate() == "not charging"
    write_attributes("power_supply/BAT0", status="Full")
    assert gate() is None
    write_attributes("power_supply/AC", type="Mains", online=0)
    assert gate() == "not charging"
    write_attributes("power_supply/usb", type="USB", online=2)
    assert gate() is None


def test_battery_gate_compares_level_with_minimum(write_attributes):
    write_attributes("power_supply/gauge", type="Battery", charge_now=780, charge_full=2000)
    gate = create_gate("--min-battery", "40")
    assert gate() == "the battery is at 39%, below 40%"
    write_attributes("power_supply/gauge", capacity=40)
    assert gate() is None
    write_attributes("power_supply/gauge", present=0)
    assert "can't be read" in gate()


def test_temperature_gate_uses_hottest_zone(write_attributes):
    for zone, millidegrees in enumerate((-5000, 69_900, "")):
        write_attributes(f"thermal/thermal_zone{zone}", temp=millidegrees)
    gate = create_gate("--max-temperature", "70")
    assert gate() is None
    write_attributes("thermal/thermal_zone0", temp=81_250)
    assert "81.2 °C" in gate()


@pytest.mark.parametrize(("state", "allowed"), [*enumerate([False, False, True, False, True])])
def test_unmetered_gate_follows_network_manager_state(write_attributes, tmp_path, state, allowed):
    write_attributes("bin", busctl=f"#!/bin/sh\necho u {state}")
    (tmp_path / "bin/busctl").chmod(0o755)
    assert (create_gate("--only-unmetered")() is None) == allowed


@pytest.mark.parametrize(
    ("span", "expected"),
    [("22:30-6", [0, 1, 2, 3, 4, 5, 23]), ("9-12", [9, 10, 11]), ("22-24", [22, 23]), ("0-24", [*range(24)])],
)
def test_hours_gate_is_open_only_within_span(span, expected):
    open_hours = [
        hour for hour in range(24) if not gates.create_hours_gate(span, partial(datetime, 2030, 1, 1, hour))()
    ]
    assert open_hours == expected


def test_available_memory_is_minimum_over_all_limits(write_attributes):
    assert available_memory.get_available_memory() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    write_attributes("proc", meminfo="MemFree: 1 kB\nMemAvailable:    900 kB")
    assert available_memory.get_available_memory() == 900 * 1024
    write_attributes("proc/self", cgroup="4:memory:/box\n3:cpu:/\n0::/slice/unit")
    stat = {"memory.stat": "anon 70\nactive_file 10\ninactive_file 20\ntotal_inactive_file 5"}
    write_attributes("sys/fs/cgroup/slice/unit", **stat, **{"memory.max": "max", "memory.current": 100})
    write_attributes("sys/fs/cgroup/slice", **stat, **{"memory.max": 1000, "memory.current": 100})
    assert available_memory.get_available_memory() == 930
    write_attributes(
        "sys/fs/cgroup/memory", **stat, **{"memory.limit_in_bytes": 500, "memory.usage_in_bytes": 100}
    )
    assert available_memory.get_available_memory() == 405


def open_budget(directory, year, month):
    """Open the 1 MB budget in `directory`, with the clock fixed in `year` and `month`."""
    return MonthlyBudget(directory / "budget.json", 10**6, datetime(year, month, 9, tzinfo=UTC).timestamp)


def test_budget_batches_writes_and_never_undercounts_after_kill(tmp_path, monkeypatch):
    writes = []
    write_atomically = traffic_budget.write_atomically
    monkeypatch.setattr(
        traffic_budget, "write_atomically", lambda *arguments: writes.append(write_atomically(*arguments))
    )
    budget = open_budget(tmp_path, 2030, 5)
    for _ in range(999):
        budget.record_traffic(1000)
        assert 0 <= open_budget(tmp_path, 2030, 5).spent_bytes - budget.spent_bytes <= 10_000
    assert len(writes) <= 100
    budget.close()
    reopened = open_budget(tmp_path, 2030, 5)
    assert (reopened.spent_bytes, reopened()) == (999_000, None)
    reopened.record_traffic(1000)
    assert reopened() == "this month's budget of 1 MB is spent"


def test_wrong_clock_neither_renews_nor_permanently_exhausts_budget(write_attributes, tmp_path):
    open_budget(tmp_path, 2030, 12).record_traffic(10**6)
    open_budget(tmp_path, 1970, 1).record_traffic(1)
    assert open_budget(tmp_path, 2030, 12)()
    assert open_budget(tmp_path, 2031, 1)() is None
    open_budget(tmp_path, 2099, 1).record_traffic(10**6)
    write_attributes("run", synchronized="")
    corrected = open_budget(tmp_path, 2031, 1)
    corrected.record_traffic(1)
    assert corrected()
    assert open_budget(tmp_path, 2031, 2)() is None


def test_budget_file_of_unknown_version_is_rejected(tmp_path):
    (tmp_path / "budget.json").write_text('{"version": 2, "month": 1, "spent": 1}')
    with pytest.raises(FedgeError, match="version"):
        open_budget(tmp_path, 2030, 1)


def test_budget_opens_without_a_checksum_and_detects_corruption(tmp_path):
    path = tmp_path / "budget.json"
    path.write_text('{"version":1,"month":24360,"spent":700}')
    budget = open_budget(tmp_path, 2030, 1)
    budget.record_traffic(7)
    budget.close()
    assert open_budget(tmp_path, 2030, 1).spent_bytes == 707
    path.write_text(path.read_text().replace(":707", ":107"))
    with pytest.raises(FedgeError, match="checksum"):
        open_budget(tmp_path, 2030, 1)


def test_parse_size_accepts_units_and_rejects_negative_values():
    assert [parse_size(text) for text in ("200MB", "1.5 gb", "2KiB", "7")] == [2e8, 1.5e9, 2048, 7]
    with pytest.raises(FedgeError, match="200MB"):
        parse_size("-1MB")
