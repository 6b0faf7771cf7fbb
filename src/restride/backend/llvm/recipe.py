"""A plan with symbolic sizes, scheduled once. For each new set of sizes, native code fills in its tables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.bands import Band
from restride._support.dtypes import Array, DType
from restride._support.errors import RefusalError
from restride._support.layout import address_of
from restride._support.symbolic import Derivation, fixed, is_symbolic
from restride.arrays import aligned_empty
from restride.arrays.numpy import ALIGNED_FROM
from restride.backend import llvm
from restride.backend.llvm import bands, pool, resample
from restride.backend.llvm.formulas import Evaluator
from restride.backend.llvm.ir import WORD
from restride.backend.llvm.reduce import reducing_tables
from restride.backend.llvm.scan import scanning_tables
from restride.backend.llvm.table import Table
from restride.backend.llvm.target import host
from restride.backend.llvm.tuning import tuning_for
from restride.backend.llvm.workspaces import workspace
from restride.plan.model import SCRATCH_ROLES, Plan, ReduceStage, ResampleStage, ScanStage, Stage, WriteStage
from restride.plan.strips import strips_of

_MOST_STRIPS = 256  # each has words of its own; a job with more is long enough to be planned by itself


class Filled:
    """One band of a call, in the forms that a recipe needs."""

    def __init__(self, band: Band, size: int) -> None:
        self.band, self.facts = band, (band.taps, band.bits, int(band.is_identity(size)))
        self.envelope = np.concatenate([[2 * band.length], band.envelope()]).astype(np.int64)
        self._tables: dict[DType, Array] = {}

    def table(self, entry: DType) -> Array:
        if entry not in self._tables:
            self._tables[entry] = bands.band_table(self.band, entry)
        return self._tables[entry]


class _Made(NamedTuple):
    """A buffer that each run makes. Its shape is a stretch of the header."""

    position: int
    make: Callable[..., Array]
    shape: slice
    dtype: DType


class _Run(NamedTuple):
    """`chunks` and `share_bytes` are positions in the header. Only a resize has `bands`, and a workspace."""

    table: Table
    chunks: int
    share_bytes: int = 0
    strip: int = 0
    bands: tuple[tuple[int, DType], ...] = ()


class Recipe:
    """It runs on the plan's sources, and gives new results of `shapes`. Raises RefusalError if the plan cannot be one.

    The derivation's outputs are a header of the few numbers that Python needs, and then the words of each table.
    `misalignments` say how far past a cache line each result begins, or are -1 for results that the recipe makes.
    It may be run on up to `threads` threads, or with None on the calling thread alone.
    """

    def __init__(
        self,
        plan: Plan,
        shapes: Sequence[Sequence[int]],
        misalignments: Sequence[int],
        derivation: Derivation,
        threads: int | None,
    ) -> None:
        if plan.tables or plan.with_role("region") or llvm.refusal(plan, None):
            raise RefusalError("the host has a part in running the plan")
        self._header: list[Any] = []
        self._sources, self._outputs = len(plan.with_role("source")), len(plan.with_role("output"))
        self._constants = [buffer.value for buffer in plan.buffers[self._sources :]]
        results = dict(enumerate(shapes, self._sources))
        self._misalignments = dict(enumerate(misalignments, self._sources))
        self._made = [
            _Made(
                position,
                _counting if buffer.role == "iota" else aligned_empty,
                self._noted(*results.get(position, buffer.shape)),
                buffer.dtype,
            )
            for position, buffer in enumerate(plan.buffers)
            if buffer.role in ("output", "iota", *SCRATCH_ROLES)
        ]
        for position, buffer in enumerate(plan.buffers):
            if is_symbolic(buffer.value):
                self._made.append(_Made(position, np.array, self._noted(buffer.value), buffer.dtype))  # type: ignore[arg-type]
                self._constants[position - self._sources] = None
        self._runs = [run for stage in plan.stages for run in self._runs_of(plan, stage, threads or 1)]
        words, self._offsets, self.threads = [*self._header], [], threads
        for run in self._runs:
            self._offsets.append((1 + len(words)) * WORD)
            words += run.table.words.tolist()
            del run.table.words  # the table stays for the sake of its kernels
        self._header_size = len(self._header)
        self.evaluate = Evaluator(derivation.formulas(words, keeps_errors=False))
        del self._header, self._misalignments

    def _noted(self, *numbers: int) -> slice:
        self._header += numbers
        return slice(len(self._header) - len(numbers), len(self._header))

    def _run_of(self, table: Table) -> _Run:
        chunks, table.chunks = table.chunks, 0
        return _Run(table, self._noted(chunks).start)

    def _misalignment(self, plan: Plan, buffer: int) -> int | None:
        given = fixed(self._misalignments.get(buffer, -1))
        return given if given >= 0 else 0 if plan.buffers[buffer].nbytes >= ALIGNED_FROM else None

    def _runs_of(self, plan: Plan, stage: Stage, threads: int) -> list[_Run]:
        if isinstance(stage, WriteStage):
            writing = llvm.Writing(plan, stage, threads)
            first, *rest = [self._misalignment(plan, at) for at in (stage.buffer, *stage.also) if writing.streams] or [
                None
            ]
            return [self._run_of(writing.table(None if rest and {first, *rest} != {0} else first))]
        if isinstance(stage, ReduceStage):
            return list(map(self._run_of, reducing_tables(plan, stage, host(), tuning_for(host()), threads)))
        if isinstance(stage, ScanStage):
            return list(map(self._run_of, scanning_tables(plan, stage, host(), tuning_for(host()), threads)))
        if not isinstance(stage, ResampleStage):
            raise RefusalError("overlapping windows are sorted into bins for each size")
        every, others = strips_of(plan, stage)
        if sum(len(strips.starts) for strips in every) > _MOST_STRIPS:
            raise RefusalError("there are too many strips")
        table, share_bytes, entries = resample.resizing(plan, stage, every, host(), threads)
        tables = tuple([(band.number, entry) for (_, band), entry in zip(stage.passes, entries)])  # type: ignore[attr-defined]
        resize = self._run_of(table)._replace(
            share_bytes=self._noted(share_bytes).start, strip=stage.strip, bands=tables
        )
        borders = stage.writes._replace(boxes=tuple(others), partial=True)
        return [resize, *(self._runs_of(plan, borders, threads) if others else ())]

    def run(
        self, words: Array, sources: Sequence[Array], outs: Sequence[Array], filled: Sequence[Filled], threads: int
    ) -> list[Array]:
        """`words` are what `evaluate` gave for these sources."""
        header, address = words[1 : 1 + self._header_size].tolist(), address_of(words)
        buffers: list[Any] = [*sources, *outs, *self._constants[len(outs) :]]
        for position, make, shape, dtype in self._made[len(outs) :]:
            buffers[position] = make(header[shape], dtype)
        for run, offset in zip(self._runs, self._offsets):
            tables = [filled[number].table(entry) for number, entry in run.bands]
            if tables:
                buffers[run.strip] = workspace(header[run.share_bytes], self.threads or 1)
            pool.run(address + offset, (*buffers, *tables), min(threads, header[run.chunks]))
        return buffers[self._sources : self._sources + self._outputs]


def _counting(shape: Sequence[int], dtype: DType) -> Array:
    return np.arange(shape[0], dtype=dtype)
