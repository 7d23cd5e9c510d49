"""Wraps an unrolled LSTM in hints, so that a device runs one kernel for each pass over the sequence.

rust_core/kernels/src/training/lstm.rs defines the parameters and the layouts of the tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

# add_hint(values, operands, parameters) returns copies of `values`, which a kernel computes from `operands`.
HintFunction: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[int]], list[Tensor]]

_FORWARD, _BACKWARD = range(2)
_SAVED_VALUES_PER_UNIT = 6


@dataclass
class LstmHints:
    """The hints for one direction of a layer. Sequences are [batch, time, size], states [batch, size]."""

    add_hint: HintFunction
    is_reversed: bool
    inputs: Sequence[Tensor] = ()
    parameters: Sequence[int] = ()
    saved_values: Sequence[Tensor] = ()
    output_gradients: Sequence[Tensor] = ()

    def wrap_inputs(self, x: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        """Return the arguments for the unrolled layer to use. `weight` is stacked as in `recurrent`."""
        self.inputs = x, hidden, cell, weight
        self.parameters = int(self.is_reversed), int(x.requires_grad), *x.shape[1:], hidden.shape[1]
        return tuple(_Inputs.apply(self, *self.inputs))

    def wrap_outputs(self, output: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        """Return the unrolled layer's results for the rest of the model to use."""
        return tuple(_Outputs.apply(self, output, hidden, cell))


class _Inputs(torch.autograd.Function):
    """An identity, whose backward pass runs after the layer's, and adds the hint for its gradients."""

    @staticmethod
    def forward(context: Any, hints: LstmHints, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.hints = hints
        copies = [tensor.clone() for tensor in inputs]
        pairs = zip(copies, context.needs_input_grad[1:], strict=True)
        context.mark_non_differentiable(*(copy for copy, needs_gradient in pairs if not needs_gradient))
        return tuple(copies)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hints = context.hints
        operands = [*hints.output_gradients, hints.inputs[-1], *hints.saved_values]
        return None, *hints.add_hint(gradients, operands, [_BACKWARD, *hints.parameters])


class _Outputs(torch.autograd.Function):
    """An identity that adds the hint for the forward pass, and records the gradients of its results."""

    @staticmethod
    def forward(context: Any, hints: LstmHints, *outputs: Tensor) -> tuple[Tensor, ...]:
        context.hints = hints
        batch_size, step_count, hidden_size = outputs[0].shape
        # Only the backward kernel reads the saved values, so their placeholder needs only a similar size.
        saved_size = _SAVED_VALUES_PER_UNIT * hidden_size + hints.inputs[-1].shape[1]
        placeholder = outputs[0].new_zeros(()).expand(batch_size, step_count, saved_size)
        results = hints.add_hint([*outputs, placeholder], hints.inputs, [_FORWARD, *hints.parameters])
        hints.saved_values = results[-1:]
        return tuple(results[:-1])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        context.hints.output_gradients = gradients
        return None, *gradients
