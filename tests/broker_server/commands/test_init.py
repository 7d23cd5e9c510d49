"""From a raw table through `fedge init --data` to predictions by column name."""

import argparse
import tomllib

import numpy as np
import pandas
import pytest
from torch import nn

from broker_server import simulate
from broker_server.commands import init
from edge_client import DeployedModel
from fedge.data import Source
from fedge.errors import FedgeError
from fedge.job import Job
from tests.helpers.simulations import run_export


def create_loans(row_count=240):
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame(
        {
            "row": np.arange(row_count),
            "customer_id": rng.integers(10**6, size=row_count),
            'home "type"\x7f': rng.choice(["rent", "rent", "Rent ", "own", "größer"], row_count),
            "income": rng.normal(30_000, 5000, row_count).round(),
            "x": rng.choice(["yes", "no"], row_count),
            "signed": pandas.date_range("2024-01-01", periods=row_count).astype(str),
        }
    )
    frame["status"] = np.where(frame["income"] + 9000 * (frame["x"] == "yes") > 34_000, "good", "bad")
    frame.loc[::30, "income"] = None
    return frame


def run_init(directory, data, label):
    init.run_command(argparse.Namespace(directory=directory, data=data, label=label))
    return tomllib.loads((directory / "job.toml").read_text())


def test_job_for_a_table_learns_and_predicts_by_column_name(tmp_path, capsys):
    frame = create_loans()
    frame.to_csv(tmp_path / "loans.csv", index=False, sep=";", decimal=",")
    data = run_init(tmp_path, tmp_path / "loans.csv", "status")["data"]
    assert data["features"] == list(frame.columns[2:5])
    assert data["categories"] == {frame.columns[2]: ["größer", "own", "rent"], "x": ["no", "yes"]}
    assert capsys.readouterr().out.count("Omitted the column") == 3
    job_path = tmp_path / "job.toml"
    overrides = ["rounds=3", "training.epochs=10"]
    simulate(job_path, data=tmp_path / "loans.csv", devices=2, overrides=overrides, out=tmp_path / "run")
    run_export(tmp_path / "run", "--out", tmp_path / "model.onnx")

    model = DeployedModel(tmp_path)
    logits = model.predict_table(frame)
    assert np.mean(np.take(model.classes, logits.argmax(1)) == frame["status"]) > 0.9
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    np.testing.assert_allclose(model.predict_table(records), logits, atol=1e-5)
    np.testing.assert_allclose(model.predict_table(records[0]), logits[:1], atol=1e-5)
    with pytest.raises(FedgeError, match="no column 'income'"):
        model.predict_table(frame.drop(columns="income"))
    with pytest.raises(FedgeError, match="'income' must hold numbers"):
        model.predict_table(records[0] | {"income": "high"})


@pytest.mark.parametrize(
    ("labels", "classes"), [([3, 1, None], [1, 3]), ([0.5, 2], None), (range(11), None), ([True, False], 2)]
)
def test_label_gives_classes_or_a_regression(tmp_path, labels, classes):
    frame = create_loans(44).assign(status=np.resize(np.array(labels, object), 44))
    frame.to_parquet(tmp_path / "loans.parquet")
    data = run_init(tmp_path, tmp_path / "loans.parquet", "status")["data"]
    assert data.get("classes") == (["False", "True"] if classes == 2 else classes)
    assert data.get("standardize_labels", False) == (classes is None)
    assert len(Source(tmp_path / "loans.parquet", Job.load(tmp_path / "job.toml").data).read()) >= 30


@pytest.mark.parametrize(("label", "message"), [("state", "Did you mean"), ("signed", "too many distinct")])
def test_unusable_label_writes_nothing(tmp_path, label, message):
    create_loans().rename(columns={"status": "states"}).to_csv(tmp_path / "loans.csv")
    with pytest.raises(FedgeError, match=message):
        run_init(tmp_path / "job", tmp_path / "loans.csv", label)
    assert not (tmp_path / "job").exists()


def test_forecast_from_the_last_rows_equals_that_from_the_readers_window(tmp_path):
    times = pandas.date_range("2024-03-29", periods=90, freq="h", tz="Europe/Berlin")
    frame = pandas.DataFrame({"time": times, "kw": np.arange(90.0) % 7, "mode": np.resize(["a", "b"], 90)})
    frame.to_csv(tmp_path / "log.csv", index=False)
    data = {"features": ["mode", "kw"], "categories": {"mode": ["a", "b"]}, "label": "kw", "stride": 1}
    data |= {"timestamp": "time", "calendar": ["weekday", "hour"], "window": 5, "horizon": 2}
    job = {"rounds": 1, "model": {"loss": "mse"}, "data": data, "training": {"learning_rate": 0.001}}
    module = nn.Sequential(nn.Flatten(), nn.Linear(8 * 5, 2))
    weights = simulate(job, model=module, data=[tmp_path / "log.csv"], out=tmp_path / "runs/load").model
    run_export("load", "--home", tmp_path, "--out", tmp_path / "model.onnx")
    window = Source(tmp_path / "log.csv", Job.load(job).data).read().x[-1]
    expected = weights["1.weight"] @ window.ravel() + weights["1.bias"]

    model = DeployedModel(tmp_path)
    past = frame[:-2]
    for local_times in past["time"], past["time"].astype(str), past["time"].dt.tz_localize(None):
        np.testing.assert_allclose(model.predict_table(past, local_times), [expected], atol=1e-5)
    with pytest.raises(FedgeError, match="local time"):
        model.predict_table(past)
    with pytest.raises(FedgeError, match="window of 5 rows, but the table has 4"):
        model.predict_table(past[:4], times[:4])


def test_text_identifier_is_omitted_as_one(tmp_path, capsys):
    frame = create_loans()
    frame.assign(customer_id=frame["customer_id"].map("c-{}".format)).to_csv(tmp_path / "a.csv", index=False)
    run_init(tmp_path, tmp_path / "a.csv", "status")
    assert "'customer_id': it is an identifier." in capsys.readouterr().out


@pytest.mark.parametrize(("row_count", "expected_epochs"), [(240, 5), (12_000, 2), (25_000, 1)])
def test_smaller_table_gets_more_epochs(tmp_path, row_count, expected_epochs):
    create_loans(row_count)[["income", "status"]].to_csv(tmp_path / "loans.csv", index=False)
    assert run_init(tmp_path, tmp_path / "loans.csv", "status")["training"]["epochs"] == expected_epochs
