"""The data that a device uses in a month without a job."""

from broker_server.simulator.device_profiles import FleetConditions
from broker_server.simulator.network_link import DataUsage
from broker_server.simulator.simulated_pings import PING_PACKET_BYTES
from broker_server.state_machine import ServerStateMachine
from fedge.mqtt.monitor import KEEPALIVE_FRACTION, KEEPALIVE_SECONDS
from fedge.protocol.limits import IDLE_POLL_INTERVAL_SECONDS

MONTH_SECONDS = 30 * 86_400
# The sizes of the MQTT packets of an idle check-in and of its response, with a device name of 8 characters.
CHECK_IN_PACKET_BYTES = (125, 90)
MEAN_JITTER_FACTOR = 0.95  # An idle device checks in after 90% to 100% of the interval.


def compute_idle_month_bytes(
    server: ServerStateMachine,
    conditions: FleetConditions,
    loss: float,
    reset_seconds: float,
    availability: float,
) -> float:
    """Return the bytes of 30 days of check-ins, pings and reconnections, with TLS and TCP/IP."""
    interval_seconds = MEAN_JITTER_FACTOR * max(server.poll_interval_seconds, IDLE_POLL_INTERVAL_SECONDS)
    ping_count = int(interval_seconds / (KEEPALIVE_FRACTION * KEEPALIVE_SECONDS))
    interval = DataUsage()
    connection = DataUsage()
    connection.add_connection()
    for packet_bytes in CHECK_IN_PACKET_BYTES:
        interval.add_packet(packet_bytes)
        connection.add_packet(packet_bytes)
    for _ in range(2 * ping_count):
        interval.add_packet(PING_PACKET_BYTES)
    online_seconds = availability * MONTH_SECONDS
    connection_count = online_seconds / reset_seconds
    if availability < 1:
        connection_count += online_seconds / conditions.online_seconds
    interval_bytes = online_seconds / interval_seconds * interval.total_bytes
    return (interval_bytes + connection_count * connection.total_bytes) / (1 - loss)
