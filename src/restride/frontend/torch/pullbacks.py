"""The fused gradient of the lines that one tensor comes from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from restride import ops
from restride._support.dtypes import is_inexact
from restride.frontend.log.graphs import graph_of, memory_order
from restride.frontend.log.keys import Key, Role
from restride.frontend.log.operations import Form, Operation
from restride.frontend.torch.forms import Operator
from restride.graph import Node, Reshape, Source, full, gradients, movement, unknowns, walk
from restride.runtime import Segment, warmup
from restride.runtime.settings import Settings, under
from restride.targets.torch import autograd

_BACKWARD_EFFORT = 1.2
_BACKWARD_IS_A_VIEW = frozenset(
    {"cat.default", "stack.default", "clone.default", "add.Tensor", "add_.Tensor", "sum.default", "sum.dim_IntList"}
)


class Pullback:
    """From the gradient of a key's first frame to those of the frames that it `follows`.

    The frames in `kept` are needed for that, or are `saved_by_pytorch`, whose check of their versions must stay.
    Those among `totals` are results of the forward pass that are given too, so that no reduction runs again.
    """

    def __init__(self, key: Key, follows: Sequence[int], totals: Sequence[int]) -> None:
        self.follows = follows
        self.saved_by_pytorch = {
            line[1 + 2 * at]
            for line in key.lines
            for at in line[0].saves
            if key.frames[line[1 + 2 * at]][0] is Role.READ
        }
        self.plain_work = _plain_work(key)
        detached = _for_gradients(key)
        graph = graph_of(detached)
        (output,), layout = graph.outputs, key.frames[0][1]
        seed = Source((), layout[0], layout[2])
        cotangent = movement.reshape(movement.transpose(seed, memory_order(layout)), output.node.shape)
        reached = {frame: source for source, frame in graph.inputs.items() if frame in follows}
        found = gradients([output.node], [cotangent], [*reached.values()])
        for frame in [frame for frame in follows if frame not in graph.inputs.values()]:  # it is overwritten whole
            reached[frame] = Source((), key.frames[frame][1][0], key.frames[frame][1][2])
            found.append(full(reached[frame].shape, reached[frame].dtype))
        used = set(unknowns(found)[0])
        read = {frame: source for source, frame in graph.inputs.items() if source in used}
        self._reached, self._read, self.kept = [*reached], [*read], sorted({*read, *self.saved_by_pytorch})
        self._segment = Segment(found, [*read.values(), seed], frozen=True)
        results = {
            line[-2]: line[0].form.results[0] for line in detached.lines if line[0].results and line[-2] in totals
        }
        given = {frame: Source((), node.shape, node.dtype) for frame, node in results.items()}
        found = _with_sources(found, {results[frame]: source for frame, source in given.items()})
        used = set(unknowns(found)[0])
        given = {frame: source for frame, source in given.items() if source in used}
        self.totals = [*given]
        self._shorter = Segment(found, [*read.values(), *given.values(), seed], frozen=True) if given else self._segment

    def __call__(self, inputs: dict[int, Any], cotangent: torch.Tensor, settings: Settings) -> dict[int, torch.Tensor]:
        """A second derivative must pass through the totals, so they are then computed again."""
        segment, totals = (self._segment, []) if torch.is_grad_enabled() else (self._shorter, self.totals)
        with under(settings), warmup.compiling("now"):
            arrays = [*[inputs[frame] for frame in (*self._read, *totals)], cotangent, *segment.held]
            return dict(zip(self._reached, autograd.apply(segment, arrays)))


def _with_sources(outputs: Sequence[Node], sources: dict[Node, Source]) -> list[Node]:
    """The graph with a source in the place of some nodes. Their readers may have gone past a reshape."""
    changed: dict[Node, Node] = {}
    for node, source in sources.items():
        while isinstance(node, Reshape):
            node = node.x
        changed[node] = movement.reshape(source, node.shape)
    for node in [node for node in walk(outputs) if node not in changed]:
        operands = tuple([changed[operand] for operand in node.operands])
        changed[node] = node if operands == node.operands else replace(node, operands=operands)
    return [changed[node] for node in outputs]


class _Detaching(Form):
    """An operator, with no way for a gradient to reach the operands that autograd does not follow."""

    def __init__(self, form: Operator) -> None:
        self._form, self.target = form, form.target
        self.results: list[Node] = []

    def nodes(self, operands: Sequence[Node], numbers: Sequence[Any]) -> list[Node]:
        follows = self._form.signature.follows
        cut = [x if follow or not is_inexact(x.dtype) else ops.detach(x) for x, follow in zip(operands, follows)]
        self.results = self._form.nodes([*cut, *operands[len(cut) :]], numbers)
        return self.results

    def call(self, operands: Sequence[Any], numbers: Sequence[Any], into: Any) -> tuple[Any, Sequence[Any]]:
        return self._form.call(operands, numbers, into)


def _for_gradients(key: Key) -> Key:
    lines = [
        (Operation(_Detaching(old.form), old.numbers, old.operands, old.results), *rest) for old, *rest in key.lines
    ]
    return Key(key.frames, tuple(lines))


def _plain_work(key: Key) -> int:
    """For each part of a tensor that was read, PyTorch fills a gradient of the whole, and adds that to the others."""
    work = 0.0
    for operation, *places in key.lines:
        if operation.form.is_tracked and operation.form.name not in _BACKWARD_IS_A_VIEW:
            work += _BACKWARD_EFFORT * operation.work
        for frame, (shape, _, dtype), follows in zip(places[::2], operation.operands, operation.form.signature.follows):
            whole = key.frames[frame][1][0]
            work += follows * (whole != shape) * 3 * math.prod(whole) * dtype.itemsize
    return int(work)
