"""The server under a broker's quota, on a virtual clock."""

import pytest

from benchmarks.helpers.quota_relay import MESSAGES_PER_SECOND
from broker_server.brokers.pacing import Pacer
from broker_server.brokers.quotas import Quota
from fedge.protocol.envelope import Publish
from tests.helpers.quota_simulation import QuotaSimulation

DEVICE_COUNT = 100
JOB = {"rounds": 4, "round": {"min_devices": DEVICE_COUNT, "deadline": 600}, "compression": {"codec": "none"}}


@pytest.mark.parametrize(("connection_count", "training_seconds"), [(1, 0), (1, 5), (4, 0)])
def test_no_message_is_throttled_and_rounds_use_the_quota(connection_count, training_seconds):
    simulation = QuotaSimulation(JOB, DEVICE_COUNT, connection_count, 15, training_seconds)
    simulation.run_to_completion()
    assert simulation.dropped_count == 0
    records = simulation.read_records()
    assert [record["devices"] for record in records] == [DEVICE_COUNT] * 4
    quota_seconds = 3 * DEVICE_COUNT / (connection_count * MESSAGES_PER_SECOND)  # Task, update and receipt.
    assert max(record["seconds"] for record in records[2:]) < 1.5 * quota_seconds + training_seconds


def test_unpaced_server_is_throttled():
    simulation = QuotaSimulation(JOB | {"rounds": 2}, DEVICE_COUNT, 1, 15, 0, is_paced=False)
    simulation.run_to_completion()
    assert simulation.dropped_count > DEVICE_COUNT


def test_chunks_keep_their_order_and_share_the_byte_rate_with_received_messages():
    pacer = Pacer(Quota(100, 500_000), 1, lambda _: 0)
    chunks = [Publish(f"down/{name}", bytes([index]) * 50_000) for name in "ab" for index in range(8)]
    for _ in range(8):
        pacer.record_request("up/0/c", bytes(50_000), 0.0)
    pacer.put_messages(chunks, 0.0)
    sent = []
    while len(sent) < len(chunks):
        now = pacer.next_deadline
        assert pacer.get_task_capacity(now) == 0 or len(sent) > len(chunks) - 3
        sent += pacer.take_due_messages(now)[0]
        assert (8 + len(sent) - 1) * 50_000 <= 500_000 * now
    assert now < 1.2 * (8 + len(chunks)) * 50_000 / 500_000
    assert sorted(sent, key=lambda message: message.topic) == chunks
