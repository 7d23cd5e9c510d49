"""Damages the content of a stored file, as a failing SD card does."""

DAMAGE_METHODS = ("truncate", "zero", "flip")


def damage_content(content, method, rng):
    """Return `content` truncated, zeroed, or with one bit of a nonzero byte flipped."""
    if method == "truncate":
        return content[: rng.randrange(len(content))]
    if method == "zero":
        return bytes(len(content))
    offset = rng.choice([index for index, byte in enumerate(content) if byte] or [0])
    return content[:offset] + bytes([content[offset] ^ 1 << rng.randrange(8)]) + content[offset + 1 :]
