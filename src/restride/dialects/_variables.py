"""MNN's mutable variable: a recipe for an immutable graph, replayed whenever something that it uses changes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from restride._support.dtypes import Array, DType, is_inexact
from restride._support.errors import ShapeError
from restride.frontend.tensor import Tensor
from restride.graph import Node, Source, constant, walk


class Info(NamedTuple):
    dim: list[int]
    size: int
    dtype: DType


class Var:
    """A value that is computed on demand. A `resize` or `write` reaches every result that was built from it."""

    __module__ = "restride.dialects.mnn"

    def __init__(self, recipe: Callable[..., Node], operands: Sequence[Var], data_format: str) -> None:
        self.data_format = data_format
        self._recipe, self._operands = recipe, operands
        self._built: Tensor | str | None = None
        """The graph, or why there is none; None until it is asked for."""
        self._consumers: WeakSet[Var] = WeakSet()
        for operand in operands:
            operand._consumers.add(self)

    @property
    def info(self) -> Info | None:
        """The shape, size and dtype, or None where they cannot be computed."""
        built = self._build()
        if isinstance(built, str):
            return None
        dim = list(map(operator.index, built.shape))
        return Info(dim, math.prod(dim), built.dtype)

    @property
    def reason(self) -> str | None:
        """Why `info` is None."""
        built = self._build()
        return built if isinstance(built, str) else None

    def read(self) -> Array | None:
        """The values, or None if there is no `info`, no element, or an input that was not written."""
        built = self._build()
        return None if isinstance(built, str) or not built.size or not is_written(built._node) else built.compute()

    def resize(self, shape: Sequence[int]) -> None:
        """Give a placeholder a new shape, and discard its contents."""
        raise TypeError("mnn: only a placeholder can be resized, not a computed result")

    def write(self, array: Any) -> None:
        """Copy values into a placeholder or a constant: an array of its shape, or a flat one of its size."""
        raise TypeError("mnn: only a placeholder or a constant can be written, not a computed result")

    def __repr__(self) -> str:
        info = self.info
        return f"Var(no info: {self.reason})" if info is None else f"Var(dim={info.dim}, dtype={info.dtype})"

    def _build(self) -> Tensor | str:
        pending = [self]
        while self._built is None:
            stale = [operand for operand in pending[-1]._operands if operand._built is None]
            if stale:
                pending += stale
            elif (ready := pending.pop())._built is None:  # one that is reached by two paths is listed twice
                ready._built = ready._replay()
        return self._built

    def _replay(self) -> Tensor | str:
        nodes = []
        for operand in self._operands:
            built = operand._build()
            if isinstance(built, str):
                return built
            nodes.append(built._node)
        try:
            return Tensor(self._recipe(*nodes))
        except (ShapeError, np.exceptions.AxisError) as refusal:
            return str(refusal)

    def _invalidate(self) -> None:
        pending = [self]
        while pending:
            variable = pending.pop()
            variable._built = None
            pending += [consumer for consumer in variable._consumers if consumer._built is not None]


class Input(Var):
    """A placeholder or a constant."""

    def __init__(self, shape: Sequence[int], dtype: DType, data_format: str) -> None:
        super().__init__(self._source, (), data_format)
        self._dtype = dtype
        self.resize(shape)

    @property
    def info(self) -> Info:
        return Info(list(self._shape), self._size(), self._dtype)

    @property
    def reason(self) -> None:
        return None

    def resize(self, shape: Sequence[int]) -> None:
        self._shape = tuple(map(operator.index, shape))
        self._data: Array | None = None
        self._invalidate()

    def write(self, array: Any) -> None:
        given = np.asarray(array)
        if min(self._shape, default=0) < 0 or given.shape not in (self._shape, (self._size(),)):
            raise ShapeError(f"mnn: cannot write shape {given.shape} into a variable of shape {self._shape}; resize it")
        self._data = _converted(given, self._dtype).reshape(self._shape)
        self._invalidate()

    def _size(self) -> int:
        return math.prod(max(extent, 0) for extent in self._shape)

    def _source(self) -> Node:
        if min(self._shape, default=0) < 0:
            raise ShapeError(f"mnn: an input has shape {list(self._shape)}, and needs real extents from resize")
        return Source((), self._shape, self._dtype) if self._data is None else constant(self._data)


def _converted(values: Array, dtype: DType) -> Array:
    """A copy in `dtype`. Floats may round, but no fraction, imaginary part or high bit is dropped."""
    drops_fraction = is_inexact(values.dtype) and not is_inexact(dtype)
    if values.size and (drops_fraction or (values.dtype.kind == "c" and dtype.kind != "c")):
        raise TypeError(f"mnn: cannot write {values.dtype} values into a variable of dtype {dtype}")
    copy = values.astype(dtype, order="C")
    if dtype.kind in "biu" and (lost := values[copy != values]).size:
        raise ValueError(f"mnn: a variable of dtype {dtype} cannot hold the value {lost[0]}")
    return copy


def is_written(node: Node) -> bool:
    return all(leaf.data is not None for leaf in walk([node]) if isinstance(leaf, Source))
