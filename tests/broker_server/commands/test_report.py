"""Tests of `fedge report`, whose output is opened in a browser without network access."""

import json

import pytest

from broker_server import simulate
from broker_server.collector.interface import DeviceStatus
from broker_server.commands import report
from broker_server.dashboard import device_table
from broker_server.dashboard.charts import DOWNSAMPLE_BUCKETS, downsample_points
from fedge.errors import FedgeError
from tests.helpers.browser import start_chromium
from tests.helpers.live_fleet import DIGITS_PLAN, make_blobs
from tests.helpers.synthetic_home import SyntheticHome

INJECTION_TEXT = "</script><!--<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with start_chromium() as browser:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        yield browser


def run_simulation(out, learning_rate=0.1):
    """Simulate four rounds on three devices, and write the run to `out`."""
    job = {"rounds": 4, "model": {"source": str(DIGITS_PLAN)}, "training": {"learning_rate": learning_rate}}
    job |= {"round": {"devices": 2}}
    return simulate(job, data=[make_blobs(seed) for seed in range(3)], test=make_blobs(9), out=out)


def test_report_overlays_simulated_and_live_runs(tmp_path, browser):
    run_directories = [tmp_path / "slow/run", tmp_path / "<img src=x>/run", tmp_path / "home/runs/synthetic"]
    results = [run_simulation(run_directories[0], 0.01), run_simulation(run_directories[1])]
    with SyntheticHome(tmp_path / "home", 70) as home:
        home.report_statuses({"pi-1": DeviceStatus("unable", 0, INJECTION_TEXT, 1.0)})
        home.append_rounds(40, devices_per_round=5)
        home.snapshot_writer.update_snapshot(home.server)
    report.write_report(run_directories, tmp_path / "reports/report.html")
    browser.open_page((tmp_path / "reports/report.html").as_uri(), width=360)

    series = browser.get_chart_data()["Accuracy"]
    assert series.keys() == {"slow/run", "<img src=x>/run", "synthetic"}
    for result, label in zip(results, ("slow/run", "<img src=x>/run"), strict=True):
        assert series[label] == [[line["round"], line["accuracy"]] for line in result.metrics]
    assert "training.learning_rate0.010.10.1" in browser.get_text("#summary")
    assert "training.epochs" not in browser.get_text("#summary")

    cells_by_row = "[...document.querySelectorAll('#rows tr')].map(row => [...row.querySelectorAll('i')]"
    grid = browser.evaluate(f"{cells_by_row}.map(cell => cell.className === 'participated'))")
    names = browser.get_texts("#rows th")
    assert grid == [[name in record["devices"] for record in results[0].rounds] for name in names]
    assert len(names) == 3

    browser.evaluate("document.getElementById('run-selector').focus()")
    browser.press_keys("sy")  # This selects the run "synthetic".
    assert browser.get_text("#match-count") == "1 to 50 of 70 devices"
    assert browser.get_text("#first-round") == "11"
    browser.evaluate("document.getElementById('earlier-rounds').click()")
    assert browser.get_text("#first-round") == "1"
    browser.press_keys("/", "onerror")
    assert browser.get_texts(".reason") == [INJECTION_TEXT]
    assert not browser.get_texts("img")
    assert not browser.has_horizontal_overflow()
    assert not browser.take_console_errors()
    assert not browser.evaluate("performance.getEntriesByType('resource').length")


def test_long_run_truncates_grid_but_not_participation_counts(tmp_path, browser, monkeypatch):
    monkeypatch.setattr(device_table, "MAX_REPORT_CELLS", 400)
    with SyntheticHome(tmp_path, 10) as home:
        home.append_rounds(100, devices_per_round=3)
    last_record = {
        "round": 101,
        "devices": {},
        "dropped_out": {"pi-1": INJECTION_TEXT},
        "scores": {"pi-2": {"loss": 1}},
    }
    home.run.disk.append("rounds.jsonl", json.dumps(last_record).encode(), b"\n")
    report.write_report([home.run_directory], tmp_path / "report.html")
    browser.open_page((tmp_path / "report.html").as_uri(), color_scheme="dark")
    assert sum(map(int, browser.get_texts("#rows .participations"))) == 300
    titles = browser.evaluate("[...document.querySelectorAll('#rows i:last-child')].map(cell => cell.title)")
    assert titles[:2] == [f"Round 101: dropped out: {INJECTION_TEXT}", "Round 101: not selected"]
    browser.evaluate("document.getElementById('earlier-rounds').click()")
    assert browser.get_text("#first-round") == "62" and not browser.take_console_errors()


def test_report_of_run_without_finished_rounds(tmp_path, browser):
    with SyntheticHome(tmp_path, 2) as home:
        report.write_report([home.run_directory], tmp_path / "report.html")
    browser.open_page((tmp_path / "report.html").as_uri())
    assert "0 of 10,000 rounds" in browser.get_text("#header") and not browser.take_console_errors()


def test_invalid_arguments_raise_and_write_no_file(tmp_path):
    with SyntheticHome(tmp_path, 2) as home:
        model_path = home.run_directory / "model.safetensors"
    out = tmp_path / "report.html"
    with pytest.raises(FedgeError, match=r"Did you mean .*runs/synthetic\?"):
        report.write_report([tmp_path], out)
    with pytest.raises(FedgeError, match="not an HTML file"):
        report.write_report([home.run_directory], model_path)
    home.run.disk.write("metrics.jsonl", b'{"round": 1}\n')
    with pytest.raises(FedgeError, match="line 1, is damaged"):
        report.write_report([home.run_directory], out)
    assert not out.exists()


def test_downsampling_keeps_endpoints_and_extremes():
    points = [(x, {777: 9.0, 4321: -9.0}.get(x, 1 / x)) for x in range(1, 5001)]
    downsampled = downsample_points(points)
    assert len(downsampled) <= 2 * DOWNSAMPLE_BUCKETS + 2 and downsampled == sorted(downsampled)
    assert {points[0], points[776], points[4320], points[-1]} <= set(downsampled)
