"""One plan, made ready on one backend, and the running of its stages."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride import backend as backends
from restride._support.dtypes import Array, DType
from restride._support.errors import RefusalError
from restride.arrays import Device, Stored, View, aligned_empty
from restride.arrays.numpy import ALIGNED_FROM
from restride.plan import traffic
from restride.plan.model import SCRATCH_ROLES, GroupStage, Plan, ReduceStage, WriteStage, ungrouped, written_buffers
from restride.plan.verify import verify
from restride.runtime import fetching
from restride.runtime.settings import Settings, thread_count
from restride.runtime.supplies import Supplies
from restride.runtime.warmup import Warmup

Signature = tuple[tuple[int, ...], DType]

# Below this, moving lines between the cores' caches costs more than a second core saves. Arithmetic counts extra.
_THREADED_FROM_BYTES = 2 << 20
_STEPS_PER_MOVE = 8


def traffic_of(plan: Plan) -> int:
    """Overlapping windows read each element many times, so a reduction's terms count as bytes where they are more."""
    terms = sum(math.prod(b.extents) for s in ungrouped(plan.stages) if isinstance(s, ReduceStage) for b in s.boxes)
    return max(traffic.bytes_read(plan) + traffic.bytes_written(plan), terms)


def is_worth_threads(plan: Plan, moved: int) -> bool:
    members = [stage.members if isinstance(stage, GroupStage) else [stage] for stage in plan.stages]
    steps = max((sum(max(len(box.expression) for box in s.boxes) for s in each) for each in members), default=0)
    return moved * (1 + steps // _STEPS_PER_MOVE) >= _THREADED_FROM_BYTES


class Executable:
    def __init__(self, plan: Plan, results: Sequence[Signature], settings: Settings, device: Device | None) -> None:
        verify(plan)
        self.plan = plan
        self.results = results
        self.copied = fetching.copied_region(plan) if device is None else None
        self.backend = device.backend if device else settings.backend or "numpy"
        refusal = backends.load(self.backend).refusal(plan, device)
        if refusal:
            raise RefusalError(f"the {self.backend} backend cannot run this: {refusal}")
        self._settings = settings
        self._supplies = Supplies(plan)
        self._released = traffic.lifetimes(plan)
        self._scratch = [
            [(at, plan.buffers[at]) for at in written_buffers(stage) if plan.buffers[at].role in SCRATCH_ROLES]
            for stage in plan.stages
        ]
        self._works_in_place = [isinstance(stage, WriteStage | GroupStage) and stage.in_place for stage in plan.stages]
        self._runners: list[backends.StageRunner] | None = None
        self._threads = 1
        first = plan.stages[0] if len(plan.stages) == 1 else None
        self._is_one_step = isinstance(first, WriteStage | GroupStage) and not first.in_place and not self._scratch[0]
        self._traffic = traffic_of(plan)
        expressions = frozenset(box.expression for stage in plan.stages for box in stage.boxes)
        self._threaded = device is None and is_worth_threads(plan, self._traffic)
        may_compile = device is None and settings.backend is None and plan.stages
        self._warmup = Warmup(self._traffic, expressions, settings.repeatable) if may_compile else None
        self._compile_if_warm()

    def _compile_if_warm(self) -> None:
        warmup = self._warmup
        if warmup is not None and warmup.is_over:
            self._warmup = None
            if backends.load("llvm").refusal(self.plan, None) is None:
                self.backend, self._runners = "llvm", None

    @property
    def is_settled(self) -> bool:
        """Whether the backend is the one that later runs will use."""
        return self._warmup is None

    def compile(self) -> None:
        """Do now what the first compiled run on the host would wait for."""
        self._compile_if_warm()
        if self.backend == "llvm":
            self._prepared(None)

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
        sources: Sequence[View],
        targets: Sequence[View | None] | None,
        tables: Sequence[Array] = (),
        device: Device | None = None,
        fixed: int | None = None,
    ) -> Sequence[Any]:
        """Fill views of the outputs, or for None new ones. Sources from position `fixed` on never change."""
        empty: Callable[[tuple[int, ...], DType], Any] = aligned_empty if device is None else device.empty
        if targets is None:
            outputs = [empty(shape, dtype) for shape, dtype in self.results]
            # Never into `out=`, which storage may alias unseen, and which a failed fetch must leave as it was.
            if self.copied is not None and isinstance(source := sources[self.copied.origin], Stored):
                fetching.fetch_into(outputs[0], source, self.copied)
                return outputs
        else:
            outputs = [empty(*result) if view is None else view for view, result in zip(targets, self.results)]
        runners, supplies = self._prepared(device), self._supplies
        buffers: list[View | None] = [*sources, *outputs]
        buffers += (
            supplies.on_host(sources, tables) if device is None else supplies.on_device(sources, tables, device, fixed)
        )
        for runner, made, released in zip(runners, self._scratch, self._released):
            for position, scratch in made:
                if buffers[position] is None:
                    buffers[position] = empty(scratch.shape, scratch.dtype)
            runner(tuple(buffers), tables)
            for position in released:
                buffers[position] = None
        if (warmup := self._warmup) is not None:
            warmup.count_run()
            self._compile_if_warm()
        return outputs

    def resumable(
        self, sources: Sequence[Array], targets: Sequence[Array], tables: Sequence[Array]
    ) -> Callable[[], None]:
        """A run on the host. If a signal's handler raises in the middle, another call does what is left."""
        runners, stages = self._prepared(None), self.plan.stages
        buffers: list[Any] = [*sources, *targets, *self._supplies.on_host(sources, tables)]
        if self._is_one_step and self._warmup is None:
            return functools.partial(runners[0], tuple(buffers), tables)
        done, started = 0, -1

        def run() -> None:
            nonlocal done, started
            while done < len(stages):
                for position, scratch in self._scratch[done]:
                    if buffers[position] is None:
                        buffers[position] = aligned_empty(scratch.shape, scratch.dtype)
                if not self._works_in_place[done]:  # any other stage may run twice
                    if started == done and isinstance(stages[done], ReduceStage):
                        runners[done - 1](tuple(buffers), tables)  # its totals start again
                    started = done
                    runners[done](tuple(buffers), tables)
                elif started < done or backends.kernel_result.get() is None:
                    backends.kernel_result.set(None)
                    started = done
                    runners[done](tuple(buffers), tables)
                done += 1
                for position in self._released[done - 1]:
                    buffers[position] = None
            if (warmup := self._warmup) is not None:
                warmup.count_run()
                self._compile_if_warm()

        return run

    def shortcut(self, constants: Sequence[Array]) -> Callable[..., Array] | None:
        """For settled host work with one result: the least that a call can cost. It takes the leading sources."""
        if self._warmup is not None or len(self.results) != 1 or self.plan.tables or self.plan.with_role("region"):
            return None
        extras = self._supplies.settled
        if len(self.plan.stages) != 1 or any(value is None for value in extras):
            return lambda *arrays: self.run((*arrays, *constants), None)[0]
        ((shape, dtype),) = self.results
        threaded, settled = self._threaded, self._prepared(None)
        empty: Callable[[tuple[int, ...], DType], Array] = aligned_empty if self._traffic >= ALIGNED_FROM else np.empty

        def call(*arrays: Array) -> Array:
            result = empty(shape, dtype)
            (self._prepared(None) if threaded else settled)[0]((*arrays, *constants, result, *extras), ())
            return result

        return call
