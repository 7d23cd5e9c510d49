"""Derives each device's manifest from the log of deployments and rollbacks."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set
from fnmatch import fnmatchcase
from itertools import compress, starmap
from typing import NamedTuple

from broker_server.deployment.records import DeploymentEvent, DeviceTags, ModelRecord
from fedge.protocol.limits import MAX_SLOT_COUNT
from fedge.protocol.manifest import (
    BEST_SLOT_SUFFIX,
    DEFAULT_SLOT,
    Manifest,
    compute_manifest_id,
    encode_manifest,
)
from fedge.settings import Fleet

MAX_RECENT_JOB_COUNT = 16  # A device keeps the models of this many jobs that set no `deployment.name`.
MAX_BEST_MODEL_COUNT = 8
MIN_LOG_LENGTH = 100
_ANY_DEVICE = "", frozenset[str]()  # The name and tags that stand for all devices if no selector is used.


class SlotState(NamedTuple):
    """What the log has put in one slot."""

    current: ModelRecord
    previous: ModelRecord | None
    event_index: int  # That of the event which deployed `current`.
    is_restored: bool = False  # A rollback has made `current` current, so another one changes nothing.


class Assignment:
    """The models of all devices to which the same events apply."""

    def __init__(self) -> None:
        self.slots: dict[str, SlotState] = {}
        self.deployed: list[tuple[int, ModelRecord]] = []  # Each deployment that changed a slot, by index.
        self.rolled_back_ids: set[bytes] = set()
        self.manifest: Manifest = {}
        self.model_ids: list[bytes] = []  # The manifest's values.
        self.new_indices: list[int] = []  # The slots that are most likely to be new to a device.
        self.manifest_id = b""
        self.encoded_manifest = encode_manifest({})

    def find_replaced_slots(self, model: ModelRecord, start_index: int | None) -> list[str]:
        """Return the slots that `model` gets, given the `start_index` of its `DeploymentEvent`."""
        default = self.slots.get(DEFAULT_SLOT)
        if not default or model.is_exclusive or default.current.name == model.name:
            return [DEFAULT_SLOT, model.name]
        is_compatible = default.current.interface == model.interface and not (
            default.current.has_explicit_name or model.has_explicit_name
        )
        # A job that ran beside the default slot's, or has a model beside it, is not its successor.
        is_successor = start_index is None or (
            default.event_index < start_index and model.name not in self.slots
        )
        return [DEFAULT_SLOT, model.name] if is_compatible and is_successor else [model.name]

    def apply_deployment(self, model: ModelRecord, start_index: int | None, event_index: int) -> None:
        """Put `model` in its slots."""
        slots = self.find_replaced_slots(model, start_index) if model.id else [DEFAULT_SLOT]
        for slot in slots:
            state = self.slots.get(slot)
            if not state or state.current.id != model.id:
                self.slots[slot] = SlotState(model, state.current if state else None, event_index)
                self.deployed.append((event_index, model))

    def find_restorable_slots(self, model_id: bytes) -> list[str]:
        """Return the slots that hold `model_id` as the result of a deployment, and have a previous model."""
        return [
            slot
            for slot, state in self.slots.items()
            if state.current.id == model_id and state.previous and not state.is_restored
        ]

    def apply_rollback(self, model: ModelRecord, event_index: int) -> None:
        """Exchange `model` with the previous model in each slot that has one."""
        restorable_slots = self.find_restorable_slots(model.id)
        undone_indices = {self.slots[slot].event_index for slot in restorable_slots}
        for slot in restorable_slots:
            previous = self.slots[slot].previous
            assert previous
            self.slots[slot] = SlotState(previous, model, event_index, is_restored=True)
            self.rolled_back_ids.add(model.id)
        own_state = self.slots.get(model.name)
        if own_state and own_state.current.id == model.id and own_state.event_index in undone_indices:
            del self.slots[model.name]  # The deployment that is undone has created the slot.

    def build_manifest(self, best_models: Sequence[ModelRecord]) -> None:
        """Set the manifest to the slots that a device keeps, the latest first, and to `best_models`."""
        states = sorted(self.slots.items(), key=lambda item: (-item[1].event_index, item[0]))
        recent_slots = [slot for slot, state in states if slot and not state.current.has_explicit_name]
        expired_slots = set(recent_slots[MAX_RECENT_JOB_COUNT:])
        slots = [slot for slot, _ in states if slot and slot not in expired_slots]
        kept_slots = {DEFAULT_SLOT, *slots[: MAX_SLOT_COUNT - MAX_BEST_MODEL_COUNT - 1]}
        self.manifest = {slot: state.current.id for slot, state in states if slot in kept_slots}
        self.new_indices = [0] if states and not states[0][1].is_restored else []
        self.new_indices += range(len(self.manifest), len(self.manifest) + len(best_models))
        self.manifest |= {model.name + BEST_SLOT_SUFFIX: model.id for model in best_models}
        self.model_ids = list(self.manifest.values())
        self.manifest_id = compute_manifest_id(self.manifest)
        self.encoded_manifest = encode_manifest(self.manifest)


class _Selector(NamedTuple):
    """The devices to which an event applies."""

    fleet: Fleet
    pattern: str

    def selects_device(self, name: str, tags: Set[str]) -> bool:
        return self.fleet.selects_device(name, tags) and fnmatchcase(name, self.pattern or "*")


_ALL_DEVICES = _Selector(Fleet(), "")


class Catalog:
    """An immutable snapshot of the deployment store. A cluster's workers get a copy."""

    def __init__(
        self,
        models: Mapping[bytes, ModelRecord],
        events: Sequence[DeploymentEvent],
        best_model_ids: Sequence[bytes],
        event_indices: Sequence[int] = (),
    ) -> None:
        """`event_indices` are the positions of `events` in the log, from which old ones may be missing."""
        self._event_indices = event_indices
        self.log_length = event_indices[-1] + 1 if events else 0
        self.models = models
        self.events = events
        self._best_models = [models[model_id] for model_id in best_model_ids]
        self._event_selectors = [_Selector(models[event.model_id].fleet, event.pattern) for event in events]
        best_selectors = (_Selector(model.fleet, "") for model in self._best_models)
        self._selectors = list({*self._event_selectors, *best_selectors} - {_ALL_DEVICES})
        self.uses_tags = any(selector.fleet.tags for selector in self._selectors)
        self._assignments: dict[frozenset[_Selector], Assignment] = {}
        self._assignments_by_device: dict[tuple[str, frozenset[str]], Assignment] = {}

    def get_assignment(self, device: str, tags: frozenset[str] = frozenset()) -> Assignment:
        """Return the models that `device`, whose invite has `tags`, should hold."""
        key = (device, tags) if self._selectors else _ANY_DEVICE
        if key not in self._assignments_by_device:
            self._assignments_by_device[key] = self._replay_events(self._match_selectors(device, tags))
        return self._assignments_by_device[key]

    def count_assignments(self, device_tags: DeviceTags) -> Counter[Assignment]:
        """Count the devices that have each assignment. Without devices, return that of a future one."""
        counts = Counter(self.get_assignment(device, tags) for device, tags in device_tags.items())
        return counts or Counter({self._replay_events(()): 0})

    def find_deployed_model(
        self, slot: str, job_name: str, fleet: Fleet, device_tags: DeviceTags
    ) -> ModelRecord | None:
        """Return the model in `slot` of the job `job_name`, which selects `fleet` among `device_tags`.

        This ignores the events that had a `--devices` pattern, and those of another job with the same slot
        unless they went to all of this job's devices.
        """
        own_fleets = {fleet, *(model.fleet for model in self.models.values() if model.job == job_name)}
        devices = [device for device in device_tags.items() if fleet.selects_device(*device)]
        selectors = [
            selector
            for selector in self._selectors
            if not selector.pattern
            and (selector.fleet in own_fleets or (devices and all(starmap(selector.selects_device, devices))))
        ]
        slots = self._replay_events(selectors).slots
        state = slots.get(slot) or slots.get(DEFAULT_SLOT)  # A model of release 0.1.0 has no other slot.
        return state.current if state and state.current.name == slot else None

    def list_needed_models(self, device_tags: DeviceTags) -> list[ModelRecord]:
        """Return the current and previous models of the devices in `device_tags`, and of likely new ones."""
        assignments = map(self._replay_events, self._list_selector_sets(device_tags))
        states = [state for assignment in assignments for state in assignment.slots.values()]
        models = [model for state in states for model in (state.current, state.previous) if model]
        return models + self._best_models

    def select_removable_models(self, model_ids: Set[bytes], device_tags: DeviceTags) -> set[bytes]:
        """Return those of `model_ids` on whose events no likely device's slots depend.

        The best models, and those of the latest `MIN_LOG_LENGTH` events, are not among them.
        """
        selector_sets = self._list_selector_sets(device_tags)
        kept_ids = {event.model_id for event in self.events[-MIN_LOG_LENGTH:]}
        kept_ids.update(model.id for model in self._best_models)
        removed_ids: set[bytes] = set()
        groups = [sorted(model_ids - kept_ids)]
        while groups and (group := groups.pop()):
            trial_ids = removed_ids.union(group)
            is_kept = [event.model_id not in trial_ids for event in self.events]
            trial = Catalog(
                self.models,
                list(compress(self.events, is_kept)),
                (),
                list(compress(self._event_indices, is_kept)),
            )
            if all(
                trial._replay_events(key).slots == self._replay_events(key).slots for key in selector_sets
            ):
                removed_ids = trial_ids
            elif len(group) > 1:  # An old event may have decided which job has the default slot.
                groups += group[::2], group[1::2]
        return removed_ids

    def _match_selectors(self, device: str, tags: frozenset[str]) -> frozenset[_Selector]:
        return frozenset(selector for selector in self._selectors if selector.selects_device(device, tags))

    def _list_selector_sets(self, device_tags: DeviceTags) -> set[frozenset[_Selector]]:
        """Return the selectors that apply to each device in `device_tags`, and to likely new ones."""
        return {
            frozenset(),
            *starmap(self._match_selectors, device_tags.items()),
            *(frozenset([selector, selector._replace(pattern="")]) for selector in self._selectors),
        }

    def _replay_events(self, selectors: Collection[_Selector]) -> Assignment:
        """Return the cached result of the events for all devices, and of those that have `selectors`."""
        key = frozenset([_ALL_DEVICES, *selectors])
        if key in self._assignments:
            return self._assignments[key]
        assignment = self._assignments[key] = Assignment()
        for index, event, selector in zip(
            self._event_indices, self.events, self._event_selectors, strict=True
        ):
            if selector not in key:
                continue
            if event.kind == "deploy":
                assignment.apply_deployment(self.models[event.model_id], event.start_index, index)
            else:
                assignment.apply_rollback(self.models[event.model_id], index)
        assignment.build_manifest([model for model in self._best_models if (model.fleet, "") in key])
        return assignment
