"""LSTM and GRU layers, unrolled over time with states of shape [features, batch].

Each time step takes one matrix product, of all the weights with the hidden state stacked on the step's input.
Autograd would compute the gradient of the weights at every step and sum the results. This implementation
computes it with one matrix product after the last step.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from broker_server.compiler.ops.lstm_hints import HintFunction, LstmHints

# For each time step that the backward pass has reached, the gradient of its product and its right operand.
_StepFactors: TypeAlias = dict[object, tuple[Tensor, Tensor]]


class _SharedWeight(torch.autograd.Function):
    """An identity on `weight`, whose backward pass runs after that of every `_StepProduct` with it."""

    @staticmethod
    def forward(context: Any, weight: Tensor, factors: _StepFactors) -> Tensor:
        context.factors = factors
        return weight.view_as(weight)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, None]:
        gradients, operands = zip(*context.factors.values(), strict=True)
        return torch.cat(gradients, 1) @ torch.cat(operands, 1).t(), None


class _StepProduct(torch.autograd.Function):
    """Computes `weight @ cat([hidden_state, step_input])`, and leaves the weight's gradient to `factors`.

    `transposed_weight` may omit the rows of `step_input` if that needs no gradient.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden_state: Tensor,
        step_input: Tensor,
        weight: Tensor,
        transposed_weight: Tensor,
        factors: _StepFactors,
    ) -> Tensor:
        operand = torch.cat([hidden_state, step_input])
        context.arguments = operand, transposed_weight, factors, [len(hidden_state), len(step_input)]
        return weight @ operand

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operand, transposed_weight, factors, sizes = context.arguments
        factors[id(context)] = gradient, operand
        product = transposed_weight @ gradient
        input_gradients = product.split(sizes) if len(product) == len(operand) else (product, None)
        return *input_gradients, None, None, None


def run_recurrent_layers(
    add_hint: HintFunction,
    x: Tensor,
    initial_state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    *options: Any,
) -> Any:
    """Compute `torch.lstm` from `x` and the later arguments, or `torch.gru` if there is one state."""
    has_biases, layer_count, dropout_probability, is_training, is_bidirectional, is_batch_first = options
    initial_states = [initial_state] if isinstance(initial_state, Tensor) else initial_state
    weights_per_cell = 4 if has_biases else 2
    direction_count = 2 if is_bidirectional else 1
    if not is_batch_first:
        x = x.transpose(0, 1)
    final_states: list[list[Tensor]] = []
    for layer_index in range(layer_count):
        if layer_index > 0:
            x = F.dropout(x.transpose(0, 1), dropout_probability, is_training).transpose(0, 1)  # As torch.
        outputs = []
        for direction_index in range(direction_count):
            cell_index = layer_index * direction_count + direction_index
            state = [tensor[cell_index] for tensor in initial_states]
            cell_weights = weights[cell_index * weights_per_cell : (cell_index + 1) * weights_per_cell]
            is_reversed = direction_index == 1
            if len(state) == 2:
                output, state = _run_lstm(add_hint, x, state, cell_weights, is_reversed)
            else:
                output, state = _run_gru(x, state[0], cell_weights, is_reversed)
            outputs.append(output)
            final_states.append(state)
        x = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
    if not is_batch_first:
        x = x.transpose(0, 1)
    return x, *map(torch.stack, zip(*final_states, strict=True))


def _run_lstm(
    add_hint: HintFunction, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], is_reversed: bool
) -> tuple[Tensor, list[Tensor]]:
    """Run one layer in one direction, and return its output and its final [hidden, cell] state.

    `x` and the output have shape [batch, time, features], and the states [batch, features].
    """
    input_weight, recurrent_weight, *biases = weights
    input_bias, recurrent_bias = biases or x.new_zeros(2, len(recurrent_weight))
    weight = torch.cat([recurrent_weight, input_weight, (input_bias + recurrent_bias)[:, None]], 1)
    hints = LstmHints(add_hint, is_reversed) if weight.requires_grad and x.dtype == torch.float32 else None
    if hints:
        x, *state, weight = hints.wrap_inputs(x, state[0], state[1], weight)
    batch_size, step_count, _ = x.shape
    inputs = torch.cat([x.permute(1, 2, 0), x.new_ones(step_count, 1, batch_size)], 1)
    output, state = _run_steps(
        inputs, state, weight, is_reversed, lambda _, gates, previous: _run_lstm_cell(gates, previous[1])
    )
    if hints:
        output, *state = hints.wrap_outputs(output, *state)
    return output, state


def _run_gru(
    x: Tensor, hidden_state: Tensor, weights: Sequence[Tensor], is_reversed: bool
) -> tuple[Tensor, list[Tensor]]:
    """Like `_run_lstm`. The reset gate applies to the recurrent term alone, so the input term is separate."""
    input_weight, recurrent_weight, *biases = weights
    input_bias, recurrent_bias = biases or x.new_zeros(2, len(recurrent_weight))
    batch_size, step_count, _ = x.shape
    columns = torch.addmm(input_bias[:, None], input_weight, x.transpose(0, 1).flatten(0, 1).t())
    projected_inputs = columns.reshape(len(columns), step_count, batch_size).unbind(1)
    return _run_steps(
        x.new_ones(step_count, 1, batch_size),
        [hidden_state],
        torch.cat([recurrent_weight, recurrent_bias[:, None]], 1),
        is_reversed,
        lambda step, gates, previous: _run_gru_cell(projected_inputs[step], gates, previous[0]),
    )


def _run_steps(
    inputs: Tensor,
    state: list[Tensor],
    weight: Tensor,
    is_reversed: bool,
    run_cell: Callable[[int, Tensor, list[Tensor]], list[Tensor]],
) -> tuple[Tensor, list[Tensor]]:
    """Return the results of `_run_lstm`, where `run_cell(step, product, state)` returns each next state.

    `inputs` has shape [time, features, batch]. Its last feature is 1, and multiplies the biases in `weight`.
    """
    step_count, _, batch_size = inputs.shape
    state = [tensor.t() for tensor in state]
    factors: _StepFactors = {}
    weight = _SharedWeight.apply(weight, factors)
    # Indexing stores the transpose. With a view, onnxruntime would transpose the weights at every step.
    row_count = weight.shape[1] if inputs.requires_grad else len(state[0])
    transposed_weight = weight.detach().t().index_select(0, torch.arange(row_count))

    step_inputs = torch.split(inputs.flatten(0, 1), inputs.shape[1])
    outputs = []
    for step in reversed(range(step_count)) if is_reversed else range(step_count):
        gates = _StepProduct.apply(state[0], step_inputs[step], weight, transposed_weight, factors)
        state = run_cell(step, gates, state)
        outputs.append(state[0])
    output = torch.cat(outputs[::-1] if is_reversed else outputs).view(step_count, -1, batch_size)
    return output.permute(2, 0, 1), [tensor.t() for tensor in state]


def _run_lstm_cell(gates: Tensor, cell_state: Tensor) -> list[Tensor]:
    """Return the next [hidden, cell] state, given the pre-activations `gates`."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4)
    cell_state = forget_gate.sigmoid() * cell_state + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * cell_state.tanh(), cell_state]


def _run_gru_cell(projected_input: Tensor, projected_hidden: Tensor, hidden_state: Tensor) -> list[Tensor]:
    """Return the next [hidden] state, given the affine projections of the input and of `hidden_state`."""
    split_sizes = [2 * len(hidden_state), len(hidden_state)]
    input_gates, input_candidate = torch.split(projected_input, split_sizes)
    hidden_gates, hidden_candidate = torch.split(projected_hidden, split_sizes)
    reset_gate, update_gate = (input_gates + hidden_gates).sigmoid().chunk(2)
    candidate = (input_candidate + reset_gate * hidden_candidate).tanh()
    return [candidate + update_gate * (hidden_state - candidate)]
