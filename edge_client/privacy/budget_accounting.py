"""Accounting of a device's privacy budget: one record per run, kept across fleets and restarts."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from edge_client.privacy.policy import Policy
from edge_client.protocol.state_store import BUDGET_FILE_PREFIX
from fedge.data.value_parser import normalize_text
from fedge.errors import FedgeError
from fedge.job import ClientJobConfig
from fedge.privacy import noise
from fedge.privacy.accounting import MAX_RELEASE_COUNT, Release, epsilon, merge_releases
from fedge.privacy.correlated_noise import build_strategy
from fedge.protocol.messages import PrivacyParameters
from fedge.seeds import derive_seed
from fedge.settings import Privacy

RECORD_VERSION = 1
# Rounds that are more than this many gaps apart have a correlation below 1e-17, which is not charged.
MAX_HISTORY_GAPS = 40
_COST_TOLERANCE = 1 + 1e-9  # This allows for rounding in a sum of costs. `epsilon` has a far larger margin.


class BudgetExhaustedError(FedgeError):
    """Another round would exceed the job's or the policy's privacy budget."""


class Participation(msgspec.Struct, frozen=True, array_like=True):
    """A round for which the server has chosen the noise multiplier."""

    round: int
    noise_multiplier: float
    gap: int
    remaining_round_count: int = MAX_RELEASE_COUNT  # This includes the round itself.
    has_vote: bool = False


class BudgetRecord(msgspec.Struct, frozen=True):
    """The noisy releases that a device has made in one run."""

    unit: str = msgspec.field(name="unit")
    round_count: int = msgspec.field(default=0, name="rounds")
    # The first noisy example count, which fixes the sampling rate of DP-SGD.
    initial_example_count: int = msgspec.field(default=0, name="examples")
    releases: tuple[Release, ...] = msgspec.field(default=(), name="releases")
    version: int = msgspec.field(default=RECORD_VERSION, name="version")
    # The latest estimate of the example count, or 0 in a record from release 0.1.0.
    current_example_count: int = msgspec.field(default=0, name="current_examples")
    # The noisy counts that the next estimate is based on.
    recounts: tuple[float, ...] = msgspec.field(default=(), name="recounts")
    # Whether the next round's count is already in `releases`, because its training was never sent.
    is_counted: bool = msgspec.field(default=False, name="counted")
    # The cost of the statistics and scores, which is not in `releases`.
    measurement_cost: float = msgspec.field(default=0.0, name="measurement_cost")
    # The number of rounds that DP-SGD is calibrated for, or 0 for that of the job.
    participations: int = msgspec.field(default=0, name="participations")
    # The recent rounds with correlated noise, which raise the cost of the next one.
    history: tuple[Participation, ...] = msgspec.field(default=(), name="history")

    def list_releases(self) -> list[Release]:
        """Return the releases of training and of measurements."""
        return [*self.releases, *noise.convert_cost(self.measurement_cost)]


class PendingCharge(msgspec.Struct, frozen=True, array_like=True):
    """The cost of an update that waits on the device for a secure sum."""

    record_name: str
    release: Release
    algorithm_state: bytes = b""  # It depends on the training, so it must not outlive an uncharged update.
    is_measurement: bool = False
    participation: Participation | None = None  # Set if the task, and not the job, gave the noise multiplier.


class RoundCharge(NamedTuple):
    """The cost of one round, and the parameters that it pays for."""

    record_files: dict[str, bytes]  # These must be stored before anything is sent.
    example_count: int
    schedule: noise.DpSgdSchedule | None
    epsilon: float  # The total for this run.
    lifetime_epsilon: float
    # Together these replace `record_files` if the update is sent later. The files pay for the example count.
    count_files: dict[str, bytes]
    pending_charge: PendingCharge


def get_record_name(job_config: ClientJobConfig) -> str:
    """Return the name of the file that holds the record of the run of `job_config`."""
    unit = _name_unit(job_config.privacy.unit, job_config.data.unit or None)
    return f"{BUDGET_FILE_PREFIX}{job_config.run_id.hex()}-{unit}"


def _name_unit(unit: str | None, column: str | None) -> str | None:
    """Return the last part of a record's name: `unit`, or an identifier of the `column` that defines it."""
    return f"column{derive_seed(normalize_text(column)):016x}" if column and unit != "device" else unit


def charge_round(
    job_config: ClientJobConfig,
    policy: Policy,
    files: Mapping[str, bytes],
    local_count: int,
    shared_count: int,
    round_number: int = 0,
    parameters: PrivacyParameters | None = None,
) -> RoundCharge:
    """Add one round to the run's record in `files`, and return the charge without storing it.

    The round trains on `local_count` private examples and `shared_count` examples from the server.
    `round_number` and `parameters` are those of its task.
    Raise BudgetExhaustedError if it would exceed the job's budget or the epsilon of `policy`.
    """
    privacy = job_config.privacy
    assert privacy.unit and privacy.participations
    record_name = get_record_name(job_config)
    records = _decode_records(files)
    record = records.get(record_name, BudgetRecord(privacy.unit))
    schedule = participation = None
    if privacy.unit == "device":
        round_privacy = noise.resolve_round_privacy(privacy, parameters)
        release = Release(noise.compute_round_multiplier(round_privacy))
        if round_privacy.noise_multiplier:
            remaining_count = max(job_config.rounds - round_number, 0) + 1
            has_vote = bool(round_privacy.vote_threshold)
            participation = Participation(
                round_number, release.noise, round_privacy.gap, remaining_count, has_vote
            )
    else:
        # The accountant of DP-SGD needs parameters that are fixed before the first release.
        if parameters and not record.releases:
            record = replace(record, participations=min(parameters.participations, job_config.rounds))
        privacy = replace(privacy, participations=record.participations or privacy.participations)
        if not record.is_counted:
            record, count_release = _release_example_count(record, privacy, local_count)
            record = replace(
                record, is_counted=True, releases=merge_releases([*record.releases, count_release])
            )
        schedule = noise.resize_steps(
            privacy,
            job_config.training,
            record.initial_example_count + shared_count,
            record.current_example_count + shared_count,
        )
        release = Release(schedule.noise_multiplier, schedule.sampling_rate, schedule.sample_count)
        schedule = schedule._replace(
            noise_multiplier=schedule.noise_multiplier * noise.get_sensitivity(job_config.data)
        )
    pending_charge = PendingCharge(record_name, release, participation=participation)
    charged_record, lifetime_epsilon = _add_charge(
        records | {record_name: record}, pending_charge, privacy, policy
    )
    return RoundCharge(
        record_files={record_name: msgspec.json.encode(charged_record)},
        example_count=record.current_example_count or 1,
        schedule=schedule,
        epsilon=epsilon(charged_record.list_releases(), privacy.delta),
        lifetime_epsilon=lifetime_epsilon,
        count_files={record_name: msgspec.json.encode(record)},
        pending_charge=pending_charge,
    )


def charge_measurement(
    job_config: ClientJobConfig, policy: Policy, files: Mapping[str, bytes], noise_multiplier: float
) -> tuple[dict[str, bytes], float]:
    """Return the record in `files` with a release of statistics or scores added, and the run's epsilon.

    The record must be stored before anything is sent. Raise BudgetExhaustedError if a release with
    `noise_multiplier` would exceed privacy.measurement_share or the epsilon of `policy`.
    """
    privacy = job_config.privacy
    charge = PendingCharge(get_record_name(job_config), Release(noise_multiplier), is_measurement=True)
    record, _ = _add_charge(_decode_records(files), charge, privacy, policy)
    return {charge.record_name: msgspec.json.encode(record)}, epsilon(record.list_releases(), privacy.delta)


def commit_charge(
    charge: PendingCharge, privacy: Privacy, policy: Policy, files: Mapping[str, bytes]
) -> dict[str, bytes]:
    """Return the record in `files` with `charge` added, which must be stored before the update is sent.

    Raise BudgetExhaustedError if it no longer fits, because another fleet's job has spent the budget since.
    """
    records = _decode_records(files)
    if charge.record_name not in records and not charge.is_measurement:
        raise FedgeError(f"its privacy budget record, {charge.record_name}, is missing. Restore it.")
    record, _ = _add_charge(records, charge, privacy, policy)
    return {charge.record_name: msgspec.json.encode(record)}


def _add_charge(
    records: Mapping[str, BudgetRecord], charge: PendingCharge, privacy: Privacy, policy: Policy
) -> tuple[BudgetRecord, float]:
    """Return the run's record with `charge` added, and the lifetime epsilon. Raise if a limit is exceeded."""
    assert privacy.unit
    record = records.get(charge.record_name, BudgetRecord(privacy.unit))
    if charge.is_measurement:
        record = replace(record, measurement_cost=record.measurement_cost + _sum_costs([charge.release]))
        if record.measurement_cost > _COST_TOLERANCE * noise.compute_measurement_cost(privacy):
            raise BudgetExhaustedError("it has spent the job's privacy.measurement_share")
    else:
        record = _add_round(record, charge, privacy)
    lifetime_epsilon = _compute_lifetime_epsilon({**records, charge.record_name: record}, policy)
    if policy.epsilon and lifetime_epsilon > policy.epsilon:
        raise BudgetExhaustedError(
            f"another round would exceed the epsilon of {policy.epsilon:g} in its policy"
        )
    return record, lifetime_epsilon


def _add_round(record: BudgetRecord, charge: PendingCharge, privacy: Privacy) -> BudgetRecord:
    """Return `record` with the round of `charge` added. Raise if that exceeds the budget in `privacy`."""
    max_round_count = record.participations or privacy.participations or 0
    if charge.participation:
        record = _add_participation(record, charge.participation)
    elif record.round_count >= max_round_count:
        raise BudgetExhaustedError(f"it has had the {max_round_count} rounds that the job allows")
    else:
        record = replace(record, releases=merge_releases([*record.releases, charge.release]))
    if privacy.unit == "device":
        reserved = noise.convert_cost(noise.compute_measurement_cost(privacy))
        if epsilon([*record.releases, *reserved], privacy.delta) > (privacy.epsilon or 0):
            raise BudgetExhaustedError(f"another round would exceed the job's epsilon of {privacy.epsilon:g}")
    return replace(record, round_count=record.round_count + 1, is_counted=False)


def _add_participation(record: BudgetRecord, current: Participation) -> BudgetRecord:
    """Return `record` with the cost of `current`, which is higher the closer it is to earlier rounds.

    The server discards its noise buffers when it changes the gap, and releases one sum for each round, so
    rounds with another gap and earlier attempts at the same round are independent of `current`.
    """
    strategy = build_strategy(current.gap)
    history = [
        earlier
        for earlier in record.history
        if current.round - earlier.round <= MAX_HISTORY_GAPS * earlier.gap
    ]
    weight_sums = np.zeros_like(strategy.decays)
    for earlier in history:
        if earlier.gap == current.gap and earlier.round != current.round:
            weight_sums += strategy.decays ** abs(current.round - earlier.round) / earlier.noise_multiplier
    weight = 1 / max(current.noise_multiplier, 1e-9)
    added_cost = strategy.compute_cost(weight, weight_sums, current.remaining_round_count, current.has_vote)
    cost = _sum_costs(record.releases) + float(added_cost)
    if current.gap > 1:
        history.append(current)
    return replace(record, releases=tuple(noise.convert_cost(cost)), history=tuple(history))


def _sum_costs(releases: Iterable[Release]) -> float:
    return sum(release.count / release.noise**2 for release in releases)


def _release_example_count(
    record: BudgetRecord, privacy: Privacy, example_count: int
) -> tuple[BudgetRecord, Release]:
    """Return `record` updated with a noisy measurement of `example_count`, and that measurement's cost."""
    if not record.initial_example_count:
        estimate = noise.compute_noisy_count(privacy, example_count)
        return replace(
            record, initial_example_count=estimate, current_example_count=estimate
        ), noise.get_count_release(privacy)
    release = noise.get_recount_release(privacy)
    estimate, recounts = noise.update_estimate(
        privacy,
        record.current_example_count or record.initial_example_count,
        [*record.recounts, noise.measure_count(example_count, release)],
    )
    return replace(record, current_example_count=estimate, recounts=tuple(recounts)), release


def _compute_lifetime_epsilon(records: Mapping[str, BudgetRecord], policy: Policy) -> float:
    """Compose all `records` at the delta of `policy`.

    The result is for the largest unit that all of them and `policy` protect. A release for a larger unit has
    twice the sensitivity: one example can negate the contribution of its device or of its value of data.unit.
    """
    units = {name: name.rpartition("-")[2] for name in records}
    smaller_units = {*units.values(), _name_unit(policy.unit, policy.unit_column)} - {"device", None}
    common_unit = "example" if len(smaller_units) > 1 else next(iter(smaller_units), "device")
    releases: list[Release] = []
    for name, record in records.items():
        if units[name] != common_unit:
            releases += [replace(release, noise=release.noise / 2) for release in record.list_releases()]
        else:
            releases += record.list_releases()
    return epsilon(releases, policy.delta)


def _decode_records(files: Mapping[str, bytes]) -> dict[str, BudgetRecord]:
    return {
        name: _decode_record(name, data)
        for name, data in files.items()
        if name.startswith(BUDGET_FILE_PREFIX)
    }


def _decode_record(name: str, data: bytes) -> BudgetRecord:
    try:
        record = msgspec.json.decode(data, type=BudgetRecord)
    except msgspec.DecodeError as error:
        raise FedgeError(f"its privacy budget record, {name}, is damaged ({error}). Restore it.") from None
    if record.version != RECORD_VERSION:
        raise FedgeError(
            f"its privacy budget record is of version {record.version}. Upgrade fedge to read it."
        )
    return record
