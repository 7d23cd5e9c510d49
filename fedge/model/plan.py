"""A plan, which is a compiled model: its files and downloads, its state dict, and its export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedge.errors import FedgeError
from fedge.model.anomaly_score import add_anomaly_outputs, get_anomaly_threshold
from fedge.model.frozen_weights import FrozenWeights, join_blobs, pack_constants, split_blobs
from fedge.model.graph import ConstantTensor, DisposableTensor
from fedge.model.input_spec import TensorSpec
from fedge.model.layout import TensorInfo, Vector
from fedge.model.onnx_export import Preprocessing, export_onnx
from fedge.model.plan_format import (
    DOWNLOAD_MAGIC,
    FILE_MAGIC,
    MAX_PLAN_BYTES,
    check_plan_size,
    deserialize_plan,
    serialize_plan,
)
from fedge.model.plan_spec import PlanSpec, get_input_name

MAX_WEIGHT_COUNT = 100_000_000  # The limit on weights that are not frozen.
_PLACEHOLDER_LOSS = "(none)"


class Plan(PlanSpec, frozen=True):
    """A compiled model without the values of the weights that training changes."""

    def __repr__(self) -> str:
        return f"Plan(weights={self.layout.size}, input_shape={self.input_shape}, loss={self.loss!r})"

    @classmethod
    def create_placeholder(cls, input_size: int) -> Self:
        """Return a plan with no graph and one unused weight, for a run that only reads the devices' data."""
        x = TensorSpec((input_size,), "float32")
        return cls((TensorInfo("unused", (1,)),), {}, {}, x, None, _PLACEHOLDER_LOSS, 0, (), True, 0)

    @property
    def is_placeholder(self) -> bool:
        """Whether the plan is from `create_placeholder`."""
        return self.loss == _PLACEHOLDER_LOSS

    def to_bytes(self) -> bytes:
        """Serialize the plan. `split_blobs` divides the result into the downloads of a device.

        Raise FedgeError if it exceeds `MAX_PLAN_BYTES`.
        """
        check_plan_size(sum(constant.nbytes for constant in self.constants.values()))
        frozen_names = [name for name in self.constants if name.startswith(get_input_name(""))]
        constants, index, frozen_blob = pack_constants(self.constants, frozen_names)
        plan = msgspec.structs.replace(self, constants=constants, frozen_index=index or msgspec.UNSET)
        return join_blobs(b"".join(serialize_plan(DOWNLOAD_MAGIC, plan)), frozen_blob)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialize the output of `to_bytes`. Raise FedgeError if `data` is not a valid plan."""
        plan, frozen_weights = cls.open_packed(data)
        if not frozen_weights:
            return plan
        constants = {name: ConstantTensor(c.dtype, c.shape, c.data) for name, c in plan.constants.items()}
        return msgspec.structs.replace(plan, constants=constants)

    @classmethod
    def open_packed(cls, data: bytes) -> tuple[Self, FrozenWeights | None]:
        """Like `from_bytes`, but leave the frozen tensors in their blob, which `data` need not include."""
        plan_blob, frozen_blob = split_blobs(data)
        plan = deserialize_plan(DOWNLOAD_MAGIC, plan_blob, cls, "The download")
        if not plan.frozen_index:
            return plan, None
        check_plan_size(sum(info.nbytes for info in plan.frozen_index.tensors.values()))
        frozen_weights = FrozenWeights(plan.frozen_index, frozen_blob or None)
        constants = plan.constants | frozen_weights.get_tensors()
        return msgspec.structs.replace(plan, constants=constants, frozen_index=msgspec.UNSET), frozen_weights

    def save(self, path: Path, initial_weights: Vector) -> None:
        """Write the plan and `initial_weights` to the .plan file `path`."""
        blocks = serialize_plan(FILE_MAGIC, (self, ConstantTensor.from_numpy(initial_weights)))
        with Path(path).open("wb") as file:
            file.writelines(blocks)

    @staticmethod
    def load(path: Path) -> tuple["Plan", Vector]:
        """Return the plan and the initial weights in `path`. Raise FedgeError if unreadable or invalid."""
        try:
            if Path(path).stat().st_size > MAX_PLAN_BYTES:
                raise FedgeError(f"{path} is larger than {MAX_PLAN_BYTES >> 20} MiB, the limit for a plan.")
            data = Path(path).read_bytes()
        except OSError as error:
            raise FedgeError(f"Cannot read {path}: {error.strerror}.") from error
        plan, initial_weights = deserialize_plan(FILE_MAGIC, data, tuple[Plan, ConstantTensor], str(path))
        if (initial_weights.dtype, initial_weights.shape) != ("float32", (plan.layout.size,)):
            raise FedgeError(f"{path} holds weights that do not match its model. Compile it again.")
        return plan, initial_weights.to_numpy().copy()

    def build_state_dict(self, weights: Vector) -> dict[str, NDArray[Any]]:
        """Return copies of `weights` and the frozen tensors, as `load_state_dict(strict=True)` expects."""
        return {name: array.copy() for name, array in self.view_state_dict(weights).items()}

    def view_state_dict(self, weights: Vector) -> dict[str, NDArray[Any]]:
        """Like `build_state_dict`, but the arrays share memory with `weights` and the plan where they can."""
        arrays = {name: constant.to_numpy() for name, constant in self.constants.items()}
        for tensor, values in zip(self.layout.tensors, self.layout.split(weights), strict=True):
            is_float = np.dtype(tensor.dtype).kind == "f"
            rounded = values if is_float else np.rint(values)
            arrays[get_input_name(tensor.name)] = np.asarray(rounded, tensor.dtype)
        return {
            name: arrays[get_input_name(first_name)] for name, first_name in self.state_dict_names.items()
        }

    def flatten_state_dict(self, state_dict: Mapping[str, ArrayLike]) -> Vector:
        """Return `state_dict` as a flat weight vector. Frozen tensors are optional, and are ignored.

        Raise FedgeError for an unknown key, a missing key or a wrong shape.
        """
        for name in state_dict:
            if name not in self.state_dict_names:
                raise FedgeError(f'The weights include "{name}", which the job\'s model does not have.')
        arrays = []
        for tensor in self.layout.tensors:
            key = next((name for name in (tensor.name, *tensor.aliases) if name in state_dict), None)
            if key is None:
                raise FedgeError(f'The weights lack "{tensor.name}", which the job\'s model has.')
            array = np.asarray(state_dict[key])
            if array.shape != tensor.shape:
                raise FedgeError(
                    f'"{key}" has shape {list(array.shape)}, '
                    f"but in the job's model it has {list(tensor.shape)}."
                )
            arrays.append(array)
        return self.layout.join(arrays)

    def export_onnx(
        self, weights: Vector, preprocessing: Preprocessing | None = None, *, discards_weights: bool = False
    ) -> bytes:
        """Return a standalone ONNX inference model that contains `weights` and `preprocessing`.

        `discards_weights` saves their memory, and leaves their values undefined.
        Raise FedgeError if the plan has no inference graph, or if `preprocessing` does not match its input.
        """
        if self.inference_graph is None:
            raise FedgeError(
                "This model cannot be written as ONNX, because its plan has no forward pass. With "
                "model.compile = false, use `fedge export --job`, or load the run's model.safetensors."
            )
        tensor_class = DisposableTensor if discards_weights else ConstantTensor
        constants = self.constants | {
            name: tensor_class.from_numpy(values) for name, values in self.build_feed(weights).items()
        }
        inputs = tuple(port for port in self.inference_graph.inputs if port.name.partition("/")[0] == "x")
        graph = msgspec.structs.replace(self.inference_graph, inputs=inputs)
        if self.metrics and self.metrics.anomaly_quantile:
            threshold = get_anomaly_threshold(preprocessing)
            index = self.metrics.prediction_index or 0
            graph = add_anomaly_outputs(graph, constants, index, self.outputs_logits, threshold)
        is_autoencoder = not (self.has_labels or self.class_count)
        reconstruction_index = (self.output_index or 0) if is_autoencoder else None
        preprocessing = preprocessing or Preprocessing()
        return export_onnx(graph, constants, preprocessing, reconstruction_index, self.output_index or 0)

    def build_feed(self, weights: Vector) -> dict[str, Vector]:
        """Return one view of `weights` per tensor, keyed by its input name in the graphs."""
        views = zip(self.layout.tensors, self.layout.split(weights), strict=True)
        return {get_input_name(tensor.name): values for tensor, values in views}
