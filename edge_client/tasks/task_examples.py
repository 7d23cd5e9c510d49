"""The examples that one task trains on and scores, each prepared on first use."""

from collections.abc import Mapping
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_client.tasks.job_context import JobContext
from edge_client.tasks.local_dataset import LocalDataset
from fedge.data.lazy_array import concatenate_arrays
from fedge.data.model_inputs import Batch
from fedge.data.units import group_rows
from fedge.model.onnx_export import Preprocessing
from fedge.storage import unpack_arrays


class TaskExamples:
    """The examples of `dataset`, with the preprocessing and the shared examples in a task's `blobs`."""

    def __init__(self, job_context: JobContext, dataset: LocalDataset, blobs: Mapping[str, bytes]) -> None:
        self._job_context = job_context
        self._dataset = dataset
        self._blobs = blobs

    @property
    def local(self) -> Batch:
        """The device's training examples, which exclude the holdout set."""
        return self._local_batches[0]

    @property
    def training(self) -> Batch | None:
        """The trainer's local and shared examples, or None if it loads its own."""
        return self._head_batches[0] if self._job_context.trainer.needs_data else None

    @cached_property
    def scored(self) -> Batch:
        """The holdout examples, or all examples if `fedge evaluate` runs a job that has no holdout set."""
        _, holdout_batch = self._head_batches
        if self._job_context.job_config.holdout:
            return holdout_batch
        return self._job_context.extractor.wrap_examples(self.local)

    @cached_property
    def unit_rows(self) -> list[NDArray[np.intp]] | None:
        """The rows of each unit that DP-SGD samples under data.unit. A shared example is a unit."""
        row_count = len(self._combined_batch.x)
        units, _ = self._dataset.get_units()
        if units is None or not self._job_context.privacy_pipeline.uses_dp_sgd:
            return None
        return [*group_rows(units), *np.arange(len(units), row_count)[:, None]]

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        """The run's preprocessing, if it has any."""
        blob = self._blobs.get("preprocessing")
        return msgspec.json.decode(blob, type=Preprocessing) if blob else None

    def count_examples(self) -> tuple[int, int]:
        """Return the numbers of local and of shared examples. The first counts the units if there are any."""
        local_count = len(self.local.x)
        shared_count = len(self._combined_batch.x) - local_count
        return len(self.unit_rows) - shared_count if self.unit_rows else local_count, shared_count

    @cached_property
    def _head_batches(self) -> tuple[Batch, Batch]:
        """The combined examples and the holdout examples, after the plan's frozen prefix."""
        extractor = self._job_context.extractor
        training_batch, holdout_batch = map(
            extractor.wrap_examples, (self._combined_batch, self._local_batches[1])
        )
        extractor.discard_other_features(training_batch, holdout_batch)
        return training_batch, holdout_batch

    @cached_property
    def _combined_batch(self) -> Batch:
        """The local training examples, followed by the job's shared examples."""
        local = self.local
        if "shared" not in self._blobs or not len(local.x):
            return local
        shared = unpack_arrays(self._blobs["shared"])
        plan = self._job_context.plan
        x, y = plan.convert_examples(shared["x"], shared.get("y"), "The job's shared data")
        labels = None if y is None or local.y is None else np.concatenate([local.y, y])
        return Batch(concatenate_arrays([local.x, x]), labels)

    @cached_property
    def _local_batches(self) -> tuple[Batch, Batch]:
        """The training examples and the holdout examples."""
        return self._dataset.read_batches(self.preprocessing)
