"""Runs the compiler in a child process: users' code may hang or crash, and torch cannot be unloaded."""

import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TypeVar, cast

from broker_server.run.initialization import InitialModel, load_initial_model
from fedge import cli_utils
from fedge.errors import FedgeError
from fedge.job import Job

_PARENT_POLL_INTERVAL_SECONDS = 0.25

T = TypeVar("T")


def call_in_child_process(function: Callable[[], T], timeout_seconds: float | None = None) -> T:
    """Return the result of the picklable `function` in a new interpreter, or raise its FedgeError or OSError.

    Raise FedgeError if the process ends without a result, and `subprocess.TimeoutExpired` on a timeout.
    """
    with tempfile.TemporaryFile(buffering=0) as request_file, tempfile.TemporaryFile() as result_file:
        pickle.dump((function, logging.getLogger("broker_server").getEffectiveLevel()), request_file)
        request_file.seek(0)
        descriptors = request_file.fileno(), result_file.fileno()
        command = [sys.executable, "-P", "-m", __name__, *map(str, (os.getpid(), *descriptors))]
        exit_code = subprocess.run(command, pass_fds=descriptors, timeout=timeout_seconds).returncode
        result_file.seek(0)
        if exit_code or not result_file.peek(1):
            raise FedgeError(_describe_exit(exit_code))
        result = pickle.load(result_file)
    if isinstance(result, Exception):
        raise result
    return cast(T, result)


def load_model_in_child_process(job: Job, start_from: Path | None) -> InitialModel:
    """Return the result of `load_initial_model`, or raise its error, without importing torch."""
    if job.model.source.endswith(".plan") or "torch" in sys.modules:
        return load_initial_model(job, start_from)
    return call_in_child_process(partial(_load_model, job, start_from, sys.path))


def _load_model(job: Job, start_from: Path | None, import_path: list[str]) -> InitialModel:
    sys.path[:] = import_path
    gc.disable()  # Collections take a tenth of the time that importing torch does, and free nothing.
    with suppress(ImportError):  # `load_initial_model` then names the extra to install.
        import_module("broker_server.compiler")
    gc.freeze()
    gc.enable()
    return load_initial_model(job, start_from)


def _describe_exit(exit_code: int) -> str:
    cause = f"exited early, with code {exit_code}"
    if exit_code < 0:
        hint = ", as happens when memory runs out" if exit_code == -signal.SIGKILL else ""
        cause = f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"
    return f"The compiler {cause}. Check the job's code with `fedge compile`."


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_INTERVAL_SECONDS)
    os._exit(1)


def _run_child_process(parent_pid: int, request_descriptor: int, result_descriptor: int) -> None:
    del sys.argv[1:]  # The job's code may parse the command line.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    with suppress(OSError):  # If memory runs out, Linux then kills this process, and not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    with open(request_descriptor, "rb") as request_file:
        function, log_level = pickle.load(request_file)
    cli_utils.configure_logging(log_level)
    try:
        result = function()
    except FedgeError as error:
        result = FedgeError(str(error))  # A subclass may have other arguments.
    except OSError as error:
        result = error
    with open(result_descriptor, "wb") as result_file:
        pickle.dump(result, result_file, pickle.HIGHEST_PROTOCOL)
    sys.stdout.flush()
    os._exit(0)  # A thread that the job's code has started must not delay the result.


if __name__ == "__main__":
    _run_child_process(*map(int, sys.argv[1:]))
