"""A change of the weights while it is encoded, and measurements of the loss that its encoding adds."""

from abc import ABC, abstractmethod
from functools import cached_property, partial

import numpy as np

from edge_client.tasks.update_checks import LossProbe, RoundingMeter, VectorWriter, to_relative_increase
from fedge import _core
from fedge.model.layout import Layout, Vector
from fedge.model.pages import release_free_memory
from fedge.published import Published

# In place, an error is measured on all but this fraction of its length, from which it is then recovered.
_RETAINED_FRACTION = 0.25


class PendingChange(ABC):
    """The trained weights minus the published model. A measurement is a fraction of the device's loss."""

    @abstractmethod
    def get_values(self) -> Vector:
        """Return the change. The vector is valid until the next call of another method."""

    @abstractmethod
    def encode_and_subtract(self, layout: Layout, tolerance: float) -> tuple[bytes, Vector]:
        """Return a payload in the auto codec, and its residual, which `get_values` may overwrite."""

    @abstractmethod
    def measure_payload(self, payload: bytes) -> float:
        """Return the increase of the loss if `payload` replaces the change."""

    @abstractmethod
    def measure_residual(self) -> float:
        """Return `measure_payload` of the last result of `encode_and_subtract`."""

    @abstractmethod
    def measure_drift(self) -> float:
        """Return the increase of the loss from an error as large as the whole change."""


class SeparateChange(PendingChange):
    """A change in its own vector `values`. `write_trained` writes the trained weights."""

    def __init__(self, values: Vector, probe: LossProbe, write_trained: VectorWriter) -> None:
        self._values = values
        self._probe = probe
        self._write_trained = write_trained

    def get_values(self) -> Vector:
        return self._values

    def encode_and_subtract(self, layout: Layout, tolerance: float) -> tuple[bytes, Vector]:
        residual = self._residual
        residual[:] = self._values
        return _core.encode_and_subtract(residual, layout.shapes, layout.buffer_indices, tolerance), residual

    def measure_payload(self, payload: bytes) -> float:
        def write_error(output: Vector) -> None:
            _core.decode_into(payload, output)
            output -= self._values

        return self._meter.measure_relative_increase(write_error)

    def measure_residual(self) -> float:
        return self._meter.measure_relative_increase(partial(np.negative, self._residual))

    def measure_drift(self) -> float:
        return self._meter.measure_relative_increase(partial(np.negative, self._values))

    @cached_property
    def _residual(self) -> Vector:
        return np.empty_like(self._values)

    @cached_property
    def _meter(self) -> RoundingMeter:
        return RoundingMeter(self._probe, self._write_trained)


class InPlaceChange(PendingChange):
    """A change in the trainer's own weight vector, which needs no other vector beside `published`.

    The vector holds the change minus a payload. A measurement turns it into weights and back, which changes
    each value by about two units in the last place of its weight. The first payload precedes that.
    """

    def __init__(self, probe: LossProbe, layout: Layout, published: Published) -> None:
        assert probe.weights_buffer is not None
        self._probe = probe
        self._published = published
        self._vector = probe.weights_buffer
        self._parameter_count = layout.parameters
        self._subtracted_payload = b""

    def get_values(self) -> Vector:
        self._set_subtracted_payload(b"")
        release_free_memory()  # The previous payload or residual has left its parts in the heap.
        return self._vector

    def encode_and_subtract(self, layout: Layout, tolerance: float) -> tuple[bytes, Vector]:
        values = self.get_values()
        payload = _core.encode_and_subtract(values, layout.shapes, layout.buffer_indices, tolerance)
        self._subtracted_payload = payload
        return payload, values

    def measure_payload(self, payload: bytes) -> float:
        self._set_subtracted_payload(payload)
        return self.measure_residual()

    def measure_residual(self) -> float:
        loss, slope = self._measure_slope(1.0)
        _, other_slope = self._measure_slope(_RETAINED_FRACTION)
        return to_relative_increase((slope - other_slope) / (1 - _RETAINED_FRACTION), loss)

    def measure_drift(self) -> float:
        payload = self._subtracted_payload
        increase = self.measure_payload(b"")
        self._set_subtracted_payload(payload)
        return increase

    def _measure_slope(self, fraction: float) -> tuple[float, float]:
        """Return the loss at `fraction` of the vector, and the product of its gradient with the vector."""
        vector = self._vector
        parameters, buffers = np.split(vector, [self._parameter_count])
        saved_buffers = buffers.copy()  # A batch changes them.
        if fraction != 1:
            vector *= fraction
        self._add_payload(1)
        self._published.add_weights(1, vector)
        loss, gradient_blocks = self._probe.compute_gradient_blocks()
        self._published.add_weights(-1, vector)
        self._add_payload(-1)
        if fraction != 1:
            vector *= 1 / fraction
        buffers[:] = saved_buffers
        products = (np.einsum("i,i->", block, parameters[span]) for span, block in gradient_blocks)
        return loss, sum(map(float, products))

    def _set_subtracted_payload(self, payload: bytes) -> None:
        self._add_payload(1)
        self._subtracted_payload = payload
        self._add_payload(-1)

    def _add_payload(self, factor: float) -> None:
        if self._subtracted_payload:
            _core.add_decoded(self._subtracted_payload, factor, self._vector)
