"""`x[mask]`, put off for as long as possible.

Its length depends on the values, which is a break. But most selections are only changed element by element and assigned
through the same mask, and that is a choice between two arrays of the whole shape.
"""

from __future__ import annotations

import operator
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from restride import ops
from restride._support.cache import value_key
from restride._support.dtypes import BOOL, DType
from restride.frontend.memory import View
from restride.frontend.numpy.values import is_known, viewed
from restride.frontend.tensor import Tensor, call
from restride.frontend.tracing import standing_in
from restride.graph import Node, Source

_MOST_COMPARED = 200  # nodes; masks that take longer to compare count as different


class Mask(NamedTuple):
    """`cells` covers the axes from `axis` on."""

    cells: Node
    axis: int

    def spread(self, rank: int) -> Tensor:
        """In a shape that broadcasts against an array with so many axes."""
        return Tensor(self.cells).reshape(*self.cells.shape, *[1] * (rank - self.axis - self.cells.ndim))


class Selection(Tensor):
    """What a mask selects from `whole`, until something asks for its view."""

    __slots__ = ("_selected", "mask", "whole")
    __module__ = "restride"

    def __init__(self, whole: Tensor, mask: Mask) -> None:
        self.whole: Tensor | None = whole
        self.mask, self._promotion, self._segment = mask, whole._promotion, None

    @property
    def _view(self) -> View:
        if self.whole is not None:
            running = standing_in.get()
            error = TypeError(
                "what a boolean mask selects has a shape that depends on the values; choose with numpy.where"
            )
            if running is None:
                raise error
            operands = self.whole, (*[slice(None)] * self.mask.axis, Tensor(self.mask.cells))
            self._view = running.run_outside(operator.getitem, operands, {}, error)._view
        return self._selected

    @_view.setter
    def _view(self, view: View) -> None:
        self._selected, self.whole = view, None

    @property
    def dtype(self) -> DType:
        return self._selected.shaped.dtype if self.whole is None else self.whole.dtype


def is_pending(value: object) -> bool:
    return type(value) is Selection and value.whole is not None


def split_at_mask(x: Tensor, entries: tuple[Any, ...]) -> tuple[Tensor, Mask] | None:
    """For a key with one mask whose values are not known: the view that the rest of the key takes, and the mask."""
    others = [at for at, entry in enumerate(entries) if entry is not Ellipsis and type(entry) not in (int, slice)]
    cells = entries[others[0]] if len(others) == 1 else None
    if not isinstance(cells, Tensor) or cells.dtype != BOOL or is_known(cells) or not cells.ndim:
        return None
    before, after = entries[: others[0]], entries[others[0] + 1 :]
    if any(entry.__class__ is int for entry in entries) and any(entry.__class__ is not int for entry in before):
        return None  # NumPy may move the mask's axis to the front
    view = viewed(x, ops.getitem, (*before, *[slice(None)] * cells.ndim, *after))
    axis = view.ndim - cells.ndim - len(after) if Ellipsis in before else sum(type(entry) is slice for entry in before)
    return (view, Mask(cells._node, axis)) if cells.shape == view.shape[axis : axis + cells.ndim] else None


def selected(x: Tensor, mask: Mask) -> Selection:
    whole, running = Tensor(x._node, x._promotion), standing_in.get()
    if (running is None or running.differentiates) and x.dtype.kind == "f":
        # The other cells are computed too. Were they NaN or infinite, so would their gradients be.
        whole = call(ops.where, mask.spread(x.ndim), whole, 1.0)
    return Selection(whole, mask)


def wholes(operands: tuple[Any, ...], mask: Mask | None = None, rank: int = 0) -> tuple[Mask, list[Any]] | None:
    """The mask and the whole arrays, if the operands are selections by one mask, or the same for each selected cell."""
    pending = [operand for operand in operands if is_pending(operand)]
    if not pending:
        return None
    mask, rank = (pending[0].mask, pending[0].whole.ndim) if mask is None else (mask, rank)
    for operand in operands:
        if is_pending(operand):
            if (operand.whole.ndim, operand.mask.axis) != (rank, mask.axis) or not _equal(
                operand.mask.cells, mask.cells
            ):
                return None
        elif np.ndim(operand) > rank - mask.axis - mask.cells.ndim:
            return None
    return mask, [operand.whole if is_pending(operand) else operand for operand in operands]


def _equal(first: Node, second: Node) -> bool:
    """Whether two nodes were built alike, as when `x > 0` is written twice."""
    pairs = [(first, second)]
    for count, (a, b) in enumerate(pairs):
        if a is b:
            continue
        if type(a) is not type(b) or len(a.operands) != len(b.operands) or count > _MOST_COMPARED:
            return False
        if isinstance(a, Source) and not all(type(node.data) is np.ndarray for node in (a, b)):  # type: ignore[attr-defined]
            return False
        if _parameters(a) != _parameters(b):
            return False
        pairs += zip(a.operands, b.operands)
    return True


def _parameters(node: Node) -> list[object]:
    names = [field.name for field in fields(node) if field.name not in ("operands", "serial")]
    return [value_key(getattr(node, name)) for name in names]
