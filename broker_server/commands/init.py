"""`fedge init`: create a job and a model, for a table or with a sample dataset."""

import argparse
import json
import logging
import math
import os
import shlex
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedge.data.schema_inference import InferredSchema, infer_schema
from fedge.errors import FedgeError

MAX_VALUE_WIDTH = 100
# One epoch of a small table has too few steps, so a round visits this many examples in all, if it can.
EXAMPLES_PER_ROUND = 20_000
MAX_EPOCHS = 5

SAMPLE_JOB = """\
name = "sample"
rounds = 20
seed = 0

[model]
source = "model.py:build"   # a function that returns a torch.nn.Module
input_shape = [8]           # the shape of one example
loss = "cross_entropy"

[training]
epochs = 1
batch_size = 32
learning_rate = 0.1

[round]
fraction = 1.0              # the fraction of the fleet per round; or set devices = 10
# deadline = 60             # in seconds; by default it follows the devices' speed

[algorithm]
name = "fedavg"

[evaluation]
data = "test.npz"
"""

TABLE_JOB = """\
rounds = 20

[model]
source = "model.py:build"   # a function that returns a torch.nn.Module
input_shape = [{input_size}]   # a category takes a slot for each of its values, and one for any other
loss = "{loss}"

[data]
{data}
missing = "mean"            # or "drop" the row, or raise an "error"
standardize = true
{categories}
[training]
epochs = {epoch_count}
batch_size = 32
learning_rate = {learning_rate}

[evaluation]
holdout = 0.2
metrics = ["{metric}"]
"""

MODEL = '''\
from torch import nn


def build() -> nn.Module:
    """Return an MLP that maps {input_size} inputs to {meaning}."""
    return nn.Sequential(nn.Linear({input_size}, 32), nn.ReLU(), nn.Linear(32, {output_size}))
'''

NEXT_STEPS = """\
Wrote a job, a model and synthetic data for three devices. Run a simulation:

  cd {directory}
  fedge simulate job.toml --data data

Or run the devices as separate processes:

  fedge invite a b c
  for name in a b c; do
    fedge-client $name.invite --data data/$name.npz --state state/$name --exit-when-done --quiet &
  done
  fedge serve job.toml"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge init` to `parser`."""
    parser.add_argument(
        "directory", type=Path, nargs="?", default=".", metavar="DIR", help="output directory (default: .)"
    )
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="write the job for this table, or directory of tables"
    )
    parser.add_argument("--label", metavar="COLUMN", help="with --data: the column to predict")


def run_command(args: argparse.Namespace) -> None:
    """Write a job and a model to `args.directory`. Raise `FedgeError` if any of the files exists."""
    if bool(args.data) != bool(args.label):
        raise FedgeError("--data and --label need each other, as in --data loans.csv --label status.")
    if args.data:
        _write_table_job(args.directory, args.data, args.label)
    else:
        _write_sample_job(args.directory)


def _check_files_are_new(directory: Path, names: Iterable[str] = ()) -> None:
    for name in ("job.toml", "model.py", *names):
        if (directory / name).exists():
            raise FedgeError(f"{directory / name} exists already. Choose another directory.")


def _format_model(input_size: int, class_count: int) -> str:
    meaning = f"the logits of {class_count} classes" if class_count else "the standardized label"
    return MODEL.format(input_size=input_size, output_size=class_count or 1, meaning=meaning)


def _format_value(value: object) -> str:
    """Return a string, or a tuple of strings or integers, as TOML. A long tuple has a line for each item."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > MAX_VALUE_WIDTH:
        text = json.dumps(value, ensure_ascii=False, indent=4)
    return text.replace("\x7f", "\\u007f")  # Only TOML requires this escape.


def _format_table_job(schema: InferredSchema) -> str:
    settings = schema.settings
    lines = [f"features = {_format_value(settings.features)}", f"label = {_format_value(settings.label)}"]
    lines.append(
        f"classes = {_format_value(settings.classes)}" if settings.classes else "standardize_labels = true"
    )
    categories = "".join(
        f"{_format_value(name)} = {_format_value(values)}\n" for name, values in settings.categories.items()
    )
    return TABLE_JOB.format(
        input_size=schema.input_size,
        loss="cross_entropy" if settings.classes else "huber",
        data="\n".join(lines),
        categories=categories and f"\n[data.categories]\n{categories}",
        epoch_count=min(MAX_EPOCHS, math.ceil(EXAMPLES_PER_ROUND / schema.row_count)),
        learning_rate=0.1 if settings.classes else 0.03,
        metric="f1" if settings.classes else "mae",
    )


def _write_table_job(directory: Path, data_path: Path, label: str) -> None:
    _check_files_are_new(directory)
    data_logger = logging.getLogger("fedge.data")
    previous_level = data_logger.level
    data_logger.setLevel(logging.ERROR)  # Each trial read would repeat the warnings about skipped rows.
    try:
        schema = infer_schema(data_path, label)
    finally:
        data_logger.setLevel(previous_level)
    settings = schema.settings
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "job.toml").write_text(_format_table_job(schema), "utf-8")
    (directory / "model.py").write_text(_format_model(schema.input_size, len(settings.classes)))
    for name, reason in schema.omitted_columns.items():
        print(f"Omitted the column {name!r}: {reason.removesuffix('.')}.")
    task = f"one of {len(settings.classes)} classes" if settings.classes else "a number"
    relative_path = os.path.relpath(data_path.expanduser().resolve(), directory.resolve())
    split_option = "" if data_path.expanduser().is_dir() else " --devices 4"
    print(
        f"Wrote a job and a model that predict {label!r}, {task}, from {len(settings.features)} of the "
        "other columns. "
        "Check data.features, and run a simulation:\n\n"
        f"  cd {shlex.quote(str(directory))}\n"
        f"  fedge simulate job.toml --data {shlex.quote(relative_path)}{split_option} --baselines"
    )


def _write_sample_job(directory: Path) -> None:
    # The test set is balanced, and each device mostly has examples of one class.
    class_probabilities = {"test.npz": np.full(3, 1 / 3)}
    for index, device in enumerate("abc"):
        class_probabilities[f"data/{device}.npz"] = np.roll([0.6, 0.2, 0.2], index)
    _check_files_are_new(directory, class_probabilities)
    (directory / "data").mkdir(parents=True, exist_ok=True)
    (directory / "job.toml").write_text(SAMPLE_JOB)
    (directory / "model.py").write_text(_format_model(input_size=8, class_count=3))
    rng = np.random.default_rng(0)
    class_centers = rng.normal(size=(3, 8))
    for name, probabilities in class_probabilities.items():
        y = rng.choice(3, 300, p=probabilities)
        x = class_centers[y] + rng.normal(size=(300, 8))
        np.savez(directory / name, x=x.astype(np.float32), y=y)
    print(NEXT_STEPS.format(directory=shlex.quote(str(directory))))
