"""Unknown extents as int64 arithmetic in the model, each a tensor of one element.

Python's integers cannot overflow and ONNX's can, while slice bounds are often the largest int64. So numbers beyond
any axis are cut down to `FAR`, except in equalities and remainders, which need every bit and survive a wrap.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from restride._support.dtypes import BOOL, INT64
from restride._support.errors import ShapeError
from restride.graph import Dim, Extent, Node, dims
from restride.graph.dims import Atom
from restride.targets.onnx.builder import Builder, Value

FAR = 2**60


class Extents:
    """`symbols` gives each name's value, and `value_of` that of a node whose entries are read."""

    def __init__(self, builder: Builder, symbols: dict[str, Value], value_of: Callable[[Node], Value]) -> None:
        self._builder, self._symbols, self._value_of = builder, symbols, value_of
        self._atoms: dict[Atom, Value] = {}

    def vector(self, extents: Sequence[Extent]) -> Value:
        parts: list[Value] = []
        for known, group in itertools.groupby(extents, dims.is_known):
            run = list(group)
            parts += [self._builder.constant([_near(n) for n in run])] if known else map(self.one, run)
        if len(parts) > 1:
            return self._builder.op("Concat", *parts, axis=0)
        return parts[0] if parts else self._builder.constant([])

    def scalar(self, extent: Extent) -> Value:
        if isinstance(extent, Dim):
            return self._builder.op("Squeeze", self.one(extent))
        return self._builder.constant(_near(extent))

    def iota(self, count: Extent) -> Value:
        return self._builder.op("Range", self.scalar(0), self.scalar(count), self.scalar(1))

    def one(self, extent: Extent, *, wrapping: bool = False) -> Value:
        builder = self._builder
        if not isinstance(extent, Dim):
            fits = wrapping and -(2**63) <= extent <= 2**63
            return builder.constant([(extent + 2**63) % 2**64 - 2**63 if fits else _near(extent)])
        terms = []
        for atoms, factor in sorted(extent.terms.items(), key=lambda term: not term[0]):
            factors = [self._element(a) if wrapping and a.op == "element" else self._atom(a) for a in atoms]
            if factor != 1 or not atoms:
                factors.append(self.one(factor, wrapping=wrapping))
            terms.append(functools.reduce(functools.partial(builder.op, "Mul"), factors))
        return functools.reduce(functools.partial(builder.op, "Add"), terms)

    def signed(self, x: Value) -> Value:
        """Integers as int64. Those too large for it become its largest."""
        if x.dtype == np.uint64:
            x = self._builder.op("Min", x, self._builder.constant(2**63 - 1, x.dtype))
        return self._builder.cast(x, INT64)

    def _atom(self, atom: Atom) -> Value:
        # Arguments are older than their atom, so going by age keeps the recursion shallow.
        pending, stack = set(), [atom]
        while stack:
            if (current := stack.pop()) not in self._atoms and current not in pending:
                pending.add(current)
                stack += [a for arg in current.args if isinstance(arg, Dim) for term in arg.terms for a in term]
        for current in sorted(pending, key=lambda item: item.serial):
            self._atoms[current] = self._evaluated(current)
        return self._atoms[atom]

    def _evaluated(self, atom: Atom) -> Value:
        builder, args, one = self._builder, atom.args, self.one
        match atom.op:
            case "symbol":
                if args[0] not in self._symbols:
                    raise ShapeError(f"export: the extent {atom} belongs to no input")
                return self._symbols[args[0]]
            case "element":
                return builder.op("Clip", self._element(atom), self.scalar(-FAR), self.scalar(FAR))
            case "min" | "max":
                return builder.op(atom.op.title(), *map(one, args))
            case "nonnegative":
                return builder.cast(builder.op("Less", one(-1), one(args[0])), INT64)
            case "zero":
                return builder.cast(builder.op("Equal", one(args[0], wrapping=True), one(0)), INT64)
            case "where":
                return builder.op("Where", builder.cast(one(args[0]), BOOL), one(args[1]), one(args[2]))
            case "mod":
                return builder.op("Mod", one(args[0], wrapping=True), self._divisor(args[1]))
            case "floordiv":
                return self._floordiv(*args)
        raise NotImplementedError(f"export: no ONNX form for the extent {atom}")

    def _element(self, atom: Atom) -> Value:
        node, position = atom.args
        flat = self._value_of(node)
        if node.ndim != 1:
            flat = self._builder.op("Reshape", flat, self.one(-1))
        return self._builder.op("Gather", self.signed(flat), self.one(position))

    def _floordiv(self, a: Extent, b: Extent) -> Value:
        builder = self._builder
        if isinstance(a, Dim) and isinstance(b, int) and (offset := a.terms.get((), 0)) >= FAR and b >= FAR:
            whole = (offset + b // 2) // b  # rounding up by a huge step: cutting both down would lose their difference
            return builder.op("Add", self._floordiv(a - whole * b, b), self.one(whole))
        numerator, divisor = self.one(a), self._divisor(b)
        if dims.bounds(a)[0] < 0 or dims.bounds(b)[0] < 0:  # Div rounds toward zero, and Mod as Python does
            numerator = builder.op("Sub", numerator, builder.op("Mod", numerator, divisor))
        return builder.op("Div", numerator, divisor)

    def _divisor(self, extent: Extent) -> Value:
        """Never 0: the model also evaluates the branch that a condition rules out."""
        return self.one(extent + dims.equal(extent, 0))


def _near(number: Extent) -> int:
    return max(-FAR, min(int(number), FAR))
