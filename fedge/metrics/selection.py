"""Adds a job's optional metrics to its plan, and builds the groups that compute them."""

import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

import msgspec

from fedge.errors import FedgeError
from fedge.metrics import classification, names, regression
from fedge.metrics.anomaly import AnomalyThreshold
from fedge.metrics.custom import CustomMetricGroup
from fedge.metrics.group import MetricGroup
from fedge.model.metric_spec import MetricSpec
from fedge.model.plan import Plan
from fedge.settings import Evaluation

MAX_SUM_COUNT = 2**18  # For all optional metrics together. Under secure aggregation, each takes 8 bytes.
# These bound a line of metrics.jsonl.
MAX_PER_CLASS_COUNT = 1000
MAX_CONFUSION_CLASS_COUNT = 100

_REGRESSION_GROUPS: dict[str, Callable[[regression.Prediction], MetricGroup]] = {
    "mae": regression.MeanAbsoluteError,
    "rmse": regression.RootMeanSquaredError,
    "r2": regression.RSquared,
}
_groups_by_plan: WeakKeyDictionary[Plan, list[MetricGroup]] = WeakKeyDictionary()


def add_metrics(plan: Plan, settings: Evaluation) -> Plan:
    """Return `plan` with exactly the metrics in `settings`. It must already have the custom ones' graphs.

    Raise FedgeError if one of them does not suit the model, or exceeds a limit.
    """
    keys = names.list_metric_keys(settings)
    compiled_metrics = plan.metrics.custom if plan.metrics else {}
    for key in keys:
        if key in names.DEFAULT_METRICS and key not in list_default_metrics(plan):
            kind = "a classifier" if key == "accuracy" else "a classifier of two classes"
            raise FedgeError(f'evaluation.metrics has "{key}", which needs {kind}. Remove it.')
        if names.is_custom_metric(key) and key not in compiled_metrics:
            raise FedgeError(
                f'evaluation.metrics has "{key}", which the plan in model.source lacks. '
                "Run `fedge compile` on a job that lists it."
            )
    optional_keys = [key for key in keys if key not in names.DEFAULT_METRICS]
    if not (optional_keys or settings.anomaly_quantile):
        return msgspec.structs.replace(plan, metrics=msgspec.UNSET) if plan.metrics else plan
    spec = MetricSpec(
        names=tuple(key for key in optional_keys if not names.is_custom_metric(key)),
        custom={key: compiled_metrics[key] for key in optional_keys if names.is_custom_metric(key)},
        anomaly_quantile=settings.anomaly_quantile,
        prediction_index=_find_prediction_index(plan),
    )
    plan = msgspec.structs.replace(plan, metrics=spec)
    get_metric_groups(plan)
    return plan


def list_default_metrics(plan: Plan) -> list[str]:
    """Return the keys of the metrics that every evaluation of `plan` reports."""
    if plan.class_count == 2:
        return list(names.DEFAULT_METRICS)
    return ["loss", "accuracy"] if plan.class_count else ["loss"]


def list_optional_metrics(plan: Plan) -> list[str]:
    """Return the keys of the other metrics that `plan` reports."""
    if not (spec := plan.metrics):
        return []
    return [*spec.names, *spec.custom, *([names.ANOMALY_THRESHOLD] if spec.anomaly_quantile else [])]


def list_minimized_metrics(plan: Plan) -> tuple[str, ...]:
    """Return the keys of the metrics of `plan` for which lower is better."""
    keys = list_default_metrics(plan) + list_optional_metrics(plan)
    return tuple(key for key in keys if not names.is_higher_better(plan, key))


def get_metric_groups(plan: Plan) -> list[MetricGroup]:
    """Return the cached groups of `plan`, in the order of their sums. Raise FedgeError as `add_metrics`."""
    if not plan.metrics:
        return []
    if plan not in _groups_by_plan:
        _groups_by_plan[plan] = _build_groups(plan, plan.metrics)
    return _groups_by_plan[plan]


def _build_groups(plan: Plan, spec: MetricSpec) -> list[MetricGroup]:
    groups_by_key: dict[str, MetricGroup] = {}
    for key in spec.names:
        if key in _REGRESSION_GROUPS:
            subject = f'evaluation.metrics has "{key}", which'
            groups_by_key[key] = _REGRESSION_GROUPS[key](_get_prediction(plan, spec, subject))
            continue
        group = _build_classifier_group(plan, key)
        if key not in names.CLASS_METRICS or groups_by_key.keys().isdisjoint(names.CLASS_METRICS):
            groups_by_key[key] = group
    for key, metric in spec.custom.items():
        groups_by_key[key] = CustomMetricGroup(key, metric, spec.prediction_index)
    if spec.anomaly_quantile:
        if plan.has_labels:
            raise FedgeError('evaluation.anomaly_quantile needs an autoencoder. Set model.target = "input".')
        prediction = _get_prediction(plan, spec, "evaluation.anomaly_quantile")
        groups_by_key[names.ANOMALY_THRESHOLD] = AnomalyThreshold(prediction, spec.anomaly_quantile)

    sum_count = sum(group.size for group in groups_by_key.values())
    if sum_count > MAX_SUM_COUNT:
        largest_key = max(groups_by_key, key=lambda key: groups_by_key[key].size)
        raise FedgeError(
            f"evaluation.metrics needs {sum_count:,} sums from each device, and the limit is "
            f'{MAX_SUM_COUNT:,}. Remove "{largest_key}", which needs {groups_by_key[largest_key].size:,}.'
        )
    return list(groups_by_key.values())


def _build_classifier_group(plan: Plan, key: str) -> MetricGroup:
    """Return the group that computes the metric `key`. Raise FedgeError if `plan` cannot have it."""
    subject = f'evaluation.metrics has "{key}", which'
    if not plan.class_count:
        raise FedgeError(f"{subject} needs a classifier, but the loss {plan.loss} has no classes. Remove it.")
    # A binary cross entropy has float labels, and one logit for each.
    binary_spec = plan.y if plan.y and plan.y.dtype == "float32" and not plan.target_kind else None
    if key == "perplexity":
        if binary_spec:
            raise FedgeError(f"{subject} needs a logit for each class, as cross_entropy takes. Remove it.")
        return classification.Perplexity()
    if k := names.parse_top_k(key):
        if plan.class_count <= max(k, 2):
            raise FedgeError(
                f"{subject} needs more than {max(k, 2)} classes, but the model has {plan.class_count}. "
                'Lower the number, or use "accuracy".'
            )
        return classification.TopKAccuracy(k)

    is_multilabel = bool(
        binary_spec
        and len(binary_spec.shape) == 1
        and plan.labels_per_example > 1
        and not binary_spec.batch_length_axis
    )
    class_count = plan.labels_per_example if is_multilabel else plan.class_count
    max_class_counts = {
        "per_class": MAX_PER_CLASS_COUNT,
        "confusion_matrix": MAX_PER_CLASS_COUNT if is_multilabel else MAX_CONFUSION_CLASS_COUNT,
    }
    if class_count > max_class_counts.get(key, class_count):
        raise FedgeError(
            f"{subject} takes at most {max_class_counts[key]:,} classes, but the model has {class_count:,}. "
            'Remove it, and use "f1".'
        )
    if key == "confusion_matrix":
        return classification.ConfusionMatrix(class_count, is_multilabel)
    return classification.ClassCounts(class_count, is_multilabel)


def _get_prediction(plan: Plan, spec: MetricSpec, subject: str) -> regression.Prediction:
    if spec.prediction_index is None:
        raise FedgeError(
            f"{subject} needs one numeric target of a fixed shape, and an output of the same size that "
            "predicts it. Remove it, or set model.output."
        )
    return regression.Prediction(spec.prediction_index, plan.labels_per_example, plan.outputs_logits)


def _find_prediction_index(plan: Plan) -> int | None:
    """Return the index of the output that predicts a numeric target, or None if there is no such output."""
    target_spec = plan.y or plan.x
    is_numeric = not (plan.class_count or plan.named_targets) and target_spec.dtype == "float32"
    if not (is_numeric and plan.inference_graph) or target_spec.batch_length_axis:
        return None
    output_index = plan.output_index or 0
    outputs = plan.inference_graph.outputs
    # An autoencoder's custom loss may compare any output of the input's size with it.
    for index in (output_index,) if plan.has_labels else (output_index, *range(len(outputs))):
        shape = outputs[index].shape
        value_count = math.prod(size if isinstance(size, int) else 0 for size in shape[1:])
        if shape[:1] == ("batch",) and value_count == plan.labels_per_example:
            return index
    return None
