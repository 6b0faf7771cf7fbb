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
from restride.tiling.axes import OutAxis, moved_axes
from restride.tiling.job import Form, Job, blend_for, for_each, nested_like, outline, returned_array
from restride.tiling.layout import OP
from restride.tiling.steps import Step
from restride.tiling.tiles import Batch
from restride.tiling.workspace import Workspace

_STARTS_SHOWN = 16


class Model:
    """`sources` has the workspace of each input, and `workspace` is that of the results."""

    def __init__(self, job: Job, sources: Sequence[Workspace], workspace: Workspace) -> None:
        self._job, self._sources, self._workspace = job, sources, workspace
        self.nesting: Any = None
        """That of the first results, with True for each array."""
        self.forms: list[Form] = []
        self._tiles: list[tuple[tuple[int, ...], DType]] = []
        """As the function returns them."""

    def __call__(self, batch: Batch) -> list[Any]:
        """The function's results as working arrays, in the order in which it first gave them. This uses `batch` up."""
        results = (self._averaged if self._job.flips else self._once)(batch.inputs, batch.starts)
        batch.inputs.clear()
        return results

    def _averaged(self, batches: Sequence[Any], starts: Array) -> list[Any]:
        job, totals = self._job, {}
        subsets = [s for size in range(len(job.flips) + 1) for s in itertools.combinations(job.flips, size)]
        for subset in subsets:
            # The function may change its input and reuse its output, so each call gets copies and is added at once.
            mirrors = [Step(steps.mirrored, _batch_axes(given.axes, subset)) for given in job.inputs]
            results = self._once([mirror(batch) for mirror, batch in zip(mirrors, batches)], starts)
            reductions = for_each(job.reduce, self.nesting, "reduce")
            blends = [_mean_of(len(subsets), form.dtype, reduce) for form, reduce in zip(self.forms, reductions)]
            for number, (result, blend) in enumerate(zip(results, blends)):
                if not subset:
                    blend.check(f"{OP} with flips")
                    totals[number] = [self._workspace.bring(identity_of(t.reduce, t.dtype)) for t in blend.totals]
                axes = _batch_axes(self.forms[number].axes, subset)
                totals[number] = [
                    Step(steps.merged_mirror, blend, position, axes)(total, result)
                    for position, total in enumerate(totals[number])
                ]
        return [Step(steps.averaged, blend, len(subsets))(*totals[number]) for number, blend in enumerate(blends)]

    def _once(self, batches: Sequence[Any], starts: Array) -> list[Any]:
        job, given = self._job, [tuple(batch.shape) for batch in batches]
        shown = [workspace.present(batch) for workspace, batch in zip(self._sources, batches)]
        positions = [self._positions(starts)] if job.positions else []
        try:
            results = job.fn(nested_like(job.nesting, shown), *positions)
        except Exception as error:
            error.add_note(f"{OP}: fn raised this on {self._described(starts)}")
            raise
        arrays = [results] if self.nesting is True and is_array(results) else self._arrays_in(results, starts, given)
        for array, (shape, dtype) in zip(arrays, self._tiles):
            now, dtype_now = describe(array)
            _check_count(given[0], now)
            if (now[1:], dtype_now) != (shape, dtype):
                raise (ShapeError if now[1:] != shape else TypeError)(
                    f"{OP}: fn first gave {dtype} tiles of shape {shape}, and then {dtype_now} tiles of shape "
                    f"{now[1:]}, for {self._described(starts)}"
                )
        return [
            array if len(array.shape) > len(form.shape) else array.reshape((len(starts), *form.shape))
            for array, form in zip(map(self._workspace.bring, arrays), self.forms)
        ]

    def _positions(self, starts: Array) -> Array:
        """Both copies of a tile that crosses the ends of a periodic axis have one position, and so one result."""
        positions = np.array(starts[:, np.argsort(self._job.order)], INT64, order="C")
        for column, axis in enumerate(self._job.named):
            if axis.is_periodic and not axis.fits_one_tile:
                positions[:, column] %= axis.size
        return positions

    def _learn(self, results: Any, given: Sequence[tuple[int, ...]]) -> None:
        job, described = self._job, [describe(array) for array in leaves_of(results)]
        if not described:
            raise TypeError(f"{OP}: fn must return at least one array, not {results!r}")
        nesting = map_leaves(lambda _: True, results)
        may_change_rank = len(job.inputs) > 1 or nesting is not True
        inputs = {key: number for number, key in enumerate(_keys(job.nesting)) if key is not None}
        out_axes, workspace, forms = for_each(job.out_axis, nesting, "out_axis"), self._workspace, []
        for array, out_axis, key in zip(leaves_of(results), out_axes, _keys(nesting)):
            form = self._form(given, *describe(array), out_axis, inputs.get(key), may_change_rank)
            forms.append(form._replace(is_plain=workspace.is_numpy or workspace.is_plain(workspace.bring(array))))
        self.forms = forms
        self._tiles, self.nesting = [(shape[1:], dtype) for shape, dtype in described], nesting

    def _form(
        self,
        given: Sequence[tuple[int, ...]],
        result: tuple[int, ...],
        dtype: DType,
        out_axis: OutAxis | None,
        namesake: int | None,
        may_change_rank: bool,
    ) -> Form:
        """`given` and `result` are shapes of batches. `namesake` is the input that has the result's key."""
        job, tile = self._job, list(result[1:])
        turned = f"{OP}: fn turned a batch of shape {given[0]} into {result}"
        rank = len(tile) + (out_axis.added if out_axis else 0)
        alike = [number for number, x in enumerate(job.inputs) if x.rank == rank]
        like = namesake if namesake is not None and (namesake in alike or out_axis) else [*alike, 0][0]
        if out_axis is not None:
            _check_count(given[0], result)
            axes = out_axis.placed(rank, job.inputs[like].axes)
            if axes is None:
                raise ShapeError(f"{turned}, and out_axis={out_axis.entries} does not name distinct axes of one tile")
            for axis in sorted(axis for axis, entry in zip(axes, out_axis.entries) if entry is None):
                tile.insert(axis, 1)
            return Form(tuple(tile), dtype, axes, out_axis, like)
        usual = job.inputs[like].axes if alike else job.axes_of(rank) if may_change_rank else None
        if usual is None:
            raise ShapeError(f"{turned}; it must keep the rank, unless out_axis says where the tiled axes are")
        _check_count(given[0], result)
        if (moved := moved_axes(job.named, usual, given[like][1:], tile)) is not None:
            raise ShapeError(
                f"{turned}, which looks as if it moved the tiled axes: pass out_axis={moved}. "
                f"If it left them in place and changed their scale, pass out_axis={tuple(usual)}"
            )
        return Form(tuple(tile), dtype, usual, None, like)

    def _arrays_in(self, results: Any, starts: Array, given: Sequence[tuple[int, ...]]) -> list[Any]:
        """In the order in which the function first gave them."""
        results = dict(results) if isinstance(results, Mapping) else results
        results = map_leaves(lambda leaf: returned_array(leaf, "fn"), results)
        if self.nesting is None:
            self._learn(results, given)
        if map_leaves(lambda _: True, results) != self.nesting:
            raise TypeError(
                f"{OP}: fn first gave {outline(self.nesting)}, and then {outline(results)} that is nested otherwise, "
                f"for {self._described(starts)}"
            )
        return leaves_of(in_order_of(self.nesting, results, "the result of fn"))

    def _described(self, starts: Array) -> str:
        shown = ", ".join(str(tuple(start)) for start in starts[:_STARTS_SHOWN].tolist())
        if len(starts) > _STARTS_SHOWN:
            shown += f", ... {tuple(starts[-1].tolist())}"
        tiles = "the tile that starts" if len(starts) == 1 else f"the {len(starts)} tiles that start"
        return f"{tiles} at position {shown} on axes {tuple(axis.axis for axis in self._job.cuts())}"


def _check_count(given: tuple[int, ...], result: tuple[int, ...]) -> None:
    if result[:1] != given[:1]:
        raise ShapeError(f"{OP}: fn turned a batch of shape {given} into {result}; it must keep the number of tiles")


def _keys(nesting: Any) -> list[Any]:
    """For each array, its key if it is an item of a dict at the top."""
    if not isinstance(nesting, dict):
        return [None] * len(leaves_of(nesting))
    return [key if leaves_of(item) == [item] else None for key, item in nesting.items() for _ in leaves_of(item)]


def _mean_of(count: int, dtype: DType, reduce: str | None) -> Blend:
    blend = blend_for("nanmean" if reduce == "nanmean" else "mean", dtype, weighted=False)
    return replace(blend, share=headroom.share_of(count)) if blend.may_overflow else blend


def _batch_axes(axes: Sequence[int], subset: Sequence[int]) -> tuple[int, ...]:
    return tuple([axes[position] + 1 for position in subset])
