"""Adds an autoencoder's anomaly score, and its comparison with the threshold, to an inference graph."""

import numpy as np
from msgspec import UnsetType

from fedge.errors import FedgeError
from fedge.model.graph import ConstantTensor, Graph, Node, Port
from fedge.model.metric_spec import MetricSpec
from fedge.model.onnx_export import Preprocessing

MISSING_THRESHOLD_REASON = (
    "it has no anomaly threshold, since no evaluation has measured finite errors of its weights. Use "
    "best.safetensors if the run has one, or train another round with examples in evaluation.holdout."
)


def is_threshold_missing(metrics: MetricSpec | UnsetType, preprocessing: Preprocessing | None) -> bool:
    """Return whether `metrics` has `anomaly_quantile`, but `preprocessing` has no threshold."""
    has_threshold = preprocessing and preprocessing.anomaly_threshold is not None
    return bool(metrics and metrics.anomaly_quantile and not has_threshold)


def get_anomaly_threshold(preprocessing: Preprocessing | None) -> float:
    """Return the threshold in `preprocessing`. Raise FedgeError if it has none."""
    if not preprocessing or preprocessing.anomaly_threshold is None:
        raise FedgeError(f"The model cannot be exported: {MISSING_THRESHOLD_REASON}")
    return preprocessing.anomaly_threshold


def add_anomaly_outputs(
    graph: Graph,
    constants: dict[str, ConstantTensor],
    reconstruction_index: int,
    outputs_logits: bool,
    threshold: float,
) -> Graph:
    """Return `graph` with the outputs "score" and "is_anomaly". Add their constants to `constants`.

    The score is the mean squared error of an example's reconstruction, as in `fedge.metrics.anomaly`.
    """
    reconstruction = graph.outputs[reconstruction_index].name
    value_count = np.prod(np.array(graph.inputs[0].shape[1:], np.int64))
    arrays = {
        "anomaly/shape": np.array([-1, value_count]),
        "anomaly/axes": np.array([1]),
        "anomaly/threshold": np.array(threshold, np.float32),
    }
    nodes = [
        Node("Sigmoid" if outputs_logits else "Identity", (reconstruction,), ("anomaly/reconstruction",)),
        Node("Reshape", ("anomaly/reconstruction", "anomaly/shape"), ("anomaly/prediction",)),
        Node("Reshape", ("x", "anomaly/shape"), ("anomaly/target",)),
        Node("Sub", ("anomaly/prediction", "anomaly/target"), ("anomaly/error",)),
        Node("Mul", ("anomaly/error", "anomaly/error"), ("anomaly/square",)),
        Node("ReduceMean", ("anomaly/square", "anomaly/axes"), ("score",), {"keepdims": 0}),
        # The negation makes a score of NaN an anomaly.
        Node("LessOrEqual", ("score", "anomaly/threshold"), ("anomaly/is_normal",)),
        Node("Not", ("anomaly/is_normal",), ("is_anomaly",)),
    ]
    outputs = [Port("score", "float32", ("batch",)), Port("is_anomaly", "bool", ("batch",))]
    constants |= {name: ConstantTensor.from_numpy(array) for name, array in arrays.items()}
    return Graph(graph.inputs, (*graph.nodes, *nodes), (*graph.outputs, *outputs))
