"""The frozen weights that a device keeps across jobs, in files that are named by their digest."""

from edge_client.protocol.state_store import DeviceStateStore
from fedge.protocol.messages import Blob

MAX_STORED_BYTES = 2**29  # Earlier jobs' weights are deleted beyond this total. The current job's never are.
_FILE_PREFIX = "frozen-"
_USAGE_FILE = "frozen.order"  # The names of the files, most recently used first.


def read_frozen_weights(store: DeviceStateStore, blob: Blob) -> memoryview | None:
    """Return a memory map of `blob`, or None if it is not stored or is damaged."""
    name = _get_file_name(blob)
    if store.read_blob(name, blob) is None:
        return None
    _record_use(store, blob)
    return store.disk.read(name)


def write_frozen_weights(store: DeviceStateStore, blob: Blob, data: bytes) -> memoryview:
    """Store `data`, which is the content of `blob`, and return a memory map of it."""
    name = _get_file_name(blob)
    _record_use(store, blob)
    store.disk.write(name, data, private=True)
    return store.disk.read(name)


def _record_use(store: DeviceStateStore, blob: Blob) -> None:
    """Mark `blob` as the most recently used, and delete the least recently used that exceed the limit."""
    disk = store.disk
    stored_order = bytes(disk.read(_USAGE_FILE)).decode(errors="replace").split()
    order = [_get_file_name(blob)]
    other_names = {name for name in disk.list_files() if name.startswith(_FILE_PREFIX)} - set(order)
    total_bytes = blob.size
    for name in dict.fromkeys([*filter(other_names.__contains__, stored_order), *sorted(other_names)]):
        total_bytes += len(disk.read(name))
        if total_bytes > MAX_STORED_BYTES:
            disk.remove(name)
        else:
            order.append(name)
    if order != stored_order:
        disk.write(_USAGE_FILE, "\n".join(order).encode(), private=True)


def _get_file_name(blob: Blob) -> str:
    return _FILE_PREFIX + blob.digest[:16].hex()
