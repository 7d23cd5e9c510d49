"""Adds the device's version, and its error text if allowed, to a check-in when the server lacks them."""

from contextlib import suppress

import msgspec

from fedge.protocol.fields import sanitize_text
from fedge.protocol.messages import CheckIn, DeviceReport, DownlinkMessage, ReportingCheckIn
from fedge.storage import Disk
from fedge.version import VERSION

# It holds the server's boot count and the report that it has acknowledged, so that a new wake sends neither.
# Any other content only causes the report to be sent again, so the file needs no checksum.
ACKNOWLEDGEMENT_FILE = "reported"


class DeviceReporter:
    """Sends a `DeviceReport` once for each server process, and again whenever it changes."""

    def __init__(self, disk: Disk) -> None:
        self.shares_errors = False  # The device's policy sets this.
        self.task_error = ""  # That of the last task.
        self._disk = disk
        self._server_boot = 0
        self._acknowledged_report: DeviceReport | None = None
        self._pending: tuple[int, DeviceReport] | None = None  # With the sequence number of its request.
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            self._server_boot, self._acknowledged_report = msgspec.msgpack.decode(
                disk.read(ACKNOWLEDGEMENT_FILE), type=tuple[int, DeviceReport]
            )

    def attach_report(self, check_in: CheckIn, sequence: int, error: str) -> CheckIn:
        """Return `check_in`, the request `sequence`, with the report unless the server has it.

        `error` is the reason why the device accepts no task, if there is one.
        """
        report = DeviceReport(VERSION, sanitize_text(error or self.task_error) if self.shares_errors else "")
        if report == self._acknowledged_report:
            return check_in
        self._discard_acknowledgement()
        self._pending = sequence, report
        return ReportingCheckIn(**msgspec.structs.asdict(check_in), report=report)

    def handle_response(self, message: DownlinkMessage) -> None:
        """Record whether `message` acknowledges the report, or comes from another server process."""
        if message.boot != self._server_boot:
            self._server_boot = message.boot
            self._discard_acknowledgement()
        if self._pending and self._pending[0] == message.request_sequence:
            self._acknowledged_report = self._pending[1]
            self._pending = None
            content = msgspec.msgpack.encode((self._server_boot, self._acknowledged_report))
            with suppress(OSError):
                self._disk.write(ACKNOWLEDGEMENT_FILE, content, private=True)

    def _discard_acknowledgement(self) -> None:
        if self._acknowledged_report:
            self._acknowledged_report = None
            with suppress(OSError):
                self._disk.remove(ACKNOWLEDGEMENT_FILE)
