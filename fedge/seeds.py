"""Reproducible seeds: the same job seed, round and device give the same draws on any machine."""

from fedge import _core


def derive_seed(*parts: int | str) -> int:
    """Return a 64-bit seed that depends only on `parts`."""
    return int.from_bytes(_core.compute_digest(repr(parts).encode())[:8])
