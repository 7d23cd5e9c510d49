"""FedProx (Li et al., 2020)."""

from typing import ClassVar

import numpy as np

from fedge.algorithms.fedavg import FedAvg, Local
from fedge.model.layout import Vector
from fedge.settings import NonNegativeFloat


class FedProx(FedAvg, frozen=True):
    """Adds the proximal term mu/2 ‖w − w_t‖² to the local loss, to keep devices near the global model w_t.

    Attributes:
        mu: The coefficient of the proximal term. With 0, the algorithm is FedAvg.
    """

    corrects: ClassVar[bool] = True

    mu: NonNegativeFloat = 0.01

    def train(self, device: Local) -> Vector:
        """Train on `device` with the proximal term, and return the update."""
        global_parameters = device.model[: device.layout.parameters]
        scratch = np.empty_like(global_parameters)

        def add_proximal_gradient(gradient: Vector, parameters: Vector) -> None:
            np.subtract(parameters, global_parameters, out=scratch)
            gradient += np.multiply(scratch, self.mu, out=scratch)

        correction = add_proximal_gradient if self.mu else None
        return device.train(device.model, correction).weights - device.model
