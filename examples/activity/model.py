"""The model of the activity recognition example."""

from torch import nn


def build() -> nn.Module:
    """Return a CNN that maps half a second of six motion signals to logits for five activities."""
    return nn.Sequential(
        nn.Conv1d(6, 32, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Conv1d(32, 64, 5, padding=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(64, 5),
    )
