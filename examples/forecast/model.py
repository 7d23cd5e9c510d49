"""A multilayer perceptron that forecasts a building's load from the past week."""

import torch
from torch import nn


class Forecaster(nn.Module):
    """Corrects the mean of the past seven days, hour by hour."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(168 + 2 * 24, 64), nn.ReLU(), nn.Linear(64, 24))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        load = x[:, 0]
        last_day = x[:, 1:, -24:].flatten(1)  # The solar generation and the hour.
        return load.unflatten(1, (7, 24)).mean(1) + self.layers(torch.cat([load, last_day], 1))


def build() -> nn.Module:
    return Forecaster()
