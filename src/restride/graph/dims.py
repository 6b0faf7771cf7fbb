"""Integers that may be unknown until run time.

A `Dim` is a polynomial over atoms. Every function here takes plain ints too and gives a plain int wherever the
value is known, so a shape rule is written once for both. A condition is an extent that is 0 or 1.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

from restride._support.cache import BoundedCache
from restride._support.symbolic import greatest, least

Bounds: TypeAlias = tuple[float, float]
Monomial: TypeAlias = tuple["Atom", ...]

_UNBOUNDED: Bounds = (-math.inf, math.inf)
_LONGEST_TEXT = 240


class Atom:
    """A factor that is not a polynomial. Equal atoms are one object, so comparing them never recurses.

    `op` is `symbol` (args: a name), `element` (an integer node and a flat position), or one of `floordiv`,
    `mod`, `min`, `max`, `nonnegative`, `zero` and `where` (args: extents). Division rounds down.
    """

    __slots__ = ("__weakref__", "args", "bounds", "op", "origins", "serial", "text")
    _interned: ClassVar[WeakValueDictionary[tuple[object, ...], Atom]] = WeakValueDictionary()
    _serials = itertools.count()
    op: str
    args: tuple[Any, ...]
    bounds: Bounds
    serial: int
    text: str
    origins: BoundedCache[Any]
    """For a symbol, the inputs that declared it, by name: a graph may use an extent of an input that it never reads."""

    def __new__(cls, op: str, args: tuple[Any, ...], bounds: Bounds) -> Atom:
        atom = cls._interned.get((op, args))
        if atom is not None:
            return atom
        atom = super().__new__(cls)
        atom.op, atom.args, atom.bounds, atom.serial = op, args, bounds, next(cls._serials)
        atom.origins, text = BoundedCache(32), atom._spelled()
        # Shared parts are spelled out each time, so the full text can be exponentially longer than the expression.
        atom.text = text if len(text) <= _LONGEST_TEXT or op == "symbol" else f"{op}(...)"
        return cls._interned.setdefault((op, args), atom)

    def __reduce__(self) -> tuple[object, ...]:
        return Atom, (self.op, self.args, self.bounds)

    def __repr__(self) -> str:
        return self.text

    def _spelled(self) -> str:
        if self.op == "symbol":
            return str(self.args[0])
        if self.op == "element":
            return f"{getattr(self.args[0], 'name', None) or 'values'}[{self.args[1]}]"
        if self.op in ("floordiv", "mod"):
            return ("//" if self.op == "floordiv" else "%").join(map(_parenthesised, self.args))
        if self.op in ("nonnegative", "zero"):
            return f"({self.args[0]} {'==' if self.op == 'zero' else '>='} 0)"
        return f"{self.op}({', '.join(map(repr, self.args))})"


class Dim:
    """An extent that is not known yet. It equals another only where that is provable."""

    __slots__ = ("_hash", "bounds", "terms")
    __module__ = "restride"
    __array_ufunc__ = None

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        ranges = [_product([(factor, factor), *(atom.bounds for atom in atoms)]) for atoms, factor in terms.items()]
        self.bounds: Bounds = (sum(low for low, _ in ranges), sum(high for _, high in ranges))

    def __reduce__(self) -> tuple[object, ...]:
        return _polynomial, (list(self.terms.items()),)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self.terms == other.terms

    def __add__(self, other: Extent) -> Extent:
        if not _is_extent(other):
            return NotImplemented
        return _polynomial([*self.terms.items(), *_terms(other)])

    def __mul__(self, other: Extent) -> Extent:
        if not _is_extent(other):
            return NotImplemented
        return _polynomial((a + b, m * n) for a, m in self.terms.items() for b, n in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _floordiv(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return _mod(self, other)

    def __rmod__(self, other: Extent) -> Extent:
        return _mod(other, self)

    def __lt__(self, other: Extent) -> bool:
        return _decided(less(self, other), f"{self} < {other}")

    def __le__(self, other: Extent) -> bool:
        return _decided(at_least(other, self), f"{self} <= {other}")

    def __gt__(self, other: Extent) -> bool:
        return _decided(less(other, self), f"{self} > {other}")

    def __ge__(self, other: Extent) -> bool:
        return _decided(at_least(self, other), f"{self} >= {other}")

    def __bool__(self) -> bool:
        return not _decided(equal(self, 0), f"{self} != 0")

    def __index__(self) -> int:
        raise TypeError(f"the extent {self} is not known until run time, so it cannot be a Python int")

    def __repr__(self) -> str:
        text = ""
        # A monomial's own order is that in which its atoms were first made.
        terms = [(tuple(sorted(atoms, key=repr)), factor) for atoms, factor in self.terms.items()]
        ordered = sorted(terms, key=lambda term: (term[1] < 0, not term[0], repr(term[0])))
        for atoms, factor in ordered:
            alone = len(atoms) == 1 and abs(factor) == 1 and (factor > 0 or bool(text))
            parts = [f"({atom})" if atom.op in ("floordiv", "mod") and not alone else repr(atom) for atom in atoms]
            if abs(factor) != 1 or not atoms:
                parts.insert(0, str(abs(factor)))
            text += (" - " if factor < 0 else " + ") + "*".join(parts)
        return text[3:] if text.startswith(" +") else "-" + text[3:]


Extent: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Extent, ...]


def symbol(name: str) -> Extent:
    """An unknown extent, which may be zero."""
    return _atom("symbol", (name,), (0, math.inf))


def symbol_atom(extent: Extent) -> Atom | None:
    """The symbol that an input's extent is, or None for a known one."""
    return _sole_atom(extent)


def element(node: object, position: int) -> Extent:
    """One entry of an integer node, read at run time."""
    return _atom("element", (node, position), _UNBOUNDED)


def bounds(value: Extent) -> Bounds:
    return value.bounds if isinstance(value, Dim) else (value, value)


def is_known(*values: Extent) -> bool:
    return not any(isinstance(value, Dim) for value in values)


def product(values: Iterable[Extent]) -> Extent:
    return math.prod(values)


def at_least(a: Extent, b: Extent) -> Extent:
    """The condition `a >= b`."""
    if type(a) is not Dim and type(b) is not Dim:
        return int(a >= b)
    difference = a - b
    low, high = bounds(difference)
    return int(low >= 0) if low >= 0 or high < 0 else _atom("nonnegative", (difference,), (0, 1))


def less(a: Extent, b: Extent) -> Extent:
    return int(a < b) if type(a) is not Dim and type(b) is not Dim else at_least(b, a + 1)


def equal(a: Extent, b: Extent) -> Extent:
    if type(a) is not Dim and type(b) is not Dim:
        return int(a == b)
    difference = a - b
    low, high = bounds(difference)
    return int(low == high == 0) if low > 0 or high < 0 or low == high else _atom("zero", (difference,), (0, 1))


def both(*conditions: Extent) -> Extent:
    result: Extent = 1
    for condition in conditions:
        result = where(condition, result, 0)
    return result


def either(*conditions: Extent) -> Extent:
    result: Extent = 0
    for condition in conditions:
        result = where(condition, 1, result)
    return result


def where(condition: Extent, a: Extent, b: Extent) -> Extent:
    if not isinstance(condition, Dim):
        return a if condition else b
    if a == b:
        return a
    if a == 1 and b == 0:
        return condition
    (low_a, high_a), (low_b, high_b) = bounds(a), bounds(b)
    return _atom("where", (condition, a, b), (min(low_a, low_b), max(high_a, high_b)))


def maximum(a: Extent, b: Extent) -> Extent:
    return _extreme("max", max, a, b)


def minimum(a: Extent, b: Extent) -> Extent:
    return _extreme("min", min, a, b)


def clamp(value: Extent, low: Extent, high: Extent) -> Extent:
    """`value` kept within `low` and `high`; `high` wins where they cross."""
    return minimum(maximum(value, low), high)


def ceil_div(a: Extent, b: Extent) -> Extent:
    """`a / b` rounded up, for a positive `b`."""
    return (a + b - 1) // b


def exact_quotient(a: Extent, b: Extent) -> Extent | None:
    """`a / b` where `b` is one term that divides every term of `a`."""
    divisor = list(_terms(b))
    if len(divisor) != 1:
        return None
    removed, scale = divisor[0]
    quotient = []
    for atoms, factor in _terms(a):
        if factor % scale or any(atoms.count(atom) < removed.count(atom) for atom in removed):
            return None
        kept = list(atoms)
        for atom in removed:
            kept.remove(atom)
        quotient.append((tuple(kept), factor // scale))
    return _polynomial(quotient)


def _extreme(op: str, pick: Callable[[Any, Any], Any], a: Extent, b: Extent) -> Extent:
    if is_known(a, b):
        return (greatest if op == "max" else least)(a, b)
    low, high = bounds(a - b)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (op == "max") else b
    if is_known(a):
        a, b = b, a
    # max(max(x, c) + k, d) is max(x + k, max(c + k, d)), so a run of slices keeps a short expression.
    shift = dict(_terms(a)).get((), 0)
    inner = _sole_atom(a - shift)
    if inner is not None and inner.op == op and is_known(b, inner.args[1]):
        return _extreme(op, pick, inner.args[0] + shift, pick(inner.args[1] + shift, b))
    (low_a, high_a), (low_b, high_b) = bounds(a), bounds(b)
    return _atom(op, (a, b), (pick(low_a, low_b), pick(high_a, high_b)))


def _floordiv(a: Extent, b: Extent) -> Extent:
    if isinstance(b, Dim):
        exact = exact_quotient(a, b) if b.bounds[0] > 0 else None
        natural = bounds(a)[0] >= 0 and b.bounds[0] >= 0
        return exact if exact is not None else _atom("floordiv", (a, b), (0, bounds(a)[1]) if natural else _UNBOUNDED)
    divisor = operator.index(b)
    if divisor < 0:
        return -a // -divisor
    whole = _polynomial((atoms, factor // divisor) for atoms, factor in _terms(a) if atoms and factor % divisor == 0)
    rest = a - whole * divisor
    low, high = (limit if abs(limit) == math.inf else limit // divisor for limit in bounds(rest))
    return whole + (int(low) if low == high else _atom("floordiv", (rest, divisor), (low, high)))


def _mod(a: Extent, b: Extent) -> Extent:
    if isinstance(b, Dim) or b < 0:
        low, high = bounds(b)
        return 0 if a == 0 else _atom("mod", (a, b), (min(low + 1, 0), max(high - 1, 0)))
    divisor = operator.index(b)
    rest = _polynomial((atoms, factor) for atoms, factor in _terms(a) if factor % divisor)
    return _atom("mod", (rest, divisor), (0, divisor - 1)) if isinstance(rest, Dim) else rest % divisor


def _atom(op: str, args: tuple[Any, ...], limits: Bounds) -> Dim:
    return Dim({(Atom(op, args, limits),): 1})


def _sole_atom(value: Extent) -> Atom | None:
    if not isinstance(value, Dim):
        return None
    (atoms, factor), *others = [*_terms(value)] or [((), 0)]
    return atoms[0] if not others and factor == 1 and len(atoms) == 1 else None


def _is_extent(value: object) -> bool:
    return isinstance(value, Dim) or (hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0)


def _terms(value: Extent) -> Iterable[tuple[Monomial, int]]:
    if isinstance(value, Dim):
        return value.terms.items()
    return [((), operator.index(value))] if value else []


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    collected: dict[Monomial, int] = {}
    for atoms, factor in terms:
        key = tuple(sorted(atoms, key=operator.attrgetter("serial")))
        collected[key] = collected.get(key, 0) + factor
    collected = {atoms: factor for atoms, factor in collected.items() if factor}
    return Dim(collected) if any(collected) else collected.get((), 0)


def _product(factors: Iterable[Bounds]) -> Bounds:
    result: Bounds = (1, 1)
    for factor in factors:
        corners = [a * b if a and b else 0 for a in result for b in factor]  # 0 * inf is 0 here
        result = min(corners), max(corners)
    return result


def _decided(condition: Extent, question: str) -> bool:
    if isinstance(condition, Dim):
        raise TypeError(f"whether {question} is not known until run time")
    return bool(condition)


def _parenthesised(value: Extent) -> str:
    atom = _sole_atom(value)
    plain = value >= 0 if isinstance(value, int) else atom is not None and atom.op not in ("floordiv", "mod")
    return repr(value) if plain else f"({value})"
