"""Coverage-guided fuzzing of envelopes and messages, through both real state machines.

    pip install atheris
    python tests/fuzz/protocol.py envelopes -max_total_time=600
    python tests/fuzz/protocol.py messages -max_total_time=600

Envelopes are raw bytes from the broker. Messages are sealed with a real key first, as a faulty device or
server would do. An exception, or an allocation above 64 MiB, is a finding.
"""

import logging
import sys
import tempfile
import tracemalloc
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["fedge", "edge_client", "broker_server"]):
    import msgspec

    from fedge import _core
    from fedge.protocol import envelope
    from fedge.protocol.messages import InlineUpdate, TaskResult
    from tests.helpers.fault_simulation import FaultSimulation

JOB = {"rounds": 1000, "round": {"min_devices": 2}, "compression": {"codec": "int8"}}
UPLINK, DOWNLINK, UPDATE, ENROLLMENT = range(4)  # An input's first byte selects one of these.
INPUTS_PER_SIMULATION = 300
MAX_ALLOCATED_BYTES = 64 * 2**20


class FuzzTarget:
    """Delivers fuzz inputs to a simulated server or device. With `seals_inputs` they are encrypted first."""

    def __init__(self, seals_inputs):
        self.seals_inputs = seals_inputs
        self.input_count = 0
        self.simulation = None
        self.device = None
        self.sequence = 0

    def reset_simulation(self):
        """Start a simulation whose first round is open and waits for device a."""
        self.simulation = FaultSimulation(JOB, "ab")
        self.device = self.simulation.devices["a"]
        self.device.training_seconds = 1e6
        self.simulation.run_for(3)
        self.sequence = 10**6

    def process_input(self, data):
        """Deliver `data`, and assert that the peak allocation stays below MAX_ALLOCATED_BYTES."""
        if self.input_count % INPUTS_PER_SIMULATION == 0:
            self.reset_simulation()
        self.input_count += 1
        tracemalloc.reset_peak()
        kind = data[0] % 4 if data else UPLINK
        message = self.seal_body(kind, data[1:]) if self.seals_inputs else data[1:]
        topics = self.simulation.topics
        if kind == DOWNLINK:
            self.deliver_to_device(topics.get_downlink_topic("a"), message)
        elif kind == UPDATE and not self.seals_inputs:  # An update has no envelope of its own.
            self.deliver_to_device(topics.broadcast, message)
        else:
            self.deliver_to_server(kind, message)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < MAX_ALLOCATED_BYTES

    def deliver_to_device(self, topic, message):
        """Pass `message` to device a, and cancel any work that it starts."""
        state_machine = self.device.machine
        state_machine.handle_message(topic, message, self.simulation.now)
        if state_machine.is_working:
            state_machine.handle_outcome(None, self.simulation.now)
        state_machine.take_actions()

    def deliver_to_server(self, kind, message):
        """Pass `message` to the server, and keep device a selected for the first round."""
        simulation = self.simulation
        server = simulation.server
        server.handle_message(simulation.topics.get_uplink_topic("a"), message, simulation.now)
        server.step(simulation.now)
        if simulation.coordinator.stage.number > 1:
            self.reset_simulation()
        elif kind == UPDATE:
            simulation.coordinator._collector.assign_task("a")

    def seal_body(self, kind, body):
        """Return an authentic envelope of `kind` that contains the arbitrary bytes `body`."""
        self.sequence += 1
        if kind == ENROLLMENT:
            server_key = self.device.invite.sealing_key
            sealed, _ = _core.seal_to_public_key(server_key, envelope.ENROLLMENT_TAG, body)
            return envelope.ENROLLMENT_TAG + sealed
        if kind == UPDATE:
            run_id = self.simulation.run.id
            update = body.replace(bytes(8), run_id, 1)
            body = msgspec.msgpack.encode(InlineUpdate(b"", update))
        header = [1, self.device.machine.channel._instance, self.sequence]
        if kind == DOWNLINK:
            header.append(0)  # The request_sequence of a task push.
        plaintext = msgspec.msgpack.encode([*header, msgspec.Raw(body or b"\xc0")])
        associated_data = envelope.SEALED_TAG + (b"Down" if kind == DOWNLINK else b"Up")
        return envelope.SEALED_TAG + _core.seal(self.device.key, associated_data, plaintext)


def get_input_kind(topic):
    """Return the first byte of an input that is delivered to `topic`."""
    if "/up/" in topic:
        return UPLINK
    return DOWNLINK if "/down/" in topic else UPDATE


def generate_seed_corpus(seals_inputs):
    """Yield the traffic of a two-round job as inputs, and one input for each message that it lacks."""
    simulation = FaultSimulation(JOB | {"rounds": 2}, "ab", size=100)
    simulation.run_to_completion()
    for topic, data in simulation.published_messages:
        prefix = bytes([get_input_kind(topic)])
        if not seals_inputs:
            yield prefix + data
        elif message := simulation.decode_message(topic, data):
            yield prefix + msgspec.msgpack.encode(message)
    payload = memoryview(FaultSimulation(JOB, "").make_payload("a", 1))
    yield bytes([UPDATE]) + msgspec.msgpack.encode(TaskResult(bytes(8), 1, 5, payload, {"loss": 1.0}))
    yield bytes([ENROLLMENT]) + msgspec.msgpack.encode(["a", bytes(32), bytes(32)])
    yield bytes([UPLINK]) + msgspec.msgpack.encode([0, bytes(32), 0, b"chunk"])
    yield bytes([DOWNLINK]) + msgspec.msgpack.encode([14, bytes(32), [0, 1]])


def main():
    """Run libFuzzer in the mode that the first argument names, and pass it the other arguments."""
    logging.disable()
    seals_inputs = {"envelopes": False, "messages": True}[sys.argv[1]]
    target = FuzzTarget(seals_inputs)
    with tempfile.TemporaryDirectory() as corpus_directory:
        for index, data in enumerate(generate_seed_corpus(seals_inputs)):
            Path(corpus_directory, str(index)).write_bytes(data)
        tracemalloc.start()
        options = ["-max_len=4096", "-rss_limit_mb=1024", f"-artifact_prefix={tempfile.gettempdir()}/"]
        atheris.Setup([sys.argv[0], corpus_directory, *options, *sys.argv[2:]], target.process_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
