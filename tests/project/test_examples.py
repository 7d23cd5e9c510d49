"""Tests of each example's prepare script and job, on small synthetic data in the original layout."""

import csv
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from broker_server import simulate
from fedge.data import Source
from fedge.job import Job
from tests.helpers.live_fleet import CLIENT_COMMAND
from tests.helpers.media import write_audio, write_image
from tests.helpers.models import open_exported_model

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def run_prepare_script(example, directory, *arguments):
    """Copy `example` to `directory`, and run its prepare.py with `arguments`, as its README does."""
    for name in ("prepare.py", "job.toml", "model.py"):
        shutil.copy(EXAMPLES_DIRECTORY / example / name, directory)
    command = [sys.executable, "prepare.py", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)


def list_file_stems(directory):
    """Return the sorted names in `directory`, without suffixes."""
    return sorted(path.stem for path in directory.iterdir())


def write_csv(path, rows):
    """Write the dictionaries `rows` to the CSV file `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows(rows)


def write_recordings(directory):
    """Write synthetic recordings to `directory`/DATA, in which each activity offsets one signal."""
    data = Job.load(EXAMPLES_DIRECTORY / "activity/job.toml").data
    rng = np.random.default_rng(0)
    for person in ("s01", "s02", "s03", "s04"):
        for recording in ("01_sp", "02_sp", "01_sw"):
            labels = np.repeat(rng.permutation(5), 200)
            signals = rng.normal(9.8, 1, (len(labels), 6)) + 4 * np.eye(6)[labels]
            rows = [
                dict(zip(data.features, values, strict=True))
                | {"timestamp": timestamp, "label": data.classes[y]}
                for timestamp, (values, y) in enumerate(zip(signals.tolist(), labels, strict=True))
            ]
            write_csv(directory / "DATA" / person / f"{person}_{recording}.csv", rows)


def test_activity_trains_on_phones_and_evaluates_on_held_out_subject(tmp_path):
    write_recordings(tmp_path)
    assert run_prepare_script("activity", tmp_path, "DATA").returncode == 0
    assert list_file_stems(tmp_path / "data/devices") == ["s01-phone", "s02-phone", "s03-phone"]
    assert list_file_stems(tmp_path / "data/test") == ["s04_01_sp", "s04_02_sp"]
    result = simulate(tmp_path / "job.toml", data=tmp_path / "data/devices", overrides=["rounds=15"])
    final_metrics = result.metrics[-1]
    assert final_metrics["examples"] == 3 * 2 * 39
    assert final_metrics["accuracy"] > 0.8


def test_activity_prepares_phone_and_watch_devices(tmp_path):
    write_recordings(tmp_path)
    assert run_prepare_script("activity", tmp_path, "DATA", "--sensors", "both").returncode == 0
    assert len(list_file_stems(tmp_path / "data/devices")) == 6
    assert list_file_stems(tmp_path / "data/devices/s02-watch") == ["s02_01_sw"]


def test_shakespeare_learns_next_character_prediction(tmp_path):
    speeches = ["First Citizen:\nSpeak, speak.", "KING RICHARD III:\nA horse!\nA horse!"] * 150
    (tmp_path / "input.txt").write_text("\n\n".join([*speeches, "Ghost:", "Page:\nMy lord?"]))
    assert run_prepare_script("shakespeare", tmp_path, "input.txt").returncode == 0
    assert list_file_stems(tmp_path / "data/devices") == ["first-citizen", "king-richard-iii"]
    with np.load(tmp_path / "data/test.npz") as test:
        np.testing.assert_array_equal(test["x"][:, 1:], test["y"][:, :-1])
    overrides = ["rounds=10", "round.devices=2"]
    result = simulate(tmp_path / "job.toml", data=tmp_path / "data/devices", overrides=overrides)
    assert result.metrics[-1]["accuracy"] > 0.8


def test_loans_live_run_delivers_exported_model_to_all_devices(fleet):
    directory = fleet.directory
    data = Job.load(EXAMPLES_DIRECTORY / "loans/job.toml").data
    rng = np.random.default_rng(0)
    loans = []
    for is_bad in rng.random(600) < 0.1:
        loan = {name: rng.normal(5000, 1000) for name in data.features}
        loan |= {name: str(rng.choice([*values, "other"])) for name, values in data.categories.items()}
        loan |= {"int_rate": rng.normal(20 if is_bad else 10, 2), "Class": "bad" if is_bad else "good"}
        loans.append(loan | {"addr_state": str(rng.choice(["CA", "NY"]))})
    write_csv(directory / "lending_club.csv", loans)
    assert run_prepare_script("loans", directory, "lending_club.csv").returncode == 0

    fleet.name = "loans"
    server = fleet.start_server("--set", "rounds=10")
    fleet.invite_devices("CA", "NY")
    for bank in ("CA", "NY"):
        arguments = f"{bank}.invite", "--data", f"data/devices/{bank}.csv", "--state", bank
        fleet.start_process(*CLIENT_COMMAND, *arguments, "--exit-when-done")
    for process in fleet.processes:
        process.assert_exit_code()
    assert fleet.read_metrics()[-1]["auc"] > 0.9, server.output
    fleet.run_fedge("export", fleet.run_directory)

    raw_inputs = {name: np.array([loan[name] for loan in loans]) for name in data.categories}
    raw_inputs["x"] = np.float32([[loan[name] for name in data.features] for loan in loans])
    sessions = [
        open_exported_model(directory / subdirectory / "model.onnx") for subdirectory in (".", "CA", "NY")
    ]
    exported, *delivered = (onnx_session.run(None, raw_inputs)[0] for onnx_session in sessions)
    np.testing.assert_array_equal(delivered, [exported] * 2)
    classes = np.array(json.loads(sessions[0].get_modelmeta().custom_metadata_map["classes"]))
    assert np.mean(classes[exported.argmax(1)] == [loan["Class"] for loan in loans]) > 0.9


def test_keywords_learns_to_distinguish_tones(tmp_path):
    for digit, speaker, index in itertools.product(range(3), ("ann", "bob"), (0, 5, 6, 7)):
        tone = 0.3 * np.sin(np.arange(4000 + 100 * index) * 0.3 * (digit + 1))
        write_audio(tmp_path / f"recordings/{digit}_{speaker}_{index}.wav", tone, 8000)
    assert run_prepare_script("keywords", tmp_path, "recordings").returncode == 0
    assert list_file_stems(tmp_path / "data/devices") == ["ann", "bob"]
    assert list_file_stems(tmp_path / "data/test/2") == ["2_ann_0", "2_bob_0"]
    assert simulate(tmp_path / "job.toml", data=tmp_path / "data/devices").metrics[-1]["accuracy"] == 1


def test_camera_prepares_images_that_its_job_reads(tmp_path):
    write_image(tmp_path / "elpv/cell.png", np.zeros((3, 3), np.uint8))
    (tmp_path / "elpv/labels.csv").write_text("cell.png  0.333  mono\ncell.png  0.667  poly\n" * 61)
    assert run_prepare_script("camera", tmp_path, "elpv").returncode == 0
    assert list_file_stems(tmp_path / "data/devices") == ["camera-1", "camera-2"]
    job = Job.load(tmp_path / "job.toml")
    assert Source(tmp_path / job.evaluation.data, job.data).read().y.tolist() == [1, 0]


def test_reviews_job_reads_a_table_as_r_writes_it(tmp_path):
    write_csv(tmp_path / "training.csv", [{"product": "B0", "review": 'So "fresh", yes', "score": "great"}])
    examples = Source(
        tmp_path / "training.csv", Job.load(EXAMPLES_DIRECTORY / "reviews/job.toml").data
    ).read()
    assert (examples.x.items.tolist(), examples.y.tolist()) == (['So "fresh", yes'], [1])


@pytest.mark.parametrize("example", ["activity", "shakespeare", "loans", "keywords", "camera"])
def test_prepare_script_rejects_invalid_input(example, tmp_path):
    (tmp_path / "other.txt").write_text("something else\n")
    result = run_prepare_script(example, tmp_path, "other.txt")
    assert result.returncode == 2
    assert "other.txt should" in result.stderr
    assert not (tmp_path / "data").exists()


def test_forecast_beats_the_previous_day_and_skips_other_tables(tmp_path):
    rng = np.random.default_rng(0)
    hours = np.arange(800) % 24 + 1
    for building in (1, 2):
        loads = building + np.sin(hours * np.pi / 12) + rng.normal(0, 0.2, len(hours))
        rows = [
            {"hour": hour, "dhw_demand": "", "non_shiftable_load": load, "solar_generation": 0.0}
            for hour, load in zip(hours.tolist(), loads.tolist(), strict=True)
        ]
        write_csv(tmp_path / f"Building_{building}.csv", rows)
    write_csv(tmp_path / "weather.csv", [{"temperature": 20.0, "humidity": 50.0}])
    result = simulate(EXAMPLES_DIRECTORY / "forecast/job.toml", data=tmp_path, overrides=["rounds=5"])
    assert result.metrics[-1]["devices"] == 2
    assert result.metrics[-1]["mae"] < 0.85 * np.abs(loads[24:] - loads[:-24]).mean()
