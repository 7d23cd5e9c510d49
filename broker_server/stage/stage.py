"""A stage: one task for some devices, and the validation of their responses.

A round is a "train" stage, followed by an "evaluate" stage if devices have a holdout set. A job that
standardizes its data begins with a "statistics" stage, and every job ends with a "deliver" stage. Under
secure aggregation, each stage that sums responses is followed by one stage for each protocol phase.
`fedge describe` has only a "statistics" stage and a "count" stage. Under differential privacy, the
statistics take up to four stages.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from broker_server.stage.journal import JournalEntry
from broker_server.stage.model_history import ModelHistory
from fedge import _core, data, evaluation
from fedge.model.plan import Plan
from fedge.privacy.measurement import mechanism
from fedge.privacy.secure_aggregation.cohort import PUBLIC_KEYS_BYTES
from fedge.protocol import envelope
from fedge.protocol.fields import shorten_digest
from fedge.protocol.messages import (
    Blob,
    BlobName,
    ModelDelta,
    PrivacyParameters,
    TaskInputs,
    TaskKind,
    TaskResult,
)
from fedge.protocol.sum_encoding import unpack_sums
from fedge.protocol.task_encoding import compute_inputs_id
from fedge.protocol.update_report import MAX_EXAMPLES

# Upper bounds on the parts of an update.
_HEADER_BYTES = 16_384
_TENSOR_HEADER_BYTES = 256
_VALUE_BYTES = 8


class ValidatedUpdate(NamedTuple):
    """An update that is ready to be journaled."""

    entry: JournalEntry
    payload: memoryview  # The encoded values.
    blob: bytes  # The complete upload, including its metadata.
    decoded: _core.DecodedTensors | None


@dataclass(frozen=True)
class Stage:
    """An immutable description of a stage, with all that a collector needs to serve it."""

    run_id: bytes
    number: int
    kind: TaskKind
    round: int
    oldest_stage: int  # The earliest stage whose updates are still accepted.
    plan: Plan
    blobs: dict[BlobName, tuple[Blob, bytes]]
    model_history: ModelHistory | None
    codecs: tuple[str, ...]  # The codecs that the job's aggregation rule can read.
    # The remaining fields are for secure aggregation. The first holds each device's input to the phase.
    phase_payloads: dict[str, bytes] = field(default_factory=dict)
    secure: bool = False
    # The size of each device's response in bytes. A device that is not listed responds with public keys.
    response_sizes: dict[str, int] = field(default_factory=dict)
    tolerance_percent: int = 0  # See `Task.tolerance_percent`.
    # In an evaluation: the devices whose training task from an earlier stage counts in the next one.
    late_devices: frozenset[str] = frozenset()
    # Those with a task from an earlier round. If there are any, no other may offer an earlier result.
    carried_devices: frozenset[str] = frozenset()
    scaled_label_count: int = 0  # The label columns whose statistics follow those of the features.
    count_size: int = 0  # The number of values in the result of a "count" task.
    noisy_value_count: int = 0  # Set if the result has the blocks that the "query" blob selects.
    privacy: PrivacyParameters | None = None  # See `Task.privacy`.

    @property
    def value_count(self) -> int:
        """The number of values in a device's result."""
        if self.noisy_value_count:
            return self.noisy_value_count
        if self.kind == "statistics":
            return data.get_statistics_size(self.plan.input_shape, self.scaled_label_count)
        if self.kind == "evaluate":
            return evaluation.get_sums_size(self.plan)
        return self.count_size if self.kind == "count" else self.plan.layout.size

    @cached_property
    def blob_descriptors(self) -> dict[BlobName, Blob]:
        """The digest and size of each blob, as a task lists them."""
        return {name: descriptor for name, (descriptor, _) in self.blobs.items()}

    @cached_property
    def job_id(self) -> bytes:
        """The short digest of the job's blob, which a prepared device reports."""
        return shorten_digest(self.blob_descriptors["job"].digest)

    @cached_property
    def inputs_id(self) -> bytes:
        """The identifier that replaces `run_id` and `blob_descriptors` for a device that has them."""
        return compute_inputs_id(TaskInputs(self.run_id, self.blob_descriptors))

    @cached_property
    def max_update_bytes(self) -> int:
        """The size limit of an update, which allows for float64 values and for headers."""
        if self.secure:
            return max(self.response_sizes.values(), default=PUBLIC_KEYS_BYTES) + _HEADER_BYTES
        return _VALUE_BYTES * self.value_count + _TENSOR_HEADER_BYTES * len(self.plan.tensors) + _HEADER_BYTES

    def get_delta(self, model_id: bytes) -> tuple[ModelDelta, bytes]:
        """Return the descriptor and the blob that update a device whose model is `model_id`."""
        assert self.model_history
        return self.model_history.get_delta(self._model_digests_by_id.get(model_id, b""))

    @cached_property
    def _model_digests_by_id(self) -> dict[bytes, bytes]:
        assert self.model_history
        digests = [entry.base_digest for entry in self.model_history.deltas]
        return {shorten_digest(digest): digest for digest in (*digests, self.model_history.digest)}

    def find_blob(self, digest: bytes, model_id: bytes) -> bytes | None:
        """Return the blob with `digest` for a device that has the model `model_id`, or None if unknown."""
        blobs = {descriptor.digest: content for descriptor, content in self.blobs.values()}
        if digest in blobs or not self.model_history:
            return blobs.get(digest)
        delta, content = self.get_delta(model_id)
        return content if delta.blob and delta.blob.digest == digest else None

    def validate_update(self, device: str, digest: bytes, stage_number: int, blob: bytes) -> ValidatedUpdate:
        """Parse the update `blob` that `device` offered for `stage_number`.

        Raise ValueError, with the reason for the refusal, if the update is invalid or reports a failure.
        """
        result = envelope.parse_message(blob, TaskResult)
        if result.failure:
            raise ValueError(result.failure.description)
        if (result.run_id, result.stage) != (self.run_id, stage_number):
            raise ValueError("it was made for another round than it was offered for")
        if not 0 < result.example_count < 2**63:
            raise ValueError(f"it counts {result.example_count} examples, and needs a count above zero")
        if not all(map(math.isfinite, result.scalars.values())):
            raise ValueError("it reports NaN or infinity")
        norms = 0.0, 0.0
        decoded = None
        if self.secure:
            expected_size = self.response_sizes.get(device, PUBLIC_KEYS_BYTES)
            if len(result.payload) != expected_size:
                raise ValueError(
                    f"it is not the {expected_size} bytes that this phase of secure aggregation takes"
                )
        elif self.kind == "train":
            codec, tensor_norms, decoded = _core.validate_payload(result.payload, self.plan.layout.shapes)
            if codec not in self.codecs:
                raise ValueError(f"the job's rule can't read the {codec} codec")
            norms = self._combine_norms(tensor_norms)
        else:
            self._validate_sums(result.payload)
        entry = JournalEntry(device, digest, stage_number, result.example_count, *norms, result.scalars)
        return ValidatedUpdate(entry, result.payload, blob, decoded)

    def _combine_norms(self, norms: list[float]) -> tuple[float, float]:
        """Return the norms of an update's parameters and of its buffers, from the `norms` of its tensors."""
        first_buffer_index = self.plan.layout.buffer_flags.count(False)
        if first_buffer_index == len(norms):
            return math.hypot(*norms), 0.0
        buffers = zip(norms[first_buffer_index:], self.plan.layout.tensors[first_buffer_index:], strict=True)
        # BatchNorm's batch counter grows with the number of examples, and says nothing about their scale.
        buffer_norms = [
            norm / MAX_EXAMPLES if tensor.name.endswith("num_batches_tracked") else norm
            for norm, tensor in buffers
        ]
        return math.hypot(*norms[:first_buffer_index]), math.hypot(*buffer_norms)

    def _validate_sums(self, payload: memoryview) -> None:
        """Raise ValueError unless some data set could have produced the sums in `payload`."""
        sums = unpack_sums(payload, self.value_count)
        if self.noisy_value_count:
            is_plausible = mechanism.are_sums_plausible(sums)
        elif self.kind == "evaluate":
            is_plausible = evaluation.are_sums_plausible(self.plan, sums)
        elif self.kind == "count":
            is_plausible = sums[0] == 1 and bool(((sums >= 0) & (sums < 2**53)).all())
        else:
            is_plausible = data.are_statistics_plausible(sums)
        if not is_plausible:
            raise ValueError("no data could have given its sums")
