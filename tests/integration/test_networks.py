"""Runs complete jobs on the broker configurations that deployments use."""

import json
import shutil
import subprocess
import time
from functools import partial

from broker_server.brokers.mosquitto import build_acl
from edge_client import Device
from fedge.mqtt_client import MqttClient
from tests.helpers.brokers import Mosquitto, find_free_port, needs_mosquitto
from tests.helpers.certificates import issue_certificate
from tests.helpers.live_fleet import CLIENT_COMMAND, LiveFleet, make_blobs, wait_until
from tests.helpers.namespaces import create_host_pair


@needs_mosquitto
def test_remote_devices_with_a_shared_invite_a_clone_and_a_revocation(tmp_path):
    with (
        create_host_pair() as (server_host, device_host),
        LiveFleet(tmp_path, ("--listen", "0.0.0.0:8883")) as fleet,
    ):
        client = device_host.build_command(*CLIENT_COMMAND)
        address = ("--address", f"mqtts://{server_host.ip}:8883")
        fleet.write_job(rounds=10**6, round={"min_devices": 5}, training={"epochs": 1})
        fleet.invite_devices("pi", *address)  # The server has not been started yet.
        server = fleet.start_server(prefix=server_host.build_command())
        fleet.invite_devices("image", "--uses", "4", *address)
        names = ["pi", "one", "two", "three", "four", "clone"]
        for seed, name in enumerate(names):
            fleet.write_data(name, *make_blobs(seed))
        revoked_device = fleet.start_device("pi", client=client)
        image_devices = [fleet.start_device(name, client=client, invite="image") for name in names[1:5]]
        server.wait_for_output("round 1/")
        participants = fleet.read_metrics("rounds.jsonl")[0]["devices"]
        assert sorted(name[:6] for name in participants) == ["image-"] * 4 + ["pi"]

        fleet.run_fedge("revoke", "pi", "--home", "home")
        assert "revoked" in revoked_device.assert_exit_code(3)
        shutil.copytree(
            tmp_path / "one", tmp_path / "clone", ignore=shutil.ignore_patterns("outbox", "*.new")
        )
        clone = fleet.start_device("clone", client=client, invite="image")
        assert "cloned" in image_devices[0].assert_exit_code(3)
        assert clone.poll() is None
        assert "used up" in fleet.start_device("pi", client=client, invite="image").assert_exit_code(3)


@needs_mosquitto
def test_external_broker_with_passwords_an_acl_and_a_topic_prefix(tmp_path):
    (tmp_path / "acl").write_text(build_acl("plant/fedge/+", "server"))
    (tmp_path / "passwords").touch()
    for user in ("server", "pi"):
        subprocess.run(["mosquitto_passwd", "-b", tmp_path / "passwords", user, f"{user}-secret"], check=True)
    config = f"allow_anonymous false\npassword_file {tmp_path}/passwords\nacl_file {tmp_path}/acl"
    with Mosquitto(tmp_path, config) as broker:
        url = broker.url.replace("//", "//server:server-secret@")
        with LiveFleet(tmp_path, ("--broker", url, "--topic-prefix", "plant")) as fleet:
            fleet.write_job(rounds=2)
            rejected_server = fleet.start_server("--broker", url.replace("-secret", "-guess"))
            assert "refused the login" in rejected_server.assert_exit_code(2)
            server = fleet.start_server()
            fleet.invite_devices("pi")
            assert json.loads((tmp_path / "pi.invite").read_text())["address"] == broker.url
            fleet.write_data("pi", *make_blobs(0))
            fleet.start_device(
                "pi", "--broker", broker.url.replace("//", "//pi:pi-secret@")
            ).assert_exit_code()
            server.assert_exit_code()
    assert wait_until(fleet.read_metrics)[-1]["round"] == 2
    files_with_password = [
        path for path in tmp_path.rglob("*") if path.is_file() and b"server-secret" in path.read_bytes()
    ]
    assert not files_with_password


def test_external_broker_with_client_certificates_and_websockets(tmp_path):
    authority = issue_certificate(tmp_path, "ca")
    for name in ("broker", "client"):
        issue_certificate(tmp_path, name, authority)
    tls_config = f"cafile {tmp_path}/ca.crt\ncertfile {tmp_path}/broker.crt\nkeyfile {tmp_path}/broker.key\n"
    port = find_free_port()
    websocket_config = f"listener {port} 127.0.0.1\nsocket_domain ipv4\nprotocol websockets\n{tls_config}"
    tls_arguments = ("--ca", "ca.crt", "--cert", "client.crt", "--key", "client.key")
    with (
        Mosquitto(tmp_path, f"{tls_config}require_certificate true\n{websocket_config}") as broker,
        LiveFleet(tmp_path, ("--broker", f"mqtts://localhost:{broker.port}", *tls_arguments)) as fleet,
    ):
        fleet.write_job(rounds=2, round={"min_devices": 2})
        server = fleet.start_server()
        fleet.invite_devices("a")
        fleet.invite_devices("b", "--address", f"wss://localhost:{port}")
        for name in "ab":
            fleet.write_data(name, *make_blobs(0))
        for process in (
            fleet.start_device("a", *tls_arguments),
            fleet.start_device("b", "--ca", "ca.crt"),
            server,
        ):
            process.assert_exit_code()
        assert [metrics["devices"] for metrics in fleet.read_metrics()] == [2, 2]


def test_connection_survives_training_longer_than_the_keep_alive(tmp_path, monkeypatch, caplog):
    class SlowTrainer:
        def fit(self, parameters, config):
            busy_until = time.monotonic() + 8  # Mosquitto checks keep-alive timeouts every five seconds.
            while time.monotonic() < busy_until:
                sum(range(10_000))
                time.sleep(0.01)
            return parameters, 10, {}

    monkeypatch.setattr("edge_client.device.MqttClient", partial(MqttClient, keepalive=2))
    with Mosquitto(tmp_path) as broker, LiveFleet(tmp_path, ("--broker", broker.url)) as fleet:
        fleet.write_job(rounds=1)
        fleet.start_server()
        fleet.invite_devices("a")
        Device(tmp_path / "a.invite", state=tmp_path / "a", trainer=SlowTrainer()).run(exit_when_done=True)
    assert fleet.read_metrics()[0]["examples"] == 10
    assert "was lost" not in caplog.text
