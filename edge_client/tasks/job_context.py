"""A decoded job on a device: its settings, plan, algorithm, privacy pipeline and trainer."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from edge_client.failures import CodedError, classify_errors, get_reason_code
from edge_client.privacy.pipeline import build_privacy_pipeline
from edge_client.privacy.policy import Policy
from edge_client.private_training.trainer_validation import check_private_trainer
from edge_client.protocol.work_items import PreparationResult
from edge_client.trainers import Trainer, is_large_model, make_trainer
from edge_client.trainers.base import StepTrainer
from edge_client.trainers.factored import FactoredTrainer
from fedge.algorithms import ALGORITHMS, FedAvg
from fedge.errors import FedgeError
from fedge.features.cache import DEFAULT_CACHE_BYTES
from fedge.features.extractor import FeatureExtractor
from fedge.job import ClientJobConfig
from fedge.model.pages import release_free_memory
from fedge.model.plan import Plan
from fedge.model.plan_spec import DEFAULT_VECTOR_COUNT
from fedge.protocol.fields import sanitize_text
from fedge.protocol.messages import Blob
from fedge.protocol.reasons import ReasonCode

_EVALUATION_MEMORY_RATIO = 4  # An example takes this many times more memory in training than in evaluation.
# The published model, the weights, and at worst a whole gradient and its sum over micro-batches.
_IN_PLACE_VECTOR_COUNT = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceConfig:
    """The settings that the device's owner chooses, which apply to every job."""

    trainer: object = None  # Any source that `make_trainer` accepts.
    algorithm: type[FedAvg] | None = None
    threads: int = 1
    get_available_memory: Callable[[], float] = lambda: math.inf  # Returns bytes.
    policy: Policy = field(default_factory=Policy)
    cache_path: Path | None = None  # The file for the features of frozen layers. None means a temporary one.
    max_cache_bytes: int = DEFAULT_CACHE_BYTES


class JobContext:
    """The state that all tasks of one job use. Simulated devices share an instance."""

    def __init__(self, job_blob: bytes, plan_blob: bytes, device_config: DeviceConfig) -> None:
        """Decode `job_blob` and `plan_blob`. Raise FedgeError if either is unusable on this device."""
        self.cache_key = (job_blob, plan_blob)
        self.device_config = device_config
        self.plan, self._frozen_weights = Plan.open_packed(plan_blob)
        try:
            self.job_config = msgspec.msgpack.decode(job_blob, type=ClientJobConfig)
            algorithm_class = _find_algorithm_class(self.job_config.algorithm, device_config.algorithm)
            self.algorithm = msgspec.convert(self.job_config.algorithm_options, algorithm_class)
        except msgspec.DecodeError as error:
            raise FedgeError(f"the job can't be read ({error}). Use the server's release of fedge.") from None
        self.tensor_sizes = self.algorithm.get_published_sizes(self.plan.layout)
        self.decline_reason = device_config.policy.check_job(self.job_config, plan_blob)
        self.privacy_pipeline = build_privacy_pipeline(self.job_config, device_config.policy)
        # A custom trainer takes the examples themselves, and runs the frozen layers.
        has_custom_trainer = device_config.trainer is not None
        self.extractor = FeatureExtractor(
            msgspec.structs.replace(self.plan, frozen_prefix=msgspec.UNSET)
            if has_custom_trainer
            else self.plan,
            device_config.threads,
            device_config.cache_path,
            device_config.max_cache_bytes,
            hides_errors=self.privacy_pipeline.uses_dp_sgd,
        )
        # The plan that runs on the examples from `extractor`, with micro-batches that fit in memory.
        self.head_plan = self.extractor.head_plan
        self._trainer: Trainer | None = None

    @property
    def awaits_frozen_weights(self) -> bool:
        """Whether the plan has frozen weights in a separate blob, which has not been attached."""
        return self._frozen_weights is not None and self._frozen_weights.blob is None

    @property
    def trains_in_place(self) -> bool:
        """Whether a large model's update can be computed in the trainer's weights, as FedAvg defines it."""
        algorithm_class = type(self.algorithm)
        method_names = ("personal", "train", "remember")
        return (
            is_large_model(self.plan)
            and self.device_config.trainer is None
            and not self.job_config.privacy.enabled
            and not self.algorithm.broadcasts
            and all(getattr(algorithm_class, name) is getattr(FedAvg, name) for name in method_names)
        )

    def attach_frozen_weights(self, descriptor: Blob, content: bytes | memoryview) -> None:
        """Use `content`, which matches `descriptor`, as the frozen weights if the plan names that digest."""
        if self._frozen_weights and self._frozen_weights.index.digest == descriptor.digest:
            self._frozen_weights.blob = content

    def check_trainer(self) -> bool:
        """Create the trainer, and return whether it needs the device's data. Raise FedgeError if that fails.

        Without the frozen weights, check only the memory. A custom trainer may then load its own data.
        """
        if not self.awaits_frozen_weights:
            return self.trainer.needs_data
        self._fit_plan_to_memory(0)
        return self.device_config.trainer is None

    @property
    def trainer(self) -> Trainer:
        """The trainer, which is created on first use."""
        if not self._trainer:
            self._trainer = self._create_trainer()
        return self._trainer

    def release_trainer(self) -> None:
        """Free the trainer's memory. The next use creates it again."""
        self._trainer = None
        self.extractor.release_sessions()
        release_free_memory()

    def discard_trainer_vectors(self) -> None:
        """Free a large model's weights and gradient in the trainer, which the next task overwrites."""
        if isinstance(self._trainer, FactoredTrainer):
            self._trainer.discard_vectors()

    def check_memory(self, example_count: int) -> None:
        """Raise CodedError if training on `example_count` examples needs more than the available memory."""
        self._fit_plan_to_memory(example_count)

    def estimate_memory(self, plan: Plan | None = None, example_count: int = 0) -> int:
        """Return the bytes that a task needs with `plan`, which defaults to the head's full micro-batches."""
        plan = plan or self.extractor.head_plan
        # Evaluation runs on whole micro-batches, but keeps no activations for a backward pass.
        training = self.job_config.training
        sizes = training.batch_size, max(1, plan.micro_batch_size // _EVALUATION_MEMORY_RATIO)
        vector_count = DEFAULT_VECTOR_COUNT
        if self.trains_in_place and not training.fine_tune_epochs:
            moment_count = 2 if training.optimizer == "adam" else int(training.momentum > 0)
            vector_count = _IN_PLACE_VECTOR_COUNT + moment_count
        return self.extractor.estimate_memory() + max(
            plan.estimate_memory(size, example_count, vector_count) for size in sizes
        )

    def build_declined_result(
        self, reason: str, example_count: int, retry_interval_seconds: float
    ) -> PreparationResult:
        """Return the outcome of a task that the device's policy declines for `reason`."""
        code = get_reason_code(reason, ReasonCode.UNKNOWN)
        message = f"This device declines the job: {reason}."
        return PreparationResult(self.tensor_sizes, example_count, code, message, retry_interval_seconds)

    def _fit_plan_to_memory(self, example_count: int) -> Plan:
        """Return the head's plan with the largest micro-batches that fit. Raise CodedError if none do."""
        plan = self.extractor.head_plan
        available_bytes = self.device_config.get_available_memory()
        while (
            required_bytes := self.estimate_memory(plan, example_count)
        ) > available_bytes and plan.micro_batch_size > 1:
            plan = msgspec.structs.replace(plan, max_micro_batch_size=plan.micro_batch_size // 2)
        if required_bytes > available_bytes:
            advice = "Use" if plan.is_separable else "Lower training.batch_size, or use"
            raise CodedError(
                f"training needs about {required_bytes >> 20} MiB, and {int(available_bytes) >> 20} MiB "
                f"are free. {advice} a smaller model.",
                ReasonCode.OUT_OF_MEMORY,
            )
        return plan

    def _create_trainer(self) -> Trainer:
        """Create the trainer. Raise CodedError if it does not support the algorithm or DP-SGD."""
        self.head_plan = self._fit_plan_to_memory(0)
        if self.head_plan.max_micro_batch_size:
            log.info("Memory is short, so micro-batches have %d examples.", self.head_plan.micro_batch_size)
        trainer = make_trainer(self.head_plan, self.device_config.trainer, self.device_config.threads)
        uses_dp_sgd = self.privacy_pipeline.uses_dp_sgd
        if (self.algorithm.corrects or uses_dp_sgd) and not trainer.exposes_gradients:
            method_name = "DP-SGD" if uses_dp_sgd else self.job_config.algorithm
            raise CodedError(
                f"{method_name} changes every step, and this trainer takes its own steps. "
                "Use a torch module as the trainer, or none.",
                ReasonCode.TRAINER_INCOMPATIBLE,
            )
        if uses_dp_sgd and isinstance(trainer, StepTrainer):
            with classify_errors(ReasonCode.TRAINER_INCOMPATIBLE, "The trainer"):
                check_private_trainer(trainer)
        return trainer


def _find_algorithm_class(name: str, custom_class: type[FedAvg] | None) -> type[FedAvg]:
    """Return `custom_class` or the built-in class whose name is `name`. Raise CodedError if none is."""
    for algorithm_class in (custom_class, *ALGORITHMS.values()):
        if algorithm_class and algorithm_class.__name__ == name:
            return algorithm_class
    raise CodedError(
        f"the job's algorithm is not built in. Start with --algorithm FILE.py:{sanitize_text(name)}.",
        ReasonCode.ALGORITHM_MISSING,
    )
