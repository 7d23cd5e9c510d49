"""The part of a plan that names a job's optional metrics, and holds the graphs of the user's own."""

import msgspec

from fedge.model.graph import ConstantTensor, Graph
from fedge.settings import NonNegativeInt, OpenFraction

# The inputs that hold a size of the batch, each as an int64 array of one element.
EXAMPLE_COUNT_PORT = "example_count"
LENGTH_PORT = "length"


class CustomMetric(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A user's metric, divided at its sums and means over the examples."""

    # (module outputs, x, y, sizes) -> one batch's sums and means, each of a fixed shape
    sums_graph: Graph = msgspec.field(name="sums")
    # The outputs of `sums_graph` that are means, which are weighted by the size of their batch.
    mean_names: tuple[str, ...] = msgspec.field(name="means")
    # (the sums and means of all examples, the example count) -> the metric
    result_graph: Graph = msgspec.field(name="result")
    constants: dict[str, ConstantTensor] = msgspec.field(name="constants")
    is_higher_better: bool = msgspec.field(name="higher_is_better")

    def __post_init__(self) -> None:
        if not all(
            isinstance(size, int) and size > 0 for port in self.sums_graph.outputs for size in port.shape
        ):
            raise ValueError("a sum of a custom metric has no fixed shape")


class MetricSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The metrics that evaluation computes in addition to the loss, the accuracy and the AUC."""

    # The keys of the built-in metrics, and the custom metrics by key.
    names: tuple[str, ...] = msgspec.field(default=(), name="names")
    custom: dict[str, CustomMetric] = msgspec.field(default_factory=dict, name="custom")
    anomaly_quantile: OpenFraction | None = msgspec.field(default=None, name="anomaly_quantile")
    # The index of the output of `inference_graph` that has one number for each value of the target.
    prediction_index: NonNegativeInt | None = msgspec.field(default=None, name="prediction_index")
