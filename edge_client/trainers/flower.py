"""The trainer for existing Flower clients."""

import logging
import math
import operator
from typing import Any

import msgspec
import numpy as np

from edge_client.trainers.base import TrainingResult
from fedge import settings
from fedge.errors import FedgeError
from fedge.model.layout import Vector
from fedge.model.plan import Plan
from fedge.model.plan_spec import get_input_name
from fedge.plugins import wrap_user_errors

log = logging.getLogger(__name__)


class FlowerTrainer:
    """Adapts a Flower `NumPyClient`, which has its own data and its own training loop."""

    exposes_gradients = False
    needs_data = False

    def __init__(self, plan: Plan, client: Any) -> None:
        self.plan = plan
        self._client = client

    def fit(self, weights: Vector, training: settings.Training, round_number: int) -> TrainingResult:
        """Call the client's fit() with `weights` as state dict arrays in order, and `training` as config.

        Raise FedgeError if the call fails, or if the arrays that it returns do not match the model.
        """
        state = self.plan.build_state_dict(weights)
        with wrap_user_errors("The Flower client's fit()"):
            arrays, example_count, metrics = self._client.fit(
                list(state.values()), _build_config(training, round_number)
            )
            if len(arrays) != len(state):
                raise FedgeError(
                    f"The Flower client's fit() returned {len(arrays)} arrays, "
                    f"but the job's model has {len(state)} in its state dict."
                )
            example_count = operator.index(example_count)
            loss = float(metrics.get("loss", metrics.get("train_loss", 0.0)))
            trained_state = dict(zip(state, arrays, strict=True))
            trained_weights = self.plan.flatten_state_dict(trained_state)
            self._check_frozen_tensors(trained_state)
        batch_size = training.batch_size or max(example_count, 1)
        step_count = training.epochs * math.ceil(example_count / batch_size)
        return TrainingResult(trained_weights, step_count, loss, example_count)

    def _check_frozen_tensors(self, trained_state: dict[str, Any]) -> None:
        """Raise FedgeError if the client has changed a frozen tensor, since that change would be lost."""
        for name, first_name in self.plan.state_dict_names.items():
            frozen = self.plan.constants.get(get_input_name(first_name))
            if (
                frozen
                and frozen.dtype == "float32"
                and not np.allclose(trained_state[name], frozen.to_numpy())
            ):
                raise FedgeError(
                    f'The Flower client changed "{name}", which is frozen in the job\'s model. '
                    "Freeze it in the client too, or make it trainable in the job."
                )

    def evaluate_loss(self, weights: Vector) -> float | None:
        """Return the loss that the client's evaluate() gives for `weights`, or None if it gives none."""
        try:
            loss, example_count, _ = self._client.evaluate(
                list(self.plan.build_state_dict(weights).values()), {}
            )
            return float(loss) if example_count else None
        except Exception as error:  # The method is optional, and may need a config that only its app has.
            log.debug("The Flower client's evaluate() failed: %r", error)
            return None


def _build_config(training: settings.Training, round_number: int) -> dict[str, Any]:
    """Return `training` as scalars, and the round, also under the names that Flower's own apps read."""
    config = {name: value for name, value in msgspec.structs.asdict(training).items() if value is not None}
    return config | {
        "server_round": round_number,
        "server-round": round_number,
        "local_epochs": training.epochs,
        "lr": training.learning_rate,
    }
