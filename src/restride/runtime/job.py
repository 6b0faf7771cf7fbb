"""A bound graph planned for one set of layouts and settings, with the run-time starts that it needs."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.cache import BoundedCache
from restride._support.dtypes import INT64, Array, DType, is_number
from restride._support.errors import RefusalError
from restride._support.layout import is_dense
from restride.arrays import NUMPY, Device, DeviceView, Stored, View, adapter
from restride.graph import Node, Reduce, Reshape, Source, cast, unknowns
from restride.plan.aliasing import Alias
from restride.plan.bound import shape_of
from restride.plan.halos import machines
from restride.plan.model import Plan, Strides, WriteStage
from restride.plan.planner import Planned, Setting, make_plan
from restride.plan.tables import Starts, checked_starts
from restride.runtime.executable import Executable, Signature
from restride.runtime.settings import Settings, thread_count

_COMPILED_FROM_ELEMENTS = 1 << 16
# What planning one window by itself costs, in bytes copied in memory and in bytes fetched from storage.
_WINDOW_COST = {"temporary": 1 << 20, "region": 1 << 14}


class Shaped(NamedTuple):
    """Stands in for an array of which only the shape is known."""

    shape: tuple[int, ...]
    dtype: DType


class Bound(NamedTuple):
    """A graph with every extent known. `sources` correspond to the segment's."""

    outputs: Sequence[Node]
    sources: list[Source]

    @property
    def results(self) -> list[Signature]:
        return [(shape_of(output), output.dtype) for output in self.outputs]


class Layout(NamedTuple):
    """A source's strides are None where kernels cannot address it, and an output's where it is dense."""

    sources: tuple[Strides | None, ...]
    outputs: tuple[Strides | None, ...]
    aliases: tuple[Alias, ...] = ()


class Job:
    """`fixed` has the values of those sources that never change."""

    def __init__(
        self,
        bound: Bound,
        layout: Layout,
        settings: Settings,
        device: Device | None,
        fixed: Mapping[Node, Array] | None = None,
    ) -> None:
        self._bound, self._layout, self._settings, self._device = bound, layout, settings, device
        sources: dict[Node, Strides | None] = dict(zip(bound.sources, layout.sources))
        machine = _machine(settings, device)
        self._setting = Setting(sources, layout.outputs, layout.aliases, fixed or {}, device is not None, True, machine)
        try:
            planned, self.executable = self._build(None)
        except RefusalError:
            if device is None:
                raise
            self._setting = self._setting._replace(has_float64=False)  # sums need not be wider than a device can add
            planned, self.executable = self._build(None)
        plan = planned.plan
        self._starts = [(table, HostValue(node, settings)) for node, table in planned.tables]
        self._checks = [_IndexCheck(starts, self._beside) for starts in planned.unproved]
        self._replans = bool(plan.tables) and _wastes_most_of_its_work(plan)
        # A cast of strings or a sum of objects can raise halfway through.
        may_raise = not all(map(is_number, plan.dtypes)) and any(
            not isinstance(stage, WriteStage) or any(len(box.expression) > 1 for box in stage.boxes)
            for stage in plan.stages
        )
        self.writes_directly = not may_raise

    def _build(self, starts: Sequence[Array] | None) -> tuple[Planned, Executable]:
        planned = make_plan(self._bound.outputs, self._setting, starts)
        return planned, Executable(planned.plan, self._bound.results, self._settings, self._device)

    def _beside(self, outputs: Sequence[Node]) -> "Job":
        """A job for other values of the same sources."""
        layout = Layout(self._layout.sources, (None,) * len(outputs))
        return Job(Bound(outputs, self._bound.sources), layout, self._settings, self._device, self._setting.fixed)

    def _tables(self, arrays: Sequence[Any]) -> list[Array]:
        fed = dict(zip(self._bound.sources, arrays)) if self._starts else {}
        return [checked_starts(table, starts(fed)) for table, starts in self._starts]

    def executable_for(self, arrays: Sequence[Any]) -> Executable:
        return self._build(self._tables(arrays))[1] if self._replans else self.executable

    @property
    def check_plans(self) -> list[Plan]:
        """What runs before the plan, to see that its indices are valid."""
        return [check.greatest.executable.plan for check in self._checks]

    @property
    def is_settled(self) -> bool:
        return not self._checks and not self._starts and self.executable.is_settled

    def compile(self) -> None:
        for job in (*[check.greatest for check in self._checks], self):
            job.executable.compile()

    def shortcut(self, constants: Sequence[Array]) -> Callable[..., Array] | None:
        return None if self._checks else self.executable.shortcut(constants)

    def run(
        self,
        arrays: Sequence[Any],
        views: Sequence[View],
        targets: Sequence[View | None] | None = None,
        device: Device | None = None,
        fixed: int | None = None,
    ) -> Sequence[Any]:
        tables = self._tables(arrays)
        for check in self._checks:
            check(arrays, views, device, fixed)
        return (self._build(tables)[1] if self._replans else self.executable).run(views, targets, tables, device, fixed)

    def resumable(self, sources: Sequence[Array], targets: Sequence[Array]) -> Callable[[], None]:
        """As `Executable.resumable`, for a caller who knows that every index is valid."""
        tables = self._tables(sources) if self._starts else ()
        return (self._build(tables)[1] if self._replans else self.executable).resumable(sources, targets, tables)


def _machine(settings: Settings, device: Device | None) -> machines.Machine | None:
    if device is not None:
        return machines.DEVICE
    return None if settings.backend == "numpy" else machines.HOST._replace(workers=thread_count(settings))


class _IndexCheck:
    """Raises, before anything is written, if an index that a kernel computes would be out of bounds."""

    def __init__(self, starts: Starts, job_for: Callable[[Sequence[Node]], Job]) -> None:
        index, self._table = starts
        signed = index.dtype.kind == "i"
        wide = cast(index, INT64) if signed and self._table.extents[0] > np.iinfo(index.dtype).max else index
        # A negative index is large when unsigned, so one sweep clears the usual case.
        unsigned, single = cast(wide, np.dtype(f"u{wide.dtype.itemsize}")), (1,) * index.ndim
        self.greatest = job_for([Reduce((unsigned,), single, "maximum")])
        self._extremes = functools.cache(
            lambda: job_for([Reduce((index,), single, op) for op in ("minimum", "maximum")])
        )

    def __call__(self, arrays: Sequence[Any], views: Sequence[View], device: Device | None, fixed: int | None) -> None:
        def values(job: Job) -> Array:
            results = job.run(arrays, views, None, device, fixed)
            return np.concatenate([(device.download(each) if device else each).reshape(1, 1) for each in results])

        if values(self.greatest).item() >= self._table.extents[0]:
            checked_starts(self._table, values(self._extremes()))


class HostValue:
    """A bound node's value as a NumPy array, for integers that the host needs.

    With the `settings` of a call, one that takes much work may be computed by compiled code.
    """

    def __init__(self, node: Node, settings: Settings | None = None) -> None:
        self._shape = shape_of(node)
        while isinstance(node, Reshape):
            node = node.x
        self._node = node
        self.sources = unknowns([node])[0]
        is_large = max([math.prod(shape_of(each)) for each in (node, *self.sources)]) >= _COMPILED_FROM_ELEMENTS
        compiles = settings is not None and settings.backend != "numpy" and is_large
        self._settings = settings._replace(backend=None, device=None) if settings and compiles else Settings("numpy")
        self._jobs: BoundedCache[Job] = BoundedCache(4)

    def __call__(self, fed: Mapping[Source, Any]) -> Array:
        arrays = [to_host(fed.get(source, source.data)) for source in self.sources]
        if isinstance(self._node, Source):
            return arrays[0].reshape(self._shape)
        views = [NUMPY.view(array) for array in arrays]
        layout = Layout(tuple([None if isinstance(view, Stored) else view.strides for view in views]), (None,))
        job = self._jobs.get(layout)
        if job is None:
            job = self._jobs.add(layout, Job(Bound([self._node], self.sources), layout, self._settings, None))
        return job.run(arrays, views)[0].reshape(self._shape)


def to_host(array: Any) -> Array:
    """The values as a NumPy array in native byte order, with no copy where that is possible."""
    if type(array) is np.ndarray and array.dtype.isnative:
        return array
    if isinstance(array, Shaped):
        raise TypeError("a shape here depends on an input's values: give that input as an array, not as a shape")
    view = adapter(array).view(array)
    if isinstance(view, DeviceView):
        dense = is_dense(view.shape, view.strides, view.dtype.itemsize)
        return view.device.download(view if dense else copy_on_device(view, None))
    return view.read(tuple(slice(0, extent) for extent in view.shape)) if isinstance(view, Stored) else view


_copies: BoundedCache[Job] = BoundedCache(32)


def copy_on_device(view: DeviceView, target: DeviceView | None) -> DeviceView:
    layout = Layout((view.strides,), (target and target.strides,))
    key = layout, view.shape, view.dtype, view.device.key, type(view.device)
    job = _copies.get(key)
    if job is None:
        source = Source((), view.shape, view.dtype)
        job = _copies.add(key, Job(Bound([source], [source]), layout, Settings(), view.device))
    return job.run([view.array], [view], target and [target], view.device)[0]


def _wastes_most_of_its_work(plan: Plan) -> bool:
    """Whether a few windows at run-time positions make the plan copy or fetch a far larger array."""
    windows = sum(table.windows for table in plan.tables)
    useful = sum(buffer.nbytes for buffer in plan.with_role("output"))
    looked_up = {read.buffer for stage in plan.stages for box in stage.boxes for read in box.reads if read.lookups}
    return any(
        buffer.role in _WINDOW_COST and buffer.nbytes > 2 * useful + windows * _WINDOW_COST[buffer.role]
        for buffer in (plan.buffers[position] for position in looked_up)
    )
