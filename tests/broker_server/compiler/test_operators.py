"""Compares the rules for individual operators with autograd, and tests unsupported operators."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from broker_server.compiler import compile_model, registry
from fedge.errors import FedgeError
from fedge.settings import Model
from tests.helpers.compiled_models import (
    assert_matches_autograd,
    sample_examples,
)
from tests.helpers.models import wrap_in_linear_layers


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("seed", range(24))
def test_convolution_and_pooling_with_random_geometry_match_autograd(seed, monkeypatch):
    cache_bytes = 2**20 if seed < 12 else 0
    monkeypatch.setattr("broker_server.compiler.ops.convolution._MAX_CACHED_COLUMN_BYTES", cache_bytes)
    rng = np.random.default_rng(seed)
    spatial_rank = 1 + seed % 3
    group_count = int(rng.integers(1, 3))

    def draw_sizes(low, high):
        return rng.integers(low, high + 1, spatial_rank).tolist()

    convolution_type = getattr(
        nn, f"ConvTranspose{spatial_rank}d" if seed % 4 == 0 else f"Conv{spatial_rank}d"
    )
    pool_type = getattr(nn, f"MaxPool{spatial_rank}d" if seed % 2 else f"AvgPool{spatial_rank}d")
    pool_kernel = draw_sizes(1, 3)
    pool_stride = draw_sizes(1, 2)
    pool_padding = [int(rng.integers(size // 2 + 1)) for size in pool_kernel]
    module = nn.Sequential(
        getattr(nn, f"Conv{spatial_rank}d")(1, 2, 1),
        pool_type(pool_kernel, pool_stride, pool_padding, ceil_mode=seed % 5 < 2),
        convolution_type(
            2,
            4,
            draw_sizes(1, 3),
            draw_sizes(1, 3),
            draw_sizes(0, 2),
            groups=group_count,
            dilation=draw_sizes(1, 2),
        ),
    )
    plan, weights = compile_model(Model(input_shape=(1, *draw_sizes(11, 14)), loss="mse"), Path(), 0, module)
    x, y = sample_examples(plan, 2)
    assert_matches_autograd(
        plan, weights, module, lambda output: F.mse_loss(output, torch.from_numpy(y)), x, y
    )


def write_through_views(x):
    x = x.clone()
    x[x > 0.1] = 0.0
    x[:, [1, 2]] = x[:, [3, 0]] * 2
    x[:, 0].mul_(3)
    x.view(-1)[::2] += 1
    return x.unsqueeze_(1).flatten(1)


def test_uncommon_operators_match_autograd():
    def apply_operators(x):
        outer_product = torch.einsum("bi,bj->bij", x, x + 1)
        outputs = [write_through_views(x), x.roll(1, 1).flip(1).cumsum(1), x.sort(1).values, x.topk(2).values]
        outputs += [
            outer_product.tril().diagonal(-1, 1, 2),
            outer_product.logsumexp(1),
            outer_product.unfold(2, 2, 2),
            x - x.mean(0),
        ]
        outputs += [torch.where(x > 0, x, 0.1 * x).masked_fill(x > 0.5, 0).maximum(x), x.repeat(1, 2), x.data]
        outputs += [
            F.scaled_dot_product_attention(outer_product, outer_product, outer_product, is_causal=True),
            x.clamp(-0.2, 0.3),
        ]
        outputs += [F.adaptive_max_pool1d(outer_product, 1), torch._weight_norm(x, x[:, :1], 0)]
        return torch.cat([output.flatten(1) for output in outputs], 1)

    module = wrap_in_linear_layers(apply_operators)
    module(torch.zeros(2, 4))
    plan, weights = compile_model(Model(), Path(), 0, module)
    assert not plan.is_separable
    x, y = sample_examples(plan, 9)
    assert_matches_autograd(
        plan, weights, module, lambda output: F.cross_entropy(output, torch.from_numpy(y)), x, y
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.fft.rfft(x).abs(), r'operator aten._fft_r2c, in the layer "1.0" \(Apply\)'),
        (lambda x: F.adaptive_max_pool1d(x[:, None], 2)[:, 0], r'in the gradient of the layer "1.0"'),
        (lambda x: x if x.sum() > 0 else -x, r'`if tensor:`, in the layer "1.0"'),
        (lambda x: x * x[x > 0].sum(), "indexing with a mask"),
        (lambda x: x * x.detach().numpy().sum(), r"\.numpy\(\)"),
        (lambda x: torch.stack([row * 2 for row in x]), "loop over the examples"),
        (lambda x: x * min(len(x), 8), "the plan and torch differ"),
    ],
)
def test_error_names_the_unsupported_feature(function, message):
    with pytest.raises(FedgeError, match=message + "(?s:.*)compile = false"):
        compile_model(Model(), Path(), 0, wrap_in_linear_layers(function))


def test_incorrect_gradient_rule_fails_verification(monkeypatch):
    monkeypatch.setitem(registry.REWRITES, "tanh_backward", lambda gradient, output: gradient * (1 - output))
    with pytest.raises(FedgeError, match=r"differ on the gradient or new value of 0\.weight"):
        compile_model(Model(), Path(), 0, wrap_in_linear_layers(torch.tanh))
