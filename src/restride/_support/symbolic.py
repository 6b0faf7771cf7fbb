"""Numbers that remember how they were computed, so that work done for one size can be repeated for another.

Ordinary code runs on `Symbolic` numbers, each of which holds a real value. Arithmetic is written to a `Derivation`.
Whatever the code learns about a value, by comparing it or by taking it as an int, is written there as a *guard*. For
any inputs that pass the guards, the code would take the same path, and the recorded steps give the same numbers.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from restride._support.trees import map_leaves

Tree = TypeVar("Tree")

OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "gcd": math.gcd,
    "less": lambda a, b: int(a < b),
    "at_most": lambda a, b: int(a <= b),
    "equal": lambda a, b: int(a == b),
    "truediv": operator.truediv,
    "same_bits": lambda a, b: int(repr(a) == repr(b)),
    "floor": lambda a, _: math.floor(a),
    "ceil": lambda a, _: math.ceil(a),
    "round": lambda a, _: round(a),
    "int": lambda a, _: int(a),
    "neg": lambda a, _: -a,
    "float": lambda a, _: float(a),
    "abs": lambda a, _: abs(a),
}
_COMMUTING = ("add", "mul", "min", "max", "gcd", "equal")
_DIVISIONS, _ROUNDINGS = ("floordiv", "mod", "truediv"), ("floor", "ceil", "round", "int")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}
_WITH_ITSELF = {"sub": 0, "less": 0, "at_most": 1, "equal": 1}


class Step(NamedTuple):
    """One of `OPERATIONS` on two earlier steps, or else:

    - `input` is the input at position `a`, and `constant` is `a` itself.
    - `lookup` is the entry at step `a` of the table at position `b`.
    - `guard` demands that step `a` is `b`.
    """

    op: str
    a: Any
    b: int

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.a, self.b) if self.op in OPERATIONS else (self.a,) if self.op in ("lookup", "guard") else ()


class Formulas(NamedTuple):
    """The steps that some `outputs` and the guards need."""

    steps: list[Step]
    outputs: list[int]


class Derivation:
    def __init__(self, kind: type[Symbolic] | None = None) -> None:
        self.is_guarding = True
        self._kind = kind or Symbolic
        self._steps: list[Step] = []
        self._numbers: dict[object, Symbolic] = {}
        self._inputs = 0

    def input(self, value: float) -> Any:
        self._inputs += 1
        return self._number(Step("input", self._inputs - 1, 0), value)

    def lookup(self, table: int, entries: Any, index: Any) -> Any:
        return self._number(Step("lookup", self._position(index), table), int(entries[example(index)]))

    def apply(self, op: str, a: Any, b: Any) -> Any:
        """A plain number where the result is known to be one."""
        a_varies, b_varies = self._varies(a), self._varies(b)
        x, y = example(a), example(b)
        try:
            value = OPERATIONS[op](x, y)
        except (ArithmeticError, ValueError):  # which may be caught
            all_fixed((a, b))
            raise
        if not (a_varies or b_varies):
            return value
        if type(x) is int and type(y) is int:
            if op in _COMMUTING and (not a_varies or (b_varies and b.position < a.position)):
                a, b, y, b_varies = b, a, x, a_varies
            if not b_varies and y == _NEUTRAL.get(op):
                return a
            if not b_varies and (op, y) in (("mul", 0), ("mod", 1)):
                return 0
            if a is b and op in (*_WITH_ITSELF, "min", "max"):
                return _WITH_ITSELF.get(op, a)
        return self._number(Step(op, self._position(a), self._position(b)), value)

    def decide(self, op: str, a: Any, b: Any) -> bool:
        """The outcome of a comparison, which from now on must be the same for any inputs."""
        if not self.is_guarding:
            return bool(OPERATIONS[op](example(a), example(b)))
        outcome = self.apply(op, a, b)
        if not self._varies(outcome):
            return bool(example(outcome))
        self._steps.append(Step("guard", outcome.position, outcome.example))
        outcome.is_fixed = True
        if outcome.example and op == ("equal" if type(example(a)) is type(example(b)) is int else "same_bits"):
            for number, other in ((a, b), (b, a)):
                if self._varies(number) and not self._varies(other):
                    number.is_fixed = True
        return bool(outcome.example)

    def formulas(self, outputs: Sequence[Any], *, keeps_errors: bool = True) -> Formulas:
        """Ends the derivation. With `keeps_errors`, a step that could raise stays, though nothing uses it."""
        wanted, self.is_guarding = [self._position(number) for number in outputs], False
        needed = set(wanted)
        for position, step in reversed(list(enumerate(self._steps))):
            if step.op == "guard" or position in needed or (keeps_errors and self._may_raise(step)):
                needed.update((position, *step.operands))
        places = {position: place for place, position in enumerate(sorted(needed))}
        steps = []
        for step in map(self._steps.__getitem__, places):
            operands = [places[operand] for operand in step.operands]
            steps.append(Step(step.op, *operands, *step[1 + len(operands) :]))
        return Formulas(steps, [places[position] for position in wanted])

    def _may_raise(self, step: Step) -> bool:
        return step.op in _ROUNDINGS or (step.op in _DIVISIONS and self._steps[step.b].op != "constant")

    def _varies(self, number: Any) -> bool:
        return type(number) is self._kind and number.derivation is self and not number.is_fixed

    def _position(self, number: Any) -> int:
        if self._varies(number):
            return number.position
        value = int(number) if type(number) is bool else example(number)
        return self._number(Step("constant", value, 0), value, (type(value), repr(value))).position

    def _number(self, step: Step, value: float, key: object = None) -> Symbolic:
        number = self._numbers.get(key or step)
        if number is None:
            number = self._numbers[key or step] = self._kind(self, len(self._steps), value)
            self._steps.append(step)
        return number


def _arithmetic(op: str, *, reflected: bool = False) -> Callable[[Symbolic, Any], Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if not self._combines_with(other):
            return self._with_foreign(op, other, reflected)
        return self.derivation.apply(op, other, self) if reflected else self.derivation.apply(op, self, other)

    return method


def _comparison(op: str, name: str, *, reflected: bool = False) -> Callable[[Symbolic, Any], Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if not self._combines_with(other):
            return self._with_foreign(name, other, False)
        if type(other) is float and math.isinf(other) and type(self.example) is int:
            return getattr(operator, name)(0, other)
        outcome = self.derivation.decide(op, other, self) if reflected else self.derivation.decide(op, self, other)
        return outcome != (name == "ne")

    return method


def _unary(op: str) -> Callable[[Symbolic], Any]:
    return lambda self: self if type(self.example) is int else self.derivation.apply(op, self, 0)


class Symbolic:
    """`example` is its value in the run that is recorded. It `is_fixed` once a guard allows no other.

    Hashing adds no guard, so a set may keep apart two numbers that for other inputs are equal. Code that runs on these
    may use a set to merge equal things, but must not conclude from one that two things differ.
    """

    __slots__ = ("derivation", "example", "is_fixed", "position")

    def __init__(self, derivation: Derivation, position: int, value: Any) -> None:
        self.derivation, self.position, self.example, self.is_fixed = derivation, position, value, False

    def _combines_with(self, other: object) -> bool:
        return type(other) in (int, float, bool) or type(other) is type(self)

    def _with_foreign(self, name: str, other: Any, reflected: bool) -> Any:
        return NotImplemented

    __add__, __sub__, __mul__, __floordiv__, __mod__, __truediv__ = (
        _arithmetic(op) for op in ("add", "sub", "mul", "floordiv", "mod", "truediv")
    )
    __radd__, __rsub__, __rmul__, __rfloordiv__, __rmod__, __rtruediv__ = (
        _arithmetic(op, reflected=True) for op in ("add", "sub", "mul", "floordiv", "mod", "truediv")
    )
    __lt__, __le__ = _comparison("less", "lt"), _comparison("at_most", "le")
    __gt__, __ge__ = _comparison("less", "gt", reflected=True), _comparison("at_most", "ge", reflected=True)
    __eq__, __ne__ = _comparison("equal", "eq"), _comparison("equal", "ne")
    __floor__, __ceil__, __trunc__ = map(_unary, ("floor", "ceil", "int"))

    def __hash__(self) -> int:
        return hash(self.example)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1 if type(self.example) is int else self.derivation.apply("neg", self, 0)

    def __abs__(self) -> Any:
        return greatest(self, -self) if type(self.example) is int else self.derivation.apply("abs", self, 0)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        return _unary("round")(self) if digits is None else round(fixed(self), digits)

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __int__(self) -> int:
        return fixed(_unary("int")(self))

    def __float__(self) -> float:
        return float(fixed(self))

    def __format__(self, spec: str) -> str:
        return format(fixed(self), spec)

    def __repr__(self) -> str:
        return repr(fixed(self))

    def bit_length(self) -> int:
        length = self.example.bit_length()
        self.derivation.decide("at_most", 1 << length >> 1, abs(self))
        self.derivation.decide("less", abs(self), 1 << length)
        return length


recording: ContextVar[Derivation | None] = ContextVar("restride.derivation", default=None)
"""The derivation that the planner and the scheduler are running under, if they are."""


def is_symbolic(number: object) -> bool:
    return issubclass(type(number), Symbolic)


def example(number: Any) -> Any:
    """The value in the run that is recorded, with no guard. It may only decide what is fast, never what is right."""
    return number.example if issubclass(type(number), Symbolic) else number


def fixed(number: Any) -> Any:
    """The plain value, under a guard that allows no other."""
    if not issubclass(type(number), Symbolic):
        return number
    number.derivation.decide("equal" if type(number.example) is int else "same_bits", number, number.example)
    return number.example


def as_index(number: Any) -> Any:
    """`operator.index`, under which a symbolic number stays one."""
    if type(number) is int or not is_symbolic(number):
        return operator.index(number)
    operator.index(number.example)
    return _unary("int")(number)


def all_fixed(tree: Tree) -> Tree:
    return map_leaves(fixed, tree)


@contextmanager
def unguarded() -> Iterator[None]:
    """For a choice that is right either way. Other inputs get the choice that the example got."""
    derivation = recording.get()
    if derivation is None:
        yield
        return
    was_guarding, derivation.is_guarding = derivation.is_guarding, False
    try:
        yield
    finally:
        derivation.is_guarding = was_guarding


def allows(condition: Callable[[], bool]) -> bool:
    """The condition for a faster way. Where the example fails it, the slower way serves all inputs."""
    if recording.get() is not None:
        with unguarded():
            if not condition():
                return False
    return condition()


def _without_guard(op: str) -> Callable[..., Any]:
    plain = OPERATIONS[op]

    def pair(a: Any, b: Any) -> Any:
        if type(a) is int and type(b) is int:
            return plain(a, b)
        number = a if is_symbolic(a) else b
        return number.derivation.apply(op, a, b) if is_symbolic(number) else plain(a, b)

    return lambda first, *others: functools.reduce(pair, others, first)


least, greatest, gcd = map(_without_guard, ("min", "max", "gcd"))
"""Functions of integers that add no guard."""


@dataclass(frozen=True)
class Cells:
    """A `range` of step 1 whose ends are symbolic. Used as a sequence, it fixes them."""

    start: int
    stop: int
    step = 1

    def __bool__(self) -> bool:
        return self.start < self.stop

    def __len__(self) -> int:
        return len(range(self.start, self.stop))

    def __getitem__(self, index: Any) -> Any:
        return range(self.start, self.stop)[index]


def cells(start: int, stop: int) -> range:
    symbolic: Any = Cells
    return symbolic(start, stop) if is_symbolic(start) or is_symbolic(stop) else range(start, stop)


def length_of(stretch: range) -> int:
    return len(stretch) if type(stretch) is range else stretch.stop - stretch.start
