"""FedAvg and FedSGD (McMahan et al., 2017), and the interface between an algorithm and fedge.

Every algorithm is a subclass of `FedAvg`. Its device-side methods receive a `Local`, and its server-side
method receives a `Central`. Weights are flat vectors with the parameters before the buffers, and
`layout.parameters` is the index of the first buffer value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedge.model.layout import Layout, Vector
from fedge.settings import ConfigTable, Training

Float64Array: TypeAlias = NDArray[np.float64]
# The named arrays that an algorithm keeps between rounds.
StateArrays: TypeAlias = dict[str, NDArray[Any]]
# Called as `correction(gradient, parameters)` before each local step, to modify `gradient` in place.
Correction: TypeAlias = Callable[[Vector, Vector], None]


class LocalTrainingResult(Protocol):
    """The result of `Local.train`."""

    @property
    def weights(self) -> Vector:
        """The weights after local training."""

    @property
    def steps(self) -> int:
        """The number of optimizer steps that were taken."""


@dataclass
class Local:
    """The context that an algorithm receives on a device, during one task.

    Attributes:
        layout: The names, shapes and order of the tensors in a flat weight vector.
        training: The job's training settings, with this round's learning rate.
        model: The global weights, as the server published them.
        broadcast: The published value of `Central.broadcast`, if the algorithm sets `broadcasts`.
        state: Arrays that persist between rounds. Changes are kept only if the server accepts the update.
        train: `train(weights, correction)` runs local training from `weights`, and returns an object with
            the new `weights` and the number of `steps`. Unless it is `None`, `correction(gradient,
            parameters)` is called before each step, and may modify `gradient` in place.
        loss: `loss(weights)` returns the loss of `weights` on the device's training data.
        scalars: Up to 16 named numbers to send with the update. They arrive in `Contribution.scalars`.
    """

    layout: Layout
    training: Training
    model: Vector
    broadcast: Vector
    state: StateArrays
    train: Callable[[Vector, Correction | None], LocalTrainingResult]
    loss: Callable[[Vector], float]
    scalars: dict[str, float] = field(default_factory=dict)


class Contribution(NamedTuple):
    """The metadata of one update, which the server has without decoding it.

    Attributes:
        device: The name of the device.
        weight: The device's example count, adjusted for the selection strategy and the weight caps.
        norm: The L2 norm of the update.
        scalars: The device's `Local.scalars`. They are finite, but otherwise unverified.
    """

    device: str
    weight: float
    norm: float
    scalars: dict[str, float]


@dataclass
class Central:
    """The context that an algorithm receives on the server, when a round closes.

    An algorithm modifies or replaces `model`, `broadcast` and `state`, and only reads the rest.

    Attributes:
        layout: The names, shapes and order of the tensors in a flat weight vector.
        training: The training settings that the devices used in this round.
        model: The global weights, in float64.
        broadcast: A vector of the parameters' size, which devices receive if the algorithm sets `broadcasts`.
        published_broadcast: `broadcast` as the devices received it in this round, after quantization.
        state: Arrays that persist between rounds and across server restarts.
        fleet: The number of devices in the fleet.
        updates: The metadata of each update in this round.
        aggregate: `aggregate()` returns the updates combined by the job's aggregation rule.
        mean: `mean(weights)` returns the weighted mean of the updates, given one weight for each item of
            `updates`. It bypasses a robust rule.
    """

    layout: Layout
    training: Training
    model: Float64Array
    broadcast: Float64Array
    published_broadcast: Vector
    state: StateArrays
    fleet: int
    updates: Sequence[Contribution]
    aggregate: Callable[[], Float64Array]
    mean: Callable[[Sequence[float]], Float64Array]


class FedAvg(ConfigTable, frozen=True):
    """Federated averaging: each device trains locally, and the server adds the aggregated update.

    This is also the base class of all algorithms. Declare a subclass with `frozen=True`. Its fields become
    keys of the job's `[algorithm]` table.

    Attributes:
        broadcasts: Whether devices download `Central.broadcast` with the model.
        corrects: Whether `train` passes a correction, which needs a trainer that exposes its gradients.
        step_up: The entropy codec's maximum quantization step for uploads, in units of the root mean
            square of the values. A smaller step is more precise, and takes more bytes.
        step_down: The same limit for downloads.
    """

    broadcasts: ClassVar[bool] = False
    corrects: ClassVar[bool] = False
    step_up: ClassVar[float] = 1.0
    step_down: ClassVar[float] = 1.0

    @property
    def supports_residual(self) -> bool:
        """Whether a device may send part of an update, and train from the rest in a later round.

        That needs updates that are changes of the weights, and a server step that adds them up. It is known
        only for the built-in classes.
        """
        return self.is_builtin

    @property
    def is_builtin(self) -> bool:
        """Whether the class is one of fedge's own."""
        return type(self).__module__.startswith("fedge.algorithms.")

    def get_max_quantization_steps(self, input_dtype: str) -> tuple[float, float]:
        """Return the maximum upload and download steps for a model whose input has `input_dtype`."""
        # Models with token inputs lose accuracy at step sizes that other models tolerate.
        scale = 0.5 if input_dtype == "int64" else 1
        return scale * self.step_up, scale * self.step_down

    def get_published_sizes(self, layout: Layout) -> tuple[int, ...]:
        """Return the sizes of the tensors that devices download: those of `layout`, then the broadcast's."""
        sizes = [tensor.size for tensor in layout.tensors]
        if self.broadcasts:
            sizes += [tensor.size for tensor in layout.tensors if tensor.kind == "parameter"]
        return tuple(sizes)

    def local_training(self, training: Training) -> Training:
        """Return the settings that devices train with, given the job's `training` table."""
        return training

    def personal(self, device: Local) -> Vector:
        """Return the weights that `device` trains from, evaluates and exports. Runs on the device.

        The default is the global model. Override it to keep part of the model local.
        """
        return device.model

    def train(self, device: Local) -> Vector:
        """Train on `device`, and return its update: the trained weights minus the initial weights."""
        initial_weights = self.personal(device)
        trained_weights = device.train(initial_weights, None).weights
        # A custom subclass may have wrapped `device.train`, and kept a reference to its result.
        return np.subtract(trained_weights, initial_weights, out=trained_weights if self.is_builtin else None)

    def remember(self, device: Local, received: Callable[[], Vector]) -> None:
        """Update `device.state` after `train`. Runs on the device, and does nothing by default.

        `received()` returns the update as the server will decode it, after quantization.
        """

    def step(self, server: Central) -> None:
        """Apply a round's updates to `server.model`, `server.broadcast` and `server.state`."""
        server.model += server.aggregate()


class FedSGD(FedAvg, frozen=True):
    """FedAvg with one full-batch gradient step in each round."""

    def local_training(self, training: Training) -> Training:
        """Return `training` with one epoch, and all of a device's examples in one batch."""
        return msgspec.structs.replace(training, epochs=1, batch_size=0)
