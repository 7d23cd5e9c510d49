"""Rewrites of random operators as arithmetic on uniform or normal samples.

In training, the samples are inputs of the graph, which makes a seeded run reproducible.
"""

from typing import Any, Literal, TypeAlias

import torch

DistributionName: TypeAlias = Literal["uniform", "normal"]

# Each rule is called as rule(draw, *arguments), where draw(distribution_name, shape) returns the samples.
RANDOM_RULES: dict[str, Any] = {
    "rand": lambda draw, shape, *_: draw("uniform", torch.Size(shape)),
    "randn": lambda draw, shape, *_: draw("normal", torch.Size(shape)),
    "rand_like": lambda draw, x, *_: draw("uniform", x.shape),
    "randn_like": lambda draw, x, *_: draw("normal", x.shape),
    "uniform_": lambda draw, x, low, high, _: x.copy_(draw("uniform", x.shape) * (high - low) + low),
    "normal_": lambda draw, x, mean, std, _: x.copy_(draw("normal", x.shape) * std + mean),
    "normal.float_float": lambda draw, mean, std, shape, *_: draw("normal", torch.Size(shape)) * std + mean,
    "exponential_": lambda draw, x, rate, _: x.copy_((1 - draw("uniform", x.shape)).log() / -rate),
    "bernoulli_": lambda draw, x, probability, _: x.copy_(draw("uniform", x.shape) < probability),
    "bernoulli.default": lambda draw, x, _: (draw("uniform", x.shape) < x).to(x.dtype),
    "bernoulli": lambda draw, x, probability, _: (draw("uniform", x.shape) < probability).to(x.dtype),
}
