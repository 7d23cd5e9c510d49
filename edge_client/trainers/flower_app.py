"""Runs a Flower app's `ClientApp` or `client_fn` through Flower's own messages."""

import inspect
import sys
import time
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedge import plugins
from fedge.errors import FedgeError

_EXAMPLE_COUNT_KEYS = ("num-examples", "num_examples")


@dataclass(frozen=True)
class FlowerApp:
    """A trainer source: a `ClientApp`, a `client_fn` or a reference to one, with its `context.node_config`.

    `context.run_config` is read from the pyproject.toml in the working directory, as `flwr run` does.
    """

    app: object
    node_config: Mapping[str, bool | int | float | str] = field(default_factory=dict)


def is_flower_app(value: object) -> bool:
    """Return whether `value` is a `ClientApp` or a `client_fn`, without importing Flower."""
    if "flwr" not in sys.modules:
        return False
    if inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        required_names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        return required_names in (["context"], ["cid"])
    return any(cls.__name__ == "ClientApp" for cls in type(value).__mro__)


def parse_node_config(text: str) -> dict[str, Any]:
    """Parse `text` as `flower-supernode --node-config` does. Raise FedgeError if it is malformed."""
    with plugins.wrap_user_errors("--node-config"):
        from flwr.common.config import parse_config_args

        return dict(parse_config_args([text], flatten=False))


class FlowerAppClient:
    """Gives an app the methods of a `NumPyClient`. Its mods run, and `context.state` lasts for the job."""

    def __init__(self, source: FlowerApp, array_names: list[str]) -> None:
        """Raise FedgeError unless `source.app` is a `ClientApp` or a `client_fn`."""
        from flwr.app import Context, RecordDict
        from flwr.clientapp import ClientApp
        from flwr.common.config import flatten_dict

        app: Any = source.app
        if isinstance(app, str):
            app = plugins.load_object(app, Path.cwd())
        if not is_flower_app(app):
            raise FedgeError("A node config needs a Flower ClientApp or client_fn as the trainer.")
        self._app = app if isinstance(app, ClientApp) else ClientApp(app)
        # An app that wraps a client_fn reads other records than one with @app.train().
        self._wraps_client = self._app._call is not None
        self._array_names = array_names
        run_config = flatten_dict(_read_app_config(Path("pyproject.toml")))
        self._context = Context(0, 1, dict(source.node_config), RecordDict(), run_config)

    def fit(self, arrays: list[Any], config: dict[str, Any]) -> tuple[list[Any], int, dict[str, Any]]:
        """Return the trained arrays, the example count and the metrics."""
        reply = self._send_message("train", "fitins", arrays, config)
        if len(reply.array_records) != 1:
            raise FedgeError(
                f"The Flower app's reply has {len(reply.array_records)} ArrayRecords. It must have one."
            )
        (record,) = reply.array_records.values()
        names = list(record) if self._wraps_client else self._array_names
        if set(names) != set(record):
            raise FedgeError(
                f'"{min(set(names) ^ set(record))}" is in only one of the Flower app\'s reply and the '
                "state dict of the job's model."
            )
        return [record[name].numpy() for name in names], *_read_metrics(reply)

    def evaluate(self, arrays: list[Any], config: dict[str, Any]) -> tuple[float, int, dict[str, Any]]:
        """Return the loss, the example count and the metrics."""
        example_count, metrics = _read_metrics(self._send_message("evaluate", "evaluateins", arrays, config))
        return metrics["loss" if "loss" in metrics else "eval_loss"], example_count, metrics

    def _send_message(
        self, message_type: str, record_prefix: str, arrays: list[Any], config: dict[str, Any]
    ) -> Any:
        """Call the app, and return the content of its reply."""
        from flwr.app import Array, ArrayRecord, ConfigRecord, Message, Metadata, RecordDict

        keys = ("arrays", "config")
        if self._wraps_client:
            keys = (f"{record_prefix}.parameters", f"{record_prefix}.config")
        record = ArrayRecord(dict(zip(self._array_names, map(Array, arrays), strict=True)))
        content = RecordDict({keys[0]: record, keys[1]: ConfigRecord(config)})
        metadata = Metadata(0, "fedge", 0, 1, "", "", time.time(), 2**31, message_type)
        reply = self._app(Message(content=content, metadata=metadata), self._context)
        if reply.has_error():
            raise FedgeError(f"The Flower app replied with an error: {reply.error.reason}")
        return reply.content


def _read_app_config(path: Path) -> Any:
    """Return the table `tool.flwr.app.config` of the file at `path`, which is empty if either is absent."""
    table = tomllib.loads(path.read_text("utf-8")) if path.is_file() else {}
    for key in ("tool", "flwr", "app", "config"):
        table = table.get(key, {})
    return table


def _read_metrics(reply: Any) -> tuple[int, dict[str, Any]]:
    """Return the example count and all metrics in `reply`. Raise FedgeError if it has no count."""
    metrics: dict[str, Any] = {}
    for record in (*reply.config_records.values(), *reply.metric_records.values()):
        metrics.update(record)
    for key in _EXAMPLE_COUNT_KEYS:
        if key in metrics:
            return metrics[key], metrics
    raise FedgeError('The Flower app\'s reply needs the metric "num-examples", which weights its update.')
