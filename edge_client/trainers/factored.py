"""The compiled trainer of a large model, which expands its large gradients one block at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_client.trainers.compiled import CompiledTrainer
from fedge.model.batch import Arrays
from fedge.model.graph import Graph, Node, Port
from fedge.model.kernels.factoring import factor_gradients
from fedge.model.layout import Vector
from fedge.model.onnx_session import open_session, wrap_runtime_errors
from fedge.model.pages import disable_huge_pages, discard_pages
from fedge.model.plan import Plan

_BLOCK_SIZE = 2**18  # A block is still in the cache when the optimizer reads it.
_PRODUCT_GRAPH = Graph(
    (Port("left", "float32", ("rows", "k")), Port("right", "float32", ("k", "columns"))),
    (Node("Gemm", ("left", "right"), ("product",)),),
    (Port("product", "float32", ("rows", "columns")),),
)


class FactoredTrainer(CompiledTrainer):
    """After `backward_in_blocks`, the parts of `gradient` for factored tensors take no memory."""

    def __init__(self, plan: Plan, threads: int) -> None:
        super().__init__(plan, threads)
        self._factors: list[NDArray[Any]] = []  # Two for each factored tensor, unless they are expanded.
        self._product_session = open_session(_PRODUCT_GRAPH, {}, threads, "heap")
        # Each block's span, and for a factored tensor the index of its factors and its first row.
        self._blocks: list[tuple[slice, int | None, int]] = []
        self._factored_tensors = list(self._factored.values())
        start = 0
        for factor_index, (index, tensor) in enumerate(self._factored.items()):
            self._add_dense_block(start, plan.layout.spans[index].start)
            start = plan.layout.spans[index].start
            row_count, column_count = tensor.shape
            # A block has at least two rows, since onnxruntime rounds the product of one row differently.
            block_count = max(1, row_count // max(2, _BLOCK_SIZE // column_count))
            for row, stop_row in pairwise(row_count * part // block_count for part in range(block_count + 1)):
                stop = start + (stop_row - row) * column_count
                self._blocks.append((slice(start, stop), factor_index, row))
                start = stop
        self._add_dense_block(start, plan.layout.parameters)
        self.gradient_spans = [span for span, _, _ in self._blocks]
        if self._factored:
            disable_huge_pages(self.gradient)

    def backward(self, x: Arrays, y: Arrays | None, scale: float, rng: np.random.Generator) -> float:
        loss = self.backward_in_blocks(x, y, scale, rng)
        for span, factor_index, row in self._blocks:
            if factor_index is not None:
                self._expand_block(factor_index, row, self.gradient[span])
        self._factors = []
        return loss

    def backward_in_blocks(
        self, x: Arrays, y: Arrays | None, scale: float, rng: np.random.Generator
    ) -> float:
        self._factors = []
        names = [port.name for tensor in self._factored_tensors for port in tensor.ports]
        with wrap_runtime_errors():
            for name in names:  # Their shapes vary, so each run allocates them.
                self._binding.bind_output(name)
        loss = super().backward(x, y, scale, rng)
        if names:
            with wrap_runtime_errors():
                self._factors = [value.numpy() for value in self._binding.get_outputs()[-len(names) :]]
        return loss

    def set_gradient(self, values: Vector, factor: float) -> None:
        self._factors = []
        super().set_gradient(values, factor)

    def iterate_gradient(self) -> Iterator[Vector]:
        buffer = np.empty(0, np.float32)
        for span, factor_index, row in self._blocks:
            block = self.gradient[span]
            if factor_index is not None and self._factors:
                if buffer.size < block.size:
                    buffer = np.empty_like(block)
                block = buffer[: block.size]
                self._expand_block(factor_index, row, block)
            yield block
        self._factors = []

    def discard_vectors(self) -> None:
        """Free the memory of `weights` and `gradient`, whose values become undefined."""
        self._factors = []
        discard_pages(self.weights)
        discard_pages(self.gradient)

    def _select_graph(self) -> tuple[Graph, set[int]]:
        graph, self._factored = factor_gradients(self.plan)
        return graph, set(self._factored)

    def _add_dense_block(self, start: int, stop: int) -> None:
        if start < stop:
            self._blocks.append((slice(start, stop), None, 0))

    def _expand_block(self, factor_index: int, first_row: int, output: Vector) -> None:
        """Fill `output` with the rows of a factored tensor's gradient from `first_row` on."""
        tensor = self._factored_tensors[factor_index]
        left, right = self._factors[2 * factor_index : 2 * factor_index + 2]
        matrix = output.reshape(-1, tensor.shape[1])
        if tensor.kind == "rows":
            rows = left.ravel() % tensor.shape[0] - first_row
            is_selected = (rows >= 0) & (rows < len(matrix))
            matrix.fill(0)
            np.add.at(matrix, rows[is_selected], right[is_selected])
            return
        binding = self._product_session.io_binding()
        with wrap_runtime_errors():
            binding.bind_cpu_input("left", left[first_row : first_row + len(matrix)])
            binding.bind_cpu_input("right", right)
            binding.bind_output("product", "cpu", 0, np.float32, matrix.shape, matrix.ctypes.data)
            self._product_session.run_with_iobinding(binding)
