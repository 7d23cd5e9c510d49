"""Tests of which images, recordings and texts a source yields, and with which labels."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from fedge.data import Source, images, split_holdout
from fedge.data.model_inputs import convert_to_model_inputs
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.model.graph import ConstantTensor
from fedge.model.input_spec import TensorSpec
from tests.helpers.media import (
    load_data_settings,
    make_plan,
    read_lazily,
    write_audio,
    write_image,
    write_photos,
    write_tokenizer,
)

CLASSES = ["red", "blue"]
SHAPE = (3, 4, 4)
PIXELS = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


def list_names(examples):
    return [Path(path).name for path in examples.x.items]


def read_examples(location, **keys):
    return Source(location, load_data_settings(**keys)).read()


def test_subdirectories_are_classes_and_clutter_is_ignored(tmp_path, caplog):
    for name in ("Red/a.JPG", "blue/2024/b.png", "blue/._b.png", ".cache/c.png", "blue/@eaDir/d.jpg"):
        write_image(tmp_path / name, PIXELS)
    for name in ("Red/a.xmp", "Red/Thumbs.db", "README.txt", "Red/e.heic"):
        (tmp_path / name).write_text("other")
    (tmp_path / "blue/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "blue/pipe.png")
    examples = read_examples(tmp_path, classes=["blue", "green", "red"])
    assert (list_names(examples), examples.y.tolist()) == (["a.JPG", "b.png"], [2, 0])
    assert len(caplog.records) == 1 and "not reading e.heic." in caplog.text


def test_directory_errors_name_the_fix(tmp_path):
    write_photos(tmp_path / "photos", 2)
    write_audio(tmp_path / "audio/red/a.wav", np.zeros(9), 8000)
    for location, keys, message in [
        ("photos", {"classes": ["red"]}, "subdirectory 'blue' is not a class"),
        ("photos", {}, r'set classes = \["blue", "red"\]'),
        ("photos/red", {"classes": CLASSES}, "subdirectory named after its class"),
        ("photos/*/*.png", {"classes": CLASSES}, "is not a table"),
        ("audio", {"classes": CLASSES}, "set data.sample_rate"),
    ]:
        with pytest.raises(FedgeError, match=message):
            Source(tmp_path / location, load_data_settings(**keys), class_count=2).read()


def test_corrupt_and_oversized_images_are_named_once_and_skipped(tmp_path, caplog):
    write_image(tmp_path / "good.png", PIXELS)
    write_image(tmp_path / "truncated.jpg", PIXELS)
    os.truncate(tmp_path / "truncated.jpg", 1500)
    (tmp_path / "empty.png").touch()
    (tmp_path / "large.jpg").touch()
    os.truncate(tmp_path / "large.jpg", 2**40)
    content = (tmp_path / "good.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + content[24:29]
    (tmp_path / "wide.png").write_bytes(content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:])
    source = Source(tmp_path, load_data_settings())
    assert list_names(source.read()) == ["good.png"]
    write_image(tmp_path / "empty.png", PIXELS)
    assert list_names(source.read()) == ["empty.png", "good.png"]
    assert len(caplog.records) == 4
    for expected in ("truncated.jpg: ", "empty.png: ", "limit is 64 MiB", "wide.png: it has 9000 x 9000"):
        assert expected in caplog.text


def test_invalid_audio_is_skipped_and_is_an_error_if_nothing_remains(tmp_path, caplog):
    write_audio(tmp_path / "empty.wav", np.zeros(0), 8000)
    write_audio(tmp_path / "nan.wav", np.array([np.nan]), 8000, subtype="FLOAT")
    (tmp_path / "text.mp3").write_text("other")
    source = Source(tmp_path, load_data_settings(sample_rate=8000))
    for _ in range(2):
        with pytest.raises(FedgeError, match=r"no readable file.*empty.wav: it has no samples"):
            source.read()
    write_audio(tmp_path / "good.wav", np.zeros(9), 8000)
    assert list_names(source.read()) == ["good.wav"] and len(caplog.records) == 3


def test_max_examples_keeps_the_newest_and_each_file_is_checked_once(tmp_path, monkeypatch):
    checked_contents = []
    monkeypatch.setattr(images, "check_content", checked_contents.append)
    write_photos(tmp_path, 6)
    for path in tmp_path.rglob("*.png"):
        os.utime(path, (0, int(path.stem[-1])))
    source = Source(tmp_path, load_data_settings(classes=CLASSES, max_examples=3))
    examples = source.read()
    assert (list_names(examples), examples.y.tolist()) == (["0-3.png", "0-4.png", "0-5.png"], [1, 0, 1])
    assert source.read() is examples
    (tmp_path / "blue/0-5.png").unlink()
    assert list_names(source.read()) == ["0-2.png", "0-3.png", "0-4.png"] and len(checked_contents) == 4


def test_holdout_is_stable_when_files_are_added_removed_and_renamed(tmp_path):
    def list_holdout():
        return set(list_names(split_holdout(read_examples(tmp_path / "b", classes=CLASSES), 0.3)[1]))

    write_photos(tmp_path / "b", 100)
    holdout = list_holdout()
    assert 20 <= len(holdout) <= 40
    removed_name = min(holdout)
    next(tmp_path.rglob(removed_name)).unlink()
    write_photos(tmp_path / "b", 20, seed=1)
    (tmp_path / "b/red").rename(tmp_path / "b/RED")
    assert {name for name in list_holdout() if name[0] == "0"} == holdout - {removed_name}


def test_plot_does_not_hide_the_tables_of_a_job_without_labels(tmp_path):
    (tmp_path / "log.csv").write_text("level\n1.5\n2.5\n")
    write_image(tmp_path / "plot.png", PIXELS)
    assert Source(tmp_path, load_data_settings()).read().x.tolist() == [[1.5], [2.5]]
    assert len(read_lazily(tmp_path, SHAPE, resize="crop")[0]) == 1


def test_keys_follow_content_and_preprocessing(tmp_path):
    def get_key(shape=SHAPE, **keys):
        return read_lazily(tmp_path, shape, **keys)[0].get_keys(np.array([0]))[0]

    write_image(tmp_path / "a.png", PIXELS)
    x, _ = read_lazily(tmp_path, SHAPE)
    keys = {get_key(), get_key(), get_key((3, 5, 5)), get_key(resize="crop"), get_key(normalize="imagenet")}
    write_image(tmp_path / "a.png", PIXELS[::-1])
    assert len(keys | {get_key()}) == 5
    with pytest.raises(FedgeError, match=r"a\.png was changed or removed"):
        x.take(slice(1))


def test_table_lists_files_relative_to_itself(tmp_path, caplog):
    for name in ("a, b.png", "day/c.png"):
        write_image(tmp_path / name, PIXELS)
    table = tmp_path / "labels.csv"
    table.write_text(f'Weight,Photo\n1.5,"a, b.png"\n2,gone.png\n3,day\\c.png\n4,{tmp_path}/day/c.png\n')
    source = Source(tmp_path, load_data_settings(file="photo", label="weight"))
    assert list_names(source.read()) == ["a, b.png", "c.png", "c.png"]
    assert len(caplog.records) == 1 and "gone.png: No such file" in caplog.text
    table.write_text(table.read_text().replace("1.5", "7.5"))
    assert source.read().y.tolist() == [7.5, 3, 4]


def test_listed_name_matches_in_either_unicode_form(tmp_path):
    write_image(tmp_path / "e\u0301.png", PIXELS)
    write_image(tmp_path / "\xfc.png", PIXELS)
    (tmp_path / "list.csv").write_text("photo\n\xe9.png\nu\u0308.png\n", encoding="utf-8")
    assert len(read_examples(tmp_path, file="photo")) == 2


@pytest.mark.parametrize(
    "cell", ["../data2/a.png", "x/../../data2/a.png", "..\\data2\\a.png", "{}/data2/a.png"]
)
def test_table_cannot_list_a_file_outside_its_directory(cell, tmp_path):
    write_image(tmp_path / "data2/a.png", PIXELS)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/list.csv").write_text(f"photo\n{cell.format(tmp_path)}\n")
    with pytest.raises(FedgeError, match=r"row 2, column 'photo': .* is not inside"):
        read_examples(tmp_path / "data", file="photo")


def test_class_names_are_never_used_as_paths(tmp_path):
    write_photos(tmp_path / "other", 2)
    write_image(tmp_path / "data/red/a.png", PIXELS)
    classes = ["../other/red", str(tmp_path / "other/blue"), "red"]
    assert list_names(read_examples(tmp_path / "data", classes=classes)) == ["a.png"]


def tokenize_table(directory, largest_id=7, **keys):
    """Return the batch of all texts in `directory`/texts.csv, for a model of at most 5 tokens."""
    keys = {"text": "review", "tokenizer": str(directory / "tokenizer.json")} | keys
    job = Job.load({"data": keys})
    spec = TensorSpec(
        (5,), "int64", ConstantTensor.from_numpy(np.int64(largest_id)), length_axis=0, padding=1
    )
    mask_spec = TensorSpec((5,), "int64", length_axis=0)
    plan = make_plan(spec, named_inputs={"input_ids": spec, "attention_mask": mask_spec})
    examples = Source(directory / "texts.csv", job.data).read()
    x, _ = convert_to_model_inputs(examples, plan, job.data, job.build_preprocessing(spec.shape))
    return lambda rows: plan.take_batch(x, None, np.array(rows))[0]


def test_text_is_tokenized_truncated_and_padded_by_batch(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "texts.csv").write_text('id,review\n1,None\n2,"bad,\nfilm"\n3,\n4,very very very good film\n')
    take_rows = tokenize_table(tmp_path, missing="drop")
    assert take_rows([0, 1])["input_ids"].tolist() == [[2, 0, 1, 1], [2, 4, 7, 5]]
    assert take_rows([0, 1])["attention_mask"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert take_rows([2])["input_ids"].tolist() == [[2, 6, 6, 6, 3]]
    with pytest.raises(FedgeError, match="row 4, column 'review': the value is empty"):
        tokenize_table(tmp_path)
    with pytest.raises(FedgeError, match="token ids up to 7, but the model takes 0 to 6"):
        tokenize_table(tmp_path, largest_id=6, missing="drop")


def test_job_digest_covers_the_tokenizer_and_devices_get_no_path(tmp_path):
    def make_config():
        return Job.load({"data": {"text": "review", "tokenizer": str(tmp_path)}}).make_client_config(b"")

    with pytest.raises(FedgeError, match="cannot be loaded: No such file"):
        make_config()
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(FedgeError, match=r"not a valid tokenizer\.json"):
        make_config()
    write_tokenizer(tmp_path / "tokenizer.json")
    config = make_config()
    write_tokenizer(tmp_path / "tokenizer.json", ["[UNK]", "other", "[CLS]"])
    assert make_config().compute_digest(b"") != config.compute_digest(b"")
    assert str(tmp_path) not in repr(config)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": "a"}, "needs both data.text"),
        ({"text": "a", "tokenizer": "b", "standardize": True}, "data.text can't be combined with data.stand"),
        ({"file": "a", "window": 3}, "data.file can't be combined with data.window"),
        ({"normalize": "imagenet", "standardize": True}, "data.normalize can't be combined"),
        ({"normalize": {"mean": [0, 0], "std": [1]}}, "one mean and one std"),
        ({"augment": ["gain"]}, "gain in data.augment is for audio"),
        ({"augment": ["flip"], "sample_rate": 8000}, "flip in data.augment is for images"),
        ({"augment": ["rotate"]}, "rotate.*crop, flip"),
        ({"augment": {"colour": 0.1}}, "Did you mean data.augment.color"),
    ],
)
def test_conflicting_keys_are_rejected(keys, message):
    with pytest.raises(FedgeError, match=message):
        load_data_settings(**keys)
