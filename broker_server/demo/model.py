"""The demo's model. digits.plan is its compiled form, so the demo itself needs no torch."""

from torch import nn


def build() -> nn.Module:
    """Return an MLP that maps 8 x 8 pixels, each from 0 to 1, to one logit per digit."""
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
