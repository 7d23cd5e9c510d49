"""A secure-aggregation session on the server. All cohorts pass through the phases together, one stage each.

Updates are encoded with a scale that must fit them, and their size can change 1,000-fold between rounds.
Scale estimation therefore comes first: devices keep their updates, and small cohorts sum only their
squared norms. That doubles the number of wakes of a sleeping device, so with those the scale is predicted
from the last round, and is verified afterwards.
"""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from broker_server.stage.stage import Stage
from fedge import _core
from fedge.algorithms.fedavg import Float64Array
from fedge.privacy.noise import resolve_round_privacy
from fedge.privacy.secure_aggregation import cohort, encoding
from fedge.privacy.secure_aggregation.cohort import Cohort, MemberKeys
from fedge.privacy.secure_aggregation.encoding import SumTotals
from fedge.privacy.secure_aggregation.server import CohortTranscript
from fedge.privacy.secure_aggregation.sketch import RandomProjection
from fedge.protocol.messages import SECURE_AGGREGATION_PHASES, TaskKind
from fedge.protocol.update_report import MAX_EXAMPLES
from fedge.settings import Privacy

# Cohorts for scale estimation are small, because the size of a member's shares grows with its cohort.
SCALE_ESTIMATION_COHORT_SIZE = 32
PREDICTION_MARGIN = 4  # A predicted scale allows the squared norms to grow by this factor.

log = logging.getLogger(__name__)


class SketchPlan(NamedTuple):
    """How members compress their updates before masking. By default they do not."""

    bases: bytes = b""  # The blob that describes a low-rank sketch.
    size: int = 0  # The length of that sketch.
    uses_projection: bool = False  # Whether to use a random projection where the noise hides its error.


@dataclass
class SecureSum:
    """The sum over all cohorts that finished, which is all that the server learns of their inputs."""

    devices: list[str] = field(default_factory=list)
    totals: SumTotals = field(default_factory=lambda: SumTotals(0))
    # Buffers, metric sums or feature statistics, which are summed without rounding.
    exact_values: Float64Array = field(default_factory=lambda: np.zeros(()))
    parameters: Float64Array = field(default_factory=lambda: np.zeros(()))
    vote_sum: float = 0.0  # The sum of the votes on the clipping norm.
    max_step: float = 0.0  # The coarsest quantization step of any cohort.
    # Set if `parameters` is a projection, to be expanded once it has central noise.
    projection: RandomProjection | None = None
    max_squared_norm: float = 0.0  # The largest sum of squared norms of any cohort, if members included them.


class SecureAggregationSession(msgspec.Struct):
    """The state of one secure sum. It is stored after each phase, so that a restart resumes from there."""

    task_kind: TaskKind = msgspec.field(name="purpose")
    task_digest: bytes = msgspec.field(name="subject")
    exact_value_count: int = msgspec.field(name="values")
    parameter_count: int = msgspec.field(name="parameters")
    phase: TaskKind = msgspec.field(default="keys", name="phase")
    transcripts: list[CohortTranscript] = msgspec.field(default_factory=list, name="transcripts")
    # The devices that hold their updates until scale estimation has ended.
    waiting_devices: list[str] = msgspec.field(default_factory=list, name="waiting")
    # The largest sum of squared norms of any cohort in scale estimation.
    max_squared_norm: float | None = msgspec.field(default=None, name="energy")
    # The reason for each device that is not in the sum.
    excluded_devices: dict[str, str] = msgspec.field(default_factory=dict, name="left_out")
    # The blob of the low-rank sketch that the cohorts sum, if there is one.
    bases: bytes = msgspec.field(default=b"", name="bases")
    is_scale_predicted: bool = msgspec.field(default=False, name="predicted")

    @classmethod
    def create(cls, stage: Stage) -> "SecureAggregationSession":
        """Return a new session that sums the results of `stage`."""
        model_digest = stage.model_history.digest if stage.model_history else b""
        parameter_count = stage.plan.layout.parameters if stage.kind == "train" else 0
        task_digest = cohort.compute_task_digest(
            stage.run_id, stage.round, stage.kind, stage.blob_descriptors, model_digest, stage.privacy
        )
        vote_count = 1 if stage.privacy and stage.privacy.vote_threshold else 0
        return cls(stage.kind, task_digest, stage.value_count - parameter_count + vote_count, parameter_count)

    @property
    def is_estimating_scale(self) -> bool:
        """Whether the current cohorts sum squared norms, and not the updates themselves."""
        return bool(self.parameter_count and self.transcripts and not self.transcripts[0].parameter_count)

    @property
    def is_last_phase(self) -> bool:
        """Whether the current phase unmasks the task's results, which any threshold of members can do."""
        return self.phase == "reveal" and not self.is_estimating_scale

    @property
    def needs_only_threshold(self) -> bool:
        """Whether responses beyond the threshold cannot improve the sum, as seeds of excess noise do."""
        return self.is_last_phase and not self.transcripts[0].cohort.removes_excess_noise

    @property
    def has_next_phase(self) -> bool:
        """Whether a cohort is still running, or the updates are yet to be summed after scale estimation."""
        return bool(self.transcripts or (self.waiting_devices and self.max_squared_norm is not None))

    def predict_scale(self, last_squared_norm: float) -> None:
        """Skip scale estimation, and derive the scale from the previous sum's `last_squared_norm`."""
        self.max_squared_norm = PREDICTION_MARGIN * last_squared_norm
        self.is_scale_predicted = True

    def get_phase_payloads(self) -> dict[str, bytes]:
        """Return the input to the current phase for each device that must respond to it."""
        payloads = dict.fromkeys(self.waiting_devices if self.phase == "keys" else (), b"")
        for transcript in self.transcripts:
            payloads |= transcript.get_phase_payloads(self.phase)
        return payloads

    def get_response_sizes(self) -> dict[str, int]:
        """Return the size in bytes of each cohort member's response to the current phase."""
        sizes: dict[str, int] = {}
        for transcript in self.transcripts:
            sizes |= transcript.get_response_sizes(self.phase)
        return sizes

    def can_advance(self, responded: Collection[str], pending: Collection[str], min_cohort: int) -> bool:
        """Return whether each cohort has enough `responded` members, or too few even with `pending` ones."""

        def has_enough_keys(devices: Collection[str]) -> bool:
            return sum(device in devices for device in self.waiting_devices) >= min_cohort

        expected = {*responded, *pending}
        checks = [transcript.has_quorum for transcript in self.transcripts] or [has_enough_keys]
        return all(has_quorum(responded) or not has_quorum(expected) for has_quorum in checks)

    def form_cohorts(
        self,
        stage_number: int,
        public_keys: Mapping[str, memoryview],
        privacy: Privacy,
        plan: SketchPlan,
        whole_list_devices: Collection[str] = (),
    ) -> None:
        """Partition the devices that sent `public_keys` in `stage_number` into cohorts.

        `whole_list_devices` receive the keys of all members of their cohort, whatever its graph.
        """
        members = self._select_valid_keys(stage_number, public_keys)
        needs_scale = bool(self.parameter_count) and not privacy.noise_covers_sum
        estimates_scale = needs_scale and self.max_squared_norm is None
        max_size = cohort.get_max_cohort_size(privacy)
        if estimates_scale:
            max_size = max(SCALE_ESTIMATION_COHORT_SIZE, 2 * privacy.min_cohort)
        if len(members) < privacy.min_cohort:
            reason = f"it needs {privacy.min_cohort} with keys for this task, and had {len(members)}"
            self._abandon_cohort(list(members), reason)
            members = {}
        self.phase = "share"
        self.waiting_devices = []
        self.transcripts = []
        self.bases = b"" if estimates_scale else plan.bases
        bases_digest = _core.compute_digest(self.bases) if self.bases else b""
        exact_value_count = 0 if estimates_scale else self.exact_value_count
        word_format = encoding.get_word_format(self.task_kind, privacy)
        for devices in cohort.partition_into_cohorts(list(members), max_size):
            sample_count = 0
            if plan.uses_projection:
                noised_count = len(members if privacy.noise == "central" else devices)
                sample_count = encoding.compute_sample_count(privacy, self.parameter_count, noised_count)
            ring_size = plan.size or sample_count or self.parameter_count
            has_wide_ring = encoding.needs_wide_ring(privacy, ring_size, len(devices))
            new_cohort = Cohort(
                members=[members[device] for device in devices],
                scale=self._compute_scale(privacy, ring_size, len(devices), has_wide_ring),
                bases_digest=bases_digest,
                sample_count=sample_count,
                has_wide_ring=has_wide_ring,
                removes_excess_noise=privacy.noise == "distributed" and bool(ring_size),
            )
            transcript = CohortTranscript(
                new_cohort,
                device_names=list(devices),
                word_count=encoding.count_words(word_format, exact_value_count, len(devices)),
                parameter_count=ring_size if new_cohort.scale else 0,
                active_indices=list(range(len(devices))),
                whole_list_indices=[
                    index for index, name in enumerate(devices) if name in whole_list_devices
                ],
            )
            self.transcripts.append(transcript)

    def handle_responses(self, responses: Mapping[str, memoryview], privacy: Privacy) -> SecureSum:
        """End a phase after the keys phase with the devices' `responses`, and move to the next.

        The returned sum is empty except after the last phase, and is always empty in scale estimation.
        """
        secure_sum = SecureSum()
        running_transcripts = []
        is_estimating_scale = self.is_estimating_scale
        for transcript in self.transcripts:
            active_devices = [transcript.device_names[index] for index in transcript.active_indices]
            # A device that drops out after the mask phase is still in the sum.
            if is_estimating_scale or self.phase in ("share", "mask"):
                for device in active_devices:
                    if device not in responses:
                        self.excluded_devices[device] = "it dropped out of its cohort"
            try:
                if self.phase != "reveal":
                    transcript.handle_responses(self.phase, responses)
                    running_transcripts.append(transcript)
                    continue
                self._add_cohort_sum(secure_sum, transcript, responses, privacy)
            except ValueError as error:
                lost_devices = [] if is_estimating_scale else transcript.device_names
                self._abandon_cohort(lost_devices, f"{error} in the {self.phase} phase")
            if is_estimating_scale:
                self.waiting_devices += [device for device in active_devices if device in responses]
        self.transcripts = running_transcripts
        self.phase = SECURE_AGGREGATION_PHASES[
            (SECURE_AGGREGATION_PHASES.index(self.phase) + 1) % len(SECURE_AGGREGATION_PHASES)
        ]
        return secure_sum

    def _compute_scale(
        self, privacy: Privacy, ring_size: int, member_count: int, has_wide_ring: bool
    ) -> float:
        """Return the scale at which `member_count` members sum `ring_size` values, or 0 if they sum none."""
        if privacy.noise_covers_sum:
            # A sum without parameters still needs a scale, because 0 stands for scale estimation.
            return encoding.compute_clipped_scale(privacy, max(ring_size, 1), member_count, has_wide_ring)
        if self.max_squared_norm is None:
            return 0.0
        return encoding.compute_scale(self.max_squared_norm, ring_size, member_count)

    def _add_cohort_sum(
        self,
        secure_sum: SecureSum,
        transcript: CohortTranscript,
        responses: Mapping[str, memoryview],
        privacy: Privacy,
    ) -> None:
        """Unmask one cohort's sum and add it to `secure_sum`. Raise ValueError if it is invalid."""
        ring_values, words = transcript.unmask_sum(responses)
        exact_value_count = 0 if self.is_estimating_scale else self.exact_value_count
        totals, exact_values = encoding.decode_words(
            encoding.get_word_format(self.task_kind, privacy),
            exact_value_count,
            words,
            transcript.cohort.size,
        )
        if totals.device_count != len(transcript.survivors) or min(totals) < 0:
            raise ValueError("its masks did not cancel")
        if totals.weight > MAX_EXAMPLES * totals.device_count:
            raise ValueError(f"a member claims more than {MAX_EXAMPLES:,} examples")
        if self.is_estimating_scale:
            self.max_squared_norm = max(self.max_squared_norm or 0, totals.squared_norm)
            return
        secure_sum.devices += [transcript.device_names[index] for index in transcript.survivors]
        secure_sum.totals = SumTotals(*np.add(secure_sum.totals, totals).tolist())
        if resolve_round_privacy(privacy).vote_threshold:  # The votes are the last exact value.
            secure_sum.vote_sum += float(exact_values[-1])
            exact_values = exact_values[:-1]
        secure_sum.exact_values = secure_sum.exact_values + exact_values
        secure_sum.max_squared_norm = max(secure_sum.max_squared_norm, totals.squared_norm)
        if ring_values.size:
            noise_seeds = transcript.list_noise_seeds(responses)
            parameters = encoding.decode_ring_values(ring_values, transcript.cohort, privacy, noise_seeds)
            if transcript.cohort.sample_count:
                projection = encoding.build_projection(
                    transcript.cohort, privacy, self.task_digest, self.parameter_count
                )
                if privacy.noise == "central":
                    secure_sum.projection = projection
                else:
                    parameters = projection.expand(parameters)
            secure_sum.parameters = np.add(secure_sum.parameters, parameters, dtype=float)
            secure_sum.max_step = max(secure_sum.max_step, 1 / transcript.cohort.scale)

    def _select_valid_keys(
        self, stage_number: int, public_keys: Mapping[str, memoryview]
    ) -> dict[str, bytes]:
        """Return the `public_keys` that verify. One invalid entry would make members reject their cohort."""
        members = {}
        identities = set()
        for device in sorted(public_keys):
            keys = MemberKeys.from_bytes(bytes(public_keys[device]))
            with suppress(ValueError):
                keys.verify_signature(self.task_digest, stage_number)
                if keys.identity not in identities:
                    identities.add(keys.identity)
                    members[device] = bytes(public_keys[device])
            if device not in members:
                self.excluded_devices[device] = "its keys are not its own, or not for this round"
        return members

    def _abandon_cohort(self, devices: list[str], reason: str) -> None:
        """Log `reason`, and record it for those of `devices` that have no reason for exclusion yet."""
        log.warning("A cohort is abandoned, with nothing revealed: %s.", reason)
        reasons = dict.fromkeys(devices, f"its cohort was abandoned: {reason}")
        self.excluded_devices = reasons | self.excluded_devices
