"""Under secure aggregation, a round is charged to the privacy budget when its masked input is sent."""

from collections import defaultdict

import msgspec
import pytest

from broker_server.simulator.local_executor import LocalExecutor
from edge_client.privacy.budget_accounting import (
    BudgetExhaustedError,
    BudgetRecord,
    charge_round,
    commit_charge,
)
from edge_client.privacy.policy import Policy
from fedge.job import Job
from fedge.privacy.accounting import epsilon
from tests.helpers.live_fleet import DIGITS_PLAN
from tests.helpers.sleeping_fleet import SleepingRun


def create_job_config(unit, run_id=b"run"):
    privacy = {"secure_aggregation": True, "unit": unit, "epsilon": 4.0}
    job = Job.load({"rounds": 2, "model": {"source": str(DIGITS_PLAN)}, "privacy": privacy})
    return job.make_client_config(run_id)


def decode_record(files):
    (data,) = (data for name, data in files.items() if name.startswith("spent-"))
    return msgspec.json.decode(data, type=BudgetRecord)


@pytest.mark.parametrize("noise", ["local", "distributed"])
def test_poor_links_charge_exactly_the_updates_that_were_masked(noise, monkeypatch):
    task_kinds = defaultdict(str)  # For each device, "t" for each training and "m" for each masking.
    start_task = LocalExecutor.start_task

    def record_task(executor, work):
        task_kinds[work.device] += {"train": "t", "mask": "m"}.get(work.task.kind, "")
        return start_task(executor, work)

    monkeypatch.setattr(LocalExecutor, "start_task", record_task)
    privacy = {"secure_aggregation": True, "unit": "device", "epsilon": 8.0, "noise": noise}
    job = {"rounds": 8, "privacy": privacy, "round": {"deadline": 10}}
    run = SleepingRun(job, 5, wake_every=0, dropouts=0.3)
    assert len(run.round_sizes) == 8
    assert any("tt" in kinds for kinds in task_kinds.values())
    for name, device in run.loop._devices.items():
        record = decode_record(device.machine.store.read_task_files(b"", "train"))
        assert record.round_count == task_kinds[name].count("tm") >= run.update_counts[name]
        assert round(epsilon(record.releases, 1e-5), 3) <= run.result.metrics[-1]["epsilon"] + 1e-3


@pytest.mark.parametrize("unit", ["example", "device"])
def test_unsent_attempts_cost_nothing_beyond_one_noisy_count(unit):
    config = create_job_config(unit)
    first = charge_round(config, Policy(), {}, 500, 0)
    files = first.count_files
    assert len(decode_record(files).releases) == (unit == "example")
    for _ in range(3):
        attempt = charge_round(config, Policy(), files, 500, 0)
        assert attempt == first
        files = attempt.count_files
    assert commit_charge(first.pending_charge, config.privacy, Policy(), files) == first.record_files


def test_pending_charge_is_refused_if_another_job_has_spent_the_budget():
    policy = Policy(epsilon=4.1)
    config = create_job_config("device")
    charge = charge_round(config, policy, {}, 500, 0)
    files = dict(charge.count_files)
    for _ in range(2):
        files |= charge_round(create_job_config("device", b"other"), policy, files, 500, 0).record_files
    with pytest.raises(BudgetExhaustedError, match="policy"):
        commit_charge(charge.pending_charge, config.privacy, policy, files)
