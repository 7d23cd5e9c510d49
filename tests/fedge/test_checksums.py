"""The checksummed encoding of a value whose large fields are not copied."""

import msgspec

from fedge import checksums


def test_parts_hold_the_original_data_and_join_to_the_same_value():
    contents = [b"", b"short", bytes(range(256)) * 300]
    parts = checksums.encode_with_checksum({"data": list(map(checksums.Uncopied, contents)), "last": 1})
    assert any(part is contents[-1] for part in parts)
    decoded = msgspec.msgpack.decode(checksums.verify_checksum(b"".join(parts)))
    assert decoded == {"data": contents, "last": 1}
