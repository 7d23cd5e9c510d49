"""The bounded types of the messages' fields, and the conversion of values to them."""

from typing import Annotated, TypeAlias

from msgspec import Meta

from fedge.protocol.limits import MAX_BLOB_BYTES, MAX_DEVICE_RUNS, SHORT_DIGEST_BYTES, WINDOW_CHUNKS

Digest: TypeAlias = Annotated[bytes, Meta(max_length=32)]
# The prefix of a digest. It names content between two authenticated peers, and is never signed or pinned.
ShortDigest: TypeAlias = Annotated[bytes, Meta(max_length=SHORT_DIGEST_BYTES)]
RunIds: TypeAlias = Annotated[tuple[Digest, ...], Meta(max_length=MAX_DEVICE_RUNS)]
Key: TypeAlias = Annotated[bytes, Meta(min_length=32, max_length=32)]
Unsigned: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
BlobSize: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_BLOB_BYTES)]
ByteRange: TypeAlias = tuple[Unsigned, Unsigned]  # The offset of its first byte, and the one after its last.
ByteRanges: TypeAlias = Annotated[list[ByteRange], Meta(max_length=WINDOW_CHUNKS)]
ShortText: TypeAlias = Annotated[str, Meta(max_length=500)]
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=86_400)]


def sanitize_text(text: object) -> str:
    """Return `text` as one printable line of at most 500 characters, which is safe for a terminal."""
    line = str(text)[:500]
    if line.isprintable():
        return line
    return "".join(character if character.isprintable() else " " for character in line)


def shorten_digest(digest: bytes) -> bytes:
    """Return the `ShortDigest` of `digest`, which may be short already."""
    return digest[:SHORT_DIGEST_BYTES]


def compact_number(value: float) -> float:
    """Return `value` as an int if it is a small whole number, which takes 1 to 5 bytes to encode, not 9."""
    return int(value) if abs(value) < 2**31 and value == int(value) else value
