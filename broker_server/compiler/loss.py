"""Builds the job's loss as a function of the module's output, and infers the target that it requires."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from broker_server.compiler import outputs
from broker_server.compiler.loss_analysis import LossObserver, find_ignored_labels
from broker_server.compiler.torch_internals import map_tensors
from fedge import plugins, settings
from fedge.errors import FedgeError
from fedge.model.batch import IGNORE_INDEX
from fedge.model.graph import ConstantTensor
from fedge.model.input_spec import TensorSpec

_PROBABILITY_MARGIN = 1e-4
_REGRESSION_LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": F.mse_loss,
    "mae": F.l1_loss,
    "huber": F.huber_loss,
}


@dataclass(frozen=True)
class Objective:
    """A loss function, the target that it takes, and how the metrics interpret the module's output."""

    compute_loss: Callable[[Any, Any], Tensor]  # Takes the module's output and the target.
    target_spec: TensorSpec
    class_count: int = 0  # This is 0 unless the task is classification.
    class_axis: int = -1
    class_weights: tuple[float, ...] = ()
    output_name: str = ""  # The output that the metrics use.
    outputs_probabilities: bool = False  # That output holds the probability of the positive class.
    is_nonlinear_in_batch: bool = False  # The loss is known not to be a mean over the examples.

    def compute_logits(self, output: Any) -> Tensor:
        """Return the logits in the module's `output`, with the class axis last."""
        scores = outputs.select_output(output, self.output_name).movedim(self.class_axis, -1)
        if not self.outputs_probabilities:
            return scores
        # The margin absorbs float32 rounding near 1, and keeps the logit of 0.5 at 0.
        log_positive = (scores * (1 + 2 * _PROBABILITY_MARGIN) + 1e-30).log()
        log_negative = (1 + _PROBABILITY_MARGIN - scores).log()
        return log_positive - log_negative


def create_objective(
    model: settings.Model,
    base_directory: Path,
    module: nn.Module,
    x: Tensor,
    output: Any,
    ends_in_convolution: bool,
) -> Objective:
    """Return the objective for `model.loss`, given the `output` of `module` for the batch `x`.

    A custom loss is loaded relative to `base_directory`. `ends_in_convolution` resolves an ambiguous class
    axis. Raise FedgeError if the loss, the output and the settings in `model` are incompatible.
    """
    candidate_names = outputs.list_candidate_outputs(output, len(x), model.output)
    if model.class_weights and model.loss not in ("cross_entropy", "binary_cross_entropy"):
        raise FedgeError("model.class_weights needs the loss cross_entropy or binary_cross_entropy.")
    if ":" in model.loss:
        loss_function = load_custom_loss(model.loss, base_directory)
        return _create_custom_objective(model, loss_function, x, output, candidate_names, ends_in_convolution)
    if model.target in ("probabilities", "next_token") and model.loss != "cross_entropy":
        raise FedgeError(f'model.target = "{model.target}" needs the loss cross_entropy, or a custom loss.')
    if model.target == "input" and model.loss != "cross_entropy":
        reconstruction_names = [
            name for name in candidate_names if outputs.select_output(output, name).numel() == x.numel()
        ]
        candidate_names = reconstruction_names or candidate_names
    output_name = outputs.resolve_output_name(output, candidate_names)
    prediction = outputs.select_output(output, output_name)
    output_shape = tuple(prediction.shape[1:])

    if model.loss == "cross_entropy":
        class_axis = _infer_class_axis(output_shape, tuple(x.shape[1:]), ends_in_convolution)
        objective = _create_cross_entropy_objective(output_shape, class_axis, model)
        outputs.reject_final_activation(module, prediction, model.loss, ("softmax",))
    elif model.loss == "binary_cross_entropy":
        objective = _create_binary_cross_entropy_objective(output_shape, model)
        outputs.reject_final_activation(module, prediction, model.loss, ("sigmoid", "softmax"))
    elif model.loss in _REGRESSION_LOSSES:
        regression_loss = partial(_compute_regression_loss, _REGRESSION_LOSSES[model.loss])
        objective = Objective(regression_loss, TensorSpec(output_shape, "float32"))
    else:
        raise FedgeError(
            f'model.loss is "{model.loss}". It must be cross_entropy, binary_cross_entropy, mse, mae, huber, '
            'or a function such as "losses.py:focal".'
        )
    if model.target == "input":
        if objective.target_spec.dtype == "int64" and x.is_floating_point():
            raise FedgeError('With model.target = "input" and float inputs, set model.loss = "mse".')
        if math.prod(objective.target_spec.shape) != x[0].numel():
            raise FedgeError(
                f'With model.target = "input" the output must match the input, {list(x.shape[1:])}, '
                f"but it has shape {list(output_shape)}."
            )

    def compute_loss(output: Any, target: Tensor) -> Tensor:
        return objective.compute_loss(outputs.select_output(output, output_name), target)

    return replace(objective, compute_loss=compute_loss, output_name=output_name)


def load_custom_loss(reference: str, base_directory: Path) -> Any:
    """Return the function that `reference` names, or an instance if it names a class."""
    loss_function = plugins.load_object(reference, base_directory)
    return loss_function() if isinstance(loss_function, type) else loss_function


def _infer_class_axis(
    output_shape: tuple[int, ...], input_shape: tuple[int, ...], ends_in_convolution: bool
) -> int:
    """Return the class axis of a batch of outputs: 1 as in a convolution, or -1 as in a sequence model.

    The shapes are those of one example. The output's other axes should match axes of the input.
    """
    position_rank = len(output_shape) - 1
    if position_rank < 1:
        return -1
    matches_classes_last = output_shape[:-1] == input_shape[:position_rank]
    matches_classes_first = output_shape[1:] == input_shape[-position_rank:]
    if matches_classes_first == matches_classes_last:
        return 1 if ends_in_convolution else -1
    return 1 if matches_classes_first else -1


def _infer_label_spec(output_shape: tuple[int, ...], class_axis: int) -> tuple[TensorSpec, int]:
    """Return the spec of the class labels for one example's `output_shape`, and the number of classes."""
    if class_axis == 1:
        class_count, *label_shape = output_shape
    else:
        *label_shape, class_count = output_shape
    return TensorSpec(tuple(label_shape), "int64", ConstantTensor.from_numpy(class_count - 1)), class_count


def _create_probability_spec(output_shape: tuple[int, ...], class_axis: int) -> TensorSpec:
    if class_axis != -1 or math.prod(output_shape[-1:]) < 2:
        raise FedgeError(
            'model.target = "probabilities" needs a logit for each class on the last axis of the output, '
            f"which has shape {list(output_shape)}."
        )
    return TensorSpec(output_shape, "float32", ConstantTensor.from_numpy(1))


def _validate_class_weights(class_weights: tuple[float, ...] | None, class_count: int) -> None:
    if class_weights is not None and (len(class_weights) != class_count or not any(class_weights)):
        raise FedgeError(
            f"model.class_weights needs {class_count} numbers, one for each class, and not all 0."
        )


def _compute_regression_loss(loss: Callable[..., Tensor], prediction: Tensor, target: Tensor) -> Tensor:
    return loss(prediction, target.reshape(prediction.shape).float())


def _create_cross_entropy_objective(
    output_shape: tuple[int, ...], class_axis: int, model: settings.Model
) -> Objective:
    if not output_shape or _infer_label_spec(output_shape, class_axis)[1] < 2:
        raise FedgeError(
            "cross_entropy needs an output for each class, but the model has one output. "
            'Set model.loss = "binary_cross_entropy" for two classes, or "mse" to predict a number.'
        )
    spec, class_count = _infer_label_spec(output_shape, class_axis)
    class_weights = model.class_weights
    _validate_class_weights(class_weights, class_count)
    if model.target == "probabilities":
        weights = None if class_weights is None else torch.tensor(class_weights).float()

        def compute_soft_loss(prediction: Tensor, probabilities: Tensor) -> Tensor:
            terms = prediction.log_softmax(-1) * probabilities
            return (terms if weights is None else terms * weights).sum() / -(terms.numel() // class_count)

        return Objective(compute_soft_loss, _create_probability_spec(output_shape, class_axis), class_count)
    allows_padding = bool(spec.shape) and model.target != "input"
    if allows_padding:
        spec = TensorSpec(spec.shape, spec.dtype, spec.max_values, (IGNORE_INDEX,))

    def compute_loss(prediction: Tensor, labels: Tensor) -> Tensor:
        logits = prediction.movedim(class_axis, -1).reshape(-1, class_count)
        indices = labels.clamp_min(0) if allows_padding else labels
        log_likelihoods = logits.log_softmax(1).gather(1, indices.reshape(-1, 1))
        label_weights = (labels >= 0).reshape(-1, 1).float() if allows_padding else None
        if class_weights is not None:
            weights = F.embedding(indices.reshape(-1), torch.tensor(class_weights)[:, None].float())
            label_weights = weights if label_weights is None else label_weights * weights
        if label_weights is None:
            return log_likelihoods.sum() / -labels.numel()
        # This matches torch, except that the loss is 0 instead of NaN if all label weights are 0.
        return (log_likelihoods * label_weights).sum() / -label_weights.sum().clamp_min(1e-30)

    return Objective(compute_loss, spec, class_count, class_axis, class_weights or ())


def _create_binary_cross_entropy_objective(output_shape: tuple[int, ...], model: settings.Model) -> Objective:
    class_weights = model.class_weights
    _validate_class_weights(class_weights, 2)

    def compute_loss(logits: Tensor, target: Tensor) -> Tensor:
        target = target.reshape(logits.shape).float()
        label_weights = None
        if class_weights is not None:
            negative_weight, positive_weight = class_weights
            label_weights = negative_weight + (positive_weight - negative_weight) * target
        return F.binary_cross_entropy_with_logits(logits, target, label_weights)

    target_shape = () if output_shape == (1,) else output_shape
    class_count = 2 if model.target == "label" else 0
    return Objective(
        compute_loss, TensorSpec(target_shape, "float32", ConstantTensor.from_numpy(1)), class_count
    )


class _LossTrial(NamedTuple):
    """A successful call of a custom loss with one candidate output and target."""

    # The lowest penalty wins. In order of importance: the output is not compared with the target, the
    # number of batch axes that broadcasting created, and the loss converts a float target to integers.
    penalty: tuple[bool, int, bool]
    objective: Objective
    observer: LossObserver


def _list_candidate_targets(
    model: settings.Model, x: Tensor, output_shape: tuple[int, ...], class_axis: int
) -> list[tuple[TensorSpec, int]]:
    """Return each plausible target for `output_shape` with its class count, in order of preference."""
    if model.target == "input":
        dtype: Literal["float32", "int64"] = "float32" if x.is_floating_point() else "int64"
        return [(TensorSpec(tuple(x.shape[1:]), dtype), 0)]
    if model.target == "probabilities":
        return [(_create_probability_spec(output_shape, class_axis), output_shape[-1])]
    if model.target == "next_token" and output_shape:
        return [_infer_label_spec(output_shape, class_axis)]
    elementwise_target = (TensorSpec(output_shape, "float32"), 0)
    if not output_shape:
        return [elementwise_target]
    label_spec, class_count = _infer_label_spec(output_shape, class_axis)
    reduced_target = (TensorSpec(label_spec.shape, "float32"), 0)
    if class_count > 1:
        return [reduced_target, (label_spec, class_count), elementwise_target]
    return [elementwise_target, reduced_target]


def _create_custom_objective(
    model: settings.Model,
    loss_function: Any,
    x: Tensor,
    output: Any,
    candidate_names: list[str],
    ends_in_convolution: bool,
) -> Objective:
    """Call `loss_function` with each candidate target, and select the first that needs no broadcasting.

    Of the outputs in `candidate_names`, only those that the loss compares with the target determine the
    target's shape.
    """

    def compute_loss(output: Any, target: Tensor) -> Tensor:
        loss: Tensor = loss_function(output, target).reshape(())
        return loss

    named_outputs = outputs.get_named_outputs(output)
    trials = []
    error_messages = []
    for name in candidate_names:
        output_shape = tuple(named_outputs[name].shape[1:])
        class_axis = _infer_class_axis(output_shape, tuple(x.shape[1:]), ends_in_convolution)
        for spec, class_count in _list_candidate_targets(model, x, output_shape, class_axis):
            target = torch.zeros(len(x), *spec.shape, dtype=getattr(torch, spec.dtype))
            try:
                with plugins.wrap_user_errors(model.loss), LossObserver(named_outputs, target) as observer:
                    loss = loss_function(output, target)
            except FedgeError as error:
                error_messages.append(str(error))
                continue
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                error_messages.append(
                    f"{model.loss} must return one number as a tensor, such as losses.mean()."
                )
                continue
            is_binary = observer.uses_binary_logits or observer.uses_binary_probabilities
            is_elementwise = math.prod(output_shape) == math.prod(spec.shape)
            if is_binary and is_elementwise and not class_count and model.target == "label":
                spec = TensorSpec(spec.shape, "float32", ConstantTensor.from_numpy(1))
                class_count = 2
            converts_target = observer.converts_to_integers and spec.dtype == "float32"
            penalty = (name not in observer.compared_outputs, observer.batch_axis_count, converts_target)
            objective = Objective(compute_loss, spec, class_count, class_axis, output_name=name)
            trials.append(_LossTrial(penalty, objective, observer))
    if not trials:
        raise FedgeError(
            "\n".join([f"{model.loss} failed with each kind of target:", *dict.fromkeys(error_messages)])
        )

    _, objective, observer = _select_best_trial(trials, output)
    objective = replace(objective, is_nonlinear_in_batch=observer.is_nonlinear_in_batch)
    if objective.class_count and objective.target_spec.dtype == "int64":
        return _add_label_weights(objective, observer, output)
    if objective.class_count and observer.uses_binary_probabilities:
        # If the loss applies the sigmoid itself, the output holds logits.
        return replace(objective, outputs_probabilities=objective.output_name in observer.probability_outputs)
    return objective


def _select_best_trial(trials: list[_LossTrial], output: Any) -> _LossTrial:
    """Return the first trial with the lowest penalty. Raise FedgeError if a classifier's outputs tie."""
    lowest_penalty = min(trial.penalty for trial in trials)
    trials_by_output: dict[str, _LossTrial] = {}
    for trial in trials:
        if trial.penalty == lowest_penalty:
            trials_by_output.setdefault(trial.objective.output_name, trial)
    output_names = list(trials_by_output)
    if any(trial.objective.class_count for trial in trials_by_output.values()):
        return trials_by_output[outputs.resolve_output_name(output, output_names)]
    return trials_by_output[output_names[0]]


def _add_label_weights(objective: Objective, observer: LossObserver, output: Any) -> Objective:
    """Return `objective` with the class weights and the ignored labels of its custom loss."""
    logits = outputs.select_output(output, objective.output_name)

    def compute_loss(probe_logits: Tensor, labels: Tensor) -> Tensor:
        probe_output = map_tensors(
            lambda tensor: probe_logits if tensor is logits else tensor.detach(), output
        )
        return objective.compute_loss(probe_output, labels)

    spec = objective.target_spec
    candidates = observer.candidate_ignored_labels
    if not spec.shape and observer.uses_unreduced_cross_entropy and not observer.is_nonlinear_in_batch:
        # A loss such as focal loss inherits torch's default ignore_index, but divides by the batch size.
        # Accepting that label would make micro-batching inexact. With one label per example, the built-in
        # cross entropy rejects it too.
        candidates = [label for label in candidates if label != IGNORE_INDEX]
    ignored_labels = find_ignored_labels(compute_loss, logits, spec.shape, objective.class_axis, candidates)
    if ignored_labels:
        spec = TensorSpec(spec.shape, spec.dtype, spec.max_values, ignored_labels)
    class_weights = observer.class_weights if len(observer.class_weights) == objective.class_count else ()
    return replace(objective, target_spec=spec, class_weights=class_weights)
