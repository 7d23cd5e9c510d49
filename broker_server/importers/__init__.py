"""Converts ONNX files, Keras models and scikit-learn estimators to torch modules for the compiler.

Each importer is a module with `import_model(original, job)` and `load_weights(original, trained)`. A
framework is imported only for a model of its own. docs/importers.md lists what each one accepts.
"""

import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from broker_server.importers.trained_model import TrainedModel
from fedge.errors import FedgeError
from fedge.optional_dependencies import require_extra

MODEL_FILE_SUFFIXES = (".onnx", ".keras")
_IMPORTERS_BY_PACKAGE = {"onnx": "onnx_model", "keras": "keras_model", "sklearn": "sklearn_model"}


def find_importer(model: object) -> ModuleType | None:
    """Return the importer for the framework of `model`, or None if it is not of a supported framework."""
    for base in type(model).__mro__:
        if importer_name := _IMPORTERS_BY_PACKAGE.get(base.__module__.partition(".")[0]):
            return _load_importer(importer_name)
    return None


def load_trained_model(model: Any, trained: TrainedModel) -> None:
    """Assign the `trained` weights to `model`, which is a torch module or of a supported framework."""
    if importer := find_importer(model):
        importer.load_weights(model, trained)
        return
    import torch

    model.load_state_dict({name: torch.from_numpy(array) for name, array in trained.state_dict.items()})


def read_model_file(path: Path) -> Any:
    """Return the model in `path`, whose suffix is in `MODEL_FILE_SUFFIXES`."""
    if not path.is_file():
        raise FedgeError(f"There is no file {path}.")
    return _load_importer(_IMPORTERS_BY_PACKAGE[path.suffix[1:]]).read_model(path)


def serialize_model(model: object) -> bytes:
    """Return the contents of a file for `model`, which `read_model_file` returned."""
    importer = find_importer(model)
    assert importer
    return bytes(importer.serialize_model(model))


def prefer_torch_backend() -> None:
    """Make Keras use torch when it is first imported, unless KERAS_BACKEND is set."""
    os.environ.setdefault("KERAS_BACKEND", "torch")


def _load_importer(name: str) -> ModuleType:
    prefer_torch_backend()
    with require_extra("importers", "Importing this model"):
        return importlib.import_module(f"{__name__}.{name}")
