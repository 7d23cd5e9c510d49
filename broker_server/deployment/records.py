"""The stored descriptions of models and deployments. Their keys are part of the file format."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import msgspec
from msgspec import field

from fedge.settings import Fleet

DeviceTags: TypeAlias = Mapping[str, frozenset[str]]  # The tags of each device, by its name.


class ModelRecord(msgspec.Struct, frozen=True):
    """A model that can be deployed."""

    id: bytes = field(name="id")
    name: str = field(name="name")  # The slot on a device: `deployment.name`, or else the job's name.
    job: str = field(name="job")
    run: str = field(name="run")  # The name of the run's directory.
    round: int = field(name="round")
    run_id: bytes = field(name="run_id")
    # Its safetensors file, which is relative to the home directory if the run is inside that.
    path: str = field(name="path")
    # A checksum of the model's inputs and labels. An application can exchange models that have the same.
    interface: int = field(name="interface")
    fleet: Fleet = field(default_factory=Fleet, name="fleet")  # The devices of its job.
    has_explicit_name: bool = field(default=False, name="has_explicit_name")
    # Whether its job was the server's only one. Such a model always becomes STATE/model.onnx.
    is_exclusive: bool = field(default=False, name="is_exclusive")
    # Its scores on the devices' holdout sets, if its weights are not complete without a device's own.
    personal_scores: dict[str, float] | None = field(default=None, name="personal_scores")

    def select_devices(self, device_tags: DeviceTags) -> DeviceTags:
        """Return the devices in `device_tags` that belong to the model's job."""
        return {name: tags for name, tags in device_tags.items() if self.fleet.selects_device(name, tags)}

    def describe(self) -> str:
        """Return the model's job, run and round as text."""
        job = "" if self.job == self.run else f"job {self.job}, "
        return f"{job}run {self.run}, round {self.round}"


class DeploymentEvent(msgspec.Struct, frozen=True):
    """One entry of the log from which each device's manifest is derived."""

    kind: Literal["deploy", "rollback"] = field(name="kind")
    model_id: bytes = field(name="model")  # The model that is deployed, or rolled back.
    pattern: str = field(default="", name="pattern")  # The value of `--devices`. Empty means all devices.
    # The length of the log when the model's run started. None if an operator has deployed the model.
    start_index: int | None = field(default=None, name="start_index")
    time: float = field(default=0.0, name="time")  # In seconds since the epoch.


class RunOutcome(msgspec.Struct, frozen=True):
    """Whether a finished run has deployed its model by itself."""

    run_id: bytes = field(name="run_id")
    round: int = field(name="round")  # A run that is extended gets a new outcome.
    is_deployed: bool = field(name="is_deployed")
    message: str = field(name="message")  # The reason, for the user.
