"""A fault simulation of several jobs on one fleet, whose devices train real models on their own data."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

from broker_server.run.initialization import load_initial_model
from broker_server.run.run import Run
from edge_client.tasks.executor import TaskExecutor
from edge_client.tasks.job_context import DeviceConfig
from fedge.job import Job
from fedge.seeds import derive_seed
from tests.helpers.fault_simulation import FaultSimulation, FaultyDatabase, FaultyDisk, SimulatedDevice
from tests.helpers.live_fleet import DIGITS_PLAN, make_blobs


@dataclass
class SubmittedJob:
    """A job with its storage, which outlives the server, and its state in the current server."""

    job: Job
    database: FaultyDatabase
    disk: FaultyDisk
    run: Run | None = None
    coordinator: object = None
    error: Exception | None = None
    is_open: bool = True
    task_seconds: float = 0.1  # The duration of each training.


class TrainingDevice(SimulatedDevice):
    """A device with the real executor. Each job name has other data."""

    config = DeviceConfig()

    def __init__(self, world, name, invite):
        super().__init__(world, name, invite)
        self.executed_tasks = []  # The job name, kind and start time of each.
        self.read_counts = Counter()  # How often each job's data has been loaded.
        self.executor = None

    def start(self):
        if not self.machine:
            job_data = {name: partial(self.load_data, name) for name in self.world.job_names}
            self.executor = TaskExecutor(partial(self.load_data, ""), self.config, job_data)
        super().start()

    def load_data(self, job_name):
        self.read_counts[job_name] += 1
        return make_blobs(derive_seed(self.name, job_name) % 1000)

    def execute_work(self, work):
        submitted = self.world.jobs_by_run_id[work.task.run_id]
        self.executed_tasks.append((submitted.job.name, work.task.kind, self.world.now))
        self.training_seconds = submitted.task_seconds
        return self.executor.execute(work)


class ConcurrentSimulation(FaultSimulation):
    """Runs the jobs that `submit_job` adds, and removes each when it is done, as the queue does."""

    device_class = TrainingDevice
    job_names = ("first", "second", "third")  # These have their own data on each device.

    def __init__(self, names, number=0, **options):
        self.jobs = {}
        self.jobs_by_run_id = {}
        super().__init__({}, names, number, **options)

    def submit_job(self, name, task_seconds=0.1, **settings):
        job = Job.load({"name": name, "rounds": 3, "model": {"source": str(DIGITS_PLAN)}} | settings)
        disk = FaultyDisk(self.maybe_inject_fault, self.rng)
        submitted = self.jobs[name] = SubmittedJob(job, FaultyDatabase(), disk, task_seconds=task_seconds)
        submitted.database.inject_fault = self.maybe_inject_fault
        self.apply_server_event(lambda server: self.open_run(server, submitted))
        return submitted

    def cancel_job(self, name):
        submitted = self.jobs[name]
        submitted.is_open = False
        self.apply_server_event(lambda server: server.remove_run(submitted.run.id))

    def open_runs(self, server):
        for submitted in self.jobs.values():
            if submitted.is_open:
                self.open_run(server, submitted)

    def open_run(self, server, submitted):
        job = submitted.job
        submitted.run = Run(job, submitted.database, submitted.disk, lambda: load_initial_model(job, None))
        self.jobs_by_run_id[submitted.run.id] = submitted
        submitted.coordinator = server.add_run(submitted.run, self.now)

    def handle_ended_runs(self, server):
        for coordinator, error in server.take_failed_runs():
            submitted = self.jobs_by_run_id[coordinator.run.id]
            submitted.error = error
            submitted.is_open = False
        for run_id, coordinator in server.coordinators.items():
            if coordinator.is_done:
                self.jobs_by_run_id[run_id].is_open = False
                server.remove_run(run_id)

    def record_receipt(self, topic, data):
        pass

    def cut_server_power(self):
        for submitted in self.jobs.values():
            submitted.disk.cut_power()

    def run_to_completion(self, seconds=20_000):
        self.run_until(lambda: not any(submitted.is_open for submitted in self.jobs.values()), seconds)

    def get_model(self, name):
        return self.jobs[name].run.read_weights().tobytes()

    def read_job_records(self, name, file_name="rounds.jsonl"):
        return self.read_records(file_name, self.jobs[name].disk)
