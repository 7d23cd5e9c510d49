"""The final model's delivery over the default network, which is computed without copying the model."""

import msgspec

from broker_server.collector.sessions import Session, SessionTable
from broker_server.coordinator.traffic_log import Traffic
from broker_server.deployment.catalog import Assignment
from broker_server.deployment.store import DeploymentStore
from broker_server.simulator.network_link import DEFAULT_LINK, DOWNLINK, UPLINK, NetworkLink
from broker_server.simulator.simulated_device import DeviceEnvironment
from broker_server.stage.stage import Stage
from fedge.protocol import envelope
from fedge.protocol.chunking import split_ranges
from fedge.protocol.limits import CHUNK_BYTES, WINDOW_CHUNKS
from fedge.protocol.manifest import DeliveryPayload
from fedge.protocol.messages import (
    Chunk,
    DownlinkMessage,
    FetchRequest,
    ManifestMessage,
    Message,
    Request,
    Response,
    Task,
    UplinkMessage,
    Wait,
)
from fedge.protocol.task_encoding import encode_task


def compute_delivery_traffic(
    deployments: DeploymentStore, sessions: SessionTable, environment: DeviceEnvironment
) -> Traffic:
    """Return the bytes with which every device in `sessions` gets the model that the run has deployed.

    Each device's bytes and time of delivery are recorded in `environment`.
    """
    traffic = Traffic()
    assignment = deployments.get_catalog().get_assignment("")
    stage = deployments.read_delivery(assignment.model_ids[0]) if assignment.slots else None
    for session in sessions.by_name.values():
        requests, responses, blob_size = _list_messages(stage, assignment, session)
        uplink_topic = sessions.topics.get_uplink_topic(session.name)
        downlink_topic = sessions.topics.get_downlink_topic(session.name)
        sequence = session.last_received_sequence
        uplink = (UplinkMessage(session.boot, session.instance, sequence, request) for request in requests)
        downlink = (DownlinkMessage(sessions.boot, 0, sequence, sequence, response) for response in responses)
        bytes_up = sum(_get_sealed_packet_size(uplink_topic, message) for message in uplink)
        bytes_down = sum(_get_sealed_packet_size(downlink_topic, message) for message in downlink) + blob_size
        traffic = traffic.add(bytes_up, bytes_down)
        link = NetworkLink(DEFAULT_LINK, environment.data_usage[session.name], environment.rng)
        link.transmit_packet(UPLINK, bytes_up, environment.clock.now)
        fetch_seconds = 2 * DEFAULT_LINK.latency_seconds * (len(requests) - 1)
        arrival_time = link.transmit_packet(DOWNLINK, bytes_down, environment.clock.now)
        environment.delivered_at[session.name] = arrival_time + fetch_seconds
    return traffic


def _list_messages(
    stage: Stage | None, assignment: Assignment, session: Session
) -> tuple[list[Request], list[Response], int]:
    """Return the messages of one device's delivery without the model's blob, and the size of that blob."""
    check_in = msgspec.structs.replace(session.check_in, models=assignment.manifest_id)
    if not stage:
        return [check_in], [ManifestMessage(assignment.encoded_manifest, True), Wait(0, done=True)], 0
    payload = DeliveryPayload(msgspec.Raw(assignment.encoded_manifest), 0, "", stage.round, is_final=True)
    delta, blob = stage.get_delta(session.get_model_id(stage.run_id))
    is_inline = len(blob) <= CHUNK_BYTES
    if is_inline:
        delta = msgspec.structs.replace(delta, blob=None)
    task = Task(
        stage.kind,
        stage.run_id,
        stage.number,
        stage.round,
        stage.blob_descriptors,
        delta,
        stage.number,
        msgspec.msgpack.encode(payload),
    )
    inputs_id = stage.inputs_id if session.sent_inputs_ids.get(stage.run_id) == stage.inputs_id else None
    requests: list[Request] = [msgspec.structs.replace(check_in, jobs=())]
    responses: list[Response] = [encode_task(task, inputs_id), Wait(0, done=True)]
    if delta.blob:
        for start in range(0, len(blob), WINDOW_CHUNKS * CHUNK_BYTES):
            ranges = split_ranges([(start, len(blob))], CHUNK_BYTES, WINDOW_CHUNKS)
            requests.append(FetchRequest(delta.blob.digest, ranges))
            responses += [Chunk(delta.blob.digest, offset, b"") for offset, _ in ranges]
    return requests, responses, len(blob)


def _get_sealed_packet_size(topic: str, message: Message) -> int:
    return envelope.get_packet_size(topic, envelope.seal_message(bytes(32), message))
