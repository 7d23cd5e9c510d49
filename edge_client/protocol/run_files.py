"""The files that a device keeps for each run, and their eviction."""

import re
from collections.abc import Sequence

from fedge.protocol.limits import MAX_CLOSED_RUNS
from fedge.storage import Bytes, Content, Disk

RUN_FILE_PREFIX = "run-"  # The run's id in hex, a dot and the name of the file follow.
_RUN_FILE_PATTERN = re.compile(RUN_FILE_PREFIX + r"((?:[0-9a-f]{2})*)\.")
_ORDER_FILE = "runs.order"  # The ids of the stored runs in hex, the most recently open first.


def get_run_file_name(run_id: bytes, name: str) -> str:
    """Return the name, in the device's directory, of the file `name` of the run `run_id`."""
    return f"{RUN_FILE_PREFIX}{run_id.hex()}.{name}"


def list_stored_runs(disk: Disk) -> list[bytes]:
    """Return the ids of the runs that have files on `disk`, the most recently open first."""
    stored_ids = {match[1] for match in map(_RUN_FILE_PATTERN.match, disk.list_files()) if match}
    order = bytes(disk.read(_ORDER_FILE)).decode(errors="replace").split()
    ordered_ids = dict.fromkeys([*filter(stored_ids.__contains__, order), *sorted(stored_ids)])
    return [bytes.fromhex(run_id) for run_id in ordered_ids]


def evict_closed_runs(disk: Disk, open_run_ids: Sequence[bytes]) -> None:
    """Delete the files of all runs except `open_run_ids` and the last `MAX_CLOSED_RUNS` others.

    As many runs with algorithm state are kept too, so that measurements never displace an interrupted run.
    """
    closed_run_ids = [run_id for run_id in list_stored_runs(disk) if run_id not in open_run_ids]
    file_names = set(disk.list_files())
    stateful_ids = [run_id for run_id in closed_run_ids if get_run_file_name(run_id, "memory") in file_names]
    kept_ids = {*closed_run_ids[:MAX_CLOSED_RUNS], *stateful_ids[:MAX_CLOSED_RUNS]}
    for run_id in set(closed_run_ids) - kept_ids:
        run_disk = RunDisk(disk, run_id)
        for name in run_disk.list_files():
            run_disk.remove(name)
    order = [*open_run_ids, *filter(kept_ids.__contains__, closed_run_ids)]
    content = "\n".join(run_id.hex() for run_id in order).encode()
    if len(order) > 1 and disk.read(_ORDER_FILE) != content:
        disk.write(_ORDER_FILE, content, private=True)


class RunDisk:
    """A `Disk` with the files of the run `run_id` on `disk`."""

    __slots__ = ("_disk", "_prefix")

    def __init__(self, disk: Disk, run_id: bytes) -> None:
        self._disk = disk
        self._prefix = get_run_file_name(run_id, "")

    def read(self, name: str) -> memoryview:
        return self._disk.read(self._prefix + name)

    def write(self, name: str, data: Content, private: bool = False) -> None:
        self._disk.write(self._prefix + name, data, private)

    def append(self, name: str, *parts: Bytes) -> None:
        self._disk.append(self._prefix + name, *parts)

    def sync(self, name: str) -> None:
        self._disk.sync(self._prefix + name)

    def truncate(self, name: str, size: int) -> None:
        self._disk.truncate(self._prefix + name, size)

    def remove(self, name: str) -> None:
        self._disk.remove(self._prefix + name)

    def list_files(self) -> list[str]:
        prefix = self._prefix
        return [name.removeprefix(prefix) for name in self._disk.list_files() if name.startswith(prefix)]
