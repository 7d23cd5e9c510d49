"""Loads the weights of a run into the model that its job named, whatever its framework."""

from pathlib import Path
from typing import TypeVar

import msgspec

from broker_server.importers import load_trained_model
from broker_server.importers.trained_model import TrainedModel
from broker_server.run.initialization import read_run_model
from broker_server.run.output_files import RECOVERY_HINT, SETTINGS_FILE
from fedge.errors import FedgeError
from fedge.model.onnx_export import Preprocessing

T = TypeVar("T")


def load_weights(model: T, run: str | Path, *, standardized: bool = False) -> T:
    """Load the weights of `run`, a run directory or one of its model files, into `model`, and return it.

    `model` is a torch module, a Keras model, a scikit-learn estimator or an `onnx.ModelProto`.
    `standardized` declares that the caller applies the run's data.standardize. Raise FedgeError if `model`
    does not match the run, or would need that standardization and cannot hold it.
    """
    run_path = Path(run).expanduser()
    plan, weights, preprocessing, _ = read_run_model(run_path)
    reject_incomplete_model(run_path)
    is_standardized = bool(_read_setting(run_path, "data", "standardize")) and not standardized
    state_dict = plan.build_state_dict(weights)
    trained = TrainedModel(state_dict, plan.input_shape, preprocessing or Preprocessing(), is_standardized)
    load_trained_model(model, trained)
    return model


def reject_incomplete_model(run_path: Path) -> None:
    """Raise FedgeError if the algorithm of the run at `run_path` leaves part of the model on the devices."""
    if _read_setting(run_path, "algorithm", "name") == "fedbn":
        raise FedgeError(
            "FedBN keeps normalization layers on the devices, so the server has no complete model. "
            "Copy a device's STATE/model.onnx."
        )


def _read_setting(run_path: Path, table: str, key: str) -> object:
    """Return a value from the run's settings file, or None if that file is missing."""
    settings_path = (run_path if run_path.is_dir() else run_path.parent) / SETTINGS_FILE
    try:
        return msgspec.json.decode(settings_path.read_bytes())[table][key]
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, ValueError, KeyError, TypeError) as error:
        raise FedgeError(f"{settings_path} is damaged ({error}). {RECOVERY_HINT}") from None
