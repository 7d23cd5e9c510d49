"""Execution of the simulated devices' training and evaluation tasks on a Dask cluster (`--scheduler`)."""

import pickle
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from broker_server.simulator.attacks import MODEL_POISONING_ATTACKS, ObservedUpdates
from broker_server.simulator.local_executor import InMemoryDataset, LocalExecutor, bind_trainer_data
from edge_client.protocol.work_items import WorkItem, WorkOutcome
from edge_client.tasks.executor import execute_task
from edge_client.tasks.job_context import JobContext
from edge_client.tasks.task_runner import TaskRunner
from fedge import plugins
from fedge.data import Examples
from fedge.errors import FedgeError
from fedge.published import Published

MAX_ATTEMPTS = 4  # A task is retried if its inputs were on a worker that has been lost.
RETRY_DELAY_SECONDS = 0.5
MAX_CACHED_MODELS = 2

_thread_local = threading.local()


@dataclass(frozen=True)
class _SerializedJob:
    """What a worker needs to build a `JobContext`."""

    job_blobs: tuple[bytes, bytes]  # The encoded job configuration and plan.
    pickled_device_config: bytes
    trainer_takes_data: bool


class _RemoteTask:
    """A work item and its runner class. It is not a dataclass, which Dask would search for nested tasks."""

    def __init__(self, work: WorkItem, runner_class: type[TaskRunner]) -> None:
        self.work = work
        self.runner_class = runner_class


class _ObjectReference(str):
    """A `FILE.py:name` string that unpickles as the object that it refers to."""

    def __reduce__(self) -> tuple[Any, ...]:
        return plugins.load_object, (str(self), Path("/"))


class DaskExecutor(LocalExecutor):
    """Runs tasks on Dask workers. Each device's examples and each model are uploaded once."""

    def __init__(self, client: Any, *arguments: Any) -> None:
        """Use the Dask `client`, and pass `arguments` to `LocalExecutor`.

        Raise `FedgeError` if the attack, the algorithm or the trainer can't run on a worker.
        """
        super().__init__(*arguments)
        if self.attack and self.attack.name in MODEL_POISONING_ATTACKS:
            raise FedgeError(
                f"--attack {self.attack.name} reads the honest devices' updates in this process. "
                "Leave out --scheduler."
            )
        if self.is_flower_app:
            raise FedgeError("A Flower app keeps its context in this process. Leave out --scheduler.")
        if getattr(self.device_config.algorithm, "__module__", "") == "__main__":
            raise FedgeError("Workers can't load an algorithm from the main script. Move it to its own file.")
        device_config = replace(
            self.device_config,
            trainer=_make_picklable(self.device_config.trainer),
            algorithm=_make_picklable(self.device_config.algorithm),
        )
        try:
            self._job = _SerializedJob(
                self.job_blobs, cloudpickle.dumps(device_config), self.trainer_takes_data
            )
        except (pickle.PicklingError, TypeError) as error:
            raise FedgeError(
                f"The trainer can't be sent to the workers ({error}). Pass a function."
            ) from None
        self._client = client
        self._input_futures: dict[str | None, Any] = {}  # Examples by device name, and the job under None.
        self._model_futures: dict[bytes, Any] = {}  # The latest models, by digest.

    def _submit_task(
        self, work: WorkItem, runner_class: type[TaskRunner], observed_updates: ObservedUpdates | None
    ) -> Callable[[], WorkOutcome]:
        # The other kinds of task take less time than a round trip to the cluster.
        if work.task.kind not in ("train", "evaluate"):
            return super()._submit_task(work, runner_class, observed_updates)
        first_future = self._submit_to_cluster(work, runner_class)

        def wait_for_outcome() -> WorkOutcome:
            future = first_future
            for _ in range(MAX_ATTEMPTS - 1):
                try:
                    return _get_outcome(future)
                except CancelledError:
                    future = self._submit_to_cluster(work, runner_class)
            return _get_outcome(future)

        return wait_for_outcome

    def _submit_to_cluster(self, work: WorkItem, runner_class: type[TaskRunner]) -> Any:
        """Upload the inputs of `work` that the cluster lacks, and return the future of its outcome."""
        assert work.model
        job = self._scatter_cached(self._input_futures, None, lambda: self._job)
        examples = self._scatter_cached(self._input_futures, work.device, lambda: self.datasets[work.device])
        model = self._scatter_cached(self._model_futures, work.model.digest, work.model.snapshot)
        if len(self._model_futures) > MAX_CACHED_MODELS:
            del self._model_futures[next(iter(self._model_futures))]
        blobs = {name: blob for name, blob in work.blobs.items() if name not in ("job", "plan", "frozen")}
        task = _RemoteTask(replace(work, model=None, blobs=blobs), runner_class)
        return self._client.submit(_execute_on_worker, job, examples, model, task, pure=False)

    def _scatter_cached(self, futures: dict[Any, Any], key: object, get_value: Callable[[], object]) -> Any:
        """Return `futures[key]`, first uploading the result of `get_value` if it is missing or lost."""
        for retries_left in reversed(range(MAX_ATTEMPTS)):
            try:
                if key not in futures or futures[key].status != "finished":
                    (futures[key],) = self._client.scatter([get_value()], hash=False)
                break
            except OSError:  # The scheduler chose a dead worker that it had not detected yet.
                if not retries_left:
                    raise
                time.sleep(RETRY_DELAY_SECONDS)
        return futures[key]


def _make_picklable(plugin: Any) -> Any:
    """Replace `plugin` by a reference if it was loaded from a user's file, which workers can't import."""
    module = sys.modules.get(getattr(plugin, "__module__", ""))
    if module and module.__spec__ is None and module.__name__ != "__main__" and hasattr(plugin, "__name__"):
        return _ObjectReference(f"{module.__file__}:{plugin.__name__}")
    return plugin


def _get_outcome(future: Any) -> WorkOutcome:
    """Wait for `future`. Raise `FedgeError` if the worker could not import a dependency."""
    try:
        outcome: WorkOutcome = future.result()
    except ImportError as error:
        raise FedgeError(f"A worker lacks a dependency of the job: {error}. Install it there.") from None
    return outcome


def _execute_on_worker(
    job: _SerializedJob, examples: Examples, model_snapshot: bytes, task: _RemoteTask
) -> WorkOutcome:
    """Reassemble the work item from its separately uploaded inputs, and execute it."""
    if job.trainer_takes_data:
        device_config = bind_trainer_data(pickle.loads(job.pickled_device_config), examples)
        context = JobContext(*job.job_blobs, device_config)
    else:
        if getattr(_thread_local, "job", None) != job:
            _thread_local.context = JobContext(*job.job_blobs, pickle.loads(job.pickled_device_config))
            _thread_local.job = job
        context = _thread_local.context
    job_blob, plan_blob = job.job_blobs
    blobs = task.work.blobs | {"job": job_blob, "plan": plan_blob}
    work = replace(task.work, model=Published.load(model_snapshot, context.tensor_sizes), blobs=blobs)
    runner = task.runner_class(context, InMemoryDataset(examples, context), work, threading.Event())
    return execute_task(runner)
