"""Local optimizers over one flat vector, which give the same results as torch.optim.

`step` takes the gradient times the optimizer's `scale`, and may overwrite it. A trainer applies that
factor to the loss at no cost, whereas applying it here would take a pass over every parameter.
"""

import math

import numpy as np

from fedge import settings
from fedge.model.layout import Vector


class Sgd:
    """Stochastic gradient descent with optional momentum. `scale` is the learning rate."""

    def __init__(self, size: int, training: settings.Training) -> None:
        self.scale = training.learning_rate
        self.momentum = training.momentum
        self.velocity = np.zeros(size if training.momentum else 0, np.float32)

    def step(self, parameters: Vector, gradient: Vector) -> None:
        """Update `parameters` in place by one step along `gradient`."""
        if self.momentum:
            self.velocity *= self.momentum
            self.velocity += gradient
        parameters -= self.velocity if self.momentum else gradient


class Adam:
    """Adam (Kingma and Ba, 2015, algorithm 1), in the order of operations given at the end of section 2."""

    BETA_1 = 0.9
    BETA_2 = 0.999
    EPSILON = 1e-8

    def __init__(self, size: int, training: settings.Training) -> None:
        self.scale = 1.0
        self.learning_rate = training.learning_rate
        # Each moment is stored without its factor (1 - beta), which saves two passes over the vector.
        self.first_moment, self.second_moment = np.zeros((2, size), np.float32)
        self.step_count = 0

    def step(self, parameters: Vector, gradient: Vector) -> None:
        """Update `parameters` in place by one step along `gradient`."""
        self.step_count += 1
        self.first_moment *= self.BETA_1
        self.first_moment += gradient
        self.second_moment *= self.BETA_2
        self.second_moment += np.square(gradient, out=gradient)
        first_moment_scale = (1 - self.BETA_1) / (1 - self.BETA_1**self.step_count)
        root_scale = math.sqrt((1 - self.BETA_2) / (1 - self.BETA_2**self.step_count))
        update = np.sqrt(self.second_moment, out=gradient)
        update += self.EPSILON / root_scale
        np.divide(self.first_moment, update, out=update)
        update *= self.learning_rate * first_moment_scale / root_scale
        parameters -= update


OPTIMIZERS: dict[str, type[Sgd | Adam]] = {"sgd": Sgd, "adam": Adam}
