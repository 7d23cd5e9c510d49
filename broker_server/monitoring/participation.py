"""Which devices participated in which round, according to rounds.jsonl.

With 10,000 devices, one round's record is large, so only a few records are cached.
"""

import math
import sys
import time
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import msgspec

from broker_server.monitoring.jsonl_reader import JsonlReader

VISIBLE_ROUNDS = 30  # The number of rounds that the dashboard shows side by side.
# Every other dict in a round's record maps device names to annotations.
_NON_ANNOTATION_KEYS = ("round", "devices", "scores")


class ParticipationOutcome(NamedTuple):
    """What happened to one device in one round."""

    kind: Literal["unselected", "participated", "annotated", "missed"]  # This is also a CSS class name.
    description: str


NOT_SELECTED = ParticipationOutcome("unselected", "not selected")
PARTICIPATED = ParticipationOutcome("participated", "participated")


class ParticipationGrid(NamedTuple):
    """The outcomes of several devices over several rounds, with each distinct outcome stored once."""

    outcomes: list[ParticipationOutcome]
    cells: list[list[int]]  # An index into `outcomes` for each device and round.


class _RoundParticipants(msgspec.Struct):
    """The one key of a round's record that counting needs."""

    devices: dict[str, msgspec.Raw] = {}


class ParticipationHistory:
    """Queries over the round records of one run."""

    def __init__(self, round_records: JsonlReader) -> None:
        self._round_records = round_records
        self._participation_counts = Counter[str]()
        self._processed_round_count = 0  # The number of rounds that `_participation_counts` includes.
        self._get_outcomes = lru_cache(2 * VISIBLE_ROUNDS)(self._read_outcomes)

    def count_rounds(self) -> int:
        """Index any new records, and return the number of finished rounds."""
        self._round_records.index_new_lines()
        return len(self._round_records)

    def count_participations(self, timeout_seconds: float = math.inf) -> Counter[str] | None:
        """Return the number of rounds that each device participated in.

        Return None if counting takes longer than `timeout_seconds`; the next call resumes it.
        """
        deadline = time.monotonic() + timeout_seconds
        round_count = self.count_rounds()
        while self._processed_round_count < round_count:
            if time.monotonic() > deadline:
                return None
            record = self._round_records.read_line(self._processed_round_count, _RoundParticipants)
            self._participation_counts.update(record.devices.keys())
            self._processed_round_count += 1
        return self._participation_counts

    def get_device_names(self, round_numbers: range) -> set[str]:
        """Return every device name that appears in the records of `round_numbers`."""
        return {name for round_number in round_numbers for name in self._get_outcomes(round_number)}

    def build_grid(self, device_names: Sequence[str], round_numbers: range) -> ParticipationGrid:
        """Return a grid with one row for each of `device_names` and one column per round."""
        outcome_indices: dict[ParticipationOutcome, int] = {}
        cells: list[list[int]] = [[] for _ in device_names]
        for round_number in round_numbers:
            outcomes = self._get_outcomes(round_number)
            for name, row in zip(device_names, cells, strict=True):
                outcome = outcomes.get(name, NOT_SELECTED)
                row.append(outcome_indices.setdefault(outcome, len(outcome_indices)))
        return ParticipationGrid(list(outcome_indices), cells)

    def _read_outcomes(self, round_number: int) -> dict[str, ParticipationOutcome]:
        """Return the outcome of each device that appears in the record of `round_number`."""
        record = self._round_records.read_line(round_number - 1, dict[str, object])
        devices = record.get("devices")
        participants = devices if isinstance(devices, dict) else {}
        annotations: dict[str, list[str]] = {}
        for key, reasons in record.items():
            if key not in _NON_ANNOTATION_KEYS and isinstance(reasons, dict):
                for name, reason in reasons.items():
                    annotations.setdefault(name, []).append(f"{key.replace('_', ' ')}: {reason}")
        outcomes = dict.fromkeys(map(sys.intern, participants), PARTICIPATED)
        for name, descriptions in annotations.items():
            description = "; ".join(descriptions)
            outcomes[name] = ParticipationOutcome(
                "annotated" if name in participants else "missed", description
            )
        return outcomes
