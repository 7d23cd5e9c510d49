"""Fixtures that all tests share."""

import gc
import logging
import os

import pytest

from fedge import aggregate
from tests.helpers.brokers import Mosquitto
from tests.helpers.live_fleet import LiveFleet

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import onnxruntime directly.
os.environ["FEDGE_COMPILE_CACHE"] = ""  # No test may depend on an earlier run.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"


def pytest_configure(config):
    """Give parallel workers one BLAS thread each, since the idle threads of many processes spin."""
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Use more workers than cores, because many tests wait for other processes."""
    return os.cpu_count() + 1


@pytest.fixture(params=aggregate.simd_levels())
def simd_level(request):
    """Run the test at each SIMD level that this processor supports."""
    aggregate.set_simd_level(request.param)
    yield
    aggregate.set_simd_level(aggregate.simd_levels()[0])


def pytest_collection_modifyitems(items):
    """Start each worker's contiguous share with tests of live fleets, so that no long test runs last."""
    worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    live_items = []
    other_items = []
    for item in items:
        is_live = hasattr(item.module, "LiveFleet") or {"fleet", "any_fleet"} & set(item.fixturenames)
        (live_items if is_live else other_items).append(item)
    items.clear()
    share_size = len(other_items) // worker_count + 1
    for index in range(worker_count):
        items += live_items[index::worker_count] + other_items[index * share_size : (index + 1) * share_size]


def pytest_collection_finish():
    """Exempt the imported modules from garbage collection, each pass over which takes half a second."""
    gc.freeze()


def pytest_unconfigure():
    """Let the interpreter free those modules at exit, or some extensions report leaks."""
    gc.unfreeze()


@pytest.fixture
def fleet(tmp_path):
    """Yield a `LiveFleet` that uses the embedded broker."""
    with LiveFleet(tmp_path) as fleet:
        yield fleet


@pytest.fixture(params=["embedded", "mosquitto"])
def any_fleet(request, tmp_path):
    """Yield a `LiveFleet` on each broker: the embedded one, and an external Mosquitto."""
    if request.param == "embedded":
        yield request.getfixturevalue("fleet")
    else:
        with Mosquitto(tmp_path) as broker, LiveFleet(tmp_path, ("--broker", broker.url)) as fleet:
            yield fleet


@pytest.fixture(autouse=True)
def reset_log_levels():
    """Undo any `configure_logging` by a command that an earlier test or a fixture ran in this process."""
    for name in ("fedge", "fedge.data", "edge_client", "broker_server"):
        logging.getLogger(name).setLevel(logging.NOTSET)
