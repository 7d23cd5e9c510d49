"""The split of a plan into a frozen prefix and a head gives torch's results, wherever it falls."""

from pathlib import Path

import msgspec
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from broker_server.compiler import compile_model
from broker_server.compiler.frozen import optimization, splitting
from edge_client.local_training import LocalModel
from fedge import settings
from fedge.errors import FedgeError
from fedge.features.extractor import FeatureExtractor
from fedge.model.kernels.inference import PrefixOptimizer
from fedge.model.plan import Plan
from tests.helpers.frozen_models import (
    build_backbone,
    build_classifier,
    compile_classifier,
    make_images,
    train_in_torch,
)
from tests.helpers.simulations import compute_max_difference


def assert_training_matches_torch(plan, weights, module, x, y):
    """Train for three full-batch steps. Return the plan's weights and torch's state dict."""
    trained = LocalModel(plan).train(weights, x, y, settings.Training(epochs=3, batch_size=0))
    expected = train_in_torch(module, x, y, 3, 0.1)
    assert compute_max_difference(plan.build_state_dict(trained), expected) < 2e-5
    assert compute_max_difference(plan.build_state_dict(weights), expected) > 1e-3
    return trained, expected


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class SkipConnection(nn.Module):
    """The head reads the backbone's output, the input itself and a boolean mask."""

    def __init__(self):
        super().__init__()
        self.backbone = build_backbone()
        self.head = nn.Linear(16, 3)
        self.side = nn.Conv2d(3, 3, 12)

    def forward(self, x):
        features = self.backbone(x)
        return torch.where(features[:, :3] > 0, self.head(features), self.side(x).flatten(1))


def build_with_last_block():
    module = build_classifier()
    module[0][5].train()  # BatchNorm with frozen parameters, which updates its statistics.
    module[0][7].requires_grad_(True)
    return module


# Each value is (model factory, expected feature count or None).
CASES = {
    "linear head": (build_classifier, 16),
    "BatchNorm in training mode": (build_with_last_block, 32 * 4 * 4),
    "skip connection": (SkipConnection, 16 + 3 + 3 * 12 * 12),
    "maximum over the batch": (lambda: build_classifier(Function(lambda x: x.clamp(min=x.max() - 99))), 512),
    "cumulative sum over the batch": (lambda: build_classifier(Function(lambda x: x.cumsum(0) / 8)), None),
    "trainable first layer": (lambda: nn.Sequential(nn.Conv2d(3, 3, 1), build_classifier()), None),
}


@pytest.mark.parametrize("case", CASES)
def test_training_on_features_matches_torch(case, monkeypatch):
    monkeypatch.setattr(splitting, "_MAX_SEGMENT_BYTES", 1000)  # One segment for each convolution.
    build_model, feature_count = CASES[case]
    module = build_model()
    plan, weights = compile_classifier(module)
    plan = Plan.from_bytes(plan.to_bytes())
    assert (plan.frozen_prefix.feature_count if plan.frozen_prefix else None) == feature_count
    assert_training_matches_torch(plan, weights, module, *make_images(0))


def test_the_prefix_ends_before_dropout_in_training_mode():
    module = build_classifier(nn.Dropout(0.5))
    module[0][7].train()
    plan, weights = compile_classifier(module)
    x, y = make_images(0)
    expected = module[0][:7](torch.from_numpy(x[:1])).numpy().ravel()
    np.testing.assert_allclose(FeatureExtractor(plan).compute_features(x, 0), expected, atol=1e-5)
    model = LocalModel(plan)
    first, second = (model.train(weights, x, y, settings.Training(batch_size=0), seed) for seed in (0, 1))
    assert np.abs(first - second).max() > 1e-4
    expected_loss = nn.functional.cross_entropy(module.eval()(torch.from_numpy(x)), torch.from_numpy(y))
    assert model.evaluate(weights, x, y)["loss"] == pytest.approx(expected_loss.item(), rel=1e-5)


def test_batch_norm_is_folded_into_convolutions():
    plan, _ = compile_classifier(build_classifier())
    (segment,) = plan.frozen_prefix.segments
    convolution_outputs = {node.outputs[0] for node in segment.nodes if node.operator == "Conv"}
    consumers = [node.operator for node in segment.nodes if node.inputs[0] in convolution_outputs]
    assert consumers == ["MaxPool", "Relu", "ReduceMean"]


@pytest.fixture(scope="module")
def residual_backbone():
    """A backbone and its plan. The image has no whole number of Winograd tiles."""
    torch.manual_seed(0)
    block = nn.Sequential(
        nn.Conv2d(48, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 48, 3, padding=1, bias=False)
    )
    backbone = nn.Sequential(
        nn.Conv2d(3, 48, 3, padding=1), block, nn.ReLU(), nn.Conv2d(48, 16, 3, 2, 1), nn.Conv2d(16, 1, 1)
    )
    block.register_forward_hook(lambda _, inputs, output: inputs[0] + output)
    module = nn.Sequential(backbone.requires_grad_(False), nn.Flatten(), nn.Linear(15 * 22, 3))
    return backbone, compile_model(settings.Model(input_shape=(3, 30, 43)), Path(), 0, module)[0]


@pytest.mark.parametrize("thread_count", [1, 3])
def test_winograd_kernel_gives_the_features_of_torch(residual_backbone, thread_count, simd_level):
    backbone, plan = residual_backbone
    (segment,) = PrefixOptimizer(plan, thread_count).segments
    assert sum(node.operator == "Conv" for node in segment.nodes) == 3
    x = np.random.default_rng(0).standard_normal((1, 3, 30, 43), np.float32)
    expected = backbone(torch.from_numpy(x)).numpy().ravel()
    np.testing.assert_allclose(
        FeatureExtractor(plan, thread_count).compute_features(x, 0), expected, atol=1e-6
    )


class TextClassifier(nn.Module):
    """A frozen encoder whose mean over the positions excludes the padding only if `uses_mask`."""

    def __init__(self, uses_mask):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU())
        self.encoder.requires_grad_(False)
        self.head = nn.Linear(128, 3)
        self.uses_mask = uses_mask

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[:, :, None] if self.uses_mask else torch.ones_like(input_ids)[:, :, None]
        return self.head((self.encoder(input_ids) * mask).sum(1) / mask.sum(1))


@pytest.mark.parametrize("uses_mask", [True, False])
def test_texts_are_cached_only_if_padding_has_no_effect(uses_mask, monkeypatch):
    monkeypatch.setattr(splitting, "_MAX_SEGMENT_BYTES", 1000)
    tokens = {"shape": ["length"], "type": "integer"}
    model = {"inputs": {"input_ids": tokens, "attention_mask": tokens}, "max_length": 16}
    module = TextClassifier(uses_mask)
    plan, weights = compile_model(msgspec.convert(model, settings.Model), Path(), 0, module)
    assert bool(plan.frozen_prefix) == uses_mask
    mask = (np.arange(12) < np.arange(1, 13)[:, None]).astype(np.int64)
    x = {"input_ids": np.random.default_rng(0).integers(1, 50, mask.shape) * mask, "attention_mask": mask}
    y = np.arange(12) % 3
    assert_training_matches_torch(plan, weights, module, x, y)


def test_int8_weights_are_the_ones_that_are_trained_with_and_exported():
    module = build_classifier(width=96)
    plan, weights = compile_classifier(module, frozen_weights="int8")
    frozen_bytes = sum(4 * parameter.numel() for parameter in module[0].parameters())
    assert len(plan.to_bytes()) < 0.3 * frozen_bytes
    plan = Plan.open_packed(plan.to_bytes())[0]
    rounded = {name: torch.from_numpy(values) for name, values in plan.build_state_dict(weights).items()}
    original = module[0][4].weight
    assert 0 < (rounded["0.4.weight"] - original).abs().max() <= 1.001 * original.abs().max() / 254
    module.load_state_dict(rounded)
    x, y = make_images(0)
    trained, expected = assert_training_matches_torch(plan, weights, module, x, y)
    module.load_state_dict({name: torch.from_numpy(values) for name, values in expected.items()})
    (exported,) = onnxruntime.InferenceSession(plan.export_onnx(trained)).run(None, {"x": x})
    np.testing.assert_allclose(exported, module(torch.from_numpy(x)).detach(), atol=1e-5)


def test_int8_is_rejected_if_it_changes_the_features_behind_a_zero_head():
    module = build_classifier()
    nn.init.zeros_(module[1].weight)
    module[0][1].bias[0] = -1000  # This channel is always 0, so its huge weights only coarsen the others.
    module[0][4].weight[:, 0] = 100
    with pytest.raises(FedgeError, match="int8 frozen weights change the model's activations"):
        compile_classifier(module, frozen_weights="int8")
    with pytest.raises(FedgeError, match="no large frozen weight"):
        compile_classifier(module.requires_grad_(True), frozen_weights="int8")


class Attention(nn.Module):
    """Frozen attention over an image's rows, which a trainable layer follows and may also precede."""

    def __init__(self, trains_input, **options):
        super().__init__()
        torch.manual_seed(0)
        self.offset = nn.Parameter(torch.zeros(36), requires_grad=trains_input)
        self.projection = nn.Sequential(nn.Linear(36, 192), nn.GELU()).requires_grad_(False)
        self.head = nn.Linear(64, 3)
        self.options = options

    def forward(self, x):
        rows = self.projection((x.flatten(1, 2).transpose(1, 2) + self.offset) * 3)
        query, key, value = rows.unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        if self.options.get("enable_gqa"):
            key, value = key[:, :2], value[:, :2]
        output = nn.functional.scaled_dot_product_attention(query, key, value, **self.options)
        return self.head(output.mean(2).flatten(1))


BOOLEAN_MASK = torch.ones(12, 12, dtype=torch.bool).tril(-1)  # The first query has no key.
ATTENTION_CASES = {
    "no mask": (False, {}),
    "causal and grouped": (False, {"is_causal": True, "enable_gqa": True, "scale": 0.7}),
    "boolean mask": (True, {"attn_mask": BOOLEAN_MASK}),
    "additive mask": (True, {"attn_mask": (BOOLEAN_MASK * torch.arange(1.0, 13)).log()}),
}


@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_frozen_attention_matches_torch(case, monkeypatch):
    monkeypatch.setattr(optimization, "_MAX_SCORE_COUNT", 0)
    trains_input, options = ATTENTION_CASES[case]
    module = Attention(trains_input, **options)
    plan, weights = compile_classifier(module)
    assert bool(plan.frozen_prefix) != trains_input
    if not options:
        assert [node.operator for node in plan.frozen_prefix.segments[0].nodes].count("Softmax") == 4
    assert_training_matches_torch(plan, weights, module, *make_images(0))
