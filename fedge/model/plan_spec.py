"""The contents of a plan, and the shapes, padding and memory of the batches that its graphs take."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedge.errors import FedgeError
from fedge.model.batch import (
    IGNORE_INDEX,
    MASK_NAME,
    TOKENS_NAME,
    Arrays,
    RowSource,
    count_rows,
    get_port_values,
    resize_axis,
)
from fedge.model.frozen_prefix import FrozenPrefix
from fedge.model.frozen_weights import FrozenIndex
from fedge.model.graph import ConstantTensor, Graph
from fedge.model.input_spec import TensorSpec, convert_group
from fedge.model.layout import Layout, TensorInfo, Vector
from fedge.model.metric_spec import MetricSpec
from fedge.model.onnx_session import Allocation

MICRO_BATCH_BYTES = 2**27  # The working memory for one micro-batch.
_MAX_MICRO_BATCH_SIZE = 256
_MAX_PLANNED_EXAMPLE_BYTES = 3 * 2**20
# The model, a working copy, the result, the gradient, its temporaries, and the two moments of Adam.
DEFAULT_VECTOR_COUNT = 8
_SESSION_OVERHEAD_BYTES = 2**23


def get_input_name(name: str) -> str:
    """Return the name that the state dict entry `name` has in the graphs."""
    return f"model/{name}"


class RandomInput(msgspec.Struct, frozen=True, array_like=True):
    """A flat input of the gradient graph, which is filled with new random numbers at every step."""

    name: str
    kind: Literal["uniform", "normal"]
    fixed_size: int
    size_per_example: int

    def draw_values(self, size: int, rng: np.random.Generator) -> Vector:
        """Return `size` random values from `rng`."""
        sample = rng.random if self.kind == "uniform" else rng.standard_normal
        return sample(size, dtype=np.float32)


class Adapter(msgspec.Struct, frozen=True, array_like=True):
    """The contents of the files in which peft saves a model's adapter, without the weights."""

    config: str  # The text of adapter_config.json.
    state_dict_names: dict[str, str]  # Maps each key of adapter_model.safetensors to one of the state dict.


class PlanSpec(msgspec.Struct, frozen=True, eq=False, dict=True, weakref=True, forbid_unknown_fields=True):
    """The fields of a `Plan`, and what they imply for batches of examples."""

    tensors: tuple[TensorInfo, ...] = msgspec.field(name="tensors")
    # Maps each state dict key, in order, to the first key of the same tensor. They differ for tied weights.
    state_dict_names: dict[str, str] = msgspec.field(name="names")
    # Shared by all graphs. Frozen tensors are stored here under `get_input_name(name)`.
    constants: dict[str, ConstantTensor] = msgspec.field(name="constants")
    # With named inputs or targets, `x` and `y` are the first of each.
    x: TensorSpec = msgspec.field(name="x")
    # None if the input is its own target.
    y: TensorSpec | None = msgspec.field(name="y")
    loss: str = msgspec.field(name="loss")
    # 0 unless the model is a classifier.
    class_count: int = msgspec.field(name="classes")
    # Each class's weight in the denominator of the mean loss. Empty if the weights are equal.
    class_weights: tuple[float, ...] = msgspec.field(name="shares")
    # Whether a batch's gradient is the weighted mean of its micro-batches' gradients.
    is_separable: bool = msgspec.field(name="separable")
    # The working memory that each example of a batch adds.
    example_bytes: int = msgspec.field(name="example_bytes")
    random_inputs: tuple[RandomInput, ...] = msgspec.field(default=(), name="noise")
    # (weights, x, y, random inputs, scale) -> (loss, scale × gradients, updated buffers)
    gradient_graph: Graph | None = msgspec.field(default=None, name="gradient")
    # (module outputs, x, y) -> (loss, one gradient per module output)
    criterion_graph: Graph | None = msgspec.field(default=None, name="criterion")
    # (weights, x, y) -> (loss, and for a classifier the logits with the class axis last)
    evaluation_graph: Graph | None = msgspec.field(default=None, name="evaluation")
    # (weights, x) -> module outputs
    inference_graph: Graph | None = msgspec.field(default=None, name="inference")
    # UNSET leaves these out of the encoding, which keeps the digest of a plan that does not need them.
    # (module outputs, x, y) -> loss. Set if a data set's loss is not the mean of its batches' losses.
    whole_set_loss: Graph | msgspec.UnsetType = msgspec.field(default=msgspec.UNSET, name="whole_set_loss")
    # The index of the output of `inference_graph` that the metrics use.
    output_index: int | msgspec.UnsetType = msgspec.field(default=msgspec.UNSET, name="output_index")
    named_inputs: dict[str, TensorSpec] | msgspec.UnsetType = msgspec.field(
        default=msgspec.UNSET, name="inputs"
    )
    named_targets: dict[str, TensorSpec] | msgspec.UnsetType = msgspec.field(
        default=msgspec.UNSET, name="targets"
    )
    # The value of `model.target`, unless it is "label" or "input".
    target_kind: Literal["probabilities", "next_token"] | msgspec.UnsetType = msgspec.field(
        default=msgspec.UNSET, name="target_kind"
    )
    # The minimum length to which a batch is padded. Set if an input has a varying axis.
    min_length: int | msgspec.UnsetType = msgspec.field(default=msgspec.UNSET, name="min_length")
    # For each random input, terms (c, i, j) that each add c * batch_size**i * length**j to its size.
    random_size_terms: dict[str, tuple[tuple[int, int, int], ...]] | msgspec.UnsetType = msgspec.field(
        default=msgspec.UNSET, name="noise_terms"
    )
    # Set if it is faster to compute the output of the frozen layers once for each example.
    frozen_prefix: FrozenPrefix | msgspec.UnsetType = msgspec.field(default=msgspec.UNSET, name="prefix")
    # Set in a download whose frozen tensors are in a separate blob. `constants` has placeholders for them.
    frozen_index: FrozenIndex | msgspec.UnsetType = msgspec.field(default=msgspec.UNSET, name="frozen")
    # Set by a device that is short of memory.
    max_micro_batch_size: int | msgspec.UnsetType = msgspec.field(default=msgspec.UNSET, name="micro_batch")
    adapter: Adapter | msgspec.UnsetType = msgspec.field(default=msgspec.UNSET, name="adapter")
    metrics: MetricSpec | msgspec.UnsetType = msgspec.field(default=msgspec.UNSET, name="metrics")

    def __post_init__(self) -> None:
        if any(size < 0 for tensor in self.tensors for size in tensor.shape):
            raise ValueError("a tensor has a negative dimension")
        input_names = {get_input_name(tensor.name) for tensor in self.tensors} | self.constants.keys()
        if not input_names.issuperset(map(get_input_name, self.state_dict_names.values())):
            raise ValueError("an entry of the state dict has no tensor")

    @cached_property
    def layout(self) -> Layout:
        """The layout of `tensors` in the flat weight vector."""
        return Layout(self.tensors)

    @cached_property
    def port_specs(self) -> dict[str, TensorSpec]:
        """The spec of each input and target, under its name in the graphs."""
        return get_port_values(self.named_inputs or self.x, self.named_targets or self.y)

    @cached_property
    def length_ports(self) -> list[str]:
        """The inputs that determine a batch's length: the attention mask, or else all that vary."""
        names = [name for name, spec in self.port_specs.items() if spec.batch_length_axis and name[0] == "x"]
        return [f"x/{MASK_NAME}"] if f"x/{MASK_NAME}" in names else names

    @property
    def max_length(self) -> int:
        """The maximum size of the varying axis, or 0 if all shapes are fixed."""
        specs = (self.port_specs[name] for name in self.length_ports)
        return next((spec.shape[spec.batch_length_axis - 1] for spec in specs), 0)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example, without the batch axis."""
        return self.x.shape

    @property
    def input_dtype(self) -> str:
        """The dtype of x: "float32" or "int64"."""
        return self.x.dtype

    @property
    def has_labels(self) -> bool:
        """False if the input is its own target."""
        return self.y is not None

    @property
    def outputs_logits(self) -> bool:
        """Whether the sigmoid of the model's output predicts a numeric target."""
        return self.loss == "binary_cross_entropy"

    @property
    def ignored_labels(self) -> tuple[int, ...]:
        """The labels whose positions count in neither the loss nor the metrics."""
        if self.target_kind == "next_token":
            return (IGNORE_INDEX,)
        return self.y.ignored_labels if self.y and not self.named_targets else ()

    @cached_property
    def labels_per_example(self) -> int:
        """The number of labels in one example of the maximum length."""
        if self.target_kind == "next_token" and self.named_inputs:
            return math.prod(self.named_inputs[TOKENS_NAME].shape)
        shape = (self.y or self.x).shape
        return math.prod(shape[:-1] if self.target_kind == "probabilities" else shape)

    @property
    def label_limit(self) -> int | None:
        """The number of classes if every label must be below it and not negative, and otherwise None."""
        are_all_classes = all(0 <= label < self.class_count for label in self.ignored_labels)
        return self.class_count if self.class_count and are_all_classes and not self.target_kind else None

    @property
    def micro_batch_size(self) -> int:
        """The number of examples per run of a graph, where the result does not depend on that number."""
        max_size = self.max_micro_batch_size or _MAX_MICRO_BATCH_SIZE
        return max(1, min(max_size, MICRO_BATCH_BYTES // max(1, self.example_bytes)))

    @property
    def allocation(self) -> Allocation:
        """How sessions allocate activations. Planning gains nothing if those are large."""
        return "planned" if self.example_bytes < _MAX_PLANNED_EXAMPLE_BYTES else "arena"

    def estimate_memory(
        self, batch_size: int, example_count: int = 0, vector_count: int = DEFAULT_VECTOR_COUNT
    ) -> int:
        """Return the estimated bytes that training needs, excluding the data and the interpreter.

        A `batch_size` of 0 means one batch of all `example_count` examples.
        """
        examples_per_run = batch_size or example_count or self.micro_batch_size
        if self.is_separable:
            examples_per_run = min(examples_per_run, self.micro_batch_size)
        weight_bytes = vector_count * 4 * self.layout.size
        # Three copies: the plan's, the session's, and one that is packed for matrix products.
        constant_bytes = 3 * sum(constant.nbytes for constant in self.constants.values())
        activation_bytes = examples_per_run * self.example_bytes
        return _SESSION_OVERHEAD_BYTES + weight_bytes + constant_bytes + activation_bytes

    def take_batch(
        self, x: RowSource, y: RowSource | None, rows: NDArray[Any]
    ) -> tuple[Arrays, Arrays | None]:
        """Return the examples at the indices `rows` of a data set, padded to the longest of them."""
        inputs = x.take(rows, axis=0)
        targets = None if y is None else y.take(rows, axis=0)
        if not self.length_ports:
            return inputs, targets
        arrays = get_port_values(inputs, targets)
        specs = self.port_specs
        target_ports = [
            name for name in arrays if name[0] == "y" and name in specs and specs[name].batch_length_axis
        ]
        lengths = [specs[name].find_length(arrays[name]) for name in (*self.length_ports, *target_ports)]
        return self.resize_batch(inputs, targets, min(max(self.min_length or 1, *lengths), self.max_length))

    def resize_batch(self, x: Arrays, y: Arrays | None, length: int) -> tuple[Arrays, Arrays | None]:
        """Return the batch (`x`, `y`) with each varying axis truncated or padded to `length`."""

        def resize_group(arrays: Any, spec: Any) -> Any:
            if arrays is None:
                return None
            if isinstance(spec, dict):
                return {name: spec[name].resize_length(arrays[name], length) for name in spec}
            return spec and spec.resize_length(arrays, length)

        return resize_group(x, self.named_inputs or self.x), resize_group(y, self.named_targets or self.y)

    def split_port_values(self, values: Mapping[str, NDArray[Any]]) -> tuple[Arrays, Arrays | None]:
        """Return the batch (x, y) in `values`. This is the inverse of `get_port_values`."""
        x = {name: values[f"x/{name}"] for name in self.named_inputs or ()} or values["x"]
        return x, {name: values[f"y/{name}"] for name in self.named_targets or ()} or values.get("y")

    def get_length(self, x: Arrays) -> int:
        """Return the size of the varying axis in the batch `x`, or 0 if all shapes are fixed."""
        if not self.length_ports:
            return 0
        name = self.length_ports[0]
        return int(get_port_values(x)[name].shape[self.port_specs[name].batch_length_axis])

    def draw_random_inputs(self, x: Arrays, rng: np.random.Generator) -> dict[str, Vector]:
        """Return the gradient graph's random inputs for the batch `x`, drawn from `rng`."""
        if not self.random_inputs:
            return {}
        batch_size, length = count_rows(x), self.get_length(x)
        return {
            random_input.name: random_input.draw_values(
                self.count_random_values(random_input, batch_size, length), rng
            )
            for random_input in self.random_inputs
        }

    def count_random_values(self, random_input: RandomInput, batch_size: int, length: int) -> int:
        """Return the size of `random_input` for `batch_size` examples that are padded to `length`."""
        terms = (self.random_size_terms or {}).get(random_input.name, ())
        extra_size = sum(c * batch_size**i * length**j for c, i, j in terms)
        return random_input.fixed_size + random_input.size_per_example * batch_size + extra_size

    def get_labels(self, x: Any, y: Any) -> NDArray[Any]:
        """Return the labels of the batch (`x`, `y`) that the metrics and the class weights use."""
        if self.target_kind == "probabilities":
            return np.asarray(y.argmax(axis=-1))
        if self.target_kind != "next_token":
            return np.asarray(x if y is None else y)
        tokens = x[TOKENS_NAME] if self.named_inputs else x
        if self.named_inputs and MASK_NAME in self.named_inputs:
            tokens = np.where(x[MASK_NAME], tokens, IGNORE_INDEX)
        return resize_axis(tokens[:, 1:], 1, tokens.shape[1], IGNORE_INDEX)

    def compute_total_weight(self, x: Arrays, y: Arrays | None) -> float:
        """Return the weight of the batch (`x`, `y`) in an average of mean losses or of their gradients.

        That is the number of examples, unless the plan has class weights, or ignored or masked labels.
        """
        if self.y and self.y.allows_nan:
            return np.count_nonzero(~np.isnan(self.get_labels(x, y))) / self.labels_per_example
        if not (self.class_weights or self.ignored_labels):
            return count_rows(x)
        labels = self.get_labels(x, y)
        if self.ignored_labels:
            labels = labels[~np.isin(labels, self.ignored_labels)]
        label_weight = np.take(self.class_weights, labels).sum() if self.class_weights else labels.size
        return float(label_weight) / self.labels_per_example

    def convert_examples(self, x: Any, y: Any, source_name: str) -> tuple[Any, Any]:
        """Return `x` and `y` in the shapes and dtypes of the graphs' inputs, copying only if necessary.

        Each result is an ndarray, or `NamedArrays` if the plan names its inputs or targets. Raise FedgeError,
        with a message that starts with `source_name`, if they are invalid.
        """
        inputs = convert_group(self.named_inputs or self.x, x, "x", source_name)
        return inputs, self.convert_targets(y, len(inputs), source_name)

    def convert_targets(self, y: Any, example_count: int, source_name: str) -> Any:
        """Return the `y` of `convert_examples`, for an x of `example_count` examples."""
        if self.y is None:
            return None
        if y is None:
            raise FedgeError(
                f'{source_name} has no labels (y). If the model needs none, set model.target = "input".'
            )
        targets = convert_group(self.named_targets or self.y, y, "y", source_name)
        if len(targets) != example_count:
            raise FedgeError(f"{source_name} has {example_count} examples in x, but {len(targets)} in y.")
        return targets
