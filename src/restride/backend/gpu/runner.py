"""Running a stage through a launcher, which is all that differs between OpenCL and CUDA."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from restride._support.cache import BoundedCache
from restride._support.dtypes import Array
from restride._support.errors import BackendError
from restride.arrays import Device, DeviceView
from restride.backend.gpu.emitter import kernel_source
from restride.backend.gpu.gather import gather_launches
from restride.backend.gpu.launches import Launch, write_launches
from restride.backend.gpu.reduce import reduce_launches
from restride.backend.gpu.scan import scan_launches
from restride.backend.gpu.strip_emitter import strip_source
from restride.backend.gpu.strips import arrays_of, strip_launch
from restride.backend.gpu.variants import SECTOR
from restride.backend.lowering import lower
from restride.plan.boxes import canonical
from restride.plan.model import AccumulateStage, GroupStage, Plan, ReduceStage, ScanStage, Stage, written_buffers

KERNELS_KEPT = 256
_ALIGNMENTS_KEPT = 8

_kernels: BoundedCache[Any] = BoundedCache(KERNELS_KEPT)


class Launcher(Protocol):
    native_half: bool

    def most_buffers(self, device: Any) -> int:
        """How many buffers one kernel may take, beside its table."""

    def compile(self, source: str, device: Any) -> Any:
        """A kernel from the shared source, which lacks only the prelude."""

    def launch(
        self,
        kernel: Any,
        table: DeviceView,
        views: Sequence[DeviceView],
        grid: tuple[int, int],
        dests: Sequence[DeviceView],
    ) -> None:
        """Queue a kernel after all that the views wait for."""


class _Loaded(NamedTuple):
    """A launch with its kernel compiled, and its table on the device."""

    kernel: Any
    table: DeviceView
    buffers: list[int]
    grid: tuple[int, int]


class _Prepared(NamedTuple):
    """`extra` has the further buffer that the launches read, if there is one. Its position is after the plan's."""

    launches: list[_Loaded]
    extra: tuple[DeviceView, ...]


class StageOnDevice:
    """A stage's runner. Its launches are kept for each alignment of the buffers, unless they hold run-time starts."""

    def __init__(self, launcher: Launcher, plan: Plan, stage: Stage) -> None:
        self._launcher, self._plan, self._stage = launcher, plan, stage
        if isinstance(stage, GroupStage):
            self._used = arrays_of(plan, stage)
        else:
            self._used = sorted({access.buffer for box in stage.boxes for access in box.accesses})
        self._table = stage.table if isinstance(stage, AccumulateStage) else None
        self._prepared: BoundedCache[_Prepared] = BoundedCache(_ALIGNMENTS_KEPT)

    def __call__(self, views: tuple[Any, ...], tables: Sequence[Array]) -> None:
        dests = [views[buffer] for buffer in written_buffers(self._stage)]
        alignment = tuple([views[buffer].offset % SECTOR for buffer in self._used])
        prepared = self._prepared.get(alignment)
        if prepared is None:
            starts = None if self._table is None else tables[self._table]
            prepared = self._prepare(dict(zip(self._used, alignment)), starts, dests[0].device)
            if starts is None:
                self._prepared.add(alignment, prepared)
        views += prepared.extra
        for kernel, table, buffers, grid in prepared.launches:
            self._launcher.launch(kernel, table, [views[buffer] for buffer in buffers], grid, dests)

    def _prepare(self, addresses: dict[int, int], starts: Array | None, device: Device) -> _Prepared:
        plan, stage, native_half = self._plan, self._stage, self._launcher.native_half
        for position, address in addresses.items():
            buffer = plan.buffers[position]
            word = min(buffer.dtype.itemsize & -buffer.dtype.itemsize, 8)
            if any(step % word for step in (address, *buffer.strides)):
                raise BackendError(
                    f"a device array of {buffer.dtype} must have an address and strides that are multiples of {word}"
                )
        if isinstance(stage, AccumulateStage):
            launches, extra = gather_launches(plan, stage, starts, native_half)
        elif isinstance(stage, ReduceStage):
            launches, extra = reduce_launches(plan, stage, native_half), np.empty(0)
        elif isinstance(stage, ScanStage):
            launches, extra = scan_launches(plan, stage, native_half), np.empty(0)
        elif isinstance(stage, GroupStage):
            launches, extra = [strip_launch(plan, stage, native_half)], np.empty(0)
        else:
            boxes = [canonical(part) for box in stage.boxes for part in lower(box, native_half=native_half)]
            launches, extra = write_launches(plan, boxes, addresses, self._launcher.most_buffers(device))
        loaded = [self._loaded(launch, device) for launch in launches]
        return _Prepared(loaded, (device.upload(extra),) if extra.size else ())

    def _loaded(self, launch: Launch, device: Device) -> _Loaded:
        key = launch.variants, len(launch.buffers), device.key
        kernel = _kernels.get(key)
        if kernel is None:
            write = strip_source if launch.variants[0].mode == "strip" else kernel_source
            source = write(launch.variants, len(launch.buffers))
            kernel = _kernels.add(key, self._launcher.compile(source, device))
        return _Loaded(kernel, device.upload(launch.table), launch.buffers, (launch.groups, launch.rounds))
