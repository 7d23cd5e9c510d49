"""The blob of frozen weights is lossless, and a device stores a bounded number of bytes of them."""

from types import SimpleNamespace

import numpy as np
import pytest

from edge_client.protocol import frozen_store
from edge_client.protocol.state_store import DeviceStateStore
from fedge.errors import FedgeError
from fedge.model.frozen_weights import FrozenWeights, pack_constants, quantize_rows
from fedge.model.graph import ConstantTensor
from fedge.protocol.chunking import describe_blob
from fedge.storage import MemoryDisk


def pack_arrays(arrays):
    constants = {name: ConstantTensor.from_numpy(array) for name, array in arrays.items()}
    _, index, blob = pack_constants(constants, list(constants))
    return constants, index, blob


def test_every_tensor_is_restored_bit_for_bit():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(300, 1000)).astype(np.float32) * np.logspace(-42, 30, 300, dtype="f")[:, None]
    weights[1] = 0
    rounded = np.multiply(*quantize_rows(weights[50:]))
    almost_rounded = rounded.copy()
    almost_rounded[-1, -1] = -0.0
    constants, index, blob = pack_arrays(
        {
            "float": weights,
            "rounded": rounded,
            "almost rounded": almost_rounded,
            "special": np.resize(np.array([np.nan, np.inf, -0.0], np.float32), (64, 64)),
            "scalar": np.int64(7),
            "empty": np.zeros((0, 3), np.float32),
            "mask": rng.random((3, 5)) > 0.5,
        }
    )
    for name, tensor in FrozenWeights(index, blob).get_tensors().items():
        assert ConstantTensor(tensor.dtype, tensor.shape, tensor.data) == constants[name], name
    assert [name for name, info in index.tensors.items() if info.is_quantized] == ["rounded"]
    assert sum(index.tensors["rounded"].chunk_bytes) < rounded.size


def test_a_damaged_blob_is_rejected():
    _, index, blob = pack_arrays({"weight": np.random.default_rng(0).random(10**5, np.float32)})
    for damaged in (blob[:-1], blob[:999] + bytes([blob[999] ^ 1]) + blob[1000:]):
        with pytest.raises(FedgeError, match="damaged"):
            FrozenWeights(index, damaged).get_tensors()["weight"].to_numpy()


def test_the_least_recently_used_weights_are_deleted(monkeypatch):
    monkeypatch.setattr(frozen_store, "MAX_STORED_BYTES", 250)
    store = SimpleNamespace(disk=MemoryDisk())
    store.read_blob = lambda *arguments: DeviceStateStore.read_blob(store, *arguments)
    first, second, third, oversized = b"1" * 100, b"2" * 100, b"3" * 100, b"4" * 300

    def write_blob(data):
        frozen_store.write_frozen_weights(store, describe_blob(data), data)

    def is_stored(data):
        return frozen_store.read_frozen_weights(store, describe_blob(data)) == data

    write_blob(first)
    write_blob(second)
    assert is_stored(first)
    write_blob(third)
    assert list(map(is_stored, (first, second, third))) == [True, False, True]
    write_blob(oversized)
    assert list(map(is_stored, (first, third, oversized))) == [False, False, True]
