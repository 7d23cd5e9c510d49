"""Runs a plan's frozen prefix, and presents its cached outputs as the examples of the trainable head."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, cast
from weakref import WeakValueDictionary

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedge import _core
from fedge.data.lazy_array import LazyArray, enable_augmentation
from fedge.data.model_inputs import Batch
from fedge.errors import FedgeError
from fedge.features.cache import DEFAULT_CACHE_BYTES, KEY_BYTES, FeatureCache
from fedge.model.batch import NamedArrays, RowSource, get_port_values
from fedge.model.frozen_prefix import FrozenPrefix
from fedge.model.frozen_weights import PackedTensor
from fedge.model.graph import ConstantTensor, Graph, select_constants
from fedge.model.input_spec import TensorSpec
from fedge.model.kernels.inference import PrefixOptimizer, estimate_added_bytes
from fedge.model.layout import Vector
from fedge.model.onnx_session import open_session, wrap_runtime_errors
from fedge.model.pages import retain_free_memory
from fedge.model.plan import Plan

_SEGMENT_COPY_COUNT = 4  # The additional copies of a segment's weights while its session is being opened.
_MAX_GROUP_BYTES = 10 * 2**20  # The limit on the working memory of a group's examples together.

log = logging.getLogger(__name__)

# The threads of a simulation each have an extractor, and share one cache.
_temporary_caches: WeakValueDictionary[bytes, FeatureCache] = WeakValueDictionary()


def build_head_plan(plan: Plan, prefix: FrozenPrefix) -> Plan:
    """Return the plan whose input is the output of `prefix`. It has the weights and the loss of `plan`."""
    graphs = {
        name: getattr(prefix, name) for name in ("gradient_graph", "evaluation_graph", "inference_graph")
    }
    loss_graphs = [graph for graph in (plan.criterion_graph, plan.whole_set_loss) if graph]
    return msgspec.structs.replace(
        plan,
        **graphs,
        x=TensorSpec((prefix.feature_count,), "float32"),
        named_inputs=msgspec.UNSET,
        example_bytes=prefix.example_bytes,
        constants=select_constants(plan.constants, *graphs.values(), *loss_graphs),
        state_dict_names={},
        frozen_prefix=msgspec.UNSET,
    )


class FeatureExtractor:
    """Computes the features of one example at a time, so they depend on no other example.

    That bounds the memory, makes results independent of the cache's content, and lets DP-SGD use a prefix
    that it does not trust. For a plan without a prefix, `head_plan` and the examples are left unchanged.
    """

    def __init__(
        self,
        plan: Plan,
        threads: int = 1,
        cache_path: Path | None = None,
        max_cache_bytes: int = DEFAULT_CACHE_BYTES,
        hides_errors: bool = False,
    ) -> None:
        """Cache in the file `cache_path`, or in a temporary file.

        With `hides_errors`, an example on which the prefix fails has NaN features, which DP-SGD skips.
        """
        self.head_plan = build_head_plan(plan, plan.frozen_prefix) if plan.frozen_prefix else plan
        self._plan = plan
        self._segments = plan.frozen_prefix.segments if plan.frozen_prefix else ()
        self._threads = threads
        self._cache_path = cache_path
        self._max_cache_bytes = max_cache_bytes
        self._hides_errors = hides_errors
        self._sessions: list[Any] = []

    def wrap_examples(self, examples: Batch) -> Batch:
        """Return `examples` as `head_plan` takes them. The result is valid while `examples` is unchanged."""
        if not self._segments:
            return examples
        if self._hides_errors:  # A prefix that cannot be loaded must fail whichever examples are sampled.
            self._sessions = self._sessions or self._open_sessions()
        return Batch(cast(Any, CachedFeatures(self, examples.x)), examples.y)

    def discard_other_features(self, *batches: Batch) -> None:
        """Erase from the file `cache_path` every example that is not in the wrapped `batches`."""
        if self._segments and self._cache_path:
            self.cache.retain_keys({key for x, _ in batches for key in cast(CachedFeatures, x).list_keys()})
        elif self._cache_path:  # Without a prefix, the keys of an earlier job's records cannot be computed.
            with suppress(OSError):
                self._cache_path.unlink()

    def estimate_memory(self) -> int:
        """Return the bytes that the prefix needs."""
        if not self._plan.frozen_prefix:
            return 0
        segment_bytes = [self._count_weight_bytes(graph) for graph in self._segments]
        temporary_bytes = max(
            _SEGMENT_COPY_COUNT * max(segment_bytes), self._plan.frozen_prefix.working_bytes
        )
        constants = select_constants(self._plan.constants, *self._segments).values()
        return sum(segment_bytes) + sum(map(estimate_added_bytes, constants)) + temporary_bytes

    def release_sessions(self) -> None:
        """Free the prefix's weights. The next example that is not cached loads them again."""
        self._sessions = []

    def compute_features(self, x: RowSource, row: int) -> Vector:
        """Return the features of the example at index `row` of `x`. Raise FedgeError if the prefix fails."""
        return next(self.iterate_features(x, [row]))

    def iterate_features(self, x: RowSource, rows: Sequence[int]) -> Iterator[Vector]:
        """Yield `compute_features` of each of `rows`.

        Each segment runs on a group of examples in turn, while its weights are in the processor's cache.
        """
        working_bytes = cast(FrozenPrefix, self._plan.frozen_prefix).working_bytes
        group_size = max(1, _MAX_GROUP_BYTES // max(1, working_bytes))
        for start in range(0, len(rows), group_size):
            self._sessions = self._sessions or self._open_sessions()
            batches = (self._plan.take_batch(x, None, np.array([row])) for row in rows[start:][:group_size])
            group: list[dict[str, Any] | None] = [get_port_values(inputs) for inputs, _ in batches]
            for index in range(len(self._segments)):
                for position, values in enumerate(group):
                    group[position] = None if values is None else self._run_segment(index, values)
            for values in group:
                yield np.full(self.head_plan.x.shape, np.nan, np.float32) if values is None else values[""]

    def _run_segment(self, index: int, values: dict[str, Any]) -> dict[str, Any] | None:
        """Return the values that later segments read, or the features as "", or None for a hidden error."""
        graph, later_graphs = self._segments[index], self._segments[index + 1 :]
        try:
            with wrap_runtime_errors():
                feed = {port.name: values[port.name] for port in graph.inputs}
                outputs = self._sessions[index].run(None, feed)
                if not later_graphs:
                    return {"": np.asarray(outputs[0], np.float32).reshape(self.head_plan.x.shape)}
        except FedgeError as error:
            if not self._hides_errors:
                raise
            log.warning("Private training skips an example on which the model fails: %s", error)
            return None
        values = values | dict(zip((port.name for port in graph.outputs), outputs, strict=True))
        later_names = {port.name for later_graph in later_graphs for port in later_graph.inputs}
        return {name: value for name, value in values.items() if name in later_names}

    def _open_sessions(self) -> list[Any]:
        """Return a session for each segment. The largest is opened first, while the most memory is free."""
        with wrap_runtime_errors():  # A downloaded graph may be malformed.
            optimizer = PrefixOptimizer(self._plan, self._threads)
        segments = optimizer.segments
        constants = self._plan.constants | optimizer.constants
        sessions = {
            id(graph): open_session(graph, constants, self._threads, "heap")
            for graph in sorted(segments, key=self._count_weight_bytes, reverse=True)
        }
        retain_free_memory(cast(FrozenPrefix, self._plan.frozen_prefix).working_bytes)
        return [sessions[id(graph)] for graph in segments]

    def _count_weight_bytes(self, graph: Graph) -> int:
        return sum(constant.nbytes for constant in select_constants(self._plan.constants, graph).values())

    @cached_property
    def digest(self) -> bytes:
        """The digest of the prefix's graphs and weights."""
        constants = select_constants(self._plan.constants, *self._segments)
        return _core.compute_digest(msgspec.msgpack.encode((self._segments, _identify_constants(constants))))

    @cached_property
    def cache(self) -> FeatureCache:
        """The cache, which is opened on first use."""
        value_bytes = 4 * self.head_plan.x.shape[0]
        cache = FeatureCache(self._cache_path, self.digest, value_bytes, self._max_cache_bytes)
        return cache if self._cache_path else _temporary_caches.setdefault(self.digest, cache)


def _identify_constants(constants: Mapping[str, ConstantTensor | PackedTensor]) -> dict[str, object]:
    """Return a short value for each of `constants` that determines its content. Decode no packed tensor."""
    return {
        name: (constant.weights.index.digest, constant.info)
        if isinstance(constant, PackedTensor)
        else (constant.dtype, constant.shape, _core.compute_digest(constant.data))
        for name, constant in constants.items()
    }


class CachedFeatures:
    """A `RowSource` of the features of the examples `x`."""

    def __init__(self, extractor: FeatureExtractor, x: Any) -> None:
        self._extractor = extractor
        self._x = x
        self._is_augmented = isinstance(x, LazyArray) and x.is_augmented
        self._keys_by_row: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._x)

    def enable_augmentation(self, rng: np.random.Generator) -> "CachedFeatures":
        """Return the features of randomly augmented examples, which bypass the cache."""
        x = enable_augmentation(self._x, rng)
        return self if x is self._x else CachedFeatures(self._extractor, x)

    def list_keys(self) -> list[bytes]:
        """Return the cache key of each example."""
        return [self._get_key(row) for row in range(len(self))]

    def take(self, rows: NDArray[Any], /, axis: int = 0) -> Vector:
        """Return the features at the indices `rows`. Compute and store those that are not cached."""
        extractor = self._extractor
        features = np.empty((len(rows), *extractor.head_plan.x.shape), np.float32)
        row_list = rows.tolist()
        missing_indices = []
        for index, row in enumerate(row_list):
            if not self._is_augmented and (stored := extractor.cache.read_value(self._get_key(row))):
                features[index] = np.frombuffer(stored, np.float32)
            else:
                missing_indices.append(index)
        computed = extractor.iterate_features(self._x, [row_list[index] for index in missing_indices])
        for index, values in zip(missing_indices, computed, strict=True):
            features[index] = values
            if not self._is_augmented and not np.isnan(values[0]):  # A failure may be temporary.
                extractor.cache.write_value(self._get_key(row_list[index]), values.tobytes())
        return features

    def _get_key(self, row: int) -> bytes:
        """Return a digest of the example at `row` and of the prefix."""
        if row not in self._keys_by_row:
            if isinstance(self._x, LazyArray):
                parts = self._x.get_keys(slice(row, row + 1))
            else:
                arrays = self._x.arrays.values() if isinstance(self._x, NamedArrays) else [self._x]
                parts = [_core.compute_digest(array[row].tobytes()) for array in arrays]
            digest = _core.compute_digest(b"".join([self._extractor.digest, *parts]))
            self._keys_by_row[row] = digest[:KEY_BYTES]
        return self._keys_by_row[row]
