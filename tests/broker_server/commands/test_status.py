"""Tests of `fedge status`, `--help` and the terminal output of a run."""

import json
import logging
import os
import pty
import re
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from msgspec.structs import replace

from broker_server import cli
from broker_server.collector.interface import DeviceStatus
from broker_server.fleet.registry import BrokerEndpoint
from broker_server.monitoring.status_reader import StatusReader
from broker_server.monitoring.terminal import TerminalDisplay
from broker_server.run.output_files import METRICS_FILE
from fedge import cli_utils
from fedge.errors import FedgeError
from tests.helpers.live_fleet import SERVER_COMMAND, make_blobs, wait_until
from tests.helpers.synthetic_home import SyntheticHome

BROKER_ENDPOINT = BrokerEndpoint("embedded", "mqtt://127.0.0.1:1")


@pytest.fixture
def run_fedge(monkeypatch, capsys):
    """Return a function that runs `fedge` in this process, checks its exit code and returns its output."""

    def run_and_capture(*arguments, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["fedge", *map(str, arguments)])
        capsys.readouterr()
        with suppress(SystemExit):
            assert cli_utils.run_command(cli._dispatch_command) == exit_code
        return "".join(capsys.readouterr())

    return run_and_capture


def test_status_reports_state_and_reason_per_device(tmp_path, run_fedge):
    with SyntheticHome(tmp_path, 60) as home:
        home.fleet.create_invites(["new", "old"], BROKER_ENDPOINT)
        home.fleet.revoke_devices(["pi-2"])
        home.report_statuses({"pi-3": DeviceStatus("unable", 0, "it has no examples", 100.0)})
        home.coordinator.handle_events(
            {"pi-10": DeviceStatus("silent")}, [("pi-4", "it holds \x1b[2J NaN"), ("pi-5", "NaN")], 100.0
        )
        home.coordinator.handle_events({}, [("pi-5", "")], 100.0)
        home.coordinator.participants.mark_selected(["pi-6"], time.time() + 60)
        home.snapshot_writer.update_snapshot(home.server)
        home.server.sessions.reject_unknown_device("~old", "its invite has expired")
        home.server.sessions.reject_unknown_device("\x1b]0;title\x07", "it has not enrolled")
        home.append_rounds(3, devices_per_round=5, epsilon=0.5)
    status = json.loads(run_fedge("status", "--home", tmp_path, "--json"))
    devices = {device.pop("name"): device for device in status["devices"]}
    states_and_reasons = {name: (device["state"], device["reason"]) for name, device in devices.items()}
    assert list(states_and_reasons.items())[:4] == [
        ("old", ("refused", "a message in its name was refused: its invite has expired.")),
        ("pi-4", ("refused", "its last update was refused: it holds  [2J NaN")),
        ("pi-3", ("unable", "it has no examples")),
        ("pi-10", ("offline", "last reported: its battery is at 12%")),
    ]
    assert [states_and_reasons[name][0] for name in ("pi-2", "pi-5", "pi-20", "new")] == [
        "revoked",
        "ready",
        "paused",
        "invited",
    ]
    assert devices["pi-10"]["last_contact"] and devices["new"]["last_contact"] is None
    assert [devices[name]["awaited"] for name in ("pi-6", "pi-10", "pi-7", "pi-5")] == [
        True,
        True,
        False,
        False,
    ]
    assert (status["server"], status["run"]["metrics"]["epsilon"]) == ("down", 0.5)

    table = run_fedge("status", "--home", tmp_path)
    assert "Interrupted in round 4 of 10,000" in table and "and 12 more" in table
    assert all(line.isprintable() for line in table.split("\n"))
    assert "pi-2 " in run_fedge("status", "--home", tmp_path, "--all")


def test_epsilon_includes_unfinished_round(tmp_path):
    with SyntheticHome(tmp_path, 3) as home:
        home.append_rounds(2, devices_per_round=2, epsilon=0.5)
        home.run.progress = replace(home.run.progress, epsilon=0.75)
        home.snapshot_writer.update_snapshot(home.server)
    with StatusReader(tmp_path) as reader:
        assert reader.read_status().run.metrics["epsilon"] == 0.75


def test_server_liveness_transitions(tmp_path):
    with SyntheticHome(tmp_path, 2) as home:
        home.snapshot_writer.update_snapshot(home.server)
    with StatusReader(tmp_path) as reader:
        assert reader.read_status().server == "down"
        with SyntheticHome(tmp_path, 2) as home:
            assert reader.read_status().server == "starting"
            home.snapshot_writer.update_snapshot(home.server)
            wait_until(lambda: reader.read_status().server == "up")
            assert not reader.read_status().staleness_warning
            os.utime(tmp_path / "snapshot.json", (0, time.time() - 600))
            assert "last reported 10 min ago" in reader.read_status().staleness_warning
        assert reader.read_status().server == "down"


def test_reader_handles_appended_replaced_and_corrupt_files(tmp_path):
    with SyntheticHome(tmp_path, 4, rounds=10) as home:
        home.snapshot_writer.update_snapshot(home.server)
    with StatusReader(tmp_path) as reader:

        def read_run_status():
            """Advance the snapshot's modification time, which invalidates the reader's cache."""
            os.utime(tmp_path / "snapshot.json", (0, next(modification_times)))
            return reader.read_status().run

        modification_times = iter(range(1, 10))
        home.append_rounds(4, devices_per_round=2)
        lines = bytes(home.run.disk.read(METRICS_FILE)).splitlines(keepends=True)
        home.run.disk.write(METRICS_FILE, lines[0] + lines[1][:9])
        assert read_run_status().rounds_done == 1
        home.run.disk.append(METRICS_FILE, lines[1][9:], lines[2])
        assert (read_run_status().rounds_done, read_run_status().bytes_up) == (3, 12_000)
        assert [reader.read_history("synthetic").estimate_seconds_left(elapsed) for elapsed in (4, 600)] == [
            7 * 10 - 4,
            None,
        ]
        home.run.disk.write(METRICS_FILE, lines[0])
        assert (read_run_status().rounds_done, read_run_status().bytes_up) == (1, 4000)
        home.run.disk.append(METRICS_FILE, b"{]\n")
        with pytest.raises(FedgeError, match="line 2, is damaged"):
            read_run_status()


def test_missing_home_and_corrupt_snapshot(tmp_path, run_fedge):
    assert "no fleet" in run_fedge("status", "--home", tmp_path / "typo", exit_code=2)
    assert not (tmp_path / "typo").exists()
    SyntheticHome(tmp_path, 2).close()
    (tmp_path / "snapshot.json").write_bytes(b'{"version": 1, "sta')
    assert re.search(
        r"synthetic: interrupted.*pi-1 +offline +never", run_fedge("status", "--home", tmp_path), re.S
    )


def test_snapshot_write_failure_is_not_fatal(tmp_path, caplog):
    (tmp_path / ".snapshot.json.new").mkdir()
    with SyntheticHome(tmp_path, 2) as home, caplog.at_level(logging.ERROR):
        home.snapshot_writer.update_snapshot(home.server)
    assert not (tmp_path / "snapshot.json").exists() and not caplog.records


@pytest.mark.parametrize("name", ["<b>x</b>", "a\x1b[2J", "a/+", "#", "a\n"])
def test_device_name_with_special_characters_is_rejected(tmp_path, name):
    with SyntheticHome(tmp_path, 1) as home, pytest.raises(FedgeError, match="can't be the name") as raised:
        home.fleet.create_invites([name], BROKER_ENDPOINT)
    assert str(raised.value).isprintable()


def test_every_subcommand_help_has_example(run_fedge):
    overview = run_fedge("--help")
    assert "exit codes" in overview
    for name in cli._COMMANDS:
        assert name in overview and f"example:\n  fedge {name}" in run_fedge(name, "--help")


def test_summary_reports_best_round_and_stop_reason(tmp_path, capsys):
    with SyntheticHome(tmp_path, 2) as home:
        run = home.run
        metrics = {"devices": 2, "bytes_up": 10, "bytes_down": 10, "accuracy": 0.9, "epsilon": 1.5}
        run.state_store.add_round(1, json.dumps(metrics).encode(), b"{}")
        run.progress = replace(
            run.progress, best_metrics={"round": 1, **metrics}, stop_reason="accuracy reached its target"
        )
        TerminalDisplay(run).print_summary(run, None)
    output = capsys.readouterr().out
    assert "Stopped after 1 round, accuracy 90.00%, epsilon 1.5: accuracy reached its target." in output
    assert "best.safetensors, is from round 1 (accuracy 90.00%)." in output


def test_progress_bar_appears_only_in_terminal(fleet):
    fleet.write_job(rounds=3)
    fleet.write_data("all", *make_blobs(0, 200))
    arguments = ["simulate", "--data", "all.npz", "--devices", "2"]
    piped_output = fleet.run_fedge(*arguments)
    assert "\x1b" not in piped_output and len(re.findall(r"^round \d/3: 2 devices", piped_output, re.M)) == 3

    controller_fd, terminal_fd = pty.openpty()
    options = {
        "cwd": fleet.directory,
        "env": os.environ | {"TERM": "xterm"},
        "stdout": terminal_fd,
        "stderr": terminal_fd,
    }
    with (
        subprocess.Popen([*SERVER_COMMAND, *arguments], **options),
        os.fdopen(controller_fd, "rb", 0) as terminal,
    ):
        os.close(terminal_fd)
        terminal_output = b""
        with suppress(OSError):  # Linux raises this when the other end of the pty closes.
            while chunk := terminal.read(4096):
                terminal_output += chunk
    assert re.search(r"━.*3/3.*\d:\d\d:\d\d", terminal_output.decode())


def test_closed_output_pipe_prints_no_error(fleet):
    fleet.invite_devices("a")
    command = [*SERVER_COMMAND, "status", "--home", "home"]
    with subprocess.Popen(
        command, cwd=fleet.directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as status:
        status.stdout.close()
        assert status.stderr.read() == b""


def test_status_names_the_devices_that_never_counted(tmp_path, run_fedge):
    with SyntheticHome(tmp_path, 3) as home:
        home.report_statuses()
        home.coordinator.uncounted.add_round({"devices": {"pi-1": 1}, "missing": {"pi-2": "training"}})
        home.coordinator.uncounted.add_round({"devices": {"pi-3": 1}, "missing": {"pi-1": "offline"}})
        home.snapshot_writer.update_snapshot(home.server)
    reason = "its training or upload did not end before its round closed"
    assert f"Never counted: pi-2 ({reason})." in run_fedge("status", "--home", tmp_path)
    devices = json.loads(run_fedge("status", "--home", tmp_path, "--json"))["devices"]
    assert {device["name"]: device["never_counted"] for device in devices} == {
        "pi-1": "",
        "pi-2": reason,
        "pi-3": "",
    }


def test_snapshot_of_version_1_is_read(tmp_path):
    SyntheticHome(tmp_path, 1).close()
    stage = dict.fromkeys(("round", "opened", "accepted", "count", "fewest", "expected"), 1)
    snapshot = {"version": 1, "start": "0", "run": "synthetic", "best": {}, "stopped": "", "epsilon": 0.5}
    snapshot |= {"stage": stage | {"kind": "train", "asked": ["pi-1"], "answered": []}, "events": []}
    snapshot |= {"statuses": {"pi-1": {"state": "ready"}}, "refused": {"pi-1": "NaN"}, "turned_away": {}}
    (tmp_path / "snapshot.json").write_text(json.dumps(snapshot))
    with StatusReader(tmp_path) as reader:
        status = reader.read_status()
    assert (status.run.state, status.run.awaited, status.run.metrics) == (
        "interrupted",
        ["pi-1"],
        {"epsilon": 0.5},
    )
    assert status.devices[0].state == "refused"
