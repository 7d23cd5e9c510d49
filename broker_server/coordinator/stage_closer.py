"""Closes a stage: takes a snapshot of it, and starts its finalization."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import NamedTuple

import numpy as np

from broker_server.aggregation.round_updates import WeightFunction
from broker_server.collector.interface import RunCollectorInterface
from broker_server.coordinator.finalization_runner import FinalizationRunner
from broker_server.coordinator.participant_tracker import ParticipantTracker
from broker_server.coordinator.selection import use_counts_as_weights
from broker_server.coordinator.sleep_tracker import SleepTracker
from broker_server.coordinator.stage_finalizer import ClosedStage, StageFinalizer
from broker_server.run.run import PhaseResult, StageResult
from broker_server.stage.journal import JournalEntry
from broker_server.stage.stage import Stage


class StageCloser(NamedTuple):
    """Hands the stages of one run to `finalizer`, through `run_finalization`."""

    collector: RunCollectorInterface
    participants: ParticipantTracker
    sleepers: SleepTracker
    finalizer: StageFinalizer
    run_finalization: FinalizationRunner

    def close_stage(
        self,
        stage: Stage,
        fleet_size: int,
        seconds: float,
        missing_devices: dict[str, str],
        late_devices: Collection[str],
    ) -> Future[StageResult | PhaseResult]:
        """Stop accepting updates for `stage`, which has lasted `seconds`, and return its future result."""
        journal = self.collector.journal
        self.collector.close_stage()
        devices = sorted(journal.entries)
        entries = [journal.entries[device] for device in devices]
        payloads = journal.read_payloads()
        bytes_up, bytes_down = self.collector.take_traffic()
        closed = ClosedStage(
            stage=stage,
            entries=entries,
            payloads=[payloads[device] for device in devices],
            compute_weights=self._create_weight_function(stage, entries),
            fleet_size=fleet_size,
            costs={"bytes_up": bytes_up, "bytes_down": bytes_down, "seconds": seconds},
            annotations={"refused": dict(self.participants.refused), "missing": missing_devices},
            late_devices=sorted(late_devices),
            departed_devices=set(filter(self._has_departed, devices)) if stage.secure else (),
            has_sleeping_devices=self.sleepers.has_devices,
        )
        # The context has the job's name for the log.
        return self.run_finalization(partial(copy_context().run, self.finalizer.finalize_stage, closed))

    def _has_departed(self, device: str) -> bool:
        return self.participants.is_unavailable(device) and not self.sleepers.is_due_back(device)

    def _create_weight_function(self, stage: Stage, entries: Sequence[JournalEntry]) -> WeightFunction:
        if stage.kind != "train" or not self.finalizer.privacy.knows_fleet_example_counts:
            return use_counts_as_weights
        example_counts = np.array([entry.example_count for entry in entries], float)
        return self.participants.ready.create_weight_function(example_counts)
