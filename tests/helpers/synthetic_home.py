"""A home directory with a real fleet registry, run and coordinator, and a generated history."""

import math
import random
import time
from contextlib import ExitStack, closing

import msgspec

from broker_server.collector.interface import DeviceStatus
from broker_server.common.database import Database
from broker_server.fleet.registry import BrokerEndpoint, FleetRegistry
from broker_server.monitoring.dashboard_launcher import DashboardOptions
from broker_server.monitoring.snapshot_writer import SnapshotWriter
from broker_server.run import initialization
from broker_server.run.output_files import METRICS_FILE, ROUNDS_FILE
from broker_server.run.run import Run
from broker_server.state_machine import ServerStateMachine
from fedge.job import Job
from fedge.protocol.envelope import Topics
from fedge.storage import DirectoryDisk
from tests.helpers.live_fleet import DIGITS_PLAN

NO_DASHBOARD = DashboardOptions("off")


class SyntheticHome(ExitStack):
    """A substitute for a running server with the devices pi-1 to pi-`device_count` and a run "synthetic"."""

    def __init__(self, home_directory, device_count, dashboard_options=NO_DASHBOARD, rounds=10_000):
        super().__init__()
        self.home_directory = home_directory
        self.run_directory = home_directory / "runs/synthetic"
        self.device_names = [f"pi-{number}" for number in range(1, device_count + 1)]
        fleet_database = self.enter_context(closing(Database(home_directory / "fleet.sqlite")))
        self.fleet = FleetRegistry(fleet_database)
        self.fleet.create_invites(self.device_names, BrokerEndpoint("embedded", "mqtt://127.0.0.1:1"))
        with fleet_database.transaction():  # Enroll every device without a key exchange.
            rows = [(name, name, bytes(32), bytes(32)) for name in self.device_names]
            fleet_database.executemany("REPLACE INTO devices VALUES (?, ?, ?, ?, 0)", rows)
            fleet_database.execute("UPDATE invites SET uses = 0")
        job = Job.load({"name": "synthetic", "rounds": rounds, "model": {"source": str(DIGITS_PLAN)}})
        run_database = self.enter_context(closing(Database(self.run_directory / "state.sqlite")))
        disk = DirectoryDisk(self.run_directory)
        self.run = Run(job, run_database, disk, lambda: initialization.load_initial_model(job, None))
        self.server = ServerStateMachine(self.fleet, Topics(self.fleet.id, ""), time.time())
        self.coordinator = self.server.add_run(self.run, time.time())
        self.snapshot_writer = self.enter_context(SnapshotWriter(home_directory, dashboard_options))
        self._round_count = 0
        self._rng = random.Random(0)

    def report_statuses(self, overrides=None):
        """Give the coordinator a status for every device, taken from `overrides` if it has one.

        By default, every 10th device is paused, every 25th is offline, and the others are ready.
        """
        now = time.time()
        statuses = {}
        for number, name in enumerate(self.device_names, 1):
            state, reason = ("paused", "its battery is at 12%") if number % 10 == 0 else ("ready", "")
            if number % 25 == 0:
                state = "silent"
            statuses[name] = DeviceStatus(state, 60, reason, now - number % 25)
        self.coordinator.handle_events(statuses | (overrides or {}), [], now)

    def append_rounds(self, round_count, devices_per_round, **extra_metrics):
        """Append `round_count` generated rounds, each with `extra_metrics`, to the run's files."""
        for _ in range(round_count):
            self._round_count += 1
            missing_device, *participants = self._rng.sample(self.device_names, devices_per_round + 1)
            loss = 0.2 + 2 / math.sqrt(self._round_count) + self._rng.random() / 20
            metrics = {
                "round": self._round_count,
                "devices": devices_per_round,
                "loss": loss,
                "accuracy": 1 - loss / 2.5,
                "bytes_up": 2000 * devices_per_round,
                "bytes_down": 3000 * devices_per_round,
                "seconds": 9 + self._round_count % 3,
            }
            record = {
                "round": self._round_count,
                "devices": dict.fromkeys(participants, 1 / devices_per_round),
                "missing": {missing_device: "offline"},
                "clipped": {participants[0]: "its norm was too large"},
            }
            self.run.disk.append(METRICS_FILE, msgspec.json.encode(metrics | extra_metrics), b"\n")
            self.run.disk.append(ROUNDS_FILE, msgspec.json.encode(record), b"\n")
