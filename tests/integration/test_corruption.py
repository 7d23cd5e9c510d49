"""Corrupt stored data raises an error that names the file, and overwrites nothing."""

import errno
import fcntl
import json
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from broker_server.fleet.home_directory import HomeDirectory
from broker_server.run import initialization
from broker_server.run.consistency_checks import open_state_database
from broker_server.run.run import Run
from broker_server.stage.journal import Journal, JournalEntry
from edge_client.protocol.run_files import get_run_file_name
from edge_client.protocol.state_store import DeviceStateStore, OutboxEntry
from fedge import storage
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.model.plan import Plan
from fedge.protocol.invite import Invite
from fedge.storage import DirectoryDisk, MemoryDisk
from tests.helpers.released_fixtures import FIXTURES

RUN_PATH = "home/runs/job"


def copy_fixture(kind, directory):
    """Copy the released fixture `kind` into `directory`, and return the path of the copy."""
    return shutil.copytree(FIXTURES / kind, directory / kind)


def flip_bit(content, offset, bit=0):
    return content[:offset] + bytes([content[offset] ^ 1 << bit]) + content[offset + 1 :]


def corrupt_file(path, method):
    """Corrupt the file at `path` by `method`: "delete", "empty", "truncate" or "flip"."""
    content = path.read_bytes()
    path.unlink()
    if method != "delete":
        middle = len(content) // 2
        path.write_bytes(
            {"empty": b"", "truncate": content[:middle], "flip": flip_bit(content, middle)}[method]
        )


def read_files(directory):
    """Return the content of each file under `directory` that is not hidden, by path."""
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def open_run(directory):
    """Open the run as `fedge serve` does, and return its journaled devices."""
    job = Job.load(directory / "job.toml")
    with closing(open_state_database(directory / RUN_PATH)) as database:
        run = Run(
            job,
            database,
            DirectoryDisk(directory / RUN_PATH),
            lambda: initialization.load_initial_model(job, None),
        )
        return list(Journal(run.disk, run.progress.stage).entries)


def open_fleet(directory):
    HomeDirectory(directory / "home").fleet._db.close()


def open_store(directory, name="a"):
    (state_directory,) = (directory / name).glob("*@*")
    invite = Invite.load(directory / f"{name}.invite")
    return DeviceStateStore(
        DirectoryDisk(state_directory), invite, DirectoryDisk(directory / name / "privacy")
    )


def dump_tables(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize(
    ("name", "method"),
    [
        *(("state.sqlite", method) for method in ("empty", "delete", "truncate")),
        *(("plan", method) for method in ("empty", "delete", "truncate", "flip")),
        ("journal-2", "flip"),
    ],
)
def test_corrupt_run_file_overwrites_nothing(tmp_path, name, method, is_migrated):
    directory = copy_fixture("plain", tmp_path)
    if is_migrated:
        assert open_run(directory) == ["a"]
    corrupt_file(directory / RUN_PATH / name, method)
    expected_files = read_files(directory)
    for _ in range(2):
        with pytest.raises(FedgeError, match=f"job/{name} is (damaged|missing)"):
            open_run(directory)
    assert read_files(directory).items() >= expected_files.items()


@pytest.mark.parametrize("method", ["empty", "delete", "truncate"])
def test_corrupt_fleet_is_not_replaced(tmp_path, method):
    directory = copy_fixture("plain", tmp_path)
    corrupt_file(directory / "home/fleet.sqlite", method)
    with pytest.raises(FedgeError, match=r"fleet\.sqlite is (damaged|missing)"):
        open_fleet(directory)


@pytest.mark.parametrize(
    ("name", "open_database"), [("home/fleet.sqlite", open_fleet), (f"{RUN_PATH}/state.sqlite", open_run)]
)
def test_bit_flip_in_database_is_detected_or_changes_no_value(tmp_path, name, open_database):
    directory = copy_fixture("finished", tmp_path)
    open_database(directory)
    path = directory / name
    content = path.read_bytes()
    expected_tables = dump_tables(path)
    rng = random.Random(0)
    error_count = 0
    for offset in rng.sample([offset for offset, byte in enumerate(content) if byte], 150):
        for suffix in ("", "-wal", "-shm"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)
        path.write_bytes(flip_bit(content, offset, rng.randrange(8)))
        try:
            open_database(directory)
        except FedgeError as error:
            assert path.name in str(error)
            error_count += 1
        else:
            assert dump_tables(path) == expected_tables
    assert error_count > 100


@pytest.mark.parametrize("metadata_key", ["weights", "best"])
def test_version_1_weights_are_compared_with_the_model_file(tmp_path, metadata_key):
    directory = copy_fixture("finished", tmp_path)
    with closing(sqlite3.connect(directory / RUN_PATH / "state.sqlite")) as connection, connection:
        (weights,) = connection.execute("SELECT value FROM facts WHERE name = ?", (metadata_key,)).fetchone()
        connection.execute(
            "UPDATE facts SET value = ? WHERE name = ?", (flip_bit(weights, 3, 6), metadata_key)
        )
    expected_files = read_files(directory)
    with pytest.raises(FedgeError, match=r"state\.sqlite is damaged \(it differs from \w+\.safetensors"):
        open_run(directory)
    assert read_files(directory) == expected_files


def test_older_state_database_does_not_overwrite_a_newer_model(tmp_path):
    directory = copy_fixture("finished", tmp_path)
    shutil.copy(FIXTURES / "plain" / RUN_PATH / "state.sqlite", directory / RUN_PATH)
    with pytest.raises(FedgeError, match=r"holds 1 rounds, and metrics\.jsonl holds 3"):
        open_run(directory)


@pytest.mark.parametrize("name", ["model.safetensors", "plan", "preprocessing.json"])
def test_every_byte_that_export_reads_is_verified(tmp_path, name):
    directory = copy_fixture("finished", tmp_path)
    open_run(directory)
    path = directory / RUN_PATH / name
    content = path.read_bytes()
    expected = initialization.read_run_model(path.parent)
    for offset in range(len(content)):
        path.write_bytes(flip_bit(content, offset, offset % 8))
        try:
            actual = initialization.read_run_model(path.parent)
        except FedgeError as error:
            assert f"{name} is damaged" in str(error)
        else:
            assert (actual.weights == expected.weights).all() and actual.lineage == expected.lineage
            assert name == "model.safetensors"  # The flipped bit was in the padding of its header.


def test_version_1_model_file_is_compared_with_the_state_database(tmp_path):
    path = copy_fixture("finished", tmp_path) / RUN_PATH / "model.safetensors"
    path.write_bytes(flip_bit(path.read_bytes(), path.stat().st_size - 1, 6))
    with pytest.raises(FedgeError, match=r"model\.safetensors differs from"):
        initialization.read_run_model(path.parent)


def test_journal_distinguishes_corruption_from_a_torn_tail(tmp_path):
    journal = Journal(DirectoryDisk(tmp_path), 1)
    path = tmp_path / "journal-1"
    for device in "abc":
        journal.append(JournalEntry(device, bytes(32), 1, 1, 0.0, 0.0, {}), b"payload")
        journal.sync()
    content = path.read_bytes()
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
    for offset in range(len(content)):
        for corrupt_content in (content[:offset], flip_bit(content, offset, offset % 8)):
            path.write_bytes(corrupt_content)
            with pytest.raises(FedgeError, match="journal-1 is damaged"):
                Journal(DirectoryDisk(tmp_path), 1)
            assert path.read_bytes() == corrupt_content
    path.write_bytes(content + content[:20])
    assert list(Journal(DirectoryDisk(tmp_path), 1).entries) == ["a", "b", "c"]


@pytest.mark.parametrize("method", ["empty", "delete", "truncate", "flip"])
def test_corrupt_journal_of_a_collector_is_an_error(tmp_path, method):
    entry = JournalEntry("a", bytes(32), 1, 1, 0.0, 0.0, {})
    collector_journal = Journal(DirectoryDisk(tmp_path / "collector"), 1)
    journal = Journal(DirectoryDisk(tmp_path), 1)
    collector_journal.append(entry, bytes(500))
    collector_journal.sync()
    journal.append(entry, replace(collector_journal.locations["a"], file="collector/journal-1"))
    journal.verify_collector_files()
    corrupt_file(tmp_path / "collector/journal-1", method)
    with pytest.raises(FedgeError, match="collector/journal-1 is damaged"):
        journal.verify_collector_files()


@pytest.mark.parametrize("method", ["empty", "delete", "truncate", "flip"])
@pytest.mark.parametrize("pattern", ["a/*/identity", "a/privacy/spent-*"])
def test_corrupt_identity_or_privacy_record_is_an_error(tmp_path, pattern, method):
    directory = copy_fixture("secure", tmp_path)
    store = open_store(directory)
    store.clear_outbox(accepted=True)
    (path,) = directory.glob(pattern)
    corrupt_file(path, method)
    expected_files = read_files(directory)
    with pytest.raises(FedgeError, match=f"{path.name} is (damaged|missing)"):
        open_store(directory)
    assert read_files(directory) == expected_files


@pytest.mark.parametrize("method", ["empty", "truncate", "flip"])
def test_corrupt_task_files_are_never_used(tmp_path, method, caplog):
    directory = copy_fixture("plain", tmp_path)
    store = open_store(directory)
    store.write_outbox(OutboxEntry(b"run", 1, b"update", b"state", {"membership": b"keys", "addend": b"sum"}))
    store.clear_outbox(accepted=True)
    store.write_outbox(OutboxEntry(b"run", 2, b"update"))
    for name in ("outbox", get_run_file_name(b"run", "memory"), get_run_file_name(b"run", "addend")):
        corrupt_file(store.disk.path / name, method)
    store = open_store(directory)
    assert store.outbox is None and "outbox is damaged" in caplog.text
    assert store.read_task_files(b"run", "train") == {"membership": b"keys"}
    with pytest.raises(FedgeError, match="memory is damaged"):
        store.read_algorithm_state(b"run")
    with pytest.raises(FedgeError, match="addend is damaged"):
        store.read_task_files(b"run", "mask")


@pytest.mark.parametrize("method", ["empty", "truncate", "flip"])
def test_state_of_an_accepted_update_survives_a_damaged_outbox(tmp_path, method):
    directory = copy_fixture("plain", tmp_path)
    store = open_store(directory)
    store.write_outbox(OutboxEntry(b"run", 1, b"update", b"state"))
    corrupt_file(store.disk.path / "outbox", method)
    store = open_store(directory)
    assert store.outbox.update == b"update"
    store.clear_outbox(accepted=True)
    assert store.read_algorithm_state(b"run") == b"state"
    assert not list(store.disk.path.glob("outbox*"))


@pytest.mark.parametrize("write_count", range(16))
def test_device_migration_survives_a_crash_at_each_write(write_count):
    class CrashingDisk(MemoryDisk):
        remaining_writes = write_count

        def write(self, *arguments, **options):
            self.remaining_writes -= 1
            if self.remaining_writes == -1:
                raise OSError
            super().write(*arguments, **options)

    disk = CrashingDisk()
    invite = Invite.load(FIXTURES / "secure/a.invite")
    released_files = {path.name: content for path, content in read_files(FIXTURES / "secure/a").items()}
    disk.files = {name: [content] for name, content in released_files.items()}
    with pytest.raises(OSError):
        while True:
            DeviceStateStore(disk, invite)
    store = DeviceStateStore(disk, invite)
    assert store.outbox and store.identity.key in released_files["identity"]
    task_files = store.read_task_files(store.outbox.run_id, "train")
    assert len(task_files) == 2
    assert task_files.items() <= released_files.items()


def test_another_invite_keeps_the_previous_key():
    disk = MemoryDisk()
    first = Invite.load(FIXTURES / "plain/a.invite")
    second = Invite.load(FIXTURES / "plain/b.invite")
    keys = [DeviceStateStore(disk, invite).identity.key for invite in (first, second, first)]
    assert keys[0] == keys[2] != keys[1]


def test_corrupt_invite_is_rejected_and_an_edited_address_is_reported(tmp_path, caplog):
    path = tmp_path / "a.invite"
    Invite.load(FIXTURES / "plain/a.invite").save(path)
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields | {"address": "mqtt://127.0.0.1:1"}))
    assert Invite.load(path).address == "mqtt://127.0.0.1:1" and "another address" in caplog.text
    path.write_text(json.dumps(fields | {"secret": fields["signing_key"]}))
    with pytest.raises(FedgeError, match=r"a\.invite is damaged"):
        Invite.load(path)


@pytest.mark.parametrize("load", [Invite.load, Plan.load])
def test_oversized_file_is_rejected_before_it_is_read(tmp_path, load):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(FedgeError, match="large is larger than"):
        load(tmp_path / "large")


def test_full_sync_is_used_where_the_platform_has_it(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: commands.append(command))
    storage.write_atomically(tmp_path / "file", b"data")
    assert commands == [51, 51]  # One sync for the file, and one for its directory.

    def raise_io_error(descriptor, command):
        raise OSError(errno.EIO, "I/O error")

    with closing(open_state_database(tmp_path)) as database:
        assert database.query_value("PRAGMA fullfsync") == 1
    monkeypatch.setattr(fcntl, "fcntl", raise_io_error)
    with pytest.raises(OSError, match="I/O error"):
        storage.write_atomically(tmp_path / "file", b"other")
