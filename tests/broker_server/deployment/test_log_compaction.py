"""The log of deployments stays short while recurring jobs run, and every device keeps its models."""

import random
from contextlib import closing

import pytest

from broker_server.deployment import catalog, model_archive
from broker_server.deployment.records import DeploymentEvent, ModelRecord
from broker_server.deployment.store import DeploymentStore
from fedge.settings import Fleet

DEVICE_TAGS = {"a1": frozenset(), "a2": frozenset({"north"}), "b1": frozenset({"north"})}


@pytest.mark.parametrize("seed", range(2))
def test_compacted_log_gives_the_slots_of_the_whole_log(monkeypatch, seed):
    monkeypatch.setattr(catalog, "MIN_LOG_LENGTH", 5)
    monkeypatch.setattr(
        model_archive, "write_delivery", lambda disk, model_id, _: disk.write(f"model-{model_id.hex()}", b"-")
    )
    rng = random.Random(seed)
    fleets = {"hourly": Fleet(), "daily": Fleet(), "north": Fleet(tags=("north",))}
    run_names = set()
    with closing(DeploymentStore()) as whole, closing(DeploymentStore()) as compacted:
        for index in range(50):
            job = rng.choice(list(fleets))
            model = ModelRecord(bytes([index]), job, job, f"{job}@{index}", 1, b"", "", 0, fleets[job])
            events = [
                DeploymentEvent("deploy", model.id, start_index=whole.get_catalog().log_length - index % 3)
            ]
            if rng.random() < 0.1:
                events.append(DeploymentEvent("rollback", model.id, rng.choice(["", "a*"])))
            for store in whole, compacted:
                with store.transaction():
                    store.add_model(model, None)
                    for event in events:
                        store.add_event(event)
            run_names.add(model.run)
            run_names -= compacted.forget_runs(run_names, DEVICE_TAGS)
            if index == 20:
                compacted.write_holdings({"b1": {"": model.id}})
            assert compacted.get_catalog().log_length == whole.get_catalog().log_length
            for device in DEVICE_TAGS.items():
                expected = whole.get_catalog().get_assignment(*device).slots
                assert compacted.get_catalog().get_assignment(*device).slots == expected
        assert len(compacted.get_catalog().events) < 25
        assert compacted.read_holdings()["b1"][""].id == bytes([20])


def test_best_model_whose_file_is_lost_stays_in_the_catalog(monkeypatch):
    monkeypatch.setattr(model_archive, "write_delivery", lambda *_: None)
    with closing(DeploymentStore()) as store:
        with store.transaction():
            store.set_best_model(ModelRecord(b"best", "job", "job", "job@2", 1, b"", "", 0, Fleet()), None)
        store.forget_runs({"job@1"}, DEVICE_TAGS)
        assert store.get_catalog().get_assignment("a1").model_ids == [b"best"]
