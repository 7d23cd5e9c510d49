"""The model and the data set of the custom algorithm example."""

from sklearn.datasets import load_digits
from torch import nn


def build() -> nn.Module:
    """Return an MLP that maps 8 x 8 pixels to logits for ten digits."""
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def digits():
    """Return scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI, 1998) as (x, y)."""
    x, y = load_digits(return_X_y=True)
    return x / 16, y
