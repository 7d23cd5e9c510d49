"""Which devices hold, or have yet to receive, each deployed model."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from broker_server.deployment.store import DeploymentStore
from broker_server.fleet.registry import FleetRegistry
from broker_server.monitoring.device_status import DeviceSummary
from fedge.protocol.manifest import BEST_SLOT_SUFFIX


class ModelHoldings(msgspec.Struct, kw_only=True):
    """A model and its devices. The field names are keys of `fedge status --json`."""

    name: str  # Its `deployment.name`, or else its job's name.
    job: str
    run: str
    round: int
    devices: list[str]  # These have confirmed that they hold it.
    pending: list[str]  # These should hold it, and have not confirmed that.


def assign_models(
    devices: Iterable[DeviceSummary], store: DeploymentStore, fleet: FleetRegistry
) -> list[ModelHoldings]:
    """Set the `models` of each of `devices`, and return those that any holds or should hold, latest first."""
    catalog = store.get_catalog()
    device_tags = fleet.read_device_tags() if catalog.uses_tags else {}
    holdings = store.read_holdings()
    held_by: defaultdict[bytes, list[str]] = defaultdict(list)
    pending_on: defaultdict[bytes, list[str]] = defaultdict(list)
    for device in devices:
        if device.state in ("revoked", "invited"):
            continue
        held_ids = set()
        for slot, model in holdings.get(device.name, {}).items():
            if _is_deployed_model(slot, model.id):
                device.models[slot] = f"{model.run}, round {model.round}"
                held_ids.add(model.id)
        manifest = catalog.get_assignment(device.name, device_tags.get(device.name, frozenset())).manifest
        for model_id in held_ids:
            held_by[model_id].append(device.name)
        for model_id in {item[1] for item in manifest.items() if _is_deployed_model(*item)} - held_ids:
            pending_on[model_id].append(device.name)
    model_ids = dict.fromkeys(event.model_id for event in reversed(catalog.events))
    return [
        ModelHoldings(
            name=model.name,
            job=model.job,
            run=model.run,
            round=model.round,
            devices=held_by[model.id],
            pending=pending_on[model.id],
        )
        for model in map(catalog.models.__getitem__, model_ids)
        if model.id in held_by or model.id in pending_on
    ]


def _is_deployed_model(slot: str, model_id: bytes) -> bool:
    """Return False for a run's best model so far, and for a file that an earlier release left unlabeled."""
    return bool(model_id) and not slot.endswith(BEST_SLOT_SUFFIX)
