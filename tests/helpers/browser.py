"""Clients for the dashboard: a headless Chromium that can reach only loopback, and a plain HTTP client."""

import http.client
import re
import shutil
import time
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from selenium import webdriver

from tests.helpers.live_fleet import wait_until

REFRESH_SCRIPT = "document.dispatchEvent(new Event('visibilitychange'))"
_CHROMIUM_FLAGS = [
    "--headless",
    "--no-sandbox",  # Chromium needs this to run as root.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-default-apps",
    "--disable-domain-reliability",
    "--disable-extensions",
    "--disable-sync",
    "--no-first-run",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser(webdriver.Chrome):
    """A Chromium driver with helpers that inspect the dashboard."""

    def open_page(self, url, width=1280, color_scheme="light"):
        """Load `url` in a viewport that is `width` pixels wide and prefers `color_scheme`."""
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": color_scheme}]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.get(url)

    def evaluate(self, expression, *arguments):
        """Return the value of the JavaScript `expression`, which can refer to `arguments`."""
        return self.execute_script(f"return {expression}", *arguments)

    def get_texts(self, selector):
        """Return the text of each element that matches `selector`."""
        return self.evaluate("[...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector)

    def get_text(self, selector):
        """Return the text of all elements that match `selector`, with whitespace collapsed."""
        return " ".join(" ".join(self.get_texts(selector)).split())

    def wait_for_text(self, selector, text, force_refresh=True):
        """Wait until `selector` contains `text`. `force_refresh` bypasses the dashboard's refresh timer."""

        def is_text_shown():
            if force_refresh:
                self.evaluate(REFRESH_SCRIPT)
            time.sleep(0.3)
            return text in self.get_text(selector)

        wait_until(is_text_shown)

    def press_keys(self, *keys):
        """Send `keys` to the focused element."""
        webdriver.ActionChains(self, duration=0).send_keys(*keys).perform()

    def get_chart_data(self):
        """Return the points that Chart.js holds, by chart title and series label."""
        series = "Object.fromEntries(c.data.datasets.map(d => [d.label, d.data.map(p => [p.x, p.y])]))"
        title = "c.canvas.closest('figure').firstChild.textContent"
        return dict(self.evaluate(f"Object.values(Chart.instances).map(c => [{title}, {series}])"))

    def has_horizontal_overflow(self):
        """Return whether the page is wider than the viewport."""
        return self.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")

    def take_console_errors(self):
        """Return the console errors and warnings since the last call."""
        entries = self.get_log("browser")
        return [entry["message"] for entry in entries if entry["level"] in ("SEVERE", "WARNING")]


@contextmanager
def start_chromium():
    """Yield a `Browser`, or skip the test if Chromium or its driver is not installed."""
    chromium_path = shutil.which("chromium")
    driver_path = shutil.which("chromedriver")
    if not (chromium_path and driver_path):
        pytest.skip("this needs: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium_path
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in _CHROMIUM_FLAGS:
        options.add_argument(flag)
    with pytest.MonkeyPatch.context() as patch:
        # Selenium Manager does not run when the driver path is given. These keep it offline if it does.
        for name in ("SE_OFFLINE", "SE_AVOID_STATS", "SE_AVOID_BROWSER_DOWNLOAD"):
            patch.setenv(name, "true")
        patch.setenv("no_proxy", "localhost,127.0.0.1")
        with Browser(options, webdriver.ChromeService(driver_path)) as browser:
            yield browser


class HttpResponse(NamedTuple):
    """The result of `send_request`."""

    status_code: int
    text: str
    headers: http.client.HTTPMessage


def send_request(base_url, path="", method="GET", **headers):
    """Send one HTTP request for `path` to the host of `base_url`, and return its `HttpResponse`."""
    with closing(http.client.HTTPConnection(urlsplit(base_url).netloc, timeout=60)) as connection:
        connection.request(method, f"/{path}", headers=headers)
        response = connection.getresponse()
        return HttpResponse(response.status, response.read().decode(), response.headers)


def parse_dashboard_url(server_output):
    """Return the dashboard URL that appears in `server_output`."""
    return re.search(r"Watch the run at (\S+)", server_output)[1]
