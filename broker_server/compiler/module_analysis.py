"""Runs the user's module to determine its inputs, its loss, and which of its tensors training changes."""

import itertools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import torch
from torch import Tensor, nn

from broker_server.compiler import example_specs, module_state, placeholders, targets, torch_internals
from broker_server.compiler.builder import UnsupportedFeatureError
from broker_server.compiler.dynamic_batch import list_traced_sizes
from broker_server.compiler.example_specs import BatchSize, Specs, Tensors
from broker_server.compiler.frozen.quantization import quantize_frozen_weights
from broker_server.compiler.imported import adapt_objective, get_loss_name, verify_import
from broker_server.compiler.input_analysis import probe_inputs
from broker_server.compiler.loss import create_objective
from broker_server.compiler.masked_targets import mask_objective
from broker_server.compiler.side_effects import CallPhase, SideEffectDetector
from broker_server.importers.base import ImportedModule, collect_penalties
from fedge import settings
from fedge.errors import FedgeError
from fedge.model import layout
from fedge.model.batch import get_port_values, map_arrays
from fedge.model.input_spec import TensorSpec
from fedge.model.torch_utils import allow_single_examples, call_module, flatten_tensors, prepare_module
from fedge.plugins import wrap_user_errors

_TRAINING_ERROR_CONTEXT = "The model, in training mode"
_LOSS_SCALE = 2.0**20
MAX_PROBE_BATCH_SIZE = 12
_MAX_ACTIVATION_BYTES = 2**24  # The budget for the forward pass of a batch that torch computes.


class AnalyzedModule:
    """The user's module, and the properties that running it on random batches reveals.

    Attributes:
        input_specs: The shape, dtype and range of one example, for the only input or for each named one.
        label_specs: The same for the labels, or None if the target derives from the input.
        max_length: The maximum size of the inputs' length axis, or 0 if they have none.
        traced_sizes: The batch sizes and lengths at which each graph is traced.
        probe_size: The size of a batch whose activations fit the memory budget. It has at least 2 examples.
        objective: The loss and its target.
        initial_state: A copy of the state dict from before any call in training mode.
        canonical_names: Maps each key of the state dict to the first key of the same (tied) tensor.
        frozen_names: The canonical names of the tensors that training does not change.
        layout: The positions of all other tensors in the flat weight vector.
    """

    def __init__(
        self, module: nn.Module, model: settings.Model, base_directory: Path, masks_labels: bool = False
    ) -> None:
        """Analyze `module`, and modify it in place. Raise FedgeError if it or `model` is invalid."""
        self.module = module
        self.loss_name = get_loss_name(module, model)
        prepare_module(module)
        module_state.validate_state_types(module)
        self._side_effects = SideEffectDetector(module, self.preserve_state)
        self._masks_labels = masks_labels
        self._predicts_next_token = model.target == "next_token"
        self._output_templates: dict[tuple[int, bool], list[Any]] = {}
        self.input_specs = example_specs.create_input_specs(model, module)
        self.label_specs: Specs | None = example_specs.create_target_specs(model) or None
        specs = get_port_values(self.input_specs, self.label_specs)
        varying_names = [name for name, spec in specs.items() if spec.batch_length_axis]
        if varying_names and varying_names[0].startswith("y"):
            raise FedgeError(
                'A shape in [model.targets] has "length", so the shape of an input needs it too.'
            )
        self.max_length = model.max_length if varying_names else 0
        self.has_varying_length = bool(varying_names) and model.padding == "longest"
        self.traced_sizes = list_traced_sizes(self.max_length, self.has_varying_length)
        constant_x = example_specs.create_constant_batch(
            self.input_specs, BatchSize(2, self.traced_sizes[0].length)
        )
        with self.preserve_state(), wrap_user_errors(_TRAINING_ERROR_CONTEXT):
            module_state.reject_excess_weights(module, lambda: self.run_module(constant_x, True))
        fixed_sizes = self._infer_input_specs(model)
        # The batch size differs from every other dimension, so that it identifies the batch axis in a shape.
        other_sizes = {*fixed_sizes, self.probe_size.length}
        other_sizes |= {size for spec in specs.values() for size in spec.shape}
        candidate_sizes = itertools.count(min(5, self.probe_size.example_count))
        batch_size = next(size for size in candidate_sizes if size not in other_sizes)
        x, y = self.sample_batch(batch_size)
        verify_import(module, x)
        if model.frozen_weights == "int8":
            quantize_frozen_weights(module, lambda: self.run_module(x, False))
        self.initial_state = module_state.copy_state(module)
        allow_single_examples(module)
        if model.compile:  # Otherwise training may write to a parameter, which would change `initial_state`.
            module_state.share_frozen_parameters(module, self.initial_state)

        with wrap_user_errors(_TRAINING_ERROR_CONTEXT):
            self._side_effects.inspect_calls("training", lambda: self.run_module(x, True), flatten_tensors(x))
        if model.compile:
            self._reject_side_effects()
        changed_buffer_names = self._infer_objective(model, base_directory, x, y, fixed_sizes)
        with torch.random.fork_rng(devices=[]), wrap_user_errors(_TRAINING_ERROR_CONTEXT):
            self._inspect_backward_pass(batch_size, model.compile)

        state = self.get_state_dict()
        non_persistent_names = changed_buffer_names - state.keys()
        if non_persistent_names:
            raise FedgeError(
                f'The buffer "{min(non_persistent_names)}" changes in training, so it must be persistent.'
            )
        names_by_id: dict[int, str] = {}
        self.canonical_names = {name: names_by_id.setdefault(id(state[name]), name) for name in state}
        trained_names = [
            name for name in names_by_id.values() if state[name].requires_grad or name in changed_buffer_names
        ]
        self.frozen_names = [name for name in names_by_id.values() if name not in trained_names]
        self.layout = layout.Layout(
            [
                module_state.describe_tensor(module, name, state[name], self.canonical_names)
                for name in trained_names
            ]
        )
        if not self.layout.parameters:
            raise FedgeError("The model has nothing to train: no parameter has requires_grad set.")

    def require_stateless(self, *phases: CallPhase) -> None:
        """Raise UnsupportedFeatureError if one of `phases` depends on Python state."""
        for phase in phases:
            if phase in self._side_effects.state_errors:
                raise UnsupportedFeatureError(self._side_effects.state_errors[phase])

    def describe_python_state(self) -> tuple[set[Path], str]:
        """Return the files of the code that the module and its loss ran, and a text of its variables."""
        return self._side_effects.python_state.describe_state()

    def get_state_dict(self) -> dict[str, Tensor]:
        """Return the module's own parameters and buffers by name, without detaching them."""
        return self.module.state_dict(keep_vars=True)

    @property
    def has_large_activations(self) -> bool:
        """Whether the traced batches could exceed the memory budget if torch computed them."""
        return self.probe_size.example_count < MAX_PROBE_BATCH_SIZE

    def sample_batch(self, batch_size: int, length: int = 0) -> tuple[Tensors, Tensors | None]:
        """Return `batch_size` random inputs and their labels. `length` defaults to that of `probe_size`."""
        size = BatchSize(batch_size, length or self.probe_size.length)
        return example_specs.sample_batch(self.input_specs, self.label_specs, size)

    def run_module(self, x: Tensors, is_training: bool | None = None) -> Any:
        """Return the output for a copy of `x`, which the module may modify. Set its mode, unless None."""
        if is_training is not None:
            self.module.train(is_training)
        return call_module(self.module, map_arrays(Tensor.clone, x))

    def compute_loss(self, output: Any, x: Tensors, y: Tensors | None) -> Tensor:
        """Return the loss of the module's `output` against `y`, or a target from `x` if `y` is None."""
        return self.objective.compute_loss(output, self.get_target(x, y))

    def get_target(self, x: Tensors, y: Tensors | None) -> Tensors:
        """Return `y`, or if it is None, the target that derives from `x`."""
        if y is None:
            return targets.shift_tokens(x) if self._predicts_next_token else x
        return y

    def compute_training_loss(self, x: Tensors, y: Tensors | None, is_training: bool | None = True) -> Tensor:
        """Run the module, and return its loss plus any penalties of an imported model."""
        with collect_penalties() as penalties:
            output = self.run_module(x, is_training)
        return sum(penalties, self.compute_loss(output, x, y))

    def perturb_parameters(self, relative_scale: float) -> None:
        """Add Gaussian noise to each trainable parameter, at `relative_scale` times its mean magnitude."""
        with torch.no_grad():
            for parameter in self.module.parameters():
                if parameter.requires_grad:
                    magnitude = parameter.abs().mean().item() or 1
                    parameter.add_(torch.randn_like(parameter), alpha=relative_scale * magnitude)

    def compute_detached_output(self, x: Tensors, is_training: bool = True) -> Any:
        """Return the output for `x` as leaf tensors. In training mode, its floats require gradients."""
        with torch.set_grad_enabled(is_training and torch.is_grad_enabled()):
            output = self.run_module(x, is_training)
        return torch_internals.map_tensors(
            lambda tensor: _make_leaf(tensor.detach().clone(), is_training), output
        )

    def create_output(self, size: BatchSize, is_training: bool) -> Any:
        """Return leaf tensors like the output for a batch of `size`. Their values may be placeholders."""

        def compute_output(batch_size: int) -> Any:
            with self.preserve_state():
                return self.compute_detached_output(
                    self.sample_batch(batch_size, size.length)[0], is_training
                )

        if not self.has_large_activations:
            return compute_output(size.example_count)
        key = size.length, is_training
        if key not in self._output_templates:
            with torch.no_grad():
                self._output_templates[key] = [
                    torch_internals.map_tensors(placeholders.create_placeholder, compute_output(count))
                    for count in (2, 3)
                ]
        smaller_output, larger_output = self._output_templates[key]
        larger_tensors = iter(flatten_tensors(larger_output))

        def extrapolate_shape(tensor: Tensor) -> Tensor:
            dimensions = zip(tensor.shape, next(larger_tensors).shape, strict=True)
            shape = [
                smaller + (larger - smaller) * (size.example_count - 2) for smaller, larger in dimensions
            ]
            template = torch.empty(shape, dtype=tensor.dtype, device="meta")
            return _make_leaf(placeholders.create_placeholder(template), is_training)

        return torch_internals.map_tensors(extrapolate_shape, smaller_output)

    def preserve_state(self) -> AbstractContextManager[None]:
        """Restore the buffers on exit, and also the parameters if the module is known to write to them."""
        return module_state.preserve_state(self.module, bool(self._side_effects.parameter_writes))

    def _infer_input_specs(self, model: settings.Model) -> set[int]:
        """Set the inputs' bounds and `probe_size`. Return the sizes of the fixed input and output axes.

        This is the module's first call, so it also initializes lazy layers.
        """
        module = self.module
        lengths = list(dict.fromkeys(size.length for size in self.traced_sizes))
        x = example_specs.create_constant_batch(self.input_specs, BatchSize(2, lengths[0]))
        try:
            with wrap_user_errors("The model"), torch.no_grad():
                self._side_effects.inspect_calls(
                    "inference", lambda: self.run_module(x, False), flatten_tensors(x)
                )
                probes = [
                    probe_inputs(module, self.input_specs, BatchSize(2, length)) for length in lengths[:2]
                ]
        except FedgeError as error:
            raise FedgeError(f"{error}\n{self._describe_inputs(model)}") from error
        if self.has_varying_length:
            try:
                with wrap_user_errors("The model"):
                    probe_inputs(module, self.input_specs, BatchSize(2, self.max_length))
            except FedgeError as error:
                raise FedgeError(f"{error}\nLower model.max_length, which is {self.max_length}.") from error
        self.input_specs = probes[0].input_specs
        dimensions = zip(probes[0].dimensions, probes[-1].dimensions, strict=False)
        fixed_sizes = {first for first, second in dimensions if first == second}
        example_count = _MAX_ACTIVATION_BYTES // max(1, probes[-1].example_bytes)
        self.probe_size = BatchSize(
            min(max(example_count, 2), MAX_PROBE_BATCH_SIZE),
            next((length for length in lengths if length not in fixed_sizes), lengths[0]),
        )
        return fixed_sizes

    def _describe_inputs(self, model: settings.Model) -> str:
        """Return advice for a module that fails on the declared inputs."""
        if isinstance(self.input_specs, dict):
            advice = f"Check [model.inputs], which has the keyword arguments {', '.join(self.input_specs)}."
        else:
            shape = list(model.input_shape or self.input_specs.shape)
            advice = f"Check model.input_shape, which is {shape} for one example."
            has_embedding = any(isinstance(layer, nn.Embedding) for layer in self.module.modules())
            if model.input_type != "integer" and has_embedding:
                advice += ' An embedding of the input needs model.input_type = "integer".'
        if self.has_varying_length:
            advice += ' If the model takes only one length, set model.padding = "max_length".'
        return advice

    def _infer_objective(
        self, model: settings.Model, base_directory: Path, x: Tensors, y: Any, fixed_sizes: set[int]
    ) -> set[str]:
        """Set `objective` and `label_specs`. Return the names of the buffers that training changes."""
        with self.preserve_state(), wrap_user_errors(_TRAINING_ERROR_CONTEXT):
            output, changed_buffer_names = module_state.find_changed_buffers(
                self.module, lambda: self.run_module(x, True)
            )
        if isinstance(self.label_specs, dict):
            first_spec = next(iter(self.label_specs.values()))
            self.objective = targets.create_named_objective(model, base_directory, output, y, first_spec)
            return changed_buffer_names
        primary_input = example_specs.get_primary_input(x)
        self.objective = create_objective(
            model, base_directory, self.module, primary_input, output, _ends_in_convolution(self.module)
        )
        self.objective = adapt_objective(self.objective, self.module)
        if self._masks_labels:
            self.objective = mask_objective(self.objective, model, output)
        target_spec = self.objective.target_spec
        if model.target == "next_token":
            targets.validate_next_token(self.objective, self.input_specs, x)
        elif self.max_length:
            target_spec = targets.mark_length_axis(target_spec, model, self.probe_size.length, fixed_sizes)
        if model.target in ("label", "probabilities"):
            self.label_specs = target_spec
        elif isinstance(self.input_specs, TensorSpec) and not self.input_specs.max_values:
            self.input_specs = msgspec.structs.replace(self.input_specs, max_values=target_spec.max_values)
        return changed_buffer_names

    def _inspect_backward_pass(self, batch_size: int, is_compiled: bool) -> None:
        """Inspect the loss and, if `is_compiled`, the backward pass. Freeze parameters with no gradient.

        torch's optimizers skip such parameters, even with weight decay. A device's own trainer detects
        them at each step instead.
        """
        x, y = self.sample_batch(batch_size)
        inputs = flatten_tensors([x, y])
        parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        with self.preserve_state():
            output = self.compute_detached_output(x)
        self._side_effects.inspect_calls(
            "loss", lambda: self.compute_loss(output, x, y), flatten_tensors([inputs, output])
        )
        if not parameters or not is_compiled:
            return

        def compute_gradients(loss_scale: float = 1.0) -> list[Tensor | None]:
            loss = self.compute_training_loss(x, y)
            if not loss.requires_grad:
                raise FedgeError("The loss depends on no trainable parameter. Remove detach() or no_grad().")
            gradients = torch.autograd.grad(loss * loss_scale, parameters, allow_unused=True)
            return [None if gradient is None else gradient.to_dense() for gradient in gradients]

        gradients = self._side_effects.inspect_calls("training", compute_gradients, inputs)
        self._reject_side_effects()
        # A training step scales the loss by the learning rate, which requires a linear backward pass.
        with torch.random.fork_rng(devices=[]), self.preserve_state():
            rescaled_gradients = compute_gradients(_LOSS_SCALE)
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        for parameter, gradient, rescaled in zip(parameters, gradients, rescaled_gradients, strict=True):
            is_nonlinear = (
                gradient is not None
                and gradient.sub(rescaled, alpha=1 / _LOSS_SCALE).norm() > 1e-2 * gradient.norm() + 1e-5
            )
            if is_nonlinear or torch_internals.has_post_accumulate_hooks(parameter):
                name = names[parameter]
                _reject_model(f'a hook or a backward method that clips the gradient of "{name}".\nRemove it')
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)

    def _reject_side_effects(self) -> None:
        """Raise FedgeError if the calls so far wrote to a parameter or depended on Python state."""
        if self._side_effects.parameter_writes:
            _reject_model(
                f"a write to the parameter {self._side_effects.parameter_writes[0]}.\n"
                "Compute a new tensor from the parameter instead, as torch.nn.utils.parametrize does, "
                "and leave an embedding's max_norm unset"
            )
        for cause_and_advice in self._side_effects.state_errors.values():
            _reject_model(cause_and_advice)


def _make_leaf(tensor: Tensor, is_training: bool) -> Tensor:
    return tensor.requires_grad_(is_training and tensor.is_floating_point())


def _reject_model(cause_and_advice: str) -> NoReturn:
    raise FedgeError(
        f"The model cannot be compiled: it uses {cause_and_advice}. "
        "Or set model.compile = false and start each device with --trainer."
    )


def _ends_in_convolution(module: nn.Module) -> bool:
    """Return whether the last layer of `module` that has parameters is a convolution."""
    if isinstance(module, ImportedModule):
        return module.ends_in_convolution
    layers = [layer for layer in module.modules() if list(layer.parameters(recurse=False))]
    return bool(layers) and isinstance(layers[-1], torch_internals.CONVOLUTION_BASE_CLASS)
