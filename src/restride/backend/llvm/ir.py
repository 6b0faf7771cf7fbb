"""A small writer of LLVM IR text: values, variables and structured control flow."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

Operand: TypeAlias = str | int

WORD = 8
"""The bytes of an i64, of which all tables are made."""


class Vector(NamedTuple):
    name: str
    length: int
    element: str

    @property
    def type(self) -> str:
        return f"<{self.length} x {self.element}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Function:
    """One function's body. Integers are i64 unless a method says otherwise.

    One that is not `hot` is left unoptimised, which compiles three times as fast.
    """

    def __init__(self, name: str, parameters: str, *, hot: bool = True) -> None:
        self._header = f"define void @{name}({parameters}) nounwind {'' if hot else 'optnone noinline'} {{"
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._chunks = [self._entry, self._lines]
        self._names = itertools.count()
        self.declarations: set[str] = set()

    def text(self) -> str:
        return "\n".join([self._header, *itertools.chain.from_iterable(self._chunks), "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = f"%v{next(self._names)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def bookmark(self) -> list[str]:
        """This place in the code, for `at` to come back to."""
        mark, self._lines = self._lines, []
        self._chunks.append(self._lines)
        return mark

    @contextmanager
    def at(self, mark: list[str]) -> Iterator[None]:
        current, self._lines = self._lines, mark
        yield
        self._lines = current

    def call(self, returns: str, name: str, *args: str) -> str:
        """Call an intrinsic. Each argument is a type and a value."""
        self.declarations.add(f"declare {returns} @{name}({', '.join(arg.rpartition(' ')[0] for arg in args)})")
        instruction = f"call {returns} @{name}({', '.join(args)})"
        if returns != "void":
            return self.let(instruction)
        self.do(instruction)
        return ""

    def op(self, name: str, a: Operand, b: Operand) -> str:
        if name in ("smin", "smax"):
            return self.call("i64", f"llvm.{name}.i64", f"i64 {a}", f"i64 {b}")
        return self.let(f"{name} i64 {a}, {b}")

    def test(self, predicate: str, a: Operand, b: Operand) -> str:
        return self.let(f"icmp {predicate} i64 {a}, {b}")

    def select(self, condition: str, a: Operand, b: Operand) -> str:
        return self.let(f"select i1 {condition}, i64 {a}, i64 {b}")

    def offset(self, pointer: str, distance: Operand) -> str:
        return pointer if distance == 0 else self.let(f"getelementptr i8, ptr {pointer}, i64 {distance}")

    def word_at(self, pointer: str, index: Operand) -> str:
        return self.let(f"getelementptr i64, ptr {pointer}, i64 {index}")

    def word(self, pointer: str, index: Operand = 0, kind: str = "i64") -> str:
        return self.let(f"load {kind}, ptr {self.word_at(pointer, index)}")

    def set_word(self, pointer: str, index: Operand, value: Operand, kind: str = "i64") -> None:
        self.do(f"store {kind} {value}, ptr {self.word_at(pointer, index)}")

    def allocate(self, kind: str, align: int = 8) -> str:
        with self.at(self._entry):
            return self.let(f"alloca {kind}, align {align}")

    def variable(self, initial: Operand, kind: str = "i64") -> "Variable":
        variable = Variable(self, self.allocate(kind), kind)
        variable.set(initial)
        return variable

    def prefetch(self, pointer: str, *, write: bool = False) -> None:
        self.call("void", "llvm.prefetch.p0", f"ptr {pointer}", f"i32 {int(write)}", "i32 3", "i32 1")

    def new_label(self) -> str:
        return f"b{next(self._names)}"

    def label(self, name: str) -> None:
        self.do(f"{name}:")

    def jump(self, name: str) -> None:
        """Go to a label. What follows, up to the next label, is unreachable."""
        self.do(f"br label %{name}")
        self.label(self.new_label())

    def enter(self, name: str) -> None:
        self.do(f"br label %{name}")
        self.label(name)

    def jump_if(self, condition: str, name: str) -> None:
        otherwise = self.new_label()
        self.do(f"br i1 {condition}, label %{name}, label %{otherwise}")
        self.label(otherwise)

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        body, end = self.new_label(), self.new_label()
        self.do(f"br i1 {condition}, label %{body}, label %{end}")
        self.label(body)
        yield
        self.enter(end)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop that is left by jumping to the label that this gives."""
        top, end = self.new_label(), self.new_label()
        self.enter(top)
        yield end
        self.do(f"br label %{top}")
        self.label(end)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1, *, never_empty: bool = False) -> Iterator[str]:
        counter, top, end = self.variable(start), self.new_label(), self.new_label()
        if not never_empty:
            self.jump_if(self.test("sge", start, stop), end)
        self.enter(top)
        index = counter.get()
        yield index
        following = self.op("add nsw", index, step)
        counter.set(following)
        self.do(f"br i1 {self.test('slt', following, stop)}, label %{top}, label %{end}")
        self.label(end)

    def shuffle(self, a: Vector, b: Vector | None, mask: Sequence[int | None]) -> Vector:
        if len(mask) == a.length and all(index in (None, position) for position, index in enumerate(mask)):
            return a
        indices = ", ".join("i32 poison" if index is None else f"i32 {index}" for index in mask)
        name = self.let(f"shufflevector {a}, {b or a.type + ' poison'}, <{len(mask)} x i32> <{indices}>")
        return Vector(name, len(mask), a.element)

    def widened(self, vector: Vector, length: int) -> Vector:
        return self.shuffle(vector, None, [index if index < vector.length else None for index in range(length)])

    def concatenate(self, parts: Sequence[Vector]) -> Vector:
        """A power of two of equally long vectors, as one."""
        while len(parts) > 1:
            parts = [self.shuffle(a, b, range(2 * a.length)) for a, b in zip(parts[::2], parts[1::2])]
        return parts[0]


class Variable(NamedTuple):
    function: Function
    slot: str
    kind: str

    def get(self) -> str:
        return self.function.let(f"load {self.kind}, ptr {self.slot}")

    def set(self, value: Operand) -> None:
        self.function.do(f"store {self.kind} {value}, ptr {self.slot}")

    def advance(self, distance: Operand) -> None:
        current = self.get()
        self.set(
            self.function.offset(current, distance)
            if self.kind == "ptr"
            else self.function.op("add", current, distance)
        )


def module(*functions: Function) -> str:
    declarations = sorted(set().union(*[function.declarations for function in functions]))
    return "\n".join([*declarations, *[function.text() for function in functions], "!0 = !{i32 1}"])
