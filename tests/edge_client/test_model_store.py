"""A device's model files after a crash at each write, and after invalid manifests."""

import random

import msgspec
import pytest

from edge_client.protocol.model_files import DirectoryModelFiles, ModelFiles
from edge_client.protocol.model_store import ModelStore
from fedge.model.label import ModelLabel, add_label, parse_label
from fedge.protocol.manifest import compute_manifest_id, decode_manifest, encode_manifest
from fedge.storage import MemoryDisk
from tests.helpers.fault_simulation import Crash, FaultyDisk

FIRST, SECOND = b"11111111", b"22222222"
# Two deployments and a rollback.
MANIFESTS = [{"": FIRST, "v1": FIRST}, {"": SECOND, "v2": SECOND, "v1": FIRST}, {"": FIRST, "v1": FIRST}]
SAME_JOB_MANIFESTS = [{"": model_id, "job": model_id} for model_id in (FIRST, SECOND, FIRST)]


def make_label(model_id):
    return ModelLabel("job", "run", 1, model_id.hex())


def read_model_id(files, name):
    content = bytes(files.read(name))
    assert not content or content == add_label(content[:80], make_label(content[:8]))
    return content[:8]


@pytest.mark.parametrize("manifests", [MANIFESTS, SAME_JOB_MANIFESTS])
def test_rollback_needs_no_download_after_a_crash_at_any_write(manifests):
    for crash_index in range(apply_manifests(manifests, None)):
        apply_manifests(manifests, crash_index)


def apply_manifests(manifests, crash_index):
    """Check the files that `manifests` leave, and return the number of points at which a crash can occur."""
    fault_indices = iter(range(1000))

    def inject_fault():
        if next(fault_indices) == crash_index:
            raise Crash

    disk = FaultyDisk(inject_fault, random.Random(crash_index))
    files = ModelFiles(disk)
    store = None
    for manifest in manifests:
        while not store or store.report != compute_manifest_id(manifest):
            try:
                store = store or ModelStore(disk, files)
                store.apply_manifest(manifest)
                if store.is_missing(manifest[""]):
                    assert manifest is not manifests[-1]
                    store.add_model(10 * manifest[""], make_label(manifest[""]))
            except Crash:
                store = None
                disk.cut_power()
                assert read_model_id(files, "model.onnx") or manifest is manifests[0]
    assert [read_model_id(files, name) for name in ("model.onnx", "model.previous.onnx")] == [FIRST, SECOND]
    assert not files.read("models/v2/model.onnx") and not files.read(files.staging_name)
    return next(fault_indices)


@pytest.mark.parametrize(
    "entries",
    [{"../a": FIRST}, {"a/b": FIRST}, {"/best": FIRST}, {".": FIRST}, {"a": 0}, {"a": bytes(9)}, [], 5],
)
def test_invalid_manifest_is_rejected(entries):
    with pytest.raises(ValueError, match="manifest"):
        decode_manifest(msgspec.msgpack.encode(entries))


def test_manifest_survives_its_encoding():
    for manifest in (*MANIFESTS, {"": b"", "a/best": FIRST}):
        assert list(decode_manifest(encode_manifest(manifest)).items()) == list(manifest.items())


def test_damaged_model_never_passes_as_labeled():
    content = add_label(bytes(50), make_label(FIRST))
    trailer_start = content.index(b'{"checksum"')
    for index in (*range(50), *range(trailer_start, len(content))):
        with pytest.raises(ValueError, match=r"checksum|corrupt"):
            parse_label(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])


def test_other_users_can_read_a_stored_model(tmp_path):
    (tmp_path / "fleet").mkdir()
    (tmp_path / "plain").touch()
    store = ModelStore(MemoryDisk(), DirectoryModelFiles(tmp_path, tmp_path / "fleet"))
    store.apply_manifest({"": FIRST})
    store.add_model(bytes(50), make_label(FIRST))
    assert (tmp_path / "model.onnx").read_bytes() == add_label(bytes(50), make_label(FIRST))
    assert (tmp_path / "model.onnx").stat().st_mode == (tmp_path / "plain").stat().st_mode
