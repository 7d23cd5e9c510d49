"""Rounds a module's frozen weights to int8 before it is traced, so the plan and the export both use them."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from fedge.errors import FedgeError
from fedge.model.frozen_weights import is_quantizable, quantize_rows
from fedge.model.torch_utils import flatten_tensors

MAX_RELATIVE_ERROR = 0.1
# The smallest tensors stay in float32, up to this fraction of all elements. They cause most of the error.
_FLOAT32_FRACTION = 0.05

log = logging.getLogger(__name__)


def quantize_frozen_weights(module: nn.Module, run_module: Callable[[], object]) -> None:
    """Round the large frozen parameters of `module` in place. `run_module` calls it on a fixed batch.

    Raise FedgeError if there are none, or if the rounding changes the output or the input of a trainable
    layer by more than `MAX_RELATIVE_ERROR` of its norm.
    """
    arrays = [parameter.detach().numpy() for parameter in module.parameters() if not parameter.requires_grad]
    arrays = sorted(filter(is_quantizable, arrays), key=np.size)
    if not arrays:
        raise FedgeError(
            'model.frozen_weights is "int8", but the model has no large frozen weight. '
            "Call requires_grad_(False) on its backbone, or remove the key."
        )
    expected_tensors = _record_activations(module, run_module)
    total_sizes = np.cumsum([array.size for array in arrays])
    for array in arrays[np.searchsorted(total_sizes, _FLOAT32_FRACTION * total_sizes[-1]) :]:
        levels, scales = quantize_rows(array)
        array[...] = (levels * scales).reshape(array.shape)
    errors = [
        (actual - expected).norm() / expected.norm().clamp_min(torch.finfo().tiny)
        for actual, expected in zip(_record_activations(module, run_module), expected_tensors, strict=True)
    ]
    error = torch.stack(errors).max().item()
    if not error <= MAX_RELATIVE_ERROR:
        raise FedgeError(
            f"int8 frozen weights change the model's activations by {error:.0%}, and the limit is "
            f'{MAX_RELATIVE_ERROR:.0%}. Set model.frozen_weights = "float32".'
        )
    log.info("int8 frozen weights change the model's activations by up to %.1f%%.", 100 * error)


def _record_activations(module: nn.Module, run_module: Callable[[], object]) -> list[Tensor]:
    """Return the float inputs of each trainable layer, and the outputs.

    The outputs alone would hide any error behind a head that is initialized to zero.
    """
    tensors: list[Tensor] = []

    def record_tensors(values: object) -> None:
        tensors.extend(tensor.double() for tensor in flatten_tensors(values) if tensor.is_floating_point())

    with ExitStack() as hooks, torch.no_grad(), torch.random.fork_rng(devices=[]):
        for layer in module.modules():
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: record_tensors(inputs)))
        record_tensors(run_module())
    return tensors
