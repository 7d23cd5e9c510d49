"""What a simulated job costs each device in data, and what an idle month costs it."""

import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from broker_server.monitoring.formatting import format_bytes
from broker_server.simulator.network_link import DataUsage

MAX_LISTED_DEVICES = 1000  # The summary lists at most this many devices, the most expensive first.


class DeviceBill(NamedTuple):
    """One device's bytes in both directions, from its first connection until the end of the delivery."""

    total_bytes: int  # The sum of the next three fields.
    mqtt_bytes: int
    tls_bytes: int
    tcp_ip_bytes: int
    connection_count: int
    idle_month_bytes: int  # The cost of 30 days without a job.

    @classmethod
    def from_usage(cls, usage: DataUsage, idle_month_bytes: float) -> "DeviceBill":
        """Return the counts of `usage` as integers."""
        layers = [round(count) for count in (usage.mqtt_bytes, usage.tls_bytes, usage.tcp_ip_bytes)]
        return cls(
            sum(layers), layers[0], layers[1], layers[2], usage.connection_count, round(idle_month_bytes)
        )


def summarize_bills(bills: Mapping[str, DeviceBill]) -> dict[str, Any]:
    """Return the median and the worst of each field of `bills`, and the bills of the devices by name."""
    columns = dict(zip(DeviceBill._fields, zip(*bills.values(), strict=True), strict=True))
    names = sorted(bills, key=lambda name: -bills[name].total_bytes)[:MAX_LISTED_DEVICES]
    return {
        "median": {field: statistics.median_high(values) for field, values in columns.items()},
        "worst": {field: max(values) for field, values in columns.items()},
        "devices": {name: bills[name]._asdict() for name in names},
    }


def format_bills(bills: Mapping[str, DeviceBill]) -> list[str]:
    """Return the lines of a table of the median and the worst of `bills`."""
    summary = summarize_bills(bills)
    titles = ("this job", "MQTT", "TLS", "TCP/IP", "connections", "idle month")
    lines = [
        "Data for each device, in both directions:",
        " " * 11 + "".join(f"{title:>13}" for title in titles),
    ]
    for row in ("median", "worst"):
        cells = [
            format_bytes(value) if field.endswith("_bytes") else f"{value:,}"
            for field, value in summary[row].items()
        ]
        lines.append(f"  {row:<9}" + "".join(f"{cell:>13}" for cell in cells))
    return lines
