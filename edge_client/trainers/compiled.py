"""The default trainer, which needs no framework on the device."""

import numpy as np

from edge_client.trainers.base import StepTrainer, allocate_aligned_zeros
from fedge.errors import FedgeError
from fedge.model.batch import Arrays, get_port_values
from fedge.model.graph import Graph
from fedge.model.kernels import optimize_gradient_graph
from fedge.model.onnx_session import open_session, wrap_runtime_errors
from fedge.model.pages import retain_free_memory
from fedge.model.plan import Plan

_KERNEL_BUFFER_BYTES = 2**21  # The kernels allocate and free buffers of up to about this size at each step.


class CompiledTrainer(StepTrainer):
    """Runs the plan's gradient graph on onnxruntime."""

    def __init__(self, plan: Plan, threads: int) -> None:
        if plan.gradient_graph is None:
            raise FedgeError(
                "This job sets model.compile = false, so each device needs its own trainer. "
                "Start the device with --trainer trainer.py:make."
            )
        super().__init__(plan)
        with wrap_runtime_errors():  # A downloaded graph may be malformed.
            graph, omitted_indices = self._select_graph()
            graph = optimize_gradient_graph(plan, threads, graph)
        self._session = open_session(graph, plan.constants, threads, plan.allocation)
        retain_free_memory(_KERNEL_BUFFER_BYTES)
        self._loss = np.zeros((), np.float32)
        self._scale = np.zeros((), np.float32)
        output_vector = allocate_aligned_zeros(plan.layout.size)
        self.gradient, self._updated_buffers = np.split(output_vector, [plan.layout.parameters])
        # With I/O binding, the session reads the weights and writes its outputs in place, with no copies.
        inputs = plan.build_feed(self.weights) | {"scale": self._scale}
        tensors = enumerate(plan.layout.split(output_vector))
        outputs = [self._loss, *(array for index, array in tensors if index not in omitted_indices)]
        self._binding = self._session.io_binding()
        with wrap_runtime_errors():
            for name, array in inputs.items():
                self._binding.bind_input(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
            for port, array in zip(graph.outputs[: len(outputs)], outputs, strict=True):
                self._binding.bind_output(port.name, "cpu", 0, np.float32, array.shape, array.ctypes.data)

    def backward(self, x: Arrays, y: Arrays | None, scale: float, rng: np.random.Generator) -> float:
        self._scale[()] = scale
        feed = get_port_values(x, y) | self.plan.draw_random_inputs(x, rng)
        with wrap_runtime_errors():
            for name, values in feed.items():
                self._binding.bind_cpu_input(name, values)
            self._session.run_with_iobinding(self._binding)
        self.weights[self.gradient.size :] = self._updated_buffers
        return float(self._loss)

    def _select_graph(self) -> tuple[Graph, set[int]]:
        """Return the graph to run, and the indices of the tensors for which it has no output."""
        assert self.plan.gradient_graph
        return self.plan.gradient_graph, set()
