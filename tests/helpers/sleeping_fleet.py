"""Simulations of sleeping devices with disjoint classes, whose schedules a test can replace."""

import math
import random
from collections import Counter

import pytest

from broker_server.simulator import event_loop
from broker_server.simulator.wake_schedule import WakeSchedule
from tests.helpers.live_fleet import make_blobs
from tests.helpers.simulations import simulate_digits

HOUR = 3600


class CustomSchedule(WakeSchedule):
    """A timer that may be undeclared, skip some wakes, stop after `wake_count`, or follow the advice."""

    def __init__(self, period, first_wake_at, declared=True, wake_count=math.inf, skipped=(), follows=False):
        super().__init__(period, first_wake_at, random.Random(first_wake_at))
        self.declared_period_seconds *= declared
        self.max_wake_count = wake_count
        self.skipped_wakes = skipped
        self.follows_advice = follows
        self.wake_count = 0

    def get_next_wake_time(self, now, sleep_seconds):
        self.wake_count += 1
        if self.wake_count >= self.max_wake_count:
            return math.inf
        if self.follows_advice:
            return now + sleep_seconds
        delay = self.period_seconds if self.wake_count in self.skipped_wakes else 0
        return super().get_next_wake_time(now + delay, sleep_seconds)


def create_schedules(count, period=HOUR, **options):
    """Return `count` evenly spaced schedules."""
    return [CustomSchedule(period, period * index / count, **options) for index in range(count)]


def split_by_class(device_count):
    """Return one data set for each device. Two devices share a class only if there are more than ten."""
    x, y = make_blobs(0, 60 * max(device_count, 10))
    copy_count = math.ceil(device_count / 10)
    return [
        (x[y == index % 10][index // 10 :: copy_count], y[y == index % 10][index // 10 :: copy_count])
        for index in range(device_count)
    ]


class SleepingRun:
    """A finished simulation of `job` on `schedules`, which is a list or a number of hourly devices."""

    def __init__(self, job, schedules, on_start=lambda loop: None, **options):
        run_to_completion = event_loop.SimulationLoop.run_to_completion

        def run_and_record(loop, on_progress):
            self.loop = loop
            on_start(loop)
            run_to_completion(loop, on_progress)

        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(event_loop.SimulationLoop, "run_to_completion", run_and_record)
            if isinstance(schedules, list):
                monkeypatch.setattr(event_loop, "create_wake_schedules", lambda *_: schedules)
            device_count = len(schedules) if isinstance(schedules, list) else schedules
            options = {"data": split_by_class(device_count), "wake_every": "hourly"} | options
            self.result = simulate_digits(job, **options)
        self.end_time = self.loop._clock.now
        self.wakes = [getattr(device, "wakes", []) for device in self.loop._devices.values()]
        self.delivered_count = len(self.loop.get_delivery_times())
        self.round_sizes = [metrics["devices"] for metrics in self.result.metrics]
        self.update_counts = Counter(device for record in self.result.rounds for device in record["devices"])
