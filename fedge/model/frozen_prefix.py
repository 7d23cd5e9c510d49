"""The division of a plan into a frozen prefix, which maps one example to its features, and a head."""

import msgspec

from fedge.model.graph import Graph
from fedge.settings import PositiveInt


class FrozenPrefix(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The graphs that replace a plan's own if the features of each example are computed separately."""

    # These run in order on a batch of one, and read the plan's inputs and earlier segments' outputs. The last
    # has one output, the features. Opening a session copies its weights several times, hence the segments.
    segments: tuple[Graph, ...] = msgspec.field(name="segments")
    # The number of float32 features of one example.
    feature_count: PositiveInt = msgspec.field(name="feature_count")
    # The memory for the activations of the segments.
    working_bytes: int = msgspec.field(name="working_bytes")
    # The plan's fields of the same names, for a model whose input x is the features.
    gradient_graph: Graph = msgspec.field(name="gradient")
    evaluation_graph: Graph = msgspec.field(name="evaluation")
    inference_graph: Graph = msgspec.field(name="inference")
    example_bytes: int = msgspec.field(name="example_bytes")

    def __post_init__(self) -> None:
        if not self.segments or len(self.segments[-1].outputs) != 1:
            raise ValueError("the frozen prefix must have one output")
        # A generator would carry state from one example to the next, which DP-SGD does not allow.
        if any(node.operator.startswith("Random") for graph in self.segments for node in graph.nodes):
            raise ValueError("the frozen prefix draws random numbers")
