"""Export of a trained model as a standalone ONNX file that includes the job's preprocessing."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedge.errors import FedgeError
from fedge.model.graph import ELEMENT_TYPES, ConstantTensor, Graph, Node, Port, encode_onnx_model
from fedge.model.layout import CompactStruct
from fedge.model.node_builder import NodeBuilder

# Up to this |mean| / scale, rounding a raw value to float32 changes the standardized one by under 0.001.
MAX_FLOAT32_OFFSET_RATIO = 2**14
MAX_FLOAT32_INTEGER = 2**24
MAX_TOKENIZER_BYTES = 2**26
NO_PRIVACY_STATEMENT: dict[str, Any] = {
    "version": 1,
    "differential_privacy": False,
    "summary": "This model has no differential privacy guarantee, and may reveal its training data.",
}


class Preprocessing(CompactStruct, frozen=True):
    """The transformation of raw values into the model's input.

    A feature is an index on axis 1 of x, after one-hot encoding.
    """

    # One value per feature, or empty. x becomes (x - mean) / scale.
    mean: tuple[float, ...] = msgspec.field(default=(), name="mean")
    scale: tuple[float, ...] = msgspec.field(default=(), name="scale")
    # One value per feature, or empty. It replaces NaN, before scaling.
    fill: tuple[float, ...] = msgspec.field(default=(), name="fill")
    # The column names, in input order.
    columns: tuple[str, ...] = msgspec.field(default=(), name="columns")
    # Each of these columns is replaced by its one-hot encoding, whose last slot is for unlisted values.
    categories: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict, name="categories")
    classes: tuple[str, ...] = msgspec.field(default=(), name="classes")
    # These precede the ONNX graph, so an exported model has them as metadata.
    sample_rate: int = msgspec.field(default=0, name="sample_rate")
    resize: str = msgspec.field(default="", name="resize")
    tokenizer: bytes = msgspec.field(default=b"", name="tokenizer")  # A zlib-compressed tokenizer.json.
    # One value per label column, or empty. The model predicts (y - label_mean) / label_scale.
    label_mean: tuple[float, ...] = msgspec.field(default=(), name="label_mean")
    label_scale: tuple[float, ...] = msgspec.field(default=(), name="label_scale")
    # An autoencoder's score above which an example is an anomaly. It belongs to one set of weights.
    anomaly_threshold: float | None = msgspec.field(default=None, name="anomaly_threshold")
    # The privacy statement of one set of weights, as JSON. If empty, it is `NO_PRIVACY_STATEMENT`.
    privacy: str = msgspec.field(default="", name="privacy")
    # If it is not 0, standardized features are clipped to this magnitude.
    limit: float = msgspec.field(default=0.0, name="limit")

    @property
    def privacy_statement(self) -> str:
        """The model's privacy statement, as JSON."""
        return self.privacy or msgspec.json.encode(NO_PRIVACY_STATEMENT).decode()

    def get_label_scaling(self, example_shape: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the mean and the scale of each value in one example's y, as arrays of `example_shape`.

        They are 0 and 1 unless labels are standardized. A column's values are consecutive in a flattened y.
        """
        mean, scale = self.label_mean or (0.0,), self.label_scale or (1.0,)
        values = np.repeat([mean, scale], math.prod(example_shape) // len(mean), axis=1)
        return values[0].reshape(example_shape), values[1].reshape(example_shape)


def decompress_tokenizer(compressed: bytes) -> str:
    """Return the text of `Preprocessing.tokenizer`, cut off at `MAX_TOKENIZER_BYTES`."""
    try:
        return zlib.decompressobj().decompress(compressed, MAX_TOKENIZER_BYTES).decode("utf-8-sig")
    except (zlib.error, UnicodeDecodeError) as error:
        raise FedgeError(f"data.tokenizer is not a valid tokenizer.json: {error}.") from None


def get_category_input_name(column: str) -> str:
    """Return the name of an exported model's input for the categorical `column`."""
    return f"{column}_" if column in ("x", "output") else column


def export_onnx(
    graph: Graph,
    constants: Mapping[str, ConstantTensor],
    preprocessing: Preprocessing,
    reconstruction_index: int | None = None,
    prediction_index: int = 0,
) -> bytes:
    """Return an ONNX file that applies `preprocessing` and then `graph`, whose inputs are x or named.

    For an autoencoder, the output at `reconstruction_index` is converted back to the units of the raw input.
    If its size is not that of x, the first output of that size is converted. The output at
    `prediction_index` is converted to the units of the labels.
    Raise FedgeError if `preprocessing` does not match the shape or dtype of x.
    """
    metadata = _build_metadata(preprocessing)
    model_input = graph.inputs[0]
    if model_input.name != "x" or "length" in model_input.shape:  # Such inputs are never standardized.
        return encode_onnx_model(_remove_input_prefixes(graph), constants, metadata)
    builder = _ExportBuilder(model_input, preprocessing)
    preprocessed_name = builder.add_preprocessing()
    for node in graph.nodes:
        inputs = _replace_name(node.inputs, "x", preprocessed_name)
        builder.nodes.append(msgspec.structs.replace(node, inputs=inputs))

    outputs = list(graph.outputs)
    if preprocessing.mean and reconstruction_index is not None:
        for index in (reconstruction_index, *range(len(outputs))):
            if _count_example_values(outputs[index]) == _count_example_values(model_input):
                outputs[index] = builder.add_inverse_standardization(outputs[index])
                break
    if preprocessing.label_mean:
        outputs[prediction_index] = builder.add_inverse_label_scaling(outputs[prediction_index])

    exported_graph = Graph(tuple(builder.inputs), tuple(builder.nodes), tuple(outputs))
    return encode_onnx_model(exported_graph, {**constants, **builder.constants}, metadata)


def _build_metadata(preprocessing: Preprocessing) -> dict[str, str]:
    """Return the parts of `preprocessing` that a user of the exported model needs, as JSON."""
    properties: dict[str, object] = {
        "columns": preprocessing.columns,
        "categories": preprocessing.categories,
        "classes": preprocessing.classes,
        "sample_rate": preprocessing.sample_rate,
        "resize": preprocessing.resize,
        "tokenizer": preprocessing.tokenizer and msgspec.Raw(decompress_tokenizer(preprocessing.tokenizer)),
    }
    properties["privacy"] = msgspec.Raw(preprocessing.privacy_statement)
    properties = {key: value for key, value in properties.items() if value}
    if preprocessing.anomaly_threshold is not None:
        properties["anomaly_threshold"] = preprocessing.anomaly_threshold
    return {key: msgspec.json.encode(value).decode() for key, value in properties.items()}


def _remove_input_prefixes(graph: Graph) -> Graph:
    """Return `graph` with each input "x/NAME" renamed to NAME, or to NAME_ if an output has that name."""
    output_names = {port.name for port in graph.outputs}
    new_names = {}
    for port in graph.inputs:
        name = port.name.removeprefix("x/")
        new_names[port.name] = f"{name}_" if name in output_names else name
    nodes = [
        msgspec.structs.replace(node, inputs=tuple(new_names.get(name, name) for name in node.inputs))
        for node in graph.nodes
    ]
    inputs = [msgspec.structs.replace(port, name=new_names[port.name]) for port in graph.inputs]
    return Graph(tuple(inputs), tuple(nodes), graph.outputs)


def _replace_name(names: tuple[str, ...], old_name: str, new_name: str) -> tuple[str, ...]:
    return tuple(new_name if name == old_name else name for name in names)


def _count_example_values(port: Port) -> int:
    """Return the number of values per example, or 0 if an axis other than the first is dynamic."""
    return math.prod(size if isinstance(size, int) else 0 for size in port.shape[1:])


def _needs_float64(preprocessing: Preprocessing) -> bool:
    """Return whether float32 is too coarse for a raw feature. A constant feature has a scale of exactly 1."""
    return any(
        abs(mean) > (MAX_FLOAT32_INTEGER if scale == 1 else MAX_FLOAT32_OFFSET_RATIO * scale)
        for mean, scale in zip(preprocessing.mean, preprocessing.scale, strict=False)
    )


def _list_spellings(categories: Sequence[str]) -> list[list[str]]:
    """Return the strings that match each of `categories`, padded to lists of equal length.

    The case and whitespace variants are enumerated because ONNX has no portable case folding.
    """
    spelling_sets = []
    for category in categories:
        text = category.strip()
        variants = {text, text.lower(), text.upper(), text.title(), text.capitalize()}
        if re.fullmatch(r"-?\d{1,30}", text):
            variants |= {str(int(text)), f"{int(text)}.0"}
        spellings = {category}
        for variant in variants:
            spellings |= {variant, f" {variant}", f"{variant} ", f" {variant} "}
        spelling_sets.append(spellings)
    use_counts = Counter(spelling for spellings in spelling_sets for spelling in spellings)
    unambiguous = [sorted(text for text in spellings if use_counts[text] == 1) for spellings in spelling_sets]
    padded_length = max(map(len, unambiguous), default=0) + 1
    return [
        texts + [category] * (padded_length - len(texts))
        for category, texts in zip(categories, unambiguous, strict=True)
    ]


class _ExportBuilder(NodeBuilder[ConstantTensor | Sequence[str]]):
    """Builds the nodes from the raw inputs to the model's x, and their inverse for a reconstruction."""

    def __init__(self, model_input: Port, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.inputs: list[Port] = []
        self._model_input = model_input
        self._preprocessing = preprocessing
        self._example_shape = [int(size) for size in model_input.shape[1:]]
        self._raw_dtype = model_input.dtype
        if model_input.dtype == "float32" and _needs_float64(preprocessing):
            self._raw_dtype = "float64"

    def add_preprocessing(self) -> str:
        """Add the raw inputs and the preprocessing nodes, and return the name of the preprocessed value."""
        preprocessing = self._preprocessing
        model_dtype = self._model_input.dtype
        if preprocessing.categories:
            value = self._add_column_inputs()
        else:
            value = "x"
            self.inputs.append(Port("x", self._raw_dtype, self._model_input.shape))
        if model_dtype != "float32":
            if preprocessing.mean or preprocessing.scale:
                raise FedgeError("Integer inputs cannot be standardized. Remove data.standardize.")
            return value
        if preprocessing.fill:
            is_missing = self.add_node("IsNaN", value)
            value = self.add_node("Where", is_missing, self._add_feature_constant(preprocessing.fill), value)
        if preprocessing.mean:
            value = self.add_node("Sub", value, self._add_feature_constant(preprocessing.mean))
        if preprocessing.scale:
            value = self.add_node("Div", value, self._add_feature_constant(preprocessing.scale))
        if self._raw_dtype != model_dtype:
            value = self.add_node("Cast", value, to=ELEMENT_TYPES[model_dtype])
        if preprocessing.limit:
            value = self.add_node("Max", value, self._add_array(np.float32(-preprocessing.limit)))
            value = self.add_node("Min", value, self._add_array(np.float32(preprocessing.limit)))
        return value

    def add_inverse_standardization(self, output: Port) -> Port:
        """Redefine `output` as `output * scale + mean`, and return its port, with the same name and shape."""
        value = self.add_node("Cast", self._rename_output(output), to=ELEMENT_TYPES[self._raw_dtype])
        value = self.add_node("Reshape", value, self._add_array([-1, *self._example_shape]))
        value = self.add_node("Mul", value, self._add_feature_constant(self._preprocessing.scale))
        value = self.add_node("Add", value, self._add_feature_constant(self._preprocessing.mean))
        output_shape = self._add_array([-1, *output.shape[1:]])
        self.nodes.append(Node("Reshape", (value, output_shape), (output.name,)))
        return Port(output.name, self._raw_dtype, output.shape)

    def add_inverse_label_scaling(self, output: Port) -> Port:
        """Redefine `output` as `output * label_scale + label_mean`, and return its port."""
        scaling = self._preprocessing.get_label_scaling([int(size) for size in output.shape[1:]])
        mean, scale = (self._add_array(values.astype(output.dtype)) for values in scaling)
        value = self.add_node("Mul", self._rename_output(output), scale)
        self.nodes.append(Node("Add", (value, mean), (output.name,)))
        return output

    def _rename_output(self, output: Port) -> str:
        """Give the value of `output` another name in all nodes, and return that name."""
        new_name = "preprocessing/standardized_output"
        for index, node in enumerate(self.nodes):
            self.nodes[index] = msgspec.structs.replace(
                node,
                inputs=_replace_name(node.inputs, output.name, new_name),
                outputs=_replace_name(node.outputs, output.name, new_name),
            )
        return new_name

    def _add_column_inputs(self) -> str:
        """Add x for the numeric columns and a string input per categorical one, and concatenate them."""
        columns = self._preprocessing.columns
        categories = self._preprocessing.categories
        numeric_columns = [name for name in columns if name not in categories]
        feature_count = sum(len(categories[name]) + 1 if name in categories else 1 for name in columns)
        window_length = self._count_values_per_feature(feature_count)
        window_shape = (window_length,) if window_length > 1 else ()
        if numeric_columns:
            self.inputs.append(Port("x", self._raw_dtype, ("batch", len(numeric_columns), *window_shape)))
        features = []
        for name in columns:
            if name in categories:
                features.append(self._add_one_hot_input(name, window_shape))
            else:
                column_index = self._add_array([numeric_columns.index(name)])
                features.append(self.add_node("Gather", "x", column_index, axis=1))
        batch_shape = self._add_array([-1, *self._example_shape])
        return self.add_node("Reshape", self.add_node("Concat", *features, axis=1), batch_shape)

    def _add_one_hot_input(self, column: str, window_shape: tuple[int, ...]) -> str:
        """Add a string input for `column`, and return the name of its one-hot encoding."""
        input_name = get_category_input_name(column)
        self.inputs.append(Port(input_name, "string", ("batch", *window_shape)))
        categories = self._preprocessing.categories[column]
        spellings = self.register_constant([text for texts in _list_spellings(categories) for text in texts])
        # The comparison broadcasts to (batch, category, spelling, *window_shape).
        cells = self.add_node("Reshape", input_name, self._add_array([-1, 1, 1, *window_shape]))
        spellings_shape = self._add_array([len(categories), -1] + [1] * len(window_shape))
        is_equal = self.add_node("Equal", cells, self.add_node("Reshape", spellings, spellings_shape))
        matches = self.add_node("Cast", is_equal, to=ELEMENT_TYPES[self._raw_dtype])
        listed_slots = self.add_node("ReduceMax", matches, self._add_array([2]), keepdims=0)
        match_count = self.add_node("ReduceSum", listed_slots, self._add_array([1]))
        unlisted_slot = self.add_node("Sub", self._add_array(np.ones((), self._raw_dtype)), match_count)
        return self.add_node("Concat", listed_slots, unlisted_slot, axis=1)

    def _add_feature_constant(self, values: tuple[float, ...]) -> str:
        """Add one value per feature as a constant that broadcasts against a batch, and return its name."""
        repeat_count = self._count_values_per_feature(len(values))
        array = np.repeat(np.array(values, self._raw_dtype), repeat_count).reshape(self._example_shape)
        if len(values) == self._example_shape[0]:
            array = array[(slice(None), *[slice(1)] * (array.ndim - 1))]  # The other axes are broadcast.
        return self._add_array(array)

    def _count_values_per_feature(self, feature_count: int) -> int:
        """Return a feature's size in one example. The data may have fewer axes than the model's input."""
        values_per_feature, remainder = divmod(math.prod(self._example_shape), feature_count)
        if remainder:
            raise FedgeError(
                f"The data has {feature_count} features, but model.input_shape is {self._example_shape}."
            )
        return values_per_feature

    def _add_array(self, values: ArrayLike) -> str:
        return self.register_constant(ConstantTensor.from_numpy(values))

    def _make_output_names(self, output_count: int) -> tuple[str, ...]:
        """Use a prefix, so that no name collides with one in the model's graph."""
        assert output_count == 1
        return (f"preprocessing/value{len(self.nodes)}",)

    def _make_constant_name(self) -> str:
        return f"preprocessing/constant{len(self.constants)}"
