"""Observes one call of a custom loss: which outputs and labels it uses, and how it reduces the batch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from broker_server.compiler.torch_internals import DispatchMode
from fedge.errors import FedgeError
from fedge.model.batch import IGNORE_INDEX
from fedge.model.torch_utils import flatten_tensors
from fedge.plugins import wrap_user_errors

_TARGET = None  # Represents the target in a set of output names.
_NO_REDUCTION = 0
_MEAN_REDUCTION = 1
_LINEAR_OPERATORS = {"add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "clone", "_to_copy", "copy"}
_COMPARISON_OPERATORS = {"eq", "ne", "ge", "gt", "le", "lt"}


class LossObserver(DispatchMode):
    """Records the operators that a loss applies to `outputs` and `target`."""

    def __init__(self, outputs: Mapping[str, Tensor], target: Tensor | dict[str, Tensor]) -> None:
        super().__init__()
        self.batch_axis_count = 1  # Above 1, each example was broadcast against every other.
        self.converts_to_integers = False
        self.uses_binary_logits = False
        self.uses_binary_probabilities = False
        self.uses_unreduced_cross_entropy = False
        self.compared_outputs: set[str] = set()  # The outputs that are combined directly with the target.
        # True if a value that was reduced over the batch is a denominator or enters a nonlinear function.
        self.is_nonlinear_in_batch = False
        self.class_weights: tuple[float, ...] = ()  # The weights of a mean-reduced cross entropy.
        self.candidate_ignored_labels: list[int] = []
        self.probability_outputs: set[str] = set()  # The outputs that the loss reads as probabilities.
        self._sigmoid_sources: set[str | None] = set()
        targets = flatten_tensors(target)
        self._batch_size = len(targets[0])
        # Maps a tensor's id to the tensor, which prevents reuse of the id, and to the names it depends on.
        self._sources: dict[int, tuple[Tensor, set[str | None]]] = {
            id(tensor): (tensor, {_TARGET}) for tensor in targets
        }
        self._sources |= {id(tensor): (tensor, {name}) for name, tensor in outputs.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operator = func.overloadpacket.__name__.removesuffix("_")
        inputs = [tensor for tensor in flatten_tensors([args, kwargs or {}]) if id(tensor) in self._sources]
        input_sources = [self._sources[id(tensor)][1] for tensor in inputs]
        sources = set().union(*input_sources)
        for tensor in flatten_tensors(result):
            self.batch_axis_count = max(self.batch_axis_count, tensor.shape.count(self._batch_size))
            if sources:
                self._sources[id(tensor)] = tensor, sources
        if {_TARGET} in input_sources:
            self.compared_outputs |= {name for name in sources if name is not None}
        has_reduced_input = any(tensor.numel() % self._batch_size for tensor in inputs)
        if has_reduced_input:
            is_scaling = len(inputs) == 1 and (
                operator == "mul" or (operator == "div" and inputs[0] is args[0])
            )
            self.is_nonlinear_in_batch |= not (func.is_view or is_scaling or operator in _LINEAR_OPERATORS)
        self._record_target_usage(operator, args, result, sources)
        return result

    def _record_target_usage(self, operator: str, args: Any, result: Any, sources: set[str | None]) -> None:
        """Record what a call of `operator`, whose arguments depend on `sources`, implies about the target."""
        if operator == "_to_copy" and args[0].is_floating_point():
            self.converts_to_integers |= result.dtype == torch.int64
        elif operator == "binary_cross_entropy_with_logits":
            self.uses_binary_logits = True
        elif operator == "binary_cross_entropy":
            self.uses_binary_probabilities = True
            self.probability_outputs |= {name for name in sources - self._sigmoid_sources if name is not None}
        elif operator == "sigmoid":
            self._sigmoid_sources |= sources
        elif operator in ("nll_loss_forward", "nll_loss2d_forward"):
            _, _, weights, reduction, ignore_index = args
            self.candidate_ignored_labels.append(ignore_index)
            self.uses_unreduced_cross_entropy |= reduction == _NO_REDUCTION
            if weights is not None and reduction == _MEAN_REDUCTION and id(weights) not in self._sources:
                self.class_weights = tuple(weights.tolist())
        elif operator in _COMPARISON_OPERATORS and sources == {_TARGET} and isinstance(args[1], int):
            self.candidate_ignored_labels += [args[1], -1, IGNORE_INDEX]


def find_ignored_labels(
    compute_loss: Callable[[Tensor, Tensor], Tensor],
    logits: Tensor,
    label_shape: tuple[int, ...],
    class_axis: int,
    candidates: list[int],
) -> tuple[int, ...]:
    """Return those of `candidates` at whose positions `compute_loss(logits, labels)` has no gradient."""
    class_count = logits.shape[class_axis]
    ignored_labels = []
    for candidate in sorted(set(candidates)):
        other_label = class_count - 2 if candidate == class_count - 1 else class_count - 1
        labels = torch.full((len(logits), *label_shape), other_label)
        labels[0] = candidate
        probe_logits = torch.zeros_like(logits, requires_grad=True)
        try:
            with wrap_user_errors("The loss"):
                (gradient,) = torch.autograd.grad(compute_loss(probe_logits, labels), probe_logits)
        except FedgeError:
            continue  # The loss does not accept this label.
        if gradient[1:].any() and not gradient[0].any():
            ignored_labels.append(candidate)
    return tuple(ignored_labels)
