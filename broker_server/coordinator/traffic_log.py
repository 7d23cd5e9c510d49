"""The traffic that belongs to no finished round, such as the delivery of the final model."""

from pathlib import Path

import msgspec

from broker_server.run.output_files import RECOVERY_HINT
from broker_server.run.run import Run
from fedge.errors import FedgeError

TRAFFIC_FILE = "traffic.json"


class Traffic(msgspec.Struct, frozen=True):
    """Byte counts in both directions. This is the format of `TRAFFIC_FILE`."""

    bytes_up: int = msgspec.field(default=0, name="bytes_up")
    bytes_down: int = msgspec.field(default=0, name="bytes_down")
    version: int = msgspec.field(default=1, name="version")

    def add(self, bytes_up: float, bytes_down: float) -> "Traffic":
        """Return these counts, increased by `bytes_up` and `bytes_down`."""
        return Traffic(self.bytes_up + int(bytes_up), self.bytes_down + int(bytes_down))


def record_extra_traffic(run: Run, bytes_up: int, bytes_down: int) -> None:
    """Durably add bytes that no stage has counted, and bring the run's `TRAFFIC_FILE` up to date."""
    if bytes_up or bytes_down:
        traffic = _read_stored_traffic(run).add(bytes_up, bytes_down)
        with run.state_store.transaction():
            run.state_store.set_metadata(traffic=msgspec.json.encode(traffic))
    content = msgspec.json.encode(_get_extra_traffic(run)) + b"\n"
    if run.disk.read(TRAFFIC_FILE) != content:
        run.disk.write(TRAFFIC_FILE, content)


def compute_total_traffic(run: Run) -> Traffic:
    """Return all recorded traffic of `run`, within and outside its finished rounds."""
    traffic = _get_extra_traffic(run)
    for line, _ in run.state_store.read_rounds():
        metrics = msgspec.json.decode(line)
        traffic = traffic.add(metrics["bytes_up"], metrics["bytes_down"])
    return traffic


def read_extra_traffic(run_directory: Path) -> Traffic:
    """Return the counts in `TRAFFIC_FILE`, or zeros if there is none. Raise FedgeError if it is corrupt."""
    path = run_directory / TRAFFIC_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=Traffic)
    except FileNotFoundError:
        return Traffic()
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FedgeError(f"{path} is damaged ({error}). {RECOVERY_HINT}") from None


def _read_stored_traffic(run: Run) -> Traffic:
    return msgspec.json.decode(run.state_store.get_metadata("traffic") or b"{}", type=Traffic)


def _get_extra_traffic(run: Run) -> Traffic:
    """Return the stored counts, plus the committed stages of a round that the run's end has cut short."""
    metrics = run.progress.metrics if run.is_finished else {}
    return _read_stored_traffic(run).add(metrics.get("bytes_up", 0), metrics.get("bytes_down", 0))
