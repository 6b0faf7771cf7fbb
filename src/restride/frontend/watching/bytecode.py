"""The names that each line of a function uses, and what it does with them.

Expressions are rebuilt from the instructions' source positions, which needs no source text, and no knowledge of how a
version of Python lays out its stack.
"""

from __future__ import annotations

import dis
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_NO_VALUE = ("PUSH_NULL", "PRECALL", "KW_NAMES", "RESUME", "EXTENDED_ARG", "COPY", "SWAP", "NOP")
_SUBSCRIPTS = ("BINARY_SUBSCR", "BINARY_SLICE", "STORE_SUBSCR", "STORE_SLICE")
_HAVE_OPERAND_FIRST = (*_CALLS, *_SUBSCRIPTS, "LOAD_ATTR", "STORE_ATTR", "BINARY_OP", "COMPARE_OP")
_IN_PLACE = ("+=", "-=", "*=", "/=", "//=", "%=", "**=", "&=", "|=", "^=", "<<=", ">>=")
_FORMATTED_ATTRIBUTES = re.compile(r"\{\w*\.([\w.]+)")


class Path(NamedTuple):
    """A variable and attributes of it, as in `self.table.rows`."""

    is_global: bool
    names: tuple[str, ...]

    def start(self, length: int) -> Path:
        return Path(self.is_global, self.names[:length])


class Expression(NamedTuple):
    """`path` is set where the expression is one, and `constant` where it is a literal."""

    start: tuple[int, int]
    end: tuple[int, int]
    path: Path | None = None
    constant: object = None
    is_literal: bool = False
    offsets: range = range(0)
    """The bytes of the instruction that gives its value."""
    parts: tuple[Expression, ...] = ()
    root: Path | None = None
    """The path with which it begins."""
    keys: tuple[Expression, ...] = ()
    """The subscripts that follow the root, as in `tables[name][cells]`."""


@dataclass
class Line:
    """`attributes` includes a closure's variables, which are looked up in functions as attributes are in objects."""

    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    imports: list[str] = field(default_factory=list)
    calls: list[tuple[Path, list[Expression]]] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    """Each variable that is loaded, with as many attributes as follow it."""
    loose: set[str] = field(default_factory=set)
    """The attributes that are on no path, as in `f(x).name`."""
    indexed: list[Expression] = field(default_factory=list)
    """The subscripts whose last key is not a literal."""
    written: list[Path] = field(default_factory=list)
    """What is assigned into, by a subscript or by an operator such as `+=`."""
    returned: Path | None = None
    identities: list[list[Expression]] = field(default_factory=list)
    """The operands of each `is`."""


class Analysis(NamedTuple):
    lines: dict[int, Line]
    callees: set[int]
    """The offsets of the instructions that load something only to call it."""
    tables: set[int]
    """The offsets of those whose result is then indexed by anything but a literal."""
    has_positions: bool


def analysis_of(frame: FrameType) -> Analysis:
    return analysed(frame.f_code, frame.f_code.co_filename)


@functools.lru_cache(4096)
def analysed(code: CodeType, filename: str) -> Analysis:
    """`filename` only tells apart code objects that compare equal."""
    lines: defaultdict[int, Line] = defaultdict(Line)
    analysis = Analysis(lines, set(), set(), False)
    stack: list[Expression] = []
    for instruction, offsets in _instructions(code):
        row, last_row, column, last_column = instruction.positions or (None,) * 4
        if row is None or instruction.opname in _NO_VALUE:
            continue
        _note_names(instruction, lines[row], code)
        if last_row is None or column is None or last_column is None:
            continue
        whole = Expression((row, column), (last_row, last_column), offsets=offsets)
        if instruction.opname == "RETURN_VALUE" and stack:
            lines[row].returned = stack[-1].path
        parts = _popped_parts(instruction, whole, stack)
        whole = _joined(instruction, whole._replace(parts=tuple(parts)), parts)
        _note_path(instruction, whole, parts, lines[row])
        stack.append(_with_use(instruction, whole, lines[row], analysis) if parts else whole)
        if instruction.opname.count("_FAST") == 2 and "_LOAD_FAST" in instruction.opname:
            # From Python 3.13, one instruction may also load a second variable, whose position is lost.
            second = Path(False, (instruction.argval[1],))
            stack.append(Expression(whole.end, whole.end, second, root=second))
            lines[row].paths.append(second)
    return analysis._replace(lines=dict(lines), has_positions=bool(stack))


def _instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, range]]:
    for instruction, after in itertools.pairwise([*dis.get_instructions(code), None]):
        assert instruction is not None
        yield instruction, range(instruction.offset, len(code.co_code) if after is None else after.offset)


def _popped_parts(instruction: dis.Instruction, whole: Expression, stack: list[Expression]) -> list[Expression]:
    """Take from the stack the expressions that lie inside `whole`."""
    parts: list[Expression] = []
    while stack and whole.start <= stack[-1].start and stack[-1].end <= whole.end:
        parts.insert(0, stack.pop())
    if parts and parts[0][:2] == whole[:2] and parts[0].parts and not parts[0].path:
        parts[:1] = parts[0].parts  # it only gathered the arguments of this call, under the call's position
    lacks_first = instruction.opname in _HAVE_OPERAND_FIRST and not (parts and parts[0].start == whole.start)
    if lacks_first and stack and stack[-1].path and stack[-1].start == stack[-1].end:
        parts.insert(0, stack.pop()._replace(start=whole.start))
    return parts


def _with_use(instruction: dis.Instruction, whole: Expression, line: Line, analysis: Analysis) -> Expression:
    """Note whether an expression calls, indexes or changes its first part, and give it that part's root."""
    first, *rest = whole.parts
    whole = whole._replace(root=whole.root or first.root)
    if instruction.opname in _CALLS and first.path and first.start == whole.start:
        line.calls.append((first.path, rest))
        analysis.callees.update(first.offsets)
    elif instruction.opname.startswith("STORE_S") or instruction.argrepr in _IN_PLACE:
        line.written += [whole.root] if whole.root else []
    elif instruction.opname == "IS_OP":
        line.identities.append([first, *rest])
    elif _is_subscript(instruction):
        if len(rest) == 1 and (first.path or first.keys):
            whole = whole._replace(keys=(*first.keys, *rest))
        if not (rest and all(part.is_literal for part in rest)) and "SLICE" not in instruction.opname:
            line.indexed.append(whole)
            analysis.tables.update(first.offsets)
    return whole


def _note_path(instruction: dis.Instruction, whole: Expression, parts: list[Expression], line: Line) -> None:
    if whole.path:
        if parts and parts[0].path in line.paths:
            line.paths.remove(parts[0].path)
        line.paths.append(whole.path)
    elif instruction.opname in _ATTRIBUTE_LOADS or instruction.opname in ("STORE_ATTR", "DELETE_ATTR"):
        line.loose.add(instruction.argval)


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname in _SUBSCRIPTS or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


def _note_names(instruction: dis.Instruction, line: Line, code: CodeType) -> None:
    action, _, kind = instruction.opname.partition("_")
    name = instruction.argval
    if kind in ("GLOBAL", "NAME") and action != "IMPORT":
        line.globals.add(name)
    elif kind == "ATTR" or instruction.opname in _ATTRIBUTE_LOADS or (kind == "DEREF" and name in code.co_freevars):
        line.attributes.add(name)
    elif instruction.opname == "LOAD_CONST" and isinstance(name, str):
        line.attributes.update(part for found in _FORMATTED_ATTRIBUTES.findall(name) for part in found.split("."))
    elif instruction.opname == "MATCH_CLASS":
        line.attributes.add("__dict__")
    elif instruction.opname == "IMPORT_NAME":
        line.imports.append(name)
    else:
        return
    if action in ("STORE", "DELETE"):
        line.stored.add(name)


def _joined(instruction: dis.Instruction, whole: Expression, parts: list[Expression]) -> Expression:
    opname, value = instruction.opname, instruction.argval
    if opname in ("LOAD_CONST", "LOAD_SMALL_INT") and not parts:
        return whole._replace(constant=value, is_literal=True)
    if opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")) and not parts:
        name = value[0] if isinstance(value, tuple) else value
        path = Path(opname in ("LOAD_GLOBAL", "LOAD_NAME"), (name,))
        return whole._replace(path=path, root=path)
    if opname in ("LOAD_ATTR", "LOAD_METHOD") and len(parts) == 1 and parts[0].path:
        path = parts[0].path._replace(names=(*parts[0].path.names, value))
        return whole._replace(path=path, root=path)
    return whole
