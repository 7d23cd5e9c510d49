"""Rounds and transfers between the state machines, on a virtual clock."""

import math
from collections import Counter

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from broker_server.fleet.registry import BrokerEndpoint
from edge_client.protocol.run_files import get_run_file_name
from fedge import codecs
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.protocol.limits import CHUNK_BYTES, WINDOW_CHUNKS
from fedge.protocol.messages import Chunk, InlineUpdate, Receipt
from fedge.protocol.reasons import ReasonCode
from tests.helpers.fault_simulation import (
    FaultSimulation,
    create_simulation,
    list_round_devices,
    set_chunk_bytes,
)
from tests.helpers.payloads import append_checksum

ENDPOINT = BrokerEndpoint("embedded", "mqtt://127.0.0.1:1")


def list_messages(simulation, kind, direction):
    messages = (
        simulation.decode_message(*item)
        for item in simulation.published_messages
        if f"/{direction}/" in item[0]
    )
    return [message for message in messages if isinstance(message, kind)]


def replace_values(values):
    return lambda update: replace(update, payload=memoryview(codecs.encode([values], "none")))


def transform_payload(change):
    return lambda update: replace(update, payload=memoryview(change(bytes(update.payload))))


def replace_last_value(value):
    """Return a tamper function that writes `value`, which the codec would reject, with a valid checksum."""
    body = np.float32([*[0] * 599, value]).tobytes()
    return transform_payload(lambda payload: payload[: -len(body) - 4] + append_checksum(body))


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (lambda update: replace(update, example_count=0), "0 examples"),
        (lambda update: replace(update, example_count=-5), "-5 examples"),
        (lambda update: replace(update, scalars={"loss": math.nan}), "NaN"),
        (lambda update: replace(update, failure="no \x1b[2J luck"), ReasonCode.UNKNOWN.description),
        (replace_values(np.ones(1, np.float32)), "shape"),
        (replace_values(np.ones((600, 1), np.float32)), "shape"),
        (replace_values(np.full(600, 1e300)), "finite"),
        (replace_last_value(math.nan), "finite"),
        (replace_last_value(-math.inf), "finite"),
        (replace_values(np.ones(50_000, np.float32)), "far more than this model"),
        (transform_payload(lambda payload: payload[:-9]), ""),
        (transform_payload(lambda payload: payload[:900] + b"\xff" + payload[901:]), "corrupt"),
        (lambda update: msgspec.msgpack.encode(update)[:-1], "not a well-formed update"),
        (lambda update: b"\x91" * 10_000, "not a well-formed update"),
    ],
)
def test_invalid_update_is_refused_and_the_round_continues(tamper, reason):
    simulation = create_simulation("abc")
    simulation.devices["b"].tamper = tamper
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    assert list_round_devices(simulation) == ["ac"] * 3
    assert simulation.now < 10, "nobody else could come, so no deadline is waited out"
    refusal = simulation.read_records("rounds.jsonl")[0]["refused"]["b"]
    assert refusal
    assert reason in refusal
    assert refusal in [receipt.reason for receipt in list_messages(simulation, Receipt, "down")]


def test_a_round_closes_at_its_deadline_with_the_minimum():
    simulation = create_simulation("abc", devices=3, min_devices=2, deadline=20)
    simulation.devices["c"].leave_permanently()
    simulation.run_to_completion()
    assert list_round_devices(simulation) == ["ab"] * 3
    assert [round(line["seconds"]) for line in simulation.read_records()] == [20] * 3


def test_round_below_its_minimum_logs_missing_devices_and_resumes(caplog):
    simulation = create_simulation("abc", devices=3, min_devices=3, deadline=5)
    simulation.devices["c"].leave_permanently()
    simulation.run_for(100)
    assert not simulation.read_records()
    assert caplog.text.count("Round 1 has 2 of the 3 updates that it needs. Waiting for c (offline).") == 1
    simulation.devices["c"].has_left = False
    simulation.devices["c"].start()
    simulation.run_to_completion()
    assert list_round_devices(simulation) == ["abc"] * 3


def test_the_first_deadline_runs_from_the_first_device():
    simulation = create_simulation("ab", devices=2, min_devices=1, deadline=5)
    for device, delay in zip(simulation.devices.values(), (50, 52), strict=True):
        device.leave_permanently()
        simulation.schedule(delay, lambda device=device: (setattr(device, "has_left", False), device.start()))
    simulation.run_until(simulation.read_records)
    assert list_round_devices(simulation) == ["ab"]


def test_offline_device_is_replaced_before_the_deadline():
    simulation = create_simulation("abcd", rounds=8, devices=3, deadline=600)
    simulation.run_until(lambda: len(simulation.read_records()) == 2)
    simulation.devices["a"].leave_permanently()
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    assert all(len(names) == 3 for names in list_round_devices(simulation))
    assert max(line["seconds"] for line in simulation.read_records()) < 10


def test_over_selection_masks_a_straggler():
    simulation = create_simulation("abc", devices=2, spare=1)
    simulation.devices["c"].training_seconds = 25
    simulation.run_until(lambda: len(simulation.read_records()) == 3)
    assert simulation.now < 5


def test_training_that_outlasts_every_timer_still_counts():
    simulation = create_simulation("ab", min_devices=2, deadline=5000)
    simulation.devices["b"].training_seconds = 900
    simulation.run_to_completion()
    assert list_round_devices(simulation) == ["ab"] * 3


def test_late_joining_device_gets_the_current_model_and_participates():
    simulation = create_simulation("ab", rounds=80, codec="entropy")
    simulation.run_until(lambda: len(simulation.read_records()) == 40)
    simulation.add_device("c").training_seconds = 0.1
    simulation.server.refresh_fleet(simulation.now)
    simulation.run_to_completion()
    assert list_round_devices(simulation)[39:] == ["ab"] + ["abc"] * 40
    assert simulation.devices["c"].final_model == simulation.run.read_weights().tobytes()


def test_a_time_limit_ends_the_job_and_more_time_resumes_it():
    settings = {"rounds": 6, "round": {"min_devices": 2}, "compression": {"codec": "none"}}
    simulation = FaultSimulation(settings | {"time_limit": 25}, "ab")
    simulation.devices["a"].training_seconds, simulation.devices["b"].training_seconds = 0.1, 10
    simulation.run_to_completion()
    assert len(simulation.read_records()) == 2
    assert len(simulation.accepted_stages["a"]) == 3, "one is in the open round"
    simulation.job = Job.load(settings)
    simulation.kill_server()
    for device in simulation.devices.values():
        device.posted_stages = set()
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()


def test_a_changed_job_is_refused_by_its_key():
    simulation = create_simulation("a")
    simulation.run_until(lambda: simulation.read_records())
    simulation.job = Job.load({"training": {"learning_rate": 0.5}, "compression": {"codec": "none"}})
    simulation.kill_server()
    with pytest.raises(FedgeError, match=r"training\.learning_rate was 0\.1, and is now 0\.5"):
        simulation.run_to_completion()


def test_buffered_rounds_count_slow_devices_with_a_discount():
    simulation = create_simulation("abcd", rounds=40, devices=2, mode="buffered")
    simulation.devices["d"].training_seconds = 1
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    rounds = [number + 1 for number, names in enumerate(list_round_devices(simulation)) if "d" in names]
    staleness = np.subtract(rounds, sorted(simulation.accepted_stages["d"].values()))
    assert len(rounds) >= 2
    assert staleness.min() > 3


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("victim", ["device", "server", "link"])
def test_interrupted_transfer_repeats_at_most_one_window(direction, victim):
    simulation = create_simulation("a", rounds=1, size=40 * CHUNK_BYTES // 4)
    device = simulation.devices["a"]
    device.disk.cut_power = simulation.disk.cut_power = lambda: None
    chunk_counts = [0]

    def count_chunk(topic, data):
        chunk_counts[0] += f"/{direction}/" in topic and len(data) > CHUNK_BYTES

    simulation.is_blocked = count_chunk
    simulation.run_until(lambda: chunk_counts[0] >= 20)
    {"device": device.kill, "server": simulation.kill_server, "link": simulation.restart_broker}[victim]()
    simulation.run_until(lambda: simulation.read_records())
    assert 40 <= chunk_counts[0] <= 40 + WINDOW_CHUNKS
    assert max(len(topic) + len(data) for topic, data in simulation.published_messages) < 64_000


def test_a_slow_link_carries_no_chunk_twice():
    simulation = create_simulation("a", rounds=2, size=20 * CHUNK_BYTES // 4, deadline=10_000)
    simulation.delay = 40
    simulation.run_to_completion()
    for direction in ("up", "down"):
        assert set(
            Counter(
                (chunk.digest, chunk.offset) for chunk in list_messages(simulation, Chunk, direction)
            ).values()
        ) == {1}


def test_a_device_whose_download_outlasts_many_buffered_rounds_still_counts():
    simulation = create_simulation(
        "ab", rounds=40, codec="entropy", size=12 * CHUNK_BYTES // 4, devices=1, mode="buffered"
    )
    simulation.devices["a"].training_seconds = 1
    publish = simulation.publish
    simulation.publish = lambda topic, data: simulation.schedule(
        1.2 * topic.endswith("/b"), publish, topic, data
    )
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()
    assert list_round_devices(simulation).count("b") >= 2


def test_chunked_update_must_be_for_the_stage_of_its_offer(monkeypatch):
    set_chunk_bytes(monkeypatch, 1000)
    simulation = create_simulation("abc", rounds=1)
    simulation.devices["b"].tamper = lambda update: replace(update, stage=77)
    simulation.run_to_completion()
    assert "another round" in simulation.read_records("rounds.jsonl")[0]["refused"]["b"]


def test_device_writes_little_more_than_its_update_to_disk():
    simulation = create_simulation("a", rounds=64, codec="entropy", size=20_000)
    simulation.run_to_completion()
    written = simulation.devices["a"].disk.written
    sent = sum(len(update.data) for update in list_messages(simulation, InlineUpdate, "up"))
    assert written["outbox"] < 1.05 * sent
    assert 0 < written[get_run_file_name(simulation.run.id, "model")] < 0.1 * 64 * 80_000
    assert written["identity"] < 1000


def test_paused_device_is_skipped_until_it_resumes():
    simulation = create_simulation("abc", rounds=100, devices=2)
    simulation.run_until(lambda: simulation.read_records())
    device = simulation.devices["c"]
    device.apply_event(lambda machine: machine.set_paused("on battery", simulation.now))
    simulation.run_until(lambda: len(simulation.read_records()) == 30)
    assert simulation.coordinator.participants.statuses["c"].code == ReasonCode.CUSTOM_GATE_CLOSED
    device.apply_event(lambda machine: machine.set_paused("", simulation.now))
    simulation.run_to_completion()
    assert set(list_round_devices(simulation)[3:30]) == {"ab"}
    assert "c" in list_round_devices(simulation)[32]


@pytest.mark.parametrize(
    "tamper",
    [
        replace_values(np.full(600, 1e30, np.float32)),
        replace_values(np.full(600, 3e38, np.float32)),
        lambda update: replace(replace_values(np.full(600, 1e30, np.float32))(update), example_count=10**12),
    ],
)
@pytest.mark.parametrize("names", ["ab", "abcde"])
def test_outlier_update_is_scaled_in_the_first_round(tamper, names):
    simulation = create_simulation(names, rounds=1)
    simulation.devices["b"].tamper = tamper
    simulation.run_to_completion()
    assert np.abs(simulation.run.read_weights()).max() < 0.05
    assert list(simulation.read_records("rounds.jsonl")[0]["clipped"]) == ["b"]


def test_impossible_example_count_gets_the_median_weight():
    simulation = create_simulation("abc", rounds=1)
    simulation.devices["b"].tamper = lambda update: replace(update, example_count=10**12)
    simulation.run_to_completion()
    record = simulation.read_records("rounds.jsonl")[0]
    assert record["devices"]["b"] <= 100
    assert simulation.read_records()[0]["examples"] <= 300
    assert "1000000000000 examples" in record["clipped"]["b"]


@pytest.mark.parametrize("settings", [{}, {"devices": 10, "min_devices": 2}])
def test_absent_devices_delay_only_one_round(settings, caplog):
    simulation = create_simulation("ab" if settings else "abc", **settings)
    if not settings:
        simulation.devices["c"].leave_permanently()
    simulation.run_to_completion()
    assert [round(line["seconds"]) for line in simulation.read_records()] == [60, 0, 0]
    assert "Round 1 has 2 of" in caplog.text


def test_first_round_waits_for_more_users_of_a_shared_invite():
    simulation = create_simulation("")
    invite = simulation.fleet.create_invites(["image"], ENDPOINT, uses=5)[0]
    for number in range(3):
        simulation.add_device(f"copy-{number}", invite)
        simulation.run_for(5)
    simulation.run_until(lambda: len(simulation.read_records()) == 3)
    assert [line["devices"] for line in simulation.read_records()] == [3, 3, 3]


def test_a_job_that_has_accepted_nothing_can_be_corrected():
    simulation = create_simulation("a")
    device = simulation.devices["a"]
    device.tamper = lambda update: replace(update, failure="it diverged")
    simulation.run_for(10)
    device.tamper = lambda update: update
    device.posted_stages = set()
    simulation.job = Job.load(
        {"rounds": 2, "training": {"learning_rate": 0.01}, "compression": {"codec": "none"}}
    )
    simulation.kill_server()
    simulation.run_to_completion()
    simulation.assert_updates_counted_once()


def test_devices_follow_a_server_that_is_restored_from_a_backup():
    simulation = create_simulation("ab", rounds=400)
    for _ in range(3):
        simulation.run_for(2)
        simulation.kill_server(0.1)
    simulation.run_for(2)
    simulation.kill_server(0.1)
    simulation.databases[0].set_metadata(boot=0)
    simulation.run_to_completion()
    assert simulation.now < 200


def test_devices_follow_a_restored_server_that_repeats_its_boot_count():
    simulation = create_simulation("ab", rounds=40)
    simulation.run_until(lambda: simulation.server and simulation.run.progress.round > 35)
    simulation.kill_server(0.1)
    simulation.databases[0].set_metadata(boot=0)
    restored_at = simulation.now
    simulation.run_to_completion()
    assert simulation.now < restored_at + 100


def test_final_delivery_times_out(caplog):
    simulation = create_simulation("ab", rounds=1)
    device = simulation.devices["b"]
    work = simulation.devices["b"].execute_work
    device.execute_work = lambda item: device.kill(1) if item.task.kind == "deliver" else work(item)
    simulation.run_until(lambda: simulation.server and simulation.coordinator.is_done, 200)
    assert "Not known to have the model: b" in caplog.text
