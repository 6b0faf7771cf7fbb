"""Where the tiled axes are in what the function returns."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from restride._support.errors import ShapeError
from restride.tiling.layout import OP, Cuts


@dataclass(frozen=True)
class OutAxis:
    """The `out_axis` of one result. It is not a tuple, so that it is a leaf where options are nested."""

    entries: tuple[int | None, ...]

    @property
    def added(self) -> int:
        return self.entries.count(None)

    def placed(self, rank: int, given: Sequence[int]) -> list[int] | None:
        """The tiled axes of a result of `rank`, which counts the added ones. None if it cannot have them.

        An added axis goes where the input has it, among the axes `given`, or as near to that as the rank allows.
        """
        own = rank - self.added
        named = [entry for entry in self.entries if entry is not None]
        if own < 0 or not all(-own <= entry < own for entry in named) or len({e % own for e in named}) < len(named):
            return None
        wanted = sorted(axis for axis, entry in zip(given, self.entries) if entry is None)
        added = {axis: min(axis, own + earlier) for earlier, axis in enumerate(wanted)}
        others = [axis for axis in range(rank) if axis not in added.values()]
        return [added[axis] if entry is None else others[entry] for axis, entry in zip(given, self.entries)]


def checked_out_axis(out_axis: Any, count: int) -> Any:
    """The same nesting, with an `OutAxis` or None for each result."""
    if out_axis is None:
        return None
    if isinstance(out_axis, dict):
        return {key: checked_out_axis(item, count) for key, item in out_axis.items()}
    entries = list(out_axis) if isinstance(out_axis, tuple | list | range | np.ndarray) else [out_axis]
    if any(isinstance(entry, tuple | list | dict) for entry in entries):
        return tuple([checked_out_axis(entry, count) for entry in entries])
    if not all(entry is None or isinstance(entry, int | np.integer) for entry in entries):
        raise TypeError(f"{OP}: each entry of out_axis must be an int or None, not {out_axis!r}")
    if len(entries) != count:
        raise ShapeError(f"{OP}: out_axis must have an entry for each of the {count} tiled axes, not {out_axis!r}")
    return OutAxis(tuple([None if entry is None else int(entry) for entry in entries]))


def moved_axes(
    cuts: Sequence[Cuts], axes: Sequence[int], before: Sequence[int], after: Sequence[int]
) -> tuple[int, ...] | None:
    """Other axes than `axes` that fit the window better, where a tile of shape `before` became one of shape `after`."""

    def keeps_the_window(choice: Sequence[int]) -> bool:
        return all(after[at] in (axis.window, axis.window - 2 * axis.margin) for at, axis in zip(choice, cuts))

    def has_one_scale(choice: Sequence[int]) -> bool:
        return len({Fraction(after[at], axis.window) for at, axis in zip(choice, cuts)}) == 1

    if keeps_the_window(axes):
        return None
    ranks_differ = len(before) != len(after)
    free = [at for at in range(len(after)) if at in axes or ranks_differ or before[at] != after[at]]
    found = next(filter(keeps_the_window, itertools.permutations(free, len(axes))), None)
    if found or has_one_scale(axes):
        return found
    # Channels that went from one end to the other, in a function that also scales.
    shifted = [tuple([at + step for at in axes]) for step in (1, -1)]
    return next((choice for choice in shifted if set(choice) <= set(free) and has_one_scale(choice)), None)
