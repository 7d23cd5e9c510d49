"""The fault simulation with devices that do their real privacy accounting, and send updates of zeros."""

import math
from collections import defaultdict

import numpy as np

from edge_client.privacy.budget_accounting import BudgetExhaustedError, charge_round
from edge_client.privacy.policy import Policy
from edge_client.protocol.work_items import PreparationResult, build_result
from fedge import codecs
from fedge.protocol.reasons import ReasonCode
from tests.helpers.fault_simulation import FaultSimulation, SimulatedDevice


class AccountingDevice(SimulatedDevice):
    def execute_work(self, work):
        simulation = self.world
        task = work.task
        if task.kind != "train":
            return super().execute_work(work)
        size = simulation.plan.layout.size
        config = simulation.job.make_client_config(task.run_id)
        try:
            charge = charge_round(config, Policy(), work.files, 500, 0, task.round, task.privacy)
        except BudgetExhaustedError:
            simulation.declined_devices.add(self.name)
            return PreparationResult(
                (size,), 1, ReasonCode.PRIVACY_BUDGET_SPENT, retry_interval_seconds=math.inf
            )
        simulation.task_parameters[task.round].add(task.privacy)
        simulation.published_models[task.round].add(work.model.weights().tobytes())
        simulation.epsilons[self.name] = charge.epsilon
        payload = codecs.encode([np.zeros(size, np.float32)], "none", 0)
        entry = build_result(task, payload, 1, {"epsilon": charge.epsilon}, files=charge.record_files)
        simulation.record_update(entry.update, task.stage)
        return entry


class PrivateSimulation(FaultSimulation):
    """A run whose model is the sum of its noise. It has central noise and ε = 3, unless `privacy` differs."""

    device_class = AccountingDevice

    def __init__(self, device_count, rounds, round, privacy=(), size=8, **options):
        self.declined_devices = set()
        self.epsilons = {}  # The last that each device has computed.
        # By round: each value that a task has had.
        self.task_parameters = defaultdict(set)
        self.published_models = defaultdict(set)
        privacy = {"unit": "device", "epsilon": 3, "noise": "central", "clip": 1.0} | dict(privacy)
        job = {"rounds": rounds, "round": round, "privacy": privacy, "compression": {"codec": "none"}}
        super().__init__(job, [f"d{index}" for index in range(device_count)], size=size, **options)

    def add_device(self, name, invite=None):
        device = super().add_device(name, invite)
        device.training_seconds = 2
        return device

    def run_until_round(self, round_number):
        self.run_until(lambda: self.server and self.run.progress.round >= round_number)

    def run_all_rounds(self):
        """Run until training ends, and return the metrics of each round."""
        self.run_until(lambda: self.server and self.run.is_finished)
        return self.read_records()

    def read_noise(self):
        """Return each round's change of the model as devices saw it, in units of the reported noise."""
        models = [np.frombuffer(model, "<f4") for _, (model,) in sorted(self.published_models.items())]
        stddevs = np.array([[row["clip"] * row["noise_multiplier"]] for row in self.read_records()])
        round_size, _ = self.job.get_round_size(len(self.devices))
        return round_size * np.diff([*models, self.run.read_weights()], axis=0) / stddevs
