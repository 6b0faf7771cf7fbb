"""One ATen operator, or one of restride's own operations, as an operation of the log.

A *template* is a call's arguments as nested tuples, with a mark in the place of each tensor and each number.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from restride._support.cache import BoundedCache
from restride._support.dtypes import FLOAT64, DType, is_inexact
from restride._support.trees import leaves_of
from restride.frontend.log.operations import THIN, Form, Layout, Operation
from restride.frontend.tensor import Tensor, borrowed, promotion_of
from restride.frontend.torch.operators import Call, UnsupportedError, Varying, converted, rule_of
from restride.graph import Node, Reduce, Source, reshape, walk
from restride.graph.elementwise import Term

FLOAT_LAYOUT: Layout = (), (), FLOAT64
_COPY = torch.ops.aten.copy_.default

_SHORTEST_ROW = 16
_PROMOTION = promotion_of(torch.empty(0, device="cpu"))

_forms: BoundedCache[Operator] = BoundedCache(2048)


class Mark(enum.Enum):
    TENSOR = enum.auto()
    FLOAT = enum.auto()
    """An operand that is a Python float."""
    NUMBER = enum.auto()
    CONSTANT = enum.auto()
    """With a type and a value."""

    __hash__ = object.__hash__


def filled(template: Any, tensors: Iterator[Any], floats: Iterator[Any], numbers: Iterator[Any]) -> Any:
    if type(template) is Mark:
        return next(tensors if template is Mark.TENSOR else floats if template is Mark.FLOAT else numbers)
    kind, *parts = template
    if kind is Mark.CONSTANT:
        return float.fromhex(parts[1]) if parts[0] is float else parts[1]
    items = [filled(part, tensors, floats, numbers) for part in parts]
    return slice(*items) if kind is slice else kind(items)


class Signature(NamedTuple):
    """`template` has the arguments, of which the last have `names`. The operands are its tensors, and then its floats.

    `follows` says for each tensor whether autograd follows it. `results` has the position, the rank and the dtype of
    each result that is used, or of what is written. With `rank_before`, the one result is delivered in another shape.
    """

    function: Any
    template: Any
    names: tuple[str, ...]
    follows: tuple[bool, ...]
    results: tuple[tuple[int, int, DType], ...]
    target: int | None
    on_cpu: bool
    rank_before: int | None = None


class Operator(Form):
    """Its numbers are the extents of its results, those before a reshape, and then the integers of the template."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.target, self.name = signature, signature.target, signature.function.__name__
        self.is_tracked = any(signature.follows)
        self._count = len(signature.follows)
        self._is_simple = not signature.names and signature.template == (tuple, *[Mark.TENSOR] * self._count)

    def arguments(self, operands: Sequence[Any], numbers: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if self._is_simple:
            return operands, {}
        signature, rest = self.signature, iter(numbers)
        self._shapes(rest)
        values = filled(signature.template, iter(operands), iter(operands[self._count :]), rest)
        count = len(values) - len(signature.names)
        return values[:count], dict(zip(signature.names, values[count:]))

    def _shapes(self, numbers: Iterator[Any]) -> list[tuple[Any, ...]]:
        ranks = [rank for _, rank, _ in self.signature.results] + [self.signature.rank_before or 0]
        return [tuple([next(numbers) for _ in range(rank)]) for rank in ranks]

    def nodes(self, operands: Sequence[Node], numbers: Sequence[Any]) -> list[Node]:
        """Raises UnsupportedError, which is a TypeError."""
        signature, (*shapes, before) = self.signature, self._shapes(iter(numbers))
        made = shapes if signature.rank_before is None else [before]
        args, kwargs = self.arguments([*operands[: self._count], *map(Varying, operands[self._count :])], numbers)
        dtype = signature.results[0][2]
        found = self._translated(
            Call(made[0], dtype, self.is_tracked and is_inexact(dtype), signature.on_cpu), args, kwargs
        )
        nodes = []
        for (position, _, dtype), made_shape, shape in zip(signature.results, made, shapes):
            node = found[position].node if isinstance(found[position], Term) else found[position]
            if node is None:  # the program has a kernel only if nothing uses this result
                node = Source((), made_shape, dtype)
            if node.shape != made_shape:
                raise UnsupportedError("has a result that is left to PyTorch")
            nodes.append(reshape(converted(node, dtype), shape))
        return nodes

    def _translated(self, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        rule = rule_of(self.name)
        assert rule is not None
        kwargs.pop("out", None)
        found = rule.translate(call, *args, **kwargs)
        return [found] if isinstance(found, Node | Term) else found

    def call(self, operands: Sequence[Any], numbers: Sequence[Any], into: Any) -> tuple[Any, Sequence[Any]]:
        args, kwargs = self.arguments(operands, numbers)
        function = self.signature.function
        if into is not None and self.filling is _COPY:
            return _COPY, (into.view(operands[0].shape), operands[0])
        if into is not None:
            function, kwargs = self.filling, kwargs | {"out": into}
        return functools.partial(function, **kwargs) if kwargs else function, args

    @functools.cached_property
    def filling(self) -> Any:
        """An overload that gives the same result in `out=`, if there is a sure one."""
        function = self.signature.function
        if self.name in ("clone.default", "_to_copy.default"):
            return _COPY
        is_safe = torch.Tag.pointwise in function.tags or self.name in ("cat.default", "stack.default")
        if not is_safe or len(function._schema.returns) != 1 or self.signature.rank_before is not None:
            return None
        wanted = [(each.name, str(each.type)) for each in function._schema.arguments] + [("out", "Tensor")]
        overloads = [getattr(function.overloadpacket, name) for name in function.overloadpacket.overloads()]
        found = [each for each in overloads if [(a.name, str(a.type)) for a in each._schema.arguments] == wanted]
        return next((each for each in found if torch.Tag.generated not in each.tags), None)


class Own(Operator):
    """One of restride's own operations."""

    filling = None

    def _translated(self, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        return own_nodes(self.signature.function, args, kwargs)[1]


def own_nodes(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[type, list[Node]]:
    """Also gives the type of what it returns."""

    def lifted(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(lifted, value))
        return borrowed(Tensor(value, _PROMOTION)) if isinstance(value, Node) else value

    result = function(*map(lifted, args), **{name: lifted(value) for name, value in kwargs.items()})
    return type(result), [tensor._node for tensor in leaves_of(result)]


def form_of(signature: Signature, operands: Sequence[Layout]) -> Operator:
    key = signature, *[(len(shape), dtype) for shape, _, dtype in operands]
    kind = Operator if isinstance(signature.function, torch._ops.OpOverload) else Own
    return _forms.get(key) or _forms.add(key, kind(signature))


class TorchOperation(Operation):
    """`saves` has the positions of the operands that PyTorch's own backward pass keeps."""

    form: Operator
    saves: frozenset[int] = frozenset()
    descriptions: tuple[Any, ...] = ()
    """Those of its results, once it has been put off."""

    @functools.cached_property
    def has_positions(self) -> bool:
        return bool(self.graph.positions)

    @functools.cached_property
    def is_total(self) -> bool:
        """Whether it reduces much to little under autograd, so that its result is worth keeping for the gradient."""
        if not self.form.is_tracked or len(self.results) != 1:
            return False
        is_small = math.prod(self.results[0][0]) * THIN <= max(math.prod(shape) for shape, _, _ in self.operands)
        return is_small and any(isinstance(node, Reduce) for node in walk(self.graph.results))

    @functools.cached_property
    def is_pointwise(self) -> bool:
        return (
            torch.Tag.pointwise in getattr(self.form.signature.function, "tags", ())
            or self.form.name == "copy_.default"
        )

    @functools.cached_property
    def fuses_well(self) -> bool:
        """PyTorch keeps an operator that it runs in cache, and one that looks up a position for every few elements."""
        rule, size = rule_of(self.form.name), math.prod((self.results or self.operands)[0][0])
        positions = sum(math.prod(shape) for shape, _, dtype in self.operands[1:] if dtype.kind == "i")
        looks_up = self.form.name.lstrip("_").startswith(("index", "unsafe_index", "take"))
        if self.form.name.startswith("grid_sampler") and self.form.signature.follows[0]:
            return False  # the image's gradient would be pasted cell by cell
        return (rule is None or rule.fuses_well) and not (looks_up and positions * _SHORTEST_ROW > size)
