from torch import nn


def build() -> nn.Module:
    """The two-layer network of McMahan et al., 2017: 199,210 parameters."""
    return nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))
