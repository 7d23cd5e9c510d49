"""The model of the loan default example."""

from torch import nn


def build() -> nn.Module:
    """Return an MLP that maps 12 numeric and 7 one-hot features to logits for a good and a bad loan."""
    return nn.Sequential(nn.Linear(19, 16), nn.ReLU(), nn.Linear(16, 2))
