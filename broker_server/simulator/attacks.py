"""Poisoning attacks by simulated devices. docs/robustness.md describes each attack."""

import math
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

import numpy as np

from broker_server.aggregation.aggregator import run_rule
from broker_server.run.model_updater import ModelUpdater
from broker_server.simulator import adaptive_attacks
from broker_server.simulator.adaptive_attacks import RuleOracle
from edge_client.protocol.work_items import WorkOutcome
from edge_client.tasks.task_examples import TaskExamples
from edge_client.tasks.task_runner import TaskRunner
from edge_client.training.loop import TrainingResult
from fedge import config_loader
from fedge.algorithms.fedavg import Correction, Local
from fedge.data.model_inputs import Batch
from fedge.errors import FedgeError
from fedge.model.layout import Vector
from fedge.seeds import derive_seed

# Each function computes a malicious update from a matrix with one honest update per row, the job's rule
# and the number of attackers.
MODEL_POISONING_ATTACKS: dict[str, Callable[[Vector, RuleOracle, int], Vector]] = {
    "sign_flip": lambda honest, *_: -honest.mean(axis=0),
    "inner_product": lambda honest, *_: -2 * honest.mean(axis=0),  # Xie et al., 2020
    # Baruch et al., 2019
    "little_is_enough": lambda honest, *_: honest.mean(axis=0) + 1.5 * honest.std(axis=0),
    "mimic": lambda honest, *_: honest[0],  # Karimireddy et al., 2022
    "huge": lambda honest, *_: np.full_like(honest[0], 1e30),
    "optimal_inner_product": lambda honest, rule, _: adaptive_attacks.optimize_inner_product(honest, rule),
    "optimal_little_is_enough": lambda honest, rule, _: adaptive_attacks.optimize_little_is_enough(
        honest, rule
    ),
    "dispersed_inner_product": adaptive_attacks.optimize_dispersed_inner_product,
    # Shejwalkar and Houmansadr, 2021
    "min_max": lambda honest, *_: adaptive_attacks.compute_min_max_update(honest),
}
ATTACKS = (*MODEL_POISONING_ATTACKS, "label_flip")


@dataclass(frozen=True)
class AttackConfig:
    """The name of an attack and the devices that perform it."""

    name: str
    attackers: frozenset[str]

    @staticmethod
    def from_options(
        name: str, attackers: float | Sequence[str], device_names: Sequence[str], job_seed: int
    ) -> "AttackConfig":
        """Resolve `attackers`, which is a list of names or a fraction of `device_names` to sample.

        Raise `FedgeError` for an unknown attack or device, or a fraction outside (0, 1).
        """
        name = config_loader.match_choice(name, ATTACKS, "--attack")
        if isinstance(attackers, int | float):
            if not 0 < attackers < 1:
                raise FedgeError(
                    f"--attackers is a fraction of the devices, between 0 and 1, but is {attackers}."
                )
            attacker_count = max(round(attackers * len(device_names)), 1)
            attackers = random.Random(derive_seed(job_seed, "attackers")).sample(device_names, attacker_count)
        unknown_names = set(attackers).difference(device_names)
        if unknown_names:
            raise FedgeError(f"attackers contains {min(unknown_names)!r}, which is not one of the devices.")
        return AttackConfig(name, frozenset(attackers))


def create_rule_oracle(updater: ModelUpdater, attacker_ratio: float) -> RuleOracle:
    """Return the job's rule, for rounds that have `attacker_ratio` attackers for each honest device."""
    job = updater.job

    def apply_rule(honest: Vector, malicious: Vector) -> Vector:
        attacker_count = max(round(attacker_ratio * len(honest)), job.min_updates - len(honest), 1)
        rows = np.vstack([honest, np.resize(malicious, (attacker_count, honest.shape[1]))])
        if updater.custom_rule:
            return np.asarray(updater.custom_rule(rows, job.aggregation.f or 0), np.float32)
        return np.asarray(run_rule(rows, job.resolved_aggregation).result)

    return apply_rule


@dataclass
class ObservedUpdates:
    """What the attackers know of one round: the update of each honest device that has started training."""

    attack: AttackConfig
    apply_rule: RuleOracle
    honest_tasks: list[Future[WorkOutcome]] = field(default_factory=list)
    updates: dict[str, Vector] = field(default_factory=dict)
    # The number of honest updates at the last computation, and the malicious update that it gave.
    _cache: tuple[int, Vector] | None = None

    def compute_malicious_update(self, device: str, compute_own_update: Callable[[], Vector]) -> Vector:
        """Wait for the honest tasks that have started, and return the update of the attacker `device`.

        If there is no honest update, apply the attack to the result of `compute_own_update` instead.
        """
        wait(self.honest_tasks)
        apply_attack = MODEL_POISONING_ATTACKS[self.attack.name]
        attackers = sorted(self.attack.attackers)
        if not self.updates or not self._cache or self._cache[0] != len(self.updates):
            honest_updates = [self.updates[name] for name in sorted(self.updates)] or [compute_own_update()]
            malicious = apply_attack(np.stack(honest_updates), self.apply_rule, len(attackers))
            self._cache = len(self.updates), malicious
        malicious = self._cache[1]
        return malicious if malicious.ndim == 1 else malicious[attackers.index(device)]


class ObservedTaskRunner(TaskRunner):
    """An honest device's task runner, which discloses its update to the attackers."""

    may_train_in_place = False
    observed_updates: ObservedUpdates

    def encode_update(self, update: Vector) -> bytes:
        """Encode `update`, and record it in `observed_updates`."""
        payload = super().encode_update(update)
        self.observed_updates.updates[self.work.device] = update
        return payload


class ModelPoisoningTaskRunner(TaskRunner):
    """An attacker's task runner, which derives its update from the honest ones instead of training."""

    may_train_in_place = False
    observed_updates: ObservedUpdates

    def build_algorithm_context(self) -> Local:
        """Return the algorithm's context, with its `train` function replaced by the attack."""
        context = super().build_algorithm_context()
        train_honestly = context.train
        example_count = len(self.examples.local.x)
        self.reported_example_count = example_count
        batch_size = context.training.batch_size or example_count
        step_count = context.training.epochs * math.ceil(example_count / batch_size)

        def train_maliciously(weights: Vector, correction: Correction | None) -> TrainingResult:
            with np.errstate(all="ignore"):
                update = self.observed_updates.compute_malicious_update(
                    self.work.device, lambda: train_honestly(weights, correction).weights - weights
                )
                return TrainingResult(weights + update, step_count, 0.0, example_count)

        context.train = train_maliciously
        return context


class _FlippedExamples(TaskExamples):
    @property
    def local(self) -> Batch:
        """The device's examples, with each label `y` replaced by `class_count - 1 - y`."""
        x, y = super().local
        return Batch(x, None if y is None else self._job_context.plan.class_count - 1 - y)


class LabelFlipTaskRunner(TaskRunner):
    """An attacker's task runner, which trains on flipped labels."""

    examples_class = _FlippedExamples
