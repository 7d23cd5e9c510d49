"""Models of other frameworks, and a comparison of one simulated round with the framework's own step.

Each `measure_*` function returns the largest absolute difference between the two sets of new weights.
"""

import copy
import importlib
import io
import warnings

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from sklearn.base import is_classifier
from torch import nn

from broker_server import simulate
from broker_server.importers import prefer_torch_backend

prefer_torch_backend()
keras = importlib.import_module("keras")

LEARNING_RATE = 0.1
EXAMPLE_COUNT = 10


def sample_inputs(shape, token_count=0):
    """Return seeded examples of `shape`: integers below `token_count` if it is given, or else floats."""
    rng = np.random.default_rng(0)
    size = (EXAMPLE_COUNT, *shape)
    return rng.integers(0, token_count, size) if token_count else rng.normal(size=size).astype(np.float32)


def sample_labels(class_count):
    """Return labels in which every class occurs."""
    return np.arange(EXAMPLE_COUNT) % class_count


def simulate_step(original, x, y, **tables):
    """Simulate one step of SGD on the batch (`x`, `y`), with the job's further `tables`."""
    job = {
        "rounds": 1,
        "training": {"batch_size": 0, "learning_rate": LEARNING_RATE},
        "compression": {"codec": "none"},
    }
    return simulate(job | tables, data=[(x, y)], model=original)


def compute_max_error(actual_arrays, expected_arrays, initial_arrays):
    """Return the largest difference between the first two lists. The step must have changed a weight."""
    triples = list(zip(actual_arrays, expected_arrays, initial_arrays, strict=True))
    assert max(np.abs(expected - initial).max() for _, expected, initial in triples) > 1e-4
    return max(np.abs(actual - expected).max() for actual, expected, _ in triples)


def measure_keras_step(model, x, y, loss, **tables):
    """Compare with `train_on_batch`."""
    model.compile(keras.optimizers.SGD(LEARNING_RATE), loss)
    initial_weights = model.get_weights()
    result = simulate_step(model, x, y, **tables)
    model.train_on_batch(x, y)
    expected_weights = model.get_weights()
    model.set_weights(initial_weights)
    return compute_max_error(result.load_into(model).get_weights(), expected_weights, initial_weights)


def list_estimator_weights(estimator):
    """Return the weights and intercepts of a linear model or an MLP."""
    if hasattr(estimator, "coefs_"):
        return [*estimator.coefs_, *estimator.intercepts_]
    return [estimator.coef_, np.asarray(estimator.intercept_)]


def measure_sklearn_step(estimator, x, y):
    """Compare with `partial_fit`, after a first `fit`. An SGD estimator steps on one example."""
    is_mlp = hasattr(estimator, "hidden_layer_sizes")
    if is_mlp:
        estimator.set_params(solver="sgd", momentum=0, learning_rate_init=LEARNING_RATE)
    elif "learning_rate" in estimator.get_params():
        estimator.set_params(learning_rate="constant", eta0=LEARNING_RATE)
    with warnings.catch_warnings(action="ignore"):
        estimator.set_params(max_iter=1, random_state=0).fit(x.astype(np.float64), y)
    if not is_mlp:
        x, y = x[:1] * 3, y[1:2] if is_classifier(estimator) else y[:1] + 1
    actual = simulate_step(estimator, x, y).load_into(copy.deepcopy(estimator))
    expected = copy.deepcopy(estimator).partial_fit(x.astype(np.float64), y)
    return compute_max_error(*map(list_estimator_weights, (actual, expected, estimator)))


def export_module(module, x, batch_size=None, **options):
    """Return `module` as an ONNX model with its parameters unfolded. By default the batch axis is dynamic."""
    example = torch.from_numpy(x[: batch_size or 2])
    with warnings.catch_warnings(action="ignore"):
        if options.get("dynamo"):
            options["dynamic_shapes"] = None if batch_size else ({0: "batch"},)
            return torch.onnx.export(module.eval(), (example,), verbose=False, **options).model_proto
        file = io.BytesIO()
        options = {"dynamo": False, "do_constant_folding": False, "input_names": ["x"]} | options
        options["dynamic_axes"] = None if batch_size else {"x": [0]}
        torch.onnx.export(module.eval(), (example,), file, **options)
    return onnx.load_from_string(file.getvalue())


def measure_onnx_step(module, model, x, y, /, **tables):
    """Compare the step of the ONNX `model` with that of the torch `module` from which it was exported."""
    initial_state = copy.deepcopy(module.state_dict())
    trained = simulate_step(model, x, y, **tables).load_into(copy.deepcopy(model))
    output = module.train()(torch.from_numpy(x))
    ends_in_softmax = isinstance(list(module.modules())[-1], nn.Softmax)
    F.cross_entropy(output.log() if ends_in_softmax else output, torch.from_numpy(y)).backward()
    torch.optim.SGD(module.parameters(), LEARNING_RATE).step()
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in trained.graph.initializer}
    state = module.state_dict()
    names = [name for name, tensor in state.items() if tensor.is_floating_point()]
    return compute_max_error(
        [arrays[name] for name in names],
        [state[name].numpy() for name in names],
        [initial_state[name].numpy() for name in names],
    )


class RecurrentClassifier(nn.Module):
    def __init__(self, layer_type, **options):
        super().__init__()
        self.recurrent = layer_type(4, 6, batch_first=True, **options)
        self.head = nn.Linear(12 if options.get("bidirectional") else 6, 3)

    def forward(self, x):
        return self.head(self.recurrent(x)[0][:, -1])


class SharedLayerClassifier(nn.Module):
    """Has a constant buffer, a reshape by the batch size, and a layer that is applied twice."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(4, 1))
        self.convolution = nn.Conv1d(4, 2, 3, padding=1)
        self.norm = nn.BatchNorm1d(2)
        self.projection = nn.Linear(10, 3)
        self.shared = nn.Linear(3, 3)
        self.final = nn.Softmax(1)

    def forward(self, x):
        x = self.norm(self.convolution((x - self.mean) / 2).relu())
        x = self.projection(x.view(x.size(0), -1))
        return self.final(self.shared(self.shared(x).tanh()))
