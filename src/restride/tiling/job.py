"""The checked arguments of one call, and what follows from them once the function has run."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array, DType, is_inexact
from restride._support.errors import ShapeError
from restride._support.trees import leaves_of, map_leaves
from restride.arrays import is_array
from restride.frontend.functions import pad
from restride.frontend.tensor import Tensor
from restride.ops.blending import Blend
from restride.tiling.axes import OutAxis
from restride.tiling.layout import OP, Box, Cuts, Places, place, place_one_cell
from restride.tiling.weights import WEIGHTED, tile_weights


class Form(NamedTuple):
    """One of the arrays that the function makes of a tile, with an axis of extent 1 for each None in its `out_axis`.

    `axes` are the tiled ones, in the caller's order. `like` is the number of the input that it takes after.
    """

    shape: tuple[int, ...]
    dtype: DType
    axes: Sequence[int]
    out_axis: OutAxis | None
    like: int
    is_plain: bool = True
    """Whether it is only bytes on the host, with no part in autograd."""

    def has_one_cell(self, position: int) -> bool:
        """Whether a tile gives one value along that entry of `axes`."""
        return self.out_axis is not None and self.out_axis.entries[position] is None


class Product(NamedTuple):
    """One of those arrays: where it lands, and how it is merged and finished."""

    shape: tuple[int, ...]
    dtype: DType
    places: Sequence[Places]
    blend: Blend
    weights: Array | None
    finish: Callable[[Any], Any] | None
    runs: Array | None
    empty: Array
    is_plain: bool

    def within(self, cells: Sequence[range]) -> tuple[Box, "Product"]:
        """The tiles that land on a box of the result, and the product whose result is that box alone."""
        tiles = tuple([axis.touching(span) for axis, span in zip(self.places, cells)])
        places = [axis.within(span) for axis, span in zip(self.places, cells)]
        return tiles, self._replace(places=places, runs=None if self.runs is None else self.runs[tiles])


class Input(NamedTuple):
    """One array of `x`: its rank, its tiled axes in the caller's order, and the value that pads it."""

    rank: int
    axes: Sequence[int]
    fill: Array


class Job(NamedTuple):
    """`named` has the tiled axes of the first input in the caller's order, which weights and positions follow.

    Tiles are numbered in the C order of that input. `runs` has a cell for each tile, in that order, or is None if all
    run. `flips` are positions in `named`. `nesting` is that of `x`, with a number for each array.
    """

    fn: Callable[..., Any]
    named: Sequence[Cuts]
    inputs: Sequence[Input]
    nesting: Any
    counts_from_the_end: bool
    batch_size: int
    reduce: Any
    weights: str | Array | None
    finish: Any
    runs: Array | None
    positions: bool
    flips: Sequence[int]
    out_axis: Any
    empty: Any
    workers: int

    @property
    def order(self) -> list[int]:
        """Positions in `named`, from the slowest axis of the sweep to the fastest."""
        return sorted(range(len(self.named)), key=lambda position: self.named[position].axis)

    def cuts(self, axes: Sequence[int] | None = None) -> list[Cuts]:
        """In the order of the sweep, for an array with these tiled axes, or for the first input."""
        return [self.named[at] if axes is None else self.named[at]._replace(axis=axes[at]) for at in self.order]

    @property
    def counts(self) -> list[int]:
        return [len(axis.starts) for axis in self.cuts()]

    @property
    def tile_count(self) -> int:
        return math.prod(self.counts) if self.runs is None else int(self.runs.sum())

    def axes_of(self, rank: int) -> Sequence[int] | None:
        """The tiled axes of a result of this rank, if it can have them."""
        like = next((given.axes for given in self.inputs if given.rank == rank), None)
        return like or axes_at_rank(self.inputs[0], rank, self.counts_from_the_end)

    def grain(self, forms: Sequence[Form]) -> list[int]:
        """For each of `named`, what a tile's start must be a multiple of to land on a whole cell of every result."""
        return [
            math.lcm(*[axis.grain(form.shape[form.axes[at]]) for form in forms if not form.has_one_cell(at)])
            for at, axis in enumerate(self.named)
        ]

    def on_grain(self, grain: Sequence[int]) -> "Job":
        return self._replace(named=[axis.on_grain(cells) for axis, cells in zip(self.named, grain)])

    def products(self, nesting: Any, forms: Sequence[Form]) -> list[Product]:
        """`nesting` is that of the function's results."""
        options = [for_each(getattr(self, name), nesting, name) for name in ("reduce", "finish", "empty")]
        return [self._product(*option) for option in zip(forms, *options)]

    def _product(self, form: Form, reduce: str | None, finish: Callable[[Any], Any] | None, empty: Any) -> Product:
        shape, dtype, axes, *_ = form
        reduce = reduce or "mean"
        places = [
            place_one_cell(axis) if form.has_one_cell(at) else place(axis, shape[axis.axis])
            for at, axis in zip(self.order, self.cuts(axes))
        ]
        if reduce == "last" and self.runs is None:
            places = [axis.without_overlap() for axis in places]
        weights = None
        if self.weights is not None and reduce in WEIGHTED:
            named = [cuts._replace(axis=axis) for cuts, axis in zip(self.named, axes)]
            weights = tile_weights(self.weights, named, [shape[axis] for axis in axes], len(shape))
        blend = blend_for(reduce, dtype, weights is not None)
        blend.check(OP)
        empty = one_value(empty, dtype, "empty")
        return Product(shape, dtype, places, blend, weights, finish, self.runs, empty, form.is_plain)


def blend_for(reduce: str, dtype: DType, weighted: bool) -> Blend:
    if reduce == "nanmean":
        return Blend(dtype, "mean", weighted, skips_nan=is_inexact(dtype))
    return Blend(dtype, reduce, weighted)


def one_value(value: Any, dtype: DType, name: str) -> Array:
    """The argument called `name`, as `pad` would take it for an array of `dtype`."""
    if value is None or (type(value) is int and value == 0):
        return np.zeros((), dtype)
    if np.ndim(value) and not dtype.names:
        raise ShapeError(f"{OP}: {name} must be one value for each array, not {value!r}")
    try:
        return np.asarray(pad(np.zeros(0, dtype), (1, 0), constant_values=value)).reshape(())
    except (TypeError, ValueError, OverflowError) as error:
        error.add_note(f"{OP}: this is about {name}={value!r}, for an array of {dtype}")
        raise


def axes_at_rank(first: Input, rank: int, counts_from_the_end: bool) -> list[int] | None:
    """The tiled axes of another array. One that has no others has them in the order of `first`."""
    if rank == len(first.axes):
        return [sorted(first.axes).index(axis) for axis in first.axes]
    axes = [axis + (rank - first.rank) * counts_from_the_end for axis in first.axes]
    return axes if all(0 <= axis < rank for axis in axes) else None


def for_each(option: Any, structure: Any, name: str) -> list[Any]:
    """The part of `option` for each array of `structure`. One value serves all, and a missing key gives None."""
    if not isinstance(option, tuple | list | dict):
        return [option] * len(leaves_of(structure))
    if isinstance(option, dict) and isinstance(structure, dict) and option.keys() <= structure.keys():
        pairs = [(option.get(key), item) for key, item in structure.items()]
    elif not isinstance(option, dict) and isinstance(structure, tuple | list) and len(option) == len(structure):
        pairs = list(zip(option, structure))
    else:
        raise ValueError(f"{OP}: {name} is {outline(option)}, which does not match {outline(structure)}")
    return [leaf for part, item in pairs for leaf in for_each(part, item, name)]


def outline(structure: Any) -> str:
    if isinstance(structure, dict):
        return f"a dict with the keys {list(structure)}"
    return f"a {type(structure).__name__} of {len(structure)}" if isinstance(structure, tuple | list) else "one array"


def nested_like(structure: Any, leaves: Sequence[Any]) -> Any:
    if not isinstance(structure, tuple | list | dict):
        return leaves[0]
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), structure)


def outs_for(out: Any, results: Any) -> list[Any]:
    if is_array(out) and isinstance(results, tuple | list | dict):
        raise TypeError(f"{OP}: out= is one array, and fn returned {outline(results)}")
    return for_each(out, results, "out=")


def returned_array(value: Any, name: str) -> Any:
    if isinstance(value, Tensor):
        return value.compute()
    if not is_array(value):
        others = ", or a tuple or dict of them" if name == "fn" else ""
        raise TypeError(f"{OP}: {name} must return one array{others}, not a {type(value).__name__}")
    return value
