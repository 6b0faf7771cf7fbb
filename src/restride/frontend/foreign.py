"""One call on stand-ins: tensors go in for the arrays, and what is left of them afterwards becomes arrays again."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from types import CellType
from typing import Any

import numpy as np

from restride import targets
from restride._support.trees import in_order_of, leaves_of
from restride.arrays import describe, is_foreign
from restride.frontend import computing, containers, layouts
from restride.frontend.capture.sites import active
from restride.frontend.log.pace import Way
from restride.frontend.memory import View
from restride.frontend.options import Options
from restride.frontend.stand_ins import StandingIn
from restride.frontend.tally import DetailedTally
from restride.frontend.tensor import Tensor, promotion_of
from restride.frontend.tracing import Tracing, passing_for_arrays, standing_in, tracing
from restride.graph import Node, Source
from restride.runtime import Explanation, placement


@contextlib.contextmanager
def capturing(capture: StandingIn) -> Iterator[None]:
    tokens: list[Any] = [active.set(capture), standing_in.set(capture), passing_for_arrays.set(True)]
    tokens.append(tracing.set(tracing.get() or Tracing(None)))
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)


def stand_in(array: Any) -> Any:
    """A tensor for an array of a known type. Any other object stays as it is."""
    if type(array) not in (np.ndarray, np.memmap) and not is_foreign(type(array)):
        return array
    source = Source((), *describe(array), computing.ARGUMENT, array)
    view = View.owning(source, layouts.dense(source))
    view.memory.borrowed = view.memory.is_argument = True
    return Tensor(view, promotion_of(array))


class _Call:
    """`nodes` are to be computed: the results, then tensors that were stored, then arguments that were written."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], capture: StandingIn) -> None:
        self._arguments: list[Tensor] = []
        self._substitution = containers.Substitution(self._stand_in)
        self.is_lazy = any(issubclass(type(leaf), Tensor) for leaf in containers.leaves_in((args, kwargs)))
        given = [*map(self._substitution, args)], {name: self._substitution(value) for name, value in kwargs.items()}
        with capturing(capture):
            self.result = capture.invoke(function, *given[0], **given[1])
        self._stores = [
            owner
            for owner in _still_held(capture.stores)
            if all(owner is not made for made, _ in self._substitution.copies)
        ]
        self.returned = computing.tensors_among([self.result])
        stored = computing.tensors_among(
            [*[made for made, _ in self._substitution.copies], *map(_contents, self._stores)]
        )
        is_new = lambda tensor: all(tensor is not other for other in (*self._arguments, *self.returned))  # noqa: E731
        self._tensors = [*self.returned, *filter(is_new, stored)]
        self.written = [
            each._view.memory for each in self._arguments if each._view.memory.node is not each._view.memory.original
        ]
        self.is_lazy |= not computing.can_compute(self._tensors)

    def _stand_in(self, value: Any) -> Any:
        tensor = stand_in(value)
        if tensor is not value:
            tensor._view.memory.is_argument = not self.is_lazy
            self._arguments.append(tensor)
        return tensor

    @property
    def sources(self) -> list[Any]:
        return [tensor._view.memory.original for tensor in self._arguments]

    def nodes(self) -> list[Node]:
        return [*[tensor._node for tensor in self._tensors], *[memory.node for memory in self.written]]

    def outs(self, out: Any) -> list[Any] | None:
        """For each node the array that gets it, or None for a new one."""
        given = [None] * len(self.returned)
        if out is not None:
            given, leaves = leaves_of(in_order_of(self.result, out, "out=")), leaves_of(self.result)
            if len(given) == len(leaves):
                given = [target for target, leaf in zip(given, leaves) if issubclass(type(leaf), Tensor)]
            placement.check_count(given, len(self.returned))
        if out is None and not self.written:
            return None
        return [*given, *[None] * (len(self._tensors) - len(given)), *[memory.original.data for memory in self.written]]  # type: ignore[attr-defined]

    def delivered(self, arrays: Sequence[Any]) -> Any:
        """The result, after the caller's containers and objects have got arrays in the place of tensors."""
        found = {id(tensor): tensor._view.memory.original.data for tensor in self._arguments}  # type: ignore[attr-defined]
        found |= {id(made): original for made, original in self._substitution.copies}
        stored = found | {id(tensor): array for tensor, array in zip(self._tensors, arrays) if id(tensor) not in found}
        for made, original in self._substitution.copies:
            containers.set_items(
                original,
                {key: computing.replaced(item, stored) for key, item in (containers.items_of(made) or {}).items()},
            )
        for owner in self._stores:
            computing.replace_within(owner, stored)
        return computing.replaced(self.result, found | dict(zip(map(id, self._tensors), arrays)))


def _still_held(stores: dict[int, Any]) -> list[Any]:
    alone = {0: object()}
    return [stores[key] for key in stores if sys.getrefcount(stores[key]) > sys.getrefcount(alone[0])]


def _contents(owner: Any) -> Any:
    if type(owner) is CellType:
        return [owner.cell_contents]
    return owner if containers.is_container(type(owner)) else dict(getattr(owner, "__dict__", {}))


def call(
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
    options: Options,
    tally: DetailedTally | None,
) -> Any:
    made = _Call(function, args, kwargs, StandingIn(options, tally=tally))
    if made.is_lazy:
        if out is not None:
            raise TypeError("out= needs arrays: with a Tensor among the arguments, give it to .compute()")
        return made.delivered([type(tensor)(tensor._node, tensor._promotion) for tensor in made._tensors])
    nodes, outs, start = made.nodes(), made.outs(out), time.perf_counter()
    result = made.delivered(
        targets.run(*computing.segment_of(nodes, made.sources, repeatable=options.strict), outs) if nodes else []
    )
    if tally is not None and nodes:
        tally.note_kernel(time.perf_counter() - start)
    return result if out is None else out


def explain(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, options: Options, way: Way
) -> Explanation:
    capture = StandingIn(options, is_explaining=True)
    made = _Call(function, args, kwargs, capture)
    if made.is_lazy:
        raise TypeError("explain takes arrays; for tensors, call the function and explain its result")
    if nodes := made.nodes():
        segment, arrays = computing.segment_of(nodes, made.sources)
        capture.explanations.append(segment.explain(arrays, made.outs(out)))
    is_off = way is Way.TURNED_OFF
    return Explanation.joined(capture.explanations, capture.breaks, way.value * is_off, is_plain=is_off)
