"""SCAFFOLD (Karimireddy et al., 2020), with option II control variates.

Option II is c_i' = c_i − c − Δ / (steps · rate). The server has every value that this change depends on,
so the device sends only Δ, which halves the paper's upload. Both sides use the decoded Δ and the
published c, so c remains the weighted mean of the c_i despite quantization.
"""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from fedge.algorithms.fedavg import Central, FedAvg, Local
from fedge.model.layout import Vector
from fedge.settings import Training


def _compute_effective_step_size(training: Training, step_count: float) -> float:
    """Return the distance that a constant unit gradient moves a weight in `step_count` momentum steps."""
    momentum = training.momentum
    step_count = max(step_count, 1)
    warmup_deficit = momentum * (1 - momentum**step_count) / (1 - momentum)
    return float(training.learning_rate * (step_count - warmup_deficit) / (1 - momentum))


class Scaffold(FedAvg, frozen=True):
    """Corrects client drift by adding c − c_i to each local gradient.

    The control variate c_i estimates one device's gradient, and c is the weighted mean over the fleet.
    """

    broadcasts: ClassVar[bool] = True
    corrects: ClassVar[bool] = True
    # Quantization errors enter the control variates, and therefore every step of the next round.
    step_up: ClassVar[float] = 0.25
    step_down: ClassVar[float] = 0.25

    @property
    def supports_residual(self) -> bool:
        """False, because a control variate needs the whole update of each round."""
        return False

    def train(self, device: Local) -> Vector:
        """Train with drift correction and return the update, with the step count in `device.scalars`."""
        drift_correction = device.broadcast - device.state.get("control", 0)

        def correct_drift(gradient: Vector, parameters: Vector) -> None:
            gradient += drift_correction

        result = device.train(device.model, correct_drift)
        device.scalars["steps"] = result.steps
        return result.weights - device.model

    def remember(self, device: Local, received: Callable[[], Vector]) -> None:
        """Update the control variate c_i in `device.state` from the decoded update `received()`."""
        step_size = _compute_effective_step_size(device.training, device.scalars["steps"])
        mean_gradient = -received()[: device.layout.parameters] / step_size
        device.state["control"] = device.state.get("control", 0) - device.broadcast + mean_gradient

    def step(self, server: Central) -> None:
        """Add the aggregated update to `server.model`, and set `server.broadcast` to the new c."""
        server.model += server.aggregate()

        # A device's weight in c is fixed at its first update. Otherwise c would drift as its data grows.
        state = server.state
        weight_by_device = dict(zip(state.get("devices", ()), state.get("weights", ()), strict=True))
        weights = [weight_by_device.setdefault(update.device, update.weight) for update in server.updates]
        state["devices"] = np.array(list(weight_by_device))
        state["weights"] = np.array(list(weight_by_device.values()))

        step_sizes = [
            _compute_effective_step_size(server.training, update.scalars.get("steps", 1))
            for update in server.updates
        ]
        coefficients = np.divide(weights, step_sizes)
        gradient_sum = -server.mean(list(coefficients))[: server.layout.parameters] * coefficients.sum()
        published_control = server.published_broadcast.astype(float)
        state["sum"] = state.get("sum", 0) + gradient_sum - sum(weights) * published_control
        # Devices that have not trained yet have c_i = 0, and are assumed to have the mean weight.
        total_weight = state["weights"].mean() * max(server.fleet, len(weight_by_device))
        server.broadcast = state["sum"] / total_weight
