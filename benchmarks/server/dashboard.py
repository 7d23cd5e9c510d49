"""Measure how much an open dashboard slows a live job, and the dashboard's latency with a large fleet.

python -m benchmarks.server.dashboard slowdown [--seconds 80] [--browser]
python -m benchmarks.server.dashboard large [--devices 10000] [--rounds 2000] [--each 1000]

`slowdown` runs rounds as fast as possible and compares pairs of half-second windows, in random order: one
with a dashboard refresh and one without. An open dashboard refreshes every five seconds, so a pair amplifies
its overhead tenfold, which separates it from noise. Without --browser, a refresh is only the HTTP request,
as with a browser on another machine.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import psutil

from benchmarks.helpers.fleets import BenchmarkFleet, BenchmarkProcesses, list_process_tree
from broker_server.load_test.processes import SERVER_COMMAND
from broker_server.monitoring.dashboard_launcher import DashboardOptions
from broker_server.monitoring.snapshot_writer import SNAPSHOT_DEVICES_PER_SECOND, SNAPSHOT_INTERVAL_SECONDS
from fedge.protocol.messages import DeviceReport
from fedge.version import VERSION
from tests.helpers.browser import REFRESH_SCRIPT, parse_dashboard_url, send_request, start_chromium
from tests.helpers.live_fleet import DIGITS_PLAN, format_toml, make_blobs
from tests.helpers.synthetic_home import SyntheticHome

DEVICE_COUNT = 4
WINDOW_SECONDS = 0.5
REFRESH_INTERVAL_SECONDS = 5.0
MAX_SLOWDOWN = 0.02


def sum_cpu_seconds(processes):
    """Return the total user and system CPU time of the psutil `processes`."""
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def find_dashboard_process(server_pid):
    """Return the child of the process `server_pid` that serves the dashboard."""
    children = psutil.Process(server_pid).children()
    return next(child for child in children if "broker_server.dashboard" in child.cmdline())


def time_call(function, *arguments):
    """Return the wall-clock seconds that `function(*arguments)` takes."""
    started_at = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started_at


def start_job(fleet):
    """Start an endless job on `fleet`, and return the server process after 100 warm-up rounds."""
    names = [f"pi-{index}" for index in range(DEVICE_COUNT)]
    for seed, name in enumerate([*names, "test"]):
        x, y = make_blobs(seed, 300)
        np.savez(fleet.directory / f"{name}.npz", x=x, y=y)
    job = {"name": "job", "rounds": 10**6, "model": {"source": str(DIGITS_PLAN)}}
    job_path = fleet.directory / "job.toml"
    job_path.write_text(format_toml(job | {"evaluation": {"data": "test.npz"}}))
    server = fleet.start_server(job_path, names)
    for name in names:
        fleet.start_device(name, f"{name}.npz")
    fleet.wait_until(lambda: len(fleet.read_metrics()) > 100, poll_interval_seconds=0.2)
    return server


def measure_slowdown(duration_seconds, use_browser):
    """Print the overhead of an open dashboard, and return whether it is below `MAX_SLOWDOWN`."""
    with BenchmarkFleet() as fleet, ExitStack() as stack:
        server = start_job(fleet)
        url = parse_dashboard_url(server.output)
        send_request(url)
        process_groups = {"the dashboard process": [find_dashboard_process(server.pid)]}
        if use_browser:
            browser = stack.enter_context(start_chromium())
            browser.open_page(url)
            process_groups["Chromium and its driver"] = list_process_tree(browser.service.process)
        metrics_file = stack.enter_context((fleet.run_directory / "metrics.jsonl").open())

        def measure_window(should_refresh):
            """Return the mean duration in seconds of the rounds in one window."""
            metrics_file.readlines()
            ends_at = time.monotonic() + WINDOW_SECONDS
            if use_browser:
                # Both windows include a driver call. A refresh resets the dashboard's own timer.
                browser.evaluate(REFRESH_SCRIPT if should_refresh else "null")
            elif should_refresh:
                assert send_request(url, "view").status_code == 200
            time.sleep(max(ends_at - time.monotonic(), 0))
            lines = fleet.wait_until(metrics_file.readlines)
            complete_lines = [line for line in lines if line.startswith("{") and line.endswith("\n")]
            return statistics.mean(json.loads(line)["seconds"] for line in complete_lines)

        initial_cpu_seconds = {name: sum_cpu_seconds(group) for name, group in process_groups.items()}
        rng = random.Random(0)
        pairs = [
            {refresh: measure_window(refresh) for refresh in rng.sample([True, False], 2)}
            for _ in range(round(duration_seconds / WINDOW_SECONDS / 2))
        ]
        cpu_seconds = {
            name: sum_cpu_seconds(group) - initial_cpu_seconds[name] for name, group in process_groups.items()
        }
    return report_slowdown(pairs, cpu_seconds)


def report_slowdown(pairs, cpu_seconds):
    """Print the results, and return whether the slowdown is below `MAX_SLOWDOWN` with 95% confidence.

    Each of `pairs` maps whether a window had a refresh to its mean round duration.
    """
    round_seconds = statistics.median(pair[False] for pair in pairs)
    print(f"{DEVICE_COUNT} devices, rounds of {1000 * round_seconds:.1f} ms, {len(pairs)} pairs of windows")
    for name, total_seconds in cpu_seconds.items():
        refresh_seconds = total_seconds / len(pairs)
        print(
            f"{name}: {total_seconds:.2f} CPU seconds, {1000 * refresh_seconds:.1f} ms per refresh, "
            f"{refresh_seconds / REFRESH_INTERVAL_SECONDS:.2%} of a core"
        )
    slowdowns = [
        np.log(pair[True] / pair[False]) * WINDOW_SECONDS / REFRESH_INTERVAL_SECONDS for pair in pairs
    ]
    mean = statistics.mean(slowdowns)
    margin = 2 * statistics.stdev(slowdowns) / len(slowdowns) ** 0.5
    if mean + margin < MAX_SLOWDOWN:
        verdict = "met"
    elif mean - margin > MAX_SLOWDOWN:
        verdict = "missed"
    else:
        verdict = "inconclusive"
    print(f"an open dashboard slows rounds by {mean:.2%} ± {margin:.2%} (95%)")
    print(f"target of under {MAX_SLOWDOWN:.0%}: {verdict}")
    return verdict == "met"


def measure_large_fleet(device_count, round_count, devices_per_round):
    """Print the latency of snapshots, dashboard requests and commands on a synthetic run history."""
    with (
        BenchmarkProcesses() as processes,
        SyntheticHome(processes.directory, device_count, DashboardOptions("127.0.0.1:0")) as home,
    ):
        home.append_rounds(round_count, devices_per_round)
        home.server.sessions.reports = dict.fromkeys(home.device_names, DeviceReport(VERSION))
        url = home.snapshot_writer.dashboard_url
        interval_seconds = max(SNAPSHOT_INTERVAL_SECONDS, device_count / SNAPSHOT_DEVICES_PER_SECOND)
        snapshot_durations = []
        refresh_durations = []

        def advance_round():
            home.report_statuses()
            home.coordinator.participants.mark_selected(
                home.device_names[:devices_per_round], time.time() + 60
            )
            home.append_rounds(1, devices_per_round)
            snapshot_durations.append(time_call(home.snapshot_writer.update_snapshot, home.server))
            time.sleep(interval_seconds)

        advance_round()
        first_request_seconds = time_call(send_request, url)
        while json.loads(send_request(url, "view").text)["table"]["rows"][0]["participations"] is None:
            pass  # The dashboard is still counting each device's rounds.
        for _ in range(5):
            advance_round()
            refresh_durations.append(time_call(send_request, url, "view"))
        search_durations = [time_call(send_request, url, f"view?search=pi-{digit}") for digit in range(9)]
        snapshot_seconds = statistics.median(snapshot_durations)
        memory_mib = find_dashboard_process(os.getpid()).memory_info().rss / 2**20
        print(f"{device_count:,} devices, {round_count:,} rounds of {devices_per_round:,}")
        server_fraction = snapshot_seconds / interval_seconds
        print(f"snapshot: {1000 * snapshot_seconds:.1f} ms, {server_fraction:.2%} of the server's time")
        print(
            f"first request, which starts the dashboard: {first_request_seconds:.2f} s; {memory_mib:.0f} MiB"
        )
        print(f"refresh after a round: {1000 * statistics.median(refresh_durations):.0f} ms")
        print(f"search: {1000 * statistics.median(search_durations):.0f} ms")
        report_path = processes.directory / "report.html"
        commands = {
            "status": ["--home", home.home_directory],
            "report": [home.run_directory, "--out", report_path],
        }
        for name, arguments in commands.items():
            seconds = time_call(subprocess.check_output, [*SERVER_COMMAND, name, *arguments])
            print(f"fedge {name}: {seconds:.2f} s")
        print(f"report size: {report_path.stat().st_size / 1e6:.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenario", choices=["slowdown", "large"])
    parser.add_argument("--seconds", type=float, default=80)
    parser.add_argument("--browser", action="store_true", help="run Chromium on the same cores")
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--each", type=int, default=1000, dest="devices_per_round", help="devices per round")
    options = parser.parse_args()
    if options.scenario == "large":
        measure_large_fleet(options.devices, options.rounds, options.devices_per_round)
    elif not measure_slowdown(options.seconds, options.browser):
        sys.exit(1)


if __name__ == "__main__":
    main()
