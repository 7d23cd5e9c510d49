"""The managed Mosquitto: its ACL, credential reloads, supervision and certificate."""

import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from broker_server.brokers import mosquitto_process
from broker_server.brokers.certificate import load_or_create_certificate
from broker_server.brokers.mosquitto import ManagedMosquitto, build_acl
from fedge import mqtt_client
from fedge.errors import FedgeError
from fedge.mqtt_client import Address, Connected, Disconnected, MessageReceived, Tls
from tests.helpers.brokers import BlockingMqttClient, needs_mosquitto
from tests.helpers.namespaces import create_host_pair

pytestmark = needs_mosquitto
TOPIC_ROOT = "plant 7/fedge/fleet"
SERVER_LOGIN = ("server", "server-key")


def make_broker(directory, host="127.0.0.1", port=0):
    broker = ManagedMosquitto(directory, host, port, SERVER_LOGIN, TOPIC_ROOT)
    broker.set_logins({"ann": "ann-key", "bob": "bob-key"})
    return broker


def make_device_client(directory, port, name, host="127.0.0.1", client_id=None, password=None):
    address = Address("mqtts", host, port, "", name, password or f"{name}-key")
    return BlockingMqttClient(
        address, client_id or name or "nobody", ["#"], tls=Tls(pinned=load_or_create_certificate(directory))
    )


def test_acl_isolates_devices_on_another_host(tmp_path):
    with create_host_pair() as (server_host, device_host), ExitStack() as stack:
        broker = server_host.call_function(stack.enter_context, make_broker(tmp_path, "0.0.0.0", 8883))
        server = server_host.call_function(
            stack.enter_context, BlockingMqttClient(broker.local_address, "s", [f"{TOPIC_ROOT}/up/#"])
        ).wait_until_connected()

        def connect_device(name, **options):
            return device_host.call_function(
                stack.enter_context, make_device_client(tmp_path, 8883, name, server_host.ip, **options)
            )

        ann = connect_device("ann").wait_until_connected()
        for unauthorized_client in (
            connect_device(None),
            connect_device("eve", client_id="ann"),
            connect_device("ann", password="guess"),
        ):
            assert unauthorized_client.wait_for_event().denied
        bob = connect_device("bob", client_id="ann").wait_until_connected()

        for topic in ("up/0/ann", "down/ann", "down/bob", "all", "up/0/bob"):
            bob.publish(f"{TOPIC_ROOT}/{topic}", b"from bob")
        assert server.wait_for_event() == MessageReceived(f"{TOPIC_ROOT}/up/0/bob", b"from bob")
        ann.publish(f"{TOPIC_ROOT}/up/3/ann", b"from ann")
        assert server.wait_for_payload() == b"from ann"
        for topic in ("down/ann", "down/bob", "all"):
            server.publish(f"{TOPIC_ROOT}/{topic}", topic.encode())
        # A leaked message or a disconnection would have produced an earlier event.
        assert [ann.wait_for_event().payload for _ in range(2)] == [b"down/ann", b"all"]
        assert [bob.wait_for_event().payload for _ in range(2)] == [b"down/bob", b"all"]


def test_login_changes_apply_immediately_and_keep_other_connections(tmp_path):
    other_logins = {f"pi{number}": f"pi{number}-key" for number in range(10_000)}
    with make_broker(tmp_path) as broker, make_device_client(tmp_path, broker.port, "ann") as ann:
        with make_device_client(tmp_path, broker.port, "bob") as bob:
            ann.wait_until_connected()
            bob.wait_until_connected()
            for name in ("x", "y", "z"):  # Each change arrives while the previous reload is in progress.
                broker.set_logins({"ann": "ann-key", **other_logins, name: f"{name}-key"})
            with make_device_client(tmp_path, broker.port, "z") as new_client:
                assert new_client.wait_for_event() == Connected()
            assert isinstance(bob.wait_for_event(), Disconnected)
            assert bob.wait_for_event().denied
        with BlockingMqttClient(broker.local_address, "server") as server:
            server.wait_until_connected().publish(f"{TOPIC_ROOT}/all", b"still here")
            assert ann.wait_for_event().payload == b"still here"
        for name in ("server", "a:b", "a/b", "+", "a\nb", ""):
            with pytest.raises(FedgeError, match="login"):
                broker.set_logins({name: "key"})


def test_oversized_packet_is_rejected_and_killed_broker_is_restarted(tmp_path, monkeypatch):
    monkeypatch.setattr(mqtt_client, "MAX_PAYLOAD_BYTES", 1 << 20)
    with make_broker(tmp_path) as broker, make_device_client(tmp_path, broker.port, "ann") as ann:
        ann.wait_until_connected().publish(f"{TOPIC_ROOT}/up/0/ann", bytes(100_000))
        assert isinstance(ann.wait_for_event(), Disconnected)
        ann.wait_until_connected()
        os.kill(broker.pid, signal.SIGKILL)
        broker.set_logins({"ann": "ann-key", "late": "late-key"})
        ann.wait_until_connected()
        with make_device_client(tmp_path, broker.port, "late") as new_client:
            assert new_client.wait_for_event() == Connected()
        assert psutil.Process(broker.pid).uids().effective != 0


@pytest.mark.parametrize("user_id", [None, 65534])
def test_broker_exits_with_server_and_releases_port(tmp_path, user_id):
    if user_id and os.geteuid():
        pytest.skip("only root can become another user")
    script = f"""
import encodings.idna, os, pathlib, sys
from broker_server.brokers.certificate import load_or_create_certificate
from broker_server.brokers.mosquitto import ManagedMosquitto
# Trigger the lazy imports now, because the other user may not be able to read those modules.
load_or_create_certificate(pathlib.Path(sys.argv[2]))
if {user_id}:
    os.chown(sys.argv[1], {user_id}, {user_id})
    os.setuid({user_id})
with ManagedMosquitto(pathlib.Path(sys.argv[1]), "127.0.0.1", 0, ("server", "key"), "fedge/f") as broker:
    broker.set_logins({{"ann": "ann-key"}})
    print(broker.port, flush=True)
    input()
"""
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(
            [sys.executable, "-c", script, home, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as server,
    ):
        port = int(server.stdout.readline())
        with make_device_client(Path(home), port, "ann") as ann:
            ann.wait_until_connected()
            server.kill()
            with make_broker(Path(home), port=port):
                ann.wait_until_connected()


def test_certificate_is_created_once_and_secrets_are_private(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        (pem,) = set(pool.map(load_or_create_certificate, [tmp_path] * 4))
    assert "PRIVATE" not in pem
    with make_broker(tmp_path):
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
        assert not any("-key" in path.read_text() for path in files)
    assert load_or_create_certificate(tmp_path) == pem


def test_files_have_the_owner_and_group_of_the_process(tmp_path):
    with make_broker(tmp_path) as broker:
        broker.set_logins({"ann": "new-key"})
        process = psutil.Process(broker.pid)
        owners = {(path.stat().st_uid, path.stat().st_gid) for path in (tmp_path / "mosquitto").iterdir()}
        assert owners == {(process.uids().real, process.gids().real)}


def test_failed_start_is_detected_with_the_log_of_version_2_1(tmp_path):
    executable = tmp_path / "mosquitto"
    executable.write_text(
        "#!/bin/sh\necho 'Info: running mosquitto as user: mosquitto.'\nsleep 0.05\n"
        "echo 'mosquitto version 2.1.2 starting'\necho 'Error: Address already in use'\n"
    )
    executable.chmod(0o700)
    with pytest.raises(FedgeError, match="Address already in use"):
        mosquitto_process.MosquittoProcess(str(executable), tmp_path)


def test_missing_mosquitto_error_has_installation_hint(tmp_path, monkeypatch):
    monkeypatch.setattr(mosquitto_process.shutil, "which", lambda *_, **__: None)
    with pytest.raises(FedgeError, match="apt install mosquitto"):
        make_broker(tmp_path)


def test_documented_acl_matches_generated_acl():
    assert build_acl("fedge/FLEET", "SERVER") in (Path(__file__).parents[3] / "docs/brokers.md").read_text()
