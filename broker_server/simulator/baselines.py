"""Per-device evaluation of the final model, and of the pooled and the local-only training baselines."""

import random
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from broker_server.run.release import publish_exactly
from broker_server.run.run import Run
from broker_server.simulator.local_executor import LocalExecutor
from edge_client.protocol.work_items import WorkItem
from edge_client.training.loop import train_model
from fedge import evaluation
from fedge.data.lazy_array import concatenate_arrays
from fedge.data.model_inputs import Batch
from fedge.metrics.names import select_numbers
from fedge.model.layout import Vector
from fedge.protocol.messages import ModelDelta, Task
from fedge.seeds import derive_seed

MetricValues: TypeAlias = dict[str, float]

# A larger fleet is sampled.
MAX_EVALUATED_DEVICES = 1000
MAX_LOCAL_BASELINE_DEVICES = 100


class BaselineEvaluator:
    """Evaluates federated, pooled and local-only training on a sample of the honest devices.

    Each `evaluate_*` method returns a dict with the keys `test` (the metrics on the job's evaluation data)
    and `devices` (the metrics on each device's examples, by device name).
    """

    def __init__(
        self, run: Run, executor: LocalExecutor, read_algorithm_state: Callable[[str], bytes]
    ) -> None:
        self._run = run
        self._executor = executor
        self._read_algorithm_state = read_algorithm_state
        attackers = executor.attack.attackers if executor.attack else ()
        self._honest_devices = [
            name for name, examples in executor.datasets.items() if name not in attackers and len(examples)
        ]
        sample_size = min(len(self._honest_devices), MAX_EVALUATED_DEVICES)
        rng = random.Random(derive_seed(run.job.seed, "scored"))
        self._sampled_devices = rng.sample(self._honest_devices, sample_size)

    def evaluate_federated(self, test_metrics: MetricValues) -> dict[str, Any]:
        """Evaluate each device's personalized model: fine-tuned, and with its own normalization layers.

        `test_metrics` are those of the global model, and are returned unchanged.
        """
        stage = self._run.build_stage()
        model = publish_exactly(
            self._run.read_final_weights(), self._run.model_updater.tensor_sizes, self._run.model_history
        ).model
        task = Task(
            "deliver",
            stage.run_id,
            stage.number,
            stage.round,
            stage.blob_descriptors,
            ModelDelta(model.digest),
        )
        blobs: dict[str, bytes] = {name: content for name, (_, content) in stage.blobs.items()}
        algorithm_states = {device: self._read_algorithm_state(device) for device in self._sampled_devices}

        def evaluate_device(device: str) -> MetricValues:
            work = WorkItem(task, device, blobs, model, algorithm_states[device])
            weights = self._executor.create_task_runner(work).get_personal_weights()
            return self._evaluate_on_device(device, weights)

        return {"test": test_metrics, "devices": self._map_devices(evaluate_device, self._sampled_devices)}

    def evaluate_pooled(self, initial_weights: Vector) -> dict[str, Any]:
        """Train one model from `initial_weights` on all honest devices' examples, and evaluate it."""
        all_batches = [self._read_batches(device)[0] for device in self._honest_devices]
        batches = [batch for batch in all_batches if len(batch.x)]
        labels = [batch.y for batch in batches if batch.y is not None]
        pooled_examples = Batch(
            concatenate_arrays([batch.x for batch in batches]), concatenate_arrays(labels) if labels else None
        )
        weights = self._train_baseline(initial_weights, pooled_examples, self._honest_devices[0])
        device_metrics = self._map_devices(
            lambda device: self._evaluate_on_device(device, weights), self._sampled_devices
        )
        return {"test": self._run.model_updater.evaluate_on_server(weights), "devices": device_metrics}

    def evaluate_local_only(self, initial_weights: Vector) -> dict[str, Any]:
        """Train one model per device from `initial_weights`. `test` is the mean over these models."""
        test_metrics: dict[str, MetricValues] = {}

        def evaluate_device(device: str) -> MetricValues:
            weights = self._train_baseline(initial_weights, self._read_batches(device)[0], device)
            test_metrics[device] = select_numbers(self._run.model_updater.evaluate_on_server(weights))
            return self._evaluate_on_device(device, weights)

        device_metrics = self._map_devices(
            evaluate_device, self._sampled_devices[:MAX_LOCAL_BASELINE_DEVICES]
        )
        test_values = _group_by_metric(test_metrics[device] for device in sorted(test_metrics))
        return {
            "test": {name: float(np.mean(values)) for name, values in test_values.items()},
            "devices": device_metrics,
        }

    def _train_baseline(self, weights: Vector, examples: Batch, device: str) -> Vector:
        """Train with the epochs and the schedule of a device that participates in every round."""
        context = self._executor.get_job_context(device)
        rng = np.random.default_rng(derive_seed(context.job_config.seed, device, "baseline"))
        examples = context.extractor.wrap_examples(examples)
        for round_number in range(1, self._run.progress.round):
            training = context.job_config.get_round_training(round_number)
            weights = train_model(context.trainer, weights, *examples, training, rng).weights
        return weights

    def _evaluate_on_device(self, device: str, weights: Vector) -> MetricValues:
        """Evaluate `weights` on the holdout set of `device`, or on its training set if the job has none."""
        context = self._executor.get_job_context(device)
        plan = context.head_plan
        training_set, holdout_set = self._read_batches(device)
        examples = context.extractor.wrap_examples(
            holdout_set if self._run.job.evaluation.holdout else training_set
        )
        preprocessing = self._run.progress.preprocessing
        sums = evaluation.compute_metric_sums(plan, weights, *examples, preprocessing=preprocessing)
        return evaluation.compute_metrics(plan, sums)

    def _read_batches(self, device: str) -> tuple[Batch, Batch]:
        """Return the preprocessed training set and holdout set of `device`."""
        return self._executor.get_dataset(device).read_batches(self._run.progress.preprocessing)

    def _map_devices(
        self, evaluate_device: Callable[[str], MetricValues], devices: list[str]
    ) -> dict[str, MetricValues]:
        """Return the non-empty results of `evaluate_device` for `devices`, ordered by device name."""
        devices = sorted(devices)
        results = zip(devices, self._executor.map_devices(evaluate_device, devices), strict=True)
        return {device: metrics for device, metrics in results if metrics}


def summarize_device_metrics(
    device_metrics: Mapping[str, MetricValues], minimized_metrics: Collection[str]
) -> dict[str, MetricValues]:
    """Return each metric's quantiles, mean and standard deviation over the devices in `device_metrics`.

    For `minimized_metrics`, the worst value is the highest.
    """
    summaries = {}
    for name, values in _group_by_metric(device_metrics.values()).items():
        levels = [1, 0.9, 0.5, 0] if name in minimized_metrics else [0, 0.1, 0.5, 1]
        worst, worst_tenth, median, best = np.quantile(values, levels).tolist()
        summaries[name] = {
            "worst": worst,
            "worst_tenth": worst_tenth,
            "median": median,
            "best": best,
            "mean": float(np.mean(values)),
            "deviation": float(np.std(values)),
        }
    return summaries


def _group_by_metric(rows: Iterable[MetricValues]) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return columns
