"""Standardization of a regression's labels."""

import math

import msgspec
import numpy as np

from fedge.data.examples import NumpyArray
from fedge.errors import FedgeError
from fedge.model.onnx_export import Preprocessing
from fedge.model.plan import Plan
from fedge.settings import Data


def count_scaled_labels(data_settings: Data, plan: Plan) -> int:
    """Return the number of label columns that the job standardizes, which is 0 or all of them.

    Raise FedgeError if the y of `plan` does not fit the labels, or if their scaling cannot be undone.
    """
    spec = plan.y
    is_regression = spec and spec.dtype == "float32" and spec.max_values is None and not plan.named_targets
    horizon = data_settings.horizon or 1
    if data_settings.mask_labels and not (spec and spec.allows_nan):
        raise FedgeError(
            "data.mask_labels needs one unnamed target, and a plan that is compiled with that key."
        )
    if spec and not plan.named_targets and (data_settings.horizon or len(data_settings.label_names) > 1):
        column_count = len(data_settings.label_names) or max(1, math.prod(spec.shape) // horizon)
        if math.prod(spec.shape) != column_count * horizon:
            hint = "" if is_regression else ' For numbers, set model.loss = "mse".'
            hint += (
                ' For one column per class, set model.target = "probabilities".' if plan.class_count else ""
            )
            raise FedgeError(
                f"data.label and data.horizon give {column_count * horizon} targets for each example, but "
                f"the model and its loss take y of shape {list(spec.shape)}. Change the model's output.{hint}"
            )
    is_enabled = data_settings.standardize_labels
    if is_enabled is msgspec.UNSET:
        # A custom loss, such as Poisson's, may depend on the labels' units.
        is_default = data_settings.horizon or isinstance(data_settings.label, tuple)
        is_built_in = ":" not in plan.loss or plan.loss == "sklearn:squared_error"
        is_enabled = bool(data_settings.standardize and is_default and is_regression and is_built_in)
    if not is_enabled:
        return 0
    graph = plan.inference_graph
    output_shape = graph.outputs[plan.output_index or 0].shape[1:] if graph else None
    if not (spec and is_regression) or (
        output_shape and math.prod(map(int, output_shape)) != math.prod(spec.shape)
    ):
        raise FedgeError(
            "data.standardize_labels needs a regression with one output for each target. Remove it."
        )
    if data_settings.horizon:
        return math.prod(spec.shape) // horizon
    return next((size for size in spec.shape if size > 1), 1)


def standardize_labels(y: NumpyArray, preprocessing: Preprocessing) -> NumpyArray:
    """Return `y`, which has the plan's shape, standardized as float32.

    The result is finite unless `y` is NaN, so that no `preprocessing` can reveal a label through an error.
    """
    if not preprocessing.label_mean:
        return y
    mean, scale = preprocessing.get_label_scaling(y.shape[1:])
    with np.errstate(all="ignore"):
        scaled = np.nan_to_num(((y - mean) / scale).astype(np.float32), copy=False)
    scaled[np.isnan(y)] = np.nan
    return np.asarray(scaled)
