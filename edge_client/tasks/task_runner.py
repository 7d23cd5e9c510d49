"""Runs one task: training, measurement or export, on the device's examples and the published model."""

import logging
import math
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import ClassVar, cast

import msgspec
import numpy as np

from edge_client.failures import CodedError, classify_errors, get_reason_code
from edge_client.privacy.budget_accounting import BudgetExhaustedError
from edge_client.privacy.update_steps import UpdateDraft
from edge_client.private_training.dp_sgd import train_privately
from edge_client.protocol.state_store import OutboxEntry
from edge_client.protocol.work_items import PreparationResult, WorkItem, build_failure, build_result
from edge_client.tasks import bounded_sums
from edge_client.tasks.in_place_encoding import InPlaceEncoder
from edge_client.tasks.job_context import JobContext
from edge_client.tasks.local_dataset import LocalDataset
from edge_client.tasks.task_examples import TaskExamples
from edge_client.tasks.update_encoding import UpdateEncoder
from edge_client.trainers.base import StepTrainer
from edge_client.training.loop import train_model
from fedge import _core, evaluation, plugins
from fedge.algorithms import FedBN
from fedge.algorithms.fedavg import Correction, Local, LocalTrainingResult
from fedge.data.model_inputs import Batch
from fedge.errors import FedgeError
from fedge.model.layout import MIN_LARGE_MODEL_SIZE, Vector
from fedge.model.pages import release_free_memory
from fedge.privacy.measurement.mechanism import Query
from fedge.privacy.noise import DpSgdSchedule
from fedge.protocol.reasons import ReasonCode
from fedge.protocol.update_report import (
    Health,
)
from fedge.seeds import derive_seed
from fedge.settings import Training
from fedge.storage import release_mapped_pages, unpack_arrays

log = logging.getLogger(__name__)


class TaskCancelled(BaseException):
    """Aborts a task. It is a BaseException so that a user's algorithm or trainer does not catch it."""


class TaskRunner:
    """The computations of one work item. The job's privacy pipeline decides which of them are sent.

    The simulator's attacks override the class attributes, `build_algorithm_context` and `encode_update`.
    """

    examples_class: ClassVar[type[TaskExamples]] = TaskExamples
    may_train_in_place: ClassVar[bool] = True  # If so, an update is valid only until it is encoded.
    _encoder: UpdateEncoder  # It exists during `run_training`.

    def __init__(
        self, job_context: JobContext, dataset: LocalDataset, work: WorkItem, cancel_event: threading.Event
    ) -> None:
        self.job_context = job_context
        self.work = work
        self.tensor_sizes = job_context.tensor_sizes
        self.reported_example_count = 0  # Reported by a trainer that loads its own data.
        self.dp_sgd_schedule: DpSgdSchedule | None = None  # Set once the budget is charged, for one use.
        self.seed_salt = ""  # Changes the seeds of a round that is trained again.
        self.dataset = dataset
        self.examples = self.examples_class(job_context, dataset, work.blobs)
        self._cancel_event = cancel_event
        self._training_loss = 0.0
        self._is_in_place = False

    @property
    def report_scalars(self) -> dict[str, float]:
        """The scalars of fedge.protocol.update_report."""
        return self._encoder.report_scalars

    def run_training(self) -> OutboxEntry | PreparationResult:
        """Apply the pipeline's steps, and return the update or a failure.

        Return a PreparationResult instead if the privacy budget does not allow another round.
        """
        job_context = self.job_context
        task = self.work.task
        draft = UpdateDraft(self, job_context.algorithm)
        self._is_in_place = self.may_train_in_place and job_context.trains_in_place
        encoder_class = InPlaceEncoder if self._is_in_place else UpdateEncoder
        self._encoder = encoder_class(job_context, self.work, self.examples, self._derive_seed)
        try:
            with plugins.wrap_user_errors("The train task"):
                for apply_step in job_context.privacy_pipeline.update_steps:
                    apply_step(draft)
                files = draft.budget_files | draft.secure_sum_files
                return build_result(
                    task, draft.payload, draft.example_count, draft.scalars, draft.algorithm_state, files
                )
        except BudgetExhaustedError as error:
            log.info("Round %d is declined: %s.", task.round, error)
            return PreparationResult(
                job_context.tensor_sizes, 1, ReasonCode.PRIVACY_BUDGET_SPENT, retry_interval_seconds=math.inf
            )
        except FedgeError as error:
            # A failure can depend on DP-SGD's output, so the round stays charged.
            return self._build_failure(error, draft.budget_files)
        finally:
            del self._encoder  # It refers to this runner, and the cycle would keep its vectors.
            self._is_in_place = False
            job_context.discard_trainer_vectors()

    def run_measurement(self) -> OutboxEntry | PreparationResult:
        """Return the result of a statistics or evaluation task, or a failure."""
        try:
            with plugins.wrap_user_errors(f"The {self.work.task.kind} task"):
                return self.job_context.privacy_pipeline.run_measurement(self)
        except FedgeError as error:
            return self._build_failure(error, {})

    def export_model(self) -> bytes:
        """Return this device's final model as ONNX, or no bytes if the plan has no inference graph."""
        try:
            weights = self.get_personal_weights()
        except FedgeError as error:
            log.warning("The model is not fine-tuned: %s", error)
            weights = self.job_context.algorithm.personal(self.build_algorithm_context())
        self.job_context.release_trainer()  # Otherwise the export would need more memory than training.
        plan = self.job_context.plan
        preprocessing = self.examples.preprocessing
        is_personal = self.job_context.job_config.training.fine_tune_epochs or isinstance(
            self.job_context.algorithm, FedBN
        )
        if preprocessing and is_personal:  # The run's guarantee does not cover this device's own training.
            preprocessing = msgspec.structs.replace(preprocessing, privacy="")
        if not plan.inference_graph:
            return b""
        # A custom algorithm may return an array that it keeps.
        is_disposable = self.job_context.algorithm.is_builtin
        return plan.export_onnx(weights, preprocessing, discards_weights=is_disposable)

    def count_local_examples(self) -> int:
        """Return the number of training examples in the device's data."""
        return len(self.examples.local.x)

    def count_examples(self) -> tuple[int, int]:
        """Return the numbers of local and of server-provided examples that the trainer uses.

        Under DP-SGD with data.unit, the first is the number of units.
        """
        if not self.job_context.trainer.needs_data:
            return self.reported_example_count, 0
        return self.examples.count_examples()

    def start_from_residual(self, context: Local) -> None:
        """Add any residual and warm start to `context.model`."""
        self._encoder.start_from_residual(context)

    def train_update(self, context: Local) -> Vector:
        """Run the algorithm's local training, and return its update."""
        return self._encoder.train_update(context)

    def check_health(self, context: Local, update: Vector) -> Health:
        """Measure `update` on the device's examples, and add the result to `report_scalars`."""
        return self._encoder.check_health(context, update, self._training_loss)

    def encode_update(self, update: Vector) -> bytes:
        """Return the payload of `update`."""
        return self._encoder.encode_update(update)

    def decode_update(self, payload: bytes) -> Vector:
        """Return the flat update that the server decodes from `payload`."""
        update = np.empty(self.job_context.plan.layout.size, np.float32)
        _core.decode_into(payload, update)
        return update

    def compute_sums(self) -> evaluation.MetricSums:
        """Return the feature statistics or the holdout metric sums. Raise CodedError if not finite."""
        if self.work.task.kind == "statistics":
            sums = self.dataset.compute_statistics()
        else:
            weights = self.get_personal_weights()
            sums = evaluation.compute_metric_sums(
                self.job_context.head_plan,
                weights,
                *self.examples.scored,
                preprocessing=self.examples.preprocessing,
            )
        if not np.isfinite(sums).all():
            raise CodedError.from_code(ReasonCode.SUMS_NOT_FINITE)
        return sums

    def compute_bounded_sums(self, query: Query) -> tuple[evaluation.MetricSums, int]:
        """Return the blocks of statistics or scores that `query` selects, and their number."""
        context = self.job_context
        job_config = context.job_config
        if self.work.task.kind == "statistics":
            examples = self.dataset.read_training_examples()
            return bounded_sums.sum_features(examples, context.plan, job_config, query), len(query.columns)
        weights = context.algorithm.personal(self.build_algorithm_context())
        if job_config.privacy.unit == "device":  # Fine-tuning lets one example affect every other's score.
            with suppress(FedgeError):
                weights = self.get_personal_weights()
        scored_examples = self.examples.scored
        data_units = self.dataset.get_units()[bool(job_config.holdout)]
        units = bounded_sums.assign_units(job_config.privacy, data_units, len(scored_examples.x))
        return bounded_sums.sum_scores(
            context.head_plan, weights, scored_examples, units, self.examples.preprocessing, query
        )

    def build_algorithm_context(self) -> Local:
        """Return the argument for the algorithm's device-side methods."""
        assert self.work.model
        layout = self.job_context.plan.layout
        training = self.job_context.job_config.get_round_training(self.work.task.round)
        state = unpack_arrays(self.work.algorithm_state)
        if layout.size >= MIN_LARGE_MODEL_SIZE:
            release_mapped_pages([self.work.algorithm_state])
            release_free_memory()  # The last download and the state have left their buffers in the heap.
        if self._is_in_place:
            weights = cast(StepTrainer, self.job_context.trainer).weights
            self.work.model.write_weights(weights)
        else:
            weights = self.work.model.weights()
        model, broadcast = np.split(weights, [layout.size])
        if self.job_context.privacy_pipeline.uses_dp_sgd:
            train = partial(self._train_with_dp_sgd, training)
            return Local(layout, training, model, broadcast, state, train, _deny_loss_access)
        train = partial(self._train_model, training, np.random.default_rng(self._derive_seed("training")))
        return Local(layout, training, model, broadcast, state, train, self._compute_loss)

    def get_personal_weights(self) -> Vector:
        """Return the weights that this device evaluates and exports, after any fine-tuning."""
        context = self.build_algorithm_context()
        weights = self.job_context.algorithm.personal(context)
        if not context.training.fine_tune_epochs:
            return weights
        training = msgspec.structs.replace(context.training, epochs=context.training.fine_tune_epochs)
        rng = np.random.default_rng(self._derive_seed("training"))
        tuned_weights = self._train_model(training, rng, weights, None).weights
        if not np.isfinite(tuned_weights).all():
            raise CodedError.from_code(ReasonCode.FINE_TUNING_DIVERGED)
        return tuned_weights

    def _build_failure(self, error: FedgeError, files: Mapping[str, bytes]) -> OutboxEntry:
        """Log `error`, and return a result that carries only its reason code."""
        log.warning("Round %d failed: %s", self.work.task.round, error)
        self.work.error_messages.append(str(error))
        return build_failure(self.work.task, get_reason_code(error, ReasonCode.TASK_FAILED), files)

    def _train_model(
        self, training: Training, rng: np.random.Generator, weights: Vector, correction: Correction | None
    ) -> LocalTrainingResult:
        trainer = self.job_context.trainer
        x, y = self.examples.training or (None, None)
        may_stop = self.job_context.privacy_pipeline.allows_partial_training
        with classify_errors(ReasonCode.TRAINER_FAILED, "The train task"):
            result = train_model(
                trainer,
                weights,
                x,
                y,
                training,
                rng,
                correction,
                self._raise_if_cancelled,
                round_number=self.work.task.round,
                should_stop=self.work.time_limit.should_stop if may_stop else None,
            )
        self.reported_example_count = result.example_count
        self._training_loss = result.loss
        return result

    def _train_with_dp_sgd(
        self, training: Training, weights: Vector, correction: Correction | None
    ) -> LocalTrainingResult:
        """Consume `dp_sgd_schedule`. Raise FedgeError on a second call, which the budget does not cover."""
        schedule = self.dp_sgd_schedule
        self.dp_sgd_schedule = None
        trainer = self.job_context.trainer
        if not schedule:
            raise FedgeError("Under example-level privacy an algorithm may train only once a round.")
        x, y = cast(Batch, self.examples.training)
        with classify_errors(ReasonCode.TRAINER_FAILED, "The train task"):
            return train_privately(
                trainer,
                weights,
                x,
                y,
                training,
                schedule,
                correction,
                self._raise_if_cancelled,
                self.examples.unit_rows,
            )

    def _compute_loss(self, weights: Vector) -> float:
        examples = self.job_context.extractor.wrap_examples(self.examples.local)
        return evaluation.compute_loss(self.job_context.head_plan, weights, *examples)

    def _raise_if_cancelled(self) -> None:
        if self._cancel_event.is_set():
            raise TaskCancelled

    def _derive_seed(self, purpose: str) -> int:
        job_seed = self.job_context.job_config.seed
        return derive_seed(job_seed, self.work.task.round, self.work.device, purpose + self.seed_salt)


def _deny_loss_access(weights: Vector) -> float:
    raise FedgeError("Under example-level privacy an algorithm can't read the device's loss.")
