"""External brokers: hosted services' limits, RabbitMQ's topics, ALPN, and logins as device names."""

import socket
import ssl

import pytest

from benchmarks.helpers.quota_relay import QuotaRelay
from broker_server.brokers.mosquitto import build_acl
from broker_server.brokers.quotas import QUOTA_PRESETS, ConnectionOptions, get_default_quota, parse_quota
from broker_server.fleet.home_directory import HomeDirectory
from broker_server.transport import ServerTransport
from edge_client.device import Device, RefusedError
from edge_client.protocol import login_name
from fedge.address import Address, Tls
from fedge.errors import FedgeError
from fedge.mqtt_client import Connected
from fedge.protocol.envelope import SHARD_COUNT, Publish, Topics
from fedge.protocol.invite import Invite
from tests.helpers.brokers import BlockingMqttClient, Mosquitto, find_free_port
from tests.helpers.certificates import issue_certificate
from tests.helpers.fault_simulation import create_simulation
from tests.helpers.live_fleet import LiveFleet, make_blobs, wait_until


@pytest.mark.parametrize(
    ("host", "preset"),
    [
        ("a1b2-ats.iot.eu-west-1.amazonaws.com", "aws"),
        ("A1B2.ats.iot.cn-north-1.amazonaws.com.cn", "aws"),
        ("plant.westeurope-1.ts.eventgrid.azure.net", "azure"),
        ("ec2-192-0-2-7.compute-1.amazonaws.com", "none"),
        ("a.iot.b.amazonaws.com.example", "none"),
    ],
)
def test_host_name_selects_the_quota(host, preset):
    assert get_default_quota(Address.parse(f"mqtts://{host}")) == QUOTA_PRESETS[preset]


@pytest.mark.parametrize("text", ["amazon", "100", "100,1e6,3", "nan,1e6", "1,1e6", "100,-5"])
def test_invalid_quota_is_rejected(text):
    with pytest.raises(FedgeError, match="--quota"):
        parse_quota(text)


def test_prefix_that_exceeds_a_topic_limit_is_rejected():
    QUOTA_PRESETS["aws"].check_topics(Topics("fleet", "a/b/c"))
    for prefix, unit in (("a/b/c/d", "9 levels"), ("é" * 100, "bytes")):
        with pytest.raises(FedgeError, match=unit):
            QUOTA_PRESETS["aws"].check_topics(Topics("fleet", prefix))


@pytest.mark.parametrize(
    ("connection_count", "shards", "quota", "client_ids"),
    [
        (None, range(SHARD_COUNT), "aws", {"hq"}),
        (3, range(SHARD_COUNT), "aws", {"hq", "hq-2", "hq-3"}),
        (2, range(SHARD_COUNT), "none", {"hq", "hq-2"}),
        (None, range(0, SHARD_COUNT, 2), "aws", {"hq"}),  # This is one of a cluster's two workers.
    ],
)
def test_transport_serves_every_shard_within_the_subscription_limits(
    tmp_path, connection_count, shards, quota, client_ids
):
    topics = Topics("f")
    options = ConnectionOptions(Tls(), "hq", QUOTA_PRESETS[quota], connection_count)
    with (
        Mosquitto(tmp_path) as broker,
        QuotaRelay(broker.port, messages_per_second=1000) as relay,
        BlockingMqttClient(broker.url, "devices", ["fedge/f/down/+"]) as devices,
    ):
        devices.wait_until_connected()
        with ServerTransport(Address.parse(relay.url), topics, options, shards) as transport:
            assert wait_until(transport.inbox.get) == Connected()
            for shard in range(SHARD_COUNT):
                devices.publish(f"fedge/f/up/{shard}/pi{shard}", bytes([shard]))
            received = []
            wait_until(lambda: received.extend(transport.receive_batch(0.1)) or len(received) == len(shards))
            transport.send_messages(
                [Publish(f"fedge/f/down/pi{index}", bytes([index])) for index in range(8)]
            )
        assert sorted(message.payload[0] for message in received) == list(shards)
        assert {devices.wait_for_payload()[0] for _ in range(8)} == set(range(8))  # The exit flushes them.
    assert (relay.client_ids, relay.violations) == (client_ids, [])


@pytest.mark.parametrize("prefix", ["", "plant.7/line.2"])
@pytest.mark.parametrize("name", ["pi", "pi.1", "a..b.", "10.0.0.7"])
def test_dots_that_rabbitmq_delivers_as_slashes_are_restored(prefix, name):
    topics = Topics("f", prefix)
    topic = topics.get_uplink_topic(name)
    assert topics.restore_uplink_topic(topic.replace(".", "/")) == topics.restore_uplink_topic(topic) == topic
    assert all(topic_filter.endswith("/#") for topic_filter in topics.get_uplink_filters(range(2)))


def test_announcement_is_recognized_on_a_rewritten_topic():
    simulation = create_simulation("a", rounds=1)
    simulation.run_to_completion()
    simulation.run_for(1)
    machine = simulation.devices["a"].machine
    assert machine.next_deadline > simulation.now + 1
    simulation.server.handle_connected()
    (announcement,) = simulation.server.step(simulation.now)
    machine.handle_message(f"plant/7/{announcement.topic}", announcement.data, simulation.now)
    assert machine.next_deadline < simulation.now + 0.01


@pytest.mark.parametrize("url", ["mqtts://h:443?alpn=x-amzn-mqtt-ca", "wss://h:443/mqtt?v=1&alpn=http%2F1.1"])
def test_alpn_round_trips(url):
    assert Address.parse(url).alpn and Address.parse(url).url == url


@pytest.mark.parametrize(
    "url", ["mqtt://h?alpn=mqtt", "mqtts://h?alpn=", "mqtts://h?alpn=a&alpn=b", "mqtts://h?x=1"]
)
def test_invalid_alpn_is_rejected(url):
    with pytest.raises(FedgeError, match="address"):
        Address.parse(url)


def test_invite_carries_alpn_and_a_ca_without_key_usage_is_trusted(fleet, monkeypatch):
    create_default_context = ssl.create_default_context

    def create_context_of_python_3_13(**options):
        context = create_default_context(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_context_of_python_3_13)
    directory = fleet.directory
    issue_certificate(directory, "broker", issue_certificate(directory, "ca", has_key_usage=False))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "broker.crt", directory / "broker.key")
    context.set_alpn_protocols(["mqtt", "x-amzn-mqtt-ca"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        fleet.invite_devices(
            "a", f"--address=mqtts://localhost:{listener.getsockname()[1]}?alpn=x-amzn-mqtt-ca"
        )
        device = Device(directory / "a.invite", make_blobs(0), directory / "a", tls=Tls(directory / "ca.crt"))
        with device.start_driver(), context.wrap_socket(listener.accept()[0], server_side=True) as stream:
            assert stream.selected_alpn_protocol() == "x-amzn-mqtt-ca"


def test_invite_waits_for_the_address_of_a_starting_server(fleet):
    fleet.write_job()
    port = find_free_port()
    fleet.start_server(f"--listen=127.0.0.1:{port}", wait=False)
    fleet.invite_devices("a")
    assert Invite.load(fleet.directory / "a.invite").address == f"mqtt://127.0.0.1:{port}"


def test_shared_invite_enrolls_devices_under_their_logins(tmp_path, monkeypatch):
    monkeypatch.setattr(login_name, "GENERATED_NAME_TIMEOUT_SECONDS", 0.3)
    # The login "open" may use any topic, like one that a whole fleet shares.
    acl = build_acl("fedge/+", "server") + "\nuser open\ntopic readwrite #\n"
    (tmp_path / "acl").write_text(acl)
    with (
        Mosquitto(tmp_path, f"acl_file {tmp_path / 'acl'}") as broker,
        LiveFleet(tmp_path, ("--broker", broker.url.replace("//", "//server@"))) as fleet,
    ):
        fleet.write_job(round={"min_devices": 9})
        fleet.start_server()
        fleet.invite_devices("image", "--uses=9")
        registry = HomeDirectory(tmp_path / "home").fleet

        def enroll_device(state, login):
            url = broker.url.replace("//", f"//{login}@")
            device = Device(tmp_path / "image.invite", make_blobs(0), tmp_path / state, broker=url)
            with device.start_driver() as driver:
                for event in driver.receive_events():
                    driver.handle_event(event)
                    if driver.is_working:
                        return set(registry.list_device_names())

        assert enroll_device("first", "pi.1") == {"pi.1"}
        with pytest.raises(RefusedError, match=r"fedge revoke pi\.1"):
            enroll_device("reflashed", "pi.1")
        registry.revoke_devices(["pi.1"])
        assert enroll_device("reflashed", "pi.1") == {"pi.1"}
        assert enroll_device("second", "open") == {"pi.1", "open"}
        (generated_name,) = enroll_device("third", "open") - {"pi.1", "open"}
        assert generated_name.startswith("image-")


def test_common_name_of_a_client_certificate_is_a_login(fleet):
    directory = fleet.directory
    issue_certificate(directory, "pi7", issue_certificate(directory, "ca"))
    fleet.invite_devices(
        "image", "--uses=2", "--outside-broker", f"--address=mqtts://localhost:{find_free_port()}"
    )
    tls = Tls(directory / "ca.crt", directory / "pi7.crt", directory / "pi7.key")
    with Device(
        directory / "image.invite", make_blobs(0), directory / "state", tls=tls
    ).start_driver() as driver:
        assert driver._state_machine.channel.subscriptions[0].endswith("/down/pi7")
