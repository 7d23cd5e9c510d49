"""The trainer for a torch module on the device. This imports torch, so it is imported on demand."""

from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from edge_client.trainers.base import StepTrainer
from fedge.errors import FedgeError
from fedge.model.batch import Arrays, get_port_values, map_arrays
from fedge.model.onnx_session import open_session, wrap_runtime_errors
from fedge.model.plan import Plan
from fedge.model.torch_utils import allow_single_examples, call_module, flatten_tensors, prepare_module
from fedge.plugins import wrap_user_errors


class ModuleTrainer(StepTrainer):
    """Computes gradients with autograd, on a module whose parameters are views of `self.weights`."""

    def __init__(self, plan: Plan, module: torch.nn.Module, threads: int) -> None:
        super().__init__(plan)
        self.used_indices: set[int] = set()
        torch.set_num_threads(threads)
        prepare_module(module)
        self._module = module.train()
        self._set_batch_norm_modes()
        allow_single_examples(module)
        # The job's loss is a graph, because a device runs no code from the server.
        self._criterion_session: Any = None
        if plan.criterion_graph:
            self._criterion_session = open_session(plan.criterion_graph, plan.constants, threads)
        elif not callable(getattr(module, "loss", None)):
            raise FedgeError(
                f"The job's loss, {plan.loss}, could not be compiled. "
                "Give the trainer's module a method loss(output, target)."
            )
        self._load_state_dict()
        self._parameters: list[torch.Tensor] = []
        self._buffers: dict[str, torch.Tensor] = {}
        self._bind_weights()
        self._parameter_views = [parameter.data for parameter in self._parameters]

    def _set_batch_norm_modes(self) -> None:
        """Put each BatchNorm layer in training mode only if the plan updates its running statistics."""
        tensors = self.plan.layout.tensors
        updated_names = {name for tensor in tensors for name in (tensor.name, *tensor.aliases)}
        for name, layer in self._module.named_modules():
            if isinstance(layer, _BatchNorm) and layer.track_running_stats:
                layer.training = f"{name}.running_mean".removeprefix(".") in updated_names

    def _load_state_dict(self) -> None:
        """Load the plan's state dict, which sets the frozen tensors and verifies the names and shapes."""
        arrays = self.plan.build_state_dict(self.weights)
        try:
            self._module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise FedgeError(f"The trainer's module does not match the job's model. {cause}") from error

    def _bind_weights(self) -> None:
        """Make the plan's parameters views of `self.weights`, and freeze all other parameters."""
        module = self._module.requires_grad_(False)
        layout = self.plan.layout
        for tensor, values in zip(layout.tensors, layout.split(self.weights), strict=True):
            if tensor.kind == "buffer":
                self._buffers[tensor.name] = torch.from_numpy(values)
                continue
            parameter = module.get_parameter(tensor.name)
            if any(module.get_parameter(alias) is not parameter for alias in tensor.aliases):
                raise FedgeError(
                    f'The job ties "{tensor.name}" to "{tensor.aliases[0]}"; the trainer does not.'
                )
            parameter.data = torch.from_numpy(values)
            self._parameters.append(parameter.requires_grad_())

    def backward(self, x: Arrays, y: Arrays | None, scale: float, rng: np.random.Generator) -> float:
        with wrap_user_errors("The trainer's module"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            for name, values in self._buffers.items():
                self._module.get_buffer(name).copy_(values)
            output = call_module(self._module, map_arrays(torch.tensor, x))
            loss, roots, root_gradients = self._compute_loss(output, x, y)
            gradients = torch.autograd.grad(roots, self._parameters, root_gradients, allow_unused=True)
            self._store_gradients(gradients, scale)
            for parameter, view in zip(self._parameters, self._parameter_views, strict=True):
                if parameter.data_ptr() != view.data_ptr():  # forward() has assigned to parameter.data.
                    parameter.data = view.copy_(parameter.data)
            for name, values in self._buffers.items():
                values.copy_(self._module.get_buffer(name).detach())
        return loss

    def _store_gradients(self, gradients: tuple[torch.Tensor | None, ...], scale: float) -> None:
        """Write `scale * gradients` to `self.gradient`. Scaling comes last, as a hook may be nonlinear."""
        for index, gradient in enumerate(gradients):
            destination = torch.from_numpy(self.gradient[self.plan.layout.spans[index]])
            if gradient is None:
                destination.zero_()
            else:
                torch.mul(gradient.to_dense().flatten(), scale, out=destination)
                self.used_indices.add(index)

    def _compute_loss(
        self, output: Any, x: Arrays, y: Arrays | None
    ) -> tuple[float, list[torch.Tensor], list[torch.Tensor]]:
        """Return the loss, the root tensors of the backward pass, and the loss's gradient for each root."""
        if self._criterion_session is None:
            module: Any = self._module
            target = self.plan.get_labels(x, y) if y is None and self.plan.target_kind else y
            loss = module.loss(output, map_arrays(torch.from_numpy, x if target is None else target))
            return loss.item(), [loss], [torch.ones_like(loss)]
        graph = self.plan.criterion_graph
        assert graph is not None
        outputs = flatten_tensors(output)
        feed = get_port_values(x, y)
        output_ports = [port for port in graph.inputs if port.name not in feed]
        if len(output_ports) != len(outputs):
            raise FedgeError(
                f"The trainer's module returns {len(outputs)} tensors, "
                f"but the job's model returns {len(output_ports)}."
            )
        for port, tensor in zip(output_ports, outputs, strict=True):
            # A module that calls squeeze() loses the batch axis when there is one example.
            missing_axes = (np.newaxis,) * (len(port.shape) - tensor.ndim)
            feed[port.name] = tensor.detach().numpy()[missing_axes]
        with wrap_runtime_errors():
            loss, *output_gradients = self._criterion_session.run(None, feed)
        float_outputs = [tensor for tensor in outputs if tensor.is_floating_point()]
        roots = []
        root_gradients = []
        for tensor, gradient in zip(float_outputs, output_gradients, strict=True):
            if tensor.requires_grad:
                roots.append(tensor)
                root_gradients.append(torch.from_numpy(gradient).view(tensor.shape))
        return float(loss), roots, root_gradients
