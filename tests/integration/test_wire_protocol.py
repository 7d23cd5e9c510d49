"""The size and the number of messages, and peers that use another version of the protocol."""

import msgspec
import pytest

from edge_client.protocol.actions import DeviceEvent
from edge_client.protocol.run_files import RunDisk
from fedge import _core
from fedge.protocol.chunking import describe_blob
from fedge.protocol.messages import (
    CheckIn,
    Chunk,
    FetchRequest,
    InlineUpdate,
    Receipt,
    TaskInputs,
    TaskMessage,
    TaskResult,
)
from fedge.protocol.reasons import ReasonCode
from fedge.protocol.task_encoding import TaskDecoder
from fedge.storage import RecordLog
from tests.helpers.fault_simulation import create_simulation, set_chunk_bytes


def run_until_round(simulation, round_number):
    simulation.run_until(lambda: simulation.server and simulation.run.progress.round == round_number)


def decode_messages(simulation, first_index=0):
    return [simulation.decode_message(*message) for message in simulation.published_messages[first_index:]]


def seal_version_1(key, direction, fields):
    """Return an envelope as release 0.1.0 seals it."""
    return b"\x11" + _core.seal(key, b"\x11" + direction, msgspec.msgpack.encode(fields))


def unseal_version_1(key, direction, data):
    """Open an envelope as release 0.1.0 does."""
    return msgspec.msgpack.decode(_core.unseal(key, data[:1] + direction, data[1:]))


@pytest.mark.parametrize("training_seconds", [0.1, 1.7])
def test_round_takes_three_messages_and_350_bytes_beyond_its_payloads(training_seconds):
    simulation = create_simulation(["device-001"], rounds=5)
    simulation.devices["device-001"].training_seconds = training_seconds
    run_until_round(simulation, 3)
    first_index = len(simulation.published_messages)
    run_until_round(simulation, 4)
    task, update, receipt = decode_messages(simulation, first_index)
    assert (type(task), type(update), type(receipt)) == (TaskMessage, InlineUpdate, Receipt)
    payload_bytes = len(task.delta_data) + len(msgspec.msgpack.decode(update.data, type=TaskResult).payload)
    # An MQTT header takes at most 5 bytes at these sizes.
    sizes = [5 + len(topic) + len(data) for topic, data in simulation.published_messages[first_index:]]
    assert sum(sizes) - payload_bytes <= 350


def test_device_that_missed_the_task_inputs_gets_them_again():
    simulation = create_simulation("a")
    run_until_round(simulation, 2)
    first_index = len(simulation.published_messages)
    simulation.devices["a"].machine._task_decoder = TaskDecoder()
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    tasks = [
        message for message in decode_messages(simulation, first_index) if isinstance(message, TaskMessage)
    ]
    assert [type(task.inputs) for task in tasks] == [bytes, TaskInputs, bytes, bytes]
    assert simulation.now < 3


def test_delta_that_arrives_inline_before_a_receipt_is_not_fetched_again():
    simulation = create_simulation("a", rounds=4)
    run_until_round(simulation, 2)
    first_index = len(simulation.published_messages)
    seen_receipts = set()

    def drop_each_receipt_once(topic, data):
        message = simulation.decode_message(topic, data)
        is_new = isinstance(message, Receipt) and message not in seen_receipts
        if is_new:
            seen_receipts.add(message)
        return is_new

    simulation.is_blocked = drop_each_receipt_once
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    assert len(seen_receipts) == 3
    assert not any(isinstance(message, FetchRequest) for message in decode_messages(simulation, first_index))


def test_download_log_of_protocol_version_1_is_resumed(monkeypatch):
    set_chunk_bytes(monkeypatch, 100)
    simulation = create_simulation("a", rounds=2)
    device = simulation.devices["a"]
    run_until_round(simulation, 2)
    simulation.run_until(lambda: not device.machine.is_busy)
    delta, blob = simulation.run.model_history.get_delta(b"")
    descriptor = [describe_blob(blob).digest, len(blob)]
    device.machine = None
    run_disk = RunDisk(device.disk, simulation.run.id)
    run_disk.remove("model")
    log = RecordLog(run_disk, "download")
    log.clear()
    header = {"name": "model", "blob": descriptor, "change": [delta.digest, b"", descriptor, b""]}
    log.append(msgspec.msgpack.encode(header))
    log.append(bytes(4), blob[:100])
    first_index = len(simulation.published_messages)
    simulation.schedule(0.5, device.start)
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    chunks = [message for message in decode_messages(simulation, first_index) if isinstance(message, Chunk)]
    offsets = [chunk.offset for chunk in chunks if chunk.digest == descriptor[0]]
    assert offsets == list(range(100, len(blob), 100))


def test_device_of_version_1_is_refused_and_joins_once_it_is_upgraded():
    simulation = create_simulation("ab", min_devices=2)
    run_until_round(simulation, 2)
    device = simulation.devices["b"]
    device.machine.store.increment_boot_count()
    boot = device.machine.store.identity.boot
    device.kill(5)
    check_in = [1, bytes(32), bytes(32), 10, "", False, False, b""]
    first_index = len(simulation.published_messages)
    topic = simulation.topics.get_uplink_topic("b")
    simulation.deliver_message(topic, seal_version_1(device.key, b"Up", [boot, 2**62, 1, check_in]))

    (data,) = [data for topic, data in simulation.published_messages[first_index:] if topic.endswith("/b")]
    _, instance, _, _, (tag, reason, clone_boot) = unseal_version_1(device.key, b"Down", data)
    assert (instance, tag, clone_boot) == (2**62, 11, 0)
    assert "version 2 of the protocol" in reason
    status = simulation.coordinator.participants.statuses["b"]
    assert (status.state, status.code) == ("paused", ReasonCode.PROTOCOL_MISMATCH)
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()


def test_device_waits_for_a_server_of_version_1_to_be_upgraded():
    simulation = create_simulation("a")
    device = simulation.devices["a"]
    run_until_round(simulation, 2)
    simulation.kill_server(60)
    simulation.run_until(lambda: device.machine.store.outbox or simulation.now > 40)
    first_index = len(simulation.published_messages)
    fields = [1, device.instances[-1], 1000, 0, [13, 30.0, False]]
    topic = simulation.topics.get_downlink_topic("a")
    simulation.deliver_message(topic, seal_version_1(device.key, b"Down", fields))

    assert device.events[-1] == DeviceEvent("unable", device.machine.version_error)
    assert "Upgrade fedge on the server" in device.machine.version_error
    (check_in,) = decode_messages(simulation, first_index)
    assert isinstance(check_in, CheckIn)
    assert check_in.pause_code is ReasonCode.PROTOCOL_MISMATCH
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
