"""Compares the graphs that use fedge's kernels with onnxruntime's standard operators and with torch."""

import math
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from broker_server.compiler import compile_model
from fedge.errors import FedgeError
from fedge.model.graph import CONV_HINT, LSTM_HINT, ConstantTensor, Graph, KernelNode, Node, Port
from fedge.model.kernels import optimize_gradient_graph, remove_hints
from fedge.model.kernels.fusion import fuse_elementwise_nodes
from fedge.model.kernels.shape_inference import infer_values
from fedge.model.node_builder import NodeBuilder
from fedge.model.onnx_session import measure_value_shapes, run_graph
from fedge.settings import Model
from tests.helpers import models
from tests.helpers.compiled_models import assert_matches_autograd, compile_zoo_model, sample_examples


def build_feed(plan, weights, batch_size):
    x, y = sample_examples(plan, batch_size)
    random_inputs = plan.draw_random_inputs(x, np.random.default_rng(0))
    feed = plan.build_feed(weights) | random_inputs | {"x": x, "scale": np.ones((), np.float32)}
    return feed if y is None else feed | {"y": y}


def run_fused(builder, feed, outputs, thread_count=1):
    """Return the values `outputs` of `builder`, with and without fusion."""
    shapes = {name: array.shape for name, array in feed.items()}
    inputs = tuple(Port(name, "float32", shape) for name, shape in shapes.items())
    values = infer_values(Graph(inputs, tuple(builder.nodes), ()), builder.constants, shapes)
    ports = tuple(Port(name, "float32", values.shapes[name]) for name in outputs)
    graph = remove_hints(Graph(inputs, tuple(builder.nodes), ports))
    nodes = fuse_elementwise_nodes(graph, values, builder.producers, thread_count)
    assert any(isinstance(node, KernelNode) for node in nodes)
    return [run_graph(version, builder.constants, feed) for version in (Graph(inputs, nodes, ports), graph)]


def assert_outputs_match(actual_outputs, expected_outputs, tolerance):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=tolerance * (np.abs(expected).max() + 0.1), rtol=0)


def add_random_expression(builder, rng, left, right):
    def add_constant(values):
        return builder.register_constant(ConstantTensor.from_numpy(values))

    kind = rng.integers(6)
    if kind == 0:
        return builder.add_node(str(rng.choice(["Abs", "Erf", "Neg", "Relu", "Sigmoid", "Tanh"])), left)
    if kind == 1:
        axes = add_constant(rng.choice(4, rng.integers(1, 4), replace=False) - 4 * rng.integers(2))
        return builder.add_node(
            str(rng.choice(["ReduceMean", "ReduceSum"])), builder.add_node("Tanh", left), axes
        )
    if kind == 2:
        # The inputs are compared, because rounding could change a comparison of computed values.
        condition = builder.add_node(str(rng.choice(["Less", "GreaterOrEqual", "Equal"])), "x0", "x1")
        is_negative = builder.add_node("Not", builder.add_node("Greater", "x2", add_constant(np.float32(0))))
        condition = builder.add_node(str(rng.choice(["And", "Or", "Xor"])), condition, is_negative)
        return builder.add_node(
            "Where", condition, *rng.permutation([left, right, add_constant(np.float32(0))])[:2].tolist()
        )
    if kind == 3:
        square = builder.add_node("Pow", right, add_constant(np.float32(2)))
        return builder.add_node(
            "Div",
            left,
            builder.add_node("Sqrt", builder.add_node("Add", square, add_constant(np.float32(1)))),
        )
    return builder.add_node(str(rng.choice(["Add", "Sub", "Mul", "Max", "Min"])), left, right)


@pytest.mark.parametrize("seed", range(30))
def test_random_expressions_with_broadcasts_and_sums_match_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    # The last shape is large enough for several threads.
    shape = rng.permutation([(1, 2, 3, 1), (3, 5, 7, 16), (2, 3, 19, 601), (11, 23, 29, 37)][seed % 4])
    input_shapes = [shape, *(np.where(rng.random(4) < 0.6, shape, 1) for _ in range(3))]
    feed = {
        f"x{index}": rng.standard_normal(sizes, np.float32).round(1)
        for index, sizes in enumerate(input_shapes)
    }
    builder = NodeBuilder()
    names = list(feed)
    for _ in range(25):
        names.append(add_random_expression(builder, rng, str(rng.choice(names[-3:])), str(rng.choice(names))))
    assert_outputs_match(*run_fused(builder, feed, names[-1:3:-5], thread_count=1 + seed % 3), tolerance=2e-4)


def test_functions_have_a_small_relative_error_and_propagate_nan(simd_level):
    magnitudes = np.concatenate(
        [np.geomspace(1e-30, 80, 2000), np.linspace(0, 5, 2000), [1e4, np.inf, np.nan]]
    )
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    references = {
        "Exp": np.exp,
        "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "Tanh": np.tanh,
        "Erf": np.vectorize(math.erf),
        "Relu": lambda x: np.maximum(x, 0),
    }
    builder = NodeBuilder()
    outputs = [builder.add_node(operator, "x") for operator in references]
    results, _ = run_fused(builder, {"x": x}, outputs)
    for result, (operator, reference) in zip(results, references.items(), strict=True):
        with np.errstate(all="ignore"):
            expected = reference(x.astype(np.float64))
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=0, err_msg=operator)


@pytest.fixture(scope="module")
def convolution_plan():
    """A plan with dense, grouped and depthwise convolutions, large enough for several threads and strips."""
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 58, 3, padding=1), nn.Tanh(),
        nn.Conv2d(58, 58, 5, 2, 2, groups=58), nn.Hardswish(),
        nn.Conv2d(58, 21, (2, 5), (1, 2), (3, 1)), nn.Tanh(),
        nn.Conv2d(21, 15, 3, 1, 2, 2, groups=3), nn.Conv2d(15, 1, (3, 1)), nn.Conv2d(1, 3, 2, 3),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(),
    )  # fmt: skip
    return module, *compile_model(Model(input_shape=(3, 13, 22)), Path(), 0, module)


@pytest.mark.parametrize("batch_size", [1, 19])
def test_convolution_kernels_match_autograd(convolution_plan, batch_size, simd_level):
    module, plan, weights = convolution_plan
    assert sum(node.operator == CONV_HINT for node in plan.gradient_graph.nodes) == 15
    x, y = sample_examples(plan, batch_size)
    assert_matches_autograd(
        plan, weights, module, lambda output: F.cross_entropy(output, torch.from_numpy(y)), x, y
    )


@pytest.mark.parametrize("seed", range(40))
def test_convolution_passes_match_torch_for_random_windows(seed):
    rng = np.random.default_rng(seed)
    groups, channels, batch_size = rng.integers(1, [4, 4, 20]).tolist()
    filters = int(rng.choice([1, 1, 3, 9]))
    kernel, stride, dilation, padding = rng.integers(
        [[1], [1], [1], [0]], [[7], [5], [4], [6]], (4, 2)
    ).tolist()
    sizes = [(kernel[axis] - 1) * dilation[axis] + int(rng.integers(1, 12)) for axis in range(2)]
    torch.manual_seed(seed)
    x = torch.randn(batch_size, groups * channels, *sizes, requires_grad=True)
    weight = torch.randn(groups * filters, channels, *kernel, requires_grad=True)
    y = F.conv2d(x, weight, None, stride, padding, dilation, groups)
    gradient = torch.randn_like(y)
    y.backward(gradient)

    def split_groups(tensor, axis, *order):
        return tensor.unflatten(axis, (groups, -1)).permute(order)

    x_last, y_last, gradient_last, x_gradient = (t.permute(1, 2, 3, 0) for t in (x, y, gradient, x.grad))
    filters_last = [split_groups(tensor, 0, 0, 2, 3, 4, 1) for tensor in (weight, weight.grad)]
    passes = [
        (x_last, split_groups(weight, 0, 0, 1, 3, 2, 4), y_last),
        (gradient_last, filters_last[0], x_gradient),
        (x_last, split_groups(gradient, 1, 1, 3, 4, 0, 2), filters_last[1]),
    ]
    axes = np.transpose([sizes, y.shape[2:], kernel, stride, padding, dilation]).ravel().tolist()
    for index, tensors in enumerate(passes):
        first, second, expected = (tensor.detach().contiguous().numpy() for tensor in tensors)
        node = KernelNode(
            "Kernel", ("a", "b"), ("y",), {"code": (1, 2, index, groups, channels, filters, *axes)}
        )
        inputs = Port("a", "float32", first.shape), Port("b", "float32", second.shape)
        graph = Graph(inputs, (node,), (Port("y", "float32", ("channels", "positions", "last")),))
        (actual,) = run_graph(graph, {}, {"a": first, "b": second})
        assert_outputs_match([actual.ravel()], [expected.ravel()], 1e-5)


class StackedLstm(nn.Module):
    """Uses every input and output of an LSTM. No size is a multiple of a vector's."""

    def __init__(self):
        super().__init__()
        self.first = nn.LSTM(3, 5, bias=False)
        self.second = nn.LSTM(5, 70, batch_first=True, bidirectional=True)
        self.initial_states = nn.Parameter(torch.randn(2, 2, 1, 70))

    def forward(self, x):
        states = self.initial_states.expand(-1, -1, len(x), -1)
        _, (hidden, _) = first_results = self.first(x.transpose(0, 1))
        output, final_states = self.second(first_results[0].transpose(0, 1), (states[0], states[1]))
        return torch.cat([output.mean(1), hidden[0], final_states[0][0], final_states[1][1]], 1)


@pytest.fixture(scope="module")
def lstm_plan():
    torch.manual_seed(0)
    module = StackedLstm()
    return module, *compile_model(Model(input_shape=(4, 3)), Path(), 0, module)


@pytest.mark.parametrize("batch_size", [1, 71, 300])  # The weights' gradient takes 1, 2 and 4 chunks.
def test_lstm_kernels_match_autograd(lstm_plan, batch_size, simd_level):
    module, plan, weights = lstm_plan
    assert sum(node.operator == LSTM_HINT for node in plan.gradient_graph.nodes) == 6
    assert "Gemm" not in {node.operator for node in optimize_gradient_graph(plan, 1).nodes}
    x, y = sample_examples(plan, batch_size)
    assert_matches_autograd(
        plan, weights, module, lambda output: F.cross_entropy(output, torch.from_numpy(y)), x, y
    )


@pytest.mark.parametrize("fixture_name", ["convolution_plan", "lstm_plan"])
def test_several_threads_give_the_results_of_the_standard_operators(fixture_name, request):
    _, plan, weights = request.getfixturevalue(fixture_name)
    feed = build_feed(plan, weights, 41)
    graphs = optimize_gradient_graph(plan, thread_count=4), remove_hints(plan.gradient_graph)
    assert_outputs_match(*(run_graph(graph, plan.constants, feed) for graph in graphs), tolerance=1e-5)


def test_convolution_beyond_the_kernels_size_limit_uses_standard_operators(convolution_plan, monkeypatch):
    _, plan, weights = convolution_plan
    feed = build_feed(plan, weights, 3)
    unlimited = optimize_gradient_graph(plan, thread_count=1)
    monkeypatch.setattr("fedge.model.kernels._UNSUPPORTED_SIZES", range(50, 2**31))
    graphs = optimize_gradient_graph(plan, thread_count=1), unlimited
    kernel_kinds = [[node.attributes.get("code", [0])[0] for node in graph.nodes] for graph in graphs]
    assert 0 < kernel_kinds[0].count(1) < kernel_kinds[1].count(1)
    assert_outputs_match(*(run_graph(graph, plan.constants, feed) for graph in graphs), tolerance=1e-5)


@pytest.mark.parametrize(
    ("kernel_shape", "options"),
    [
        ((3, 3), {"padding": 1}),
        ((5, 2), {"padding": (3, 0), "stride": (1, 2)}),
        ((4, 3), {"dilation": (1, 2)}),
    ],
)
def test_winograd_convolution_matches_autograd(kernel_shape, options, monkeypatch):
    monkeypatch.setattr("broker_server.compiler.ops.winograd._ACTIVATION_COST", -1000)
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(2, 3, 1), nn.Conv2d(3, 4, kernel_shape, **options), nn.Tanh(), nn.Flatten()
    )
    plan, weights = compile_model(Model(input_shape=(2, 9, 6)), Path(), 0, module)
    hints = [node for node in plan.gradient_graph.nodes if node.operator == CONV_HINT]
    assert {hint.attributes["parameters"][1] for hint in hints} == {kernel_shape[0] + 3}  # The group count.
    x, y = sample_examples(plan, 5)
    assert_matches_autograd(
        plan, weights, module, lambda output: F.cross_entropy(output, torch.from_numpy(y)), x, y
    )


@pytest.mark.parametrize("name", models.ZOO)
def test_inferred_shapes_equal_those_that_onnxruntime_computes(name):
    _, plan, weights = compile_zoo_model(name)
    feed = build_feed(plan, weights, 4)
    expected_shapes = measure_value_shapes(plan.gradient_graph, plan.constants, feed)
    values = infer_values(
        plan.gradient_graph, plan.constants, {name: array.shape for name, array in feed.items()}
    )
    assert {name: values.shapes.get(name) for name in expected_shapes} == expected_shapes


def test_batch_norm_and_its_activation_store_one_tensor_in_each_direction():
    module = nn.Sequential(nn.Conv1d(2, 5, 1), nn.BatchNorm1d(5), nn.ReLU(), nn.Conv1d(5, 3, 1), nn.Flatten())
    plan, weights = compile_model(Model(input_shape=(2, 11)), Path(), 0, module)
    shapes = measure_value_shapes(plan.gradient_graph, plan.constants, build_feed(plan, weights, 4))
    nodes = optimize_gradient_graph(plan, thread_count=1).nodes
    stored_names = [name for node in nodes if node.operator != "Reshape" for name in node.outputs]
    # The convolution's output without and with its bias, the activation, and three gradients.
    assert sum(math.prod(shapes.get(name, ())) == 5 * 11 * 4 for name in stored_names) <= 6


def test_plan_cannot_call_a_kernel():
    node = KernelNode("Kernel", ("x",), ("y",), {"code": (0, 1)})
    with pytest.raises(msgspec.ValidationError, match="Kernel is not supported"):
        msgspec.msgpack.decode(msgspec.msgpack.encode(node), type=Node)


@pytest.mark.parametrize(
    "edit_parameters",
    [
        lambda values: (),
        lambda values: (3, *values[1:]),
        lambda values: (*values[:-1], -1),
        lambda values: (*values[:-3], 0, *values[-2:]),
        lambda values: (values[0], values[1] + 1, *values[2:]),
        lambda values: (values[0], 2**40, *values[2:]),
    ],
)
@pytest.mark.parametrize("fixture_name", ["convolution_plan", "lstm_plan"])
def test_hint_with_invalid_parameters_is_rejected(fixture_name, edit_parameters, request):
    _, plan, weights = request.getfixturevalue(fixture_name)
    nodes = tuple(
        Node(
            node.operator,
            node.inputs,
            node.outputs,
            {"parameters": edit_parameters(node.attributes["parameters"])},
        )
        if node.operator in (CONV_HINT, LSTM_HINT)
        else node
        for node in plan.gradient_graph.nodes
    )
    plan = msgspec.structs.replace(
        plan, gradient_graph=msgspec.structs.replace(plan.gradient_graph, nodes=nodes)
    )
    with pytest.raises(FedgeError, match=r"code of a kernel is invalid|cannot take inputs of the shapes"):
        run_graph(optimize_gradient_graph(plan, thread_count=1), plan.constants, build_feed(plan, weights, 2))


@pytest.mark.parametrize("layout", ["rows", "columns", "dilated"])
def test_convolution_whose_buffers_exceed_the_address_space_is_an_error(layout):
    size = 5_000_000
    long_axis = (size, size, size, 1, 0, 2**30 if layout == "dilated" else 1)
    axes = [long_axis, (1, 1, 1, 1, 0, 1)][:: 1 if layout == "rows" else -1]
    batch_size = 1 if layout == "rows" else 4
    filter_count = 1 if layout == "dilated" else 2  # A single filter needs only a padded row.
    feed = {"x": np.zeros((1, size, batch_size), np.float32), "weight": np.zeros(filter_count * size, "f")}
    node = KernelNode(
        "Kernel", tuple(feed), ("y",), {"code": (1, 1, 0, 1, 1, filter_count, *axes[0], *axes[1])}
    )
    ports = [Port(name, "float32", feed.get(name, feed["x"]).shape) for name in ("x", "weight", "y")]
    with pytest.raises(FedgeError, match="no memory for its buffers"):
        run_graph(Graph(tuple(ports[:2]), (node,), (ports[2],)), {}, feed)
