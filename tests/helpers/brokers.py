"""An external broker for tests (the system's Mosquitto, with its default limits), and an MQTT client."""

import getpass
import os
import queue
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from broker_server.brokers.mosquitto_process import READY_PATTERN
from fedge.mqtt_client import Address, Connected, MessageReceived, MqttClient

MOSQUITTO_PATH = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin:/usr/local/sbin")
needs_mosquitto = pytest.mark.skipif(MOSQUITTO_PATH is None, reason="Mosquitto isn't installed")


def find_free_port():
    """Return a loopback TCP port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Mosquitto:
    """A Mosquitto process on loopback. `extra_config` is appended to its configuration file."""

    def __init__(self, directory, extra_config=""):
        if MOSQUITTO_PATH is None:
            pytest.skip("Mosquitto isn't installed")
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.process = None
        Path(directory).mkdir(parents=True, exist_ok=True)
        self.log = Path(directory) / f"mosquitto-{self.port}.log"
        self.config = self.log.with_suffix(".conf")
        self.config.write_text(
            f"user {getpass.getuser()}\nallow_anonymous true\nset_tcp_nodelay true\n"
            f"listener {self.port} 127.0.0.1\n{extra_config}\n"
        )

    def start(self):
        """Start the process, and wait until it accepts connections."""
        with self.log.open("w") as log_file:
            self.process = subprocess.Popen(
                [MOSQUITTO_PATH, "-c", self.config], stdout=log_file, stderr=log_file
            )
        while not READY_PATTERN.search(self.log.read_bytes()):
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.005)

    def kill(self):
        """Send SIGKILL to the process, and wait for it to exit."""
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class BlockingMqttClient(MqttClient):
    """An MQTT client with blocking methods that wait for its events."""

    def __init__(self, address, client_id, topics=(), **options):
        self.events = queue.SimpleQueue()
        address = Address.parse(address) if isinstance(address, str) else address
        super().__init__(address, client_id, topics, self.events.put, **options)

    def wait_for_event(self, event_type=object):
        """Return the next instance of `event_type`, skipping other events. Raise `queue.Empty` on timeout."""
        deadline = time.monotonic() + 20
        while True:
            event = self.events.get(timeout=max(0, deadline - time.monotonic()))
            if isinstance(event, event_type):
                return event

    def wait_until_connected(self):
        """Wait for the next `Connected` event, and return this client."""
        self.wait_for_event(Connected)
        return self

    def wait_for_payload(self):
        """Wait for the next message, and return its payload."""
        return self.wait_for_event(MessageReceived).payload
