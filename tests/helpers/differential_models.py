"""A seeded generator of modules, losses and data for the differential test of the compiler."""

import itertools
import random
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from fedge.settings import Model, Training

WIDTH = 8
GLOBAL_STATE = {"call_count": 0}


class FunctionLayer(nn.Module):
    """A layer whose output is `function(self, x)`. The keyword arguments become attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(WIDTH, WIDTH)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def wrap_sequence_layer(layer):
    """Return a module that applies `layer` to the features, as a tensor of shape [batch, 2, 4]."""

    def apply_layer(self, x):
        output = self.layer(self.linear(x).view(-1, 2, 4))
        return (output[0] if isinstance(output, tuple) else output).flatten(1)

    return FunctionLayer(apply_layer, layer=layer)


def write_in_place(self, x):
    hidden = self.linear(x)
    hidden[:, :2] = 0.5 * x[:, 2:4]
    hidden += x
    return hidden.relu_()


def store_activation(self, x):
    self.activation = self.linear(x)
    return self.activation


def cache_constant(self, x):
    if self.cache is None:
        self.cache = torch.arange(WIDTH).to(x.dtype).cos()
    return self.linear(x) + self.cache


def update_buffer(self, x):
    if self.training:
        self.average.mul_(0.9).add_(0.1 * x.detach().mean(0))
    return self.linear(x - self.average)


def look_up_embedding(self, x):
    return self.linear(x) + self.embedding((x[:, :3] > 0.1).long().sum(1))


def assign_parameter_data(self, x):
    self.linear.weight.data = torch.renorm(self.linear.weight.data, 2, 0, 100.0)
    return self.linear(x)


def clamp_parameter_data(self, x):
    self.linear.weight.data.clamp_(-5, 5)
    return self.linear(x)


def initialize_from_first_batch(self, x):
    if self.training and not self.is_initialized:
        self.linear.bias.data.copy_(-x.detach().mean(0))
        self.is_initialized = True
    return self.linear(x)


def count_in_attribute(self, x):
    self.call_count += 1
    return self.linear(x) * (1 if self.call_count < 1000 else 2)


def count_in_global(self, x):
    GLOBAL_STATE["call_count"] += 1
    return self.linear(x) * (1 if GLOBAL_STATE["call_count"] < 10**6 else 2)


def build_closure_counter():
    call_count = 0

    def count_in_closure(self, x):
        nonlocal call_count
        call_count += 1
        return self.linear(x) * (1 if call_count < 1000 else 2)

    return FunctionLayer(count_in_closure)


def cache_input(self, x):
    if self.cache is None:
        self.cache = x.detach().mean(0)
    return self.linear(x - self.cache)


def cache_scalar(self, x):
    if self.cache is None:
        self.cache = x.mean().item()
    return self.linear(x - self.cache)


def build_hooked_linear(register_hook):
    layer = nn.Linear(WIDTH, WIDTH)
    register_hook(layer)
    return layer


def clamp_weight(layer, inputs):
    with torch.no_grad():
        layer.weight.clamp_(-5, 5)


def build_dense_layer(activation):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), activation())


ACTIVATIONS = [
    nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.ELU, nn.Softplus, nn.LeakyReLU, nn.Hardswish, nn.ReLU6,
    nn.Mish, nn.PReLU, nn.LogSigmoid, nn.Softsign, nn.Hardsigmoid, nn.SELU,
]  # fmt: skip
# Each of these must compile.
SUPPORTED_LAYERS = {
    **{activation.__name__: partial(build_dense_layer, activation) for activation in ACTIVATIONS},
    "batch_norm": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH)),
    "batch_norm_without_affine": lambda: FunctionLayer(
        lambda self, x: self.linear(self.norm(x)), norm=nn.BatchNorm1d(WIDTH, affine=False)
    ),
    "dropout": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3)),
    "layer_norm": lambda: nn.LayerNorm(WIDTH),
    "rms_norm": lambda: nn.RMSNorm(WIDTH),
    "group_norm": lambda: wrap_sequence_layer(nn.GroupNorm(1, 2)),
    "convolution": lambda: wrap_sequence_layer(nn.Conv1d(2, 2, 3, padding=1)),
    "max_pool": lambda: wrap_sequence_layer(nn.Sequential(nn.Conv1d(2, 4, 1), nn.ReLU(), nn.MaxPool1d(2))),
    "average_pool": lambda: wrap_sequence_layer(nn.AvgPool1d(3, 1, 1)),
    "lstm": lambda: wrap_sequence_layer(nn.LSTM(4, 4, batch_first=True)),
    "gru": lambda: wrap_sequence_layer(nn.GRU(4, 4, batch_first=True)),
    "transformer": lambda: wrap_sequence_layer(nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "spectral_norm_hook": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "root_of_relu": lambda: FunctionLayer(lambda self, x: self.linear(x).relu().sqrt()),
    "power_of_clamp": lambda: FunctionLayer(lambda self, x: self.linear(x).clamp(min=0) ** 0.75),
    "root_of_max_pool": lambda: FunctionLayer(
        lambda self, x: F.max_pool1d(self.linear(x).relu()[:, None], 3, 1, 1)[:, 0].sqrt()
    ),
    "log_of_sigmoid": lambda: FunctionLayer(
        lambda self, x: (self.linear(x).tanh() - 22).sigmoid().log() + 22
    ),
    "log_of_softplus": lambda: FunctionLayer(
        lambda self, x: F.softplus(self.linear(x).tanh() - 19).log() + 19
    ),
    "small_expm1": lambda: FunctionLayer(lambda self, x: 1e7 * torch.expm1(1e-7 * self.linear(x).tanh())),
    "normalize": lambda: FunctionLayer(lambda self, x: F.normalize(self.linear(x).relu())),
    "unused_parameters": lambda: FunctionLayer(lambda self, x: x),
    "detached_parameters": lambda: FunctionLayer(lambda self, x: x + self.linear(x).detach()),
    "in_place": lambda: FunctionLayer(write_in_place),
    "stored_activation": lambda: FunctionLayer(store_activation),
    "constant_cache": lambda: FunctionLayer(cache_constant, cache=None),
    "moving_average": lambda: FunctionLayer(update_buffer, average=nn.Buffer(torch.zeros(WIDTH))),
    "sparse_embedding": lambda: FunctionLayer(
        look_up_embedding, embedding=nn.Embedding(4, WIDTH, 0, sparse=True)
    ),
    "gradient_mask": lambda: build_hooked_linear(
        lambda layer: layer.weight.register_hook(lambda gradient: gradient.tril())
    ),
}
# Each of these must be rejected, with a message that matches the pattern.
REJECTED_LAYERS = {
    "data_assignment": (
        lambda: FunctionLayer(assign_parameter_data),
        "write to the parameter.*linear.weight",
    ),
    "data_clamp": (lambda: FunctionLayer(clamp_parameter_data), "write to the parameter.*linear.weight"),
    "clamping_hook": (
        lambda: build_hooked_linear(lambda layer: layer.register_forward_pre_hook(clamp_weight)),
        "write to the parameter",
    ),
    "embedding_max_norm": (
        lambda: FunctionLayer(look_up_embedding, embedding=nn.Embedding(4, WIDTH, max_norm=100.0)),
        "write to the parameter.*Embedding",
    ),
    "first_batch_initialization": (
        lambda: FunctionLayer(initialize_from_first_batch, is_initialized=False),
        "write to the parameter.*linear.bias",
    ),
    "python_random": (
        lambda: FunctionLayer(lambda self, x: x if random.random() < 1e-9 else self.linear(x)),
        "random numbers, at differential_models.py",
    ),
    "numpy_random": (
        lambda: FunctionLayer(lambda self, x: x if np.random.rand() < 1e-9 else self.linear(x)),
        "numpy.random",
    ),
    "numpy_generator": (
        lambda: FunctionLayer(
            lambda self, x: x if self.rng.random() < 1e-9 else self.linear(x), rng=np.random.default_rng(0)
        ),
        'attribute "rng"',
    ),
    "new_numpy_generator": (
        lambda: FunctionLayer(
            lambda self, x: x if np.random.default_rng().random() < 1e-9 else self.linear(x)
        ),
        "random numbers",
    ),
    "torch_random_branch": (
        lambda: FunctionLayer(lambda self, x: x if torch.rand(()) < 1e-9 else self.linear(x)),
        "Python number",
    ),
    "clock": (lambda: FunctionLayer(lambda self, x: self.linear(x) if time.time() > 0 else x), "clock"),
    "attribute_counter": (lambda: FunctionLayer(count_in_attribute, call_count=0), '"call_count"'),
    "tensor_counter": (lambda: FunctionLayer(count_in_attribute, call_count=torch.zeros(())), '"call_count"'),
    "global_counter": (lambda: FunctionLayer(count_in_global), "GLOBAL_STATE"),
    "closure_counter": (build_closure_counter, '"call_count"'),
    "iterator": (
        lambda: FunctionLayer(
            lambda self, x: self.linear(x) * next(self.factors), factors=itertools.cycle([1] * 999 + [2])
        ),
        "iterator",
    ),
    "input_cache": (lambda: FunctionLayer(cache_input, cache=None), 'cached.*"cache"'),
    "scalar_cache": (lambda: FunctionLayer(cache_scalar, cache=None), "two equal calls"),
    "bfloat16_buffer": (
        lambda: FunctionLayer(
            lambda self, x: self.linear(x) * self.factor, factor=nn.Buffer(torch.ones(1).bfloat16())
        ),
        "factor.*bfloat16",
    ),
}


def compute_dict_loss(output, target):
    return F.cross_entropy(output["logits"], target) + 0.01 * output["features"].square().mean()


def compute_weighted_loss(output, target):
    return F.cross_entropy(output, target, torch.tensor([0.2, 1.0, 3.0], dtype=output.dtype))


def compute_ignoring_loss(output, target):
    return F.cross_entropy(output, target, ignore_index=0)


def compute_probability_loss(output, target):
    return F.binary_cross_entropy(output, target)


def compute_root_loss(output, target):
    return F.mse_loss(output, target).sqrt()


def compute_summed_loss(output, target):
    return 0.01 * F.smooth_l1_loss(output, target, reduction="sum")


@dataclass
class LearningTask:
    """A loss, with the size and the container of the output that it takes."""

    loss: object  # A built-in loss by name, or a function in this file.
    output_size: int
    class_count: int = 0
    format_output: object = lambda logits, features: logits
    get_logits: object = lambda output: output
    output_key: object = None


TASKS = {
    "three_classes": LearningTask("cross_entropy", 3, 3),
    "two_classes": LearningTask("cross_entropy", 2, 2),
    "binary": LearningTask("binary_cross_entropy", 1, 2),
    "regression": LearningTask("mse", 2),
    "squeezed": LearningTask("mse", 1, 0, lambda logits, features: logits.squeeze()),
    "tuple": LearningTask("cross_entropy", 3, 3, lambda *pair: pair[::-1], lambda output: output[1], 1),
    "dict": LearningTask(
        compute_dict_loss, 3, 3,
        lambda logits, features: {"features": features, "logits": logits}, lambda output: output["logits"],
    ),
    "weighted": LearningTask(compute_weighted_loss, 3, 3),
    "ignored_class": LearningTask(compute_ignoring_loss, 3, 3),
    "saturated": LearningTask(
        compute_probability_loss, 1, 2, lambda logits, _: (logits.tanh() - 21).sigmoid()
    ),
    "root": LearningTask(compute_root_loss, 2),
    "summed": LearningTask(compute_summed_loss, 2),
}  # fmt: skip


class GeneratedNetwork(nn.Module):
    """The generated `blocks`, followed by a linear head for `task`."""

    def __init__(self, blocks, task):
        super().__init__()
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Linear(WIDTH, task.output_size)
        self.format_output = task.format_output

    def forward(self, x):
        features = self.blocks(x)
        return self.format_output(self.head(features), features)


class DifferentialCase:
    """A module, a job and data. The seed determines whatever the other arguments do not."""

    def __init__(self, seed, layer_names=None, task_name=None, mode=None, uses_module_trainer=None):
        self.seed = seed
        rng = random.Random(seed)
        names = [*SUPPORTED_LAYERS, *["batch_norm", "dropout"] * 3]
        self.layer_names = layer_names or rng.choices(names, k=rng.randint(1, 3))
        if not layer_names and rng.random() < 0.12:
            self.layer_names.append(rng.choice(list(REJECTED_LAYERS)))
        _, self.error_pattern = REJECTED_LAYERS.get(self.layer_names[-1], (None, None))
        self.task_name = task_name or rng.choice(list(TASKS))
        self.task = TASKS[self.task_name]
        self.modes = rng.choices(["trainable", "frozen", "frozen_eval"], [4, 1, 2], k=len(self.layer_names))
        self.modes = [mode or drawn_mode for drawn_mode in self.modes]
        if self.layer_names[-1] == "first_batch_initialization":
            self.modes[-1] = "trainable"  # It writes to its parameter only in training mode.
        self.is_returned_in_eval = rng.random() < 0.2
        self.uses_module_trainer = uses_module_trainer
        if uses_module_trainer is None:
            self.uses_module_trainer = rng.random() < 0.2 and "dropout" not in self.layer_names
        self.example_count, batch_size = rng.choice([(4, 1), (24, 8), (17, 8), (40, 32), (300, 0)])
        if batch_size == 0 and "dropout" in self.layer_names:
            batch_size = 100  # Micro-batches would draw the masks in a different order.
        if any("batch_norm" in name for name in self.layer_names) and self.example_count in (4, 17):
            self.example_count, batch_size = 18, 6  # torch rejects a batch of 1.
        self.input_scale, self.input_offset = rng.choice([(1, 0), (1, 0), (5, -3), (30, 0), (10, 100)])
        is_adam = rng.random() < 0.4
        self.training = Training(
            epochs=3 if batch_size == 0 else 1,
            batch_size=batch_size,
            learning_rate=0.003 if is_adam else 0.02 / (self.input_scale + abs(self.input_offset)) ** 2,
            momentum=0.0 if is_adam else rng.choice([0.0, 0.9]),
            weight_decay=rng.choice([0.0, 0.1]),
            optimizer="adam" if is_adam else "sgd",
        )
        loss = self.task.loss if isinstance(self.task.loss, str) else f"{__name__}:{self.task.loss.__name__}"
        self.model = Model(f"{__name__}:build_current_case", (WIDTH,), loss=loss, output=self.task.output_key)

    def __str__(self):
        return (
            f"{list(zip(self.layer_names, self.modes, strict=True))} {self.task_name} "
            f"eval={self.is_returned_in_eval} module_trainer={self.uses_module_trainer} "
            f"n={self.example_count} x={self.input_scale}*N+{self.input_offset} {self.training.optimizer}"
        )

    def build_module(self):
        """Return a new module, with the same initial weights at each call."""
        torch.manual_seed(self.seed)
        builders = SUPPORTED_LAYERS | {name: entry[0] for name, entry in REJECTED_LAYERS.items()}
        module = GeneratedNetwork([builders[name]() for name in self.layer_names], self.task)
        for block, mode in zip(module.blocks, self.modes, strict=True):
            block.requires_grad_(mode == "trainable").train(mode != "frozen_eval")
        return module.eval() if self.is_returned_in_eval else module

    def set_training_mode(self, module):
        """Set the training mode of each block of `module`, as a plain torch loop would."""
        module.train()
        for block, mode in zip(module.blocks, self.modes, strict=True):
            block.train(mode == "trainable" or (mode == "frozen" and not self.is_returned_in_eval))

    def draw_examples(self, count, stream):
        """Return `count` examples from the random `stream`, ordered by label so that micro-batches differ."""
        rng = np.random.default_rng([self.seed, stream])
        x = (self.input_offset + self.input_scale * rng.standard_normal((count, WIDTH))).astype(np.float32)
        if not self.task.class_count:
            return x, np.sort(rng.standard_normal((count, self.task.output_size), np.float32), axis=0)
        y = np.sort(rng.integers(self.task.class_count, size=count))
        if self.task_name == "ignored_class" and count < 300:
            y = np.maximum(y, 1)  # torch's loss is NaN for a batch whose labels are all ignored.
        return x, y[:, None].astype(np.float32) if self.task.output_size == 1 else y

    def compute_loss(self, output, target):
        """Return the task's loss for `output` and `target`, computed with plain torch."""
        if callable(self.task.loss):
            return self.task.loss(output, target)
        logits = self.task.get_logits(output)
        if self.task.loss == "cross_entropy":
            return F.cross_entropy(logits, target)
        function = F.mse_loss if self.task.loss == "mse" else F.binary_cross_entropy_with_logits
        return function(logits.reshape(target.shape), target)
