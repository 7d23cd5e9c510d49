"""Compiles a job into a submission. Users' code runs in a child process, since it may hang, exit or crash."""

import math
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from broker_server.jobs.child_process import call_in_child_process
from broker_server.jobs.submission_files import Submission, write_submission
from broker_server.run.measurement_runs import load_run_model
from fedge import plugins
from fedge.errors import FedgeError
from fedge.job import Job

_NICENESS = 10  # Running jobs take priority over the compiler.
_ORPHAN_GRACE_SECONDS = 5


class CompileRequest(msgspec.Struct, frozen=True):
    """What to compile, and where to store it."""

    job_values: dict[str, Any]
    base_directory: str
    start_from: str | None
    output_directory: str
    copies_data: bool
    timeout_seconds: float
    kind: str


def compile_submission(job: Job, request: CompileRequest) -> None:
    """Write the submission of `job` as `request` describes it. Raise FedgeError if that fails."""
    is_compiled = request.kind == "describe" or job.model.source.endswith(".plan")
    if is_compiled and ":" not in job.rule + job.algorithm_name:
        _write_compiled_job(job, request)
        return
    try:
        call_in_child_process(partial(_compile_in_child_process, request), request.timeout_seconds)
    except subprocess.TimeoutExpired:
        raise FedgeError(
            f"Compiling did not end within {request.timeout_seconds:g} s. Look for an endless loop in the "
            "job's code, or raise --compile-timeout."
        ) from None


def _write_compiled_job(job: Job, request: CompileRequest) -> None:
    model = load_run_model(request.kind, job, Path(request.start_from) if request.start_from else None)
    write_submission(Path(request.output_directory), job, request.job_values, model, request.copies_data)


def _compile_in_child_process(request: CompileRequest) -> None:
    signal.alarm(math.ceil(request.timeout_seconds) + _ORPHAN_GRACE_SECONDS)  # The parent may be killed.
    os.nice(_NICENESS)
    with plugins.wrap_user_errors("The compiler"):
        _write_compiled_job(Job.load(request.job_values, (), Path(request.base_directory)), request)
        # The server will execute the copied code, so it must load without the original directory.
        sys.path[:] = [entry for entry in sys.path if entry != request.base_directory]
        job = Submission(Path(request.output_directory)).load_job()
        if ":" in job.rule:
            plugins.load_object(job.rule, job.base_directory)
