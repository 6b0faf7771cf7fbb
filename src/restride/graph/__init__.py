"""Immutable primitives, each with its shape rule and its adjoint, over extents that may be unknown."""

from restride.graph.adjoint import gradients
from restride.graph.binding import Binding, bind, unknowns
from restride.graph.casts import Cast, cast, constant
from restride.graph.dims import Dim, Extent, Shape
from restride.graph.elementwise import Map, apply
from restride.graph.movement import Broadcast, Concat, Reduce, Reshape, Slice, Transpose, broadcast, full, reshape
from restride.graph.node import Guard, Iota, Node, Source, rebuild, require, walk
from restride.graph.resampling import Resample, Resized
from restride.graph.scans import Scan
from restride.graph.windows import Crops, Fold, Grid, Paste, Unfold

__all__ = [
    "Binding",
    "Broadcast",
    "Cast",
    "Concat",
    "Crops",
    "Dim",
    "Extent",
    "Fold",
    "Grid",
    "Guard",
    "Iota",
    "Map",
    "Node",
    "Paste",
    "Reduce",
    "Resample",
    "Reshape",
    "Resized",
    "Scan",
    "Shape",
    "Slice",
    "Source",
    "Transpose",
    "Unfold",
    "apply",
    "bind",
    "broadcast",
    "cast",
    "constant",
    "full",
    "gradients",
    "rebuild",
    "require",
    "reshape",
    "unknowns",
    "walk",
]
