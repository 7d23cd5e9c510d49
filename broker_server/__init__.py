"""The fedge server. Its public names are imported lazily, so that each subcommand starts quickly."""

import importlib
from typing import TYPE_CHECKING, Any

import fedge  # noqa: F401 (disables onnxruntime's telemetry)

__all__ = [
    "QueueEntry",
    "cancel_job",
    "deploy_model",
    "list_jobs",
    "load_weights",
    "roll_back_model",
    "simulate",
    "submit_job",
    "wait_for_job",
]
_MODULES_BY_NAME = {
    "QueueEntry": "fleet.job_queue",
    "cancel_job": "fleet.job_queue",
    "deploy_model": "run.deployment_commands",
    "list_jobs": "fleet.job_queue",
    "load_weights": "run.original_model",
    "roll_back_model": "run.deployment_commands",
    "simulate": "simulator.simulation",
    "submit_job": "jobs.submission",
    "wait_for_job": "jobs.submission",
}

if TYPE_CHECKING:
    from broker_server.fleet.job_queue import QueueEntry, cancel_job, list_jobs
    from broker_server.jobs.submission import submit_job, wait_for_job
    from broker_server.run.deployment_commands import deploy_model, roll_back_model
    from broker_server.run.original_model import load_weights
    from broker_server.simulator.simulation import simulate
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
