"""Compares one training step of imported models with their own framework's. The target is 1e-5.

python -m benchmarks.compiler.importers [NAME_PREFIX ...]

The cases "onnx-dynamo" need onnxscript, and "real" downloads two pretrained models.
"""

import copy
import sys
from functools import partial

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from sklearn import linear_model, neural_network
from torch import nn

from tests.helpers import imported_models as models
from tests.helpers.imported_models import keras, sample_inputs, sample_labels

TARGET = 1e-5
layers = keras.layers


def measure_keras(shape, build_layers, loss="sparse_categorical_crossentropy", y=None, token_count=0):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape, dtype="int32" if token_count else None), *build_layers()])
    y = sample_labels(3) if y is None else y
    return models.measure_keras_step(model, sample_inputs(shape, token_count), y, loss)


class Attention(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 4)
        self.norm = layers.LayerNormalization()

    def build(self, input_shape):
        self.attention.build(input_shape, input_shape)
        self.norm.build(input_shape)

    def call(self, x):
        return self.norm(x + self.attention(x, x, use_causal_mask=True))


def create_head():
    return layers.Dense(3, "softmax")


def list_keras_cases():
    targets = sample_inputs((2,))
    one_hot = np.eye(3, dtype=np.float32)[sample_labels(3)]
    binary = sample_labels(2).astype(np.float32)[:, None]
    cases = {
        "cnn": ((8, 8, 3), lambda: [
            layers.Rescaling(0.5), layers.Conv2D(4, 3, strides=2, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(6), layers.SeparableConv2D(4, 3, padding="same", activation="gelu"),
            layers.MaxPooling2D(), layers.Conv2DTranspose(4, 2, strides=2), layers.GroupNormalization(2),
            layers.AveragePooling2D(2), layers.GlobalAveragePooling2D(), create_head(),
        ]),
        "conv1d": ((9, 4), lambda: [
            layers.Normalization(mean=1, variance=4), layers.Conv1D(4, 3, padding="causal", dilation_rate=2),
            layers.PReLU(), layers.Flatten(), layers.Dense(3), layers.Softmax(),
        ]),
        "lstm": ((5, 4), lambda: [layers.Bidirectional(layers.LSTM(4)), create_head()]),
        "gru": ((5, 4), lambda: [layers.GRU(4, return_sequences=True), layers.SimpleRNN(4), create_head()]),
        "attention": (
            (5,), lambda: [layers.Embedding(20, 8), Attention(), layers.GlobalMaxPooling1D(), create_head()],
            "sparse_categorical_crossentropy", None, 20,
        ),
        "masking": (
            (5,), lambda: [layers.Embedding(4, 8, mask_zero=True), layers.LSTM(4), create_head()],
            "sparse_categorical_crossentropy", None, 4,
        ),
        "one-hot": ((4,), lambda: [create_head()], "categorical_crossentropy", one_hot),
        "smoothing": (
            (4,), lambda: [create_head()], keras.losses.CategoricalCrossentropy(label_smoothing=0.2), one_hot,
        ),
        "sigmoid": ((4,), lambda: [layers.Dense(1, "sigmoid")], "binary_crossentropy", binary),
        "focal": ((4,), lambda: [layers.Dense(1, "sigmoid")], "binary_focal_crossentropy", binary),
        "mae": ((4,), lambda: [layers.Dense(2, kernel_regularizer="l1")], "mae", targets),
        "huber": ((4,), lambda: [layers.Dense(2)], keras.losses.Huber(0.5, reduction="sum"), targets),
        "log-cosh": ((4,), lambda: [layers.Dense(2)], "log_cosh", targets),
    }  # fmt: skip
    return {f"keras-{name}": partial(measure_keras, *arguments) for name, arguments in cases.items()}


def list_sklearn_cases():
    x = sample_inputs((4,))
    classifier = partial(linear_model.SGDClassifier, alpha=0.1, class_weight={0: 2.0, 1: 0.5})
    cases = {
        "mlp-binary": (neural_network.MLPClassifier(5, "logistic", alpha=0.5), sample_labels(2)),
        "mlp-multilabel": (neural_network.MLPClassifier(5, "tanh"), (sample_inputs((3,)) > 0).astype(int)),
        "mlp-regression": (neural_network.MLPRegressor(hidden_layer_sizes=(5, 4)), sample_inputs((2,))),
        "perceptron": (linear_model.Perceptron(eta0=models.LEARNING_RATE), sample_labels(3)),
    }
    for loss in "hinge", "squared_hinge", "modified_huber", "log_loss":
        cases |= {f"{loss}-{count}": (classifier(loss), sample_labels(count)) for count in (2, 3)}
    for loss in "squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive":
        cases[loss] = linear_model.SGDRegressor(loss, alpha=0.1), x[:, 0] + 1
    return {
        f"sklearn-{name}": partial(models.measure_sklearn_step, estimator, x, y)
        for name, (estimator, y) in cases.items()
    }


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.positions = nn.Parameter(torch.randn(1, 5, 8))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.encoder(self.embedding(x) + self.positions).mean(1))


def build_cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3, groups=2, stride=2, padding=1), nn.GroupNorm(2, 4), nn.Hardswish()),
        *(nn.ConvTranspose2d(4, 4, 2, 2), nn.PReLU(), nn.Upsample(scale_factor=2), nn.AvgPool2d(3, 2, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    )


def measure_onnx(build_module, x, trainable=(), **options):
    torch.manual_seed(0)
    module = build_module()
    model = models.export_module(module, x, **options)
    return models.measure_onnx_step(module, model, x, sample_labels(3), model={"trainable": trainable})


def list_onnx_cases():
    sequences = sample_inputs((5, 4))
    cases = {
        "cnn": (build_cnn, sample_inputs((3, 8, 8))),
        "shared": (models.SharedLayerClassifier, sample_inputs((4, 5))),
        "lstm": (partial(models.RecurrentClassifier, nn.LSTM, bidirectional=True, num_layers=2), sequences),
        "gru": (partial(models.RecurrentClassifier, nn.GRU), sequences),
        "transformer": (Transformer, sample_inputs((5,), 20), ("positions",)),
    }
    variants = {
        "onnx": {},
        "onnx-fixed": {"batch_size": 1},
        "onnx-dynamo": {"dynamo": True, "optimize": False},
    }
    return {
        f"{variant}-{name}": partial(measure_onnx, *arguments, **options)
        for variant, options in variants.items()
        for name, arguments in cases.items()
        if (variant, name) != ("onnx-fixed", "transformer")  # It is rejected: its batch axis moves.
    }


def measure_resnet():
    import timm

    build_module = partial(timm.create_model, "resnet18.a1_in1k", pretrained=True, num_classes=3)
    return measure_onnx(build_module, sample_inputs((3, 64, 64)))


def compute_named_loss(hidden_states, targets):
    return F.cross_entropy(hidden_states[:, 0, :3], targets["label"])


def measure_minilm():
    """Compare a published export with the torch model of the same weights, whose dropout is off."""
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    module = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    tokens = sample_inputs((12,), 20_000) + 1000
    mask = (np.arange(12) < 12 - sample_labels(4)[:, None]).astype(np.int64)
    x = {"input_ids": tokens * mask, "attention_mask": mask}
    y = sample_labels(3)
    settings = {
        "inputs": {name: {"shape": ["length"], "type": "integer"} for name in x},
        "targets": {"label": {"classes": 3}},
        "loss": f"{__file__}:compute_named_loss",
        "max_length": 32,
    }
    actual = models.simulate_step(model, x, {"label": y}, model=settings).model
    initial = copy.deepcopy(module.state_dict())
    output = module(**{name: torch.from_numpy(array) for name, array in x.items()})
    compute_named_loss(output.last_hidden_state, {"label": torch.from_numpy(y)}).backward()
    torch.optim.SGD(module.parameters(), models.LEARNING_RATE).step()
    for node in model.graph.node:  # The exporter has transposed and renamed each matrix.
        if node.op_type == "MatMul" and node.input[1] in actual:
            name = node.name.strip("/").removesuffix("MatMul").replace("/", ".") + "weight"
            actual[name] = actual[node.input[1]].T
    expected = {name: tensor for name, tensor in module.state_dict().items() if "pooler" not in name}
    return models.compute_max_error(
        *([np.asarray(state[name]) for name in expected] for state in (actual, expected, initial))
    )


def main():
    cases = list_sklearn_cases() | list_keras_cases() | list_onnx_cases()
    cases |= {"real-resnet18": measure_resnet, "real-minilm": measure_minilm}
    failure_count = 0
    for name, measure_error in cases.items():
        if name.startswith(tuple(sys.argv[1:]) or ""):
            try:
                error = measure_error()
                print(f"{name:40} {error:8.1e}  (target {TARGET:.0e})", flush=True)
            except Exception as exception:
                error = np.inf
                print(f"{name:40} {exception!r}", flush=True)
            failure_count += not error <= TARGET
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
