"""What a line of the log does, apart from where its operands lie."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from restride._support.dtypes import DType
from restride._support.trees import leaves_of
from restride.graph import Node, Source
from restride.runtime.positions import Positions

Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], DType]
"""A shape, strides in bytes, and a dtype. It is a bare tuple, since one is made for each operand of each line."""

THIN = 64
"""A view is thin if its array has so many times its elements."""


class Described(NamedTuple):
    """A layout, for code that takes an array."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


class Form(ABC):
    """An operation apart from its sizes. Equal forms must be one object."""

    name: str
    target: int | None = None
    """The position of the operand that it writes into. It then has no result."""
    fills = False
    """Whether the library can put the result into memory that is given to it."""
    works_in_place = False
    """Whether that may be the memory of an operand with the same layout."""
    selects = False
    """Whether its result is what a mask selects, whose extent is known only once it has run."""

    @abstractmethod
    def nodes(self, operands: Sequence[Node], numbers: Sequence[Any]) -> list[Node]:
        """The results, or what is written. `numbers` may be symbolic."""

    @abstractmethod
    def call(self, operands: Sequence[Any], numbers: Sequence[Any], into: Any) -> tuple[Any, Sequence[Any]]:
        """A function of the library and its arguments. One that writes is compiled, so no signal cuts it short."""


class Operation:
    """A form for one set of layouts, and of `numbers` among its arguments. Equal operations must be one object."""

    def __init__(
        self, form: Form, numbers: Sequence[Any], operands: Sequence[Layout], results: Sequence[Layout]
    ) -> None:
        self.form, self.numbers, self.operands, self.results = form, numbers, operands, results
        self.layouts = [*operands, *results]

    @functools.cached_property
    def sizes(self) -> list[Any]:
        """All that sets it apart from other operations of its form."""
        return [*self.numbers, *[number for shape, strides, _ in self.layouts for number in (*shape, *strides)]]

    @functools.cached_property
    def work(self) -> int:
        """The bytes that its library moves."""
        return sum([math.prod(shape) * dtype.itemsize for shape, _, dtype in self.layouts])

    @functools.cached_property
    def spread(self) -> list[int]:
        """The positions of the arrays that it repeats many times, such as a row that is added to a matrix."""
        target = self.form.target
        whole = (self.results[0] if target is None else self.operands[target])[0]
        shapes = [(at, shape) for at, (shape, _, _) in enumerate(self.operands) if shape and {1, *whole} >= {*shape}]
        return [at for at, shape in shapes if math.prod(shape) * THIN <= math.prod(whole)]

    @functools.cached_property
    def graph(self) -> Graph:
        sources = [Source((), shape, dtype) for shape, _, dtype in self.operands]
        results = leaves_of(self.form.nodes(sources, self.numbers))
        return Graph(sources, results, Positions(results))


class Graph(NamedTuple):
    """An operation by itself."""

    operands: list[Source]
    results: list[Node]
    positions: Positions
