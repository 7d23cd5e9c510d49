"""Federated learning algorithms. Each module holds the device side and the server side of one paper."""

from pathlib import Path

from fedge import plugins
from fedge.algorithms.fedavg import Central, Contribution, FedAvg, FedSGD, Local
from fedge.algorithms.fedbn import FedBN
from fedge.algorithms.fedopt import FedAdam, FedAvgM, FedYogi
from fedge.algorithms.fedprox import FedProx
from fedge.algorithms.qfedavg import QFedAvg
from fedge.algorithms.scaffold import Scaffold
from fedge.errors import FedgeError

__all__ = [
    "ALGORITHMS",
    "Central",
    "Contribution",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBN",
    "FedProx",
    "FedSGD",
    "FedYogi",
    "Local",
    "QFedAvg",
    "Scaffold",
    "get_device_algorithm",
    "load_custom_algorithm",
]

ALGORITHMS: dict[str, type[FedAvg]] = {
    "fedavg": FedAvg,
    "fedsgd": FedSGD,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "qfedavg": QFedAvg,
    "fedbn": FedBN,
}

# The members of `FedAvg` that determine what a device does.
_DEVICE_SIDE_MEMBERS = (
    "local_training",
    "personal",
    "train",
    "remember",
    "broadcasts",
    "corrects",
    "step_up",
)


def load_custom_algorithm(source: object, base_directory: Path) -> type[FedAvg]:
    """Return the class that `source` is, or that it names as "file.py:Class" relative to `base_directory`.

    Raise `FedgeError` if it cannot be loaded, or is not a subclass of `FedAvg`.
    """
    algorithm_class = plugins.load_object(source, base_directory) if isinstance(source, str) else source
    if not (isinstance(algorithm_class, type) and issubclass(algorithm_class, FedAvg)):
        raise FedgeError(f"The algorithm {source} must be a subclass of fedge.algorithms.FedAvg.")
    return algorithm_class


def get_device_algorithm(algorithm_class: type[FedAvg]) -> type[FedAvg]:
    """Return the class that a device needs in order to run `algorithm_class`.

    That is its nearest built-in base class if it overrides nothing on the device side, and otherwise itself.
    """
    built_in_class = next(base for base in algorithm_class.__mro__ if base in ALGORITHMS.values())
    if all(getattr(algorithm_class, name) == getattr(built_in_class, name) for name in _DEVICE_SIDE_MEMBERS):
        return built_in_class
    return algorithm_class
