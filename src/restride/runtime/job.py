"""A bound graph planned for one set of layouts and settings, with the run-time starts that it needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.cache import BoundedCache
from restride._support.dtypes import Array, DType, is_number
from restride._support.layout import is_dense
from restride.arrays import NUMPY, Device, DeviceView, Stored, View, adapter
from restride.graph import Node, Reshape, Source, unknowns
from restride.plan import audit
from restride.plan.model import AccumulateStage, Plan
from restride.plan.planner import Strides, make_plan
from restride.plan.tables import checked_starts
from restride.runtime.executable import Executable
from restride.runtime.settings import Settings

# What planning one window by itself costs, in bytes copied in memory and in bytes fetched from storage.
_WINDOW_COST = {"temporary": 1 << 20, "region": 1 << 14}


class Shaped(NamedTuple):
    """Stands in for an array of which only the shape is known."""

    shape: tuple[int, ...]
    dtype: DType


class Bound(NamedTuple):
    """A graph with every extent known. `sources` correspond to the program's."""

    outputs: list[Any]
    sources: list[Any]


class Layout(NamedTuple):
    """A source's strides are None where kernels cannot address it, and an output's where it is dense.

    `aliased` lists the sources that are the output itself.
    """

    sources: tuple[Strides | None, ...]
    outputs: tuple[Strides | None, ...]
    aliased: tuple[int, ...] = ()


class Job:
    def __init__(self, bound: Bound, layout: Layout, settings: Settings, device: Device | None) -> None:
        self._bound, self._layout, self._settings, self._device = bound, layout, settings, device
        self.executable = self._build(None)
        plan = self.executable.plan
        self._starts = [(table, HostValue(table.starts)) for table in plan.tables]
        self._replans = bool(plan.tables) and _wastes_most_of_its_work(plan)
        # A cast of strings or a sum of objects can raise halfway through.
        may_raise = not all(map(is_number, plan.dtypes)) and any(
            isinstance(stage, AccumulateStage) or any(len(box.expression) > 1 for box in stage.boxes)
            for stage in plan.stages
        )
        self.writes_directly = not may_raise and (not layout.aliased or audit.works_in_place(plan, layout.aliased))

    def _build(self, starts: Sequence[Array] | None) -> Executable:
        outputs, layout = self._bound.outputs, self._layout
        plan = make_plan(outputs, dict(zip(self._bound.sources, layout.sources)), layout.outputs, starts)
        results = [(output.shape, output.dtype) for output in outputs]
        return Executable(plan._replace(in_place=bool(layout.aliased)), results, self._settings, self._device)

    def _tables(self, arrays: Sequence[Any]) -> list[Array]:
        fed = dict(zip(self._bound.sources, arrays)) if self._starts else {}
        return [checked_starts(table, starts(fed)) for table, starts in self._starts]

    def executable_for(self, arrays: Sequence[Any]) -> Executable:
        return self._build(self._tables(arrays)) if self._replans else self.executable

    def run(
        self,
        arrays: Sequence[Any],
        views: Sequence[View],
        targets: Sequence[View | None] | None = None,
        device: Device | None = None,
        fixed: int | None = None,
    ) -> Sequence[Any]:
        tables = self._tables(arrays)
        return (self._build(tables) if self._replans else self.executable).run(views, targets, tables, device, fixed)


class HostValue:
    """A bound node's value as a NumPy array, for integers that the host needs."""

    def __init__(self, node: Any) -> None:
        self._shape = node.shape
        while isinstance(node, Reshape):
            node = node.x
        self._node = node
        self.sources = unknowns([node])[0]
        self._job: Job | None = None

    def __call__(self, fed: dict[Node, Any]) -> Array:
        arrays = [to_host(fed[source]) for source in self.sources]
        if isinstance(self._node, Source):
            return arrays[0].reshape(self._shape)
        if self._job is None:
            layout = Layout((None,) * len(arrays), (None,))
            self._job = Job(Bound([self._node], self.sources), layout, Settings("numpy"), None)
        return self._job.run(arrays, [NUMPY.view(array) for array in arrays])[0].reshape(self._shape)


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
    windows = sum(table.starts.shape[0] for table in plan.tables)
    useful = sum(buffer.nbytes for buffer in plan.with_role("output"))
    looked_up = {read.buffer for stage in plan.stages for box in stage.boxes for read in box.reads if read.lookups}
    return any(
        buffer.role in _WINDOW_COST and buffer.nbytes > 2 * useful + windows * _WINDOW_COST[buffer.role]
        for buffer in (plan.buffers[position] for position in looked_up)
    )
