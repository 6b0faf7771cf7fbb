"""The step of a replay that runs a segment. Its results, and its gradients, have the strides that PyTorch's would."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from restride._support.dtypes import is_inexact
from restride._support.layout import dense_strides
from restride.frontend.torch.operators import extents
from restride.frontend.torch.steps import Tensors
from restride.frontend.torch.tape import Blank, Layout, Mode, Value
from restride.graph import Map, Node, Source, gradients, unknowns, walk
from restride.graph.movement import transpose
from restride.runtime import Explanation, Segment
from restride.targets.torch import autograd
from restride.targets.torch.execution import execute


class _Pullback(NamedTuple):
    """A segment that reads the inputs at `saved` and then the results' gradients, and gives those of `reached`."""

    segment: Segment
    saved: list[int]
    reached: list[int]


class FusedStep:
    """`differentiable` are the results that require a gradient. A later step writes into those `overwritten`."""

    def __init__(
        self,
        sources: dict[Source, Value],
        nodes: dict[Value, Node],
        mode: Mode,
        differentiable: Collection[Value],
        overwritten: Collection[Value],
        repeatable: bool,
    ) -> None:
        self.inputs, self.results, self.mode = list(sources.values()), list(nodes), mode
        self.differentiable = [at for at, value in enumerate(nodes) if value in differentiable]
        self.overwritten = [value in overwritten for value in self.inputs]
        self._nodes = list(nodes.values())
        in_memory_order = [transpose(node, value.layout.memory_order) for value, node in nodes.items()]
        self.segment = Segment(in_memory_order, list(sources), frozen=True, repeatable=repeatable)
        self._repeatable = repeatable
        self.strided = [
            None if (node.shape, dense_strides(extents(node))) == value.layout[:2] else value.layout[:2]
            for value, node in zip(nodes, in_memory_order)
        ]
        self._overwritten_whole = set(sources) - set(unknowns(self._nodes)[0])  # PyTorch gives these a gradient of zero
        self._pullbacks: dict[tuple[tuple[bool, ...], tuple[int, ...]], _Pullback] = {}

    def run(self, tensors: Tensors) -> None:
        inputs = [tensors[value] for value in self.inputs]
        results = _Node.apply(self, *inputs) if self.differentiable else self.forward(inputs)
        tensors.update(zip(self.results, results))

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = execute(self.segment, [*inputs, *self.segment.held])
        return [
            result if layout is None else result.as_strided(*layout).detach()
            for result, layout in zip(results, self.strided)
        ]

    def explain(self) -> Explanation:
        return _explained(self.segment, [value.layout for value in self.inputs])

    def explain_backward(self, tracked: Collection[Value]) -> Explanation | None:
        """For gradients that have the results' own layouts."""
        if not self.differentiable:
            return None
        wanted = tuple([value in tracked for value in self.inputs])
        segment, saved, reached = self.pullback(wanted, tuple(self.differentiable))
        read = [*[self.inputs[at] for at in saved], *[self.results[at] for at in self.differentiable]]
        return _explained(segment, [value.layout for value in read]) if reached else None

    def pullback(self, wanted: tuple[bool, ...], given: tuple[int, ...]) -> _Pullback:
        """For the inputs that are `wanted`, from the gradients of the results at `given`."""
        if (wanted, given) not in self._pullbacks:
            outputs, sources = [self._nodes[at] for at in given], self.segment.inputs
            below = _smoothly_below(outputs) | self._overwritten_whole
            reached = [at for at, source in enumerate(sources) if wanted[at] and source in below]
            seeds = [Source((), node.shape, node.dtype) for node in outputs]
            found = gradients(outputs, seeds, [sources[at] for at in reached])
            found = [transpose(node, _gradient_order(self.inputs[at].layout)) for at, node in zip(reached, found)]
            read = set(unknowns(found)[0])
            saved = [at for at, source in enumerate(sources) if source in read]
            segment = Segment(found, [*[sources[at] for at in saved], *seeds], frozen=True, repeatable=self._repeatable)
            self._pullbacks[wanted, given] = _Pullback(segment, saved, reached)
        return self._pullbacks[wanted, given]


def _explained(segment: Segment, layouts: Sequence[Layout]) -> Explanation:
    """Planning reads no values but those of positions, for which zeros will do."""
    blanks = [Blank(layout).tensor() for layout in layouts]
    arrays = [blank.zero_() if blank.dtype in (torch.int32, torch.int64) else blank for blank in blanks]
    return segment.explain([*arrays, *segment.held])


def _gradient_order(layout: Layout) -> list[int]:
    return layout.memory_order if layout.is_dense else list(range(len(layout.shape)))


def _smoothly_below(outputs: Sequence[Node]) -> set[Node]:
    """The nodes that the outputs' gradients reach. PyTorch leaves the gradient of any other input as None."""
    below = set(outputs)
    for node in reversed(walk(outputs)):
        if node in below and is_inexact(node.dtype) and not (isinstance(node, Map) and node.op == "detach"):
            below.update(node.operands)
    return below


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, step: FusedStep, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = step.forward(inputs)
        ctx.step, ctx.wanted = step, ctx.needs_input_grad[1:]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[result for at, result in enumerate(results) if at not in step.differentiable])
        ctx.saved_positions = step.pullback(ctx.wanted, tuple(step.differentiable)).saved
        with torch.enable_grad():
            ctx.save_for_backward(
                *[inputs[at].clone() if step.overwritten[at] else inputs[at] for at in ctx.saved_positions]
            )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        step: FusedStep = ctx.step
        given = tuple([at for at in step.differentiable if cotangents[at] is not None])
        segment, saved, reached = step.pullback(ctx.wanted, given)
        found: list[torch.Tensor | None] = [None] * len(step.inputs)
        if reached:
            inputs = dict(zip(ctx.saved_positions, ctx.saved_tensors))
            arrays = [*[inputs[at] for at in saved], *[cotangents[at] for at in given], *segment.held]
            for at, result in zip(reached, autograd.apply(segment, arrays)):
                order = _gradient_order(step.inputs[at].layout)
                found[at] = result if order == sorted(order) else result.permute(*map(order.index, range(len(order))))
        return None, *found
