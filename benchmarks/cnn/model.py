from torch import nn


def build() -> nn.Module:
    """Return a CNN for 28 x 28 grayscale images, with 167,010 parameters."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
        nn.Linear(800, 200), nn.ReLU(), nn.Linear(200, 10),
    )  # fmt: skip
