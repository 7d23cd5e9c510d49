"""A snapshot of the mutable state that a user's trainer can reach, so that DP-SGD can reset it."""

import dis
import operator
import os
import random
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from edge_client.trainers.base import StepTrainer

_MISSING = object()
_LIBRARY_DIRECTORIES = tuple(
    directory + os.sep
    for directory in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
)
_FEDGE_PACKAGES = ("fedge", "edge_client", "broker_server")


class TrainerSnapshot:
    """The saved state of every object that is reachable from a trainer.

    It covers attributes, containers, arrays and tensors, and the closures, classes and globals of user code.
    `trainer.weights` and `trainer.gradient` are excluded, because they change at each step.
    """

    def __init__(self, trainer: StepTrainer) -> None:
        self._excluded_arrays = trainer.weights, trainer.gradient
        self._restorers: list[Callable[[], object]] = []
        self._seeders: list[Callable[[int], object]] = [random.seed, _seed_numpy]
        self.torch_modules: list[Any] = []
        self._torch: Any = sys.modules.get("torch")
        visited: dict[int, object] = {id(trainer): trainer}  # The references prevent reuse of an id.
        pending: list[object] = [vars(trainer)]
        while pending:
            value = pending.pop()
            if id(value) not in visited:
                visited[id(value)] = value
                pending.extend(self._capture_object(value))

    @contextmanager
    def isolate_call(self, seed: int) -> Iterator[None]:
        """Reseed every random generator from `seed` on entry, and restore the snapshot on exit."""
        for index, set_seed in enumerate(self._seeders):
            set_seed(seed + index)
        try:
            yield
        finally:
            for restore in self._restorers:
                restore()

    def _capture_object(self, value: Any) -> Iterator[object]:
        """Record how to restore `value`, and yield the objects that it references."""
        if isinstance(value, ModuleType) or _get_package(type(value).__module__) in _FEDGE_PACKAGES:
            return
        if isinstance(value, type):
            if _is_user_module(value.__module__):
                self._restorers.append(partial(_restore_class, value, dict(vars(value))))
                yield from (*vars(value).values(), *value.__bases__)
        elif isinstance(value, FunctionType):
            yield from (*(value.__closure__ or ()), getattr(value, "__wrapped__", None))
            if _is_user_module(value.__globals__.get("__name__")):
                yield from (value.__defaults__, value.__kwdefaults__, vars(value))
                global_names = _collect_names(value.__code__, ("GLOBAL",))
                attribute_names = _collect_names(value.__code__, ("ATTR", "METHOD"))
                yield from self._capture_globals(value.__globals__, global_names, attribute_names, set())
        elif isinstance(value, MethodType | staticmethod | classmethod):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, CellType):
            yield self._capture_attribute(value, "cell_contents")
        elif isinstance(value, np.random.Generator):
            self._seeders.append(partial(_seed_bit_generator, value.bit_generator))
        elif isinstance(value, np.random.RandomState):
            self._seeders.append(partial(_seed_bit_generator, value._bit_generator))
        elif isinstance(value, random.Random):
            self._seeders.append(value.seed)
        elif self._torch and isinstance(value, self._torch.Generator):
            self._seeders.append(value.manual_seed)
        else:
            if self._torch and isinstance(value, self._torch.nn.Module):
                self.torch_modules.append(value)
            yield from self._capture_contents(value)
            yield from self._capture_attributes(value)

    def _capture_contents(self, value: Any) -> Iterator[object]:
        """Save the elements of a container, array or tensor, and yield those of a container."""
        if isinstance(value, dict | set | list | deque | bytearray):
            saved = dict(value) if isinstance(value, dict) else list(value)
            self._restorers.append(partial(_restore_container, value, saved))
            yield from saved.values() if isinstance(saved, dict) else saved
        elif isinstance(value, tuple | frozenset):
            yield from value
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not self._is_excluded(value.ctypes.data):
                self._restorers.append(partial(np.copyto, value, value.copy()))
        elif self._torch and isinstance(value, self._torch.Tensor):
            data = value.data
            is_excluded = data.layout == self._torch.strided and self._is_excluded(data.data_ptr())
            saved_values = None if is_excluded else data.clone()
            self._restorers.append(partial(_restore_tensor, value, data, saved_values, value.requires_grad))

    def _capture_attributes(self, value: Any) -> Iterator[object]:
        """Save the slots of `value`, and yield their values, its class and its `__dict__`."""
        # Loggers, locks and queues of the standard library are shared with other threads.
        package = _get_package(type(value).__module__)
        if package in sys.stdlib_module_names and not isinstance(value, SimpleNamespace):
            yield getattr(value, "__wrapped__", None)
            return
        yield from (type(value), getattr(value, "__dict__", None))
        for base in type(value).__mro__:
            if "__slots__" in vars(base):
                for name, member in vars(base).items():
                    if isinstance(member, MemberDescriptorType):
                        yield self._capture_attribute(value, name)

    def _capture_attribute(self, owner: object, name: str) -> object:
        """Save the attribute `name` of `owner`, and return its value or `_MISSING`."""
        saved = _MISSING
        with suppress(AttributeError, ValueError):  # The slot is unset, or the cell is empty.
            saved = getattr(owner, name)
        self._restorers.append(partial(_restore_attribute, owner, name, saved))
        return saved

    def _capture_globals(
        self, namespace: dict[str, Any], names: set[str], attribute_names: set[str], visited: set[int]
    ) -> Iterator[object]:
        """Save the globals `names` that one function uses, and `attribute_names` of the user modules in them.

        Other globals are not saved, because they may belong to the rest of the program.
        """
        visited.add(id(namespace))
        saved = {name: namespace.get(name, _MISSING) for name in names}
        self._restorers.append(partial(_restore_globals, namespace, saved))
        for value in saved.values():
            if not isinstance(value, ModuleType):
                yield value
            elif _is_user_module(value.__name__) and id(vars(value)) not in visited:
                yield from self._capture_globals(vars(value), attribute_names, attribute_names, visited)

    def _is_excluded(self, address: int) -> bool:
        return any(0 <= address - array.ctypes.data < array.nbytes for array in self._excluded_arrays)


def _get_package(module_name: str | None) -> str:
    return str(module_name).partition(".")[0]


@cache
def _is_user_module(name: str | None) -> bool:
    """Return whether the module `name` is outside fedge, the standard library and site-packages."""
    package = _get_package(name)
    if package in sys.stdlib_module_names or package in _FEDGE_PACKAGES:
        return False
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return not path.startswith(_LIBRARY_DIRECTORIES)


def _collect_names(code: CodeType, opcode_suffixes: tuple[str, ...]) -> set[str]:
    """Return the operands of the instructions in `code`, and nested code, that end in `opcode_suffixes`."""
    names = {
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname.endswith(opcode_suffixes)
    }
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return names.union(*(_collect_names(nested_code, opcode_suffixes) for nested_code in nested))


def _seed_numpy(seed: int) -> None:
    np.random.seed(divmod(seed, 2**32))


def _seed_bit_generator(generator: Any, seed: int) -> None:
    generator.state = type(generator)(seed).state


def _restore_container(container: Any, saved: Any) -> None:
    if not container and not saved:
        return
    if isinstance(container, dict):
        # Avoid clear(), because another thread may be reading an entry that has not changed.
        for key in container.keys() - saved.keys():
            del container[key]
        for key, value in saved.items():
            if container.get(key, _MISSING) is not value:
                container[key] = value
        if list(container) == list(saved):
            return
    elif len(container) == len(saved) and all(map(operator.is_, container, saved)):
        return
    container.clear()
    if isinstance(container, dict | set):
        container.update(saved)
    else:
        container.extend(saved)


def _restore_tensor(tensor: Any, data: Any, saved_values: Any, requires_grad: bool) -> None:
    if tensor.grad_fn is not None and not requires_grad:  # An in-place operation attached it to a graph.
        tensor.detach_()
    tensor.data = data
    if tensor.is_leaf:
        tensor.grad = None
        tensor.requires_grad_(requires_grad)
    if saved_values is not None:
        with suppress(RuntimeError):  # An expanded tensor is not writable.
            data.copy_(saved_values)


def _restore_attribute(owner: object, name: str, saved: object) -> None:
    with suppress(AttributeError, ValueError):
        if getattr(owner, name) is saved:
            return
    if saved is not _MISSING:
        object.__setattr__(owner, name, saved)
    else:
        with suppress(AttributeError, ValueError):
            object.__delattr__(owner, name)


def _restore_class(owner: type, saved: dict[str, Any]) -> None:
    for name in vars(owner).keys() - saved.keys():
        delattr(owner, name)
    for name, value in saved.items():
        if vars(owner).get(name, _MISSING) is not value:
            setattr(owner, name, value)


def _restore_globals(namespace: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if value is _MISSING:
            namespace.pop(name, None)
        else:
            namespace[name] = value
