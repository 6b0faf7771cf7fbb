"""A graph that can be run on arrays, with a cache of plans for the layouts that it has met."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.cache import BoundedCache
from restride._support.dtypes import Array, DType, is_number
from restride._support.errors import BackendError, ShapeError
from restride.arrays import NUMPY, Device, DeviceView, Library, Stored, View, library_of
from restride.graph import Binding, Node, Source, bind, dims, unknowns, walk
from restride.plan.model import Plan, Table
from restride.plan.planner import make_plan, tables_of
from restride.plan.tables import checked_starts
from restride.runtime import placement
from restride.runtime.executable import Executable
from restride.runtime.explanation import Explanation
from restride.runtime.settings import Settings, current_settings

PLANS_PER_PROGRAM = 32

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


class Program:
    """`sources` lists every leaf: first `inputs`, then those that hold their own data. Methods take one array each.

    With `frozen`, the data in the leaves never changes, so a device may keep its copies.
    """

    def __init__(self, outputs: Sequence[Node], inputs: Sequence[Source] = (), *, frozen: bool = False) -> None:
        self.outputs = list(outputs)
        leaves, deciding, self._symbolic = unknowns(outputs)
        self.sources = list(dict.fromkeys([*inputs, *leaves]))
        self.held = [source.data for source in self.sources[len(inputs) :]]
        self.deciding = [position for position, source in enumerate(self.sources) if source in deciding]
        """The positions of the sources whose values decide a shape."""
        self._fed = len(inputs)
        self._fixed = len(inputs) if frozen else None
        self._jobs: BoundedCache[_Job] = BoundedCache(PLANS_PER_PROGRAM)

    def bind(self, arrays: Sequence[Any]) -> Bound:
        """Check the arrays against the sources, and every rule that was waiting for them."""
        symbols: dict[str, int] = {}
        for source, array in zip(self.sources, arrays, strict=True):
            _match(source, *describe(array), symbols)
        if not self._symbolic:
            return Bound(self.outputs, self.sources)

        def read(node: Node) -> list[int]:
            fed = dict(zip(bind(self.sources, binding), arrays))
            return _HostValue(node)(fed).reshape(-1).tolist()

        binding = Binding(symbols, read)
        return Bound(bind(self.outputs, binding), bind(self.sources, binding))

    def infer(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        """The results' shapes. Run-time positions are checked too, where their values are at hand."""
        bound = self.bind(arrays)
        fed = dict(zip(bound.sources, arrays))
        for table in dict.fromkeys(tables_of(walk(bound.outputs)).values()):
            starts = _HostValue(table.starts)
            if not any(isinstance(fed[source], Shaped) for source in starts.program.sources):
                checked_starts(table, starts(fed))
        return [output.shape for output in bound.outputs]

    def regions(self, arrays: Sequence[Any]) -> list[tuple[int, tuple[slice, ...]]]:
        """What a run would fetch: each region beside the position of its source, which is a stored array."""
        views = [_library(array).view(array) for array in arrays]
        job = self._job(arrays, views, None, Settings("numpy"), None)
        plan = job.executable_for(job.tables(arrays)).plan
        return [(buffer.origin, buffer.detail) for buffer in plan.with_role("region")]

    def explain(self, arrays: Sequence[Any], outs: Sequence[Any] | None = None) -> Explanation:
        views, settings = [_library(array).view(array) for array in arrays], current_settings()
        device = placement.device_for(views, settings)
        job = self._job(arrays, views, None, settings, device)
        if outs is not None:
            targets = placement.output_views(outs, job.executable.results)
            job = self._job(
                arrays, views, targets if _writes_directly(job, views, targets, device) else None, settings, device
            )
        executable = job.executable_for(job.tables(arrays)) if job.replans else job.executable
        return Explanation(executable.plan, executable.backend)

    def run(self, arrays: Sequence[Any], outs: Sequence[Any] | None = None) -> list[Any]:
        """One result for each output: a new array of the arrays' library, or that entry of `outs`."""
        libraries = [_library(array) for array in arrays]
        views = [library.view(array) for library, array in zip(libraries, arrays)]
        settings = current_settings()
        if outs is not None:
            return self._run_into(arrays, views, outs, settings)
        device = placement.device_for(views, settings)
        results = self._job(arrays, views, None, settings, device).run(arrays, views, None, device)
        if device is not None:
            if DeviceView in map(type, views):
                return [result.array for result in results]
            results = [device.download(result) for result in results]
        for library, array in zip(libraries, arrays):
            if library.has_results:
                return [library.adopt(result, array) for result in results]
        return list(results)

    def shortcut(self, arrays: Sequence[Array]) -> Callable[..., Array] | None:
        """A direct way to run again on NumPy inputs of the same layouts, under the same settings, if there is one."""
        views, settings = [*arrays, *self.held], current_settings()
        plain = all(type(view) is np.ndarray and NUMPY.view(view) is view for view in views)
        if not plain or self.deciding or settings.backend not in (None, "numpy", "llvm"):
            return None
        return self._job(views, views, None, settings, None).executable.shortcut(self.held)

    def _run_into(self, arrays: Sequence[Any], views: list[View], outs: Sequence[Any], settings: Settings) -> list[Any]:
        if len(outs) != len(self.outputs):
            raise ValueError(f"out= has {len(outs)} arrays, and there are {len(self.outputs)} results")
        device = placement.device_for([*views, *map(placement.writable_view, outs)], settings)
        job = self._job(arrays, views, None, settings, device)
        targets = placement.output_views(outs, job.executable.results)
        if DeviceView in map(type, views) and not all(type(target) is DeviceView for target in targets):
            raise BackendError("the arrays are on different devices: out= is on the host")
        if _writes_directly(job, views, targets, device):
            self._job(arrays, views, targets, settings, device).run(arrays, views, targets, device)
        else:
            for result, target, out in zip(job.run(arrays, views, None, device), targets, outs):
                if isinstance(target, DeviceView):
                    copied = Source((), result.shape, result.dtype)
                    Program([copied], [copied]).run([result.array], [out])
                else:
                    (target.array if isinstance(target, Stored) else target)[...] = (
                        device.download(result) if device else result
                    )
        for out in outs:
            _library(out).mark_written(out)
        return list(outs)

    def _job(
        self, arrays: Sequence[Any], views: Sequence[View], targets: Any, settings: Settings, device: Device | None
    ) -> "_Job":
        # Strides are None for a source that kernels cannot address, which is fetched region by region.
        addressable = np.ndarray if device is None else DeviceView
        layouts = [view.strides if type(view) is addressable else None for view in views]
        strides = [
            None if target is None or _dense(target) else target.strides
            for target in targets or [None] * len(self.outputs)
        ]
        values = [_HostValue.of(arrays[position]).tobytes() for position in self.deciding]
        place = device and (device.key, type(device))
        key = (settings, place, *layouts, *strides, *values, *[(view.shape, view.dtype, type(view)) for view in views])
        job = self._jobs.get(key)
        if job is None:
            job = _Job(self.bind(arrays), layouts, strides, settings, device, self._fixed)
            if DeviceView in map(type, views):
                self._refuse_host_data(job.executable.plan)
            self._jobs.add(key, job)
        return job

    def _refuse_host_data(self, plan: Plan) -> None:
        for region in plan.with_role("region"):
            if region.origin < self._fed and plan.buffers[region.origin].shape:
                raise BackendError(f"the arrays are on different devices: array {region.origin} is on the host")


class _Job:
    """A program for one set of layouts and settings."""

    def __init__(
        self, bound: Bound, layouts: Any, strides: Any, settings: Settings, device: Device | None, fixed: int | None
    ) -> None:
        results = [(output.shape, output.dtype) for output in bound.outputs]

        def build(starts: Sequence[Array] | None) -> Executable:
            plan = make_plan(bound.outputs, dict(zip(bound.sources, layouts)), strides, starts)
            return Executable(plan, results, settings, device)

        self._build, self._sources, self._fixed = build, bound.sources, fixed
        self.executable = build(None)
        plan = self.executable.plan
        self._starts: list[tuple[Table, _HostValue]] = [(table, _HostValue(table.starts)) for table in plan.tables]
        self.replans = bool(plan.tables) and _wastes_most_of_its_work(plan)
        self.may_fail_midway = not all(map(is_number, plan.dtypes)) and any(
            len(box.expression) > 1 for stage in plan.stages for box in stage.boxes
        )

    def tables(self, arrays: Sequence[Any]) -> list[Array]:
        fed = dict(zip(self._sources, arrays)) if self._starts else {}
        return [checked_starts(table, starts(fed)) for table, starts in self._starts]

    def executable_for(self, tables: Sequence[Array]) -> Executable:
        return self._build(tables) if self.replans else self.executable

    def run(self, arrays: Sequence[Any], views: Sequence[View], targets: Any, device: Device | None) -> Sequence[Any]:
        tables = self.tables(arrays)
        return self.executable_for(tables).run(views, targets, tables, device, self._fixed)


class _HostValue:
    """A bound node's value as a NumPy array, for integers that the host needs."""

    def __init__(self, node: Any) -> None:
        self._shape = node.shape
        while node.label == "reshape":
            node = node.x
        self._leaf = isinstance(node, Source)
        self.program = Program([node])

    def __call__(self, fed: dict[Node, Any]) -> Array:
        arrays = [fed[source] for source in self.program.sources]
        if self._leaf:
            return self.of(arrays[0]).reshape(self._shape)
        return self._computed(self.program, [self.of(array) for array in arrays]).reshape(self._shape)

    @staticmethod
    def _computed(program: Program, arrays: list[Array]) -> Array:
        views = [NUMPY.view(array) for array in arrays]
        return program._job(arrays, views, None, Settings("numpy"), None).run(arrays, views, None, None)[0]

    @staticmethod
    def of(array: Any) -> Array:
        if isinstance(array, Shaped):
            raise TypeError("a shape here depends on an input's values: give that input as an array, not as a shape")
        view = _library(array).view(array)
        if isinstance(view, DeviceView):
            if not _dense(view):
                copied = Source((), view.shape, view.dtype)
                return _HostValue.of(Program([copied], [copied]).run([array])[0])
            return view.device.download(view)
        return view.read(tuple(slice(0, extent) for extent in view.shape)) if isinstance(view, Stored) else view


def describe(array: Any) -> tuple[tuple[int, ...], DType]:
    return array if isinstance(array, Shaped) else _library(array).describe(array)


def _library(array: Any) -> Library:
    library = library_of(array)
    if library is None:
        raise TypeError(f"expected an array, not a {type(array).__name__}")
    return library


def _match(source: Source, shape: tuple[int, ...], dtype: DType, symbols: dict[str, int]) -> None:
    name = f"input {source.name!r}" if source.name else "an array"
    if dtype != source.dtype:
        raise TypeError(f"{name} was declared with dtype {source.dtype}, and has dtype {dtype}")
    if shape == source.shape:
        return
    for declared, extent in zip(source.shape, shape):
        atom = None if isinstance(declared, int) else dims.symbol_atom(declared)
        if atom is not None and symbols.setdefault(atom.args[0], extent) != extent:
            raise ShapeError(
                f"{name} of shape {shape} gives {atom} = {extent}, but {atom} is already {symbols[atom.args[0]]}"
            )
    if len(shape) != source.ndim or any(isinstance(a, int) and a != b for a, b in zip(source.shape, shape)):
        raise ShapeError(f"{name} was declared with shape {source.shape}, and has shape {shape}")


def _dense(view: Any) -> bool:
    if isinstance(view, np.ndarray):
        return view.flags.c_contiguous
    expected = view.dtype.itemsize
    for extent, stride in zip(view.shape[::-1], view.strides[::-1]):
        if extent > 1 and stride != expected:
            return False
        expected *= extent
    return True


def _writes_directly(job: _Job, views: Sequence[View], targets: Sequence[View], device: Device | None) -> bool:
    addressable = np.ndarray if device is None else DeviceView
    if job.may_fail_midway or any(type(target) is not addressable for target in targets):
        return False
    return not any(placement.may_overlap(target, view) for target in targets for view in views)


def _wastes_most_of_its_work(plan: Plan) -> bool:
    """Whether a few windows at run-time positions make the plan copy or fetch a far larger array."""
    windows = sum(table.starts.shape[0] for table in plan.tables)
    useful = sum(buffer.nbytes for buffer in plan.with_role("output"))
    looked_up = {read.buffer for stage in plan.stages for box in stage.boxes for read in box.reads if read.lookups}
    return any(
        buffer.role in _WINDOW_COST and buffer.nbytes > 2 * useful + windows * _WINDOW_COST[buffer.role]
        for buffer in (plan.buffers[position] for position in looked_up)
    )
