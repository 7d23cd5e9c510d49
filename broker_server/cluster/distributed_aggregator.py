"""Aggregation on a cluster's workers, which read the payloads from the shared run directory.

A weighted sum is partitioned by device. A robust rule is partitioned by coordinate range, and each range is
passed to the same kernel as on a single machine. If the rule compares whole updates, a *sketch* is appended
to each range: one point per update, with the norms and pairwise distances of the whole updates, scaled to
dominate the range's own values. Every range therefore clips, mixes and selects the same updates.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.delayed import delayed
from distributed import wait
from msgspec.structs import replace

from broker_server.aggregation.aggregator import (
    LocalAggregator,
    RobustResult,
    decode_to_rows,
    run_rule,
    sum_payloads,
)
from broker_server.stage import journal
from broker_server.stage.journal import StoredPayload
from fedge.algorithms.fedavg import Float64Array
from fedge.model.layout import Layout, Vector
from fedge.settings import Aggregation
from fedge.storage import DirectoryDisk

MAX_VALUES_PER_TASK = 2**25
FAILURE_POLL_INTERVAL_SECONDS = 0.5
# With this scale squared, a range's own contribution to a squared distance is below float64 precision.
SKETCH_SCALE = 2.0**40


class DistributedAggregator(LocalAggregator):
    """Aggregates on the workers that `get_workers` returns, and falls back to this process on failure."""

    def __init__(self, client: Any, run_directory: Path, get_workers: Callable[[], list[str]]) -> None:
        self._client = client
        self._run_directory = run_directory
        self._get_workers = get_workers

    def compute_weighted_sum(self, payloads: Sequence[StoredPayload], weights: Float64Array) -> Float64Array:
        """Return the sum of `payloads` times `weights`, from one partial sum per worker."""
        workers = self._get_workers()
        if workers and payloads:
            tasks = [
                delayed(_sum_batch)(_PayloadBatch(self._run_directory, payloads[rows]), weights[rows])
                for rows in _split_range(len(payloads), len(workers))
            ]
            if partial_sums := self._run_tasks(tasks, workers):
                return cast(Float64Array, sum(partial_sums))
        return super().compute_weighted_sum(payloads, weights)

    def apply_robust_rule(
        self, payloads: Sequence[StoredPayload], layout: Layout, settings: Aggregation
    ) -> RobustResult:
        """Apply the rule in `settings` to `payloads`, with one task per coordinate range of `layout`."""
        workers = self._get_workers()
        if workers and payloads:
            blocks = self._build_column_blocks(payloads, layout, len(workers))
            is_coordinate_wise = settings.rule in ("median", "trimmed_mean")
            needs_sketch = settings.clip or settings.mix or not is_coordinate_wise
            sketch = _build_sketch_task(blocks) if needs_sketch else None
            tasks = [delayed(_apply_rule_to_block)(block, sketch, settings) for block in blocks]
            if block_results := self._run_tasks(tasks, workers):
                aggregate = np.concatenate([block_result.result for block_result in block_results])
                return RobustResult(aggregate, *block_results[0][1:])  # The other fields agree across blocks.
        return super().apply_robust_rule(payloads, layout, settings)

    def _build_column_blocks(
        self, payloads: Sequence[StoredPayload], layout: Layout, worker_count: int
    ) -> Any:
        """Return delayed blocks of the decoded update matrix, each with all rows and one coordinate range."""
        block_count = max(math.ceil(len(payloads) * layout.size / MAX_VALUES_PER_TASK), worker_count)
        row_blocks = []
        for rows in _split_range(len(payloads), block_count):
            task = delayed(_decode_batch)(_PayloadBatch(self._run_directory, payloads[rows]), layout)
            shape = len(payloads[rows]), layout.size
            row_blocks.append(da.from_delayed(task, shape, np.float32))  # type: ignore[no-untyped-call]
        matrix = da.concatenate(row_blocks)  # type: ignore[no-untyped-call]
        matrix = matrix.rechunk((-1, math.ceil(layout.size / block_count)), method="tasks")
        return matrix.to_delayed(optimize_graph=False).ravel()

    def _run_tasks(self, tasks: list[Any], workers: list[str]) -> list[Any]:
        """Return the results of `tasks`, or an empty list if one fails or any of `workers` is lost."""
        futures = self._client.compute(tasks, workers=workers)
        while self._get_workers() == workers:
            with suppress(TimeoutError):
                wait(futures, FAILURE_POLL_INTERVAL_SECONDS)  # type: ignore[no-untyped-call]
                if all(future.status == "finished" for future in futures):
                    return list(self._client.gather(futures))
                break
        self._client.cancel(futures)
        return []


class _PayloadBatch:
    """The locations of some payloads. Dask would traverse a bare list in search of tasks."""

    def __init__(self, run_directory: Path, payloads: Sequence[StoredPayload]) -> None:
        self._run_directory = run_directory
        self._locations = [payload.location for payload in payloads]

    def read_payloads(self) -> list[memoryview]:
        return journal.read_payloads(DirectoryDisk(self._run_directory), self._locations)


def _split_range(length: int, max_slice_count: int) -> list[slice]:
    slice_length = math.ceil(length / max_slice_count)
    return [slice(start, start + slice_length) for start in range(0, length, slice_length)]


def _sum_batch(batch: _PayloadBatch, weights: Float64Array) -> Float64Array:
    return sum_payloads(batch.read_payloads(), weights)


def _decode_batch(batch: _PayloadBatch, layout: Layout) -> Vector:
    return decode_to_rows(batch.read_payloads(), layout)


def _build_sketch_task(blocks: Any) -> Any:
    """Return the delayed sketch of the updates whose coordinate ranges are `blocks`."""
    gram_matrix = delayed(_compute_gram_matrix)(blocks[0])
    for block in blocks[1:]:  # The additions are chained so that no worker holds every block's matrix.
        gram_matrix += delayed(_compute_gram_matrix)(block)
    return delayed(_compute_sketch)(gram_matrix)


def _compute_gram_matrix(block: Vector) -> Float64Array:
    rows = block.astype(float)
    return cast(Float64Array, rows @ rows.T)


def _compute_sketch(gram_matrix: Float64Array) -> Float64Array:
    """Return points whose inner products are `gram_matrix`, multiplied by `SKETCH_SCALE`.

    The matrix is normalized before it is factored, so that a huge update does not reduce others' precision.
    """
    norms = np.sqrt(gram_matrix.diagonal())
    divisors = np.where(norms > 0, norms, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix / np.outer(divisors, divisors))
    return cast(Float64Array, eigenvectors * np.sqrt(eigenvalues.clip(0)) * (SKETCH_SCALE * norms[:, None]))


def _apply_rule_to_block(block: Vector, sketch: Float64Array | None, settings: Aggregation) -> RobustResult:
    """Apply the rule to the rows of `block`, each extended by its point in `sketch` if there is one."""
    block = np.ascontiguousarray(block)
    if not isinstance(settings.clip, bool) and settings.clip:
        settings = replace(settings, clip=SKETCH_SCALE * settings.clip)
    updates: list[list[Any]]
    if sketch is None:
        updates = [[row] for row in block]
    else:
        updates = [[row, point] for row, point in zip(block, sketch, strict=True)]
    outcome = run_rule(updates, settings)
    return RobustResult(cast(list[Vector], outcome.result)[0], outcome.clipped, outcome.left_out)
