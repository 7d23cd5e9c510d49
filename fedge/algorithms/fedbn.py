"""FedBN (Li et al., 2021)."""

import numpy as np
from numpy.typing import NDArray

from fedge.algorithms.fedavg import FedAvg, Local
from fedge.model.layout import Layout, Vector


def _build_normalization_mask(layout: Layout) -> NDArray[np.bool_]:
    """Return a mask over the flat weights that is true for the values of normalization layers."""
    is_normalization = [tensor.normalization for tensor in layout.tensors]
    return np.repeat(is_normalization, [tensor.size for tensor in layout.tensors])


class FedBN(FedAvg, frozen=True):
    """Keeps normalization layers on each device, so that they adapt to its feature distribution."""

    @property
    def supports_residual(self) -> bool:
        """False, because the normalization layers would fit other weights than the device evaluates."""
        return False

    def personal(self, device: Local) -> Vector:
        """Return the global weights with the normalization layers of `device`."""
        weights = device.model.copy()
        if "normalization" in device.state:
            weights[_build_normalization_mask(device.layout)] = device.state["normalization"]
        return weights

    def train(self, device: Local) -> Vector:
        """Train, store the normalization layers in `device.state`, and return the other layers' update."""
        mask = _build_normalization_mask(device.layout)
        weights = device.train(self.personal(device), None).weights
        device.state["normalization"] = weights[mask]
        return np.where(mask, np.float32(0), weights - device.model)
