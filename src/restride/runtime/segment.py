"""A graph that can be run on arrays, with a cache of plans for the layouts that it has met."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from restride._support.cache import BoundedCache
from restride._support.dtypes import Array, DType
from restride._support.errors import BackendError, ShapeError
from restride._support.layout import is_dense
from restride.arrays import NUMPY, Device, DeviceView, Stored, View, adapter, adopted, describe
from restride.arrays.writing import store
from restride.graph import Binding, Node, Source, bind, dims, unknowns, walk
from restride.plan.aliasing import Alias
from restride.plan.bound import shape_of
from restride.plan.tables import checked_starts, starts_of
from restride.runtime import fetching, placement, warmup
from restride.runtime.explanation import Explanation
from restride.runtime.job import Bound, HostValue, Job, Layout, Shaped, copy_on_device, to_host
from restride.runtime.new_sizes import NewSizes
from restride.runtime.overlap import aliased_sources
from restride.runtime.settings import Settings, current_settings

PLANS_PER_SEGMENT = 32
_MOST_SOURCES_OF_RECIPE = 64

_ON_HOST = (None, "numpy", "llvm")


class Segment:
    """`sources` lists every leaf: first `inputs`, then those that hold their own data. Methods take one array each.

    With `frozen`, the data in the leaves never changes, so a device may keep its copies. With `repeatable`,
    a plan whose bits depend on the backend never changes its backend.
    """

    def __init__(
        self, outputs: Sequence[Node], inputs: Sequence[Source] = (), *, frozen: bool = False, repeatable: bool = False
    ) -> None:
        self.outputs = list(outputs)
        leaves, deciding, self.has_unknowns = unknowns(outputs, inputs)
        self.inputs = list(inputs)
        self.sources = list(dict.fromkeys([*inputs, *leaves]))
        self.held = [source.data for source in self.sources[len(inputs) :]]
        self.deciding = [position for position, source in enumerate(self.sources) if source in deciding]
        """The positions of the sources whose values decide a shape."""
        self.frozen, self.repeatable = frozen, repeatable
        self._fixed = len(inputs) if frozen else None
        self._jobs: BoundedCache[Job] = BoundedCache(PLANS_PER_SEGMENT)
        self._plain_jobs: BoundedCache[Job] = BoundedCache(PLANS_PER_SEGMENT)
        self._new_sizes: NewSizes | None = None

    def bind(self, arrays: Sequence[Any]) -> Bound:
        """Check the arrays against the sources, and every rule that was waiting for them."""
        symbols: dict[str, int] = {}
        for source, array in zip(self.sources, arrays, strict=True):
            shape, dtype = array if isinstance(array, Shaped) else describe(array)
            _match(source, shape, dtype, symbols)
        if not self.has_unknowns:
            return Bound(self.outputs, self.sources)

        def bound_sources() -> list[Source]:
            return cast("list[Source]", bind(self.sources, binding))

        def read(node: Node) -> list[int]:
            return HostValue(node)(dict(zip(bound_sources(), arrays))).reshape(-1).tolist()

        binding = Binding(symbols, read)
        return Bound(bind(self.outputs, binding), bound_sources())

    def infer(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        """The results' shapes. Run-time positions are checked too, where their values are at hand."""
        bound = self.bind(arrays)
        fed = dict(zip(bound.sources, arrays))
        for node, table in dict.fromkeys(starts_of(walk(bound.outputs)).values()):
            starts = HostValue(node)
            if not any(isinstance(fed[source], Shaped) for source in starts.sources):
                checked_starts(table, starts(fed))
        return [shape_of(output) for output in bound.outputs]

    def regions(self, arrays: Sequence[Any]) -> list[tuple[int, tuple[slice, ...]]]:
        """What a run would fetch: each region beside the position of its source, which is a stored array."""
        plan = self._job(arrays, _views(arrays), Settings("numpy"), None).executable_for(arrays).plan
        return [(buffer.origin, buffer.region) for buffer in plan.with_role("region")]

    def explain(self, arrays: Sequence[Any], outs: Sequence[Any] | None = None) -> Explanation:
        views, settings = _views(arrays), current_settings()
        copied: list[View | None] = []
        if outs is None:
            job = self._job(arrays, views, settings, placement.device_for(views, settings))
        else:
            job, targets, _, directly = self._job_into(arrays, views, outs, settings)
            copied = [] if directly else targets
        if warmup.occasion.get() == "now" and not self.deciding:
            job.compile()
        executable = job.executable_for(arrays)
        copied_bytes = sum(math.prod(view.shape) * view.dtype.itemsize for view in copied if view is not None)
        explanation = Explanation(executable.plan, executable.backend, job.check_plans, copied_bytes)
        if (
            executable.copied is not None
            and outs is None
            and isinstance(source := views[executable.copied.origin], Stored)
        ):
            explanation.scratch_bytes = fetching.block_bytes(source, executable.copied)
        return explanation

    def run(self, arrays: Sequence[Any], outs: Sequence[Any] | None = None) -> list[Any]:
        """One result for each output: that entry of `outs`, or where it is None a new array of the arrays' library."""
        settings, key = current_settings(), _plain_key(arrays, outs)
        job = self._plain_jobs.get((settings, key)) if key else None
        if job and (outs is None or _is_apart(outs, arrays)):
            return [*job.run(arrays, arrays, outs)]
        views = _views(arrays)
        if outs is None and (made := self._run_without_plan(views, settings)) is not None:
            return _adopted(made, arrays, views, None)
        if key and settings.backend in _ON_HOST and not self.deciding and all(map(operator.is_, views, arrays)):
            self._keep_plain_job(arrays, outs, settings, key)
        if outs is not None:
            return self._run_into(arrays, views, outs, settings)
        device = placement.device_for(views, settings)
        results = self._job(arrays, views, settings, device).run(arrays, views, None, device, self._fixed)
        return _adopted(results, arrays, views, device)

    def _run_without_plan(self, views: Sequence[Any], settings: Settings) -> list[Array] | None:
        if settings.backend not in (None, "llvm") or self.deciding or len(views) > _MOST_SOURCES_OF_RECIPE:
            return None
        if not (layouts := _plain_key(views, None)) or (self._jobs and _job_key(views, settings) in self._jobs):
            return None
        self._new_sizes = self._new_sizes or NewSizes(self.has_unknowns)
        return self._new_sizes.run(self.bind, views, layouts, settings)

    def _has_no_plan_yet(self, arrays: Sequence[Array]) -> bool:
        return self._new_sizes is not None and self._new_sizes.is_serving(_plain_key(arrays, None))

    def _keep_plain_job(
        self, arrays: Sequence[Array], outs: Sequence[Any] | None, settings: Settings, key: object
    ) -> None:
        """NumPy arrays with the same layouts then need no adapter, no device and no checks but for overlap."""
        if outs is None:
            self._plain_jobs.add((settings, key), self._job(arrays, arrays, settings, None))
        elif _is_apart(outs, arrays):
            job, _, _, directly = self._job_into(arrays, [*arrays], outs, settings)
            if directly:
                self._plain_jobs.add((settings, key), job)

    def is_on_host(self, arrays: Sequence[Array]) -> bool:
        """Whether these inputs and the held data are all NumPy's own arrays, to be run on the host."""
        plain = all(type(view) is np.ndarray and NUMPY.view(view) is view for view in (*arrays, *self.held))
        return plain and not self.deciding and current_settings().backend in _ON_HOST

    def is_settled(self, arrays: Sequence[Array]) -> bool:
        """Whether a run on these NumPy inputs has moved to the backend that it stays on, and checks no index."""
        views = [*arrays, *self.held]
        if not self.is_on_host(arrays) or self._has_no_plan_yet(views):
            return False
        return self._job(views, views, current_settings(), None).is_settled

    def shortcut(self, arrays: Sequence[Array]) -> Callable[..., Array] | None:
        """A direct way to run again on NumPy inputs of the same layouts, under the same settings, if there is one."""
        views = [*arrays, *self.held]
        if not self.is_on_host(arrays) or self._has_no_plan_yet(views):
            return None
        return self._job(views, views, current_settings(), None).shortcut(self.held)

    def _run_into(self, arrays: Sequence[Any], views: list[View], outs: Sequence[Any], settings: Settings) -> list[Any]:
        job, targets, device, directly = self._job_into(arrays, views, outs, settings)
        results = job.run(arrays, views, targets if directly else None, device, self._fixed)
        for result, target in () if directly else zip(results, targets):
            if isinstance(target, DeviceView):
                copy_on_device(result, target)
            elif target is not None:
                array = target.array if isinstance(target, Stored) else target
                store(array, ..., result if device is None else device.download(result))
        for out in outs:
            if out is not None:
                adapter(out).mark_written(out)
        new = iter(_adopted([result for result, out in zip(results, outs) if out is None], arrays, views, device))
        return [next(new) if out is None else out for out in outs]

    def _job_into(
        self, arrays: Sequence[Any], views: list[View], outs: Sequence[Any], settings: Settings
    ) -> tuple[Job, list[View | None], Device | None, bool]:
        """The job for `out=`, its views, the device, and whether the job writes there itself."""
        placement.check_count(outs, len(self.outputs))
        targets = [None if out is None else placement.writable_view(out) for out in outs]
        given = [target for target in targets if target is not None]
        placement.check_apart(given)
        device = placement.device_for([*views, *given], settings)
        if DeviceView in map(type, views) and not all(type(target) is DeviceView for target in given):
            raise BackendError("the arrays are on different devices: out= is on the host")
        addressable = np.ndarray if device is None else DeviceView
        aliases = placement.aliases(views, targets)
        gaps = device is None and any(placement.has_gaps(target.dtype) for target in given)
        if aliases is not None and not gaps and all(type(target) is addressable for target in given):
            job = self._job(arrays, views, settings, device, targets, aliases)
            if job.writes_directly:
                return job, targets, device, True
        job = self._job(arrays, views, settings, device)
        placement.check_targets(targets, job.executable.results)
        return job, targets, device, False

    def _job(
        self,
        arrays: Sequence[Any],
        views: Sequence[Any],
        settings: Settings,
        device: Device | None,
        targets: Sequence[Any] = (),
        aliases: tuple[Alias, ...] = (),
    ) -> Job:
        addressable = np.ndarray if device is None else DeviceView
        values = [to_host(arrays[position]).tobytes() for position in self.deciding]
        key = (*_job_key([*views, *targets], settings, device, aliases), *values)
        job = self._jobs.get(key)
        if job is not None:
            return job
        bound = self.bind(arrays)
        placement.check_targets(targets, bound.results)
        outputs = [None if t is None or is_dense(t.shape, t.strides, t.dtype.itemsize) else t.strides for t in targets]
        sources = [view.strides if type(view) is addressable else None for view in views]
        layout = Layout(tuple(sources), tuple(outputs or [None] * len(self.outputs)), aliases)
        held = list(zip(bound.sources, views))[len(self.inputs) :] if self.frozen else []
        settings = settings._replace(repeatable=self.repeatable)
        job = Job(bound, layout, settings, device, {source: view for source, view in held if type(view) is np.ndarray})
        if DeviceView in map(type, views):
            for region in job.executable.plan.with_role("region"):
                if region.origin < len(self.inputs) and views[region.origin].shape:
                    raise BackendError(f"the arrays are on different devices: array {region.origin} is on the host")
        return self._jobs.add(key, job)


def _job_key(
    views: Sequence[Any], settings: Settings, device: Device | None = None, aliases: tuple[Alias, ...] = ()
) -> tuple[object, ...]:
    addressable = np.ndarray if device is None else DeviceView
    kinds = [None if v is None else (v.shape, v.dtype, type(v) is addressable and v.strides) for v in views]
    return settings, device and (device.key, type(device)), aliases, *kinds


def _plain_key(arrays: Sequence[Any], outs: Sequence[Any] | None) -> object:
    """The layouts, if all are NumPy's own arrays, and there is at most one in `outs`."""
    if outs is not None and len(outs) != 1:
        return None
    layouts = [type(a) is np.ndarray and (a.shape, a.strides, a.dtype) for a in (*arrays, *(outs or ()))]
    return all(layouts) and tuple(layouts)


def _is_apart(outs: Sequence[Array], arrays: Sequence[Array]) -> bool:
    return outs[0].flags.writeable and aliased_sources(arrays, outs) == ()


def _views(arrays: Sequence[Any]) -> list[View]:
    return [adapter(array).view(array) for array in arrays]


def _adopted(results: Sequence[Any], arrays: Sequence[Any], views: Sequence[View], device: Device | None) -> list[Any]:
    """New results as arrays of the library that the sources belong to."""
    if device is not None:
        if DeviceView in map(type, views):
            return [result.array for result in results]
        results = [device.download(result) for result in results]
    return adopted(results, arrays)


def _match(source: Source, shape: tuple[int, ...], dtype: DType, symbols: dict[str, int]) -> None:
    name = f"input {source.name!r}" if source.name else "an array"
    if dtype != source.dtype:
        raise TypeError(f"{name} was declared with dtype {source.dtype}, and has dtype {dtype}")
    if shape == source.shape:
        return
    if len(shape) != source.ndim or any(isinstance(a, int) and a != b for a, b in zip(source.shape, shape)):
        raise ShapeError(f"{name} was declared with shape {source.shape}, and has shape {shape}")
    for declared, extent in zip(source.shape, shape):
        atom = dims.symbol_atom(declared)
        if atom is not None and (earlier := symbols.setdefault(atom.args[0], extent)) != extent:
            raise ShapeError(f"{name} of shape {shape} gives {atom} = {extent}, but {atom} is already {earlier}")
