"""Loads local user code that is referenced as "file.py:name" or "package.module:name"."""

import hashlib
import importlib
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from fedge.errors import FedgeError

# Files under these directories belong to fedge or to installed libraries, and are not user code.
_LIBRARY_DIRECTORIES = [
    *(Path(__file__).parents[1] / name for name in ("fedge", "edge_client", "broker_server")),
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
]
_IMPORT_PATH_LOCK = threading.RLock()  # A server loads the code of several jobs, on several threads.


def load_object(reference: str, base_directory: Path, *, imports_once: bool = False) -> Any:
    """Return the object that `reference` names.

    A file is resolved against `base_directory`, and may import its siblings. It is executed on every call,
    or with `imports_once` until it has loaded once in this process. Raise `FedgeError` if `reference` is
    malformed, the module fails to load, or it lacks the name.
    """
    location, _, attribute_name = reference.rpartition(":")
    if not location or not attribute_name.isidentifier():
        raise FedgeError(f'"{reference}" should name a file and an object in it, such as "model.py:build".')
    with _IMPORT_PATH_LOCK, wrap_user_errors(location):
        if location.endswith(".py"):
            path = base_directory / location
            module = _import_file_once(path.resolve()) if imports_once else _execute_file(path)
        else:
            _prepend_import_path(base_directory)
            module = importlib.import_module(location)
    if not hasattr(module, attribute_name):
        defined_names = ", ".join(_list_defined_names(module)) or "nothing"
        raise FedgeError(f'{location} has no "{attribute_name}". It defines: {defined_names}.')
    return getattr(module, attribute_name)


def unload_directory(directory: Path) -> None:
    """Remove the modules and import paths that `load_object` has added for the files under `directory`."""
    prefix = f"{directory.resolve()}/"
    path_entries = [entry for entry in sys.path if f"{entry}/".startswith(prefix)]
    for entry in path_entries:
        sys.path.remove(entry)
        sys.path_importer_cache.pop(entry, None)
    if path_entries:
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(prefix):
                del sys.modules[name]


@contextmanager
def wrap_user_errors(default_location: str) -> Iterator[None]:
    """Convert an exception from user code to a one-line `FedgeError` that starts with its file and line.

    The message starts with `default_location` if the traceback has no frame in user code.
    """
    try:
        yield
    except FedgeError:
        raise
    except SyntaxError as error:
        file_name = Path(error.filename or default_location).name
        raise FedgeError(f"{file_name}, line {error.lineno}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        location = default_location
        for frame in traceback.extract_tb(error.__traceback__):  # The innermost user frame comes last.
            if is_user_file(frame.filename):
                location = f"{Path(frame.filename).name}, line {frame.lineno}"
        first_line = str(error).strip().partition("\n")[0]
        raise FedgeError(f"{location}: {type(error).__name__}: {first_line}") from error


def _list_defined_names(module: ModuleType) -> list[str]:
    """List the functions and classes that `module` defines, without those that it imports."""
    return [
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    ]


def is_user_file(filename: str) -> bool:
    """Return whether `filename` is Python code outside fedge and the installed libraries."""
    return filename.endswith(".py") and not any(map(Path(filename).is_relative_to, _LIBRARY_DIRECTORIES))


def _prepend_import_path(directory: Path) -> None:
    """Move `directory` to the front of `sys.path`, and unload the user modules that its files shadow."""
    path_entry = str(directory.resolve())
    sys.path[:] = [path_entry, *(entry for entry in sys.path if entry != path_entry)]
    importlib.invalidate_caches()
    # Otherwise a module that an earlier job imported, such as layers.py, would be reused for this job.
    sibling_names = {path.stem for path in Path(path_entry).glob("*")}
    for name, module in list(sys.modules.items()):
        top_level_name = name.partition(".")[0]
        if top_level_name in sibling_names and _is_shadowed(module, Path(path_entry, top_level_name)):
            del sys.modules[name]


def _is_shadowed(module: ModuleType, stem_path: Path) -> bool:
    """Return whether `module` is user code from elsewhere than the module or package at `stem_path`."""
    module_path = stem_path.with_suffix(".py")
    if not (module_path.is_file() or any(stem_path.glob("*.py"))):
        return False
    loaded_file = getattr(module, "__file__", None)
    if not loaded_file:  # A namespace package refers to its submodules, and is cheap to import again.
        return hasattr(module, "__path__")
    is_current = Path(loaded_file) == module_path or Path(loaded_file).is_relative_to(stem_path)
    return is_user_file(loaded_file) and not is_current


@cache
def _import_file_once(path: Path) -> ModuleType:
    return _execute_file(path)


def _execute_file(path: Path) -> ModuleType:
    """Execute the Python file at `path` as a new module, and return the module."""
    if not path.is_file():
        raise FedgeError(f"There is no file {path}.")
    path = path.resolve()
    _prepend_import_path(path.parent)
    # Two jobs may each have a model.py, and a file may share its name with an installed module.
    module_name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    module = ModuleType(module_name)
    module.__file__ = str(path)
    sys.modules[module_name] = module
    # Cached bytecode would hide an edit made within a second of the last load.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
