"""The tracker that logs to an MLflow server or directory."""

import os
from collections.abc import Sequence

import msgspec
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, ViewType

from broker_server.monitoring.formatting import is_displayable_setting
from broker_server.run.initialization import flatten_settings
from broker_server.trackers.tracker import RunIdentity, RunState, Scalar

RUN_ID_TAG = "fedge.run_id"
COMPLETE_ROUND_TAG = "fedge.complete_round"
MAX_PARAMETER_LENGTH = 500


class MlflowTracker:
    """Logs each run to the experiment that MLFLOW_EXPERIMENT_NAME names, or else to that of its job."""

    def __init__(self, destination: str) -> None:
        self._client = MlflowClient(os.path.expanduser(destination))  # noqa: PTH111 - It may be a URL.

    def open_run(self, run: RunIdentity) -> "_MlflowRun":
        client = self._client
        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or run.settings["name"]
        experiment = client.get_experiment_by_name(experiment_name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(experiment_name)
        matches = client.search_runs([experiment_id], f"tags.`{RUN_ID_TAG}` = '{run.id}'", ViewType.ALL)
        stored = (
            matches[0] if matches else client.create_run(experiment_id, None, {RUN_ID_TAG: run.id}, run.name)
        )
        return _MlflowRun(client, stored, run)


class _MlflowRun:
    def __init__(self, client: MlflowClient, stored: Run, run: RunIdentity) -> None:
        self._client = client
        self._stored = stored
        self._id = stored.info.run_id
        self._state = stored.info.status
        self._is_deleted = stored.info.lifecycle_stage == "deleted"  # A user's deletion is final.
        self.complete_round = 2**62 if self._is_deleted else int(stored.data.tags.get(COMPLETE_ROUND_TAG, 0))
        # MLflow forbids changing a parameter, so an extended run keeps its first `rounds`.
        parameters = [
            Param(key, _format_parameter(value))
            for key, value in flatten_settings(run.settings)
            if is_displayable_setting(value) and key not in stored.data.params
        ]
        if parameters and not self._is_deleted:
            client.log_batch(self._id, params=parameters, synchronous=True)

    def read_last_steps(self) -> dict[str, int]:
        return {
            key: max(metric.step for metric in self._client.get_metric_history(self._id, key))
            for key in self._stored.data.metrics
        }

    def write_scalars(self, scalars: Sequence[Scalar], complete_round: int) -> None:
        # The time is the same in each attempt, so a server drops the repetition of a request that timed out.
        metrics = [
            Metric(key, value, self._stored.info.start_time + round(1000 * elapsed_seconds), step)
            for key, value, step, elapsed_seconds in scalars
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._client.set_tag(self._id, COMPLETE_ROUND_TAG, complete_round, synchronous=True)
        self.complete_round = complete_round

    def set_state(self, state: RunState) -> None:
        if state != self._state and not self._is_deleted:
            if state == "RUNNING":
                self._client.update_run(self._id, state)
            else:
                self._client.set_terminated(self._id, state)
            self._state = state

    def close(self) -> None:
        pass


def _format_parameter(value: object) -> str:
    return (value if isinstance(value, str) else msgspec.json.encode(value).decode())[:MAX_PARAMETER_LENGTH]
