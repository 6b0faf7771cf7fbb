"""One plan, made ready on one backend: gathers its buffers and runs its stages."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride import backend as backends
from restride._support.cache import BoundedCache
from restride._support.dtypes import Array, DType
from restride._support.errors import BackendError, RefusalError
from restride.arrays import Device, DeviceView, Stored, aligned_empty
from restride.arrays.numpy import ALIGNED_FROM
from restride.plan import audit
from restride.plan.model import Plan
from restride.runtime import fetching
from restride.runtime.settings import Settings, thread_count

Signature = tuple[tuple[int, ...], DType]

# Without a named backend, work goes to NumPy until it has earned a compile. Each run counts for at least a quarter.
_COMPILE_FROM_BYTES = 4 << 20
_FAMILIAR_FROM_BYTES = 1 << 17
# Below this, moving lines between the cores' caches costs more than a second core saves. Arithmetic counts extra.
_THREADED_FROM_BYTES = 2 << 20
_STEPS_PER_MOVE = 8

_work_by_expressions: BoundedCache[int] = BoundedCache(1024)


class Executable:
    def __init__(self, plan: Plan, results: Sequence[Signature], settings: Settings, device: Device | None) -> None:
        audit.verify(plan)
        self.plan = plan
        self.results = results
        self._settings = settings
        self._traffic = audit.bytes_read(plan) + audit.bytes_written(plan)
        self._work = 0
        self._runners: list[backends.StageRunner] | None = None
        self._threads = 1
        self._released = audit.lifetimes(plan)
        self._uploads: dict[int, DeviceView] = {}
        self.copied = fetching.copied_region(plan) if device is None else None
        self.backend = device.backend if device else settings.backend or "numpy"
        refusal = backends.load(self.backend).refusal(plan, device)
        if refusal:
            raise RefusalError(f"the {self.backend} backend cannot run this: {refusal}")
        self._may_compile = device is None and settings.backend is None and bool(plan.stages)
        self._expressions = frozenset(box.expression for stage in plan.stages for box in stage.boxes)
        effort = 1 + max(map(len, self._expressions), default=0) // _STEPS_PER_MOVE
        self._threaded = device is None and self._traffic * effort >= _THREADED_FROM_BYTES
        self._earn(0)

    def _earn(self, work: int) -> None:
        """Count work done on NumPy, and move to compiled code once the next run makes that worth it."""
        if not self._may_compile:
            return
        self._work += work
        done = self._work
        if self._traffic >= _FAMILIAR_FROM_BYTES:  # then other shapes of the same chain count too
            done = _work_by_expressions.add(self._expressions, _work_by_expressions.get(self._expressions, 0) + work)
        if done + self._worth >= _COMPILE_FROM_BYTES:
            self._may_compile = False
            if backends.load("llvm").refusal(self.plan, None) is None:
                self.backend, self._runners = "llvm", None

    @property
    def _worth(self) -> int:
        return max(self._traffic, _COMPILE_FROM_BYTES // 4)

    def _prepared(self, device: Device | None) -> list[backends.StageRunner]:
        threads = thread_count(self._settings) if self._threaded else 1
        runners = self._runners
        if runners is None or threads != self._threads:
            backend = backends.load(self.backend)
            runners = [backend.prepare(self.plan, stage, device, threads) for stage in self.plan.stages]
            self._runners, self._threads = runners, threads
        return runners

    def run(
        self,
        sources: Sequence[Any],
        outputs: Sequence[Any] | None,
        tables: Sequence[Array] = (),
        device: Device | None = None,
        fixed: int | None = None,
    ) -> Sequence[Any]:
        """Fill views of the outputs, or for None new ones. Sources from position `fixed` on never change."""
        empty: Any = aligned_empty if device is None else device.empty
        if outputs is None:
            outputs = [empty(shape, dtype) for shape, dtype in self.results]
            # Never into `out=`, which storage may alias unseen, and which a failed fetch must leave as it was.
            if self.copied is not None and isinstance(sources[self.copied.origin], Stored):
                fetching.fetch_into(outputs[0], sources[self.copied.origin], self.copied)
                return outputs
        else:
            outputs = [empty(*result) if view is None else view for view, result in zip(outputs, self.results)]
        runners = self._prepared(device)
        buffers = [*sources, *outputs]
        buffers += [self._auxiliary(buffer, sources, tables) for buffer in self.plan.buffers[len(buffers) :]]
        if device is not None:
            self._upload(buffers, device, range(len(sources) if fixed is None else fixed, len(sources)))
        for stage, runner, released in zip(self.plan.stages, runners, self._released):
            if buffers[stage.buffer] is None:
                buffers[stage.buffer] = empty(
                    self.plan.buffers[stage.buffer].shape, self.plan.buffers[stage.buffer].dtype
                )
            runner(tuple(buffers), tables)
            for position in released:
                buffers[position] = None
        self._earn(self._worth)
        return outputs

    def _auxiliary(self, buffer: Any, sources: Sequence[Any], tables: Sequence[Array]) -> Array | None:
        if buffer.role == "region":
            source = sources[buffer.origin]
            region = (source if isinstance(source, Stored) else Stored(source, source.shape, source.dtype)).read(
                buffer.detail
            )
            if region.shape != buffer.shape:
                raise BackendError(f"slicing a source by {buffer.detail} gave shape {region.shape}, not {buffer.shape}")
            return region
        if buffer.role == "iota":
            return np.arange(buffer.shape[0], dtype=buffer.dtype)
        return tables[buffer.origin] if buffer.role == "table" else buffer.detail if buffer.role == "constant" else None

    def _upload(self, buffers: list[Any], device: Device, fixed: range) -> None:
        for position, (buffer, value) in enumerate(zip(self.plan.buffers, buffers)):
            if isinstance(value, np.ndarray) and value.size and buffer.role != "source":
                unchanging = buffer.role in ("constant", "iota") or (buffer.role == "region" and buffer.origin in fixed)
                buffers[position] = self._uploads.get(position) or device.upload(value)
                if unchanging:
                    self._uploads[position] = buffers[position]

    def shortcut(self, constants: Sequence[Any]) -> Callable[..., Array] | None:
        """For settled host work with one result: the least that a call can cost. It takes the leading sources."""
        roles = {buffer.role for buffer in self.plan.buffers}
        if self._may_compile or len(self.results) != 1 or self.plan.tables or "region" in roles:
            return None
        if len(self.plan.stages) != 1 or "iota" in roles:
            return lambda *arrays: self.run((*arrays, *constants), None)[0]
        ((shape, dtype),), extras = self.results, [buffer.detail for buffer in self.plan.with_role("constant")]
        threaded, settled = self._threaded, self._prepared(None)
        empty: Any = aligned_empty if self._traffic >= ALIGNED_FROM else np.empty

        def call(*arrays: Array) -> Array:
            result = empty(shape, dtype)
            (self._prepared(None) if threaded else settled)[0]((*arrays, *constants, result, *extras), ())
            return result

        return call
