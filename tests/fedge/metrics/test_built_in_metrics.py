"""Tests of the built-in metrics of a fleet, against scikit-learn on the pooled examples."""

import msgspec
import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics

from fedge import evaluation
from fedge.errors import FedgeError
from fedge.model.onnx_export import Preprocessing
from tests.helpers.metric_sums import add_named_metrics, compile_passthrough, evaluate_fleet

CLASS_METRICS = ("precision", "recall", "f1", "per_class", "confusion_matrix")
BINARY_LOSS = "binary_cross_entropy"


def assert_class_metrics(actual, labels, predictions, average, class_count):
    scores = sklearn_metrics.precision_recall_fscore_support(
        labels, predictions, average=average, zero_division=0
    )
    assert [actual[name] for name in ("precision", "recall", "f1")] == pytest.approx(scores[:3], rel=1e-12)
    classes = np.arange(class_count)
    per_class = sklearn_metrics.precision_recall_fscore_support(
        labels, predictions, labels=classes, zero_division=0
    )
    np.testing.assert_allclose(list(actual["per_class"].values()), per_class, rtol=1e-12)
    is_multilabel = labels.ndim == 2
    compute_matrix = getattr(
        sklearn_metrics, "multilabel_confusion_matrix" if is_multilabel else "confusion_matrix"
    )
    assert actual["confusion_matrix"] == compute_matrix(labels, predictions, labels=classes).tolist()


def assert_regression_metrics(actual, targets, predictions, tolerance=1e-9):
    targets, predictions = (
        np.asarray(values, float).reshape(len(values), -1) for values in (targets, predictions)
    )
    expected = {
        "mae": sklearn_metrics.mean_absolute_error(targets, predictions),
        "rmse": sklearn_metrics.root_mean_squared_error(targets, predictions),
        "r2": sklearn_metrics.r2_score(targets, predictions),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=tolerance, abs=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_multiclass_metrics_with_absent_classes_ignored_labels_ties_and_class_weights():
    rng = np.random.default_rng(0)
    # Class 3 is never predicted, class 4 is never a label, and class 5 is neither.
    y = np.sort(rng.integers(0, 4, (700, 3)), axis=0)
    x = (rng.integers(0, 3, (700, 3, 6)) + np.eye(6)[y] - [0, 0, 0, 9, 0, 9]).astype(np.float32)
    y[rng.random(y.shape) < 0.2] = -100
    plan, weights = compile_passthrough((3, 6), class_weights=(1, 5, 1, 2, 1, 1))
    plan = add_named_metrics(plan, *CLASS_METRICS, "Top-2 accuracy", "perplexity", "accuracy")

    actual = evaluate_fleet(plan, weights, x, y)

    labels, logits = y[y >= 0], x[y >= 0].astype(float)
    assert_class_metrics(actual, labels, logits.argmax(1), "macro", 6)
    top_2_accuracy = sklearn_metrics.top_k_accuracy_score(labels, logits, k=2, labels=range(6))
    assert actual["top_2_accuracy"] == pytest.approx(top_2_accuracy, rel=1e-12)
    log_loss = sklearn_metrics.log_loss(labels, softmax(logits, 1), labels=range(6))
    assert actual["perplexity"] == pytest.approx(np.exp(log_loss), rel=1e-6)


@pytest.mark.parametrize("loss", ["cross_entropy", BINARY_LOSS])
@pytest.mark.parametrize("positive_rate", [0, 0.2])
def test_binary_metrics_are_those_of_the_positive_class(loss, positive_rate):
    rng = np.random.default_rng(1)
    labels = np.sort(rng.random(600) < positive_rate).astype(int)
    log_odds = rng.normal(2 * labels - 1, 1.5)
    x = log_odds[:, None] if loss == BINARY_LOSS else np.column_stack([0 * log_odds, log_odds])
    plan, weights = compile_passthrough(x.shape[1:], loss)
    plan = add_named_metrics(plan, *CLASS_METRICS)

    actual = evaluate_fleet(plan, weights, *plan.convert_examples(x, labels, "examples"))

    assert_class_metrics(actual, labels, (log_odds > 0).astype(int), "binary", 2)


def test_multilabel_metrics_average_over_the_labels():
    rng = np.random.default_rng(2)
    y = (rng.random((600, 4)) < [0.5, 0.1, 0.02, 0]).astype(np.float32)
    x = (rng.normal(2 * y - 1, 1) - [0, 0, 0, 99]).astype(np.float32)
    plan, weights = compile_passthrough((4,), BINARY_LOSS)

    actual = evaluate_fleet(add_named_metrics(plan, *CLASS_METRICS), weights, x, y)

    assert_class_metrics(actual, y.astype(int), (x > 0).astype(int), "macro", 4)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 1), (-1e6, 0.1), (0, 1e-9), (1e13, 1e10)])
def test_regression_metrics_at_any_offset_and_scale(offset, scale):
    rng = np.random.default_rng(3)
    y = offset + scale * np.sort(rng.normal(0, [1, 3, 0], (2000, 3)), axis=0)  # The last column is constant.
    x = y + scale * rng.normal(0, [0.5, 1, 0], y.shape)
    x, y = x.astype(np.float32), y.astype(np.float32)
    plan, weights = compile_passthrough((3,), "mse")

    actual = evaluate_fleet(add_named_metrics(plan, "mae", "rmse", "r2"), weights, x, y)

    assert_regression_metrics(actual, y, x)


def test_regression_metrics_are_in_the_units_of_standardized_labels():
    rng = np.random.default_rng(4)
    y = rng.normal(size=(500, 2, 3)).astype(np.float32)
    x = (y + rng.normal(0, 0.3, y.shape)).astype(np.float32)
    plan, weights = compile_passthrough((2, 3), "mse")
    preprocessing = Preprocessing(label_mean=(1e6, -5), label_scale=(2, 300))

    actual = evaluate_fleet(add_named_metrics(plan, "mae", "rmse", "r2"), weights, x, y, preprocessing)

    assert_regression_metrics(actual, *(values * [[2.0], [300]] + [[1e6], [-5]] for values in (y, x)))


def test_targets_of_nan_are_skipped():
    rng = np.random.default_rng(5)
    x = rng.normal(size=(600, 3)).astype(np.float32)
    y = (x + rng.normal(size=x.shape)).astype(np.float32)
    y[:400, 1] = y[:, 2] = np.nan
    plan, weights = compile_passthrough((3,), "mse", masks_labels=True)

    actual = evaluate_fleet(add_named_metrics(plan, "mae", "rmse", "r2"), weights, x, y)

    columns = [(y[start:, column], x[start:, column]) for column, start in enumerate([0, 400])]
    assert actual["mae"] == pytest.approx(np.nanmean(np.abs(x - y)))
    for name, score in ("rmse", sklearn_metrics.root_mean_squared_error), ("r2", sklearn_metrics.r2_score):
        assert actual[name] == pytest.approx(np.mean([score(*column) for column in columns]), rel=1e-5)


def test_binary_labels_of_nan_are_skipped():
    rng = np.random.default_rng(6)
    y = rng.integers(0, 2, (600, 2)).astype(np.float32)
    x = rng.normal(2 * y - 1, 2).astype(np.float32)
    y[:400, 1] = np.nan
    plan, weights = compile_passthrough((2,), BINARY_LOSS, masks_labels=True)

    actual = evaluate_fleet(add_named_metrics(plan, "f1", "confusion_matrix"), weights, x, y)

    scores = [sklearn_metrics.f1_score(y[start:, i], x[start:, i] > 0) for i, start in enumerate([0, 400])]
    assert actual["f1"] == pytest.approx(np.mean(scores))
    assert actual["accuracy"] == pytest.approx(np.mean(((x > 0) == y)[~np.isnan(y)]))


def test_an_undefined_metric_is_omitted():
    plan, weights = compile_passthrough((3,), "mse")
    plan = add_named_metrics(plan, "mae", "r2")
    y = np.ones((8, 3), np.float32)

    def list_metrics(x, y):
        return list(evaluation.compute_metrics(plan, evaluation.compute_metric_sums(plan, weights, x, y)))

    assert list_metrics(y[:0], y[:0]) == []
    assert list_metrics(y[:1], y[:1]) == ["loss", "mae"]
    assert list_metrics(y * np.inf, y) == []


def test_sums_that_no_data_could_give_are_implausible():
    plan, weights = compile_passthrough((3, 6), class_weights=(1, 5, 1, 2, 1, 1))
    extended_plan = add_named_metrics(plan, "f1", "confusion_matrix", "top_2_accuracy", "perplexity")
    sums = evaluation.compute_metric_sums(
        extended_plan, weights, np.ones((5, 3, 6), np.float32), np.ones((5, 3), np.int64)
    )
    for index in range(evaluation.get_sums_size(plan), len(sums)):
        for change in (-1e9, 0.5):
            assert not evaluation.are_sums_plausible(extended_plan, sums + change * np.eye(len(sums))[index])


def test_a_job_without_optional_metrics_keeps_its_plan_and_its_sums():
    plan, _ = compile_passthrough((2,), "cross_entropy")
    extended_plan = add_named_metrics(plan, "f1")

    for names in (), ("accuracy", "auc"):
        assert (
            add_named_metrics(extended_plan, *names).to_bytes() == plan.to_bytes() != extended_plan.to_bytes()
        )
    assert evaluation.get_sums_size(plan) == 4 + 2 * evaluation.BIN_COUNT


@pytest.mark.parametrize(
    ("loss", "class_count", "name", "message"),
    [
        ("mse", 0, "f1", '"f1", which needs a classifier'),
        ("mse", 0, "auc", "needs a classifier of two classes"),
        ("mse", 0, "f2", "evaluation.metrics can't be 'f2'"),
        ("mse", 0, "top_0_accuracy", "evaluation.metrics can't be"),
        ("mse", 0, "metrics.py:f", "which the plan in model.source lacks"),
        (BINARY_LOSS, 2, "perplexity", "needs a logit for each class"),
        ("cross_entropy", 2, "mae", "needs one numeric target"),
        ("cross_entropy", 5, "top_5_accuracy", "needs more than 5 classes"),
        ("cross_entropy", 101, "confusion_matrix", "at most 100 classes"),
        ("cross_entropy", 1001, "per_class", "at most 1,000 classes"),
        ("cross_entropy", 100_000, "recall", 'the limit is 262,144. Remove "recall"'),
    ],
)
def test_an_unsuitable_metric_is_rejected_by_name(loss, class_count, name, message):
    plan, _ = compile_passthrough(({"mse": 3, BINARY_LOSS: 4}.get(loss, 2),), loss)
    with pytest.raises(FedgeError, match=message):
        add_named_metrics(msgspec.structs.replace(plan, class_count=class_count), name)
