"""Argument rules that several frameworks share."""

import math
import numbers
from typing import Any

from restride._support.errors import ShapeError
from restride.graph import Extent, Node, dims, require
from restride.ops.arguments import nested

_FINEST_FRACTION = 1 << 16


def vector(value: Any, op: str, name: str) -> list[Extent]:
    """A flat sequence of integers. Unlike restride's own operations, no framework takes a bare int or None here."""
    entries = nested(value, op, name)
    if not isinstance(entries, list) or any(isinstance(entry, list) for entry in entries):
        raise ShapeError(f"{op}: {name} must have exactly one axis, and is {entries}")
    if any(entry is None for entry in entries):
        raise TypeError(f"{op}: {name} must hold integers, not {entries}")
    return entries


def equally_long(op: str, **lists: list[Extent]) -> None:
    if len({len(entries) for entries in lists.values()}) > 1:
        given = ", ".join(f"{name} {entries}" for name, entries in lists.items())
        raise ShapeError(f"{op}: {given} must be equally long")


def per_axis(value: Any, count: int, op: str, name: str) -> list[Extent]:
    """One integer for all of `count` axes, or a sequence with one for each."""
    entries = nested(value, op, name)
    entries = vector(entries if isinstance(entries, list) else [entries] * count, op, name)
    if len(entries) != count:
        raise ShapeError(f"{op}: {name} must be one integer or {count} of them, not {entries}")
    return entries


def not_empty(x: Node, op: str, first_axis: int = 0) -> Node:
    """`x`, provided that no axis from `first_axis` on has extent 0."""
    filled = dims.both(*[dims.less(0, extent) for extent in x.shape[first_axis:]])
    rule = "{}: the input of shape {} must have no empty axis" + (f" from axis {first_axis} on" if first_axis else "")
    return require(x, filled, rule, op, x.shape)


def width_and_height(value: Any, op: str, name: str) -> list[Extent]:
    entries = vector(value, op, name)
    if len(entries) != 2:
        raise ShapeError(f"{op}: {name} must be (width, height), not {entries}")
    return entries


def positive_scale(value: Any, op: str, name: str) -> float:
    """A positive number by which an extent is scaled."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ShapeError(f"{op}: {name} must be positive and finite, not {value}")
    return float(value)


def scaled(extent: Extent, scale: float, op: str, *, nearest: bool = False) -> Extent:
    """The product, rounded down or to the nearest integer, with ties to even."""
    if isinstance(extent, int):
        return round(extent * scale) if nearest else int(extent * scale)
    numerator, denominator = scale.as_integer_ratio()
    if denominator > _FINEST_FRACTION:
        raise ShapeError(f"{op}: an unknown extent cannot be scaled by {scale}, whose products round; give a size")
    whole = extent * numerator // denominator
    return whole + dims.less(denominator, extent * numerator % denominator * 2 + whole % 2) if nearest else whole
