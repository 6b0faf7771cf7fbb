"""The layouts of an operation's results, for sizes that it has not met, without asking its rule again."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from restride._support.formulas import Evaluate, as_function
from restride._support.layout import dense_strides
from restride._support.symbolic import Derivation
from restride.frontend.log.graphs import memory_order
from restride.frontend.log.operations import Layout, Operation
from restride.frontend.numbers import Number

Made = TypeVar("Made", bound=Operation)

_MISSES_BEFORE_FORMULAS, _MOST_FORMULAS = 2, 12


def strides_in_order(shape: Sequence[int], axes: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Those of a new array whose axes lie in memory in this order."""
    strides = dict(zip(axes, dense_strides([shape[axis] for axis in axes], itemsize)))
    return tuple([strides[axis] for axis in range(len(shape))])


class Formulas(Generic[Made]):
    """Those of one form. Each gives the results' shapes where its guards hold, and all else is as in its example."""

    def __init__(self) -> None:
        self._known: list[tuple[Evaluate, Made]] = []
        self._misses = 0

    def find(self, numbers: Sequence[Any], operands: Sequence[Layout]) -> tuple[Made, list[Layout]] | None:
        """An operation that was inferred for other sizes, and the results for these."""
        sizes = _sizes(numbers, operands) if self._known else ()
        for evaluate, example in self._known:
            if (found := evaluate(sizes)) is not None:
                results, at = [], 0
                for shape, _, dtype in example.results:
                    rank = len(shape)
                    results.append((found[at : at + rank], found[at + rank : at + 2 * rank], dtype))
                    at += 2 * rank
                return example, results
        return None

    def add(self, example: Made, shapes: Callable[[Sequence[Any], Sequence[Layout]], Sequence[Any]]) -> None:
        """`shapes` runs the rule on numbers and layouts, which are symbolic, and gives the shape of each result."""
        self._misses += 1
        if not _MISSES_BEFORE_FORMULAS < self._misses <= _MISSES_BEFORE_FORMULAS + _MOST_FORMULAS:
            return
        derivation = Derivation(Number)
        numbers = [*map(derivation.input, example.numbers)]
        operands = [
            (_inputs(derivation, shape), _inputs(derivation, strides), dtype)
            for shape, strides, dtype in example.operands
        ]
        try:
            found = shapes(numbers, operands)
        except (TypeError, ValueError, IndexError):
            return
        for shape, strides, _ in operands:  # these guards keep the order of the axes, on which the results' may depend
            sorted([abs(stride) for extent, stride in zip(shape, strides) if extent > 1 and stride])
        outputs: list[Any] = []
        for shape, layout in zip(found, example.results):
            if not all(extent > 0 for extent in shape):
                return
            outputs += *shape, *strides_in_order(shape, _order_of(layout), layout[2].itemsize)
        evaluate = as_function(derivation.formulas(outputs))
        if evaluate(_sizes(example.numbers, example.operands)) == tuple(_sizes((), example.results)):
            self._known = [*self._known, (evaluate, example)]


def _order_of(layout: Layout) -> list[int]:
    shape, strides, _ = layout
    return sorted(memory_order(layout), key=lambda axis: (-strides[axis], shape[axis] == 1))


def _inputs(derivation: Derivation, numbers: Sequence[int]) -> tuple[Any, ...]:
    return (*map(derivation.input, numbers),)


def _sizes(numbers: Sequence[Any], layouts: Sequence[Layout]) -> list[Any]:
    sizes = [*numbers]
    for shape, strides, _ in layouts:
        sizes += shape
        sizes += strides
    return sizes
