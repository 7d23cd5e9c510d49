"""Submitting, cancelling and opening jobs, with a real queue and state machine but no broker or devices."""

import json
import os
import shutil
import sys
import time
from contextlib import closing
from datetime import datetime

import numpy as np
import pytest
from msgspec.structs import replace

from broker_server import cancel_job, cli, list_jobs, service, submit_job, wait_for_job
from broker_server.fleet import job_queue
from broker_server.fleet.home_directory import HomeDirectory
from broker_server.jobs import recurrence
from broker_server.jobs.queue_runner import QueueRunner
from broker_server.jobs.submission_files import create_submission_directory
from broker_server.monitoring.dashboard_launcher import DashboardOptions
from broker_server.run.initialization import compile_job
from broker_server.run.lineage import Ancestor
from broker_server.run.output_files import PLAN_FILE
from broker_server.state_machine import ServerStateMachine
from fedge import plugins
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.protocol.envelope import Topics
from fedge.protocol.limits import MAX_CONCURRENT_RUNS
from tests.helpers.live_fleet import DIGITS_PLAN, format_toml, make_blobs, wait_until


def make_job(name="a", **tables):
    return {"name": name, "model": {"source": str(DIGITS_PLAN)}} | tables


def get_states(home):
    return {entry.name: entry.state for entry in list_jobs(home)}


class QueueServer:
    """Drives a `QueueRunner` as the server's loop does."""

    def __init__(self, home_path):
        self.home_path = home_path
        home = HomeDirectory(home_path)
        self.machine = ServerStateMachine(
            home.fleet,
            Topics(home.fleet.id, ""),
            time.time(),
            deployments=home.deployments,
            is_single_job=False,
        )
        self.runner = QueueRunner(home, lambda: None)
        self.runner.add_runs(self.machine, time.time())
        self.close = self.runner.close

    def get_runs(self):
        return {
            coordinator.run.job.name: coordinator.run for coordinator in self.machine.coordinators.values()
        }

    def run_until(self, condition):
        def step():
            self.machine.step(time.time())
            self.runner.update_runs(self.machine, time.time())
            return condition()

        wait_until(step, 30)

    def run_until_states(self, **states):
        self.run_until(lambda: get_states(self.home_path).items() >= states.items())


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def server(home):
    with closing(QueueServer(home)) as server:
        yield server


@pytest.fixture
def run_fedge(home, monkeypatch, capsys):
    def run_command(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["fedge", *map(str, arguments), "--home", str(home)])
        assert cli.cli_utils.run_command(cli._dispatch_command) == code
        return "".join(capsys.readouterr())

    return run_command


def test_commands_work_without_a_server(tmp_path, home, run_fedge):
    path = tmp_path / "job.toml"
    path.write_text(format_toml(make_job()))
    assert "no directory" in run_fedge("jobs", code=2)
    assert "no job named" in run_fedge("cancel", "a", code=2)
    assert not home.exists()
    assert "No server is running" in run_fedge("submit", path, "--set", "rounds=7")
    assert "submitted already" in run_fedge("submit", path, "--set", "rounds=7")
    assert "A different job named a is queued" in run_fedge("submit", path, code=2)
    (listed,) = json.loads(run_fedge("jobs", "--json"))
    assert listed.items() >= {"name": "a", "state": "queued", "rounds": 7, "finished_rounds": 0}.items()
    assert len(list(home.glob("submissions/*"))) == 1
    with pytest.raises(TimeoutError):
        wait_for_job("a", home, timeout=0)
    run_fedge("cancel", "a")
    assert run_fedge("jobs").splitlines()[1].split()[:3] == ["a", "cancelled", "0/7"]
    assert "takes no job file" in run_fedge("serve", path, "--queue", code=2)


def test_job_does_not_depend_on_its_files(tmp_path, home, server):
    directory = tmp_path / "job"
    (directory / "rules").mkdir(parents=True)
    shutil.copy(DIGITS_PLAN, directory / "digits.plan")
    x, y = make_blobs(0)
    np.savez(tmp_path / "test.npz", x=x, y=y)
    (directory / "rules/rule.py").write_text(
        "def combine(updates):\n    import factor\n    return factor.VALUE"
    )
    (directory / "rules/factor.py").write_text("VALUE = 3")
    values = make_job(
        model={"source": "digits.plan"},
        evaluation={"data": "../test.npz"},
        aggregation={"rule": "rules/rule.py:combine"},
    )
    (directory / "job.toml").write_text(format_toml(values))
    expected_config = Job.load(directory / "job.toml").make_client_config(b"")
    submit_job(directory / "job.toml", home)
    shutil.rmtree(directory)
    (tmp_path / "test.npz").unlink()

    server.run_until_states(a="running")
    run = server.get_runs()["a"]
    assert run.job.make_client_config(b"") == expected_config
    assert run.model_updater.custom_rule([]) == 3
    assert run.model_updater.evaluate_on_server(run.read_weights())["loss"] > 0
    cancel_job("a", home)
    server.run_until(lambda: not server.get_runs())
    assert not list(home.glob("submissions/*"))
    assert "factor" not in sys.modules
    assert not [entry for entry in sys.path if entry.startswith(str(home))]


@pytest.mark.parametrize("package_files", [["__init__.py"], []])
def test_jobs_do_not_share_packages_of_one_name(tmp_path, package_files):
    for value in (1, 2, 1):
        directory = tmp_path / str(value)
        (directory / "job_package").mkdir(parents=True, exist_ok=True)
        for name in package_files:
            (directory / "job_package" / name).touch()
        (directory / "job_package/factor.py").write_text(f"VALUE = {value}")
        (directory / "rule.py").write_text("from job_package import factor\nVALUE = factor.VALUE")
        assert plugins.load_object("rule.py:VALUE", directory) == value
        assert plugins.load_object("job_package.factor:VALUE", directory) == value
    plugins.unload_directory(tmp_path)


@pytest.mark.parametrize(
    ("code", "timeout", "reason"),
    [
        ("import time; time.sleep(1000)", 0.5, "did not end within 0.5 s"),
        ("import os; os._exit(0)", 60, "exited early, with code 0"),
        ("import os; os.kill(os.getpid(), 9)", 60, "as happens when memory runs out"),
        ("bytearray(2**62)", 60, "rule.py, line 1: MemoryError"),
    ],
)
def test_failure_of_the_jobs_code_is_recorded(tmp_path, home, code, timeout, reason):
    (tmp_path / "rule.py").write_text(code)
    with pytest.raises(FedgeError, match=reason):
        submit_job(
            make_job(aggregation={"rule": f"{tmp_path}/rule.py:combine"}), home, compile_timeout=timeout
        )
    (entry,) = list_jobs(home)
    assert entry.state == "failed"
    assert reason in entry.reason
    assert not list(home.glob("submissions/*"))


def test_private_run_continues_with_the_stored_values_of_keys_that_its_job_omits(home):
    privacy = {"unit": "device", "epsilon": 3}
    job = make_job(rounds=4, data={"standardize": True}, evaluation={"holdout": 0.2}, privacy=privacy)
    stored_privacy = privacy | {"clip": 1.0, "participations": 4, "measurement_share": 0.1}
    settings = Job.load(job | {"privacy": stored_privacy}).get_effective_settings()
    run_directory = home / "runs/a"
    run_directory.mkdir(parents=True)
    (run_directory / "settings.json").write_text(json.dumps(settings))
    (run_directory / "metrics.jsonl").write_text('{"round": 1}\n')
    (run_directory / PLAN_FILE).write_bytes(compile_job(Job.load(job)).plan.to_bytes())
    assert submit_job(job, home).state == "queued"


def test_jobs_fail_alone(home, server):
    submit_job(make_job("invalid", algorithm={"name": "fedbn"}), home)
    damaged = submit_job(make_job("damaged"), home)
    (home / "submissions" / damaged.submission_id / "model.plan").write_bytes(b"other")
    submit_job(make_job("blocked"), home)
    (home / "runs").mkdir()
    (home / "runs/blocked").touch()
    submit_job(make_job("valid"), home)
    server.run_until_states(invalid="failed", damaged="failed", blocked="failed", valid="running")
    reasons = {entry.name: entry.reason for entry in list_jobs(home)}
    assert "normalization layers" in reasons["invalid"]
    assert "model.plan is damaged" in reasons["damaged"]
    with pytest.raises(FedgeError, match="already failed"):
        cancel_job("invalid", home)
    submit_job(make_job("invalid"), home)
    server.run_until_states(invalid="running", valid="running")


def test_jobs_start_in_order_and_resume_before_the_first_message(home):
    names = [f"job{index}" for index in range(MAX_CONCURRENT_RUNS + 2)]
    for name in names:
        submit_job(make_job(name), home)
    with closing(QueueServer(home)) as server:
        server.run_until(lambda: len(server.get_runs()) == MAX_CONCURRENT_RUNS)
        cancel_job(names[0], home)
        server.run_until_states(**dict.fromkeys(names[1:-1], "running"), **{names[-1]: "queued"})
        run_ids = set(server.machine.coordinators)
    with closing(QueueServer(home)) as server:
        assert set(server.machine.coordinators) == run_ids


def test_job_that_is_replaced_between_two_polls_runs_as_replaced(home, server):
    submit_job(make_job(), home)
    server.run_until_states(a="running")
    cancel_job("a", home)
    submit_job(make_job(training={"epochs": 4}), home)
    server.run_until_states(a="running")
    assert [coordinator.run.job.training.epochs for coordinator in server.machine.coordinators.values()] == [
        4
    ]


def test_submission_in_progress_is_kept(home):
    with create_submission_directory(home) as directory:
        submit_job(make_job(), home)
        assert directory.exists()
    submit_job(make_job(), home)
    assert not directory.exists()


def test_full_queue_refuses_a_job(home, monkeypatch):
    monkeypatch.setattr(job_queue, "MAX_ACTIVE_JOBS", 1)
    submit_job(make_job(), home)
    with pytest.raises(FedgeError, match="limit of 1 unfinished"):
        submit_job(make_job("b"), home)
    assert get_states(home) == {"a": "queued"}


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0.1},
        {"every": float("nan")},
        {"schedule": "weekly"},
        {"schedule": "0 0 30 2 *"},
        {"every": 60, "schedule": "* * * * *"},
        {"keep": 3},
        {"every": 60, "keep": 0},
    ],
)
def test_invalid_recurrence_is_refused(home, options):
    with pytest.raises(FedgeError, match="--"):
        submit_job(make_job(), home, **options)


def test_next_run_skips_the_times_that_have_passed(home):
    entry = replace(submit_job(make_job(), home, every=100), submitted_at=1000.0)
    assert [recurrence.compute_next_run_time(entry, now) for now in (1001, 1100, 1350)] == [1100, 1200, 1400]
    entry = submit_job(make_job("b"), home, schedule="30 2 * * sun")
    next_run_at = recurrence.compute_next_run_time(entry, datetime(2027, 1, 8, 12).timestamp())
    assert datetime.fromtimestamp(next_run_at) == datetime(2027, 1, 10, 2, 30)


def test_lineage_counts_each_run_once():
    base = Ancestor("base", "device", 2.0, 1e-6)
    other = Ancestor("weekly@evaluate-1", "device", 0.5, 1e-6)
    latest = [base, Ancestor("weekly@*", "device", 3.0, 3e-5), Ancestor("weekly@0004", "device", 1.0, 1e-5)]
    rolled_back_to = [base, other, Ancestor("weekly@0002", "device", 1.0, 1e-5)]
    summed = Ancestor("weekly@*", "device", 4.0, 3e-5 + 1e-5)
    assert recurrence.merge_lineages("weekly", latest, rolled_back_to) == (base, other, summed)
    unrelated = [Ancestor("weekly@0005", "device", 1.0, 1e-5)]
    assert recurrence.merge_lineages("weekly", unrelated, latest) == (base, summed)


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can change a file's owner.")
def test_submission_by_root_belongs_to_the_owner_of_the_home(home):
    home.mkdir()
    os.chown(home, 12345, 12345)
    submit_job(make_job(), home)
    assert {path.stat().st_uid for path in home.rglob("*")} == {12345}


def test_single_job_is_refused_if_devices_would_evict_an_interrupted_run(home):
    for name in "abc":
        submit_job(make_job(name), home)
    with closing(QueueServer(home)) as server:
        server.run_until_states(a="running", b="running", c="running")
    with pytest.raises(FedgeError, match=r"3 interrupted jobs \(a, b, c\)"):
        service.serve(Job.load(make_job("d")), home, service.ServeOptions(dashboard=DashboardOptions("off")))
    assert not (home / "runs/d").exists()
