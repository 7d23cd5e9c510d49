"""Small models with a frozen backbone, and a reference that trains them in plain torch."""

import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn

from broker_server.compiler import compile_model
from fedge import settings

IMAGE_SHAPE = (3, 12, 12)


def build_backbone(*middle_layers, width=32):
    """Build a frozen CNN in eval mode, whose BatchNorm layers have non-trivial parameters and statistics."""
    torch.manual_seed(0)
    backbone = nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(width, width, 3), nn.BatchNorm2d(width), nn.ReLU(), *middle_layers,
        nn.Conv2d(width, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
    )  # fmt: skip
    for layer in backbone:
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.5, 1.5)
            layer.running_mean -= 1
    return backbone.requires_grad_(False).eval()


def build_classifier(*middle_layers, width=32, class_count=3):
    return nn.Sequential(build_backbone(*middle_layers, width=width), nn.Linear(16, class_count))


def compile_classifier(module, **model_settings):
    return compile_model(settings.Model(input_shape=IMAGE_SHAPE, **model_settings), Path(), 0, module)


def make_images(seed, count=12):
    """Return images whose brightest channel is their class."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=count)
    x = rng.normal(size=(count, *IMAGE_SHAPE)) + 2 * np.eye(3)[y][:, :, None, None]
    return x.astype(np.float32), y


def train_in_torch(module, x, y, step_count, learning_rate):
    """Return the state dict after full-batch gradient descent on a copy of `module`, in its current modes."""
    module = copy.deepcopy(module)
    optimizer = torch.optim.SGD([p for p in module.parameters() if p.requires_grad], learning_rate)
    for _ in range(step_count):
        optimizer.zero_grad()
        if isinstance(x, dict):
            logits = module(**{name: torch.from_numpy(values) for name, values in x.items()})
        else:
            logits = module(torch.from_numpy(x))
        nn.functional.cross_entropy(logits, torch.from_numpy(y)).backward()
        optimizer.step()
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}
