"""Detects Python state that a call reads or changes, which a trace would freeze as a constant."""

import datetime
import gc
import hashlib
import itertools
import logging
import random
import sys
import sysconfig
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from operator import length_hint
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Generator, Tensor, nn

_LIBRARY_PACKAGES = {"torch", "numpy", "fedge", "broker_server", "edge_client", *sys.stdlib_module_names}
_LIBRARY_PACKAGES |= {"keras", "onnx2pytorch", "sklearn"}  # Their bookkeeping is no part of a model.
_INSTALL_DIRECTORIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_INSTALL_DIRECTORIES += [Path(__file__).parents[2] / name for name in ("fedge", "broker_server")]
_MODULE_ATTRIBUTES = {*vars(nn.Module()), "was_training"}
_RANDOM_MODULES = ("random", "secrets", "uuid")
_MAX_SNAPSHOT_DEPTH = 8
_NUMPY_GENERATOR = "the generator of numpy.random"


@cache
def _is_library_module(module_name: str) -> bool:
    """Return whether `module_name` belongs to a framework, NumPy, fedge or the standard library."""
    if module_name.partition(".")[0] not in _LIBRARY_PACKAGES:
        return False
    # A user's module may have the name of a standard one.
    path = getattr(sys.modules.get(module_name), "__file__", None)
    return path is None or any(map(Path(path).is_relative_to, _INSTALL_DIRECTORIES))


def _is_user_frame(frame: FrameType | None) -> bool:
    return frame is not None and not _is_library_module(frame.f_globals.get("__name__") or "")


def _is_inside_import(frame: FrameType) -> bool:
    """Return whether `frame` runs as part of an import that started inside the observed call."""
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_globals.get("__package__") == __package__:
            return False
        if caller.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
    return False


def _reads_stored_iterator(frame: FrameType) -> bool:
    """Return whether the user's `frame` references a stored iterator, whose position may be opaque."""
    scopes = [frame.f_globals, getattr(frame.f_locals.get("self"), "__dict__", {})]
    values = [scope.get(name) for scope in scopes for name in frame.f_code.co_names]
    values += [frame.f_locals.get(name) for name in frame.f_code.co_freevars]
    return _is_user_frame(frame) and any(isinstance(value, Iterator) for value in values)


def _describe_nondeterministic_function(function: Any) -> str | None:
    """Return a description of the built-in `function` if its result varies between calls, or else None."""
    owner = getattr(function, "__self__", None)
    name = function.__name__
    if isinstance(owner, random.Random) or name == "urandom":
        return "Python's random numbers"
    if isinstance(owner, type) and issubclass(owner, datetime.date) and name in ("now", "utcnow", "today"):
        return f"the clock (datetime.{name})"
    if isinstance(owner, ModuleType) and owner.__name__ == "time" and name != "sleep":
        return f"the clock (time.{name})"
    return "an iterator (next)" if function is next else None


class PythonStateObserver:
    """Observes the variables that the user's code can reach, and the nondeterministic functions it calls.

    `hash_tensor` returns the value that represents a tensor in a snapshot.
    """

    def __init__(self, module: nn.Module, hash_tensor: Callable[[Tensor], object]) -> None:
        self._module = module
        self._hash_tensor = hash_tensor
        self._frames: dict[object, FrameType] = {}  # The first frame of each user function, by code object.
        self._instances: dict[tuple[str, int], object] = {}  # The `self` argument of each user method.
        self.nondeterministic_call: str | None = None
        self.conversion_count = 0  # The calls of Tensor.numpy and Tensor.tolist, which dispatch no operator.

    @contextmanager
    def record_calls(self) -> Iterator[None]:
        """Profile the block, and set `nondeterministic_call` and `conversion_count` from its calls."""
        previous_profiler = sys.getprofile()
        self.nondeterministic_call = None
        self.conversion_count = 0
        # A collection would run the finalizers of unrelated objects, which would look like the model's calls.
        was_collecting = gc.isenabled()
        gc.disable()
        sys.setprofile(self._record_event)
        try:
            yield
        finally:
            # cProfile installs an object that is not callable.
            sys.setprofile(previous_profiler if callable(previous_profiler) else None)
            if was_collecting:
                gc.enable()

    def _record_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Handle one event of `sys.setprofile`."""
        if event == "call" and _is_user_frame(frame):
            if frame.f_code not in self._frames and _is_inside_import(frame):
                return  # A lazy import happens once in a process, and is no part of the module's behavior.
            self._frames.setdefault(frame.f_code, frame)
            owner = frame.f_locals.get("self")
            if not isinstance(owner, Tensor):
                self._instances.setdefault((type(owner).__name__, id(frame.f_code)), owner)
        elif event == "c_call":
            if function.__name__ in ("numpy", "tolist"):
                if isinstance(function.__self__, Tensor):
                    self.conversion_count += 1
            elif function.__name__ in ("seed", "manual_seed") and isinstance(function.__self__, Generator):
                self.nondeterministic_call = "a torch generator that it seeds at each call (manual_seed)"
            elif function is not next or _reads_stored_iterator(frame):
                description = _describe_nondeterministic_function(function)
                if description and not self.nondeterministic_call:
                    self._record_nondeterministic_call(description, frame)

    def _record_nondeterministic_call(self, description: str, frame: FrameType) -> None:
        """Record the call in `frame` if the user's code made it, directly or through `_RANDOM_MODULES`."""
        caller: FrameType | None = frame
        while caller and caller.f_globals.get("__name__") in _RANDOM_MODULES:
            caller = caller.f_back
        if caller and _is_user_frame(caller):
            location = f"{Path(caller.f_code.co_filename).name}, line {caller.f_lineno}"
            self.nondeterministic_call = f"{description}, at {location}"

    def take_snapshot(self) -> dict[str, object]:
        """Return an immutable copy of each reachable variable, keyed by a description of the variable."""
        generator_state: Any = np.random.get_state(legacy=False)
        snapshot: dict[str, object] = {_NUMPY_GENERATOR: self._freeze_value(generator_state, {}, 0)}
        visited: dict[int, object] = {id(layer): layer for layer in self._module.modules()}
        variables: list[tuple[str, object]] = []
        for path, layer in self._module.named_modules():
            label = describe_layer(path, layer)
            attributes = _get_attributes(layer).items()
            variables += [(f'the attribute "{name}" of {label}', value) for name, value in attributes]
        for frame in self._frames.values():
            code = frame.f_code
            for name in code.co_names:
                value = frame.f_globals.get(name)
                if isinstance(value, ModuleType) and not _is_library_module(value.__name__):
                    value = {key: vars(value).get(key) for key in code.co_names}
                variables.append((f'the global "{name}" of {code.co_qualname}', value))
            for name in code.co_freevars:
                variables.append((f'the variable "{name}" of {code.co_qualname}', frame.f_locals.get(name)))
        variables += [(f"an attribute of {name}", value) for (name, _), value in self._instances.items()]
        for description, value in variables:
            snapshot[description] = snapshot.get(description), self._freeze_value(value, visited, 0)
        return snapshot

    def describe_state(self) -> tuple[set[Path], str]:
        """Return the files of the functions that were called, and a text of their code and variables."""
        codes = [frame.f_code for frame in self._frames.values()]
        frozen_code = self._freeze_value(
            [[code.co_code, code.co_consts, code.co_names] for code in codes], {}, 0
        )
        variables = self.take_snapshot() | {_NUMPY_GENERATOR: None}  # A module that uses it is rejected.
        return {Path(code.co_filename) for code in codes}, repr([frozen_code, variables])

    def _freeze_value(self, value: Any, visited: dict[int, object], depth: int) -> object:
        """Return an immutable copy of `value`. `visited` references objects to prevent reuse of ids."""
        if value is None or isinstance(value, str | bytes | int):
            return value
        if isinstance(value, float | complex | np.generic | itertools.count | bytearray):
            return repr(value)
        if isinstance(value, Tensor):
            return self._hash_tensor(value)
        if isinstance(value, np.ndarray):
            return hashlib.sha256(value.tobytes()).digest()
        if (
            id(value) in visited
            or depth > _MAX_SNAPSHOT_DEPTH
            or isinstance(value, ModuleType | logging.Logger)
        ):
            return None
        visited[id(value)] = value
        return tuple(self._freeze_value(child, visited, depth + 1) for child in _list_children(value))


def describe_layer(path: str, layer: nn.Module) -> str:
    """Return the name of `layer` for error messages. `path` is its attribute path, or "" for the root."""
    return f'the layer "{path}" ({type(layer).__name__})' if path else type(layer).__name__


def _get_attributes(value: Any) -> dict[str, Any]:
    """Return the instance attributes of `value`, and the attributes of its user-defined classes."""
    classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
    attributes: dict[str, Any] = {}
    for owner in reversed(classes):
        if not _is_library_module(str(owner.__module__)):
            attributes |= {name: item for name, item in vars(owner).items() if not name.startswith("__")}
            attributes |= {name: getattr(value, name, None) for name in vars(owner).get("__slots__", ())}
    if not isinstance(value, type):
        attributes |= getattr(value, "__dict__", {})
    excluded = _MODULE_ATTRIBUTES if isinstance(value, nn.Module) else ()
    return {name: item for name, item in attributes.items() if name not in excluded}


def _is_process_specific(key: object) -> bool:
    """Return whether `key` is an attribute in which torch or transformers stores an address or a hash."""
    return isinstance(key, str) and key in ("_torchdynamo_wrapper_id", "_original_object_hash")


def _list_children(value: Any) -> list[Any]:
    """Return the objects that hold the state of `value`."""
    if isinstance(value, Mapping):
        items = [(key, item) for key, item in value.items() if not _is_process_specific(key)]
        return [*(key for key, _ in items), *(item for _, item in items)]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)  # The order of strings in a set differs between processes.
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, nn.Module):  # This module is outside the model, such as a loss.
        return [_get_attributes(value), *value.buffers(recurse=False), *value.children()]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, np.random.RandomState):
        return [value.get_state(legacy=False)]
    if isinstance(value, FunctionType):
        return [] if _is_library_module(value.__module__ or "") else [value.__defaults__, vars(value)]
    if isinstance(value, Iterator):
        return [length_hint(value)]
    # A bound method keeps its state in its instance.
    return [
        _get_attributes(value),
        getattr(value, "__self__", None) if hasattr(type(value), "__self__") else None,
    ]
