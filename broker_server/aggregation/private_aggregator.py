"""The server's part of a job's privacy mode, resolved once into steps that are applied to a round's sum."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from broker_server.aggregation import adaptive_clip
from broker_server.aggregation.round_updates import AggregationContext
from broker_server.aggregation.secure_aggregation import SecureSum
from broker_server.stage.journal import JournalEntry, StoredPayload
from fedge import _core
from fedge.algorithms.fedavg import Contribution, Float64Array, StateArrays
from fedge.errors import FedgeError
from fedge.privacy import noise
from fedge.privacy.correlated_noise import BUFFER_COUNT, build_strategy
from fedge.privacy.noise import RoundPrivacy
from fedge.privacy.secure_aggregation.sketch import RandomProjection
from fedge.protocol.update_report import CLIP_VOTE_KEY
from fedge.settings import Privacy

# Keys in the algorithm's state: the buffers of correlated noise, and the gap of their strategy.
_NOISE_BUFFERS_KEY = "@noise buffers"
_NOISE_GAP_KEY = "@noise gap"
_MAX_VOTE_STDDEVS = 4  # A vote with local noise is limited to this many standard deviations.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UpdateSum:
    """The weighted sum of a round's updates, with the divisors that turn it into their mean."""

    devices: Sequence[str]
    parameters: Float64Array
    buffers: Float64Array
    parameter_weight: float = 0.0
    buffer_weight: float = 0.0
    example_count: int = 0
    max_rounding_error: float = 0.0  # A bound on the norm of one device's rounding error.
    projection: RandomProjection | None = None  # Set while `parameters` holds this projection of the sum.
    vote_sum: float = 0.0  # The sum of the votes on the clipping norm.
    aggregator_state: StateArrays = field(default_factory=dict)  # This is stored with the algorithm's state.


class RoundContext(NamedTuple):
    """What the server's privacy steps know of a round."""

    privacy: RoundPrivacy
    size: int  # The configured number of updates.
    state: StateArrays  # The algorithm's state before the round.
    is_last: bool


SumPostprocessor = Callable[[UpdateSum, RoundContext], UpdateSum]


class AggregatedUpdate:
    """A round whose individual updates may not be used. It has the interface of `RoundUpdates`."""

    def __init__(self, update_sum: UpdateSum) -> None:
        self._sum = update_sum
        self.example_count = update_sum.example_count
        self.contributions = [Contribution(device, 1.0, 0.0, {}) for device in update_sum.devices]
        self.aggregator_state = update_sum.aggregator_state
        self.clipped: dict[str, str] = {}
        self.left_out: dict[str, str] = {}

    def aggregate(self) -> Float64Array:
        """Return the mean of the updates."""
        mean = np.concatenate([self._sum.parameters, self._sum.buffers], dtype=float)
        parameter_count = len(self._sum.parameters)
        mean[:parameter_count] /= self._sum.parameter_weight or 1
        mean[parameter_count:] /= self._sum.buffer_weight or 1
        return mean

    def mean(self, weights: Sequence[float]) -> Float64Array:
        """Raise FedgeError, because the updates cannot be combined with other `weights`."""
        raise FedgeError(
            "Under this job's privacy settings the server has only the sum of the updates, "
            "so the algorithm can't call server.mean(). Use server.aggregate()."
        )


@dataclass(frozen=True)
class ServerPrivacy:
    """What a job's privacy settings require of the server when it finalizes a stage."""

    settings: Privacy
    postprocessors: tuple[SumPostprocessor, ...]
    uses_secure_aggregation: bool
    sums_plain_updates: bool  # The updates arrive unmasked, but only their clipped sum may be used.
    knows_fleet_example_counts: bool  # Devices that were not selected report their counts too.
    reports_example_count: bool
    max_epsilon: float  # 0 without differential privacy.

    def postprocess_sum(self, update_sum: UpdateSum, context: RoundContext) -> AggregatedUpdate:
        """Apply each postprocessor to `update_sum`, in the round of `context`."""
        for postprocess in self.postprocessors:
            update_sum = postprocess(update_sum, context)
        return AggregatedUpdate(update_sum)


def resolve_server_privacy(privacy: Privacy) -> ServerPrivacy:
    """Translate a job's resolved `privacy` settings into the server's steps."""
    postprocessors: list[SumPostprocessor] = []
    if privacy.noise == "central":
        postprocessors.append(_add_central_noise)
    if privacy.noise_covers_sum:
        postprocessors.append(_normalize_by_round_size)
    postprocessors.append(_adapt_clip)
    return ServerPrivacy(
        settings=privacy,
        postprocessors=tuple(postprocessors),
        uses_secure_aggregation=privacy.secure_aggregation,
        sums_plain_updates=privacy.noise == "central" and not privacy.secure_aggregation,
        knows_fleet_example_counts=not privacy.enabled,
        reports_example_count=privacy.unit != "device",
        max_epsilon=privacy.epsilon or 0.0,
    )


def convert_secure_sum(secure_sum: SecureSum, aggregator_state: StateArrays) -> UpdateSum:
    """Return the sum of the updates that secure aggregation has unmasked."""
    totals = secure_sum.totals
    if totals.scaled_count:
        log.warning("%d updates exceeded the estimated scale, and were scaled down.", totals.scaled_count)
    return UpdateSum(
        devices=secure_sum.devices,
        parameters=secure_sum.parameters,
        buffers=secure_sum.exact_values,
        parameter_weight=totals.effective_weight,
        buffer_weight=totals.weight,
        example_count=round(totals.weight),
        # Stochastic rounding moves each value by less than one step.
        max_rounding_error=math.sqrt(secure_sum.parameters.size) * secure_sum.max_step,
        projection=secure_sum.projection,
        vote_sum=secure_sum.vote_sum,
        aggregator_state=aggregator_state,
    )


def sum_clipped_updates(
    context: AggregationContext,
    entries: Sequence[JournalEntry],
    payloads: Sequence[StoredPayload],
    max_norm: float,
) -> UpdateSum:
    """Return the sum of `payloads`, each clipped to `max_norm` together with its rounding error."""
    clip_factors = np.array([noise.compute_clip_factor(entry.norm, max_norm) for entry in entries])
    total = context.aggregator.compute_weighted_sum(payloads, clip_factors)
    parameters, buffers = np.split(total, [context.layout.parameters])
    vote_sum = sum(min(max(entry.scalars.get(CLIP_VOTE_KEY, 0), -1), 1) for entry in entries)
    return UpdateSum([entry.device for entry in entries], parameters, buffers, vote_sum=vote_sum)


def apply_local_votes(entries: Sequence[JournalEntry], context: RoundContext) -> StateArrays:
    """Return the state that changes with the votes in `entries`, each of which has its device's noise."""
    if not context.privacy.vote_threshold:
        return {}
    max_vote = 1 + _MAX_VOTE_STDDEVS * noise.compute_vote_stddev(context.privacy)
    votes = np.clip([entry.scalars.get(CLIP_VOTE_KEY, 0) for entry in entries], -max_vote, max_vote)
    return _apply_vote_sum(float(votes.sum()), len(votes), context)


def _apply_vote_sum(vote_sum: float, vote_count: int, context: RoundContext) -> StateArrays:
    stddev = noise.compute_vote_stddev(context.privacy)
    if context.privacy.noise_covers_sum:
        vote_count = context.size
    else:
        stddev *= math.sqrt(vote_count)
    return adaptive_clip.apply_votes(context.state, vote_sum / vote_count, stddev / vote_count)


def _adapt_clip(update_sum: UpdateSum, context: RoundContext) -> UpdateSum:
    """Move the estimate of the median norm by the noisy votes, if the round has any."""
    if not context.privacy.vote_threshold:
        return update_sum
    state = _apply_vote_sum(update_sum.vote_sum, len(update_sum.devices), context)
    return replace(update_sum, aggregator_state=update_sum.aggregator_state | state)


def _add_central_noise(update_sum: UpdateSum, context: RoundContext) -> UpdateSum:
    """Add Gaussian noise to the parameters and votes, for one device's largest possible contribution."""
    privacy = context.privacy
    stddev = noise.compute_noise_multiplier(privacy) * (privacy.clip + update_sum.max_rounding_error)
    parameters = (update_sum.parameters / stddev).astype(np.float32)
    # Whoever has the buffers can remove part of the noise, so they are kept only while they are needed.
    state: StateArrays = {_NOISE_GAP_KEY: np.array(0), _NOISE_BUFFERS_KEY: np.zeros(0, np.float32)}
    if privacy.gap:
        buffers = np.zeros((BUFFER_COUNT, len(parameters)), np.float32)
        if context.state.get(_NOISE_GAP_KEY) == privacy.gap:
            buffers = context.state[_NOISE_BUFFERS_KEY]
        buffers = build_strategy(privacy.gap).add_noise(parameters, buffers)
        if not context.is_last:
            state = {_NOISE_GAP_KEY: np.array(privacy.gap), _NOISE_BUFFERS_KEY: buffers}
    else:
        _core.add_noise(parameters, 1.0)
    vote_sum = 0.0
    if privacy.vote_threshold:
        vote_sum = noise.add_scalar_noise(update_sum.vote_sum, noise.compute_vote_stddev(privacy))
    if update_sum.projection:  # Devices clip their projections, so the noise has to be added to those.
        parameters = update_sum.projection.expand(parameters)
    return replace(
        update_sum,
        parameters=stddev * parameters.astype(float),
        projection=None,
        vote_sum=vote_sum,
        aggregator_state=update_sum.aggregator_state | state,
    )


def _normalize_by_round_size(update_sum: UpdateSum, context: RoundContext) -> UpdateSum:
    """Divide by the round's size, which reveals no participant, and drop values that have no noise."""
    buffers = np.zeros_like(update_sum.buffers)
    return replace(update_sum, parameter_weight=context.size, buffers=buffers, example_count=0)
