"""Tests of broker addresses, TLS settings and the MQTT client, against brokers on loopback."""

import contextlib
import os
import queue
import random
import resource
import socket
import subprocess
import sys
import threading
import time

import pytest
from paho.mqtt import publish

from benchmarks.helpers.shaping_relay import ShapingRelay
from broker_server.brokers.embedded import EmbeddedBroker
from fedge.errors import FedgeError
from fedge.mqtt.link_state import LinkState
from fedge.mqtt_client import (
    MAX_PAYLOAD_BYTES,
    Address,
    Connected,
    Disconnected,
    MessageReceived,
    MqttClient,
    Tls,
)
from tests.helpers.brokers import BlockingMqttClient, Mosquitto, find_free_port
from tests.helpers.certificates import issue_certificate


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("mqtt://host", Address("mqtt", "host", 1883)),
        ("MQTTS://a%40b:s%2Fe%3Acret@[::1]/", Address("mqtts", "::1", 8883, "", "a@b", "s/e:cret")),
        ("wss://me:se@cret@host:9/mqtt?v=1", Address("wss", "host", 9, "/mqtt?v=1", "me", "se@cret")),
        ("ws://me@host", Address("ws", "host", 80, "", "me")),
    ],
)
def test_address_round_trips_and_hides_password(url, expected):
    address = Address.parse(url)
    assert address == expected == Address.parse(address.url)
    assert "cret" not in f"{address} {address!r} {address.without_credentials.url} {address.__rich_repr__()}"


@pytest.mark.parametrize(
    "url",
    ["me:secret@h", "mqtt://me:secret", "ws://me:1/secret@h", "mqtt://me:secret#@h", "mqtt://me:[secret@h"],
)
def test_invalid_address_error_omits_password(url):
    with pytest.raises(FedgeError) as error:
        Address.parse(url)
    assert "secret" not in str(error.value)


@pytest.fixture
def mosquitto(tmp_path):
    with Mosquitto(tmp_path) as broker:
        yield broker


@pytest.fixture(params=["embedded", "mosquitto"])
def address(request):
    if request.param == "mosquitto":
        yield request.getfixturevalue("mosquitto").url
    else:
        with EmbeddedBroker() as broker:
            yield broker.address


def can_echo_messages(address, size=MAX_PAYLOAD_BYTES, **options):
    """Return whether a client receives the three messages of `size` bytes that it publishes."""
    payload = os.urandom(size)
    with BlockingMqttClient(address, "me", ["echo"], **options) as client:
        assert client.wait_for_event() == Connected()
        for _ in range(3):
            client.publish("echo", payload)
        return [client.wait_for_payload() for _ in range(3)] == [payload] * 3


def get_connection_failure(address, **options):
    """Return the first event of a client for `address`, which must be a Disconnected."""
    with BlockingMqttClient(address, "me", ["echo"], **options) as client:
        event = client.wait_for_event()
    assert isinstance(event, Disconnected)
    return event


def test_batch_arrives_whole_and_in_order(address):
    payloads = [os.urandom(size) for size in (0, 1, 127, 128, MAX_PAYLOAD_BYTES, 20_000, *range(100))]
    with BlockingMqttClient(address, "me", ["echo"]) as client:
        client.wait_until_connected()
        with pytest.raises(ValueError, match="without wildcards"):
            client.publish_batch([("echo", b"unsent"), ("echo/#", b"")])
        client.publish_batch([("echo", payload) for payload in payloads])
        assert [client.wait_for_payload() for _ in payloads] == payloads


def test_concurrent_publishes_are_flushed_on_close(address):
    def publish_messages(thread_index):
        for message_index in range(50):
            repeat_count = 1 if message_index % 2 else MAX_PAYLOAD_BYTES // 2
            sender.publish("t/x", bytes([thread_index, message_index]) * repeat_count)

    with BlockingMqttClient(address, "receiver", ["t/+"]) as receiver:
        receiver.wait_until_connected()
        with BlockingMqttClient(address, "sender") as sender:
            sender.wait_until_connected()
            threads = [threading.Thread(target=publish_messages, args=[index]) for index in range(4)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        assert len({receiver.wait_for_payload()[:2] for _ in range(200)}) == 200


def test_client_waits_for_broker_and_resubscribes_after_restart(tmp_path):
    broker = Mosquitto(tmp_path)
    with BlockingMqttClient(broker.url, "me", ["echo"]) as client:
        assert "refused the connection" in client.wait_for_event().reason
        client.publish("echo", b"dropped")
        for payload in (b"one", b"two"):
            with broker:
                client.wait_until_connected().publish("echo", payload)
                assert client.wait_for_event() == MessageReceived("echo", payload)
            assert "was lost" in client.wait_for_event().reason


def test_read_interval_delays_the_next_read_and_loses_no_message(mosquitto):
    with BlockingMqttClient(mosquitto.url, "me", ["echo"], get_read_interval=lambda: 0.2) as client:
        client.wait_until_connected()
        started_at = time.monotonic()
        for payload in (b"first", b"second"):
            client.publish("echo", payload)
            assert client.wait_for_payload() == payload
        assert time.monotonic() - started_at >= 0.2


def test_client_survives_oversized_message_and_callback_error(mosquitto):
    events = queue.SimpleQueue()
    with MqttClient(Address.parse(mosquitto.url), "me", ["t"], lambda event: events.put(event) / 0) as client:
        assert events.get(timeout=20) == Connected()
        publish.multiple([("t", bytes(MAX_PAYLOAD_BYTES + 1)), ("t", b"small")], "127.0.0.1", mosquitto.port)
        assert events.get(timeout=20) == MessageReceived("t", b"small")
        with pytest.raises(ValueError, match="at most"):
            client.publish("t", bytes(MAX_PAYLOAD_BYTES + 1))


def test_client_works_above_file_descriptor_1023(mosquitto):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1024):
            stack.enter_context(socket.socket())
        assert can_echo_messages(mosquitto.url)


def test_half_open_connection_is_replaced(mosquitto, monkeypatch):
    monkeypatch.setattr("fedge.mqtt.monitor.MIN_PING_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr("fedge.mqtt.reconnection.MIN_PING_TIMEOUT_SECONDS", 0.1)
    with ShapingRelay(mosquitto.port) as relay, BlockingMqttClient(relay.url, "me", ["echo"]) as client:
        client.wait_until_connected()
        relay.drop_connections()
        assert "timed out" in client.wait_for_event(Disconnected).reason
        client.wait_until_connected().publish("echo", b"again")
        assert client.wait_for_payload() == b"again"


def test_pings_measure_the_uplink(mosquitto):
    link = LinkState()
    with (
        ShapingRelay(mosquitto.port, bits_per_second=160_000, latency_seconds=0.05) as relay,
        BlockingMqttClient(relay.url, "me", ["echo"], link=link) as client,
    ):
        client.wait_until_connected()
        for _ in range(10):
            client.publish("elsewhere", bytes(2000))
        client.publish("echo", b"last")
        client.wait_for_payload()
    assert link.round_trip_seconds >= 0.1
    assert 2500 < link.uplink.bytes_per_second < 25_000  # The relay carries 20,000 bytes a second.


def test_will_is_published_only_if_the_connection_is_lost(address):
    port = (Address.parse(address) if isinstance(address, str) else address).port
    with BlockingMqttClient(address, "observer", ["will/+"]) as observer, ShapingRelay(port) as relay:
        observer.wait_until_connected()
        with BlockingMqttClient(address, "closed", will=("will/closed", b"closed")) as client:
            client.wait_until_connected()
        with BlockingMqttClient(relay.url, "lost", will=("will/lost", b"lost")) as client:
            client.wait_until_connected()
            relay.reset_connections()
            assert observer.wait_for_payload() == b"lost"


def test_backoff_grows_while_connections_are_short(mosquitto, monkeypatch):
    max_delays = []
    monkeypatch.setattr(random.Random, "uniform", lambda _, __, high: max_delays.append(high) or 0)
    with BlockingMqttClient(mosquitto.url, "twin") as client:
        for _ in range(20):
            client.wait_until_connected()
            with socket.create_connection(("127.0.0.1", mosquitto.port)) as duplicate:
                duplicate.sendall(b"\x10\x10\0\4MQTT\4\2\0\x3c\0\4twin")
                assert "same id" in client.wait_for_event().reason
        client.wait_until_connected()
    assert max_delays[0] <= 0.2
    assert max_delays[:20] == sorted(max_delays[:20])
    assert max_delays[19] == 30


@contextlib.contextmanager
def start_scripted_broker(*responses):
    """Yield the address of a broker that sends one of `responses` per packet, and then stops all I/O."""
    done = threading.Event()

    def serve_connection():
        with server.accept()[0] as peer:
            for response in responses:
                peer.recv(4096)
                peer.sendall(response)
            done.wait()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_connection, daemon=True).start()
        yield Address("mqtt", *server.getsockname())
        done.set()


CONNACK = b"\x20\2\0\0"


def test_denied_subscription_is_reported():
    with start_scripted_broker(CONNACK, b"\x90\3\0\1\x80") as address:
        event = get_connection_failure(address)
    assert event.denied
    assert "subscription to echo" in event.reason


def test_unresponsive_broker_times_out(monkeypatch):
    monkeypatch.setattr("fedge.mqtt.reconnection.MAX_HANDSHAKE_TIMEOUT_SECONDS", 0.1)
    with start_scripted_broker(CONNACK) as address:
        assert "doesn't answer" in get_connection_failure(address).reason


def test_backlog_and_flush_are_bounded_if_broker_stops_reading(monkeypatch):
    monkeypatch.setattr("fedge.mqtt.connection.MAX_BACKLOG_BYTES", 1 << 20)
    monkeypatch.setattr("fedge.mqtt.connection.FLUSH_TIMEOUT_SECONDS", 0.05)
    with start_scripted_broker(CONNACK) as address:
        with BlockingMqttClient(address, "me") as client:
            client.wait_until_connected()
            for _ in range(1000):
                client.publish("t", bytes(MAX_PAYLOAD_BYTES))
            assert 0 < len(client._connection._backlog) <= 17
        assert not client._thread.is_alive()


def test_dns_failure_is_reported(monkeypatch):
    def fail_lookup(*_):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", fail_lookup)
    assert "can't be looked up" in get_connection_failure("mqtt://broker.invalid").reason


@pytest.fixture
def tls_config(tmp_path):
    """Return Mosquitto's configuration for a certificate that tmp_path/ca.crt has signed."""
    authority = issue_certificate(tmp_path, "ca")
    for name, days in (("broker", 2), ("device", 2), ("expired", -2)):
        issue_certificate(tmp_path, name, authority, days)
    return f"cafile {tmp_path}/ca.crt\ncertfile {tmp_path}/broker.crt\nkeyfile {tmp_path}/broker.key\n"


def test_tls_verifies_certificate_and_password(tmp_path, tls_config):
    subprocess.run(["mosquitto_passwd", "-b", "-c", tmp_path / "logins", "me", "p@ss/word"], check=True)
    with Mosquitto(tmp_path, f"{tls_config}allow_anonymous false\npassword_file {tmp_path}/logins") as broker:
        url = f"mqtts://me:p%40ss%2Fword@localhost:{broker.port}"
        tls = Tls(ca=tmp_path / "ca.crt")
        assert can_echo_messages(url, tls=tls)
        event = get_connection_failure(url.replace("word", "wrong"), tls=tls)
        assert event.denied
        assert "wrong" not in event.reason
        assert "isn't trusted" in get_connection_failure(url).reason
        assert "mismatch" in get_connection_failure(url.replace("localhost", "127.0.0.1"), tls=tls).reason
        assert "requires TLS" in get_connection_failure(broker.url).reason


def test_client_certificate_is_presented_and_validated(tmp_path, tls_config):
    with Mosquitto(tmp_path, f"{tls_config}require_certificate true") as broker:
        url = f"mqtts://localhost:{broker.port}"
        ca = tmp_path / "ca.crt"
        assert can_echo_messages(url, tls=Tls(ca, tmp_path / "device.crt", tmp_path / "device.key"))
        assert "--cert" in get_connection_failure(url, tls=Tls(ca)).reason
    for invalid_tls in (
        Tls(tmp_path / "none"),
        Tls(ca, ca, tmp_path / "device.key"),
        Tls(key=ca),
        Tls(pinned="?"),
    ):
        with pytest.raises(FedgeError, match="certificate"):
            BlockingMqttClient(url, "me", tls=invalid_tls)
    with pytest.raises(FedgeError, match="no TLS"):
        BlockingMqttClient(broker.url, "me", tls=Tls(ca))


def test_pinning_ignores_host_name_and_expiry_and_rejects_other_certificates(tmp_path, tls_config):
    with Mosquitto(tmp_path, tls_config.replace("/broker.", "/expired.")) as broker:
        url = f"mqtts://127.0.0.1:{broker.port}"
        assert can_echo_messages(url, tls=Tls(pinned=(tmp_path / "expired.crt").read_text()))
        assert (
            "another certificate"
            in get_connection_failure(url, tls=Tls(pinned=(tmp_path / "ca.crt").read_text())).reason
        )


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_websocket_transport_delivers_messages(tmp_path, tls_config, scheme):
    port = find_free_port()
    uses_tls = scheme == "wss"
    listener = f"listener {port} 127.0.0.1\nsocket_domain ipv4\nprotocol websockets\n"
    if uses_tls:
        listener += tls_config
    with Mosquitto(tmp_path, listener):
        # Mosquitto 2.0.11 sends a WebSocket 4 KB every tenth of a second.
        assert can_echo_messages(
            f"{scheme}://localhost:{port}", 5000, tls=Tls(ca=tmp_path / "ca.crt" if uses_tls else None)
        )


def test_partial_websocket_write_loses_no_frame(tmp_path):
    port = find_free_port()
    events = queue.SimpleQueue()
    payloads = [os.urandom(60_000) for _ in range(8)]
    with (
        Mosquitto(
            tmp_path, f"listener {port} 127.0.0.1\nsocket_domain ipv4\nprotocol websockets\n"
        ) as broker,
        MqttClient(Address.parse(broker.url), "reader", ["t"], events.put),
        MqttClient(Address.parse(f"ws://127.0.0.1:{port}"), "writer", [], events.put) as writer,
    ):
        assert [events.get(timeout=10) for _ in range(2)] == [Connected()] * 2
        writer._connection._client.socket()._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        for payload in payloads:
            writer.publish("t", payload)
        assert [events.get(timeout=10).payload for _ in payloads] == payloads


def test_embedded_broker_exits_with_parent_and_releases_port():
    script = (
        "from broker_server.brokers.embedded import EmbeddedBroker\n"
        "with EmbeddedBroker() as broker: print(broker.port, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        port = int(parent.stdout.readline())
        with BlockingMqttClient(f"mqtt://127.0.0.1:{port}", "me") as client:
            client.wait_until_connected()
            with pytest.raises(FedgeError, match="in use"), EmbeddedBroker(port=port):
                pass
            parent.kill()
            with EmbeddedBroker(port=port) as restarted_broker:
                assert can_echo_messages(restarted_broker.address)
    with pytest.raises(FedgeError, match="loopback"):
        EmbeddedBroker("0.0.0.0")
