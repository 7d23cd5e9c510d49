"""The arithmetic on payloads: weighted sums and robust rules, computed on this machine."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from broker_server.stage.journal import StoredPayload
from fedge import _core, aggregate, codecs
from fedge.algorithms.fedavg import Float64Array
from fedge.model.layout import MIN_LARGE_MODEL_SIZE, Layout, Vector
from fedge.model.pages import release_free_memory
from fedge.settings import Aggregation
from fedge.storage import release_mapped_pages

_MAX_MAPPED_BYTES = 16 * 2**20  # A sum keeps about this much of the journal resident.


class RobustResult(NamedTuple):
    """The result of a robust rule, with the indices of the updates that it clipped or excluded."""

    result: Vector
    clipped: list[int]
    left_out: list[int]


class LocalAggregator:
    """Aggregates payloads in the server's process. A cluster substitutes a subclass."""

    def compute_weighted_sum(self, payloads: Sequence[StoredPayload], weights: Float64Array) -> Float64Array:
        """Return the sum of `payloads`, each multiplied by its element of `weights`, as a flat vector."""
        decoded = [payload.decoded for payload in payloads]
        return sum_payloads([payload.data for payload in payloads], weights, decoded)

    def apply_robust_rule(
        self, payloads: Sequence[StoredPayload], layout: Layout, settings: Aggregation
    ) -> RobustResult:
        """Apply the rule in `settings` to `payloads`, whose tensors follow `layout`."""
        result, clipped, left_out = run_rule([payload.data for payload in payloads], settings)
        return RobustResult(layout.join(cast(list[Vector], result)), clipped, left_out)


def sum_payloads(
    payloads: Sequence[memoryview],
    weights: Float64Array,
    decoded: Sequence[_core.DecodedTensors | None] | None = None,
) -> Float64Array:
    """Return the weighted sum of the validated `payloads` in float64, without decoding them into arrays."""
    value_count = _core.count_payload_values(payloads[0])
    if value_count >= MIN_LARGE_MODEL_SIZE:
        release_free_memory()  # Assembling the uploads has freed buffers of their size.
    sums = np.zeros(value_count)
    decoded = decoded or [None] * len(payloads)
    group_size = max(_MAX_MAPPED_BYTES // max(map(len, payloads)), 1)
    for start in range(0, len(payloads), group_size):
        group = slice(start, start + group_size)
        _core.add_payloads(sums, payloads[group], weights[group].tolist(), decoded[group])
        release_mapped_pages(payloads[group])
    return sums


def run_rule(updates: aggregate.Updates, settings: Aggregation) -> aggregate.RuleResult:
    """Apply the built-in rule in `settings`, with its clipping and mixing steps, to `updates`."""
    clip: aggregate.Clip = "auto" if settings.clip is True else settings.clip or None
    mix = settings.f if settings.mix else None
    return aggregate.apply(settings.rule, updates, f=settings.f, clip=clip, mix=mix)


def scale_parameters(payload: StoredPayload, factor: float, layout: Layout) -> StoredPayload:
    """Return an in-memory copy of `payload`, at eight bits a value, with its parameters times `factor`."""
    (values,) = decode_to_rows([payload.data], layout)
    values[: layout.parameters] *= factor
    encoded = codecs.encode(layout.split(values), "int8", 0, exact=layout.buffer_indices)
    return StoredPayload(memoryview(encoded), payload.location)


def decode_to_rows(payloads: Sequence[memoryview], layout: Layout) -> Vector:
    """Decode `payloads` into a float32 matrix with one row for each."""
    rows = np.empty((len(payloads), layout.size), np.float32)
    for row, payload in zip(rows, payloads, strict=True):
        _core.decode_into(payload, row)
    return rows
