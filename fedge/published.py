"""The model that devices download, which tracks the server's model through compressed, exact deltas.

    server = Published.first(model, sizes, exact)
    device = Published.load(server.snapshot(), sizes)
    server, delta = server.toward(trained)
    device = device.apply(delta)

A delta that is corrupted, or that starts from another version, raises ValueError.
"""

from fedge._core import Published, combine

__all__ = ["Published", "combine"]
