"""Checking the arguments of `map_tiles` that describe its inputs."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from restride._support.dtypes import Array
from restride._support.errors import ShapeError
from restride._support.kinds import is_from
from restride._support.trees import leaves_of
from restride.arrays import adapter, is_array
from restride.frontend.tensor import Tensor, as_array, to_nodes
from restride.graph import Source
from restride.ops.arguments import integer, integers, several_axes
from restride.ops.padding import modes_for
from restride.tiling import aligning, files
from restride.tiling.job import Input, axes_at_rank, for_each, nested_like, one_value
from restride.tiling.labelled import is_labelled, numbered
from restride.tiling.layout import OP, Cuts
from restride.tiling.masks import selected_tiles
from restride.tiling.reading import arrays_behind, described


def sources_in(x: Any, cleanup: ExitStack) -> tuple[list[Any], Any]:
    """The arrays in `x`, and its nesting. A list is one array, and so is a tuple of numbers or of sequences of them."""
    is_nested = isinstance(x, dict) or (isinstance(x, tuple) and any(map(_is_data, leaves_of(x))))
    if not is_nested:
        return [source(x, cleanup)], 0
    parts = [sources_in(item, cleanup) for item in (x.values() if isinstance(x, dict) else x)]
    if not parts:
        raise ValueError(f"{OP}: x must hold at least one array")
    arrays, nestings = [array for part in parts for array in part[0]], [part[1] for part in parts]
    if isinstance(x, dict):
        return arrays, dict(zip(x, nestings))
    return arrays, getattr(type(x), "_make", tuple)(nestings)


def _is_data(value: object) -> bool:
    is_file = is_from(value, "nibabel") or is_from(value, "tifffile")
    return is_file or isinstance(value, Tensor) or is_array(value)


def source(x: Any, cleanup: ExitStack) -> Any:
    """An array, or a lazy tensor of known shape that is more than one array."""
    if not isinstance(x, Tensor):
        return as_array(files.array_in(x, cleanup))
    arrays, node = arrays_behind(x), to_nodes(x)
    if isinstance(node, Source):
        return files.array_in(node.data, cleanup)
    return x.compute() if any(adapter(array).name == "dask" for array in arrays) else x.reshape(x.infer())


def counts_from_the_end(axis: Any) -> bool:
    return axis is None or all(not isinstance(item, str) and item < 0 for item in np.ravel(np.array(axis, object)))


def with_modes(cuts: Sequence[Cuts], mode: Any, rank: int, has_seams: bool) -> list[Cuts]:
    """`mode` has one entry for all axes, for each tiled one, or for each axis of the array."""
    if isinstance(mode, tuple | list) and len(mode) == rank != len(cuts):
        mode = [mode[axis.axis] for axis in cuts]
    cuts = [axis._replace(mode=name) for axis, name in zip(cuts, modes_for(mode, len(cuts), OP))]
    return [axis.around() if axis.mode == "wrap" and not has_seams else axis for axis in cuts]


def at_least_one(value: Any, name: str) -> int:
    count: Any = integer(value, OP, name)
    if count < 1:
        raise ShapeError(f"{OP}: {name} must be at least 1, not {count}")
    return count


def checked_inputs(xs: Sequence[Any], nesting: Any, cuts: Sequence[Cuts], axis: Any, fill: Any) -> list[Input]:
    inputs: list[Input] = []
    sizes = [tiled.size for tiled in cuts]
    for x, value in zip(xs, [fill] if nesting == 0 else for_each(fill, nesting, "fill")):
        shape, dtype = described(x)
        axes: Sequence[int] | None = [tiled.axis for tiled in cuts]
        names = aligning.tiled_names(xs, inputs) if is_labelled(x) else None
        if names is not None:
            axes = aligning.axes_named(x, names, "an array of x")
        elif inputs:
            axes = axes_at_rank(inputs[0], len(shape), counts_from_the_end(axis))
        if axes is None or [shape[position] for position in axes] != sizes:
            shapes = nested_like(nesting, [described(x)[0] for x in xs])
            raise ShapeError(
                f"{OP}: the arrays of x must agree on the tiled axes{f' {names}' if names else ''}, "
                f"of extents {sizes}, but are {shapes}"
            )
        inputs.append(Input(len(shape), axes, one_value(value, dtype, "fill")))
    return inputs


def checked_flips(flips: Any, cuts: Sequence[Cuts], x: Any) -> list[int]:
    """The positions in `cuts` of the axes that are mirrored."""
    if flips is None:
        return []
    tiled = [axis.axis for axis in cuts]
    axes = several_axes(integers(numbered(flips, x, "flips"), OP, "flips"), len(described(x)[0]), OP)
    if not set(axes) <= set(tiled):
        raise ShapeError(f"{OP}: flips must list tiled axes, which are {tuple(tiled)}, not {flips!r}")
    return [tiled.index(axis) for axis in axes]


def tiles_to_run(where: Any, cuts: Sequence[Cuts], cleanup: ExitStack) -> Array | None:
    """A cell for each tile, in the order of the sweep. None if all of them run."""
    if where is None:
        return None
    runs = selected_tiles(source(where, cleanup), cuts).transpose(np.argsort([axis.axis for axis in cuts]))
    return None if runs.all() else np.ascontiguousarray(runs)
