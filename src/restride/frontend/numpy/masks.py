"""`x[mask]`, put off for as long as possible.

Its length depends on the values, which is a break. But most selections are only changed element by element and assigned
through the same mask, and that is a choice between two arrays of the whole shape.
"""

from __future__ import annotations

import operator
from dataclasses import fields
from typing import Any

import numpy as np

from restride import ops
from restride._support.cache import value_key
from restride._support.dtypes import BOOL, DType
from restride.frontend.memory import View
from restride.frontend.numpy import breaks
from restride.frontend.numpy.values import is_known, tracer
from restride.frontend.tensor import Tensor, call
from restride.graph import Node, Source

_MOST_COMPARED = 200  # nodes; masks that take longer to compare count as different


class Selection(Tensor):
    """`whole[mask]`, until something asks for its view. `mask` covers the leading axes."""

    __slots__ = ("_selected", "mask", "whole")
    __module__ = "restride"

    def __init__(self, whole: Tensor, mask: Node) -> None:
        self.whole: Tensor | None = whole
        self.mask, self._promotion, self._segment = mask, whole._promotion, None

    @property
    def _view(self) -> View:
        if self.whole is not None:
            running, reason = tracer(), "has a shape that depends on the values; choose with numpy.where"
            if running is None or not running.has_data:
                raise TypeError(f"what a boolean mask selects {reason}")
            operands = self.whole, Tensor(self.mask)
            self._view = breaks.run_between_segments(running, operator.getitem, operands, {}, reason)._view
        return self._selected

    @_view.setter
    def _view(self, view: View) -> None:
        self._selected, self.whole = view, None

    @property
    def dtype(self) -> DType:
        return self._selected.shaped.dtype if self.whole is None else self.whole.dtype


def is_pending(value: object) -> bool:
    return type(value) is Selection and value.whole is not None


def mask_in(x: Tensor, entries: tuple[Any, ...]) -> Node | None:
    """The mask that is all of a key, if its values are not known."""
    mask, *rest = entries or (None,)
    if not isinstance(mask, Tensor) or mask.dtype != BOOL or is_known(mask) or not mask.ndim:
        return None
    whole_axes = all(entry is Ellipsis or (type(entry) is slice and entry == slice(None)) for entry in rest)
    fits = whole_axes and len(rest) <= x.ndim - mask.ndim and mask.shape == x.shape[: mask.ndim]
    return mask._node if fits else None


def selected(x: Tensor, mask: Node) -> Selection:
    whole, running = Tensor(x._node, x._promotion), tracer()
    if (running is None or running.differentiates) and x.dtype.kind == "f":
        # The other cells are computed too. Were they NaN or infinite, so would their gradients be.
        whole = call(ops.where, spread(mask, x), whole, 1.0)
    return Selection(whole, mask)


def spread(mask: Node, x: Tensor) -> Tensor:
    return Tensor(mask).reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))


def wholes(operands: tuple[Any, ...], mask: Node | None = None, rank: int = 0) -> tuple[Node, list[Any]] | None:
    """The mask and the whole arrays, if the operands are selections by one mask, or the same for each selected cell."""
    pending = [operand for operand in operands if is_pending(operand)]
    if not pending:
        return None
    mask, rank = (pending[0].mask, pending[0].whole.ndim) if mask is None else (mask, rank)
    for operand in operands:
        if is_pending(operand):
            if operand.whole.ndim != rank or not _equal(operand.mask, mask):
                return None
        elif np.ndim(operand) > rank - mask.ndim:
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
