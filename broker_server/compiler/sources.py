"""Creates the torch module to compile, from a torch module or from a model of another framework."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from broker_server import importers
from fedge import plugins
from fedge.errors import FedgeError
from fedge.job_spec import JobSpec


def create_module(original: object, job: JobSpec, base_directory: Path, seed: int) -> nn.Module:
    """Return a new module for the model `original`, or for `job.model.source` if that is None."""
    importers.prefer_torch_backend()
    with _seed_global_generators(seed):
        model = _load_source(job.model.source, base_directory) if original is None else original
        importer = importers.find_importer(model)
        is_onnx = importer is not None and importer.__name__.endswith("onnx_model")
        if (job.model.trainable or job.model.frozen) and not is_onnx:
            raise FedgeError(
                "model.trainable and model.frozen are for an ONNX model. Freeze layers in the model's code."
            )
        module = importer.import_model(model, job) if importer else model
    if not isinstance(module, nn.Module):
        raise FedgeError(
            f"{job.model.source or 'The job'} returned {type(module).__name__}, but it must return a "
            "torch.nn.Module, a Keras model or a scikit-learn estimator."
        )
    return copy.deepcopy(module) if module is original else module


def _load_source(source: str, base_directory: Path) -> Any:
    """Return a new model from `source`, which names a file, a model, or a function that returns one."""
    if not source:
        raise FedgeError(
            'Set model.source to a function that returns a torch module, such as "model.py:build".'
        )
    if source.endswith(importers.MODEL_FILE_SUFFIXES):
        return importers.read_model_file(base_directory / source)
    loaded = plugins.load_object(source, base_directory)
    with plugins.wrap_user_errors(source):
        if importers.find_importer(loaded):
            return loaded
        return copy.deepcopy(loaded) if isinstance(loaded, nn.Module) else loaded()


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the generators of Keras's and scikit-learn's initial weights, and restore them on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
