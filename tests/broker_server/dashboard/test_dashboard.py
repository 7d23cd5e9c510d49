"""Tests of the dashboard, `fedge status` and /metrics, with real servers and devices."""

import json
import os
import shutil
import socket
import sys
import time

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from selenium.webdriver import Keys

from broker_server import cancel_job, submit_job
from broker_server.collector.interface import DeviceStatus
from broker_server.monitoring import dashboard_launcher
from broker_server.monitoring.dashboard_launcher import DashboardLauncher, DashboardOptions
from broker_server.monitoring.snapshot_writer import SnapshotWriter
from fedge.errors import FedgeError
from fedge.protocol.reasons import ReasonCode
from fedge.version import VERSION
from tests.helpers.browser import parse_dashboard_url, send_request, start_chromium
from tests.helpers.deployment_fleet import DeploymentFleet
from tests.helpers.live_fleet import DIGITS_PLAN, SERVER_COMMAND, make_blobs, wait_until
from tests.helpers.namespaces import create_host_pair
from tests.helpers.synthetic_home import SyntheticHome

ANY_PORT = "127.0.0.1:0"
ACCESS_TOKEN = "0123456789abcdef"
INJECTION_TEXT = "</script><img src=x onerror=alert(1)> \x1b[2J\x9b31m {{7*7}} +/#"
GATE_REASON = ReasonCode.CUSTOM_GATE_CLOSED.description
PAUSED_DEVICE_SCRIPT = f"""
import sys
from edge_client import Device
Device(sys.argv[1], data=sys.argv[3], state=sys.argv[5], gates=[lambda: {INJECTION_TEXT!r}]).run()
"""


@pytest.fixture(scope="module")
def browser():
    with start_chromium() as browser:
        yield browser


def get_states(status):
    return {device["name"]: device["state"] for device in status["devices"]}


def get_device(status, name):
    return next(device for device in status["devices"] if device["name"] == name)


def read_prometheus_samples(url):
    families = text_string_to_metric_families(send_request(url, "metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_dashboard_follows_live_job_through_crash_and_restart(fleet, browser):
    """Each round needs devices a and b. Device b runs one task per start, so the test controls progress."""
    fleet.write_data("test", *make_blobs(9))
    fleet.write_job(rounds=5, round={"devices": 2, "min_devices": 2}, evaluation={"data": "test.npz"})
    server = fleet.start_server("--page", ANY_PORT)
    url = parse_dashboard_url(server.output)
    fleet.invite_devices("a", "b", "gated", "late")
    for seed, name in enumerate(["a", "b", "gated", "copy"]):
        fleet.write_data(name, *make_blobs(seed))
    fleet.start_device("b", exit_arguments=["--once", "--wake-every", "300"]).assert_exit_code()
    paused_process = fleet.start_device("gated", client=[sys.executable, "-c", PAUSED_DEVICE_SCRIPT])

    def fetch_status():
        return json.loads(send_request(url, "status.json").text)

    assert len(psutil.Process(server.pid).children()) == 1  # Only the broker runs before the first request.
    browser.open_page(url)
    fleet.start_device("a")
    browser.wait_for_text("#header", "Round 2 of 5 is training", force_refresh=False)
    browser.wait_for_text("#round", "1 of 2 updates received")
    browser.wait_for_text(".awaited", "b asleep")
    (round_metrics,) = fleet.read_metrics()
    assert f"{round_metrics['accuracy']:.2%}" in browser.get_text("#summary")
    charts = browser.get_chart_data()
    assert charts["Loss"] == {"overall": [[1, round_metrics["loss"]]]}
    weight_count = sum(array.size for array in fleet.read_model().values())
    assert charts["Cumulative traffic"] == {
        "actual": [[1, round_metrics["bytes_up"] + round_metrics["bytes_down"]]],
        "float32": [[1, 2 * 2 * 4 * weight_count]],
    }
    assert sorted(browser.get_texts("#rows tr:has(i.participated) th")) == ["a", "b"]

    # A second device with a's invite is refused. So is a clone of gated with an older boot count.
    wait_until(lambda: get_states(fetch_status())["gated"] == "paused")
    fleet.start_device("copy", invite="a").assert_exit_code(3)
    browser.evaluate("document.getElementById('log').parentElement.open = true")
    browser.wait_for_text("#log", "used up")
    shutil.rmtree(fleet.directory / "copy")
    paused_process.kill()
    paused_process.wait()
    shutil.copytree(fleet.directory / "gated", fleet.directory / "copy")
    restarted_at = time.time()
    fleet.start_device("gated", client=[sys.executable, "-c", PAUSED_DEVICE_SCRIPT])
    wait_until(lambda: get_device(fetch_status(), "gated")["last_contact"] > restarted_at)
    fleet.start_device("copy", invite="gated").assert_exit_code(3)
    browser.wait_for_text("#rows", "cloned")

    # A gate's message stays on the device, which sends only a reason code.
    assert GATE_REASON in browser.get_text("#rows") and "onerror" not in browser.get_text("#rows")
    assert not browser.get_texts("img")
    browser.open_page(url, width=360, color_scheme="dark")
    assert GATE_REASON in browser.get_text("#rows") and not browser.has_horizontal_overflow()
    assert browser.evaluate("performance.getEntriesByType('resource').every(r => r.name.startsWith(origin))")
    assert not browser.take_console_errors()

    samples = read_prometheus_samples(url)
    assert samples["fedge_rounds_total", "job"] == 1
    assert samples["fedge_up_bytes_total", "job"] == round_metrics["bytes_up"]
    assert samples["fedge_accuracy", "job"] == round_metrics["accuracy"]
    assert [samples["fedge_devices", state] for state in ("paused", "asleep", "invited")] == [1, 1, 1]

    table = fleet.run_fedge("status", "--home", "home")
    assert "The server is up" in table and GATE_REASON in table
    assert all(line.isprintable() for line in (table + server.output).split("\n"))

    children = psutil.Process(server.pid).children()
    assert len(children) == 2
    before = fetch_status()
    for process in fleet.processes:
        process.kill()
    wait_until(lambda: all(map(has_exited, children)), 10)
    browser.wait_for_text("#connection-error", "The server has stopped")
    browser.get("about:blank")
    assert all("ERR_" in error for error in browser.take_console_errors())
    down = json.loads(fleet.run_fedge("status", "--home", "home", "--json"))
    assert (down["server"], down["run"]["rounds_done"], get_states(down)["gated"]) == ("down", 1, "paused")

    url = parse_dashboard_url(fleet.start_server("--page", ANY_PORT).output)
    after = wait_until(lambda: (status := fetch_status())["server"] == "up" and status)
    assert get_states(after) == {"a": "offline", "b": "asleep", "gated": "offline", "late": "invited"}
    assert all(word in get_device(after, "gated")["reason"] for word in (GATE_REASON, "cloned"))
    assert get_device(after, "b")["last_contact"] == get_device(before, "b")["last_contact"] < restarted_at


def test_markup_in_device_reason_is_shown_as_text(tmp_path, browser):
    with SyntheticHome(tmp_path, 3, DashboardOptions(ANY_PORT)) as home:
        home.report_statuses({"pi-1": DeviceStatus("paused", 0, INJECTION_TEXT, 1.0)})
        home.snapshot_writer.update_snapshot(home.server)
        wait_until((tmp_path / "snapshot.json").exists)
        browser.open_page(home.snapshot_writer.dashboard_url, width=360)
        browser.wait_for_text("#rows", "</script><img src=x onerror=alert(1)>")
        assert "{{7*7}}" in browser.get_text("#rows")
        assert not browser.get_texts("img")
        assert not browser.has_horizontal_overflow()
        assert not browser.take_console_errors()
        browser.get("about:blank")


def test_dashboard_lists_jobs_runs_and_models(tmp_path, browser):
    def fail_to_load():
        raise ValueError(INJECTION_TEXT)

    fleet = DeploymentFleet(tmp_path, "ab", is_single_job=False)
    fleet.run_job("first")
    fleet.devices["b"].stop()
    fleet.run_job("second", start_from="first", round={"min_devices": 1, "deadline": 5})
    for name, policy in [("open", {"share_errors": True}), ("closed", None)]:
        device = fleet.add_device(name)
        device.start(policy, fail_to_load)
    for name in ("left", "right"):
        fleet.open_run(name, rounds=7, round={"devices": 4, "min_devices": 4})
    fleet.run_for()
    for name in ("waiting", "dropped"):
        submit_job({"name": name, "model": {"source": str(DIGITS_PLAN)}}, fleet.home_path)
    cancel_job("dropped", fleet.home_path)

    with SnapshotWriter(fleet.home_path, DashboardOptions(ANY_PORT)) as writer:
        writer.update_snapshot(fleet.server)
        wait_until((fleet.home_path / "snapshot.json").exists)
        url = writer.dashboard_url
        browser.open_page(url, width=360)
        assert browser.get_texts("#jobs :is(a, b)") == ["left", "right", "waiting"]
        assert browser.get_texts("#past_runs :is(a, b)") == ["dropped", "second", "first"]
        assert browser.get_texts("#past_runs .badge") == ["cancelled", "finished", "finished"]
        assert browser.get_text("h1") == "fedge right"
        assert "Not yet on b" in browser.get_text("#models li:first-child")
        rows = dict(zip(browser.get_texts("#rows th"), browser.get_texts("#rows tr"), strict=True))
        assert all(VERSION in row for row in rows.values())
        assert "second, round 2" in rows["a"] and "first, round 2" in rows["b"]
        assert "data_loader_failed" in rows["closed"] and "onerror" not in rows["closed"]
        assert "</script><img src=x onerror=alert(1)>" in rows["open"] and not browser.get_texts("img")
        assert not browser.has_horizontal_overflow()

        browser.evaluate("document.querySelector('#past_runs li:last-child a').click()")
        browser.wait_for_text("#header", "fedge first")
        browser.wait_for_text("#header", "2 of 2 rounds")  # A refresh keeps the selection.
        assert sorted(browser.get_texts("#rows tr:has(i.participated) th")) == ["a", "b"]
        assert not browser.take_console_errors()
        browser.get("about:blank")
        for name in ("dropped", "../runs/first"):
            assert send_request(url, f"view?run={name}").status_code == 404

        samples = read_prometheus_samples(url)
        assert samples["fedge_rounds_planned", "left"] == samples["fedge_rounds_planned", "right"] == 7
        assert samples["fedge_jobs", "queued"] == samples["fedge_jobs", "cancelled"] == 1
        assert samples["fedge_device_versions", VERSION] == 4
        assert samples["fedge_device_reasons", "data_loader_failed"] == 2
        assert samples["fedge_model_devices_pending", "second", "2", "second"] == 1


def test_large_fleet_is_navigable_by_keyboard(tmp_path, browser):
    with SyntheticHome(tmp_path, 10_000, DashboardOptions(ANY_PORT)) as home:
        home.report_statuses()
        home.append_rounds(2000, devices_per_round=20, epsilon=1.25)
        home.snapshot_writer.update_snapshot(home.server)
        wait_until((tmp_path / "snapshot.json").exists)
        browser.open_page(home.snapshot_writer.dashboard_url)
        assert browser.get_text("#match-count") == "1 to 50 of 10,000 devices"
        assert "ε spent1.25" in browser.get_text("#summary")
        assert all(
            len(series) <= 402 for chart in browser.get_chart_data().values() for series in chart.values()
        )
        assert len(send_request(home.snapshot_writer.dashboard_url, "view").text) < 200_000

        browser.press_keys("/", "PI-999")
        wait_until(lambda: browser.get_text("#match-count") == "11 devices")
        browser.press_keys(Keys.ESCAPE, *[Keys.TAB] * 4)
        assert browser.evaluate("document.activeElement.textContent") == "paused 800"
        browser.press_keys(Keys.ENTER)
        wait_until(lambda: browser.get_text("#match-count") == "1 to 50 of 800 devices")
        assert browser.evaluate("document.activeElement.textContent") == "paused 800"
        browser.evaluate("document.getElementById('next-page').focus()")
        browser.press_keys(Keys.ENTER)
        wait_until(lambda: browser.get_text("#match-count") == "51 to 100 of 800 devices")

        record = json.loads((home.run_directory / "rounds.jsonl").read_text().split("\n")[99])
        (missing,) = record["missing"]
        browser.evaluate("document.querySelector('#filters button').focus()")
        browser.press_keys(Keys.ENTER, "/", missing)
        browser.evaluate("document.getElementById('last-round').select()")
        browser.evaluate("document.getElementById('last-round').focus()")
        browser.press_keys("100", Keys.ENTER)
        wait_until(
            lambda: browser.get_text("#first-round") == "71" and missing in browser.get_texts("#rows th")
        )
        browser.evaluate(f"document.querySelector('[data-key=\"device {missing}\"]').focus()")
        browser.press_keys(Keys.ENTER)
        assert "Round 100: missing: offline" in browser.get_texts(".details li")
        assert not browser.take_console_errors()
        browser.get("about:blank")


def test_dashboard_is_read_only_and_validates_host_header(tmp_path):
    with SyntheticHome(tmp_path, 3, DashboardOptions(ANY_PORT)) as home:
        url = home.snapshot_writer.dashboard_url
        assert "The server is starting" in send_request(url).text
        for path in ("", "view", "status.json", "metrics"):
            # An SSH tunnel changes the port.
            assert send_request(url, path, Host="localhost:8000").status_code == 200
            for host in ("evil.example", "127.0.0.1.evil.example", "evil.example@localhost", "[", ""):
                assert send_request(url, path, Host=host).status_code == 400
            for method in ("POST", "PUT", "DELETE"):
                assert send_request(url, path, method).status_code == 405
        assert send_request(url, "fleet.sqlite").status_code == 404
        for query in ("page=-1", "until=x"):
            assert send_request(url, f"view?{query}").status_code == 400
        assert len(json.loads(send_request(url, "view?page=99&until=99").text)["table"]["rows"]) == 3


def test_browser_signs_in_with_token(tmp_path, monkeypatch, browser):
    monkeypatch.setenv(dashboard_launcher.TOKEN_VARIABLE, ACCESS_TOKEN)
    with SyntheticHome(tmp_path, 3, DashboardOptions(ANY_PORT, ("Fleet.example",))) as home:
        url = home.snapshot_writer.dashboard_url
        assert (
            send_request(url, Host="fleet.example", Authorization=f"Bearer {ACCESS_TOKEN}").status_code == 200
        )
        browser.open_page(url)
        assert "pi-1" not in browser.page_source
        assert all("401" in error for error in browser.take_console_errors())
        browser.evaluate("document.getElementById('token').focus()")
        browser.press_keys(ACCESS_TOKEN, Keys.ENTER)
        wait_until(lambda: browser.get_text("#match-count") == "3 devices")
        assert browser.current_url == url and not browser.take_console_errors()
        browser.get("about:blank")


def test_non_loopback_address_requires_token(fleet):
    fleet.write_job()
    with create_host_pair() as (server_host, client_host):
        serve_command = server_host.build_command(
            *SERVER_COMMAND, "serve", "--home", "home", "--listen", ANY_PORT, "--page", "0.0.0.0:8080"
        )
        assert dashboard_launcher.TOKEN_VARIABLE in fleet.start_process(*serve_command).assert_exit_code(2)
        server = fleet.start_process(
            *serve_command, env=os.environ | {dashboard_launcher.TOKEN_VARIABLE: ACCESS_TOKEN}
        )
        server.wait_for_output("Devices connect to")

        def get_status_code(path, **headers):
            return client_host.call_function(
                lambda: send_request(f"http://{server_host.ip}:8080/", path, **headers)
            ).status_code

        for path in ("", "view", "status.json", "metrics"):
            assert (
                get_status_code(path)
                == get_status_code(f"{path}?token=%C3%A9")
                == get_status_code(path, Authorization="Bearer ")
                == 401
            )
            assert get_status_code(path, Authorization=f"Bearer {ACCESS_TOKEN}") == 200
            assert get_status_code(path, Authorization=f"Bearer {ACCESS_TOKEN}", Host="evil.example") == 400
        assert ACCESS_TOKEN not in server.output + (fleet.directory / "home/snapshot.json").read_text()


def test_only_default_port_falls_back_when_in_use(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        monkeypatch.setattr(dashboard_launcher, "DEFAULT_PORT", port)
        with DashboardLauncher(tmp_path, DashboardOptions()) as launcher:
            assert launcher.url.startswith("http://127.0.0.1:") and f":{port}/" not in launcher.url
        with (
            pytest.raises(FedgeError, match="in use"),
            DashboardLauncher(tmp_path, DashboardOptions(f"127.0.0.1:{port}")),
        ):
            pass


@pytest.mark.parametrize(
    ("options", "token", "message"),
    [
        (DashboardOptions("8080"), "", "HOST:PORT"),
        (DashboardOptions("localhost:99999"), "", "HOST:PORT"),
        (DashboardOptions(ANY_PORT, ("proxy.example",)), "", "needs a token"),
        (DashboardOptions(ANY_PORT), "short", "16 or more"),
    ],
)
def test_invalid_dashboard_options_are_rejected(tmp_path, monkeypatch, options, token, message):
    monkeypatch.setenv(dashboard_launcher.TOKEN_VARIABLE, token)
    with pytest.raises(FedgeError, match=message), DashboardLauncher(tmp_path, options):
        pass
