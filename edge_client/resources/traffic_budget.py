"""A limit on the network traffic of a device in each calendar month (UTC)."""

import logging
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from edge_client.failures import CodedText
from fedge.checksums import add_json_checksum, verify_json_checksum
from fedge.errors import FedgeError
from fedge.protocol.reasons import ReasonCode
from fedge.storage import write_atomically

WRITES_PER_BUDGET = 100  # Each write reserves this fraction of the budget, which a kill can forfeit.
MIN_RESERVATION_BYTES = 4096
# This file exists once NTP has set the clock.
CLOCK_SYNCHRONIZED_FILE = Path("/run/systemd/timesync/synchronized")
_UNCHECKED_PREFIX = b'{"version":'  # Release 0.1.0 wrote no checksum.
_UNIT_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}

log = logging.getLogger(__name__)


def parse_size(text: str) -> int:
    """Return the number of bytes in `text`, such as 200MB or 1.5GiB. Raise FedgeError if it is invalid."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmg]i?|)b?", text.strip().lower())
    if not match:
        raise FedgeError(f"{text!r} is not a size. Write it like 200MB or 1.5GB.")
    return int(float(match[1]) * _UNIT_BYTES[match[2]])


class _TrafficRecord(msgspec.Struct, frozen=True):
    """The stored traffic count."""

    version: Literal[1] = msgspec.field(name="version")
    # The number of months since the year 0.
    month: int = msgspec.field(name="month")
    spent_bytes: int = msgspec.field(name="spent")


class MonthlyBudget:
    """A gate that closes once the month's traffic reaches `limit_bytes`.

    The file at `path` reserves bytes before they are used, so a kill never loses a count. A device may
    boot with its clock in the past, so only a later month renews the budget, and an earlier month is
    accepted only once the clock is synchronized.
    """

    def __init__(self, path: Path, limit_bytes: int, clock: Callable[[], float] = time.time) -> None:
        self._path = path
        self._limit_bytes = limit_bytes
        self._reservation_bytes = max(limit_bytes // WRITES_PER_BUDGET, MIN_RESERVATION_BYTES)
        self._clock = clock
        self._lock = threading.Lock()
        try:
            data = path.read_bytes()
            if not data.startswith(_UNCHECKED_PREFIX):
                data = verify_json_checksum(data)
            self._stored_record = msgspec.json.decode(data, type=_TrafficRecord)
        except FileNotFoundError:
            self._stored_record = _TrafficRecord(1, 0, 0)
        except (ValueError, msgspec.DecodeError) as error:
            raise FedgeError(
                f"{path} can't be read ({error}). Delete it to start this month at zero."
            ) from None
        self._month = self._stored_record.month
        self.spent_bytes = self._stored_record.spent_bytes

    def __call__(self) -> str | None:
        """Return the reason to pause if the budget is spent, or else None."""
        with self._lock:
            self._update_month()
            if self.spent_bytes < self._limit_bytes:
                return None
            return CodedText(
                f"this month's budget of {self._limit_bytes / 1e6:g} MB is spent",
                ReasonCode.MONTHLY_BUDGET_SPENT,
            )

    def record_traffic(self, byte_count: int) -> None:
        """Add `byte_count` to this month's traffic."""
        with self._lock:
            self._update_month()
            self.spent_bytes += byte_count
            if self._month != self._stored_record.month or self.spent_bytes > self._stored_record.spent_bytes:
                self._write_record(self.spent_bytes + self._reservation_bytes)

    def close(self) -> None:
        """Store the exact count, which releases the unused part of the reservation."""
        with self._lock:
            if (
                self._month == self._stored_record.month
                and self.spent_bytes != self._stored_record.spent_bytes
            ):
                self._write_record(self.spent_bytes)

    def _update_month(self) -> None:
        now = time.gmtime(self._clock())
        month = now.tm_year * 12 + now.tm_mon - 1
        if month > self._month:
            self._month = month
            self.spent_bytes = 0
        elif month < self._month and CLOCK_SYNCHRONIZED_FILE.exists():
            self._month = month  # The stored month came from a wrong clock.

    def _write_record(self, spent_bytes: int) -> None:
        self._stored_record = _TrafficRecord(1, self._month, spent_bytes)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, add_json_checksum(msgspec.json.encode(self._stored_record)))
        except OSError as error:
            log.warning("The monthly budget can't be saved: %s", error)
