"""Backups of a home whose server is running, and what a server makes of them."""

import copy
import itertools
import shutil
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from broker_server import backup
from broker_server.backup import back_up_home
from fedge import storage
from fedge.errors import FedgeError
from tests.helpers.deployment_fleet import DeploymentFleet, InProcessDevice

PLAIN_JOB = {"rounds": 2, "round": {"min_devices": 3}}
SECURE_JOB = PLAIN_JOB | {"privacy": {"secure_aggregation": True, "min_cohort": 3}}


@pytest.fixture(autouse=True)
def skip_disk_syncs(monkeypatch):
    monkeypatch.setattr(storage, "sync_descriptor", lambda _: None)


@pytest.fixture
def fleet(tmp_path):
    fleet = DeploymentFleet(tmp_path / "original", "abc")
    fleet.run_for()
    return fleet


def copy_device_files(fleet):
    return {name: copy.deepcopy(device.disk.files) for name, device in fleet.devices.items()}


def finish_restored_job(backup_path, original, device_files, job):
    """Serve `job` from `backup_path`, to devices with `device_files`, and return the final model's file."""
    restored = DeploymentFleet(backup_path.parent, "")
    for name, device in original.devices.items():
        restored_device = restored.devices[name] = InProcessDevice(restored, device.invite, device.data)
        restored_device.disk.files = copy.deepcopy(device_files[name])
        restored_device.start()
    restored.run_job("job", **job)
    assert [line["round"] for line in restored.read_metrics("job")] == list(range(1, job["rounds"] + 1))
    restored.run_until(lambda: len(restored.home.deployments.read_holdings()) == 3)
    assert [event.kind for event in restored.home.deployments.get_catalog().events] == ["deploy"]
    return (backup_path / "runs/job/model.safetensors").read_bytes()


def record_backups(fleet, job, monkeypatch, stride=1):
    """Run `job`, and return a backup and the devices' files from before every `stride`th file operation."""
    coordinator, database = fleet.open_run("job", **job)
    disk = coordinator.run.disk
    backups = []
    operation_numbers = itertools.count()

    def back_up_first(operation):
        def run_operation(*arguments, **keywords):
            if next(operation_numbers) % stride == 0:
                path = fleet.directory.parent / str(len(backups)) / "home"
                back_up_home(fleet.home_path, path)
                backups.append((path, copy_device_files(fleet)))
            return operation(*arguments, **keywords)

        return run_operation

    for name in ("write", "append", "remove"):
        monkeypatch.setattr(disk, name, back_up_first(getattr(disk, name)))
    fleet.finish_run(coordinator, database)
    return backups


def test_backup_at_any_write_gives_the_undisturbed_model(fleet, monkeypatch):
    backups = record_backups(fleet, PLAIN_JOB, monkeypatch)
    expected_model = (fleet.home_path / "runs/job/model.safetensors").read_bytes()
    assert len(backups) > 15
    for path, device_files in backups:
        assert finish_restored_job(path, fleet, device_files, PLAIN_JOB) == expected_model


@pytest.mark.parametrize(("job", "stride"), [(PLAIN_JOB, 5), (SECURE_JOB, 23)])
def test_restored_job_finishes_with_devices_that_are_ahead(fleet, monkeypatch, job, stride):
    backups = record_backups(fleet, job, monkeypatch, stride)
    assert len(backups) > 3
    for (path, _), (_, later_files) in itertools.pairwise(backups):
        finish_restored_job(path, fleet, later_files, job)


def test_backup_races_with_the_server(fleet, tmp_path):
    job = PLAIN_JOB | {"rounds": 4}
    device_files = copy_device_files(fleet)
    paths = []
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(fleet.run_job, "job", **job)
        while not future.done():
            paths.append(tmp_path / str(len(paths)) / "home")
            back_up_home(fleet.home_path, paths[-1])
        future.result()
    for path in paths[:: len(paths) // 3 + 1]:
        finish_restored_job(path, fleet, device_files, job)


def test_backup_is_private_and_complete(fleet, tmp_path):
    fleet.run_job("job")
    for name in ("broker/identity.pem", "broker/mosquitto/passwords", "submissions/1/data.sqlite", ".lock"):
        (fleet.home_path / name).parent.mkdir(parents=True, exist_ok=True)
        (fleet.home_path / name).write_text(name)
    out = tmp_path / "backups/first"
    back_up_home(fleet.home_path, out)
    for path in (out, *out.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)

    def list_files(directory):
        return {str(path.relative_to(directory)) for path in directory.rglob("[!.]*") if path.is_file()}

    logs = map("".join, itertools.product(("fleet", "deployments"), (".sqlite-wal", ".sqlite-shm")))
    assert list_files(fleet.home_path) - list_files(out) == {"broker/mosquitto/passwords", *logs}
    assert list(out.parent.iterdir()) == [out]


def test_failed_backup_leaves_nothing(fleet, tmp_path, monkeypatch):
    fleet.run_job("job")
    home = fleet.home_path
    out = tmp_path / "backups/first"
    for arguments, message in [
        ((tmp_path, out), "no fleet"),
        ((home, tmp_path), "exists"),
        ((home, home / "copy"), "is inside"),
    ]:
        with pytest.raises(FedgeError, match=message):
            back_up_home(*arguments)
    database_path = home / "runs/job/state.sqlite"
    monkeypatch.setattr(backup, "LOCK_TIMEOUT_SECONDS", 0.2)
    with closing(sqlite3.connect(database_path)) as connection:
        connection.execute("UPDATE checksums SET total = total + 1")
        with pytest.raises(FedgeError, match="stayed locked"):
            back_up_home(home, out)
        connection.commit()
    with pytest.raises(FedgeError, match=f"{database_path} is damaged"):
        back_up_home(home, out)
    shutil.copy(home / "runs/job/plan", database_path)
    with pytest.raises(FedgeError, match="can't be read"):
        back_up_home(home, out)
    assert not list(out.parent.iterdir())
