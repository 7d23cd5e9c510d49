"""One run's part of the device protocol: its tasks, its updates, and its view of each device."""

import math
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from broker_server.collector import task_builder
from broker_server.collector.interface import DeviceStatus, ProtocolState, RunEvents
from broker_server.collector.model_deliveries import ModelDeliveries
from broker_server.collector.received_offer import ReceivedOffer
from broker_server.collector.sessions import Session, SessionTable
from broker_server.collector.task_scheduler import TaskScheduler, is_queued
from broker_server.collector.task_source import TaskSource
from broker_server.collector.upload_admission import UploadAdmission
from broker_server.stage.journal import Journal
from broker_server.stage.stage import Stage
from fedge.errors import FedgeError
from fedge.protocol.messages import ChunkRequest, FinishRequest, Receipt, Response
from fedge.protocol.reasons import ReasonCode


class RunCollector:
    """Implements `RunCollectorInterface` and `TaskSource`, which document its methods."""

    def __init__(
        self,
        run_id: bytes,
        uploads: UploadAdmission,
        sessions: SessionTable,
        scheduler: TaskScheduler,
        deliveries: ModelDeliveries,
        request_tasks: Callable[[TaskSource, Iterable[str] | None, float], None],
        on_sleep_advice: Callable[[Session], None],
    ) -> None:
        self.run_id = run_id
        self.uploads = uploads
        self.last_fetch_at = -math.inf
        self.changed_devices: dict[str, None] = {}  # This is an ordered set.
        self._devices: frozenset[str] | None = frozenset()
        self._sessions = sessions
        self._scheduler = scheduler
        self._deliveries = deliveries
        self._request_tasks = request_tasks
        self._on_sleep_advice = on_sleep_advice
        self.traffic = scheduler.add_source(self)
        # These wait for the journal sync, each with the sequence number of its request.
        self._offer_responses: list[tuple[Session, ChunkRequest | Receipt, int]] = []
        self.is_finished = False  # The open stage only waits until devices have their models.
        self._informed_devices: set[str] = set()  # These have checked in since the run has finished.
        self._is_stage_closed = False
        self._deferred_offers: dict[Session, ReceivedOffer] = {}
        self._error: FedgeError | None = None

    def has_device(self, name: str) -> bool:
        """Return whether the run's job selects the device `name`."""
        return self._devices is None or name in self._devices

    # The coordinator's calls.

    @property
    def journal(self) -> Journal:
        return self.uploads.journal

    def take_traffic(self) -> tuple[int, int]:
        if self._devices is None:  # A run on the whole fleet also pays for enrollment and connections.
            self.traffic.add_bytes(*self._sessions.traffic.take_bytes())
        return self.traffic.take_bytes()

    def open_stage(self, stage: Stage, selected_devices: Iterable[str]) -> set[str]:
        self._stage = stage
        self.last_fetch_at = -math.inf
        self._is_stage_closed = False
        self.uploads.open_stage(stage, selected_devices)
        self.is_finished = stage.kind == "deliver"
        if self.is_finished:
            self._deliveries.queue_pushes()
        return self.uploads.selected_devices

    def close_stage(self) -> None:
        self._is_stage_closed = True

    def assign_task(self, devices: Iterable[str]) -> None:
        for device in devices:
            self.uploads.select_device(device)
            if session := self._sessions.by_name.get(device):
                self._scheduler.request_push(session, self)

    def advise_sleep(self, device: str, seconds: int) -> None:
        if session := self._sessions.by_name.get(device):
            session.sleep_seconds_by_run[self.run_id] = seconds
            self._on_sleep_advice(session)

    def send_finish_request(self, device: str, request: FinishRequest) -> None:
        session = self._sessions.by_name.get(device)
        if session and session.active_source in (None, self):
            self._sessions.send_response(session, replace(request, run_id=self.run_id))

    def take_events(self) -> RunEvents:
        if self._error:
            raise self._error
        statuses = {name: self._get_status(name) for name in self.changed_devices}
        self.changed_devices = {}
        return statuses, self.uploads.take_admission_results()

    def set_devices(self, devices: frozenset[str] | None, now: float) -> None:
        previous_names = set(filter(self.has_device, self._sessions.by_name))
        self._devices = devices
        changed_names = sorted(previous_names ^ set(filter(self.has_device, self._sessions.by_name)))
        self.changed_devices |= dict.fromkeys(changed_names)
        self._request_tasks(self, changed_names, now)

    # The scheduler's calls.

    def get_run_ids(self, session: Session) -> Collection[bytes]:
        return (self.run_id,) if self.has_device(session.name) else ()

    def handle_check_in(self, session: Session, now: float) -> None:
        if self.is_finished:
            self._informed_devices.add(session.name)

    def has_task(self, session: Session) -> bool:
        if not self.has_device(session.name):
            return False
        if self.is_finished:  # A device that gets no model must still learn that the run is over.
            return session.name not in self._informed_devices and not self._deliveries.has_task(session)
        job = task_builder.get_job_status(session, self._stage)
        if not job or job.is_unreadable:
            return not job
        return not job.reason_code and session.name in self.uploads.selected_devices

    def build_task(self, session: Session, is_push: bool) -> Response:
        if self.is_finished:
            return self._deliveries.build_manifest_message(session)
        return task_builder.build_task(session, self._stage, is_push)

    def find_blob(self, session: Session, digest: bytes, now: float) -> bytes | None:
        blob = task_builder.find_blob(session, self._stage, digest) if self.has_device(session.name) else None
        if blob:
            self.last_fetch_at = now
        return blob

    def is_done(self, session: Session) -> bool:
        return session.name in self._informed_devices and not self._deliveries.has_task(session)

    # The fleet collector's calls.

    def handle_offer(self, session: Session, offer: ReceivedOffer) -> None:
        """Pass `offer` to admission and queue the response, or defer `offer` to the next stage."""
        try:
            self._admit_offer(session, offer)
        except FedgeError as error:  # The run's database is corrupt, which must end only this run.
            self._error = error

    def _admit_offer(self, session: Session, offer: ReceivedOffer) -> None:
        scheduler = self._scheduler
        is_for_next_stage = self._is_stage_closed or session.name in self._stage.late_devices
        if is_for_next_stage and not self.uploads.get_early_receipt(session.name, offer):
            deferred = self._deferred_offers.get(session)
            if not deferred or deferred.blob != offer.blob:  # A repeated offer lacks the inline data.
                self._deferred_offers[session] = offer
            session.has_deferred_offer = True
            scheduler.set_active_source(session, self, session.last_seen_at)
            return
        response = self.uploads.handle_offer(session.name, offer)
        if response:
            self._offer_responses.append((session, response, session.last_received_sequence))
        session.has_deferred_offer = False
        session.is_busy = isinstance(response, ChunkRequest)
        job = session.jobs.get(self.run_id)
        if job and offer.model_id:
            session.jobs[self.run_id] = replace(job, model_id=offer.model_id)
        if not isinstance(response, Receipt):
            scheduler.set_active_source(session, self, session.last_seen_at)
            return
        if session.active_source is self:
            scheduler.set_active_source(session, None, session.last_seen_at)
        if scheduler.has_several_runs or self._deliveries.has_task(session):
            scheduler.queue_push(session)

    def acknowledge_offers(self) -> list[Session]:
        """Sync the journal and send the responses. Return the sessions whose deferred offers it handled."""
        sessions = []
        if self._deferred_offers and not self._is_stage_closed:
            deferred_offers = self._deferred_offers
            self._deferred_offers = {}
            for session, offer in deferred_offers.items():
                if self._sessions.by_name.get(session.name) is session:
                    self.handle_offer(session, offer)
                    sessions.append(session)
        self.uploads.journal.sync()
        for session, response, request_sequence in self._offer_responses:
            self._sessions.send_response(session, response, request_sequence)
        self._offer_responses = []
        return sessions

    def _get_status(self, name: str) -> DeviceStatus:
        session = self._sessions.by_name.get(name)
        if not session or session.is_offline or not self.has_device(name):
            return DeviceStatus("silent", last_seen_at=session.last_seen_at if session else 0.0)
        check_in = session.check_in
        job = task_builder.get_job_status(session, self._stage)
        code = check_in.pause_code
        if job and code in (ReasonCode.NONE, ReasonCode.STOPPED):
            code = job.reason_code or code
        state: ProtocolState
        is_delivering = self.is_finished and session.active_source is self._deliveries
        has_other_task = not is_delivering and is_queued(session, self)
        if self.is_done(session) and not (job and job.is_unreadable):
            state = "done"
        elif check_in.pause_code or (job and job.is_unreadable):
            state = "paused"
        elif not job:
            state = "preparing"
        elif code:
            state = "unable"
        else:
            state = "busy" if session.is_busy and not has_other_task else "ready"
        status = DeviceStatus(state, job.example_count if job else 0, last_seen_at=session.last_seen_at)
        status.is_queued = has_other_task and state in ("preparing", "ready")
        status.transferred_bytes = session.transferred_bytes
        status.boot = session.boot
        status.report = self._sessions.reports.get(name)
        if check_in.wake_period_seconds is not None:
            status.wake_period_seconds = check_in.wake_period_seconds
            if state == "paused" and code == ReasonCode.STOPPED:
                status.state = "silent"  # Its wake has ended, which is no fault.
        if status.state in ("paused", "unable"):
            status.code = code
            status.reason = code.description
        return status
