"""Calling the user's function on a batch: its structure, positions and mirror images, and checks of what comes back."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from restride._support.dtypes import INT64, Array, DType
from restride._support.errors import ShapeError
from restride._support.reductions import identity_of
from restride._support.trees import in_order_of, leaves_of, map_leaves
from restride.arrays import describe, is_array
from restride.ops import headroom
from restride.ops.blending import Blend
from restride.tiling import steps
from restride.tiling.job import Job, check_rank, nested_like, outline, returned_array
from restride.tiling.layout import OP
from restride.tiling.steps import Step
from restride.tiling.workspace import Workspace

_STARTS_SHOWN = 16


class Model:
    """`sources` has the workspace of each input, and `workspace` is that of the results."""

    def __init__(self, job: Job, sources: Sequence[Workspace], workspace: Workspace) -> None:
        self._job, self._sources, self._workspace = job, sources, workspace
        self._nesting: Any = None
        """That of the first results, with True for each array."""
        self._tiles: list[tuple[tuple[int, ...], DType]] = []

    def __call__(self, batches: Sequence[Any], starts: Array) -> Any:
        """The function's results as working arrays, nested as it first gave them. `starts` are in the sweep's order."""
        results = self._averaged(batches, starts) if self._job.flips else self._once(batches, starts)
        return nested_like(self._nesting, results)

    def _averaged(self, batches: Sequence[Any], starts: Array) -> list[Any]:
        job, totals = self._job, {}
        subsets = [s for size in range(len(job.flips) + 1) for s in itertools.combinations(job.flips, size)]
        for subset in subsets:
            # The function may change its input and reuse its output, so each call gets copies and is added at once.
            mirrors = [Step(steps.mirrored, _batch_axes(given.axes, subset)) for given in job.inputs]
            results = self._once([mirror(batch) for mirror, batch in zip(mirrors, batches)], starts)
            blends = [_mean_of(len(subsets), dtype) for _, dtype in self._tiles]
            for number, (result, blend) in enumerate(zip(results, blends)):
                if not subset:
                    blend.check(f"{OP} with flips")
                    totals[number] = [self._workspace.bring(identity_of(t.reduce, t.dtype)) for t in blend.totals]
                axes = _batch_axes(job.axes_of(len(result.shape) - 1) or (), subset)
                totals[number] = [
                    Step(steps.merged_mirror, blend, position, axes)(total, result)
                    for position, total in enumerate(totals[number])
                ]
        return [Step(steps.averaged, blend, len(subsets))(*totals[number]) for number, blend in enumerate(blends)]

    def _once(self, batches: Sequence[Any], starts: Array) -> list[Any]:
        job, given = self._job, tuple(batches[0].shape)
        shown = [workspace.present(batch) for workspace, batch in zip(self._sources, batches)]
        positions = [np.array(starts[:, np.argsort(job.order)], INT64, order="C")] if job.positions else []
        try:
            results = job.fn(nested_like(job.nesting, shown), *positions)
        except Exception as error:
            error.add_note(f"{OP}: fn raised this on {self._described(starts)}")
            raise
        arrays = [results] if self._nesting is True and is_array(results) else self._arrays_in(results, starts)
        for array, (shape, dtype) in zip(arrays, self._tiles):
            (*now,), dtype_now = describe(array)
            check_rank(job, given, tuple(now), len(job.inputs) > 1 or self._nesting is not True)
            if (tuple(now[1:]), dtype_now) != (shape, dtype):
                raise (ShapeError if tuple(now[1:]) != shape else TypeError)(
                    f"{OP}: fn first gave {dtype} tiles of shape {shape}, and then {dtype_now} tiles of shape "
                    f"{tuple(now[1:])}, for {self._described(starts)}"
                )
        return [self._workspace.bring(array) for array in arrays]

    def _learn(self, results: Any) -> None:
        self._tiles = [(shape[1:], dtype) for shape, dtype in map(describe, leaves_of(results))]
        if not self._tiles:
            raise TypeError(f"{OP}: fn must return at least one array, not {results!r}")
        self._nesting = map_leaves(lambda _: True, results)

    def _arrays_in(self, results: Any, starts: Array) -> list[Any]:
        """In the order in which the function first gave them."""
        results = dict(results) if isinstance(results, Mapping) else results
        results = map_leaves(lambda leaf: returned_array(leaf, "fn"), results)
        if self._nesting is None:
            self._learn(results)
        if map_leaves(lambda _: True, results) != self._nesting:
            raise TypeError(
                f"{OP}: fn first gave {outline(self._nesting)}, and then {outline(results)} that is nested otherwise, "
                f"for {self._described(starts)}"
            )
        return leaves_of(in_order_of(self._nesting, results, "the result of fn"))

    def _described(self, starts: Array) -> str:
        shown = ", ".join(str(tuple(start)) for start in starts[:_STARTS_SHOWN].tolist())
        if len(starts) > _STARTS_SHOWN:
            shown += f", ... {tuple(starts[-1].tolist())}"
        tiles = "the tile that starts" if len(starts) == 1 else f"the {len(starts)} tiles that start"
        return f"{tiles} at position {shown} on axes {tuple(axis.axis for axis in self._job.cuts())}"


def _mean_of(count: int, dtype: DType) -> Blend:
    blend = Blend(dtype, "mean", weighted=False)
    return replace(blend, share=headroom.share_of(count)) if blend.may_overflow else blend


def _batch_axes(axes: Sequence[int], subset: Sequence[int]) -> tuple[int, ...]:
    return tuple([axes[position] + 1 for position in subset])
