"""The fields of a job, and the values that are derived from them."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec import field

from fedge import aggregate, config_loader
from fedge.algorithms import ALGORITHMS, FedAvg, load_custom_algorithm
from fedge.settings import (
    Aggregation,
    Compression,
    ConfigTable,
    Data,
    Deployment,
    Evaluation,
    Fleet,
    Model,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Privacy,
    PrivacyTable,
    Round,
    Training,
)

RULES = (*aggregate.RULES, "robust")
# The settings that `rule = "robust"` expands to. docs/robustness.md compares the alternatives.
ROBUST_PRESET = {"rule": "decorrelated_mean", "clip": True}
# The default `privacy.participations` exceeds a device's expected number of rounds by this factor,
# because not every device is available when it is selected.
PARTICIPATION_MARGIN = 1.25
# The parts of the default `privacy.measurement_share`. Both together add 20% to the noise in training.
STATISTICS_SHARE = 0.2
EVALUATION_SHARE = 0.1
MIN_EXPECTED_ROUNDS = 10  # A job that can stop early is assumed to last at least this long.


class JobSpec(ConfigTable, frozen=True, dict=True):
    """The top-level keys and tables of a job file, with the defaults that depend on other keys.

    `fedge.job.Job` extends this class with loading and validation.
    """

    name: str = "job"
    rounds: PositiveInt = 10
    seed: NonNegativeInt = 0
    time_limit: PositiveFloat | None = None  # In seconds.
    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)
    training: Training = field(default_factory=Training)
    fleet: Fleet = field(default_factory=Fleet)
    round: Round = field(default_factory=Round)
    algorithm: dict[str, Any] = field(default_factory=dict)
    aggregation: Aggregation = field(default_factory=Aggregation)
    compression: Compression = field(default_factory=Compression)
    privacy: PrivacyTable = field(default_factory=PrivacyTable)
    evaluation: Evaluation = field(default_factory=Evaluation)
    deployment: Deployment = field(default_factory=Deployment)

    @property
    def base_directory(self) -> Path:
        """The directory against which the job's relative paths are resolved."""
        return Path(vars(self).get("_base_directory", "."))

    @property
    def algorithm_name(self) -> str:
        """A key of `ALGORITHMS`, or a reference of the form "file.py:Class"."""
        options = {key.lower(): value for key, value in self.algorithm.items()}
        name = str(options.get("name", "fedavg"))
        return name if ":" in name else config_loader.match_choice(name, ALGORITHMS, "algorithm.name")

    def make_algorithm(self) -> FedAvg:
        """Instantiate the algorithm that the `[algorithm]` table names, with the table's other keys.

        Raise `FedgeError` if the algorithm cannot be loaded, or if an option is unknown or invalid.
        """
        name = self.algorithm_name
        algorithm_class = ALGORITHMS.get(name) or load_custom_algorithm(name, self.base_directory)
        options = {key.lower(): value for key, value in self.algorithm.items() if key.lower() != "name"}
        return config_loader.convert_config(options, algorithm_class, "algorithm.")

    @property
    def rule(self) -> str:
        """A name in `RULES`, or a reference of the form "file.py:function"."""
        rule = self.aggregation.rule
        return rule if ":" in rule else config_loader.match_choice(rule, RULES, "aggregation.rule")

    @cached_property
    def resolved_aggregation(self) -> Aggregation:
        """The aggregation settings, with the rule's canonical name and the "robust" preset expanded."""
        changes = ROBUST_PRESET if self.rule == "robust" else {"rule": self.rule}
        return msgspec.structs.replace(self.aggregation, **changes)

    @property
    def uses_robust_aggregation(self) -> bool:
        """Whether aggregation is more than a weighted sum."""
        return self.resolved_aggregation.rule != "mean" or self.resolved_aggregation.mix

    @cached_property
    def allows_partial_updates(self) -> bool:
        """Whether a slow device may send the steps that it has done so far, which the server then scales."""
        return not self.privacy.enabled and self.make_algorithm().supports_residual

    @property
    def accepts_late_updates(self) -> bool:
        """Whether an update that misses a synchronous round's explicit deadline counts in a later round."""
        settings = self.round
        has_fixed_deadline = settings.mode == "synchronous" and bool(settings.deadline) and not settings.spare
        return has_fixed_deadline and self.allows_partial_updates and not self.uses_robust_aggregation

    @property
    def codec(self) -> str:
        """The value of `compression.codec`, or its default."""
        return self.compression.codec or "auto"

    @property
    def scalar_codec(self) -> str:
        """The codec of an update whose task sets no tolerance. It suits the rule and the privacy settings."""
        if self.codec != "auto":
            return self.codec
        # The entropy codec's error grows with the update, so it would triple the variance of any noise.
        return "int8" if self.uses_robust_aggregation or self.privacy.unit else "entropy"

    @cached_property
    def resolved_privacy(self) -> Privacy:
        """The privacy settings, with the defaults of `clip`, `noise` and `participations` filled in."""
        values = msgspec.structs.asdict(self.privacy)
        privacy = Privacy(clip=values.pop("clip") or 1.0, **values)
        if not privacy.unit:
            return privacy
        share = privacy.measurement_share
        can_distribute_noise = privacy.unit == "device" and privacy.secure_aggregation
        default_noise = "distributed" if can_distribute_noise else "local"
        participation_count = math.ceil(PARTICIPATION_MARGIN * self.rounds * (self.round.fraction or 1))
        return msgspec.structs.replace(
            privacy,
            noise=privacy.noise or default_noise,
            measurement_share=(self.default_measurement_share if share is msgspec.UNSET else share)
            or msgspec.UNSET,
            participations=privacy.participations or min(participation_count, self.rounds),
        )

    @property
    def plans_clip(self) -> bool:
        """Whether the server chooses each round's clipping norm."""
        return self.privacy.unit == "device" and not self.privacy.clip

    @property
    def plans_noise(self) -> bool:
        """Whether the server chooses each round's noise multiplier from the fleet."""
        return self.privacy.unit == "device" and not self.privacy.participations

    @property
    def correlates_noise(self) -> bool:
        """Whether the server adds noise that later rounds partly cancel, which needs devices to rotate."""
        return self.plans_noise and self.privacy.noise == "central" and self.round.selection == "fair"

    @property
    def plans_participations(self) -> bool:
        """Whether the server chooses from the fleet over how many rounds DP-SGD spreads its budget."""
        is_sampled = bool(self.round.devices) or (self.round.fraction or 1) < 1
        return self.privacy.unit == "example" and not self.privacy.participations and is_sampled

    @property
    def needs_device_statistics(self) -> bool:
        """Whether devices measure their features. A private job uses a server's file if it has one."""
        has_public_examples = self.privacy.unit and (self.data.shared or self.evaluation.data)
        return (self.data.standardize or self.data.missing == "mean") and not has_public_examples

    @property
    def default_measurement_share(self) -> float:
        """The fraction of the privacy budget for the statistics and scores that the job needs."""
        statistics_share = STATISTICS_SHARE if self.needs_device_statistics else 0
        return round(statistics_share + (EVALUATION_SHARE if self.evaluation.holdout else 0), 6)

    @property
    def min_updates(self) -> int:
        """The minimum number of updates that the rule accepts, and of which `f` are a minority."""
        aggregation = self.resolved_aggregation
        f = aggregation.f or 0
        rule_minimum = 1 if ":" in aggregation.rule else aggregate.fewest_updates(aggregation.rule, f)
        if aggregation.f is None and self.uses_robust_aggregation:
            f = 1  # The median of two updates is their mean, so a robust rule needs three.
        return max(2 * f + 1, rule_minimum)

    def estimate_round_count(self, round_number: int) -> int:
        """Return how many rounds to plan for in `round_number`: fewer if the job can stop early."""
        if self.time_limit or self.evaluation.target is not None or self.evaluation.patience:
            return min(self.rounds, max(round_number, MIN_EXPECTED_ROUNDS))
        return self.rounds

    def get_round_size(self, fleet_size: int) -> tuple[int, int]:
        """Return a round's target and minimum number of updates, in a fleet of `fleet_size` devices.

        A round closes as soon as it has the target. The minimum is enough once its deadline has passed.
        """
        # Rounding to six decimals keeps a product such as 0.1 * 30 from being rounded up to 4.
        target_count = self.round.devices or math.ceil(round((self.round.fraction or 1) * fleet_size, 6))
        min_cohort_size = self.privacy.min_cohort if self.privacy.secure_aggregation else 1
        default_min_count = max(math.ceil(target_count / 2), self.min_updates, min_cohort_size)
        min_count = self.round.min_devices or default_min_count
        return max(target_count, min_count), min_count
