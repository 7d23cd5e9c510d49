"""The model of the camera example."""

import timm
from torch import nn


def build() -> nn.Module:
    """Return a ResNet-18 that is pretrained on ImageNet and frozen, with a new head for two classes."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    model.requires_grad_(False).eval()
    model.fc.requires_grad_(True)
    return model
