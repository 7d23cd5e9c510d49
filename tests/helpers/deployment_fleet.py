"""A server with a real home, and devices that really train and export, on a virtual clock in one process."""

import random
from collections import Counter, deque
from contextlib import closing

from broker_server.fleet.home_directory import HomeDirectory
from broker_server.fleet.registry import BrokerEndpoint
from broker_server.load_test.processes import read_json_lines
from broker_server.run.consistency_checks import open_state_database
from broker_server.run.initialization import load_initial_model
from broker_server.run.run import Run
from broker_server.state_machine import ServerStateMachine
from edge_client import read_model_label
from edge_client.privacy.policy import Policy
from edge_client.protocol.actions import DeviceEvent
from edge_client.protocol.model_files import DirectoryModelFiles
from edge_client.protocol.model_store import ModelStore, SlotChange
from edge_client.protocol.state_machine import DeviceStateMachine
from edge_client.protocol.work_items import WorkItem
from edge_client.tasks.executor import TaskExecutor
from edge_client.tasks.job_context import DeviceConfig
from fedge.checksums import compute_checksum
from fedge.job import Job
from fedge.protocol.envelope import Publish, Topics
from fedge.storage import DirectoryDisk, MemoryDisk
from tests.helpers.live_fleet import DIGITS_PLAN, make_blobs


class DeploymentFleet:
    """Messages arrive at once and in order. The clock advances only when none is in flight."""

    def __init__(self, directory, names="ab", is_single_job=True):
        self.directory = directory
        self.home_path = directory / "home"
        self.home = HomeDirectory(self.home_path)
        self.is_single_job = is_single_job
        self.now = 1e9
        self.messages = deque()
        self.devices = {}
        self.start_server()
        for name in names:
            self.add_device(name)

    def start_server(self):
        fleet = self.home.fleet
        self.server = ServerStateMachine(
            fleet,
            Topics(fleet.id),
            self.now,
            deployments=self.home.deployments,
            is_single_job=self.is_single_job,
        )
        self.server.handle_connected()

    def add_device(self, name, data=None, tags=None, policy=None):
        endpoint = BrokerEndpoint("embedded", "mqtt://127.0.0.1:1")
        (invite,) = self.home.fleet.create_invites([name], endpoint, tags=tags)
        data = data or make_blobs(len(self.devices))
        device = self.devices[name] = InProcessDevice(self, invite, data)
        device.start(policy)
        return device

    def open_run(self, name, start_from=None, **job):
        job = Job.load({"name": name, "rounds": 2, "model": {"source": str(DIGITS_PLAN)}} | job)
        directory = self.home.get_run_directory(name)
        start_path = start_from and self.home.get_run_directory(start_from)
        database = open_state_database(directory)
        run = Run(job, database, DirectoryDisk(directory), lambda: load_initial_model(job, start_path))
        self.server.refresh_fleet(self.now)
        return self.server.add_run(run, self.now), database

    def finish_run(self, coordinator, database):
        """Run an open run to its end, close it, and return what it says about its deployment."""
        with closing(database):
            self.run_until(lambda: coordinator.is_done)
            self.server.remove_run(coordinator.run.id)
        return coordinator.run.deployment_message

    def run_job(self, name, **job):
        return self.finish_run(*self.open_run(name, **job))

    def run_for(self, seconds=5):
        deadline = self.now + seconds
        self.run_until(lambda: self.now >= deadline)

    def run_until(self, condition):
        server = self.server
        deadline = self.now + 2000
        while not condition():
            assert self.now < deadline, "the condition was not met within the timeout"
            server.refresh_fleet(self.now)
            self.messages += server.step(self.now)
            assert not [failed_run.error for failed_run in server.take_failed_runs()]
            self.now += 0.001 if self.messages or server.next_deadline <= self.now else 1
            for _ in range(len(self.messages)):
                topic, data = self.messages.popleft()
                if "/up/" in topic:
                    server.handle_message(topic, data, self.now)
                for device in self.devices.values():
                    device.handle_message(topic, data)
            for device in self.devices.values():
                device.perform_actions()

    def read_metrics(self, run_name):
        return read_json_lines(self.home.get_run_directory(run_name) / "metrics.jsonl")

    def read_last_metrics(self, run_name):
        return self.read_metrics(run_name)[-1]

    def read_runs(self, path="model.onnx"):
        """Return the run of the model at `path` on each device, in a string, with "-" for no file."""
        paths = [device.state / path for device in self.devices.values()]
        return " ".join(read_model_label(path).run if path.exists() else "-" for path in paths)


class InProcessDevice:
    """A device whose models are real files."""

    def __init__(self, fleet, invite, data):
        self.fleet = fleet
        self.invite = invite
        self.data = data
        self.state = fleet.directory / invite.name
        (self.state / "fleet").mkdir(parents=True, exist_ok=True)
        self.disk = MemoryDisk()
        self.machine = None
        self.received_bytes = 0
        self.task_counts = Counter()
        self.changes = []
        self.events = []

    def start(self, policy=None, load_data=None, wake_period_seconds=None):
        policy = Policy.load(policy) if policy else Policy()
        self.executor = TaskExecutor(load_data or (lambda: self.data), DeviceConfig(policy=policy))
        files = DirectoryModelFiles(self.state, self.state / "fleet")
        models = ModelStore(self.disk, files, compute_checksum(policy))
        self.machine = DeviceStateMachine(
            self.invite,
            self.disk,
            random.SystemRandom(),
            wake_period_seconds=wake_period_seconds,
            models=models,
        )
        self.machine.reporter.shares_errors = policy.share_errors
        self.machine.handle_connected(self.fleet.now)

    def stop(self):
        self.machine = None

    def handle_message(self, topic, data):
        if self.machine and topic in self.machine.channel.subscriptions:
            self.received_bytes += len(data)
            self.machine.handle_message(topic, data, self.fleet.now)

    def perform_actions(self):
        if self.machine:
            self.machine.handle_timer(self.fleet.now)
        while self.machine and (actions := self.machine.take_actions()):
            for action in actions:
                match action:
                    case Publish():
                        self.fleet.messages.append(action)
                    case WorkItem():
                        self.task_counts[action.task.kind] += 1
                        self.machine.handle_outcome(self.executor.execute(action), self.fleet.now)
                    case SlotChange():
                        self.changes.append(action)
                    case DeviceEvent():
                        self.events.append(action.kind)
