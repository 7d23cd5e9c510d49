"""The server's side of the device protocol: check-ins, task pushes and downloads, for any number of runs."""

from collections.abc import Iterable

from broker_server.collector.failure_detection import MAX_TASK_PUSHES, FailureDetector, get_busy_poll_interval
from broker_server.collector.interface import PollSettings, ServerLoad
from broker_server.collector.model_deliveries import DeliveryReader, DeploymentState, ModelDeliveries
from broker_server.collector.received_offer import ReceivedOffer
from broker_server.collector.run_collector import RunCollector
from broker_server.collector.sessions import FAST_LINK, Session, SessionTable, TrafficCounter
from broker_server.collector.task_scheduler import TaskScheduler
from broker_server.collector.task_source import TaskSource
from broker_server.collector.upload_admission import UploadAdmission
from fedge.protocol import chunking
from fedge.protocol.envelope import DISCONNECT_NOTICE
from fedge.protocol.fields import ByteRange, compact_number, shorten_digest
from fedge.protocol.limits import CHUNK_BYTES, DEFAULT_WAKE_PERIOD_SECONDS, MAX_CONCURRENT_RUNS, WINDOW_CHUNKS
from fedge.protocol.manifest import Manifest
from fedge.protocol.messages import (
    BlobUnavailable,
    CheckIn,
    Chunk,
    FetchRequest,
    InlineUpdate,
    PacingAdvice,
    Receipt,
    SleepAdvice,
    UpdateOffer,
    Verdict,
    Wait,
)


class Collector:
    """The single-process implementation of `CollectorInterface`, which documents its methods."""

    def __init__(self, sessions: SessionTable) -> None:
        self._sessions = sessions
        self._runs: dict[bytes, RunCollector] = {}
        self._poll_settings = PollSettings()
        # Check-ins wait for the coordinators' step, each with the sequence number of its request.
        self._pending_check_ins: dict[Session, int] = {}
        self._scheduler = TaskScheduler(self._mark_changed)
        self._deliveries = ModelDeliveries(
            sessions, self._scheduler, self._are_runs_finished, self._get_run_traffic, self._extend_deliveries
        )
        self._detector = FailureDetector(sessions, self._scheduler, self._is_selected, self._mark_changed)

    @property
    def can_add_run(self) -> bool:
        return len(self._runs) < MAX_CONCURRENT_RUNS

    @property
    def next_deadline(self) -> float:
        if any(run.changed_devices for run in self._runs.values()):
            return 0.0
        return min(self._scheduler.next_deadline, self._detector.next_deadline)

    def add_run(self, run_id: bytes, uploads: UploadAdmission) -> RunCollector:
        if not self._runs:
            self._sessions.traffic.take_bytes()  # No run pays for the time without one.
        run = self._runs[run_id] = RunCollector(
            run_id,
            uploads,
            self._sessions,
            self._scheduler,
            self._deliveries,
            self._request_tasks,
            self._advise_sleep,
        )
        return run

    def remove_run(self, run_id: bytes, now: float) -> None:
        run = self._runs.pop(run_id)
        self._scheduler.remove_source(run)
        for session in self._sessions.by_name.values():
            if session.active_source is run:
                self._scheduler.set_active_source(session, None, now)
                session.has_deferred_offer = False
                self._mark_changed(session)
                self._sessions.request_status(session)  # The response to its check-in cancels the task.

    def set_deployments(self, state: DeploymentState, read_delivery: DeliveryReader) -> None:
        self._deliveries.set_state(state, read_delivery)

    def take_holdings(self) -> dict[str, Manifest]:
        return self._deliveries.take_holdings()

    def _request_tasks(self, source: TaskSource, devices: Iterable[str] | None, now: float) -> None:
        """Push the tasks that `source` has for the connected `devices`, or for all, at a limited rate."""
        by_name = self._sessions.by_name
        sessions = by_name.values() if devices is None else filter(None, map(by_name.get, devices))
        self._scheduler.request_paced_pushes(sessions, source, self._poll_settings.push_rate, now)

    def set_poll_settings(self, settings: PollSettings) -> None:
        self._poll_settings = settings
        self._detector.poll_interval_seconds = settings.interval_seconds

    def remove_device(self, device: str) -> None:
        if session := self._sessions.by_name.get(device):
            self._sessions.remove_device(device)
            self._mark_changed(session)

    def handle_message(self, topic: str, data: bytes, now: float) -> None:
        if data == DISCONNECT_NOTICE:
            if session := self._sessions.by_name.get(topic.rpartition("/")[2]):
                self._detector.record_disconnect(session, now)
            return
        opened = self._sessions.open_request(topic, data, now)
        if not opened:
            return
        session, request = opened
        match request:
            case CheckIn():
                self._handle_check_in(session, request, now)
            case FetchRequest(digest, ranges, link):
                session.link = link or FAST_LINK
                session.push_count = 0
                self._send_chunks(session, digest, ranges, now)
            case Chunk():
                for run in self._runs.values():  # An upload ignores the chunks of other blobs.
                    run.uploads.assembler.handle_chunk(session.name, request)
                session.transferred_bytes += len(request.data)
            case UpdateOffer() | InlineUpdate():
                self._handle_offer(
                    session, ReceivedOffer.from_request(request, lambda: self._find_task(session))
                )
        self._mark_changed(session)
        self._detector.record_message(session)

    def sync_and_acknowledge(self, now: float, load: ServerLoad) -> None:
        for run in self._runs.values():
            for session in run.acknowledge_offers():
                self._mark_changed(session)
        self._detector.expire_timers(now - load.lag_seconds)

    def dispatch_tasks(self, now: float, load: ServerLoad) -> None:
        for session, request_sequence in self._pending_check_ins.items():
            self._answer_check_in(session, request_sequence, now)
        self._deliveries.start_pushes(now)
        self._push_tasks(now, load.task_capacity)
        self._pending_check_ins = {}

    def _handle_check_in(self, session: Session, check_in: CheckIn, now: float) -> None:
        jobs = {job.run_id: job for job in check_in.jobs}
        has_ended_task = session.is_busy or check_in.pause_code or jobs != session.jobs
        if session.active_source is self._deliveries and not check_in.pause_code:
            # A delivery follows its preparation at once, which an extension of the same run would undo.
            has_ended_task = check_in.models != session.check_in.models
        session.check_in = check_in
        session.jobs = jobs
        session.is_busy = bool(check_in.busy_run_id)
        session.has_deferred_offer = False
        session.link = check_in.link or FAST_LINK
        session.push_count = 0
        session.sleep_seconds_by_run.clear()
        self._pending_check_ins[session] = session.last_received_sequence
        if session.is_busy:
            self._scheduler.record_busy_run(session, check_in.busy_run_id, now)
        elif has_ended_task:  # Otherwise a source that always has another task would keep the device.
            self._scheduler.set_active_source(session, None, now)
        if session.is_busy or check_in.pause_code:
            session.retained_blobs.clear()
        for source in self._scheduler.sources:
            source.handle_check_in(session, now)

    def _find_task(self, session: Session) -> tuple[bytes, int]:
        """Return the run id and the stage number of the task that the device has most likely answered."""
        runs = [run for run in self._runs.values() if session.name in run.uploads.selected_devices]
        run = next((run for run in runs if run is session.active_source), runs[0] if runs else None)
        return (run.run_id, run.uploads.stage.number) if run else (b"", 0)

    def _handle_offer(self, session: Session, offer: ReceivedOffer) -> None:
        # The device would ignore a task that answers an earlier check-in, so it must be pushed.
        self._pending_check_ins.pop(session, None)
        session.retained_blobs.clear()
        session.sleep_seconds_by_run.clear()
        run = self._runs.get(offer.run_id)
        if run:
            run.handle_offer(session, offer)
        else:
            session.is_busy = False
            receipt = Receipt(shorten_digest(offer.blob.digest), Verdict.LATE, "its run is not open")
            self._sessions.send_response(session, receipt, session.last_received_sequence)
        if run and offer.stage == run.uploads.stage.number:
            session.push_count = 0
        elif session.is_offline or session.push_count >= MAX_TASK_PUSHES:
            session.push_count = 0
            self._scheduler.queue_push(session)  # The pushes were lost, together with the receipt.

    def _answer_check_in(self, session: Session, request_sequence: int, now: float) -> None:
        check_in = session.check_in
        can_work = not (session.is_busy or check_in.pause_code)
        task = self._scheduler.build_next_task(session, False, now) if can_work else None
        self._sessions.send_response(session, task or self._build_wait(session), request_sequence)
        if self._poll_settings.pacing_seconds > session.pacing_seconds:
            session.pacing_seconds = self._poll_settings.pacing_seconds
            self._sessions.send_response(session, PacingAdvice(session.pacing_seconds))
        if check_in.wake_period_seconds is not None and can_work and not self._list_runs(session):
            self._advise_sleep(session)

    def _build_wait(self, session: Session) -> Wait:
        """Return the response to a check-in that gets no task, and record it in `session`."""
        scheduler = self._scheduler
        open_run_ids = scheduler.list_run_ids(session)
        is_done = bool(open_run_ids) and all(
            source.is_done(session) for source in scheduler.sources if source.get_run_ids(session)
        )
        reported_run_ids = {*session.jobs, session.check_in.busy_run_id} - {b""}
        correction = None if reported_run_ids.issubset(open_run_ids) else open_run_ids
        if session.is_busy:
            return Wait(compact_number(get_busy_poll_interval(session)), is_done, False, correction)
        settings = self._poll_settings
        awaits_next_stage = any(
            session.name in run.journal.entries and run_id not in settings.stalled_run_ids
            for run_id, run in self._runs.items()
        )
        session.is_waiting = True
        session.is_idle = not (awaits_next_stage or self._is_selected(session))
        return Wait(compact_number(settings.interval_seconds), is_done, session.is_idle, correction)

    def _advise_sleep(self, session: Session) -> None:
        """Send the earliest wake that a run advises, once all of the device's runs have advised one."""
        advice = session.sleep_seconds_by_run
        unreadable_run_ids = {job.run_id for job in session.jobs.values() if job.is_unreadable}
        runs = [run for run in self._list_runs(session) if run.run_id not in unreadable_run_ids]
        if all(run.run_id in advice for run in runs) and not self._scheduler.has_task(session):
            period_seconds = session.check_in.wake_period_seconds or DEFAULT_WAKE_PERIOD_SECONDS
            seconds = min((advice[run.run_id] for run in runs), default=period_seconds)
            self._sessions.send_response(session, SleepAdvice(seconds))

    def _list_runs(self, session: Session) -> list[RunCollector]:
        return [run for run in self._runs.values() if run.has_device(session.name)]

    def _are_runs_finished(self, session: Session) -> bool:
        """Return whether the device is in a run, and all of its runs only await their deliveries."""
        runs = self._list_runs(session)
        return bool(runs) and all(run.is_finished for run in runs)

    def _get_run_traffic(self, run_id: bytes) -> TrafficCounter | None:
        return self._runs[run_id].traffic if run_id in self._runs else None

    def _extend_deliveries(self, now: float) -> None:
        for run in self._runs.values():
            if run.is_finished:
                run.last_fetch_at = now

    def _is_selected(self, session: Session) -> bool:
        for run in self._runs.values():  # noqa: SIM110 (a generator would slow down each message)
            if session.name in run.uploads.selected_devices:
                return True
        return False

    def _mark_changed(self, session: Session) -> None:
        for run in self._runs.values():
            if run.has_device(session.name):
                run.changed_devices[session.name] = None

    def _push_tasks(self, now: float, capacity: float) -> None:
        """Send unsolicited tasks to up to `capacity` queued devices, and schedule the retries."""
        for session in self._scheduler.take_due_pushes(now) if capacity > 0 else ():
            # A device with a pending check-in has just been sent its task as the response.
            is_answered = session in self._pending_check_ins
            task = None if is_answered else self._scheduler.build_next_task(session, True, now)
            if not task:
                self._detector.schedule_offline_timer(session)
                continue
            self._sessions.send_response(session, task)
            self._detector.record_push(session, now)
            capacity -= 1
            if capacity <= 0:
                return

    def _send_chunks(self, session: Session, digest: bytes, ranges: list[ByteRange], now: float) -> None:
        """Send `ranges` of the blob with `digest`, or `BlobUnavailable`."""
        sources = sorted(self._scheduler.sources, key=lambda source: source is not session.active_source)
        blob = next(filter(None, (source.find_blob(session, digest, now) for source in sources)), None)
        if not blob:
            self._sessions.send_response(session, BlobUnavailable(digest), session.last_received_sequence)
            return
        session.retain_blob(digest, blob)
        ranges = chunking.split_ranges(ranges, CHUNK_BYTES, WINDOW_CHUNKS)
        for chunk in chunking.get_chunks(digest, blob, ranges):
            self._sessions.send_response(session, chunk, session.last_received_sequence)
            session.transferred_bytes += len(chunk.data)
