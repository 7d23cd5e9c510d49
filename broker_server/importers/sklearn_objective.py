"""The loss and the L2 penalty that a scikit-learn estimator minimizes, as means over the examples."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from sklearn import linear_model, neural_network
from sklearn.base import is_classifier
from torch import Tensor

from broker_server.importers.base import ImportedLoss
from fedge.errors import FedgeError
from fedge.job_spec import JobSpec

MLP_TYPES = (neural_network.MLPClassifier, neural_network.MLPRegressor)
_SGD_TYPES = (linear_model.SGDClassifier, linear_model.SGDRegressor, linear_model.Perceptron)
SUPPORTED_TYPES = (
    linear_model.LinearRegression,
    linear_model.Ridge,
    linear_model.LogisticRegression,
    *_SGD_TYPES,
    *MLP_TYPES,
)


def _compute_hinge(margin: Tensor, threshold: float) -> Tensor:
    """At the threshold itself, scikit-learn takes a step, so that a perceptron can start from zeros."""
    return torch.where(margin <= threshold, threshold - margin, 0)


# Each takes the prediction, the target, and the estimator's epsilon. A classifier's target is -1 or 1.
_SGD_LOSSES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "hinge": lambda p, y, _: _compute_hinge(p * y, 1),
    "perceptron": lambda p, y, _: _compute_hinge(p * y, 0),
    "squared_hinge": lambda p, y, _: (1 - p * y).relu().square(),
    "modified_huber": lambda p, y, _: torch.where(p * y < -1, -4 * p * y, (1 - p * y).relu().square()),
    "log_loss": lambda p, y, _: F.binary_cross_entropy_with_logits(p, (y + 1) / 2, reduction="none"),
    "squared_error": lambda p, y, _: (p - y).square() / 2,
    "huber": lambda p, y, epsilon: torch.where(
        (p - y).abs() <= epsilon, (p - y).square() / 2, epsilon * ((p - y).abs() - epsilon / 2)
    ),
    "epsilon_insensitive": lambda p, y, epsilon: ((p - y).abs() - epsilon).relu(),
    "squared_epsilon_insensitive": lambda p, y, epsilon: ((p - y).abs() - epsilon).relu().square(),
}


class Objective(NamedTuple):
    """The loss, plus `l2_coefficient` / 2 times the sum of the squared weights, without the intercepts."""

    loss: ImportedLoss
    l2_coefficient: float
    is_per_batch: bool = False  # The coefficient is divided by the number of examples in the batch.


def create_objective(estimator: Any, output_count: int, job: JobSpec) -> Objective:
    """Return the objective of the fitted `estimator`. Raise FedgeError if a plan cannot express it."""
    if getattr(estimator, "positive", False):
        _reject_option(estimator, "positive=True", "A device does not constrain weights. Remove it.")
    if isinstance(estimator, MLP_TYPES):
        return _create_mlp_objective(estimator, output_count, job)
    if isinstance(estimator, _SGD_TYPES):
        return _create_sgd_objective(estimator, output_count)
    if isinstance(estimator, linear_model.LogisticRegression):
        return _create_logistic_objective(estimator, output_count, job)
    alpha = getattr(estimator, "alpha", 0)
    if np.size(alpha) > 1:
        _reject_option(estimator, "an alpha for each target", "Give one number.")
    alpha = np.asarray(alpha).item()
    alternative = "SGDRegressor, whose alpha is relative to the mean loss"
    coefficient = _divide_by_example_count(
        2 * alpha / output_count, estimator, f"alpha={alpha}", alternative, job
    )
    return Objective(ImportedLoss("mse"), coefficient)


def _create_mlp_objective(estimator: Any, output_count: int, job: JobSpec) -> Objective:
    """scikit-learn's gradient sums over the outputs, where the built-in losses take the mean."""
    if getattr(estimator, "loss", "") == "poisson":
        _reject_option(estimator, 'loss="poisson"', 'Use "squared_error".')
    if not is_classifier(estimator):
        loss = ImportedLoss(
            "mse", "sklearn:squared_error", lambda p, y: (p - y.reshape(p.shape)).square().sum(1).mean() / 2
        )
    elif estimator.out_activation_ == "softmax":
        loss = ImportedLoss("cross_entropy")
    elif output_count == 1:
        loss = ImportedLoss("binary_cross_entropy")
    else:
        loss = ImportedLoss(
            "binary_cross_entropy",
            "sklearn:log_loss",
            lambda p, y: F.binary_cross_entropy_with_logits(p, y) * output_count,
        )
    if job.privacy.unit != "example" or not estimator.alpha:
        return Objective(loss, estimator.alpha, is_per_batch=True)
    # DP-SGD computes each example's gradient alone, and divides their sum by the expected batch size.
    if not job.training.batch_size:
        advice = 'With privacy.unit = "example", set training.batch_size, or alpha=0.'
        _reject_option(estimator, f"alpha={estimator.alpha}, which it divides by the batch size", advice)
    return Objective(loss, estimator.alpha / job.training.batch_size)


def _create_sgd_objective(estimator: Any, output_count: int) -> Objective:
    """Beyond two classes, each output is a binary classifier of one class against the rest."""
    if getattr(estimator, "average", False):
        _reject_option(estimator, "average", "A device does not average its steps. Remove it.")
    if getattr(estimator, "learning_rate", "") in ("pa1", "pa2"):
        _reject_option(estimator, "a passive-aggressive learning_rate", "Remove it.")
    _reject_l1_penalty(estimator, {"l1": 1, "elasticnet": estimator.l1_ratio}.get(estimator.penalty, 0))
    compute_losses = _SGD_LOSSES[estimator.loss]
    epsilon = estimator.epsilon
    name = f"sklearn:{estimator.loss}"
    coefficient = estimator.alpha if estimator.penalty else 0.0
    if not is_classifier(estimator):
        loss = ImportedLoss("mse", name, lambda p, y: compute_losses(p, y.reshape(p.shape), epsilon).mean())
        return Objective(loss, coefficient)
    class_weights = _get_class_weights(estimator)
    negative_weight = class_weights[0] if output_count == 1 else 1.0
    positive_weights = class_weights[-output_count:]

    def compute_loss(scores: Tensor, labels: Tensor) -> Tensor:
        is_positive = _encode_labels(labels, output_count)
        weights = is_positive * torch.tensor(positive_weights) + (1 - is_positive) * negative_weight
        return (compute_losses(scores, 2 * is_positive - 1, epsilon) * weights).sum(1).mean()

    return Objective(ImportedLoss(_get_cross_entropy_name(output_count), name, compute_loss), coefficient)


def _create_logistic_objective(estimator: Any, output_count: int, job: JobSpec) -> Objective:
    # Before scikit-learn 1.8, `penalty` selects the kind, and `l1_ratio` applies only to "elasticnet".
    penalty = getattr(estimator, "penalty", "deprecated")
    strength = 0.0 if penalty is None else 1 / estimator.C
    if strength:
        _reject_l1_penalty(estimator, {"l1": 1, "l2": 0}.get(penalty, estimator.l1_ratio))
        if estimator.solver == "liblinear" and estimator.fit_intercept:
            _reject_option(estimator, 'solver="liblinear"', "It penalizes the intercept. Use another solver.")
    alternative = 'C=numpy.inf, or SGDClassifier(loss="log_loss"), whose alpha is relative to the mean loss'
    coefficient = _divide_by_example_count(strength, estimator, f"C={estimator.C}", alternative, job)
    built_in_name = _get_cross_entropy_name(output_count)
    if estimator.class_weight is None:
        return Objective(ImportedLoss(built_in_name), coefficient)
    class_weights = _get_class_weights(estimator)

    def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
        """Unlike torch's weighted cross entropy, this is not divided by the total weight of the batch."""
        one_hot = _encode_labels(labels, output_count)
        if output_count == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
            one_hot = torch.cat([1 - one_hot, one_hot], 1)
        return -(logits.log_softmax(1) * one_hot * torch.tensor(class_weights)).sum(1).mean()

    return Objective(ImportedLoss(built_in_name, "sklearn:log_loss", compute_loss), coefficient)


def _get_cross_entropy_name(output_count: int) -> str:
    return "binary_cross_entropy" if output_count == 1 else "cross_entropy"


def _encode_labels(labels: Tensor, output_count: int) -> Tensor:
    """Return 1 for the output of each example's class, and else 0. A sole output is the second class's."""
    return labels[:, None] if output_count == 1 else (labels[:, None] == torch.arange(output_count)).float()


def _get_class_weights(estimator: Any) -> Sequence[float]:
    if estimator.class_weight == "balanced":
        advice = "It depends on the whole fleet's labels. Give a dict; `fedge describe` reports the counts."
        _reject_option(estimator, 'class_weight="balanced"', advice)
    return [float((estimator.class_weight or {}).get(label, 1)) for label in estimator.classes_]


def _divide_by_example_count(
    strength: float, estimator: Any, option: str, alternative: str, job: JobSpec
) -> float:
    """Convert the `strength` of a penalty on the summed loss to that of a penalty on the mean loss."""
    if not strength:
        return 0.0
    if not job.model.example_count:
        _reject_option(
            estimator,
            f"{option}, which weighs its penalty against the loss summed over all examples",
            "Set model.example_count to the number of training examples in the fleet, which "
            f"`fedge describe` reports. Or use {alternative}.",
        )
    return strength / job.model.example_count


def _reject_l1_penalty(estimator: Any, l1_ratio: float | None) -> None:
    if l1_ratio:
        advice = (
            "scikit-learn truncates weights to exactly 0, and a gradient step does not. Use an L2 penalty."
        )
        _reject_option(estimator, "an L1 penalty", advice)


def _reject_option(estimator: Any, option: str, advice: str) -> NoReturn:
    raise FedgeError(f"{type(estimator).__name__} has {option}. {advice}")
