"""The trainer for models in any other framework."""

from typing import Any

import numpy as np

from edge_client.trainers.base import StepTrainer
from fedge.errors import FedgeError
from fedge.model.batch import Arrays
from fedge.model.plan import Plan
from fedge.plugins import wrap_user_errors


class CustomTrainer(StepTrainer):
    """Adapts an object with the method `gradients(state, x, y) -> (loss, gradients)`."""

    def __init__(self, plan: Plan, model: Any) -> None:
        super().__init__(plan)
        self._model = model
        # Frozen tensors are copies. The others are views, so that they follow `self.weights`.
        copies = plan.build_state_dict(self.weights)
        tensor_names = [tensor.name for tensor in plan.layout.tensors]
        views = dict(zip(tensor_names, plan.layout.split(self.weights), strict=True))
        self._state = {
            name: views.get(first_name, copies[name]) for name, first_name in plan.state_dict_names.items()
        }

    def backward(self, x: Arrays, y: Arrays | None, scale: float, rng: np.random.Generator) -> float:
        layout = self.plan.layout
        with wrap_user_errors("The trainer's gradients()"):
            loss, gradients = self._model.gradients(dict(self._state), x, y)
            for tensor, span in zip(layout.tensors, layout.spans, strict=True):
                if tensor.kind == "buffer":
                    break
                # A tied weight's gradient is the sum of the entries under any of its names.
                names = [name for name in (tensor.name, *tensor.aliases) if name in gradients]
                if not names or any(np.shape(gradients[name]) != tensor.shape for name in names):
                    raise FedgeError(
                        f"The trainer's gradients() must return a gradient of shape {list(tensor.shape)} "
                        f'for "{tensor.name}".'
                    )
                self.gradient[span] = scale * sum(np.ravel(gradients[name]) for name in names)
            return float(loss)
