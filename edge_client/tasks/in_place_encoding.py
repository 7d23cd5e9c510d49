"""Trains and encodes a large model's update in one vector: the trainer's weights."""

from collections.abc import Callable
from typing import cast

from edge_client.residual import add_residual, move_residual
from edge_client.tasks.pending_change import InPlaceChange, PendingChange
from edge_client.tasks.update_checks import StartWeights
from edge_client.tasks.update_encoding import UpdateEncoder
from edge_client.trainers.factored import FactoredTrainer
from fedge.algorithms.fedavg import Local
from fedge.model.layout import Vector
from fedge.published import Published


class InPlaceEncoder(UpdateEncoder):
    """Turns the trainer's weights into the update, and then into the residual.

    The starting weights are not kept, since the published model and the stored residual give them again.
    """

    _start: StartWeights

    def train_update(self, context: Local) -> Vector:
        weights = self._trainer.weights
        self._start = StartWeights.from_vector(self._layout, weights)
        context.train(weights, None)
        self._published.add_weights(-1, weights)
        self._add_offsets(-1, weights)
        return weights

    def encode_update(self, update: Vector) -> bytes:
        payload = super().encode_update(update)
        self._trainer.discard_vectors()  # The outbox entry has copies of the payload and the residual.
        return payload

    def _describe_start(self, context: Local) -> StartWeights:
        def write_weights(output: Vector) -> None:
            self._published.write_weights(output)
            self._add_offsets(1, output)

        return self._start._replace(write=write_weights)

    def _prepare_change(self, context: Local, update: Vector) -> Callable[[Vector], PendingChange]:
        return lambda _: InPlaceChange(self._loss_probe, self._layout, self._published)

    def _replace_parameters(self, update: Vector, parameters: Vector) -> Vector:
        update[: parameters.size] = parameters
        return update

    def _add_residual(self, update: Vector) -> Vector:
        add_residual(self._residual, 1, update)
        return update

    def _store_residual(self, residual: Vector) -> None:
        move_residual(self._algorithm_state, residual, self._derive_seed("rounding"))

    def _add_offsets(self, sign: int, weights: Vector) -> None:
        """Add `sign` times the residual and the warm start to `weights`."""
        add_residual(self._residual, sign, weights)
        if self._warm_start:
            weights[: self._layout.parameters] += sign * self._warm_start.change

    @property
    def _trainer(self) -> FactoredTrainer:
        return cast(FactoredTrainer, self._job_context.trainer)

    @property
    def _published(self) -> Published:
        assert self._work.model
        return self._work.model
