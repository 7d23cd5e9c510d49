"""FedAvgM, FedAdam and FedYogi (Reddi et al., 2021): the mean update drives an optimizer on the server.

As in the paper, there is no bias correction. Buffers bypass the optimizer, which could make a running
variance negative.
"""

from typing import ClassVar

import numpy as np

from fedge.algorithms.fedavg import Central, FedAvg, Float64Array, StateArrays
from fedge.settings import FractionBelowOne, PositiveFloat


class FedAvgM(FedAvg, frozen=True):
    """SGD with momentum on the server.

    Attributes:
        learning_rate: The server's learning rate.
        momentum: The decay rate of the first moment.
    """

    # Momentum carries a quantization error through many rounds, and an adaptive step amplifies it.
    step_up: ClassVar[float] = 0.25
    step_down: ClassVar[float] = 0.25

    learning_rate: PositiveFloat = 1.0
    momentum: FractionBelowOne = 0.7

    def step(self, server: Central) -> None:
        """Take one optimizer step on the parameters of `server.model`, and add the buffers' update as is."""
        update = server.aggregate()
        parameter_slice = slice(server.layout.parameters)
        direction = self.compute_direction(update[parameter_slice], server.state)
        update[parameter_slice] = self.learning_rate * direction
        server.model += update

    def compute_direction(self, update: Float64Array, state: StateArrays) -> Float64Array:
        """Add `update` to the momentum in `state`, and return the direction of the step."""
        state["m"] = self.momentum * state.get("m", 0) + update
        return state["m"]


class FedAdam(FedAvgM, frozen=True):
    """Adam on the server.

    Attributes:
        learning_rate: The server's learning rate.
        momentum: The decay rate of the first moment, β₁.
        beta2: The decay rate of the second moment.
        tau: The constant in the denominator, which limits adaptivity. The second moment starts at its square.
    """

    learning_rate: PositiveFloat = 0.01
    momentum: FractionBelowOne = 0.9
    beta2: FractionBelowOne = 0.99
    tau: PositiveFloat = 1e-3

    @property
    def supports_residual(self) -> bool:
        """False, because the adaptive step would amplify the error in the values with small updates."""
        return False

    def compute_direction(self, update: Float64Array, state: StateArrays) -> Float64Array:
        """Add `update` to both moments in `state`, and return the direction of the step."""
        state["m"] = self.momentum * state.get("m", 0) + (1 - self.momentum) * update
        previous_moment = state.get("v", np.full_like(update, self.tau**2))
        state["v"] = self.compute_second_moment(previous_moment, update**2)
        return np.asarray(state["m"] / (np.sqrt(state["v"]) + self.tau))

    def compute_second_moment(
        self, previous_moment: Float64Array, squared_update: Float64Array
    ) -> Float64Array:
        """Return the exponential moving average of `previous_moment` and `squared_update`."""
        return self.beta2 * previous_moment + (1 - self.beta2) * squared_update


class FedYogi(FedAdam, frozen=True):
    """Yogi on the server: FedAdam with an additive update of the second moment."""

    def compute_second_moment(
        self, previous_moment: Float64Array, squared_update: Float64Array
    ) -> Float64Array:
        """Return `previous_moment`, moved toward `squared_update` by a fraction of `squared_update`."""
        sign = np.sign(previous_moment - squared_update)
        return np.asarray(previous_moment - (1 - self.beta2) * squared_update * sign)
