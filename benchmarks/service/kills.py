"""Sends SIGKILL to the server, the devices and the commands, while jobs run in threes and are deployed.

Each model is compared with an undisturbed run, and the devices' model files are read throughout.
"""

import argparse
import math
import random
import re
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.service.fleet import ServiceFleet, wait_until
from broker_server import list_jobs, submit_job, wait_for_job
from broker_server.deployment.store import DeploymentStore
from broker_server.load_test.processes import read_json_lines
from edge_client import read_model_label
from fedge.errors import FedgeError

DEVICE_COUNT = 3
ROUND_COUNT = 12
JOB_OVERRIDES = {
    "plain": ["seed=1"],
    "scaffold": ["seed=2", "algorithm.name=scaffold"],
    "holdout": ["seed=3", "evaluation.holdout=0.2", "evaluation.every=4"],
}
BATCH_TIMEOUT_SECONDS = 600


def read_weights(run_directory: Path) -> np.ndarray:
    """Return the final weights of a run as one vector."""
    tensors = safetensors.numpy.load_file(run_directory / "model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def list_overrides(name: str, variant: str) -> list[str]:
    """Return the `--set` values of the job `name`, which has the settings of `variant`."""
    return [f"name={name}", f"rounds={ROUND_COUNT}", *JOB_OVERRIDES[variant]]


def compute_expected_weights(directory: Path) -> dict[str, np.ndarray]:
    """Run each variant alone on an undisturbed fleet, and return its weights."""
    with ServiceFleet(directory, DEVICE_COUNT) as fleet:
        fleet.start_all()
        for variant in JOB_OVERRIDES:
            submit_job(directory / "job.toml", fleet.home, list_overrides(variant, variant))
            wait_for_job(variant, fleet.home, BATCH_TIMEOUT_SECONDS)
        return {variant: read_weights(fleet.home / "runs" / variant) for variant in JOB_OVERRIDES}


class KillScenario:
    """Runs jobs and commands on `fleet` until it has killed `max_kill_count` processes."""

    def __init__(self, fleet: ServiceFleet, store: DeploymentStore, max_kill_count: int, seed: int) -> None:
        self.fleet = fleet
        self.store = store
        self.kill_counts = Counter[str]()
        self.variants_by_job: dict[str, str] = {}
        self.faults: set[str] = set()
        self.held_model_ids: set[bytes] = set()
        self._max_kill_count = max_kill_count
        self._rng = random.Random(seed)
        self._next_kill_at = 0.0
        self._command_seconds = 0.5  # The duration of the last command that was not killed.

    @property
    def has_kills_left(self) -> bool:
        return self.kill_counts.total() < self._max_kill_count

    def run_batch(self) -> None:
        """Submit one job of each variant, deploy and roll back while they run, and wait for them."""
        earlier_names = list(self.variants_by_job)
        for variant in JOB_OVERRIDES:
            name = f"{variant}-{len(earlier_names) // len(JOB_OVERRIDES)}"
            self.variants_by_job[name] = variant
            options = [f"--set={override}" for override in list_overrides(name, variant)]
            while not self._run_command("submit", *options):  # A user repeats an interrupted command.
                pass
        if earlier_names:
            self._run_command("deploy", self._rng.choice(earlier_names), "--devices", "device-[01]")
            self._run_command("deploy", self._rng.choice(earlier_names))
            self._run_command("rollback")

        def is_batch_done() -> bool:
            self._step()
            time.sleep(0.05)
            return not any(entry.is_active for entry in list_jobs(self.fleet.home))

        wait_until(is_batch_done, BATCH_TIMEOUT_SECONDS)

    def check_model_files(self) -> dict[tuple[str, str], bytes]:
        """Record a fault for each partial or unannounced model. Return the model id by device and path."""
        model_ids = {}
        for device in self.fleet.device_names:
            state = self.fleet.directory / device
            for path in (*state.glob("model*.onnx"), *state.glob("models/*/model*.onnx")):
                try:
                    label = read_model_label(path)
                except FileNotFoundError:
                    continue
                except FedgeError as error:
                    self.faults.add(str(error))
                    continue
                model_id = label and bytes.fromhex(label.id)
                model_ids[device, str(path.relative_to(state))] = model_id
                if model_id not in {event.model_id for event in self.store.get_catalog().events}:
                    self.faults.add(f"{path} holds a model that was never deployed: {label}")
        self.held_model_ids.update(model_ids.values())
        return model_ids

    def has_converged(self) -> bool:
        """Return whether each device holds exactly the models that are deployed to it."""
        held_ids = self.check_model_files()
        return all(
            held_ids.get((device, f"models/{slot}/model.onnx" if slot else "model.onnx")) == model_id
            for device in self.fleet.device_names
            for slot, model_id in self.store.get_catalog().get_assignment(device).manifest.items()
        )

    def _run_command(self, *arguments: str) -> bool:
        """Run `fedge`, and return False if it was killed. Most kills fall late, where the command writes."""
        started_at = time.monotonic()
        kill_at = started_at + self._rng.uniform(0.7, 1.5) * self._command_seconds
        if arguments[0] == "submit" and self._rng.random() < 0.5:  # Submissions would take most kills.
            kill_at = math.inf
        command = self.fleet.start_command(*arguments)
        while command.poll() is None:
            if time.monotonic() >= kill_at and self.has_kills_left:
                command.kill_and_wait()
                self.kill_counts[arguments[0]] += 1
                self._command_seconds *= 1.1
                return False
            self._step()
            time.sleep(0.002)
        self._command_seconds = time.monotonic() - started_at
        if command.returncode and (arguments[0] != "rollback" or "Traceback" in command.output):
            self.faults.add(f"fedge {' '.join(arguments)}: {command.output}")
        return True

    def _step(self) -> None:
        """Check the devices' files, and restart the server or a device with SIGKILL if that is due."""
        fleet = self.fleet
        self.check_model_files()
        for process in (fleet.server, *fleet.devices.values()):
            if process.poll() is not None:
                raise SystemExit(f"A process has exited by itself:\n{process.output}")
        if time.monotonic() < self._next_kill_at or not self.has_kills_left:
            return
        self._next_kill_at = time.monotonic() + self._rng.uniform(0.5, 3) * self._command_seconds
        if self._rng.random() < 0.5:
            fleet.server.kill_and_wait()
            fleet.start_server()
            self.kill_counts["server"] += 1
        else:
            name = self._rng.choice(fleet.device_names)
            fleet.devices[name].kill_and_wait()
            fleet.start_device(name)
            self.kill_counts["device"] += 1


def check_jobs(scenario: KillScenario, expected_weights: dict[str, np.ndarray]) -> None:
    """Record a fault for each job that was lost, repeated a round, or differs from its undisturbed run."""
    home = scenario.fleet.home
    states = {entry.name: f"{entry.state} {entry.reason}" for entry in list_jobs(home)}
    output = "".join(path.read_text() for path in scenario.fleet.server_logs)
    for line, count in Counter(re.findall(r"\[\S+\] round \d+/", output)).items():
        if count > 1:
            scenario.faults.add(f"{line} ran {count} times")
    for name, variant in scenario.variants_by_job.items():
        rounds = [metrics["round"] for metrics in read_json_lines(home / "runs" / name / "metrics.jsonl")]
        if not states.get(name, "").startswith("finished") or rounds != list(range(1, ROUND_COUNT + 1)):
            scenario.faults.add(f"{name} is {states.get(name, 'lost')}, with the rounds {rounds}")
        elif not np.array_equal(read_weights(home / "runs" / name), expected_weights[variant]):
            scenario.faults.add(f"{name} differs from its undisturbed run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the homes and the logs in this new directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = args.out or Path(temporary_directory)
        expected_weights = compute_expected_weights(directory / "undisturbed")
        with ServiceFleet(directory / "killed", DEVICE_COUNT) as fleet:
            fleet.start_all()
            with closing(DeploymentStore.open(fleet.home)) as store:
                scenario = KillScenario(fleet, store, args.kills, args.seed)
                while scenario.has_kills_left:
                    scenario.run_batch()
                wait_until(scenario.has_converged)
            check_jobs(scenario, expected_weights)
    print(f"{scenario.kill_counts.total()} kills: {dict(scenario.kill_counts)}.")
    print(
        f"{len(scenario.variants_by_job)} jobs ran, and devices held {len(scenario.held_model_ids)} models."
    )
    print(*sorted(scenario.faults), f"{len(scenario.faults)} faults (target: 0).", sep="\n")
    raise SystemExit(bool(scenario.faults))


if __name__ == "__main__":
    main()
