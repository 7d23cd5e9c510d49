"""Decides whether a run's model replaces the deployed one, and publishes its best model so far."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from broker_server.deployment.records import DeploymentEvent, DeviceTags, ModelRecord, RunOutcome
from broker_server.deployment.store import DeploymentStore
from broker_server.run.model_comparison import Baseline
from broker_server.run.output_files import BEST_MODEL_FILE, MODEL_FILE, RELEASE_FILE
from broker_server.run.privacy_statement import encode_statement
from broker_server.run.release import Release, RunModel
from broker_server.run.run import Run
from broker_server.stage.stage import Stage
from fedge.errors import FedgeError
from fedge.metrics.names import get_threshold_key, select_numbers
from fedge.model.anomaly_score import MISSING_THRESHOLD_REASON, is_threshold_missing
from fedge.model.layout import Vector
from fedge.model.onnx_export import Preprocessing
from fedge.protocol.manifest import DEFAULT_SLOT
from fedge.settings import Fleet
from fedge.storage import DirectoryDisk

log = logging.getLogger(__name__)


class RunDeployer:
    """Connects one run to the deployment store. Each of its steps may be repeated after a crash."""

    def __init__(
        self,
        run: Run,
        store: DeploymentStore,
        fleet: Fleet,
        read_device_tags: Callable[[], DeviceTags],
        is_exclusive: bool,
    ) -> None:
        """Make a new run score the deployed model first, if only devices can. Call this before it opens.

        Its models go to the devices of `fleet`. `is_exclusive` is as in `ModelRecord`.
        """
        self._run = run
        self._store = store
        self._fleet = fleet
        self._read_device_tags = read_device_tags
        self._is_exclusive = is_exclusive
        self._plan = run.model_updater.plan
        self._best_round: float | None = None
        self._has_outcome = False
        self._release = self._write_release()
        self._run_path = Path(run.job.name)
        if isinstance(run.disk, DirectoryDisk):
            self._run_path = store.shorten_path(run.disk.path)
        self._start_index: int | None = run.state_store.get_metadata("deployment_start")
        if self._start_index is None:
            self._start_index = store.get_catalog().log_length
            model = self._choose_baseline_for_devices()
            run.commit_baseline(self._start_index, model.id if model else None)
        if run.progress.scoring_baseline:
            baseline = Baseline(run, store.read_delivery(bytes.fromhex(run.progress.baseline_id or "")))
            run.baseline = baseline.publish_model(), baseline.preprocessing

    def store_results(self) -> bool:
        """Store what the run's latest commit has produced, and return whether that was anything."""
        run = self._run
        previous_state = self._best_round, self._has_outcome
        if self._release.shared_data != run.model_updater.shared_data:
            self._release = self._write_release()
        best_round = run.progress.best_metrics.get("round")
        if run.job.deployment.best_so_far and best_round != self._best_round and run.progress.preprocessing:
            self._best_round = best_round
            model = self._get_best_model()
            if not is_threshold_missing(self._plan.metrics, model.preprocessing):
                with self._store.transaction():
                    self._store.set_best_model(self._describe_model(model), self._build_delivery(model))
        if run.is_finished and not self._has_outcome:
            outcome = self._finish_run()
            self._has_outcome = True
            is_simulated = not isinstance(run.disk, DirectoryDisk)  # No real device gets its model.
            run.deployment_message = run.starting_model.rejection_reason if is_simulated else outcome.message
            if run.deployment_message and not outcome.is_deployed:
                log.warning("%s", run.deployment_message)
        return previous_state != (self._best_round, self._has_outcome)

    def _finish_run(self) -> RunOutcome:
        """Return the stored outcome of the finished run, or else decide it and store it with its effect."""
        run = self._run
        with self._store.transaction():
            outcome = self._store.read_outcome(self._run_path.name)
            if outcome and (outcome.run_id, outcome.round) == (run.id, run.progress.trained_round_count):
                return outcome
            model, scores = self._choose_candidate()
            record = self._describe_model(model)
            is_deployed, reason = self._judge_candidate(model, record, scores)
            if is_deployed:
                if record.personal_scores is not None:
                    record = replace(record, personal_scores=select_numbers(scores))
                reason += self._describe_location(record)
                self._store.add_model(record, self._build_delivery(model))
                self._store.add_event(DeploymentEvent("deploy", record.id, start_index=self._start_index))
            if rejection_reason := run.starting_model.rejection_reason:
                is_deployed, reason = False, f"{rejection_reason} {reason}"
            if not is_deployed and MISSING_THRESHOLD_REASON not in reason:
                reason += f" `fedge deploy {self._run_path.name}` deploys the trained model."
            outcome = RunOutcome(run.id, run.progress.trained_round_count, is_deployed, reason)
            self._store.write_outcome(self._run_path.name, outcome)
        return outcome

    def _describe_location(self, record: ModelRecord) -> str:
        """Return a sentence if `record` gets STATE/model.onnx on no device, although its job sets no name."""
        catalog = self._store.get_catalog()
        devices = record.select_devices(self._read_device_tags()) if catalog.events else {}
        if record.has_explicit_name or any(
            DEFAULT_SLOT in assignment.find_replaced_slots(record, self._start_index)
            for assignment in catalog.count_assignments(devices)
        ):
            return ""
        return f" It is STATE/models/{record.name}/model.onnx, and STATE/model.onnx is unchanged."

    def _choose_candidate(self) -> tuple[RunModel, Mapping[str, float]]:
        """Return the model that the run would deploy, and its holdout scores if it has any."""
        run = self._run
        starting_model = run.starting_model
        if starting_model.rejection_reason:
            scores = starting_model.compute_scores(run.progress)
            return self._build_model(MODEL_FILE, 0, run.read_final_weights(), scores), scores
        round_number = run.progress.trained_round_count
        scores = self._read_round_scores(round_number)
        model = self._build_model(MODEL_FILE, round_number, run.read_weights(), None)
        is_scored = run.early_stopping.uses_server_data or run.early_stopping.metric in scores
        # A time limit can end the run before devices have scored its last round.
        has_time_limit_ended = round_number < run.job.rounds and run.progress.best_metrics
        if not is_scored and has_time_limit_ended and self._find_replaced_model(self._describe_model(model)):
            return self._get_best_model(), run.progress.best_metrics
        return model, scores

    def _judge_candidate(
        self, model: RunModel, record: ModelRecord, scores: Mapping[str, float]
    ) -> tuple[bool, str]:
        """Return whether to deploy `model`, whose holdout scores are `scores`, and the reason."""
        run = self._run
        subject = f"The model of round {model.round}" if model.round else "The starting model"
        if is_threshold_missing(self._plan.metrics, model.preprocessing):
            return False, f"{subject} is not deployed: {MISSING_THRESHOLD_REASON}"
        if not run.job.deployment.automatic:
            return False, f"{subject} is not deployed, because deployment.automatic is false."
        replaced = self._find_replaced_model(record)
        if not replaced or replaced.id == record.id:
            return True, f"{subject} is deployed."
        other = f"the deployed model ({replaced.describe()})"
        if not (run.job.evaluation.data or run.job.evaluation.holdout):
            return (
                True,
                f"{subject} replaces {other} unchecked, since the job has no [evaluation].",
            )
        if replaced.interface != record.interface and replaced.name != record.name:
            return (
                True,
                f"{subject} replaces {other} unchecked, since their inputs or labels differ.",
            )
        try:
            if replaced.interface != record.interface:
                raise FedgeError("their inputs or labels differ")
            baseline = Baseline(run, self._store.read_delivery(replaced.id))
            if not model.round and baseline.is_starting_model:
                return False, f"Devices keep {other}, which is the starting model."
            replaced_scores = baseline.convert_scores(self._score_baseline(replaced, baseline))
        except FedgeError as error:
            cause = str(error).rstrip(".")
            return False, f"{subject} is not deployed, because it cannot be compared with {other}: {cause}."
        if run.early_stopping.uses_server_data:
            scores = run.model_updater.evaluate_on_server(model.weights)
        metric = run.early_stopping.metric
        new_score, old_score = map(run.early_stopping.format_score, (scores, replaced_scores))
        is_deployed = metric in scores and not run.early_stopping.is_improvement(replaced_scores, scores)
        comparison = f"its {metric} is {new_score}, and that of {other} is {old_score}"
        if (
            is_deployed
            and metric in replaced_scores
            and run.early_stopping.is_noisy
            and not run.early_stopping.is_improvement(scores, replaced_scores)
        ):
            comparison += ", which is within the noise"
        return is_deployed, f"{subject} is {'' if is_deployed else 'not '}deployed: {comparison}."

    def _score_baseline(self, replaced: ModelRecord, baseline: Baseline) -> Mapping[str, float]:
        """Return the scores of the `replaced` model. Raise FedgeError if it has none that are comparable."""
        run = self._run
        progress = run.progress
        metric = run.early_stopping.metric
        if replaced.personal_scores is not None:  # Its devices' own layers are not available to this run.
            if run.early_stopping.uses_server_data or metric not in replaced.personal_scores:
                raise FedgeError(f"only devices have all its layers, and they did not record its {metric}")
            return replaced.personal_scores
        if run.early_stopping.uses_server_data:
            return baseline.score_on_server()
        if replaced.run_id == run.id and metric in (scores := self._read_round_scores(replaced.round)):
            return scores  # The run has been extended.
        if progress.baseline_id == replaced.id.hex() and not progress.scoring_baseline:
            return run.model_updater.prefix_holdout_metrics(progress.baseline_scores)
        if baseline.is_starting_model:
            return run.starting_model.compute_scores(progress)
        baseline.check_devices_can_score()
        raise FedgeError("devices did not score it at the start of this run")

    def _choose_baseline_for_devices(self) -> ModelRecord | None:
        """Return the model that this run would replace, if a stage of the run must score it."""
        run = self._run
        job = run.job
        has_begun = run.progress.stage > 1 or run.state_store.list_selected_devices()
        uses_holdout = job.evaluation.holdout and not run.early_stopping.uses_server_data
        if has_begun or not (uses_holdout and job.deployment.automatic):
            return None
        preprocessing = run.progress.preprocessing or job.build_preprocessing(self._plan.input_shape)
        record = self._describe_model(RunModel(MODEL_FILE, 0, run.read_weights(), preprocessing))
        replaced = self._find_replaced_model(record)
        if not replaced or replaced.interface != record.interface or replaced.personal_scores is not None:
            return None
        try:
            baseline = Baseline(run, self._store.read_delivery(replaced.id))
            baseline.check_devices_can_score()
        except FedgeError as error:
            log.warning("This run will not deploy its model by itself: %s.", str(error).rstrip("."))
            return None
        return None if baseline.is_starting_model else replaced

    def _find_replaced_model(self, record: ModelRecord) -> ModelRecord | None:
        """Return the model that `record` would replace on the most devices, if it would replace any."""
        catalog = self._store.get_catalog()
        devices = record.select_devices(self._read_device_tags()) if catalog.events else {}
        device_counts = Counter[bytes]()
        for assignment, count in catalog.count_assignments(devices).items():
            slots = assignment.find_replaced_slots(record, self._start_index)
            models = [assignment.slots[slot].current for slot in slots if slot in assignment.slots]
            comparable_models = [model for model in models if model.interface == record.interface]
            if models:
                device_counts[(comparable_models or models[::-1])[0].id] += count
        return catalog.models[device_counts.most_common(1)[0][0]] if device_counts else None

    def _read_round_scores(self, round_number: int) -> dict[str, float]:
        lines = (msgspec.json.decode(line) for line, _ in self._run.state_store.read_rounds())
        return next((metrics for metrics in lines if metrics["round"] == round_number), {})

    def _get_best_model(self) -> RunModel:
        scores = self._run.progress.best_metrics
        weights = self._run.state_store.read_best_model()
        return self._build_model(BEST_MODEL_FILE, int(scores["round"]), weights, scores)

    def _build_model(
        self, file_name: str, round_number: int, weights: Vector, scores: Mapping[str, float] | None
    ) -> RunModel:
        """Return a model with the anomaly threshold in its `scores`, or the latest if those are None."""
        progress = self._run.progress
        threshold_key = get_threshold_key(self._run.job.evaluation)
        threshold = progress.anomaly_threshold if scores is None else scores.get(threshold_key)
        *ancestors, latest = self._run.lineage
        statement = encode_statement([*ancestors, replace(latest, name=self._run_path.name)])
        preprocessing = replace(
            progress.preprocessing or Preprocessing(), anomaly_threshold=threshold, privacy=statement
        )
        return RunModel(file_name, round_number, weights, preprocessing)

    def _describe_model(self, model: RunModel) -> ModelRecord:
        return replace(self._release.describe_model(model, self._plan, self._run_path), fleet=self._fleet)

    def _build_delivery(self, model: RunModel) -> Stage:
        return self._release.build_delivery(model, self._plan, self._run.plan_blobs, self._run.model_history)

    def _write_release(self) -> Release:
        run = self._run
        release = Release.create(
            run.job, run.id, self._plan, run.model_updater.shared_data, self._is_exclusive
        )
        run.disk.write(RELEASE_FILE, release.encode(), private=True)
        return release
