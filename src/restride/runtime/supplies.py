"""The buffers that a plan reads beside its sources: constants, counting integers, tables and fetched regions."""

from collections.abc import Sequence

import numpy as np

from restride._support.dtypes import Array
from restride._support.errors import BackendError
from restride.arrays import Device, DeviceView, Stored, View
from restride.plan.model import Buffer, Plan

_LONGEST_IOTA_KEPT = 1 << 16


class Supplies:
    """`settled` has an entry for each buffer after the sources and outputs: its value, if that never changes."""

    def __init__(self, plan: Plan) -> None:
        self._buffers = [buffer for buffer in plan.buffers if buffer.role not in ("source", "output")]
        self.settled = [_settled(buffer) for buffer in self._buffers]
        self._changing = [
            position
            for position, (buffer, value) in enumerate(zip(self._buffers, self.settled))
            if buffer.role in ("region", "table", "iota") and value is None
        ]
        self._uploads: dict[int, DeviceView] = {}

    def on_host(self, sources: Sequence[View], tables: Sequence[Array]) -> list[Array | None]:
        """The buffers for one run, with None for those that its stages write."""
        values = self.settled.copy()
        for position in self._changing:
            buffer = self._buffers[position]
            if buffer.role == "region":
                values[position] = _fetched(sources[buffer.origin], buffer)
            else:
                values[position] = tables[buffer.origin] if buffer.role == "table" else _iota(buffer)
        return values

    def on_device(
        self, sources: Sequence[View], tables: Sequence[Array], device: Device, fixed: int | None
    ) -> list[View | None]:
        """The same on a device, which keeps what never changes, as the sources from position `fixed` on do not."""
        views: list[View | None] = [*self.on_host(sources, tables)]
        for position, (buffer, value) in enumerate(zip(self._buffers, views)):
            if isinstance(value, np.ndarray) and value.size:
                views[position] = uploaded = self._uploads.get(position) or device.upload(value)
                is_fixed = buffer.role == "region" and fixed is not None and buffer.origin >= fixed
                if is_fixed or buffer.role in ("constant", "iota"):
                    self._uploads[position] = uploaded
        return views


def _settled(buffer: Buffer) -> Array | None:
    return _iota(buffer) if buffer.role == "iota" and buffer.shape[0] <= _LONGEST_IOTA_KEPT else buffer.value


def _iota(buffer: Buffer) -> Array:
    return np.arange(buffer.shape[0], dtype=buffer.dtype)


def _fetched(source: View, buffer: Buffer) -> Array:
    values = (source if isinstance(source, Stored) else Stored(source, source.shape, source.dtype)).read(buffer.region)
    if values.shape != buffer.shape:
        raise BackendError(f"slicing a source by {buffer.region} gave shape {values.shape}, not {buffer.shape}")
    return values
