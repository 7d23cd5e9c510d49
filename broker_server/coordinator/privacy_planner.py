"""Chooses each round's clipping norm, noise and devices, so that a run spends exactly its budget."""

import logging
import math
from collections.abc import Container

import msgspec
import numpy as np
from msgspec.structs import replace

from broker_server.aggregation import adaptive_clip
from broker_server.coordinator.budget_ledger import LEDGER_VERSION, NEVER, DeviceMask, Ledger
from broker_server.coordinator.participant_tracker import UNAVAILABLE_STATES, ParticipantTracker
from broker_server.coordinator.selection import SELECTIONS, RankedSelection, UniformSelection
from broker_server.coordinator.sleep_tracker import SleepTracker
from broker_server.fleet.selected_fleet import SelectedFleet
from broker_server.run import noise_check
from broker_server.run.run import Run
from broker_server.run.state_store import PRIVACY_LEDGER_KEY
from fedge.errors import FedgeError
from fedge.job_spec import PARTICIPATION_MARGIN
from fedge.privacy import noise
from fedge.privacy.correlated_noise import MAX_CORRELATED_PARAMETERS
from fedge.protocol.messages import PrivacyParameters
from fedge.seeds import derive_seed

# Devices that are offline may never return, so the others must afford this fraction of the remaining rounds.
AVAILABLE_ROUNDS_FRACTION = 0.25
# A new gap discards the noise buffers, so it is chosen only once the fleet has changed by this factor.
GAP_CHANGE_FACTOR = 2
# Rounds are planned below their target size if that raises the ratio of signal to noise by this factor.
SHORT_ROUND_GAIN = 1.5
# A run ends early instead of adding more than this multiple of its usual noise, which would ruin its model.
MAX_NOISE_GROWTH = 4
# A plan for all invited devices is confirmed once this fraction of them has connected, and enough of them for
# `MIN_CONFIRMING_ROUNDS` disjoint rounds. Later rounds can then compensate for the absence of the others.
MIN_CONFIRMING_FRACTION = 0.25
MIN_CONFIRMING_ROUNDS = 4

log = logging.getLogger(__name__)


class PrivacyPlanner:
    """Fills in `RunProgress.privacy` for each training stage, with whatever the job leaves unset."""

    def __init__(self, run: Run, fleet: SelectedFleet) -> None:
        """Load the ledger of `run`, and warn if a new run will have too much noise for its `fleet`."""
        job = run.job
        self._run = run
        self._fleet = fleet
        self._privacy = job.resolved_privacy
        self._parameter_count = run.model_updater.plan.layout.parameters
        selection_counts = run.state_store.get_selection_counts()
        self._ledger = Ledger()
        stored_ledger = run.state_store.get_metadata(PRIVACY_LEDGER_KEY)
        if stored_ledger:
            self._ledger = msgspec.msgpack.decode(stored_ledger, type=Ledger)
        if self._ledger.version != LEDGER_VERSION:
            raise FedgeError(f"The run's privacy ledger is of version {self._ledger.version}. Upgrade fedge.")
        is_new_run = not any(selection_counts.values())
        if is_new_run and run.is_training and fleet.size and not fleet.has_open_shared_invite:
            warning = noise_check.find_noise_problem(job, self._parameter_count, fleet.size)
            if warning:
                log.warning("%s", warning)
        self._ranks: dict[str, int] = {}
        # Round 1 was planned before any device had connected. It selects none until `review_plan` allows it.
        self.is_provisional = False
        self.review_deadline = math.inf
        self.selection: UniformSelection = SELECTIONS[job.round.selection](job.seed, selection_counts)
        if job.plans_noise and job.round.selection == "fair":
            self.selection = RankedSelection(job.seed, selection_counts, self._ranks)

    def prepare_stage(self, participants: ParticipantTracker) -> None:
        """Commit the parameters of the run's next stage, unless that was opened before a restart."""
        run = self._run
        ledger = self._ledger
        progress = run.progress
        job = run.job
        is_planned = job.plans_noise or job.plans_clip or job.plans_participations or progress.privacy
        if run.is_finished or not is_planned:
            return
        if progress.kind == "mask" and run.secure_session and run.secure_session.task_kind == "train":
            ledger.is_charged = True
            self._commit_plan(progress.privacy)
        if progress.kind != "train":
            return
        if ledger.stage != progress.stage:
            self._commit_plan(self._plan_round(participants))
        parameters = run.progress.privacy
        if parameters and parameters.noise_multiplier:
            self._rank_devices(parameters)
        self.is_provisional = (
            progress.round == 1
            and len(ledger.devices) > self._count_selections()
            and not any(self.selection.selection_counts.values())
            and bool((ledger.rows["available_round"] == NEVER).all())
        )

    def review_plan(
        self, participants: ParticipantTracker, sleepers: SleepTracker, now: float, check_in_deadline: float
    ) -> bool:
        """Confirm or replace a provisional plan. Return whether the stage must be opened again.

        Once a round has its minimum of devices, the others have until `check_in_deadline` to connect.
        """
        if not self.is_provisional:
            return False
        known_count = len(participants.statuses) - len(participants.declining)
        # A device that is still preparing may decline the job.
        ready_count = known_count if sleepers.has_devices else len(participants.ready)
        planned_count = len(self._ledger.devices)
        required_count = max(
            MIN_CONFIRMING_FRACTION * planned_count, MIN_CONFIRMING_ROUNDS * self._count_selections()
        )
        _, min_count = self._run.job.get_round_size(self._fleet.size)
        previous_deadline, self.review_deadline = self.review_deadline, math.inf
        if ready_count >= min(required_count, planned_count):
            self.is_provisional = False
        elif known_count >= min_count and not sleepers.is_discovering:
            if now >= previous_deadline:
                self._discard_plan(participants.statuses)
                return True
            self.review_deadline = min(previous_deadline, check_in_deadline)
        return False

    def _discard_plan(self, known_devices: Container[str]) -> None:
        """Start a ledger that expects only `known_devices`. No device has had the task, or been charged."""
        ledger = self._ledger = Ledger()
        ledger.set_devices(self._fleet.list_device_names())
        ledger.rows["available_round"][[device in known_devices for device in ledger.devices]] = 1
        self.is_provisional = False
        self._commit_plan(None)

    def _commit_plan(self, parameters: PrivacyParameters | None) -> None:
        run = self._run
        progress = replace(run.progress, privacy=parameters)
        with run.state_store.transaction():
            run.state_store.set_metadata(**{PRIVACY_LEDGER_KEY: msgspec.msgpack.encode(self._ledger)})
            run.state_store.write_progress(progress)
        run.progress = progress

    def _plan_round(self, participants: ParticipantTracker) -> PrivacyParameters | None:
        """Bring the ledger up to the run's stage, and return its parameters, or None for the job's."""
        job = self._run.job
        progress = self._run.progress
        ledger = self._ledger
        last = progress.privacy or PrivacyParameters()
        if job.plans_noise or job.plans_participations:
            ledger.set_devices(self._fleet.list_device_names())
        weight = 1 / (last.noise_multiplier or math.inf)
        ledger.charge_selections(self.selection.selection_counts, weight, last.gap)
        if ledger.round and (progress.round > ledger.round or not ledger.mean_weight):
            ledger.mean_weight += (weight - ledger.mean_weight) / ledger.round
        ledger.stage = progress.stage
        ledger.round = progress.round
        ledger.remaining_round_count = job.rounds - progress.round + 1
        ledger.has_vote = job.plans_clip and ledger.remaining_round_count > 1
        ledger.is_charged = not self._privacy.secure_aggregation
        is_available, is_expected = self._classify_devices(participants)

        parameters = PrivacyParameters()
        if job.plans_noise:
            parameters = self._choose_noise(is_available, is_expected, last.gap)
        elif job.plans_participations:
            rate = PARTICIPATION_MARGIN * self._count_selections() / max(int(is_expected.sum()), 1)
            if rate < 1 or self._privacy.participations != job.rounds:
                participation_count = math.ceil(min(rate, 1) * ledger.remaining_round_count)
                parameters = PrivacyParameters(participations=participation_count)
        if job.plans_clip:
            parameters = self._choose_clip(parameters)
        return None if parameters == PrivacyParameters() else parameters

    def _classify_devices(self, participants: ParticipantTracker) -> tuple[DeviceMask, DeviceMask]:
        """Return which devices are available now, and which are expected to be in the remaining rounds."""
        ledger = self._ledger
        is_able = np.array([device not in participants.declining for device in ledger.devices], bool)
        is_available = is_able & np.array(
            [
                participants.get_state(device) not in UNAVAILABLE_STATES
                or participants.is_sleeping_device(device)
                for device in ledger.devices
            ],
            bool,
        )
        available_rounds = ledger.rows["available_round"]
        available_rounds[is_available] = ledger.round
        is_recent = ledger.round - available_rounds <= ledger.remaining_round_count // 2
        return is_available, is_able & is_recent if is_recent.any() else is_able

    def _choose_noise(self, is_available: DeviceMask, is_expected: DeviceMask, gap: int) -> PrivacyParameters:
        """Return the least noise at which the devices can fill the remaining rounds, and its correlation."""
        job = self._run.job
        ledger = self._ledger
        round_count = ledger.remaining_round_count
        budget = noise.compute_training_cost(self._privacy)
        round_size = self._count_selections()
        interval = min(max(int(is_expected.sum()) // round_size, 1), job.rounds)
        if not gap / GAP_CHANGE_FACTOR < interval < gap * GAP_CHANGE_FACTOR:
            can_correlate = job.correlates_noise and self._parameter_count <= MAX_CORRELATED_PARAMETERS
            gap = interval if can_correlate and interval > 1 else 0
            ledger.rows["weight_sums"] = 0
        if not is_expected.any():
            return PrivacyParameters(noise_multiplier=math.sqrt(job.rounds / budget))

        requirements = [(ledger.get_capacity(is_expected, budget, gap, interval), round_count)]
        min_size = job.get_round_size(self._fleet.size)[1]
        if is_available.sum() >= min_size:
            guarded_round_count = math.ceil(AVAILABLE_ROUNDS_FRACTION * round_count)
            requirements += [
                (ledger.get_capacity(is_available, budget, gap, interval), guarded_round_count),
                (ledger.get_capacity(is_available, budget, gap, 1), 1),
            ]

        def find_weight(size: int) -> float:
            weight = math.sqrt(budget)
            for capacity, count in requirements:
                weight = capacity.find_max_weight(size, count, weight)
            return weight

        # A few devices with little budget left must not force more noise on all the others.
        short_weight = find_weight(min_size) * min_size / round_size
        weight = max(
            find_weight(round_size), short_weight / SHORT_ROUND_GAIN, ledger.mean_weight / MAX_NOISE_GROWTH
        )
        return PrivacyParameters(noise_multiplier=1 / weight, gap=gap)

    def _choose_clip(self, parameters: PrivacyParameters) -> PrivacyParameters:
        """Return `parameters` with the estimated median norm, and with a vote if that can improve it."""
        run = self._run
        training = run.model_updater.get_round_training(run.progress.round)
        norm = adaptive_clip.estimate_median_norm(
            run.state_store.read_planner_state(), training, self._parameter_count
        )
        round_size, _ = run.job.get_round_size(self._fleet.size)
        stddev = noise.compute_vote_stddev(noise.resolve_round_privacy(self._privacy, parameters))
        stddev /= round_size if self._privacy.noise_covers_sum else math.sqrt(round_size)
        is_useful = stddev <= adaptive_clip.MAX_RUN_VOTE_STDDEV * math.sqrt(run.job.rounds - 1)
        # A round with more noise than usual takes a shorter step, so that it does not undo the others.
        noise_growth = max(parameters.noise_multiplier * self._ledger.mean_weight, 1)
        has_vote = is_useful and self._ledger.has_vote
        return replace(parameters, clip=norm / noise_growth, vote_threshold=norm if has_vote else 0.0)

    def _rank_devices(self, parameters: PrivacyParameters) -> None:
        """Order the devices by whether they can afford the round, are due for one, and have spent least."""
        ledger = self._ledger
        rows = ledger.rows
        budget = noise.compute_training_cost(self._privacy)
        capacity = ledger.get_capacity(np.ones(len(rows), bool), budget, parameters.gap, 1)
        is_exhausted = capacity.count_participations(1 / parameters.noise_multiplier) < 1
        interval = max(parameters.gap, len(rows) // self._count_selections())
        rounds_until_due = np.maximum(rows["selected_round"] + interval - ledger.round, 0)
        rng = np.random.default_rng(derive_seed(self._run.job.seed, ledger.stage, "ranks"))
        order = np.lexsort([rng.random(len(rows)), rows["cost"], rounds_until_due, is_exhausted])
        self._ranks.clear()
        self._ranks.update((ledger.devices[index], rank) for rank, index in enumerate(order.tolist()))

    def _count_selections(self) -> int:
        """Return the number of devices that a round selects, with as many replacements as so far."""
        job = self._run.job
        mean_count = round(self._ledger.rows["selection_count"].sum() / max(self._ledger.round - 1, 1))
        return max(job.get_round_size(self._fleet.size)[0] + job.round.spare, int(mean_count))
