"""Runs a user's compiled metric: one graph on each batch, and another on the totals of their results."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge.metrics.fixed_point import WORD_COUNT, decode_reals, encode_reals
from fedge.metrics.group import MetricSums, ScoredBatch
from fedge.model.graph import Graph
from fedge.model.metric_spec import EXAMPLE_COUNT_PORT, LENGTH_PORT, CustomMetric
from fedge.model.onnx_session import open_session, wrap_runtime_errors


class CustomMetricGroup:
    """The sums of one `CustomMetric`, whose function receives targets and predictions in their own units."""

    needs_outputs = True

    def __init__(self, key: str, metric: CustomMetric, prediction_index: int | None) -> None:
        self._key = key
        self._metric = metric
        self._prediction_index = prediction_index
        self._sizes = [math.prod(map(int, port.shape)) for port in metric.sums_graph.outputs]
        self.size = sum(self._sizes) * WORD_COUNT

    def compute_sums(self, batch: ScoredBatch) -> MetricSums:
        graph = self._metric.sums_graph
        feed = batch.ports | {f"output{index}": output for index, output in enumerate(batch.outputs)}
        example_count = batch.example_count
        if batch.target_scaling and self._prediction_index is not None:
            mean, scale = batch.target_scaling
            for name in batch.target_port, f"output{self._prediction_index}":
                feed[name] = (feed[name].reshape(example_count, -1) * scale + mean).reshape(feed[name].shape)
        lengths = [
            feed[port.name].shape[port.shape.index("length")]
            for port in graph.inputs
            if "length" in port.shape
        ]
        feed |= {EXAMPLE_COUNT_PORT: np.array([example_count]), LENGTH_PORT: np.array(lengths[:1])}
        sums = [
            result.ravel().astype(np.float64) * (example_count if port.name in self._metric.mean_names else 1)
            for port, result in zip(graph.outputs, _run_session(self._sums_session, graph, feed), strict=True)
        ]
        return encode_reals(np.concatenate(sums)).ravel()

    def compute_metrics(self, sums: MetricSums, example_count: float) -> dict[str, Any]:
        totals = decode_reals(sums.reshape(-1, WORD_COUNT))
        if np.isnan(totals).any():
            return {self._key: np.nan}
        feed = {EXAMPLE_COUNT_PORT: np.array([example_count])}
        parts = np.split(totals, np.cumsum(self._sizes)[:-1])
        for port, values in zip(self._metric.sums_graph.outputs, parts, strict=True):
            feed[port.name] = values / example_count if port.name in self._metric.mean_names else values
        (result,) = _run_session(self._result_session, self._metric.result_graph, feed)
        return {self._key: result.item()}

    def are_sums_plausible(self, sums: MetricSums, example_count: float, label_count: float) -> bool:
        return bool((sums[WORD_COUNT - 1 :: WORD_COUNT] >= 0).all())

    @cached_property
    def _sums_session(self) -> Any:
        return open_session(self._metric.sums_graph, self._metric.constants, 1, "heap")

    @cached_property
    def _result_session(self) -> Any:
        return open_session(self._metric.result_graph, self._metric.constants, 1, "heap")


def _run_session(session: Any, graph: Graph, feed: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
    """Run the `session` of `graph` on those entries of `feed` that it takes, in its dtypes and ranks."""
    with wrap_runtime_errors():
        inputs = {}
        for port in graph.inputs:
            values = feed[port.name].astype(port.dtype, copy=False)
            if values.ndim != len(port.shape):  # A total is flat, and squeeze() drops a batch axis of 1.
                values = values.reshape([size if isinstance(size, int) else -1 for size in port.shape])
            inputs[port.name] = values
        return list(session.run(None, inputs))
