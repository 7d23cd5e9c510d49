"""Stores compiled plans on disk, so that an unchanged model is not traced and verified in full again.

A file's name is a digest of the settings, the weights, the code and the variables that the code can reach.
The file also holds a digest of one trace of each pass, which covers what the code reads from elsewhere,
such as the environment. A plan is reused only if both match.
"""

import hashlib
import logging
import os
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from broker_server.compiler.builder import UnsupportedFeatureError
from broker_server.compiler.module_analysis import AnalyzedModule
from broker_server.compiler.recording import GraphRecorder
from fedge import plugins, settings
from fedge.model.graph import ConstantTensor
from fedge.model.plan import Plan
from fedge.model.plan_spec import get_input_name
from fedge.storage import write_atomically

DIRECTORY_VARIABLE = "FEDGE_COMPILE_CACHE"
MAX_CACHE_BYTES = 2**30
MIN_COMPILE_SECONDS = 2.0  # A plan that took less processor time than this is not stored.
_SUFFIX = ".cached-plan"
_DIGEST_SIZE = hashlib.sha256().digest_size

log = logging.getLogger(__name__)


class _Entry(msgspec.Struct):
    """The contents of a file, after its checksum. The key covers this code, and so this format."""

    trace_digest: bytes
    plan: Plan
    omitted_names: list[str]  # These frozen tensors equal the module's, so `plan` has placeholders.


class PlanCache:
    """The cache entry of one analyzed module. A cache that cannot be read or written is ignored."""

    def __init__(self, analysis: AnalyzedModule, model: settings.Model) -> None:
        self._analysis = analysis
        self._frozen_tensors = {
            get_input_name(name): analysis.initial_state[name] for name in analysis.frozen_names
        }
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        directory = os.environ.get(DIRECTORY_VARIABLE, cache_home / "fedge" / "plans")
        self._path = None
        if directory and model.compile:
            file_name = _compute_key(analysis, model) + _SUFFIX
            with suppress(RuntimeError):  # A service's user may have no home directory.
                self._path = Path(directory).expanduser() / file_name

    def load_plan(self) -> Plan | None:
        """Return the stored plan, or None if there is none that is intact and current."""
        if not self._path:
            return None
        try:
            data = self._path.read_bytes()
            checksum, content = data[:_DIGEST_SIZE], data[_DIGEST_SIZE:]
            if hashlib.sha256(content).digest() != checksum:
                return None
            entry = msgspec.msgpack.decode(content, type=_Entry)
            if entry.trace_digest != self._compute_trace_digest():
                return None
            self._path.touch()
        except (OSError, UnsupportedFeatureError):
            return None
        log.info("The model is unchanged, so its plan is read from %s.", self._path.parent)
        frozen_tensors = {name: self._frozen_tensors[name] for name in entry.omitted_names}
        return replace(entry.plan, constants=entry.plan.constants | frozen_tensors)

    def store_plan(self, plan: Plan, compile_seconds: float) -> None:
        """Store `plan` if `compile_seconds` justifies it, and evict the least recently used plans."""
        if not self._path or compile_seconds < MIN_COMPILE_SECONDS:
            return
        omitted_names = [
            name for name, tensor in self._frozen_tensors.items() if plan.constants.get(name) is tensor
        ]
        constants = plan.constants | dict.fromkeys(omitted_names, ConstantTensor.from_numpy(0))
        entry = _Entry(self._compute_trace_digest(), replace(plan, constants=constants), omitted_names)
        content = msgspec.msgpack.encode(entry)
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._path, hashlib.sha256(content).digest() + content)
            _evict_plans(self._path.parent)
        except OSError as error:
            log.info("The plan is not cached: %s.", error)

    def _compute_trace_digest(self) -> bytes:
        """Return a digest of the operators and constants of training and evaluation at one batch size."""
        analysis = self._analysis
        size = analysis.traced_sizes[0]
        with torch.random.fork_rng(devices=[]):
            gradient_trace = GraphRecorder(analysis, size, is_training=True).trace_gradient()
            prediction_traces = GraphRecorder(analysis, size, is_training=False).trace_predictions()
        digest = hashlib.sha256()
        for trace in filter(None, [gradient_trace, *prediction_traces]):
            digest.update(msgspec.msgpack.encode([trace.inputs, trace.builder.nodes, trace.outputs]))
            for values, dtype in trace.builder.constants.values():
                digest.update(f"{dtype}{values.shape}".encode() + values.tobytes())
        return digest.digest()


def _compute_key(analysis: AnalyzedModule, model: settings.Model) -> str:
    """Return a hex digest of everything that determines the plan and is known without tracing."""
    versions = [sys.version, *map(version, ("torch", "onnxruntime", "numpy"))]
    description = [versions, model, analysis.label_specs, analysis.layout.tensors, analysis.canonical_names]
    digest = hashlib.sha256(msgspec.msgpack.encode(description))
    for name in dict.fromkeys(analysis.canonical_names.values()):
        tensor = analysis.initial_state[name]
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.data)
    code_paths, python_state = analysis.describe_python_state()
    digest.update(python_state.encode(errors="backslashreplace"))
    loaded_files = (
        vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")
    )
    code_paths |= {
        Path(name) for name in loaded_files if isinstance(name, str) and plugins.is_user_file(name)
    }
    for package_file in __file__, plugins.__file__:
        code_paths.update(Path(package_file).parent.rglob("*.py"))
    for path in sorted(filter(Path.is_file, code_paths)):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _evict_plans(directory: Path) -> None:
    """Delete the least recently used plans in `directory` until the rest fit in `MAX_CACHE_BYTES`."""
    statuses = {path: path.stat() for path in directory.glob(f"*{_SUFFIX}")}
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
        total_bytes += statuses[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
