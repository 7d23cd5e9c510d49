"""Tests recovery from killed processes, a full disk and a lossy network. FEDGE_LONG=1 selects full sizes."""

import os
import random
import shutil
import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

from fedge.protocol.limits import CHUNK_BYTES, WINDOW_CHUNKS
from tests.helpers.brokers import Mosquitto
from tests.helpers.live_fleet import CLIENT_COMMAND, LiveFleet, make_blobs, wait_until
from tests.helpers.namespaces import create_host_pair, set_packet_loss
from tests.helpers.simulations import compute_max_difference, write_plan_file

IS_LONG_RUN = bool(os.environ.get("FEDGE_LONG"))
DATASETS = {name: make_blobs(seed) for seed, name in enumerate("abc")}
REQUIRE_ALL_DEVICES = {"devices": 3, "min_devices": 3}
pytestmark = pytest.mark.timeout(1800 if IS_LONG_RUN else 300)


def assert_model_matches_fault_free_run(fleet, job):
    """Run `job` again without faults, and assert that its model equals that of `fleet`."""
    with LiveFleet(fleet.directory / "baseline") as baseline_fleet:
        baseline_fleet.write_job(**job)
        baseline_fleet.run_job(DATASETS)
    difference = compute_max_difference(fleet.read_model(), baseline_fleet.read_model())
    print(f"largest difference from the fault-free run: {difference}")
    assert difference <= 1e-5


def provision_devices(fleet):
    """Write an invite and a data file for each device in `DATASETS`."""
    fleet.invite_devices(*DATASETS)
    for name, (x, y) in DATASETS.items():
        fleet.write_data(name, x, y)


def test_killing_server_broker_and_devices_does_not_change_the_model(tmp_path):
    round_count = kill_count = 100 if IS_LONG_RUN else 15
    # Rounds are short, so there is more than one kill in each, and all kills happen before the job ends.
    rounds_per_kill = min(0.7, 1 - 10 / round_count)
    job = {"rounds": round_count, "round": REQUIRE_ALL_DEVICES, "training": {"epochs": 20}}
    rng = random.Random(0)
    with Mosquitto(tmp_path) as broker, LiveFleet(tmp_path, ("--broker", broker.url)) as fleet:
        fleet.write_job(**job)
        processes = {"server": fleet.start_server("--stay")}
        provision_devices(fleet)
        processes |= {name: fleet.start_device(name, exit_arguments=()) for name in DATASETS}
        targets = (["server", "broker", "server", *DATASETS] * kill_count)[:kill_count]
        for kill_index, target in enumerate(rng.sample(targets, kill_count)):
            wait_until(lambda index=kill_index: len(fleet.read_metrics()) >= index * rounds_per_kill)
            time.sleep(rng.uniform(0, 0.03))
            assert len(fleet.read_metrics()) < round_count
            if target == "broker":
                broker.kill()
                broker.start()
                continue
            processes[target].kill()
            processes[target].wait()
            if target == "server":
                processes[target] = fleet.start_server("--stay", wait=False)
            else:
                processes[target] = fleet.start_device(target, exit_arguments=())
        wait_until(lambda: all((tmp_path / name / "model.onnx").exists() for name in DATASETS))
        assert not any("Traceback" in process.output for process in fleet.processes)
    assert [metrics["round"] for metrics in fleet.read_metrics()] == list(range(1, round_count + 1))
    assert [metrics["devices"] for metrics in fleet.read_metrics()] == [3] * round_count
    assert_model_matches_fault_free_run(fleet, job)


def test_embedded_broker_restarts_after_it_is_killed(fleet):
    fleet.write_job(rounds=40, round=REQUIRE_ALL_DEVICES)
    server = fleet.start_server()
    provision_devices(fleet)
    devices = [fleet.start_device(name) for name in DATASETS]
    server.wait_for_output("round 1/")
    (broker,) = psutil.Process(server.pid).children()
    broker.kill()
    for process in (*devices, server):
        process.assert_exit_code()
    assert [metrics["devices"] for metrics in fleet.read_metrics()] == [3] * 40


def test_full_disk_pauses_the_run_without_corruption(fleet):
    home = fleet.directory / "home"
    home.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "fedge", home], check=False).returncode:
        pytest.skip("mounting a small file system needs Linux and root")
    try:
        job = {"rounds": 60, "round": REQUIRE_ALL_DEVICES}
        fleet.write_job(**job)
        server = fleet.start_server()
        provision_devices(fleet)
        devices = [fleet.start_device(name) for name in DATASETS]
        wait_until(fleet.read_metrics)
        filler_path = home / "filler"
        with filler_path.open("wb", buffering=0) as filler_file:
            while "No update is accepted" not in server.output:
                assert server.poll() is None, server.output
                with suppress(OSError):
                    filler_file.write(bytes(2**20))
        completed_round_count = server.output.count("\nround ")
        time.sleep(3)
        assert server.output.count("\nround ") == completed_round_count
        filler_path.unlink()
        for process in (*devices, server):
            process.assert_exit_code()
        assert [metrics["devices"] for metrics in fleet.read_metrics()] == [3] * 60
        assert_model_matches_fault_free_run(fleet, job)
    finally:
        subprocess.run(["umount", "--lazy", home], check=True)


def test_large_upload_resumes_after_packet_loss_and_disconnects(tmp_path):
    if not shutil.which("nft"):
        pytest.skip("packet loss needs nftables")
    hidden_size = 333_334 if IS_LONG_RUN else 24_000
    parameter_count = 75 * hidden_size  # 25 million, or 1.8 million.
    module = torch.nn.Sequential(
        torch.nn.Linear(64, hidden_size), torch.nn.ReLU(), torch.nn.Linear(hidden_size, 10)
    )
    plan = write_plan_file(tmp_path / "large.plan", module, input_shape=(64,))
    with create_host_pair() as hosts, LiveFleet(tmp_path, ("--listen", "0.0.0.0:8883")) as fleet:
        server_host, device_host = hosts
        for host in hosts:  # With segmentation offload, one dropped packet would be 64 kB.
            subprocess.run(host.build_command("ip", "link", "set", "cable", "gso_max_segs", 1), check=True)
        fleet.write_job(
            rounds=1, model={"source": plan}, compression={"codec": "int8"}, round={"deadline": 3600}
        )
        server = fleet.start_server(prefix=server_host.build_command())
        fleet.invite_devices("a", "--address", f"mqtts://{server_host.ip}:8883")
        fleet.write_data("a", *make_blobs(0, 8))
        device = fleet.start_device("a", client=device_host.build_command(*CLIENT_COMMAND))
        upload_path = fleet.run_directory / "upload-a"
        wait_until(lambda: "Job job" in device.output)
        set_packet_loss(hosts, 10)
        started_at = time.monotonic()
        disconnect_offsets = [0.2 * parameter_count, 0.5 * parameter_count]
        for offset in disconnect_offsets:
            wait_until(
                lambda offset=offset: upload_path.exists() and upload_path.stat().st_size > offset, 900
            )
            set_packet_loss(hosts, 100)
            close_sockets_command = device_host.build_command("ss", "--kill", "dst", server_host.ip)
            subprocess.run(close_sockets_command, capture_output=True, check=True)
            time.sleep(1)
            set_packet_loss(hosts, 10)
        wait_until(fleet.read_metrics, 900)
        set_packet_loss(hosts, 0)
        (metrics,) = fleet.read_metrics()
        elapsed_seconds = time.monotonic() - started_at
        print(
            f"{parameter_count} parameters: {metrics['bytes_up']} bytes up in {elapsed_seconds:.0f} s, "
            "download included"
        )
        assert metrics["devices"] == 1
        max_resent_bytes = len(disconnect_offsets) * WINDOW_CHUNKS * CHUNK_BYTES
        assert metrics["bytes_up"] < 1.03 * parameter_count + max_resent_bytes
        server.assert_exit_code()


def test_memory_and_disk_usage_are_bounded(fleet):
    # Bounded caches, such as the history of deltas, take about 1.5 MiB and are full after 1,024 rounds.
    first_round, round_count = (1200, 1000) if IS_LONG_RUN else (200, 400)
    fleet.write_job(rounds=10**6, round=REQUIRE_ALL_DEVICES)
    server = fleet.start_server()
    provision_devices(fleet)
    devices = [fleet.start_device(name) for name in DATASETS]

    def measure_usage(round_number):
        """Return the server's memory, one device's memory and their disk usage after `round_number`."""
        for awaited_round in range(200, round_number + 1, 200):  # Each wait has its own timeout.
            server.wait_for_output(f"round {awaited_round}/")
        disk_bytes = 0
        for path in [*(fleet.directory / "home").rglob("*"), *(fleet.directory / "a").rglob("*")]:
            if path.suffix != ".jsonl":
                with suppress(FileNotFoundError):
                    disk_bytes += path.stat().st_size
        memory_bytes = [psutil.Process(process.pid).memory_info().rss for process in (server, devices[0])]
        return np.array([*memory_bytes, disk_bytes])

    initial_usage = measure_usage(first_round)
    final_usage = measure_usage(first_round + round_count)
    print(
        f"bytes of server memory, device memory and disk: {initial_usage}, "
        f"and {round_count} rounds later {final_usage}"
    )
    # The state database stores the metrics, and the sizes of journals and of the device's model log vary.
    assert (final_usage - initial_usage < [2**20, 2**20, 400 * round_count + 200_000]).all()
