"""Running a stage through a launcher, which is all that differs between OpenCL and CUDA."""

from collections.abc import Sequence
from typing import Any, Protocol

from restride._support.cache import BoundedCache
from restride._support.dtypes import Array
from restride._support.errors import BackendError
from restride.arrays import DeviceView
from restride.backends.gpu.emitter import kernel_source
from restride.backends.gpu.gather import gather_launches
from restride.backends.gpu.launches import Launch, write_launches
from restride.backends.gpu.variants import SECTOR
from restride.backends.lowering import lower
from restride.plan.boxes import canonical
from restride.plan.model import Plan, Stage, WriteStage

KERNELS_KEPT = 256

_kernels: BoundedCache[Any] = BoundedCache(KERNELS_KEPT)


class Launcher(Protocol):
    native_half: bool

    def compile(self, source: str, device: Any) -> Any:
        """A kernel from the shared source, which lacks only the prelude."""

    def launch(
        self, kernel: Any, table: DeviceView, views: Sequence[DeviceView], grid: tuple[int, int], dest: DeviceView
    ) -> None:
        """Queue a kernel after all that the views wait for."""


class StageOnDevice:
    def __init__(self, launcher: Launcher, plan: Plan, stage: Stage) -> None:
        self._launcher, self._plan, self._stage = launcher, plan, stage
        self._used = sorted({access.buffer for box in stage.boxes for access in box.accesses})
        self._prepared: BoundedCache[Any] = BoundedCache(8)

    def __call__(self, views: tuple[Any, ...], tables: Sequence[Array]) -> None:
        dest, table = views[self._stage.buffer], getattr(self._stage, "table", None)
        alignment = tuple([views[buffer].offset % SECTOR for buffer in self._used])
        prepared = self._prepared.get(alignment)
        if prepared is None:
            prepared = self._prepare(
                dict(zip(self._used, alignment)), None if table is None else tables[table], dest.device
            )
            if table is None:
                self._prepared.add(alignment, prepared)
        launches, extras = prepared
        views += extras
        for kernel, records, buffers, grid in launches:
            self._launcher.launch(kernel, records, [views[buffer] for buffer in buffers], grid, dest)

    def _prepare(
        self, addresses: dict[int, int], starts: Array | None, device: Any
    ) -> tuple[list[Any], tuple[Any, ...]]:
        plan, stage, native_half = self._plan, self._stage, self._launcher.native_half
        for position, address in addresses.items():
            buffer = plan.buffers[position]
            word = min(buffer.dtype.itemsize & -buffer.dtype.itemsize, 8)
            if any(step % word for step in (address, *buffer.strides)):
                raise BackendError(
                    f"a device array of {buffer.dtype} must have an address and strides that are multiples of {word}"
                )
        if isinstance(stage, WriteStage):
            boxes = [canonical(part) for box in stage.boxes for part in lower(box, native_half=native_half)]
            launches, extra = write_launches(plan, boxes, addresses)
        else:
            launches, extra = gather_launches(plan, stage, starts, native_half)
        return [self._loaded(launch, device) for launch in launches], (device.upload(extra),) if extra.size else ()

    def _loaded(self, launch: Launch, device: Any) -> tuple[Any, ...]:
        key = launch.variants, len(launch.buffers), device.key
        kernel = _kernels.get(key)
        if kernel is None:
            source = kernel_source(launch.variants, len(launch.buffers))
            kernel = _kernels.add(key, self._launcher.compile(source, device))
        return kernel, device.upload(launch.table), launch.buffers, (launch.groups, launch.rounds)
