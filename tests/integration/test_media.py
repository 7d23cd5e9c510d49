"""Tests of whole jobs on images and text."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from broker_server import cli, simulate
from edge_client.private_training.gradient_clipping import ClippedSum
from edge_client.trainers import make_trainer
from fedge.data import Source
from fedge.data.model_inputs import convert_to_model_inputs
from fedge.errors import FedgeError
from fedge.model.plan import Plan
from fedge.settings import Data
from tests.helpers.media import WORDS, decode_all, write_photos, write_tokenizer
from tests.helpers.models import open_exported_model
from tests.helpers.simulations import compute_max_difference, save_plan

CLASSES = ["red", "blue"]
SHAPE = (3, 4, 4)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with a compiled model, the photos of three devices, and a test set."""
    directory = tmp_path_factory.mktemp("photos")
    for seed, name in enumerate(["test", "devices/a", "devices/b", "devices/c"]):
        write_photos(directory / name, 20, seed)
    torch.manual_seed(0)
    save_plan(directory, torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2)), input_shape=SHAPE)
    return directory


def make_job(directory, **data_keys):
    return {
        "rounds": 3,
        "model": {"source": str(directory / "model.plan")},
        "data": {"classes": CLASSES, **data_keys},
        "training": {"batch_size": 4},
        "evaluation": {"data": str(directory / "test")},
    }


def test_live_run_matches_its_simulation_and_exports_the_normalization(directory, fleet):
    job = make_job(directory, augment=["crop", "flip", "color"], normalize="imagenet")
    fleet.write_job(**job)
    fleet.start_server("--set", "round.devices=2")
    fleet.invite_devices("a", "b")
    data = {name: directory / "devices" / name for name in "ab"}
    for name, path in data.items():
        fleet.start_device(name, "--data", str(path))
    result = simulate(job, data=data)
    for process in fleet.processes:
        process.assert_exit_code()
    loss = fleet.read_metrics()[-1]["loss"]
    assert loss == pytest.approx(result.metrics[-1]["loss"], rel=1e-4)

    session = open_exported_model(fleet.directory / "a/model.onnx")
    (logits,) = session.run(None, {"x": decode_all(directory / "test", SHAPE)})
    labels = torch.tensor([1] * 10 + [0] * 10)
    assert torch.nn.functional.cross_entropy(torch.tensor(logits), labels) == pytest.approx(loss, rel=0.01)


def test_photos_train_like_the_same_pixels_in_arrays(directory):
    job = make_job(directory, standardize=True) | {"compression": {"codec": "none"}}
    labels = np.repeat([1, 0], 10)
    arrays = {name: (decode_all(directory / "devices" / name, SHAPE), labels) for name in "abc"}
    expected = simulate(job, data=arrays)
    result = simulate(job, data=directory / "devices")
    assert compute_max_difference(result.model, expected.model) < 1e-5
    augmented = simulate(job | {"data": job["data"] | {"augment": ["flip"]}}, data=directory / "devices")
    assert compute_max_difference(augmented.model, expected.model) > 1e-3


def test_one_directory_is_split_with_holdout_and_baselines(directory):
    job = make_job(directory, normalize="imagenet")
    job["evaluation"]["holdout"] = 0.3
    with pytest.raises(FedgeError, match="Set --devices"):
        simulate(job, data=directory / "test")
    result = simulate(job, data=directory / "devices/a", devices=2, split="shards:1", baselines=True)
    assert result.metrics[-1]["devices_accuracy"] == result.metrics[-1]["accuracy"] == 1


def test_dp_sgd_trains_on_augmented_photos(directory):
    job = make_job(directory, normalize="imagenet", augment=["flip"])
    job["privacy"] = {"unit": "example", "epsilon": 500}
    assert simulate(job, data=directory / "devices").metrics[-1]["accuracy"] > 0.9


def test_dp_sgd_skips_a_photo_that_is_removed_in_mid_round(directory, tmp_path):
    write_photos(tmp_path, 6)
    plan, weights = Plan.load(directory / "model.plan")
    data_settings = Data(classes=tuple(CLASSES))
    x, y = convert_to_model_inputs(Source(tmp_path, data_settings).read(), plan, data_settings, None)
    trainer = make_trainer(plan)
    trainer.weights[:] = weights
    clipped_sum = ClippedSum(trainer, 1.0, 6)
    expected = clipped_sum.compute_sum(x, y, np.array([0, 1, 3, 4, 5])).copy()
    Path(x.items[2]).unlink()
    np.testing.assert_allclose(clipped_sum.compute_sum(x, y, np.arange(6)), expected, atol=1e-6)


class BagOfWords(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(len(WORDS), 2)
        torch.nn.init.zeros_(self.embedding.weight)

    def forward(self, input_ids, attention_mask):
        return (self.embedding(input_ids) * attention_mask[..., None]).sum(1)


def test_text_job_learns_and_exports_its_tokenizer(tmp_path, monkeypatch):
    write_tokenizer(tmp_path / "tokenizer.json")
    rows = [
        f"{'very ' * (index // 2 % 5)}{word} {index},{word}"
        for index, word in enumerate(["good", "bad"] * 40)
    ]
    (tmp_path / "texts.csv").write_text("\n".join(["review,score", *rows]))
    job = {
        "rounds": 4,
        "data": {"text": "review", "tokenizer": str(tmp_path), "label": "score", "classes": ["bad", "good"]},
        "training": {"batch_size": 4, "learning_rate": 0.3},
        "evaluation": {"holdout": 0.25},
    }
    options = {"data": tmp_path / "texts.csv", "devices": 2, "model": BagOfWords()}
    assert simulate(job, out=tmp_path / "run", **options).metrics[-1]["accuracy"] == 1

    monkeypatch.setattr("sys.argv", ["fedge", "export", f"{tmp_path}/run", "--out", f"{tmp_path}/model.onnx"])
    cli.main()
    session = open_exported_model(tmp_path / "model.onnx")
    encoding = Tokenizer.from_str(session.get_modelmeta().custom_metadata_map["tokenizer"]).encode(
        "good film"
    )
    inputs = {"input_ids": np.array([encoding.ids]), "attention_mask": np.array([encoding.attention_mask])}
    assert session.run(None, inputs)[0].argmax() == 1

    write_tokenizer(tmp_path / "tokenizer.json", ["[UNK]", "other", "[CLS]"])
    with pytest.raises(FedgeError, match=r"trained with another data\.tokenizer"):
        simulate(job, start_from=tmp_path / "run", **options)
