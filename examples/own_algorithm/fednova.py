"""FedNova (Wang et al., 2020): normalizes each update by its number of local steps."""

import numpy as np

from fedge.algorithms import Central, FedAvg, Local


class FedNova(FedAvg, frozen=True):
    """FedAvg without the bias toward devices that take more local steps."""

    scale: float = 1.0  # Each field is a key of the job's [algorithm] table.

    def train(self, device: Local) -> np.ndarray:
        """Train on `device`, report the step count, and return the update."""
        trained = device.train(device.model, None)
        device.scalars["steps"] = trained.steps
        return trained.weights - device.model

    def step(self, server: Central) -> None:
        """Add the normalized mean of the updates to `server.model`."""
        weights = np.array([update.weight for update in server.updates])
        step_counts = np.array([max(update.scalars.get("steps", 1), 1) for update in server.updates])
        # The weighted mean of Δ / steps, times the mean number of steps. Buffers get a plain mean.
        delta = server.mean(weights / step_counts)
        step_scale = np.average(1 / step_counts, weights=weights) * np.average(step_counts, weights=weights)
        delta[: server.layout.parameters] *= self.scale * step_scale
        server.model += delta
