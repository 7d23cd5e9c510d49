"""Measurement of a round's cost, separately for devices' first and later selections."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.table import Column, Table

from broker_server.load_test.harness import CounterSample, LoadTestHarness, get_peak_memory_mib


class LoadTestResult(NamedTuple):
    """The averages over some rounds of a load test. The field names are the JSON keys of `fedge bench`."""

    devices: int
    devices_a_round: int
    parameters: int
    turn: str  # It is "first" while devices download the whole model, and "later" once they download deltas.
    rounds: int
    seconds_a_round: float
    updates_per_second: float  # This uses wall-clock time, so it includes the generator and the broker.
    updates_per_server_second: float  # This and the next rate use CPU time.
    updates_per_broker_second: float
    messages_an_update: float  # Only messages from devices are counted.
    bytes_up_an_update: float
    bytes_down_an_update: float
    server_mebibytes: float  # The server's peak resident set size so far.


def run_load_test(
    device_count: int,
    parameter_count: int,
    fraction: float,
    round_count: int,
    brokers: str,
    server_arguments: Sequence[str] = (),
) -> Iterator[LoadTestResult]:
    """Run a load test in which each round selects `fraction` of the devices.

    Yield a result for the rounds that select devices for the first time, if there are any after round 1,
    and one for `round_count` further rounds. `LoadTestHarness` describes the other parameters.
    """
    devices_per_round = max(round(fraction * device_count), 1)
    with LoadTestHarness(
        device_count, devices_per_round, parameter_count, brokers, server_arguments
    ) as harness:

        def summarize_interval(start: CounterSample, end: CounterSample, label: str) -> LoadTestResult:
            rounds = end.round_count - start.round_count
            updates = end.update_count - start.update_count
            elapsed_seconds = end.timestamp - start.timestamp
            server_cpu_seconds = end.server_cpu_seconds - start.server_cpu_seconds
            broker_cpu_seconds = end.broker_cpu_seconds - start.broker_cpu_seconds
            return LoadTestResult(
                devices=device_count,
                devices_a_round=devices_per_round,
                parameters=harness.plan.layout.size,
                turn=label,
                rounds=rounds,
                seconds_a_round=elapsed_seconds / rounds,
                updates_per_second=updates / (elapsed_seconds or math.nan),
                updates_per_server_second=updates / (server_cpu_seconds or math.nan),
                updates_per_broker_second=updates / (broker_cpu_seconds or math.nan),
                messages_an_update=(end.message_count - start.message_count) / updates,
                bytes_up_an_update=(end.bytes_up - start.bytes_up) / updates,
                bytes_down_an_update=(end.bytes_down - start.bytes_down) / updates,
                server_mebibytes=get_peak_memory_mib(harness.server.pid),
            )

        after_enrollment = harness.run_until_round(1)  # Round 1 includes enrollment, so it is not measured.
        after_first_pass = harness.run_until_round(math.ceil(device_count / devices_per_round))
        if after_first_pass.round_count > after_enrollment.round_count:
            yield summarize_interval(after_enrollment, after_first_pass, "first")
        after_last_round = harness.run_until_round(after_first_pass.round_count + round_count)
        yield summarize_interval(after_first_pass, after_last_round, "later")


def format_results_table(results: Sequence[LoadTestResult]) -> Table:
    """Return a table with one row for each of `results`."""
    headings = "devices", "per round", "parameters", "selection", "s/round", "updates/s", "per core", "MiB"
    columns = [Column(heading, justify="right") for heading in headings]
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=0)
    for result in results:
        table.add_row(
            f"{result.devices:,}",
            f"{result.devices_a_round:,}",
            f"{result.parameters:,}",
            result.turn,
            f"{result.seconds_a_round:.3f}",
            f"{result.updates_per_second:,.0f}",
            f"{result.updates_per_server_second:,.0f}",
            f"{result.server_mebibytes:,.0f}",
        )
    return table
