"""The residual: the part of a device's training that compression has not sent yet.

The device adds it to the published model before it trains again. It is stored among the algorithm's arrays,
so it is committed only with an accepted update. Losing it costs some progress, and nothing else.
"""

from itertools import count, takewhile
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from fedge import _core, codecs
from fedge.algorithms.fedavg import StateArrays
from fedge.model.layout import Vector
from fedge.model.pages import discard_pages

# One payload for the whole residual, or one for each `_BLOCK_SIZE` values. It is empty if there is none.
ResidualBlocks: TypeAlias = list[NDArray[np.uint8]]

_RESIDUAL_KEY = "@residual"
_BLOCK_SIZE = 2**20  # This is part of the stored format.


def pop_residual_blocks(state: StateArrays, key: str = _RESIDUAL_KEY) -> ResidualBlocks:
    """Remove the residual from `state`, and return it without decoding it."""
    keys = (_get_block_key(key, index) for index in count())
    return [state.pop(block_key) for block_key in takewhile(state.__contains__, keys)]


def add_residual(blocks: ResidualBlocks, factor: float, sums: Vector) -> None:
    """Add `factor` times the residual in `blocks` to `sums`."""
    for index, block in enumerate(blocks):
        stop = (index + 1) * _BLOCK_SIZE if index + 1 < len(blocks) else None
        _core.add_decoded(block.data, factor, sums[index * _BLOCK_SIZE : stop])


def take_residual(state: StateArrays, key: str = _RESIDUAL_KEY) -> Vector | None:
    """Remove the residual from `state` and return it, or return None if there is none."""
    parts = [cast(Vector, codecs.decode(block.data)) for block in pop_residual_blocks(state, key)]
    return np.concatenate(parts) if len(parts) > 1 else next(iter(parts), None)


def store_residual(state: StateArrays, residual: Vector, seed: int, key: str = _RESIDUAL_KEY) -> None:
    """Put `residual` in `state`, rounded to eight bits with `seed`, which quarters the writes to flash."""
    state[key] = np.frombuffer(codecs.encode(residual, "int8", seed), np.uint8)


def move_residual(state: StateArrays, residual: Vector, seed: int) -> None:
    """Like `store_residual`, but free each block of `residual` once it is stored."""
    for index, start in enumerate(range(0, residual.size, _BLOCK_SIZE)):
        block = residual[start : start + _BLOCK_SIZE]
        store_residual(state, block, seed ^ index, _get_block_key(_RESIDUAL_KEY, index))
        discard_pages(block)


def _get_block_key(key: str, index: int) -> str:
    return f"{key} {index}" if index else key
