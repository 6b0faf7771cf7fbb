"""The checked arguments of one call, and what follows from them once the function has run."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from restride._support.dtypes import Array, DType
from restride._support.errors import ShapeError
from restride._support.trees import leaves_of, map_leaves
from restride.arrays import describe, is_array
from restride.frontend.tensor import Tensor
from restride.tiling.layout import OP, Cuts, Places, place
from restride.tiling.weights import WEIGHTED, tile_weights


class Product(NamedTuple):
    """One of the arrays that the function makes of a tile: where it lands, and how it is merged and finished."""

    shape: tuple[int, ...]
    dtype: DType
    places: Sequence[Places]
    reduce: str
    weights: Array | None
    finish: Callable[[Any], Any] | None
    runs: Array | None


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

    def products(self, results: Any) -> list[Product]:
        """From what the function returned for one batch."""
        options = zip(
            leaves_of(results), for_each(self.reduce, results, "reduce"), for_each(self.finish, results, "finish")
        )
        return [self._product(*option) for option in options]

    def _product(self, tiles: Any, reduce: str | None, finish: Callable[[Any], Any] | None) -> Product:
        (_, *shape), dtype = describe(tiles)
        axes, reduce = self.axes_of(len(shape)), reduce or "mean"
        assert axes is not None
        places = [place(axis, shape[axis.axis]) for axis in self.cuts(axes)]
        if reduce == "last" and self.runs is None:
            places = [axis.without_overlap() for axis in places]
        weights = None
        if self.weights is not None and reduce in WEIGHTED:
            named = [cuts._replace(axis=axis) for cuts, axis in zip(self.named, axes)]
            weights = tile_weights(self.weights, named, [shape[axis] for axis in axes], len(shape))
        return Product(tuple(shape), dtype, places, reduce, weights, finish, self.runs)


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
    if is_array(out) and not is_array(results):
        raise TypeError(f"{OP}: out= is one array, and fn returned {outline(results)}")
    return for_each(out, results, "out=")


def returned_array(value: Any, name: str) -> Any:
    if isinstance(value, Tensor):
        return value.compute()
    if not is_array(value):
        others = ", or a tuple or dict of them" if name == "fn" else ""
        raise TypeError(f"{OP}: {name} must return one array{others}, not a {type(value).__name__}")
    return value


def check_rank(job: Job, given: tuple[int, ...], result: tuple[int, ...], is_nested: bool) -> None:
    """Only among several arrays may a result have another rank than the input."""
    fits = job.axes_of(len(result) - 1) is not None if is_nested else len(result) == len(given)
    if not fits or result[0] != given[0]:
        raise ShapeError(
            f"{OP}: fn turned a batch of shape {given} into {result}; it must keep the rank and the number of tiles"
        )
