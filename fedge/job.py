"""Loading a job, and deriving the configuration that the server sends to devices."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import field

from fedge import _core, config_loader
from fedge.algorithms import get_device_algorithm
from fedge.data import build_preprocessing
from fedge.data.text import compute_tokenizer_digest, read_tokenizer
from fedge.errors import FedgeError
from fedge.job_spec import JobSpec
from fedge.job_validation import validate_job
from fedge.model.frozen_weights import split_blobs
from fedge.model.onnx_export import Preprocessing
from fedge.protocol.envelope import check_name
from fedge.settings import ConfigTable, Data, NonNegativeInt, PositiveInt, Privacy, Training


class ClientJobConfig(ConfigTable, frozen=True):
    """The part of a job that devices receive. It refers to no file on the server, and holds no code.

    The encoded keys and their order are input to the job digest, which device policies pin.
    """

    run_id: bytes = field(name="run")
    name: str = field(name="name")
    rounds: PositiveInt = field(name="rounds")
    seed: NonNegativeInt = field(name="seed")
    data: Data = field(name="data")
    training: Training = field(name="training")
    algorithm: str = field(name="algorithm")  # The name of the class that runs on the device.
    algorithm_options: dict[str, Any] = field(name="options")
    codec: str = field(name="codec")  # A task that has a tolerance selects the auto codec instead.
    holdout: float = field(name="holdout")
    privacy: Privacy = field(name="privacy")

    def compute_digest(self, plan_bytes: bytes) -> str:
        """Return the hex digest of this configuration and `plan_bytes`, which a device policy can approve.

        The digest excludes `run_id`, so it is equal for all runs of one job.
        """
        # A struct's map header is sized by its declared fields, so unset ones would still change the digest.
        config = msgspec.to_builtins(msgspec.structs.replace(self, run_id=b""), builtin_types=(bytes,))
        # The share divides epsilon, and depends on the server's files and on `--from`, which are not covered.
        config["privacy"].pop("measurement_share", None)
        encoded_config = msgspec.msgpack.encode(config)
        plan_blob, _ = split_blobs(plan_bytes)  # It contains the digest of the frozen weights.
        return _core.compute_digest(_core.compute_digest(plan_blob) + encoded_config).hex()

    def get_round_training(self, round_number: int) -> Training:
        """Return the training settings with the scheduled learning rate of `round_number`, counted from 1."""
        initial_rate = self.training.learning_rate
        final_rate = self.training.final_learning_rate or initial_rate / 100
        progress = min(max(round_number - 1, 0) / max(self.rounds - 1, 1), 1)
        learning_rate = {
            "constant": initial_rate,
            "cosine": final_rate + (initial_rate - final_rate) * (1 + math.cos(math.pi * progress)) / 2,
            "exponential": initial_rate * (final_rate / initial_rate) ** progress,
        }[self.training.schedule]
        return msgspec.structs.replace(self.training, learning_rate=learning_rate)


class Job(JobSpec, frozen=True):
    """A description of what to train and how. Create one with `Job.load`; docs/job.md lists the keys."""

    @classmethod
    def load(
        cls,
        source: str | Path | Mapping[str, Any],
        overrides: Sequence[str] = (),
        base_directory: Path | None = None,
    ) -> Self:
        """Read and validate the job in `source`, the path of a TOML file or a mapping of the same form.

        Each of `overrides` replaces one key, as in "training.epochs=5". Relative paths in the job are
        resolved against the file's directory, or for a mapping against `base_directory`, which defaults
        to the working directory.
        Raise `FedgeError` if a key is unknown, a value is invalid, or two settings conflict.
        """
        path = None if isinstance(source, Mapping) else Path(source)
        try:
            values = config_loader.read_config(source, overrides)
            if path:
                values.setdefault("name", _derive_job_name(path))
            job = config_loader.convert_config(values, cls)
            # The directory is not a field, so that a job file cannot set it and it is never serialized.
            vars(job)["_base_directory"] = path.resolve().parent if path else base_directory or Path.cwd()
            check_name(job.name, "a job")
            if job.deployment.name is not None:
                check_name(job.deployment.name, "a model in deployment.name")
            validate_job(job)
        except FedgeError as error:
            raise FedgeError(f"{path.name if path else 'job'}: {error}") from None
        return job

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the base directory too, which is not a field."""
        return *super().__reduce__(), {"_base_directory": self.base_directory}

    def replace_tables(self, **tables: Any) -> Self:
        """Return a copy with `tables` replaced, which is not validated."""
        job = msgspec.structs.replace(self, **tables)
        # `replace` copies only fields. The public attributes are caches, which `tables` may have outdated.
        vars(job).update({name: value for name, value in vars(self).items() if name.startswith("_")})
        return job

    @cached_property
    def _compressed_tokenizer(self) -> bytes:
        return read_tokenizer(self.data.tokenizer, self.base_directory) if self.data.tokenizer else b""

    def build_preprocessing(self, input_shape: Sequence[int]) -> Preprocessing:
        """Return the part of the preprocessing that needs no feature statistics."""
        preprocessing = build_preprocessing(self.data, None, input_shape)
        return msgspec.structs.replace(preprocessing, tokenizer=self._compressed_tokenizer)

    def make_client_config(self, run_id: bytes) -> ClientJobConfig:
        """Build the configuration that devices receive in the run `run_id`."""
        algorithm = self.make_algorithm()
        device_class = get_device_algorithm(type(algorithm))
        tokenizer = self.data.tokenizer and compute_tokenizer_digest(self._compressed_tokenizer)
        return ClientJobConfig(
            run_id=run_id,
            name=self.name,
            rounds=self.rounds,
            seed=self.seed,
            data=msgspec.structs.replace(self.data, shared=None, tokenizer=tokenizer),
            training=algorithm.local_training(self.training),
            algorithm=device_class.__name__,
            algorithm_options={name: getattr(algorithm, name) for name in device_class.__struct_fields__},
            codec=self.scalar_codec,
            holdout=self.evaluation.holdout,
            privacy=self.resolved_privacy,
        )

    def get_effective_settings(self) -> dict[str, Any]:
        """Return all settings as nested dicts of JSON values, with the defaults filled in."""
        settings: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        settings["algorithm"] = {"name": self.algorithm_name, **msgspec.to_builtins(self.make_algorithm())}
        settings["aggregation"]["rule"] = self.rule
        settings["compression"]["codec"] = self.codec
        settings["privacy"] = msgspec.to_builtins(self.resolved_privacy)
        for key, is_planned in (("clip", self.plans_clip), ("participations", self.plans_noise)):
            if is_planned:  # It has no single value.
                del settings["privacy"][key]
        return settings


def _derive_job_name(path: Path) -> str:
    """Derive a valid name from the stem of `path`, or from its directory if the stem is "job"."""
    base_name = path.resolve().parent.name if path.stem == "job" else path.stem
    words = re.findall(r"[A-Za-z0-9]\w*", base_name, re.ASCII)
    return "-".join(words)[:64] or "job"
