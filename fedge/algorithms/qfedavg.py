"""q-FedAvg (Li et al., 2020).

With a device's loss F and update Δ, the server's step is Σ F^q LΔ / Σ h, where
h = q F^(q−1) ‖LΔ‖² + L F^q estimates the local Lipschitz constant, and L = 1 / learning rate.
"""

from typing import Annotated

import msgspec
import numpy as np

from fedge.algorithms.fedavg import Central, Contribution, FedAvg, Local
from fedge.model.layout import Vector

_MIN_LOSS = 1e-10
# A reported loss is capped at this multiple of the median, which limits the effect of a false report.
_MAX_LOSS_RATIO = 1e4


def _get_capped_norm(update: Contribution) -> float:
    """Return the norm that the device reported, capped at twice the norm of its payload."""
    return min(abs(update.scalars.get("norm", update.norm)), 2 * update.norm)


class QFedAvg(FedAvg, frozen=True):
    """Gives more weight to devices with a higher loss, regardless of their example counts.

    Attributes:
        q: The exponent of the loss in a device's weight. With 0, all devices have equal weight.
    """

    q: Annotated[float, msgspec.Meta(ge=0, le=20)] = 1.0

    @property
    def supports_residual(self) -> bool:
        """False, because the step size depends on the norm of the whole update."""
        return False

    def train(self, device: Local) -> Vector:
        """Train on `device` and return the update, with its norm and the initial loss in `device.scalars`."""
        device.scalars["loss"] = device.loss(device.model)
        update = super().train(device)
        # The server cannot use the payload's norm, which quantization inflates.
        device.scalars["norm"] = float(np.linalg.norm(update[: device.layout.parameters].astype(float)))
        return update

    def step(self, server: Central) -> None:
        """Add the loss-weighted mean update to `server.model`, with the paper's step size for parameters."""
        lipschitz = 1 / server.training.learning_rate
        losses = np.maximum([update.scalars.get("loss", 0) for update in server.updates], _MIN_LOSS)
        losses = np.minimum(losses, _MAX_LOSS_RATIO * np.quantile(losses, 0.5, method="lower"))
        norms = np.array([_get_capped_norm(update) for update in server.updates])
        weights = (losses / losses.max()) ** self.q  # The common factor cancels in the step.
        local_lipschitz = weights * (self.q * (lipschitz * norms) ** 2 / losses + lipschitz)
        mean_update = server.mean(list(weights))
        mean_update[: server.layout.parameters] *= lipschitz * weights.sum() / local_lipschitz.sum()
        server.model += mean_update
