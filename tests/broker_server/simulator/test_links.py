"""The simulator's links: their timing, their resets, and the data bill."""

import json
import random

import pytest

from broker_server.simulator.network_link import DOWNLINK, UPLINK, DataUsage, LinkProfile, NetworkLink
from fedge.errors import FedgeError
from tests.helpers.simulations import compute_max_difference, simulate_digits

JOB = {"round": {"min_devices": 4, "deadline": 3000}, "compression": {"codec": "none"}}


def create_link(**options):
    return NetworkLink(LinkProfile(1500, 15_000, 0.5, **options), DataUsage(), random.Random(0))


def test_packet_occupies_the_link_with_its_headers():
    link = create_link()
    packet_bytes = 10 * 1448 - 22  # With its TLS record, it fills ten IP packets of 1,500 bytes.
    assert link.transmit_packet(UPLINK, packet_bytes, 0) == pytest.approx(10.5)
    assert link.transmit_packet(DOWNLINK, packet_bytes, 0) == pytest.approx(1.5)
    assert link.usage.total_bytes == 2 * (10 * 1500 + 5 * 52)


def test_reset_bills_only_the_bytes_that_were_sent():
    link = create_link()
    link.transmit_packet(UPLINK, 10 * 1448 - 22, 0)
    link.close_connection(4)
    assert link.usage.total_bytes == pytest.approx(4 * 1500 + 2 * 52)
    assert link.transmit_packet(UPLINK, 1448 - 22, 4) == pytest.approx(5.5)


def test_lost_packets_are_sent_again():
    clean, lossy = create_link(), create_link(loss=0.2)
    for link in (clean, lossy):
        arrival_times = [link.transmit_packet(UPLINK, 14_000, 0) for _ in range(300)]
        assert arrival_times == sorted(arrival_times)
    assert lossy.usage.total_bytes / clean.usage.total_bytes == pytest.approx(1 / 0.8, rel=0.03)


@pytest.fixture(scope="module")
def default_result():
    return simulate_digits(JOB)


def test_computed_delivery_matches_the_simulated_one(default_result):
    simulated = simulate_digits(JOB, latency=0.02)  # Any network option makes it simulate the delivery.
    assert default_result.total_seconds > default_result.seconds
    assert default_result.total_seconds == pytest.approx(simulated.total_seconds, abs=0.5)
    for result in (default_result, simulated):
        mqtt_bytes = sum(bill.mqtt_bytes for bill in result.data_bills.values())
        assert mqtt_bytes == pytest.approx(default_result.bytes_up + default_result.bytes_down, rel=0.05)


def test_resets_cost_time_and_data_but_do_not_change_the_model(default_result, tmp_path):
    steady = simulate_digits(JOB, link="2g", reset_seconds=float("inf"))
    resetting, repeated = (simulate_digits(JOB, link="2g", reset_seconds=15, out=tmp_path) for _ in range(2))
    assert compute_max_difference(resetting.model, default_result.model) < 1e-6
    assert (resetting.total_seconds, resetting.data_bills) == (repeated.total_seconds, repeated.data_bills)
    # Each device uploads its share at 20 kbit/s.
    assert resetting.total_seconds > steady.total_seconds > steady.bytes_up / 4 / 2500
    assert steady.total_seconds - steady.seconds > 2  # Joining and the delivery take time.
    assert resetting.undelivered_devices == []
    summary = json.loads((tmp_path / "simulation.json").read_text())["data_bill"]
    assert summary["worst"]["total_bytes"] == max(bill.total_bytes for bill in resetting.data_bills.values())
    for name, bill in steady.data_bills.items():
        assert bill.connection_count == 1 < summary["devices"][name]["connection_count"]
        assert bill.mqtt_bytes < bill.total_bytes < summary["devices"][name]["total_bytes"]
        assert 1e6 < bill.idle_month_bytes < 5e6 < summary["devices"][name]["idle_month_bytes"]


def test_links_combine_with_wakes():
    result = simulate_digits({"rounds": 2}, link="wifi,nb-iot", wake_every="hourly", awake_seconds=300)
    assert result.undelivered_devices == [] and result.total_seconds > 3600
    assert all(bill.connection_count > 1 for bill in result.data_bills.values())


@pytest.mark.parametrize("options", [{"link": "5g"}, {"link": []}, {"loss": 1}, {"reset_seconds": 0}])
def test_invalid_link_is_rejected(options):
    with pytest.raises(FedgeError, match=next(iter(options))):
        simulate_digits(**options)
