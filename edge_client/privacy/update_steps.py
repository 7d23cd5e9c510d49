"""The steps that turn a training task into an update. `privacy.pipeline` selects and orders them."""

import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Protocol, TypeAlias

import numpy as np
from msgspec.structs import replace

from edge_client.failures import CodedError
from edge_client.privacy import secure_sum
from edge_client.privacy.budget_accounting import BudgetExhaustedError, RoundCharge, charge_round
from edge_client.privacy.policy import Policy
from edge_client.protocol.work_items import WorkItem, pack_algorithm_state
from edge_client.residual import take_residual
from fedge import _core, plugins
from fedge.algorithms import FedAvg, Local
from fedge.errors import FedgeError
from fedge.job import ClientJobConfig
from fedge.model.layout import Vector, compute_norm
from fedge.privacy import noise
from fedge.protocol.reasons import ReasonCode
from fedge.protocol.update_report import (
    CLIP_VOTE_KEY,
    HEALTH_KEY,
    HEALTHY_STATES,
    MAX_EXAMPLES,
    NO_RESIDUAL_KEY,
    Health,
)
from fedge.settings import Privacy

log = logging.getLogger(__name__)


class TrainingTask(Protocol):
    """The part of `TaskRunner` that the steps use."""

    work: WorkItem
    seed_salt: str
    dp_sgd_schedule: noise.DpSgdSchedule | None

    @property
    def report_scalars(self) -> dict[str, float]: ...
    def count_examples(self) -> tuple[int, int]: ...
    def build_algorithm_context(self) -> Local: ...
    def start_from_residual(self, context: Local) -> None: ...
    def train_update(self, context: Local) -> Vector: ...
    def check_health(self, context: Local, update: Vector) -> Health: ...
    def encode_update(self, update: Vector) -> bytes: ...
    def decode_update(self, payload: bytes) -> Vector: ...


@dataclass
class UpdateDraft:
    """An update under construction, which each step modifies.

    Only `payload`, `example_count` and `scalars` are sent to the server.
    """

    runner: TrainingTask
    algorithm: FedAvg
    started_at: float = field(default_factory=time.monotonic)
    values: Vector = field(init=False)
    health: Health = Health.UNVERIFIED
    sketch_residual: Vector | None = None  # What earlier secure sums have missed of the parameters.
    charge: RoundCharge | None = None
    privacy: noise.RoundPrivacy = field(init=False)  # This is set with `charge`.
    clip_vote: float | None = None  # 1 if the norm is at most the task's `vote_threshold`, and otherwise -1.
    get_sent_values: Callable[[], Vector] = field(init=False)  # The values after any quantization.
    algorithm_state: bytes = b""
    secure_sum_files: dict[str, bytes] = field(default_factory=dict)
    payload: bytes = b""
    example_count: int = 0
    scalars: dict[str, float] = field(default_factory=dict)

    @cached_property
    def context(self) -> Local:
        """The algorithm's view of the device. It is built on first use, after the seed salt is set."""
        return self.runner.build_algorithm_context()

    @property
    def budget_files(self) -> dict[str, bytes]:
        """The budget record, which must be stored whether the task succeeds or fails."""
        return self.charge.record_files if self.charge else {}


UpdateStep: TypeAlias = Callable[[UpdateDraft], None]


# Before training.


def charge_budget(job_config: ClientJobConfig, policy: Policy, draft: UpdateDraft) -> None:
    """Charge this round to the privacy budget. Raise BudgetExhaustedError if it does not fit."""
    local_count, shared_count = draft.runner.count_examples()
    work = draft.runner.work
    try:
        charge = charge_round(
            job_config, policy, work.files, local_count, shared_count, work.task.round, work.task.privacy
        )
    except BudgetExhaustedError:
        raise
    except FedgeError as error:
        raise CodedError(str(error), ReasonCode.ACCOUNTING_FAILED) from error
    if schedule := charge.schedule:
        log.info(
            "DP-SGD: %d steps with a noise multiplier of %.3g.",
            schedule.sample_count,
            schedule.noise_multiplier,
        )
    log.info("Privacy spent: epsilon %.3g in this job, %.3g in all.", charge.epsilon, charge.lifetime_epsilon)
    draft.runner.dp_sgd_schedule = schedule
    draft.charge = charge
    draft.privacy = noise.resolve_round_privacy(job_config.privacy, work.task.privacy)


def reseed_repeated_task(draft: UpdateDraft) -> None:
    """Randomize the seeds of a repeated task, or two sums that differ by one device would reveal it.

    A task with privacy parameters may be a repetition with slightly different ones.
    """
    work = draft.runner.work
    if work.task.privacy or secure_sum.is_repeated_task(work):
        draft.runner.seed_salt = os.urandom(8).hex()


def start_from_sketch_residual(draft: UpdateDraft) -> None:
    """Let training start from the published model plus what earlier secure sums have missed.

    The stored residual stays until the server accepts a masked input that includes it.
    """
    draft.sketch_residual = take_residual(dict(draft.context.state))
    if draft.sketch_residual is not None:
        draft.context.model[: draft.context.layout.parameters] += draft.sketch_residual


def start_from_residual(draft: UpdateDraft) -> None:
    """Let training start from the published model plus what earlier updates did not send."""
    draft.runner.start_from_residual(draft.context)


# Training, clipping and noise.


def train_update(draft: UpdateDraft) -> None:
    """Run the algorithm's local training."""
    draft.values = draft.runner.train_update(draft.context)


def cast_to_float32(draft: UpdateDraft) -> None:
    """Convert the values, which a custom algorithm may return in another dtype, to float32."""
    draft.values = draft.values.astype(np.float32)


def train_and_clip_update(draft: UpdateDraft) -> None:
    """Train, clip the parameters' update, zero the buffers' update, and vote on the clipping norm.

    If either operation fails, the update is all zeros, because a failure report would leak information.
    """
    parameter_count = draft.context.layout.parameters
    draft.values = np.zeros_like(draft.context.model)
    norm = math.inf
    try:
        with plugins.wrap_user_errors("The train task"):
            parameters = draft.algorithm.train(draft.context)[:parameter_count]
            draft.values[:parameter_count] = noise.clip_update(parameters, draft.privacy.clip)
            norm = compute_norm(parameters)
    except FedgeError as error:
        log.warning("The update goes as zeros: %s", error)
    if draft.privacy.vote_threshold:
        # A failure abstains, or devices that diverge would raise the clipping norm without limit.
        draft.clip_vote = 0.0 if norm == math.inf else math.copysign(1, draft.privacy.vote_threshold - norm)


def add_local_noise(draft: UpdateDraft) -> None:
    """Add the round's Gaussian noise to the clipped parameters and to the vote."""
    privacy = draft.privacy
    if draft.clip_vote is not None:
        draft.clip_vote = noise.add_scalar_noise(draft.clip_vote, noise.compute_vote_stddev(privacy))
    _core.add_noise(draft.values[: draft.context.layout.parameters], noise.compute_noise_stddev(privacy))


# Weighting and scalars.


def weight_by_exact_count(draft: UpdateDraft) -> None:
    """Weight the update by the number of local training examples."""
    draft.example_count, _ = draft.runner.count_examples()


def weight_by_private_count(draft: UpdateDraft) -> None:
    """Weight the update by the example count that `charge_budget` covers, and report the epsilon spent."""
    assert draft.charge
    draft.example_count = draft.charge.example_count
    draft.scalars["epsilon"] = draft.charge.epsilon


def measure_health(draft: UpdateDraft) -> None:
    """Measure the update on the local examples. Differential privacy does not cover the result."""
    draft.health = draft.runner.check_health(draft.context, draft.values)


def report_faults_only(draft: UpdateDraft) -> None:
    """Report the health only if it is a fault, so that a healthy cohort member reveals nothing.

    The server cannot cap a masked weight, so an implausible one is replaced here.
    """
    if draft.example_count > MAX_EXAMPLES:
        draft.example_count = 1
        if draft.health in HEALTHY_STATES:
            draft.health = Health.COUNT_OUTLIER
    if draft.health not in HEALTHY_STATES:
        draft.scalars[HEALTH_KEY] = float(draft.health)


def zero_unsummable_update(draft: UpdateDraft) -> None:
    """Replace an update that a secure sum would reject by zeros.

    Otherwise the absence of a failure would reveal something of an update that is not charged yet.
    """
    if not draft.example_count * float(np.abs(draft.values).max()) < secure_sum.MAX_WEIGHTED_VALUE / 2:
        log.warning("The update goes as zeros: %s.", ReasonCode.SUM_OVERFLOW.description)
        draft.values = np.zeros_like(draft.values)


def decline_residual(draft: UpdateDraft) -> None:
    """Tell the server that this device's cohort must sum its updates in full."""
    draft.scalars[NO_RESIDUAL_KEY] = 1.0


def attach_algorithm_scalars(draft: UpdateDraft) -> None:
    """Send the scalars that the algorithm has set."""
    draft.scalars |= {name: float(value) for name, value in draft.context.scalars.items()}


def attach_clip_vote(draft: UpdateDraft) -> None:
    """Send the vote on the clipping norm, if the task asks for one."""
    if draft.clip_vote is not None:
        draft.scalars[CLIP_VOTE_KEY] = draft.clip_vote


def attach_report_scalars(draft: UpdateDraft) -> None:
    """Send the health and the quantization step that were measured on the local examples."""
    draft.scalars |= draft.runner.report_scalars


# Encoding or masking.


def encode_payload(draft: UpdateDraft) -> None:
    """Compress the values with the job's codec."""
    draft.payload = draft.runner.encode_update(vars(draft).pop("values"))  # The encoder may free them.
    draft.get_sent_values = partial(draft.runner.decode_update, draft.payload)


def submit_to_secure_sum(privacy: Privacy, draft: UpdateDraft) -> None:
    """Store the values and their weight for the mask phase, and send only public keys."""
    values = draft.values
    weight = draft.example_count
    parameters, buffers = np.split(values, [draft.context.layout.parameters])
    if draft.sketch_residual is not None:
        parameters = parameters + draft.sketch_residual
    draft.payload, draft.secure_sum_files = secure_sum.join_secure_sum(
        draft.runner.work, privacy, weight * buffers.astype(float), weight, parameters, draft.clip_vote
    )
    draft.example_count = 1
    draft.get_sent_values = lambda: values


# After encoding.


def update_algorithm_state(draft: UpdateDraft) -> None:
    """Let the algorithm record the sent update, and serialize its state.

    After a diverged round the earlier state is kept, because the new one would corrupt all later rounds.
    """
    if draft.health == Health.DIVERGED:
        draft.algorithm_state = bytes(draft.runner.work.algorithm_state)
        return
    draft.algorithm.remember(draft.context, draft.get_sent_values)
    draft.algorithm_state = pack_algorithm_state(draft.context.state, draft.runner.work.algorithm_state)


def defer_charge(draft: UpdateDraft) -> None:
    """Leave the update's charge to the mask phase, since only public keys are sent now."""
    assert draft.charge
    pending_charge = replace(draft.charge.pending_charge, algorithm_state=draft.algorithm_state)
    secure_sum.attach_pending_charge(draft.secure_sum_files, pending_charge)
    draft.algorithm_state = b""
    draft.charge = draft.charge._replace(record_files=draft.charge.count_files)


def log_round_statistics(draft: UpdateDraft) -> None:
    """Log the round's example count, duration and payload size."""
    log.info(
        "Round %d: %d examples in %.2f s, %d bytes.",
        draft.runner.work.task.round,
        draft.example_count,
        time.monotonic() - draft.started_at,
        len(draft.payload),
    )


def log_round_number(draft: UpdateDraft) -> None:
    """Log that the round is trained, without statistics that depend on the data."""
    log.info("Round %d: trained.", draft.runner.work.task.round)
