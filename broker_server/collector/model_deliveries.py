"""The task source that gives each device the models of its manifest, whether or not their runs are open."""

import logging
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec

from broker_server.collector import task_builder
from broker_server.collector.sessions import Session, SessionTable, TrafficCounter
from broker_server.collector.task_scheduler import TaskScheduler
from broker_server.deployment.catalog import Assignment, Catalog
from broker_server.deployment.records import DeviceTags
from broker_server.stage.stage import Stage
from fedge.errors import FedgeError
from fedge.protocol.limits import MAX_CONCURRENT_RUNS
from fedge.protocol.manifest import BEST_SLOT_SUFFIX, DeliveryPayload, Manifest
from fedge.protocol.messages import ManifestMessage, ModelReport, Response, Wait

MAX_CONCURRENT_DELIVERIES = 512  # This limits the downloads that the broker has to buffer.
MAX_CACHED_DELIVERIES = 4
LOAD_RETRY_SECONDS = 1
_NO_TAGS = frozenset[str]()

# Returns the stage that delivers a model, or None while a worker awaits that from the server.
DeliveryReader = Callable[[bytes], Stage | None]

log = logging.getLogger(__name__)


class DeploymentState(NamedTuple):
    """What determines each device's manifest."""

    catalog: Catalog
    device_tags: DeviceTags  # It is empty unless a deployment selects devices by their tags.


class ModelDeliveries:
    """Implements `TaskSource`, which documents its methods."""

    def __init__(
        self,
        sessions: SessionTable,
        scheduler: TaskScheduler,
        are_runs_finished: Callable[[Session], bool],
        get_run_traffic: Callable[[bytes], TrafficCounter | None],
        on_progress: Callable[[float], None],
    ) -> None:
        """Call `on_progress` with the time whenever a download advances, or waits for its turn."""
        self._sessions = sessions
        self._scheduler = scheduler
        self._are_runs_finished = are_runs_finished
        self._get_run_traffic = get_run_traffic
        self._on_progress = on_progress
        self._state = DeploymentState(Catalog({}, [], []), {})
        self._read_delivery: DeliveryReader = lambda _: None
        self._cached_deliveries: dict[bytes, Stage] = {}  # The least recently used is first.
        self._unavailable_ids: set[bytes] = set()
        self._push_queue: deque[Session] = deque()
        self._downloading_sessions: set[Session] = set()
        self._holdings: dict[str, Manifest] = {}
        scheduler.add_source(self)

    def set_state(self, state: DeploymentState, read_delivery: DeliveryReader) -> None:
        """Serve `state` from now on, and push its tasks to the connected devices."""
        self._state = state
        self._read_delivery = read_delivery
        self._cached_deliveries = {}
        self._unavailable_ids = set()
        self.queue_pushes()

    def queue_pushes(self) -> None:
        """Make `start_pushes` visit each connected device."""
        self._push_queue = deque(self._sessions.by_name.values())

    def start_pushes(self, now: float) -> None:
        """Push the tasks of the queued devices, until `MAX_CONCURRENT_DELIVERIES` are downloading."""
        if not self._push_queue:
            return
        by_name = self._sessions.by_name
        self._downloading_sessions = {
            session
            for session in self._downloading_sessions
            if not session.is_offline and by_name.get(session.name) is session
        }
        while self._push_queue and len(self._downloading_sessions) < MAX_CONCURRENT_DELIVERIES:
            session = self._push_queue.popleft()
            if by_name.get(session.name) is not session or session.is_offline or session.check_in.pause_code:
                continue
            if self.has_task(session):
                self._downloading_sessions.add(session)
                self._scheduler.request_push(session, self)
            elif self._are_runs_finished(session):
                self._scheduler.queue_push(session)
        if self._push_queue:
            self._on_progress(now)

    def take_holdings(self) -> dict[str, Manifest]:
        """Return the model in each slot of the devices that have reported a change since the last call."""
        holdings = self._holdings
        self._holdings = {}
        return holdings

    def build_manifest_message(self, session: Session) -> ManifestMessage:
        """Return the device's manifest without a model. The device responds with a check-in."""
        encoded = self._get_assignment(session).encoded_manifest
        return ManifestMessage(encoded, self._are_runs_finished(session))

    def get_run_ids(self, session: Session) -> Collection[bytes]:
        assignment = self._get_assignment(session)
        models = self._state.catalog.models
        indices = self._list_missing_indices(session, assignment)
        return {models[assignment.model_ids[index]].run_id: None for index in indices[:MAX_CONCURRENT_RUNS]}

    def handle_check_in(self, session: Session, now: float) -> None:
        report = session.check_in.models
        if self._downloading_sessions and (
            session.is_busy or session.check_in.pause_code or not self.has_task(session)
        ):
            self._downloading_sessions.discard(session)
        if report == session.recorded_models:
            return
        assignment = self._get_assignment(session)
        if _get_manifest_id(report) == assignment.manifest_id:
            session.recorded_models = report
            other_ids = report.other_ids if isinstance(report, ModelReport) else {}
            self._holdings[session.name] = {
                slot: held_id
                for index, (slot, model_id) in enumerate(assignment.manifest.items())
                if (held_id := other_ids.get(index, model_id)) is not None
                and not slot.endswith(BEST_SLOT_SUFFIX)
            }

    def has_task(self, session: Session) -> bool:
        assignment = self._get_assignment(session)
        if session.check_in.models == assignment.manifest_id or not assignment.manifest:
            return False
        is_outdated = _get_manifest_id(session.check_in.models) != assignment.manifest_id
        return is_outdated or self._find_next_index(session, assignment) is not None

    def build_task(self, session: Session, is_push: bool) -> Response:
        assignment = self._get_assignment(session)
        index = self._find_next_index(session, assignment)
        if index is None:
            return self.build_manifest_message(session)
        stage = self._load_stage(assignment.model_ids[index])
        if not stage:
            return Wait(LOAD_RETRY_SECONDS)
        session.traffic = self._get_run_traffic(stage.run_id) or session.traffic
        return task_builder.build_task(session, stage, is_push, self._encode_payload(session, index))

    def find_blob(self, session: Session, digest: bytes, now: float) -> bytes | None:
        assignment = self._get_assignment(session)
        index = self._find_next_index(session, assignment)
        stage = None if index is None else self._load_stage(assignment.model_ids[index])
        if index is None or not stage:
            return None
        blob = task_builder.find_blob(session, stage, digest, self._encode_payload(session, index))
        if blob:
            self._on_progress(now)
        return blob

    def is_done(self, session: Session) -> bool:
        return not self.has_task(session)

    def _get_assignment(self, session: Session) -> Assignment:
        catalog, device_tags = self._state
        return catalog.get_assignment(session.name, device_tags.get(session.name, _NO_TAGS))

    def _list_missing_indices(self, session: Session, assignment: Assignment) -> list[int]:
        """Return the indices of the slots whose model the device has asked for, or most likely lacks."""
        report = session.check_in.models
        models = self._state.catalog.models
        if _get_manifest_id(report) != assignment.manifest_id:
            # A device that has taken part in a new model's run gets the manifest with that model's task.
            indices = [
                index
                for index in assignment.new_indices
                if models[assignment.model_ids[index]].run_id in session.jobs
            ]
        elif isinstance(report, ModelReport):
            indices = sorted(report.other_ids.keys() - report.skipped_indices)
        else:
            return []
        return [
            index
            for index in indices
            if index < len(assignment.model_ids) and assignment.model_ids[index] not in self._unavailable_ids
        ]

    def _find_next_index(self, session: Session, assignment: Assignment) -> int | None:
        """Return the index of the first missing slot whose job the device can read."""
        for index in self._list_missing_indices(session, assignment):
            job = session.jobs.get(self._state.catalog.models[assignment.model_ids[index]].run_id)
            if not (job and job.is_unreadable):
                return index
        return None

    def _load_stage(self, model_id: bytes) -> Stage | None:
        """Return the stage that delivers the model `model_id`, unless that cannot be loaded now."""
        cache = self._cached_deliveries
        try:
            stage = cache.pop(model_id, None) or self._read_delivery(model_id)
        except FedgeError as error:
            description = self._state.catalog.models[model_id].describe()
            log.error("The model of %s cannot be delivered: %s", description, error)
            self._unavailable_ids.add(model_id)
            return None
        if stage:
            cache[model_id] = stage
            if len(cache) > MAX_CACHED_DELIVERIES:
                del cache[next(iter(cache))]
        return stage

    def _encode_payload(self, session: Session, index: int) -> bytes:
        """Return the `phase_payload` of the task that delivers the model in the device's slot `index`."""
        assignment = self._get_assignment(session)
        model = self._state.catalog.models[assignment.model_ids[index]]
        run_name = "" if model.run == model.job else model.run
        manifest = msgspec.Raw(assignment.encoded_manifest)
        is_final = self._are_runs_finished(session)
        return msgspec.msgpack.encode(DeliveryPayload(manifest, index, run_name, model.round, is_final))


def _get_manifest_id(report: bytes | ModelReport) -> bytes:
    return report if isinstance(report, bytes) else report.manifest_id
